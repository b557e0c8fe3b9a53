/* Parses mount options into each part's configuration. A pure function, like source_parse(). */
#pragma once

#include "briskfs/frontend.h"
#include "briskfs/mount.h"
#include "briskfs/nfs.h"
#include "option_table.h"
#include "source.h"

#define RETRY_UNSET UINT64_MAX
#define DECISECOND (100 * MILLISECOND) /* the unit of timeo */

struct cli_settings {
    bool given[SETTING_COUNT];
    uint64_t values[SETTING_COUNT];
};

struct cli_options {
    struct cli_settings asked; /* what the rest was worked out from */
    struct core_config core;
    struct nfs_config nfs; /* borrows the source's strings */
    struct frontend_config frontend;
    /* `auto` is left only where the words do not decide. The daemon tells the parts its choice. */
    enum cli_permissions permissions;
    unsigned long mount_flags;
    bool allow_other, background, netdev;
    uint64_t retry; /* for how long; RETRY_UNSET if it was not given */
    uint64_t shutdown_timeout;
    char labels[1024]; /* as in struct mount_config, or empty */
};

/* `text` is a list with commas. There is nothing to free. */
int options_parse(const char *text, const struct cli_source *source, struct cli_options *options,
                  struct log_complaint *complaint);
/*
 * Lays a remount's options over a mount's. Its flags replace the mount's own. `in_effect` has all
 * that the mount has settled on, so that naming any of that is no change.
 */
int options_remount(const char *text, const char *in_effect, const struct cli_source *source,
                    struct cli_options *options, struct log_complaint *complaint);
/* Fills in just `asked`, `mount_flags` and `labels`, and passes over what is wrong. */
void options_read(const char *text, struct cli_options *options);
/* The row that decides a single option, or NULL. */
const struct cli_option_row *options_find(const char *option);

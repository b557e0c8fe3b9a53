/* What mount(8) was told and did not pass on to its helper. */
#pragma once

#include "briskfs/util.h"

/* The options of the briskfs line in /etc/fstab for this source and mount point, or NULL. */
char *mount_line_in_fstab(const char *source, const char *mount_point);
/*
 * mount(8) drops `suid` and `dev`, which it takes for the default. Returns those of the two that
 * its arguments or `fstab_options` name, to go before the options that it did pass.
 */
char *mount_line_dropped_options(const char *fstab_options);
/* Whether a list of options, which may be NULL, has this one. */
bool mount_line_names(const char *options, const char *word);

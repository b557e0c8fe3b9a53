/* What both programs make of their arguments: a mount that is ready to be tried. */
#pragma once

#include "options.h"

struct cli_plan {
    struct cli_source source;
    struct cli_options options;
    char *mount_point;  /* canonical */
    char *shown_source; /* for the mount table */
};

/* Appends the argument of one more -o to `*list`, which may be NULL. */
void plan_add_options(char **list, const char *more);
/* Looks only at the words. `plan` starts out zeroed; free it whatever happens. */
int plan_parse(struct cli_plan *plan, const char *source, const char *options,
               struct log_complaint *complaint);
/*
 * Checks the mount point: -EALREADY if this source is on it. A dead mount keeps programs from
 * writing to the bare directory, so for a remote source it stays until the server has answered.
 */
int plan_prepare(struct cli_plan *plan, const char *mount_point, struct log_complaint *complaint);
int plan_clear_dead_mounts(const struct cli_plan *plan, struct log_complaint *complaint);
void plan_free(struct cli_plan *plan);

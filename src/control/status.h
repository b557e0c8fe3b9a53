/* What briskctl knows of each mount, and the three ways to print it. */
#pragma once

#include "connection.h"

enum mount_state {
    STATE_OK,
    STATE_SERVER_DOWN,
    STATE_FAILED_DELETES,
    STATE_DEAD,
    STATE_UNRESPONSIVE,
    STATE_DENIED,
};

struct status {
    const struct mount *mount;
    enum mount_state state;
    int error;           /* why there is no report */
    json_object *report; /* the daemon's, or NULL */
};

/* Fills in the rest from `mount`. It asks all daemons at once, so they share the time limit. */
void fetch_statuses(struct status *statuses, size_t count, uint64_t limit);

void print_status_text(const struct status *statuses, size_t count);
void print_status_json(const struct status *statuses, size_t count);
void print_metrics(const struct status *statuses, size_t count);

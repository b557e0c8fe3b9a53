/* What briskctl knows of each mount, and the three ways to print it. */
#pragma once

#include "connection.h"

enum control_mount_state {
    STATE_OK,
    STATE_SERVER_DOWN,
    STATE_FAILED_DELETES,
    STATE_DEAD,
    STATE_UNRESPONSIVE,
    STATE_DENIED,
};

struct control_status {
    const struct mount *mount;
    enum control_mount_state state;
    int error;           /* why there is no report */
    json_object *report; /* the daemon's, or NULL */
};

/* Fills in the rest from `mount`. It asks all daemons at once, so they share the time limit. */
void fetch_statuses(struct control_status *statuses, size_t count, uint64_t limit);

/* Whether the daemon and its server answer, whatever has become of anybody's changes. */
bool is_serving(const struct control_status *status);

/* `unmounted` is what fetch_unmounted() gave. */
void print_status_text(const struct control_status *statuses, size_t count, json_object *unmounted);
void print_status_json(const struct control_status *statuses, size_t count, json_object *unmounted);
void print_metrics(const struct control_status *statuses, size_t count);

/* Runs a sync or a refresh in a daemon and follows it to its end. */
#pragma once

#include "connection.h"

#define NO_LIMIT (UINT64_MAX / 2)
/* How long a daemon may stay silent. It answers from memory, so only a stopped one does. */
#define ANSWER_LIMIT (10 * SECOND)

/* What has been answered, and is not on the server yet. */
struct control_pending {
    uint64_t deletes, creations, creation_bytes;
};

struct control_errand {
    const struct mount *mount;
    const char *command;
    const char *path; /* from the mount's root */
    uint64_t deadline;
    uint64_t stall_limit; /* gives up when nothing pending has moved for this long */
    bool show_progress;
    /* Takes `failure`'s fields as docs/briskctl.md lists them. */
    void (*failed)(struct control_errand *errand, json_object *failure);
    /* Optional: the same for one that `sync DIR` has reported, and that does not count again. */
    void (*recalled)(struct control_errand *errand, json_object *failure);

    /* Results. */
    uint64_t failures;
    bool creation_failed; /* one of those was named as a creation's */
    struct control_pending pending;
};

/* 0 also when changes have failed: see `failures`. */
int run_errand(struct control_errand *errand);

/* Callbacks that write one line to standard error. */
void print_failure(struct control_errand *errand, json_object *failure);
void print_earlier_failure(struct control_errand *errand, json_object *failure);
/* Where a failure's file is below this mount point, as text that is safe on a terminal. */
char *describe_failed_path(const struct mount *mount, json_object *failure);
/* Such as "3 deletes pending". Creations are named only if there are some. */
char *describe_pending(const struct control_pending *pending);
char *format_size(double bytes);
/* The cause and the remedy, for an error from connection.h or run_errand(). */
const char *explain_error(int error);
/* Writes "PROGRAM: message" to standard error, as one line of plain text. */
void print_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

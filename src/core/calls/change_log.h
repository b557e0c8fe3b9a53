/* Changes that have been answered, and that the backend has not done yet. */
#pragma once

#include "cache/dir.h"

enum core_change_kind {
    CHANGE_REMOVAL = 1 << 0,
    CHANGE_CREATION = 1 << 1, /* anything else in a new tree */
};

/* Each kind embeds one, sends its own calls, and ends it. */
struct core_early_change {
    struct list link;
    enum core_change_kind kind;
    const char *verb, *participle; /* for messages: "remove", "removed" */
    struct core_node *dir;
    const char *name; /* NULL if the change is to `dir` itself */
    struct backend_credentials *credentials;
    pid_t pid;
    uint64_t answered;
};

/* The changes that something must wait for. */
struct core_barrier {
    uint64_t before;             /* those answered before this tick, */
    const struct core_node *top; /* in this directory or below it, if given, */
    const uid_t *users;          /* by one of these users, if given */
    size_t user_count;
    unsigned kinds; /* and of these kinds */
};

/* Takes references to the directory and the credentials. */
void change_log_add(struct core *core, struct core_early_change *change);
/* The backend has done it, or the ledger has its failure. Wakes `early_waiters`. */
void change_log_end(struct core *core, struct core_early_change *change);
/* Whoever waits for `earlier`, which is about to end, is to wait for `heir` in its place. */
void change_log_bequeath(struct core_early_change *earlier, struct core_early_change *heir);
bool change_log_blocks(const struct core *core, const struct core_barrier *barrier);
void change_log_report_remaining(struct core *core);

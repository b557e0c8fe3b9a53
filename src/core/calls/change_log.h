/* Changes that have been answered, and that the backend has not done yet. */
#pragma once

#include "cache/dir.h"

/* Each kind embeds one, sends its own calls, and ends it. */
struct core_early_change {
    struct list link;
    const char *verb, *participle; /* for messages: "remove", "removed" */
    struct core_node *dir;
    const char *name;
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
};

/* Takes references to the directory and the credentials. */
void change_log_add(struct core *core, struct core_early_change *change);
/* The backend has done it, or the ledger has its failure. Wakes `early_waiters`. */
void change_log_end(struct core *core, struct core_early_change *change);
bool change_log_blocks(const struct core *core, const struct core_barrier *barrier);
void change_log_report_remaining(struct core *core);

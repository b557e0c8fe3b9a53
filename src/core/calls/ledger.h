/* Changes that failed after they were answered, until somebody has been told. */
#pragma once

#include "calls/change_log.h"

/* A user is told of their own failures, and root of everybody's. */
static inline bool ledger_may_see(uid_t asker, uid_t owner)
{
    return asker == 0 || asker == owner;
}

/* What a failure gives calls that are not its own. They would act on ENOENT or EEXIST. */
static inline int ledger_error_for_others(int error)
{
    return error == -ENOSPC || error == -EDQUOT ? error : -EIO;
}

void ledger_init(struct core *core);
void ledger_free(struct core *core);
/* Logs and keeps one. */
void ledger_add(struct core *core, const struct core_early_change *change, int error,
                const char *cause);
/* The error for this user's changes while a failed creation is unreported; otherwise 0. */
int ledger_refusal(const struct core *core, uid_t uid);
/* Whether one of the failures after the first `*seen` may be this process's. Updates `*seen`. */
bool ledger_blames(const struct core *core, pid_t pid, uint64_t *seen);
/* Reports those below `top`, if given, or the request's path, and gives the first one's error. */
int ledger_report(struct core *core, struct core_request *request, const struct core_node *top);
/* The error of an unreported creation at or above the node or the request's path; or 0. */
int ledger_loss_at(struct core *core, struct core_request *request, const struct core_node *node);

/* Whether one has come since core_shut_down(), which spoils the exit. */
bool ledger_has_loss(const struct core *core);

/* Removals that have been answered and are not done yet. */
#pragma once

#include "job.h"

/* What a removal's -ECANCELED says about the file that it was meant for. */
enum mismatch {
    FILE_CHANGED,
    FILE_REPLACED
};
enum mismatch removal_mismatch(struct call *call, struct node *victim);
/* Edits the cache for a name that the backend has removed. */
void removal_succeeded(struct core *core, struct dir *dir, const char *name, struct node *victim);

void backlog_init(struct core *core);
void backlog_free(struct core *core);
/* Gives 0 when another removal may join, WAIT while it may not, and -EAGAIN if none will. */
int backlog_wait_for_room(struct job *job);
/* Hides the entry and takes over its removal. */
void backlog_add(struct job *job, struct dir *dir, struct entry *entry);
/* A removal that its caller waited for is done. */
void backlog_count_removal(struct core *core, uint64_t latency);
uint64_t backlog_rate(struct core *core);

/* These give 0 or WAIT, and look only at removals from before the request. */
int backlog_wait_for_user(struct job *job);
int backlog_wait_below(struct job *job, const struct node *top);

/* For requests that wait until some node's `removals` falls. */
struct list *backlog_waiters(struct core *core);
void backlog_log_remaining(struct core *core);

/*
 * The kernel names a file by its node, and does not say which name led there. So an open confirms
 * every name that may be stale, in one batch. It gets ESTALE only if one of them is really gone,
 * and not before the retry is sure to miss that name; cache/names.c has the rules. This owns
 * nothing.
 */
#include "name_check.h"

#include "cache/names.h"
#include "calls/reply.h"

#include <fcntl.h>

/* A round is repeated only for a change made here that crossed it. */
#define ROUNDS_MOST 16

static void name_checked(struct core_call *call)
{
    struct core_job *job = call->job;

    /* The way has gone with its directory. If the whole export has, the open itself fails. */
    if (call->op.error == -ESTALE) {
        call_learn_unreachable(call);
        call->op.error = -ENOENT;
    } else {
        call_learn_name(call);
    }
    /* The caller cannot have come by a name that it may not look up. */
    if (call->op.error != 0 && call->op.error != -ENOENT && call->op.error != -EACCES)
        job->error = call->op.error;
    else if (call->op.error != -EACCES && !call_found(call, job->node))
        job->recheck = true;
}

static void check(struct core_job *job, struct core_node *dir, const struct core_entry *entry)
{
    if (entry->tick >= job->began && !(entry->flags & ENTRY_SUSPECT))
        return;
    struct core_call *call = job_new_call(job, OP_LOOKUP, dir, entry->name);
    call->done = name_checked;
    job_send_aside(job, call, "to confirm a name that the caller may have followed");
}

void name_check_start(struct core_job *job, struct core_node *node)
{
    if (!job->core->config.close_to_open)
        return;
    if (node->entry && (node->flags & NODE_UNCHECKED))
        check(job, node->parent, node->entry);
    for (struct core_alias *alias = NULL; (alias = node_next_unchecked(node, alias));)
        check(job, alias->dir, alias->entry);
}

static struct core_dir *dir_changing_name_of(struct core_node *node)
{
    if (node->entry && (node->entry->flags & ENTRY_CHANGING))
        return node->parent->dir;
    for (struct core_alias *alias = NULL; (alias = node_next_unchecked(node, alias));)
        if (alias->entry->flags & ENTRY_CHANGING)
            return alias->dir->dir;
    return NULL;
}

static bool may_overwrite(const struct core_request *request)
{
    return (request->set & SET_SIZE) || (request->flags & O_TRUNC) ||
           ((request->flags & O_ACCMODE) != O_RDONLY && !(request->flags & O_APPEND));
}

/*
 * An open through /proc/PID/fd has no name to look up, and simply comes again. Only its thread
 * shows that, so a caller without one is refused until somebody looks the file up.
 */
static bool is_second_try(struct core_withdrawal *withdrawal, pid_t thread)
{
    for (unsigned i = 0; i < withdrawal->refused_count; i++) {
        if (withdrawal->refused[i] == thread) {
            withdrawal->refused[i] = withdrawal->refused[--withdrawal->refused_count];
            return true;
        }
    }
    if (thread != 0) {
        withdrawal->refused =
            xreallocarray(withdrawal->refused, withdrawal->refused_count + 1, sizeof(pid_t));
        withdrawal->refused[withdrawal->refused_count++] = thread;
    }
    return false;
}

static bool may_be_misled(struct core_job *job, struct core_node *node)
{
    const struct core_request *request = job->request;

    if (node_awaits_lookup(node) && !node_is_withdrawing(node) && may_overwrite(request) &&
        !job->is_second_try &&
        !(job->is_second_try = is_second_try(&node->use->withdrawal, request->thread)))
        return true;
    return node_was_withdrawn(node, request->node, job->began);
}

int name_check_finish(struct core_job *job, struct core_node *node)
{
    /* A SETATTR holds its file's lock, which the notice may be waiting for by way of an unlink. */
    if (node_is_withdrawing(node) && job->request->kind != REQUEST_SETATTR)
        return job_park(job, node_waiters(node));
    if (may_overwrite(job->request))
        node_withdraw_removed_name(job->core, node);
    if (may_be_misled(job, node))
        return -ESTALE;
    if (job->error != 0 || !job->recheck)
        return job->error;

    struct core_dir *changing = dir_changing_name_of(node);
    if (changing)
        return job_park(job, &changing->waiters);
    if (++job->rounds > ROUNDS_MOST)
        return -ESTALE;
    job->recheck = false;
    name_check_start(job, node);
    return job->pending > 0 ? WAIT : 0;
}

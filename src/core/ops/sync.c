/*
 * FSYNCDIR and briskctl's sync. They own nothing. Each returns only when every change below its
 * directory that was answered before it began has ended, and then reports the failures among them.
 */
#include "cache/path.h"
#include "calls/ledger.h"
#include "ops/steps.h"

static int wait_below(struct job *job, const struct node *top)
{
    return job_wait_at(job, &(struct barrier){.before = job->began, .top = top});
}

int step_fsyncdir(struct job *job)
{
    const struct op *op = job_result(job, OP_SYNCDIR);

    if (!op) {
        if (wait_below(job, job->node) == WAIT)
            return WAIT;
        if (!(job->node->flags & NODE_GONE))
            return job_send(job, job_new_call(job, OP_SYNCDIR, job->node, NULL));
    }
    int error = ledger_report(job->core, job->request, job->node);
    return error == 0 && op ? op->error : error;
}

int step_sync(struct job *job)
{
    bool is_whole;
    struct node *node = resolve_cached(job->core, job->request->text, &is_whole);

    /* A name that is not cached, or not a directory, may be what is being removed. */
    if (wait_below(job, node_is_dir(node) ? node : node->parent) == WAIT)
        return WAIT;
    return ledger_report(job->core, job->request, is_whole ? node : NULL);
}

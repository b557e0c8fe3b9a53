/*
 * READLINK. It owns nothing. A link's text never changes, so it is kept with the node, and answers
 * for as long as the link's attributes may. Those who ask at once share one call.
 */
#include "cache/contents.h"
#include "cache/freshness.h"
#include "ops/rights.h"
#include "ops/steps.h"
#include "predict/reader.h"

static int answer(struct core_job *job, const char *text, size_t length)
{
    job->request->data = memcpy(xzalloc(length + 1), text, length);
    job->request->count = length;
    return 0;
}

static void text_arrived(struct core_call *call)
{
    contents_arrived(call->core, call->target, call->sent, &call->op);
}

static int ask_for_text(struct core_job *job)
{
    struct core_call *call = job_new_call(job, OP_READLINK, job->node, NULL);

    call->done = text_arrived;
    job_send(job, call, "the link's text is not cached");
    /* A local source answers as quickly, and may give the next link the same handle. */
    if (job->core->backend->can_peek && S_ISLNK(job->node->attr.mode))
        contents_expect(job->core, job->node, call->op.credentials)->asked = call->sent;
    return WAIT;
}

/* The text is known, but the link may be gone. */
static int ask_for_attributes(struct core_job *job)
{
    struct core_node *node = job->node;

    if (node->entry && !(node->flags & NODE_ATTR_EXPIRED) &&
        stat_run_miss(job->core, job_caller(job), node->parent->dir, node->entry, &job->page_wait))
        return job_park(job, &node->parent->dir->waiters);
    return job_send(job, job_new_call(job, OP_GETATTR, node, NULL), "the attributes are too old");
}

int step_readlink(struct core_job *job)
{
    struct core *core = job->core;
    struct core_node *node = job->node;
    const struct backend_op *op = job->call ? &job->call->op : NULL;

    if (op && op->error != 0)
        return op->error;
    if (op && op->kind == OP_READLINK)
        return answer(job, op->data, op->count);
    int result = rights_check_above(job, node);
    if (result != 0)
        return result;
    if (job->phase++ == 0 && core->backend->can_peek)
        reader_reads(core, job_process(job), node);

    const struct core_contents *text = node_contents(node);
    if (!text || (node->flags & NODE_GONE))
        return ask_for_text(job);
    if (!text->bytes)
        return job_park(job, &node->use->waiters);
    if (!op && !link_text_may_answer(core, node, job->began))
        return ask_for_attributes(job);
    return answer(job, text->bytes, text->size);
}

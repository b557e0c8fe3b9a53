/*
 * briskctl's refresh. It owns nothing. When it returns, nothing that was cached below its path will
 * answer a request, here or in the kernel, without the backend being asked again. It may wait for
 * notices, because its caller holds no lock in the kernel.
 */
#include "cache/attr.h"
#include "cache/doubt.h"
#include "cache/notice.h"
#include "cache/path.h"
#include "ops/steps.h"

static void forget(struct core *core, struct core_node *node)
{
    node_expire_attr(core, node);
    node_doubt_pages(node);
    if (node_is_dir(node) && node->dir)
        dir_doubt_all(core, node->dir);
    if (node->entry)
        node->entry->flags |= ENTRY_SUSPECT;
    doubt_raise(core, node);
}

/* A name that has left the cache has no doubt, but its withdrawal may still be under way. */
static int wait_for_kernel(struct core_job *job)
{
    struct core *core = job->core;

    if (job->since == 0 && doubts_are_heard(core))
        job->since = core_tick(core);
    if (job->since != 0 && notices_have_arrived(core, job->since))
        return 0;
    return job_park(job, &core->notice_waiters);
}

int step_refresh(struct core_job *job)
{
    struct core *core = job->core;
    bool is_whole;

    if (job->phase++ > 0)
        return wait_for_kernel(job);
    struct core_node *top = resolve_cached(core, job->request->text, &is_whole);
    job_set_subject(job, top);
    if (!is_whole && node_is_dir(top)) {
        dir_doubt_all(core, dir_of(core, top));
        return wait_for_kernel(job);
    }
    /* Marked first and forgotten after, because forgetting may free nodes that the table holds. */
    struct core_node **nodes = xreallocarray(NULL, core->nodes.count, sizeof(*nodes));
    size_t count = 0;
    table_for_each (link, &core->nodes) {
        struct core_node *node = container_of(link, struct core_node, link);
        if (node_is_at_or_below(node, top))
            nodes[count++] = node_ref(node);
    }
    for (size_t i = 0; i < count; i++) {
        forget(core, nodes[i]);
        node_unref(core, nodes[i]);
    }
    free(nodes);
    return wait_for_kernel(job);
}

/*
 * briskctl's refresh. It owns nothing. When it returns, nothing that was cached below its path will
 * answer a request, here or in the kernel, without the backend being asked again. So it waits until
 * the kernel has taken every notice, which it may do because its caller holds no lock there.
 */
#include "cache/attr.h"
#include "cache/node_id.h"
#include "cache/notice.h"
#include "cache/path.h"
#include "ops/steps.h"

/* Bounds the memory of the notices that are on their way. */
#define NODES_PER_ROUND 1024

static bool kernel_holds(const struct core *core, const struct core_node *node)
{
    return node->lookups > 0 || node == core->root;
}

static void forget(struct core *core, struct core_node *node)
{
    node_expire_attr(core, node);
    node_doubt_pages(node);
    if (node_is_dir(node) && node->dir)
        dir_doubt_all(core, node->dir);
    if (node->entry)
        node->entry->flags |= ENTRY_SUSPECT;
    if (kernel_holds(core, node))
        core->host->expire_attr(core->host, node->id);
}

static void forget_below(struct core *core, const struct core_node *top)
{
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
}

/* Expired attributes are not enough: a renamed file, or one that is open, answers by its handle. */
static void tell_kernel(struct core *core, struct core_node *node)
{
    if (node->entry)
        notice_send(core, node->parent, node->entry->name, NAME_IN_DOUBT, node, NULL);
    if (node_is_open(node))
        notice_drop_data(core, node);
}

/* False if the kernel had been told of every node already. */
static bool send_round(struct core_job *job)
{
    struct core *core = job->core;
    struct core_node *node;
    unsigned count = 0;

    while (count < NODES_PER_ROUND && (node = node_after_id(core, job->told_id))) {
        job->told_id = node->id;
        if (kernel_holds(core, node) && node_is_at_or_below(node, job->subject)) {
            tell_kernel(core, node);
            count++;
        }
    }
    job->told_at = core_tick(core);
    return count > 0;
}

int step_refresh(struct core_job *job)
{
    struct core *core = job->core;

    if (core->freeing)
        return -ESHUTDOWN;
    if (!job->committed) {
        bool is_whole;
        struct core_node *top = resolve_cached(core, job->request->text, &is_whole);

        job_set_subject(job, top);
        if (!is_whole && node_is_dir(top)) {
            dir_doubt_all(core, dir_of(core, top));
            return 0;
        }
        forget_below(core, top);
        /* The kernel is told even if briskctl stops waiting. */
        job->committed = true;
    }
    while (notices_have_arrived(core, job->told_at))
        if (!send_round(job))
            return 0;
    return job_park(job, &core->notice_waiters);
}

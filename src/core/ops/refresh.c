/*
 * briskctl's refresh. It owns nothing. When it returns, nothing that was cached below its path will
 * answer a request, here or in the kernel, without the backend being asked again.
 */
#include "cache/attr.h"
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
    if (node->lookups == 0 && node != core->root)
        return;
    /* With its attributes expired, the kernel cannot use a name without asking about the file. */
    core->host->expire_attr(core->host, node->id);
    if (node->entry)
        core->host->expire_name(core->host, node->parent->id, node->entry->name, NAME_IN_DOUBT,
                                NULL);
    if (node_is_open(node))
        core->host->drop_data(core->host, node->id, NULL);
}

int step_refresh(struct core_job *job)
{
    struct core *core = job->core;
    bool is_whole;

    if (job->phase++ > 0)
        return 0;
    struct core_node *top = resolve_cached(core, job->request->text, &is_whole);
    job_set_subject(job, top);
    if (!is_whole && node_is_dir(top)) {
        dir_doubt_all(core, dir_of(core, top));
        return 0;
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
    return job_drop_data(job, top);
}

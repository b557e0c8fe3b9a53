/* Makes and frees a file's `use`. It calls nothing else here, so every part of the cache may. */
#include "cache/dir.h"

struct core_file_use *node_use(struct core_node *node)
{
    assert(!node_is_dir(node));
    if (!node->use) {
        node->use = xzalloc(sizeof(*node->use));
        list_init(&node->use->files);
        list_init(&node->use->waiters);
        list_init(&node->use->aliases);
    }
    return node->use;
}

void node_trim_use(struct core_node *node)
{
    struct core_file_use *use = node->use;

    if (!use || node_is_open(node) || use_awaits_close(use) || use->stand_in || use->successor ||
        use->removals || use->locking || use->changes || !list_is_empty(&use->waiters) ||
        use->held || !list_is_empty(&use->aliases) || use->last_name || use->grants.first ||
        use->contents || use->withdrawal.notices || use->withdrawal.awaits_lookup)
        return;
    free(use->withdrawal.refused);
    free(use);
    node->use = NULL;
}

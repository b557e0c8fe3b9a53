/* x */
#include "describe.h"

#include "cache/budget.h"
#include "cache/freshness.h"

void node_describe(struct core *core, struct node *node, uint64_t now, struct found *found)
{
    found->attr = node->attr;
    found->attr.inode = node_map_inode(core, node, node->attr.volume, node->attr.inode);
    found->attr_lifetime = node_attr_lifetime(core, node, now);
    /* rm and find skip subdirectories that a stale count leaves out. 1 tells them not to count. */
    if (node_is_dir(node))
        found->attr.nlink = !(node->flags & NODE_GONE);
    else if (node_stand_in(node) && found->attr.nlink > 0)
        found->attr.nlink--;
}

/*
 * The kernel subtracts each removal from its own count, also from one that already leaves it out,
 * and refuses to link a file that it takes to have no names. A stat never sees this number.
 */
void node_describe_by_name(struct core *core, struct node *node, uint64_t now, struct found *found)
{
    node_describe(core, node, now, found);
    if (node->removals > 0 ||
        ((node->flags & NODE_HAS_OTHER_NAMES) && (node->flags & NODE_ATTR_EXPIRED)))
        found->attr.nlink += node->removals + 1;
}

void node_tell_kernel(struct core *core, struct node *node)
{
    node->lookups++;
    evict_cancel(core, node);
}

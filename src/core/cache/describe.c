/*
 * Turns nodes into the attributes that the kernel is told. A stat always gets the true link count,
 * and the kernel's own count never reaches zero while the file has a name.
 *
 * That takes care, because the kernel subtracts a removal from its count a moment after it has been
 * answered, even if it has been shown the new count meanwhile. At zero it refuses to link the file.
 * So until a notice shows that the removal has returned, a lookup gives one link too many, with no
 * lifetime. A stat gives the true count, and an invalidation sent just before makes the kernel pass
 * that reply on without keeping it.
 */
#include "describe.h"

#include "cache/budget.h"
#include "cache/names.h"
#include "cache/node_id.h"
#include "cache/notice.h"

/* That a draft has reached the backend is no change to the file. */
static void show_as_drafted(const struct core_node *node, struct backend_attr *attr)
{
    const struct core_birth *birth = node_birth(node);
    const struct core_last_draft *last =
        node_is_dir(node) && node->dir ? &node->dir->last_draft : NULL;

    if (last && last->exists && file_time_compare(attr->ctime, last->real_ctime) == 0) {
        attr->mtime = last->mtime;
        attr->ctime = last->ctime;
        attr->size = last->size;
    } else if (birth && file_time_compare(attr->ctime, birth->real_ctime) == 0) {
        attr->ctime = birth->shown_ctime;
    }
}

static void describe(struct core *core, struct core_node *node, uint64_t lifetime,
                     struct core_found *found)
{
    if (node_is_open(node) && node->use->own_size != node->attr.size)
        node->use->own_size = SIZE_UNSURE;
    found->attr_lifetime = node_may_have_stale_page(node) ? 0 : lifetime;
    found->attr = node->attr;
    found->attr.inode = node_inode(core, node);
    show_as_drafted(node, &found->attr);
    /* rm and find skip subdirectories that a stale count leaves out. 1 tells them not to count. */
    if (node_is_dir(node))
        found->attr.nlink = !(node->flags & NODE_GONE);
    else if (node_stand_in(node) && found->attr.nlink > 0)
        found->attr.nlink--;
    if (node_is_dir(node) && node->dir)
        node->dir->is_shown_early = node->dir->removals > 0;
}

static void removal_counted(struct core *core, struct core_node *node, uint64_t sent)
{
    struct core_last_name *last = node_last_name(node);

    if (last && last->removed_at < sent)
        last->removed_at = 0;
    node_unref(core, node);
}

/* Most such files are never looked at again, so the kernel is asked only when one is. */
static bool may_await_subtraction(struct core *core, struct core_node *node)
{
    struct core_last_name *last = node_last_name(node);

    if (!last || !last->removed_at)
        return false;
    if (!last->is_being_counted)
        notice_send(core, last->dir, last->name, NAME_CHANGED_HERE, node, removal_counted);
    last->is_being_counted = true;
    return true;
}

void node_describe_for_stat(struct core *core, struct core_node *node, uint64_t lifetime,
                            struct core_found *found)
{
    describe(core, node, lifetime, found);
    if (may_await_subtraction(core, node) && !(node->flags & NODE_HAS_NEWS))
        core->host->expire_attr(core->host, node->id);
    node->flags &= ~NODE_HAS_NEWS;
}

void node_describe_by_name(struct core *core, struct core_node *node, uint64_t lifetime,
                           struct core_found *found)
{
    describe(core, node, lifetime, found);
    found->node = node_id(core, node);
    found->generation = node_generation(core, node);
    if (node_is_dir(node))
        return;
    /* Changes that overlap can leave the count behind. It is at least the names known. */
    uint32_t least = max_u64(found->attr.nlink, 1 + (node->use ? node->use->alias_count : 0));
    uint32_t count = min_u64(
        (uint64_t)least + node_removals(node) + may_await_subtraction(core, node), UINT32_MAX);

    if (count != found->attr.nlink)
        found->attr_lifetime = 0;
    found->attr.nlink = count;
}

void node_tell_kernel(struct core *core, struct core_node *node)
{
    node->flags &= ~NODE_HAS_NEWS;
    evict_cancel(core, node);
}

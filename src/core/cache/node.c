/*
 * Owns the table of nodes, and their lives. A handle has one node that is not gone. A node is freed
 * when neither the kernel nor the core refers to it, and its type never changes, so a handle that
 * comes back as another type gets a new one.
 */
#include "node.h"

#include "cache/attr.h"
#include "cache/budget.h"
#include "cache/contents.h"
#include "cache/grant.h"
#include "cache/names.h"
#include "cache/node_id.h"
#include "cache/waiters.h"
#include "cache/xattrs.h"

#define FOREIGN_INODE (UINT64_C(1) << 63)

static struct core_node *find_hashed(const struct core *core, const uint8_t *handle, uint8_t length,
                                     uint32_t hash)
{
    for (struct table_link *link = table_find(&core->nodes, hash); link;
         link = table_find_next(link)) {
        struct core_node *node = container_of(link, struct core_node, link);
        if (!(node->flags & NODE_GONE) && node_has_handle(node, handle, length))
            return node;
    }
    return NULL;
}

struct core_node *node_find(const struct core *core, const uint8_t *handle, uint8_t length)
{
    return find_hashed(core, handle, length, table_hash(handle, length));
}

void node_disown_handle(struct core *core, struct core_node *node)
{
    if (node == core->root)
        return;
    node->flags |= NODE_GONE | NODE_DISOWNED;
    if (node->lookups > 0)
        core->host->expire_attr(core->host, node->id);
}

struct core_node *node_get(struct core *core, const uint8_t *handle, uint8_t handle_length,
                           const struct backend_attr *attr, uint64_t tick)
{
    uint32_t hash = table_hash(handle, handle_length);
    struct core_node *node = find_hashed(core, handle, handle_length, hash);

    if (node && !((node->attr.mode ^ attr->mode) & S_IFMT)) {
        node_learn_attr(core, node_ref(node), attr, tick);
        return node;
    }
    /* Of two files with one handle, the one that was seen later has it now. */
    bool is_outdated = node && tick < node->attr_tick;
    if (node && !is_outdated)
        node_disown_handle(core, node);

    node = xzalloc(max_u64(sizeof(*node), offsetof(struct core_node, handle) + handle_length));
    node->attr = *attr;
    node->attr_tick = tick;
    node->references = 1;
    node->flags = is_outdated ? NODE_GONE | NODE_DISOWNED : 0;
    node->handle_length = handle_length;
    memcpy(node->handle, handle, handle_length);
    table_insert(&core->nodes, &node->link, hash);
    cache_charge(core, node_bytes(node));
    return node;
}

struct core_node *node_new_early(struct core *core, const struct backend_attr *attr)
{
    struct core_node *node = xzalloc(BIRTH_OFFSET + sizeof(struct core_birth));
    /* It serves as the placeholder too, and no other mount or daemon comes up with the same. */
    const uint64_t key[] = {core->host->host_id, core->host->daemon_id, core_tick(core)};

    node->has_birth = true;
    node->attr = *attr;
    node->attr.inode = node_birth(node)->inode = stable_hash(key, sizeof(key)) | FOREIGN_INODE;
    node->attr_tick = core_tick(core);
    node->references = 1;
    node->handle_length = sizeof(key);
    memcpy(node->handle, key, sizeof(key));
    table_insert(&core->nodes, &node->link, table_hash(key, sizeof(key)));
    cache_charge(core, node_bytes(node));
    return node;
}

void node_set_handle(struct core *core, struct core_node *node, const struct backend_handle *handle)
{
    struct core_node *other = node_find(core, handle->bytes, handle->length);

    assert(node_lacks_handle(node));
    if (other)
        node_disown_handle(core, other);
    table_remove(&core->nodes, &node->link);
    node_birth(node)->has_handle = true;
    node->handle_length = handle->length;
    memcpy(node->handle, handle->bytes, handle->length);
    table_insert(&core->nodes, &node->link, table_hash(handle->bytes, handle->length));
}

static void node_free(struct core *core, struct core_node *node)
{
    evict_cancel(core, node);
    xattrs_drop(core, node);
    if (node_is_dir(node)) {
        dir_free(core, node->dir);
    } else if (node->use) {
        grants_free(core, &node->use->grants);
        contents_free(core, node->use->contents);
        free(node->use->withdrawal.refused);
        free(node->use);
    }
    node_id_release(core, node);
    table_remove(&core->nodes, &node->link);
    cache_refund(core, node_bytes(node));
    free(node);
}

void node_unref(struct core *core, struct core_node *node)
{
    while (node && --node->references == 0 && node->lookups == 0) {
        struct core_node *parent = node->parent;

        node_free(core, node);
        node = parent;
    }
    if (node && (node->flags & NODE_UNWANTED))
        evict_review(core, node);
}

void node_free_all(struct core *core)
{
    /* An extra reference each keeps the table still while the directories are emptied. */
    table_for_each (link, &core->nodes)
        node_ref(container_of(link, struct core_node, link));
    table_for_each (link, &core->nodes)
        node_forgotten(core, container_of(link, struct core_node, link));
    list_for_each (dir, &core->dirs, struct core_dir, all_link)
        dir_clear(core, dir);
    table_for_each (link, &core->nodes)
        node_free(core, container_of(link, struct core_node, link));
    table_trim(&core->nodes);
    table_trim(&core->aliases);
}

void node_end_removal(struct core *core, struct core_node *node)
{
    assert(node_removals(node) > 0);
    if (--node->use->removals > 0)
        return;
    waiters_wake(core, &node->use->waiters);
    node_trim_use(node);
}

void node_lost_link(struct core *core, struct core_node *node)
{
    node_expire_attr(core, node);
    /* With other names about, the count may already leave this one out. */
    if (!node_is_dir(node) && (node->attr.nlink > 1 || node_stand_in(node) || node->entry)) {
        node->attr.nlink -= node->attr.nlink > 1;
        if (node->lookups > 0)
            core->host->expire_attr(core->host, node->id);
        return;
    }
    /* Only a server that gave the root's handle to an entry leads here with it. */
    if (node == core->root)
        return;
    node->attr.nlink = 0;
    node->flags |= NODE_GONE;
    if (node_is_dir(node) && node->dir)
        dir_clear(core, node->dir);
}

uint64_t node_map_inode(const struct core *core, const struct core_node *node, uint64_t volume,
                        uint64_t inode)
{
    uint64_t key[3] = {volume, inode, 0};

    /* Some servers give every snapshot the volume and the inode numbers of the original. */
    if (node->flags & NODE_IN_SNAPSHOT)
        key[2] = stable_hash(node->handle, node->handle_length);
    else if (volume == core->root_volume && inode != 0)
        return inode;
    return stable_hash(key, sizeof(key)) | FOREIGN_INODE;
}

uint64_t node_inode(const struct core *core, const struct core_node *node)
{
    return node->has_birth ? node_birth(node)->inode
                           : node_map_inode(core, node, node->attr.volume, node->attr.inode);
}

void node_doubt_path(struct core *core, struct core_node *node)
{
    node_expire_attr(core, node);
    for (; node; node = node->parent)
        if (node->entry)
            node->entry->flags |= ENTRY_SUSPECT;
}

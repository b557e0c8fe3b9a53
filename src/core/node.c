#include "node.h"

#include "evict.h"
#include "node_id.h"
#include "stand_in.h"

/* Inode numbers from other volumes are hashed into the upper half. */
#define FOREIGN_INODE (UINT64_C(1) << 63)

size_t node_bytes(const struct node *node)
{
    return offsetof(struct node, handle) + node->handle_length;
}

bool node_has_handle(const struct node *node, const uint8_t *handle, uint8_t length)
{
    return node->handle_length == length && memcmp(node->handle, handle, length) == 0;
}

struct node *node_get(struct core *core, const uint8_t *handle, uint8_t handle_length,
                      const struct attr *attr, uint64_t tick)
{
    uint32_t hash = table_hash(handle, handle_length);
    struct node *node;

    for (struct table_link *link = table_find(&core->nodes, hash); link;
         link = table_find_next(link)) {
        node = container_of(link, struct node, link);
        /* Another type means a reused handle, and the kernel needs a new node id for it. */
        if ((node->flags & NODE_GONE) || !node_has_handle(node, handle, handle_length) ||
            ((node->attr.mode ^ attr->mode) & S_IFMT))
            continue;
        node_learn_attr(core, node_ref(node), attr, tick);
        return node;
    }

    node = xzalloc(max_u64(sizeof(*node), offsetof(struct node, handle) + handle_length));
    node->attr = *attr;
    node->attr_tick = tick;
    node->references = 1;
    node->handle_length = handle_length;
    memcpy(node->handle, handle, handle_length);
    table_insert(&core->nodes, &node->link, hash);
    cache_charge(core, node_bytes(node));
    return node;
}

static void node_free(struct core *core, struct node *node)
{
    evict_cancel(core, node);
    if (node_is_dir(node))
        dir_free(core, node->dir);
    else
        free(node->use);
    node_id_release(core, node);
    table_remove(&core->nodes, &node->link);
    cache_refund(core, node_bytes(node));
    free(node);
}

void node_unref(struct core *core, struct node *node)
{
    while (node && --node->references == 0 && node->lookups == 0) {
        struct node *parent = node->parent;

        node_free(core, node);
        node = parent;
    }
    if (node && (node->flags & NODE_UNWANTED))
        evict_review(core, node);
}

void core_forget(struct core *core, uint64_t id, uint64_t lookups)
{
    struct node *node = node_by_id(core, id);

    if (!node)
        return;
    node->lookups -= min_u64(lookups, node->lookups);
    if (node->lookups == 0)
        node->flags &= ~NODE_HAS_OTHER_NAMES;
    node_unref(core, node_ref(node));
}

void node_free_all(struct core *core)
{
    /* An extra reference each keeps the table still while the directories are emptied. */
    table_for_each (link, &core->nodes)
        node_ref(container_of(link, struct node, link));
    list_for_each (dir, &core->dirs, struct dir, all_link)
        dir_clear(core, dir);
    table_for_each (link, &core->nodes)
        node_free(core, container_of(link, struct node, link));
    table_trim(&core->nodes);
}

void node_doubt_pages(struct node *node)
{
    node->flags &= ~NODE_PAGES_CURRENT;
    if (!node_is_dir(node) && node->use)
        node->use->page_dropper = NULL;
}

static void take_attr(struct core *core, struct node *node, const struct attr *attr, uint64_t sent,
                      bool own_change)
{
    bool same_version = attr_same_version(&node->attr, attr);
    bool same_rights =
        node->attr.mode == attr->mode && node->attr.uid == attr->uid && node->attr.gid == attr->gid;
    struct dir *dir = node_is_dir(node) ? node->dir : NULL;

    if (!same_version) {
        node->quiet_checks = 0;
        node_doubt_pages(node);
        if (dir)
            dir_learn_version(core, dir, attr, sent, own_change);
    } else if (node->quiet_checks < 16 && sent > node->attr_tick + node_cache_time(core, node)) {
        node->quiet_checks++;
    }
    if (dir && !same_rights) {
        dir->rights_doubted_at = sent;
        if (!own_change) {
            dir->mode_changed_at = core_tick(core);
            if (node->lookups > 0 || node == core->root)
                core->host->expire_attr(core->host, node->id);
        }
    }
    node->attr = *attr;
    node->flags &= ~(NODE_ATTR_EXPIRED | NODE_CONTENT_UNSURE);
}

static bool describes(const struct node *node, const struct attr *attr)
{
    return attr->mode != 0 && !((node->attr.mode ^ attr->mode) & S_IFMT);
}

void node_learn_attr(struct core *core, struct node *node, const struct attr *attr, uint64_t sent)
{
    if (!describes(node, attr))
        return;
    if (sent < node->attr_tick) {
        if (node_is_dir(node) && node->dir && attr_same_version(attr, &node->attr))
            dir_learn_version_earlier(node->dir, sent);
        return;
    }
    take_attr(core, node, attr, sent, false);
    node->attr_tick = sent;
}

void node_changed(struct core *core, struct node *node, const struct attr *attr, uint64_t sent)
{
    if (!describes(node, attr)) {
        node_expire_attr(core, node);
        node->flags |= NODE_CONTENT_UNSURE;
        node_doubt_pages(node);
        if (node_is_dir(node) && node->dir)
            node->dir->expects_new_version = true;
        return;
    }
    /* Changes that overlap may be answered in any order. Their ctimes tell which ran last. */
    int order = file_time_compare(attr->ctime, node->attr.ctime);
    bool overlapped = sent < node->attr_tick;
    bool ambiguous =
        overlapped && !node_is_dir(node) && (order <= 0 || (node->flags & NODE_ATTR_EXPIRED));

    if (!overlapped || order >= 0)
        take_attr(core, node, attr, sent, true);
    if (ambiguous)
        node->flags |= NODE_ATTR_EXPIRED | NODE_CONTENT_UNSURE;
    node->attr_tick = core_tick(core);
}

void node_extended(struct core *core, struct node *node, uint64_t end)
{
    int64_t now = loop_wall_clock(core->loop);

    /* The tick stays: the rest must go on ageing, and the buffer corrects replies in flight. */
    node->attr.size = max_u64(node->attr.size, end);
    node->attr.blocks = max_u64(node->attr.blocks, (end + 511) / 512);
    node->attr.mtime = (struct file_time){now / (int64_t)SECOND, now % (int64_t)SECOND};
}

void node_expire_attr(struct core *core, struct node *node)
{
    node->flags |= NODE_ATTR_EXPIRED;
    node->attr_tick = core_tick(core);
}

void node_lost_link(struct core *core, struct node *node)
{
    node_expire_attr(core, node);
    /* With other names about, the count may already leave this one out. */
    if (!node_is_dir(node) &&
        (node->attr.nlink > 1 || node_stand_in(node) || (node->flags & NODE_HAS_OTHER_NAMES))) {
        node->attr.nlink -= node->attr.nlink > 1;
        if (node->lookups > 0)
            core->host->expire_attr(core->host, node->id);
        return;
    }
    node->attr.nlink = 0;
    node->flags |= NODE_GONE;
    if (node_is_dir(node) && node->dir)
        dir_clear(core, node->dir);
}

uint64_t node_cache_time(const struct core *core, const struct node *node)
{
    uint64_t least = node_is_dir(node) ? core->config.acdirmin : core->config.acregmin;
    uint64_t most = node_is_dir(node) ? core->config.acdirmax : core->config.acregmax;

    return least > most >> node->quiet_checks ? most : least << node->quiet_checks;
}

uint64_t node_attr_lifetime(const struct core *core, const struct node *node, uint64_t now)
{
    if ((node->flags & NODE_ATTR_EXPIRED) || node->removals > 0)
        return 0;
    if (!node_is_dir(node) && node->use && node->use->passthrough_writers > 0)
        return 0;
    return time_left(node->attr_tick, node_cache_time(core, node), now);
}

bool node_was_still(struct core *core, const struct attr *attr, uint64_t tick)
{
    int64_t then = loop_wall_clock(core->loop) - (int64_t)(core_tick(core) - tick + STILL_TIME);
    struct file_time limit = {then / (int64_t)SECOND, then % (int64_t)SECOND};

    return file_time_compare(attr->ctime, limit) <= 0 && file_time_compare(attr->mtime, limit) <= 0;
}

uint64_t node_map_inode(const struct core *core, const struct node *node, uint64_t volume,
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

bool name_is_snapshot(const char *name)
{
    static const char *const names[] = {".snapshot", ".snapshots", ".snap",    ".zfs",
                                        ".ckpt",     "~snapshot",  "#snapshot"};

    if (!name_may_be_unlisted(name))
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

static void set_parent(struct core *core, struct node *node, struct node *parent)
{
    struct node *old = node->parent;

    node->parent = parent ? node_ref(parent) : NULL;
    node_unref(core, old);
}

void node_set_name(struct core *core, struct node *node, struct node *parent, struct entry *entry)
{
    if (node->entry == entry || node == core->root)
        return;
    /* Decided once, so that an inode number never changes under the kernel. */
    if (!node->parent && node->lookups == 0 && !entry->page && name_is_snapshot(entry->name) &&
        node_is_dir(node))
        node->flags |= NODE_IN_SNAPSHOT;
    if (!node->parent && node->lookups == 0)
        node->flags |= parent->flags & NODE_IN_SNAPSHOT;

    if (node_is_dir(node) && node->parent != parent) {
        if (node == parent)
            return;
        /* Somebody else has moved it below what we took for its own descendant. */
        for (struct node *above = parent; above; above = above->parent) {
            if (above->parent != node)
                continue;
            if (above->entry)
                above->entry->flags |= ENTRY_SUSPECT;
            above->entry = NULL;
            set_parent(core, above, NULL);
            break;
        }
    }
    /* A directory has one name, so the old one is probably gone. */
    if (node_is_dir(node) && node->entry)
        node->entry->flags |= ENTRY_SUSPECT;
    if (!node_is_dir(node) && node->entry && node->lookups > 0)
        node->flags |= NODE_HAS_OTHER_NAMES;
    node->entry = entry;
    set_parent(core, node, parent);
}

void node_distrust_name(struct core *core, struct node *node)
{
    node->flags |= NODE_HAS_DEAD_NAME;
    core->last_dead_name = core_tick(core);
}

void node_doubt_path(struct core *core, struct node *node)
{
    node_expire_attr(core, node);
    for (; node; node = node->parent)
        if (node->entry)
            node->entry->flags |= ENTRY_SUSPECT;
}

bool node_is_at_or_below(const struct node *node, const struct node *top)
{
    for (; node; node = node->parent)
        if (node == top || node_has_handle(node, top->handle, top->handle_length))
            return true;
    return false;
}

struct node *node_locate(const struct node *node, const char **name)
{
    const struct stand_in *stand_in = node_stand_in(node);

    *name = stand_in ? stand_in->name : node->entry ? node->entry->name : NULL;
    return stand_in ? stand_in->dir : node->parent;
}

char *node_path(const struct core *core, const struct node *node, const char *name, bool lenient)
{
    size_t length = name ? strlen(name) + 1 : 0;
    const char *part;

    for (const struct node *at = node; at && at != core->root;) {
        at = node_locate(at, &part);
        if (!lenient && (!part || !at))
            return NULL;
        length += strlen(part ? part : "?") + 1;
    }

    char *path = xzalloc(length + 1), *start = path + length;
    for (part = name; start > path; part = NULL) {
        if (!part && node)
            node = node_locate(node, &part);
        size_t size = strlen(part ? part : "?");
        start -= size + 1;
        memcpy(start, part ? part : "?", size);
        start[size] = start + size + 1 == path + length ? '\0' : '/';
    }
    return path;
}

struct file_use *node_use(struct node *node)
{
    assert(!node_is_dir(node));
    if (!node->use) {
        node->use = xzalloc(sizeof(*node->use));
        list_init(&node->use->files);
        list_init(&node->use->waiters);
    }
    return node->use;
}

void node_trim_use(struct node *node)
{
    struct file_use *use = node->use;

    if (!use || node_is_open(node) || use->closing || use->stand_in || use->successor ||
        use->locking || use->truncations || !list_is_empty(&use->waiters))
        return;
    free(use);
    node->use = NULL;
}

struct stand_in *node_stand_in(const struct node *node)
{
    if (node_is_dir(node))
        return node->dir ? node->dir->stand_in : NULL;
    return node->use ? node->use->stand_in : NULL;
}

bool node_is_open(const struct node *node)
{
    return !node_is_dir(node) && node->use &&
           (node->use->opening > 0 || !list_is_empty(&node->use->files));
}

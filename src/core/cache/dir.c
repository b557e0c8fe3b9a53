/*
 * Owns each directory's index of names. A name has one entry at most. A reply changes an entry only
 * if its call was sent after the entry's tick, and never while the entry is being removed. A name
 * that comes back gets a new entry, so its old place in a listing stays a gap.
 */
#include "dir.h"

#include "cache/attr.h"
#include "cache/budget.h"
#include "cache/grant.h"
#include "cache/listing.h"
#include "cache/names.h"
#include "cache/special_names.h"

#include <dirent.h>

#define ABSENT_ENTRIES_KEPT 512

struct core_dir *dir_of(struct core *core, struct core_node *node)
{
    assert(node_is_dir(node));
    if (node->dir)
        return node->dir;

    struct core_dir *dir = node->dir = xzalloc(sizeof(*dir));
    dir->node = node;
    dir_note_version(core, dir, &node->attr, node->attr_tick);
    list_init(&dir->waiters);
    list_init(&dir->reads);
    list_init(&dir->stale_calls);
    list_init(&dir->open_dirs);
    list_append(&core->dirs, &dir->all_link);
    cache_charge(core, sizeof(*dir));
    return dir;
}

void dir_clear(struct core *core, struct core_dir *dir)
{
    listing_drop(core, dir);
    dir->complete_at = 0;
    table_for_each (link, &dir->names) {
        struct core_entry *entry = container_of(link, struct core_entry, link);
        if (entry->state != ENTRY_REMOVING)
            dir_retire(core, dir, entry);
    }
    table_trim(&dir->names);
}

void dir_free(struct core *core, struct core_dir *dir)
{
    if (!dir)
        return;
    assert(list_is_empty(&dir->waiters) && list_is_empty(&dir->reads));
    dir_clear(core, dir);
    grants_free(core, &dir->grants);
    list_remove(&dir->all_link);
    list_remove(&dir->lru_link);
    cache_refund(core, sizeof(*dir));
    free(dir);
}

static struct core_entry *find_hashed(const struct core_dir *dir, const char *name, uint32_t hash)
{
    for (struct table_link *link = table_find(&dir->names, hash); link;
         link = table_find_next(link)) {
        struct core_entry *entry = container_of(link, struct core_entry, link);
        if (strcmp(entry->name, name) == 0)
            return entry;
    }
    return NULL;
}

struct core_entry *dir_find(const struct core_dir *dir, const char *name)
{
    return find_hashed(dir, name, table_hash(name, strlen(name)));
}

static struct core_entry *entry_new(struct core *core, struct core_dir *dir, const char *name,
                                    uint32_t hash, enum core_entry_state state)
{
    struct core_entry *entry = xzalloc(entry_bytes(name));

    memcpy(entry->name, name, strlen(name) + 1);
    entry->references = 1;
    entry->state = ENTRY_RETIRED;
    dir_set_state(dir, entry, state);
    table_insert(&dir->names, &entry->link, hash);
    core->stats.entries++;
    cache_charge(core, entry_bytes(name) + BUCKET_BYTES);
    cache_touch(core, dir);
    return entry;
}

void dir_set_state(struct core_dir *dir, struct core_entry *entry, enum core_entry_state state)
{
    dir->live += (state == ENTRY_LIVE) - (entry->state == ENTRY_LIVE);
    dir->absent += (state == ENTRY_ABSENT) - (entry->state == ENTRY_ABSENT);
    entry->state = state;
}

void dir_drop_node(struct core *core, struct core_entry *entry)
{
    struct core_node *node = entry_node(entry);

    if (!node)
        return;
    entry->flags &= ~ENTRY_HAS_NODE;
    entry->inode = node_inode(core, node);
    node_drop_name(core, node, entry);
    node_unref(core, node);
}

static void set_node(struct core *core, struct core_dir *dir, struct core_entry *entry,
                     struct core_node *node)
{
    if (entry_node(entry) != node) {
        node_ref(node);
        /* Another file may have another place in the server's listing. */
        if (entry_node(entry))
            entry->flags &= ~ENTRY_FETCHED;
        dir_drop_node(core, entry);
        entry->node = node;
        entry->flags |= ENTRY_HAS_NODE;
        entry->type = IFTODT(node->attr.mode);
    }
    entry->flags &= ~ENTRY_SUSPECT;
    node_add_name(core, node, dir->node, entry);
}

void dir_retire(struct core *core, struct core_dir *dir, struct core_entry *entry)
{
    table_remove(&dir->names, &entry->link);
    dir_set_state(dir, entry, ENTRY_RETIRED);
    core->stats.entries--;
    dir_drop_node(core, entry);
    entry_unref(core, entry);
}

uint64_t dir_oldest_read(const struct core_dir *dir)
{
    uint64_t oldest = UINT64_MAX;

    if (!list_is_empty(&dir->reads))
        oldest = container_of(dir->reads.next, struct core_name_read, link)->sent;
    if (dir->listing && dir->listing->fetching)
        oldest = min_u64(oldest, dir->listing->started);
    return oldest;
}

/* Runs only when the absent entries are much of the index, so the cost per entry is fixed. */
static void purge_absent(struct core *core, struct core_dir *dir)
{
    if (dir->absent < ABSENT_ENTRIES_KEPT + 2 * dir->absent_kept + dir->live)
        return;
    uint64_t oldest_read = dir_oldest_read(dir);
    table_for_each (link, &dir->names) {
        struct core_entry *entry = container_of(link, struct core_entry, link);
        if (entry->state == ENTRY_ABSENT && entry->tick < oldest_read)
            dir_retire(core, dir, entry);
    }
    table_trim(&dir->names);
    dir->absent_kept = dir->absent;
}

/* A name that comes back gets a new entry: its old place in a listing must stay a gap. */
static struct core_entry *renew(struct core *core, struct core_dir *dir, struct core_entry *old,
                                const char *name, uint32_t hash)
{
    uint32_t page = old ? old->page : 0;
    uint8_t history = old ? old->flags & ENTRY_HISTORY : 0;

    if (old)
        dir_retire(core, dir, old);
    struct core_entry *entry = entry_new(core, dir, name, hash, ENTRY_LIVE);
    entry->page = page;
    entry->flags = history | (hash == dir->contested_hash ? ENTRY_CONTESTED : 0);
    return entry;
}

/* The name may have been taken, or may only be left out of listings. A lookup will tell. */
static void doubt_in_kernel(struct core *core, struct core_dir *dir, struct core_entry *entry)
{
    entry->flags |= ENTRY_SUSPECT;
    if (entry->lease_end)
        core->host->expire_name(core->host, dir->node->id, entry->name, NAME_IN_DOUBT, NULL);
}

static void learn_name_only(struct core *core, struct core_dir *dir, struct core_entry *entry,
                            const struct backend_page_entry *found)
{
    struct core_node *node = entry_node(entry);
    bool same_type = found->type == DT_UNKNOWN || found->type == entry->type;

    if (node && same_type && node->attr.inode == found->attr.inode)
        return;
    /* A mount point is listed with the number of the directory that it covers. */
    if (node && same_type && node_is_dir(node)) {
        doubt_in_kernel(core, dir, entry);
        return;
    }
    entry_taken(core, dir->node, entry, FATE_REPLACED);
    dir_drop_node(core, entry);
    entry->inode = node_map_inode(core, dir->node, dir->node->attr.volume, found->attr.inode);
    entry->type = found->type;
}

void dir_prepare_to_learn(const struct core *core, const struct core_dir *dir,
                          const struct backend_page_entry *found, size_t count)
{
    uint32_t names[LEARNT_TOGETHER], handles[LEARNT_TOGETHER];

    count = min_u64(count, LEARNT_TOGETHER);
    for (size_t i = 0; i < count; i++) {
        names[i] = table_hash(found[i].name, strlen(found[i].name));
        handles[i] =
            found[i].handle_length ? table_hash(found[i].handle, found[i].handle_length) : 0;
    }
    table_prefetch(&dir->names, names, count);
    table_prefetch(&core->nodes, handles, count);
}

struct core_entry *dir_learn(struct core *core, struct core_dir *dir,
                             const struct backend_page_entry *found, uint64_t sent)
{
    uint32_t hash = table_hash(found->name, strlen(found->name));
    struct core_entry *entry = find_hashed(dir, found->name, hash);

    if (entry_outranks(entry, sent))
        return entry;
    if (!entry_is(entry, ENTRY_LIVE))
        entry = renew(core, dir, entry, found->name, hash);

    if (found->handle_length == 0 || found->attr.mode == 0) {
        learn_name_only(core, dir, entry, found);
    } else {
        struct core_node *node =
            node_get(core, found->handle, found->handle_length, &found->attr, sent);

        if (entry_node(entry) != node)
            entry_taken(core, dir->node, entry, FATE_REPLACED);
        set_node(core, dir, entry, node);
        node_unref(core, node);
    }
    entry->tick = sent;
    return entry;
}

static void make_absent(struct core *core, struct core_dir *dir, const char *name, uint64_t tick,
                        uint8_t flags)
{
    purge_absent(core, dir);

    uint32_t hash = table_hash(name, strlen(name));
    struct core_entry *entry = find_hashed(dir, name, hash);
    if (!entry)
        entry = entry_new(core, dir, name, hash, ENTRY_ABSENT);
    dir_set_state(dir, entry, ENTRY_ABSENT);
    dir_drop_node(core, entry);
    entry->flags = (entry->flags & (ENTRY_FETCHED | ENTRY_HISTORY)) | flags;
    entry->tick = tick;
}

static enum core_fate fate_of_lost_name(const struct core_dir *dir)
{
    return dir_fate(dir->node) == FATE_REPLACED ? FATE_REPLACED : FATE_REMOVED;
}

void dir_learn_absent(struct core *core, struct core_dir *dir, const char *name, uint64_t sent)
{
    struct core_entry *entry = dir_find(dir, name);

    if (entry_outranks(entry, sent))
        return;
    if (entry_is(entry, ENTRY_LIVE))
        entry_taken(core, dir->node, entry, fate_of_lost_name(dir));
    make_absent(core, dir, name, sent, 0);
}

void dir_learn_unreachable(struct core *core, struct core_dir *dir, const char *name, uint64_t sent)
{
    struct core_entry *entry = dir_find(dir, name);

    if (entry_is(entry, ENTRY_LIVE) && !entry_outranks(entry, sent)) {
        entry_taken(core, dir->node, entry, fate_of_lost_name(dir));
        dir_drop_node(core, entry);
        entry->tick = sent;
    }
    dir_doubt_name(core, dir, name);
}

void dir_learn_complete(struct core *core, struct core_dir *dir, uint64_t started,
                        uint32_t first_page)
{
    dir->complete_at = started;
    table_for_each (link, &dir->names) {
        struct core_entry *entry = container_of(link, struct core_entry, link);

        if (entry->state != ENTRY_LIVE || entry->page >= first_page ||
            entry_outranks(entry, started - 1))
            continue;
        if (entry->page == 0 && name_may_be_unlisted(entry->name)) {
            doubt_in_kernel(core, dir, entry);
            continue;
        }
        entry_taken(core, dir->node, entry, FATE_REMOVED);
        dir_set_state(dir, entry, ENTRY_ABSENT);
        dir_drop_node(core, entry);
        entry->tick = started;
    }
    purge_absent(core, dir);
}

struct core_entry *dir_name_added(struct core *core, struct core_dir *dir, const char *name,
                                  struct core_node *node, bool is_new)
{
    uint32_t hash = table_hash(name, strlen(name));
    struct core_entry *entry = find_hashed(dir, name, hash);

    if (is_new || !entry_is(entry, ENTRY_LIVE))
        entry = renew(core, dir, entry, name, hash);
    /* Every pass on the fetch began before this, so it counts as listed and gets no place. */
    if (is_new && dir->listing && dir->listing->fetching)
        entry->page = dir->listing->first_page;
    entry->flags &= ~ENTRY_FETCHED;
    entry->tick = core_tick(core);
    if (node) {
        set_node(core, dir, entry, node);
    } else {
        dir_drop_node(core, entry);
        entry->inode = UINT64_MAX;
        entry->type = DT_UNKNOWN;
    }
    if (core->backend->ignores_case)
        dir->doubted_at = entry->tick;
    return entry;
}

void dir_name_removed(struct core *core, struct core_dir *dir, const char *name)
{
    make_absent(core, dir, name, core_tick(core), ENTRY_REMOVED_HERE);
    /* Which of our names it was, only the server's rules of case can say. */
    if (core->backend->ignores_case)
        dir->doubted_at = core_tick(core);
    listing_edited(core, dir, core->backend->ignores_case);
}

void dir_doubt_name(struct core *core, struct core_dir *dir, const char *name)
{
    struct core_entry *entry = dir_find(dir, name);

    if (entry)
        entry->flags |= ENTRY_SUSPECT;
    dir->complete_at = 0;
    listing_edited(core, dir, true);
}

void dir_doubt_all(struct core *core, struct core_dir *dir)
{
    dir->doubted_at = dir->grants.doubted_at = dir->default_acl.doubted_at = core_tick(core);
    listing_edited(core, dir, true);
}

void dir_mark_volatile(struct core *core, struct core_dir *dir, struct core_entry *entry)
{
    entry->flags |= ENTRY_VOLATILE;
    dir->name_replaced_at = core_tick(core);
}

void dir_mark_contested(struct core_dir *dir, const char *name)
{
    struct core_entry *entry = dir_find(dir, name);

    if (entry)
        entry->flags |= ENTRY_CONTESTED;
    dir->contested_hash = table_hash(name, strlen(name));
}

enum core_fate dir_fate(const struct core_node *node)
{
    for (; node; node = node->parent) {
        if (node->flags & NODE_GONE)
            return FATE_REMOVED;
        if (!node->dir || !node->dir->is_stale)
            break;
        if (node->dir->name_fate != FATE_UNKNOWN)
            return node->dir->name_fate;
    }
    return FATE_UNKNOWN;
}

bool dir_seems_removed(const struct core_node *node)
{
    return (node->dir && node->dir->name_fate == FATE_REMOVED) || dir_fate(node) == FATE_REMOVED;
}

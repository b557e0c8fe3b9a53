/*
 * Owns the link between nodes and entries, and the record of which names the kernel may be using.
 *
 * Every entry that leads to a file is its first name or one of its aliases. A directory has only a
 * first name: the one under which the kernel has it. Each name holds a reference to its directory,
 * and the chain of parents has no cycle.
 *
 * OPEN carries a node and no name, so these rules keep a stale name from reaching a file:
 *
 *   - Only a first name is ever leased, that is, given a timeout. Every use of another begins with
 *     a lookup.
 *   - A name that was leased, or was answered from the cache, is unchecked. An open confirms all of
 *     its node's unchecked names with the backend.
 *   - When another client has taken an unchecked name, it is withdrawn. The node's id is
 *     retired, so each request that followed the name gets ESTALE, and the retry meets a new id.
 *   - A removal made here takes an unchecked name out of the index, so no open can confirm it.
 *     Unless a lookup or the directory's stamps show that it was still the file's, it counts as
 *     taken once somebody tries to overwrite the file.
 *   - A directory or an open file must keep its id. There the kernel is told to look the name up
 *     again, and the opens that come before it has heard get ESTALE. A file that has been closed by
 *     then loses its id after all.
 *   - An open that was already past the name can come later still. So such a file cannot be
 *     overwritten until the backend has found it by another name. And an open file that is known to
 *     have several is looked up afresh each time, so that none of them is unchecked.
 */
#include "names.h"

#include "cache/attr.h"
#include "cache/budget.h"
#include "cache/node_id.h"
#include "cache/notice.h"
#include "cache/special_names.h"
#include "cache/waiters.h"

struct list *node_aliases(const struct core_node *node)
{
    static struct list none = {&none, &none};

    return node_has_aliases(node) ? &node->use->aliases : &none;
}

static struct core_alias *find_alias(const struct core *core, const struct core_entry *entry)
{
    struct table_link *link = table_find(&core->aliases, table_hash_pointer(entry));

    while (link && container_of(link, struct core_alias, table_link)->entry != entry)
        link = table_find_next(link);
    return link ? container_of(link, struct core_alias, table_link) : NULL;
}

/* The first alias of a file also costs it a `use`. */
#define ALIAS_BYTES (sizeof(struct core_alias) + sizeof(struct core_file_use))

static struct core_alias *alias_new(struct core *core, struct core_node *node,
                                    struct core_node *dir, struct core_entry *entry)
{
    struct core_alias *alias = xmalloc(sizeof(*alias));

    *alias = (struct core_alias){.dir = node_ref(dir), .entry = entry, .is_settled = true};
    table_insert(&core->aliases, &alias->table_link, table_hash_pointer(entry));
    list_append(&node_use(node)->aliases, &alias->link);
    node->use->alias_count++;
    cache_charge(core, ALIAS_BYTES);
    return alias;
}

static void alias_free(struct core *core, struct core_node *node, struct core_alias *alias)
{
    node->use->alias_count--;
    table_remove(&core->aliases, &alias->table_link);
    list_remove(&alias->link);
    cache_refund(core, ALIAS_BYTES);
    node_unref(core, alias->dir);
    free(alias);
}

static void note_asked(struct core_node *node, struct core_alias *alias, uint64_t asked_at)
{
    /* The kernel has it now, even if it forgot the file while this lookup was waiting. */
    alias->asked_at = max_u64(max_u64(alias->asked_at, asked_at), node->use->forgotten_at + 1);
    alias->is_settled = false;
    list_remove(&alias->link);
    list_insert_after(&node->use->aliases, &alias->link);
}

/* Once the backend has shown the name after a lookup began, that lookup was right in time. */
static bool is_unchecked(const struct core_node *node, const struct core_alias *alias)
{
    return alias->asked_at > max_u64(alias->entry->tick, node->use->forgotten_at);
}

struct core_alias *node_next_unchecked(struct core_node *node, struct core_alias *alias)
{
    struct list *aliases = node_aliases(node), *before = alias ? &alias->link : aliases;

    while ((alias = list_item_or_null(before->next, aliases, struct core_alias, link)) &&
           !alias->is_settled) {
        if (is_unchecked(node, alias))
            return alias;
        alias->is_settled = true;
        list_remove(&alias->link);
        list_append(aliases, &alias->link);
    }
    return NULL;
}

static void set_first_name(struct core *core, struct core_node *node, struct core_node *dir,
                           struct core_entry *entry)
{
    struct core_node *old = node->parent;

    node->entry = entry;
    node->parent = dir ? node_ref(dir) : NULL;
    node_unref(core, old);
}

static void move_dir(struct core *core, struct core_node *node, struct core_node *parent,
                     struct core_entry *entry)
{
    if (node == parent || node == core->root || node->entry == entry)
        return;
    /* Somebody else may have moved it below what we took for its own descendant. */
    for (struct core_node *above = parent; above && node->parent != parent; above = above->parent) {
        if (above->parent != node)
            continue;
        if (above->entry)
            above->entry->flags |= ENTRY_SUSPECT;
        set_first_name(core, above, NULL, NULL);
        break;
    }
    if (node->entry)
        node->entry->flags |= ENTRY_SUSPECT;
    if (node->dir)
        node->dir->name_fate = FATE_UNKNOWN;
    set_first_name(core, node, parent, entry);
}

void node_add_name(struct core *core, struct core_node *node, struct core_node *dir,
                   struct core_entry *entry)
{
    /* Decided once, so that an inode number never changes under the kernel. */
    if (!node->parent && node->lookups == 0 && node != core->root) {
        bool is_snapshot = node_is_dir(node) && !entry->page && name_is_snapshot(entry->name);
        node->flags |= is_snapshot ? NODE_IN_SNAPSHOT : dir->flags & NODE_IN_SNAPSHOT;
    }
    if (node->entry == entry)
        return;
    if (!node_is_dir(node)) {
        if (!node->entry)
            set_first_name(core, node, dir, entry);
        else if (!find_alias(core, entry))
            alias_new(core, node, dir, entry);
    } else if (node->entry && node->lookups > 0) {
        /* The old name is probably gone, but it is the one that the kernel will follow. */
        node->entry->flags |= ENTRY_SUSPECT;
    } else {
        move_dir(core, node, dir, entry);
    }
}

/* A lease passes to the new first name. Whoever may reach that one gains nothing by the old. */
static void promote(struct core *core, struct core_node *node, struct core_alias *alias)
{
    if (is_unchecked(node, alias))
        node->flags |= NODE_UNCHECKED;
    set_first_name(core, node, alias->dir, alias->entry);
    alias_free(core, node, alias);
}

void node_drop_name(struct core *core, struct core_node *node, struct core_entry *entry)
{
    entry->lease_end = 0;
    if (!node_has_aliases(node)) {
        if (node->entry == entry)
            node->entry = NULL;
        return;
    }
    if (node->entry == entry)
        promote(core, node, container_of(node->use->aliases.next, struct core_alias, link));
    else
        alias_free(core, node, find_alias(core, entry));
    node_trim_use(node);
}

void node_move_name(struct core *core, struct core_node *dir, struct core_entry *entry,
                    bool was_first, uint32_t lease_end)
{
    struct core_node *node = entry->node;

    entry->lease_end = lease_end;
    if (node_is_dir(node))
        move_dir(core, node, dir, entry);
    if (!node_is_dir(node) && node->entry != entry) {
        struct core_alias *alias = find_alias(core, entry);

        if (was_first) {
            struct core_alias *displaced = alias_new(core, node, node->parent, node->entry);
            promote(core, node, alias);
            alias = displaced;
        }
        note_asked(node, alias, core_tick(core));
    }
    node->flags |= NODE_UNCHECKED;
}

static void set_last_name(struct core *core, struct core_node *node, struct core_node *dir,
                          const char *name)
{
    struct core_last_name *old = node_last_name(node), *last = NULL;

    if (dir) {
        last = xzalloc(sizeof(*last) + strlen(name) + 1);
        last->dir = node_ref(dir);
        memcpy(last->name, name, strlen(name) + 1);
    }
    if (old || last) {
        node_use(node)->last_name = last;
        node_trim_use(node);
    }
    if (old)
        node_unref(core, old->dir);
    free(old);
}

void node_note_removal(struct core *core, struct core_node *node, struct core_node *dir,
                       const char *name)
{
    if (node_is_dir(node) || node->lookups == 0)
        return;
    set_last_name(core, node, dir, name);
    if (!(node->flags & NODE_GONE))
        node->use->last_name->removed_at = core_tick(core);
}

static void note_only_way(struct core *core, struct core_node *dir, const struct core_entry *entry)
{
    struct core_node *node = entry->node;
    struct core_last_name *last = node_last_name(node);

    if (node->lookups == 0 && (entry->flags & ENTRY_VOLATILE) && S_ISREG(node->attr.mode)) {
        set_last_name(core, node, dir, entry->name);
        node->use->last_name->is_only_way = true;
    } else if (last && (last->dir != dir || strcmp(last->name, entry->name) != 0)) {
        last->is_only_way = false;
    }
}

void node_hand_out(struct core *core, struct core_node *dir, struct core_entry *entry,
                   uint64_t asked_at, uint64_t timeout)
{
    struct core_node *node = entry->node;

    if (node_is_dir(node))
        move_dir(core, node, dir, entry);
    assert(timeout == 0 || node->entry == entry || node_is_dir(node));
    note_only_way(core, dir, entry);
    node_count_lookup(node);
    if (node_awaits_lookup(node) && !node_is_withdrawing(node) &&
        asked_at > node->use->withdrawal.ended && entry->tick >= asked_at) {
        node->use->withdrawal.awaits_lookup = false;
        node->use->withdrawal.ended = core_tick(core);
    }
    entry->lease_end = timeout ? (core->last_tick + timeout) / LEASE_UNIT : 0;
    if (timeout)
        node->flags |= NODE_LEASED | NODE_UNCHECKED;
    else if (asked_at && node->entry != entry && !node_is_dir(node))
        note_asked(node, find_alias(core, entry), asked_at);
    else if (asked_at > entry->tick)
        node->flags |= NODE_UNCHECKED;
}

void node_forgotten(struct core *core, struct core_node *node)
{
    node->lookups = 0;
    node->flags &= ~(NODE_LEASED | NODE_UNCHECKED | NODE_CONTESTED | NODE_MAY_MISLEAD);
    if (node->entry)
        node->entry->lease_end = 0;
    if (node_has_aliases(node))
        node->use->forgotten_at = core_tick(core);
    if (node_awaits_lookup(node)) {
        node->use->withdrawal.awaits_lookup = false;
        node_trim_use(node);
    }
    set_last_name(core, node, NULL, NULL);
}

bool entry_is_handed_out(const struct core *core, const struct core_entry *entry)
{
    const struct core_node *node = entry->node;

    if (node->lookups == 0 || node->entry == entry || node_is_dir(node))
        return node->lookups > 0 && node->entry == entry;
    return find_alias(core, entry)->asked_at > node->use->forgotten_at;
}

static struct core_withdrawal *withdrawal_of(const struct core_node *node)
{
    if (node_is_dir(node))
        return node->dir ? &node->dir->withdrawal : NULL;
    return node->use ? &node->use->withdrawal : NULL;
}

/* Two ids would be two page caches and two sets of local locks, or for a FIFO two pipes. */
static bool may_retire_id(const struct core_node *node)
{
    return (S_ISREG(node->attr.mode) || S_ISLNK(node->attr.mode)) &&
           !(node->use && node->use->held);
}

/* Turns away the requests that have come for the node. Gives NULL if that retired its id. */
static struct core_withdrawal *turn_away(struct core *core, struct core_node *node)
{
    core->host->expire_attr(core->host, node->id);
    if (may_retire_id(node)) {
        node_id_retire(core, node);
        node_forgotten(core, node);
        return NULL;
    }
    struct core_withdrawal *withdrawal =
        node_is_dir(node) ? &dir_of(core, node)->withdrawal : &node_use(node)->withdrawal;
    withdrawal->ended = core_tick(core);
    withdrawal->refused_count = 0;
    return withdrawal;
}

static void kernel_has_heard(struct core *core, struct core_node *node, uint64_t sent)
{
    struct core_withdrawal *withdrawal = withdrawal_of(node);

    (void)sent;
    /* It has been closed meanwhile, and opens could follow the name until now. */
    if (may_retire_id(node) && node_awaits_lookup(node) && node->lookups > 0 && !core->freeing)
        turn_away(core, node);
    core->withdrawals--;
    withdrawal->ended = core_tick(core);
    if (--withdrawal->notices == 0 && !node_is_dir(node))
        node->flags &= ~NODE_LEASED;
    waiters_wake(core, node_waiters(node));
    if (!node_is_dir(node))
        node_trim_use(node);
    node_unref(core, node);
}

/* Data or rights depend on this, so not even an old kernel may keep the name. */
static void withdraw(struct core *core, struct core_node *dir, struct core_entry *entry)
{
    struct core_node *node = entry->node;
    bool is_leased = node->entry == entry && (node->flags & NODE_LEASED);

    entry->lease_end = 0;
    struct core_withdrawal *withdrawal = turn_away(core, node);
    if (is_leased && withdrawal) {
        withdrawal->notices++;
        core->withdrawals++;
        notice_send(core, dir, entry->name, NAME_TAKEN, node, kernel_has_heard);
    } else if (is_leased) {
        core->host->expire_name(core->host, dir->id, entry->name, NAME_TAKEN, NULL);
    }
}

void node_withdraw_removed_name(struct core *core, struct core_node *node)
{
    if (!(node->flags & NODE_MAY_MISLEAD))
        return;
    node->flags = (node->flags & ~NODE_MAY_MISLEAD) | NODE_HAS_MISLED;
    struct core_withdrawal *withdrawal = turn_away(core, node);
    if (withdrawal)
        withdrawal->awaits_lookup = true;
}

bool entry_is_unchecked(const struct core *core, const struct core_entry *entry)
{
    const struct core_node *node = entry->node;

    if (node->entry == entry)
        return node->flags & NODE_UNCHECKED;
    return !node_is_dir(node) && is_unchecked(node, find_alias(core, entry));
}

void entry_taken(struct core *core, struct core_node *dir, struct core_entry *entry,
                 enum core_fate fate)
{
    struct core_node *node = entry_node(entry);

    if (!node)
        return;
    bool is_first = node->entry == entry;
    bool is_in_doubt = entry_is_unchecked(core, entry);

    /* Otherwise an open may be on its way, and must not ask about a file that is gone. */
    if (is_in_doubt || node->lookups == 0 || node_has_aliases(node))
        node_expire_attr(core, node);
    if (is_in_doubt && node->lookups > 0) {
        withdraw(core, dir, entry);
        if (S_ISREG(node->attr.mode) && node->lookups > 0)
            node->use->withdrawal.awaits_lookup = true;
    }
    if (is_first && node_is_dir(node) && (node->dir || node->lookups > 0))
        dir_of(core, node)->name_fate = fate;
}

void node_withdraw_lease(struct core *core, struct core_node *node)
{
    if (!node_is_withdrawing(node))
        withdraw(core, node->parent, node->entry);
}

bool node_is_withdrawing(const struct core_node *node)
{
    return withdrawal_of(node) && withdrawal_of(node)->notices > 0;
}

bool node_was_withdrawn(const struct core_node *node, uint64_t id, uint64_t began)
{
    return node->id != id || node_is_withdrawing(node) ||
           (withdrawal_of(node) && withdrawal_of(node)->ended > began);
}

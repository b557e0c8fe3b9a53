/* The names of a node, and which of them the kernel may be using. */
#pragma once

#include "cache/dir.h"

#define LEASE_UNIT (SECOND / 16)

/* A file's name beyond its first. Those that may need checking are at the front of its list. */
struct core_alias {
    struct table_link table_link;
    struct list link;
    struct core_node *dir; /* a reference */
    struct core_entry *entry;
    uint64_t asked_at; /* when the last lookup began that it answered */
    bool is_settled;   /* known to need no check */
};

/* A name that matters to a file after it has lost it. */
struct core_last_name {
    struct core_node *dir; /* a reference */
    bool is_only_way;      /* the kernel has had the file by this name alone, fresh each time */
    uint64_t removed_at; /* by a change made here that the kernel may not have counted yet, or 0 */
    bool is_being_counted; /* a notice is on its way that will tell */
    char name[];
};

/* The file's aliases, which is an empty list for most. */
struct list *node_aliases(const struct core_node *node);

static inline bool node_has_aliases(const struct core_node *node)
{
    return !node_is_dir(node) && node->use && !list_is_empty(&node->use->aliases);
}

/* By the count, or by the index, which may not have heard yet that one has gone. */
static inline bool node_has_several_names(const struct core_node *node)
{
    return node->attr.nlink > 1 || node_has_aliases(node);
}

static inline bool node_awaits_lookup(const struct core_node *node)
{
    return !node_is_dir(node) && node->use && node->use->withdrawal.awaits_lookup;
}

static inline struct core_last_name *node_last_name(const struct core_node *node)
{
    return node_is_dir(node) || !node->use ? NULL : node->use->last_name;
}

/* The index says that `entry` of `dir` leads to the node, or no longer does. */
void node_add_name(struct core *core, struct core_node *node, struct core_node *dir,
                   struct core_entry *entry);
void node_drop_name(struct core *core, struct core_node *node, struct core_entry *entry);
/* A rename made here has carried the kernel's name, with its timeout, over to this entry. */
void node_move_name(struct core *core, struct core_node *dir, struct core_entry *entry,
                    bool was_first, uint32_t lease_end);
/* Keeps the name of a removal made here, which is about to be answered. */
void node_note_removal(struct core *core, struct core_node *node, struct core_node *dir,
                       const char *name);

/*
 * Counts a lookup for the kernel. `asked_at` is when the request began, or 0 for a listing. The
 * name may be used for `timeout` without another lookup.
 */
void node_hand_out(struct core *core, struct core_node *dir, struct core_entry *entry,
                   uint64_t asked_at, uint64_t timeout);
/* The kernel has no name for the node any more. */
void node_forgotten(struct core *core, struct core_node *node);
/* Whether the kernel has had the entry's node by this name. */
bool entry_is_handed_out(const struct core *core, const struct core_entry *entry);
/* Whether an open may have followed this name since the backend last showed it. */
bool entry_is_unchecked(const struct core *core, const struct core_entry *entry);
/* Of the aliases that an open may have followed and that may be stale, the one after `alias`. */
struct core_alias *node_next_unchecked(struct core_node *node, struct core_alias *alias);

/* Another client has taken this name from its node. Call it before the entry changes. */
void entry_taken(struct core *core, struct core_node *dir, struct core_entry *entry,
                 enum core_fate fate);
/* Somebody may be about to overwrite the file. A doubtful name that was removed counts as taken. */
void node_withdraw_removed_name(struct core *core, struct core_node *node);
/* Makes every request by the node's first name begin with a lookup. */
void node_withdraw_lease(struct core *core, struct core_node *node);
/* Whether the kernel may still be using a name that was withdrawn. Its end wakes the node. */
bool node_is_withdrawing(const struct core_node *node);
/* Whether a request for this id that came at `began` may have followed a withdrawn name. */
bool node_was_withdrawn(const struct core_node *node, uint64_t id, uint64_t began);

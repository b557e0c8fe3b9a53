/*
 * What is known about the names in one directory. The index holds at most one entry for a name.
 * Listings point at the same entries, so a change made here shows in all of them at once.
 */
#pragma once

#include "cache/node.h"

#include <dirent.h>

enum core_entry_state {
    ENTRY_LIVE,
    ENTRY_REMOVING, /* answered early: hidden, but it keeps its place in case that fails */
    ENTRY_ABSENT,   /* known to be missing; outranks older replies that still show the name */
    ENTRY_RETIRED,  /* out of the index: a gap in the listings that still point at it */
};

enum core_entry_flag {
    ENTRY_HAS_NODE = 1 << 0,
    ENTRY_SUSPECT = 1 << 1, /* still listed, but a lookup must ask the backend */
    ENTRY_REMOVED_HERE = 1 << 2,
    ENTRY_FETCHED = 1 << 3,   /* the fetch that `page` belongs to has passed it in this place */
    ENTRY_CHANGING = 1 << 4,  /* a change made here is in flight, and only its reply counts */
    ENTRY_VOLATILE = 1 << 5,  /* other clients keep replacing it, so each lookup asks the backend */
    ENTRY_CONTESTED = 1 << 6, /* an open has lost its file to a change made here */
};

/* These describe the name, and so outlast its files. */
#define ENTRY_HISTORY (ENTRY_VOLATILE | ENTRY_CONTESTED)

struct core_entry {
    struct table_link link;
    uint32_t references;
    union {
        struct core_node *node; /* with ENTRY_HAS_NODE; a reference */
        uint64_t inode;         /* otherwise; as the mount shows it */
    };
    uint64_t tick;
    uint32_t page;      /* the serial of the page that last listed it, or 0 */
    uint32_t lease_end; /* when the kernel's timeout for it runs out, in LEASE_UNITs */
    uint8_t state, flags, type;
    char name[];
};

/* The last time that a process listed a directory, or had it read ahead. */
struct core_visit {
    uint64_t process, walk;
    uint64_t since; /* what is known of the directory is at least this new */
    bool finished;  /* a pass has reached the end */
    bool is_ahead;  /* it was read ahead, and nobody has tried to open it since */
};

/* A call in flight that will report names. */
struct core_name_read {
    struct list link;
    uint64_t sent;
};

/* What has become of a directory that the backend no longer finds. */
enum core_fate {
    FATE_UNKNOWN,  /* it may be out of reach only for now, or the whole export may have gone */
    FATE_REPLACED, /* its name, or one above it, leads elsewhere */
    FATE_REMOVED,  /* its name, or one above it, is missing */
};

/* What a backend with XATTRS_POSIX_ACLS has said of a directory's default ACL. */
struct core_default_acl {
    uint64_t asked;      /* 0 if it never was */
    uint64_t doubted_at; /* what was asked before this may be wrong */
    bool exists;
    uint32_t mode; /* the permission bits that it lets a new file have */
};

/* What a directory showed as a draft, until it is closed. `tar` takes a jump for a change. */
struct core_last_draft {
    struct backend_file_time real_ctime; /* they hold for as long as the backend has this one */
    struct backend_file_time mtime, ctime;
    uint64_t size;
    bool exists;
};

struct core_dir {
    struct core_node *node;
    struct list all_link, lru_link;
    struct list waiters; /* woken by anything that completes here */

    struct table names;
    uint32_t live, absent, absent_kept;
    struct core_withdrawal withdrawal; /* of its own name */
    enum core_fate name_fate;          /* what its parent last said of that name */
    bool is_stale;                     /* the last reply about it was ESTALE */
    bool is_asking_parent;
    struct list stale_calls;   /* those that wait for the parent's answer */
    uint64_t name_replaced_at; /* when one of its names last became ENTRY_VOLATILE */
    uint32_t contested_hash;   /* of the last ENTRY_CONTESTED name, whose entry may be evicted */
    struct list reads;         /* struct core_name_read, oldest first */

    uint64_t version_asked, version_seen; /* the call that first showed the current change stamp */
    uint64_t still_from;  /* from this tick on, any change would have moved that stamp */
    uint64_t doubted_at;  /* names learnt before this may have been changed by somebody else */
    uint64_t complete_at; /* the index held every name then; 0 if it never did */
    struct backend_stamp whole_as; /* it still held them all at `whole_at`, under this stamp */
    uint64_t whole_at;
    struct backend_stamp ours_as; /* only changes made here led to this stamp after `ours_since` */
    uint64_t ours_since;
    bool is_familiar;         /* made, filled, listed or walked here; not only looked into */
    bool expects_new_version; /* a change made here came without attributes */

    struct core_listing *listing; /* the newest */
    uint32_t pages_made;
    unsigned passes; /* on any of its listings */
    struct list open_dirs;

    bool locked;           /* a change is waiting for its answer */
    bool is_abandoned;     /* its caller was killed, so the kernel will not hear what it does */
    bool is_shown_early;   /* the kernel has attributes that early removals are yet to change */
    bool is_being_removed; /* early; another client can still bring it back under a new name */
    unsigned changes_in_flight;       /* calls that change this directory */
    uint64_t last_change;             /* when one was last answered, for a hidden name too */
    unsigned removals;                /* early ones, of its own entries */
    unsigned unsent_rmdirs;           /* those of them that wait for what is beneath */
    struct core_removal *own_removal; /* its early rmdir, until that is sent */
    unsigned orphans_being_reaped, orphans_reaped, orphans_stuck;
    struct core_stand_in *stand_in; /* if the directory itself holds stand-ins */

    struct backend_attr *draft_attr; /* see node_draft_attr() */
    struct core_last_draft last_draft;

    struct core_grants grants;
    struct core_default_acl default_acl;
    uint64_t mode_changed_at;
    unsigned stats_waiting; /* GETATTRs, each of which will tell the kernel the mode */

    struct core_visit visit;
    uint64_t refused_to; /* the last process whose rmdir found it full */
    uint64_t probed_by;  /* the last one that listed it after that */
    struct core_stop *stop;
    unsigned misses, names_missing;
    uint64_t last_miss, last_read;
};

static inline struct core_node *entry_node(const struct core_entry *entry)
{
    return entry && (entry->flags & ENTRY_HAS_NODE) ? entry->node : NULL;
}

/* The node of a live entry that is a directory, or NULL. */
static inline struct core_node *entry_subdirectory(const struct core_entry *entry)
{
    return entry->type == DT_DIR && entry->state == ENTRY_LIVE ? entry_node(entry) : NULL;
}

static inline size_t entry_bytes(const char *name)
{
    return max_u64(sizeof(struct core_entry), offsetof(struct core_entry, name) + strlen(name) + 1);
}

/* An entry's share of the index's buckets, and of the node table's. */
#define BUCKET_BYTES 16

/*
 * Whether a reply to a call sent at `sent` must leave the entry alone. While a change made here is
 * in flight, a reply cannot tell its effect from another client's.
 */
static inline bool entry_outranks(const struct core_entry *entry, uint64_t sent)
{
    return entry && (entry->tick > sent || entry->state == ENTRY_REMOVING ||
                     (entry->flags & ENTRY_CHANGING));
}

static inline bool entry_is(const struct core_entry *entry, enum core_entry_state state)
{
    return entry && entry->state == state;
}

static inline struct core_stand_in *node_stand_in(const struct core_node *node)
{
    if (node_is_dir(node))
        return node->dir ? node->dir->stand_in : NULL;
    return node->use ? node->use->stand_in : NULL;
}

/* While a node has a draft, these stand in for whatever attributes a reply brings. Else NULL. */
static inline struct backend_attr *node_draft_attr(const struct core_node *node)
{
    if (node_is_dir(node))
        return node->dir ? node->dir->draft_attr : NULL;
    return node->has_birth ? node_birth(node)->draft_attr : NULL;
}

/* Open, or about to be. */
static inline bool node_is_open(const struct core_node *node)
{
    return !node_is_dir(node) && node->use &&
           (node->use->opening > 0 || !list_is_empty(&node->use->files));
}

/* NULL if the node has never had any. */
static inline struct core_grants *node_grants(const struct core_node *node)
{
    if (node_is_dir(node))
        return node->dir ? &node->dir->grants : NULL;
    return node->use ? &node->use->grants : NULL;
}

/* The queue that is woken when a call on the node ends. A file must have its `use`. */
static inline struct list *node_waiters(const struct core_node *node)
{
    return node_is_dir(node) ? &node->dir->waiters : &node->use->waiters;
}

struct core_dir *dir_of(struct core *core, struct core_node *node);
/* Forgets every name, and the listing. */
void dir_clear(struct core *core, struct core_dir *dir);
void dir_free(struct core *core, struct core_dir *dir);

struct core_entry *dir_find(const struct core_dir *dir, const char *name);
void dir_retire(struct core *core, struct core_dir *dir, struct core_entry *entry);
void dir_set_state(struct core_dir *dir, struct core_entry *entry, enum core_entry_state state);
/* Leaves the name, and makes the next lookup fetch its node. */
void dir_drop_node(struct core *core, struct core_entry *entry);
/* Entries newer than this must stay, to outrank the replies that are still to come. */
uint64_t dir_oldest_read(const struct core_dir *dir);

/* Only for speed: in a large directory, learning a name mostly waits for memory. */
#define LEARNT_TOGETHER 32
void dir_prepare_to_learn(const struct core *core, const struct core_dir *dir,
                          const struct backend_page_entry *found, size_t count);
/* What a call sent at `sent` found. Gives the name's entry, which is newer if one was known. */
struct core_entry *dir_learn(struct core *core, struct core_dir *dir,
                             const struct backend_page_entry *found, uint64_t sent);
void dir_learn_absent(struct core *core, struct core_dir *dir, const char *name, uint64_t sent);
/* The directory was stale. It may only have moved, so the name loses its node and stays listed. */
void dir_learn_unreachable(struct core *core, struct core_dir *dir, const char *name,
                           uint64_t sent);
/* A fetch that began at `started` has listed everything, in pages from `first_page` on. */
void dir_learn_complete(struct core *core, struct core_dir *dir, uint64_t started,
                        uint32_t first_page);

/*
 * Changes made through the mount. `node` may be NULL. `is_new`: the name did not exist before.
 * Whoever adds a name must also tell the listing.
 */
struct core_entry *dir_name_added(struct core *core, struct core_dir *dir, const char *name,
                                  struct core_node *node, bool is_new);
void dir_name_removed(struct core *core, struct core_dir *dir, const char *name);
/* A change failed, so the name may not be what it seemed, or the change may have half happened. */
void dir_doubt_name(struct core *core, struct core_dir *dir, const char *name);
/* A request has been misled by this name, so its retry must not be. */
void dir_mark_volatile(struct core *core, struct core_dir *dir, struct core_entry *entry);
/* An open has lost its file to a change of this name made here, so its retry must not. */
void dir_mark_contested(struct core_dir *dir, const char *name);
void dir_doubt_all(struct core *core, struct core_dir *dir);

/* FATE_UNKNOWN unless the directory is stale, and the nearest live one above has said why. */
enum core_fate dir_fate(const struct core_node *node);
/* Its name is known to be missing, so it is removed if the backend should call it stale. */
bool dir_seems_removed(const struct core_node *node);

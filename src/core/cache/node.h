/*
 * A node is one file of the backend, found by its handle. It lives while the kernel counts lookups
 * of it or the core holds references.
 */
#pragma once

#include "cache/state.h"

enum core_node_flag {
    NODE_GONE = 1 << 0,           /* its last name was removed here; its handle may be reused */
    NODE_ATTR_EXPIRED = 1 << 1,   /* a change made here is not in `attr` */
    NODE_CONTENT_UNSURE = 1 << 2, /* nor are the size and mtime that it gave */
    NODE_PAGES_CURRENT = 1 << 3,  /* the kernel's cached pages match `attr` */
    NODE_IN_SNAPSHOT = 1 << 4,
    NODE_UNWANTED = 1 << 5, /* these three belong to evict.c */
    NODE_GIVEN_BACK = 1 << 6,
    NODE_UNDER_REVIEW = 1 << 7,
    NODE_LEASED = 1 << 8,       /* the kernel may use `entry` without a lookup */
    NODE_UNCHECKED = 1 << 9,    /* or has been given it from the cache */
    NODE_CONTESTED = 1 << 10,   /* it was looked up by an ENTRY_CONTESTED name */
    NODE_HAS_NEWS = 1 << 11,    /* the kernel has not been told its size, mtime or mode */
    NODE_DISOWNED = 1 << 12,    /* gone, and its handle is another file's: no request may use it */
    NODE_EXPIRY_SENT = 1 << 13, /* an open has expired the kernel's attributes since they changed */
    NODE_MAY_MISLEAD = 1 << 14, /* one of its names may have been replaced, and was removed here */
    NODE_HAS_MISLED = 1 << 15,  /* requests have been turned away for such a name */
};

/* The hidden name of an open file whose own name is gone; see calls/stand_in.c. */
struct core_stand_in {
    struct list link;
    struct core_node *node; /* NULL until it exists */
    struct core_node *dir;
    struct backend_credentials *credentials;
    unsigned pins; /* requests that are using it, and the stand-ins in a holder */
    bool in_flight;
    bool is_kept; /* the user's file still: its name is not hidden, and nothing removes it */
    char name[80];
};

/* How far the kernel has got with giving up names of a node; see names.c. */
struct core_withdrawal {
    unsigned notices;   /* on their way */
    uint64_t ended;     /* a request that came earlier may have followed such a name */
    bool awaits_lookup; /* the file has lost a name, and has not been found by another since */
    pid_t *refused;     /* threads that got ESTALE for that, and have not come again */
    unsigned refused_count;
};

struct core_grants {
    struct core_grant *first;
    uint64_t doubted_at; /* those asked for before this may be wrong */
};

#define SIZE_UNSURE UINT64_MAX

/* What a file has only while it is in use, has more than one name, or has rights or contents
 * cached. */
struct core_file_use {
    struct list files;
    unsigned opening, closing, passthrough_writers;
    unsigned closes_put_off; /* not among `closing`; see calls/open_file.c */
    unsigned changes; /* calls in flight that move its change attribute, but for writes and names */
    unsigned range_changes;   /* those of them that no write may cross; see op_changes_range() */
    unsigned removals;        /* of its names, in flight */
    unsigned lockers_leaving; /* files that the kernel has let go of, and that may hold locks */
    unsigned held;            /* open files that the kernel has under this node's id */
    struct list waiters;
    struct core_stand_in *stand_in;
    struct core_node *successor;   /* see ops/open.c */
    struct core_open_file *keeper; /* see ops/change.c */
    struct core_open_file
        *page_dropper; /* its open emptied the kernel's cache of an unchanged file */
    bool locking;      /* a lock call is in flight */

    bool is_read_since_write;
    uint64_t crossed_at, dropped_at; /* see node_may_have_stale_page() */
    uint64_t own_size; /* as it was first opened, or as changes here left it; else SIZE_UNSURE */

    struct core_grants grants;
    struct core_contents *contents;
    struct list aliases;
    uint32_t alias_count;
    struct core_last_name *last_name;
    struct core_withdrawal withdrawal;
    uint64_t forgotten_at; /* what the kernel was told before this no longer counts */
};

/*
 * What a file keeps if the kernel heard of it before the backend did; see calls/draft.h. Its handle
 * is a placeholder at first, so this lies behind room for the longest one.
 */
struct core_birth {
    uint64_t inode; /* as the mount shows it */
    uint64_t tree;  /* the serial of its new tree, until it is synced */
    /* No call can set a ctime. So the first is shown for as long as the backend has the second. */
    struct backend_file_time shown_ctime, real_ctime;
    struct backend_attr *draft_attr; /* see node_draft_attr() */
    int error;                       /* why the backend lacks the file, or some of it */
    bool has_handle;
};

/* Nodes and entries are most of the cache, so their members are ordered to leave no padding. */
struct core_node {
    struct table_link link;
    uint32_t id; /* 0 until the kernel is to be told of it */
    struct backend_attr attr;
    uint64_t attr_tick;
    struct core_node *parent;
    struct core_entry *entry; /* its first name, in `parent`; NULL once it has none that is known */
    union {
        struct core_dir *dir;      /* of a directory; made on first use */
        struct core_file_use *use; /* of anything else */
    };
    uint32_t lookups; /* the kernel's count; it stays at UINT32_MAX if it ever gets there */
    uint32_t references : 31;
    bool has_birth : 1;
    uint16_t flags;
    uint8_t quiet_checks : 5;   /* how often in a row the attributes were found unchanged */
    bool was_open_to_write : 1; /* when `attr` was learned, or since */
    bool has_grown : 1;         /* the kernel may still have a smaller size */
    bool has_young_pages : 1;   /* they were read before the file was still; only with `nocto` */
    uint8_t handle_length;
    uint8_t handle[];
};

static inline bool node_is_dir(const struct core_node *node)
{
    return S_ISDIR(node->attr.mode);
}

#define BIRTH_OFFSET (sizeof(struct core_node) + HANDLE_MAX)

/* NULL for most nodes. */
static inline struct core_birth *node_birth(const struct core_node *node)
{
    return node && node->has_birth ? (void *)((char *)node + BIRTH_OFFSET) : NULL;
}

static inline bool node_lacks_handle(const struct core_node *node)
{
    return node_birth(node) && !node_birth(node)->has_handle;
}

static inline size_t node_bytes(const struct core_node *node)
{
    if (node->has_birth)
        return BIRTH_OFFSET + sizeof(struct core_birth);
    return offsetof(struct core_node, handle) + node->handle_length;
}

static inline bool node_has_handle(const struct core_node *node, const uint8_t *handle,
                                   uint8_t length)
{
    return node->handle_length == length && memcmp(node->handle, handle, length) == 0;
}

static inline struct core_node *node_ref(struct core_node *node)
{
    node->references++;
    return node;
}

static inline void node_count_lookup(struct core_node *node)
{
    node->lookups += node->lookups < UINT32_MAX;
}

static inline bool node_has_current_pages(const struct core_node *node)
{
    return (node->flags & (NODE_PAGES_CURRENT | NODE_ATTR_EXPIRED)) == NODE_PAGES_CURRENT;
}

/* Whether the backend still has a file open that the kernel has let go of. */
static inline bool use_awaits_close(const struct core_file_use *use)
{
    return use->closing > 0 || use->closes_put_off > 0;
}

static inline unsigned node_removals(const struct core_node *node)
{
    return node_is_dir(node) || !node->use ? 0 : node->use->removals;
}

/*
 * The kernel copies a write into its cached page before it sends WRITE. If the page is dropped and
 * read again in between, it keeps the old bytes. So after a write that a read may have crossed, the
 * kernel may keep no attributes, and the GETATTR that precedes its next read drops the pages.
 * That makes the kernel ignore the reply, so it is done only while the size can be no news to it.
 */
static inline bool node_may_have_stale_page(const struct core_node *node)
{
    return !node_is_dir(node) && node->use && node->use->crossed_at > node->use->dropped_at &&
           node->use->own_size == node->attr.size;
}

/* Finds or makes the node, takes in attributes that were read at `tick`, and gives a reference. */
struct core_node *node_get(struct core *core, const uint8_t *handle, uint8_t handle_length,
                           const struct backend_attr *attr, uint64_t tick);
/* A node for a file that the backend is yet to make. Gives a reference. */
struct core_node *node_new_early(struct core *core, const struct backend_attr *attr);
/* The backend has made it. */
void node_set_handle(struct core *core, struct core_node *node,
                     const struct backend_handle *handle);
/* The node that has this handle and is not gone, or NULL. */
struct core_node *node_find(const struct core *core, const uint8_t *handle, uint8_t length);
/* The server has given the node's handle to another file. */
void node_disown_handle(struct core *core, struct core_node *node);
void node_unref(struct core *core, struct core_node *node);
void node_free_all(struct core *core);

/* One of the file's `removals` is over. Wakes those who wait for it. */
void node_end_removal(struct core *core, struct core_node *node);
/* One of its names was removed through the mount. */
void node_lost_link(struct core *core, struct core_node *node);

/* The inode number in the mount of a file on this volume, in or below `node`. */
uint64_t node_map_inode(const struct core *core, const struct core_node *node, uint64_t volume,
                        uint64_t inode);
/* The same of the node itself. It never changes. */
uint64_t node_inode(const struct core *core, const struct core_node *node);

/* The backend no longer knows the node: looks up every name that leads to it again. */
void node_doubt_path(struct core *core, struct core_node *node);

/* file_use.c */
struct core_file_use *node_use(struct core_node *node);
/* Frees the node's file_use if nothing needs it. */
void node_trim_use(struct core_node *node);

/*
 * A node is one file of the backend, found by its handle. It lives while the kernel counts lookups
 * of it or the core holds references. It knows one of its names, the one last used, and holds a
 * reference to that directory, so every node has a chain of ancestors without cycles.
 */
#pragma once

#include "state.h"

enum node_flag {
    NODE_GONE = 1 << 0,           /* its last name was removed here; its handle may be reused */
    NODE_ATTR_EXPIRED = 1 << 1,   /* a change made here is not in `attr` */
    NODE_CONTENT_UNSURE = 1 << 2, /* nor are the size and mtime that it gave */
    NODE_PAGES_CURRENT = 1 << 3,  /* the kernel's cached pages match `attr` */
    NODE_IN_SNAPSHOT = 1 << 4,
    NODE_UNWANTED = 1 << 5, /* these three belong to evict.c */
    NODE_GIVEN_BACK = 1 << 6,
    NODE_UNDER_REVIEW = 1 << 7,
    NODE_HAS_DEAD_NAME = 1 << 8,   /* the kernel may not have heard yet that one of them is gone */
    NODE_HAS_OTHER_NAMES = 1 << 9, /* the kernel may know the file by more names than `entry` */
};

/* What a file has only while it is in use. */
struct file_use {
    struct list files;
    unsigned opening, closing, passthrough_writers, truncations;
    struct list waiters;
    struct stand_in *stand_in;
    struct node *successor;         /* see open.c */
    struct open_file *page_dropper; /* its open emptied the kernel's cache of an unchanged file */
    bool locking;                   /* a lock call is in flight */
};

struct node {
    struct table_link link;
    struct attr attr;
    uint64_t attr_tick;
    uint64_t lookups;
    struct node *parent;
    struct entry *entry; /* its name in `parent`; NULL once that is not known to hold */
    union {
        struct dir *dir;      /* of a directory; made on first use */
        struct file_use *use; /* of anything else */
    };
    uint32_t id; /* 0 until the kernel is to be told of it */
    uint32_t references;
    uint32_t removals; /* removals of its names that are in flight; never of a directory */
    uint16_t flags;
    uint8_t quiet_checks; /* how often in a row the attributes were found unchanged */
    uint8_t handle_length;
    uint8_t handle[];
};

static inline bool node_is_dir(const struct node *node)
{
    return S_ISDIR(node->attr.mode);
}

static inline struct node *node_ref(struct node *node)
{
    node->references++;
    return node;
}

/* Finds or makes the node, takes in attributes that were read at `tick`, and gives a reference. */
struct node *node_get(struct core *core, const uint8_t *handle, uint8_t handle_length,
                      const struct attr *attr, uint64_t tick);
void node_unref(struct core *core, struct node *node);
void node_free_all(struct core *core);
size_t node_bytes(const struct node *node);
bool node_has_handle(const struct node *node, const uint8_t *handle, uint8_t length);

/* Takes in attributes from a call that was sent at `sent`, unless newer ones are known. */
void node_learn_attr(struct core *core, struct node *node, const struct attr *attr, uint64_t sent);
/* The same for the reply to a change, which may have brought none. */
void node_changed(struct core *core, struct node *node, const struct attr *attr, uint64_t sent);
/* A buffered write reached `end`. Its size and mtime stand in until the backend has the data. */
void node_extended(struct core *core, struct node *node, uint64_t end);
void node_expire_attr(struct core *core, struct node *node);
/* The next open must drop the pages that the kernel has cached. */
void node_doubt_pages(struct node *node);
/* One of its names was removed through the mount. */
void node_lost_link(struct core *core, struct node *node);

/* How long what is read about this node may be used, as the ac* options say. */
uint64_t node_cache_time(const struct core *core, const struct node *node);
uint64_t node_attr_lifetime(const struct core *core, const struct node *node, uint64_t now);
/* Whether any change after `tick` must have moved the ctime, if the backend's clock is right. */
bool node_was_still(struct core *core, const struct attr *attr, uint64_t tick);
/* The attributes as the kernel is to see them. */
void node_describe(struct core *core, struct node *node, uint64_t now, struct found *found);
/* The same, for the answer to a lookup or in a listing. */
void node_describe_by_name(struct core *core, struct node *node, uint64_t now, struct found *found);
/* The inode number in the mount of a file on this volume, in or below `node`. */
uint64_t node_map_inode(const struct core *core, const struct node *node, uint64_t volume,
                        uint64_t inode);

/* Whether servers are known to keep snapshots under this name. */
bool name_is_snapshot(const char *name);

/* Makes `entry` of `parent` the node's name. */
void node_set_name(struct core *core, struct node *node, struct node *parent, struct entry *entry);
/* For a moment, a stat or an open of the node is sent back to look its name up again. */
void node_distrust_name(struct core *core, struct node *node);
/* The backend no longer knows the node: looks up every name that leads to it again. */
void node_doubt_path(struct core *core, struct node *node);
/* Compares handles, so that a directory that was given a new node is still itself. */
bool node_is_at_or_below(const struct node *node, const struct node *top);
/* The directory and the name by which the node can be reached now. Either may be NULL. */
struct node *node_locate(const struct node *node, const char **name);
/* From the root, with `name` added if given. Where a name is unknown: NULL, or "?" if `lenient`. */
char *node_path(const struct core *core, const struct node *node, const char *name, bool lenient);

struct file_use *node_use(struct node *node);
/* Frees the node's file_use if nothing needs it. */
void node_trim_use(struct node *node);
struct stand_in *node_stand_in(const struct node *node);
/* Open, or about to be. */
bool node_is_open(const struct node *node);

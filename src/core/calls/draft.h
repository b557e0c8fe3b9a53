/*
 * With create=eager, a directory that a user has just made is the top of a new tree. Whatever they
 * make in it begins as a draft: the whole file, link or directory, in memory. To the rest of the
 * core, drafts look like a backend that answers at once.
 *
 *   gate.c           decides of each call whether memory answers it, it waits, or it goes on
 *   draft_read.c     the answers that change nothing
 *   draft_change.c   those that do
 *   creation.c       enters each change in the change log
 *   schedule.c       says when one is sent
 *   delivery.c       sends it
 *   hand_over.c      ends a draft once the backend has all of it, which leaves an ordinary file
 *   new_tree.c       begins and ends trees
 */
#pragma once

#include "cache/dir.h"

/* Past these, callers wait. */
#define DRAFT_MEMORY_MAX ((uint64_t)64 << 20)
#define CREATIONS_MAX 4096
/* A larger file becomes an ordinary one, which the write buffer streams. */
#define DRAFT_SIZE_MAX ((uint64_t)4 << 20)
/* A deeper directory is the top of a tree of its own. */
#define TREE_DEPTH_MAX 64

#define OTHERS_BITS (S_IRWXG | S_IRWXO)

struct core_drafts {
    struct core *core;
    struct list authors, all;
    struct table names;
    struct list settled_files, settled_dirs; /* nothing is pending on or in them; oldest first */
    struct list reviews;                     /* leaving, and perhaps ready to */
    uint64_t memory, dir_count;
    uint8_t *lost_names; /* a Bloom filter; see draft_may_have_name() */
    uint64_t serials;
    struct backend_file_time clock; /* the latest time that a draft was given */

    struct list new_calls, held_calls;
    struct loop_task gate;
    bool has_news; /* for the held calls */
};

/* The creations of one depth in a tree. Both lists are in the order of their turns. */
struct core_level {
    struct list unfinished, queue;
};

/* A user who has new trees. */
struct core_author {
    struct list link;
    struct core *core;
    uid_t uid;
    struct list trees;
    uint64_t current_tree;   /* the serial of the one that was changed last */
    uint64_t turn_wanted_at; /* since when a change in another has been waiting, or 0 */
    uint64_t last_turn;      /* of the creation that was answered last */
    uint64_t hurried_until;  /* somebody waits for the creations from before this */

    unsigned creations, deliveries;
    uint64_t bytes_being_sent;
    struct core_level levels[TREE_DEPTH_MAX + 2];
    unsigned levels_used;
    struct list prompt_queue, ready, still_open; /* see schedule.c */
    struct loop_timer next_due;
};

struct core_tree {
    struct list link;
    struct core_author *author;
    struct backend_credentials *credentials; /* only these are answered from memory */
    struct core_draft *top;
    uint64_t serial;
    int64_t clock_offset; /* from this host's clock to the backend's */
    bool is_allowed;      /* the backend has said that its author may write in the top */
    bool has_no_acls;     /* it has POSIX ACLs, and no default one reaches this tree */
    unsigned creations;
    uint64_t last_change;
    struct loop_timer idle;
};

struct core_draft_name {
    struct table_link link;
    struct list dir_link, file_link;
    struct core_draft *dir, *file;
    struct core_creation *creation; /* NULL once the backend has the name */
    char text[];
};

struct core_draft {
    struct backend_attr attr; /* as the mount shows it */
    struct core_node *node;
    struct core_tree *tree;
    struct list all_link, state_link;
    struct list names; /* none for a top */
    bool is_leaving;   /* it takes no more changes, and ends when it has been sent */
    uint64_t memory, pending_bytes;

    uint32_t first_mode, umasked_bits; /* what it was made with */
    bool has_chosen_mode;
    /* Of a file or link: the attributes to send, and those of them that a caller has named. */
    unsigned set, chosen;

    /* All of a file's bytes, or a link's text. */
    char *data;
    uint64_t capacity;
    uint64_t unsent_start, unsent_end;
    uint64_t least_size;     /* since it was last sent */
    bool was_reopened;       /* or truncated by its name, which nothing has confirmed yet */
    bool awaits_write;       /* one that memory cannot take, and that will move the mtime */
    bool has_served_openers; /* a delivery has opened it for its callers, as it was leaving */

    struct list children; /* struct core_draft_name */
    uint64_t serial;
    unsigned depth;
    bool has_failed;     /* the backend has refused its mode or times */
    bool has_lost_names; /* the backend may have names in it that `children` lacks */

    struct list creations, parked; /* its own, and any that wait for one of those */
    struct core_creation *being_sent;
    unsigned prompt_creations;

    struct backend_attr real;            /* as the backend last gave them */
    uint64_t real_tick;                  /* 0 if a delivery has changed them since */
    struct backend_file_time real_ctime; /* the latest that a change through this mount has left */
    uint64_t sent_size; /* these two show whether another client has written to it */
    struct backend_file_time sent_mtime;
    bool knows_sent_mtime;
};

static inline struct core_draft *draft_of(const struct core_node *node)
{
    struct backend_attr *attr = node ? node_draft_attr(node) : NULL;

    return attr ? container_of(attr, struct core_draft, attr) : NULL;
}

static inline struct core *draft_core(const struct core_draft *draft)
{
    return draft->tree->author->core;
}

static inline bool draft_is_of(const struct core_draft *draft,
                               const struct backend_credentials *credentials)
{
    return draft && credentials_equal(draft->tree->credentials, credentials);
}

static inline bool draft_has_unsent_state(const struct core_draft *draft)
{
    return draft->set != 0 || draft->unsent_end > draft->unsent_start;
}

/* The mode bits that let an owner open a file with these flags. */
static inline uint32_t owner_bits_for(int flags)
{
    int access = flags & O_ACCMODE;

    return (access != O_WRONLY ? S_IRUSR : 0) | (access != O_RDONLY ? S_IWUSR : 0);
}

/* Something has happened that may let a held call or a creation go on. */
static inline void drafts_wake(struct core *core)
{
    core->drafts->has_news = true;
    loop_defer(core->loop, &core->drafts->gate);
}

/* NULL if the user has no new tree. */
struct core_author *author_find(const struct core *core, uid_t uid);
/* Sends the creations from before `tick` without delay. `author` may be NULL. */
void author_hurry(struct core_author *author, uint64_t tick);

/* Makes the tree too, and its author if need be. */
struct core_draft *draft_new_top(struct core *core, struct core_node *node,
                                 struct backend_credentials *credentials);
/* It has no name yet. */
struct core_draft *draft_new(struct core_draft *dir, uint32_t mode);
/* Its creations must have ended. Takes its names along; a top also its tree. */
void draft_free(struct core_draft *draft);
/* Call it after any change to a draft's size, creations or children. */
void draft_review(struct core_draft *draft);
/* Moves the ctime, and the mtime too if the contents have changed. */
void draft_touch(struct core_draft *draft, bool has_new_contents);

/* A change has left the node with these attributes on the backend. It need not have a draft. */
void draft_note_change(const struct core_node *node, const struct backend_attr *attr);

struct core_draft_name *draft_add_name(struct core_draft *dir, const char *text,
                                       struct core_draft *file);
void draft_free_name(struct core_draft_name *name);
/* `dir` may be NULL. */
struct core_draft_name *draft_find_name(const struct core_draft *dir, const char *text);
/* Whether it can still be taken back without a call. `name` may be NULL. */
bool draft_name_is_unsent(const struct core_draft_name *name);
/* From now on only the backend can say what has this name. */
void draft_lose_name(struct core_draft *dir, const char *text);
/* For a name that is not among the children. It errs only towards true. */
bool draft_may_have_name(const struct core_draft *dir, const char *text);

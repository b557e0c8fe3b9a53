/*
 * A small model of Linux's VFS and FUSE client, as the core's requester and host: inodes with
 * lookup counts, cached names and attributes that live as long as the core says, and directory
 * locks. FORGET, RELEASE and invalidations arrive late. syscalls.h is what processes call.
 */
#pragma once

#include "briskfs/core.h"
#include "briskfs/table.h"
#include "fiber.h"

#define HOST_ID 0x1234
#define DAEMON_ID 0x77

/* The last name of a path that a call followed. Times are steps. */
struct way {
    struct history *name;
    uint64_t began, passed; /* the call, and that name */
};

struct process {
    pid_t pid, thread;
    struct process *parent; /* NULL for one that has no siblings */
    uint64_t start_time;
    uid_t uid;
    gid_t gid, extra_group; /* the latter is 0 for none */
    uint32_t umask;
    struct message *waiting_for;
    bool killed;
    struct list streams; /* its open directories */

    /* The model's. */
    struct process *leader; /* of its threads; NULL for itself */
    unsigned removals_in_a_row;
    uint64_t long_run_at, childrens_long_run_at; /* the last removal in a long run */
    struct moment walk_began;                    /* zero unless it walks a tree */
    struct moment resumed;                       /* the end of its last pause */
    uint64_t last_active;
    unsigned requests; /* that the core has not finished */
    struct moment call_began;
    struct way way;
    struct history *trail[32]; /* every name that the call has followed */
    unsigned trail_length;
};

static inline struct process *leader_of(struct process *process)
{
    return process->leader ? process->leader : process;
}

struct inode {
    struct table_link link;
    uint64_t node;
    uint64_t lookups;
    unsigned references;
    struct backend_attr attr;
    uint64_t attr_expiry, attr_step; /* replies to requests older than the step are ignored */
    struct dentry *alias;            /* a directory has one name */
    int lock;                        /* the number of readers, or -1 */
    struct moment locked_at;
    struct list lock_waiters;
    uint64_t cached_contents; /* the serial number of what its pages hold, or 0 */
    bool removed;
    unsigned opens;                           /* from OPEN until RELEASE has been answered */
    uint64_t held_at, looked_up_at, heard_at; /* steps: last open, lookup and notice */
    struct loop_timer forget_timer;
};

struct dentry {
    struct table_link link;
    struct list all_link;
    struct inode *dir, *inode;
    uint64_t expiry;
    char name[];
};

struct dirent_copy {
    char *name;
    uint32_t next_offset;
    struct core_found found;
};

/* A request, with copies of all that it points to, since its caller may be killed. */
struct message {
    struct core_request request;
    struct list link;
    struct process *process;
    struct moment began, ended;
    struct moment resumed; /* the end of its process's last pause */
    uint64_t dir, other;   /* inode numbers of request.node and request.other */
    uint64_t moved;        /* the inode that the kernel takes a rename to move */
    uint64_t victim;       /* and the one that it takes a rename or a removal to unlink */
    char name[NAME_LENGTH_MAX + 1], other_name[NAME_LENGTH_MAX + 1];
    char data[NAME_LENGTH_MAX + 1];
    struct dirent_copy *entries;
    size_t entry_count, entry_limit;
    struct inode *pinned; /* by a release, which nobody waits for */
    struct process *leader;

    /* Of an open or a truncation: its name, and what befell the inode since that was passed. */
    struct way way;
    bool was_held, follows_lookup, follows_notice;

    /* For the model of trees. */
    struct promise *promises[4]; /* that it may change */
    unsigned promise_count, faults_before;
    bool follows_failure;
    bool is_by_writer; /* through a file that is open for writing, and has not been flushed */
    char **failures;   /* the paths that a sync has reported */
    size_t failure_count;

    struct event answered;
    int error;
    bool submitting, identified, finished, abandoned;
};

struct kernel {
    struct core_host host;
    struct core *core;
    struct inode *root;
    struct inode rename_lock; /* only its lock is used */
    struct table inodes, dentries;
    struct list all_dentries, messages;
    struct list posted;           /* releases that have not reached the core */
    unsigned notices;             /* forgets and invalidations on their way */
    unsigned withdrawals_held;    /* notices of a taken name that wait for their directory, */
    uint64_t withdrawal_freed;    /* and the step at which the last of those got it */
    uint64_t (*delay)(void);      /* how long those, releases and wake-ups take; none if NULL */
    uint64_t (*preemption)(void); /* likewise, between a path walk and its request */
    bool caches_nothing;          /* forgets its names before each call, and keeps no attributes */
    bool other_daemons_live;
    uint64_t last_number; /* the inode number in the last answer that had one, as it was shown */
    unsigned data_drops, reported_failures;
};

extern struct kernel kernel;

void kernel_start(const struct core_config *config);
/* Forgets every name that is not in use, as memory pressure does. */
void kernel_drop_caches(void);
/* Frees the core whatever it is doing, and checks that it left no request unanswered. */
void kernel_abort(void);
void kernel_stop(void);
/* What the process waits for is abandoned, and all its later calls give -EINTR. */
void kernel_kill(struct process *process);

bool kernel_holds(uint64_t node, uint64_t file);
bool kernel_had_open(uint64_t node, uint64_t since);

/* The rest is for syscalls.c. */

struct message *message_new(struct process *process, enum core_request_kind kind,
                            struct inode *inode, const char *name);
/* Sends it and waits for the answer. */
int message_call(struct message *message);
/* The same, for a request that the process's path walk has led to `inode`. */
int message_call_by_path(struct message *message, struct inode *inode);
/* Sends it a little later, and frees it when it is answered. */
void message_post(struct message *message, struct inode *pinned);
void message_free(struct message **message);
#define AUTO_MESSAGE __attribute__((cleanup(message_free))) struct message

/* Counts a lookup, and returns a reference. */
struct inode *inode_found(const struct core_found *found, struct moment asked);
void inode_set_attr(struct inode *inode, const struct core_found *found, struct moment asked);
void note_open_count(struct inode *inode, int step);
void inode_expire_attr(struct inode *inode);
struct inode *inode_ref(struct inode *inode);
void inode_unref(struct inode **inode);
#define AUTO_INODE __attribute__((cleanup(inode_unref))) struct inode

void inode_lock(struct inode *inode, bool exclusive);
void inode_unlock(struct inode *inode);

struct dentry *dentry_find(const struct inode *dir, const char *name);
void dentry_set(struct inode *dir, const char *name, struct inode *inode, uint64_t expiry);
void dentry_drop(struct dentry *dentry);

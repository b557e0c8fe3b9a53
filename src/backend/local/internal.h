/* What the files of the local backend share. Functions that take a worker run on its thread. */
#pragma once

#include "briskfs/backend.h"
#include "briskfs/log.h"
#include "briskfs/syscall.h"
#include "briskfs/table.h"
#include "pool.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <stdatomic.h>
#include <sys/stat.h>

/* Each has its own threads, so that none queues behind another. */
enum local_lane {
    LANE_METADATA,
    LANE_SMALL_DATA,
    LANE_BULK_DATA,
    LANE_LOCKS, /* one thread, which owns the lock holders */
    LANE_COUNT
};

/* A file system that is, or is mounted inside, the source. */
struct local_volume {
    uint64_t device;
    uint64_t known_until; /* device numbers are reused after an unmount */
    bool is_remote;       /* the kernel's attributes may be out of date, and close(2) may fail */
    bool has_generations; /* its file handles last, and tell a reused inode number apart */
    bool ignores_case;
};

/* An object that has been reached, and what it looked like then. */
struct local_place {
    int fd;
    bool owns_fd;
    bool append_only;
    struct local_volume volume;
    struct backend_handle handle;
    struct backend_attr attr;
};

#define AUTO_LEAVE __attribute__((cleanup(place_leave)))

struct local {
    struct backend backend;
    struct loop *loop;
    struct local_pool *lanes[LANE_COUNT];
    uint64_t jobs;
    bool has_stuck_workers; /* they may still wake, so nothing that they can reach is freed */

    struct local_place root;
    atomic_bool root_is_lost; /* its file system failed the last look that asked it */
    struct backend_credentials *daemon;
    bool acts_as_callers;
    struct __user_cap_data_struct capabilities[_LINUX_CAPABILITY_U32S_3];

    /* Our own mount, which must never be entered, and the directory that it hides. */
    char *mount_point;
    int covered_fd; /* -1 unless it lies below the source */
    uint64_t covered_device;
    struct syscall_statx covered_parent;
    _Atomic uint64_t own_device; /* 0 until it is known */

    atomic_long spare_descriptors; /* for open files and lock holders */
    atomic_bool warned_of_descriptors;
    struct table lock_holders;
    struct list open_files;
};

struct local_worker {
    struct local *local;
    struct backend_credentials *identity; /* a private copy; NULL after a failed change */
    uint64_t dropped_capabilities;
    bool has_own_umask;
    struct local_volume volumes[8];
};

/* A run of sequential writes that the disk may not have yet. Belongs to the loop. */
struct local_write_out {
    struct local_job job;
    bool running;
    uint64_t start, end;
    uint64_t job_offset;
    int job_error;
    int error; /* waiting for write-out takes the error that fsync(2) would have reported */
    struct list held_calls;
};

/* One open of a file: the `struct backend_file` that the layer above holds. */
struct local_file {
    int fd, access_mode;
    struct local_volume volume;
    struct backend_handle handle;
    struct list lock_holders; /* those that last locked through this file */

    /* The loop's own. */
    struct local *local;
    struct list link;
    uint64_t bytes_written;
    bool has_locked;
    struct local_write_out write_out;
};

static inline struct local_file *local_file_of(const struct backend_op *op)
{
    return (struct local_file *)op->file;
}

/* An operation on its way through a lane. */
struct local_call {
    struct local_job job;
    struct local *local;
    struct backend_op *submitted; /* the loop's own */
    struct backend_op op;         /* a copy, which points into the rest */
    struct statvfs statfs;
    char bytes[];
};

static inline int result_of(long status)
{
    return status < 0 ? -errno : 0;
}

static inline struct backend_file_time file_time_of(struct syscall_timestamp time)
{
    return (struct backend_file_time){.seconds = time.tv_sec, .nanoseconds = time.tv_nsec};
}

/* local.c */
void call_dispatch(struct local_call *call);

/* call.c, on the loop */
struct local_call *local_call_new(struct local *local, struct backend_op *submitted);
/* Completes the operation with the copy's results, and frees the call. */
void local_call_complete(struct local_call *call);
/* Completes it with -ESHUTDOWN, and leaves the call to the worker that is stuck in it. */
void local_call_abandon(struct local_call *call);

/* identity.c */
int identity_setup(struct local *local);
struct local_worker *worker_new(void *local);
void worker_free(struct local_worker *worker);
/* After a failure the thread must do nothing until a later change succeeds. */
int become(struct local_worker *worker, const struct backend_credentials *credentials);

/* resolve.c */
enum local_freshness {
    ATTR_AS_CACHED, /* whatever the kernel has; never waits for a server */
    ATTR_AS_STAT,
    ATTR_FROM_SERVER
};

/* A name by which calls that refuse an O_PATH descriptor can reach its object. */
struct local_fd_path {
    char text[32];
};

struct local_fd_path fd_path(int fd);
int reopen(int fd, int flags);
int read_attr(int fd, enum local_freshness freshness, struct backend_attr *attr);
/* Fills in a place whose descriptor is set. */
int place_describe(struct local_worker *worker, struct local_place *place,
                   enum local_freshness freshness);
/* Finds the op's `target` or `other`, and checks that it is the handle's file. */
int place_reach(struct local_worker *worker, const struct backend_op *op,
                const struct backend_object *object, enum local_freshness freshness,
                struct local_place *place);
void place_leave(struct local_place *place);
/* With `may_mount` false, an automount point gives -EREMOTE. */
int describe_name(struct local_worker *worker, const struct local_place *dir, const char *name,
                  bool may_mount, struct backend_handle *handle, struct backend_attr *attr);

/* The operations. `target` has been reached, and the thread has the caller's identity. */
typedef int handler(struct local_worker *worker, struct backend_op *op, struct local_place *target);
handler local_lookup, local_make, local_link, local_remove, local_rename; /* names.c */
handler local_list;                                                       /* listing.c */
handler local_getattr, local_setattr, local_access, local_readlink, local_statfs, local_syncdir,
    local_read_xattr, local_change_xattr; /* attributes.c */
handler local_create, local_open, local_read, local_write, local_flush, local_fsync,
    local_close;                                /* files.c */
handler local_allocate, local_seek, local_copy; /* ranges.c */
handler local_lock;                             /* locks.c */

/* names.c */
/* Call it just before each creation. */
mode_t creation_mode(const struct local_worker *worker, const struct backend_op *op);

/* attributes.c */
bool caller_may(int fd, int access_mode);

/* descriptors.c */
/* Sets the budget: all that the daemon may open, less `reserved`. */
int descriptors_count(struct local *local, long reserved, struct log_complaint *complaint);
int descriptor_reserve(struct local *local);
void descriptor_return(struct local *local);

/* files.c */
/* On the loop: does the operation if that cannot block, and says whether it did. */
bool file_try_at_once(struct backend_op *op);

/* locks.c */
void locks_drop(struct local *local, struct local_file *file);

/* writeout.c, on the loop */
void write_out_init(struct local_file *file);
void write_out_note(struct local_file *file, uint64_t offset, size_t count);
/* Keeps a call that must wait for write-out, and dispatches it later. */
bool write_out_holds(struct local_call *call);

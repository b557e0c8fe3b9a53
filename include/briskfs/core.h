/*
 * The file system itself: nodes, names, listings, removals and open files. It knows neither
 * libfuse nor libnfs, and everything here runs on the loop's thread.
 *
 * The core relies on the kernel for the checks that the VFS makes before any file system sees a
 * call, such as the types in a rename, and unless `server_permissions` is set, for mode bits.
 */
#pragma once

#include "briskfs/backend.h"
#include "briskfs/loop.h"

struct core;
struct core_job;
struct core_open_file; /* valid until REQUEST_RELEASE is submitted */
struct core_open_dir;  /* valid until REQUEST_RELEASEDIR is submitted */
struct core_request;

/*
 * Requests name files by node ids, which the core hands out and the kernel counts. 0 is none. An id
 * that the core does not know gives -ESTALE.
 */
#define CORE_ROOT_ID 1

enum core_lookup_cache {
    LOOKUP_CACHE_ALL,
    LOOKUP_CACHE_POSITIVE,
    LOOKUP_CACHE_NONE
};

/* Which removals may be answered before the backend has done them. */
enum core_delete_mode {
    DELETE_SYNC,      /* none */
    DELETE_PIPELINED, /* those of a caller that deletes in bulk */
    DELETE_EAGER,     /* all that the backend is known to allow */
};

/* Whether changes in a new tree may be answered before the backend has done them. */
enum core_create_mode {
    CREATE_SYNC,
    CREATE_EAGER, /* only for a backend that has a write buffer and does not `needs_paths` */
};

struct core_config {
    uint64_t acregmin, acregmax, acdirmin, acdirmax;
    enum core_lookup_cache lookup_cache;
    enum core_delete_mode deletes;
    enum core_create_mode creates;
    bool close_to_open;
    bool prefetch; /* anything may be read before it is asked for */
    bool read_only;
    bool sync_writes; /* the mount is `sync` */
    /* permissions=server: the mount has no `default_permissions`, so the kernel checks nothing. */
    bool server_permissions;
    bool serves_one_user;
    bool protected_hardlinks; /* the sysctl, which LINK applies itself with `server_permissions` */
    bool debug;               /* log each call to the backend, and why it is made */
    uint64_t cache_size;
    unsigned max_inflight;
};

/* The defaults of nfs(5), and briskfs's own. */
struct core_config core_default_config(void);

/* Why a name is expired. An old kernel can only drop one, which detaches what is mounted below. */
enum core_name_news {
    NAME_TAKEN,        /* it no longer leads to its file, so its next lookup would drop it too */
    NAME_IN_DOUBT,     /* it may well be right */
    NAME_CHANGED_HERE, /* the kernel knows; all that matters is that the change has returned */
};

/* What the core asks of the kernel and of this host. None of these may call back at once. */
struct core_host {
    /* The kernel's copy of the attributes is out of date. Takes effect before it returns. */
    void (*expire_attr)(struct core_host *host, uint64_t node);
    /*
     * Makes the kernel look the name up before it next uses it, once any change to that name has
     * returned. Then runs `done`, if given, on the loop.
     */
    void (*expire_name)(struct core_host *host, uint64_t dir, const char *name,
                        enum core_name_news news, struct loop_task *done);
    /* Drops cached attributes and pages, then runs `done`, if given, on the loop. */
    void (*drop_data)(struct core_host *host, uint64_t node, struct loop_task *done);
    /*
     * Raises the kernel's size of a file at once, and spoils its cached last page. So it is only
     * for an open that keeps no pages, of a file that nobody else has open.
     */
    void (*raise_size)(struct core_host *host, uint64_t node, uint64_t size);
    /* Asks the kernel to forget a node, if that disturbs no working directory or mount. */
    void (*give_back)(struct core_host *host, uint64_t dir, const char *name, uint64_t node,
                      bool is_dir);

    /* These two name this daemon in its stand-ins for open, unlinked files. */
    uint64_t host_id;   /* equal only where daemon_is_alive() can tell; survives a reboot */
    uint64_t daemon_id; /* unique on this host */
    /* True when in doubt. */
    bool (*daemon_is_alive)(struct core_host *host, uint64_t daemon_id);
};

/* The process behind a request. */
struct core_caller {
    pid_t pid;                               /* 0 when it cannot be named */
    pid_t parent;                            /* 0 when it cannot be named */
    uint64_t start_time;                     /* only needed for REQUEST_UNLINK and REQUEST_RMDIR */
    struct backend_credentials *credentials; /* a reference, which the core drops */
    bool overrides_modes; /* CAP_DAC_OVERRIDE or CAP_DAC_READ_SEARCH, or unknown */
};

enum core_request_kind {
    /* `node` is a directory, and `name` is in it. */
    REQUEST_LOOKUP,  /* -> found */
    REQUEST_CREATE,  /* mode, flags -> found, file; without a name for O_TMPFILE */
    REQUEST_MKDIR,   /* mode -> found */
    REQUEST_MKNOD,   /* mode, rdev -> found */
    REQUEST_SYMLINK, /* text -> found */
    REQUEST_LINK,    /* `other` is the existing file -> found */
    REQUEST_UNLINK,
    REQUEST_RMDIR,
    REQUEST_RENAME, /* to `other_name` in `other`; flags */

    REQUEST_GETATTR,  /* file, if any -> found.attr, found.attr_lifetime */
    REQUEST_SETATTR,  /* set, new_attr, file if any -> the same */
    REQUEST_ACCESS,   /* flags (R_OK and so on); only with `server_permissions` */
    REQUEST_READLINK, /* -> data, count; terminated */
    REQUEST_STATFS,   /* -> statfs */
    REQUEST_GETXATTR, /* these four as in backend.h */
    REQUEST_LISTXATTR,
    REQUEST_SETXATTR,
    REQUEST_REMOVEXATTR,

    REQUEST_OPEN,      /* flags, O_TRUNC included -> file, keep_pages */
    REQUEST_READ,      /* file, offset, size -> data, count */
    REQUEST_WRITE,     /* file, offset, source, size, flags (none for a mapped page) -> count */
    REQUEST_FLUSH,     /* file, lock.owner */
    REQUEST_FSYNC,     /* file, flags (O_DSYNC) */
    REQUEST_RELEASE,   /* file */
    REQUEST_LOCK,      /* file, lock, wait */
    REQUEST_TEST_LOCK, /* file, lock -> lock */
    REQUEST_ALLOCATE,  /* file, offset, size, flags (fallocate(2)'s mode) */
    REQUEST_SEEK,      /* file, offset, flags (SEEK_DATA or SEEK_HOLE) -> found_offset */
    REQUEST_COPY,      /* from source_file, source_offset to file, offset; size -> count */

    REQUEST_OPENDIR,    /* -> dir */
    REQUEST_READDIR,    /* dir, offset -> add_entry(); none at the end */
    REQUEST_FSYNCDIR,   /* dir */
    REQUEST_RELEASEDIR, /* dir */

    /* For briskctl. `text` is a path from the root, which is "". They have no node or caller. */
    REQUEST_SYNC,    /* -> report_failure() for each of `uid`'s, and then the first one's error */
    REQUEST_REFRESH, /* forgets what is cached there and below */

    REQUEST_KIND_COUNT
};

/* A node as the kernel is told of it. Telling counts one lookup, which core_forget() takes back. */
struct core_found {
    uint64_t node;
    uint32_t generation;      /* differs each time that the id is used again */
    struct backend_attr attr; /* `inode` is unique in the mount */
    uint64_t name_lifetime, attr_lifetime;
};

struct core_listed_name {
    const char *name;
    uint32_t next_offset;
    /* With no node this is a name only, and just `inode` and the type in `mode` are set. */
    struct core_found found;
};

/* A change or a write that was answered early and then failed. */
struct core_late_failure {
    const char *action; /* "remove", "write", "create" or "change" (a mode or times) */
    const char *path;   /* from the root */
    int error;
    uid_t uid; /* whose change it was */
    int64_t wall_clock;
    bool reported; /* by fsync or briskctl sync */
};

enum core_open_way {
    OPEN_BY_PATH,
    OPEN_MAYBE_BY_HANDLE, /* open_by_handle_at(2) */
    OPEN_NOT_KNOWN_YET,
};

/* How the core talks to whoever made a request. */
struct core_requester {
    /* Called once, perhaps from inside core_submit(). `data` is freed when it returns. */
    void (*finish)(struct core_request *request, int error);
    /* Called at most once, before the request first waits, and only if it is needed. */
    void (*identify)(struct core_request *request, struct core_caller *caller);
    /* False, having added nothing, when the reply is full. */
    bool (*add_entry)(struct core_request *request, const struct core_listed_name *entry);
    /*
     * Whether a request that waits for a range counts as waiting for its process (F_SETLKW), and
     * not for an open file (F_OFD_SETLKW).
     */
    bool (*waits_as_process)(struct core_request *request);
    /* Optional, for an open. Without it, every open is by a path. */
    enum core_open_way (*way_of_open)(struct core_request *request);
    void (*report_failure)(struct core_request *request, const struct core_late_failure *failure);
    /* Optional: one that an fsync has reported, which could not say what had failed. */
    void (*recall_failure)(struct core_request *request, const struct core_late_failure *failure);
};

/* Starts out zeroed. It and all that it points to stay valid until finish(). */
struct core_request {
    enum core_request_kind kind;
    const struct core_requester *requester;
    uid_t uid;
    pid_t thread; /* 0 when it cannot be named */

    uint64_t node, other;
    const char *name, *other_name, *text;
    struct core_open_file *file, *source_file;
    struct core_open_dir *dir;
    int flags;
    uint32_t mode, rdev;
    uint32_t umasked_bits; /* what the umask took from `mode`; a default ACL gives it back */
    unsigned set;          /* enum backend_set_attr, without SET_THROUGH_FILE */
    struct backend_attr new_attr;
    uint64_t offset, source_offset;
    size_t size;
    const void *source;
    struct backend_file_lock lock;
    bool wait;

    struct core_found found;
    struct statvfs statfs;
    void *data;
    size_t count;
    uint64_t found_offset;
    bool keep_pages; /* the kernel's cached pages are still good */

    struct core_job *job; /* the core's own, until finish() */
};

struct core *core_new(struct loop *loop, struct backend *backend, struct core_host *host,
                      const struct core_config *config);
/*
 * Destroys the backend too. Requests that still wait finish with an error. The host must not queue
 * any `done` from now on.
 */
void core_free(struct core *core);

/*
 * For a remount. Only `deletes`, `creates`, `prefetch`, `read_only`, `sync_writes`, `cache_size`
 * and `max_inflight` may differ from before.
 */
void core_reconfigure(struct core *core, const struct core_config *config);

void core_submit(struct core *core, struct core_request *request);
void core_forget(struct core *core, uint64_t node, uint64_t lookups);
/*
 * The caller has been answered already, because it was killed. What was
 * sent runs on, and finish() still comes, perhaps at once, with -EINTR and nothing to release.
 */
void core_abandon(struct core *core, struct core_request *request);
/* Ends a wait for a lock with -EINTR, perhaps at once, unless the attempt in flight gets it. */
void core_interrupt_lock(struct core *core, struct core_request *request);

/* For kernel passthrough: the descriptor behind a file, or -1. */
int core_file_descriptor(struct core *core, struct core_open_file *file);
/* The kernel does this file's I/O itself, so attributes are not cached while it can write. */
void core_file_passed_through(struct core *core, struct core_open_file *file);

/* No more requests will come: closes every file, and lets the backlog run out. */
void core_shut_down(struct core *core);
bool core_is_finished(const struct core *core);
/* Logs what is left, and says whether anything is, or has failed since core_shut_down(). */
bool core_log_unfinished(struct core *core);

/* For tests, between turns of the loop: a rule of the core's structure that is broken, or NULL. */
const char *core_check(struct core *core);

/* Bucket i counts what took at most 16 µs times 4 to the i; the last, everything slower. */
#define LATENCY_BUCKETS 12

struct core_latency {
    uint64_t count, errors, total_time;
    uint64_t buckets[LATENCY_BUCKETS];
};

struct core_stats {
    uint64_t round_trip; /* smoothed, of small operations */
    uint64_t calls_in_flight;
    uint64_t cache_bytes, cache_limit, entries, nodes;
    uint64_t cache_hits, cache_misses; /* lookups, attributes and passes */
    uint64_t fetches, shared_fetches;  /* the latter: passes that joined one in flight */
    uint64_t dirs_read_ahead;
    uint64_t removals, early_removals, backlog, delete_window, removals_per_second;
    /* A creation is a new name in a new tree, or one batch of changes to a file there. */
    uint64_t new_trees, early_creations;
    uint64_t pending_creations, pending_creation_bytes; /* answered, and not on the backend yet */
    uint64_t finished_creations;                        /* done, failed or no longer needed */
    uint64_t late_failures;
    uint64_t open_files, stand_ins;
    bool server_permissions;
    /* The backend gave a user's new file another owner, and the kernel goes by owners. */
    bool needs_server_permissions;
    struct core_latency requests[REQUEST_KIND_COUNT];
    struct core_latency ops[OP_KIND_COUNT];
};

/* Valid until the next call into the core. */
const struct core_stats *core_stats(struct core *core);
/* Here and below, a user is shown their own, and root everybody's. */
uint64_t core_unreported_failures(const struct core *core, uid_t uid);
/* Those of them that are creations, which stop their user's changes. */
uint64_t core_unreported_creations(const struct core *core, uid_t uid);
/* The most recent ones, oldest first. */
void core_each_late_failure(struct core *core, uid_t uid,
                            void (*visit)(void *context, const struct core_late_failure *failure),
                            void *context);
const char *request_kind_name(enum core_request_kind kind);

/*
 * The seam between the core and a store of files. A backend takes operations on the loop's
 * thread and completes each exactly once, on that thread, and never from inside submit().
 * Operations that are outstanding together may run in any order. Errors are negative errno.
 *
 * An operation and all that it points to belong to the submitter, and stay valid until `done`.
 */
#pragma once

#include "briskfs/list.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/statvfs.h>
#include <sys/types.h>

#define HANDLE_MAX 128
#define NAME_LENGTH_MAX 255
/* All of a mode but the type. */
#define PERMISSION_BITS 07777
/* The kernel's mark among the flags of the open that execve(2) makes. */
#define OPEN_FOR_EXEC 040

#define XATTR_ACCESS_ACL "system.posix_acl_access"
#define XATTR_DEFAULT_ACL "system.posix_acl_default"
#define XATTR_NFS4_ACL "system.nfs4_acl"
#define XATTR_USER_NAMES "user."

/* Equal handles mean the same file, and a file's handle does not change when it is renamed. */
struct backend_handle {
    uint8_t length; /* 0 when there is none */
    uint8_t bytes[HANDLE_MAX];
};

/* Packed, because every cached file holds three. */
struct backend_file_time {
    int64_t seconds;
    uint32_t nanoseconds;
} __attribute__((packed, aligned(4)));

struct backend_attr {
    uint64_t volume; /* tells apart file systems whose inode numbers may repeat */
    uint64_t inode;
    uint64_t size;
    uint64_t blocks; /* of 512 bytes */
    uint64_t change; /* a counter that moves with every change, or 0 */
    struct backend_file_time atime, mtime, ctime;
    uint32_t mode; /* with the type; 0 when the backend gave no attributes */
    uint32_t nlink, uid, gid;
    uint32_t rdev; /* in the 32-bit form of makedev() */
};

/* What moves with every change to a directory: `change` if it is not 0, and otherwise the times. */
struct backend_stamp {
    bool known;
    bool is_atomic; /* of a stamp from before a change: no other can hide before or after it */
    uint64_t change;
    struct backend_file_time mtime, ctime;
};

/* Immutable. A backend that needs one after `done` takes a reference, on the loop's thread. */
struct backend_credentials {
    unsigned references;
    uid_t uid;
    gid_t gid;
    uint64_t dropped_capabilities; /* of a root caller, where the kernel has not gone by them */
    unsigned group_count;
    gid_t groups[]; /* supplementary, ascending; there may be thousands */
};

/* A file that is open on the backend. Each backend defines its own. */
struct backend_file;

/* An existing file or directory that an operation acts on. */
struct backend_object {
    const uint8_t *handle;
    uint8_t handle_length;
    uint32_t mode, uid, gid; /* as last seen; `gid` tells which of a caller's groups matter */
    /*
     * Only for a backend that `needs_paths`: where the object was last seen, from the root, which
     * is "". It is a hint, NULL when unknown, and may exceed PATH_MAX. A path that does not lead
     * to the handle's file gives -ESTALE, before anything is changed.
     */
    const char *path;
};

enum backend_op_kind {
    /* `target` is a directory, and `name` is in it. These may all return `dir_attr`. */
    OP_LOOKUP,  /* -> handle, attr */
    OP_CREATE,  /* mode, flags -> handle, attr, file; -EEXIST even without O_EXCL */
    OP_MKDIR,   /* mode -> handle, attr */
    OP_MKNOD,   /* mode, rdev -> handle, attr */
    OP_SYMLINK, /* text -> handle, attr */
    OP_LINK,    /* `other` is the existing file -> its attr, if known */
    OP_UNLINK,  /* expected */
    OP_RMDIR,   /* expected */
    OP_RENAME,  /* to `other_name` in `other`; flags, expected -> other_dir_attr, if known */

    OP_LIST, /* page -> page, and dir_attr if known */

    /* `target` is any object. `file` is set if it is open, and reaches it even with no name. */
    OP_GETATTR,  /* -> attr */
    OP_SETATTR,  /* set, new_attr -> attr */
    OP_ACCESS,   /* -> rights, attr */
    OP_READLINK, /* -> data, count; not terminated */
    OP_STATFS,   /* -> *statfs */
    OP_SYNCDIR,
    OP_AUTHENTICATE, /* only for a backend with `knows`; after a success, that is true */
    OP_GETXATTR,     /* name, size (0 asks for the length) -> data, count */
    OP_LISTXATTR,    /* size (likewise) -> data, count */
    OP_SETXATTR,     /* name, source, size, flags */
    OP_REMOVEXATTR,  /* name */
    /* The values of both POSIX ACLs, end to end. One that the file does not have takes no bytes. */
    OP_GETACL, /* -> data, count, access_acl_size, default_acl_mode */

    /*
     * Checks the caller's right, as open(2) does. Never truncates. `name` in `other` is where the
     * file was last seen, if that is known. If not, one that `needs_paths` gets an open `file`.
     * An `unchecked` one is for reading, and makes no call: the core has the backend's word
     * already.
     */
    OP_OPEN, /* flags -> file; if it is checked, fresh attr, and from one that `can_peek`, rights */

    /*
     * These need `file`, and carry the opener's credentials. Each may return `attr`. A backend that
     * `can_peek` also takes an OP_READ without a file, and serves it as below the write buffer.
     */
    OP_READ,  /* offset, size -> data, count; short only at the end of the file */
    OP_WRITE, /* offset, source, size, flags (O_APPEND, O_SYNC, O_DSYNC) -> count */
    OP_FLUSH, /* close(2): what this file's writes still owe, and their error */
    OP_FSYNC, /* flags is O_DSYNC for fdatasync(2) */
    OP_CLOSE, /* flushes, drops the file's locks and frees it; nothing else is outstanding on it */
    OP_LOCK,  /* lock; never waits, and gives -EAGAIN on a conflict; located like OP_OPEN */
    OP_TEST_LOCK, /* lock -> lock: the one in the way, or type F_UNLCK */
    OP_ALLOCATE,  /* offset, size, flags (fallocate(2)'s mode); -EOPNOTSUPP for a mode it lacks */
    /* -ENXIO past the end, and -EOPNOTSUPP if the backend cannot tell. */
    OP_SEEK, /* offset, flags (SEEK_DATA or SEEK_HOLE) -> found_offset */
    /*
     * From `source_file`, which `other` describes and which has the same opener. Below the write
     * buffer, the data is stable when it completes. -EOPNOTSUPP and -EXDEV mean that nothing was
     * changed, and make the kernel read and write instead.
     */
    OP_COPY, /* source_offset, offset, size -> count; may be short, and is 0 at the source's end */

    OP_KIND_COUNT
};

enum backend_right {
    RIGHT_READ = 1 << 0,
    RIGHT_WRITE = 1 << 1,
    RIGHT_EXECUTE = 1 << 2, /* search, on a directory */
    RIGHT_DELETE = 1 << 3,  /* remove a directory's entries, the sticky bit aside */
};

/* The extended attributes that a backend has. It is never sent another name. */
enum backend_xattrs {
    XATTRS_ANY = 1 << 0, /* its file system decides, and is quick to ask */
    /*
     * Stands alone. OP_GETACL takes the place of OP_GETXATTR and OP_LISTXATTR, and the submitter
     * works a default ACL into the `mode` of a new file.
     */
    XATTRS_POSIX_ACLS = 1 << 1,
    XATTRS_NFS4_ACL = 1 << 2,
    XATTRS_USER = 1 << 3,
};

enum backend_set_attr {
    SET_MODE = 1 << 0,
    SET_UID = 1 << 1,
    SET_GID = 1 << 2,
    SET_SIZE = 1 << 3,
    SET_ATIME = 1 << 4,
    SET_MTIME = 1 << 5,
    SET_ATIME_NOW = 1 << 6, /* the backend's clock; in place of SET_ATIME */
    SET_MTIME_NOW = 1 << 7,
    SET_THROUGH_FILE = 1 << 8, /* ftruncate(2): `file` is the caller's own, and is the right */
};

/*
 * The file that a removal or a rename's source is believed to be. Before it sends a removal
 * again, and at first too if `always` is set and it can do so in the same call, a backend checks
 * the name against handle, size, mtime and change (a directory: the handle alone). On a mismatch
 * it removes nothing and gives -ECANCELED, with what it found in `handle` and `attr`. A name that
 * is missing after a re-send is success.
 */
struct backend_expectation {
    const uint8_t *handle; /* NULL when unknown */
    uint8_t handle_length;
    bool always;
    bool at_any_cost; /* with `always`: a removal is checked even if that takes a call of its own */
    uint64_t size;
    struct backend_file_time mtime;
    uint64_t change; /* 0: do not compare. Only OP_UNLINK has one */
};

struct backend_page_entry {
    const char *name; /* checked with name_is_valid(), so never "." or ".." */
    uint64_t cookie;  /* resumes after this entry */
    const uint8_t *handle;
    uint8_t handle_length;    /* 0 for a name only */
    uint8_t type;             /* DT_REG and so on, or DT_UNKNOWN */
    struct backend_attr attr; /* `inode` is always set; the rest only if `mode` is */
};

/*
 * One stretch of a directory. Any cookie of an earlier page may be used, at any time and more
 * than once. A rejected cookie gives -ESPIPE. The core deals with repeated and skipped entries.
 */
struct backend_page {
    uint64_t cookie;   /* 0 is the start */
    uint64_t verifier; /* in and out */
    bool want_attrs;   /* a backend with `cheap_attrs` returns them anyway */

    struct backend_page_entry
        *entries; /* these, their names and their handles live in the op's `data` */
    size_t count;
    bool end;
};

struct backend_file_lock {
    uint64_t owner;
    bool is_flock;        /* flock(2): the whole file, and owned by the open file */
    int type;             /* F_RDLCK, F_WRLCK or F_UNLCK */
    uint64_t first, last; /* inclusive; INT64_MAX is "to the end" */
    pid_t pid;            /* the process that takes or holds it; 0 if it cannot be named */
};

struct backend_op {
    enum backend_op_kind kind;
    void (*done)(struct backend_op *op);
    struct backend_credentials *credentials;
    bool background; /* nobody waits for it yet, so it yields to the rest */

    struct backend_object target, other;
    const char *name, *other_name, *text;
    struct backend_file *file; /* in, or out of OP_OPEN and OP_CREATE */
    int flags;
    bool is_for_stand_in; /* the new name of an OP_RENAME or OP_LINK publishes nothing */
    bool unchecked;       /* see OP_OPEN */
    uint32_t mode, rdev;
    uint32_t umasked_bits; /* what the umask took from `mode`; a default ACL gives it back */
    unsigned set;          /* enum backend_set_attr */
    struct backend_attr new_attr;
    uint64_t offset;
    size_t size;
    const void *source;
    struct backend_file *source_file;
    uint64_t source_offset;
    struct backend_expectation expected;
    struct backend_page page;
    struct backend_file_lock lock;
    bool will_retry; /* a blocking lock, which may be given -EAGAIN in a server's grace period */
    bool holds_directory; /* OP_AUTHENTICATE: others wait behind it, so it fails within seconds */
    struct statvfs *statfs;

    /* Results. The submitter zeroes them. Attributes may come with an error too. */
    int error;
    bool resent; /* an earlier copy may have run */
    struct backend_handle handle;
    struct backend_attr attr, dir_attr, other_dir_attr;
    /*
     * From a change that succeeded: the stamps of its directories just before it. One is given only
     * if, by the server's account, this change alone led from it to `dir_attr` or `other_dir_attr`.
     */
    struct backend_stamp dir_before, other_dir_before;
    unsigned rights; /* enum backend_right */
    void *data;      /* from malloc(); the submitter frees it */
    size_t count;
    uint64_t found_offset;
    uint32_t access_acl_size;
    uint32_t default_acl_mode; /* the permission bits that it lets a new file have */

    /*
     * Only below the write buffer (buffer.h), where OP_READ and OP_WRITE may be short, OP_WRITE
     * is stable only if asked with O_SYNC or it says so, and OP_FSYNC commits. If an OP_LOCK
     * that takes a lock returns `attr`, it must be from under the lock. Without it, the buffer
     * asks for the size before the next append. If the backend `sets_times_with_write`, an
     * OP_WRITE may carry times in `set` and `new_attr`, which it tries to set after the data.
     */
    bool end_of_file, stable, times_were_set;
    uint64_t write_verifier; /* from OP_WRITE and OP_FSYNC; a new one means that writes were lost */

    /* The backend's own, while it has the operation. */
    struct list backend_link;
    void *backend_state;
};

struct backend_status {
    const char *protocol; /* "nfs3", "nfs4.0", "nfs4.1" or "local" */
    const char *security; /* "sys", "krb5" and so on; NULL for a local source */
    bool reachable;       /* false while it is disconnected or not answering */
    uint64_t reconnects;
    uint64_t calls;          /* RPCs sent, or jobs run */
    uint64_t written_behind; /* bytes from the write buffer that the server has taken */
};

struct backend {
    void (*submit)(struct backend *backend, struct backend_op *op);
    void (*status)(struct backend *backend, struct backend_status *status);
    /* Completes what is outstanding with -ESHUTDOWN where it can, and frees the backend. */
    void (*destroy)(struct backend *backend);
    /* Optional: the descriptor behind an open file, for kernel passthrough, or -1. */
    int (*file_descriptor)(struct backend *backend, struct backend_file *file);
    /*
     * Only where users show tickets: whether this one's is valid and accepted. Any operation of one
     * who has none fails with -ENOKEY or -EKEYEXPIRED, which say nothing of the file or of others.
     * A flush that fails so has lost nothing, and an OP_CLOSE has not closed: it is to be repeated.
     */
    bool (*knows)(struct backend *backend, uid_t uid);

    struct backend_handle root;
    struct backend_attr root_attr;

    bool needs_paths;    /* see struct backend_object */
    bool cheap_attrs;    /* a page with attributes costs about as much as one without */
    bool keeps_unlinked; /* an open file outlives its last name, and leaves no trace meanwhile */
    bool ignores_case;
    bool flock_locks_bytes;                /* so that flock(2) is in the way of fcntl(2) */
    bool can_allocate, can_seek, can_copy; /* if not, it is never sent that operation */
    bool sets_times_with_write;
    bool can_create_unnamed;    /* OP_CREATE without a name, which OP_LINK reaches by `file` */
    bool can_peek;              /* see OP_OPEN and OP_READ */
    bool opens_hold_state;      /* so an open that is checked does more than check */
    unsigned rename_flags;      /* the RENAME_* flags that it honours */
    unsigned xattrs;            /* enum backend_xattrs */
    size_t max_read, max_write; /* for one operation below the write buffer */
};

static inline bool backend_knows(struct backend *backend, uid_t uid)
{
    return !backend->knows || backend->knows(backend, uid);
}

static inline bool error_is_about_ticket(int error)
{
    return error == -ENOKEY || error == -EKEYEXPIRED;
}

/* Such a write has no flags. The kernel would not offer the page again after a failure. */
static inline bool write_is_of_mapped_page(int flags)
{
    return (flags & O_ACCMODE) == O_RDONLY;
}

/* `groups` need not be sorted. */
struct backend_credentials *credentials_new(uid_t uid, gid_t gid, const gid_t *groups,
                                            unsigned count);
struct backend_credentials *credentials_ref(struct backend_credentials *credentials);
void credentials_unref(struct backend_credentials *credentials);
bool credentials_equal(const struct backend_credentials *a, const struct backend_credentials *b);
bool credentials_in_group(const struct backend_credentials *credentials, gid_t gid);

/* Not empty, not too long, not "." or "..", and with no slash or NUL. */
bool name_is_valid(const char *name, size_t length);
int file_time_compare(struct backend_file_time a, struct backend_file_time b);
/* Whether nothing that moves with a file's contents or permissions differs. */
bool attr_same_version(const struct backend_attr *a, const struct backend_attr *b);
/* Whether the mode, the owner and the group are the same. */
bool attr_same_rights(const struct backend_attr *a, const struct backend_attr *b);
/* A truncation, an allocation or a copy: it changes a file's data, and no write may cross it. */
bool op_changes_range(const struct backend_op *op);
/* Whether such an operation was turned down as a whole. Any other failure may be partial. */
bool op_was_declined(const struct backend_op *op);
/* The size that a file has at least, after an OP_ALLOCATE or an OP_COPY that succeeded. */
uint64_t op_size_reached(const struct backend_op *op);
/* A close or an unlock: it only gives back what an open or a lock has taken. */
bool op_lets_go(const struct backend_op *op);
const char *op_kind_name(enum backend_op_kind kind);

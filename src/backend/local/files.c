/* Open files. Each has one descriptor, from the budget in descriptors.c. */
#include "internal.h"

#include <linux/fs.h>
#include <stdlib.h>
#include <unistd.h>

/* Copying this much from the page cache takes about as long as waking a thread. */
#define READ_AT_ONCE_MAX ((size_t)128 * 1024)

/* Takes a reserved descriptor, or the error that came in its place. */
static int finish_open(struct local_worker *worker, struct backend_op *op, int fd,
                       enum local_freshness freshness)
{
    AUTO_LEAVE struct local_place opened = {.fd = fd, .owns_fd = fd >= 0};
    int error = fd < 0 ? fd : place_describe(worker, &opened, freshness);

    if (error) {
        descriptor_return(worker->local);
        return error;
    }
    struct local_file *file = xzalloc(sizeof(*file));
    file->fd = fd;
    file->access_mode = op->flags & O_ACCMODE;
    file->volume = opened.volume;
    file->handle = opened.handle;
    file->local = worker->local;
    list_init(&file->lock_holders);
    write_out_init(file);
    opened.owns_fd = false;
    op->file = (struct backend_file *)file;
    op->handle = opened.handle;
    op->attr = opened.attr;
    return 0;
}

int local_create(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    int error = descriptor_reserve(worker->local);

    if (error)
        return error;
    int how = op->name ? O_CREAT | O_EXCL : O_TMPFILE | (op->flags & O_EXCL);
    int fd =
        openat(target->fd, op->name ? op->name : ".", (op->flags & O_ACCMODE) | how | O_CLOEXEC,
               creation_mode(worker, op) & PERMISSION_BITS);
    return finish_open(worker, op, fd < 0 ? -errno : fd, ATTR_AS_STAT);
}

int local_open(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    /* Appending and syncing are asked for by each write, since mapped pages use this file too. */
    int flags = op->flags & (O_ACCMODE | O_NOATIME);

    if (!S_ISREG(target->attr.mode))
        return S_ISDIR(target->attr.mode) ? -EISDIR : -EINVAL;
    int error = descriptor_reserve(worker->local);
    if (error)
        return error;
    int fd = reopen(target->fd, flags | (target->append_only ? op->flags & O_APPEND : 0));
    /* Running a program takes no right to read it. */
    if (fd == -EACCES && (op->flags & OPEN_FOR_EXEC) && flags == O_RDONLY &&
        caller_may(target->fd, X_OK) && become(worker, worker->local->daemon) == 0)
        fd = reopen(target->fd, flags);
    return finish_open(worker, op, fd, ATTR_FROM_SERVER);
}

/* Goes on from where an earlier attempt stopped. */
static int read_rest(struct backend_op *op, int flags)
{
    if (!op->data)
        op->data = xmalloc(op->size);
    while (op->count < op->size) {
        struct iovec rest = {(char *)op->data + op->count, op->size - op->count};
        ssize_t count = syscall_transfer(SYS_preadv2, local_file_of(op)->fd, rest,
                                         op->offset + op->count, flags);
        if (count < 0)
            return -errno;
        if (count == 0)
            break;
        op->count += count;
    }
    return 0;
}

int local_read(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    (void)worker;
    (void)target;
    return read_rest(op, 0);
}

int local_write(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    int flags = (op->flags & O_APPEND ? RWF_APPEND : 0) | (op->flags & O_DSYNC ? RWF_DSYNC : 0) |
                ((op->flags & O_SYNC) == O_SYNC ? RWF_SYNC : 0);

    (void)worker;
    (void)target;
    while (op->count < op->size) {
        struct iovec rest = {(char *)op->source + op->count, op->size - op->count};
        ssize_t count = syscall_transfer(SYS_pwritev2, local_file_of(op)->fd, rest,
                                         op->offset + op->count, flags);
        if (count <= 0)
            return op->count > 0 ? 0 : count < 0 ? -errno : -EIO;
        op->count += count;
    }
    /* The write may have cleared these. */
    if (op->target.mode & (S_ISUID | S_ISGID))
        read_attr(local_file_of(op)->fd, ATTR_AS_STAT, &op->attr);
    return 0;
}

static void report_own_changes(struct backend_op *op)
{
    if (local_file_of(op)->access_mode != O_RDONLY)
        read_attr(local_file_of(op)->fd, ATTR_AS_STAT, &op->attr);
}

int local_flush(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    /* Closing a copy is the only way to ask for what close(2) does, and no more. */
    int copy = fcntl(local_file_of(op)->fd, F_DUPFD_CLOEXEC, 0);
    int error = result_of(copy < 0 ? fdatasync(local_file_of(op)->fd) : close(copy));

    (void)worker;
    (void)target;
    report_own_changes(op);
    return error;
}

int local_fsync(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    int error = result_of(op->flags == O_DSYNC ? fdatasync(local_file_of(op)->fd)
                                               : fsync(local_file_of(op)->fd));

    (void)worker;
    (void)target;
    report_own_changes(op);
    return error;
}

int local_close(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    (void)target;
    if (local_file_of(op)->has_locked)
        locks_drop(worker->local, local_file_of(op));
    report_own_changes(op);
    int error = result_of(close(local_file_of(op)->fd));
    local_file_of(op)->fd = -1;
    return error;
}

static bool read_from_cache(struct backend_op *op)
{
    struct backend_attr attr;

    if (op->size > READ_AT_ONCE_MAX || read_rest(op, RWF_NOWAIT) < 0)
        return false;
    /* Linux 5.9 and 5.10 may report the end of the file where they mean that they would wait. */
    return op->count == op->size || (read_attr(local_file_of(op)->fd, ATTR_AS_CACHED, &attr) == 0 &&
                                     attr.size <= op->offset + op->count);
}

bool file_try_at_once(struct backend_op *op)
{
    if (local_file_of(op)->volume.is_remote)
        return false;
    if (op->kind == OP_READ)
        return read_from_cache(op);
    if (op->kind == OP_FLUSH)
        report_own_changes(op);
    return op->kind == OP_FLUSH;
}

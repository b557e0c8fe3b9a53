/* Operations on an object itself: its attributes, rights, link text and extended attributes. */
#include "internal.h"

#include <linux/limits.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

/* Not faccessat(), which the C library may imitate with the process's ids and no ACLs. */
bool caller_may(int fd, int access_mode)
{
    return syscall(__NR_faccessat2, fd, "", access_mode, AT_EMPTY_PATH | AT_EACCESS) == 0;
}

int local_getattr(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    (void)worker;
    op->attr = target->attr;
    return 0;
}

int local_access(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    const unsigned change_entries = RIGHT_WRITE | RIGHT_EXECUTE;

    if (caller_may(target->fd, R_OK | W_OK | X_OK))
        op->rights = RIGHT_READ | change_entries;
    else
        op->rights = (caller_may(target->fd, R_OK) ? RIGHT_READ : 0) |
                     (caller_may(target->fd, W_OK) ? RIGHT_WRITE : 0) |
                     (caller_may(target->fd, X_OK) ? RIGHT_EXECUTE : 0);
    /* Being read-only or immutable has already cost it the right to write. */
    if (S_ISDIR(target->attr.mode) && (op->rights & change_entries) == change_entries &&
        !target->append_only)
        op->rights |= RIGHT_DELETE;
    return local_getattr(worker, op, target);
}

static int set_owner(const struct backend_op *op, const struct local_place *target)
{
    return result_of(fchownat(target->fd, "", op->set & SET_UID ? op->new_attr.uid : (uid_t)-1,
                              op->set & SET_GID ? op->new_attr.gid : (gid_t)-1, AT_EMPTY_PATH));
}

static int set_mode(const struct backend_op *op, const struct local_place *target)
{
    struct local_fd_path path = fd_path(target->fd);

    if (S_ISLNK(target->attr.mode))
        return -EOPNOTSUPP;
    return result_of(chmod(path.text, op->new_attr.mode & PERMISSION_BITS));
}

static int set_size(const struct backend_op *op, const struct local_place *target)
{
    if (!S_ISREG(target->attr.mode))
        return S_ISDIR(target->attr.mode) ? -EISDIR : -EINVAL;
    if ((op->set & SET_THROUGH_FILE) && op->file && local_file_of(op)->access_mode != O_RDONLY)
        return result_of(ftruncate(local_file_of(op)->fd, (off_t)op->new_attr.size));

    int fd = reopen(target->fd, O_WRONLY);
    if (fd < 0)
        return fd;
    int error = result_of(ftruncate(fd, (off_t)op->new_attr.size));
    close(fd);
    return error;
}

static struct timespec time_to_set(bool given, bool now, struct backend_file_time time)
{
    if (given && !now)
        return (struct timespec){.tv_sec = time.seconds, .tv_nsec = time.nanoseconds};
    return (struct timespec){.tv_nsec = now ? UTIME_NOW : UTIME_OMIT};
}

static int set_times(const struct backend_op *op, const struct local_place *target)
{
    struct local_fd_path path = fd_path(target->fd);
    const struct timespec times[] = {
        time_to_set(op->set & SET_ATIME, op->set & SET_ATIME_NOW, op->new_attr.atime),
        time_to_set(op->set & SET_MTIME, op->set & SET_MTIME_NOW, op->new_attr.mtime),
    };

    /* Truncating has stamped the file already, and doing so again would need its owner. */
    if (times[0].tv_nsec == UTIME_OMIT &&
        (times[1].tv_nsec == UTIME_OMIT || (times[1].tv_nsec == UTIME_NOW && (op->set & SET_SIZE))))
        return 0;
    return result_of(utimensat(AT_FDCWD, path.text, times, 0));
}

int local_setattr(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    int error = 0;

    (void)worker;
    /* In this order, because a new owner clears mode bits and a new size moves the times. */
    if (op->set & (SET_UID | SET_GID))
        error = set_owner(op, target);
    if (error == 0 && (op->set & SET_MODE))
        error = set_mode(op, target);
    if (error == 0 && (op->set & SET_SIZE))
        error = set_size(op, target);
    if (error == 0)
        error = set_times(op, target);
    int attr_error = read_attr(target->fd, ATTR_AS_STAT, &op->attr);
    return error ? error : attr_error;
}

static int set_count(struct backend_op *op, ssize_t count)
{
    if (count < 0)
        return -errno;
    op->count = count;
    return 0;
}

int local_readlink(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    (void)worker;
    if (!S_ISLNK(target->attr.mode))
        return -EINVAL;
    op->data = xmalloc(PATH_MAX);
    return set_count(op, readlinkat(target->fd, "", op->data, PATH_MAX));
}

int local_statfs(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    (void)worker;
    return result_of(fstatvfs(target->fd, op->statfs));
}

int local_syncdir(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    int fd = reopen(target->fd, O_RDONLY | O_DIRECTORY);

    /* The caller opened it once, and may have lost the right to since. */
    if (fd == -EACCES && become(worker, worker->local->daemon) == 0)
        fd = reopen(target->fd, O_RDONLY | O_DIRECTORY);
    (void)op;
    if (fd < 0)
        return fd;
    int error = result_of(fsync(fd));
    close(fd);
    return error;
}

int local_read_xattr(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    struct local_fd_path path = fd_path(target->fd);
    size_t size = min_u64(op->size, XATTR_SIZE_MAX);

    (void)worker;
    if (size > 0)
        op->data = xmalloc(size);
    return set_count(op, op->kind == OP_GETXATTR ? getxattr(path.text, op->name, op->data, size)
                                                 : listxattr(path.text, op->data, size));
}

int local_change_xattr(struct local_worker *worker, struct backend_op *op,
                       struct local_place *target)
{
    struct local_fd_path path = fd_path(target->fd);
    int error = result_of(op->kind == OP_SETXATTR
                              ? setxattr(path.text, op->name, op->source, op->size, op->flags)
                              : removexattr(path.text, op->name));

    (void)worker;
    /* An ACL changes the mode. */
    read_attr(target->fd, ATTR_AS_STAT, &op->attr);
    return error;
}

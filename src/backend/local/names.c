/* Operations on one name in a directory. None follows a symlink. */
#include "internal.h"

#include <string.h>
#include <unistd.h>

int local_lookup(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    return describe_name(worker, target, op->name, true, &op->handle, &op->attr);
}

/* The source then applies the umask, or a default ACL in its place, as part of the creation. */
mode_t creation_mode(const struct local_worker *worker, const struct backend_op *op)
{
    if (!worker->has_own_umask)
        return op->mode;
    umask(op->umasked_bits);
    return op->mode | op->umasked_bits;
}

int local_make(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    int status;

    if (op->kind == OP_MKDIR)
        status = mkdirat(target->fd, op->name, creation_mode(worker, op) & PERMISSION_BITS);
    else if (op->kind == OP_SYMLINK)
        status = symlinkat(op->text, target->fd, op->name);
    else
        status = mknodat(target->fd, op->name, creation_mode(worker, op), op->rdev);
    return status < 0 ? -errno : local_lookup(worker, op, target);
}

int local_link(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    AUTO_LEAVE struct local_place existing = {0};
    int error = place_reach(worker, op, &op->other, ATTR_AS_CACHED, &existing);

    if (error)
        return error;
    struct local_fd_path path = fd_path(existing.fd);
    if (linkat(AT_FDCWD, path.text, target->fd, op->name, AT_SYMLINK_FOLLOW) < 0)
        return -errno;
    op->handle = existing.handle;
    read_attr(existing.fd, ATTR_AS_STAT, &op->attr);
    return 0;
}

static int check_expectation(struct local_worker *worker, struct backend_op *op,
                             const struct local_place *dir)
{
    const struct backend_expectation *expected = &op->expected;
    struct backend_handle handle;
    struct backend_attr attr;

    if (!expected->always || !expected->handle)
        return 0;
    int error = describe_name(worker, dir, op->name, true, &handle, &attr);
    if (error)
        return error;
    if (handle.length == expected->handle_length &&
        memcmp(handle.bytes, expected->handle, handle.length) == 0 &&
        (S_ISDIR(attr.mode) ||
         (attr.size == expected->size && file_time_compare(attr.mtime, expected->mtime) == 0)))
        return 0;
    op->handle = handle;
    op->attr = attr;
    return -ECANCELED;
}

int local_remove(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    int error = check_expectation(worker, op, target);

    if (error)
        return error;
    return result_of(unlinkat(target->fd, op->name, op->kind == OP_RMDIR ? AT_REMOVEDIR : 0));
}

int local_rename(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    AUTO_LEAVE struct local_place destination = {0};
    int error = place_reach(worker, op, &op->other, ATTR_AS_CACHED, &destination);

    if (error == 0)
        error = check_expectation(worker, op, target);
    if (error)
        return error;
    if (syscall(SYS_renameat2, target->fd, op->name, destination.fd, op->other_name, op->flags) < 0)
        return -errno;
    read_attr(destination.fd, ATTR_AS_STAT, &op->other_dir_attr);
    return 0;
}

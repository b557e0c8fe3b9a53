/* The value types of backend.h. */
#include "briskfs/backend.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

static int compare_gids(const void *a, const void *b)
{
    gid_t left = *(const gid_t *)a, right = *(const gid_t *)b;

    return (left > right) - (left < right);
}

struct backend_credentials *credentials_new(uid_t uid, gid_t gid, const gid_t *groups,
                                            unsigned count)
{
    struct backend_credentials *credentials = xmalloc(sizeof(*credentials) + count * sizeof(gid_t));

    credentials->references = 1;
    credentials->uid = uid;
    credentials->gid = gid;
    credentials->dropped_capabilities = 0;
    credentials->group_count = count;
    if (count > 0) {
        memcpy(credentials->groups, groups, count * sizeof(gid_t));
        qsort(credentials->groups, count, sizeof(gid_t), compare_gids);
    }
    return credentials;
}

struct backend_credentials *credentials_ref(struct backend_credentials *credentials)
{
    credentials->references++;
    return credentials;
}

void credentials_unref(struct backend_credentials *credentials)
{
    if (credentials && --credentials->references == 0)
        free(credentials);
}

bool credentials_equal(const struct backend_credentials *a, const struct backend_credentials *b)
{
    return a == b || (a->uid == b->uid && a->gid == b->gid &&
                      a->dropped_capabilities == b->dropped_capabilities &&
                      a->group_count == b->group_count &&
                      memcmp(a->groups, b->groups, a->group_count * sizeof(gid_t)) == 0);
}

bool credentials_in_group(const struct backend_credentials *credentials, gid_t gid)
{
    return credentials->gid == gid ||
           bsearch(&gid, credentials->groups, credentials->group_count, sizeof(gid), compare_gids);
}

bool name_is_valid(const char *name, size_t length)
{
    if (length == 0 || length > NAME_LENGTH_MAX)
        return false;
    if (length <= 2 && name[0] == '.' && name[length - 1] == '.')
        return false;
    return !memchr(name, '/', length) && !memchr(name, '\0', length);
}

int file_time_compare(struct backend_file_time a, struct backend_file_time b)
{
    if (a.seconds != b.seconds)
        return a.seconds < b.seconds ? -1 : 1;
    return (a.nanoseconds > b.nanoseconds) - (a.nanoseconds < b.nanoseconds);
}

bool attr_same_version(const struct backend_attr *a, const struct backend_attr *b)
{
    return a->change == b->change && a->size == b->size &&
           file_time_compare(a->mtime, b->mtime) == 0 && file_time_compare(a->ctime, b->ctime) == 0;
}

bool attr_same_rights(const struct backend_attr *a, const struct backend_attr *b)
{
    return a->mode == b->mode && a->uid == b->uid && a->gid == b->gid;
}

bool op_lets_go(const struct backend_op *op)
{
    return op->kind == OP_CLOSE || (op->kind == OP_LOCK && op->lock.type == F_UNLCK);
}

bool op_changes_range(const struct backend_op *op)
{
    return op->kind == OP_ALLOCATE || op->kind == OP_COPY ||
           (op->kind == OP_SETATTR && (op->set & SET_SIZE));
}

bool op_was_declined(const struct backend_op *op)
{
    return op->error == -EOPNOTSUPP || op->error == -EXDEV;
}

uint64_t op_size_reached(const struct backend_op *op)
{
    if (op->kind == OP_COPY)
        return op->count > 0 ? op->offset + op->count : 0;
    return op->flags & FALLOC_FL_KEEP_SIZE ? 0 : op->offset + op->size;
}

const char *op_kind_name(enum backend_op_kind kind)
{
    static const char *const names[OP_KIND_COUNT] = {
        [OP_LOOKUP] = "lookup",
        [OP_CREATE] = "create",
        [OP_MKDIR] = "mkdir",
        [OP_MKNOD] = "mknod",
        [OP_SYMLINK] = "symlink",
        [OP_LINK] = "link",
        [OP_UNLINK] = "unlink",
        [OP_RMDIR] = "rmdir",
        [OP_RENAME] = "rename",
        [OP_LIST] = "list",
        [OP_GETATTR] = "getattr",
        [OP_SETATTR] = "setattr",
        [OP_ACCESS] = "access",
        [OP_READLINK] = "readlink",
        [OP_STATFS] = "statfs",
        [OP_SYNCDIR] = "syncdir",
        [OP_GETXATTR] = "getxattr",
        [OP_LISTXATTR] = "listxattr",
        [OP_SETXATTR] = "setxattr",
        [OP_REMOVEXATTR] = "removexattr",
        [OP_OPEN] = "open",
        [OP_READ] = "read",
        [OP_WRITE] = "write",
        [OP_FLUSH] = "flush",
        [OP_FSYNC] = "fsync",
        [OP_CLOSE] = "close",
        [OP_LOCK] = "lock",
        [OP_TEST_LOCK] = "test_lock",
        [OP_ALLOCATE] = "allocate",
        [OP_SEEK] = "seek",
        [OP_COPY] = "copy",
        [OP_GETACL] = "getacl",
        [OP_AUTHENTICATE] = "authenticate",
    };

    return names[kind];
}

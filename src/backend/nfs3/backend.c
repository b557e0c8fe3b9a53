/* The NFSv3 backend's face: which operation starts where, and those that need no server. */
#include "nfs3/internal.h"

#include <errno.h>
#include <stdlib.h>

static void submit(struct backend *backend, struct backend_op *op)
{
    static void (*const beginnings[OP_KIND_COUNT])(struct nfs3_request *) = {
        [OP_LOOKUP] = begin_lookup,   [OP_CREATE] = begin_create,
        [OP_MKDIR] = begin_make,      [OP_MKNOD] = begin_make,
        [OP_SYMLINK] = begin_make,    [OP_LINK] = begin_link,
        [OP_UNLINK] = begin_remove,   [OP_RMDIR] = begin_remove,
        [OP_RENAME] = begin_rename,   [OP_LIST] = begin_list,
        [OP_GETATTR] = begin_getattr, [OP_SETATTR] = begin_setattr,
        [OP_ACCESS] = begin_access,   [OP_READLINK] = begin_readlink,
        [OP_STATFS] = begin_statfs,   [OP_OPEN] = begin_access,
        [OP_READ] = begin_read,       [OP_WRITE] = begin_write,
        [OP_FSYNC] = begin_commit,    [OP_GETACL] = begin_getacl,
        [OP_SETXATTR] = begin_setacl, [OP_REMOVEXATTR] = begin_setacl,
    };
    struct nfs3 *nfs = container_of(backend, struct nfs3, backend);
    struct nfs3_file *file = nfs3_file_of(op);

    if (nfs->closing) {
        nfs3_answer(nfs, op, op->kind == OP_CLOSE ? 0 : -ESHUTDOWN);
    } else if (op->kind == OP_CLOSE || op->kind == OP_LOCK || op->kind == OP_TEST_LOCK) {
        nlm_submit(nfs->locks, file->locks, op);
    } else if (op->kind == OP_AUTHENTICATE) {
        rpc_authenticate(nfs->client, op);
    } else if (op->kind == OP_RENAME && op->flags) {
        nfs3_answer(nfs, op, -EINVAL);
    } else if (op->kind == OP_OPEN && op->unchecked) {
        op->file = nfs3_file_new(nfs, op, wire_handle(op->target.handle, op->target.handle_length));
        nfs3_answer(nfs, op, 0);
    } else if (beginnings[op->kind]) {
        nfs3_start(nfs, op, beginnings[op->kind]);
    } else if (op->kind == OP_FLUSH || op->kind == OP_SYNCDIR) {
        /* A server makes a change to a directory stable before it answers. */
        nfs3_answer(nfs, op, 0);
    } else {
        nfs3_answer(nfs, op, -EOPNOTSUPP);
    }
    if (op->kind == OP_CLOSE)
        free(file);
}

static void status(struct backend *backend, struct backend_status *result)
{
    rpc_client_status(container_of(backend, struct nfs3, backend)->client, result);
    result->protocol = "nfs3";
}

struct backend nfs3_backend(const struct nfs_config *config)
{
    return (struct backend){.submit = submit,
                            .status = status,
                            .flock_locks_bytes = true,
                            .can_peek = true,
                            .cheap_attrs = !config->no_rdirplus};
}

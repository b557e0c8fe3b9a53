/* What each operation does to the store, as backend.h describes it, with the caller's rights. */
#include "server.h"

#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct backend_file {
    struct list link;
    struct stored_file *file;
    uid_t opener;
    int flags;
    bool has_locked;
};

static int need(const struct backend_op *op, const struct stored_file *file, unsigned rights)
{
    return (store_rights(file, op->credentials) & rights) == rights ? 0 : -EACCES;
}

static bool owns(const struct backend_op *op, const struct stored_file *file)
{
    return op->credentials->uid == 0 || op->credentials->uid == file->attr.uid;
}

static int may_remove(const struct backend_op *op, struct stored_file *dir, const char *name)
{
    struct stored_file *file = store_child(dir, name);
    int error = need(op, dir, RIGHT_DELETE);

    if (!error && file && dir->attr.mode & S_ISVTX && !owns(op, dir) && !owns(op, file))
        return -EPERM;
    return error;
}

static int check_reachable(const struct stored_file *file, const struct backend_object *object,
                           bool is_open)
{
    if (is_open && server.personality.keeps_unlinked)
        return 0;
    if (file->attr.nlink == 0)
        return -ESTALE;
    if (server.personality.needs_paths && !is_open &&
        (!object->path || store_resolve(object->path) != file))
        return -ESTALE;
    return 0;
}

static void give_file(struct backend_op *op, const struct stored_file *file)
{
    op->handle.length = sizeof(file->id);
    memcpy(op->handle.bytes, &file->id, sizeof(file->id));
    op->attr = file->attr;
}

static void give_data(struct backend_op *op, const char *data, size_t count)
{
    op->data = memcpy(xmalloc(count), data, count);
    op->count = count;
}

static void open_stored_file(struct backend_op *op, struct stored_file *file)
{
    op->file = xmalloc(sizeof(*op->file));
    *op->file =
        (struct backend_file){.file = file, .opener = op->credentials->uid, .flags = op->flags};
    list_append(&server.files, &op->file->link);
    server.open_files++;
}

static int serve_lookup(struct backend_op *op, struct stored_file *dir)
{
    struct stored_file *file = store_child(dir, op->name);
    int error = need(op, dir, RIGHT_EXECUTE);

    if (error || !file)
        return error ? error : -ENOENT;
    give_file(op, file);
    return 0;
}

static int serve_make(struct rpc *rpc, struct stored_file *dir, uint32_t mode)
{
    struct backend_op *op = rpc->op;
    int error = store_find(dir, op->name) ? -EEXIST : need(op, dir, RIGHT_DELETE);

    if (error)
        return error;
    struct stored_file *file = model_file_reserved(rpc, mode);
    file = file ? file : store_reserve(dir);
    store_make(file, mode, op->credentials->uid, op->credentials->gid);
    if (op->kind == OP_SYMLINK)
        file->attr.size = snprintf(file->contents, sizeof(file->contents), "%s", op->text);
    if (op->kind == OP_MKDIR)
        file->default_acl_mode = dir->default_acl_mode;
    store_link(dir, op->name, file);
    give_file(op, file);
    if (op->kind == OP_CREATE)
        open_stored_file(op, file);
    return 0;
}

static int serve_link(struct backend_op *op, struct stored_file *dir, struct stored_file *file)
{
    int error = check_reachable(file, &op->other, false);

    if (!error)
        error = S_ISDIR(file->attr.mode) ? -EPERM : need(op, dir, RIGHT_DELETE);
    if (!error)
        error = store_link(dir, op->name, file);
    if (!error)
        op->attr = file->attr;
    return error;
}

static bool is_expected(const struct backend_expectation *expected, const struct stored_file *file)
{
    if (expected->handle_length != sizeof(file->id) ||
        memcmp(expected->handle, &file->id, sizeof(file->id)) != 0)
        return false;
    return S_ISDIR(file->attr.mode) ||
           (expected->size == file->attr.size &&
            (!expected->change || expected->change == file->attr.change) &&
            file_time_compare(expected->mtime, file->attr.mtime) == 0);
}

static int serve_removal(struct backend_op *op, struct stored_file *dir)
{
    struct stored_file *file = store_child(dir, op->name);
    bool checks = op->resent || op->expected.at_any_cost ||
                  (op->expected.always && server.personality.verifies_removals);

    if (!file && op->resent)
        return 0;
    if (file && checks && op->expected.handle && !is_expected(&op->expected, file)) {
        give_file(op, file);
        return -ECANCELED;
    }
    int error = may_remove(op, dir, op->name);
    return error ? error : store_remove(dir, op->name, op->kind == OP_RMDIR);
}

static int serve_rename(struct backend_op *op, struct stored_file *dir, struct stored_file *new_dir)
{
    int error = op->flags ? -EINVAL : check_reachable(new_dir, &op->other, false);

    if (!error)
        error = may_remove(op, dir, op->name);
    if (!error)
        error = may_remove(op, new_dir, op->other_name);
    if (!error)
        error = store_rename(dir, op->name, new_dir, op->other_name);
    if (!error && !server.personality.no_dir_attrs)
        op->other_dir_attr = new_dir->attr;
    return error;
}

static void resize(struct stored_file *file, uint64_t size)
{
    require(size < CONTENTS_MAX || server.personality.has_big_files, "the test's file is too big");
    if (size < file->attr.size && size < CONTENTS_MAX)
        memset(file->contents + size, 0, CONTENTS_MAX - size);
    file->attr.size = size;
    file->written_at = moment_now().step;
}

static int serve_setattr(struct backend_op *op, struct stored_file *file)
{
    if (op->set & (SET_MODE | SET_UID | SET_GID | SET_ATIME | SET_MTIME) && !owns(op, file))
        return -EPERM;
    if (op->set & SET_SIZE && !(op->set & SET_THROUGH_FILE) && need(op, file, RIGHT_WRITE))
        return -EACCES;
    store_touch(file, op->set & (SET_SIZE | SET_MTIME_NOW));
    if (op->set & SET_MODE)
        file->attr.mode = (file->attr.mode & S_IFMT) | (op->new_attr.mode & ALLPERMS);
    if (op->set & SET_UID)
        file->attr.uid = op->new_attr.uid;
    if (op->set & SET_GID)
        file->attr.gid = op->new_attr.gid;
    if (op->set & SET_SIZE) {
        resize(file, op->new_attr.size);
        file->replaced_at = file->written_at;
    }
    if (op->set & SET_ATIME)
        file->attr.atime = op->new_attr.atime;
    if (op->set & SET_MTIME)
        file->attr.mtime = op->new_attr.mtime;
    return 0;
}

static int serve_open(struct backend_op *op, struct stored_file *file)
{
    int access = op->flags & O_ACCMODE;
    int error = need(
        op, file, (access != O_WRONLY ? RIGHT_READ : 0) | (access != O_RDONLY ? RIGHT_WRITE : 0));

    if (!error)
        open_stored_file(op, file);
    op->rights = store_rights(file, op->credentials);
    return error;
}

static int serve_lock(struct backend_op *op, struct stored_file *file)
{
    bool conflict = file->lock_owner && file->lock_owner != op->lock.owner;

    if (op->kind == OP_TEST_LOCK) {
        op->lock.type = conflict ? F_WRLCK : F_UNLCK;
        return 0;
    }
    if (conflict)
        return op->lock.type == F_UNLCK ? 0 : -EAGAIN;
    op->file->has_locked = op->lock.type != F_UNLCK;
    file->lock_owner = op->file->has_locked ? op->lock.owner : 0;
    return 0;
}

static int serve_close(struct backend_op *op, struct stored_file *file)
{
    if (op->file->has_locked)
        file->lock_owner = 0;
    list_remove(&op->file->link);
    server.open_files--;
    free(op->file);
    return 0;
}

static size_t transfer_count(size_t size)
{
    return server.personality.short_transfers && size > 1 && random_percent(30)
               ? 1 + random_below(size)
               : size;
}

static int serve_allocate(struct backend_op *op, struct stored_file *file)
{
    resize(file, max_u64(file->attr.size, op_size_reached(op)));
    if (op->flags & FALLOC_FL_PUNCH_HOLE)
        memset(file->contents + op->offset, 0, op->size);
    file->replaced_at = file->written_at;
    store_touch(file, true);
    return 0;
}

/* Every zero is a hole. */
static int serve_seek(struct backend_op *op, const struct stored_file *file)
{
    uint64_t at = op->offset;

    while (at < file->attr.size && (file->contents[at] == 0) == (op->flags == SEEK_DATA))
        at++;
    op->found_offset = at;
    return (op->flags == SEEK_DATA ? at : op->offset) < file->attr.size ? 0 : -ENXIO;
}

static int serve_copy(struct backend_op *op, struct stored_file *file)
{
    const struct stored_file *source = op->source_file->file;
    uint64_t from = min_u64(op->source_offset, source->attr.size);

    require(op->source_file->opener == op->credentials->uid, "P8: a copy reads as another user");
    op->count = transfer_count(min_u64(op->size, source->attr.size - from));
    resize(file, max_u64(file->attr.size, op_size_reached(op)));
    memmove(file->contents + op->offset, source->contents + from, op->count);
    file->replaced_at = file->written_at;
    store_touch(file, true);
    return 0;
}

/* How much of a range the store has room for. */
static size_t part_kept(uint64_t offset, size_t count)
{
    return offset < CONTENTS_MAX - 1 ? min_u64(count, CONTENTS_MAX - 1 - offset) : 0;
}

static int serve_open_file(struct backend_op *op, struct stored_file *file)
{
    uint64_t offset = op->flags & O_APPEND ? file->attr.size : op->offset;
    bool is_peek = op->kind == OP_READ && !op->file && server.personality.can_peek;

    if (is_peek && need(op, file, RIGHT_READ))
        return -EACCES;
    require(is_peek || (op->file && op->file->opener == op->credentials->uid),
            "P8: %s does not run as the file's opener", op_kind_name(op->kind));
    switch (op->kind) {
    case OP_READ:
        offset = min_u64(op->offset, file->attr.size);
        op->count = transfer_count(min_u64(op->size, file->attr.size - offset));
        op->data = memcpy(xzalloc(op->count), file->contents + min_u64(offset, CONTENTS_MAX),
                          part_kept(offset, op->count));
        op->end_of_file = offset + op->count == file->attr.size;
        return 0;
    case OP_WRITE:
        require((op->file->flags & O_ACCMODE) != O_RDONLY, "P8: a write to a read-only file");
        op->count = transfer_count(op->size);
        op->stable = !server.personality.buffered || (op->flags & O_SYNC);
        op->write_verifier = server.write_verifier;
        resize(file, max_u64(file->attr.size, offset + op->count));
        memcpy(file->contents + min_u64(offset, CONTENTS_MAX), op->source,
               part_kept(offset, op->count));
        store_touch(file, true);
        return 0;
    case OP_FSYNC:
        op->write_verifier = server.write_verifier;
        return 0;
    case OP_LOCK:
    case OP_TEST_LOCK:
        return serve_lock(op, file);
    case OP_ALLOCATE:
        return serve_allocate(op, file);
    case OP_SEEK:
        return serve_seek(op, file);
    case OP_COPY:
        return serve_copy(op, file);
    default:
        return 0;
    }
}

static int serve_in_dir(struct rpc *rpc, struct stored_file *dir)
{
    struct backend_op *op = rpc->op;

    if (!S_ISDIR(dir->attr.mode))
        return -ENOTDIR;
    require(op->kind == OP_LIST || server.personality.lies ||
                name_is_valid(op->name, strlen(op->name)),
            "%s of a bad name", op_kind_name(op->kind));
    switch (op->kind) {
    case OP_LOOKUP:
        return serve_lookup(op, dir);
    case OP_CREATE:
        return serve_make(rpc, dir, S_IFREG | (op->mode & ALLPERMS));
    case OP_MKDIR:
        return serve_make(rpc, dir, S_IFDIR | (op->mode & ALLPERMS));
    case OP_MKNOD:
        return serve_make(rpc, dir, op->mode);
    case OP_SYMLINK:
        return serve_make(rpc, dir, S_IFLNK | 0777);
    case OP_LINK:
        return serve_link(op, dir, store_file(rpc->other));
    case OP_RENAME:
        return serve_rename(op, dir, store_file(rpc->other));
    case OP_LIST:
        return need(op, dir, RIGHT_READ) ? -EACCES : serve_page(dir, op);
    default:
        return serve_removal(op, dir);
    }
}

static int give_xattr(struct backend_op *op, const struct stored_file *file)
{
    const char *value = text("%u", file->xattr_version);

    if (file->xattr_version == 0)
        return -ENODATA;
    give_data(op, value, strlen(value));
    return 0;
}

/* The core does not look into an ACL, so any byte will do for the default one. */
static int serve_getacl(struct backend_op *op, const struct stored_file *file)
{
    const char *access = file->xattr_version ? text("%u", file->xattr_version) : "";
    const char *both = text("%s%s", access, file->default_acl_mode ? "d" : "");

    give_data(op, both, strlen(both));
    op->access_acl_size = strlen(access);
    op->default_acl_mode = file->default_acl_mode;
    return 0;
}

static int serve_object(struct backend_op *op, struct stored_file *file)
{
    switch (op->kind) {
    case OP_GETATTR:
    case OP_SYNCDIR:
    case OP_AUTHENTICATE:
        return 0;
    case OP_SETATTR:
        return serve_setattr(op, file);
    case OP_ACCESS:
        op->rights = store_rights(file, op->credentials);
        return 0;
    case OP_READLINK:
        give_data(op, file->contents, file->attr.size);
        return 0;
    case OP_STATFS:
        *op->statfs = (struct statvfs){.f_bsize = 4096, .f_files = store.file_count};
        return 0;
    case OP_OPEN:
        return serve_open(op, file);
    case OP_GETACL:
        return serve_getacl(op, file);
    case OP_GETXATTR:
        return need(op, file, RIGHT_READ) ? -EACCES : give_xattr(op, file);
    case OP_SETXATTR:
        if (!owns(op, file))
            return -EPERM;
        file->xattr_version++;
        store_touch(file, false);
        return 0;
    case OP_LISTXATTR:
    case OP_REMOVEXATTR:
        return -ENOTSUP;
    default:
        return serve_open_file(op, file);
    }
}

/* A real backend finds proof that the first copy of any other call worked, and keeps its result. */
static bool runs_again(enum backend_op_kind kind)
{
    return kind == OP_UNLINK || kind == OP_RMDIR || kind == OP_MKDIR || kind == OP_LOOKUP ||
           kind == OP_GETATTR || kind == OP_ACCESS;
}

static struct backend_stamp stamp_of(const struct stored_file *dir)
{
    return (struct backend_stamp){true, server.personality.atomic_dir_before, dir->attr.change,
                                  dir->attr.mtime, dir->attr.ctime};
}

static int serve_dir(struct rpc *rpc, struct stored_file *dir)
{
    struct backend_op *op = rpc->op;
    struct backend_stamp before = stamp_of(dir), other_before = {0};

    if (op->kind == OP_RENAME)
        other_before = stamp_of(store_file(rpc->other));
    int error = serve_in_dir(rpc, dir);
    if (server.personality.no_dir_attrs)
        return error;
    op->dir_attr = dir->attr;
    if (!error && server.personality.gives_dir_before && op->kind != OP_LOOKUP &&
        op->kind != OP_LIST) {
        op->dir_before = before;
        op->other_dir_before = other_before;
    }
    return error;
}

int serve(struct rpc *rpc)
{
    struct backend_op *op = rpc->op;

    if (op->resent && !runs_again(op->kind))
        return op->error;
    op->attr = op->dir_attr = (struct backend_attr){0};
    op->dir_before = (struct backend_stamp){0};
    op->handle.length = 0;

    /* A create that was answered with another file's handle still opened its own. */
    struct stored_file *file =
        op->file && server.personality.lies ? op->file->file : store_file(rpc->target);
    require(!op->file || op->file->file == file, "%s names one file and has another open",
            op_kind_name(op->kind));
    if (op->kind == OP_CLOSE) {
        require(op->file, "a close has no file");
        return serve_close(op, file);
    }
    if (op->unchecked) {
        require(server.personality.can_peek && (op->flags & O_ACCMODE) == O_RDONLY,
                "an open is unchecked that may not be");
        open_stored_file(op, file);
        return 0;
    }
    int error = check_reachable(file, &op->target, op->file != NULL);
    if (error)
        return error;
    if (op->kind > OP_LIST) {
        error = serve_object(op, file);
        /* As on NFSv4, a value comes without attributes. */
        if (!error && op->kind != OP_GETXATTR)
            op->attr = file->attr;
        return error;
    }
    return serve_dir(rpc, file);
}

bool serve_has_open(const struct backend_file *file)
{
    list_for_each (each, &server.files, struct backend_file, link)
        if (each == file)
            return true;
    return false;
}

void serve_free_files(void)
{
    for (struct list *link; (link = list_pop(&server.files));)
        free(container_of(link, struct backend_file, link));
}

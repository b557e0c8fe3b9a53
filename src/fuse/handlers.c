/*
 * Decodes the kernel's requests. A handler copies what it needs out of the message, whose buffer is
 * reused at once, and submits; exchange.c replies.
 */
#include "internal.h"

#include <errno.h>
#include <string.h>
#include <sys/file.h>

/* A write of this size keeps the message's buffer. A smaller one is cheaper to copy. */
#define LARGE_WRITE ((size_t)32 << 10)
/* The count in the reply has 32 bits. A power of two leaves the rest aligned for cloning. */
#define COPY_MAX ((size_t)1 << 30)

static size_t text_size(const char *text)
{
    return text ? strlen(text) + 1 : 0;
}

static const char *copy_text(struct frontend_exchange *exchange, const char *text)
{
    return exchange_copy(exchange, text, text_size(text));
}

/* FUSE lets through longer names than any backend takes. */
static bool refuse_long_name(fuse_req_t req, const char *name)
{
    if (!name || strlen(name) <= NAME_LENGTH_MAX)
        return false;
    fuse_reply_err(req, ENAMETOOLONG);
    return true;
}

/* Submits a request that involves a name. `given` holds its other arguments. */
static void submit_named(fuse_req_t req, fuse_ino_t node, const char *name,
                         const struct core_request *given)
{
    if (refuse_long_name(req, name))
        return;

    size_t source_size = given->source ? given->size : 0;
    struct frontend_exchange *exchange = exchange_new(
        req, given->kind, node,
        text_size(name) + text_size(given->other_name) + text_size(given->text) + source_size);
    struct core_request *request = &exchange->request;

    request->name = copy_text(exchange, name);
    request->other = given->other;
    request->other_name = copy_text(exchange, given->other_name);
    request->text = copy_text(exchange, given->text);
    request->source = exchange_copy(exchange, given->source, source_size);
    request->size = given->size;
    request->flags = given->flags;
    /* A default ACL may override the umask, which is 0 in a request that creates nothing. */
    request->umasked_bits = given->mode & fuse_req_ctx(req)->umask;
    request->mode = given->mode & ~request->umasked_bits;
    request->rdev = given->rdev;
    exchange_submit(exchange);
}

static void set_handle(struct core_request *request, const struct fuse_file_info *info)
{
    if (info && (info->fh & HANDLE_IS_DIR))
        request->dir = pointer_of_id(info->fh & ~HANDLE_IS_DIR);
    else if (info)
        request->file = pointer_of_id(info->fh);
}

/* `info` may be NULL. */
static struct frontend_exchange *on_handle(fuse_req_t req, enum core_request_kind kind,
                                           fuse_ino_t node, const struct fuse_file_info *info)
{
    struct frontend_exchange *exchange = exchange_new(req, kind, node, 0);

    set_handle(&exchange->request, info);
    return exchange;
}

static void handle_lookup(fuse_req_t req, fuse_ino_t dir, const char *name)
{
    submit_named(req, dir, name, &(struct core_request){.kind = REQUEST_LOOKUP});
}

static void handle_forget(fuse_req_t req, fuse_ino_t node, uint64_t lookups)
{
    struct frontend *frontend = frontend_of(req);

    core_forget(frontend->core, node, lookups);
    fuse_reply_none(req);
}

static void handle_forget_multi(fuse_req_t req, size_t count, struct fuse_forget_data *forgets)
{
    struct frontend *frontend = frontend_of(req);

    for (size_t i = 0; i < count; i++)
        core_forget(frontend->core, forgets[i].ino, forgets[i].nlookup);
    fuse_reply_none(req);
}

static void handle_create(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode,
                          struct fuse_file_info *info)
{
    submit_named(
        req, dir, (info->flags & O_TMPFILE) == O_TMPFILE ? NULL : name,
        &(struct core_request){.kind = REQUEST_CREATE, .mode = mode, .flags = info->flags});
}

static void handle_mkdir(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode)
{
    submit_named(req, dir, name, &(struct core_request){.kind = REQUEST_MKDIR, .mode = mode});
}

static void handle_mknod(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode, dev_t rdev)
{
    submit_named(req, dir, name,
                 &(struct core_request){.kind = REQUEST_MKNOD, .mode = mode, .rdev = rdev});
}

static void handle_symlink(fuse_req_t req, const char *target, fuse_ino_t dir, const char *name)
{
    submit_named(req, dir, name, &(struct core_request){.kind = REQUEST_SYMLINK, .text = target});
}

static void handle_link(fuse_req_t req, fuse_ino_t node, fuse_ino_t dir, const char *name)
{
    submit_named(req, dir, name, &(struct core_request){.kind = REQUEST_LINK, .other = node});
}

static void handle_unlink(fuse_req_t req, fuse_ino_t dir, const char *name)
{
    submit_named(req, dir, name, &(struct core_request){.kind = REQUEST_UNLINK});
}

static void handle_rmdir(fuse_req_t req, fuse_ino_t dir, const char *name)
{
    submit_named(req, dir, name, &(struct core_request){.kind = REQUEST_RMDIR});
}

static void handle_rename(fuse_req_t req, fuse_ino_t dir, const char *name, fuse_ino_t new_dir,
                          const char *new_name, unsigned flags)
{
    if (refuse_long_name(req, new_name))
        return;
    submit_named(
        req, dir, name,
        &(struct core_request){
            .kind = REQUEST_RENAME, .other = new_dir, .other_name = new_name, .flags = (int)flags});
}

static void handle_getattr(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    exchange_submit(on_handle(req, REQUEST_GETATTR, node, info));
}

static unsigned attrs_to_set(int to_set)
{
    static const struct {
        int theirs;
        unsigned ours, replaced;
    } bits[] = {
        {FUSE_SET_ATTR_MODE, SET_MODE, 0},
        {FUSE_SET_ATTR_UID, SET_UID, 0},
        {FUSE_SET_ATTR_GID, SET_GID, 0},
        {FUSE_SET_ATTR_SIZE, SET_SIZE, 0},
        {FUSE_SET_ATTR_ATIME, SET_ATIME, 0},
        {FUSE_SET_ATTR_MTIME, SET_MTIME, 0},
        {FUSE_SET_ATTR_ATIME_NOW, SET_ATIME_NOW, SET_ATIME},
        {FUSE_SET_ATTR_MTIME_NOW, SET_MTIME_NOW, SET_MTIME},
    };
    unsigned set = 0;

    for (size_t i = 0; i < ARRAY_SIZE(bits); i++)
        if (to_set & bits[i].theirs)
            set = (set & ~bits[i].replaced) | bits[i].ours;
    return set;
}

static void handle_setattr(fuse_req_t req, fuse_ino_t node, struct stat *attr, int to_set,
                           struct fuse_file_info *info)
{
    struct frontend_exchange *exchange = on_handle(req, REQUEST_SETATTR, node, info);

    exchange->request.set = attrs_to_set(to_set);
    exchange->request.new_attr = (struct backend_attr){
        .mode = attr->st_mode,
        .uid = attr->st_uid,
        .gid = attr->st_gid,
        .size = attr->st_size,
        .atime = {attr->st_atim.tv_sec, attr->st_atim.tv_nsec},
        .mtime = {attr->st_mtim.tv_sec, attr->st_mtim.tv_nsec},
    };
    exchange_submit(exchange);
}

static void handle_readlink(fuse_req_t req, fuse_ino_t node)
{
    exchange_submit(exchange_new(req, REQUEST_READLINK, node, 0));
}

static void handle_statfs(fuse_req_t req, fuse_ino_t node)
{
    exchange_submit(exchange_new(req, REQUEST_STATFS, node, 0));
}

static void handle_getxattr(fuse_req_t req, fuse_ino_t node, const char *name, size_t size)
{
    submit_named(req, node, name, &(struct core_request){.kind = REQUEST_GETXATTR, .size = size});
}

static void handle_listxattr(fuse_req_t req, fuse_ino_t node, size_t size)
{
    struct frontend_exchange *exchange = exchange_new(req, REQUEST_LISTXATTR, node, 0);

    exchange->request.size = size;
    exchange_submit(exchange);
}

static void handle_setxattr(fuse_req_t req, fuse_ino_t node, const char *name, const char *value,
                            size_t size, int flags)
{
    submit_named(req, node, name,
                 &(struct core_request){
                     .kind = REQUEST_SETXATTR, .source = value, .size = size, .flags = flags});
}

static void handle_removexattr(fuse_req_t req, fuse_ino_t node, const char *name)
{
    submit_named(req, node, name, &(struct core_request){.kind = REQUEST_REMOVEXATTR});
}

static void submit_with_flags(struct frontend_exchange *exchange, int flags)
{
    exchange->request.flags = flags;
    exchange_submit(exchange);
}

static void submit_range(struct frontend_exchange *exchange, off_t offset, size_t size)
{
    exchange->request.offset = offset;
    exchange->request.size = size;
    exchange_submit(exchange);
}

static void handle_access(fuse_req_t req, fuse_ino_t node, int mask)
{
    submit_with_flags(exchange_new(req, REQUEST_ACCESS, node, 0), mask);
}

static void handle_open(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    submit_with_flags(exchange_new(req, REQUEST_OPEN, node, 0), info->flags);
}

static void handle_read(fuse_req_t req, fuse_ino_t node, size_t size, off_t offset,
                        struct fuse_file_info *info)
{
    struct frontend_exchange *exchange = on_handle(req, REQUEST_READ, node, info);

    /* fcntl(2) can set it after the open. */
    exchange->request.flags = info->flags & O_DIRECT;
    submit_range(exchange, offset, size);
}

static void handle_write(fuse_req_t req, fuse_ino_t node, const char *data, size_t size,
                         off_t offset, struct fuse_file_info *info)
{
    bool large = size >= LARGE_WRITE;
    struct frontend_exchange *exchange = exchange_new(req, REQUEST_WRITE, node, large ? 0 : size);

    if (large)
        exchange->buffer = exchange_take_buffer(exchange->frontend);
    exchange->request.source = large ? data : exchange_copy(exchange, data, size);
    exchange->request.flags = info->writepage ? 0 : info->flags;
    set_handle(&exchange->request, info);
    submit_range(exchange, offset, size);
}

static void handle_flush(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    struct frontend_exchange *exchange = on_handle(req, REQUEST_FLUSH, node, info);

    exchange->request.lock.owner = info->lock_owner;
    exchange_submit(exchange);
}

static void handle_fsync(fuse_req_t req, fuse_ino_t node, int data_only,
                         struct fuse_file_info *info)
{
    submit_with_flags(on_handle(req, REQUEST_FSYNC, node, info), data_only ? O_DSYNC : 0);
}

static void handle_release(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    struct frontend_exchange *exchange = on_handle(req, REQUEST_RELEASE, node, info);

    passthrough_release(exchange->frontend, exchange->request.node);
    exchange_submit(exchange);
}

static struct frontend_exchange *on_range_lock(fuse_req_t req, enum core_request_kind kind,
                                               fuse_ino_t node, const struct fuse_file_info *info,
                                               const struct flock *lock)
{
    struct frontend_exchange *exchange = on_handle(req, kind, node, info);

    exchange->request.lock = (struct backend_file_lock){
        .owner = info->lock_owner,
        .type = lock->l_type,
        .first = lock->l_start,
        .last = lock->l_len ? (uint64_t)lock->l_start + lock->l_len - 1 : INT64_MAX,
        .pid = lock->l_pid,
    };
    return exchange;
}

static void handle_getlk(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info,
                         struct flock *lock)
{
    exchange_submit(on_range_lock(req, REQUEST_TEST_LOCK, node, info, lock));
}

static void handle_setlk(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info,
                         struct flock *lock, int wait)
{
    struct frontend_exchange *exchange = on_range_lock(req, REQUEST_LOCK, node, info, lock);

    exchange->request.wait = wait;
    exchange_submit(exchange);
}

static void handle_flock(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info, int how)
{
    struct flock whole_file = {.l_type = how & LOCK_EX   ? F_WRLCK
                                         : how & LOCK_SH ? F_RDLCK
                                                         : F_UNLCK};
    struct frontend_exchange *exchange = on_range_lock(req, REQUEST_LOCK, node, info, &whole_file);

    exchange->request.lock.is_flock = true;
    exchange->request.wait = !(how & LOCK_NB);
    exchange_submit(exchange);
}

static void handle_fallocate(fuse_req_t req, fuse_ino_t node, int mode, off_t offset, off_t length,
                             struct fuse_file_info *info)
{
    /* Where size_t has 32 bits. */
    if ((off_t)(size_t)length != length) {
        fuse_reply_err(req, EOPNOTSUPP);
        return;
    }
    struct frontend_exchange *exchange = on_handle(req, REQUEST_ALLOCATE, node, info);
    exchange->request.flags = mode;
    submit_range(exchange, offset, length);
}

static void handle_lseek(fuse_req_t req, fuse_ino_t node, off_t offset, int whence,
                         struct fuse_file_info *info)
{
    struct frontend_exchange *exchange = on_handle(req, REQUEST_SEEK, node, info);

    exchange->request.offset = offset;
    submit_with_flags(exchange, whence);
}

static void handle_copy_file_range(fuse_req_t req, fuse_ino_t source, off_t source_offset,
                                   struct fuse_file_info *source_info, fuse_ino_t node,
                                   off_t offset, struct fuse_file_info *info, size_t size,
                                   int flags)
{
    struct frontend_exchange *exchange = on_handle(req, REQUEST_COPY, node, info);

    (void)flags;
    exchange->request.other = source;
    exchange->request.source_file = pointer_of_id(source_info->fh);
    exchange->request.source_offset = source_offset;
    submit_range(exchange, offset, min_u64(size, COPY_MAX));
}

static void handle_opendir(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    submit_with_flags(exchange_new(req, REQUEST_OPENDIR, node, 0), info->flags);
}

static void handle_readdirplus(fuse_req_t req, fuse_ino_t node, size_t size, off_t offset,
                               struct fuse_file_info *info)
{
    submit_range(on_handle(req, REQUEST_READDIR, node, info), offset, size);
}

static void handle_fsyncdir(fuse_req_t req, fuse_ino_t node, int data_only,
                            struct fuse_file_info *info)
{
    submit_with_flags(on_handle(req, REQUEST_FSYNCDIR, node, info), data_only ? O_DSYNC : 0);
}

static void handle_releasedir(fuse_req_t req, fuse_ino_t node, struct fuse_file_info *info)
{
    exchange_submit(on_handle(req, REQUEST_RELEASEDIR, node, info));
}

struct fuse_lowlevel_ops handlers_for(const struct frontend_config *config)
{
    /* libfuse answers the rest with ENOSYS, after which the kernel stops asking. */
    struct fuse_lowlevel_ops handlers = {
        .lookup = handle_lookup,
        .forget = handle_forget,
        .forget_multi = handle_forget_multi,
        .create = handle_create,
        .mkdir = handle_mkdir,
        .mknod = handle_mknod,
        .symlink = handle_symlink,
        .link = handle_link,
        .unlink = handle_unlink,
        .rmdir = handle_rmdir,
        .rename = handle_rename,
        .getattr = handle_getattr,
        .setattr = handle_setattr,
        .access = handle_access,
        .readlink = handle_readlink,
        .statfs = handle_statfs,
        .open = handle_open,
        .read = handle_read,
        .write = handle_write,
        .flush = handle_flush,
        .fsync = handle_fsync,
        .release = handle_release,
        .getlk = handle_getlk,
        .setlk = handle_setlk,
        .flock = handle_flock,
        .fallocate = handle_fallocate,
        .lseek = handle_lseek,
        .copy_file_range = handle_copy_file_range,
        .opendir = handle_opendir,
        .readdirplus = handle_readdirplus,
        .fsyncdir = handle_fsyncdir,
        .releasedir = handle_releasedir,
    };

    if (config->xattr) {
        handlers.getxattr = handle_getxattr;
        handlers.listxattr = handle_listxattr;
        handlers.setxattr = handle_setxattr;
        handlers.removexattr = handle_removexattr;
    }
    return handlers;
}

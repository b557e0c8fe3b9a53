/*
 * Carries a request to the core, and its result to the kernel. The kernel gets exactly one answer.
 * The lookups and opens in an answer that does not reach it are given back to the core.
 */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Programs size their buffers by st_blksize, and each buffer costs a request. */
#define FILE_BLOCK_SIZE (128 << 10)
#define DIR_BLOCK_SIZE (32 << 10)
/* Less than any entry of a READDIRPLUS reply takes. */
#define LISTED_NAME_SIZE_MIN 128
/* The kernel keeps the numbers from here on for itself. */
#define ERRNO_LIMIT 512
/* How long the loop polls for the next request of a busy caller. */
#define STAY_AWAKE (100 * MICROSECOND)
/* A larger reply keeps its reader busy for longer, and polling would only take its CPU. */
#define QUICK_LISTING_SIZE 8192

static struct frontend_exchange *exchange_of(struct core_request *request)
{
    return container_of(request, struct frontend_exchange, request);
}

static double seconds_of(uint64_t duration)
{
    return (double)duration / (double)SECOND;
}

static struct stat stat_of(const struct backend_attr *attr)
{
    return (struct stat){
        .st_ino = attr->inode,
        .st_mode = attr->mode,
        .st_nlink = attr->nlink,
        .st_uid = attr->uid,
        .st_gid = attr->gid,
        .st_rdev = attr->rdev,
        /* A size beyond this would make the kernel mark the inode bad for good. */
        .st_size = (off_t)min_u64(attr->size, INT64_MAX),
        .st_blocks = (blkcnt_t)attr->blocks,
        .st_blksize = S_ISREG(attr->mode) ? FILE_BLOCK_SIZE : DIR_BLOCK_SIZE,
        .st_atim = {attr->atime.seconds, attr->atime.nanoseconds},
        .st_mtim = {attr->mtime.seconds, attr->mtime.nanoseconds},
        .st_ctim = {attr->ctime.seconds, attr->ctime.nanoseconds},
    };
}

static struct fuse_entry_param entry_of(const struct core_found *found)
{
    return (struct fuse_entry_param){
        .ino = found->node,
        .generation = found->generation,
        .attr = stat_of(&found->attr),
        .attr_timeout = seconds_of(found->attr_lifetime),
        .entry_timeout = seconds_of(found->name_lifetime),
    };
}

static bool add_entry(struct core_request *request, const struct core_listed_name *listed)
{
    struct frontend_exchange *exchange = exchange_of(request);
    struct fuse_entry_param entry = entry_of(&listed->found);
    size_t room = request->size - exchange->listing_size;

    if (!exchange->req)
        return false;
    if (!exchange->listing) {
        exchange->listing = xmalloc(request->size);
        exchange->listed =
            xreallocarray(NULL, request->size / LISTED_NAME_SIZE_MIN, sizeof(*exchange->listed));
    }

    size_t size = fuse_add_direntry_plus(exchange->req, exchange->listing + exchange->listing_size,
                                         room, listed->name, &entry, listed->next_offset);
    if (size > room)
        return false;
    exchange->listing_size += size;
    if (listed->found.node)
        exchange->listed[exchange->listed_count++] = listed->found.node;
    return true;
}

static int reply_open(struct frontend_exchange *exchange)
{
    struct frontend *frontend = exchange->frontend;
    struct core_request *request = &exchange->request;
    bool created = request->kind == REQUEST_CREATE;
    struct fuse_entry_param entry = entry_of(&request->found);
    uint64_t node = created ? request->found.node : request->node;
    int backing_id = passthrough_open(frontend, node, request->file);
    bool writes = (request->flags & O_ACCMODE) != O_RDONLY;
    struct fuse_file_info info = {
        .fh = (uintptr_t)request->file,
        .keep_cache = request->keep_pages && !backing_id,
        .direct_io = backing_id && writes,
    };

    if (backing_id)
        core_file_passed_through(frontend->core, request->file);
    /* The kernel will not notice when a write clears a setuid bit, or a mapping moves mtime. */
    if (backing_id && writes)
        entry.attr_timeout = 0;
    return wire_reply_open(&frontend->wire, exchange->req, created ? &entry : NULL, &info,
                           backing_id);
}

static int reply_lock(fuse_req_t req, const struct backend_file_lock *lock)
{
    struct flock conflict = {
        .l_type = (short)lock->type,
        .l_start = (off_t)lock->first,
        .l_len = lock->last >= INT64_MAX ? 0 : (off_t)(lock->last - lock->first + 1),
        .l_pid = lock->pid,
    };

    return fuse_reply_lock(req, &conflict);
}

static int reply_result(struct frontend_exchange *exchange)
{
    struct core_request *request = &exchange->request;
    fuse_req_t req = exchange->req;

    switch (request->kind) {
    case REQUEST_LOOKUP:
    case REQUEST_MKDIR:
    case REQUEST_MKNOD:
    case REQUEST_SYMLINK:
    case REQUEST_LINK: {
        struct fuse_entry_param entry = entry_of(&request->found);
        return fuse_reply_entry(req, &entry);
    }
    case REQUEST_GETATTR:
    case REQUEST_SETATTR: {
        struct stat attr = stat_of(&request->found.attr);
        return fuse_reply_attr(req, &attr, seconds_of(request->found.attr_lifetime));
    }
    case REQUEST_CREATE:
    case REQUEST_OPEN:
        return reply_open(exchange);
    case REQUEST_OPENDIR:
        return fuse_reply_open(
            req, &(struct fuse_file_info){.fh = (uintptr_t)request->dir | HANDLE_IS_DIR});
    case REQUEST_READDIR:
        return fuse_reply_buf(req, exchange->listing, exchange->listing_size);
    case REQUEST_READLINK:
        return fuse_reply_readlink(req, request->data);
    case REQUEST_STATFS:
        return fuse_reply_statfs(req, &request->statfs);
    case REQUEST_GETXATTR:
    case REQUEST_LISTXATTR:
        return request->size ? fuse_reply_buf(req, request->data, request->count)
                             : fuse_reply_xattr(req, request->count);
    case REQUEST_SETXATTR:
    case REQUEST_REMOVEXATTR:
        /* An ACL moves the mode, and the kernel expects only a new ctime. */
        wire_expire_attr(&exchange->frontend->wire, request->node);
        return fuse_reply_err(req, 0);
    case REQUEST_READ:
        return fuse_reply_buf(req, request->data, request->count);
    case REQUEST_WRITE:
    case REQUEST_COPY:
        return fuse_reply_write(req, request->count);
    case REQUEST_TEST_LOCK:
        return reply_lock(req, &request->lock);
    case REQUEST_SEEK:
        return fuse_reply_lseek(req, (off_t)request->found_offset);
    default:
        return fuse_reply_err(req, 0);
    }
}

/* Takes what sending a reply gave. */
static bool was_delivered(int error)
{
    /* These two only mean that the caller, or the mount, has gone. */
    if (error != 0 && error != -ENOENT && error != -ENODEV)
        log_error("the kernel rejected a reply: %s", strerror(-error));
    return error == 0;
}

static void reply_error(fuse_req_t req, int error)
{
    /* ENOSYS would switch the operation off for the whole mount, and make fsync succeed. */
    if (error == -ENOSYS)
        error = -EOPNOTSUPP;
    was_delivered(fuse_reply_err(req, error < 0 && error > -ERRNO_LIMIT ? -error : EIO));
}

static void mark_answered(struct frontend_exchange *exchange)
{
    exchange->req = NULL;
    list_remove(&exchange->link);
    list_remove(&exchange->interrupt_link);
}

void exchange_fail_early(struct frontend_exchange *exchange, int error)
{
    reply_error(exchange->req, error);
    mark_answered(exchange);
}

void *exchange_take_buffer(struct frontend *frontend)
{
    void *taken = frontend->buffer;

    frontend->buffer = frontend->spare_count ? frontend->spare_buffers[--frontend->spare_count]
                                             : xmalloc(WIRE_BUFFER_SIZE);
    return taken;
}

static void return_buffer(struct frontend *frontend, void *buffer)
{
    if (frontend->spare_count < SPARE_BUFFERS)
        frontend->spare_buffers[frontend->spare_count++] = buffer;
    else
        free(buffer);
}

static void note_reply(struct frontend *frontend, size_t listing_size)
{
    frontend->last_activity = loop_now(frontend->loop);
    if (frontend->busy && listing_size <= QUICK_LISTING_SIZE)
        loop_stay_awake(frontend->loop, STAY_AWAKE);
}

static void exchange_free(struct frontend_exchange *exchange)
{
    if (exchange->buffer)
        return_buffer(exchange->frontend, exchange->buffer);
    free(exchange->listing);
    free(exchange->listed);
    free(exchange);
}

static bool removes(const struct core_request *request)
{
    return request->kind == REQUEST_UNLINK || request->kind == REQUEST_RMDIR;
}

static void finish(struct core_request *request, int error)
{
    struct frontend_exchange *exchange = exchange_of(request);
    struct frontend *frontend = exchange->frontend;
    bool delivered = false;

    if (frontend->submitting == exchange)
        frontend->submitting = NULL;
    if (error && removes(request))
        callers_removal_failed(frontend->callers, request->thread);
    if (exchange->req) {
        if (error)
            reply_error(exchange->req, error);
        else
            delivered = was_delivered(reply_result(exchange));
        mark_answered(exchange);
        note_reply(frontend, exchange->listing_size);
    }
    /* Once closed, the core lets go of everything by itself. */
    if (delivered || frontend->closed || (error && !exchange->listed_count)) {
        exchange_free(exchange);
        return;
    }
    /* Not from here, where the core is in the middle of something. */
    list_append(&frontend->undelivered, &exchange->link);
    loop_defer(frontend->loop, &frontend->undo_task);
}

static void identify(struct core_request *request, struct core_caller *caller)
{
    struct frontend_exchange *exchange = exchange_of(request);
    struct frontend *frontend = exchange->frontend;
    struct frontend_sender sender = exchange->sender;
    uint64_t now = loop_now(frontend->loop);

    /* A thread that has had its answer may be doing anything by now. */
    if (!exchange->req)
        sender.thread = 0;
    if ((removes(request) || request->kind == REQUEST_LOOKUP) &&
        callers_recall(frontend->callers, &sender, request->node, now, caller))
        return;
    if (removes(request))
        callers_identify_remover(frontend->callers, &sender, request->node, now, caller);
    else
        callers_identify(frontend->callers, &sender, caller);
}

static bool waits_as_process(struct core_request *request)
{
    struct frontend_exchange *exchange = exchange_of(request);

    return exchange->req && callers_waits_as_process(exchange->frontend->callers, request->thread);
}

static enum core_open_way way_of_open(struct core_request *request)
{
    struct frontend_exchange *exchange = exchange_of(request);

    return exchange->req ? callers_way_of_open(exchange->frontend->callers, &exchange->sender)
                         : OPEN_MAYBE_BY_HANDLE;
}

static const struct core_requester kernel_requester = {
    .finish = finish,
    .identify = identify,
    .add_entry = add_entry,
    .waits_as_process = waits_as_process,
    .way_of_open = way_of_open,
};

static struct frontend_exchange *allocate(struct frontend *frontend, enum core_request_kind kind,
                                          struct frontend_sender sender, size_t copy_size)
{
    struct frontend_exchange *exchange = xmalloc(sizeof(*exchange) + copy_size);

    memset(exchange, 0, sizeof(*exchange));
    exchange->frontend = frontend;
    exchange->sender = sender;
    exchange->free_space = exchange->copies;
    exchange->request.kind = kind;
    exchange->request.requester = &kernel_requester;
    exchange->request.uid = sender.uid;
    exchange->request.thread = sender.thread;
    return exchange;
}

struct frontend_exchange *exchange_new(fuse_req_t req, enum core_request_kind kind, fuse_ino_t node,
                                       size_t copy_size)
{
    const struct fuse_ctx *context = fuse_req_ctx(req);
    struct frontend *frontend = frontend_of(req);
    struct frontend_sender sender = {
        .uid = context->uid, .gid = context->gid, .thread = context->pid};
    struct frontend_exchange *exchange = allocate(frontend, kind, sender, copy_size);

    exchange->req = req;
    exchange->request.node = node;
    return exchange;
}

const void *exchange_copy(struct frontend_exchange *exchange, const void *data, size_t size)
{
    char *copy = exchange->free_space;

    if (!data)
        return NULL;
    exchange->free_space += size;
    return memcpy(copy, data, size);
}

void exchange_submit(struct frontend_exchange *exchange)
{
    struct frontend *frontend = exchange->frontend;

    if (frontend->observation)
        activity_report(exchange);
    frontend->submitting = exchange;
    core_submit(frontend->core, &exchange->request);
    if (!frontend->submitting)
        return;
    frontend->submitting = NULL;
    list_append(&frontend->waiting, &exchange->link);
    interrupts_watch(exchange);
}

static void release_unseen(const struct frontend_exchange *opening, enum core_request_kind kind,
                           uint64_t node)
{
    struct frontend_exchange *exchange = allocate(opening->frontend, kind, opening->sender, 0);

    if (kind == REQUEST_RELEASE)
        passthrough_release(opening->frontend, node);
    exchange->request.node = node;
    exchange->request.file = opening->request.file;
    exchange->request.dir = opening->request.dir;
    core_submit(opening->frontend->core, &exchange->request);
}

static void undo(const struct frontend_exchange *exchange)
{
    const struct core_request *request = &exchange->request;
    struct core *core = exchange->frontend->core;

    switch (request->kind) {
    case REQUEST_OPEN:
        release_unseen(exchange, REQUEST_RELEASE, request->node);
        break;
    case REQUEST_OPENDIR:
        release_unseen(exchange, REQUEST_RELEASEDIR, request->node);
        break;
    case REQUEST_CREATE:
        release_unseen(exchange, REQUEST_RELEASE, request->found.node);
        core_forget(core, request->found.node, 1);
        break;
    case REQUEST_LOOKUP:
    case REQUEST_MKDIR:
    case REQUEST_MKNOD:
    case REQUEST_SYMLINK:
    case REQUEST_LINK:
        core_forget(core, request->found.node, 1);
        break;
    default:
        for (size_t i = 0; i < exchange->listed_count; i++)
            core_forget(core, exchange->listed[i], 1);
    }
}

static void undo_undelivered(struct loop_task *task)
{
    struct frontend *frontend = container_of(task, struct frontend, undo_task);

    for (struct list *link; (link = list_pop(&frontend->undelivered));) {
        struct frontend_exchange *exchange = container_of(link, struct frontend_exchange, link);

        if (!frontend->closed)
            undo(exchange);
        exchange_free(exchange);
    }
}

void exchanges_init(struct frontend *frontend)
{
    list_init(&frontend->waiting);
    list_init(&frontend->undelivered);
    frontend->undo_task.run = undo_undelivered;
}

void exchanges_stop(struct frontend *frontend)
{
    list_for_each (exchange, &frontend->waiting, struct frontend_exchange, link)
        exchange_fail_early(exchange, -ENOTCONN);
    list_remove(&frontend->undo_task.link);
    undo_undelivered(&frontend->undo_task);
}

/*
 * Every difference between versions of libfuse, and the only file that knows the kernel's message
 * layout. What some supported libfuse lacks is done here on the wire, for all of them alike:
 *
 *   - Before 3.17, the INIT reply lacks PARALLEL_DIROPS and HANDLE_KILLPRIV, and an open cannot
 *     pass through. 3.10 has no hook on replies, so these two are caught in a pipe and amended.
 *   - 3.10 cannot expire an entry, 3.14 and 3.17 have different signatures for it, and none prunes.
 *   - Before 3.17 there is no TMPFILE. It is laid out like CREATE, and O_TMPFILE tells them apart.
 *   - 3.18 never answers STATX if it was built without statx(2).
 */
#include "wire.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/close_range.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* Parts of the protocol that are newer than the oldest supported <linux/fuse.h>. */
#define INIT_EXTENDED (UINT64_C(1) << 30)
#define INIT_HAS_EXPIRE_ONLY (UINT64_C(1) << 35)
#define INIT_DIRECT_IO_ALLOW_MMAP (UINT64_C(1) << 36)
#define INIT_PASSTHROUGH (UINT64_C(1) << 37)
#define OPCODE_TMPFILE 51
#define OPCODE_STATX 52
#define NOTIFY_PRUNE 9
#define ENTRY_EXPIRE_ONLY 1
#define OPEN_PASSTHROUGH (1 << 7)
#define BACKING_OPEN _IOW(229, 1, struct backing_map)
#define BACKING_CLOSE _IOW(229, 2, uint32_t)

struct init_request {
    uint32_t major, minor, max_readahead, flags, flags2;
};

struct init_reply {
    uint32_t major, minor, max_readahead, flags;
    uint16_t max_background, congestion_threshold;
    uint32_t max_write, time_gran;
    uint16_t max_pages, map_alignment;
    uint32_t flags2, max_stack_depth, unused[6];
};

struct open_reply {
    uint64_t handle;
    uint32_t flags;
    int32_t backing_id;
};

struct entry_notice {
    uint64_t dir;
    uint32_t name_length, flags;
};

struct prune_notice {
    uint32_t count, padding;
    uint64_t spare;
};

struct backing_map {
    int32_t fd;
    uint32_t flags;
    uint64_t padding;
};

/* A write of this size to a pipe is never split. */
struct caught_reply {
    char bytes[PIPE_BUF];
    size_t size;
};

/* Read-ahead and releases count as background. They must not stall behind a slow server. */
#define BACKGROUND_MAX 4096

static uint64_t wanted_flags(const struct frontend_config *config)
{
    /* Not ASYNC_DIO: it would let the pieces of one appending write overtake each other. */
    uint64_t flags = FUSE_ASYNC_READ | FUSE_ATOMIC_O_TRUNC | FUSE_BIG_WRITES | FUSE_MAX_PAGES |
                     FUSE_AUTO_INVAL_DATA | FUSE_DO_READDIRPLUS | FUSE_PARALLEL_DIROPS |
                     FUSE_HANDLE_KILLPRIV | FUSE_DONT_MASK | INIT_EXTENDED |
                     INIT_DIRECT_IO_ALLOW_MMAP;

    if (!config->local_posix_locks)
        flags |= FUSE_POSIX_LOCKS;
    if (!config->local_flocks)
        flags |= FUSE_FLOCK_LOCKS;
    /* It turns `default_permissions` on. Without it, ACLs pass as plain extended attributes. */
    if (config->posix_acls && !config->server_permissions)
        flags |= FUSE_POSIX_ACL;
    if (config->passthrough)
        flags |= INIT_PASSTHROUGH;
    return flags;
}

static void note_offer(struct wire *wire, const void *payload, size_t size)
{
    struct init_request offer = {0};

    memcpy(&offer, payload, min_u64(size, sizeof(offer)));
    wire->offered = offer.flags;
    if (offer.flags & INIT_EXTENDED)
        wire->offered |= (uint64_t)offer.flags2 << 32;
}

/* What libfuse writes next goes into the pipe. Only the loop's thread uses libfuse's descriptor. */
static void catch_reply(const struct wire *wire)
{
    dup3(wire->catcher[1], fuse_session_fd(wire->session), O_CLOEXEC);
}

static void take_reply(const struct wire *wire, struct caught_reply *reply)
{
    ssize_t size = read(wire->catcher[0], reply->bytes, sizeof(reply->bytes));

    reply->size = size < 0 ? 0 : size;
    dup3(wire->fd, fuse_session_fd(wire->session), O_CLOEXEC);
}

static int send_reply(const struct wire *wire, const struct caught_reply *reply)
{
    return write(wire->fd, reply->bytes, reply->size) < 0 ? -errno : 0;
}

/* A refusal has no payload, and leaves the wire unready. */
static void amend_init_reply(struct wire *wire, struct caught_reply *caught)
{
    char *payload = caught->bytes + sizeof(struct fuse_out_header);
    uint64_t flags = wire->wanted & wire->offered;
    struct init_reply reply;

    if (caught->size < sizeof(struct fuse_out_header) + sizeof(reply))
        return;
    memcpy(&reply, payload, sizeof(reply));
    reply.flags = (uint32_t)flags;
    reply.flags2 = (uint32_t)(flags >> 32);
    reply.max_background = BACKGROUND_MAX;
    reply.congestion_threshold = BACKGROUND_MAX / 4 * 3;
    reply.max_write = WIRE_DATA_MAX;
    reply.max_pages = WIRE_DATA_MAX / getpagesize();
    wire->can_expire_names = wire->offered & INIT_HAS_EXPIRE_ONLY;
    wire->can_pass_through = flags & INIT_PASSTHROUGH;
    /* A depth of 1 leaves room for overlayfs on top of the mount. */
    reply.max_stack_depth = wire->can_pass_through;
    memcpy(payload, &reply, sizeof(reply));
    wire->ready = true;
}

static void negotiate(struct wire *wire, const struct fuse_buf *request)
{
    const struct fuse_in_header *header = request->mem;
    struct caught_reply reply;

    note_offer(wire, header + 1, request->size - sizeof(*header));
    catch_reply(wire);
    fuse_session_process_buf(wire->session, request);
    take_reply(wire, &reply);
    amend_init_reply(wire, &reply);
    if (send_reply(wire, &reply) != 0)
        wire->ready = false;
}

/* The replies to OPEN and to CREATE both end with the open file. */
static void amend_open_reply(struct caught_reply *caught, int backing_id)
{
    struct open_reply reply;

    if (caught->size < sizeof(struct fuse_out_header) + sizeof(reply))
        return;
    char *place = caught->bytes + caught->size - sizeof(reply);
    memcpy(&reply, place, sizeof(reply));
    reply.flags |= OPEN_PASSTHROUGH;
    reply.backing_id = backing_id;
    memcpy(place, &reply, sizeof(reply));
}

__attribute__((format(printf, 2, 0))) static void forward_log(enum fuse_log_level level,
                                                              const char *format, va_list arguments)
{
    char line[512];

    vsnprintf(line, sizeof(line), format, arguments);
    line[strcspn(line, "\n")] = '\0';
    log_at((int)level, "%s", line);
}

/* libfuse takes a mount point of this form for a device that is already mounted, and owns it. */
static int give_device(const struct wire *wire)
{
    int fd = fcntl(wire->fd, F_DUPFD_CLOEXEC, 0);

    if (fd < 0)
        return -errno;
    AUTO_FREE char *path = xasprintf("/dev/fd/%d", fd);
    if (fuse_session_mount(wire->session, path) == 0)
        return 0;
    close(fd);
    return -EIO;
}

int wire_open(struct wire *wire, int fd, const struct fuse_lowlevel_ops *handlers,
              const struct frontend_config *config)
{
    char *words[] = {"briskfs", "-d", NULL};
    struct fuse_args arguments = FUSE_ARGS_INIT(config->debug ? 2 : 1, words);

    fuse_set_log_func(forward_log);
    *wire = (struct wire){.fd = fd, .catcher = {-1, -1}, .wanted = wanted_flags(config)};
    wire->session = fuse_session_new(&arguments, handlers, sizeof(*handlers), wire);
    fuse_opt_free_args(&arguments);

    int error = wire->session ? give_device(wire) : -ENOMEM;
    if (!error && pipe2(wire->catcher, O_CLOEXEC | O_NONBLOCK) < 0)
        error = -errno;
    if (error)
        wire_close(wire);
    return error;
}

void wire_close(struct wire *wire)
{
    if (wire->fd < 0)
        return;
    if (wire->session)
        fuse_session_destroy(wire->session);
    if (wire->catcher[0] >= 0) {
        close(wire->catcher[0]);
        close(wire->catcher[1]);
    }
    close(wire->fd);
    *wire = (struct wire){.fd = -1};
}

static void reply_error(const struct wire *wire, const struct fuse_in_header *request, int error)
{
    struct fuse_out_header reply = {
        .len = sizeof(reply), .error = error, .unique = request->unique};

    if (write(wire->fd, &reply, sizeof(reply)) < 0)
        log_debug("a refusal was not delivered: %s", strerror(errno));
}

void wire_dispatch(struct wire *wire, void *message, size_t size)
{
    struct fuse_in_header *header = message;
    struct fuse_buf buffer = {.mem = message, .size = size};

    if (header->opcode == OPCODE_TMPFILE) {
        header->opcode = FUSE_CREATE;
        /* The kernel's own users, such as overlayfs, leave it out. */
        ((struct fuse_create_in *)(header + 1))->flags |= O_TMPFILE;
    }
    if (header->opcode == OPCODE_STATX)
        reply_error(wire, header, -ENOSYS);
    else if (header->opcode == FUSE_INIT)
        negotiate(wire, &buffer);
    else
        fuse_session_process_buf(wire->session, &buffer);
}

void wire_refuse(struct wire *wire, void *message, size_t size)
{
    const struct fuse_in_header *header = message;

    if (header->opcode == FUSE_INTERRUPT)
        wire_dispatch(wire, message, size);
    else if (header->opcode != FUSE_FORGET && header->opcode != FUSE_BATCH_FORGET)
        reply_error(wire, header, -ENOTCONN);
}

/* Raw calls, since sanitizers take all threads to share one table of descriptors. */
void wire_isolate_thread(const struct wire *wire, int kept_fd)
{
    unsigned low = min_u64(wire->fd, kept_fd), high = max_u64(wire->fd, kept_fd);
    uint32_t main_fd = wire->fd;

    if (syscall(__NR_close_range, high + 1, ~0U, CLOSE_RANGE_UNSHARE) < 0)
        return;
    syscall(__NR_close_range, STDERR_FILENO + 1, low - 1, 0);
    syscall(__NR_close_range, low + 1, high - 1, 0);

    long own_fd = syscall(__NR_openat, AT_FDCWD, "/dev/fuse", O_RDWR | O_CLOEXEC);
    if (own_fd < 0)
        return;
    if (syscall(__NR_ioctl, own_fd, FUSE_DEV_IOC_CLONE, &main_fd) == 0)
        syscall(__NR_dup3, own_fd, main_fd, O_CLOEXEC);
    syscall(__NR_close, own_fd);
}

static int notify(const struct wire *wire, int code, const void *notice, size_t notice_size,
                  const void *tail, size_t tail_size)
{
    struct fuse_out_header header = {.len = sizeof(header) + notice_size + tail_size,
                                     .error = code};
    struct iovec parts[] = {
        {&header, sizeof(header)},
        {(void *)notice, notice_size},
        {(void *)tail, tail_size},
    };

    return writev(wire->fd, parts, tail ? 3 : 2) < 0 ? -errno : 0;
}

static int notify_inode(const struct wire *wire, fuse_ino_t node, int64_t first_byte)
{
    struct fuse_notify_inval_inode_out notice = {.ino = node, .off = first_byte};

    return notify(wire, FUSE_NOTIFY_INVAL_INODE, &notice, sizeof(notice), NULL, 0);
}

int wire_expire_attr(const struct wire *wire, fuse_ino_t node)
{
    return notify_inode(wire, node, -1);
}

int wire_drop_data(const struct wire *wire, fuse_ino_t node)
{
    return notify_inode(wire, node, 0);
}

int wire_store_last_byte(const struct wire *wire, fuse_ino_t node, uint64_t size)
{
    struct fuse_notify_store_out notice = {.nodeid = node, .offset = size - 1, .size = 1};
    struct fuse_notify_inval_inode_out page = {.ino = node, .off = (int64_t)size - 1, .len = 1};

    /* A pipe or a socket may still hold the page that is cached there, so it takes a new one. */
    notify(wire, FUSE_NOTIFY_INVAL_INODE, &page, sizeof(page), NULL, 0);
    return notify(wire, FUSE_NOTIFY_STORE, &notice, sizeof(notice), "", 1);
}

static int notify_entry(const struct wire *wire, fuse_ino_t dir, const char *name, uint32_t flags)
{
    struct entry_notice notice = {.dir = dir, .name_length = strlen(name), .flags = flags};

    return notify(wire, FUSE_NOTIFY_INVAL_ENTRY, &notice, sizeof(notice), name,
                  notice.name_length + 1);
}

int wire_expire_name(const struct wire *wire, fuse_ino_t dir, const char *name)
{
    return notify_entry(wire, dir, name, ENTRY_EXPIRE_ONLY);
}

int wire_drop_name(const struct wire *wire, fuse_ino_t dir, const char *name)
{
    return notify_entry(wire, dir, name, 0);
}

int wire_prune(const struct wire *wire, const uint64_t *nodes, size_t count)
{
    struct prune_notice notice = {.count = count};

    return notify(wire, NOTIFY_PRUNE, &notice, sizeof(notice), nodes, count * sizeof(*nodes));
}

int wire_open_backing(const struct wire *wire, int fd)
{
    struct backing_map map = {.fd = fd};
    int backing_id = ioctl(wire->fd, BACKING_OPEN, &map);

    return backing_id < 0 ? -errno : backing_id;
}

void wire_close_backing(const struct wire *wire, int backing_id)
{
    ioctl(wire->fd, BACKING_CLOSE, &backing_id);
}

int wire_reply_open(const struct wire *wire, fuse_req_t req, const struct fuse_entry_param *entry,
                    const struct fuse_file_info *info, int backing_id)
{
    struct caught_reply reply;

    if (backing_id)
        catch_reply(wire);
    int error = entry ? fuse_reply_create(req, entry, info) : fuse_reply_open(req, info);
    if (!backing_id)
        return error;
    take_reply(wire, &reply);
    amend_open_reply(&reply, backing_id);
    return send_reply(wire, &reply);
}

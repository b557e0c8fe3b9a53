/*
 * The local backend's start and end, and the way of an operation through it: to a lane, where a
 * worker takes on the caller's identity, reaches the target and runs the handler, and back.
 */
#include "briskfs/local.h"
#include "internal.h"

#include <libgen.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define METADATA_THREADS 12
#define SMALL_DATA_THREADS 8
/* A metadata job holds up to three, a flush one, and the rest of the daemon needs some. */
#define RESERVED_DESCRIPTORS (3 * METADATA_THREADS + SMALL_DATA_THREADS + 40)
#define SMALL_DATA_MAX ((size_t)64 * 1024)
#define SMALL_FILE_MAX ((uint64_t)1024 * 1024)
#define MAX_TRANSFER ((size_t)1024 * 1024)
#define SILENCE_MAX (10 * SECOND)

static const struct local_pool_config lane_sizes[LANE_COUNT] = {
    [LANE_METADATA] = {.threads = METADATA_THREADS, .background_threads = 8},
    [LANE_SMALL_DATA] = {.threads = SMALL_DATA_THREADS, .background_threads = 4},
    [LANE_BULK_DATA] = {.threads = 8, .background_threads = 4},
    [LANE_LOCKS] = {.threads = 1, .background_threads = 1},
};

static const struct local_route {
    handler *run;
    enum local_lane lane;
    enum local_freshness freshness; /* of the target's attributes */
    bool on_file;                   /* needs `file`, and nothing reached */
    bool has_name, changes_dir;
} routes[OP_KIND_COUNT] = {
    [OP_LOOKUP] = {.run = local_lookup, .has_name = true},
    [OP_CREATE] = {.run = local_create, .has_name = true, .changes_dir = true},
    [OP_MKDIR] = {.run = local_make, .has_name = true, .changes_dir = true},
    [OP_MKNOD] = {.run = local_make, .has_name = true, .changes_dir = true},
    [OP_SYMLINK] = {.run = local_make, .has_name = true, .changes_dir = true},
    [OP_LINK] = {.run = local_link, .has_name = true, .changes_dir = true},
    [OP_UNLINK] = {.run = local_remove, .has_name = true, .changes_dir = true},
    [OP_RMDIR] = {.run = local_remove, .has_name = true, .changes_dir = true},
    [OP_RENAME] = {.run = local_rename, .has_name = true, .changes_dir = true},
    [OP_LIST] = {.run = local_list, .freshness = ATTR_AS_STAT},
    [OP_GETATTR] = {.run = local_getattr, .freshness = ATTR_FROM_SERVER},
    [OP_SETATTR] = {.run = local_setattr},
    [OP_ACCESS] = {.run = local_access, .freshness = ATTR_FROM_SERVER},
    [OP_READLINK] = {.run = local_readlink},
    [OP_STATFS] = {.run = local_statfs},
    [OP_SYNCDIR] = {.run = local_syncdir, .lane = LANE_SMALL_DATA},
    [OP_GETXATTR] = {.run = local_read_xattr},
    [OP_LISTXATTR] = {.run = local_read_xattr},
    [OP_SETXATTR] = {.run = local_change_xattr},
    [OP_REMOVEXATTR] = {.run = local_change_xattr},
    [OP_OPEN] = {.run = local_open},
    [OP_READ] = {.run = local_read, .lane = LANE_SMALL_DATA, .on_file = true},
    [OP_WRITE] = {.run = local_write, .lane = LANE_SMALL_DATA, .on_file = true},
    [OP_FLUSH] = {.run = local_flush, .lane = LANE_SMALL_DATA, .on_file = true},
    [OP_FSYNC] = {.run = local_fsync, .lane = LANE_SMALL_DATA, .on_file = true},
    [OP_CLOSE] = {.run = local_close, .lane = LANE_SMALL_DATA, .on_file = true},
    [OP_LOCK] = {.run = local_lock, .lane = LANE_LOCKS, .on_file = true},
    [OP_TEST_LOCK] = {.run = local_lock, .lane = LANE_LOCKS, .on_file = true},
    [OP_ALLOCATE] = {.run = local_allocate, .lane = LANE_SMALL_DATA, .on_file = true},
    [OP_SEEK] = {.run = local_seek, .lane = LANE_SMALL_DATA, .on_file = true},
    [OP_COPY] = {.run = local_copy, .lane = LANE_SMALL_DATA, .on_file = true},
};

static int check_name(const char *name)
{
    size_t length = strlen(name);

    return name_is_valid(name, length) ? 0 : length > NAME_LENGTH_MAX ? -ENAMETOOLONG : -EINVAL;
}

static int perform(struct local_worker *worker, struct backend_op *op)
{
    const struct local_route *route = &routes[op->kind];
    AUTO_LEAVE struct local_place target = {0};

    /* Closing takes no rights, and must not fail for want of them. */
    int error = op->kind == OP_CLOSE ? 0 : become(worker, op->credentials);
    if (error == 0 && route->has_name && op->name)
        error = check_name(op->name);
    if (error == 0 && op->kind == OP_RENAME)
        error = check_name(op->other_name);
    if (error == 0 && !route->on_file)
        error = place_reach(worker, op, &op->target, route->freshness, &target);
    if (error)
        return error;
    error = route->run(worker, op, &target);
    if (route->changes_dir)
        read_attr(target.fd, ATTR_AS_STAT, &op->dir_attr);
    return error;
}

static void run_call(struct local_job *job, struct local_worker *worker)
{
    struct backend_op *op = &container_of(job, struct local_call, job)->op;

    op->error = perform(worker, op);
}

/* The descriptor is still open only when the lanes have stopped. */
static void free_file(struct local *local, struct local_file *file)
{
    if (local->has_stuck_workers)
        return;
    if (file->fd >= 0) {
        locks_drop(local, file);
        close(file->fd);
    }
    descriptor_return(local);
    list_remove(&file->link);
    free(file);
}

static void finish_call(struct local_job *job)
{
    struct local_call *call = container_of(job, struct local_call, job);
    struct backend_op *op = &call->op;

    if (job->abandoned) {
        local_call_abandon(call);
        return;
    }
    struct local_file *file = local_file_of(op);

    if (job->cancelled)
        op->error = -ESHUTDOWN;
    if ((op->kind == OP_OPEN || op->kind == OP_CREATE) && op->error == 0) {
        list_append(&call->local->open_files, &file->link);
    } else if ((op->kind == OP_WRITE || op->kind == OP_COPY) && op->error == 0) {
        file->bytes_written += op->count;
        write_out_note(file, op->offset, op->count);
    } else if (op->kind == OP_FLUSH || op->kind == OP_FSYNC || op->kind == OP_CLOSE) {
        if (op->error == 0)
            op->error = file->write_out.error;
        if (op->kind == OP_FSYNC)
            file->write_out.error = 0;
        if (op->kind == OP_CLOSE)
            free_file(call->local, file);
    }
    local_call_complete(call);
}

static enum local_lane lane_of(const struct backend_op *op)
{
    const struct local_route *route = &routes[op->kind];

    if (op->kind == OP_CLOSE && local_file_of(op)->has_locked)
        return LANE_LOCKS;
    if (route->on_file && route->lane == LANE_SMALL_DATA &&
        (op->size > SMALL_DATA_MAX || local_file_of(op)->bytes_written > SMALL_FILE_MAX))
        return LANE_BULK_DATA;
    return route->lane;
}

void call_dispatch(struct local_call *call)
{
    struct backend_op *op = &call->op;
    struct local_pool *pool = call->local->lanes[lane_of(op)];
    bool on_file = routes[op->kind].on_file;

    if (on_file && write_out_holds(call))
        return;
    if (on_file && file_try_at_once(op))
        pool_skip(pool, &call->job);
    else
        pool_submit(pool, &call->job);
}

static void submit(struct backend *backend, struct backend_op *op)
{
    struct local *local = container_of(backend, struct local, backend);
    struct local_call *call = local_call_new(local, op);

    call->job.run = run_call;
    call->job.finish = finish_call;
    if (op->kind == OP_LOCK && !local_file_of(op)->has_locked)
        local_file_of(op)->has_locked = true;
    local->jobs++;
    call_dispatch(call);
}

static void status(struct backend *backend, struct backend_status *status)
{
    struct local *local = container_of(backend, struct local, backend);

    *status = (struct backend_status){
        .protocol = "local",
        .reachable =
            !local->root_is_lost && pool_silence(local->lanes[LANE_METADATA]) < SILENCE_MAX,
        .calls = local->jobs,
    };
}

static int file_descriptor(struct backend *backend, struct backend_file *file)
{
    (void)backend;
    return ((struct local_file *)file)->fd;
}

static void destroy(struct backend *backend)
{
    struct local *local = container_of(backend, struct local, backend);

    for (int lane = 0; lane < LANE_COUNT && local->lanes[lane]; lane++)
        local->has_stuck_workers |= !pool_stop(local->lanes[lane]);
    /* A completion may submit more, to any lane. */
    for (bool any = true; any;) {
        any = false;
        for (int lane = 0; lane < LANE_COUNT && local->lanes[lane]; lane++)
            any |= pool_deliver(local->lanes[lane]);
    }
    for (int lane = 0; lane < LANE_COUNT; lane++)
        pool_free(local->lanes[lane]);
    if (local->has_stuck_workers) {
        log_warning("a call to the source is stuck; ending without its answer");
        return;
    }
    list_for_each (file, &local->open_files, struct local_file, link)
        free_file(local, file);
    place_leave(&local->root);
    if (local->covered_fd >= 0)
        close(local->covered_fd);
    credentials_unref(local->daemon);
    free(local->mount_point);
    free(local);
}

static bool folds_case(int dir_fd)
{
    int fd = reopen(dir_fd, O_RDONLY | O_DIRECTORY);
    long flags = 0;

    if (fd < 0)
        return false;
    bool folds = ioctl(fd, FS_IOC_GETFLAGS, &flags) == 0 && (flags & FS_CASEFOLD_FL);
    close(fd);
    return folds;
}

static int open_source(struct local *local, const char *path, struct log_complaint *complaint)
{
    struct local_place *root = &local->root;
    struct local_worker worker = {.local = local};

    root->fd = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    root->owns_fd = root->fd >= 0;
    int error = root->owns_fd ? place_describe(&worker, root, ATTR_AS_STAT) : -errno;
    if (error)
        return complain(complaint, error,
                        "cannot use %s as the source: %s; give a directory that you can reach, or "
                        "host:/export",
                        path, strerror(-error));
    if (!caller_may(root->fd, F_OK) && (errno == ENOSYS || errno == EPERM))
        return complain(complaint, -ENOSYS,
                        "a local source needs the faccessat2 system call; use Linux 5.8 or later, "
                        "and allow it in any seccomp filter");
    int copy = reopen(root->fd, O_PATH);
    if (copy < 0)
        return complain(complaint, copy, "a local source needs /proc/self/fd: %s; mount /proc",
                        strerror(-copy));
    close(copy);
    return 0;
}

static bool lies_below_source(const struct local *local, const char *path)
{
    struct local_fd_path link = fd_path(local->root.fd);
    char source[PATH_MAX];
    ssize_t length = readlink(link.text, source, sizeof(source));

    /* The root directory, or one that cannot be told. */
    if (length <= 1)
        return true;
    return strncmp(path, source, length) == 0 && path[length] == '/';
}

static int note_mount_point(struct local *local, const char *path, struct log_complaint *complaint)
{
    AUTO_FREE char *parent = xstrdup(path);
    struct backend_attr covered = {0};

    local->mount_point = xstrdup(path);
    local->covered_fd = open(path, O_PATH | O_CLOEXEC);
    int error =
        local->covered_fd < 0 ? -errno : read_attr(local->covered_fd, ATTR_AS_CACHED, &covered);
    if (error == 0)
        error = result_of(
            syscall_statx(AT_FDCWD, dirname(parent), 0, STATX_WANT_BASIC, &local->covered_parent));
    if (error)
        return complain(complaint, error,
                        "cannot use %s as the mount point: %s; give an existing directory", path,
                        strerror(-error));
    local->covered_device = covered.volume;
    /* An automounter never expires a mount point that somebody holds. */
    if (!lies_below_source(local, path)) {
        close(local->covered_fd);
        local->covered_fd = -1;
    }
    return 0;
}

static int start_lanes(struct local *local, struct log_complaint *complaint)
{
    int error = identity_setup(local);

    for (int lane = 0; lane < LANE_COUNT && error == 0; lane++) {
        struct local_pool_config config = lane_sizes[lane];
        config.context = local;
        config.worker_new = worker_new;
        config.worker_free = worker_free;
        local->lanes[lane] = pool_new(local->loop, &config);
        error = local->lanes[lane] ? 0 : -errno;
    }
    if (error)
        return complain(complaint, error,
                        "cannot start worker threads: %s; raise the limits on tasks and open files",
                        strerror(-error));
    return 0;
}

int local_backend_open(struct loop *loop, const struct local_config *config,
                       struct backend **backend, struct log_complaint *complaint)
{
    struct local *local = xzalloc(sizeof(*local));

    local->loop = loop;
    local->covered_fd = -1;
    list_init(&local->open_files);
    int error = descriptors_count(local, RESERVED_DESCRIPTORS, complaint);
    if (error == 0)
        error = open_source(local, config->path, complaint);
    if (error == 0)
        error = note_mount_point(local, config->mount_point, complaint);
    if (error == 0)
        error = start_lanes(local, complaint);
    if (error) {
        destroy(&local->backend);
        return error;
    }
    const struct local_volume *volume = &local->root.volume;
    local->backend = (struct backend){
        .submit = submit,
        .status = status,
        .destroy = destroy,
        .file_descriptor = file_descriptor,
        .root = local->root.handle,
        .root_attr = local->root.attr,
        .needs_paths = true,
        .can_create_unnamed = true,
        .keeps_unlinked = !volume->is_remote,
        .ignores_case = volume->ignores_case || (!volume->is_remote && folds_case(local->root.fd)),
        .can_allocate = true,
        .can_seek = true,
        .can_copy = true,
        .xattrs = XATTRS_ANY,
        .rename_flags = RENAME_NOREPLACE | RENAME_EXCHANGE,
        .max_read = MAX_TRANSFER,
        .max_write = MAX_TRANSFER,
    };
    *backend = &local->backend;
    return 0;
}

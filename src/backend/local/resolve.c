/*
 * From a handle and its path to a descriptor, and from a descriptor or a name to a handle.
 *
 * A walk starts at the source, follows no symlink and takes no "..", so it cannot be led outside.
 * It never asks anything of our own mount, whose answer would need one of these very threads:
 * whatever a name leads to is first looked at in the kernel's cache alone.
 */
#include "internal.h"

#include <linux/magic.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#define STEP_FLAGS (O_PATH | O_NOFOLLOW | O_CLOEXEC)

/* Any other is taken for remote, which is slower but hides no error of close(2). */
static const struct {
    uint32_t magic;
    bool is_remote, has_generations, ignores_case;
} file_system_types[] = {
    {EXT4_SUPER_MAGIC, .has_generations = true},
    {XFS_SUPER_MAGIC, .has_generations = true},
    {BTRFS_SUPER_MAGIC, .has_generations = true},
    {F2FS_SUPER_MAGIC, .has_generations = true},
    {TMPFS_MAGIC, .has_generations = true},
    {0x2fc12fc1 /* ZFS */, .has_generations = true},
    {0xca451a4e /* bcachefs */, .has_generations = true},
    {MSDOS_SUPER_MAGIC, .ignores_case = true},
    {0x2011bab0 /* exFAT */, .ignores_case = true},
    {0x7366746e /* NTFS3 */, .is_remote = false},
    {0x3153464a /* JFS */, .is_remote = false},
    {NILFS_SUPER_MAGIC, .is_remote = false},
    {REISERFS_SUPER_MAGIC, .is_remote = false},
    {OVERLAYFS_SUPER_MAGIC, .is_remote = false},
    {SQUASHFS_MAGIC, .is_remote = false},
    {EROFS_SUPER_MAGIC_V1, .is_remote = false},
    {NFS_SUPER_MAGIC, .is_remote = true, .has_generations = true},
    {0xff534d42 /* CIFS */, .is_remote = true, .ignores_case = true},
    {0xfe534d42 /* SMB2 */, .is_remote = true, .ignores_case = true},
};

static const int sync_flags[] = {
    [ATTR_AS_CACHED] = AT_STATX_DONT_SYNC,
    [ATTR_AS_STAT] = AT_STATX_SYNC_AS_STAT,
    [ATTR_FROM_SERVER] = AT_STATX_FORCE_SYNC,
};

struct local_fd_path fd_path(int fd)
{
    struct local_fd_path path;

    snprintf(path.text, sizeof(path.text), "/proc/self/fd/%d", fd);
    return path;
}

int reopen(int fd, int flags)
{
    struct local_fd_path path = fd_path(fd);
    int opened = open(path.text, flags | O_CLOEXEC | O_NOCTTY);

    return opened < 0 ? -errno : opened;
}

static int look(int fd, const char *name, int flags, struct syscall_statx *found)
{
    return result_of(syscall_statx(fd, name, flags | AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW,
                                   STATX_WANT_BASIC, found));
}

static uint64_t device_of(const struct syscall_statx *found)
{
    return makedev(found->stx_dev_major, found->stx_dev_minor);
}

static struct backend_attr attr_of(const struct syscall_statx *found)
{
    return (struct backend_attr){
        .volume = device_of(found),
        .inode = found->stx_ino,
        .size = found->stx_size,
        .blocks = found->stx_blocks,
        .atime = file_time_of(found->stx_atime),
        .mtime = file_time_of(found->stx_mtime),
        .ctime = file_time_of(found->stx_ctime),
        .mode = found->stx_mode,
        .nlink = found->stx_nlink,
        .uid = found->stx_uid,
        .gid = found->stx_gid,
        .rdev = (uint32_t)makedev(found->stx_rdev_major, found->stx_rdev_minor),
    };
}

int read_attr(int fd, enum local_freshness freshness, struct backend_attr *attr)
{
    struct syscall_statx found;
    int error = look(fd, "", sync_flags[freshness], &found);

    if (error == 0)
        *attr = attr_of(&found);
    return error;
}

/* Birth times would not do: a number can be reused within one tick of the clock. */
static uint64_t generation_of(int fd, const char *name)
{
    union {
        struct file_handle handle;
        char space[sizeof(struct file_handle) + MAX_HANDLE_SZ];
    } kernel = {.handle.handle_bytes = MAX_HANDLE_SZ};
    int mount_id;

    if (name_to_handle_at(fd, name, &kernel.handle, &mount_id, AT_EMPTY_PATH) < 0)
        return 0;
    return stable_hash(kernel.handle.f_handle, kernel.handle.handle_bytes);
}

static void make_handle(const struct backend_attr *attr, uint64_t generation,
                        struct backend_handle *handle)
{
    const struct {
        uint64_t inode, generation;
        uint32_t device, type;
    } parts = {attr->inode, generation, (uint32_t)attr->volume, attr->mode & S_IFMT};

    handle->length = sizeof(parts);
    memcpy(handle->bytes, &parts, sizeof(parts));
}

/* Not loop_now(): a worker that was stuck may outlive the loop. */
static uint64_t worker_clock(void)
{
    struct timespec now;

    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static int identify_volume(struct local_worker *worker, int fd, uint64_t device,
                           struct local_volume *volume)
{
    const struct local_place *root = &worker->local->root;

    if (root->handle.length > 0 && device == root->volume.device) {
        *volume = root->volume;
        return 0;
    }
    struct local_volume *known = &worker->volumes[device % ARRAY_SIZE(worker->volumes)];
    uint64_t now = worker_clock();
    if (known->device != device || known->known_until < now) {
        struct statfs about;
        if (fstatfs(fd, &about) < 0)
            return -errno;
        *known =
            (struct local_volume){.device = device, .known_until = now + SECOND, .is_remote = true};
        for (size_t i = 0; i < ARRAY_SIZE(file_system_types); i++) {
            if (file_system_types[i].magic != (uint32_t)about.f_type)
                continue;
            known->is_remote = file_system_types[i].is_remote;
            known->has_generations = file_system_types[i].has_generations;
            known->ignores_case = file_system_types[i].ignores_case;
        }
    }
    *volume = *known;
    return 0;
}

int place_describe(struct local_worker *worker, struct local_place *place,
                   enum local_freshness freshness)
{
    struct syscall_statx found;
    int error = look(place->fd, "", sync_flags[freshness], &found);

    if (error == 0)
        error = identify_volume(worker, place->fd, device_of(&found), &place->volume);
    if (error)
        return error;
    place->attr = attr_of(&found);
    place->append_only = found.stx_attributes & STATX_IS_APPEND_ONLY;
    make_handle(&place->attr, place->volume.has_generations ? generation_of(place->fd, "") : 0,
                &place->handle);
    return 0;
}

void place_leave(struct local_place *place)
{
    if (place->owns_fd)
        close(place->fd);
    place->owns_fd = false;
}

/* Asks for no fields, which FUSE answers for anybody and without a request. */
static uint64_t peek_device(int fd, const char *path)
{
    struct syscall_statx found;

    if (syscall_statx(fd, path, AT_EMPTY_PATH | AT_NO_AUTOMOUNT | AT_STATX_DONT_SYNC, 0, &found) <
        0)
        return 0;
    return device_of(&found);
}

static bool is_own_mount(struct local_worker *worker, int fd)
{
    struct local *local = worker->local;
    uint64_t device = peek_device(fd, "");

    if (device == local->root.volume.device)
        return false;
    if (local->own_device == 0) {
        uint64_t mounted = peek_device(AT_FDCWD, local->mount_point);
        if (mounted != 0 && mounted != local->covered_device)
            local->own_device = mounted;
    }
    return device != 0 && device == local->own_device;
}

static bool is_mount_point(const struct local *local, int dir_fd, const char *name)
{
    struct syscall_statx dir;

    return local->covered_fd >= 0 && strcmp(name, strrchr(local->mount_point, '/') + 1) == 0 &&
           look(dir_fd, "", AT_STATX_DONT_SYNC, &dir) == 0 &&
           dir.stx_ino == local->covered_parent.stx_ino &&
           device_of(&dir) == device_of(&local->covered_parent);
}

/* Like a bind mount, ours shows what it covers in its own place. Copies of it are refused. */
static int step(struct local_worker *worker, int dir_fd, const char *name)
{
    int fd = openat(dir_fd, name, STEP_FLAGS);

    if (fd < 0)
        return -errno;
    if (!is_mount_point(worker->local, dir_fd, name)) {
        if (!is_own_mount(worker, fd))
            return fd;
        close(fd);
        return -ELOOP;
    }
    close(fd);
    fd = fcntl(worker->local->covered_fd, F_DUPFD_CLOEXEC, 0);
    return fd < 0 ? -errno : fd;
}

/*
 * A caller can hold an object without being able to search what lies above it. The daemon then
 * takes that step, or the directory's owner does where a server squashes root.
 */
static int step_with_help(struct local_worker *worker, const struct backend_credentials *caller,
                          int dir_fd, const char *name)
{
    int fd = step(worker, dir_fd, name);
    struct backend_attr dir;

    if (fd != -EACCES || !worker->local->acts_as_callers)
        return fd;
    if (become(worker, worker->local->daemon) == 0)
        fd = step(worker, dir_fd, name);
    if (fd == -EACCES && read_attr(dir_fd, ATTR_AS_CACHED, &dir) == 0) {
        const struct backend_credentials owner = {.uid = dir.uid, .gid = dir.gid};
        if (become(worker, &owner) == 0)
            fd = step(worker, dir_fd, name);
    }
    int error = become(worker, caller);
    if (error && fd >= 0)
        close(fd);
    return error ? error : fd;
}

static int walk(struct local_worker *worker, const struct backend_credentials *caller,
                const char *path)
{
    const int root_fd = worker->local->root.fd;

    for (int dir_fd = root_fd;;) {
        size_t length = strcspn(path, "/");
        char name[NAME_LENGTH_MAX + 1] = "";
        int fd = -ESTALE;

        if (name_is_valid(path, length))
            fd = step_with_help(worker, caller, dir_fd, memcpy(name, path, length));
        if (dir_fd != root_fd)
            close(dir_fd);
        if (fd < 0 || path[length] == '\0')
            return fd;
        path += length + 1;
        dir_fd = fd;
    }
}

static int open_beneath(struct local_worker *worker, const struct backend_credentials *caller,
                        const char *path)
{
    struct open_how how = {
        .flags = STEP_FLAGS,
        .resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS | RESOLVE_NO_XDEV,
    };
    int fd = (int)syscall(__NR_openat2, worker->local->root.fd, path, &how, sizeof(how));

    /* One call does for all but mounts, very long paths and closed ancestors. */
    if (fd < 0)
        fd = errno == ENOENT ? -ENOENT : walk(worker, caller, path);
    return fd == -ENOENT || fd == -ENOTDIR || fd == -ELOOP ? -ESTALE : fd;
}

static bool has_handle(const struct backend_object *object, const struct backend_handle *handle)
{
    return object->handle_length == handle->length &&
           memcmp(object->handle, handle->bytes, handle->length) == 0;
}

int place_reach(struct local_worker *worker, const struct backend_op *op,
                const struct backend_object *object, enum local_freshness freshness,
                struct local_place *place)
{
    struct local *local = worker->local;

    if (op->file && has_handle(object, &local_file_of(op)->handle)) {
        place->fd = local_file_of(op)->fd;
    } else if (has_handle(object, &local->root.handle)) {
        place->fd = local->root.fd;
    } else {
        if (!object->path)
            return -ESTALE;
        place->fd = open_beneath(worker, op->credentials, object->path);
        if (place->fd < 0)
            return place->fd;
        place->owns_fd = true;
    }
    int error = place_describe(worker, place, freshness);
    if (place->fd == local->root.fd && freshness == ATTR_FROM_SERVER && error != -EACCES)
        local->root_is_lost = error != 0;
    if (error)
        return error == -ENOENT ? -ESTALE : error;
    return has_handle(object, &place->handle) ? 0 : -ESTALE;
}

static int describe_mounted(struct local_worker *worker, int dir_fd, const char *name,
                            struct backend_handle *handle, struct backend_attr *attr)
{
    AUTO_LEAVE struct local_place place = {.fd = step(worker, dir_fd, name)};

    if (place.fd < 0)
        return place.fd;
    place.owns_fd = true;
    int error = place_describe(worker, &place, ATTR_AS_STAT);
    if (error == 0) {
        *handle = place.handle;
        *attr = place.attr;
    }
    return error;
}

int describe_name(struct local_worker *worker, const struct local_place *dir, const char *name,
                  bool may_mount, struct backend_handle *handle, struct backend_attr *attr)
{
    /* First, so that a file replaced meanwhile gets a stale handle, not its forerunner's size. */
    uint64_t generation = dir->volume.has_generations ? generation_of(dir->fd, name) : 0;
    int flags = may_mount ? 0 : AT_NO_AUTOMOUNT;
    struct syscall_statx found;
    int error = look(dir->fd, name, flags | AT_STATX_DONT_SYNC, &found);

    if (error == 0 && dir->volume.is_remote && device_of(&found) == dir->volume.device)
        error = look(dir->fd, name, flags, &found);
    if (error)
        return error;
    if (!may_mount && (found.stx_attributes & STATX_IS_AUTOMOUNT))
        return -EREMOTE;
    if (device_of(&found) != dir->volume.device)
        return describe_mounted(worker, dir->fd, name, handle, attr);
    *attr = attr_of(&found);
    make_handle(attr, generation, handle);
    return 0;
}

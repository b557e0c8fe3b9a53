/*
 * Lets the kernel use a local source's files directly. Where a file system qualifies, every open
 * file is backed by the source's own, so all mappings share the source's pages, even those that
 * outlive their descriptor. But only a file that is open for reading alone is read directly. The
 * kernel would write as the daemon, which keeps setuid bits, ignores quotas and is not paced, so a
 * writer's read(2) and write(2) still come here.
 *
 * The kernel fails an open whose mode or backing file differs from the inode's other opens. It lets
 * go of a file before it sends RELEASE, so the counts here are never below its own.
 */
#include "briskfs/syscall.h"
#include "internal.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#define ZFS_MAGIC 0x2fc12fc1

struct open_node {
    struct table_link link;
    uint64_t node;
    unsigned opens;
    int backing_id; /* 0 if these opens do not pass through */
};

/* These check who reads only at open(2). A network file system would read as the daemon. */
static bool is_plain_file_system(int fd)
{
    static const uint32_t types[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                     F2FS_SUPER_MAGIC, TMPFS_MAGIC,     ZFS_MAGIC};
    struct statfs status;

    if (fstatfs(fd, &status) < 0)
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(types); i++)
        if ((uint32_t)status.f_type == types[i])
            return true;
    return false;
}

/* The verdict is remembered, because fstatfs(2) can cost a round trip. */
static bool qualifies(struct frontend_passthrough *passthrough, int fd)
{
    struct syscall_statx status;

    if (syscall_statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_WANT_MOUNT_ID, &status) < 0)
        return false;

    dev_t device = makedev(status.stx_dev_major, status.stx_dev_minor);
    struct frontend_judged_volume *volume =
        &passthrough->volumes[status.stx_mnt_id % JUDGED_VOLUMES];
    if (volume->mount_id != status.stx_mnt_id || volume->device != device)
        *volume =
            (struct frontend_judged_volume){status.stx_mnt_id, device, is_plain_file_system(fd)};
    return volume->qualifies;
}

static int open_backing(struct frontend *frontend, struct core_open_file *file)
{
    int fd = core_file_descriptor(frontend->core, file);
    char path[32];

    if (fd < 0 || !qualifies(&frontend->passthrough, fd))
        return 0;

    /* The kernel keeps what it is given, and the backend's own would keep its opener's locks. */
    snprintf(path, sizeof(path), "self/fd/%d", fd);
    int path_fd = openat(frontend->proc_fd, path, O_PATH | O_CLOEXEC);
    if (path_fd < 0)
        return 0;

    int backing_id = wire_open_backing(&frontend->wire, path_fd);
    close(path_fd);
    if (backing_id > 0)
        return backing_id;
    log_debug("no passthrough: %s", strerror(-backing_id));
    frontend->passthrough.refused = backing_id != -ENOMEM;
    return 0;
}

static uint32_t hash_of(uint64_t node)
{
    return table_hash(&node, sizeof(node));
}

static struct open_node *find(const struct frontend_passthrough *passthrough, uint64_t node)
{
    struct table_link *link = table_find(&passthrough->open_nodes, hash_of(node));

    while (link && container_of(link, struct open_node, link)->node != node)
        link = table_find_next(link);
    return link ? container_of(link, struct open_node, link) : NULL;
}

int passthrough_open(struct frontend *frontend, uint64_t node, struct core_open_file *file)
{
    struct frontend_passthrough *passthrough = &frontend->passthrough;

    if (!frontend->wire.can_pass_through)
        return 0;

    struct open_node *entry = find(passthrough, node);
    if (!entry) {
        entry = xzalloc(sizeof(*entry));
        entry->node = node;
        entry->backing_id = passthrough->refused ? 0 : open_backing(frontend, file);
        table_insert(&passthrough->open_nodes, &entry->link, hash_of(node));
    }
    entry->opens++;
    return entry->backing_id;
}

static void close_node(struct frontend *frontend, struct open_node *entry)
{
    if (entry->backing_id)
        wire_close_backing(&frontend->wire, entry->backing_id);
    table_remove(&frontend->passthrough.open_nodes, &entry->link);
    free(entry);
}

void passthrough_release(struct frontend *frontend, uint64_t node)
{
    if (!frontend->wire.can_pass_through)
        return;

    struct open_node *entry = find(&frontend->passthrough, node);
    if (entry && --entry->opens == 0)
        close_node(frontend, entry);
}

void passthrough_release_all(struct frontend *frontend)
{
    table_for_each (link, &frontend->passthrough.open_nodes)
        close_node(frontend, container_of(link, struct open_node, link));
    table_trim(&frontend->passthrough.open_nodes);
}

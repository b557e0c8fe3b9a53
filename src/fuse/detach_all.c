/*
 * Detaches every mount of one file system. Each unmount runs on a thread of its own, since its path
 * may lead back to this daemon through an overlay, or into somebody else's mount that hangs.
 */
#include "briskfs/mount.h"
#include "briskfs/thread.h"

#include <errno.h>
#include <linux/close_range.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

struct unmount {
    char *mount_point;
    int error;
    struct log_complaint complaint;
    atomic_bool is_done;
};

static void *run_unmount(void *context)
{
    struct unmount *unmount = context;

    /*
     * Root's unmount may wait for this daemon's answer, which no signal interrupts. If the daemon
     * is killed, only the closing of /dev/fuse frees this thread, so it must not hold that open.
     */
    if (geteuid() == 0)
        syscall(__NR_close_range, STDERR_FILENO + 1, ~0U, CLOSE_RANGE_UNSHARE);
    unmount->error = mount_detach(unmount->mount_point, &unmount->complaint);
    unmount->is_done = true;
    return NULL;
}

/* False if it had to be given up. */
static bool detach_on_thread(const char *mount_point, mount_wait *wait, void *context)
{
    struct unmount *unmount = xzalloc(sizeof(*unmount));
    pthread_t thread;

    unmount->mount_point = xstrdup(mount_point);
    int error = pthread_create(&thread, NULL, run_unmount, unmount);
    while (error == 0 && !unmount->is_done) {
        if (wait(context))
            continue;
        thread_abandon(thread);
        log_warning("gave up waiting for the unmount of %s, so dead mounts may stay; "
                    "clear them with 'umount -l'",
                    mount_point);
        return false;
    }
    if (error == 0)
        pthread_join(thread, NULL);
    else
        log_warning("cannot unmount %s: %s; try 'umount -l'", mount_point, strerror(error));
    if (unmount->error)
        log_warning("%s", unmount->complaint.text);
    free(unmount->mount_point);
    free(unmount);
    return true;
}

/* The kernel ends the connection before it gives the device number to another file system. */
static bool is_connected(int fd)
{
    return poll(&(struct pollfd){.fd = fd}, 1, 0) == 0;
}

/* Its path must lead to it, and not through its own file system, whose server may be down. */
static bool can_be_named(const struct mount_table *table, const struct mount *mount)
{
    AUTO_FREE char *above = xstrdup(mount->mountpoint);

    for (char *slash; (slash = strrchr(above, '/')) && slash != above;) {
        *slash = '\0';

        const struct mount *holder = mount_holding(table, above);
        if (holder && holder->device == mount->device)
            return false;
    }
    return mount_holding(table, mount->mountpoint) == mount;
}

struct tried_mounts {
    unsigned *ids;
    size_t count;
};

static bool was_tried(const struct tried_mounts *tried, const struct mount *mount)
{
    for (size_t i = 0; i < tried->count; i++)
        if (tried->ids[i] == mount->id)
            return true;
    return false;
}

/* NULL once there is none left to try. */
static const struct mount *next_mount(const struct mount_table *table, dev_t device,
                                      struct tried_mounts *tried)
{
    for (size_t i = 0; i < table->count; i++) {
        const struct mount *mount = &table->mounts[i];

        if (mount->device != device || was_tried(tried, mount) || !can_be_named(table, mount))
            continue;
        tried->ids = xreallocarray(tried->ids, tried->count + 1, sizeof(*tried->ids));
        tried->ids[tried->count++] = mount->id;
        return mount;
    }
    for (size_t i = 0; i < table->count; i++)
        if (table->mounts[i].device == device && !was_tried(tried, &table->mounts[i]))
            log_warning("a dead mount stays on %s, because another is in the way; "
                        "unmount that one, and then this",
                        table->mounts[i].mountpoint);
    return NULL;
}

void mount_detach_all(dev_t device, int fd, mount_wait *wait, void *context)
{
    struct tried_mounts tried = {0};

    /* One unmount can take others along or uncover somebody else's, so each needs a new table. */
    for (bool more = true; more;) {
        struct mount_table table;
        int error = mount_table_read(&table);

        if (error)
            log_warning("cannot read the mount table: %s; clear the mount with 'umount -l'",
                        strerror(-error));
        const struct mount *mount = is_connected(fd) ? next_mount(&table, device, &tried) : NULL;
        more = mount && detach_on_thread(mount->mountpoint, wait, context);
        mount_table_clear(&table);
    }
    free(tried.ids);
}

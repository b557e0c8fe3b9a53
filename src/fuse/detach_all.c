/*
 * Detaches every mount of one file system, on a thread of its own. An unmount walks its path, which
 * may lead back to this daemon through an overlay, or into somebody else's mount that hangs.
 */
#include "briskfs/mount.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct mount_detacher {
    pthread_t thread;
    dev_t device;
    int fd; /* a copy, since the frontend closes its own when the last mount has gone */
    atomic_bool is_done, is_abandoned;
};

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

/* False once there is none left to try. */
static bool detach_next(const struct mount_table *table, dev_t device, struct tried_mounts *tried)
{
    struct log_complaint complaint;

    for (size_t i = 0; i < table->count; i++) {
        const struct mount *mount = &table->mounts[i];

        if (mount->device != device || was_tried(tried, mount) || !can_be_named(table, mount))
            continue;
        tried->ids = xreallocarray(tried->ids, tried->count + 1, sizeof(*tried->ids));
        tried->ids[tried->count++] = mount->id;
        if (mount_detach(mount->mountpoint, &complaint) < 0)
            log_warning("%s", complaint.text);
        return true;
    }
    for (size_t i = 0; i < table->count; i++)
        if (table->mounts[i].device == device && !was_tried(tried, &table->mounts[i]))
            log_warning("a dead mount stays on %s, because another is in the way; "
                        "unmount that one, and then this",
                        table->mounts[i].mountpoint);
    return false;
}

static void *detach_all(void *context)
{
    struct mount_detacher *detacher = context;
    struct tried_mounts tried = {0};

    /* One unmount can take others along or uncover somebody else's, so each needs a new table. */
    for (bool more = true; more;) {
        struct mount_table table;
        int error = mount_table_read(&table);

        if (error)
            log_warning("cannot read the mount table: %s; clear the mount with 'umount -l'",
                        strerror(-error));
        more = !detacher->is_abandoned && is_connected(detacher->fd) &&
               detach_next(&table, detacher->device, &tried);
        mount_table_clear(&table);
    }
    free(tried.ids);
    detacher->is_done = true;
    return NULL;
}

struct mount_detacher *mount_detacher_start(dev_t device, int fd)
{
    struct mount_detacher *detacher = xzalloc(sizeof(*detacher));

    detacher->device = device;
    detacher->fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);

    int error =
        detacher->fd < 0 ? errno : pthread_create(&detacher->thread, NULL, detach_all, detacher);
    if (error == 0)
        return detacher;
    log_warning("cannot begin to unmount: %s; clear the mount with 'umount -l'", strerror(error));
    if (detacher->fd >= 0)
        close(detacher->fd);
    free(detacher);
    return NULL;
}

bool mount_detacher_is_busy(const struct mount_detacher *detacher)
{
    return detacher && !detacher->is_done;
}

void mount_detacher_end(struct mount_detacher *detacher)
{
    if (!detacher)
        return;
    detacher->is_abandoned = true;
    close(detacher->fd);
    if (detacher->is_done) {
        pthread_join(detacher->thread, NULL);
        free(detacher);
        return;
    }
    /* The thread may still wake, so it keeps its memory. */
    pthread_detach(detacher->thread);
    log_warning(
        "an unmount hangs on its path, so a dead mount may stay; clear it with 'umount -l'");
}

/* Attaching and detaching FUSE mounts, and reading the mount table. Nothing here enters a mount. */
#pragma once

#include "briskfs/log.h"
#include "briskfs/util.h"

#include <sys/types.h>

#define MOUNT_TYPE "fuse.briskfs"

struct mount_config {
    const char *source;      /* as findmnt shows it */
    const char *mount_point; /* canonical */
    unsigned long flags;     /* MS_RDONLY and so on */
    bool allow_other;        /* implied for root */
    bool server_permissions; /* leaves out `default_permissions` */
    const char *labels;      /* SELinux options, each after a comma; or NULL */
};

/* Whether the kernel will keep everybody else out of a mount that this process makes. */
bool mount_serves_one_user(bool allow_other);
/* Returns the mount's /dev/fuse descriptor. Ordinary users go through fusermount3. */
int mount_attach(const struct mount_config *config, struct log_complaint *complaint);
/* An O_PATH descriptor, which stays with its mount whatever becomes of the path. */
int mount_pin(const char *mount_point, unsigned *mount_id);
/* Changes the flags of a pinned mount. Only root may. */
int mount_change(int pin, const struct mount_config *config, struct log_complaint *complaint);
/* Lazily, so that it works while the mount is busy or dead. */
int mount_detach(const char *mount_point, struct log_complaint *complaint);
/* Serves the file system for a moment. False means: give up. */
typedef bool mount_wait(void *context);
/*
 * Detaches every mount of one file system in this namespace, binds too, and logs those that must
 * stay. `fd` is its /dev/fuse descriptor. Calls `wait` for as long as an unmount is under way.
 */
void mount_detach_all(dev_t device, int fd, mount_wait *wait, void *context);
/* Has the kernel read ahead by whole requests, or as little as it does by itself, if we may. */
void mount_set_read_ahead(dev_t device, bool is_wide);

struct mount_entry {
    unsigned id, parent_id;
    dev_t device;
    uid_t owner;         /* of a FUSE mount; otherwise 0 */
    unsigned long flags; /* those that each mount has for itself, such as MS_NOSUID */
    const char *root, *mount_point, *type, *source;
};

/* Visits the lines of a mountinfo file. An entry lasts until `visit` returns. */
int mount_table_each(int dir_fd, const char *path,
                     void (*visit)(void *context, const struct mount_entry *entry), void *context);

/* Bind mounts share the device, and either number is reused after an unmount. */
struct mount_numbers {
    unsigned id;
    dev_t device;
};

/* Whether the topmost mount on this canonical path is briskfs's. The caller frees `*source`. */
bool mount_table_find(const char *mount_point, struct mount_numbers *numbers, char **source);
/* Where a briskfs mount is now, after any move or rename above it. NULL if gone or covered. */
char *mount_table_locate(const struct mount_numbers *numbers);

/* A copy of this process's mount table. */
struct mount {
    unsigned id, parent_id;
    dev_t device;
    char *root; /* "/", or the directory that a bind mount shows */
    char *mountpoint, *type, *source;
    uid_t owner;
    unsigned long flags;
};

struct mount_table {
    struct mount *mounts; /* oldest first */
    size_t count, capacity;
};

int mount_table_read(struct mount_table *table);
void mount_table_clear(struct mount_table *table);

bool mount_is_briskfs(const struct mount *mount);
/* The mount through which an absolute path without links or dots is reached, or NULL. */
const struct mount *mount_holding(const struct mount_table *table, const char *path);
/* Where a path that `mount` holds is in its file system: "" for the root, else like "a/b". */
char *path_from_root(const struct mount *mount, const char *path);

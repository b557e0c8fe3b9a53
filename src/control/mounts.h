/* This process's mount table. Reading it never touches a mounted file system. */
#pragma once

#include "briskfs/util.h"

#include <sys/types.h>

struct mount {
    unsigned id, parent_id;
    dev_t device;
    char *root; /* "/", or the directory that a bind mount shows */
    char *mountpoint, *type, *source;
    uid_t owner;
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

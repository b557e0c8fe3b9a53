/* Keeps a copy of the mount table, and answers which mount a path leads into. */
#include "mounts.h"

#include "briskfs/mount.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

static void keep_entry(void *context, const struct mount_entry *entry)
{
    struct mount_table *table = context;

    if (table->count == table->capacity) {
        table->capacity = 2 * table->capacity + 64;
        table->mounts = xreallocarray(table->mounts, table->capacity, sizeof(*table->mounts));
    }
    table->mounts[table->count++] = (struct mount){
        .id = entry->id,
        .parent_id = entry->parent_id,
        .device = entry->device,
        .root = xstrdup(entry->root),
        .mountpoint = xstrdup(entry->mount_point),
        .type = xstrdup(entry->type),
        .source = xstrdup(entry->source),
        .owner = entry->owner,
    };
}

int mount_table_read(struct mount_table *table)
{
    *table = (struct mount_table){0};
    return mount_table_each(AT_FDCWD, "/proc/self/mountinfo", keep_entry, table);
}

void mount_table_clear(struct mount_table *table)
{
    for (size_t i = 0; i < table->count; i++) {
        free(table->mounts[i].root);
        free(table->mounts[i].mountpoint);
        free(table->mounts[i].type);
        free(table->mounts[i].source);
    }
    free(table->mounts);
    *table = (struct mount_table){0};
}

bool mount_is_briskfs(const struct mount *mount)
{
    return mount && strcmp(mount->type, MOUNT_TYPE) == 0;
}

/* What is mounted on the first `length` bytes of `path`, directly on top of `below`, if given. */
static const struct mount *mounted_on(const struct mount_table *table, const struct mount *below,
                                      const char *path, size_t length)
{
    for (size_t i = table->count; i-- > 0;) {
        const struct mount *mount = &table->mounts[i];

        if (mount != below && (!below || mount->parent_id == below->id) &&
            strncmp(mount->mountpoint, path, length) == 0 && mount->mountpoint[length] == '\0')
            return mount;
    }
    return NULL;
}

/* Descends as the kernel does, since the longest match may be hidden by a later mount above it. */
const struct mount *mount_holding(const struct mount_table *table, const char *path)
{
    const struct mount *holder = NULL, *above;

    for (size_t length = 1; path[length - 1]; length++) {
        if (length > 1 && path[length] != '/' && path[length] != '\0')
            continue;
        while ((above = mounted_on(table, holder, path, length)))
            holder = above;
    }
    return holder;
}

char *path_from_root(const struct mount *mount, const char *path)
{
    const char *root = mount->root + strspn(mount->root, "/");
    const char *rest = path + strlen(mount->mountpoint);

    rest += strspn(rest, "/");
    return xasprintf("%s%s%s", root, *root && *rest ? "/" : "", rest);
}

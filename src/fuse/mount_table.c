/* Reads mountinfo files, which is the one way to learn about a mount without entering it. */
#include "briskfs/mount.h"

#include <errno.h>
#include <fcntl.h>
#include <libmount.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *or_empty(const char *text)
{
    return text ? text : "";
}

static struct mount_entry entry_of(struct libmnt_fs *line)
{
    struct mount_entry entry = {
        .id = mnt_fs_get_id(line),
        .parent_id = mnt_fs_get_parent_id(line),
        .device = mnt_fs_get_devno(line),
        .root = or_empty(mnt_fs_get_root(line)),
        .mount_point = or_empty(mnt_fs_get_target(line)),
        .type = or_empty(mnt_fs_get_fstype(line)),
        .source = or_empty(mnt_fs_get_source(line)),
    };
    char *owner = NULL;

    mnt_optstr_get_flags(or_empty(mnt_fs_get_vfs_options(line)), &entry.flags,
                         mnt_get_builtin_optmap(MNT_LINUX_MAP));
    if (mnt_fs_get_option(line, "user_id", &owner, NULL) == 0 && owner)
        entry.owner = strtoul(owner, NULL, 10);
    return entry;
}

int mount_table_each(int dir_fd, const char *path,
                     void (*visit)(void *context, const struct mount_entry *entry), void *context)
{
    int fd = openat(dir_fd, path, O_RDONLY | O_CLOEXEC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "r");

    if (!file) {
        int error = -errno;
        if (fd >= 0)
            close(fd);
        return error;
    }

    struct libmnt_table *table = mnt_new_table();
    struct libmnt_iter *lines = mnt_new_iter(MNT_ITER_FORWARD);
    int error = table && lines ? mnt_table_parse_stream(table, file, path) : -ENOMEM;

    for (struct libmnt_fs *line; !error && mnt_table_next_fs(table, lines, &line) == 0;) {
        struct mount_entry entry = entry_of(line);
        visit(context, &entry);
    }
    mnt_free_iter(lines);
    mnt_unref_table(table);
    fclose(file);
    return error;
}

struct search {
    const char *mount_point;
    bool found;
    unsigned parent_id;
    struct mount_numbers numbers;
    char *source; /* NULL unless it is ours */
};

static void keep_topmost(void *context, const struct mount_entry *entry)
{
    struct search *search = context;

    /* Later lines are on top, unless a mount was moved or tucked under another. */
    if (strcmp(entry->mount_point, search->mount_point) != 0 ||
        (search->found && entry->id == search->parent_id))
        return;
    search->found = true;
    search->parent_id = entry->parent_id;
    search->numbers = (struct mount_numbers){entry->id, entry->device};
    free(search->source);
    search->source = strcmp(entry->type, MOUNT_TYPE) == 0 ? xstrdup(entry->source) : NULL;
}

bool mount_table_find(const char *mount_point, struct mount_numbers *numbers, char **source)
{
    struct search search = {.mount_point = mount_point};

    mount_table_each(AT_FDCWD, "/proc/self/mountinfo", keep_topmost, &search);
    *numbers = search.numbers;
    *source = search.source;
    return search.source != NULL;
}

struct trail {
    unsigned id;
    char *mount_point;
};

static void keep_mount_point(void *context, const struct mount_entry *entry)
{
    struct trail *trail = context;

    if (entry->id == trail->id && !trail->mount_point)
        trail->mount_point = xstrdup(entry->mount_point);
}

char *mount_table_locate(const struct mount_numbers *numbers)
{
    struct trail trail = {.id = numbers->id};
    struct mount_numbers topmost;
    AUTO_FREE char *source = NULL;

    mount_table_each(AT_FDCWD, "/proc/self/mountinfo", keep_mount_point, &trail);
    if (trail.mount_point && mount_table_find(trail.mount_point, &topmost, &source) &&
        topmost.device == numbers->device)
        return trail.mount_point;
    free(trail.mount_point);
    return NULL;
}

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
        .flags = entry->flags,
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

/* Parses mountinfo files, which is the one way to learn about a mount without entering it. */
#include "briskfs/mount.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

/* Cuts off the next field, and undoes the kernel's \ooo escapes in it. "" after the last. */
static const char *next_field(char **line)
{
    char *field = strsep(line, " \n"), *end = field;

    if (!field)
        return "";
    for (const char *from = field; *from; from++) {
        if (*from == '\\' && strspn(from + 1, "01234567") >= 3) {
            *end++ = (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0'));
            from += 3;
        } else {
            *end++ = *from;
        }
    }
    *end = '\0';
    return field;
}

static struct mount_entry parse_line(char *line)
{
    struct mount_entry entry;
    char *minor_text;

    entry.id = strtoul(next_field(&line), NULL, 10);
    entry.parent_id = strtoul(next_field(&line), NULL, 10);
    unsigned major_number = strtoul(next_field(&line), &minor_text, 10);
    entry.device = makedev(major_number, *minor_text ? strtoul(minor_text + 1, NULL, 10) : 0);
    entry.root = next_field(&line);
    entry.mount_point = next_field(&line);
    while (line && strcmp(next_field(&line), "-") != 0)
        continue;
    entry.type = next_field(&line);
    entry.source = next_field(&line);

    const char *owner = strstr(next_field(&line), ",user_id=");
    entry.owner = owner ? strtoul(strchr(owner, '=') + 1, NULL, 10) : 0;
    return entry;
}

int mount_table_each(int dir_fd, const char *path,
                     void (*visit)(void *context, const struct mount_entry *entry), void *context)
{
    int fd = openat(dir_fd, path, O_RDONLY | O_CLOEXEC);
    FILE *table = fd < 0 ? NULL : fdopen(fd, "r");
    AUTO_FREE char *line = NULL;
    size_t size = 0;

    if (!table) {
        int error = -errno;
        if (fd >= 0)
            close(fd);
        return error;
    }
    while (getline(&line, &size, table) > 0) {
        struct mount_entry entry = parse_line(line);
        visit(context, &entry);
    }
    fclose(table);
    return 0;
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

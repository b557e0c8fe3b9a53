/* Parses /proc/self/mountinfo, whose format is in proc(5). */
#include "mounts.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

/* The kernel writes a space, tab, newline or backslash as a backslash and three octal digits. */
static char *unescape(const char *field)
{
    char *text = xstrdup(field), *end = text;

    while (*field) {
        if (*field == '\\' && strspn(field + 1, "01234567") >= 3) {
            *end++ = (char)((field[1] - '0') << 6 | (field[2] - '0') << 3 | (field[3] - '0'));
            field += 4;
        } else {
            *end++ = *field++;
        }
    }
    *end = '\0';
    return text;
}

static bool parse_line(char *line, struct mount *mount)
{
    char *id = strsep(&line, " "), *parent_id = strsep(&line, " ");
    char *device_major = strsep(&line, ":"), *device_minor = strsep(&line, " ");
    char *root = strsep(&line, " "), *mountpoint = strsep(&line, " ");

    while (line && strcmp(strsep(&line, " "), "-") != 0)
        continue;

    char *type = strsep(&line, " "), *source = strsep(&line, " ");
    if (!root || !mountpoint || !type || !source || !line)
        return false;

    const char *owner = strstr(line, ",user_id=");
    *mount = (struct mount){
        .id = strtoul(id, NULL, 10),
        .parent_id = strtoul(parent_id, NULL, 10),
        .device = makedev(strtoul(device_major, NULL, 10), strtoul(device_minor, NULL, 10)),
        .root = unescape(root),
        .mountpoint = unescape(mountpoint),
        .type = unescape(type),
        .source = unescape(source),
        .owner = owner ? strtoul(owner + strlen(",user_id="), NULL, 10) : 0,
    };
    return true;
}

int mount_table_read(struct mount_table *table)
{
    FILE *file = fopen("/proc/self/mountinfo", "re");
    char *line = NULL;
    size_t line_size = 0, capacity = 0;

    *table = (struct mount_table){0};
    if (!file)
        return -errno;
    while (getline(&line, &line_size, file) > 0) {
        if (table->count == capacity) {
            capacity = 2 * capacity + 64;
            table->mounts = xreallocarray(table->mounts, capacity, sizeof(*table->mounts));
        }
        if (parse_line(line, &table->mounts[table->count]))
            table->count++;
    }
    free(line);
    fclose(file);
    return 0;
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
    return mount && strcmp(mount->type, "fuse.briskfs") == 0;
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

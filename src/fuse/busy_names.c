/*
 * Dropping an entry from the kernel's cache breaks getcwd(3) below it, and detaches what is mounted
 * there. This finds the entries to spare, from links and tables that /proc makes up without
 * calling into any file system.
 */
#include "busy_names.h"

#include "briskfs/mount.h"
#include "briskfs/table.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static uint32_t bit_of(const char *name, size_t length)
{
    return table_hash(name, length) % BUSY_NAME_BITS;
}

bool busy_names_contain(const struct frontend_busy_names *names, const char *name)
{
    uint32_t bit = bit_of(name, strlen(name));

    return names->bits[bit / 8] & 1 << bit % 8;
}

static void add_path(struct frontend_busy_names *names, const char *path)
{
    while (*(path += strspn(path, "/"))) {
        size_t length = strcspn(path, "/");
        uint32_t bit = bit_of(path, length);

        names->bits[bit / 8] |= 1 << bit % 8;
        path += length;
    }
}

static void add_mount(void *names, const struct mount_entry *entry)
{
    add_path(names, entry->root);
    add_path(names, entry->mount_point);
}

static void read_link(int proc_fd, const char *process, const char *link, char *target, size_t size)
{
    char path[NAME_MAX + 16];

    snprintf(path, sizeof(path), "%s/%s", process, link);
    ssize_t length = readlinkat(proc_fd, path, target, size - 1);
    target[length > 0 ? length : 0] = '\0';
}

/* Most processes share a few mount namespaces, each of which is read once. */
struct seen_namespaces {
    uint64_t hashes[256];
    size_t count;
};

static bool is_new_namespace(struct seen_namespaces *seen, const char *name)
{
    uint64_t hash = stable_hash(name, strlen(name));

    for (size_t i = 0; i < seen->count; i++)
        if (seen->hashes[i] == hash)
            return false;
    if (seen->count < ARRAY_SIZE(seen->hashes))
        seen->hashes[seen->count++] = hash;
    return true;
}

static void add_process(struct frontend_busy_names *names, int proc_fd, const char *process,
                        struct seen_namespaces *seen)
{
    char text[PATH_MAX];

    read_link(proc_fd, process, "cwd", text, sizeof(text));
    add_path(names, text);
    read_link(proc_fd, process, "root", text, sizeof(text));
    add_path(names, text);
    read_link(proc_fd, process, "ns/mnt", text, sizeof(text));
    if (text[0] && is_new_namespace(seen, text)) {
        snprintf(text, sizeof(text), "%s/mountinfo", process);
        mount_table_each(proc_fd, text, add_mount, names);
    }
}

bool busy_names_scan(struct frontend_busy_names *names, int proc_fd)
{
    int fd = openat(proc_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *processes = fd < 0 ? NULL : fdopendir(fd);
    struct seen_namespaces seen = {0};

    if (!processes) {
        if (fd >= 0)
            close(fd);
        return false;
    }
    memset(names, 0, sizeof(*names));
    add_process(names, proc_fd, "self", &seen);
    for (const struct dirent *entry; (entry = readdir(processes));)
        if (entry->d_name[0] >= '1' && entry->d_name[0] <= '9')
            add_process(names, proc_fd, entry->d_name, &seen);
    closedir(processes);
    return true;
}

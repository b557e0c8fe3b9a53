/*
 * Resolves paths a name at a time. Whatever may wait for a daemon runs in a child process with a
 * deadline, because a call that a hung daemon has accepted cannot even be killed.
 */
#include "locate.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/wait.h>
#include <unistd.h>

#define LINKS_MAX 40
#define PATIENCE_MS 3000

struct path_walk {
    const struct mount_table *table;
    const char *start;
    enum control_depth depth;
};

/* What a child hands back. */
struct outcome {
    int error;
    char path[PATH_MAX];
};

static void go_up(char *path)
{
    char *slash = strrchr(path, '/');

    if (slash)
        slash[slash == path] = '\0';
}

/* Looking into an automount would mount it, and wait for its server. */
static bool may_look_into(const struct path_walk *walk, const struct mount *mount)
{
    if (mount && strcmp(mount->type, "autofs") == 0)
        return false;
    return walk->depth == TO_FILE || !mount_is_briskfs(mount);
}

static int resolve(const void *context, char *resolved)
{
    const struct path_walk *walk = context;
    AUTO_FREE char *pending = xstrdup(walk->start);
    char *rest = pending, target[PATH_MAX];
    unsigned links = 0;

    memcpy(resolved, "/", 2);
    for (const char *name; (name = strsep(&rest, "/"));) {
        if (strcmp(name, "..") == 0)
            go_up(resolved);
        if (!*name || strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
            continue;

        const struct mount *holder = mount_holding(walk->table, resolved);
        size_t length = strlen(resolved);
        if (length + strlen(name) + 2 > PATH_MAX)
            return mount_is_briskfs(holder) ? 0 : -ENAMETOOLONG;
        stpcpy(stpcpy(resolved + length, length > 1 ? "/" : ""), name);
        if (!may_look_into(walk, holder))
            continue;

        ssize_t size = readlink(resolved, target, sizeof(target) - 1);
        if (size < 0 && errno == EINVAL)
            continue;
        go_up(resolved);
        if (size < 0)
            return mount_is_briskfs(holder) ? 0 : -errno;
        if (++links > LINKS_MAX)
            return -ELOOP;
        if (target[0] == '/')
            resolved[1] = '\0';
        rest = xasprintf("%.*s/%s", (int)size, target, rest ? rest : "");
        free(pending);
        pending = rest;
    }
    return 0;
}

/* The job's result, or -ETIME. */
static int run_in_child(int (*job)(const void *context, char *path), const void *context,
                        char *path)
{
    struct outcome outcome = {0};
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) < 0)
        return -errno;

    pid_t child = fork();
    if (child == 0) {
        /* If it gets stuck, it must not keep the reader of our output waiting. */
        close(STDOUT_FILENO);
        close(STDERR_FILENO);
        outcome.error = job(context, outcome.path);
        _exit(write(ends[1], &outcome, sizeof(outcome)) != sizeof(outcome));
    }
    close(ends[1]);

    struct pollfd answer = {.fd = ends[0], .events = POLLIN};
    if (child > 0 && poll(&answer, 1, PATIENCE_MS) > 0 && waitpid(child, NULL, 0) == child &&
        read(ends[0], &outcome, sizeof(outcome)) == sizeof(outcome)) {
        memcpy(path, outcome.path, PATH_MAX);
    } else {
        /* Until it has gone, its call keeps the mount busy. */
        if (child > 0 && waitpid(child, NULL, WNOHANG) == 0 && kill(child, SIGKILL) == 0)
            poll(&answer, 1, PATIENCE_MS);
        outcome.error = -ETIME;
    }
    close(ends[0]);
    return outcome.error;
}

static char *make_absolute(const char *path)
{
    if (path[0] == '/')
        return xstrdup(path);

    AUTO_FREE char *directory = getcwd(NULL, 0);
    return directory ? xasprintf("%s/%s", directory, path) : NULL;
}

int locate(const struct mount_table *table, const char *path, enum control_depth depth,
           struct control_place *place)
{
    AUTO_FREE char *absolute = make_absolute(path);
    struct path_walk walk = {table, absolute, TO_MOUNT};
    char resolved[PATH_MAX];

    *place = (struct control_place){0};
    if (!absolute || !*path)
        return -ENOENT;

    int error = resolve(&walk, resolved);
    if (depth == TO_FILE) {
        walk.depth = TO_FILE;

        int deep_error = run_in_child(resolve, &walk, resolved);
        place->widened = deep_error == -ETIME;
        error = place->widened ? error : deep_error;
    }
    if (error)
        return error;

    const struct mount *mount = mount_holding(table, resolved);
    place->mount = mount_is_briskfs(mount) ? mount : NULL;
    place->path = xstrdup(place->widened && place->mount ? mount->mountpoint : resolved);
    return 0;
}

static int ask_kernel(const void *mountpoint, char *unused)
{
    struct statfs ignored;

    *unused = '\0';
    return statfs(mountpoint, &ignored) < 0 ? -errno : 0;
}

bool mount_is_disconnected(const struct mount *mount)
{
    char unused[PATH_MAX];

    return run_in_child(ask_kernel, mount->mountpoint, unused) == -ENOTCONN;
}

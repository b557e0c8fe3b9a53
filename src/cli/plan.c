/* Checks a mount before it is tried. A mount that is already there may be dead, or may hang. */
#include "plan.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

/* A dead mount fails at once, so one that takes this long has a daemon. */
#define PROBE_MILLISECONDS 3000

void plan_add_options(char **list, const char *more)
{
    char *joined = *list ? xasprintf("%s,%s", *list, more) : xstrdup(more);

    free(*list);
    *list = joined;
}

int plan_parse(struct cli_plan *plan, const char *source, const char *options,
               struct log_complaint *complaint)
{
    int error = source_parse(source, &plan->source, complaint);

    plan->shown_source = xstrdup(source);
    return error ? error
                 : options_parse(options ? options : "", &plan->source, &plan->options, complaint);
}

/* Like realpath(3), but it asks nothing of a file system that is mounted on the path itself. */
static char *canonical_path(const char *path)
{
    int fd = open(path, O_PATH | O_CLOEXEC);
    char target[PATH_MAX];

    if (fd < 0)
        return NULL;

    AUTO_FREE char *link = xasprintf("/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, target, sizeof(target));
    close(fd);
    return length > 0 ? xasprintf("%.*s", (int)length, target) : NULL;
}

/* In a child, because a daemon whose server is down would keep it waiting. */
static bool is_dead(const char *mount_point)
{
    bool dead = false;
    int verdict[2];

    if (pipe2(verdict, O_CLOEXEC) < 0)
        return false;

    pid_t child = fork();
    if (child == 0) {
        struct statfs ignored;

        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
            close(fd);
        dead = statfs(mount_point, &ignored) < 0 && (errno == ENOTCONN || errno == ECONNABORTED);
        _exit(write(verdict[1], &dead, sizeof(dead)) < 0);
    }
    close(verdict[1]);
    if (child > 0) {
        struct pollfd answer = {.fd = verdict[0], .events = POLLIN};
        bool answered =
            poll(&answer, 1, PROBE_MILLISECONDS) > 0 && read(verdict[0], &dead, sizeof(dead)) > 0;

        if (!answered)
            kill(child, SIGKILL);
        waitpid(child, NULL, answered ? 0 : WNOHANG);
    }
    close(verdict[0]);
    return dead;
}

/* The source of the dead mount that is on top there, or NULL. */
static char *find_dead_mount(const char *mount_point)
{
    char *source = NULL;
    struct mount_numbers numbers;

    if (mount_table_find(mount_point, &numbers, &source) && is_dead(mount_point))
        return source;
    free(source);
    return NULL;
}

int plan_clear_dead_mounts(const struct cli_plan *plan, struct log_complaint *complaint)
{
    for (;;) {
        AUTO_FREE char *source = find_dead_mount(plan->mount_point);

        if (!source)
            return 0;

        int error = mount_detach(plan->mount_point, complaint);
        if (error)
            return error;
        log_notice("cleared the dead mount of %s from %s", source, plan->mount_point);
    }
}

static int complain_of_directory(const char *role, const char *path, int error,
                                 struct log_complaint *complaint)
{
    const char *remedy = "check the path";

    if (error == ENOENT)
        remedy = "create it, or check the path";
    else if (error == ENOTDIR)
        remedy = "name a directory";
    else if (error == EACCES)
        remedy = "check the permissions along the path";
    else if (error == ENOTCONN)
        remedy = "clear the dead mount there with 'umount -l'";
    return complain(complaint, -error, "cannot use %s %.200s: %s; %s", role, path, strerror(error),
                    remedy);
}

static void note_owner(void *context, const struct mount_entry *entry)
{
    struct mount_entry *wanted = context;

    if (entry->device == wanted->device)
        wanted->owner = entry->owner;
}

static int complain_of_occupant(const struct cli_plan *plan, const char *source, dev_t device,
                                struct log_complaint *complaint)
{
    struct mount_entry occupant = {.device = device};

    mount_table_each(AT_FDCWD, "/proc/self/mountinfo", note_owner, &occupant);
    /* Another user's mount does not serve this one, who cannot even tell whether it is dead. */
    if (occupant.owner != 0 && occupant.owner != getuid())
        return complain(complaint, -EBUSY, "user %u has mounted %.200s on %.200s; unmount it first",
                        occupant.owner, source, plan->mount_point);
    return complain(complaint, strcmp(source, plan->shown_source) == 0 ? -EALREADY : -EBUSY,
                    "%.200s is already mounted on %.200s; unmount it first", source,
                    plan->mount_point);
}

static int check_vacant(const struct cli_plan *plan, struct log_complaint *complaint)
{
    AUTO_FREE char *mounted = NULL;
    struct stat status;
    struct mount_numbers numbers;

    if (mount_table_find(plan->mount_point, &numbers, &mounted))
        return complain_of_occupant(plan, mounted, numbers.device, complaint);
    if (stat(plan->mount_point, &status) < 0)
        return complain_of_directory("mount point", plan->mount_point, errno, complaint);
    if (!S_ISDIR(status.st_mode))
        return complain_of_directory("mount point", plan->mount_point, ENOTDIR, complaint);
    return 0;
}

/* A live mount on the mount point may be what hides the source, as with d/sub on d. */
static int complain_of_missing_source(struct cli_plan *plan, struct log_complaint *complaint)
{
    AUTO_FREE char *mounted = NULL;
    struct mount_numbers numbers;

    if (!mount_table_find(plan->mount_point, &numbers, &mounted) || is_dead(plan->mount_point))
        return complain_of_directory("source", plan->source.path, ENOENT, complaint);
    for (char *last; (last = strrchr(plan->shown_source, '/')) && last[1] == '\0';)
        *last = '\0';
    return complain_of_occupant(plan, mounted, numbers.device, complaint);
}

static int prepare_local(struct cli_plan *plan, struct log_complaint *complaint)
{
    /* The source may lie under the dead mount, so only its plain absence can be told first. */
    AUTO_FREE char *seen = canonical_path(plan->source.path);
    if (!seen && errno == ENOENT)
        return complain_of_missing_source(plan, complaint);

    int error = plan_clear_dead_mounts(plan, complaint);
    if (error)
        return error;

    char *path = canonical_path(plan->source.path);
    if (!path)
        return complain_of_directory("source", plan->source.path, errno, complaint);
    free(plan->source.path);
    free(plan->shown_source);
    plan->source.path = path;
    plan->shown_source = xstrdup(path);
    plan->options.nfs.export_path = NULL;
    return check_vacant(plan, complaint);
}

int plan_prepare(struct cli_plan *plan, const char *mount_point, struct log_complaint *complaint)
{
    if (access("/proc/self/mountinfo", R_OK) < 0)
        return complain(complaint, -errno, "cannot read the mount table: %s; mount /proc",
                        strerror(errno));
    plan->mount_point = canonical_path(mount_point);
    if (!plan->mount_point)
        return complain_of_directory("mount point", mount_point, errno, complaint);

    if (!plan->source.host)
        return prepare_local(plan, complaint);

    AUTO_FREE char *dead = find_dead_mount(plan->mount_point);
    return dead ? 0 : check_vacant(plan, complaint);
}

void plan_free(struct cli_plan *plan)
{
    source_free(&plan->source);
    free(plan->mount_point);
    free(plan->shown_source);
}

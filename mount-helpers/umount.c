/*
 * umount.fuse.briskfs. Neither umount(8) nor systemd waits for a FUSE daemon, so at shutdown the
 * network would go down under its pending deletes and creations. This waits for them, unmounts, and
 * waits for the daemon to exit. Every wait ends, and none of them decides whether it unmounts.
 */
#include "locate.h"
#include "waiting.h"

#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* These stay well inside the 90 seconds that systemd allows. */
#define STALL_LIMIT (20 * SECOND)
#define LAZY_STALL_LIMIT (2 * SECOND)
#define EXIT_LIMIT (10 * SECOND)

/* As in mount(8). */
enum {
    EXIT_USAGE = 1,
    EXIT_SYSTEM_ERROR = 2,
    EXIT_UNMOUNT_FAILED = 32
};

struct unmount {
    const char *directory, *namespace;
    bool force, lazy, no_mtab, read_only, verbose;
};

static const char usage[] =
    "Usage: umount.fuse.briskfs DIRECTORY [-flnrv] [-N NAMESPACE] [-t TYPE]\n"
    "Finishes a briskfs mount's pending changes and unmounts it.\n"
    "Run by umount(8), whose flags it takes.\n";

static bool parse_arguments(struct unmount *unmount, int argc, char **argv)
{
    static const struct option options[] = {
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},
        {0},
    };

    for (int option; (option = getopt_long(argc, argv, "flnrvN:t:hV", options, NULL)) != -1;) {
        if (option == '?')
            return false;
        if (option == 'h' || option == 'V') {
            fputs(option == 'h' ? usage : "umount.fuse.briskfs " BRISKFS_VERSION "\n", stdout);
            exit(EXIT_SUCCESS);
        }
        if (option == 'N')
            unmount->namespace = optarg;
        unmount->force |= option == 'f';
        unmount->lazy |= option == 'l';
        unmount->no_mtab |= option == 'n';
        unmount->read_only |= option == 'r';
        unmount->verbose |= option == 'v';
    }
    unmount->directory = argv[optind];
    return argc - optind == 1;
}

static int enter_namespace(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0)
        return -errno;

    int error = setns(fd, CLONE_NEWNS) < 0 ? -errno : 0;
    close(fd);
    return error;
}

static int finish_backlog(const struct unmount *unmount, const struct mount *mount)
{
    struct control_errand errand = {
        .mount = mount,
        .command = "sync",
        .path = "",
        .deadline = NO_LIMIT,
        .stall_limit = unmount->lazy ? LAZY_STALL_LIMIT : STALL_LIMIT,
        .show_progress = isatty(STDERR_FILENO),
        .failed = print_failure,
    };
    int error = run_errand(&errand);

    if (error == -ETIMEDOUT) {
        AUTO_FREE char *left = describe_pending(&errand.pending);

        print_error("%s: no answer, with %s; the daemon keeps trying", mount->mountpoint, left);
    }
    return error;
}

static int run(char **command)
{
    pid_t child;
    int status, error = posix_spawnp(&child, command[0], NULL, NULL, command, environ);

    if (error) {
        print_error("cannot run %s: %s; install it", command[0], strerror(error));
        return EXIT_SYSTEM_ERROR;
    }
    bool exited = waitpid(child, &status, 0) == child && WIFEXITED(status);
    return exited && WEXITSTATUS(status) == 0 ? EXIT_SUCCESS : EXIT_UNMOUNT_FAILED;
}

static int detach(const struct unmount *unmount, const struct mount *mount)
{
    if (geteuid() != 0)
        return run(
            (char *[]){"fusermount3", unmount->lazy ? "-uz" : "-u", "--", mount->mountpoint, NULL});

    /* -i keeps umount from calling us again, and -c from touching the mount. */
    AUTO_FREE char *flags = xasprintf("-ic%s%s%s%s%s", unmount->force ? "f" : "",
                                      unmount->lazy ? "l" : "", unmount->no_mtab ? "n" : "",
                                      unmount->read_only ? "r" : "", unmount->verbose ? "v" : "");
    return run((char *[]){"/bin/umount", flags, "--", mount->mountpoint, NULL});
}

/* The daemon still has files to close. It stays if it is mounted elsewhere, or lazily in use. */
static void wait_for_exit(struct control_connection *connection)
{
    uint64_t deadline = monotonic_now() + EXIT_LIMIT;
    AUTO_PUT json_object *request = new_request("watch");

    connection_ask(connection, request);
    for (;;) {
        AUTO_PUT json_object *reply = NULL;

        if (connection_receive(connection, deadline, &reply) < 0 ||
            get_flag(get_member(reply, "progress", json_type_object), "mounted"))
            return;
    }
}

static int finish_and_detach(struct unmount *unmount, const struct mount *mount)
{
    struct control_connection *connection = NULL;
    int error = unmount->force ? -ECANCELED : finish_backlog(unmount, mount);

    /* Descriptors on a dead mount are useless, and must not keep it from being restarted. */
    if (error == -ESRCH && !unmount->lazy && mount_is_disconnected(mount))
        unmount->lazy = true;
    if (!error)
        connection_open(mount, monotonic_now() + ANSWER_LIMIT, &connection);

    int status = detach(unmount, mount);
    if (status == EXIT_SUCCESS && connection)
        wait_for_exit(connection);
    connection_close(connection);
    return status;
}

int main(int argc, char **argv)
{
    struct unmount unmount = {0};
    struct mount_table table;
    struct control_place place = {0};
    int error, status = EXIT_UNMOUNT_FAILED;

    if (!parse_arguments(&unmount, argc, argv)) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    if (unmount.namespace && (error = enter_namespace(unmount.namespace))) {
        print_error("cannot enter the namespace %s: %s", unmount.namespace, strerror(-error));
        return EXIT_SYSTEM_ERROR;
    }
    error = mount_table_read(&table);
    if (!error)
        error = locate(&table, unmount.directory, TO_MOUNT, &place);
    if (place.mount && strcmp(place.mount->mountpoint, place.path) == 0)
        status = finish_and_detach(&unmount, place.mount);
    else
        print_error("%s: %s; 'briskctl status' lists the mounts", unmount.directory,
                    error ? strerror(-error) : "not a briskfs mount point");
    free(place.path);
    mount_table_clear(&table);
    return status;
}

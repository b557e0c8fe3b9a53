/*
 * The daemon checks the options, then the kernel changes the flags, and then the daemon takes the
 * options up. Only the first two can refuse, so a remount is done whole or not at all.
 *
 * Any user can run a daemon, so the flags that go to the kernel never come from it, and the mount
 * is pinned before it is asked: its user could turn the path into a link to another meanwhile.
 */
#include "remount.h"

#include "options.h"
#include "waiting.h"

#include <errno.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

/* A user's daemon must not keep root waiting for ever. */
#define USERS_DRAIN_LIMIT (60 * SECOND)

static int complain_of_daemon(const struct mount *mount, int error, struct log_complaint *complaint)
{
    return complain(complaint, -EIO, "cannot remount %s: %s", mount->mountpoint,
                    explain_error(error));
}

static int tell_daemon(const struct mount *mount, const char *options, bool only_check,
                       struct log_complaint *complaint)
{
    uint64_t deadline = monotonic_now() + ANSWER_LIMIT;
    AUTO_PUT json_object *request = new_request("remount"), *reply = NULL;
    struct control_connection *connection;
    int error = connection_open(mount, deadline, &connection);

    if (error)
        return complain_of_daemon(mount, error, complaint);
    add_name(request, "options", options);
    add_flag(request, "check", only_check);
    connection_ask(connection, request);
    error = connection_receive(connection, deadline, &reply);
    connection_close(connection);

    AUTO_FREE char *refusal = get_name(reply, "complaint");
    if (refusal)
        return complain(complaint, -EINVAL, "%s", refusal);
    error = error ? error : error_in_reply(reply);
    return error ? complain_of_daemon(mount, error, complaint) : 0;
}

static int drain(const struct mount *mount, struct log_complaint *complaint)
{
    struct control_errand errand = {
        .mount = mount,
        .command = "drain",
        .path = "",
        .deadline = mount->owner == 0 ? NO_LIMIT : monotonic_now() + USERS_DRAIN_LIMIT,
        .stall_limit = NO_LIMIT,
        .show_progress = isatty(STDERR_FILENO),
        .failed = print_failure,
    };
    int error = run_errand(&errand);

    return error ? complain_of_daemon(mount, error, complaint) : 0;
}

static int change(const struct mount *mount, int pin, const char *given, bool only_check,
                  struct log_complaint *complaint)
{
    /* mount(8) passes on neither word, so the lack of `nosuid` or `nodev` asks for nothing. */
    AUTO_FREE char *text = xasprintf("%s,%s,%s", mount->flags & MS_NOSUID ? "" : "suid",
                                     mount->flags & MS_NODEV ? "" : "dev", given);
    struct cli_options options;
    int error = tell_daemon(mount, text, true, complaint);

    if (error || only_check)
        return error;
    options_read(text, &options);

    struct mount_config config = {.mount_point = mount->mountpoint,
                                  .flags = options.mount_flags,
                                  .labels = options.labels[0] ? options.labels : NULL};
    bool is_read_only = options.mount_flags & MS_RDONLY;
    if ((is_read_only && (error = drain(mount, complaint))) ||
        (error = mount_change(pin, &config, complaint)) ||
        (error = tell_daemon(mount, text, false, complaint)))
        return error;
    /* Changes may have been answered up to the moment at which the kernel stopped them. */
    return is_read_only ? drain(mount, complaint) : 0;
}

/* mount(8) gives a canonical path, so one that has led elsewhere has been tampered with. */
static const struct mount *find_ours(const struct mount_table *table, unsigned id, const char *path)
{
    for (size_t i = 0; i < table->count; i++) {
        const struct mount *mount = &table->mounts[i];

        if (mount->id == id && mount_is_briskfs(mount) && strcmp(mount->mountpoint, path) == 0)
            return mount;
    }
    return NULL;
}

int remount_run(const char *mount_point, const char *options, bool only_check,
                struct log_complaint *complaint)
{
    struct mount_table table = {0};
    unsigned id = 0;
    int pin = mount_pin(mount_point, &id);
    int error = pin < 0 ? pin : mount_table_read(&table);
    const struct mount *mount = find_ours(&table, id, mount_point);

    if (mount)
        error = change(mount, pin, options, only_check, complaint);
    else
        error = complain(complaint, -ENOENT, "cannot remount %s: %s; name a mount as findmnt does",
                         mount_point, error ? strerror(-error) : "not a briskfs mount point");
    if (pin >= 0)
        close(pin);
    mount_table_clear(&table);
    return error;
}

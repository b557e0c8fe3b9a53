/* What briskctl and the umount helper share: waiting for a daemon, and telling what went wrong. */
#include "waiting.h"

#include "briskfs/log.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define CLEAR_LINE "\r\033[K"

void print_error(const char *format, ...)
{
    va_list arguments;
    char message[2 * PATH_MAX];

    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);

    AUTO_FREE char *line = escape_bytes(message);
    fprintf(stderr, "%s: %s\n", program_invocation_short_name, line);
}

const char *explain_error(int error)
{
    switch (-error) {
    case EACCES:
        return "its daemon answers only root and the user who mounted it";
    case ESRCH:
        return "its daemon is dead, or its socket is out of reach from here; if dead, mount it "
               "again";
    case ETIMEDOUT:
        return "timed out; the daemon carries on, see 'briskctl status'";
    case ECONNRESET:
        return "its daemon hung up before it had answered; see the system log";
    case EOPNOTSUPP:
        return "its daemon is too old for this command; unmount and mount it again";
    case EBUSY:
        return "too many commands for its daemon; try again later";
    case EAGAIN:
        return "only root may refresh this often; try again in 10 seconds";
    case EPROTO:
        return "its daemon's answer makes no sense; unmount and mount it again";
    default:
        return strerror(-error);
    }
}

char *format_size(double bytes)
{
    static const char *const units[] = {"KiB", "MiB", "GiB"};
    double size = bytes / 1024;
    size_t unit = 0;

    for (; size >= 1024 && unit + 1 < ARRAY_SIZE(units); unit++)
        size /= 1024;
    return xasprintf("%.1f %s", size, units[unit]);
}

char *describe_pending(const struct control_pending *pending)
{
    if (pending->creations == 0)
        return xasprintf("%" PRIu64 " deletes pending", pending->deletes);

    AUTO_FREE char *data = format_size((double)pending->creation_bytes);
    AUTO_FREE char *creations = xasprintf("%" PRIu64 " creations (%s)", pending->creations, data);
    if (pending->deletes == 0)
        return xasprintf("%s pending", creations);
    return xasprintf("%s and %" PRIu64 " deletes pending", creations, pending->deletes);
}

static char *failed_path(const struct mount *mount, json_object *failure)
{
    AUTO_FREE char *name = get_name(failure, "path");
    AUTO_FREE char *path = xasprintf("/%s", name ? name + strspn(name, "/") : "");
    size_t hidden = strcmp(mount->root, "/") == 0 ? 0 : strlen(mount->root);

    /* A bind mount shows only a part of the file system. */
    if (strncmp(path, mount->root, hidden) != 0 || path[hidden] != '/')
        return xasprintf("%s%s", mount->source, path);
    return xasprintf("%s%s", mount->mountpoint, path + hidden);
}

char *describe_failed_path(const struct mount *mount, json_object *failure)
{
    AUTO_FREE char *path = failed_path(mount, failure);

    return escape_bytes(path);
}

static bool has_action(json_object *failure, const char *action)
{
    return strcmp(get_text(failure, "action"), action) == 0;
}

static const char *verb_of(json_object *failure)
{
    if (has_action(failure, "change"))
        return "set the mode or times of";
    if (has_action(failure, "create"))
        return "create";
    return has_action(failure, "write") ? "write" : "remove";
}

static void print_failure_line(struct control_errand *errand, json_object *failure,
                               const char *remark)
{
    AUTO_FREE char *path = describe_failed_path(errand->mount, failure);

    fprintf(stderr, "%s: could not %s %s: %s%s\n", program_invocation_short_name, verb_of(failure),
            path, strerror(-error_in_reply(failure)), remark);
}

void print_failure(struct control_errand *errand, json_object *failure)
{
    print_failure_line(errand, failure, "");
}

void print_earlier_failure(struct control_errand *errand, json_object *failure)
{
    print_failure_line(errand, failure, " (an earlier sync has reported this)");
}

static struct control_pending pending_in(json_object *progress)
{
    return (struct control_pending){
        .deletes = get_count(progress, "backlog"),
        .creations = get_count(progress, "creations_pending"),
        .creation_bytes = get_count(progress, "creation_bytes_pending"),
    };
}

static void print_progress(json_object *progress)
{
    struct control_pending pending = pending_in(progress);
    AUTO_FREE char *left = describe_pending(&pending);
    /* The rate is that of deletes. */
    AUTO_FREE char *rate = xasprintf(", %" PRIu64 " a second", get_count(progress, "per_second"));

    fprintf(stderr, "%s%s%s", left, pending.creations > 0 ? "" : rate,
            get_flag(progress, "reachable") ? "" : "; the server is not answering");
}

/* Moves while work gets done. One creation can outlast any limit, so its bytes count too. */
static uint64_t work_done(json_object *progress)
{
    bool is_creating = get_count(progress, "creations_pending") > 0;

    return get_count(progress, "finished") + get_count(progress, "creations_finished") +
           (is_creating ? get_count(progress, "bytes_written") : 0);
}

static int follow(struct control_errand *errand, struct control_connection *connection)
{
    uint64_t moved = monotonic_now(), finished = 0;

    for (bool line_shown = false;;) {
        AUTO_PUT json_object *reply = NULL;
        uint64_t deadline = min_u64(errand->deadline, moved + errand->stall_limit);
        int error = connection_receive(connection, deadline, &reply);
        json_object *progress = get_member(reply, "progress", json_type_object);
        json_object *failure = get_member(reply, "failure", json_type_object);
        json_object *earlier = get_member(reply, "earlier_failure", json_type_object);

        if (line_shown)
            fputs(CLEAR_LINE, stderr);
        line_shown = progress && errand->show_progress;
        if (error)
            return error;
        if (line_shown)
            print_progress(progress);
        if (progress) {
            errand->pending = pending_in(progress);
            if (work_done(progress) != finished)
                moved = monotonic_now();
            finished = work_done(progress);
        }
        if (failure) {
            errand->failures++;
            errand->creation_failed |=
                has_action(failure, "create") || has_action(failure, "change");
            errand->failed(errand, failure);
        }
        if (earlier && errand->recalled)
            errand->recalled(errand, earlier);
        if (get_flag(reply, "done")) {
            errand->failures = max_u64(errand->failures, get_count(reply, "failures"));
            return errand->failures ? 0 : error_in_reply(reply);
        }
    }
}

int run_errand(struct control_errand *errand)
{
    struct control_connection *connection;
    uint64_t deadline = min_u64(errand->deadline, monotonic_now() + ANSWER_LIMIT);
    int error = connection_open(errand->mount, deadline, &connection);

    if (error)
        return error;

    AUTO_PUT json_object *request = new_request(errand->command);
    add_name(request, "path", errand->path);
    connection_ask(connection, request);
    error = follow(errand, connection);
    connection_close(connection);
    return error;
}

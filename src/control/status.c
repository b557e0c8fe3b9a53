/* briskctl status. A daemon of another version may leave out any field, or add some. */
#include "status.h"

#include "briskfs/log.h"
#include "waiting.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define FAILURES_SHOWN 10

static const char *const state_names[] = {
    [STATE_OK] = "ok",         [STATE_SERVER_DOWN] = "server-down",
    [STATE_DEAD] = "dead",     [STATE_FAILED_DELETES] = "failed-deletes",
    [STATE_DENIED] = "denied", [STATE_UNRESPONSIVE] = "unresponsive",
};

static json_object *group(const struct control_status *status, const char *name)
{
    return get_member(status->report, name, json_type_object);
}

static enum control_mount_state judge(const struct control_status *status)
{
    if (status->error == -EACCES)
        return STATE_DENIED;
    if (status->error)
        return status->error == -ESRCH ? STATE_DEAD : STATE_UNRESPONSIVE;
    if (!get_flag(group(status, "server"), "reachable"))
        return STATE_SERVER_DOWN;
    return get_count(group(status, "deletes"), "unreported_failures") ? STATE_FAILED_DELETES
                                                                      : STATE_OK;
}

void fetch_statuses(struct control_status *statuses, size_t count, uint64_t limit)
{
    AUTO_FREE struct control_connection **connections = xzalloc(count * sizeof(*connections));
    uint64_t deadline = monotonic_now() + limit;
    AUTO_PUT json_object *request = new_request("status");

    add_count(request, "probe_ms", limit / 2 / MILLISECOND);
    for (size_t i = 0; i < count; i++) {
        statuses[i].error = connection_open(statuses[i].mount, deadline, &connections[i]);
        if (connections[i])
            connection_ask(connections[i], request);
    }
    for (size_t i = 0; i < count; i++) {
        deadline = max_u64(deadline, monotonic_now() + ANSWER_GRACE);
        if (connections[i])
            statuses[i].error =
                connection_receive_report(connections[i], deadline, &statuses[i].report);
        connection_close(connections[i]);
        statuses[i].state = judge(&statuses[i]);
    }
}

bool is_serving(const struct control_status *status)
{
    return status->state == STATE_OK || status->state == STATE_FAILED_DELETES;
}

/* What the mount table says is not the daemon's to override. */
static bool is_ours(json_object *entry, const char *key)
{
    return json_object_object_get_ex(entry, key, NULL) || strcmp(key, "mountpoint_hex") == 0 ||
           strcmp(key, "source_hex") == 0;
}

static json_object *status_as_json(const struct control_status *status)
{
    json_object *entry = json_object_new_object();

    add_name(entry, "mountpoint", status->mount->mountpoint);
    add_name(entry, "source", status->mount->source);
    add_count(entry, "owner_uid", status->mount->owner);
    add_text(entry, "state", state_names[status->state]);
    add_flag(entry, "healthy", status->state == STATE_OK);
    if (status->state != STATE_DENIED)
        add_flag(entry, "serving", is_serving(status));
    if (!status->report)
        return entry;

    json_object_iter member;
    json_object_object_foreachC(status->report, member)
    {
        if (!is_ours(entry, member.key))
            json_object_object_add(entry, member.key, json_object_get(member.val));
    }
    return entry;
}

void print_status_json(const struct control_status *statuses, size_t count, json_object *unmounted)
{
    AUTO_PUT json_object *document = json_object_new_object();
    json_object *mounts = add_array(document, "mounts");

    for (size_t i = 0; i < count; i++)
        json_object_array_add(mounts, status_as_json(&statuses[i]));
    if (json_object_array_length(unmounted) > 0)
        json_object_object_add(document, "unmounted", json_object_get(unmounted));

    AUTO_FREE char *text = format_message(document);
    puts(text);
}

static void print_server(json_object *server)
{
    AUTO_FREE char *protocol = escape_bytes(get_text(server, "protocol"));
    double round_trip = get_seconds(server, "round_trip_seconds");

    printf("  server    %s, %s", protocol, get_flag(server, "reachable") ? "up" : "NOT ANSWERING");
    if (round_trip > 0)
        printf(", round trip %.2f ms", 1000 * round_trip);
    printf(", %" PRIu64 " reconnects\n", get_count(server, "reconnects"));
}

static void print_options(json_object *report)
{
    AUTO_FREE char *options = escape_bytes(get_text(report, "options"));

    if (*options)
        printf("  options   %s\n", options);
}

static void print_daemon(json_object *daemon)
{
    AUTO_FREE char *version = escape_bytes(get_text(daemon, "version"));

    printf("  daemon    pid %" PRIu64 ", version %s\n", get_count(daemon, "pid"), version);
}

static void print_permissions(json_object *permissions)
{
    AUTO_FREE char *mode = escape_bytes(get_text(permissions, "mode"));
    AUTO_FREE char *remedy = escape_bytes(get_text(permissions, "remedy"));

    if (*mode)
        printf("  access    permissions=%s\n", mode);
    if (*remedy)
        printf("  the server gives users' new files another owner, which locks them out; %s\n",
               remedy);
}

static void print_cache(json_object *cache)
{
    AUTO_FREE char *used = format_size((double)get_count(cache, "bytes"));
    AUTO_FREE char *limit = format_size((double)get_count(cache, "limit_bytes"));
    double hits = (double)get_count(cache, "hits");
    double asked = hits + (double)get_count(cache, "misses");

    printf("  cache     %s of %s, %" PRIu64 " entries, %.0f%% hits\n", used, limit,
           get_count(cache, "entries"), asked > 0 ? 100 * hits / asked : 0);
}

/* Only for a mount that has create=eager, or has had a use for it. */
static void print_creations(const struct control_status *status)
{
    json_object *creations = group(status, "creations");
    AUTO_FREE char *data = format_size((double)get_count(creations, "pending_bytes"));

    if (get_count(creations, "early") > 0 ||
        strstr(get_text(status->report, "options"), "create=eager"))
        printf("  creations %" PRIu64 " pending (%s) in %" PRIu64 " new trees, %" PRIu64
               " finished\n",
               get_count(creations, "pending"), data, get_count(creations, "trees"),
               get_count(creations, "finished"));
}

static void print_failures(const struct control_status *status)
{
    json_object *failures = get_member(status->report, "recent_failures", json_type_array);
    size_t count = failures ? json_object_array_length(failures) : 0;

    for (size_t i = count - min_u64(count, FAILURES_SHOWN); i < count; i++) {
        json_object *failure = json_object_array_get_idx(failures, i);
        AUTO_FREE char *path = describe_failed_path(status->mount, failure);
        time_t seconds = (time_t)get_count(failure, "time");
        struct tm local;
        char when[64] = "";

        if (localtime_r(&seconds, &local))
            strftime(when, sizeof(when), "%F %T", &local);
        printf("  failed    %s  %s: %s\n", when, path, strerror(-error_in_reply(failure)));
    }
}

static void print_report(const struct control_status *status)
{
    json_object *listings = group(status, "listings"), *deletes = group(status, "deletes");

    print_server(group(status, "server"));
    print_options(status->report);
    print_permissions(group(status, "permissions"));
    print_cache(group(status, "cache"));
    printf("  listings  %" PRIu64 " fetched, %" PRIu64 " readers shared a fetch, %" PRIu64
           " read ahead\n",
           get_count(listings, "fetches"), get_count(listings, "shared"),
           get_count(listings, "read_ahead"));
    printf("  deletes   %" PRIu64 " pending, %" PRIu64 " a second, %" PRIu64 " in all, %" PRIu64
           " failed late\n",
           get_count(deletes, "backlog"), get_count(deletes, "per_second"),
           get_count(deletes, "total"), get_count(deletes, "late_failures"));
    print_creations(status);
    print_daemon(group(status, "daemon"));
    print_failures(status);
    if (get_count(group(status, "creations"), "unreported_failures"))
        puts("  a creation has failed, so all changes by its user are refused until they sync");
    if (get_count(deletes, "unreported_failures"))
        puts("  'briskctl sync' lists what has failed and clears this state");
}

/* A daemon of the first release does not say what it mounted. */
static char *describe_name(json_object *daemon, const char *key)
{
    AUTO_FREE char *name = get_name(daemon, key);

    return escape_bytes(name ? name : "?");
}

static void print_unmounted(json_object *report)
{
    json_object *daemon = get_member(report, "daemon", json_type_object);
    AUTO_FREE char *mountpoint = describe_name(daemon, "mountpoint");
    AUTO_FREE char *source = describe_name(daemon, "source");
    json_object *server = get_member(report, "server", json_type_object);
    json_object *creations = get_member(report, "creations", json_type_object);
    AUTO_FREE char *left = describe_pending(&(struct control_pending){
        .deletes = get_count(get_member(report, "deletes", json_type_object), "backlog"),
        .creations = get_count(creations, "pending"),
        .creation_bytes = get_count(creations, "pending_bytes"),
    });

    if (!server) {
        printf("\npid %" PRIu64 ": a daemon that has no mount here, and does not answer\n",
               get_count(daemon, "pid"));
        return;
    }
    printf("\n%s from %s: not mounted here, but its daemon still runs\n", mountpoint, source);
    print_server(server);
    printf("  left      %" PRIu64 " open files, %s\n",
           get_count(get_member(report, "files", json_type_object), "open"), left);
    print_daemon(daemon);
}

void print_status_text(const struct control_status *statuses, size_t count, json_object *unmounted)
{
    if (count == 0)
        puts("no briskfs mounts");
    for (const struct control_status *status = statuses; status < statuses + count; status++) {
        AUTO_FREE char *mountpoint = escape_bytes(status->mount->mountpoint);
        AUTO_FREE char *source = escape_bytes(status->mount->source);

        printf("%s%s from %s: %s\n", status == statuses ? "" : "\n", mountpoint, source,
               state_names[status->state]);
        if (status->report)
            print_report(status);
        else if (status->error == -ETIMEDOUT)
            puts("  its daemon does not answer; is it stopped, or the machine out of memory?");
        else
            printf("  %s\n", explain_error(status->error));
    }
    for (size_t i = 0; i < json_object_array_length(unmounted); i++)
        print_unmounted(json_object_array_get_idx(unmounted, i));
}

/* The commands of protocol.h. Each start function gives an error, or sees to the replies itself. */
#include "internal.h"
#include "report.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* Waiting clients leave room for status, which is needed most when the server hangs. */
#define WAITERS_MAX 24
#define GUEST_WAITERS_MAX 12
#define PROGRESS_INTERVAL (200 * MILLISECOND)
#define PROBE_POLL_INTERVAL MILLISECOND
#define SAMPLE_INTERVAL_LEAST (100 * MILLISECOND)
#define SAMPLE_INTERVAL_MOST (3600 * SECOND)
/* No failure is this user's. */
#define NO_USER ((uid_t)-1)

static struct control_client *client_of(struct loop_timer *timer)
{
    return container_of(timer, struct control_client, timer);
}

static uint64_t get_milliseconds(json_object *message, const char *key, uint64_t most)
{
    return min_u64(get_count(message, key), most / MILLISECOND) * MILLISECOND;
}

static json_object *add_counters(struct control_client *client, json_object *reply, const char *key)
{
    struct control *control = client->control;
    struct backend_status link = probe_status(control->probe);
    json_object *counters = add_object(reply, key);

    report_counters(counters, &control->config, control->core, &link, client->uid);
    return counters;
}

static void send_status_when_known(struct loop_timer *timer)
{
    struct control_client *client = client_of(timer);
    struct control *control = client->control;

    if (probe_is_undecided(control->probe) && loop_now(control->loop) < client->due) {
        client->phase = CLIENT_PROBING;
        client_after(client, PROBE_POLL_INTERVAL, send_status_when_known);
        return;
    }

    AUTO_PUT json_object *reply = json_object_new_object();
    report_recent_failures(add_counters(client, reply, "status"), control->core, client->uid);
    client_reply_last(client, reply, 0);
}

static int start_status(struct control_client *client, json_object *message)
{
    struct control *control = client->control;

    client->due = loop_now(control->loop) + get_milliseconds(message, "probe_ms", IDLE_LIMIT);
    /* A daemon that is ending sends nothing that it would have to wait for. */
    if (control->mounted)
        probe_start(control->probe);
    send_status_when_known(&client->timer);
    return 0;
}

static void send_progress(struct loop_timer *timer)
{
    struct control_client *client = client_of(timer);
    struct control *control = client->control;

    client_after(client, PROGRESS_INTERVAL, send_progress);
    if (client->output_size > 0)
        return;

    AUTO_PUT json_object *reply = json_object_new_object();
    json_object *progress = add_object(reply, "progress");
    struct backend_status link = probe_status(control->probe);
    const struct core_stats *stats = core_stats(control->core);
    add_count(progress, "backlog", stats->backlog);
    add_count(progress, "finished", stats->ops[OP_UNLINK].count + stats->ops[OP_RMDIR].count);
    add_count(progress, "per_second", stats->removals_per_second);
    add_count(progress, "creations_pending", stats->pending_creations);
    add_count(progress, "creation_bytes_pending", stats->pending_creation_bytes);
    add_count(progress, "creations_finished", stats->finished_creations);
    add_count(progress, "bytes_written", link.written_behind);
    add_flag(progress, "reachable", link.reachable);
    add_flag(progress, "mounted", control->mounted);
    client_reply(client, reply);
}

static int start_watch(struct control_client *client, json_object *message)
{
    const enum control_phase waiting = CLIENT_WAITING;

    (void)message;
    if (clients_count(client->control, client->uid, &waiting) ==
        (client->uid == 0 ? WAITERS_MAX : GUEST_WAITERS_MAX))
        return -EBUSY;
    client->phase = CLIENT_WAITING;
    client_after(client, PROGRESS_INTERVAL, send_progress);
    return 0;
}

static struct control_client *asker_of(struct core_request *request)
{
    return container_of(request, struct control_client, request);
}

/* Past the limit they are only counted. The log has every name. */
static void send_failure(struct control_client *client, const char *key,
                         const struct core_late_failure *failure)
{
    if (client->is_closed || client->output_size > REPLY_SIZE_MAX)
        return;

    AUTO_PUT json_object *reply = json_object_new_object();
    report_failure(add_object(reply, key), failure);
    client_reply(client, reply);
}

static void on_failure(struct core_request *request, const struct core_late_failure *failure)
{
    asker_of(request)->failures++;
    send_failure(asker_of(request), "failure", failure);
}

static void on_earlier_failure(struct core_request *request,
                               const struct core_late_failure *failure)
{
    send_failure(asker_of(request), "earlier_failure", failure);
}

static void on_finish(struct core_request *request, int error)
{
    struct control_client *client = asker_of(request);

    client->in_core = false;
    if (client->is_closed) {
        client_destroy(client);
        return;
    }

    AUTO_PUT json_object *reply = json_object_new_object();
    add_count(reply, "failures", client->failures);
    client_reply_last(client, reply, error);
}

static bool path_is_valid(const char *path)
{
    if (!path || !*path)
        return path != NULL;
    for (;;) {
        size_t length = strcspn(path, "/");

        if (!name_is_valid(path, length))
            return false;
        if (path[length] == '\0')
            return true;
        path += length + 1;
    }
}

static int submit(struct control_client *client, json_object *message, enum core_request_kind kind,
                  uid_t uid)
{
    static const struct core_requester requester = {
        .finish = on_finish, .report_failure = on_failure, .recall_failure = on_earlier_failure};
    struct control *control = client->control;

    client->path = get_name(message, "path");
    if (!path_is_valid(client->path))
        return -EINVAL;
    if (!control->mounted)
        return -ESHUTDOWN;
    if (kind == REQUEST_REFRESH && client->uid != 0 &&
        !guest_may_refresh(&control->guests, client->uid, loop_now(control->loop)))
        return -EAGAIN;

    int error = start_watch(client, message);
    if (error)
        return error;
    client->request = (struct core_request){
        .kind = kind, .requester = &requester, .uid = uid, .text = client->path};
    client->in_core = true;
    core_submit(control->core, &client->request);
    return 0;
}

static int start_sync(struct control_client *client, json_object *message)
{
    return submit(client, message, REQUEST_SYNC, client->uid);
}

static int start_drain(struct control_client *client, json_object *message)
{
    return submit(client, message, REQUEST_SYNC, NO_USER);
}

static int start_refresh(struct control_client *client, json_object *message)
{
    return submit(client, message, REQUEST_REFRESH, client->uid);
}

static void on_activity(void *context, const struct frontend_activity *activity)
{
    struct control *control = context;

    list_for_each (client, &control->samplers, struct control_client, sampler_link)
        if (client->uid == 0 || client->uid == activity->uid)
            census_count(&client->census, activity);
}

/* For a client that has stopped reading, the next sample covers a longer time. */
static void send_sample(struct loop_timer *timer)
{
    struct control_client *client = client_of(timer);
    uint64_t now = loop_now(client->control->loop);
    AUTO_PUT json_object *reply = json_object_new_object();

    if (!client->control->mounted) {
        client_reply_last(client, reply, 0);
        return;
    }
    /* On a fixed beat, so that the samples of several mounts stay in step. */
    client_after(client, client->interval - (now - client->due) % client->interval, send_sample);
    if (client->output_size > 0)
        return;

    json_object *sample = add_counters(client, reply, "sample");
    add_seconds(sample, "clock", now - client->due);
    census_report(&client->census, sample);
    census_clear(&client->census);
    client_reply(client, reply);
}

static int start_top(struct control_client *client, json_object *message)
{
    struct control *control = client->control;
    int error = start_watch(client, message);

    if (error)
        return error;
    client->interval = max_u64(get_milliseconds(message, "interval_ms", SAMPLE_INTERVAL_MOST),
                               SAMPLE_INTERVAL_LEAST);
    client->due = loop_now(control->loop);
    list_append(&control->samplers, &client->sampler_link);
    frontend_observe(control->frontend, on_activity, control);
    send_sample(&client->timer);
    return 0;
}

static int start_remount(struct control_client *client, json_object *message)
{
    struct control_settings *settings = client->control->config.settings;
    AUTO_FREE char *options = get_name(message, "options");
    struct log_complaint complaint;

    if (client->uid != 0)
        return -EACCES;
    if (!options || !client->control->mounted)
        return options ? -ESHUTDOWN : -EINVAL;

    AUTO_PUT json_object *reply = json_object_new_object();
    int error = settings->remount(settings, options, get_flag(message, "check"), &complaint);
    if (error)
        add_name(reply, "complaint", complaint.text);
    client_reply_last(client, reply, error);
    return 0;
}

static int start(struct control_client *client, json_object *message)
{
    static const struct {
        const char *name;
        int (*start)(struct control_client *client, json_object *message);
    } commands[] = {
        {"status", start_status},   {"sync", start_sync},   {"drain", start_drain},
        {"refresh", start_refresh}, {"watch", start_watch}, {"top", start_top},
        {"remount", start_remount},
    };
    uint64_t version = get_count(message, "protocol");

    if (version == 0)
        return -EPROTO;
    client->version = min_u64(version, PROTOCOL_VERSION);
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        if (strcmp(get_text(message, "command"), commands[i].name) == 0)
            return commands[i].start(client, message);
    return -EOPNOTSUPP;
}

void command_run(struct control_client *client, json_object *message)
{
    AUTO_PUT json_object *reply = json_object_new_object();
    int error = start(client, message);

    if (error)
        client_reply_last(client, reply, error);
}

/* Follows the daemons' samples, and turns the difference between each two into rates. */
#include "top.h"

#include "waiting.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

struct feed {
    struct control_status *target; /* its `report` is the latest sample */
    struct control_connection *connection;
};

static json_object *group(json_object *parent, const char *key)
{
    return get_member(parent, key, json_type_object);
}

static double growth(json_object *before, json_object *after, const char *key)
{
    return (double)get_count(after, key) - (double)get_count(before, key);
}

static void add_number(json_object *parent, const char *key, double number)
{
    AUTO_FREE char *text = xasprintf("%.6g", number);

    json_object_object_add(parent, key, json_object_new_double_s(number, text));
}

static void add_operations(json_object *entry, const char *key, json_object *before,
                           json_object *after, double seconds)
{
    json_object *rates = add_object(entry, key);
    json_object_iter member;

    if (!group(after, key))
        return;
    json_object_object_foreachC(group(after, key), member)
    {
        json_object *old = group(group(before, key), member.key);
        double count = growth(old, member.val, "count");

        if (count <= 0)
            continue;
        json_object *rate = add_object(rates, member.key);
        add_number(rate, "per_second", count / seconds);
        add_number(rate, "errors_per_second", growth(old, member.val, "errors") / seconds);
        add_number(rate, "mean_seconds",
                   (get_seconds(member.val, "seconds") - get_seconds(old, "seconds")) / count);
    }
}

/* The daemon counts these afresh for each sample. */
static void add_senders(json_object *entry, const char *key, json_object *sample, double seconds)
{
    json_object *senders = get_member(sample, key, json_type_array), *rates = add_array(entry, key);

    for (size_t i = 0; senders && i < json_object_array_length(senders); i++) {
        json_object *sender = json_object_array_get_idx(senders, i);
        json_object *rate = json_object_new_object();
        AUTO_FREE char *name = get_name(sender, "name");

        add_count(rate, "uid", get_count(sender, "uid"));
        if (name) {
            add_count(rate, "pid", get_count(sender, "pid"));
            add_name(rate, "name", name);
        }
        add_number(rate, "requests_per_second", (double)get_count(sender, "requests") / seconds);
        add_number(rate, "bytes_per_second", (double)get_count(sender, "bytes") / seconds);
        json_object_array_add(rates, rate);
    }
}

static void add_creations(json_object *entry, json_object *before, json_object *after,
                          double seconds)
{
    if (!after)
        return;
    add_count(entry, "creations_pending", get_count(after, "pending"));
    add_count(entry, "creation_bytes_pending", get_count(after, "pending_bytes"));
    add_number(entry, "creations_per_second", growth(before, after, "finished") / seconds);
}

static json_object *rates_between(const struct mount *mount, json_object *before,
                                  json_object *after)
{
    json_object *entry = json_object_new_object();
    json_object *server = group(after, "server"), *cache = group(after, "cache");
    double seconds = get_seconds(after, "clock") - get_seconds(before, "clock");

    /* Any user can run a daemon, and nothing that it says may make a rate infinite. */
    seconds = seconds >= 1e-6 && seconds <= 1e9 ? seconds : 1;
    add_name(entry, "mountpoint", mount->mountpoint);
    add_name(entry, "source", mount->source);
    add_number(entry, "seconds", seconds);
    add_flag(entry, "reachable", get_flag(server, "reachable"));
    add_count(entry, "calls_in_flight", get_count(server, "in_flight"));
    add_number(entry, "calls_per_second",
               growth(group(before, "server"), server, "calls") / seconds);
    add_count(entry, "deletes_pending", get_count(group(after, "deletes"), "backlog"));
    add_creations(entry, group(before, "creations"), group(after, "creations"), seconds);
    add_count(entry, "cache_bytes", get_count(cache, "bytes"));
    add_number(entry, "cache_hits_per_second",
               growth(group(before, "cache"), cache, "hits") / seconds);
    add_number(entry, "cache_misses_per_second",
               growth(group(before, "cache"), cache, "misses") / seconds);
    add_operations(entry, "requests", before, after, seconds);
    add_operations(entry, "backend_operations", before, after, seconds);
    add_senders(entry, "users", after, seconds);
    add_senders(entry, "processes", after, seconds);
    return entry;
}

static bool is_mounted(const struct mount *mount)
{
    AUTO_FREE char *place = mount_table_locate(&(struct mount_numbers){mount->id, mount->device});

    return place != NULL;
}

static void end_feed(struct feed *feed, int error)
{
    if (error)
        print_error("%s: %s", feed->target->mount->mountpoint, explain_error(error));
    feed->target->error = error;
    connection_close(feed->connection);
    feed->connection = NULL;
}

/* Adds to `mounts`, unless this is the first sample or the feed has ended. */
static void take_sample(struct feed *feed, uint64_t patience, json_object *mounts)
{
    struct control_status *target = feed->target;
    AUTO_PUT json_object *reply = NULL;
    int error = connection_receive(feed->connection, monotonic_now() + patience, &reply);
    json_object *sample = group(reply, "sample");

    if (!sample) {
        /* A daemon exits soon after its mount has gone. */
        bool was_unmounted = error == -ECONNRESET && target->report && !is_mounted(target->mount);

        end_feed(feed, was_unmounted ? 0 : error ? error : error_in_reply(reply));
        return;
    }
    if (target->report)
        json_object_array_add(mounts, rates_between(target->mount, target->report, sample));
    json_object_put(target->report);
    target->report = json_object_get(sample);
}

/* Returns how many feeds are left. */
static size_t show_next(const struct control_top *top, struct feed *feeds, size_t count)
{
    AUTO_PUT json_object *document = json_object_new_object();
    json_object *mounts = add_array(document, "mounts");
    size_t left = 0;

    for (struct feed *feed = feeds; feed < feeds + count; feed++) {
        if (feed->connection)
            take_sample(feed, top->patience + (feed->target->report ? top->interval : 0), mounts);
        left += feed->connection != NULL;
    }
    if (json_object_array_length(mounts) == 0)
        return left;
    add_count(document, "time", time(NULL));
    if (top->json) {
        AUTO_FREE char *text = format_message(document);
        puts(text);
    } else {
        print_top_text(document);
    }
    return fflush(stdout) == 0 ? left : 0;
}

static void open_feeds(const struct control_top *top, struct feed *feeds, size_t count)
{
    AUTO_PUT json_object *request = new_request("top");

    add_count(request, "interval_ms", top->interval / MILLISECOND);
    for (struct feed *feed = feeds; feed < feeds + count; feed++) {
        int error = connection_open(feed->target->mount, monotonic_now() + top->patience,
                                    &feed->connection);
        if (error)
            end_feed(feed, error);
        else
            connection_ask(feed->connection, request);
    }
}

int top_run(const struct control_top *top, struct control_status *targets, size_t count)
{
    if (count == 0) {
        print_error("there are no briskfs mounts");
        return -ENOENT;
    }

    AUTO_FREE struct feed *feeds = xzalloc(count * sizeof(*feeds));
    int error = 0;

    for (size_t i = 0; i < count; i++)
        feeds[i].target = &targets[i];
    open_feeds(top, feeds, count);
    /* The first round has nothing to compare with. */
    for (uint64_t shown = 0; show_next(top, feeds, count) > 0; shown++)
        if (top->count && shown == top->count)
            break;
    for (size_t i = 0; i < count; i++) {
        connection_close(feeds[i].connection);
        error = error ? error : targets[i].error;
    }
    return error;
}

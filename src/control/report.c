/* Turns the core's counters into JSON, from memory alone, so it works while the server hangs. */
#include "report.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FIRST_BUCKET_LIMIT (16 * MICROSECOND)

void report_failure(json_object *object, const struct core_late_failure *failure)
{
    add_name(object, "path", failure->path);
    add_count(object, "errno", abs(failure->error));
    add_text(object, "error", strerror(abs(failure->error)));
    add_count(object, "time", failure->wall_clock / SECOND);
    add_text(object, "action", failure->action);
    add_flag(object, "reported", failure->reported);
}

static void append_failure(void *array, const struct core_late_failure *failure)
{
    json_object *object = json_object_new_object();

    report_failure(object, failure);
    json_object_array_add(array, object);
}

static void report_latency(json_object *parent, const char *name,
                           const struct core_latency *latency)
{
    json_object *object = add_object(parent, name);
    uint64_t so_far = 0;

    add_count(object, "count", latency->count);
    add_count(object, "errors", latency->errors);
    add_seconds(object, "seconds", latency->total_time);
    if (latency->count == 0)
        return;

    json_object *buckets = add_array(object, "buckets");
    for (unsigned i = 0; i < LATENCY_BUCKETS - 1; i++) {
        json_object *bucket = json_object_new_object();

        so_far += latency->buckets[i];
        add_seconds(bucket, "le", FIRST_BUCKET_LIMIT << 2 * i);
        add_count(bucket, "count", so_far);
        json_object_array_add(buckets, bucket);
    }
}

void report_counters(json_object *status, const struct control_config *config, struct core *core,
                     const struct backend_status *link, uid_t asker)
{
    const struct core_stats *stats = core_stats(core);
    json_object *group = add_object(status, "daemon");
    add_count(group, "pid", getpid());
    add_text(group, "version", BRISKFS_VERSION);
    add_name(group, "mountpoint", config->mountpoint);
    add_name(group, "source", config->source);

    add_text(status, "options", config->settings->in_effect);

    group = add_object(status, "server");
    add_text(group, "protocol", link->protocol);
    if (link->security)
        add_text(group, "security", link->security);
    add_flag(group, "reachable", link->reachable);
    add_seconds(group, "round_trip_seconds", stats->round_trip);
    add_count(group, "reconnects", link->reconnects);
    add_count(group, "calls", link->calls);
    add_count(group, "in_flight", stats->calls_in_flight);

    group = add_object(status, "permissions");
    add_text(group, "mode", stats->server_permissions ? "server" : "kernel");
    if (stats->needs_server_permissions)
        add_text(group, "remedy", "mount with permissions=server");

    group = add_object(status, "cache");
    add_count(group, "bytes", stats->cache_bytes);
    add_count(group, "limit_bytes", stats->cache_limit);
    add_count(group, "entries", stats->entries);
    add_count(group, "nodes", stats->nodes);
    add_count(group, "hits", stats->cache_hits);
    add_count(group, "misses", stats->cache_misses);

    group = add_object(status, "listings");
    add_count(group, "fetches", stats->fetches);
    add_count(group, "shared", stats->shared_fetches);
    add_count(group, "read_ahead", stats->dirs_read_ahead);

    group = add_object(status, "deletes");
    add_count(group, "total", stats->removals);
    add_count(group, "early", stats->early_removals);
    add_count(group, "backlog", stats->backlog);
    add_count(group, "window", stats->delete_window);
    add_count(group, "per_second", stats->removals_per_second);
    add_count(group, "late_failures", stats->late_failures);
    add_count(group, "unreported_failures", core_unreported_failures(core, asker));

    group = add_object(status, "creations");
    add_count(group, "trees", stats->new_trees);
    add_count(group, "early", stats->early_creations);
    add_count(group, "pending", stats->pending_creations);
    add_count(group, "pending_bytes", stats->pending_creation_bytes);
    add_count(group, "finished", stats->finished_creations);
    add_count(group, "unreported_failures", core_unreported_creations(core, asker));

    group = add_object(status, "files");
    add_count(group, "open", stats->open_files);
    add_count(group, "stand_ins", stats->stand_ins);

    group = add_object(status, "requests");
    for (enum core_request_kind kind = 0; kind < REQUEST_KIND_COUNT; kind++)
        report_latency(group, request_kind_name(kind), &stats->requests[kind]);

    group = add_object(status, "backend_operations");
    for (enum backend_op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        report_latency(group, op_kind_name(kind), &stats->ops[kind]);
}

void report_recent_failures(json_object *status, struct core *core, uid_t asker)
{
    core_each_late_failure(core, asker, append_failure, add_array(status, "recent_failures"));
}

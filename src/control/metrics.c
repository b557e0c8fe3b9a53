/* briskctl metrics, in Prometheus's text format, which keeps each family's samples together. */
#include "status.h"

#include "briskfs/log.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct family {
    const char *name, *type, *group, *field, *help;
};

static const struct family families[] = {
    {"server_up", "gauge", "server", "reachable", "Whether the server or source answers."},
    {"server_round_trip_seconds", "gauge", "server", "round_trip_seconds",
     "Smoothed time of a small operation."},
    {"server_reconnects_total", "counter", "server", "reconnects", "Connections made again."},
    {"server_calls_total", "counter", "server", "calls", "RPCs sent, or jobs run on the source."},
    {"server_calls_in_flight", "gauge", "server", "in_flight", "Operations that await an answer."},
    {"cache_bytes", "gauge", "cache", "bytes", "Memory that the cache uses."},
    {"cache_limit_bytes", "gauge", "cache", "limit_bytes", "The cache_size option."},
    {"cache_entries", "gauge", "cache", "entries", "Cached names."},
    {"cache_hits_total", "counter", "cache", "hits", "Answers from the cache."},
    {"cache_misses_total", "counter", "cache", "misses", "Answers that needed the server."},
    {"listing_fetches_total", "counter", "listings", "fetches", "Listings fetched."},
    {"listing_shared_total", "counter", "listings", "shared", "Readers that joined a fetch."},
    {"listing_read_ahead_total", "counter", "listings", "read_ahead", "Listings read ahead."},
    {"deletes_total", "counter", "deletes", "total", "Files and directories removed."},
    {"early_deletes_total", "counter", "deletes", "early", "Deletes answered early."},
    {"delete_backlog", "gauge", "deletes", "backlog", "Deletes that the server has yet to do."},
    {"new_trees", "gauge", "creations", "trees", "Trees in which creations are answered early."},
    {"early_creations_total", "counter", "creations", "early", "Creations answered early."},
    {"finished_creations_total", "counter", "creations", "finished",
     "Creations that are done, have failed or were no longer needed."},
    {"pending_creations", "gauge", "creations", "pending",
     "Creations that the server has yet to do."},
    {"pending_creation_bytes", "gauge", "creations", "pending_bytes",
     "File data in those creations."},
    {"unreported_creation_failures", "gauge", "creations", "unreported_failures",
     "Failed creations that stop their users' changes until a sync."},
    {"late_failures_total", "counter", "deletes", "late_failures",
     "Deletes, writes and creations that were answered early, and failed unheard."},
    {"unreported_failures", "gauge", "deletes", "unreported_failures",
     "Late failures that no sync has reported."},
    {"open_files", "gauge", "files", "open", "Open files."},
};

struct histogram {
    const char *name, *group, *help;
};

static const struct histogram histograms[] = {
    {"request", "requests", "Requests from the kernel"},
    {"backend_operation", "backend_operations", "Operations on the server or source"},
};

static bool is_plain_text(const char *text)
{
    uint32_t code;

    for (size_t length; *text; text += length) {
        length = decode_utf8(text, &code);
        if (length == 0 || code < ' ' || code == '\\' || (code > '~' && code < 0xa0))
            return false;
    }
    return true;
}

/* A label must be UTF-8. Other names are written as in the log, so no two share a label. */
static char *format_label(const char *key, const char *name)
{
    AUTO_FREE char *text = is_plain_text(name) ? xstrdup(name) : escape_bytes(name);
    AUTO_FREE char *quoted = xzalloc(2 * strlen(text) + 1);
    char *end = quoted;

    for (const char *next = text; *next; next++) {
        if (*next == '"' || *next == '\\')
            *end++ = '\\';
        *end++ = *next;
    }
    return xasprintf("%s=\"%s\"", key, quoted);
}

static char *mount_label(const struct control_status *status)
{
    return format_label("mountpoint", status->mount->mountpoint);
}

static void print_heading(const char *name, const char *type, const char *help)
{
    printf("# HELP briskfs_%s %s\n# TYPE briskfs_%s %s\n", name, help, name, type);
}

/* Prints nothing for a field that the daemon does not have. */
static void print_sample(const char *name, const char *suffix, const char *labels,
                         json_object *parent, const char *field)
{
    if (get_member(parent, field, json_type_int))
        printf("briskfs_%s%s{%s} %" PRIu64 "\n", name, suffix, labels, get_count(parent, field));
    else if (get_member(parent, field, json_type_double))
        printf("briskfs_%s%s{%s} %.6f\n", name, suffix, labels, get_seconds(parent, field));
    else if (get_member(parent, field, json_type_boolean))
        printf("briskfs_%s%s{%s} %d\n", name, suffix, labels, get_flag(parent, field));
}

static void print_family(const struct family *family, const struct control_status *statuses,
                         size_t count)
{
    print_heading(family->name, family->type, family->help);
    for (size_t i = 0; i < count; i++) {
        AUTO_FREE char *label = mount_label(&statuses[i]);

        print_sample(family->name, "", label,
                     get_member(statuses[i].report, family->group, json_type_object),
                     family->field);
    }
}

static void print_errors(const char *name, const char *labels, json_object *latency)
{
    print_sample(name, "", labels, latency, "errors");
}

static void print_durations(const char *name, const char *labels, json_object *latency)
{
    json_object *buckets = get_member(latency, "buckets", json_type_array);
    AUTO_FREE char *unbounded = xasprintf("%s,le=\"+Inf\"", labels);
    double previous = 0;

    for (size_t i = 0; buckets && i < json_object_array_length(buckets); i++) {
        json_object *bucket = json_object_array_get_idx(buckets, i);
        double bound = get_seconds(bucket, "le");
        AUTO_FREE char *bounded = xasprintf("%s,le=\"%.6f\"", labels, bound);

        /* One repeated sample would make node_exporter drop every mount's metrics. */
        if (bound > previous + 1e-6) {
            print_sample(name, "_bucket", bounded, bucket, "count");
            previous = bound;
        }
    }
    print_sample(name, "_bucket", unbounded, latency, "count");
    print_sample(name, "_sum", labels, latency, "seconds");
    print_sample(name, "_count", labels, latency, "count");
}

static void each_used_operation(const struct control_status *status, const char *group,
                                const char *name,
                                void (*print)(const char *, const char *, json_object *))
{
    json_object *operations = get_member(status->report, group, json_type_object);
    AUTO_FREE char *mount = mount_label(status);
    json_object_iter member;

    if (!operations)
        return;
    json_object_object_foreachC(operations, member)
    {
        AUTO_FREE char *operation = format_label("operation", member.key);
        AUTO_FREE char *labels = xasprintf("%s,%s", mount, operation);

        if (get_count(member.val, "count") > 0)
            print(name, labels, member.val);
    }
}

static void print_histogram(const struct histogram *histogram,
                            const struct control_status *statuses, size_t count)
{
    AUTO_FREE char *durations = xasprintf("%s_duration_seconds", histogram->name);
    AUTO_FREE char *durations_help = xasprintf("%s, by how long they took.", histogram->help);
    AUTO_FREE char *errors = xasprintf("%s_errors_total", histogram->name);
    AUTO_FREE char *errors_help = xasprintf("%s that gave an error.", histogram->help);

    print_heading(durations, "histogram", durations_help);
    for (size_t i = 0; i < count; i++)
        each_used_operation(&statuses[i], histogram->group, durations, print_durations);
    print_heading(errors, "counter", errors_help);
    for (size_t i = 0; i < count; i++)
        each_used_operation(&statuses[i], histogram->group, errors, print_errors);
}

void print_metrics(const struct control_status *statuses, size_t count)
{
    print_heading("up", "gauge", "Whether the mount's daemon answers.");
    for (size_t i = 0; i < count; i++) {
        AUTO_FREE char *mount = mount_label(&statuses[i]);
        AUTO_FREE char *source = format_label("source", statuses[i].mount->source);

        if (statuses[i].state != STATE_DENIED)
            printf("briskfs_up{%s,%s} %d\n", mount, source, statuses[i].report != NULL);
    }
    for (size_t i = 0; i < ARRAY_SIZE(families); i++)
        print_family(&families[i], statuses, count);
    for (size_t i = 0; i < ARRAY_SIZE(histograms); i++)
        print_histogram(&histograms[i], statuses, count);
}

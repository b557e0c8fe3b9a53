/* briskctl's command line: picks the mounts, runs one command on them, and sets the exit status. */
#include "locate.h"
#include "status.h"
#include "top.h"
#include "unmounted.h"
#include "waiting.h"

#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TIMEOUT_MAX_SECONDS 1e8

enum exit_status {
    EXIT_OK = 0,
    EXIT_TROUBLE = 1,
    EXIT_CANNOT_ASK = 2,
    EXIT_TIMED_OUT = 3,
};

struct invocation {
    const char *command, *path;
    bool json, waits, is_top;
    bool by_serving;  /* --serving */
    uint64_t timeout; /* 0 for the command's default */
    struct control_top top;
    bool has_top_option;

    struct mount_table table;
    struct control_place place;
    struct control_status *targets;
    size_t count;
};

struct json_errand {
    struct control_errand errand;
    json_object *failures, *earlier_failures;
};

static const char usage[] =
    "Usage: briskctl COMMAND [OPTION...] [PATH]\n"
    "Shows and controls the briskfs mount that holds PATH, or all of them.\n"
    "\n"
    "Commands:\n"
    "  status    server, options, cache, pending changes and recent failures\n"
    "  sync      wait for deletes, writes and creations below PATH; name those that failed\n"
    "  refresh   forget what is cached below PATH\n"
    "  top       live rates and latencies, and the busiest users and processes\n"
    "  metrics   print counters and histograms for Prometheus\n"
    "\n"
    "Options:\n"
    "  -j, --json             print JSON\n"
    "  -s, --serving          with status: exit 0 if the mounts serve, despite late failures\n"
    "  -i, --interval SECONDS with top: the time between samples (default: 1)\n"
    "  -n, --count N          with top: stop after this many samples\n"
    "  -t, --timeout SECONDS  give up after this long (default: 10, and never for sync)\n"
    "  -h, --help             print this help\n"
    "  -V, --version          print the version\n"
    "\n"
    "Exit status: 0 all is well, 1 a mount is unhealthy or a change failed late,\n"
    "2 wrong usage, no such mount or not allowed, 3 sync or refresh timed out.\n";

static bool parse_seconds(const char *what, double least, double most, uint64_t *duration)
{
    char *end;
    double seconds = strtod(optarg, &end);

    if (*end || !(seconds >= least && seconds <= most)) {
        print_error("bad %s '%s'; give seconds from %g to %.0f", what, optarg, least, most);
        return false;
    }
    *duration = (uint64_t)(seconds * SECOND);
    return true;
}

static bool parse_count(uint64_t *count)
{
    *count = strtoull(optarg, NULL, 10);
    if (*count > 0 && !optarg[strspn(optarg, "0123456789")])
        return true;
    print_error("bad count '%s'; give a whole number from 1", optarg);
    return false;
}

static bool take_option(struct invocation *invocation, int option)
{
    invocation->json |= option == 'j';
    invocation->by_serving |= option == 's';
    invocation->has_top_option |= option == 'i' || option == 'n';
    if (option == 't')
        return parse_seconds("timeout", 0.001, TIMEOUT_MAX_SECONDS, &invocation->timeout);
    if (option == 'i')
        return parse_seconds("interval", 0.1, 3600, &invocation->top.interval);
    return option != 'n' || parse_count(&invocation->top.count);
}

static bool parse_operands(struct invocation *invocation, int count, char **operands)
{
    if (count < 1 || count > 2) {
        print_error("give a command and at most one path; see 'briskctl --help'");
        return false;
    }

    const char *command = invocation->command = operands[0];
    invocation->path = operands[1];
    invocation->waits = strcmp(command, "sync") == 0 || strcmp(command, "refresh") == 0;
    invocation->is_top = strcmp(command, "top") == 0;
    if (!invocation->waits && !invocation->is_top && strcmp(command, "status") != 0 &&
        strcmp(command, "metrics") != 0) {
        print_error("unknown command '%s'; use status, sync, refresh, top or metrics", command);
        return false;
    }
    if (invocation->has_top_option && !invocation->is_top) {
        print_error("--interval and --count go only with top");
        return false;
    }
    if (invocation->by_serving && strcmp(command, "status") != 0) {
        print_error("--serving goes only with status");
        return false;
    }
    if (invocation->timeout == 0)
        invocation->timeout = strcmp(command, "sync") == 0 ? NO_LIMIT : ANSWER_LIMIT;
    return true;
}

static bool parse_arguments(struct invocation *invocation, int argc, char **argv)
{
    static const struct option options[] = {
        {"json", no_argument, NULL, 'j'},           {"serving", no_argument, NULL, 's'},
        {"timeout", required_argument, NULL, 't'},  {"help", no_argument, NULL, 'h'},
        {"interval", required_argument, NULL, 'i'}, {"count", required_argument, NULL, 'n'},
        {"version", no_argument, NULL, 'V'},        {0},
    };

    for (int option; (option = getopt_long(argc, argv, ":jst:i:n:hV", options, NULL)) != -1;) {
        if (option == 'h' || option == 'V') {
            fputs(option == 'h' ? usage : "briskctl " BRISKFS_VERSION "\n", stdout);
            exit(EXIT_OK);
        }
        if (option == '?' || option == ':') {
            print_error("%s '%s'; see 'briskctl --help'",
                        option == '?' ? "unknown option" : "missing value for", argv[optind - 1]);
            return false;
        }
        if (!take_option(invocation, option))
            return false;
    }
    return parse_operands(invocation, argc - optind, argv + optind);
}

/* One for each daemon, by its first mount. Of mounts stacked on one directory, the top one. */
static void select_all(struct invocation *invocation)
{
    for (size_t i = 0; i < invocation->table.count; i++) {
        const struct mount *mount = &invocation->table.mounts[i];
        size_t slot = 0;

        if (!mount_is_briskfs(mount))
            continue;
        for (; slot < invocation->count; slot++) {
            const struct mount *known = invocation->targets[slot].mount;

            if (known->device == mount->device)
                mount = known;
            /* A sync must reach covered mounts too, but they cannot share a metric's label. */
            if (mount == known ||
                (!invocation->waits && strcmp(known->mountpoint, mount->mountpoint) == 0))
                break;
        }
        invocation->targets[slot].mount = mount;
        invocation->count += slot == invocation->count;
    }
}

/* Unless there is nothing else, so that the user is told why. */
static void pass_over_others_mounts(struct invocation *invocation)
{
    size_t kept = 0;

    for (size_t i = 0; i < invocation->count; i++)
        if (may_ask(invocation->targets[i].mount))
            invocation->targets[kept++] = invocation->targets[i];
    if (kept > 0)
        invocation->count = kept;
}

static bool select_targets(struct invocation *invocation)
{
    struct control_place *place = &invocation->place;
    const char *path = invocation->path;
    int error = mount_table_read(&invocation->table);

    if (error) {
        print_error("cannot read the mount table: %s; is /proc mounted?", strerror(-error));
        return false;
    }
    invocation->targets = xzalloc(invocation->table.count * sizeof(*invocation->targets));
    if (!path) {
        select_all(invocation);
        if (invocation->waits || invocation->is_top)
            pass_over_others_mounts(invocation);
        return true;
    }
    error = locate(&invocation->table, path, invocation->waits ? TO_FILE : TO_MOUNT, place);
    if (error || !place->mount) {
        print_error("%s: %s; 'briskctl status' lists the mounts", path,
                    error ? strerror(-error) : "not in a briskfs mount");
        return false;
    }
    if (place->widened)
        print_error("%s: the lookup is slow; taking all of %s instead", path, place->path);
    invocation->targets[invocation->count++].mount = place->mount;
    return true;
}

static enum exit_status show(struct invocation *invocation)
{
    bool is_metrics = strcmp(invocation->command, "metrics") == 0;
    uint64_t deadline = monotonic_now() + invocation->timeout;
    size_t denied = 0, unhealthy = 0;

    fetch_statuses(invocation->targets, invocation->count, invocation->timeout);

    AUTO_PUT json_object *unmounted = invocation->path || (is_metrics && !invocation->json)
                                          ? json_object_new_array()
                                          : fetch_unmounted(&invocation->table, deadline);
    if (invocation->json)
        print_status_json(invocation->targets, invocation->count, unmounted);
    else if (is_metrics)
        print_metrics(invocation->targets, invocation->count);
    else
        print_status_text(invocation->targets, invocation->count, unmounted);
    for (size_t i = 0; i < invocation->count; i++) {
        const struct control_status *target = &invocation->targets[i];

        denied += target->state == STATE_DENIED;
        unhealthy += invocation->by_serving ? !is_serving(target) : target->state != STATE_OK;
    }
    if (denied > 0 && denied == invocation->count) {
        if (is_metrics)
            print_error("%s: %s", invocation->targets[0].mount->mountpoint, explain_error(-EACCES));
        return EXIT_CANNOT_ASK;
    }
    /* Metrics describe trouble, and must reach their file when there is some. */
    return unhealthy > denied && !is_metrics ? EXIT_TROUBLE : EXIT_OK;
}

static void collect_failure(struct control_errand *errand, json_object *failure)
{
    json_object_array_add(container_of(errand, struct json_errand, errand)->failures,
                          json_object_get(failure));
}

static void collect_earlier_failure(struct control_errand *errand, json_object *failure)
{
    json_object_array_add(container_of(errand, struct json_errand, errand)->earlier_failures,
                          json_object_get(failure));
}

static enum exit_status wait_for_mount(const struct invocation *invocation,
                                       const struct mount *mount, uint64_t deadline,
                                       json_object *entry)
{
    AUTO_FREE char *path = invocation->path ? path_from_root(mount, invocation->place.path) : NULL;
    struct json_errand job = {
        .errand.mount = mount,
        .errand.command = invocation->command,
        .errand.path = path ? path : "",
        .errand.deadline = deadline,
        .errand.stall_limit = NO_LIMIT,
        .errand.show_progress = strcmp(invocation->command, "sync") == 0 && isatty(STDERR_FILENO),
        .errand.failed = invocation->json ? collect_failure : print_failure,
        .errand.recalled = invocation->json ? collect_earlier_failure : print_earlier_failure,
    };

    add_name(entry, "mountpoint", mount->mountpoint);
    job.failures = add_array(entry, "failures");
    job.earlier_failures = add_array(entry, "earlier_failures");

    int error = run_errand(&job.errand);
    add_count(entry, "failure_count", job.errand.failures);
    add_flag(entry, "finished", !error);
    if (error) {
        print_error("%s: %s", mount->mountpoint, explain_error(error));
        return error == -EACCES || error == -EAGAIN ? EXIT_CANNOT_ASK
               : error == -ETIMEDOUT                ? EXIT_TIMED_OUT
                                                    : EXIT_TROUBLE;
    }
    if (job.errand.failures && !invocation->json)
        print_error("%s: %" PRIu64 " of the %sdeletes and writes failed", mount->mountpoint,
                    job.errand.failures, job.errand.creation_failed ? "creations, " : "");
    return job.errand.failures ? EXIT_TROUBLE : EXIT_OK;
}

static enum exit_status wait_for_all(const struct invocation *invocation)
{
    AUTO_PUT json_object *document = json_object_new_object();
    json_object *mounts = add_array(document, "mounts");
    uint64_t deadline = monotonic_now() + invocation->timeout;
    enum exit_status worst = EXIT_OK;

    for (size_t i = 0; i < invocation->count; i++) {
        const struct mount *mount = invocation->targets[i].mount;
        json_object *entry = json_object_new_object();

        json_object_array_add(mounts, entry);
        worst = max_u64(worst, wait_for_mount(invocation, mount, deadline, entry));
    }
    if (invocation->json) {
        AUTO_FREE char *text = format_message(document);
        puts(text);
    }
    return worst;
}

static enum exit_status run_top(struct invocation *invocation)
{
    invocation->top.json = invocation->json;
    invocation->top.patience = invocation->timeout;

    int error = top_run(&invocation->top, invocation->targets, invocation->count);
    return !error ? EXIT_OK : error == -EACCES || error == -ENOENT ? EXIT_CANNOT_ASK : EXIT_TROUBLE;
}

static enum exit_status run(struct invocation *invocation)
{
    if (invocation->is_top)
        return run_top(invocation);
    return invocation->waits ? wait_for_all(invocation) : show(invocation);
}

int main(int argc, char **argv)
{
    struct invocation invocation = {.top.interval = SECOND};
    enum exit_status result = EXIT_CANNOT_ASK;

    if (parse_arguments(&invocation, argc, argv) && select_targets(&invocation))
        result = run(&invocation);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        print_error("cannot write the output: %s", strerror(errno));
        result = EXIT_CANNOT_ASK;
    }
    for (size_t i = 0; i < invocation.count; i++)
        json_object_put(invocation.targets[i].report);
    free(invocation.targets);
    free(invocation.place.path);
    mount_table_clear(&invocation.table);
    return result;
}

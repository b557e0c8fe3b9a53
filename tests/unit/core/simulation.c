/*
 * The seeded simulation. A seed picks a server, options, faults, and what several processes and a
 * second client do. harness/model.h judges every answer and RPC on the way; at the end, with the
 * faults over, the mount must agree with the server exactly.
 */
#include "harness/world.h"
#include "workload.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define READERS 4

struct scenario scenario;
static char replay_hint[512];
static bool is_eager;

static uint64_t random_latency(void)
{
    if (scenario.cut_until > loop_now(test_loop))
        return scenario.cut_until - loop_now(test_loop) + random_below(scenario.latency);
    if (random_percent(scenario.stall_percent))
        return random_below(4 * SECOND);
    return 1 + random_below(random_percent(20) ? 8 * scenario.latency : scenario.latency);
}

static void plan_rpc(struct rpc *rpc)
{
    static const int refusals[] = {-EIO, -EIO, -EROFS, -ETIMEDOUT};
    enum backend_op_kind kind = rpc->op->kind;

    rpc->call_delay = random_latency();
    rpc->reply_delay = random_latency();
    rpc->is_spoilt = random_percent(scenario.lie_percent);
    if (random_percent(scenario.loss_percent))
        rpc->losses = 1 + random_below(2);
    if (!random_percent(scenario.failure_percent))
        return;
    /* A backend that fails an open has no file to give. */
    if (kind != OP_OPEN && kind != OP_CREATE && random_percent(40))
        rpc->timeout = -EIO;
    else if (is_eager && kind != OP_LOOKUP && random_percent(50))
        rpc->refusal = random_percent(50) ? -ENOSPC : -EDQUOT;
    else
        rpc->refusal = refusals[random_below(ARRAY_SIZE(refusals))];
}

static uint64_t kernel_delay(void)
{
    if (scenario.storm && random_percent(25))
        return random_below(2 * scenario.latency);
    return random_percent(85) ? 0
                              : random_below(random_percent(80) ? MILLISECOND : 30 * MILLISECOND);
}

static uint64_t preemption(void)
{
    return random_percent(80) ? 0 : random_below(10 * scenario.latency);
}

static struct personality choose_personality(void)
{
    static const uint64_t ticks[] = {0, 4 * MILLISECOND, SECOND};
    static const unsigned page_sizes[] = {4, 7, 20, 100};
    struct personality chosen = {0};

    /* One statement each, because an initializer's order of evaluation is not defined. */
    chosen.store.clock_tick = ticks[random_below(ARRAY_SIZE(ticks))];
    chosen.store.counts_changes = random_percent(25);
    chosen.store.hashed_order = random_percent(50);
    chosen.cookies = random_percent(40) ? COOKIES_STABLE : random_below(COOKIES_STUCK);
    chosen.page_size = page_sizes[random_below(ARRAY_SIZE(page_sizes))];
    chosen.names_only = random_percent(10);
    chosen.costly_attrs = random_percent(25);
    chosen.no_dir_attrs = random_percent(20);
    chosen.needs_paths = !is_eager && random_percent(20);
    chosen.keeps_unlinked = random_percent(chosen.needs_paths ? 80 : 5);
    chosen.verifies_removals = random_percent(30);
    chosen.gives_dir_before = random_percent(50);
    chosen.atomic_dir_before = chosen.store.counts_changes && random_percent(70);
    chosen.buffered = is_eager || (!chosen.needs_paths && random_percent(50));
    chosen.has_big_files = is_eager;
    chosen.has_tickets = is_eager && random_percent(10);
    if (chosen.buffered) {
        chosen.transfer_size = random_percent(50) ? 2 + random_below(8) : 0;
        chosen.short_transfers = random_percent(30);
    }
    if (is_eager && random_percent(4))
        chosen.transfer_size = MEBIBYTE;
    chosen.can_peek = !chosen.needs_paths && random_percent(70);
    chosen.xattrs = chosen.needs_paths   ? XATTRS_ANY
                    : random_percent(50) ? XATTRS_POSIX_ACLS
                                         : XATTRS_USER;
    chosen.lies = random_percent(is_eager ? 5 : 10);
    return chosen;
}

static struct core_config choose_config(void)
{
    struct core_config config = core_default_config();

    if (random_percent(30)) {
        config.acregmin = config.acdirmin = random_below(2) * SECOND;
        config.acregmax = config.acdirmax = config.acregmin * 3;
    }
    if (config.acdirmax == 0 || random_percent(10))
        config.deletes = DELETE_SYNC;
    else if (random_percent(30))
        config.deletes = DELETE_EAGER;
    if (random_percent(15))
        config.lookup_cache = random_percent(50) ? LOOKUP_CACHE_POSITIVE : LOOKUP_CACHE_NONE;
    if (random_percent(25))
        config.cache_size = 1024 << random_below(6);
    if (random_percent(25))
        config.max_inflight = 1 + random_below(8);
    config.prefetch = random_percent(85);
    config.server_permissions = random_percent(30);
    config.creates = is_eager ? CREATE_EAGER : CREATE_SYNC;
    return config;
}

static void choose_scenario(void)
{
    scenario = (struct scenario){0};
    scenario.latency = MILLISECOND << random_below(5);
    scenario.stall_percent = random_percent(25) ? 1 : 0;
    scenario.loss_percent = random_percent(35) ? 5 : 0;
    scenario.failure_percent = random_percent(25) ? 1 + random_below(4) : 0;
    scenario.kills = random_percent(25);
    scenario.second_client = random_percent(60);
    scenario.ends_abruptly = random_percent(5);
    scenario.shells = 1 + random_below(random_percent(90) ? 4 : SHELLS_MAX);
    scenario.links = random_percent(35);
    scenario.storm = scenario.links && random_percent(50);
    scenario.shells += scenario.storm && scenario.shells < 4 ? 2 : 0;
    scenario.nameless_percent = random_percent(10) ? 100 : 3;
    scenario.lie_percent = server.personality.lies ? 1 + random_below(15) : 0;
    trace("scenario: links %d, lies %u%%, buffer %d, prefetch %d, server permissions %d",
          scenario.links + scenario.storm, scenario.lie_percent, server.personality.buffered,
          model.config.prefetch, model.config.server_permissions);
    trace("scenario: losses %u%%, failures %u%%, kills %d, second client %d, %u shells",
          scenario.loss_percent, scenario.failure_percent, scenario.kills, scenario.second_client,
          scenario.shells);
}

static void check_tree(struct process *process, const char *path)
{
    struct stored_file *file = store_resolve(path);
    char contents[CONTENTS_MAX];
    struct names names;
    struct backend_attr attr;
    int error = sys_stat(process, path, &attr);

    require(!error && (attr.inode == file->id || (is_eager && !model.enabled)) &&
                attr.mode == file->attr.mode && attr.size == file->attr.size,
            "in the end, stat of '%s' gives %d or wrong attributes", path, error);
    if (S_ISREG(attr.mode))
        require(read_file(process, path, contents) == 0 && strcmp(contents, file->contents) == 0,
                "in the end, '%s' does not read as it is on the server", path);
    if (!S_ISDIR(attr.mode))
        return;
    error = list_names(process, path, &names);
    require(!error, "in the end, listing '%s' gives %d", path, error);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *child = xasprintf("%s%s%s", path, *path ? "/" : "", names.items[i]);
        check_tree(process, child);
    }
    names_clear(&names);
}

static void check_shared_fetch(void)
{
    struct core_job *readers[READERS];

    remote_fill("shared", 30);
    pass_time(STILL);
    require(run_stat(process_new(ALICE), "shared") == 0, "a new directory is not found");
    server_reset_counts();
    for (size_t i = 0; i < READERS; i++) {
        readers[i] = job_start(process_new(ALICE), run_ls, "shared");
        pass_time(random_below(2 * ROUND_TRIP));
    }
    for (size_t i = 0; i < READERS; i++)
        require(job_wait(readers[i]) == 30, "a reader of a still directory fails");
    require(server.listings == 1 || model.config.cache_size < core_default_config().cache_size,
            "P3: %d readers of a still directory cause %u listings", READERS, server.listings);
}

static struct tally {
    const char *what;
    const unsigned *count;
    bool is_rare, needs_trees;
    uint64_t total;
} tallies[] = {
    {"lookups", .count = &model.names_seen},
    {"passes", .count = &model.passes},
    {"passes after a walker's pause", .count = &model.pauses},
    {"early removals", .count = &model.early_removals},
    {"early removals of directories", .count = &model.early_rmdirs},
    {"late failures", .count = &model.late_failures},
    {"reads", .count = &model.reads},
    {"writes that had to be stable", .count = &model.writes_stored},
    {"writes that sync DIR waited for", .count = &model.writes_synced},
    {"opens of files with several names", .count = &model.linked_opens},
    {"early creations", &model.early_creations, .needs_trees = true},
    {"names and attributes in trees", &model.tree_views, .needs_trees = true},
    {"reads in trees", &model.tree_reads, .needs_trees = true},
    {"rights of other users in trees", &model.strangers, .needs_trees = true},
    {"names and files that a sync had to store", &model.synced_names, .needs_trees = true},
    {"directories that a change had to follow", &model.ordered_changes, .needs_trees = true},
    {"failures that a sync had to name", &model.named_failures, .needs_trees = true},
    {"changes refused after a failure", &model.refused_changes, .needs_trees = true},
    {"trees that became ordinary", &model.trees_ended, .needs_trees = true},
    {"opens of a successor", &model.successors, .is_rare = true},
    {"accepted: ESTALE after another client's change", &model.stale_calls, .is_rare = true},
    {"accepted: opens that reached a name's former file", &model.stragglers, .is_rare = true},
    {"accepted: names hidden by a shared stamp", &model.hidden_names, .is_rare = true},
    {"accepted: seeds in which the model could not tell two files apart", &model.given_up,
     .is_rare = true, .needs_trees = true},
    {"accepted: names missed in a renamed directory", &model.lost_dirs, .is_rare = true},
};

static void add_tallies(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(tallies); i++)
        tallies[i].total += *tallies[i].count;
}

/* False if a long run has left a check unused. */
static bool report_tallies(uint64_t seeds)
{
    bool is_whole = true;

    for (size_t i = 0; i < ARRAY_SIZE(tallies); i++) {
        if (tallies[i].needs_trees && !is_eager)
            continue;
        printf("%9ju %s\n", (uintmax_t)tallies[i].total, tallies[i].what);
        is_whole &= tallies[i].total > 0 || tallies[i].is_rare ||
                    tallies[i].needs_trees != is_eager || seeds < 500;
    }
    return is_whole;
}

static void check_structure(void)
{
    const char *rule = kernel.core ? core_check(kernel.core) : NULL;

    require(!rule, "the core's structure: %s", rule);
}

static void run_seed(uint64_t seed)
{
    seed_random(seed);

    struct personality personality = choose_personality();
    struct core_config config = choose_config();
    world_start(&personality, &config);
    trace("server: cookies %d, page %u, tick %ju, counter %d, paths %d, keeps unlinked %d",
          personality.cookies, personality.page_size, (uintmax_t)personality.store.clock_tick,
          personality.store.counts_changes, personality.needs_paths, personality.keeps_unlinked);
    trace("options: acdirmax %ju, cache_size %ju, max_inflight %u", (uintmax_t)config.acdirmax,
          (uintmax_t)config.cache_size, config.max_inflight);
    choose_scenario();
    model.rights_never_change = !is_eager;
    server.plan = plan_rpc;
    kernel.delay = kernel_delay;
    kernel.preemption = preemption;
    kernel.caches_nothing = random_percent(20);
    if (is_eager)
        run_tree_workload();
    else
        run_workload();
    if (kernel.core && is_eager && random_percent(25)) {
        trace("the daemon is told to stop");
        world_shut_down();
        add_tallies();
        kernel_abort();
    }
    if (!kernel.core) {
        world_free();
        return;
    }
    world_settle();
    if (personality.lies) {
        world_stop();
        return;
    }

    trace("the faults are over");
    server.plan = NULL;
    kernel.delay = kernel.preemption = NULL;
    if (is_eager) {
        ctl_sync(process_new(0), "");
        require(ctl_sync(process_new(0), "") == 0, "in the end, a second sync fails");
    }
    pass_time(max_u64(config.acdirmax, config.acregmax) + STILL);
    check_tree(process_new(0), "");
    check_shared_fetch();
    add_tallies();
    world_stop();
}

static void explain_replay(int signal_number)
{
    ssize_t ignored = write(STDOUT_FILENO, replay_hint, strlen(replay_hint));

    (void)ignored;
    if (signal_number)
        raise(signal_number);
}

static void fail_seed(void)
{
    explain_replay(0);
    _exit(EXIT_FAILURE);
}

/* A sanitizer calls this when it finds an error. */
void on_sanitizer_summary(const char *summary) __asm__("__sanitizer_report_error_summary");

void on_sanitizer_summary(const char *summary)
{
    fprintf(stderr, "%s\n", summary);
    explain_replay(0);
}

static void explain_crashes(void)
{
    static const int signals[] = {SIGABRT, SIGSEGV, SIGTERM};
    struct sigaction action = {.sa_handler = explain_replay, .sa_flags = SA_RESETHAND}, old;

    /* A sanitizer's handler says more, so it stays. */
    for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
        if (sigaction(signals[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            sigaction(signals[i], &action, NULL);
}

static bool parse_number(const char *word, uint64_t *number)
{
    char *end;

    *number = strtoull(word, &end, 10);
    return *word >= '0' && *word <= '9' && !*end;
}

int main(int argc, char **argv)
{
    uint64_t first, count = 1;
    const char *program_name = argv[0];

    is_eager = argc > 1 && strcmp(argv[1], "--eager") == 0;
    argc -= is_eager;
    argv += is_eager;
    tracing = argc == 3 && strcmp(argv[1], "--trace") == 0;
    if (argc != 3 || !parse_number(argv[tracing ? 2 : 1], &first) ||
        (!tracing && !parse_number(argv[2], &count))) {
        fprintf(stderr, "usage: %s [--eager] FIRST_SEED COUNT\n       %s [--eager] --trace SEED\n",
                program_name, program_name);
        return 2;
    }
    on_broken = fail_seed;
    after_step = check_structure;
    explain_crashes();
    for (uint64_t done = 0; done < count; done++) {
        uintmax_t seed = first + done;
        snprintf(replay_hint, sizeof(replay_hint),
                 "Seed %ju failed. Replay it with: %s%s --trace %ju\n%ju passed, 1 failed\n", seed,
                 program_name, is_eager ? " --eager" : "", seed, (uintmax_t)done);
        run_seed(seed);
    }
    replay_hint[0] = '\0';
    if (!report_tallies(count)) {
        printf("No seed reached one of these\n0 passed, 1 failed\n");
        return EXIT_FAILURE;
    }
    printf("%ju passed, 0 failed\n", (uintmax_t)count);
    return EXIT_SUCCESS;
}

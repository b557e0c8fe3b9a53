/* Runs each test in a world of its own. */
#include "suite.h"

#include <stdio.h>
#include <stdlib.h>

static void fail_test(void)
{
    fail();
}

static void run_case(void **state)
{
    const struct test *test = *state;

    test->run();
    if (test_loop)
        world_stop();
}

int run_suite(const struct test *tests, size_t count, int argc, char **argv)
{
    struct CMUnitTest *cases = xzalloc(count * sizeof(*cases));

    for (size_t i = 0; i < count; i++)
        cases[i] = (struct CMUnitTest){tests[i].name, run_case, .initial_state = (void *)&tests[i]};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    on_broken = fail_test;

    int failures = _cmocka_run_group_tests(basename(argv[0]), cases, count, NULL, NULL);
    free(cases);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}

struct process *alice(void)
{
    return process_new(ALICE);
}

struct process *bob(void)
{
    return process_new(BOB);
}

struct process *root(void)
{
    return process_new(0);
}

void mount_with_files(const struct personality *personality, const struct core_config *config,
                      unsigned count)
{
    world_start(personality, config);
    remote_fill("d", count);
    pass_time(STILL);
}

struct core_config eager_config(void)
{
    struct core_config config = core_default_config();

    config.creates = CREATE_EAGER;
    return config;
}

void mount_with_new_tree(struct personality personality)
{
    struct core_config config = eager_config();

    personality.buffered = true;
    mount_with_files(&personality, &config, 2);
    assert_ok(sys_mkdir(alice(), "t"));
    /* The first change may wait to learn the rights and the default ACL. */
    assert_ok(run_touch(alice(), "t/first"));
    assert_ok(sys_unlink(alice(), "t/first"));
    world_settle();
    server_reset_counts();
}

unsigned changes_sent(void)
{
    unsigned count = server.sent[OP_SETATTR] + server.sent[OP_WRITE];

    for (int kind = OP_CREATE; kind <= OP_RENAME; kind++)
        count += server.sent[kind];
    return count;
}

int set_mode(struct process *process, const char *path, uint32_t mode)
{
    return sys_setattr(process, path, SET_MODE, &(struct backend_attr){.mode = mode});
}

void unlink_range(struct process *process, const char *dir, unsigned first, unsigned end)
{
    for (unsigned i = first; i < end; i++)
        assert_ok(sys_unlink(process, text("%s/f%u", dir, i)));
}

struct rpc *await_rpc(enum backend_op_kind kind, const char *name)
{
    for (unsigned waited = 0; waited < 10000; waited++) {
        list_for_each (rpc, &server.rpcs, struct rpc, link)
            if (rpc_matches(rpc, kind, name) && rpc->held_by &&
                (rpc->runs > 0 || rpc->held_by->action == HOLD_CALL))
                return rpc;
        pass_time(MILLISECOND);
    }
    broken("no %s is held", op_kind_name(kind));
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

const char *sorted_listing(const char *path)
{
    struct names names;
    const char *joined = "";

    assert_ok(list_names(alice(), path, &names));
    if (names.count > 0)
        qsort(names.items, names.count, sizeof(*names.items), compare_names);
    for (size_t i = 0; i < names.count; i++)
        joined = text("%s%s%s", joined, i ? " " : "", names.items[i]);
    names_clear(&names);
    return joined;
}

const char *contents_of(const char *path)
{
    char contents[CONTENTS_MAX];

    assert_ok(read_file(alice(), path, contents));
    return text("%s", contents);
}

uint64_t inode_at(const char *path)
{
    struct backend_attr attr;

    assert_ok(sys_stat(alice(), path, &attr));
    return attr.inode;
}

const struct core_stats *stats(void)
{
    return core_stats(kernel.core);
}

bool is_early(struct process *process, program *remove, const char *path)
{
    AUTO_FREE char *name = xstrdup(basename(path));
    struct rule *held = hold_calls(remove == sys_rmdir ? OP_RMDIR : OP_UNLINK, name);
    struct core_job *job = job_start(process, remove, path);

    pass_time(10 * ROUND_TRIP);

    bool early = job->ended.happened;
    lift(held);
    job_wait(job);
    world_settle();
    return early;
}

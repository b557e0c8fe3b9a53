/* P5 for cleanups that are made of many short runs, or of many small trees. */
#include "suite.h"

#define LONG_RUN 16
#define JOBS 200

/* Gives a process that has just had a long run, and has ended it. */
static struct process *after_long_run(struct process *process)
{
    mount_with_files(NULL, NULL, 100);
    assert_int_equal(run_ls(process, "d"), 100);
    unlink_range(process, "d", 0, LONG_RUN);
    assert_ok(run_touch(process, "marker"));
    return process;
}

/* Removes two files, of which the first must wait. */
static bool second_is_early(struct process *process, unsigned first)
{
    assert_false(is_early(process, sys_unlink, text("d/f%u", first)));
    return is_early(process, sys_unlink, text("d/f%u", first + 1));
}

static void the_run_after_a_long_one_is_early_from_its_second_removal(void)
{
    assert_true(second_is_early(after_long_run(alice()), 20));
}

static void short_runs_do_not_keep_a_caller_in_bulk(void)
{
    struct process *process = after_long_run(alice());

    for (unsigned second = 0; second < 8; second++) {
        bool early = second_is_early(process, 20 + 2 * second);

        assert_true(second < 3 ? early : second < 5 || !early);
        assert_ok(run_touch(process, "marker"));
        pass_time(SECOND);
    }
}

static void a_short_run_stops_being_early_when_the_long_one_is_forgotten(void)
{
    struct process *process = after_long_run(alice());

    assert_true(second_is_early(process, 20));
    pass_time(5 * SECOND);
    assert_false(is_early(process, sys_unlink, "d/f22"));
}

static void only_a_sibling_of_the_same_user_shares_that(void)
{
    struct process *xargs = alice(), *other_user = child_new(xargs);

    other_user->uid = other_user->gid = BOB;
    after_long_run(child_new(xargs));
    assert_true(second_is_early(child_new(xargs), 20));
    assert_false(second_is_early(other_user, 22));
    assert_false(second_is_early(child_new(alice()), 24));
    assert_false(second_is_early(xargs, 26));
}

static void the_children_of_init_are_not_siblings(void)
{
    struct process *init = alice();

    init->pid = 1;
    after_long_run(child_new(init));
    assert_false(second_is_early(child_new(init), 20));
}

static void a_late_failure_makes_siblings_wait_again(void)
{
    struct process *xargs = alice(), *rm = child_new(xargs);

    after_long_run(child_new(xargs));
    refuse_calls(OP_UNLINK, "f21", -EPERM);
    unlink_range(rm, "d", 20, 22);
    world_settle();
    assert_false(second_is_early(child_new(xargs), 22));
    assert_fails(run_sync_dir(alice(), "d"), EPERM);
}

/* `rm *.part; rm lock` */
static void a_siblings_first_removal_waits_for_the_earlier_ones(void)
{
    struct process *shell = alice();

    mount_with_files(NULL, NULL, 30);
    assert_int_equal(run_ls(alice(), "d"), 30);
    struct rule *held = hold_calls(OP_UNLINK, "f19");
    unlink_range(child_new(shell), "d", 0, 20);

    struct core_job *rm = job_start(child_new(shell), sys_unlink, "d/f29");
    assert_waits(rm);
    assert_non_null(store_resolve("d/f29"));
    lift(held);
    assert_ok(job_wait(rm));
}

static uint64_t removal_time;

static void delay_removals(struct rpc *rpc)
{
    if (rpc->op->kind == OP_UNLINK)
        rpc->call_delay += removal_time;
}

/* `rm -r job*`. Gives the hundredths of a round trip that each operand took. */
static uint64_t remove_jobs(unsigned depth, uint64_t delay)
{
    world_start(NULL, NULL);
    for (unsigned i = 0; i < JOBS; i++)
        remote_tree(text("job%03u", i), depth, 1, 5);
    pass_time(STILL);
    assert_int_equal(run_ls(alice(), ""), JOBS);
    removal_time = delay;
    server.plan = delay_removals;

    struct process *rm = alice();
    uint64_t began = loop_now(test_loop);
    for (unsigned i = 0; i < JOBS; i++) {
        assert_ok(run_rm_r(rm, text("job%03u", i)));
        assert_null(store_resolve(text("job%03u", i)));
    }
    return (loop_now(test_loop) - began) * 100 / ROUND_TRIP / JOBS;
}

static void each_small_tree_costs_little_more_than_one_round_trip(void)
{
    assert_at_most(remove_jobs(0, 0), 125);
    world_stop();
    assert_at_most(remove_jobs(2, 0), 150);
}

static void rmdirs_learn_to_stay_behind_slow_removals(void)
{
    assert_at_most(remove_jobs(0, ROUND_TRIP / 5), 160);
    assert_in_range(server.sent[OP_RMDIR], JOBS + 1, JOBS + JOBS / 8);
}

static struct core_job *start_rm_r(struct rule **held,
                                   struct rule *(*hold)(enum backend_op_kind, const char *))
{
    mount_with_files(NULL, NULL, 20);
    remote_fill("d/e", 30);
    *held = hold(OP_UNLINK, "f29");

    struct core_job *rm = job_start(alice(), run_rm_r, "d");
    await_rpc(OP_UNLINK, "f29");
    assert_waits(rm);
    return rm;
}

static void rmdirs_are_sent_without_the_replies_and_end_after_them(void)
{
    struct rule *held;
    struct core_job *rm = start_rm_r(&held, hold_replies);

    assert_null(store_resolve("d"));
    lift(held);
    assert_ok(job_wait(rm));
    assert_int_equal(server.sent[OP_RMDIR], 2);
}

static void rmdirs_that_came_too_soon_are_sent_again(void)
{
    struct rule *held;
    struct core_job *rm = start_rm_r(&held, hold_calls);

    assert_int_equal(server.sent[OP_RMDIR], 2);
    lift(held);
    assert_ok(job_wait(rm));
    assert_null(store_resolve("d"));
    assert_int_equal(stats()->late_failures, 0);
}

static void a_file_that_came_meanwhile_fails_the_second_try_too(void)
{
    struct rule *held;
    struct core_job *rm = start_rm_r(&held, hold_calls);

    remote_write("d/e/theirs", "precious");
    lift(held);
    assert_fails(job_wait(rm), ENOTEMPTY);
    assert_reads("d/e/theirs", "precious");
    assert_fails(run_sync_dir(alice(), "d"), ENOTEMPTY);
}

/* Another client takes the last file, so the RMDIRs succeed before its removal is run. */
static void a_removal_that_its_rmdir_overtook_is_no_failure(void)
{
    for (unsigned recreated = 0; recreated < 2; recreated++) {
        mount_with_files(NULL, NULL, 20);
        remote_fill("d/e", 30);

        struct rule *file = hold_calls(OP_UNLINK, "f29"), *dirs = hold_calls(OP_RMDIR, NULL);
        struct core_job *rm = job_start(alice(), run_rm_r, "d");
        await_rpc(OP_RMDIR, "d");
        pass_time(2 * ROUND_TRIP);
        assert_ok(remote_remove("d/e/f29"));
        lift(dirs);
        assert_waits(rm);
        assert_null(store_resolve("d"));
        if (recreated)
            remote_fill("d", 1);
        lift(file);
        assert_ok(job_wait(rm));
        assert_int_equal(stats()->late_failures, 0);
        assert_int_equal(store_resolve("d/f0") != NULL, recreated);
        world_stop();
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(the_run_after_a_long_one_is_early_from_its_second_removal),
        TEST(short_runs_do_not_keep_a_caller_in_bulk),
        TEST(a_short_run_stops_being_early_when_the_long_one_is_forgotten),
        TEST(only_a_sibling_of_the_same_user_shares_that),
        TEST(the_children_of_init_are_not_siblings),
        TEST(a_late_failure_makes_siblings_wait_again),
        TEST(a_siblings_first_removal_waits_for_the_earlier_ones),
        TEST(each_small_tree_costs_little_more_than_one_round_trip),
        TEST(rmdirs_learn_to_stay_behind_slow_removals),
        TEST(rmdirs_are_sent_without_the_replies_and_end_after_them),
        TEST(rmdirs_that_came_too_soon_are_sent_again),
        TEST(a_file_that_came_meanwhile_fails_the_second_try_too),
        TEST(a_removal_that_its_rmdir_overtook_is_no_failure),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

/* P10: the order in which a new tree reaches the server, and what waits for it. */
#include "suite.h"

static const struct personality nfs = {.can_peek = true};

/* Long enough for all that is not held up to be sent. */
static void let_it_run(void)
{
    pass_time(SECOND + 20 * ROUND_TRIP);
}

static void siblings_are_sent_together_and_after_their_parent(void)
{
    mount_with_new_tree(nfs);

    struct rule *parent = hold_replies(OP_MKDIR, "sub"), *children = hold_replies(OP_CREATE, NULL);
    assert_early(sys_mkdir(alice(), "t/sub"));
    for (unsigned i = 0; i < 8; i++)
        assert_early(write_file(alice(), text("t/sub/f%u", i), "data"));
    let_it_run();
    assert_int_equal(server.sent[OP_CREATE], 0);
    lift(parent);
    let_it_run();
    assert_int_equal(server.sent[OP_CREATE], 8);
    lift(children);
}

/* So whoever sees the marker at the top of a tree sees all that was made below before it. */
static void nothing_overtakes_an_earlier_change_that_lies_deeper(void)
{
    mount_with_new_tree(nfs);

    struct rule *held = hold_calls(OP_WRITE, NULL);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(write_file(alice(), "t/sub/file", "data"));
    assert_early(run_touch(alice(), "t/done"));
    let_it_run();
    assert_non_null(store_resolve("t/sub/file"));
    assert_null(store_resolve("t/done"));
    lift(held);
    let_it_run();
    assert_non_null(store_resolve("t/done"));
}

static void a_deeper_change_need_not_wait_for_a_shallower_one(void)
{
    mount_with_new_tree(nfs);
    hold_calls(OP_CREATE, "slow");
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(run_touch(alice(), "t/slow"));
    assert_early(write_file(alice(), "t/sub/file", "data"));
    let_it_run();
    assert_stored("t/sub/file", "data");
}

static void a_chmod_that_shuts_others_out_comes_first(void)
{
    mount_with_new_tree(nfs);
    assert_early(sys_mkdir(alice(), "t/sub"));
    let_it_run();

    struct rule *held = hold_calls(OP_SETATTR, NULL);
    assert_early(set_mode(alice(), "t/sub", 0700));
    assert_early(write_file(alice(), "t/sub/secret", "data"));
    let_it_run();
    assert_null(store_resolve("t/sub/secret"));
    lift(held);
    let_it_run();
    assert_stored("t/sub/secret", "data");
}

static void a_file_is_never_open_to_others_with_what_was_written_after_its_chmod(void)
{
    mount_with_new_tree(nfs);
    assert_early(run_touch(alice(), "t/key"));
    let_it_run();

    struct rule *held = hold_calls(OP_WRITE, NULL);
    assert_early(set_mode(alice(), "t/key", 0600));
    assert_early(write_file(alice(), "t/key", "secret"));
    await_rpc(OP_WRITE, NULL);
    assert_int_equal(store_resolve("t/key")->attr.mode, S_IFREG | 0600);
    lift(held);
}

static void a_chmod_that_lets_others_in_comes_last(void)
{
    struct process *careful = alice();

    mount_with_new_tree(nfs);
    careful->umask = 077;

    struct rule *held = hold_calls(OP_WRITE, NULL);
    assert_early(sys_mkdir(careful, "t/sub"));
    assert_early(write_file(careful, "t/sub/file", "data"));
    assert_early(set_mode(careful, "t/sub", 0755));
    let_it_run();
    assert_int_equal(store_resolve("t/sub")->attr.mode, S_IFDIR | 0700);
    lift(held);
    let_it_run();
    assert_int_equal(store_resolve("t/sub")->attr.mode, S_IFDIR | 0755);
}

static void a_directory_gets_its_mtime_after_a_file_that_was_renamed_into_it(void)
{
    const struct backend_attr times = {.mtime = {200, 0}};

    mount_with_new_tree(nfs);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(run_touch(alice(), "t/sub/file"));
    assert_early(sys_setattr(alice(), "t", SET_MTIME, &times));
    assert_early(sys_rename(alice(), "t/sub/file", "t/file"));
    assert_early(sys_setattr(alice(), "t", SET_MTIME, &times));

    struct rule *held = hold_calls(OP_CREATE, "file");
    let_it_run();
    lift(held);
    assert_ok(run_sync_dir(alice(), "t"));
    assert_int_equal(store_resolve("t")->attr.mtime.seconds, 200);
}

static void a_read_only_file_and_directory_are_filled_first(void)
{
    struct process *process = alice();

    mount_with_new_tree(nfs);
    assert_early(sys_mkdir(process, "t/sub"));
    process->umask = 0222;
    assert_early(write_file(process, "t/sub/object", "data"));
    assert_ok(set_mode(process, "t/sub", 0555));
    assert_ok(run_sync_dir(process, "t"));
    assert_stored("t/sub/object", "data");
    assert_int_equal(store_resolve("t/sub/object")->attr.mode, S_IFREG | 0444);
    assert_int_equal(store_resolve("t/sub")->attr.mode, S_IFDIR | 0555);
}

static void two_trees_take_turns(void)
{
    mount_with_new_tree(nfs);
    assert_ok(sys_mkdir(alice(), "u"));

    struct rule *held = hold_calls(OP_WRITE, NULL);
    assert_ok(write_file(alice(), "t/file", "data"));
    struct core_job *job = job_start(alice(), run_touch, "u/done");
    let_it_run();
    assert_null(store_resolve("u/done"));
    lift(held);
    assert_ok(job_wait(job));
    assert_early(write_file(alice(), "u/file", "data"));
    assert_ok(write_file(alice(), "t/last", "data"));
    assert_stored("u/file", "data");
}

static void two_users_do_not_wait_for_each_other(void)
{
    mount_with_new_tree(nfs);
    hold_calls(OP_CREATE, "slow");
    assert_early(run_touch(alice(), "t/slow"));
    assert_ok(sys_mkdir(bob(), "u"));
    assert_ok(write_file(bob(), "u/file", "data"));
    assert_ok(run_sync_dir(bob(), "u"));
    assert_ok(run_touch(bob(), "done"));
    assert_stored("u/file", "data");
}

static int publish(struct process *process, const char *path)
{
    return sys_rename(process, path, "final");
}

static void assert_follows_the_tree(program *change, const char *path)
{
    struct rule *held = hold_calls(OP_WRITE, NULL);

    assert_early(write_file(alice(), text("t/for%u", server.rule_count), "data"));
    await_rpc(OP_WRITE, NULL);
    server_reset_counts();

    struct core_job *job = job_start(alice(), change, path);
    assert_waits(job);
    assert_int_equal(changes_sent(), 0);
    lift(held);
    assert_ok(job_wait(job));
}

static void a_change_outside_waits_for_the_tree(void)
{
    mount_with_new_tree(nfs);
    assert_follows_the_tree(run_touch, "done");
    assert_follows_the_tree(sys_unlink, "d/f0");
    assert_follows_the_tree(sys_symlink, "d/link");
    assert_follows_the_tree(publish, "t");
    assert_int_equal(remote_count("final"), 4);
}

static void an_unlock_waits_for_the_tree(void)
{
    struct descriptor lock;

    mount_with_new_tree(nfs);
    assert_ok(sys_open(alice(), "d/f0", O_RDWR, &lock));
    assert_ok(sys_lock(&lock, F_WRLCK, false));
    assert_early(write_file(alice(), "t/file", "data"));
    assert_ok(sys_lock(&lock, F_UNLCK, false));
    assert_stored("t/file", "data");

    assert_ok(sys_lock(&lock, F_WRLCK, false));
    assert_early(write_file(alice(), "t/second", "data"));
    assert_ok(sys_close(&lock));
    assert_stored("t/second", "data");
}

static void a_change_outside_waits_for_a_file_that_is_still_open(void)
{
    struct descriptor file;

    mount_with_new_tree(nfs);
    assert_early(sys_open(alice(), "t/log", O_WRONLY | O_CREAT, &file));
    assert_early(sys_write(&file, "so far"));
    assert_ok(run_touch(alice(), "done"));
    assert_stored("t/log", "so far");
    assert_ok(sys_close(&file));
}

static void a_rename_of_an_unsent_file_is_a_guarded_create(void)
{
    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/file", "old"));
    assert_early(write_file(alice(), "t/file.tmp", "new"));
    assert_early(sys_rename(alice(), "t/file.tmp", "t/file"));
    world_settle();
    assert_stored("t/file", "new");
    assert_int_equal(server.sent[OP_CREATE], 1);
    assert_int_equal(server.sent[OP_RENAME], 0);

    assert_early(write_file(alice(), "t/file.tmp", "newer"));
    assert_ok(sys_rename(alice(), "t/file.tmp", "t/file"));
    assert_stored("t/file", "newer");
    assert_int_equal(server.sent[OP_RENAME], 1);
}

static void a_tree_that_is_being_sent_can_be_removed(void)
{
    mount_with_new_tree(nfs);
    assert_early(sys_mkdir(alice(), "t/sub"));
    for (unsigned i = 0; i < 40; i++) {
        assert_early(write_file(alice(), text("t/sub/f%u", i), "data"));
        pass_time(10 * MILLISECOND);
    }
    assert_in_range(server.sent[OP_CREATE], 10, 30);

    uint64_t began = loop_now(test_loop);
    assert_ok(run_rm_r(alice(), "t"));
    assert_null(store_resolve("t"));
    assert_at_most(loop_now(test_loop) - began, 25 * ROUND_TRIP);
}

static void a_name_is_used_again_after_its_removal(void)
{
    mount_with_new_tree(nfs);

    struct rule *held = hold_replies(OP_CREATE, "file");
    assert_early(write_file(alice(), "t/file", "first"));
    await_rpc(OP_CREATE, "file");

    struct core_job *removal = job_start(alice(), sys_unlink, "t/file");
    let_it_run();
    lift(held);
    assert_ok(job_wait(removal));
    assert_ok(write_file(alice(), "t/file", "second"));
    assert_ok(run_sync_dir(alice(), "t"));
    assert_stored("t/file", "second");
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(siblings_are_sent_together_and_after_their_parent),
        TEST(nothing_overtakes_an_earlier_change_that_lies_deeper),
        TEST(a_deeper_change_need_not_wait_for_a_shallower_one),
        TEST(a_chmod_that_shuts_others_out_comes_first),
        TEST(a_file_is_never_open_to_others_with_what_was_written_after_its_chmod),
        TEST(a_chmod_that_lets_others_in_comes_last),
        TEST(a_directory_gets_its_mtime_after_a_file_that_was_renamed_into_it),
        TEST(a_read_only_file_and_directory_are_filled_first),
        TEST(two_trees_take_turns),
        TEST(two_users_do_not_wait_for_each_other),
        TEST(a_change_outside_waits_for_the_tree),
        TEST(an_unlock_waits_for_the_tree),
        TEST(a_change_outside_waits_for_a_file_that_is_still_open),
        TEST(a_rename_of_an_unsent_file_is_a_guarded_create),
        TEST(a_tree_that_is_being_sent_can_be_removed),
        TEST(a_name_is_used_again_after_its_removal),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

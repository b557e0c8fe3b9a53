/* P5 under delete=eager: every removal that the server is known to allow may be early. */
#include "suite.h"

static void mount_eager(unsigned files)
{
    struct core_config config = core_default_config();

    config.deletes = DELETE_EAGER;
    mount_with_files(NULL, &config, files);
}

static void a_lone_removal_is_early_even_for_a_caller_without_a_name(void)
{
    struct process *nameless = alice();

    mount_eager(2);
    nameless->pid = nameless->thread = 0;
    assert_true(is_early(alice(), sys_unlink, "d/f0"));
    assert_true(is_early(nameless, sys_unlink, "d/f1"));
}

static void the_last_rmdir_is_early_and_sync_tells_the_truth(void)
{
    mount_eager(3);
    refuse_calls(OP_UNLINK, "f1", -EPERM);
    assert_ok(run_rm_r(alice(), "d"));
    assert_fails(run_stat(bob(), "d"), ENOENT);
    assert_fails(run_sync_dir(alice(), ""), EPERM);
    assert_ok(run_sync_dir(alice(), ""));
    assert_lists("d", "f1");
}

static void a_directory_that_came_back_reports_what_failed_in_it(void)
{
    mount_eager(3);
    refuse_calls(OP_UNLINK, "f1", -EPERM);
    assert_ok(run_rm_r(alice(), "d"));
    world_settle();
    assert_fails(run_sync_dir(alice(), "d"), EPERM);
}

static void what_the_server_would_refuse_is_refused_at_once(void)
{
    mount_eager(1);
    remote_fill("e", 1)->read_only = true;
    assert_fails(sys_unlink(alice(), "e/f0"), EACCES);
    assert_fails(sys_rmdir(alice(), "d"), ENOTEMPTY);
    assert_fails(sys_unlink(alice(), "d/missing"), ENOENT);
    assert_int_equal(stats()->early_removals, 0);
}

static void an_rmdir_is_early_only_while_the_directory_is_known_empty(void)
{
    mount_eager(0);
    assert_ok(sys_mkdir(alice(), "new"));
    assert_true(is_early(alice(), sys_rmdir, "new"));

    assert_lists("d", "");
    remote_write("d/theirs", "precious");
    pass_time(2 * SECOND);
    assert_fails(sys_rmdir(alice(), "d"), ENOTEMPTY);
}

static void a_directory_that_was_listed_long_ago_is_not_known_empty(void)
{
    struct process *poller = alice();

    mount_eager(0);
    assert_ok(run_ls(poller, "d"));
    remote_write("d/theirs", "precious");
    pass_time(20 * SECOND);
    assert_fails(sys_rmdir(poller, "d"), ENOTEMPTY);
}

static void a_run_of_rmdirs_is_read_ahead_and_refuses_the_full_ones(void)
{
    struct process *rmdir = alice();

    mount_eager(0);
    for (unsigned i = 0; i < 300; i++)
        remote_fill(text("d/e%03u", i), i % 100 == 50);
    assert_int_equal(run_ls(alice(), "d"), 300);

    uint64_t began = loop_now(test_loop);
    for (unsigned i = 0; i < 300; i++)
        assert_fails(sys_rmdir(rmdir, text("d/e%03u", i)), i % 100 == 50 ? ENOTEMPTY : 0);
    assert_ok(run_sync_dir(rmdir, "d"));
    assert_at_most((loop_now(test_loop) - began) / ROUND_TRIP, 45);
    assert_lists("d", "e050 e150 e250");
}

static void a_lone_removal_takes_a_file_that_changed_since_it_was_seen(void)
{
    struct core_config config = core_default_config();

    config.deletes = DELETE_EAGER;
    mount_with_files(&(struct personality){.verifies_removals = true}, &config, 2);
    assert_int_equal(run_ls_l(alice(), "d"), 2);
    remote_write("d/f0", "appended");
    remote_write("d/draft", "new");
    assert_ok(remote_rename("d/draft", "d/f1"));
    pass_time(SECOND);
    unlink_range(alice(), "d", 0, 2);
    assert_ok(run_sync_dir(alice(), "d"));
    assert_int_equal(remote_count("d"), 0);
}

/* `find -exec rm`, where starting each process takes half a round trip. */
static void lone_removals_stay_early_after_their_listing_has_aged(void)
{
    mount_eager(1000);
    assert_int_equal(run_ls(alice(), "d"), 1000);
    for (unsigned i = 0; i < 1000; i++) {
        unlink_range(alice(), "d", i, i + 1);
        pass_time(ROUND_TRIP / 2);
    }
    assert_in_range(stats()->early_removals, 930, 1000);
}

/* Each removal of a directory waits for those in it, so none may be added once it has begun. */
static void a_directory_that_comes_back_under_another_name_holds_nothing_up(void)
{
    mount_eager(0);
    remote_fill("d/x", 1);

    struct rule *held = hold_replies(OP_UNLINK, "f0");
    assert_ok(run_rm_r(alice(), "d/x"));
    await_rpc(OP_UNLINK, "f0");
    assert_ok(remote_rename("d/x", "y"));
    assert_ok(remote_rename("d", "y/d"));
    struct core_job *rm = job_start(alice(), run_rm_r, "y");
    pass_time(20 * ROUND_TRIP);
    lift(held);
    assert_ok(job_wait(rm));
    assert_ok(run_touch(alice(), "done"));
    assert_null(store_resolve("y"));
}

static void other_changes_still_wait_for_earlier_removals(void)
{
    mount_eager(1);

    struct rule *held = hold_calls(OP_UNLINK, "f0");
    assert_ok(run_rm_r(alice(), "d"));
    struct core_job *marker = job_start(alice(), run_touch, "done");
    struct core_job *reuse = job_start(bob(), sys_mkdir, "d");
    assert_waits(marker);
    assert_waits(reuse);
    lift(held);
    assert_ok(job_wait(marker));
    assert_ok(job_wait(reuse));
    assert_lists("d", "");
}

static void an_open_file_still_gets_its_stand_in_first(void)
{
    struct descriptor file;
    char contents[CONTENTS_MAX];

    mount_eager(1);
    assert_ok(sys_open(bob(), "d/f0", O_RDONLY, &file));
    assert_ok(run_rm_r(alice(), "d"));
    assert_int_equal(stats()->early_removals, 0);
    assert_ok(sys_read(&file, contents));
    assert_string_equal(contents, "old");
    sys_close(&file);
}

static void a_removals_late_reply_does_not_bring_back_a_directorys_mode(void)
{
    struct core_config config = core_default_config();
    struct backend_attr attr;

    config.deletes = DELETE_EAGER;
    mount_with_files(&(struct personality){.store.clock_tick = 1000 * SECOND}, &config, 1);
    struct rule *held = hold_replies(OP_UNLINK, "f0");
    assert_ok(sys_unlink(alice(), "d/f0"));
    await_rpc(OP_UNLINK, "f0");
    assert_ok(set_mode(root(), "d", 0700));
    lift(held);
    world_settle();
    assert_ok(sys_stat(root(), "d", &attr));
    assert_int_equal(attr.mode, S_IFDIR | 0700);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_lone_removal_is_early_even_for_a_caller_without_a_name),
        TEST(a_removals_late_reply_does_not_bring_back_a_directorys_mode),
        TEST(the_last_rmdir_is_early_and_sync_tells_the_truth),
        TEST(a_directory_that_came_back_reports_what_failed_in_it),
        TEST(what_the_server_would_refuse_is_refused_at_once),
        TEST(an_rmdir_is_early_only_while_the_directory_is_known_empty),
        TEST(a_directory_that_was_listed_long_ago_is_not_known_empty),
        TEST(a_run_of_rmdirs_is_read_ahead_and_refuses_the_full_ones),
        TEST(a_lone_removal_takes_a_file_that_changed_since_it_was_seen),
        TEST(lone_removals_stay_early_after_their_listing_has_aged),
        TEST(a_directory_that_comes_back_under_another_name_holds_nothing_up),
        TEST(other_changes_still_wait_for_earlier_removals),
        TEST(an_open_file_still_gets_its_stand_in_first),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

/* P5: what waits for removals that were answered early, and what happens when one fails. */
#include "suite.h"

#define FILES 40

static struct rule *held;

/* Empties a directory as Alice, with the call that removes f30 held back. */
static struct rpc *leave_one_pending_in(const char *dir)
{
    held = hold_calls(OP_UNLINK, "f30");
    held->times = 1;
    assert_ok(run_rm_all(alice(), dir));
    pass_time(3 * ROUND_TRIP);
    assert_int_equal(stats()->backlog, 1);
    return await_rpc(OP_UNLINK, "f30");
}

static struct rpc *leave_one_pending(void)
{
    mount_with_files(NULL, NULL, FILES);
    remote_write("other", "old");
    remote_chmod("other", 0666, ALICE, ALICE);
    return leave_one_pending_in("d");
}

static void fail_late(struct rpc *rpc, int error)
{
    rpc->refusal = error;
    rpc_reply(rpc);
    world_settle();
}

static void a_pending_removal_is_hidden_from_everybody(void)
{
    leave_one_pending();
    for (unsigned round = 0; round < 2; round++) {
        assert_fails(run_stat(bob(), "d/f30"), ENOENT);
        assert_fails(sys_unlink(bob(), "d/f30"), ENOENT);
        assert_ok(run_ls(bob(), "d"));
        kernel_drop_caches();
        pass_time(100 * SECOND);
    }
    assert_non_null(store_resolve("d/f30"));
}

static void refresh_does_not_reveal_a_pending_removal(void)
{
    leave_one_pending();
    assert_ok(ctl_refresh(root(), ""));
    assert_fails(run_stat(bob(), "d/f30"), ENOENT);
    assert_lists("d", "");
}

static void the_last_rmdir_waits_for_everything_beneath(void)
{
    world_start(NULL, NULL);
    remote_fill("d", 20);
    remote_mkdir("d/a");
    remote_fill("d/a/b", FILES);
    held = hold_replies(OP_UNLINK, "f30");

    struct core_job *rm = job_start(alice(), run_rm_r, "d");
    await_rpc(OP_UNLINK, "f30");
    assert_waits(rm);
    lift(held);
    assert_ok(job_wait(rm));
    assert_null(store_resolve("d"));
}

static void one_refused_file_fails_rm_r_and_stays_listed(void)
{
    world_start(NULL, NULL);
    remote_tree("d", 2, 3, 10);
    remote_write("d/d1/d2/refused", "kept");
    refuse_calls(OP_UNLINK, "refused", -EPERM);
    pass_time(STILL);
    assert_fails(run_rm_r(alice(), "d"), ENOTEMPTY);
    assert_ok(run_stat(alice(), "d/d1/d2/refused"));
    assert_lists("d", "d1");
    assert_lists("d/d1", "d2");
    assert_lists("d/d1/d2", "refused");
    assert_int_equal(logged("d/d1/d2/refused", strerror(EPERM)), 1);
}

static void a_file_made_elsewhere_meanwhile_fails_rm_r(void)
{
    world_start(NULL, NULL);
    remote_fill("d", 20);
    remote_fill("d/sub", FILES);
    held = hold_calls(OP_UNLINK, "f30");

    struct core_job *rm = job_start(alice(), run_rm_r, "d");
    await_rpc(OP_UNLINK, "f30");
    assert_waits(rm);
    remote_write("d/sub/theirs", "precious");
    lift(held);
    assert_fails(job_wait(rm), ENOTEMPTY);
    assert_reads("d/sub/theirs", "precious");
}

static int rename_other_to(struct process *process, const char *path)
{
    return sys_rename(process, "other", path);
}

static int link_other_to(struct process *process, const char *path)
{
    return sys_link(process, "other", path);
}

static int chmod_other(struct process *process, const char *unused)
{
    (void)unused;
    return sys_setattr(process, "other", SET_MODE, &(struct backend_attr){.mode = 0600});
}

static int truncate_other(struct process *process, const char *unused)
{
    (void)unused;
    return run_touch(process, "other");
}

static int write_other(struct process *process, const char *unused)
{
    struct descriptor file;
    int error = sys_open(process, "other", O_WRONLY, &file);

    (void)unused;
    if (error)
        return error;
    error = sys_write(&file, "done");
    sys_close(&file);
    return error;
}

static int unlink_other(struct process *process, const char *unused)
{
    (void)unused;
    return sys_unlink(process, "other");
}

static program *const changes[] = {run_touch,   sys_mkdir,       sys_symlink,
                                   sys_mkfifo,  rename_other_to, link_other_to,
                                   chmod_other, truncate_other,  write_other};
#define CHANGES_THAT_MAKE_A_NAME 6

static void check_waits_for_removal(uid_t uid, program *change, const char *path)
{
    leave_one_pending();

    struct backend_attr before = store_resolve("other")->attr;
    struct core_job *job = job_start(process_new(uid), change, path);
    assert_waits(job);
    assert_null(store_resolve("done"));
    assert_non_null(store_resolve("other"));
    assert_true(attr_same_version(&before, &store_resolve("other")->attr));
    lift(held);
    assert_ok(job_wait(job));
}

static void reusing_a_name_waits_for_its_removal(void)
{
    for (size_t i = 0; i < CHANGES_THAT_MAKE_A_NAME; i++) {
        check_waits_for_removal(BOB, changes[i], "d/f30");
        assert_int_equal(inode_at("d/f30"), store_resolve("d/f30")->id);
        world_stop();
    }
}

static void a_users_changes_wait_for_that_users_removals(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(changes); i++) {
        check_waits_for_removal(ALICE, changes[i], "done");
        world_stop();
    }
}

/* Removing a lock file is an unlock. */
static void a_lone_removal_waits_for_its_users_earlier_ones(void)
{
    check_waits_for_removal(ALICE, unlink_other, "");
}

static struct descriptor locked;

static int unlock(struct process *unused, const char *how)
{
    (void)unused;
    return strcmp(how, "close") == 0 ? sys_close(&locked) : sys_lock(&locked, F_UNLCK, false);
}

static void an_unlock_waits_for_its_users_removals(void)
{
    for (int by_closing = 0; by_closing < 2; by_closing++) {
        mount_with_files(NULL, NULL, FILES);

        struct stored_file *file = remote_write("lock", "");
        assert_ok(sys_open(alice(), "lock", O_RDWR, &locked));
        assert_ok(sys_lock(&locked, F_WRLCK, false));
        leave_one_pending_in("d");
        struct core_job *job = job_start(NULL, unlock, by_closing ? "close" : "unlock");
        pass_time(20 * ROUND_TRIP);
        assert_int_not_equal(file->lock_owner, 0);
        lift(held);
        assert_ok(job_wait(job));
        world_settle();
        assert_int_equal(file->lock_owner, 0);
        if (!by_closing)
            sys_close(&locked);
        world_stop();
    }
}

static void other_users_and_readers_do_not_wait(void)
{
    leave_one_pending();
    assert_ok(write_file(bob(), "d/bobs", "data"));
    assert_reads("other", "old");
    assert_int_equal(stats()->backlog, 1);
}

static void a_change_does_not_wait_for_later_removals(void)
{
    leave_one_pending();
    remote_fill("e", FILES);

    struct core_job *touch = job_start(alice(), run_touch, "done");
    assert_waits(touch);
    hold_calls(OP_UNLINK, "f35");
    job_start(alice(), run_rm_all, "e");
    pass_time(SECOND);
    lift(held);
    assert_ok(job_wait(touch));
}

static int move_d(struct process *process, const char *path)
{
    return sys_rename(process, "d", path);
}

static void another_user_can_move_a_directory_with_removals_pending(void)
{
    mount_with_files(&(struct personality){.needs_paths = true, .keeps_unlinked = true}, NULL,
                     FILES);
    leave_one_pending_in("d");

    struct core_job *move = job_start(bob(), move_d, "e");
    pass_time(10 * ROUND_TRIP);
    lift(held);
    assert_ok(job_wait(move));
    world_settle();
    assert_int_equal(remote_count("e"), 0);
}

static int move_spare_to(struct process *process, const char *path)
{
    return sys_rename(process, "spare", path);
}

static void a_directory_that_looks_empty_can_be_removed_or_replaced(void)
{
    for (int replacing = 0; replacing < 2; replacing++) {
        leave_one_pending();
        remote_mkdir("spare");

        struct core_job *job = job_start(bob(), replacing ? move_spare_to : sys_rmdir, "d");
        assert_waits(job);
        lift(held);
        assert_ok(job_wait(job));
        world_stop();
    }
}

static void files_made_again_at_once_all_survive(void)
{
    mount_with_files(NULL, NULL, 200);
    assert_ok(run_rm_all(alice(), "d"));
    for (unsigned i = 200; i-- > 0;)
        assert_ok(write_file(i % 2 ? alice() : bob(), text("d/f%u", i), "new"));
    world_settle();
    for (unsigned i = 0; i < 200; i++)
        assert_string_equal(store_resolve(text("d/f%u", i))->contents, "new");
}

static void a_late_enoent_is_success(void)
{
    leave_one_pending();
    assert_ok(remote_remove("d/f30"));
    lift(held);
    assert_ok(run_sync_dir(alice(), "d"));
    assert_int_equal(stats()->late_failures, 0);
}

static void check_failure(void *visits, const struct core_late_failure *failure)
{
    assert_string_equal(failure->path, "d/f30");
    assert_fails(failure->error, EIO);
    ++*(unsigned *)visits;
}

static void a_late_failure_puts_the_name_back_and_is_logged(void)
{
    struct rpc *rpc = leave_one_pending();
    unsigned visits = 0;

    assert_lists("d", "");
    assert_fails(run_stat(alice(), "d/f30"), ENOENT);
    fail_late(rpc, -EIO);
    assert_ok(run_stat(alice(), "d/f30"));
    assert_lists("d", "f30");
    assert_int_equal(logged("d/f30", strerror(EIO)), 1);
    assert_int_equal(core_unreported_failures(kernel.core, 0), 1);
    core_each_late_failure(kernel.core, 0, check_failure, &visits);
    assert_int_equal(visits, 1);
}

static void exclusive_reuse_of_a_name_whose_removal_fails_loses_nothing(void)
{
    struct rpc *rpc = leave_one_pending();
    struct core_job *job = job_start(bob(), sys_mkdir, "d/f30");

    assert_waits(job);
    fail_late(rpc, -EIO);
    assert_fails(job_wait(job), EEXIST);
    assert_reads("d/f30", "old");
}

static void syncing_a_directory_waits_and_reports_once(void)
{
    static program *const ways[] = {run_sync_dir, ctl_sync};

    for (size_t i = 0; i < 2 * ARRAY_SIZE(ways); i++) {
        struct rpc *rpc = leave_one_pending();
        const char *path = i < ARRAY_SIZE(ways) ? "d" : "";
        program *sync = ways[i % ARRAY_SIZE(ways)];

        remote_mkdir("d2");
        assert_ok(run_stat(alice(), "d2"));
        assert_ok(sync(root(), "d2"));
        struct core_job *job = job_start(root(), sync, path);
        assert_waits(job);
        fail_late(rpc, -EIO);
        assert_fails(job_wait(job), EIO);
        if (sync == ctl_sync)
            assert_string_equal(last_failure, "d/f30");
        assert_ok(sync(root(), path));
        assert_int_equal(core_unreported_failures(kernel.core, 0), 0);
        world_stop();
    }
}

static void a_failure_is_reported_only_where_it_happened_even_after_a_move(void)
{
    fail_late(leave_one_pending(), -EIO);
    assert_ok(sys_rename(alice(), "d", "e"));
    assert_ok(sys_mkdir(alice(), "d"));
    kernel_drop_caches();
    assert_ok(run_sync_dir(alice(), "d"));
    assert_fails(run_sync_dir(alice(), "e"), EIO);
}

static void a_killed_sync_does_not_swallow_the_report(void)
{
    struct rpc *rpc = leave_one_pending();
    struct core_job *job = job_start(alice(), run_sync_dir, "d");

    assert_waits(job);
    kernel_kill(job->process);
    fail_late(rpc, -EIO);
    assert_fails(run_sync_dir(alice(), "d"), EIO);
}

static void thousands_of_failures_hide_none_elsewhere(void)
{
    fail_late(leave_one_pending(), -EIO);
    remote_fill("e", 3000);
    refuse_calls(OP_UNLINK, NULL, -EIO)->skip = 20;
    run_rm_all(alice(), "e");
    world_settle();
    assert_fails(run_sync_dir(alice(), "e"), EIO);
    assert_fails(run_sync_dir(alice(), "d"), EIO);
    assert_int_equal(run_ls(alice(), "e"), 2980);
}

static void a_removal_whose_reply_is_lost_succeeds_and_spares_a_new_file(void)
{
    for (int recreated = 0; recreated < 2; recreated++) {
        mount_with_files(NULL, NULL, 1);
        hold_replies(OP_UNLINK, NULL);

        struct core_job *rm = job_start(alice(), sys_unlink, "d/f0");
        struct rpc *rpc = await_rpc(OP_UNLINK, NULL);
        if (recreated)
            remote_write("d/f0", "theirs");
        rpc_run(rpc);
        rpc_reply(rpc);
        assert_ok(job_wait(rm));
        assert_lists("d", recreated ? "f0" : "");
        world_stop();
    }
}

static void a_re_sent_early_removal_spares_a_new_file(void)
{
    struct rpc *rpc = leave_one_pending();

    rpc_run(rpc);
    remote_write("d/f0", "theirs");
    remote_write("d/f30", "theirs");
    rpc_run(rpc);
    rpc_reply(rpc);
    world_settle();
    assert_reads("d/f30", "theirs");
    assert_lists("d", "f0 f30");
}

static void a_conditional_removal_spares_a_file_that_was_rewritten(void)
{
    mount_with_files(&(struct personality){.verifies_removals = true}, NULL, FILES);
    leave_one_pending_in("d");
    remote_write("d/f30", "theirs");
    lift(held);
    world_settle();
    assert_reads("d/f30", "theirs");
    assert_int_not_equal(run_sync_dir(alice(), "d"), 0);
}

static void a_conditional_removal_knows_of_this_mounts_own_writes(void)
{
    mount_with_files(&(struct personality){.verifies_removals = true}, NULL, FILES);
    assert_int_equal(run_ls_l(alice(), "d"), FILES);
    assert_ok(write_file(alice(), "d/f30", "rewritten"));
    assert_ok(sys_link(alice(), "d/f31", "d/link"));
    assert_ok(run_rm_r(alice(), "d"));
}

static void shutting_down_finishes_the_backlog(void)
{
    leave_one_pending();
    core_shut_down(kernel.core);
    pass_time(SECOND);
    assert_false(core_is_finished(kernel.core));
    lift(held);
    pass_time(SECOND);
    assert_true(core_is_finished(kernel.core));
    assert_false(core_log_unfinished(kernel.core));
    assert_int_equal(remote_count("d"), 0);
    world_free();
}

static void giving_up_logs_what_is_left_and_answers_every_request(void)
{
    leave_one_pending();
    hold_calls(OP_LIST, NULL);
    job_start(alice(), run_touch, "done");
    job_start(bob(), sys_rmdir, "d");
    pass_time(SECOND);
    core_shut_down(kernel.core);
    assert_true(core_log_unfinished(kernel.core));
    assert_int_equal(logged("d/f30", ""), 1);
    world_free();
}

static void a_failure_while_shutting_down_makes_it_unclean(void)
{
    struct rpc *rpc = leave_one_pending();

    core_shut_down(kernel.core);
    fail_late(rpc, -EIO);
    assert_true(core_is_finished(kernel.core));
    assert_true(core_log_unfinished(kernel.core));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_pending_removal_is_hidden_from_everybody),
        TEST(refresh_does_not_reveal_a_pending_removal),
        TEST(the_last_rmdir_waits_for_everything_beneath),
        TEST(one_refused_file_fails_rm_r_and_stays_listed),
        TEST(a_file_made_elsewhere_meanwhile_fails_rm_r),
        TEST(reusing_a_name_waits_for_its_removal),
        TEST(a_users_changes_wait_for_that_users_removals),
        TEST(a_lone_removal_waits_for_its_users_earlier_ones),
        TEST(an_unlock_waits_for_its_users_removals),
        TEST(other_users_and_readers_do_not_wait),
        TEST(a_change_does_not_wait_for_later_removals),
        TEST(another_user_can_move_a_directory_with_removals_pending),
        TEST(a_directory_that_looks_empty_can_be_removed_or_replaced),
        TEST(files_made_again_at_once_all_survive),
        TEST(a_late_enoent_is_success),
        TEST(a_late_failure_puts_the_name_back_and_is_logged),
        TEST(exclusive_reuse_of_a_name_whose_removal_fails_loses_nothing),
        TEST(syncing_a_directory_waits_and_reports_once),
        TEST(a_failure_is_reported_only_where_it_happened_even_after_a_move),
        TEST(a_killed_sync_does_not_swallow_the_report),
        TEST(thousands_of_failures_hide_none_elsewhere),
        TEST(a_removal_whose_reply_is_lost_succeeds_and_spares_a_new_file),
        TEST(a_re_sent_early_removal_spares_a_new_file),
        TEST(a_conditional_removal_spares_a_file_that_was_rewritten),
        TEST(a_conditional_removal_knows_of_this_mounts_own_writes),
        TEST(shutting_down_finishes_the_backlog),
        TEST(giving_up_logs_what_is_left_and_answers_every_request),
        TEST(a_failure_while_shutting_down_makes_it_unclean),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

/* P10: a creation that fails late is reported, harms nothing, and stops its user's changes. */
#include "suite.h"

static const struct personality nfs = {.can_peek = true};

static void fail_a_file(int error)
{
    struct rule *refusal = refuse_calls(OP_CREATE, "bad", error);

    assert_early(write_file(alice(), "t/bad", "data"));
    world_settle();
    lift(refusal);
}

static void a_failure_stops_its_users_changes_until_a_sync_reports_it(void)
{
    mount_with_new_tree(nfs);
    fail_a_file(-ENOSPC);
    assert_int_equal(logged("t/bad", "No space"), 1);
    assert_fails(run_touch(alice(), "t/next"), ENOSPC);
    assert_fails(run_touch(alice(), "done"), ENOSPC);
    assert_fails(sys_unlink(alice(), "d/f0"), ENOSPC);
    assert_fails(write_file(alice(), "d/f0", "new"), ENOSPC);
    assert_fails(sys_rename(alice(), "t", "final"), ENOSPC);
    assert_reads("d/f0", "old");
    assert_ok(run_touch(bob(), "his"));

    assert_ok(run_sync_dir(alice(), "d"));
    assert_fails(run_touch(alice(), "done"), ENOSPC);
    assert_fails(run_sync_dir(alice(), "t"), ENOSPC);
    assert_ok(run_sync_dir(alice(), "t"));
    assert_lists("t", "");
    assert_ok(write_file(alice(), "t/bad", "again"));
    assert_stored("t/bad", "again");
}

static void any_other_cause_refuses_with_eio(void)
{
    mount_with_new_tree(nfs);
    fail_a_file(-EINVAL);
    assert_fails(sys_mkdir(alice(), "other"), EIO);
    assert_fails(ctl_sync(alice(), ""), EINVAL);
    assert_string_equal(last_failure, "t/bad");
}

static void a_removal_that_waits_for_a_failing_copy_is_refused(void)
{
    mount_with_new_tree(nfs);
    refuse_calls(OP_WRITE, NULL, -EDQUOT);
    assert_early(write_file(alice(), "t/f0", "old"));
    assert_fails(run_rm_all(alice(), "d"), EDQUOT);
    assert_int_equal(remote_count("d"), 2);
    assert_fails(ctl_sync(alice(), ""), EDQUOT);
}

static void the_original_in_the_same_tree_outlives_a_failing_copy(void)
{
    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/original", "data"));
    world_settle();
    refuse_calls(OP_CREATE, "copy", -ENOSPC);
    assert_early(write_file(alice(), "t/copy", "data"));
    sys_unlink(alice(), "t/original");
    assert_fails(run_sync_dir(alice(), "t"), ENOSPC);
    assert_stored("t/original", "data");
    assert_lists("t", "original");
}

static void a_failed_directory_stands_for_all_below_it(void)
{
    mount_with_new_tree(nfs);
    refuse_calls(OP_MKDIR, "sub", -EDQUOT);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(sys_mkdir(alice(), "t/sub/deeper"));
    assert_early(write_file(alice(), "t/sub/deeper/file", "data"));
    assert_early(write_file(alice(), "t/beside", "data"));
    assert_fails(ctl_sync(alice(), "t"), EDQUOT);
    assert_int_equal(kernel.reported_failures, 1);
    assert_string_equal(last_failure, "t/sub");
    assert_stored("t/beside", "data");
    assert_lists("t", "beside");
    assert_fails(run_stat(alice(), "t/sub/deeper/file"), ENOENT);
}

static void a_sync_of_a_directory_that_fails_reports_it(void)
{
    struct stream stream;

    mount_with_new_tree(nfs);
    refuse_calls(OP_MKDIR, "sub", -ENOSPC);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(sys_mkdir(alice(), "t/sub/deeper"));
    assert_early(sys_opendir(alice(), "t/sub/deeper", &stream));
    assert_true(sys_fsyncdir(&stream) < 0);
    sys_closedir(&stream);
}

static void only_briskctl_lets_root_clear_a_users_failure(void)
{
    mount_with_new_tree(nfs);
    fail_a_file(-ENOSPC);
    assert_ok(run_sync_dir(bob(), "t"));
    assert_ok(ctl_sync(bob(), ""));
    assert_fails(run_sync_dir(root(), "t"), ENOSPC);
    assert_fails(run_touch(alice(), "done"), ENOSPC);
    assert_fails(ctl_sync(root(), ""), ENOSPC);
    assert_ok(run_touch(alice(), "done"));
}

static void a_file_that_is_stored_in_part_never_passes_fsync(void)
{
    struct descriptor file;

    mount_with_new_tree((struct personality){.transfer_size = 4});

    struct rule *refusal = refuse_calls(OP_WRITE, NULL, -ENOSPC);
    refusal->skip = 1;
    assert_early(write_file(alice(), "t/file", "too long"));
    assert_early(sys_open(alice(), "t/file", O_RDONLY, &file));
    assert_fails(sys_fsync(&file), ENOSPC);
    lift(refusal);
    assert_fails(run_sync_dir(alice(), "t"), ENOSPC);
    assert_true(sys_fsync(&file) < 0);
    sys_close(&file);
    assert_ok(sys_open(alice(), "t/file", O_RDONLY, &file));
    assert_true(sys_fsync(&file) < 0);
    sys_close(&file);
}

static void another_clients_names_are_left_alone(void)
{
    mount_with_new_tree(nfs);
    remote_write("t/file", "theirs");
    remote_write("t/renamed", "theirs");
    remote_write("t/linked", "theirs");
    remote_fill("t/sub", 1);
    assert_early(write_file(alice(), "t/file", "ours"));
    assert_early(write_file(alice(), "t/tmp", "ours"));
    assert_early(sys_rename(alice(), "t/tmp", "t/renamed"));
    assert_early(write_file(alice(), "t/good", "ours"));
    assert_early(sys_link(alice(), "t/good", "t/linked"));
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(write_file(alice(), "t/sub/f1", "ours"));
    assert_fails(ctl_sync(alice(), "t"), EEXIST);
    assert_int_equal(kernel.reported_failures, 4);
    assert_reads("t/file", "theirs");
    assert_reads("t/renamed", "theirs");
    assert_reads("t/linked", "theirs");
    assert_lists("t/sub", "f0");
}

static void a_removal_does_not_take_the_file_that_was_in_the_way(void)
{
    mount_with_new_tree(nfs);
    remote_write("t/file", "theirs");

    struct rule *held = hold_replies(OP_CREATE, "file");
    assert_early(write_file(alice(), "t/file", "ours"));
    await_rpc(OP_CREATE, "file");

    struct core_job *removal = job_start(alice(), sys_unlink, "t/file");
    pass_time(ROUND_TRIP);
    lift(held);
    job_wait(removal);
    assert_true(ctl_sync(alice(), "") < 0);
    assert_stored("t/file", "theirs");
}

static void a_removal_does_not_take_what_has_replaced_a_sent_file(void)
{
    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/file", "ours"));
    world_settle();
    remote_write("theirs", "theirs");
    remote_rename("theirs", "t/file");
    assert_early(sys_unlink(alice(), "t/file"));
    ctl_sync(alice(), "");
    assert_stored("t/file", "theirs");
}

static void a_write_does_not_overwrite_another_clients(void)
{
    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/file", "ours"));
    world_settle();
    remote_write("t/file", "theirs");
    assert_early(write_file(alice(), "t/file", "ours again"));
    assert_fails(ctl_sync(alice(), ""), EBUSY);
    assert_string_equal(last_failure, "t/file");
    assert_reads("t/file", "theirs");
}

static void names_that_differ_only_in_case_end_in_an_error(void)
{
    mount_with_new_tree((struct personality){.store.ignores_case = true});
    assert_early(write_file(alice(), "t/readme", "first"));
    assert_early(write_file(alice(), "t/README", "second"));
    assert_fails(ctl_sync(alice(), ""), EEXIST);
    assert_string_equal(last_failure, "t/README");
    assert_stored("t/readme", "first");
}

static void lose_replies(struct rpc *rpc)
{
    rpc->losses = 1;
}

static void lost_replies_lose_nothing(void)
{
    mount_with_new_tree(nfs);
    server.plan = lose_replies;
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(write_file(alice(), "t/sub/file", "data"));
    assert_early(sys_symlink(alice(), "t/sub/link"));
    assert_early(sys_link(alice(), "t/sub/file", "t/second"));
    assert_ok(run_sync_dir(alice(), "t"));
    assert_stored("t/second", "data");
    assert_int_equal(remote_count("t/sub"), 2);
}

/* As if the server had made the link, and the re-sent call had found it there. */
static void resend_symlink(const char *name, const char *stored_text)
{
    struct rule *held = hold_replies(OP_SYMLINK, name);

    assert_early(sys_symlink(alice(), text("t/%s", name)));

    struct backend_op *op = await_rpc(OP_SYMLINK, name)->op;
    memcpy(store_resolve(text("t/%s", name))->contents, stored_text, strlen("target"));
    op->error = -EEXIST;
    op->resent = true;
    op->handle.length = 0;
    op->attr = (struct backend_attr){0};
    lift(held);
    world_settle();
}

static void a_re_sent_symlink_is_recognised_by_its_text(void)
{
    mount_with_new_tree(nfs);
    resend_symlink("ours", "target");
    assert_int_equal(stats()->late_failures, 0);
    resend_symlink("theirs", "TARGET");
    assert_fails(ctl_sync(alice(), ""), EEXIST);
    assert_string_equal(last_failure, "t/theirs");
}

static void a_re_sent_mkdir_does_not_adopt_another_directory(void)
{
    mount_with_new_tree(nfs);
    remote_mkdir("t/roots");
    remote_fill("t/full", 1);
    remote_chmod("t/full", 0777, ALICE, ALICE);
    server.plan = lose_replies;
    assert_early(sys_mkdir(alice(), "t/roots"));
    assert_early(sys_mkdir(alice(), "t/full"));
    assert_early(run_touch(alice(), "t/roots/file"));
    assert_early(run_touch(alice(), "t/full/file"));
    assert_fails(ctl_sync(alice(), ""), EEXIST);
    assert_int_equal(kernel.reported_failures, 2);
    assert_int_equal(remote_count("t/roots"), 0);
    assert_int_equal(remote_count("t/full"), 1);
}

static void a_re_sent_mkdir_that_cannot_be_checked_gives_the_true_cause(void)
{
    mount_with_new_tree(nfs);
    server.plan = lose_replies;
    refuse_calls(OP_LOOKUP, "sub", -ETIMEDOUT);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_fails(ctl_sync(alice(), ""), ETIMEDOUT);
}

static void data_is_written_again_after_a_restart(void)
{
    mount_with_new_tree((struct personality){.transfer_size = 4});

    struct rule *held = hold_calls(OP_FSYNC, NULL);
    assert_early(write_file(alice(), "t/file", "a good many writes, none of them stable"));
    await_rpc(OP_FSYNC, NULL);

    unsigned writes = server.sent[OP_WRITE];
    server_restart();
    lift(held);
    assert_ok(run_sync_dir(alice(), "t"));
    assert_true(server.sent[OP_WRITE] > writes);
}

static void expire_ticket_at(enum backend_op_kind kind)
{
    struct rule *held = hold_calls(kind, NULL);

    assert_ok(sys_mkdir(alice(), text("u%d", kind)));
    assert_ok(sys_mkdir(alice(), text("u%d/sub", kind)));
    assert_early(write_file(alice(), text("u%d/sub/file", kind), "data"));
    await_rpc(kind, NULL);
    server.expired_uid = ALICE;
    lift(held);
    server_reset_counts();

    struct core_job *sync = job_start(root(), ctl_sync, "");
    pass_time(20 * SECOND);
    assert_at_most(server.sent[ANY_OP], 3 * 20);
    assert_int_equal(stats()->late_failures, 0);
    server.expired_uid = 0;
    assert_ok(job_wait(sync));
    assert_stored(text("u%d/sub/file", kind), "data");
}

static void creations_wait_for_a_new_ticket(void)
{
    mount_with_new_tree((struct personality){.has_tickets = true});
    expire_ticket_at(OP_CREATE);
    expire_ticket_at(OP_WRITE);
}

static void nothing_is_early_without_a_ticket(void)
{
    mount_with_new_tree((struct personality){.has_tickets = true});
    server.expired_uid = ALICE;
    assert_fails(run_touch(alice(), "t/file"), EKEYEXPIRED);
    assert_int_equal(stats()->pending_creations, 0);
    server.expired_uid = 0;
}

static void a_failure_while_shutting_down_spoils_the_exit(void)
{
    mount_with_new_tree(nfs);
    refuse_calls(OP_CREATE, "bad", -ENOSPC);
    assert_early(write_file(alice(), "t/bad", "data"));
    assert_early(write_file(alice(), "t/good", "data"));
    world_shut_down();
    assert_true(core_log_unfinished(kernel.core));
    assert_stored("t/good", "data");
    world_free();
}

static void a_waiter_may_be_killed(void)
{
    mount_with_new_tree(nfs);

    struct rule *held = hold_calls(OP_MKDIR, "sub");
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(write_file(alice(), "t/sub/file", "data"));

    struct core_job *jobs[] = {job_start(alice(), run_touch, "done"),
                               job_start(bob(), run_ls_l, "t/sub"),
                               job_start(alice(), ctl_sync, "t")};
    pass_time(SECOND);
    for (size_t i = 0; i < ARRAY_SIZE(jobs); i++) {
        kernel_kill(jobs[i]->process);
        assert_fails(job_wait(jobs[i]), EINTR);
    }
    lift(held);
    world_settle();
    assert_stored("t/sub/file", "data");
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_failure_stops_its_users_changes_until_a_sync_reports_it),
        TEST(any_other_cause_refuses_with_eio),
        TEST(a_removal_that_waits_for_a_failing_copy_is_refused),
        TEST(the_original_in_the_same_tree_outlives_a_failing_copy),
        TEST(a_failed_directory_stands_for_all_below_it),
        TEST(a_sync_of_a_directory_that_fails_reports_it),
        TEST(only_briskctl_lets_root_clear_a_users_failure),
        TEST(a_file_that_is_stored_in_part_never_passes_fsync),
        TEST(another_clients_names_are_left_alone),
        TEST(a_removal_does_not_take_the_file_that_was_in_the_way),
        TEST(a_removal_does_not_take_what_has_replaced_a_sent_file),
        TEST(a_write_does_not_overwrite_another_clients),
        TEST(names_that_differ_only_in_case_end_in_an_error),
        TEST(lost_replies_lose_nothing),
        TEST(a_re_sent_symlink_is_recognised_by_its_text),
        TEST(a_re_sent_mkdir_does_not_adopt_another_directory),
        TEST(a_re_sent_mkdir_that_cannot_be_checked_gives_the_true_cause),
        TEST(data_is_written_again_after_a_restart),
        TEST(creations_wait_for_a_new_ticket),
        TEST(nothing_is_early_without_a_ticket),
        TEST(a_failure_while_shutting_down_spoils_the_exit),
        TEST(a_waiter_may_be_killed),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

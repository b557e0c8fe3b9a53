/* P7: open files do not block deletes. And what else happens to open files: errors and locks. */
#include "suite.h"

static struct descriptor file;

static void mount_and_open(const struct personality *personality, unsigned files)
{
    mount_with_files(personality, NULL, files);
    assert_ok(sys_open(alice(), "d/f0", O_RDWR, &file));
}

static void check_usable(struct descriptor *descriptor)
{
    char contents[CONTENTS_MAX];
    struct backend_attr attr;

    pass_time(100 * SECOND);
    assert_ok(sys_write(descriptor, "still here"));
    assert_ok(sys_read(descriptor, contents));
    assert_string_equal(contents, "still here");
    assert_ok(sys_fstat(descriptor, &attr));
    assert_int_equal(attr.size, strlen(contents));
}

static void close_and_check_no_litter(void)
{
    check_usable(&file);
    assert_ok(sys_close(&file));
    world_settle();
    assert_int_equal(store_count_stand_ins(), 0);
    assert_int_equal(stats()->stand_ins, 0);
}

static void an_unlinked_file_lasts_until_its_last_close(void)
{
    struct descriptor second;
    struct backend_attr attr;

    mount_and_open(NULL, 2);
    assert_ok(sys_open(bob(), "d/f0", O_RDONLY, &second));
    assert_ok(sys_unlink(alice(), "d/f0"));
    assert_int_equal(store_count_stand_ins(), 1);
    assert_lists("d", "f1");
    assert_ok(sys_fstat(&file, &attr));
    assert_int_equal(attr.nlink, 0);
    assert_ok(sys_close(&second));
    close_and_check_no_litter();
}

static void a_backend_that_keeps_unlinked_files_needs_no_stand_in(void)
{
    mount_and_open(&(struct personality){.keeps_unlinked = true, .needs_paths = true}, 2);
    assert_ok(run_rm_r(alice(), "d"));
    assert_int_equal(server.sent[OP_RENAME], 0);
    close_and_check_no_litter();
}

static void a_file_that_is_renamed_over_stays_usable(void)
{
    mount_and_open(NULL, 2);
    remote_write("d/f1", "newer");
    assert_ok(sys_rename(alice(), "d/f1", "d/f0"));
    assert_lists("d", "f0");
    close_and_check_no_litter();
    assert_reads("d/f0", "newer");
}

static void a_failed_rename_over_an_open_file_loses_nothing(void)
{
    mount_and_open(NULL, 2);
    refuse_calls(OP_RENAME, "f1", -EIO);
    assert_fails(sys_rename(alice(), "d/f1", "d/f0"), EIO);
    assert_lists("d", "f0 f1");
    close_and_check_no_litter();
    assert_reads("d/f0", "still here");
}

static void without_links_an_open_file_is_moved_aside_and_back(void)
{
    mount_and_open(NULL, 2);
    refuse_calls(OP_LINK, NULL, -EPERM);

    struct rule *refusal = refuse_calls(OP_RENAME, "f1", -EACCES);
    assert_fails(sys_rename(alice(), "d/f1", "d/f0"), EACCES);
    assert_lists("d", "f0 f1");
    lift(refusal);
    assert_ok(sys_rename(alice(), "d/f1", "d/f0"));
    close_and_check_no_litter();
    assert_reads("d/f0", "old");
}

static int rename_f1_to(struct process *process, const char *path)
{
    return sys_rename(process, "d/f1", path);
}

static void a_rename_that_timed_out_is_not_undone_at_the_cost_of_the_new_file(void)
{
    mount_and_open(NULL, 1);

    struct stored_file *newer = remote_write("d/f1", "the only copy");
    refuse_calls(OP_LINK, NULL, -EPERM);
    hold_replies(OP_RENAME, "f1");
    struct core_job *job = job_start(alice(), rename_f1_to, "d/f0");
    struct rpc *rpc = await_rpc(OP_RENAME, "f1");
    rpc->timeout = -EIO;
    rpc_reply(rpc);
    job_wait(job);
    assert_ok(sys_close(&file));
    world_settle();
    assert_int_equal(newer->attr.nlink, 1);
}

static void renaming_over_an_open_file_never_leaves_the_name_missing(void)
{
    mount_and_open(NULL, 2);
    assert_ok(sys_rename(alice(), "d/f1", "d/f0"));

    struct history *history = history_of(store_resolve("d")->id, "f0");
    for (size_t i = 1; i < history->count; i++)
        assert_int_not_equal(history->versions[i].file, 0);
    close_and_check_no_litter();
}

static void every_link_of_an_open_file_can_be_removed(void)
{
    mount_and_open(NULL, 1);
    assert_ok(sys_link(alice(), "d/f0", "second"));
    assert_ok(sys_unlink(alice(), "d/f0"));
    assert_ok(sys_unlink(alice(), "second"));
    assert_ok(sys_rmdir(alice(), "d"));
    close_and_check_no_litter();
}

/* The kernel holds a file's lock during an unlink, but lets go when the caller is killed. */
static void a_killed_unlink_and_another_leave_one_stand_in(void)
{
    mount_and_open(NULL, 1);
    remote_mkdir("e");
    assert_ok(remote_link("d/f0", "e/second"));
    struct rule *slow = hold_replies(OP_RENAME, NULL);
    struct core_job *killed = job_start(bob(), sys_unlink, "d/f0");

    await_rpc(OP_RENAME, NULL);
    kernel_kill(killed->process);
    job_wait(killed);
    struct core_job *second = job_start(bob(), sys_unlink, "e/second");
    pass_time(10 * ROUND_TRIP);
    lift(slow);
    assert_ok(job_wait(second));
    assert_int_equal(store_count_stand_ins(), 1);
    close_and_check_no_litter();
}

static void rm_r_succeeds_around_open_files(void)
{
    struct descriptor deep;

    mount_and_open(NULL, 30);
    remote_mkdir("d/a");
    remote_fill("d/a/b", 30);
    assert_ok(sys_open(alice(), "d/a/b/f25", O_RDWR, &deep));
    assert_ok(run_rm_r(alice(), "d"));
    assert_null(store_resolve("d"));
    assert_lists("", "");
    check_usable(&deep);
    assert_ok(sys_close(&deep));
    close_and_check_no_litter();
    assert_int_equal(remote_count(""), 0);
}

static void a_moved_stand_in_is_readable_by_nobody_new(void)
{
    mount_with_files(NULL, NULL, 1);
    remote_chmod("d", 0700, ALICE, ALICE);
    assert_ok(sys_open(alice(), "d/f0", O_RDWR, &file));
    assert_ok(run_rm_r(alice(), "d"));

    struct stored_file *holder = store_file(file.inode->attr.inode)->parent;
    assert_int_equal(holder->attr.mode & 077, 0);
    assert_int_equal(holder->attr.uid, ALICE);
    close_and_check_no_litter();
}

static void rmdir_gives_ebusy_when_a_stand_in_cannot_move(void)
{
    mount_and_open(NULL, 1);
    assert_ok(sys_unlink(alice(), "d/f0"));

    struct rule *refusal = refuse_calls(OP_RENAME, NULL, -EXDEV);
    assert_fails(sys_rmdir(alice(), "d"), EBUSY);
    lift(refusal);
    close_and_check_no_litter();
    assert_ok(sys_rmdir(alice(), "d"));
}

static uint64_t up_to_three_round_trips(void)
{
    return random_percent(50) ? 0 : random_below(3 * ROUND_TRIP);
}

static void removing_right_after_a_close_leaves_no_litter(void)
{
    world_start(NULL, NULL);
    seed_random(1);
    kernel.delay = up_to_three_round_trips;

    struct process *process = alice();
    for (unsigned i = 0; i < 1000; i++) {
        assert_ok(sys_mkdir(process, "d"));
        assert_ok(write_file(process, "d/f", "data"));
        assert_ok(sys_unlink(process, "d/f"));
        assert_ok(sys_rmdir(process, "d"));
    }
    world_settle();
    assert_int_equal(remote_count(""), 0);
}

static int open_file(struct process *process, const char *path)
{
    return sys_open(process, path, O_RDWR, &file);
}

static void check_failed_or_usable(int open_error)
{
    if (open_error)
        assert_fails(open_error, ENOENT);
    else
        close_and_check_no_litter();
}

static void an_unlink_that_overtakes_an_open_spares_the_file(void)
{
    mount_with_files(NULL, NULL, 1);

    struct rule *held = hold_replies(OP_OPEN, NULL);
    struct core_job *opener = job_start(alice(), open_file, "d/f0");
    await_rpc(OP_OPEN, NULL);
    struct core_job *rm = job_start(alice(), sys_unlink, "d/f0");
    pass_time(10 * ROUND_TRIP);
    lift(held);
    assert_ok(job_wait(rm));
    check_failed_or_usable(job_wait(opener));
}

static void an_open_that_overtakes_an_unlink_fails_or_keeps_the_file(void)
{
    mount_with_files(NULL, NULL, 1);
    assert_ok(run_stat(alice(), "d/f0"));

    struct rule *held = hold_calls(OP_UNLINK, "f0");
    struct core_job *rm = job_start(alice(), sys_unlink, "d/f0");
    await_rpc(OP_UNLINK, "f0");
    struct core_job *opener = job_start(alice(), open_file, "d/f0");
    pass_time(10 * ROUND_TRIP);
    lift(held);
    assert_ok(job_wait(rm));
    check_failed_or_usable(job_wait(opener));
}

static void the_last_close_may_come_while_the_file_is_moved_aside(void)
{
    mount_and_open(NULL, 1);

    struct rule *held = hold_replies(OP_RENAME, NULL);
    struct core_job *rm = job_start(alice(), sys_unlink, "d/f0");
    await_rpc(OP_RENAME, NULL);
    assert_ok(sys_close(&file));
    pass_time(10 * ROUND_TRIP);
    lift(held);
    assert_ok(job_wait(rm));
    world_settle();
    assert_int_equal(remote_count("d"), 0);
}

/* Leaves in "d" a stand-in that a daemon with this identity made. */
static void plant_stand_in(uint64_t host_id, uint64_t daemon_id)
{
    world_start(NULL, NULL);
    kernel.host.host_id = host_id;
    kernel.host.daemon_id = daemon_id;
    remote_fill("d", 1);
    assert_ok(sys_open(alice(), "d/f0", O_RDWR, &file));
    assert_ok(sys_unlink(alice(), "d/f0"));

    struct list *first = store_resolve("d")->names.next;
    AUTO_FREE char *path =
        xasprintf("d/%s", container_of(first, struct stored_name, dir_link)->text);
    sys_close(&file);
    world_stop();
    mount_with_files(NULL, NULL, 0);
    remote_write(path, "theirs");
}

static void a_dead_daemons_stand_in_does_not_block_rmdir(void)
{
    plant_stand_in(HOST_ID, DAEMON_ID + 1);
    assert_ok(run_rm_r(alice(), "d"));
    assert_int_equal(remote_count(""), 0);
}

static void other_daemons_stand_ins_are_listed_and_left_alone(void)
{
    for (int same_host = 0; same_host < 2; same_host++) {
        plant_stand_in(same_host ? HOST_ID : HOST_ID + 1, same_host ? DAEMON_ID + 1 : DAEMON_ID);
        kernel.other_daemons_live = same_host;
        assert_int_equal(run_ls(alice(), "d"), 1);
        assert_fails(sys_rmdir(alice(), "d"), ENOTEMPTY);
        assert_int_equal(remote_count("d"), 1);
        world_stop();
    }
}

static void shutting_down_closes_files_and_removes_their_stand_ins(void)
{
    mount_and_open(NULL, 1);
    assert_ok(run_rm_r(alice(), "d"));
    inode_unref(&file.inode);
    world_settle();
    core_shut_down(kernel.core);
    pass_time(SECOND);
    assert_true(core_is_finished(kernel.core));
    assert_int_equal(remote_count(""), 0);
    assert_int_equal(server.open_files, 0);
    world_free();
}

static void a_killed_opener_leaves_nothing_open(void)
{
    mount_with_files(NULL, NULL, 1);

    struct rule *held = hold_replies(OP_OPEN, NULL);
    struct core_job *opener = job_start(alice(), open_file, "d/f0");
    await_rpc(OP_OPEN, NULL);
    kernel_kill(opener->process);
    kernel_drop_caches();
    pass_time(ROUND_TRIP);
    lift(held);
    world_settle();
    assert_int_equal(server.open_files, 0);
}

static int write_to_file(struct process *unused, const char *contents)
{
    (void)unused;
    return sys_write(&file, contents);
}

static void a_release_waits_for_a_killed_writers_call(void)
{
    mount_and_open(NULL, 1);

    struct rule *held = hold_calls(OP_WRITE, NULL);
    struct core_job *writer = job_start(file.process, write_to_file, "last words");
    await_rpc(OP_WRITE, NULL);
    kernel_kill(file.process);
    assert_fails(job_wait(writer), EINTR);
    sys_close(&file);
    pass_time(10 * ROUND_TRIP);
    lift(held);
    world_settle();
    assert_reads("d/f0", "last words");
}

static void write_errors_reach_close_and_fsync(void)
{
    mount_and_open(NULL, 1);
    assert_ok(sys_write(&file, "data"));
    refuse_calls(OP_FSYNC, NULL, -EDQUOT);
    refuse_calls(OP_FLUSH, NULL, -ENOSPC);
    assert_fails(sys_fsync(&file), EDQUOT);
    assert_fails(sys_close(&file), ENOSPC);
}

static int wait_for_lock(struct process *unused, const char *path)
{
    (void)unused;
    (void)path;
    return sys_lock(&file, F_WRLCK, true);
}

static void a_lock_wait_polls_gently_and_refreshes_the_data(void)
{
    mount_and_open(NULL, 1);
    store_resolve("d/f0")->lock_owner = 1;
    assert_fails(sys_lock(&file, F_WRLCK, false), EAGAIN);

    struct core_job *waiter = job_start(file.process, wait_for_lock, "");
    pass_time(60 * SECOND);
    assert_waits(waiter);
    assert_in_range(server.sent[OP_LOCK], 3, 600);
    remote_write("d/f0", "new");
    store_resolve("d/f0")->lock_owner = 0;
    kernel.data_drops = 0;
    assert_ok(job_wait(waiter));
    assert_int_equal(kernel.data_drops, 1);
    assert_ok(sys_close(&file));
}

static void a_lock_wait_that_was_given_up_takes_no_lock(void)
{
    for (int in_flight = 0; in_flight < 2; in_flight++) {
        mount_and_open(NULL, 1);

        struct stored_file *stored = store_resolve("d/f0");
        struct rule *held = hold_calls(in_flight ? OP_LOCK : OP_STATFS, NULL);
        stored->lock_owner = 1;
        struct core_job *waiter = job_start(file.process, wait_for_lock, "");
        assert_waits(waiter);
        kernel_kill(file.process);
        stored->lock_owner = 0;
        lift(held);
        pass_time(10 * SECOND);
        if (!in_flight)
            assert_int_equal(stored->lock_owner, 0);
        sys_close(&file);
        world_settle();
        assert_int_equal(stored->lock_owner, 0);
        world_stop();
    }
}

static void unlocking_what_is_not_held_costs_no_call(void)
{
    mount_and_open(NULL, 1);
    refuse_calls(OP_LOCK, NULL, -ENOLCK);
    assert_fails(sys_lock(&file, F_WRLCK, false), ENOLCK);
    assert_ok(sys_lock(&file, F_UNLCK, false));
    assert_ok(sys_close(&file));
    assert_int_equal(server.sent[OP_LOCK], 1);
}

static void a_lock_that_timed_out_is_unlocked_all_the_same(void)
{
    mount_and_open(NULL, 1);

    struct rule *held = hold_calls(OP_LOCK, NULL);
    struct core_job *waiter = job_start(file.process, wait_for_lock, "");
    await_rpc(OP_LOCK, NULL)->timeout = -EIO;
    lift(held);
    assert_fails(job_wait(waiter), EIO);
    assert_int_not_equal(store_resolve("d/f0")->lock_owner, 0);
    assert_ok(sys_lock(&file, F_UNLCK, false));
    assert_int_equal(store_resolve("d/f0")->lock_owner, 0);
    assert_ok(sys_close(&file));
}

static int try_to_lock(struct process *unused, const char *path)
{
    (void)unused;
    (void)path;
    return sys_lock(&file, F_WRLCK, false);
}

static void the_backend_is_told_which_locks_will_be_tried_again(void)
{
    mount_and_open(NULL, 1);
    for (int waits = 0; waits < 2; waits++) {
        struct rule *held = hold_calls(OP_LOCK, NULL);
        struct core_job *job = job_start(file.process, waits ? wait_for_lock : try_to_lock, "");

        assert_int_equal(await_rpc(OP_LOCK, NULL)->op->will_retry, waits);
        lift(held);
        assert_ok(job_wait(job));
    }
    assert_ok(sys_close(&file));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(an_unlinked_file_lasts_until_its_last_close),
        TEST(a_backend_that_keeps_unlinked_files_needs_no_stand_in),
        TEST(a_file_that_is_renamed_over_stays_usable),
        TEST(a_failed_rename_over_an_open_file_loses_nothing),
        TEST(without_links_an_open_file_is_moved_aside_and_back),
        TEST(a_rename_that_timed_out_is_not_undone_at_the_cost_of_the_new_file),
        TEST(renaming_over_an_open_file_never_leaves_the_name_missing),
        TEST(every_link_of_an_open_file_can_be_removed),
        TEST(a_killed_unlink_and_another_leave_one_stand_in),
        TEST(rm_r_succeeds_around_open_files),
        TEST(a_moved_stand_in_is_readable_by_nobody_new),
        TEST(rmdir_gives_ebusy_when_a_stand_in_cannot_move),
        TEST(removing_right_after_a_close_leaves_no_litter),
        TEST(an_unlink_that_overtakes_an_open_spares_the_file),
        TEST(an_open_that_overtakes_an_unlink_fails_or_keeps_the_file),
        TEST(the_last_close_may_come_while_the_file_is_moved_aside),
        TEST(a_dead_daemons_stand_in_does_not_block_rmdir),
        TEST(other_daemons_stand_ins_are_listed_and_left_alone),
        TEST(shutting_down_closes_files_and_removes_their_stand_ins),
        TEST(a_killed_opener_leaves_nothing_open),
        TEST(a_release_waits_for_a_killed_writers_call),
        TEST(write_errors_reach_close_and_fsync),
        TEST(a_lock_wait_polls_gently_and_refreshes_the_data),
        TEST(a_lock_wait_that_was_given_up_takes_no_lock),
        TEST(unlocking_what_is_not_held_costs_no_call),
        TEST(a_lock_that_timed_out_is_unlocked_all_the_same),
        TEST(the_backend_is_told_which_locks_will_be_tried_again),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

/* The change attribute guards a removal against other clients, and never against this mount. */
#include "suite.h"

#define FILES 30
#define LAST "d/f29"

/* Its clock never ticks, so only the change attribute shows a write that keeps the size. */
static const struct personality guarded = {
    .store = {.clock_tick = 100000 * SECOND, .counts_changes = true},
    .verifies_removals = true,
    .buffered = true,
};

static struct process *deleter;

static void mount_and_list(unsigned files)
{
    mount_with_files(&guarded, NULL, files);
    remote_write(LAST, "old");
    deleter = alice();
    remote_chmod(LAST, 0666, ALICE, ALICE);
    assert_int_equal(run_ls_l(deleter, "d"), files);
}

static int change_mode(struct process *process, const char *path)
{
    return sys_setattr(process, path, SET_MODE, &(struct backend_attr){.mode = 0600});
}

static void assert_removed_by(unsigned calls)
{
    assert_ok(run_sync_dir(alice(), "d"));
    assert_int_equal(remote_count("d"), 0);
    assert_int_equal(server.sent[OP_UNLINK], calls);
    assert_true(stats()->early_removals > 0);
}

static void another_clients_write_that_shows_nowhere_else_keeps_the_file(void)
{
    mount_and_list(FILES);

    struct rule *held = hold_calls(OP_UNLINK, "f29");
    unlink_range(deleter, "d", 0, FILES);
    remote_write(LAST, "new");
    lift(held);
    assert_fails(run_sync_dir(alice(), "d"), EBUSY);
    assert_reads(LAST, "new");
}

static void the_names_of_one_file_do_not_spoil_each_others_removal(void)
{
    mount_with_files(&guarded, NULL, FILES);
    for (unsigned i = FILES; i < 2 * FILES; i++)
        assert_ok(remote_link(text("d/f%u", i / 3 + 10), text("d/f%u", i)));
    assert_ok(run_rm_all(alice(), "d"));
    assert_removed_by(2 * FILES);
}

static void changes_made_here_cost_the_removal_nothing(void)
{
    mount_and_list(FILES);
    assert_ok(change_mode(alice(), LAST));
    assert_ok(write_file(alice(), "d/f28", "written"));
    assert_ok(sys_rename(alice(), "d/f27", "moved"));
    assert_ok(sys_rename(alice(), "moved", "d/f27"));
    assert_ok(sys_link(alice(), "d/f26", "link"));
    assert_ok(sys_unlink(alice(), "link"));
    unlink_range(deleter, "d", 0, FILES);
    assert_removed_by(FILES + 1);
}

/* As a server may do when it commits or closes. */
static void attributes_from_before_a_writers_close_are_no_guard(void)
{
    struct descriptor file;

    mount_and_list(FILES);
    assert_ok(sys_open(alice(), LAST, O_WRONLY, &file));
    assert_ok(sys_write(&file, "new"));
    assert_ok(sys_close(&file));
    world_settle();
    store_resolve(LAST)->attr.change++;
    unlink_range(deleter, "d", 0, FILES);
    assert_removed_by(FILES);
}

static void a_killed_callers_chmod_does_not_spoil_the_removal(void)
{
    mount_and_list(FILES);

    struct rule *held = hold_replies(OP_SETATTR, NULL);
    struct core_job *killed = job_start(root(), change_mode, LAST);
    await_rpc(OP_SETATTR, NULL);
    kernel_kill(killed->process);
    unlink_range(deleter, "d", 0, FILES);
    pass_time(10 * ROUND_TRIP);
    lift(held);
    assert_removed_by(FILES);
}

static struct inode *followed;

/* What the kernel sends for a caller that was past the name when it was removed. */
static int change_late(struct process *process, const char *link_name)
{
    AUTO_MESSAGE *message = *link_name ? message_new(process, REQUEST_LINK, kernel.root, link_name)
                                       : message_new(process, REQUEST_SETATTR, followed, NULL);

    if (*link_name)
        message->request.other = followed->node;
    else
        message->request.set = SET_MODE;
    return message_call(message);
}

static void a_change_that_was_past_the_name_does_not_overtake_the_removal(void)
{
    for (int links = 0; links < 2; links++) {
        mount_and_list(FILES);
        assert_ok(walk_to_inode(&(struct walk){.process = root(), .path = LAST}, &followed));

        struct rule *held = hold_calls(OP_UNLINK, "f29");
        unlink_range(deleter, "d", 0, FILES);
        struct core_job *job = job_start(root(), change_late, links ? "link" : "");
        assert_waits(job);
        lift(held);
        assert_true(job_wait(job) < 0);
        inode_unref(&followed);
        assert_removed_by(FILES);
        world_stop();
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(another_clients_write_that_shows_nowhere_else_keeps_the_file),
        TEST(the_names_of_one_file_do_not_spoil_each_others_removal),
        TEST(changes_made_here_cost_the_removal_nothing),
        TEST(attributes_from_before_a_writers_close_are_no_guard),
        TEST(a_killed_callers_chmod_does_not_spoil_the_removal),
        TEST(a_change_that_was_past_the_name_does_not_overtake_the_removal),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

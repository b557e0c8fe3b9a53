/* The calls that reach the server: those that a sync owes it, and the reason that each one has. */
#include "suite.h"

static const struct personality buffered = {.buffered = true};

static void leave_unwritten(struct descriptor *file)
{
    mount_with_files(&buffered, NULL, 0);
    remote_mkdir("d/sub");
    remote_mkdir("elsewhere");
    assert_ok(sys_open(alice(), "d/sub/log", O_WRONLY | O_CREAT, file));
    assert_ok(sys_write(file, "unwritten"));
    assert_int_equal(server.sent[OP_WRITE], 0);
}

static void sync_dir_writes_the_data_beneath_it(void)
{
    struct descriptor file;

    leave_unwritten(&file);
    assert_ok(run_sync_dir(alice(), "elsewhere"));
    assert_int_equal(server.sent[OP_WRITE], 0);

    struct rule *slow = hold_calls(OP_WRITE, NULL);
    struct core_job *sync = job_start(alice(), run_sync_dir, "d");
    assert_waits(sync);
    lift(slow);
    assert_ok(job_wait(sync));
    assert_string_equal(store_resolve("d/sub/log")->contents, "unwritten");
    assert_ok(sys_close(&file));
}

static void sync_reports_a_refused_write_and_so_does_close(void)
{
    struct descriptor file;

    leave_unwritten(&file);
    refuse_calls(OP_WRITE, NULL, -ENOSPC);
    assert_fails(ctl_sync(alice(), "d"), ENOSPC);
    assert_string_equal(last_failure, "d/sub/log");
    assert_fails(sys_close(&file), ENOSPC);
}

/* A kernel NFS mount gives that. The backend has freed its file, whatever the close returned. */
static void a_stale_close_is_not_sent_again(void)
{
    struct descriptor file;

    mount_with_files(&(struct personality){.needs_paths = true, .keeps_unlinked = true}, NULL, 1);
    assert_ok(sys_open(alice(), "d/f0", O_RDONLY, &file));
    refuse_calls(OP_CLOSE, NULL, -ESTALE);
    struct rule *slow = hold_replies(OP_CLOSE, NULL);
    assert_ok(sys_close(&file));
    await_rpc(OP_CLOSE, NULL);
    assert_ok(sys_rename(alice(), "d", "moved"));
    lift(slow);
    world_settle();
    assert_int_equal(server.sent[OP_CLOSE], 1);
}

static void debug_gives_a_reason_for_each_call(void)
{
    struct core_config config = core_default_config();

    config.debug = true;
    mount_with_files(NULL, &config, 0);
    remote_tree("d", 2, 2, 20);
    assert_true(run_du(alice(), "d") > 0);
    assert_ok(write_file(alice(), "d/f0", "new"));
    assert_ok(run_rm_r(alice(), "d"));
    world_settle();

    for (enum backend_op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        assert_int_equal(logged(text("call %s /", op_kind_name(kind)), ": "), server.sent[kind]);
    assert_int_equal(logged("call ", ": \n") + logged("call ", "(null)"), 0);
    assert_int_equal(logged("call setattr /d/f0 as uid 1000, for open", ": O_TRUNC\n"), 1);
    assert_true(logged("call list /d/", "ahead of a walk") > 0);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(sync_dir_writes_the_data_beneath_it),
        TEST(sync_reports_a_refused_write_and_so_does_close),
        TEST(a_stale_close_is_not_sent_again),
        TEST(debug_gives_a_reason_for_each_call),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

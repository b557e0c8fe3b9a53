/* P3: one fetch serves every reader. And P6: nothing else waits for it. */
#include "suite.h"

#define FILES 1000

static int read_with_own_buffer(struct process *process, const char *path)
{
    struct stream stream;
    int error = sys_opendir(process, path, &stream);

    if (error)
        return error;
    stream.overshoot = process->pid % 3;
    error = read_rest(&stream, 1 + process->pid % 7 * 9);

    int count = (int)stream.names.count;
    sys_closedir(&stream);
    return error ? error : count;
}

static void ten_readers_cost_as_much_as_one(void)
{
    struct core_job *readers[10];

    mount_with_files(NULL, NULL, FILES);
    assert_int_equal(run_ls(alice(), "d"), FILES);

    unsigned alone = server.sent[OP_LIST];
    world_stop();
    mount_with_files(NULL, NULL, FILES);
    assert_ok(run_stat(alice(), "d"));
    for (size_t i = 0; i < ARRAY_SIZE(readers); i++) {
        readers[i] = job_start(i % 2 ? alice() : bob(), read_with_own_buffer, "d");
        pass_time(i * ROUND_TRIP / 3);
    }
    for (size_t i = 0; i < ARRAY_SIZE(readers); i++)
        assert_int_equal(job_wait(readers[i]), FILES);
    assert_int_equal(server.sent[OP_LIST], alone);
    assert_int_equal(stats()->fetches, 1);
    assert_in_range(stats()->shared_fetches, 1, 9);
}

/* Starts a reader, and holds the reply that brings its third page. */
static struct core_job *start_stalled_reader(struct rule **held)
{
    mount_with_files(NULL, NULL, FILES);
    *held = hold_replies(OP_LIST, NULL);
    (*held)->skip = 2;
    (*held)->times = 1;

    struct core_job *reader = job_start(alice(), run_ls, "d");
    await_rpc(OP_LIST, NULL);
    return reader;
}

static void a_late_reader_gets_the_pages_that_have_arrived(void)
{
    struct stream stream;
    struct rule *held;
    struct core_job *first = start_stalled_reader(&held);

    server_reset_counts();

    uint64_t began = loop_now(test_loop);
    assert_ok(sys_opendir(alice(), "d", &stream));
    while (stream.names.count < 150)
        assert_in_range(sys_getdents(&stream, BATCH), 1, BATCH);
    assert_int_equal(loop_now(test_loop) - began, ROUND_TRIP);
    assert_int_equal(server.sent[OP_LIST], 0);
    lift(held);
    assert_ok(read_rest(&stream, BATCH));
    sys_closedir(&stream);
    assert_int_equal(job_wait(first), FILES);
    assert_int_equal(server.listings, 0);
}

static void late_readers_of_a_changed_directory_share_one_next_fetch(void)
{
    struct core_job *late[5];
    struct rule *held;
    struct core_job *first = start_stalled_reader(&held);

    assert_ok(remote_remove("d/f0"));
    for (size_t i = 0; i < ARRAY_SIZE(late); i++) {
        late[i] = job_start(alice(), run_ls, "d");
        pass_time(2 * ROUND_TRIP);
    }
    lift(held);
    assert_in_range(job_wait(first), FILES - 1, FILES);
    for (size_t i = 0; i < ARRAY_SIZE(late); i++)
        assert_int_equal(job_wait(late[i]), FILES - 1);
    assert_int_equal(server.listings, 2);
}

static void a_reader_that_gives_up_cancels_nothing(void)
{
    struct rule *held;
    struct core_job *first = start_stalled_reader(&held);
    struct core_job *second = job_start(alice(), run_ls, "d");

    assert_waits(second);
    kernel_kill(first->process);
    assert_fails(job_wait(first), EINTR);
    pass_time(ROUND_TRIP);
    lift(held);
    assert_int_equal(job_wait(second), FILES);
    assert_int_equal(server.listings, 1);
}

static void changes_do_not_restart_a_pass(void)
{
    struct stream stream;

    mount_with_files(NULL, NULL, FILES);
    assert_ok(sys_opendir(alice(), "d", &stream));
    for (unsigned i = 0; sys_getdents(&stream, BATCH) > 0; i++) {
        assert_ok(run_touch(alice(), text("d/new%u", i)));
        assert_ok(sys_unlink(alice(), text("d/f%u", i)));
    }
    assert_int_equal(stream.names.count, FILES);
    assert_int_equal(server.listings, 1);
    sys_closedir(&stream);
}

static void a_slow_reader_is_not_disturbed_by_newer_fetches(void)
{
    struct stream stream;

    mount_with_files(&(struct personality){.store.hashed_order = true}, NULL, 200);
    assert_ok(sys_opendir(alice(), "d", &stream));
    for (unsigned i = 0; sys_getdents(&stream, 10) > 0; i++) {
        remote_write(text("d/new%u", i), "");
        assert_ok(remote_remove(text("d/f%u", i)));
        assert_int_equal(run_ls(alice(), "d"), 200);
    }
    for (unsigned i = 50; i < 200; i++)
        assert_int_equal(names_count(&stream.names, text("f%u", i)), 1);
    sys_closedir(&stream);
}

static void a_cold_listing_holds_up_no_stat(void)
{
    struct rule *held;
    struct core_job *reader = start_stalled_reader(&held);

    remote_write("other", "");
    assert_ok(run_stat(alice(), "other"));
    assert_ok(run_stat(alice(), "d/f999"));
    assert_false(reader->ended.happened);
}

static void a_thousand_blocked_callers_do_not_stop_the_cache(void)
{
    mount_with_files(NULL, NULL, 10);
    remote_mkdir("slow");
    kernel.caches_nothing = true;
    assert_ok(run_stat(alice(), "slow"));
    assert_int_equal(run_ls_l(alice(), "d"), 10);
    hold_calls(ANY_OP, NULL);
    for (unsigned i = 0; i < 1000; i++)
        job_start(alice(), run_stat, text("slow/f%u", i));
    pass_time(ROUND_TRIP);

    uint64_t before = loop_now(test_loop);
    assert_ok(run_stat(alice(), "d/f3"));
    assert_int_equal(loop_now(test_loop), before);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(ten_readers_cost_as_much_as_one),
        TEST(a_late_reader_gets_the_pages_that_have_arrived),
        TEST(late_readers_of_a_changed_directory_share_one_next_fetch),
        TEST(a_reader_that_gives_up_cancels_nothing),
        TEST(changes_do_not_restart_a_pass),
        TEST(a_slow_reader_is_not_disturbed_by_newer_fetches),
        TEST(a_cold_listing_holds_up_no_stat),
        TEST(a_thousand_blocked_callers_do_not_stop_the_cache),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

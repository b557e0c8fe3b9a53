/* fallocate, lseek and copy_file_range: their order among writes, and what they cost. */
#include "suite.h"

#include <unistd.h>

#define PUNCH (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE)

static const struct personality direct = {.has_ranges = true};
static const struct personality buffered = {.has_ranges = true, .buffered = true};

/* `again` is the target, as another process of the same user has it. */
static struct descriptor source, target, again;

static void open_files(const struct personality *personality, unsigned others)
{
    mount_with_files(personality, NULL, others);
    remote_write("source", "source");
    remote_write("target", "target");
    assert_ok(sys_open(alice(), "source", O_RDWR, &source));
    assert_ok(sys_open(alice(), "target", O_RDWR, &target));
    assert_ok(sys_open(alice(), "target", O_RDWR, &again));
    server_reset_counts();
}

static int close_files(void)
{
    sys_close(&source);
    sys_close(&target);
    return sys_close(&again);
}

/* `how` is "punch" or "copy". Either changes the target's first six bytes. */
static int change(struct process *unused, const char *how)
{
    (void)unused;
    return how[0] == 'p' ? sys_fallocate(&target, PUNCH, 0, 6)
                         : sys_copy_file_range(&source, &target, 6);
}

static int write_again(struct process *unused, const char *contents)
{
    (void)unused;
    return sys_write(&again, contents);
}

static int unlock(struct process *unused, const char *path)
{
    (void)unused;
    (void)path;
    return sys_lock(&again, F_UNLCK, false);
}

static const struct {
    const char *how, *result;
    enum backend_op_kind kind;
} changes[] = {{"punch", "", OP_ALLOCATE}, {"copy", "source", OP_COPY}};

static void what_the_backend_lacks_costs_no_call(void)
{
    open_files(&(struct personality){.buffered = true}, 0);
    assert_ok(sys_write(&target, "unwritten"));
    assert_fails(change(NULL, "punch"), EOPNOTSUPP);
    assert_fails(change(NULL, "copy"), EOPNOTSUPP);
    assert_int_equal(sys_lseek(&target, 2, SEEK_DATA), 2);
    assert_int_equal(sys_lseek(&target, 2, SEEK_HOLE), 9);
    assert_fails(sys_lseek(&target, 9, SEEK_DATA), ENXIO);
    assert_fails(sys_lseek(&target, 9, SEEK_HOLE), ENXIO);
    assert_int_equal(server.sent[ANY_OP], 0);
    assert_ok(close_files());
}

static void a_seek_that_the_server_declines_goes_by_the_size(void)
{
    open_files(&buffered, 0);
    refuse_calls(OP_SEEK, NULL, -EOPNOTSUPP);
    remote_write("target", "has grown");
    pass_time(100 * SECOND);
    assert_int_equal(sys_lseek(&target, 0, SEEK_HOLE), 9);
    assert_ok(close_files());
}

static void buffered_writes_of_both_files_come_first(void)
{
    open_files(&buffered, 0);
    assert_ok(sys_pwrite(&source, "data", 20));
    assert_int_equal(sys_lseek(&source, 10, SEEK_DATA), 20);
    assert_ok(sys_write(&source, "SOURCE"));
    assert_ok(sys_write(&again, "replaced"));
    assert_int_equal(change(NULL, "copy"), 6);
    assert_ok(close_files());
    assert_string_equal(store_resolve("target")->contents, "SOURCEed");
}

static void files_of_two_users_are_not_copied_by_the_backend(void)
{
    struct descriptor bobs;

    open_files(&direct, 0);
    assert_ok(sys_open(bob(), "source", O_RDONLY, &bobs));
    assert_fails(sys_copy_file_range(&bobs, &target, 6), EOPNOTSUPP);
    assert_ok(sys_close(&bobs));
    assert_ok(close_files());
}

static void a_killed_callers_change_lands_before_later_writes_and_unlocks(void)
{
    for (size_t i = 0; i < 2 * ARRAY_SIZE(changes); i++) {
        open_files(i % 2 ? &buffered : &direct, 0);
        assert_ok(sys_lock(&again, F_WRLCK, false));

        struct rule *held = hold_calls(changes[i / 2].kind, NULL);
        struct core_job *killed = job_start(target.process, change, changes[i / 2].how);
        await_rpc(changes[i / 2].kind, NULL);
        kernel_kill(target.process);
        assert_fails(job_wait(killed), EINTR);
        sys_close(&source);
        sys_close(&target);

        struct core_job *writer = job_start(again.process, write_again, "later");
        struct core_job *unlocker = job_start(again.process, unlock, "");
        assert_waits(writer);
        assert_waits(unlocker);
        lift(held);
        assert_ok(job_wait(writer));
        assert_ok(job_wait(unlocker));
        assert_ok(sys_close(&again));
        assert_memory_equal(store_resolve("target")->contents, "later", 5);
        world_stop();
    }
}

static void a_killed_callers_write_lands_before_a_later_change(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(changes); i++) {
        open_files(&direct, 0);

        struct rule *held = hold_calls(OP_WRITE, NULL);
        struct core_job *killed = job_start(again.process, write_again, "early");
        await_rpc(OP_WRITE, NULL);
        kernel_kill(again.process);
        assert_fails(job_wait(killed), EINTR);

        struct core_job *job = job_start(target.process, change, changes[i].how);
        assert_waits(job);
        lift(held);
        assert_true(job_wait(job) >= 0);
        assert_string_equal(store_resolve("target")->contents, changes[i].result);
        close_files();
        world_stop();
    }
}

static void a_change_that_the_kernel_takes_for_failed_drops_its_pages(void)
{
    for (int is_killed = 0; is_killed < 2; is_killed++) {
        struct backend_attr attr;

        open_files(&buffered, 0);
        remote_write("target", "t");
        assert_ok(sys_lock(&again, F_WRLCK, false));
        assert_ok(sys_fstat(&again, &attr));

        struct rule *held = hold_calls(OP_COPY, NULL);
        struct core_job *job = job_start(target.process, change, "copy");
        await_rpc(OP_COPY, NULL)->timeout = is_killed ? 0 : -EIO;
        if (is_killed)
            kernel_kill(target.process);
        kernel.data_drops = 0;
        lift(held);
        assert_true(job_wait(job) < 0);
        world_settle();
        assert_int_equal(kernel.data_drops, 1);
        assert_ok(sys_fstat(&again, &attr));
        assert_int_equal(attr.size, 6);
        assert_ok(close_files());
        world_stop();
    }
}

static void a_change_waits_for_its_users_early_removals(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(changes); i++) {
        open_files(&direct, 30);

        struct rule *held = hold_calls(OP_UNLINK, "f29");
        unlink_range(alice(), "d", 0, 30);
        struct core_job *job = job_start(target.process, change, changes[i].how);
        assert_waits(job);
        lift(held);
        assert_true(job_wait(job) >= 0);
        assert_ok(close_files());
        world_stop();
    }
}

static void a_change_does_not_swallow_an_earlier_write_error(void)
{
    open_files(&buffered, 0);
    assert_ok(sys_write(&again, "lost"));
    refuse_calls(OP_WRITE, NULL, -ENOSPC);
    assert_ok(change(NULL, "punch"));
    assert_fails(close_files(), ENOSPC);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(what_the_backend_lacks_costs_no_call),
        TEST(a_seek_that_the_server_declines_goes_by_the_size),
        TEST(buffered_writes_of_both_files_come_first),
        TEST(files_of_two_users_are_not_copied_by_the_backend),
        TEST(a_killed_callers_change_lands_before_later_writes_and_unlocks),
        TEST(a_killed_callers_write_lands_before_a_later_change),
        TEST(a_change_that_the_kernel_takes_for_failed_drops_its_pages),
        TEST(a_change_waits_for_its_users_early_removals),
        TEST(a_change_does_not_swallow_an_earlier_write_error),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

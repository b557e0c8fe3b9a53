/* An open carries a node and no name. These force the races in which its name has gone stale. */
#include "suite.h"

#define LONG_WAIT (10 * ROUND_TRIP)

static unsigned preemptions;

static uint64_t preempt_once(void)
{
    return preemptions++ == 0 ? LONG_WAIT : 0;
}

static int overwrite(struct process *process, const char *path)
{
    return write_file(process, path, "mine");
}

static uint64_t node_id_at(const char *path)
{
    AUTO_INODE *inode = NULL;

    assert_ok(walk_to_inode(&(struct walk){alice(), path, .kind = REQUEST_LOOKUP}, &inode));
    return inode->node;
}

/* Another client keeps d/f0 as d/backup, and puts a new file in its place. */
static void back_up_and_replace(void)
{
    assert_ok(remote_link("d/f0", "d/backup"));
    remote_write("d/draft", "new");
    assert_ok(remote_rename("d/draft", "d/f0"));
}

/* Returns when the job has passed its name, and has not sent its open. */
static struct core_job *start_slow(program *run, const char *path)
{
    preemptions = 0;
    kernel.preemption = preempt_once;

    struct core_job *job = job_start(alice(), run, path);
    for (uint64_t waited = 0; preemptions == 0; waited += MILLISECOND) {
        assert_true(waited < LONG_WAIT);
        pass_time(MILLISECOND);
    }
    return job;
}

static struct core_job *start_slow_overwrite(const char *path)
{
    return start_slow(overwrite, path);
}

static void a_file_that_loses_a_name_gets_a_new_id(void)
{
    mount_with_files(NULL, NULL, 1);
    uint64_t old_id = node_id_at("d/f0");
    struct core_job *slow = start_slow_overwrite("d/f0");

    back_up_and_replace();
    assert_reads("d/f0", "new");
    assert_int_not_equal(node_id_at("d/backup"), old_id);
    assert_false(slow->ended.happened);
    assert_ok(job_wait(slow));
    assert_string_equal(store_resolve("d/backup")->contents, "old");
    assert_string_equal(store_resolve("d/f0")->contents, "mine");
}

static void a_held_file_keeps_its_id_and_gives_up_the_name(void)
{
    struct descriptor held;
    char contents[CONTENTS_MAX];

    mount_with_files(NULL, NULL, 1);
    assert_ok(sys_open(bob(), "d/f0", O_RDONLY, &held));
    struct core_job *slow = start_slow_overwrite("d/f0");

    back_up_and_replace();
    assert_reads("d/f0", "new");
    assert_false(slow->ended.happened);
    assert_ok(job_wait(slow));
    assert_string_equal(store_resolve("d/backup")->contents, "old");
    assert_string_equal(store_resolve("d/f0")->contents, "mine");

    assert_int_equal(node_id_at("d/backup"), held.inode->node);
    assert_ok(overwrite(alice(), "d/backup"));
    assert_ok(sys_read(&held, contents));
    assert_string_equal(contents, "mine");
    assert_ok(sys_close(&held));
}

static void a_truncate_by_a_stale_name_spares_the_old_file(void)
{
    mount_with_files(NULL, NULL, 1);
    assert_reads("d/f0", "old");
    back_up_and_replace();
    assert_ok(sys_setattr(alice(), "d/f0", SET_SIZE, &(struct backend_attr){.size = 1}));
    assert_string_equal(store_resolve("d/backup")->contents, "old");
    assert_string_equal(store_resolve("d/f0")->contents, "n");
}

static int rename_over(struct process *process, const char *path)
{
    return sys_rename(process, "d/f1", path);
}

static void lose_a_stale_name_here(const struct personality *personality, program *remove)
{
    mount_with_files(personality, NULL, 2);
    assert_ok(sys_link(alice(), "d/f0", "d/backup"));
    assert_reads("d/f0", "old");
    remote_write("d/draft", "new");
    assert_ok(remote_rename("d/draft", "d/f0"));

    struct core_job *slow = start_slow_overwrite("d/f0");
    assert_ok(remove(bob(), "d/f0"));
    assert_false(slow->ended.happened);
    assert_ok(job_wait(slow));
    assert_string_equal(store_resolve("d/backup")->contents, "old");
    assert_string_equal(store_resolve("d/f0")->contents, "mine");
}

static const struct personality with_stamps = {.gives_dir_before = true};

static void our_unlink_of_a_stale_name_spares_the_old_file(void)
{
    lose_a_stale_name_here(&with_stamps, sys_unlink);
}

static void our_unlink_spares_it_without_stamps_too(void)
{
    lose_a_stale_name_here(NULL, sys_unlink);
}

static void our_rename_over_a_stale_name_spares_the_old_file(void)
{
    lose_a_stale_name_here(&with_stamps, rename_over);
}

static void our_rename_spares_it_without_stamps_too(void)
{
    lose_a_stale_name_here(NULL, rename_over);
}

static void an_early_unlink_of_a_renamed_name_spares_the_file(void)
{
    mount_with_files(&(struct personality){.verifies_removals = true}, NULL, 30);
    struct process *rm = alice();

    run_ls(rm, "d");
    unlink_range(rm, "d", 0, 18);
    assert_reads("d/f20", "old");
    world_settle();
    assert_ok(remote_rename("d/f20", "d/backup"));

    struct core_job *slow = start_slow_overwrite("d/f20");
    assert_ok(sys_unlink(rm, "d/f20"));
    assert_ok(job_wait(slow));
    assert_string_equal(store_resolve("d/backup")->contents, "old");
}

static void a_name_that_is_replaced_while_it_is_moved_aside_spares_the_file(void)
{
    struct descriptor held;

    mount_with_files(&with_stamps, NULL, 1);
    assert_ok(sys_open(bob(), "d/f0", O_RDONLY, &held));
    struct rule *slow = hold_calls(OP_RENAME, NULL);
    struct core_job *writer = start_slow_overwrite("d/f0");
    struct core_job *remover = job_start(bob(), sys_unlink, "d/f0");

    await_rpc(OP_RENAME, NULL);
    back_up_and_replace();
    lift(slow);
    assert_ok(job_wait(remover));
    assert_false(writer->ended.happened);
    assert_ok(job_wait(writer));
    assert_string_equal(store_resolve("d/backup")->contents, "old");
    assert_ok(sys_close(&held));
}

/* A new id would cost whoever has just looked the file up, or holds it by O_PATH, an ESTALE. */
static void an_unrelated_change_costs_a_linked_file_no_id(void)
{
    mount_with_files(&with_stamps, NULL, 1);
    assert_ok(sys_link(alice(), "d/f0", "d/second"));
    assert_reads("d/f0", "old");
    uint64_t id = node_id_at("d/second");

    remote_write("d/unrelated", "");
    assert_ok(sys_unlink(alice(), "d/f0"));
    assert_reads("d/second", "old");
    assert_int_equal(node_id_at("d/second"), id);
    assert_ok(overwrite(alice(), "d/second"));
}

/* Removes a second name of d/f0 beside a stranger's change, which puts the file in doubt. */
static void cast_doubt(void)
{
    assert_ok(sys_link(alice(), "d/f0", "d/doubtful"));
    assert_reads("d/doubtful", "old");
    pass_time(MILLISECOND);
    node_id_at("d/doubtful");
    remote_write("d/unrelated", "");
    assert_ok(sys_unlink(alice(), "d/doubtful"));
}

static void an_old_doubt_does_not_spoil_the_retry(void)
{
    mount_with_files(&with_stamps, NULL, 2);
    assert_reads("d/f1", "old");
    cast_doubt();
    assert_ok(remote_link("d/f0", "d/draft"));
    assert_ok(remote_rename("d/draft", "d/f1"));
    assert_ok(overwrite(alice(), "d/f1"));
}

/* Without O_CREAT, which would wait for the directory's lock. */
static int empty(struct process *process, const char *path)
{
    struct descriptor file;
    int error = sys_open(process, path, O_WRONLY | O_TRUNC, &file);

    return error ? error : sys_close(&file);
}

static void stamps_still_count_after_a_refusal(void)
{
    mount_with_files(&with_stamps, NULL, 1);
    assert_ok(sys_link(alice(), "d/f0", "d/backup"));
    cast_doubt();
    uint64_t id = node_id_at("d/backup");
    assert_ok(write_file(alice(), "d/backup", "old"));
    assert_int_not_equal(node_id_at("d/backup"), id);

    assert_reads("d/f0", "old");
    struct rule *slow = hold_calls(OP_UNLINK, NULL);
    struct core_job *remover = job_start(bob(), sys_unlink, "d/f0");
    await_rpc(OP_UNLINK, NULL);
    remote_write("d/draft", "new");
    assert_ok(remote_rename("d/draft", "d/f0"));
    struct core_job *writer = job_start(alice(), empty, "d/f0");
    pass_time(3 * ROUND_TRIP);
    lift(slow);
    assert_ok(job_wait(remover));
    assert_int_equal(job_wait(writer), -ENOENT);
    assert_string_equal(store_resolve("d/backup")->contents, "old");
}

/* As git stores an object. */
static void stamps_save_the_lookup_before_a_link_is_removed(void)
{
    mount_with_files(&with_stamps, NULL, 0);
    assert_ok(overwrite(alice(), "d/draft"));
    uint64_t id = node_id_at("d/draft");
    assert_ok(sys_link(alice(), "d/draft", "d/final"));
    world_settle();
    server_reset_counts();
    assert_ok(sys_unlink(alice(), "d/draft"));
    assert_int_equal(server.sent[OP_LOOKUP], 0);
    assert_int_equal(node_id_at("d/final"), id);
}

/* The kernel tries only twice, and here both the old file and the new have a stale name. */
static void one_cached_name_renamed_over_another_opens(void)
{
    mount_with_files(NULL, NULL, 2);
    remote_write("d/f1", "new");
    assert_reads("d/f0", "old");
    assert_reads("d/f1", "new");
    assert_ok(remote_rename("d/f1", "d/f0"));
    pass_time(STILL);
    assert_reads("d/f0", "new");
}

/* The kernel subtracts the removal only after the link has looked its file up. */
static void a_link_that_crosses_an_unlink_finds_its_file(void)
{
    mount_with_files(NULL, NULL, 1);
    remote_mkdir("e");
    assert_ok(remote_link("d/f0", "e/second"));
    struct rule *slow = hold_replies(OP_UNLINK, NULL);
    struct core_job *remover = job_start(alice(), sys_unlink, "e/second");

    await_rpc(OP_UNLINK, NULL);
    preemptions = 0;
    kernel.delay = preempt_once;
    lift(slow);
    pass_time(ROUND_TRIP);
    assert_false(remover->ended.happened);
    assert_ok(sys_link(bob(), "d/f0", "d/third"));
    assert_ok(job_wait(remover));
}

static void a_lookup_within_its_timeout_goes_to_the_server(void)
{
    mount_with_files(NULL, NULL, 0);
    remote_mkdir("d/lock");
    assert_fails(sys_mkdir(alice(), "d/lock"), EEXIST);
    assert_ok(remote_remove("d/lock"));
    assert_ok(sys_mkdir(alice(), "d/lock"));
}

static void a_stale_directory_is_gone_if_its_parent_says_so(void)
{
    mount_with_files(NULL, NULL, 0);
    remote_mkdir("d/sub");
    assert_int_equal(run_ls(alice(), "d/sub"), 0);

    /* One attempt, as from a working directory, where the kernel has no path to walk again. */
    AUTO_INODE *sub = NULL;
    assert_ok(walk_to_inode(&(struct walk){alice(), "d/sub", .kind = REQUEST_LOOKUP}, &sub));
    AUTO_MESSAGE *mkdir = message_new(alice(), REQUEST_MKDIR, sub, "new");
    AUTO_MESSAGE *again = message_new(alice(), REQUEST_MKDIR, sub, "new");

    /* The parent still has it, so this is the export's trouble. */
    struct rule *stale = refuse_calls(OP_MKDIR, NULL, -ESTALE);
    assert_fails(message_call(mkdir), ESTALE);
    lift(stale);
    assert_ok(remote_remove("d/sub"));
    assert_fails(message_call(again), ENOENT);
}

static void a_kept_file_is_let_go_once_it_is_found_by_another_name(void)
{
    AUTO_INODE *held = NULL;

    mount_with_files(NULL, NULL, 2);
    /* This open loses its file, so the next file under that name is kept for late opens. */
    struct core_job *slow = start_slow_overwrite("d/f0");
    assert_ok(rename_over(bob(), "d/f0"));
    assert_ok(job_wait(slow));
    assert_ok(walk_to_inode(&(struct walk){alice(), "d/f0", .kind = REQUEST_LOOKUP}, &held));
    struct rule *aside = hold_calls(OP_RENAME, NULL);
    struct core_job *removal = job_start(bob(), sys_unlink, "d/f0");
    assert_waits(removal);
    assert_ok(remote_link("d/f0", "d/backup"));
    lift(aside);
    assert_ok(job_wait(removal));
    assert_int_equal(store_count_stand_ins(), 1);

    assert_reads("d/backup", "mine");
    world_settle();
    assert_int_equal(store_count_stand_ins(), 0);
}

/* The kernel lets go of the directory, and never hears that the name has moved. */
static void a_killed_rename_leaves_no_way_by_the_old_name(void)
{
    mount_with_files(NULL, NULL, 2);
    /* A listing whose names the kernel has dropped, so that the lookup needs no call. */
    assert_lists("d", "f0 f1");
    kernel_drop_caches();
    struct rule *slow = hold_calls(OP_RENAME, NULL);
    struct core_job *mover = job_start(bob(), rename_over, "d/moved");

    await_rpc(OP_RENAME, NULL);
    kernel_kill(mover->process);
    assert_fails(job_wait(mover), EINTR);
    pass_time(ROUND_TRIP);
    assert_ok(run_stat(alice(), "d/f1"));
    lift(slow);
    world_settle();
    assert_ok(overwrite(alice(), "d/f1"));
    assert_string_equal(store_resolve("d/moved")->contents, "old");
}

static int read_only(struct process *process, const char *path)
{
    char contents[CONTENTS_MAX];

    return read_file(process, path, contents);
}

static void a_file_that_is_closed_before_the_kernel_hears_gives_up_the_name(void)
{
    struct descriptor held;

    mount_with_files(NULL, NULL, 1);
    assert_ok(sys_open(bob(), "d/f0", O_RDONLY, &held));

    /* This holds the directory, and with it the notice. */
    struct rule *slow = hold_calls(OP_MKDIR, NULL);
    struct core_job *maker = job_start(bob(), sys_mkdir, "d/sub");
    await_rpc(OP_MKDIR, NULL);
    assert_ok(remote_rename("d/f0", "d/backup"));
    struct core_job *noticer = job_start(bob(), empty, "d/f0");
    assert_waits(noticer);
    assert_ok(sys_close(&held));
    pass_time(2 * ROUND_TRIP);

    struct core_job *reader = start_slow(read_only, "d/f0");
    lift(slow);
    assert_ok(job_wait(maker));
    assert_fails(job_wait(noticer), ENOENT);
    assert_fails(job_wait(reader), ENOENT);
}

/* The open that has just lost its file has only one more try, and may be slow to make it. */
static void eviction_does_not_forget_that_a_name_is_contested(void)
{
    struct core_config config = core_default_config();

    config.cache_size = 1;
    mount_with_files(NULL, &config, 20);
    AUTO_INODE *dir = NULL;
    assert_ok(walk_to_inode(&(struct walk){alice(), "d", .kind = REQUEST_LOOKUP}, &dir));
    struct core_job *slow = start_slow(read_only, "d/f0");
    assert_ok(rename_over(bob(), "d/f0"));
    assert_ok(job_wait(slow));
    kernel_drop_caches();
    assert_int_equal(run_ls(bob(), "d"), 19);
    kernel_drop_caches();
    pass_time(ROUND_TRIP);

    slow = start_slow(read_only, "d/f0");
    assert_ok(sys_unlink(bob(), "d/f0"));
    assert_ok(job_wait(slow));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_file_that_loses_a_name_gets_a_new_id),
        TEST(a_held_file_keeps_its_id_and_gives_up_the_name),
        TEST(a_truncate_by_a_stale_name_spares_the_old_file),
        TEST(our_unlink_of_a_stale_name_spares_the_old_file),
        TEST(our_unlink_spares_it_without_stamps_too),
        TEST(our_rename_over_a_stale_name_spares_the_old_file),
        TEST(our_rename_spares_it_without_stamps_too),
        TEST(an_early_unlink_of_a_renamed_name_spares_the_file),
        TEST(a_name_that_is_replaced_while_it_is_moved_aside_spares_the_file),
        TEST(an_unrelated_change_costs_a_linked_file_no_id),
        TEST(an_old_doubt_does_not_spoil_the_retry),
        TEST(stamps_still_count_after_a_refusal),
        TEST(stamps_save_the_lookup_before_a_link_is_removed),
        TEST(one_cached_name_renamed_over_another_opens),
        TEST(a_link_that_crosses_an_unlink_finds_its_file),
        TEST(a_lookup_within_its_timeout_goes_to_the_server),
        TEST(a_stale_directory_is_gone_if_its_parent_says_so),
        TEST(a_kept_file_is_let_go_once_it_is_found_by_another_name),
        TEST(a_killed_rename_leaves_no_way_by_the_old_name),
        TEST(a_file_that_is_closed_before_the_kernel_hears_gives_up_the_name),
        TEST(eviction_does_not_forget_that_a_name_is_contested),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

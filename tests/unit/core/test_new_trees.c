/* P10: what is answered early in a new tree, when it is sent, and when the tree ends. */
#include "suite.h"

#define CREATIONS_MAX 4096

static const struct personality nfs = {.can_peek = true};

static int set_times(struct process *process, const char *path)
{
    struct backend_attr attr = {.atime = {100, 1}, .mtime = {200, 2}};

    return sys_setattr(process, path, SET_ATIME | SET_MTIME, &attr);
}

static uint64_t number_at(const char *path)
{
    kernel_drop_caches();
    assert_ok(run_stat(alice(), path));
    return kernel.last_number;
}

static void a_tree_is_made_and_read_without_a_call(void)
{
    char target[CONTENTS_MAX];

    mount_with_new_tree(nfs);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(write_file(alice(), "t/sub/file", "data"));
    assert_early(sys_symlink(alice(), "t/link"));
    assert_early(sys_link(alice(), "t/sub/file", "t/second"));
    assert_early(sys_rename(alice(), "t/second", "t/third"));
    assert_early(set_mode(alice(), "t/sub/file", 0640));
    assert_early(set_times(alice(), "t/sub/file"));
    assert_early(set_times(alice(), "t/sub"));
    assert_early(sys_readlink(alice(), "t/link", target));
    assert_string_equal(target, "target");
    assert_reads("t/third", "data");
    assert_lists("t/sub", "file");
    assert_fails(run_stat(alice(), "t/sub/missing"), ENOENT);
    assert_int_equal(server.sent[ANY_OP], 0);
    assert_lists("t", "link sub third");
    assert_int_equal(changes_sent(), 0);

    assert_ok(run_sync_dir(alice(), "t"));
    assert_stored("t/sub/file", "data");
    assert_stored("t/link", "target");
    assert_ptr_equal(store_resolve("t/third"), store_resolve("t/sub/file"));
    assert_int_equal(store_resolve("t/third")->attr.mode, S_IFREG | 0640);
    assert_int_equal(store_resolve("t/third")->attr.mtime.seconds, 200);
    assert_int_equal(store_resolve("t/sub")->attr.mtime.seconds, 200);
    assert_int_equal(server.sent[OP_RENAME], 0);
    assert_int_equal(stats()->pending_creations, 0);
    assert_int_equal(stats()->finished_creations, stats()->early_creations);
}

static void nothing_is_early_in_a_directory_that_was_there_before(void)
{
    mount_with_new_tree(nfs);
    assert_ok(write_file(alice(), "d/new", "data"));
    assert_stored("d/new", "data");
    assert_ok(sys_mkdir(alice(), "d/sub"));
    assert_non_null(store_resolve("d/sub"));
}

static void what_is_removed_before_it_is_sent_costs_no_call(void)
{
    mount_with_new_tree(nfs);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(write_file(alice(), "t/sub/file", "data"));
    assert_early(sys_link(alice(), "t/sub/file", "t/sub/second"));
    assert_early(sys_symlink(alice(), "t/sub/link"));
    pass_time(150 * MILLISECOND);
    assert_early(run_rm_r(alice(), "t/sub"));
    pass_time(2 * STILL);
    assert_int_equal(server.sent[ANY_OP], 0);
    assert_int_equal(stats()->pending_creation_bytes, 0);
}

static void an_unsent_file_that_is_unlinked_stays_usable_while_it_is_open(void)
{
    struct descriptor file;
    char contents[CONTENTS_MAX];

    mount_with_new_tree(nfs);
    assert_early(sys_open(alice(), "t/file", O_RDWR | O_CREAT, &file));
    assert_early(sys_unlink(alice(), "t/file"));
    assert_ok(sys_write(&file, "kept"));
    assert_ok(run_sync_dir(alice(), "t"));
    pass_time(2 * STILL);
    assert_ok(sys_pwrite(&file, " on", 4));
    assert_ok(sys_fsync(&file));
    assert_ok(sys_read(&file, contents));
    assert_string_equal(contents, "kept on");
    assert_lists("t", "");
    assert_ok(sys_close(&file));
    world_settle();
    assert_int_equal(remote_count("t"), 0);
}

static void a_file_is_sent_after_a_fifth_of_a_second(void)
{
    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/file", "data"));
    pass_time(190 * MILLISECOND);
    assert_int_equal(changes_sent(), 0);
    pass_time(10 * ROUND_TRIP);
    assert_stored("t/file", "data");
}

static void a_file_that_is_open_for_writing_is_sent_after_a_second(void)
{
    struct descriptor file;

    mount_with_new_tree(nfs);
    assert_early(sys_open(alice(), "t/file", O_WRONLY | O_CREAT, &file));
    assert_early(sys_write(&file, "one"));
    pass_time(990 * MILLISECOND);
    assert_int_equal(changes_sent(), 0);
    pass_time(10 * ROUND_TRIP);
    assert_stored("t/file", "one");
    assert_early(sys_pwrite(&file, " two", 3));
    assert_early(sys_close(&file));
    world_settle();
    assert_stored("t/file", "one two");
}

static void fsync_does_not_wait_for_the_delay(void)
{
    struct descriptor file;

    mount_with_new_tree(nfs);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(sys_open(alice(), "t/sub/file", O_WRONLY | O_CREAT, &file));
    assert_early(sys_write(&file, "data"));

    uint64_t began = loop_now(test_loop);
    assert_ok(sys_fsync(&file));
    assert_at_most(loop_now(test_loop) - began, 12 * ROUND_TRIP);
    assert_stored("t/sub/file", "data");
    assert_ok(sys_close(&file));
}

static void a_file_keeps_its_number_and_times_while_it_is_cached(void)
{
    struct descriptor file;
    struct backend_attr before, after;

    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/file", "data"));
    assert_early(sys_open(alice(), "t/file", O_RDONLY, &file));
    assert_ok(sys_stat(alice(), "t/file", &before));

    uint64_t number = number_at("t/file");
    assert_true(is_provisional(number));
    assert_ok(run_sync_dir(alice(), "t"));
    pass_time(2 * core_default_config().acdirmax);
    assert_lists("t", "file");
    assert_int_equal(number_at("t/file"), number);
    assert_ok(sys_stat(alice(), "t/file", &after));
    assert_int_equal(file_time_compare(after.ctime, before.ctime), 0);
    assert_int_equal(file_time_compare(after.mtime, before.mtime), 0);
    assert_int_equal(file_time_compare(store_resolve("t/file")->attr.mtime, before.mtime), 0);
    assert_ok(sys_close(&file));
}

static void an_open_directory_shows_a_change_in_the_tick_in_which_it_was_sent(void)
{
    struct stream stream;
    struct backend_attr attr;

    mount_with_new_tree((struct personality){.store.clock_tick = 10 * SECOND});
    assert_early(run_touch(alice(), "t/file"));
    assert_ok(sys_opendir(alice(), "t", &stream));
    assert_ok(sys_fsyncdir(&stream));
    assert_ok(set_times(alice(), "t"));
    assert_ok(sys_stat(alice(), "t", &attr));
    assert_int_equal(attr.mtime.seconds, 200);
    sys_closedir(&stream);
}

static void what_the_server_alone_can_judge_waits_for_it(void)
{
    struct descriptor file;

    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/setuid", "data"));
    assert_ok(set_mode(alice(), "t/setuid", S_ISUID | 0755));
    assert_int_equal(store_resolve("t/setuid")->attr.mode, S_IFREG | S_ISUID | 0755);

    assert_early(write_file(alice(), "t/given", "data"));
    assert_ok(sys_setattr(alice(), "t/given", SET_GID, &(struct backend_attr){.gid = BOB}));
    assert_int_equal(store_resolve("t/given")->attr.gid, BOB);

    assert_ok(sys_mkfifo(alice(), "t/fifo"));
    assert_non_null(store_resolve("t/fifo"));

    assert_ok(sys_open(alice(), "t/locked", O_RDWR | O_CREAT, &file));
    assert_ok(sys_lock(&file, F_WRLCK, false));
    assert_true(store_resolve("t/locked")->lock_owner != 0);
    assert_ok(sys_close(&file));

    assert_ok(sys_open(alice(), "t/synced", O_WRONLY | O_CREAT | O_SYNC, &file));
    assert_non_null(store_resolve("t/synced"));
    assert_ok(sys_close(&file));
}

static void only_the_same_credentials_are_answered_early(void)
{
    struct process *in_another_group = alice();

    mount_with_new_tree(nfs);
    in_another_group->extra_group = 50;
    assert_ok(write_file(in_another_group, "t/hers", "data"));
    assert_stored("t/hers", "data");
    assert_ok(write_file(bob(), "t/his", "data"));
    assert_stored("t/his", "data");
}

static void another_user_is_judged_by_the_server(void)
{
    char contents[CONTENTS_MAX];

    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/file", "data"));
    assert_ok(read_file(bob(), "t/file", contents));
    assert_string_equal(contents, "data");
    assert_stored("t/file", "data");

    store_resolve("t")->denied_uid = BOB + 1;
    assert_ok(write_file(alice(), "t/later", "secret"));
    assert_fails(read_file(process_new(BOB + 1), "t/later", contents), EACCES);
}

static void a_top_that_denies_writing_starts_no_tree(void)
{
    struct core_config config = eager_config();

    mount_with_files(&(struct personality){.buffered = true}, &config, 0);
    struct rule *held = hold_replies(OP_MKDIR, "t");
    struct core_job *job = job_start(alice(), sys_mkdir, "t");
    await_rpc(OP_MKDIR, "t");
    store_resolve("t")->read_only = true;
    lift(held);
    assert_ok(job_wait(job));
    assert_fails(run_touch(alice(), "t/file"), EACCES);
    assert_int_equal(stats()->early_creations, 0);
}

static void a_tree_ends_when_it_has_been_idle(void)
{
    mount_with_new_tree(nfs);
    for (unsigned i = 0; i < 3; i++) {
        assert_early(write_file(alice(), text("t/f%u", i), "data"));
        pass_time(2900 * MILLISECOND);
    }
    remote_write("t/theirs", "remote");
    pass_time(SECOND);
    assert_lists("t", "f0 f1 f2 theirs");
    assert_ok(write_file(alice(), "t/late", "data"));
    assert_stored("t/late", "data");
}

static void a_sync_at_above_or_inside_a_tree_ends_it(void)
{
    static const char *const synced[] = {"t0", "", "t2/sub"};

    mount_with_new_tree(nfs);
    for (unsigned i = 0; i < ARRAY_SIZE(synced); i++) {
        assert_ok(sys_mkdir(alice(), text("t%u", i)));
        assert_ok(sys_mkdir(alice(), text("t%u/sub", i)));
        assert_early(write_file(alice(), text("t%u/sub/early", i), "data"));
        assert_ok(run_sync_dir(alice(), synced[i]));
        assert_stored(text("t%u/sub/early", i), "data");
        assert_ok(write_file(alice(), text("t%u/late", i), "data"));
        assert_stored(text("t%u/late", i), "data");
    }
}

static void another_clients_write_shows_once_the_tree_has_ended(void)
{
    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/file", "ours"));
    assert_ok(ctl_sync(alice(), "t"));
    remote_write("t/file", "theirs");
    assert_reads("t/file", "theirs");
}

static void a_remount_ends_the_tree_and_loses_nothing(void)
{
    struct core_config config = eager_config();

    mount_with_new_tree(nfs);
    assert_early(write_file(alice(), "t/early", "data"));
    config.creates = CREATE_SYNC;
    core_reconfigure(kernel.core, &config);
    assert_ok(write_file(alice(), "t/late", "data"));
    assert_stored("t/early", "data");
    assert_stored("t/late", "data");

    config.creates = CREATE_EAGER;
    core_reconfigure(kernel.core, &config);
    assert_ok(sys_mkdir(alice(), "u"));
    assert_ok(write_file(alice(), "u/early", "data"));
    assert_null(store_resolve("u/early"));
    config.read_only = model.config.read_only = true;
    core_reconfigure(kernel.core, &config);
    pass_time(10 * ROUND_TRIP);
    assert_stored("u/early", "data");
}

static void shutting_down_sends_all_at_once(void)
{
    struct descriptor file;

    mount_with_new_tree(nfs);
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(sys_open(alice(), "t/sub/open", O_WRONLY | O_CREAT, &file));
    assert_early(sys_write(&file, "never closed"));
    assert_early(set_times(alice(), "t/sub"));

    uint64_t began = loop_now(test_loop);
    world_shut_down();
    assert_at_most(loop_now(test_loop) - began, 19 * ROUND_TRIP);
    assert_stored("t/sub/open", "never closed");
    assert_false(core_log_unfinished(kernel.core));
    inode_unref(&file.inode);
    world_free();
}

static void a_core_that_is_freed_with_creations_pending_names_them(void)
{
    mount_with_new_tree(nfs);
    hold_replies(OP_CREATE, "sent");
    assert_early(write_file(alice(), "t/sent", "data"));
    await_rpc(OP_CREATE, "sent");
    assert_early(sys_mkdir(alice(), "t/sub"));
    assert_early(write_file(alice(), "t/sub/unsent", "data"));

    struct core_job *waiter = job_start(alice(), run_touch, "done");
    struct core_job *stranger = job_start(bob(), run_ls, "t/sub");
    assert_waits(waiter);
    assert_true(core_log_unfinished(kernel.core));
    assert_int_equal(logged("may not be", "t/sent"), 1);
    kernel_abort();
    assert_true(job_wait(waiter) < 0);
    job_wait(stranger);
    world_free();
}

static int touch_many(struct process *process, const char *dir)
{
    int error = 0;

    for (unsigned i = 0; !error && i < CREATIONS_MAX + 100; i++) {
        error = run_touch(process, text("%s/f%u", dir, i));
        /* So that its release arrives. */
        pass_time(1);
    }
    return error;
}

static void callers_wait_when_too_many_creations_are_pending(void)
{
    mount_with_new_tree(nfs);
    model.enabled = false;

    struct rule *held = hold_calls(OP_CREATE, NULL);
    struct core_job *job = job_start(alice(), touch_many, "t");
    pass_time(10 * SECOND);
    assert_false(job->ended.happened);
    assert_in_range(stats()->pending_creations, CREATIONS_MAX - 10, CREATIONS_MAX + 1);
    lift(held);
    assert_ok(job_wait(job));
    assert_ok(run_sync_dir(alice(), "t"));
    assert_int_equal(remote_count("t"), CREATIONS_MAX + 100);
}

static int write_mebibytes(struct process *process, const char *path, unsigned count)
{
    struct descriptor file;
    int error = sys_open(process, path, O_WRONLY | O_CREAT, &file);

    if (error)
        return error;
    for (unsigned i = 0; !error && i < count; i++)
        error = sys_write_zeros(&file, i * MEBIBYTE, MEBIBYTE);

    int close_error = sys_close(&file);
    return error ? error : close_error;
}

static int write_big_files(struct process *process, const char *dir)
{
    int error = 0;

    for (unsigned i = 0; !error && i < 40; i++)
        error = write_mebibytes(process, text("%s/f%u", dir, i), 2);
    return error;
}

static void mount_for_big_files(void)
{
    mount_with_new_tree((struct personality){.has_big_files = true, .transfer_size = MEBIBYTE});
    model.enabled = false;
}

static void callers_wait_when_drafts_fill_their_memory(void)
{
    mount_for_big_files();

    struct rule *held = hold_calls(OP_CREATE, NULL);
    struct core_job *job = job_start(alice(), write_big_files, "t");
    pass_time(10 * SECOND);
    assert_false(job->ended.happened);
    assert_in_range(stats()->pending_creation_bytes, 56 * MEBIBYTE, 65 * MEBIBYTE);
    lift(held);
    assert_ok(job_wait(job));
    assert_ok(run_sync_dir(alice(), "t"));
    for (unsigned i = 0; i < 40; i++)
        assert_int_equal(store_resolve(text("t/f%u", i))->attr.size, 2 * MEBIBYTE);
}

static void a_file_that_grows_big_becomes_an_ordinary_one(void)
{
    mount_for_big_files();
    assert_early(write_mebibytes(alice(), "t/small", 4));
    assert_ok(write_mebibytes(alice(), "t/big", 5));
    assert_int_equal(store_resolve("t/big")->attr.size, 5 * MEBIBYTE);
    assert_early(write_file(alice(), "t/next", "data"));
}

static void writing_a_big_file_keeps_its_tree_new(void)
{
    struct descriptor file;

    mount_for_big_files();
    assert_ok(sys_open(alice(), "t/big", O_WRONLY | O_CREAT, &file));
    for (unsigned i = 0; i < 10; i++) {
        assert_ok(sys_write_zeros(&file, i * MEBIBYTE, MEBIBYTE));
        pass_time(i < 4 ? 0 : SECOND);
    }
    assert_ok(sys_close(&file));
    assert_early(write_file(alice(), "t/next", "data"));
}

static void a_very_deep_directory_starts_a_tree_of_its_own(void)
{
    char path[200] = "t";

    mount_with_new_tree(nfs);
    for (char *end = path + 1; end < path + 1 + 2 * (size_t)64;) {
        end = stpcpy(end, "/d");
        assert_early(sys_mkdir(alice(), path));
    }
    assert_ok(sys_mkdir(alice(), text("%s/top", path)));
    assert_non_null(store_resolve(text("%s/top", path)));
    assert_ok(write_file(alice(), text("%s/top/file", path), "data"));
    assert_null(store_resolve(text("%s/top/file", path)));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_tree_is_made_and_read_without_a_call),
        TEST(nothing_is_early_in_a_directory_that_was_there_before),
        TEST(what_is_removed_before_it_is_sent_costs_no_call),
        TEST(an_unsent_file_that_is_unlinked_stays_usable_while_it_is_open),
        TEST(a_file_is_sent_after_a_fifth_of_a_second),
        TEST(a_file_that_is_open_for_writing_is_sent_after_a_second),
        TEST(fsync_does_not_wait_for_the_delay),
        TEST(a_file_keeps_its_number_and_times_while_it_is_cached),
        TEST(an_open_directory_shows_a_change_in_the_tick_in_which_it_was_sent),
        TEST(what_the_server_alone_can_judge_waits_for_it),
        TEST(only_the_same_credentials_are_answered_early),
        TEST(another_user_is_judged_by_the_server),
        TEST(a_top_that_denies_writing_starts_no_tree),
        TEST(a_tree_ends_when_it_has_been_idle),
        TEST(a_sync_at_above_or_inside_a_tree_ends_it),
        TEST(another_clients_write_shows_once_the_tree_has_ended),
        TEST(a_remount_ends_the_tree_and_loses_nothing),
        TEST(shutting_down_sends_all_at_once),
        TEST(a_core_that_is_freed_with_creations_pending_names_them),
        TEST(callers_wait_when_too_many_creations_are_pending),
        TEST(callers_wait_when_drafts_fill_their_memory),
        TEST(a_file_that_grows_big_becomes_an_ordinary_one),
        TEST(writing_a_big_file_keeps_its_tree_new),
        TEST(a_very_deep_directory_starts_a_tree_of_its_own),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

/* P5: which removals may be answered before the server has done them. */
#include "suite.h"

#define BULK_AFTER 16

static struct process *bulk_deleter(void)
{
    struct process *process = alice();

    assert_in_range(run_ls(process, "d"), BULK_AFTER + 8, 10000);
    unlink_range(process, "d", 0, BULK_AFTER + 2);
    return process;
}

static void a_lone_removal_returns_the_servers_answer(void)
{
    mount_with_files(NULL, NULL, 2);
    assert_false(is_early(alice(), sys_unlink, "d/f0"));

    struct rule *refusal = refuse_calls(OP_UNLINK, "f1", -EPERM);
    assert_fails(sys_unlink(alice(), "d/f1"), EPERM);
    assert_ok(remote_remove("d/f1"));
    lift(refusal);
    assert_fails(sys_unlink(alice(), "d/f1"), ENOENT);
}

static void early_answers_begin_after_16_removals(void)
{
    mount_with_files(NULL, NULL, 30);

    struct process *rm = alice();
    assert_int_equal(run_ls(rm, "d"), 30);
    unlink_range(rm, "d", 0, BULK_AFTER - 1);
    assert_false(is_early(rm, sys_unlink, "d/f15"));
    assert_true(is_early(rm, sys_unlink, "d/f16"));
    assert_int_equal(stats()->early_removals, 1);
}

enum work {
    MKDIR,
    SYMLINK,
    MKFIFO,
    LINK,
    RENAME,
    TRUNCATE,
    OPEN,
    WRITE,
    FSYNC,
    LOCK,
    CLOSE,
    WORK_COUNT
};

static int do_work(enum work work, struct descriptor *file, struct descriptor *second)
{
    struct process *process = file->process;

    switch (work) {
    case MKDIR:
        return sys_mkdir(process, "new");
    case SYMLINK:
        return sys_symlink(process, "new");
    case MKFIFO:
        return sys_mkfifo(process, "new");
    case LINK:
        return sys_link(process, "d/f27", "new");
    case RENAME:
        return sys_rename(process, "d/f27", "new");
    case TRUNCATE:
        return sys_setattr(process, "d/f27", SET_SIZE, &(struct backend_attr){0});
    case OPEN:
        return sys_open(process, "d/f28", O_RDONLY, second);
    case WRITE:
        return sys_write(file, "data");
    case FSYNC:
        return sys_fsync(file);
    case LOCK:
        return sys_lock(file, F_WRLCK, false);
    default:
        return sys_close(file);
    }
}

static void any_other_work_starts_the_count_again(void)
{
    for (enum work work = 0; work < WORK_COUNT; work++) {
        struct descriptor file, second;

        mount_with_files(NULL, NULL, 30);
        struct process *process = alice();
        assert_ok(sys_open(process, "d/f29", O_RDWR, &file));
        unlink_range(process, "d", 0, 20);
        assert_true(is_early(process, sys_unlink, "d/f20"));
        assert_ok(do_work(work, &file, &second));
        assert_false(is_early(process, sys_unlink, "d/f21"));
        if (work != CLOSE)
            sys_close(&file);
        if (work == OPEN)
            sys_close(&second);
        world_stop();
    }
}

static void journals_are_gone_when_their_commit_returns(void)
{
    struct stream stream;

    mount_with_files(NULL, NULL, 40);

    struct process *sqlite = alice();
    assert_ok(sys_opendir(sqlite, "d", &stream));
    assert_ok(read_rest(&stream, BATCH));
    for (unsigned i = 0; i < 40; i++) {
        assert_ok(write_file(sqlite, "d/journal", "undo"));
        assert_ok(write_file(sqlite, text("d/f%u", i), "new"));
        assert_ok(sys_unlink(sqlite, "d/journal"));
        assert_null(store_resolve("d/journal"));
    }
    sys_closedir(&stream);
}

static void the_count_belongs_to_one_process(void)
{
    mount_with_files(NULL, NULL, 30);

    struct process *rm = bulk_deleter();
    struct process *reused_pid = alice(), *other_user = bob();
    reused_pid->pid = reused_pid->thread = other_user->pid = other_user->thread = rm->pid;
    other_user->start_time = rm->start_time;
    assert_false(is_early(alice(), sys_unlink, "d/f20"));
    assert_true(is_early(thread_new(rm), sys_unlink, "d/f21"));
    assert_false(is_early(other_user, sys_unlink, "d/f22"));
    unlink_range(rm, "d", 24, 30);
    remote_fill("e", 20);
    unlink_range(rm, "e", 0, 20);
    assert_false(is_early(reused_pid, sys_unlink, "d/f23"));
}

static void another_threads_write_starts_the_count_again(void)
{
    struct descriptor file;

    mount_with_files(NULL, NULL, 30);

    struct process *process = alice();
    assert_ok(sys_open(thread_new(process), "d/f29", O_RDWR, &file));
    unlink_range(process, "d", 0, 20);
    assert_ok(sys_write(&file, "data"));
    assert_false(is_early(process, sys_unlink, "d/f20"));
    sys_close(&file);
}

static void a_caller_without_a_name_never_is_in_bulk(void)
{
    mount_with_files(NULL, NULL, 30);

    struct process *process = alice();
    process->pid = process->thread = 0;
    unlink_range(process, "d", 0, 29);
    assert_false(is_early(process, sys_unlink, "d/f29"));
}

static void delete_sync_turns_early_answers_off(void)
{
    struct core_config config = core_default_config();

    config.deletes = DELETE_SYNC;
    mount_with_files(NULL, &config, 30);
    assert_false(is_early(bulk_deleter(), sys_unlink, "d/f29"));
}

static void a_caller_that_an_acl_refuses_gets_the_refusal(void)
{
    mount_with_files(NULL, NULL, 30);
    remote_fill("e", 1);
    assert_int_equal(run_ls_l(alice(), "e"), 1);
    store_resolve("e")->denied_uid = ALICE;
    assert_ok(ctl_refresh(root(), "e"));
    assert_int_equal(run_ls_l(bob(), "e"), 1);
    assert_fails(sys_unlink(bulk_deleter(), "e/f0"), EACCES);
}

static void a_caller_that_may_only_read_gets_the_refusal(void)
{
    mount_with_files(NULL, NULL, 30);
    remote_fill("e", 1)->read_only = true;
    assert_int_equal(run_ls_l(alice(), "e"), 1);
    assert_fails(sys_unlink(bulk_deleter(), "e/f0"), EACCES);
}

/* The kernel lets root past the sticky bit, but a server may take root for somebody else. */
static void root_is_not_answered_early_in_a_sticky_directory(void)
{
    mount_with_files(NULL, NULL, 30);
    remote_fill("tmp", 1);
    remote_chmod("tmp", 01777, ALICE, ALICE);
    remote_chmod("tmp/f0", 0644, ALICE, ALICE);

    struct process *rm = root();
    unlink_range(rm, "d", 0, 20);
    assert_true(is_early(rm, sys_unlink, "d/f20"));
    assert_false(is_early(rm, sys_unlink, "tmp/f0"));
}

static void the_sticky_bit_is_respected(void)
{
    mount_with_files(NULL, NULL, 30);
    remote_fill("tmp", 2);
    remote_chmod("tmp", 01777, 0, 0);
    remote_chmod("tmp/f0", 0644, ALICE, ALICE);
    remote_chmod("tmp/f1", 0644, ALICE, ALICE);
    assert_int_equal(run_ls_l(alice(), "tmp"), 2);

    struct process *rm = bulk_deleter();
    assert_true(is_early(rm, sys_unlink, "tmp/f0"));
    assert_fails(sys_unlink(bob(), "tmp/f1"), EPERM);
}

static void a_full_window_makes_the_caller_wait(void)
{
    struct core_config config = core_default_config();

    config.max_inflight = 4;
    mount_with_files(NULL, &config, 200);
    assert_ok(run_rm_r(alice(), "d"));
    assert_in_range(server.most_in_flight, 2, 5);
}

static int unlink_the_rest(struct process *process, const char *dir)
{
    int error = 0;

    for (unsigned i = 20; i < 2000 && !error; i++) {
        error = sys_unlink(process, text("%s/f%u", dir, i));
        pass_time(SECOND);
    }
    return error;
}

static void a_quiet_backend_makes_the_caller_wait(void)
{
    mount_with_files(NULL, NULL, 2000);

    struct process *rm = bulk_deleter();
    world_settle();
    struct rule *held = hold_calls(ANY_OP, NULL);
    struct core_job *job = job_start(rm, unlink_the_rest, "d");
    pass_time(20 * SECOND);
    assert_in_range(model.early_removals, 2, 8);
    lift(held);
    assert_ok(job_wait(job));
}

static void a_flat_rm_r_costs_one_call_a_file_and_overlaps_them(void)
{
    mount_with_files(&(struct personality){.page_size = 1000}, NULL, 5000);
    assert_ok(run_rm_r(alice(), "d"));
    assert_null(store_resolve("d"));
    assert_at_most(server.sent[ANY_OP], 5030);
    assert_in_range(server.most_in_flight, 60, 5000);
}

static void directories_overlap_too_but_never_the_last(void)
{
    world_start(NULL, NULL);
    remote_tree("d", 2, 6, 5);
    pass_time(STILL);
    assert_ok(run_rm_r(alice(), "d"));
    assert_null(store_resolve("d"));
    assert_in_range(model.early_rmdirs, 30, 42);
    assert_int_equal(server.in_flight, 0);
}

static void an_early_rmdir_needs_its_parent_open_and_itself_known_empty(void)
{
    struct stream parent;

    mount_with_files(NULL, NULL, 30);
    remote_tree("p", 1, 4, 0);
    pass_time(STILL);

    struct process *rm = alice();
    assert_int_equal(run_ls(rm, "p"), 4);
    assert_ok(run_ls(rm, "p/d0"));
    unlink_range(rm, "d", 0, 20);
    assert_false(is_early(rm, sys_rmdir, "p/d0"));

    assert_ok(sys_opendir(rm, "p", &parent));
    assert_ok(run_ls(rm, "p/d1"));
    assert_false(is_early(rm, sys_rmdir, "p/d1"));

    assert_ok(read_rest(&parent, BATCH));
    assert_ok(run_ls(rm, "p/d2"));
    assert_true(is_early(rm, sys_rmdir, "p/d2"));

    assert_ok(run_touch(bob(), "p/d3/new"));
    assert_fails(sys_rmdir(rm, "p/d3"), ENOTEMPTY);
    sys_closedir(&parent);
}

static void rmdir_asks_the_server_about_a_directory_that_looked_empty(void)
{
    mount_with_files(NULL, NULL, 0);
    assert_lists("d", "");
    remote_write("d/theirs", "precious");
    assert_fails(sys_rmdir(alice(), "d"), ENOTEMPTY);
    assert_reads("d/theirs", "precious");
}

static void rmdir_asks_the_server_about_a_directory_that_looked_full(void)
{
    mount_with_files(NULL, NULL, 1);
    assert_lists("d", "f0");
    assert_ok(remote_remove("d/f0"));
    assert_ok(sys_rmdir(alice(), "d"));
}

/* Gives a bulk deleter whose walk has read t/d2 ahead, and has not come to it. */
static struct process *deleter_with_read_ahead(bool probes)
{
    mount_with_files(NULL, NULL, BULK_AFTER + 8);
    remote_tree("t", 1, 3, 2);
    pass_time(STILL);

    struct process *rm = bulk_deleter();
    if (probes)
        assert_fails(sys_rmdir(rm, "t"), ENOTEMPTY);
    assert_int_equal(run_ls(rm, "t"), 5);
    assert_int_equal(run_ls(rm, "t/d0"), 2);
    pass_time(2 * ROUND_TRIP);
    return rm;
}

/* The same, with the habit of Node's deleter: rmdir first, and then a look inside. */
static struct process *prober_with_read_ahead(void)
{
    return deleter_with_read_ahead(true);
}

/* This is `rm -rf` when its open of the directory has failed on the way. */
static void a_deleter_that_never_probes_gets_the_servers_answer(void)
{
    struct process *rm = deleter_with_read_ahead(false);

    /* That it has looked into another directory after a refusal says nothing about this one. */
    assert_fails(sys_rmdir(rm, "t/d1"), ENOTEMPTY);
    assert_int_equal(run_ls(rm, "t/d1"), 2);
    assert_ok(remote_remove("t/d2/f0"));
    assert_ok(remote_remove("t/d2/f1"));
    assert_ok(remote_remove("t/d2"));
    assert_fails(sys_rmdir(rm, "t/d2"), ENOENT);
}

static void an_rmdir_that_only_probes_is_answered_from_what_was_read_ahead(void)
{
    struct process *rm = prober_with_read_ahead();

    server_reset_counts();
    assert_fails(sys_rmdir(rm, "t/d2"), ENOTEMPTY);
    assert_int_equal(server.sent[OP_RMDIR], 0);
}

/* Node tries every directory of a level before it removes any file. */
static void probes_alone_lead_a_walk(void)
{
    world_start(NULL, NULL);
    remote_tree("t", 1, 200, 1);
    pass_time(STILL);

    struct process *node = alice();
    struct names names;
    node->walk_began = moment_now();
    assert_fails(sys_rmdir(node, "t"), ENOTEMPTY);
    assert_ok(list_names(node, "t", &names));
    uint64_t began = loop_now(test_loop);
    for (size_t i = 0; i < names.count; i++)
        if (names.items[i][0] == 'd')
            assert_fails(sys_rmdir(node, text("t/%s", names.items[i])), ENOTEMPTY);
    names_clear(&names);
    assert_at_most(server.sent[OP_RMDIR], 3);
    assert_at_most((loop_now(test_loop) - began) / ROUND_TRIP, 20);
}

static void a_second_try_asks_the_server(void)
{
    struct process *rm = prober_with_read_ahead();

    assert_fails(sys_rmdir(rm, "t/d2"), ENOTEMPTY);
    assert_ok(remote_remove("t/d2/f0"));
    assert_ok(remote_remove("t/d2/f1"));
    assert_ok(sys_rmdir(rm, "t/d2"));
}

/* The deleter finds nothing to remove there, so the listing that was read ahead stays as it was. */
static void an_rmdir_after_a_look_inside_asks_the_server(void)
{
    struct process *rm = prober_with_read_ahead();
    struct stream stream;

    assert_ok(sys_opendir(rm, "t/d2", &stream));
    sys_closedir(&stream);
    assert_ok(remote_remove("t/d2/f0"));
    assert_ok(remote_remove("t/d2/f1"));
    assert_ok(sys_rmdir(rm, "t/d2"));
}

static void a_tree_that_another_client_removes_is_not_called_full(void)
{
    struct process *rm = prober_with_read_ahead();

    for (unsigned dir = 0; dir < 3; dir++) {
        assert_ok(remote_remove(text("t/d%u/f0", dir)));
        assert_ok(remote_remove(text("t/d%u/f1", dir)));
        assert_ok(remote_remove(text("t/d%u", dir)));
    }
    assert_ok(remote_remove("t/f0"));
    assert_ok(remote_remove("t/f1"));
    assert_ok(remote_remove("t"));

    AUTO_INODE *top = NULL;
    assert_ok(walk_to_inode(&(struct walk){rm, "t", .kind = REQUEST_LOOKUP}, &top));
    /* From a descriptor, as rm works. Somebody else's call is the one to learn the news. */
    assert_fails(sys_mkdir(bob(), "t/d2/new"), ENOENT);
    AUTO_MESSAGE *rmdir = message_new(rm, REQUEST_RMDIR, top, "d2");
    assert_fails(message_call(rmdir), ENOENT);
}

/* `rm -rf` would take the name for a file the first time, and then fail with EISDIR. */
static void a_name_that_went_with_its_directory_does_not_come_back(void)
{
    mount_with_files(NULL, NULL, 0);
    remote_tree("d/e", 0, 0, 0);
    assert_lists("d", "e");

    struct process *rm = alice();
    AUTO_INODE *top = NULL;
    assert_ok(walk_to_inode(&(struct walk){rm, "d", .kind = REQUEST_LOOKUP}, &top));
    assert_ok(remote_remove("d/e"));
    assert_ok(remote_remove("d"));
    for (unsigned time = 0; time < 2; time++) {
        AUTO_MESSAGE *lookup = message_new(rm, REQUEST_LOOKUP, top, "e");
        assert_fails(message_call(lookup), ENOENT);
        kernel_drop_caches();
        pass_time(ROUND_TRIP);
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_lone_removal_returns_the_servers_answer),
        TEST(early_answers_begin_after_16_removals),
        TEST(any_other_work_starts_the_count_again),
        TEST(journals_are_gone_when_their_commit_returns),
        TEST(the_count_belongs_to_one_process),
        TEST(another_threads_write_starts_the_count_again),
        TEST(a_caller_without_a_name_never_is_in_bulk),
        TEST(delete_sync_turns_early_answers_off),
        TEST(a_caller_that_an_acl_refuses_gets_the_refusal),
        TEST(a_caller_that_may_only_read_gets_the_refusal),
        TEST(root_is_not_answered_early_in_a_sticky_directory),
        TEST(the_sticky_bit_is_respected),
        TEST(a_full_window_makes_the_caller_wait),
        TEST(a_quiet_backend_makes_the_caller_wait),
        TEST(a_flat_rm_r_costs_one_call_a_file_and_overlaps_them),
        TEST(directories_overlap_too_but_never_the_last),
        TEST(an_early_rmdir_needs_its_parent_open_and_itself_known_empty),
        TEST(rmdir_asks_the_server_about_a_directory_that_looked_empty),
        TEST(rmdir_asks_the_server_about_a_directory_that_looked_full),
        TEST(a_deleter_that_never_probes_gets_the_servers_answer),
        TEST(an_rmdir_that_only_probes_is_answered_from_what_was_read_ahead),
        TEST(probes_alone_lead_a_walk),
        TEST(a_second_try_asks_the_server),
        TEST(an_rmdir_after_a_look_inside_asks_the_server),
        TEST(a_tree_that_another_client_removes_is_not_called_full),
        TEST(a_name_that_went_with_its_directory_does_not_come_back),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

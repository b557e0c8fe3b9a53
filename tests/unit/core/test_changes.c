/* P1: a change shows at once, also when a reply that predates it arrives afterwards. */
#include "suite.h"

static void make_every_change(void)
{
    assert_ok(sys_unlink(alice(), "d/f0"));
    assert_ok(sys_rename(alice(), "d/f1", "d/moved"));
    assert_ok(sys_rename(alice(), "d/f2", "d/f3"));
    assert_ok(sys_rmdir(alice(), "d/sub"));
    assert_ok(run_touch(alice(), "d/file"));
    assert_ok(sys_mkdir(alice(), "d/dir"));
    assert_ok(sys_link(alice(), "d/f4", "d/link"));
    assert_ok(sys_symlink(alice(), "d/symlink"));
    assert_ok(sys_mkfifo(alice(), "d/fifo"));
}

static void check_every_change(void)
{
    static const char *const gone[] = {"d/f0", "d/f1", "d/f2", "d/sub"};
    static const char *const there[] = {"d/moved", "d/f3",      "d/file", "d/dir",
                                        "d/link",  "d/symlink", "d/fifo"};

    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < ARRAY_SIZE(gone); i++)
            assert_fails(run_stat(alice(), gone[i]), ENOENT);
        for (size_t i = 0; i < ARRAY_SIZE(there); i++)
            assert_int_equal(inode_at(there[i]), store_resolve(there[i])->id);
        assert_lists("d", "dir f3 f4 fifo file link moved symlink");
    }
}

static void mount_for_changes(void)
{
    mount_with_files(NULL, NULL, 5);
    remote_mkdir("d/sub");
    pass_time(STILL);
    kernel.caches_nothing = true;
}

static void changes_show_in_a_cached_directory(void)
{
    mount_for_changes();
    assert_int_equal(run_ls_l(alice(), "d"), 6);
    make_every_change();
    check_every_change();
}

static void changes_show_though_they_do_not_move_the_timestamps(void)
{
    mount_with_files(&(struct personality){.store.clock_tick = 3600 * SECOND}, NULL, 5);
    remote_mkdir("d/sub");
    assert_int_equal(run_ls_l(alice(), "d"), 6);
    make_every_change();
    check_every_change();
}

/* A killed reader leaves its fetch in flight and the directory unlocked. */
static struct rule *leave_reply_held(enum backend_op_kind kind, const char *name, program *run,
                                     const char *path)
{
    struct rule *held = hold_replies(kind, name);
    struct core_job *job = job_start(alice(), run, path);

    held->times = 1;
    await_rpc(kind, name);
    kernel_kill(job->process);
    assert_fails(job_wait(job), EINTR);
    return held;
}

static void changes_override_a_page_in_flight(void)
{
    mount_for_changes();

    struct rule *held = leave_reply_held(OP_LIST, NULL, run_ls, "d");
    make_every_change();
    lift(held);
    world_settle();
    check_every_change();
}

static void a_pass_after_the_changes_does_not_take_the_old_page(void)
{
    mount_for_changes();

    struct rule *held = leave_reply_held(OP_LIST, NULL, run_ls, "d");
    make_every_change();
    struct core_job *reader = job_start(alice(), run_ls, "d");
    pass_time(5 * ROUND_TRIP);
    lift(held);
    assert_int_equal(job_wait(reader), 8);
    check_every_change();
}

static void a_late_lookup_does_not_bring_a_name_back(void)
{
    mount_for_changes();

    struct rule *held = leave_reply_held(OP_LOOKUP, "f0", run_stat, "d/f0");
    assert_ok(sys_unlink(alice(), "d/f0"));
    lift(held);
    world_settle();
    assert_fails(run_stat(alice(), "d/f0"), ENOENT);
}

static void a_late_enoent_does_not_hide_a_new_name(void)
{
    mount_for_changes();

    struct rule *held = leave_reply_held(OP_LOOKUP, "new", run_stat, "d/new");
    assert_ok(run_touch(alice(), "d/new"));
    lift(held);
    world_settle();
    assert_ok(run_stat(alice(), "d/new"));
}

static void a_late_lookup_does_not_undo_a_rename(void)
{
    mount_for_changes();

    uint64_t moved = store_resolve("d/f1")->id;
    struct rule *held = leave_reply_held(OP_LOOKUP, "f0", run_stat, "d/f0");
    assert_ok(sys_rename(alice(), "d/f1", "d/f0"));
    lift(held);
    world_settle();
    assert_int_equal(inode_at("d/f0"), moved);
}

static void late_attributes_do_not_shrink_a_file(void)
{
    struct backend_attr attr;

    mount_with_files(&(struct personality){.store.clock_tick = 3600 * SECOND}, NULL, 1);
    kernel.caches_nothing = true;

    struct rule *held = leave_reply_held(OP_LIST, NULL, run_ls, "d");
    assert_ok(write_file(alice(), "d/f0", "much longer"));
    lift(held);
    world_settle();
    assert_ok(sys_stat(alice(), "d/f0", &attr));
    assert_int_equal(attr.size, strlen("much longer"));
}

static void a_killed_callers_change_still_shows(void)
{
    mount_for_changes();
    assert_int_equal(run_ls(alice(), "d"), 6);
    lift(leave_reply_held(OP_UNLINK, "f0", sys_unlink, "d/f0"));
    lift(leave_reply_held(OP_CREATE, "new", run_touch, "d/new"));
    world_settle();
    assert_fails(run_stat(alice(), "d/f0"), ENOENT);
    assert_ok(run_stat(alice(), "d/new"));
}

static void a_refused_change_changes_nothing(void)
{
    mount_for_changes();
    assert_int_equal(run_ls(alice(), "d"), 6);
    refuse_calls(OP_UNLINK, NULL, -EPERM);
    refuse_calls(OP_RENAME, NULL, -EIO);
    refuse_calls(OP_CREATE, NULL, -EDQUOT);
    assert_fails(sys_unlink(alice(), "d/f0"), EPERM);
    assert_fails(sys_rename(alice(), "d/f1", "d/f2"), EIO);
    assert_fails(run_touch(alice(), "d/new"), EDQUOT);
    assert_lists("d", "f0 f1 f2 f3 f4 sub");
}

static void link_counts_follow_changes(void)
{
    struct backend_attr attr;

    mount_for_changes();
    assert_ok(sys_link(alice(), "d/f0", "other"));
    assert_ok(sys_stat(alice(), "d/f0", &attr));
    assert_int_equal(attr.nlink, 2);
    assert_ok(sys_unlink(alice(), "d/f0"));
    assert_ok(sys_stat(alice(), "other", &attr));
    assert_int_equal(attr.nlink, 1);
    assert_ok(sys_stat(alice(), "d", &attr));
    assert_int_equal(attr.nlink, 1);
}

static void paths_follow_renames_and_links(void)
{
    struct descriptor file;

    mount_with_files(&(struct personality){.needs_paths = true, .keeps_unlinked = true}, NULL, 2);
    assert_ok(sys_link(alice(), "d/f0", "d/second"));
    assert_ok(sys_rename(alice(), "d", "e"));
    assert_ok(sys_unlink(alice(), "e/second"));
    assert_reads("e/f0", "old");
    assert_ok(remote_rename("e", "g"));
    assert_reads("g/f1", "old");
    assert_fails(sys_open(alice(), "e/f1", O_RDONLY, &file), ENOENT);
}

static void removing_another_spelling_removes_the_name(void)
{
    mount_with_files(&(struct personality){.store.ignores_case = true}, NULL, 2);
    kernel.caches_nothing = true;
    assert_lists("d", "f0 f1");
    assert_ok(sys_unlink(alice(), "d/F0"));
    assert_fails(run_stat(alice(), "d/f0"), ENOENT);
    assert_lists("d", "f1");
    assert_ok(run_stat(alice(), "d/F1"));
    assert_lists("d", "f1");
}

static void a_hidden_snapshot_is_found_and_has_its_own_inode_numbers(void)
{
    mount_with_files(NULL, NULL, 1);
    model.enabled = false;

    struct stored_file *snapshot = remote_fill("d/.snapshot", 1);
    struct stored_file *copy = store_resolve("d/.snapshot/f0");
    store_find(store_resolve("d"), ".snapshot")->hidden = true;
    snapshot->attr.volume = copy->attr.volume = 2;
    snapshot->attr.inode = store_resolve("d")->id;
    copy->attr.inode = store_resolve("d/f0")->id;
    pass_time(STILL);

    assert_lists("d", "f0");
    assert_lists("d/.snapshot", "f0");
    assert_int_not_equal(inode_at("d/.snapshot"), inode_at("d"));
    assert_int_not_equal(inode_at("d/.snapshot/f0"), inode_at("d/f0"));
    assert_lists("d", "f0");

    uint64_t number = inode_at("d/.snapshot/f0");
    kernel_drop_caches();
    assert_ok(ctl_refresh(root(), ""));
    assert_int_equal(inode_at("d/.snapshot/f0"), number);
}

/* This may be the kernel's second try, after which ESTALE would reach the caller. */
static void a_link_to_a_file_that_was_just_unlinked_finds_nothing(void)
{
    AUTO_INODE *dir = NULL;
    AUTO_INODE *file = NULL;

    mount_with_files(NULL, NULL, 1);
    assert_ok(walk_to_inode(&(struct walk){alice(), "d", .kind = REQUEST_LOOKUP}, &dir));
    assert_ok(walk_to_inode(&(struct walk){alice(), "d/f0", .kind = REQUEST_LOOKUP}, &file));
    assert_ok(sys_unlink(bob(), "d/f0"));

    AUTO_MESSAGE *link = message_new(alice(), REQUEST_LINK, dir, "new");
    link->request.other = file->node;
    assert_fails(message_call(link), ENOENT);
}

/* By its path alone, the backend cannot tell that from a removal, which must give ENOENT. */
static void a_directory_that_is_renamed_away_looks_removed(void)
{
    mount_with_files(&(struct personality){.needs_paths = true}, NULL, 2);
    assert_ok(run_stat(alice(), "d/f0"));
    assert_ok(remote_rename("d", "e"));
    assert_fails(run_stat(alice(), "d/f1"), ENOENT);
    assert_int_equal(model.lost_dirs, 1);
    assert_reads("e/f1", "old");
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(changes_show_in_a_cached_directory),
        TEST(changes_show_though_they_do_not_move_the_timestamps),
        TEST(changes_override_a_page_in_flight),
        TEST(a_link_to_a_file_that_was_just_unlinked_finds_nothing),
        TEST(a_pass_after_the_changes_does_not_take_the_old_page),
        TEST(a_late_lookup_does_not_bring_a_name_back),
        TEST(a_late_enoent_does_not_hide_a_new_name),
        TEST(a_late_lookup_does_not_undo_a_rename),
        TEST(late_attributes_do_not_shrink_a_file),
        TEST(a_killed_callers_change_still_shows),
        TEST(a_refused_change_changes_nothing),
        TEST(link_counts_follow_changes),
        TEST(paths_follow_renames_and_links),
        TEST(removing_another_spelling_removes_the_name),
        TEST(a_hidden_snapshot_is_found_and_has_its_own_inode_numbers),
        TEST(a_directory_that_is_renamed_away_looks_removed),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

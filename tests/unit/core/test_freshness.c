/* P4: what other clients did shows as soon as NFS would show it, for no more calls than needed. */
#include "suite.h"

static const struct personality coarse = {.store.clock_tick = SECOND};

static uint64_t size_at(const char *path)
{
    struct backend_attr attr;

    assert_ok(sys_stat(alice(), path, &attr));
    return attr.size;
}

static void a_still_directory_costs_one_round_trip(void)
{
    mount_with_files(NULL, NULL, 500);
    assert_int_equal(run_ls_l(alice(), "d"), 500);
    assert_at_most(server.sent[OP_LOOKUP], 2);
    server_reset_counts();

    uint64_t began = loop_now(test_loop);
    assert_int_equal(run_ls_l(alice(), "d"), 500);
    assert_int_equal(loop_now(test_loop) - began, ROUND_TRIP);
    assert_int_equal(server.sent[OP_LIST], 0);
}

static void a_pass_sees_what_another_client_has_done(void)
{
    mount_with_files(NULL, NULL, 3);
    assert_lists("d", "f0 f1 f2");
    remote_write("d/new", "");
    assert_ok(remote_remove("d/f0"));
    assert_ok(remote_rename("d/f1", "d/f2"));
    assert_lists("d", "f2 new");
    assert_int_equal(inode_at("d/f2"), store_resolve("d/f2")->id);
}

static void two_changes_in_one_tick_are_both_seen(void)
{
    for (uint64_t pause = 0; pause <= STILL; pause += STILL) {
        mount_with_files(&coarse, NULL, 0);
        remote_write("d/first", "");
        assert_lists("d", "first");
        remote_write("d/second", "");
        pass_time(pause);
        assert_lists("d", "first second");
        world_stop();
    }
}

static void a_name_removed_in_the_tick_of_its_listing_does_not_last(void)
{
    mount_with_files(&coarse, NULL, 0);
    remote_mkdir("elsewhere");
    remote_write("d/name", "");
    assert_lists("d", "name");
    assert_ok(remote_rename("d/name", "elsewhere/name"));
    pass_time(core_default_config().acdirmax + SECOND);
    assert_fails(run_stat(alice(), "d/name"), ENOENT);
}

static void an_own_change_does_not_mask_another_clients(void)
{
    mount_with_files(&coarse, NULL, 1);
    assert_lists("d", "f0");
    remote_write("d/theirs", "");
    assert_ok(run_touch(alice(), "d/ours"));
    pass_time(STILL);
    assert_lists("d", "f0 ours theirs");
}

static void a_stamp_from_the_future_is_trusted_once_it_has_held(void)
{
    mount_with_files(NULL, NULL, 3);
    store_resolve("d")->attr.ctime.seconds += 1000;
    assert_lists("d", "f0 f1 f2");
    pass_time(STILL);
    assert_lists("d", "f0 f1 f2");
    server_reset_counts();
    assert_lists("d", "f0 f1 f2");
    assert_int_equal(server.sent[OP_LIST], 0);
}

static void a_pass_begins_at_its_first_read(void)
{
    struct stream stream;

    mount_with_files(NULL, NULL, 1);
    assert_lists("d", "f0");
    assert_ok(sys_opendir(alice(), "d", &stream));
    pass_time(MILLISECOND);
    remote_write("d/new", "");
    assert_ok(read_rest(&stream, BATCH));
    assert_int_equal(stream.names.count, 2);
    sys_closedir(&stream);
}

static void a_confirmation_in_flight_does_not_serve_a_later_pass(void)
{
    mount_with_files(NULL, NULL, 1);
    assert_lists("d", "f0");

    struct rule *held = hold_replies(ANY_OP, NULL);
    struct core_job *earlier = job_start(alice(), run_ls, "d");
    pass_time(ROUND_TRIP);
    remote_write("d/new", "");
    struct core_job *later = job_start(alice(), run_ls, "d");
    pass_time(ROUND_TRIP);
    lift(held);
    assert_in_range(job_wait(earlier), 1, 2);
    assert_int_equal(job_wait(later), 2);
}

static void open_sees_what_was_closed_elsewhere(void)
{
    struct descriptor file;

    mount_with_files(NULL, NULL, 1);
    assert_reads("d/f0", "old");
    assert_ok(sys_open(alice(), "d/f0", O_RDONLY, &file));
    assert_true(file.kept_pages);
    assert_ok(sys_close(&file));
    remote_write("d/f0", "longer");
    assert_ok(sys_open(alice(), "d/f0", O_RDONLY, &file));
    assert_true(!file.kept_pages || kernel.data_drops > 0);
    assert_int_equal(size_at("d/f0"), 6);
    assert_ok(sys_close(&file));
}

static void open_follows_the_name_and_not_the_old_file(void)
{
    mount_with_files(NULL, NULL, 1);
    assert_reads("d/f0", "old");
    assert_ok(remote_rename("d/f0", "d/rotated"));
    remote_write("d/f0", "new");
    assert_reads("d/f0", "new");
    assert_ok(remote_rename("d/f0", "d/rotated"));
    assert_ok(write_file(alice(), "d/f0", "ours"));
    assert_reads("d/rotated", "new");
}

static void opendir_follows_the_name_and_not_the_old_directory(void)
{
    mount_with_files(NULL, NULL, 1);
    assert_lists("d", "f0");
    assert_ok(remote_rename("d", "previous"));
    remote_fill("d", 2);
    assert_lists("d", "f0 f1");
}

static int keep_replacing(struct process *unused, const char *path)
{
    (void)unused;
    for (unsigned i = 0; i < 100; i++) {
        remote_write("d/next", text("version %u", i));
        remote_rename("d/next", path);
        pass_time(7 * ROUND_TRIP + i * MILLISECOND);
    }
    return 0;
}

static void a_file_that_keeps_being_replaced_always_opens(void)
{
    mount_with_files(NULL, NULL, 1);

    struct core_job *replacer = job_start(NULL, keep_replacing, "d/f0");
    while (!replacer->ended.happened) {
        struct descriptor file;
        assert_ok(sys_open(alice(), "d/f0", O_RDONLY, &file));
        sys_close(&file);
    }
}

static void create_opens_a_file_that_another_client_has_just_made(void)
{
    struct descriptor file;

    mount_with_files(NULL, NULL, 0);
    assert_fails(run_stat(alice(), "d/new"), ENOENT);
    assert_fails(run_stat(alice(), "d/lock"), ENOENT);
    remote_write("d/new", "their contents");
    remote_write("d/lock", "theirs");
    assert_ok(write_file(alice(), "d/new", "ours"));
    assert_string_equal(store_resolve("d/new")->contents, "ours");
    assert_fails(sys_open(alice(), "d/lock", O_WRONLY | O_CREAT | O_EXCL, &file), EEXIST);
    assert_ok(run_stat(alice(), "d/lock"));
}

static void a_missing_name_is_cached_for_a_second_at_most(void)
{
    mount_with_files(NULL, NULL, 1);
    assert_lists("d", "f0");
    assert_fails(run_stat(alice(), "d/new"), ENOENT);
    remote_write("d/new", "");
    pass_time(SECOND);
    assert_ok(run_stat(alice(), "d/new"));
}

static void lookupcache_is_honoured(void)
{
    struct core_config config = core_default_config();

    for (config.lookup_cache = LOOKUP_CACHE_POSITIVE; config.lookup_cache <= LOOKUP_CACHE_NONE;
         config.lookup_cache++) {
        mount_with_files(NULL, &config, 1);
        assert_int_equal(run_ls_l(alice(), "d"), 1);
        assert_fails(run_stat(alice(), "d/new"), ENOENT);
        remote_write("d/new", "");
        assert_ok(remote_rename("d/f0", "moved"));
        if (config.lookup_cache == LOOKUP_CACHE_NONE)
            assert_fails(run_stat(alice(), "d/f0"), ENOENT);
        assert_ok(run_stat(alice(), "d/new"));
        world_stop();
    }
}

static void attributes_are_cached_for_acregmin(void)
{
    struct descriptor file;
    struct backend_attr attr;

    mount_with_files(NULL, NULL, 1);
    kernel.caches_nothing = true;
    assert_ok(sys_open(alice(), "d/f0", O_RDONLY, &file));
    server_reset_counts();
    pass_time(core_default_config().acregmin - SECOND);
    assert_ok(sys_fstat(&file, &attr));
    assert_int_equal(attr.size, 3);
    assert_int_equal(server.sent[ANY_OP], 0);
    sys_close(&file);
}

static void attributes_are_never_older_than_acregmax(void)
{
    mount_with_files(NULL, NULL, 2);
    pass_time(1000 * SECOND);
    assert_int_equal(run_ls_l(alice(), "d"), 2);
    remote_write("d/f0", "longer");
    /* Confirming the directory must not make its files' attributes any younger. */
    for (unsigned i = 0; i < 10; i++) {
        pass_time(core_default_config().acregmax / 10);
        assert_int_equal(run_ls(alice(), "d"), 2);
    }
    assert_int_equal(size_at("d/f0"), 6);
}

/* As `find -mtime +30 -delete` does in a directory so big that it takes minutes. */
static void a_deleter_that_goes_by_age_sees_the_file_that_has_the_name(void)
{
    struct backend_attr attr;

    mount_with_files(NULL, NULL, 200);

    struct process *find = alice();
    assert_int_equal(run_ls(find, "d"), 200);
    assert_ok(remote_rename("d/f199", "archived"));
    remote_write("d/f199", "today's work");
    for (unsigned i = 0; i < 150; i++) {
        unlink_range(find, "d", i, i + 1);
        pass_time(SECOND);
    }
    assert_ok(sys_stat(find, "d/f199", &attr));
    assert_int_equal(attr.inode, store_resolve("d/f199")->id);
}

static void a_slow_reply_does_not_make_attributes_younger(void)
{
    mount_with_files(NULL, NULL, 1);
    pass_time(1000 * SECOND);

    struct rule *held = hold_replies(OP_LIST, NULL);
    struct core_job *reader = job_start(alice(), run_ls, "d");
    await_rpc(OP_LIST, NULL);
    remote_write("d/f0", "longer");
    pass_time(core_default_config().acregmax);
    lift(held);
    assert_int_equal(job_wait(reader), 1);
    assert_int_equal(size_at("d/f0"), 6);
}

static void actimeo_0_caches_no_attributes(void)
{
    struct core_config config = core_default_config();

    config.acregmin = config.acregmax = config.acdirmin = config.acdirmax = 0;
    config.deletes = DELETE_SYNC;
    mount_with_files(NULL, &config, 1);
    assert_int_equal(run_ls_l(alice(), "d"), 1);
    remote_write("d/f0", "longer");
    assert_int_equal(size_at("d/f0"), 6);
}

static void expired_attributes_are_refreshed_by_the_page(void)
{
    mount_with_files(NULL, NULL, 1000);
    assert_int_equal(run_ls_l(alice(), "d"), 1000);

    unsigned cold = server.sent[ANY_OP];
    remote_write("d/f700", "longer");
    pass_time(2 * core_default_config().acregmax);
    server_reset_counts();
    assert_int_equal(run_ls_l(alice(), "d"), 1000);
    assert_at_most(server.sent[ANY_OP], cold + 2);
    assert_int_equal(size_at("d/f700"), 6);
}

static void a_run_of_lookups_becomes_a_listing(void)
{
    mount_with_files(NULL, NULL, 1000);

    struct process *process = alice();
    for (unsigned i = 0; i < 1000; i++)
        assert_ok(run_stat(process, text("d/f%u", i)));
    assert_at_most(server.sent[ANY_OP], 100);
}

static void a_plain_ls_asks_for_no_costly_attributes(void)
{
    mount_with_files(&(struct personality){.costly_attrs = true}, NULL, 300);
    assert_int_equal(run_ls(alice(), "d"), 300);
    assert_at_most(stats()->nodes, 2);
    assert_int_equal(run_ls_l(alice(), "d"), 300);
    assert_at_most(server.sent[ANY_OP], 60);
}

static void refresh_forgets_everything_below(void)
{
    mount_with_files(NULL, NULL, 2);
    assert_int_equal(run_du(alice(), ""), 3);
    assert_fails(run_stat(alice(), "d/new"), ENOENT);
    remote_write("d/f0", "longer");
    remote_write("d/new", "");
    assert_ok(remote_rename("d/f1", "moved"));
    assert_ok(ctl_refresh(root(), ""));
    assert_int_equal(size_at("d/f0"), 6);
    assert_fails(run_stat(alice(), "d/f1"), ENOENT);
    assert_ok(run_stat(alice(), "d/new"));
}

/* The kernel takes no notice of a name in d until the reply is let through. */
static struct rule *hold_directory(void)
{
    struct rule *held = hold_replies(OP_MKDIR, "new");

    job_start(bob(), sys_mkdir, "d/new");
    await_rpc(OP_MKDIR, "new");
    return held;
}

static void refresh_returns_once_the_kernel_has_heard(void)
{
    mount_with_files(NULL, NULL, 1);
    assert_ok(run_stat(alice(), "d/f0"));
    struct rule *held = hold_directory();
    assert_ok(remote_rename("d/f0", "moved"));

    struct core_job *refresh = job_start(root(), ctl_refresh, "d");
    assert_waits(refresh);
    lift(held);
    assert_ok(job_wait(refresh));
    assert_fails(run_stat(alice(), "d/f0"), ENOENT);
}

static void refreshes_that_are_held_up_share_their_notices(void)
{
    struct core_job *refreshes[5];

    mount_with_files(NULL, NULL, 20);
    assert_int_equal(run_ls_l(alice(), "d"), 20);
    struct rule *held = hold_directory();
    for (size_t i = 0; i < ARRAY_SIZE(refreshes); i++) {
        refreshes[i] = job_start(root(), ctl_refresh, "d");
        assert_waits(refreshes[i]);
        assert_int_equal(kernel.notices, 20);
    }
    lift(held);
    for (size_t i = 0; i < ARRAY_SIZE(refreshes); i++)
        assert_ok(job_wait(refreshes[i]));
}

static void refresh_waits_for_a_name_that_only_the_kernel_has_left(void)
{
    world_start(NULL, NULL);
    remote_fill("d", 1);
    remote_fill("d/sub", 1);
    assert_ok(run_stat(alice(), "d/sub/f0"));
    assert_ok(remote_rename("d/sub", "moved"));
    struct rule *page = hold_replies(OP_LIST, NULL);
    struct core_job *ls = job_start(alice(), run_ls, "d");
    assert_waits(ls);
    /* Its notice will queue for the directory behind this. */
    struct rule *held = hold_replies(OP_MKDIR, "new");
    job_start(bob(), sys_mkdir, "d/new");
    assert_waits(ls);
    lift(page);
    await_rpc(OP_MKDIR, "new");

    struct core_job *refresh = job_start(root(), ctl_refresh, "d/sub");
    assert_waits(refresh);
    lift(held);
    assert_ok(job_wait(refresh));
    assert_fails(run_stat(alice(), "d/sub"), ENOENT);
    job_wait(ls);
}

static int rename_to_g(struct process *process, const char *path)
{
    return sys_rename(process, path, "d/g");
}

static void refresh_follows_a_name_that_is_being_renamed(void)
{
    mount_with_files(NULL, NULL, 1);
    struct rule *held = hold_replies(OP_RENAME, "f0");
    struct core_job *mv = job_start(alice(), rename_to_g, "d/f0");
    assert_waits(mv);
    assert_ok(remote_rename("d/g", "moved"));

    struct core_job *refresh = job_start(root(), ctl_refresh, "d");
    assert_waits(refresh);
    lift(held);
    assert_ok(job_wait(mv));
    assert_ok(job_wait(refresh));
    assert_fails(run_stat(alice(), "d/g"), ENOENT);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_still_directory_costs_one_round_trip),
        TEST(a_pass_sees_what_another_client_has_done),
        TEST(two_changes_in_one_tick_are_both_seen),
        TEST(a_name_removed_in_the_tick_of_its_listing_does_not_last),
        TEST(an_own_change_does_not_mask_another_clients),
        TEST(a_stamp_from_the_future_is_trusted_once_it_has_held),
        TEST(a_pass_begins_at_its_first_read),
        TEST(a_confirmation_in_flight_does_not_serve_a_later_pass),
        TEST(open_sees_what_was_closed_elsewhere),
        TEST(open_follows_the_name_and_not_the_old_file),
        TEST(opendir_follows_the_name_and_not_the_old_directory),
        TEST(a_file_that_keeps_being_replaced_always_opens),
        TEST(create_opens_a_file_that_another_client_has_just_made),
        TEST(a_missing_name_is_cached_for_a_second_at_most),
        TEST(lookupcache_is_honoured),
        TEST(attributes_are_cached_for_acregmin),
        TEST(attributes_are_never_older_than_acregmax),
        TEST(a_deleter_that_goes_by_age_sees_the_file_that_has_the_name),
        TEST(a_slow_reply_does_not_make_attributes_younger),
        TEST(actimeo_0_caches_no_attributes),
        TEST(expired_attributes_are_refreshed_by_the_page),
        TEST(a_run_of_lookups_becomes_a_listing),
        TEST(a_plain_ls_asks_for_no_costly_attributes),
        TEST(refresh_forgets_everything_below),
        TEST(refresh_returns_once_the_kernel_has_heard),
        TEST(refreshes_that_are_held_up_share_their_notices),
        TEST(refresh_waits_for_a_name_that_only_the_kernel_has_left),
        TEST(refresh_follows_a_name_that_is_being_renamed),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

/* The cache of extended attributes and ACLs, and reading them ahead. */
#include "suite.h"

#define NAME "user.a"

static const struct personality nfs4 = {.xattrs = XATTRS_USER | XATTRS_NFS4_ACL};
/* A change need not move a timestamp here. */
static const struct personality coarse_nfs4 = {.xattrs = XATTRS_USER,
                                               .store.clock_tick = 1000 * SECOND};
static const struct personality nfs3 = {.xattrs = XATTRS_POSIX_ACLS, .gives_dir_before = true};

static int get(struct process *process, const char *path)
{
    return sys_getxattr(process, path, NAME);
}

static int set(struct process *process, const char *path)
{
    return sys_setxattr(process, path, NAME);
}

static void a_value_and_its_absence_are_asked_for_once(void)
{
    mount_with_files(&nfs4, NULL, 2);
    remote_setxattr("d/f0");
    for (int i = 0; i < 3; i++) {
        assert_int_equal(get(alice(), "d/f0"), 1);
        assert_fails(get(alice(), "d/f1"), ENODATA);
    }
    assert_int_equal(server.sent[OP_GETXATTR], 2);
}

static void a_name_that_the_backend_cannot_have_costs_no_call(void)
{
    mount_with_files(&nfs4, NULL, 1);
    assert_ok(run_stat(alice(), "d/f0"));
    server_reset_counts();
    assert_fails(sys_getxattr(bob(), "d/f0", "security.capability"), EOPNOTSUPP);
    assert_fails(sys_setxattr(bob(), "d/f0", XATTR_ACCESS_ACL), EOPNOTSUPP);
    assert_int_equal(server.sent[ANY_OP], 0);
}

static void unchanged_attributes_keep_an_answer_until_acregmax(void)
{
    mount_with_files(&nfs4, NULL, 1);
    for (unsigned seconds = 0; seconds < 80; seconds += 25) {
        assert_ok(run_stat(alice(), "d/f0"));
        assert_fails(get(alice(), "d/f0"), ENODATA);
        assert_int_equal(server.sent[OP_GETXATTR], seconds < 60 ? 1 : 2);
        pass_time(25 * SECOND);
    }
}

static void another_clients_change_shows_with_the_attributes(void)
{
    mount_with_files(&nfs4, NULL, 1);
    assert_fails(get(alice(), "d/f0"), ENODATA);
    remote_setxattr("d/f0");
    assert_reads("d/f0", "old");
    assert_int_equal(get(alice(), "d/f0"), 1);
    remote_setxattr("d/f0");
    pass_time(4 * SECOND);
    assert_int_equal(get(alice(), "d/f0"), 2);
    remote_setxattr("d/f0");
    assert_ok(ctl_refresh(root(), "d"));
    assert_int_equal(get(alice(), "d/f0"), 3);
}

static void a_young_files_timestamp_vouches_for_nothing(void)
{
    world_start(&(struct personality){.xattrs = XATTRS_USER, .store.clock_tick = SECOND}, NULL);
    remote_write("f", "");
    assert_fails(get(alice(), "f"), ENODATA);
    remote_setxattr("f");
    pass_time(20 * SECOND);
    assert_ok(run_stat(alice(), "f"));
    assert_int_equal(get(alice(), "f"), 1);
}

/* The first call for `path` has run, and its reply waits until the rule is lifted. */
static struct rule *hold_a_read(const char *path, struct core_job **reader)
{
    struct rule *rule = hold_replies(OP_GETXATTR, NULL);

    rule->times = 1;
    *reader = job_start(alice(), get, path);
    await_rpc(OP_GETXATTR, NULL);
    return rule;
}

static void an_old_reply_does_not_undo_our_change(void)
{
    struct core_job *reader;

    mount_with_files(&coarse_nfs4, NULL, 1);
    struct rule *rule = hold_a_read("d/f0", &reader);
    assert_ok(set(root(), "d/f0"));
    struct core_job *later = job_start(alice(), get, "d/f0");
    pass_time(5 * ROUND_TRIP);
    lift(rule);
    assert_fails(job_wait(reader), ENODATA);
    assert_int_equal(job_wait(later), 1);
    assert_int_equal(get(alice(), "d/f0"), 1);
}

static void a_read_that_overtakes_our_change_is_not_kept(void)
{
    mount_with_files(&coarse_nfs4, NULL, 1);
    struct rule *rule = hold_calls(OP_SETXATTR, NULL);
    struct core_job *setter = job_start(root(), set, "d/f0");
    await_rpc(OP_SETXATTR, NULL);
    assert_fails(get(alice(), "d/f0"), ENODATA);
    lift(rule);
    assert_ok(job_wait(setter));
    assert_int_equal(get(alice(), "d/f0"), 1);
}

static void an_old_reply_is_not_kept_under_newer_attributes(void)
{
    struct core_job *reader;

    mount_with_files(&nfs4, NULL, 1);
    struct rule *rule = hold_a_read("d/f0", &reader);
    remote_setxattr("d/f0");
    assert_reads("d/f0", "old");
    lift(rule);
    assert_fails(job_wait(reader), ENODATA);
    assert_int_equal(get(alice(), "d/f0"), 1);
}

static void nobody_joins_a_call_from_before_the_attributes_changed(void)
{
    struct core_job *reader;

    mount_with_files(&nfs4, NULL, 1);
    struct rule *rule = hold_a_read("d/f0", &reader);
    remote_setxattr("d/f0");
    assert_reads("d/f0", "old");
    struct core_job *later = job_start(alice(), get, "d/f0");
    pass_time(ROUND_TRIP);
    lift(rule);
    assert_int_equal(job_wait(later), 1);
}

static void one_user_shares_a_call_and_another_does_not(void)
{
    struct core_job *reader;

    mount_with_files(&nfs4, NULL, 1);
    remote_setxattr("d/f0");
    store_resolve("d/f0")->denied_uid = BOB;
    struct rule *rule = hold_a_read("d/f0", &reader);
    struct core_job *second = job_start(alice(), get, "d/f0");
    assert_fails(get(bob(), "d/f0"), EACCES);
    lift(rule);
    assert_int_equal(job_wait(second), 1);
    assert_fails(get(bob(), "d/f0"), EACCES);
    assert_int_equal(get(alice(), "d/f0"), 1);
    assert_int_equal(server.sent[OP_GETXATTR], 2);
}

static void a_cached_value_is_behind_the_directories_above(void)
{
    mount_with_files(&nfs4, NULL, 1);
    remote_setxattr("d/f0");
    assert_int_equal(get(alice(), "d/f0"), 1);
    store_resolve("d")->denied_uid = ALICE;
    assert_ok(set(root(), "d"));
    assert_fails(get(alice(), "d/f0"), EACCES);
}

static void a_passing_error_is_not_kept(void)
{
    static const int errors[] = {EKEYEXPIRED, ENOKEY, EIO, ETIMEDOUT};

    mount_with_files(&nfs3, NULL, 1);
    for (size_t i = 0; i < ARRAY_SIZE(errors); i++) {
        refuse_calls(OP_GETACL, NULL, -errors[i])->times = 2;
        assert_fails(sys_getxattr(alice(), "d", XATTR_ACCESS_ACL), errors[i]);
        /* A faulty server's ACLs do not stop a create. */
        if (errors[i] == EIO)
            assert_ok(sys_mkdir(alice(), "d/under-the-umask"));
        else
            assert_fails(sys_mkdir(alice(), "d/new"), errors[i]);
    }
    assert_fails(sys_getxattr(alice(), "d", XATTR_ACCESS_ACL), ENODATA);
    assert_ok(sys_mkdir(alice(), "d/new"));
}

static void without_caching_every_request_asks(void)
{
    struct core_config config = core_default_config();

    config.acregmin = config.acregmax = 0;
    mount_with_files(&coarse_nfs4, &config, 1);
    for (int version = 1; version < 4; version++) {
        remote_setxattr("d/f0");
        assert_int_equal(get(alice(), "d/f0"), version);
    }
}

static uint64_t round_trips_of(program *run, const char *path, int names)
{
    uint64_t start = loop_now(test_loop);

    assert_int_equal(run(alice(), path), names);
    return (loop_now(test_loop) - start) / ROUND_TRIP;
}

static void a_listing_is_read_ahead(void)
{
    mount_with_files(&nfs3, NULL, 2000);
    uint64_t plain = round_trips_of(run_ls_l, "d", 2000);
    assert_at_most(round_trips_of(run_getfattr_r, "d", 2000), plain + 30);
    assert_int_equal(server.sent[OP_GETACL], 2001);
    assert_int_equal(run_getfattr_r(alice(), "d"), 2000);
    assert_int_equal(server.sent[OP_GETACL], 2001);
}

static void a_walk_is_read_ahead_across_small_directories(void)
{
    world_start(&nfs4, NULL);
    remote_tree("d", 2, 12, 3);
    pass_time(STILL);
    int names = (int)store.file_count - 2;
    assert_at_most(round_trips_of(run_getfattr_r, "d", names), 60);
    assert_at_most(server.sent[OP_GETXATTR], names + 1);
}

static void a_reader_with_an_order_of_its_own_seldom_waits(void)
{
    const unsigned count = 6000, stride = 2477;
    struct core_config config = core_default_config();

    config.acregmin = config.acregmax;
    mount_with_files(&nfs4, &config, count);
    assert_int_equal(run_ls_l(alice(), "d"), count);

    struct process *reader = alice();
    uint64_t start = loop_now(test_loop);
    for (unsigned i = 0; i < count; i++)
        assert_fails(get(reader, text("d/f%u", i * stride % count)), ENODATA);
    assert_at_most((loop_now(test_loop) - start) / ROUND_TRIP, count / 20);
    assert_int_equal(server.sent[OP_GETXATTR], count);
}

static void a_reader_that_stops_wastes_little(void)
{
    struct process *reader = alice();

    mount_with_files(&nfs4, NULL, 1000);
    assert_int_equal(run_ls(reader, "d"), 1000);
    assert_fails(get(reader, "d/f0"), ENODATA);
    assert_int_equal(server.sent[OP_GETXATTR], 1);
    for (unsigned i = 1; i < 5; i++)
        assert_fails(get(reader, text("d/f%u", i)), ENODATA);
    world_settle();
    assert_in_range(server.sent[OP_GETXATTR], 6, 50);
}

static void max_inflight_and_cache_size_bound_it(void)
{
    struct core_config config = core_default_config();

    config.cache_size = 1 << 20;
    config.max_inflight = 20;
    mount_with_files(&nfs3, &config, 2500);
    assert_int_equal(run_ls_l(alice(), "d"), 2500);
    uint64_t before = stats()->cache_bytes;
    assert_int_equal(run_getfattr_r(alice(), "d"), 2500);
    assert_in_range(stats()->cache_bytes - before, config.cache_size / 8, config.cache_size / 3);
    assert_in_range(server.most_in_flight, 5, config.max_inflight);
    assert_int_equal(server.sent[OP_GETACL], 2501);
}

static uint32_t mode_of_new_dir(const char *path)
{
    assert_ok(sys_mkdir(alice(), path));
    return store_resolve(path)->attr.mode & PERMISSION_BITS;
}

static void a_default_acl_is_inherited_without_a_call(void)
{
    mount_with_files(&nfs3, NULL, 0);
    store_resolve("d")->default_acl_mode = 0700;
    assert_int_equal(mode_of_new_dir("d/a"), 0700);
    assert_int_equal(mode_of_new_dir("d/a/b"), 0700);
    assert_int_equal(mode_of_new_dir("d/c"), 0700);
    assert_int_equal(server.sent[OP_GETACL], 1);
}

static void another_clients_default_acl_shows_even_behind_our_change(void)
{
    mount_with_files(&nfs3, NULL, 0);
    assert_int_not_equal(mode_of_new_dir("d/a"), 0700);
    struct rule *rule = hold_calls(OP_MKDIR, NULL);
    struct core_job *maker = job_start(alice(), sys_mkdir, "d/b");
    await_rpc(OP_MKDIR, NULL);
    store_resolve("d")->default_acl_mode = 0700;
    remote_setxattr("d");
    lift(rule);
    assert_ok(job_wait(maker));
    assert_int_equal(mode_of_new_dir("d/b/inside"), 0700);
    assert_int_equal(mode_of_new_dir("d/c"), 0700);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_value_and_its_absence_are_asked_for_once),
        TEST(a_name_that_the_backend_cannot_have_costs_no_call),
        TEST(unchanged_attributes_keep_an_answer_until_acregmax),
        TEST(another_clients_change_shows_with_the_attributes),
        TEST(a_young_files_timestamp_vouches_for_nothing),
        TEST(an_old_reply_does_not_undo_our_change),
        TEST(a_read_that_overtakes_our_change_is_not_kept),
        TEST(an_old_reply_is_not_kept_under_newer_attributes),
        TEST(nobody_joins_a_call_from_before_the_attributes_changed),
        TEST(one_user_shares_a_call_and_another_does_not),
        TEST(a_cached_value_is_behind_the_directories_above),
        TEST(a_passing_error_is_not_kept),
        TEST(without_caching_every_request_asks),
        TEST(a_listing_is_read_ahead),
        TEST(a_walk_is_read_ahead_across_small_directories),
        TEST(a_reader_with_an_order_of_its_own_seldom_waits),
        TEST(a_reader_that_stops_wastes_little),
        TEST(max_inflight_and_cache_size_bound_it),
        TEST(a_default_acl_is_inherited_without_a_call),
        TEST(another_clients_default_acl_shows_even_behind_our_change),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

/* P4: when a listing outlives a change that is made through the mount. */
#include "suite.h"

static const struct personality atomic = {
    .store.counts_changes = true, .gives_dir_before = true, .atomic_dir_before = true};
static const struct personality not_atomic = {.gives_dir_before = true};

static void mount_and_list(const struct personality *personality, bool close_to_open)
{
    struct core_config config = core_default_config();

    config.close_to_open = close_to_open;
    mount_with_files(personality, &config, 3);
    assert_lists("d", "f0 f1 f2");
    server_reset_counts();
}

static unsigned listings_after_a_removal(const struct personality *personality, bool close_to_open)
{
    mount_and_list(personality, close_to_open);
    assert_ok(sys_unlink(alice(), "d/f1"));
    assert_lists("d", "f0 f2");
    assert_at_most(server.sent[ANY_OP] - server.listings, 3);

    unsigned listings = server.listings;
    world_stop();
    return listings;
}

static void it_takes_an_atomic_stamp_or_nocto(void)
{
    assert_int_equal(listings_after_a_removal(&atomic, true), 0);
    assert_int_equal(listings_after_a_removal(&not_atomic, false), 0);
    assert_int_equal(listings_after_a_removal(&not_atomic, true), 1);
    assert_int_equal(listings_after_a_removal(NULL, false), 1);
}

static void a_few_new_names_join_it(void)
{
    mount_and_list(&atomic, true);
    assert_ok(run_touch(alice(), "d/new"));
    assert_ok(sys_mkdir(alice(), "d/sub"));
    assert_ok(sys_unlink(alice(), "d/f2"));
    assert_ok(run_touch(alice(), "d/f2"));
    assert_lists("d", "f0 f1 f2 new sub");
    assert_int_equal(server.listings, 0);

    for (unsigned i = 0; i < 20; i++)
        assert_ok(run_touch(alice(), text("d/g%u", i)));
    assert_int_equal(run_ls(alice(), "d"), 25);
    assert_int_equal(server.listings, 1);
}

/* The server moves whatever has the name, which need not be the file that was cached. */
static void a_name_that_is_renamed_into_it_ends_it(void)
{
    mount_and_list(&atomic, true);
    assert_ok(sys_rename(alice(), "d/f0", "d/moved"));
    assert_lists("d", "f1 f2 moved");
    assert_int_equal(server.listings, 1);
}

/* The reply to our removal is slow, and comes while the reader asks about the directory. */
static int list_across_a_reply(void (*foreign_change)(void))
{
    mount_and_list(&atomic, true);
    assert_int_equal(run_ls(bob(), "d"), 3);

    struct rule *held = hold_replies(OP_UNLINK, "f0");
    struct core_job *rm = job_start(alice(), sys_unlink, "d/f0");
    await_rpc(OP_UNLINK, "f0");
    foreign_change();
    pass_time(MILLISECOND);
    struct core_job *ls = job_start(bob(), run_ls, "d");
    pass_time(2 * MILLISECOND);
    lift(held);
    assert_ok(job_wait(rm));
    return job_wait(ls);
}

static void add_two_files(void)
{
    remote_write("d/one", "");
    remote_write("d/two", "");
}

static void keep_bob_out(void)
{
    store_resolve("d")->denied_uid = BOB;
    store_touch(store_resolve("d"), false);
}

static void the_reply_to_our_change_confirms_nothing(void)
{
    assert_int_equal(list_across_a_reply(add_two_files), 4);
    world_stop();
    assert_fails(list_across_a_reply(keep_bob_out), EACCES);
}

static void a_pass_that_is_under_way_does_not_get_a_new_name(void)
{
    struct stream stream;

    mount_and_list(&atomic, true);
    assert_ok(sys_opendir(alice(), "d", &stream));
    sys_getdents(&stream, 3);
    assert_ok(run_touch(alice(), "d/new"));
    assert_ok(read_rest(&stream, BATCH));
    assert_int_equal(stream.names.count, 3);
    sys_closedir(&stream);
    assert_lists("d", "f0 f1 f2 new");
}

static void another_clients_change_shows_before_or_after_ours(void)
{
    mount_and_list(&atomic, true);
    remote_write("d/before", "");
    assert_ok(sys_unlink(alice(), "d/f0"));
    assert_lists("d", "before f1 f2");

    pass_time(STILL);
    assert_lists("d", "before f1 f2");
    assert_ok(sys_unlink(alice(), "d/f1"));
    remote_write("d/after", "");
    assert_lists("d", "after before f2");
}

/* With nocto, a change that shares a timestamp with ours may be missed, but not for long. */
static void hide_a_change(void)
{
    mount_and_list(&(struct personality){.store.clock_tick = SECOND, .gives_dir_before = true},
                   false);
    model.enabled = false;
    assert_ok(sys_unlink(alice(), "d/f0"));
    remote_write("d/hidden", "");
    pass_time(2 * SECOND);
    assert_lists("d", "f1 f2");
}

static void a_hidden_change_shows_after_acdirmin(void)
{
    hide_a_change();
    pass_time(core_default_config().acdirmin);
    assert_lists("d", "f1 f2 hidden");
}

static void a_hidden_change_shows_once_it_is_looked_up(void)
{
    hide_a_change();
    assert_ok(run_stat(alice(), "d/hidden"));
    assert_lists("d", "f1 f2 hidden");
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(it_takes_an_atomic_stamp_or_nocto),
        TEST(a_few_new_names_join_it),
        TEST(a_name_that_is_renamed_into_it_ends_it),
        TEST(the_reply_to_our_change_confirms_nothing),
        TEST(a_pass_that_is_under_way_does_not_get_a_new_name),
        TEST(another_clients_change_shows_before_or_after_ours),
        TEST(a_hidden_change_shows_after_acdirmin),
        TEST(a_hidden_change_shows_once_it_is_looked_up),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

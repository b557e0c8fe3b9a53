/* Tree walks: reading ahead of them, and keeping within cache_size while they run. */
#include "suite.h"

#define TREE_DIRS 1111
#define TREE_NAMES (TREE_DIRS - 1 + 2 * TREE_DIRS)
#define SMALL_CACHE (64 * UINT64_C(1024))

static void mount_with_tree(const struct core_config *config)
{
    world_start(NULL, config);
    remote_tree("t", 3, 10, 2);
    pass_time(STILL);
}

static struct core_config small_cache(void)
{
    struct core_config config = core_default_config();

    config.cache_size = SMALL_CACHE;
    return config;
}

static void a_walk_is_read_ahead(void)
{
    mount_with_tree(NULL);

    uint64_t began = loop_now(test_loop);
    assert_int_equal(run_du(alice(), "t"), TREE_NAMES);
    assert_at_most((loop_now(test_loop) - began) / ROUND_TRIP, 150);
    assert_int_equal(server.listings, TREE_DIRS);
    assert_in_range(stats()->dirs_read_ahead, TREE_DIRS / 2, TREE_DIRS);
}

static void a_second_walk_only_confirms(void)
{
    mount_with_tree(NULL);
    assert_int_equal(run_du(alice(), "t"), TREE_NAMES);
    remote_write("t/d9/d9/d9/new", "");
    server_reset_counts();

    uint64_t began = loop_now(test_loop);
    assert_int_equal(run_du(alice(), "t"), TREE_NAMES + 1);
    assert_at_most((loop_now(test_loop) - began) / ROUND_TRIP, 150);
    assert_int_equal(server.listings, 1);
}

static void a_plain_ls_reads_nothing_ahead(void)
{
    mount_with_tree(NULL);
    assert_int_equal(run_ls_l(alice(), "t"), 12);
    world_settle();
    assert_int_equal(server.listings, 1);
}

static struct process *start_walking(void)
{
    struct process *walker = alice();

    walker->walk_began = moment_now();
    assert_int_equal(run_ls(walker, "t"), 12);
    assert_int_equal(run_ls(walker, "t/d0"), 12);
    assert_int_equal(run_ls(walker, "t/d0/d0"), 12);
    world_settle();
    return walker;
}

static void a_walk_that_stops_wastes_little(void)
{
    mount_with_tree(NULL);
    start_walking();
    assert_in_range(server.listings, 4, 100);
}

static void what_was_read_ahead_serves_only_its_walk_and_only_briefly(void)
{
    mount_with_tree(NULL);

    struct process *walker = start_walking();
    remote_write("t/d0/d1/new", "");
    remote_write("t/d0/d2/new", "");
    assert_int_equal(run_ls(alice(), "t/d0/d1"), 13);
    pass_time(10 * SECOND);
    assert_int_equal(run_ls(walker, "t/d0/d2"), 13);
}

static void a_walker_sees_the_mounts_own_changes(void)
{
    mount_with_tree(NULL);

    struct process *walker = start_walking();
    assert_ok(sys_unlink(bob(), "t/d0/d1/f0"));
    assert_ok(run_touch(bob(), "t/d0/d2/new"));
    assert_int_equal(run_ls(walker, "t/d0/d1"), 11);
    assert_int_equal(run_ls(walker, "t/d0/d2"), 13);
}

static void a_process_that_walks_again_sees_what_happened_in_between(void)
{
    mount_with_files(NULL, NULL, 1);
    remote_tree("d", 1, 2, 1);
    pass_time(STILL);

    struct process *poller = alice();
    assert_int_equal(run_du(poller, "d"), 5);
    remote_write("d/new", "");
    remote_write("d/d1/new", "");
    poller->walk_began = moment_now();
    assert_int_equal(run_du(poller, "d"), 7);
}

static void a_failure_while_reading_ahead_does_not_reach_the_walker(void)
{
    mount_with_tree(NULL);

    struct rule *failure = refuse_calls(OP_LIST, NULL, -EIO);
    failure->target = store_resolve("t/d0/d1")->id;
    struct process *walker = start_walking();
    assert_int_not_equal(server.faults, 0);
    lift(failure);
    assert_int_equal(run_ls(walker, "t/d0/d1"), 12);
}

static void max_inflight_brakes_reading_ahead(void)
{
    struct core_config config = core_default_config();

    config.max_inflight = 4;
    mount_with_tree(&config);
    assert_int_equal(run_du(alice(), "t"), TREE_NAMES);
    /* The walker's own calls come on top. */
    assert_at_most(server.most_in_flight, 4 + 2);
}

/* What was read ahead must not expire while the walker is busy with other directories. */
static void a_slow_walk_finds_its_directories_renewed(void)
{
    mount_with_files(NULL, NULL, 0);
    remote_tree("t", 1, 600, 1);
    pass_time(STILL);

    struct process *walker = alice();
    struct names names;
    unsigned waits = 0;
    walker->walk_began = moment_now();
    assert_ok(list_names(walker, "t", &names));
    for (size_t i = 0; i < names.count; i++) {
        uint64_t began = loop_now(test_loop);

        if (names.items[i][0] == 'd')
            assert_int_equal(run_ls(walker, text("t/%s", names.items[i])), 1);
        waits += loop_now(test_loop) - began >= ROUND_TRIP / 2;
        pass_time(50 * MILLISECOND);
    }
    names_clear(&names);
    assert_at_most(waits, 5);
    assert_at_most(server.sent[ANY_OP], 3 * 600);
}

#define SIBLINGS 1200

/* Somebody else lists the parent. `step` is 1 or -1, through the names in sorted order. */
static uint64_t round_trips_for_siblings(const struct core_config *config, int step, bool sorted)
{
    struct names names;

    world_start(&(struct personality){.store.hashed_order = true}, config);
    remote_mkdir("t");
    for (unsigned i = 0; i < SIBLINGS; i++)
        remote_fill(text("t/d%04u", i), 1);
    pass_time(STILL);
    assert_ok(list_names(alice(), "t", &names));

    struct process *ls = alice();
    uint64_t began = loop_now(test_loop);
    ls->walk_began = moment_now();
    for (int i = step > 0 ? 0 : SIBLINGS - 1; i >= 0 && i < SIBLINGS; i += step)
        assert_int_equal(run_ls(ls, sorted ? text("t/d%04d", i) : text("t/%s", names.items[i])), 1);
    names_clear(&names);
    assert_at_most(server.listings, SIBLINGS + 1);

    uint64_t round_trips = (loop_now(test_loop) - began) / ROUND_TRIP;
    world_stop();
    return round_trips;
}

static void siblings_are_read_ahead_in_the_order_of_their_visitor(void)
{
    struct core_config config = core_default_config();

    assert_at_most(round_trips_for_siblings(NULL, 1, true), SIBLINGS / 10);
    assert_at_most(round_trips_for_siblings(NULL, -1, true), SIBLINGS / 10);
    assert_at_most(round_trips_for_siblings(NULL, 1, false), SIBLINGS / 10);
    config.prefetch = false;
    assert_in_range(round_trips_for_siblings(&config, 1, true), SIBLINGS, 3 * SIBLINGS);
}

static void siblings_in_no_order_waste_little(void)
{
    struct process *daemon = alice();

    world_start(&(struct personality){.page_size = 1000}, NULL);
    remote_tree("t", 1, 5000, 0);
    pass_time(STILL);
    assert_int_equal(run_ls(alice(), "t"), 5000);
    daemon->walk_began = moment_now();
    for (unsigned i = 1; i <= 300; i++)
        assert_ok(run_ls(daemon, text("t/d%u", i * i * 1777 % 4999)));
    assert_at_most(stats()->dirs_read_ahead, 100);
}

static void threads_share_one_walk(void)
{
    struct process *walker = alice();
    struct core_job *threads[10];

    mount_with_tree(NULL);
    uint64_t began = loop_now(test_loop);
    walker->walk_began = moment_now();
    assert_int_equal(run_ls(walker, "t"), 12);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
        threads[i] = job_start(thread_new(walker), run_du, text("t/d%zu", i));
        threads[i]->process->walk_began = walker->walk_began;
    }
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        assert_int_equal(job_wait(threads[i]), 110 + 2 * 111);
    assert_at_most((loop_now(test_loop) - began) / ROUND_TRIP, 100);
    assert_int_equal(server.listings, TREE_DIRS);
}

static void siblings_are_confirmed_after_a_pause(void)
{
    struct process *ls = alice();

    mount_with_tree(NULL);
    assert_int_equal(run_ls(alice(), "t"), 12);
    ls->walk_began = moment_now();
    assert_int_equal(run_ls(ls, "t/d0"), 12);
    assert_int_equal(run_ls(ls, "t/d1"), 12);
    pass_time(SECOND / 2);
    assert_int_not_equal(stats()->dirs_read_ahead, 0);
    remote_write("t/d2/new", "");
    assert_int_equal(run_ls(ls, "t/d2"), 13);
}

static void polling_two_siblings_reads_ahead_only_once(void)
{
    struct process *poller = alice();

    mount_with_tree(NULL);
    assert_int_equal(run_ls(alice(), "t"), 12);
    for (unsigned round = 0; round < 20; round++)
        assert_int_equal(run_ls(poller, round % 2 ? "t/d1" : "t/d0"), 12);
    assert_in_range(stats()->dirs_read_ahead, 1, 5);
}

static void a_walk_over_far_more_than_fits_levels_off(void)
{
    struct core_config config = small_cache();

    mount_with_tree(&config);
    for (unsigned round = 0; round < 2; round++) {
        assert_int_equal(run_du(alice(), "t"), TREE_NAMES);
        pass_time(10 * SECOND);
        assert_at_most(stats()->cache_bytes, SMALL_CACHE);
        assert_at_most(kernel.inodes.count, TREE_NAMES / 4);
    }
}

static void a_listing_being_read_may_exceed_the_cache(void)
{
    struct core_config config = small_cache();

    /* Each name that is given back takes a fiber, and ThreadSanitizer allows 8,128. */
    mount_with_files(NULL, &config, 4000);
    assert_int_equal(run_ls(alice(), "d"), 4000);
    assert_int_equal(server.listings, 1);
    pass_time(10 * SECOND);
    assert_at_most(stats()->cache_bytes, SMALL_CACHE);
}

static void eviction_keeps_pending_removals_and_stand_ins_hidden(void)
{
    struct core_config config = small_cache();
    struct descriptor file;

    mount_with_tree(&config);
    remote_fill("d", 40);
    assert_ok(sys_open(alice(), "d/f0", O_RDWR, &file));
    hold_calls(OP_UNLINK, "f30");
    assert_ok(run_rm_all(alice(), "d"));
    kernel_drop_caches();
    assert_int_equal(run_du(bob(), "t"), TREE_NAMES);
    assert_lists("d", "");
    assert_int_equal(remote_count("d"), 2);
    sys_close(&file);
}

static void rm_r_works_in_a_small_cache(void)
{
    struct core_config config = small_cache();

    mount_with_tree(&config);
    assert_ok(run_rm_r(alice(), "t"));
    assert_null(store_resolve("t"));
}

static void making_and_removing_a_tree_leaves_nothing_cached(void)
{
    uint64_t first_round = 0;

    world_start(NULL, NULL);
    for (unsigned round = 0; round < 10; round++) {
        struct process *process = alice();
        assert_ok(sys_mkdir(process, "t"));
        for (unsigned i = 0; i < 200; i++) {
            if (i % 20 == 0)
                assert_ok(sys_mkdir(process, text("t/%u.%u", round, i / 20)));
            assert_ok(run_touch(process, text("t/%u.%u/f%u", round, i / 20, i)));
        }
        assert_int_equal(run_du(alice(), "t"), 210);
        assert_ok(run_rm_r(alice(), "t"));
        pass_time(100 * SECOND);
        first_round = round == 0 ? stats()->cache_bytes : first_round;
        assert_at_most(stats()->cache_bytes, first_round + 1024);
        assert_int_equal(stats()->nodes, 1);
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(a_walk_is_read_ahead),
        TEST(a_second_walk_only_confirms),
        TEST(a_plain_ls_reads_nothing_ahead),
        TEST(a_walk_that_stops_wastes_little),
        TEST(what_was_read_ahead_serves_only_its_walk_and_only_briefly),
        TEST(a_walker_sees_the_mounts_own_changes),
        TEST(a_process_that_walks_again_sees_what_happened_in_between),
        TEST(a_failure_while_reading_ahead_does_not_reach_the_walker),
        TEST(max_inflight_brakes_reading_ahead),
        TEST(a_slow_walk_finds_its_directories_renewed),
        TEST(siblings_are_read_ahead_in_the_order_of_their_visitor),
        TEST(siblings_in_no_order_waste_little),
        TEST(threads_share_one_walk),
        TEST(siblings_are_confirmed_after_a_pause),
        TEST(polling_two_siblings_reads_ahead_only_once),
        TEST(a_walk_over_far_more_than_fits_levels_off),
        TEST(a_listing_being_read_may_exceed_the_cache),
        TEST(eviction_keeps_pending_removals_and_stand_ins_hidden),
        TEST(rm_r_works_in_a_small_cache),
        TEST(making_and_removing_a_tree_leaves_nothing_cached),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

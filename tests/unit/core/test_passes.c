/* P2: a pass returns each name once, whatever happens meanwhile and however the server counts. */
#include "suite.h"

static void assert_each_once(const struct names *names, unsigned first, unsigned end)
{
    for (unsigned i = first; i < end; i++)
        assert_int_equal(names_count(names, text("f%u", i)), 1);
}

static void delete_by_the_batch(struct personality personality, unsigned count, unsigned batch)
{
    struct stream stream;
    size_t deleted = 0;
    int result;

    mount_with_files(&personality, NULL, count);

    struct process *rm = alice();
    assert_ok(sys_opendir(rm, "d", &stream));
    while ((result = sys_getdents(&stream, batch)) > 0)
        for (; deleted < stream.names.count; deleted++)
            assert_ok(sys_unlink(rm, text("d/%s", stream.names.items[deleted])));
    assert_ok(result);
    assert_int_equal(deleted, count);
    sys_closedir(&stream);
    assert_ok(sys_rmdir(rm, "d"));
    assert_null(store_resolve("d"));
    /* The first may have overtaken the last removals. */
    assert_at_most(server.sent[OP_RMDIR], 2);
    world_stop();
}

static void deleting_while_reading_skips_nothing(void)
{
    for (enum cookie_style style = COOKIES_STABLE; style <= COOKIES_REPEAT; style++) {
        delete_by_the_batch((struct personality){.cookies = style}, 5000, 32);
        delete_by_the_batch((struct personality){.cookies = style, .page_size = 4}, 300, 3);
        delete_by_the_batch((struct personality){.cookies = style, .names_only = true}, 300, 32);
    }
}

static void rm_r_of_100001_files_succeeds_first_time(void)
{
    delete_by_the_batch((struct personality){.cookies = COOKIES_INDEX, .page_size = 5000}, 100001,
                        BATCH);
}

static void a_server_that_repeats_half_of_each_page_is_listed(void)
{
    mount_with_files(&(struct personality){.cookies = COOKIES_REPEAT, .page_size = 4}, NULL, 20);
    assert_int_equal(run_ls(alice(), "d"), 20);
}

static void pages_of_one_entry_are_enough(void)
{
    mount_with_files(&(struct personality){.page_size = 1}, NULL, 20);
    assert_int_equal(run_ls(alice(), "d"), 20);
}

static void a_slow_removal_does_not_fail_a_listing_whose_pages_cannot_overlap(void)
{
    mount_with_files(&(struct personality){.page_size = 1}, NULL, 40);

    struct rule *held = hold_calls(OP_UNLINK, "f19");
    unlink_range(alice(), "d", 0, 20);
    struct core_job *reader = job_start(alice(), run_ls, "d");
    pass_time(10 * SECOND);
    lift(held);
    assert_int_equal(job_wait(reader), 20);
}

static void rewinding_shows_changes(void)
{
    struct stream stream;

    mount_with_files(NULL, NULL, 3);
    assert_ok(sys_opendir(alice(), "d", &stream));
    assert_ok(read_rest(&stream, BATCH));
    assert_ok(run_touch(alice(), "d/new"));
    assert_ok(sys_unlink(alice(), "d/f1"));
    remote_write("d/remote", "");
    sys_seekdir(&stream, 0);
    assert_ok(read_rest(&stream, BATCH));
    assert_int_equal(stream.names.count, 4);
    assert_int_equal(names_count(&stream.names, "new"), 1);
    assert_int_equal(names_count(&stream.names, "f1"), 0);
    sys_closedir(&stream);
}

static void positions_survive_removals_and_other_passes(void)
{
    struct stream stream;

    mount_with_files(&(struct personality){.cookies = COOKIES_INDEX}, NULL, 1000);
    assert_ok(sys_opendir(alice(), "d", &stream));
    while (stream.names.count < 500)
        assert_int_equal(sys_getdents(&stream, 1), 1);

    uint32_t position = stream.offset;
    assert_ok(read_rest(&stream, BATCH));
    AUTO_FREE char *expected = xstrdup(stream.names.items[500]);
    unlink_range(alice(), "d", 490, 500);
    assert_int_equal(run_ls(alice(), "d"), 990);
    sys_seekdir(&stream, position);
    assert_ok(read_rest(&stream, BATCH));
    assert_int_equal(stream.names.count, 500);
    assert_string_equal(stream.names.items[0], expected);
    sys_closedir(&stream);
}

static void renaming_each_entry_as_it_is_read_ends(void)
{
    for (enum cookie_style style = COOKIES_STABLE; style <= COOKIES_REPEAT; style++) {
        struct stream stream;
        size_t renamed = 0;
        int result;

        mount_with_files(&(struct personality){.cookies = style, .page_size = 5}, NULL, 100);
        assert_ok(sys_opendir(alice(), "d", &stream));
        while ((result = sys_getdents(&stream, 3)) > 0 && renamed <= 100)
            for (; renamed < stream.names.count; renamed++)
                assert_ok(sys_rename(stream.process, text("d/%s", stream.names.items[renamed]),
                                     text("d/new%zu", renamed)));
        assert_ok(result);
        assert_int_equal(renamed, 100);
        sys_closedir(&stream);
        world_stop();
    }
}

/* Reads the first page of ten, and holds the call for the second. */
static struct rule *pause_after_first_page(enum cookie_style style, struct stream *stream)
{
    mount_with_files(&(struct personality){.cookies = style, .page_size = 10}, NULL, 50);

    struct rule *held = hold_calls(OP_LIST, NULL);
    held->skip = 1;
    assert_ok(sys_opendir(alice(), "d", stream));
    while (stream->names.count == 0)
        assert_in_range(sys_getdents(stream, 6), 1, 6);
    return held;
}

static void a_name_renamed_over_keeps_its_place(void)
{
    struct stream stream;
    struct rule *held = pause_after_first_page(COOKIES_STABLE, &stream);

    assert_ok(write_file(alice(), "first", "new"));
    assert_ok(sys_rename(alice(), "first", "d/f0"));
    assert_ok(sys_rename(alice(), "d/f49", "d/f8"));
    assert_ok(sys_rename(alice(), "d/f48", "d/f30"));
    lift(held);
    assert_ok(read_rest(&stream, BATCH));
    assert_each_once(&stream.names, 0, 48);
    sys_closedir(&stream);
}

static void names_made_during_a_fetch_are_left_out(void)
{
    struct stream stream;
    struct rule *held = pause_after_first_page(COOKIES_STABLE, &stream);

    assert_ok(run_touch(alice(), "d/new"));
    assert_ok(sys_mkdir(alice(), "d/dir"));
    lift(held);
    assert_ok(read_rest(&stream, BATCH));
    assert_int_equal(stream.names.count, 50);
    sys_closedir(&stream);
    assert_int_equal(run_ls(alice(), "d"), 52);
}

static void removals_between_pages_skip_nothing(void)
{
    for (enum cookie_style style = COOKIES_STABLE; style <= COOKIES_REPEAT; style++) {
        for (unsigned removed = 1; removed <= 25; removed += 3) {
            struct stream stream;
            struct rule *held = pause_after_first_page(style, &stream);

            unlink_range(alice(), "d", 0, removed);
            lift(held);
            assert_ok(read_rest(&stream, BATCH));
            assert_each_once(&stream.names, removed, 50);
            sys_closedir(&stream);
            world_stop();
        }
    }
}

static void another_clients_changes_between_pages_skip_nothing(void)
{
    for (enum cookie_style style = COOKIES_STABLE; style <= COOKIES_REPEAT; style++) {
        for (unsigned removed = 1; removed <= 25; removed += 3) {
            struct stream stream;
            struct rule *held = pause_after_first_page(style, &stream);

            for (unsigned i = 0; i < removed; i++)
                assert_ok(remote_remove(text("d/f%u", i)));
            remote_write("d/new", "");
            lift(held);
            assert_ok(read_rest(&stream, BATCH));
            assert_each_once(&stream.names, removed, 50);
            sys_closedir(&stream);
            world_stop();
        }
    }
}

static void a_name_that_is_made_again_further_on_hides_no_skip(void)
{
    for (unsigned kept = 1; kept <= 10; kept++) {
        struct stream stream;
        struct rule *held = pause_after_first_page(COOKIES_INDEX, &stream);

        for (unsigned i = 0; i < 50; i++)
            if (i < 10 || i >= 10 + kept)
                assert_ok(remote_remove(text("d/f%u", i)));
        remote_write("d/f9", "again");
        lift(held);
        assert_ok(read_rest(&stream, BATCH));
        assert_each_once(&stream.names, 10, 10 + kept);
        sys_closedir(&stream);
        world_stop();
    }
}

/* The first page ends in a hidden name, so the second cannot overlap it. */
static void the_removal_of_a_stand_in_hides_no_skip(void)
{
    struct descriptor held;

    mount_with_files(&(struct personality){.cookies = COOKIES_INDEX, .page_size = 2}, NULL, 2);
    assert_ok(sys_open(alice(), "d/f1", O_RDONLY, &held));
    assert_ok(sys_unlink(alice(), "d/f1"));
    remote_write("d/f2", "");
    remote_write("d/f3", "");

    struct rule *second_page = hold_calls(OP_LIST, NULL);
    second_page->skip = 1;
    struct core_job *reader = job_start(bob(), run_ls, "d");
    pass_time(10 * ROUND_TRIP);
    assert_ok(sys_close(&held));
    pass_time(10 * ROUND_TRIP);
    assert_int_equal(store_count_stand_ins(), 0);
    lift(second_page);
    assert_int_equal(job_wait(reader), 3);
}

static void a_rejected_cookie_starts_the_listing_again(void)
{
    mount_with_files(&(struct personality){.page_size = 10}, NULL, 50);

    struct rule *rejection = refuse_calls(OP_LIST, NULL, -ESPIPE);
    rejection->skip = 3;
    rejection->times = 1;
    assert_int_equal(run_ls(alice(), "d"), 50);
    assert_int_equal(server.faults, 1);
}

static void a_listing_that_cannot_advance_is_an_error(void)
{
    for (enum cookie_style style = COOKIES_STUCK; style <= COOKIES_REJECTED; style++) {
        mount_with_files(&(struct personality){.cookies = style, .page_size = 10}, NULL, 50);
        assert_fails(run_ls(alice(), "d"), EIO);
        assert_at_most(server.sent[OP_LIST], 500);
        server.personality.cookies = COOKIES_STABLE;
        assert_int_equal(run_ls(alice(), "d"), 50);
        world_stop();
    }
}

/* libc takes ENOENT from getdents for the end of the directory. */
static void a_page_that_fails_for_a_vanished_name_never_ends_a_pass_short(void)
{
    mount_with_files(&(struct personality){.page_size = 10}, NULL, 50);

    struct rule *failure = refuse_calls(OP_LIST, NULL, -ENOENT);
    assert_fails(run_ls(alice(), "d"), EIO);
    failure->skip = 2;
    failure->times = 3;
    assert_int_equal(run_ls(alice(), "d"), 50);
}

static void a_failed_page_fails_every_reader_and_is_not_cached(void)
{
    mount_with_files(&(struct personality){.page_size = 10}, NULL, 50);

    struct rule *failure = refuse_calls(OP_LIST, NULL, -EIO);
    struct core_job *first = job_start(alice(), run_ls, "d"),
                    *second = job_start(alice(), run_ls, "d");
    failure->skip = 2;
    assert_fails(job_wait(first), EIO);
    assert_fails(job_wait(second), EIO);
    lift(failure);
    assert_int_equal(run_ls(alice(), "d"), 50);
}

static void a_directory_removed_during_a_pass_ends_it(void)
{
    struct stream stream;
    struct rule *held = pause_after_first_page(COOKIES_STABLE, &stream);

    for (unsigned i = 0; i < 50; i++)
        assert_ok(remote_remove(text("d/f%u", i)));
    assert_ok(remote_remove("d"));
    lift(held);

    int result = read_rest(&stream, BATCH);
    assert_true(result == 0 || result == -ENOENT || result == -ESTALE);
    sys_closedir(&stream);
    assert_fails(run_ls(alice(), "d"), ENOENT);
}

static void an_offset_that_was_never_given_out_is_harmless(void)
{
    struct stream stream;

    mount_with_files(NULL, NULL, 5);
    assert_ok(sys_opendir(alice(), "d", &stream));
    sys_seekdir(&stream, INT32_MAX);
    assert_ok(sys_getdents(&stream, BATCH));
    sys_seekdir(&stream, 4);
    assert_ok(read_rest(&stream, BATCH));
    assert_at_most(stream.names.count, 5);
    sys_closedir(&stream);
}

static void an_open_in_a_renamed_directory_hides_no_name_from_a_pass(void)
{
    struct stream stream;
    struct descriptor file;

    mount_with_files(&(struct personality){.needs_paths = true}, NULL, 5);
    assert_reads("d/f4", "old");
    assert_ok(sys_opendir(alice(), "d", &stream));
    assert_int_equal(sys_getdents(&stream, 3), 3);
    assert_ok(remote_rename("d", "e"));
    remote_mkdir("d");
    assert_fails(sys_open(alice(), "d/f4", O_RDONLY, &file), ENOENT);
    assert_ok(read_rest(&stream, BATCH));
    assert_each_once(&stream.names, 0, 5);
    sys_closedir(&stream);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(deleting_while_reading_skips_nothing),
        TEST(rm_r_of_100001_files_succeeds_first_time),
        TEST(a_server_that_repeats_half_of_each_page_is_listed),
        TEST(pages_of_one_entry_are_enough),
        TEST(a_slow_removal_does_not_fail_a_listing_whose_pages_cannot_overlap),
        TEST(rewinding_shows_changes),
        TEST(positions_survive_removals_and_other_passes),
        TEST(renaming_each_entry_as_it_is_read_ends),
        TEST(a_name_renamed_over_keeps_its_place),
        TEST(names_made_during_a_fetch_are_left_out),
        TEST(removals_between_pages_skip_nothing),
        TEST(another_clients_changes_between_pages_skip_nothing),
        TEST(a_name_that_is_made_again_further_on_hides_no_skip),
        TEST(the_removal_of_a_stand_in_hides_no_skip),
        TEST(a_rejected_cookie_starts_the_listing_again),
        TEST(a_listing_that_cannot_advance_is_an_error),
        TEST(a_page_that_fails_for_a_vanished_name_never_ends_a_pass_short),
        TEST(a_failed_page_fails_every_reader_and_is_not_cached),
        TEST(a_directory_removed_during_a_pass_ends_it),
        TEST(an_offset_that_was_never_given_out_is_harmless),
        TEST(an_open_in_a_renamed_directory_hides_no_name_from_a_pass),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

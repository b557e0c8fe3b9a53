/* P8: the cache lets nobody list, open or change what the server would refuse them. */
#include "suite.h"

#define STAFF 50

/* Alice has read all of "d", from which an ACL keeps Bob out. */
static void cache_private_tree(void)
{
    world_start(NULL, NULL);
    remote_tree("d", 1, 1, 2);
    store_resolve("d")->denied_uid = BOB;
    pass_time(STILL);
    assert_int_equal(run_du(alice(), "d"), 5);
    assert_reads("d/f0", "old");
    assert_reads("d/d0/f0", "old");
}

static void an_acl_keeps_a_cached_directory_private(void)
{
    char contents[CONTENTS_MAX];

    cache_private_tree();
    assert_fails(run_ls(bob(), "d"), EACCES);
    assert_fails(read_file(bob(), "d/f0", contents), EACCES);
    assert_fails(sys_unlink(bob(), "d/f0"), EACCES);
    kernel.caches_nothing = true;
    assert_fails(run_stat(bob(), "d/f1"), EACCES);
    assert_fails(run_stat(bob(), "d/missing"), EACCES);
    assert_int_equal(run_ls(alice(), "d"), 3);
}

static void an_acl_further_up_counts_too(void)
{
    char contents[CONTENTS_MAX];

    cache_private_tree();
    remote_write("outside", "");
    assert_fails(run_ls(bob(), "d/d0"), EACCES);
    assert_fails(read_file(bob(), "d/d0/f0", contents), EACCES);
    assert_fails(sys_setattr(bob(), "d/d0/f0", SET_SIZE, &(struct backend_attr){0}), EACCES);
    assert_fails(sys_unlink(bob(), "d/d0/f0"), EACCES);
    assert_fails(run_touch(bob(), "d/d0/new"), EACCES);
    assert_fails(sys_link(bob(), "d/d0/f0", "stolen"), EACCES);
    assert_fails(sys_rename(bob(), "d/d0/f0", "stolen"), EACCES);
    assert_fails(sys_rename(bob(), "outside", "d/d0/f0"), EACCES);
}

static void a_file_with_a_public_link_opens_by_that_link(void)
{
    char contents[CONTENTS_MAX];

    cache_private_tree();
    assert_ok(sys_link(alice(), "d/f0", "public"));
    kernel_drop_caches();
    assert_ok(run_stat(alice(), "public"));
    assert_ok(run_stat(alice(), "d/f0"));
    assert_ok(read_file(bob(), "public", contents));
}

static void a_refused_reader_does_not_spoil_a_shared_fetch(void)
{
    mount_with_files(NULL, NULL, 300);
    store_resolve("d")->denied_uid = BOB;
    assert_ok(run_stat(alice(), "d"));

    struct core_job *before = job_start(bob(), run_ls, "d");
    struct core_job *allowed = job_start(alice(), run_ls, "d");
    pass_time(2 * ROUND_TRIP);
    struct core_job *during = job_start(bob(), run_ls, "d");
    assert_fails(job_wait(before), EACCES);
    assert_fails(job_wait(during), EACCES);
    assert_int_equal(job_wait(allowed), 300);
}

static void rights_belong_to_the_groups_and_not_the_uid(void)
{
    mount_with_files(NULL, NULL, 2);
    remote_chmod("d", 0770, 0, STAFF);
    pass_time(STILL);

    struct process *member = alice();
    member->extra_group = STAFF;
    assert_ok(write_file(member, "d/new", "data"));
    assert_int_equal(store_resolve("d/new")->attr.uid, ALICE);
    assert_int_equal(run_ls(member, "d"), 3);
    assert_fails(run_ls(alice(), "d"), EACCES);
    member->extra_group = 0;
    assert_fails(run_ls(member, "d"), EACCES);
}

static void a_right_that_was_taken_away_ends_with_the_next_listing(void)
{
    mount_with_files(NULL, NULL, 2);
    assert_int_equal(run_ls(bob(), "d"), 2);
    store_resolve("d")->denied_uid = BOB;
    store_touch(store_resolve("d"), false);
    assert_int_equal(run_ls(alice(), "d"), 2);
    assert_fails(run_ls(bob(), "d"), EACCES);
}

static void a_right_that_was_granted_works_at_once(void)
{
    cache_private_tree();
    assert_fails(run_ls(bob(), "d"), EACCES);
    store_resolve("d")->denied_uid = 0;
    store_touch(store_resolve("d"), false);
    assert_int_equal(run_ls(bob(), "d"), 3);
}

static void a_directory_moved_behind_an_acl_is_closed(void)
{
    char contents[CONTENTS_MAX];

    cache_private_tree();
    remote_fill("open", 1);
    assert_ok(read_file(bob(), "open/f0", contents));
    assert_ok(sys_rename(alice(), "open", "d/closed"));
    assert_reads("d/closed/f0", "old");
    assert_fails(read_file(bob(), "d/closed/f0", contents), EACCES);
}

static void io_runs_as_the_opener(void)
{
    struct descriptor file;

    mount_with_files(NULL, NULL, 1);
    remote_chmod("d/f0", 0600, ALICE, ALICE);
    assert_ok(sys_open(alice(), "d/f0", O_RDWR, &file));
    file.process = bob();
    assert_ok(sys_write(&file, "handed over"));
    assert_ok(sys_fsync(&file));
    assert_ok(sys_close(&file));
}

static void a_read_only_mount_sends_no_change(void)
{
    struct core_config config = core_default_config();

    config.read_only = true;
    mount_with_files(NULL, &config, 30);
    assert_fails(run_rm_all(alice(), "d"), EROFS);
    assert_fails(run_touch(alice(), "d/new"), EROFS);
    assert_fails(run_touch(alice(), "d/f0"), EROFS);
    assert_reads("d/f0", "old");
    assert_int_equal(remote_count("d"), 30);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(an_acl_keeps_a_cached_directory_private),
        TEST(an_acl_further_up_counts_too),
        TEST(a_file_with_a_public_link_opens_by_that_link),
        TEST(a_refused_reader_does_not_spoil_a_shared_fetch),
        TEST(rights_belong_to_the_groups_and_not_the_uid),
        TEST(a_right_that_was_taken_away_ends_with_the_next_listing),
        TEST(a_right_that_was_granted_works_at_once),
        TEST(a_directory_moved_behind_an_acl_is_closed),
        TEST(io_runs_as_the_opener),
        TEST(a_read_only_mount_sends_no_change),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

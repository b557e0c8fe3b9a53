/* What the local backend promises the core, in the cases that a mount cannot force. */
#include "rig.h"

#include <dirent.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#define USER 61001

static int error_of(struct rig *rig, enum backend_op_kind kind, struct backend_object target,
                    const char *name)
{
    return perform(rig,
                   (struct backend_op){.kind = kind, .target = target, .name = name, .mode = 0755})
        ->error;
}

static void handle_survives_rename_but_not_replacement(void **state)
{
    struct rig *rig = *state;

    make_file("a", 0644);
    struct backend_object file = find(rig, "a");
    assert_in_range(file.handle_length, 1, 24);
    assert_int_equal(rename("a", "b"), 0);
    assert_int_equal(error_of(rig, OP_GETATTR, file, NULL), -ESTALE);
    file.path = "b";
    assert_int_equal(error_of(rig, OP_GETATTR, file, NULL), 0);

    /* On ext4 and XFS the new file takes the old one's number. */
    assert_int_equal(unlink("b"), 0);
    make_file("b", 0644);
    assert_int_equal(error_of(rig, OP_GETATTR, file, NULL), -ESTALE);
    file.path = NULL;
    assert_int_equal(error_of(rig, OP_GETATTR, file, NULL), -ESTALE);
}

static void nothing_leads_outside(void **state)
{
    struct rig *rig = *state;

    assert_int_equal(mkdir("d", 0777) || mkdir("d/e", 0777), 0);
    struct backend_object d = find(rig, "d"), e = find(rig, "d/e");
    /* The very same directories, so that only the walk can tell. */
    assert_int_equal(rename("d", "../outside/d") || symlink("../outside/d", "d"), 0);
    assert_int_equal(error_of(rig, OP_MKDIR, d, "new"), -ESTALE);
    assert_int_equal(error_of(rig, OP_MKDIR, e, "new"), -ESTALE);
    AUTO_FREE char *absolute = xasprintf("%s/outside/d/e", rig->top);
    const char *hints[] = {"../outside/d/e", absolute};
    for (size_t i = 0; i < ARRAY_SIZE(hints); i++) {
        e.path = hints[i];
        assert_int_equal(error_of(rig, OP_MKDIR, e, "new"), -ESTALE);
    }
    assert_int_equal(error_of(rig, OP_LOOKUP, find(rig, ""), ".."), -EINVAL);
    assert_int_equal(error_of(rig, OP_MKDIR, find(rig, ""), "d/new"), -EINVAL);
    assert_int_equal(rmdir("../outside/d/e") || rmdir("../outside/d"), 0);
}

static void paths_may_exceed_path_max(void **state)
{
    struct rig *rig = *state;
    char name[201] = "", path[30 * sizeof(name)], *end = path;

    memset(name, 'n', sizeof(name) - 1);
    for (int depth = 0; depth < 25; depth++) {
        assert_int_equal(mkdir(name, 0777) || chdir(name), 0);
        end += sprintf(end, "%s%s", depth ? "/" : "", name);
    }
    assert_true(strlen(path) > PATH_MAX);
    assert_int_equal(error_of(rig, OP_MKDIR, find(rig, path), "deep"), 0);
    assert_int_equal(rmdir("deep"), 0);
}

static void open_file_is_reached_without_a_name(void **state)
{
    struct rig *rig = *state;

    make_file("f", 0644);
    struct backend_op op = {.kind = OP_SETATTR, .target = find(rig, "f"), .set = SET_SIZE};
    op.file = open_file(rig, "f", O_RDONLY);
    op.target.path = NULL;
    op.new_attr.size = 7;
    assert_int_equal(unlink("f"), 0);
    struct backend_op *result = perform(rig, op);
    assert_int_equal(result->error, 0);
    assert_int_equal(result->attr.size, 7);
    assert_int_equal(result->attr.nlink, 0);
}

static void pages_cover_a_directory_with_or_without_attrs(void **state)
{
    struct rig *rig = *state;
    bool seen[2500] = {false};
    size_t total = 0, pages = 0;

    for (size_t i = 0; i < ARRAY_SIZE(seen); i++) {
        AUTO_FREE char *name = xasprintf("%08zu", i);
        make_file(name, 0640);
    }
    struct backend_op op = {.kind = OP_LIST, .target = find(rig, "")};
    for (bool end = false; !end; pages++) {
        op.page.want_attrs = false;
        const struct backend_page *names = &perform(rig, op)->page;
        op.page.want_attrs = true;
        const struct backend_page *full = &perform(rig, op)->page;
        assert_int_equal(names->count, full->count);
        for (size_t i = 0; i < names->count; i++) {
            const struct backend_page_entry *bare = &names->entries[i], *entry = &full->entries[i];
            size_t number = strtoul(bare->name, NULL, 10);
            assert_false(seen[number]);
            seen[number] = true;
            assert_string_equal(bare->name, entry->name);
            assert_int_equal(bare->attr.mode + bare->handle_length, 0);
            assert_int_equal(bare->attr.inode, entry->attr.inode);
            assert_int_equal(entry->attr.mode, S_IFREG | 0640);
            if (i % 100 == 0)
                assert_memory_equal(entry->handle, find(rig, entry->name).handle,
                                    entry->handle_length);
            op.page.cookie = bare->cookie;
        }
        total += names->count;
        end = names->end;
    }
    assert_int_equal(total, ARRAY_SIZE(seen));
    assert_int_equal(pages, 3);
}

static void conditional_removal_spares_a_changed_file(void **state)
{
    struct rig *rig = *state;

    make_file("f", 0644);
    struct backend_object file = find(rig, "f");
    struct backend_op op = {.kind = OP_UNLINK, .target = find(rig, ""), .name = "f"};
    op.expected = (struct backend_expectation){file.handle, file.handle_length, .always = true};
    assert_int_equal(truncate("f", 3), 0);
    struct backend_op *refused = perform(rig, op);
    assert_int_equal(refused->error, -ECANCELED);
    op.expected.size = refused->attr.size;
    op.expected.mtime = refused->attr.mtime;
    assert_int_equal(perform(rig, op)->error, 0);
    assert_int_equal(access("f", F_OK), -1);
}

static void callers_have_their_own_rights(void **state)
{
    struct rig *rig = *state;
    gid_t groups[100];
    struct stat made;

    act_as(rig, 0, NULL, 0);
    for (size_t i = 0; i < ARRAY_SIZE(groups); i++)
        groups[i] = 62000 + i;
    assert_int_equal(mkdir("closed", 0700) || mkdir("closed/team", 0770), 0);
    assert_int_equal(chown("closed/team", 0, groups[99]), 0);
    struct backend_object closed = find(rig, "closed"), team = find(rig, "closed/team");

    act_as(rig, USER, groups, 99);
    assert_int_equal(error_of(rig, OP_MKDIR, team, "new"), -EACCES);
    assert_int_equal(error_of(rig, OP_LIST, team, NULL), -EACCES);
    assert_int_equal(error_of(rig, OP_LOOKUP, closed, "team"), -EACCES);
    act_as(rig, USER, groups, 100);
    assert_int_equal(error_of(rig, OP_MKDIR, team, "new"), 0);
    assert_int_equal(stat("closed/team/new", &made), 0);
    assert_int_equal(made.st_uid, USER);

    /* This takes CAP_SYS_ADMIN, which a change of file system ids alone would leave. */
    struct backend_op op = {.kind = OP_SETXATTR, .target = team, .name = "trusted.x", .source = ""};
    assert_int_equal(perform(rig, op)->error, -EPERM);
    act_as(rig, 0, NULL, 0);
    assert_int_equal(error_of(rig, OP_RMDIR, team, "new"), 0);
}

static void deleting_is_not_promised_where_it_would_fail(void **state)
{
    struct rig *rig = *state;
    const int flags[] = {FS_IMMUTABLE_FL, FS_APPEND_FL};
    struct backend_op op = {.kind = OP_ACCESS, .target = find(rig, "")};
    int fd = open(".", O_RDONLY), original = 0;

    assert_true(perform(rig, op)->rights & RIGHT_DELETE);
    ioctl(fd, FS_IOC_GETFLAGS, &original);
    for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
        if (ioctl(fd, FS_IOC_SETFLAGS, &(int){original | flags[i]}) < 0) {
            print_message("cannot set file attributes here: %s\n", strerror(errno));
            close(fd);
            skip();
        }
        unsigned rights = perform(rig, op)->rights;
        ioctl(fd, FS_IOC_SETFLAGS, &original);
        assert_int_equal(rights & (RIGHT_DELETE | RIGHT_READ), RIGHT_READ);
    }
    close(fd);
}

static struct backend_op lock_op(struct backend_file *file, uint64_t owner, int type,
                                 uint64_t first, uint64_t last)
{
    return (struct backend_op){
        .kind = OP_LOCK,
        .file = file,
        .lock = {.owner = owner, .type = type, .first = first, .last = last}};
}

static void locks_belong_to_owners_and_not_to_files(void **state)
{
    struct rig *rig = *state;

    make_file("f", 0644);
    struct backend_file *a = open_file(rig, "f", O_RDONLY), *b = open_file(rig, "f", O_RDWR);
    assert_int_equal(perform(rig, lock_op(a, 1, F_RDLCK, 10, 19))->error, 0);
    assert_int_equal(perform(rig, lock_op(b, 1, F_WRLCK, 10, 19))->error, 0);
    assert_int_equal(perform(rig, lock_op(b, 2, F_WRLCK, 19, 30))->error, -EAGAIN);
    assert_int_equal(perform(rig, (struct backend_op){.kind = OP_CLOSE, .file = a})->error, 0);

    struct backend_op test = lock_op(b, 2, F_RDLCK, 0, INT64_MAX);
    test.kind = OP_TEST_LOCK;
    struct backend_file_lock found = perform(rig, test)->lock;
    assert_int_equal(found.type, F_WRLCK);
    assert_int_equal(found.first, 10);
    assert_int_equal(found.last, 19);

    int fd = open("f", O_RDWR);
    assert_int_equal(lockf(fd, F_TLOCK, 0), -1);
    perform(rig, (struct backend_op){.kind = OP_CLOSE, .file = b});
    assert_int_equal(lockf(fd, F_TLOCK, 0), 0);
    close(fd);
}

static void long_run_of_writes_arrives_whole(void **state)
{
    struct rig *rig = *state;
    static char block[1024 * 1024];

    make_file("f", 0644);
    struct backend_op op = {.kind = OP_WRITE, .source = block, .size = sizeof(block)};
    op.file = open_file(rig, "f", O_WRONLY);
    for (; op.offset < 24 * sizeof(block); op.offset += sizeof(block))
        assert_int_equal(perform(rig, op)->count, sizeof(block));
    struct backend_op *closed =
        perform(rig, (struct backend_op){.kind = OP_CLOSE, .file = op.file});
    assert_int_equal(closed->error, 0);
    assert_int_equal(closed->attr.size, 24 * sizeof(block));
}

static void destroying_it_completes_everything(void **state)
{
    struct rig *rig = *state;
    struct backend_op *ops[200];

    make_file("f", 0644);
    struct backend_object file = find(rig, "f");
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++)
        ops[i] =
            start(rig, (struct backend_op){.kind = OP_OPEN, .target = file, .background = i % 2});
    rig_reopen(rig);
    for (size_t i = 0; i < ARRAY_SIZE(ops); i++)
        assert_true(is_done(ops[i]) && (ops[i]->error == 0 || ops[i]->error == -ESHUTDOWN));
}

/* Last, since the limit cannot be raised again. */
static void open_files_leave_descriptors_for_the_rest(void **state)
{
    struct rig *rig = *state;
    struct backend_op *opened, *last = NULL;
    unsigned count = 0;

    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}), 0);
    rig_reopen(rig);
    make_file("f", 0644);
    struct backend_op op = {.kind = OP_OPEN, .target = find(rig, "f")};
    for (; (opened = perform(rig, op))->error == 0; count++)
        last = opened;
    assert_int_equal(opened->error, -ENFILE);
    assert_in_range(count, 150, 200);
    assert_int_equal(error_of(rig, OP_LIST, find(rig, ""), NULL), 0);
    perform(rig, (struct backend_op){.kind = OP_CLOSE, .file = last ? last->file : NULL});
    assert_int_equal(perform(rig, op)->error, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(handle_survives_rename_but_not_replacement),
        RIG_TEST(nothing_leads_outside),
        RIG_TEST(paths_may_exceed_path_max),
        RIG_TEST(open_file_is_reached_without_a_name),
        RIG_TEST(pages_cover_a_directory_with_or_without_attrs),
        RIG_TEST(conditional_removal_spares_a_changed_file),
        RIG_TEST(callers_have_their_own_rights),
        RIG_TEST(deleting_is_not_promised_where_it_would_fail),
        RIG_TEST(locks_belong_to_owners_and_not_to_files),
        RIG_TEST(long_run_of_writes_arrives_whole),
        RIG_TEST(destroying_it_completes_everything),
        RIG_TEST(open_files_leave_descriptors_for_the_rest),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Write-behind: what it costs, what it survives, and what waits for it. */
#include "rig.h"

#define FLUSH ((struct backend_op){.kind = OP_FLUSH})
#define FSYNC ((struct backend_op){.kind = OP_FSYNC})
#define GETATTR ((struct backend_op){.kind = OP_GETATTR})

static char pattern[MIB];

static void write_text(struct rig *rig, const struct user_file *file, uint64_t offset,
                       const char *text)
{
    struct backend_op *op = perform(rig, file, write_op(offset, text, strlen(text)));

    assert_int_equal(op->error, 0);
    assert_int_equal(op->count, strlen(text));
}

static void assert_durable(const struct rig *rig, const void *bytes, size_t size)
{
    assert_int_equal(rig->durable.size, size);
    assert_memory_equal(rig->durable.bytes, bytes, size);
}

static void small_file_costs_one_stable_write(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    for (size_t at = 0; at < 100 * KIB; at += KIB)
        assert_true(start(rig, &file, write_op(at, pattern + at, KIB))->done);
    assert_int_equal(rig->counts[OP_WRITE], 0);
    struct backend_op *flush = perform(rig, &file, FLUSH);
    assert_int_equal(flush->error, 0);
    assert_int_equal(flush->attr.size, 100 * KIB);
    assert_durable(rig, pattern, 100 * KIB);

    assert_true(start(rig, &file, FLUSH)->done);
    assert_true(start(rig, &file, FSYNC)->done);
    assert_int_equal(close_file(rig, &file), 0);
    assert_int_equal(rig->counts[OP_WRITE], 1);
    assert_int_equal(rig->stable_writes, 1);
    assert_int_equal(rig->counts[OP_FSYNC], 0);
}

static void big_file_is_pipelined_and_committed_once(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    assert_true(start(rig, &file, write_op(0, pattern, 128 * KIB))->done);
    assert_true(start(rig, &file, write_op(128 * KIB, pattern + 128 * KIB, 896 * KIB))->done);
    pass_time(rig, 10 * MILLISECOND);
    deliver(rig, oldest_call(rig, OP_WRITE));
    assert_true(count_calls(rig) > 1);
    assert_int_equal(perform(rig, &file, FLUSH)->error, 0);
    assert_int_equal(rig->stable_writes, 0);
    assert_int_equal(rig->counts[OP_FSYNC], 1);
    assert_durable(rig, pattern, MIB);
}

static void old_data_goes_out_unasked(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    write_text(rig, &file, 0, "one");
    pass_time(rig, SECOND / 2);
    write_text(rig, &file, 3, "two");
    pass_time(rig, SECOND / 2);
    serve_all(rig);
    assert_durable(rig, "onetwo", 6);
}

static void restart_before_commit_loses_nothing(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    perform(rig, &file, write_op(0, pattern, MIB));
    serve_all(rig);
    restart_server(rig);
    assert_int_equal(rig->cached.size, 0);
    assert_int_equal(perform(rig, NULL, GETATTR)->attr.size, MIB);
    assert_int_equal(perform(rig, &file, FSYNC)->error, 0);
    assert_durable(rig, pattern, MIB);
}

static void server_that_always_restarts_is_outlasted(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    perform(rig, &file, write_op(0, pattern, MIB));
    for (struct core_request *flush = start(rig, &file, FLUSH); !flush->done; restart_server(rig))
        deliver(rig, oldest_call(rig, OP_KIND_COUNT));
    assert_durable(rig, pattern, MIB);
    assert_true(rig->bytes_written <= 2 * MIB);
}

static void overlapping_write_waits_for_the_one_in_flight(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    write_text(rig, &file, 0, "aaaa");
    start(rig, &file, FLUSH);
    struct core_request *second = start(rig, &file, write_op(1, "bb", 2));
    assert_false(second->done);
    assert_int_equal(count_calls(rig), 1);
    await(rig, second);
    perform(rig, &file, FLUSH);
    assert_durable(rig, "abba", 4);
}

static void each_write_goes_as_its_opener(void **state)
{
    struct rig *rig = *state;
    struct user_file first = open_as(rig, 1, O_WRONLY), second = open_as(rig, 2, O_WRONLY);

    write_text(rig, &first, 0, "11");
    write_text(rig, &second, 2, "22");
    struct core_request *flush = start(rig, &second, FLUSH);
    list_for_each (call, &rig->calls, struct remote_call, link)
        assert_int_equal(call->op->credentials->uid, *(const char *)call->op->source - '0');
    assert_int_equal(count_calls(rig), 2);
    await(rig, flush);
    assert_durable(rig, "1122", 4);
}

static void lost_data_is_reported_to_every_writer(void **state)
{
    struct rig *rig = *state;
    struct user_file writer = open_as(rig, 1, O_WRONLY), other = open_as(rig, 2, O_RDWR);
    struct user_file reader = open_as(rig, 3, O_RDONLY);

    write_text(rig, &writer, 0, "lost");
    rig->write_error = -EDQUOT;
    pass_time(rig, SECOND);
    serve_all(rig);
    assert_int_equal(perform(rig, &writer, write_op(4, "x", 1))->error, -EDQUOT);
    rig->write_error = 0;

    assert_int_equal(perform(rig, NULL, GETATTR)->attr.size, 0);
    assert_int_equal(perform(rig, &writer, FLUSH)->error, -EDQUOT);
    assert_int_equal(perform(rig, &writer, FLUSH)->error, -EDQUOT);
    assert_int_equal(perform(rig, &writer, FSYNC)->error, -EDQUOT);
    assert_int_equal(perform(rig, &writer, FLUSH)->error, 0);
    assert_int_equal(perform(rig, &reader, FLUSH)->error, 0);
    assert_int_equal(close_file(rig, &reader), 0);
    assert_int_equal(close_file(rig, &other), -EDQUOT);
    assert_int_equal(rig->open_files, 1);
}

static void failed_commit_is_not_taken_for_success(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    perform(rig, &file, write_op(0, pattern, MIB));
    serve_all(rig);
    rig->commit_error = rig->write_error = -ENOSPC;
    assert_int_equal(perform(rig, &file, FLUSH)->error, -ENOSPC);
}

static void writers_wait_when_memory_is_full(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);
    struct core_request *request;
    uint64_t written = 0;

    rig->keeps_no_data = true;
    do {
        request = start(rig, &file, write_op(written, pattern, MIB));
        for (struct remote_call *call; (call = oldest_call(rig, OP_WRITE));)
            deliver(rig, call);
        written += MIB;
    } while (request->done && written < 256 * MIB);
    assert_in_range(written, 16 * MIB, 64 * MIB);
    assert_int_equal(count_calls(rig), 1);
    deliver(rig, oldest_call(rig, OP_FSYNC));
    assert_true(request->done);
}

static void append_goes_to_the_end_that_a_lock_finds(void **state)
{
    struct rig *rig = *state;
    struct backend_op append = write_op(0, "+", 1);

    append.flags = O_APPEND;
    write_as_other_client(rig, 0, "a", 1);
    struct user_file file = open_as(rig, 1, O_WRONLY | O_APPEND);
    perform(rig, &file, append);
    perform(rig, &file, append);
    perform(rig, &file, FLUSH);
    write_as_other_client(rig, 3, "b", 1);
    perform(rig, &file, (struct backend_op){.kind = OP_LOCK, .lock.type = F_WRLCK});
    perform(rig, &file, append);
    perform(rig, &file, FLUSH);
    assert_durable(rig, "a++b+", 5);
}

static struct backend_op append_op(void)
{
    return (struct backend_op){.kind = OP_WRITE, .source = "+", .size = 1, .flags = O_APPEND};
}

/* The file is "old" when it is opened, and `contents` when the lock comes. */
static struct user_file lock_without_attrs(struct rig *rig, const char *contents)
{
    write_as_other_client(rig, 0, "old", 3);
    struct user_file file = open_as(rig, 1, O_RDWR);
    start(rig, NULL, (struct backend_op){.kind = OP_LOOKUP});
    run_call(rig, oldest_call(rig, OP_LOOKUP));
    image_resize(&rig->cached, 0);
    image_resize(&rig->durable, 0);
    write_as_other_client(rig, 0, contents, strlen(contents));
    rig->locks_omit_attrs = true;
    start(rig, &file, (struct backend_op){.kind = OP_LOCK, .lock.type = F_WRLCK});
    deliver(rig, oldest_call(rig, OP_LOCK));
    /* A reply from before the grant tells nothing. */
    deliver(rig, oldest_call(rig, OP_LOOKUP));
    return file;
}

static void append_asks_once_for_the_size_that_a_lock_left_out(void **state)
{
    struct rig *rig = *state;
    struct user_file file = lock_without_attrs(rig, "longer");

    perform(rig, &file, append_op());
    perform(rig, &file, append_op());
    perform(rig, &file, FLUSH);
    assert_durable(rig, "longer++", 8);
    assert_int_equal(rig->counts[OP_GETATTR], 1);
}

static void append_takes_the_size_from_any_call_after_the_lock(void **state)
{
    struct rig *rig = *state;
    struct user_file file = lock_without_attrs(rig, "longer");

    perform(rig, NULL, (struct backend_op){.kind = OP_LOOKUP});
    assert_true(start(rig, &file, append_op())->done);
    perform(rig, &file, FLUSH);
    assert_durable(rig, "longer+", 7);
}

static void append_fails_while_the_size_cannot_be_learned(void **state)
{
    struct rig *rig = *state;
    struct user_file file = lock_without_attrs(rig, "longer");

    rig->getattr_error = -ETIMEDOUT;
    assert_int_equal(perform(rig, &file, append_op())->error, -ETIMEDOUT);
    rig->getattr_error = 0;
    perform(rig, &file, append_op());
    perform(rig, &file, FLUSH);
    assert_durable(rig, "longer+", 7);
}

static void nothing_rests_on_the_size_from_before_a_lock(void **state)
{
    struct rig *rig = *state;
    struct user_file file = lock_without_attrs(rig, "s");

    rig->omits_attrs = true;
    write_text(rig, &file, 0, "S");
    assert_int_equal(perform(rig, &file, read_op(1, 10))->count, 0);
    perform(rig, &file, append_op());
    perform(rig, &file, FLUSH);
    assert_durable(rig, "S+", 2);
}

static void write_does_not_overtake_a_punch_that_waits(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    write_text(rig, &file, 0, "aa");
    start(rig, &file,
          (struct backend_op){
              .kind = OP_ALLOCATE, .size = 9, .flags = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE});
    struct core_request *later = start(rig, &file, write_op(2, "b", 1));
    assert_false(later->done);
    await(rig, later);
    perform(rig, &file, FLUSH);
    assert_durable(rig, "\0\0b", 3);
}

static void some_writes_go_straight_through(void **state)
{
    struct rig *rig = *state;
    const struct {
        int flags;
        uint32_t mode;
        bool sync_writes;
    } cases[] = {{.flags = O_SYNC}, {.flags = O_DSYNC}, {.flags = O_DIRECT},
                 {.mode = S_ISUID}, {.mode = S_ISGID},  {.sync_writes = true}};

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        rig->mode = S_IFREG | 0755 | cases[i].mode;
        rig_configure(rig, (struct buffer_config){.sync_writes = cases[i].sync_writes});
        struct user_file file = open_as(rig, 1, O_WRONLY | cases[i].flags);
        write_text(rig, &file, i, "x");
        assert_int_equal(rig->durable.size, i + 1);
    }
}

static void changes_wait_for_the_data(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);
    const struct backend_op changes[] = {{.kind = OP_SETATTR, .set = SET_MTIME},
                                         {.kind = OP_SETATTR, .set = SET_MODE},
                                         {.kind = OP_RENAME},
                                         {.kind = OP_LINK},
                                         {.kind = OP_LOCK, .lock.type = F_UNLCK}};

    for (size_t i = 0; i < ARRAY_SIZE(changes); i++) {
        write_text(rig, &file, i, "x");
        struct core_request *change =
            start(rig, changes[i].kind == OP_LOCK ? &file : NULL, changes[i]);
        assert_null(oldest_call(rig, changes[i].kind));
        deliver(rig, oldest_call(rig, OP_WRITE));
        assert_non_null(oldest_call(rig, changes[i].kind));
        assert_int_equal(rig->durable.size, i + 1);
        await(rig, change);
    }
}

static void replies_never_shrink_a_written_file(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_WRONLY);

    write_text(rig, &file, 0, "12345");
    assert_int_equal(perform(rig, NULL, (struct backend_op){.kind = OP_LOOKUP})->attr.size, 5);

    /* The server makes this page now, but it arrives after the file has been closed. */
    struct core_request *list = start(rig, NULL, (struct backend_op){.kind = OP_LIST});
    run_call(rig, oldest_call(rig, OP_LIST));
    start(rig, &file, (struct backend_op){.kind = OP_CLOSE});
    deliver(rig, oldest_call(rig, OP_WRITE));
    deliver(rig, oldest_call(rig, OP_CLOSE));
    assert_int_equal(await(rig, list)->page.entries[0].attr.size, 5);
}

static void reply_from_before_a_truncation_does_not_move_appends(void **state)
{
    struct rig *rig = *state;
    struct backend_op append = write_op(0, "+", 1);

    append.flags = O_APPEND;
    write_as_other_client(rig, 0, "12345", 5);
    struct user_file file = open_as(rig, 1, O_WRONLY);
    struct core_request *late = start(rig, NULL, GETATTR);
    run_call(rig, oldest_call(rig, OP_GETATTR));
    start(rig, NULL, (struct backend_op){.kind = OP_SETATTR, .set = SET_SIZE, .new_attr.size = 2});
    deliver(rig, oldest_call(rig, OP_SETATTR));
    assert_int_equal(await(rig, late)->attr.size, 2);
    perform(rig, &file, append);
    perform(rig, &file, FLUSH);
    assert_durable(rig, "12+", 3);
}

static void nor_does_the_reply_to_the_first_open(void **state)
{
    struct rig *rig = *state;
    struct backend_op append = write_op(0, "+", 1);

    append.flags = O_APPEND;
    write_as_other_client(rig, 0, "12345", 5);
    struct core_request *late =
        start(rig, NULL, (struct backend_op){.kind = OP_OPEN, .flags = O_WRONLY});
    run_call(rig, oldest_call(rig, OP_OPEN));
    start(rig, NULL, (struct backend_op){.kind = OP_SETATTR, .set = SET_SIZE, .new_attr.size = 2});
    deliver(rig, oldest_call(rig, OP_SETATTR));
    struct user_file file = {await(rig, late)->file, late->op.credentials};
    perform(rig, &file, append);
    perform(rig, &file, FLUSH);
    assert_durable(rig, "12+", 3);
}

static void destroying_it_fails_what_waits(void **state)
{
    struct rig *rig = *state;
    struct user_file file = open_as(rig, 1, O_RDWR);

    perform(rig, &file, write_op(0, pattern, MIB));
    struct core_request *requests[] = {start(rig, &file, FLUSH), start(rig, NULL, GETATTR),
                                       start(rig, &file, read_op(2 * MIB, KIB))};
    rig_configure(rig, (struct buffer_config){0});
    for (size_t i = 0; i < ARRAY_SIZE(requests); i++)
        assert_int_equal(requests[i]->op.error, -ESHUTDOWN);
}

int run_write_tests(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(small_file_costs_one_stable_write),
        RIG_TEST(big_file_is_pipelined_and_committed_once),
        RIG_TEST(old_data_goes_out_unasked),
        RIG_TEST(restart_before_commit_loses_nothing),
        RIG_TEST(server_that_always_restarts_is_outlasted),
        RIG_TEST(overlapping_write_waits_for_the_one_in_flight),
        RIG_TEST(each_write_goes_as_its_opener),
        RIG_TEST(lost_data_is_reported_to_every_writer),
        RIG_TEST(failed_commit_is_not_taken_for_success),
        RIG_TEST(writers_wait_when_memory_is_full),
        RIG_TEST(append_goes_to_the_end_that_a_lock_finds),
        RIG_TEST(append_asks_once_for_the_size_that_a_lock_left_out),
        RIG_TEST(append_takes_the_size_from_any_call_after_the_lock),
        RIG_TEST(append_fails_while_the_size_cannot_be_learned),
        RIG_TEST(nothing_rests_on_the_size_from_before_a_lock),
        RIG_TEST(write_does_not_overtake_a_punch_that_waits),
        RIG_TEST(some_writes_go_straight_through),
        RIG_TEST(changes_wait_for_the_data),
        RIG_TEST(replies_never_shrink_a_written_file),
        RIG_TEST(reply_from_before_a_truncation_does_not_move_appends),
        RIG_TEST(nor_does_the_reply_to_the_first_open),
        RIG_TEST(destroying_it_fails_what_waits),
    };

    fill_pattern(pattern, 0, sizeof(pattern), 0);
    return cmocka_run_group_tests_name("writes", tests, NULL, NULL);
}

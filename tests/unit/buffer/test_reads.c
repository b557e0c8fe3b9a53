/* Reads: they see what is held here, and never what was read ahead too long ago. */
#include "rig.h"

#define FILE_SIZE (2 * MIB)
#define STEP (128 * KIB)

static char pattern[FILE_SIZE];

static void assert_reads(struct rig *rig, const struct user_file *file, uint64_t offset,
                         size_t size, const void *expected, size_t expected_size)
{
    struct backend_op *op = perform(rig, file, read_op(offset, size));

    assert_int_equal(op->error, 0);
    assert_int_equal(op->count, expected_size);
    assert_memory_equal(op->data, expected, expected_size);
}

/* Leaves the third step read ahead. */
static struct user_file begin_reading(struct rig *rig)
{
    write_as_other_client(rig, 0, pattern, FILE_SIZE);
    struct user_file file = open_as(rig, 1, O_RDWR);
    assert_reads(rig, &file, 0, STEP, pattern, STEP);
    assert_reads(rig, &file, STEP, STEP, pattern + STEP, STEP);
    serve_all(rig);
    return file;
}

static void unwritten_data_and_holes_are_read(void **state)
{
    struct rig *rig = *state;

    write_as_other_client(rig, 0, "ab", 2);
    struct user_file writer = open_as(rig, 1, O_WRONLY), reader = open_as(rig, 2, O_RDONLY);
    perform(rig, &writer, write_op(6, "cd", 2));
    assert_reads(rig, &reader, 6, 100, "cd", 2);
    assert_int_equal(rig->counts[OP_READ], 0);
    assert_reads(rig, &reader, 0, 5, "ab\0\0\0", 5);
    assert_int_equal(rig->counts[OP_WRITE], 0);
    assert_reads(rig, &reader, 0, 100, "ab\0\0\0\0cd", 8);
}

static void sequential_reader_is_answered_from_ahead(void **state)
{
    struct rig *rig = *state;
    struct user_file file = begin_reading(rig);

    for (size_t at = 2 * STEP; at < FILE_SIZE; at += STEP) {
        struct core_request *read = start(rig, &file, read_op(at, STEP));
        assert_true(read->done);
        assert_memory_equal(read->op.data, pattern + at, STEP);
        serve_all(rig);
    }
    assert_int_equal(rig->bytes_read, FILE_SIZE);
}

static void random_reader_gets_only_what_it_asks_for(void **state)
{
    struct rig *rig = *state;

    write_as_other_client(rig, 0, pattern, FILE_SIZE);
    struct user_file file = open_as(rig, 1, O_RDONLY);
    for (size_t i = 0, at = 0; i < 20; i++, at = (at + 700 * KIB) % (FILE_SIZE - STEP))
        assert_reads(rig, &file, at, STEP, pattern + at, STEP);
    serve_all(rig);
    assert_int_equal(rig->bytes_read, 20 * STEP);
}

/* How much the remote has read once a reader has gone through half of the file in order. */
static uint64_t cost_of_reading_half(struct rig *rig, bool no_read_ahead)
{
    rig_configure(rig, (struct buffer_config){.no_read_ahead = no_read_ahead});
    rig->bytes_read = 0;
    struct user_file file = open_as(rig, 1, O_RDONLY);
    for (size_t at = 0; at < FILE_SIZE / 2; at += STEP) {
        assert_reads(rig, &file, at, STEP, pattern + at, STEP);
        serve_all(rig);
    }
    close_file(rig, &file);
    return rig->bytes_read;
}

static void reading_ahead_can_be_turned_off(void **state)
{
    struct rig *rig = *state;

    write_as_other_client(rig, 0, pattern, FILE_SIZE);
    assert_true(cost_of_reading_half(rig, false) > FILE_SIZE / 2);
    assert_int_equal(cost_of_reading_half(rig, true), FILE_SIZE / 2);
}

static void read_ahead_is_dropped_when_it_may_be_old(void **state)
{
    struct rig *rig = *state;

    enum {
        OPEN,
        LOCK,
        NEW_ATTRS,
        IDLENESS,
        WRITE,
        CAUSES
    };
    for (int cause = 0; cause < CAUSES; cause++) {
        struct user_file file = begin_reading(rig);
        if (cause == WRITE) {
            perform(rig, &file, write_op(2 * STEP, "new", 3));
            perform(rig, &file, (struct backend_op){.kind = OP_FLUSH});
        } else {
            /* Within one tick of the server's clock, attributes show nothing. */
            write_as_other_client(rig, 2 * STEP, "new", 3);
            rig->change -= cause != NEW_ATTRS;
        }
        if (cause == OPEN)
            open_as(rig, 2, O_RDONLY);
        else if (cause == LOCK)
            perform(rig, &file, (struct backend_op){.kind = OP_LOCK, .lock.type = F_RDLCK});
        else if (cause == NEW_ATTRS)
            perform(rig, NULL, (struct backend_op){.kind = OP_LIST});
        else if (cause == IDLENESS)
            pass_time(rig, 5 * SECOND);
        assert_reads(rig, &file, 2 * STEP, 3, "new", 3);
        close_file(rig, &file);
    }
}

static void end_of_file_is_not_remembered(void **state)
{
    struct rig *rig = *state;

    write_as_other_client(rig, 0, pattern, 2 * STEP + 10);
    struct user_file file = open_as(rig, 1, O_RDONLY);
    for (size_t at = 0; at <= 2 * STEP; at += STEP)
        perform(rig, &file, read_op(at, at < 2 * STEP ? STEP : 4 * KIB));
    write_as_other_client(rig, 2 * STEP + 10, "more", 4);
    assert_reads(rig, &file, 2 * STEP + 10, 100, "more", 4);
}

static void short_reads_are_completed(void **state)
{
    struct rig *rig = *state;

    rig->transfer_max = 1000;
    write_as_other_client(rig, 0, pattern, 5500);
    struct user_file file = open_as(rig, 1, O_RDONLY);
    assert_reads(rig, &file, 0, STEP, pattern, 5500);
}

static void failed_read_is_an_error_and_not_the_end(void **state)
{
    struct rig *rig = *state;
    struct user_file file = begin_reading(rig);
    size_t at = 2 * STEP;
    struct backend_op *op;

    rig->read_error = -EIO;
    for (; (op = perform(rig, &file, read_op(at, STEP)))->error == 0; at += STEP)
        assert_int_equal(op->count, STEP);
    assert_int_equal(op->error, -EIO);
    serve_all(rig);
    rig->read_error = 0;
    assert_reads(rig, &file, at, STEP, pattern + at, STEP);
}

static void close_waits_for_reads_ahead(void **state)
{
    struct rig *rig = *state;
    struct user_file file = begin_reading(rig);

    perform(rig, &file, read_op(2 * STEP, STEP));
    assert_non_null(oldest_call(rig, OP_READ));
    struct core_request *close = start(rig, &file, (struct backend_op){.kind = OP_CLOSE});
    assert_null(oldest_call(rig, OP_CLOSE));
    assert_int_equal(await(rig, close)->error, 0);
}

int run_read_tests(void)
{
    const struct CMUnitTest tests[] = {
        RIG_TEST(unwritten_data_and_holes_are_read),
        RIG_TEST(sequential_reader_is_answered_from_ahead),
        RIG_TEST(random_reader_gets_only_what_it_asks_for),
        RIG_TEST(reading_ahead_can_be_turned_off),
        RIG_TEST(read_ahead_is_dropped_when_it_may_be_old),
        RIG_TEST(end_of_file_is_not_remembered),
        RIG_TEST(short_reads_are_completed),
        RIG_TEST(failed_read_is_an_error_and_not_the_end),
        RIG_TEST(close_waits_for_reads_ahead),
    };

    fill_pattern(pattern, 0, sizeof(pattern), 0);
    return cmocka_run_group_tests_name("reads", tests, NULL, NULL);
}

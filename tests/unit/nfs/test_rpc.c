/* The parts of the RPC layer that need no server: decoding, identities and translations. */
#include "rpc/codecs.h"
#include "rpc/common.h"
#include "rpc/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

static void lengths_past_the_end_are_refused(void **state)
{
    static const uint32_t lengths[] = {5, 0x7fffffff, 0x80000000, 0xfffffffc, 0xffffffff};

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
        uint32_t words[] = {htonl(lengths[i]), 0x61616161};
        struct rpc_reader reader = {(const char *)words, sizeof(words), false};

        assert_int_equal(xdr_get_bytes(&reader).length, 0);
        assert_true(reader.broken);
        assert_int_equal(xdr_get_u32(&reader), 0);
    }
}

/* It ends in a verifier, which libnfs 4 copies without looking at what is left. */
static void a_codec_of_libnfs_cannot_leave_the_reply(void **state)
{
    const size_t whole = 20;

    (void)state;
    for (size_t length = 1; length <= whole; length++) {
        AUTO_FREE char *bytes = xzalloc(length);
        struct rpc_reader reader = {bytes, length, false};
        COMMIT3res result;

        xdr_get_as(&reader, COMMIT3res, &result);
        assert_int_equal(reader.broken, length < whole);
    }
}

static void what_is_written_is_padded_with_zeros(void **state)
{
    struct rpc_writer writer = {0};

    (void)state;
    xdr_put_fixed(&writer, "left over, left over", 20);
    writer.used = 0;
    xdr_put_string(&writer, "a");
    xdr_put_as(&writer, filename3, &(char *){"bc"});
    assert_int_equal(writer.used, 16);
    assert_memory_equal(writer.bytes, "\0\0\0\1a\0\0\0\0\0\0\2bc\0\0", 16);
    free(writer.bytes);
}

static enum rpc_record_status feed_fragment(struct rpc_records *records, uint32_t mark,
                                            struct rpc_bytes *record)
{
    size_t size, length = mark & ~RECORD_LAST_FRAGMENT;
    uint32_t word = htonl(mark);

    memcpy(records_room(records, &size), &word, sizeof(word));
    records_add(records, sizeof(word));

    enum rpc_record_status status = records_take(records, record);
    if (status != RECORD_INCOMPLETE || length == 0)
        return status;
    memset(records_room(records, &size), 'x', length);
    assert_true(size >= length);
    records_add(records, length);
    return records_take(records, record);
}

static void a_record_is_bounded_however_it_is_cut_up(void **state)
{
    struct rpc_records records = {0};
    struct rpc_bytes record;

    (void)state;
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < RPC_MESSAGE_MAX / 4; i++) {
            assert_int_equal(feed_fragment(&records, 4, &record), RECORD_INCOMPLETE);
            assert_int_equal(feed_fragment(&records, 0, &record), RECORD_INCOMPLETE);
        }
        assert_true(records.capacity < (size_t)RPC_MESSAGE_MAX * 5 / 4);
        assert_int_equal(feed_fragment(&records, RECORD_LAST_FRAGMENT | round, &record),
                         round == 0 ? RECORD_READY : RECORD_TOO_LARGE);
        assert_int_equal(record.length, RPC_MESSAGE_MAX);
    }
    free(records.bytes);
}

static void only_groups_that_the_caller_has_are_put_first(void **state)
{
    struct backend_op op = {
        .kind = OP_SETATTR, .set = SET_GID, .target.gid = 7, .new_attr.gid = 139};
    struct rpc_call call = {0};
    struct rpc_identity identity;
    gid_t groups[40];

    (void)state;
    for (unsigned i = 0; i < ARRAY_SIZE(groups); i++)
        groups[i] = 100 + i;
    op.credentials = credentials_new(1, 100, groups, ARRAY_SIZE(groups));
    rpc_call_prepare(&call, &op);
    identity_for_call(&identity, op.credentials, &call);

    assert_int_equal(identity.group_count, RPC_GROUPS_MAX);
    assert_int_equal(identity.groups[0], 139);
    for (unsigned i = 1; i < RPC_GROUPS_MAX; i++)
        assert_int_equal(identity.groups[i], 100 + i);
    credentials_unref(op.credentials);
}

static void the_right_to_execute_opens_for_execve_only(void **state)
{
    const int for_execve = O_RDONLY | 0x20;

    (void)state;
    assert_true(nfs_rights_allow_open(RIGHT_EXECUTE, for_execve));
    assert_false(nfs_rights_allow_open(RIGHT_READ, for_execve));
    assert_false(nfs_rights_allow_open(RIGHT_EXECUTE, O_RDONLY));
    assert_false(nfs_rights_allow_open(RIGHT_READ, O_RDONLY | O_TRUNC));
    assert_false(nfs_rights_allow_open(RIGHT_WRITE, O_RDWR));
    assert_true(nfs_rights_allow_open(RIGHT_WRITE, O_WRONLY));
}

static void a_page_skips_dots_and_refuses_impossible_names(void **state)
{
    struct rpc_page_builder builder = {0};
    struct backend_page_entry full = {
        .name = "abcd", .handle = (const uint8_t *)"h\0h", .handle_length = 3};
    struct backend_op op = {0};

    (void)state;
    assert_int_equal(page_builder_add(&builder, &(struct backend_page_entry){.name = ".."}, 1), 0);
    assert_int_equal(page_builder_add(&builder, &(struct backend_page_entry){.name = ".."}, 2), 0);
    assert_int_equal(page_builder_add(&builder, &full, 3), 0);
    assert_int_equal(page_builder_add(&builder, &(struct backend_page_entry){.name = "..."}, 3), 0);
    assert_int_equal(page_builder_add(&builder, &(struct backend_page_entry){.name = "a/b"}, 3),
                     -EIO);
    assert_int_equal(page_builder_add(&builder, &(struct backend_page_entry){.name = ""}, 0), -EIO);
    page_builder_finish(&builder, &op);

    assert_int_equal(op.page.count, 2);
    assert_string_equal(op.page.entries[0].name, "abc");
    assert_memory_equal(op.page.entries[0].handle, "h\0h", 3);
    assert_string_equal(op.page.entries[1].name, "...");
    free(op.data);
}

static void transfer_sizes_respect_the_option_and_the_server(void **state)
{
    (void)state;
    assert_int_equal(nfs_transfer_size(0, 0), RPC_PAYLOAD_MAX);
    assert_int_equal(nfs_transfer_size(0, 64 << 20), RPC_PAYLOAD_MAX);
    assert_int_equal(nfs_transfer_size(32768, 65536), 32768);
    assert_int_equal(nfs_transfer_size(65536, 10000), 8192);
}

static unsigned flushes;

static void count_flush(struct loop_task *task)
{
    container_of(task, struct rpc_channel, flush)->gathered = 0;
    flushes++;
}

static void ignore_outcome(struct rpc_call *call, int error, struct rpc_reader *results)
{
    (void)call, (void)error, (void)results;
}

/* How often 60 calls that come back to back are sent off: at once, and within a millisecond. */
static void check_flushes(enum rpc_lane lane, unsigned at_once, unsigned later)
{
    struct loop *loop = loop_new_simulated();
    struct nfs_config config = {.host = "127.0.0.1"};
    struct rpc_call calls[60] = {0};
    struct rpc_client *client;
    struct log_complaint complaint;

    assert_int_equal(rpc_client_new(loop, &config, NFS_PROGRAM, NFS_V3, 1, &client, &complaint), 0);
    client->channels[lane].flush.run = count_flush;
    flushes = 0;
    for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
        calls[i] = (struct rpc_call){.done = ignore_outcome, .lane = lane};
        rpc_submit(client, &calls[i]);
        loop_run_once(loop, 0);
    }
    assert_int_equal(flushes, at_once);
    loop_run_once(loop, MILLISECOND);
    assert_int_equal(flushes, at_once + later);
    rpc_client_free(client);
    loop_free(loop);
}

static void only_background_calls_behind_many_others_are_gathered(void **state)
{
    (void)state;
    check_flushes(LANE_METADATA, 60, 0);
    check_flushes(LANE_BACKGROUND, 31 + 1, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lengths_past_the_end_are_refused),
        cmocka_unit_test(a_codec_of_libnfs_cannot_leave_the_reply),
        cmocka_unit_test(what_is_written_is_padded_with_zeros),
        cmocka_unit_test(a_record_is_bounded_however_it_is_cut_up),
        cmocka_unit_test(only_groups_that_the_caller_has_are_put_first),
        cmocka_unit_test(the_right_to_execute_opens_for_execve_only),
        cmocka_unit_test(a_page_skips_dots_and_refuses_impossible_names),
        cmocka_unit_test(transfer_sizes_respect_the_option_and_the_server),
        cmocka_unit_test(only_background_calls_behind_many_others_are_gathered),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* What the NFSv4 backend decodes by itself: attributes, the order of results, and owners. */
#include "nfs4/owners.h"
#include "nfs4/reply.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include <cmocka.h>

/* From a buffer of just that length, so that a sanitizer sees any read past it. */
static bool decode(uint64_t present, const uint32_t *values, size_t length,
                   struct nfs4_attributes *out)
{
    AUTO_FREE char *bytes = xmalloc(max_u64(length, 1));

    for (size_t i = 0; i < length; i++)
        bytes[i] = (char)(values[i / 4] >> (24 - 8 * (i % 4)));
    return attributes_decode(&(struct nfs4_fattr){present, {bytes, length}}, out);
}

static void attributes_are_read_in_order_and_only_if_whole(void **state)
{
    const uint64_t present = ATTRIBUTE(TYPE) | ATTRIBUTE(SIZE) | ATTRIBUTE(MODE) |
                             ATTRIBUTE(OWNER) | ATTRIBUTE(TIME_MODIFY);
    const uint32_t values[] = {1, 1, 2, 0170644, 1, '7' << 24, UINT32_MAX, UINT32_MAX, 5};
    struct nfs4_attributes decoded;

    (void)state;
    assert_true(decode(present, values, sizeof(values), &decoded));
    assert_int_equal(decoded.attr.mode, S_IFREG | 0644);
    assert_int_equal(decoded.attr.size, (UINT64_C(1) << 32) + 2);
    assert_int_equal(decoded.attr.nlink, 1);
    assert_int_equal(decoded.owner.length, 1);
    assert_true(decoded.attr.mtime.seconds == -1 && decoded.attr.mtime.nanoseconds == 5);
    for (size_t length = 0; length < sizeof(values); length++)
        assert_false(decode(present, values, length, &decoded));
}

static void impossible_attributes_are_refused(void **state)
{
    const uint32_t huge[] = {UINT32_MAX, 0}, no_such_type[] = {99, 0, 0};
    struct nfs4_attributes decoded;

    (void)state;
    assert_false(decode(ATTRIBUTE(OWNER), huge, sizeof(huge), &decoded));
    assert_false(decode(ATTRIBUTE(FILEHANDLE), huge, sizeof(huge), &decoded));
    assert_false(decode(ATTRIBUTE(SIZE), huge, sizeof(huge), &decoded));
    assert_false(decode(ATTRIBUTE(TIME_MODIFY_SET), huge, sizeof(huge), &decoded));
    assert_true(decode(ATTRIBUTE(TYPE) | ATTRIBUTE(SIZE), no_such_type, 12, &decoded));
    assert_int_equal(decoded.attr.mode, 0);
}

static bool decode_reply(struct nfs4_reply *reply, const uint32_t *words, size_t count)
{
    struct rpc_writer writer = {0};

    for (size_t i = 0; i < count; i++)
        xdr_put_u32(&writer, words[i]);

    struct rpc_reader reader = {writer.bytes, writer.used, false};
    bool decoded = reply_decode(reply, &reader);
    free(writer.bytes);
    return decoded;
}

#define DECODE(reply, ...)                                                                         \
    decode_reply(reply, (uint32_t[]){__VA_ARGS__}, sizeof((uint32_t[]){__VA_ARGS__}) / 4)

static void a_reply_must_end_at_its_first_failure(void **state)
{
    struct nfs4_reply reply;

    (void)state;
    assert_true(DECODE(&reply, NFS4ERR_ACCESS, 0, 2, V4_LOOKUP, 0, V4_REMOVE, NFS4ERR_ACCESS));
    assert_int_equal(reply.failed, V4_REMOVE);
    assert_null(reply_next(&reply, V4_REMOVE));
    assert_non_null(reply_next(&reply, V4_LOOKUP));

    assert_false(DECODE(&reply, NFS4_OK, 0, 2, V4_LOOKUP, 0, V4_REMOVE, NFS4ERR_ACCESS));
    assert_false(DECODE(&reply, NFS4ERR_ACCESS, 0, 2, V4_LOOKUP, NFS4ERR_ACCESS, V4_PUTFH, 0));
    assert_false(DECODE(&reply, NFS4_OK, 0, 2, V4_LOOKUP, 0));
    assert_false(DECODE(&reply, NFS4_OK, 0, 1, 999, 0));
}

#define OPENED NFS4_OK, 0, 2, V4_OPEN, 0, 1, 2, 3, 4, true, 0, 5, 0, 6, 0, 0
#define DELEGATION 7, 0, 0, 0, false
#define ENTRY_OF_ACL 0, 0, 0, 1, 0

static void what_follows_any_kind_of_delegation_is_found(void **state)
{
    struct nfs4_reply replies[5];

    (void)state;
    assert_true(
        DECODE(&replies[0], OPENED, OPEN_DELEGATE_READ, DELEGATION, ENTRY_OF_ACL, V4_PUTFH, 0));
    assert_true(DECODE(&replies[1], OPENED, OPEN_DELEGATE_WRITE, DELEGATION, 1, 0, 9, ENTRY_OF_ACL,
                       V4_PUTFH, 0));
    assert_true(DECODE(&replies[2], OPENED, OPEN_DELEGATE_NONE, V4_PUTFH, 0));
    assert_true(DECODE(&replies[3], OPENED, OPEN_DELEGATE_NONE_EXT, 0, V4_PUTFH, 0));
    assert_true(
        DECODE(&replies[4], OPENED, OPEN_DELEGATE_NONE_EXT, WND4_RESOURCE, false, V4_PUTFH, 0));
    for (size_t i = 0; i < ARRAY_SIZE(replies); i++) {
        assert_int_equal(reply_next(&replies[i], V4_OPEN)->opened.is_delegated, i < 2);
        assert_non_null(reply_next(&replies[i], V4_PUTFH));
    }
}

static void a_stamp_is_given_only_if_the_change_led_to_the_attributes(void **state)
{
    const struct backend_attr after = {.mode = S_IFDIR, .change = 8}, uncounted = {.mode = S_IFDIR};
    struct backend_stamp stamp =
        stamp_before(&(struct nfs4_change){.before = 5, .after = 8}, &after);

    (void)state;
    assert_true(stamp.known);
    assert_int_equal(stamp.change, 5);
    assert_false(stamp_before(&(struct nfs4_change){5, 7, false}, &after).known);
    assert_false(stamp_before(&(struct nfs4_change){0, 8, false}, &after).known);
    assert_false(stamp_before(&(struct nfs4_change){5, 0, false}, &uncounted).known);
}

static void a_stamp_is_atomic_only_by_the_servers_word_and_with_a_real_counter(void **state)
{
    static const uint64_t counters[] = {8, (UINT64_C(7) << 32) + 9, 7000000009};

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(counters); i++) {
        const struct backend_attr after = {.mode = S_IFDIR, .change = counters[i], .ctime = {7, 9}};

        assert_int_equal(
            stamp_before(&(struct nfs4_change){5, counters[i], true}, &after).is_atomic, i == 0);
        assert_false(stamp_before(&(struct nfs4_change){5, counters[i], false}, &after).is_atomic);
    }
}

static void ignore_answer(void *context)
{
    (void)context;
}

static void no_odd_owner_becomes_root(void **state)
{
    static const struct rpc_bytes odd[] = {
        {"", 0}, {"4294967296", 10}, {"-0", 2}, {"0\0", 2}, {"root\0x", 6}, {"@", 1}, {"0 ", 2}};
    struct loop *loop = loop_new();
    struct nfs4_owners *owners = owners_new(loop, ignore_answer, NULL);
    uint32_t id;

    (void)state;
    for (size_t i = 0; i < ARRAY_SIZE(odd); i++) {
        while (!owners_find_id(owners, OWNER_USER, odd[i], &id))
            loop_run_once(loop, LOOP_FOREVER);
        assert_int_equal(id, ID_NOBODY);
    }
    /* A name is never looked up on the caller's thread. */
    assert_false(owners_find_id(owners, OWNER_USER, (struct rpc_bytes){"root", 4}, &id));
    while (!owners_find_id(owners, OWNER_USER, (struct rpc_bytes){"root", 4}, &id))
        loop_run_once(loop, LOOP_FOREVER);
    assert_int_equal(id, 0);
    owners_free(owners);
    loop_free(loop);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(attributes_are_read_in_order_and_only_if_whole),
        cmocka_unit_test(impossible_attributes_are_refused),
        cmocka_unit_test(a_reply_must_end_at_its_first_failure),
        cmocka_unit_test(what_follows_any_kind_of_delegation_is_found),
        cmocka_unit_test(a_stamp_is_given_only_if_the_change_led_to_the_attributes),
        cmocka_unit_test(a_stamp_is_atomic_only_by_the_servers_word_and_with_a_real_counter),
        cmocka_unit_test(no_odd_owner_becomes_root),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* On a modelled link, in simulated time: a stream fills it, and leaves only a short queue. */
#include "rig.h"

#define STEP (128 * KIB)

struct link {
    uint64_t bytes_per_second, round_trip;
    uint64_t free_at;
    uint64_t settled_at, longest_queue; /* the latter from the former on */
};

static void schedule_calls(struct rig *rig, struct link *link)
{
    uint64_t now = loop_now(rig->loop);

    list_for_each (call, &rig->calls, struct remote_call, link) {
        if (call->due != 0)
            continue;
        link->free_at =
            max_u64(link->free_at, now) + call->op->size * SECOND / link->bytes_per_second;
        call->due = link->free_at + link->round_trip;
        if (now >= link->settled_at)
            link->longest_queue = max_u64(link->longest_queue, link->free_at - now);
    }
}

static void cross(struct rig *rig, struct link *link, struct core_request *request)
{
    while (!request->done) {
        struct remote_call *call = oldest_call(rig, OP_KIND_COUNT);
        schedule_calls(rig, link);
        assert_non_null(call);
        pass_time(rig, call->due - min_u64(call->due, loop_now(rig->loop)));
        deliver(rig, call);
    }
    schedule_calls(rig, link);
    assert_int_equal(request->op.error, 0);
    request_free(request);
}

static void transfer(struct rig *rig, struct link *link, enum backend_op_kind kind, uint64_t size)
{
    static const char zeros[STEP];

    rig_configure(rig, (struct buffer_config){0});
    rig->keeps_no_data = true;
    rig->cached.size = kind == OP_READ ? size : 0;
    struct user_file file = open_as(rig, 1, O_RDWR);
    for (uint64_t at = 0; at < size; at += STEP)
        cross(rig, link,
              start(rig, &file, kind == OP_READ ? read_op(at, STEP) : write_op(at, zeros, STEP)));
    cross(rig, link, start(rig, &file, (struct backend_op){.kind = OP_CLOSE}));
}

static void stream(struct rig *rig, enum backend_op_kind kind, unsigned megabits,
                   unsigned milliseconds)
{
    uint64_t began = loop_now(rig->loop);
    struct link link = {.bytes_per_second = megabits * UINT64_C(125000),
                        .round_trip = milliseconds * MILLISECOND,
                        .settled_at = began + SECOND / 2};
    /* Long enough for the least latency to be measured again, twice. */
    const uint64_t size = 12 * link.bytes_per_second / STEP * STEP;

    transfer(rig, &link, kind, size);

    uint64_t ideal = size * SECOND / link.bytes_per_second;
    assert_in_range(100 * ideal / (loop_now(rig->loop) - began), 93, 100);
    assert_in_range(link.longest_queue, 0, 2 * link.round_trip);
}

static void streams_fit_their_links(void **state)
{
    const unsigned links[][2] = {{100, 10}, {400, 10}, {400, 50}};

    for (size_t i = 0; i < ARRAY_SIZE(links); i++) {
        stream(*state, OP_WRITE, links[i][0], links[i][1]);
        stream(*state, OP_READ, links[i][0], links[i][1]);
    }
}

static void a_fast_link_soon_gets_large_calls(void **state)
{
    struct rig *rig = *state;
    struct link link = {.bytes_per_second = 1000 * MIB, .round_trip = 10 * MILLISECOND};

    transfer(rig, &link, OP_WRITE, 32 * MIB);
    assert_in_range(rig->counts[OP_WRITE], 32, 80);
    transfer(rig, &link, OP_READ, 32 * MIB);
    assert_in_range(rig->counts[OP_READ], 32, 80);
}

int run_link_tests(void)
{
    const struct CMUnitTest tests[] = {RIG_TEST(streams_fit_their_links),
                                       RIG_TEST(a_fast_link_soon_gets_large_calls)};

    return cmocka_run_group_tests_name("link", tests, NULL, NULL);
}

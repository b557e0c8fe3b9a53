/* How many removals are kept in flight: enough to keep the server busy, and few more. */
#include "suite.h"

#define FILES 8000
#define SERVICE_TIME (100 * MICROSECOND)
/* This many in flight keep the server busy. */
#define ENOUGH (ROUND_TRIP / SERVICE_TIME)
/*
 * The window tries half as many again, until removals take a quarter and `queueing` longer. A
 * round's mean still holds calls from the smaller window before it, which allows a fifth more.
 */
#define PEAK(queueing) ((ROUND_TRIP * 5 / 4 + (queueing)) / SERVICE_TIME * 6 / 5 * 3 / 2)

static uint64_t server_free_at;

/* The server does one removal at a time. */
static void queue_removals(struct rpc *rpc)
{
    uint64_t arrival = loop_now(test_loop) + rpc->call_delay;

    if (rpc->op->kind != OP_UNLINK)
        return;
    server_free_at = max_u64(server_free_at, arrival) + SERVICE_TIME;
    rpc->call_delay += server_free_at - arrival;
}

/* The largest window once a bulk delete has found its pace. */
static uint64_t settled_window(void (*plan)(struct rpc *rpc), bool has_neighbour)
{
    uint64_t largest = 0;

    mount_with_files(NULL, NULL, FILES);
    remote_write("other", "data");
    server_free_at = 0;
    server.plan = plan;

    struct core_job *rm = job_start(alice(), run_rm_all, "d");
    while (!rm->ended.happened) {
        if (has_neighbour)
            assert_reads("other", "data");
        pass_time(ROUND_TRIP);
        if (stats()->removals > FILES / 2)
            largest = max_u64(largest, stats()->delete_window);
    }
    assert_ok(job_wait(rm));
    return largest;
}

static void it_grows_to_the_limit_while_nothing_queues(void)
{
    assert_int_equal(settled_window(NULL, false), core_default_config().max_inflight);
}

static void it_stays_near_what_the_server_needs_while_the_mount_is_in_use(void)
{
    assert_in_range(settled_window(queue_removals, true), ENOUGH, PEAK(2 * MILLISECOND));
}

static void it_lets_more_queue_while_nothing_else_uses_the_mount(void)
{
    assert_in_range(settled_window(queue_removals, false), PEAK(2 * MILLISECOND) + 1,
                    PEAK(40 * MILLISECOND));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(it_grows_to_the_limit_while_nothing_queues),
        TEST(it_stays_near_what_the_server_needs_while_the_mount_is_in_use),
        TEST(it_lets_more_queue_while_nothing_else_uses_the_mount),
    };

    return run_suite(tests, ARRAY_SIZE(tests), argc, argv);
}

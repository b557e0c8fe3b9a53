/*
 * Owns the size of the window: how many early changes may be in flight. It never exceeds
 * max_inflight.
 *
 * It grows while changes take little longer than one alone does, and shrinks when they queue, so
 * that they do not slow down whatever shares the link or the server. While nothing else uses the
 * mount they may queue for longer, which lets a server that is short of CPU batch them.
 *
 * It also owns the lag between a directory's last removal and an RMDIR that does not wait for the
 * reply. A server runs calls side by side, so one that comes right behind often overtakes. The lag
 * grows with each refusal and shrinks slowly otherwise, so that about one in sixteen is refused.
 */
#include "window.h"

#define WINDOW_LEAST 32
#define WINDOW_FIRST 64
#define QUEUEING_ALLOWED (2 * MILLISECOND)
#define QUEUEING_ALONE_LEAST (10 * MILLISECOND)
#define QUEUEING_ALONE_MOST (40 * MILLISECOND)
#define ALONE_AFTER (100 * MILLISECOND)
#define QUIET_TIME (500 * MILLISECOND)
#define LAG_STEP (250 * MICROSECOND)
#define LAG_MOST SECOND
#define CALLS_PER_READ_AHEAD 2 /* the listing or the contents, and the reader's rights */

struct core_window {
    uint64_t last_progress;

    unsigned size;
    bool was_full, has_queued;
    uint64_t least_latency;
    bool is_outdated; /* `least_latency` is from before a pause */
    uint64_t round_count, round_latency;
    uint64_t rmdir_lag;

    uint64_t second_began, in_this_second, in_last_second;
};

static void set_window(struct core *core, uint64_t size)
{
    size = min_u64(max_u64(size, WINDOW_LEAST), core->config.max_inflight);
    core->stats.delete_window = core->window->size = size;
}

void window_init(struct core *core)
{
    core->window = xzalloc(sizeof(*core->window));
    core->window->rmdir_lag = LAG_STEP;
    set_window(core, WINDOW_FIRST);
}

void window_fit_limit(struct core *core)
{
    set_window(core, core->window->size);
}

uint64_t window_rate(struct core *core)
{
    struct core_window *window = core->window;
    uint64_t seconds = (core_tick(core) - window->second_began) / SECOND;

    if (seconds > 0) {
        window->in_last_second = seconds == 1 ? window->in_this_second : 0;
        window->in_this_second = 0;
        window->second_began += seconds * SECOND;
    }
    return window->in_last_second;
}

void window_count_removal(const struct core_call *call)
{
    struct core *core = call->core;
    struct core_window *window = core->window;
    uint64_t latency = core_tick(core) - call->sent;

    /* After a pause, the link and the server may be different ones. */
    window->is_outdated |= window_rate(core) + window->in_this_second == 0;
    if (!call->is_from_memory && (window->is_outdated || latency < window->least_latency)) {
        window->least_latency = latency;
        window->is_outdated = false;
    }
    window->in_this_second++;
    core->stats.removals++;
}

static uint64_t queueing_allowed(struct core *core, uint64_t latency)
{
    if (core_tick(core) <= core->last_awaited_call + ALONE_AFTER + 2 * latency)
        return QUEUEING_ALLOWED;
    return min_u64(QUEUEING_ALONE_LEAST + 3 * core->window->least_latency, QUEUEING_ALONE_MOST);
}

void window_adapt(struct core *core, uint64_t latency)
{
    struct core_window *window = core->window;

    /* Until the first sign of a queue it grows with each reply, and so doubles each round trip. */
    if (latency > window->least_latency * 5 / 4 + QUEUEING_ALLOWED)
        window->has_queued = true;
    if (!window->has_queued) {
        set_window(core, window->size + window->was_full);
        return;
    }

    window->round_latency += latency;
    if (++window->round_count < window->size)
        return;

    uint64_t mean = window->round_latency / window->round_count;
    uint64_t target = window->least_latency * 5 / 4 + queueing_allowed(core, mean);
    if (mean > target * 5 / 4) {
        /* If the smallest window is this slow, the delay is not of our making. */
        if (window->size <= WINDOW_LEAST)
            window->least_latency += (mean - window->least_latency) / 8;
        set_window(core, window->size * 7 / 8);
    } else if (mean <= target && window->was_full) {
        set_window(core, window->size * 3 / 2);
    }
    window->was_full = false;
    window->round_count = window->round_latency = 0;
}

uint64_t window_rmdir_lag(const struct core *core)
{
    return core->window->rmdir_lag;
}

void window_adapt_lag(struct core *core, bool came_too_soon)
{
    uint64_t *lag = &core->window->rmdir_lag;

    *lag = came_too_soon ? min_u64(*lag + *lag / 4 + LAG_STEP, LAG_MOST) : *lag - *lag / 32;
}

void window_note_progress(struct core *core)
{
    core->window->last_progress = core_tick(core);
}

bool window_may_read_ahead(const struct core *core)
{
    uint64_t ahead = core->dirs_being_read_ahead + core->peeks_in_flight;

    return CALLS_PER_READ_AHEAD * ahead + core->stats.backlog < core->config.max_inflight;
}

enum core_room window_room(struct core *core)
{
    struct core_window *window = core->window;
    struct backend_status status = {0};
    uint64_t count = core->stats.backlog;
    bool is_braked =
        count + core->dirs_being_read_ahead + core->peeks_in_flight >= core->config.max_inflight;

    core->backend->status(core->backend, &status);
    if (count == 0)
        return status.reachable && !is_braked ? ROOM_NOW : ROOM_NEVER;
    bool is_quiet = !status.reachable || core_tick(core) > window->last_progress + QUIET_TIME +
                                                               4 * window->least_latency;
    window->was_full = window->was_full || count >= window->size;
    return is_quiet || is_braked || count >= window->size ? ROOM_LATER : ROOM_NOW;
}

/*
 * The window is the best recent rate times a little more than the least recent latency. While the
 * link has room, that surplus raises the rate and with it the window. Once the link is full, the
 * surplus is all the queue that there is. Until that first happens, the surplus is doubled.
 */
#include "window.h"

#define WINDOW_MIN ((uint64_t)192 * 1024)
#define WINDOW_MAX ((uint64_t)16 * 1024 * 1024)
#define PIECE_MIN ((uint64_t)32 * 1024)
#define PIECE_MAX ((uint64_t)1024 * 1024)
/* On a fast network, what has to be covered is the scheduling at both ends. */
#define SURPLUS_MIN (5 * MILLISECOND)
#define BASE_LIFETIME (5 * SECOND)
#define RATE_PERIOD SECOND

static uint64_t best_rate(const struct buffer_window *window)
{
    return max_u64(window->rates[0], window->rates[1]);
}

static uint64_t surplus(const struct buffer_window *window)
{
    return max_u64(window->base_latency / 2, SURPLUS_MIN);
}

uint64_t window_size(const struct buffer_window *window)
{
    uint64_t span = window->base_latency + (window->has_met_queue ? 1 : 2) * surplus(window);
    double size = (double)best_rate(window) * (double)span / (double)SECOND;

    return size > (double)WINDOW_MAX ? WINDOW_MAX : max_u64((uint64_t)size, WINDOW_MIN);
}

size_t window_piece(const struct buffer_window *window, size_t max)
{
    return min_u64(max_u64(window_size(window) / WINDOW_PIECES / PIECE_MIN, 1) * PIECE_MIN, max);
}

static bool has_room(const struct buffer_window *window, uint64_t in_flight)
{
    return in_flight + window_piece(window, PIECE_MAX) <= window_size(window);
}

static bool base_is_old(const struct buffer_window *window, uint64_t now)
{
    return now - window->base_taken > BASE_LIFETIME;
}

/* Measured behind our own queue, the latency would creep up, so the link is first left to drain. */
bool window_is_open(const struct buffer_window *window, uint64_t now)
{
    return window->in_flight == 0 ||
           (has_room(window, window->in_flight) && !base_is_old(window, now));
}

void window_send(struct buffer_window *window, struct buffer_transfer *transfer, size_t size,
                 uint64_t now)
{
    *transfer = (struct buffer_transfer){
        .size = size,
        .sent = now,
        .delivered_before = window->delivered,
        .filled_window = !has_room(window, window->in_flight + size),
        /* Transfers that ignore the window may keep it from ever draining. */
        .measures_base = base_is_old(window, now) &&
                         (window->in_flight == 0 || now - window->base_taken > 2 * BASE_LIFETIME),
    };
    if (transfer->measures_base)
        window->base_taken = now;
    window->in_flight += size;
}

void window_receive(struct buffer_window *window, const struct buffer_transfer *transfer,
                    size_t count, uint64_t now)
{
    uint64_t latency = max_u64(now - transfer->sent, MICROSECOND);

    window->in_flight -= transfer->size;
    window->delivered += count;
    if (count == 0)
        return;
    if (transfer->measures_base || window->base_latency == 0 || latency < window->base_latency)
        window->base_latency = latency;
    window->has_met_queue |= latency > window->base_latency + surplus(window);

    /* A low rate says something about the link only if there was enough to send. */
    if (transfer->filled_window && now - window->rates_turned > RATE_PERIOD) {
        window->rates[1] = window->rates[0];
        window->rates[0] = 0;
        window->rates_turned = now;
    }
    double bytes = (double)(window->delivered - transfer->delivered_before);
    window->rates[0] = max_u64(window->rates[0], (uint64_t)(bytes * SECOND / (double)latency));
}

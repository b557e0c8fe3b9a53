/*
 * How many bytes to keep in flight in one direction: enough to fill the link, and so few more that
 * other calls on that link find hardly any queue.
 */
#pragma once

#include "briskfs/util.h"

#define WINDOW_PIECES 4

/* A zeroed window is ready for use. */
struct buffer_window {
    uint64_t in_flight, delivered;
    uint64_t base_latency, base_taken; /* the quickest recent transfer, and since when */
    uint64_t rates[2], rates_turned;   /* bytes a second: this period's best, and the last one's */
    bool has_met_queue;
};

struct buffer_transfer {
    uint64_t size, sent, delivered_before;
    bool filled_window, measures_base;
};

uint64_t window_size(const struct buffer_window *window);
/* A size for one transfer, so that several fit. */
size_t window_piece(const struct buffer_window *window, size_t max);
bool window_is_open(const struct buffer_window *window, uint64_t now);
void window_send(struct buffer_window *window, struct buffer_transfer *transfer, size_t size,
                 uint64_t now);
/* `count` is how many bytes arrived: 0 after an error. */
void window_receive(struct buffer_window *window, const struct buffer_transfer *transfer,
                    size_t count, uint64_t now);

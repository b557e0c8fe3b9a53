/*
 * The event loop of the thread that owns the namespace. Only loop_post() may be called from
 * another thread. Watches, timers and tasks are embedded in their owners and start out zeroed,
 * with only the callback set. A callback may stop or free any of them, its own included.
 */
#pragma once

#include "briskfs/list.h"

struct loop;

struct loop_watch {
    void (*ready)(struct loop_watch *watch, uint32_t events); /* EPOLLIN and so on */
    int fd;
    uint32_t events;
    bool active;
};

struct loop_timer {
    void (*expired)(struct loop_timer *timer);
    uint64_t due;
    size_t place; /* in the heap, from 1; 0 when stopped */
};

struct loop_task {
    void (*run)(struct loop_task *task);
    struct list link;
};

#define LOOP_FOREVER UINT64_MAX

/* NULL, with errno set, when there are no descriptors left. */
struct loop *loop_new(void);
/* For tests: it has no descriptors, and its clocks move only in loop_run_once(). */
struct loop *loop_new_simulated(void);
void loop_free(struct loop *loop);

/* Monotonic, never 0, and it goes on during suspend. */
uint64_t loop_now(const struct loop *loop);
/* Since the epoch. */
int64_t loop_wall_clock(const struct loop *loop);

/* Starts a level-triggered watch, or changes its events. Stop it before closing the descriptor. */
int loop_watch(struct loop *loop, struct loop_watch *watch, int fd, uint32_t events);
void loop_unwatch(struct loop *loop, struct loop_watch *watch);

/* Starts or restarts a timer. */
void loop_start_timer(struct loop *loop, struct loop_timer *timer, uint64_t delay);
void loop_stop_timer(struct loop *loop, struct loop_timer *timer);

static inline bool timer_is_running(const struct loop_timer *timer)
{
    return timer->place != 0;
}

/* Runs the task once, before the loop next waits. list_remove() on its link takes it back. */
void loop_defer(struct loop *loop, struct loop_task *task);
/* The same from any thread. The task must not be queued already, and cannot be taken back. */
void loop_post(struct loop *loop, struct loop_task *task);

/* Polls instead of sleeping for this long, because waking a thread costs more than a request. */
void loop_stay_awake(struct loop *loop, uint64_t duration);
/* Ends that early. */
void loop_allow_sleep(struct loop *loop);

/*
 * Waits at most `limit` for something to do, and does it. A simulated loop runs its tasks if it
 * has any, and otherwise moves its clocks to the next timer or by `limit`, whichever is less.
 */
void loop_run_once(struct loop *loop, uint64_t limit);

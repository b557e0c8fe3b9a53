/* One piece of work that may block for ever, on a thread of its own. */
#pragma once

#include "briskfs/loop.h"

#include <pthread.h>
#include <stdatomic.h>

/* Embedded in what holds the work's input and results. It starts out with only the callbacks set.
 */
struct offload {
    /* On the thread. If none can be started it never runs, so its results start out as a failure.
     */
    void (*work)(struct offload *offload);
    /* On the loop, unless it is abandoned. Never from inside offload_start(). */
    void (*done)(struct offload *offload);
    /* Last, on either. */
    void (*free)(struct offload *offload);

    struct loop *loop;
    struct loop_watch watch;
    struct loop_task failed_to_start;
    pthread_t thread;
    atomic_bool one_has_left;
};

void offload_start(struct loop *loop, struct offload *offload);
/* Before `done`. The work may go on for as long as the process does. */
void offload_abandon(struct offload *offload);

/* Wait queues: how news reaches a layer above without a call to it. A queue is a plain list. */
#pragma once

#include "cache/state.h"

struct core_waiter {
    struct list link;
    void (*woken)(struct core_waiter *waiter);
};

void waiters_init(struct core *core);
/* Whoever owns `queue` must keep it alive, and wake it. list_remove() takes the waiter back. */
void waiter_park(struct core_waiter *waiter, struct list *queue);
void waiters_wake(struct core *core, struct list *queue);

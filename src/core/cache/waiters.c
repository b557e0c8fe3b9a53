/*
 * Owns the list of waiters that have been woken. A waiter is on one queue at most. It runs from the
 * loop, never from inside waiters_wake(), so the waker may be in the middle of a change.
 */
#include "waiters.h"

static void run_woken(struct loop_task *task)
{
    struct core *core = container_of(task, struct core, run_woken);

    for (struct list *link; (link = list_pop(&core->woken));) {
        struct core_waiter *waiter = container_of(link, struct core_waiter, link);
        waiter->woken(waiter);
    }
}

void waiters_init(struct core *core)
{
    list_init(&core->woken);
    core->run_woken.run = run_woken;
}

void waiter_park(struct core_waiter *waiter, struct list *queue)
{
    list_remove(&waiter->link);
    list_append(queue, &waiter->link);
}

void waiters_wake(struct core *core, struct list *queue)
{
    if (list_is_empty(queue))
        return;
    list_splice(&core->woken, queue);
    loop_defer(core->loop, &core->run_woken);
}

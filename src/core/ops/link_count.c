/* For a remover that makes no further request. */
#include "link_count.h"

#define HOLD_TIME (200 * MILLISECOND)

struct hold {
    struct list link;
    struct core *core;
    struct node *node;
    pid_t thread;
    struct timer timer;
};

static void release(struct hold *hold)
{
    struct core *core = hold->core;

    list_remove(&hold->link);
    loop_stop_timer(core->loop, &hold->timer);
    if (--hold->node->removals == 0)
        waiters_wake(core, &core->early_waiters);
    node_unref(core, hold->node);
    free(hold);
}

static void expired(struct timer *timer)
{
    release(container_of(timer, struct hold, timer));
}

void link_count_hold(struct job *job, struct node *node)
{
    struct core *core = job->core;

    if (!node || node_is_dir(node) || (node->flags & NODE_GONE) || node_stand_in(node))
        return;
    struct hold *hold = xzalloc(sizeof(*hold));
    hold->core = core;
    hold->node = node_ref(node);
    hold->thread = job->request->thread;
    hold->timer.expired = expired;
    node->removals++;
    list_append(&core->link_count_holds, &hold->link);
    loop_start_timer(core->loop, &hold->timer, HOLD_TIME);
}

void link_count_release(struct core *core, pid_t thread)
{
    list_for_each (hold, &core->link_count_holds, struct hold, link)
        if (hold->thread == thread)
            release(hold);
}

void link_count_release_all(struct core *core)
{
    for (struct list *link; (link = list_pop(&core->link_count_holds));)
        release(container_of(link, struct hold, link));
}

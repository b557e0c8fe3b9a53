/*
 * Owns the notices that are on their way to the kernel. Each ends exactly once. A notice waits for
 * its directory's lock, so no request that may hold a lock in the kernel may wait for a notice.
 */
#include "notice.h"

#include "cache/waiters.h"

struct notice {
    struct list link;
    struct loop_task task;
    struct core *core;
    struct core_node *node;
    notice_heard *heard;
    uint64_t sent;
};

static void arrived(struct loop_task *task)
{
    struct notice *notice = container_of(task, struct notice, task);

    list_remove(&notice->link);
    list_remove(&task->link);
    waiters_wake(notice->core, &notice->core->notice_waiters);
    notice->heard(notice->core, notice->node, notice->sent);
    free(notice);
}

static struct loop_task *expect_arrival(struct core *core, struct core_node *node,
                                        notice_heard *heard)
{
    struct notice *notice = xmalloc(sizeof(*notice));

    *notice = (struct notice){
        .task.run = arrived,
        .core = core,
        .node = node_ref(node),
        .heard = heard,
        .sent = core_tick(core),
    };
    list_append(&core->notices, &notice->link);
    return &notice->task;
}

void notice_send(struct core *core, const struct core_node *dir, const char *name,
                 enum core_name_news news, struct core_node *node, notice_heard *heard)
{
    struct loop_task *arrival = expect_arrival(core, node, heard);

    if (!core->freeing)
        core->host->expire_name(core->host, dir->id, name, news, arrival);
}

void notice_drop_data(struct core *core, struct core_node *node, notice_heard *heard)
{
    struct loop_task *arrival = expect_arrival(core, node, heard);

    if (!core->freeing)
        core->host->drop_data(core->host, node->id, arrival);
}

bool notices_have_arrived(const struct core *core, uint64_t sent_before)
{
    return list_is_empty(&core->notices) ||
           container_of(core->notices.next, struct notice, link)->sent >= sent_before;
}

void notices_give_up(struct core *core)
{
    for (struct list *link; (link = list_pop(&core->notices));)
        arrived(&container_of(link, struct notice, link)->task);
}

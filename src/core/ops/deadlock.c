/*
 * It owns nothing. As in Linux, only waits of processes count: a lock of an open file can be
 * released by anybody who shares that file. Every waiter looks again at each try, and follows only
 * waits older than its own, so just one in a circle is refused: the one that came last.
 */
#include "deadlock.h"

#include "calls/holders.h"

#include <fcntl.h>

static bool waits_for_range(const struct core_job *job)
{
    const struct core_request *request = job->request;

    return request->kind == REQUEST_LOCK && request->wait && !request->lock.is_flock &&
           request->lock.type != F_UNLCK && !job->abandoned && !job->interrupted;
}

static bool waits_as_process(struct core_job *job)
{
    if (!job->waits_as_process)
        job->waits_as_process = job->request->requester->waits_as_process(job->request);
    return job->waits_as_process;
}

/* Adds the owner's waits to `reached`, each once. */
static void follow(const struct core_job *last, uint64_t owner, struct list *reached)
{
    list_for_each (job, &last->core->jobs, struct core_job, all_link)
        if (job->began < last->began && waits_for_range(job) && job->request->lock.owner == owner &&
            !list_is_linked(&job->search_link) && waits_as_process(job))
            list_append(reached, &job->search_link);
}

bool deadlock_is_closed_by(struct core_job *job)
{
    struct list reached;
    bool is_circle = false;

    if (!waits_for_range(job))
        return false;
    list_init(&reached);
    list_append(&reached, &job->search_link);
    for (struct list *link = reached.next; link != &reached && !is_circle; link = link->next) {
        const struct core_job *waiter = container_of(link, struct core_job, search_link);

        for_each_holder (holder, waiter->file->node) {
            if (!holders_conflict(holder, &waiter->request->lock))
                continue;
            is_circle |= holder->owner == job->request->lock.owner;
            follow(job, holder->owner, &reached);
        }
    }
    while (list_pop(&reached))
        continue;
    return is_circle && waits_as_process(job);
}

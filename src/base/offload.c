#include "briskfs/offload.h"

#include "briskfs/thread.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* The thread and the loop each leave once, and the second frees it. */
static void leave(struct offload *offload)
{
    if (!atomic_exchange(&offload->one_has_left, true))
        return;
    close(offload->watch.fd);
    offload->free(offload);
}

static void *run(void *argument)
{
    struct offload *offload = argument;

    offload->work(offload);
    eventfd_write(offload->watch.fd, 1);
    leave(offload);
    return NULL;
}

static void finished(struct loop_watch *watch, uint32_t events)
{
    struct offload *offload = container_of(watch, struct offload, watch);

    (void)events;
    loop_unwatch(offload->loop, watch);
    pthread_join(offload->thread, NULL);
    offload->done(offload);
    leave(offload);
}

static void fail(struct loop_task *task)
{
    struct offload *offload = container_of(task, struct offload, failed_to_start);

    offload->done(offload);
    offload->free(offload);
}

void offload_start(struct loop *loop, struct offload *offload)
{
    int fd = eventfd(0, EFD_CLOEXEC);

    offload->loop = loop;
    offload->watch.ready = finished;
    if (fd >= 0 && loop_watch(loop, &offload->watch, fd, EPOLLIN) == 0 &&
        thread_start(&offload->thread, run, offload) == 0)
        return;
    loop_unwatch(loop, &offload->watch);
    if (fd >= 0)
        close(fd);
    offload->failed_to_start.run = fail;
    loop_defer(loop, &offload->failed_to_start);
}

void offload_abandon(struct offload *offload)
{
    if (!offload->watch.active) {
        list_remove(&offload->failed_to_start.link);
        offload->free(offload);
        return;
    }
    loop_unwatch(offload->loop, &offload->watch);
    pthread_detach(offload->thread);
    leave(offload);
}

/* epoll, a heap of timers and two queues of tasks. Only `posted` is shared between threads. */
#include "briskfs/loop.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#define EVENT_BATCH 32
#define SIMULATED_EPOCH (1700000000 * (int64_t)SECOND)

struct loop {
    int epoll_fd; /* -1 when simulated */
    uint64_t simulated_now;
    uint64_t awake_until;

    struct epoll_event events[EVENT_BATCH];
    int event_count;

    struct loop_timer **heap; /* from index 1 */
    size_t timer_count, heap_capacity;

    struct list deferred;

    pthread_mutex_t posted_lock;
    struct list posted;
    bool sleeping; /* under the lock: a post must ring `wakeup` */
    atomic_bool has_posted;
    struct loop_watch wakeup;
};

struct loop *loop_new_simulated(void)
{
    struct loop *loop = xzalloc(sizeof(*loop));

    loop->epoll_fd = -1;
    loop->simulated_now = 1000 * SECOND;
    list_init(&loop->deferred);
    list_init(&loop->posted);
    pthread_mutex_init(&loop->posted_lock, NULL);
    return loop;
}

static void clear_wakeup(struct loop_watch *watch, uint32_t events)
{
    eventfd_t ignored;

    (void)events;
    eventfd_read(watch->fd, &ignored);
}

struct loop *loop_new(void)
{
    struct loop *loop = loop_new_simulated();
    int wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    loop->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    loop->wakeup.ready = clear_wakeup;
    if (wakeup_fd >= 0 && loop->epoll_fd >= 0 &&
        loop_watch(loop, &loop->wakeup, wakeup_fd, EPOLLIN) == 0)
        return loop;

    int error = errno;
    if (wakeup_fd >= 0)
        close(wakeup_fd);
    loop_free(loop);
    errno = error;
    return NULL;
}

void loop_free(struct loop *loop)
{
    if (!loop)
        return;
    if (loop->wakeup.active)
        close(loop->wakeup.fd);
    if (loop->epoll_fd >= 0)
        close(loop->epoll_fd);
    pthread_mutex_destroy(&loop->posted_lock);
    free(loop->heap);
    free(loop);
}

static int64_t read_clock(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec * (int64_t)SECOND + now.tv_nsec;
}

uint64_t loop_now(const struct loop *loop)
{
    /* The offset lets callers subtract a cache lifetime just after boot. */
    return loop->epoll_fd < 0 ? loop->simulated_now
                              : (uint64_t)read_clock(CLOCK_BOOTTIME) + 1000 * SECOND;
}

int64_t loop_wall_clock(const struct loop *loop)
{
    return loop->epoll_fd < 0 ? SIMULATED_EPOCH + (int64_t)loop->simulated_now
                              : read_clock(CLOCK_REALTIME);
}

int loop_watch(struct loop *loop, struct loop_watch *watch, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events, .data.ptr = watch};

    if (watch->active && watch->fd != fd)
        loop_unwatch(loop, watch);
    if (watch->active && watch->events == events)
        return 0;
    if (epoll_ctl(loop->epoll_fd, watch->active ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) < 0)
        return -errno;
    watch->fd = fd;
    watch->events = events;
    watch->active = true;
    return 0;
}

void loop_unwatch(struct loop *loop, struct loop_watch *watch)
{
    if (!watch->active)
        return;
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
    watch->active = false;
    for (int i = 0; i < loop->event_count; i++)
        if (loop->events[i].data.ptr == watch)
            loop->events[i].data.ptr = NULL;
}

static void put_timer(struct loop *loop, size_t place, struct loop_timer *timer)
{
    loop->heap[place] = timer;
    timer->place = place;
}

/* Fills the hole at `place` with `timer`, moving it up or down to where it belongs. */
static void settle_timer(struct loop *loop, size_t place, struct loop_timer *timer)
{
    for (; place > 1 && loop->heap[place / 2]->due > timer->due; place /= 2)
        put_timer(loop, place, loop->heap[place / 2]);
    for (size_t child; (child = 2 * place) <= loop->timer_count; place = child) {
        if (child < loop->timer_count && loop->heap[child + 1]->due < loop->heap[child]->due)
            child++;
        if (loop->heap[child]->due >= timer->due)
            break;
        put_timer(loop, place, loop->heap[child]);
    }
    put_timer(loop, place, timer);
}

void loop_stop_timer(struct loop *loop, struct loop_timer *timer)
{
    if (!timer_is_running(timer))
        return;
    struct loop_timer *last = loop->heap[loop->timer_count--];
    if (last != timer)
        settle_timer(loop, timer->place, last);
    timer->place = 0;
}

void loop_start_timer(struct loop *loop, struct loop_timer *timer, uint64_t delay)
{
    loop_stop_timer(loop, timer);
    if (loop->timer_count + 2 > loop->heap_capacity) {
        loop->heap_capacity = 2 * loop->heap_capacity + 16;
        loop->heap = xreallocarray(loop->heap, loop->heap_capacity, sizeof(*loop->heap));
    }
    timer->due = loop_now(loop) + delay;
    settle_timer(loop, ++loop->timer_count, timer);
}

void loop_defer(struct loop *loop, struct loop_task *task)
{
    if (!list_is_linked(&task->link))
        list_append(&loop->deferred, &task->link);
}

void loop_post(struct loop *loop, struct loop_task *task)
{
    pthread_mutex_lock(&loop->posted_lock);
    list_append(&loop->posted, &task->link);
    loop->has_posted = true;
    bool must_wake = loop->sleeping;
    loop->sleeping = false;
    pthread_mutex_unlock(&loop->posted_lock);
    if (must_wake)
        eventfd_write(loop->wakeup.fd, 1);
}

void loop_stay_awake(struct loop *loop, uint64_t duration)
{
    loop->awake_until = max_u64(loop->awake_until, loop_now(loop) + duration);
}

void loop_allow_sleep(struct loop *loop)
{
    loop->awake_until = 0;
}

static bool run_tasks(struct loop *loop)
{
    bool ran = false;

    if (loop->has_posted) {
        pthread_mutex_lock(&loop->posted_lock);
        list_splice(&loop->deferred, &loop->posted);
        loop->has_posted = false;
        pthread_mutex_unlock(&loop->posted_lock);
    }
    for (struct list *link; (link = list_pop(&loop->deferred)); ran = true) {
        struct loop_task *task = container_of(link, struct loop_task, link);
        task->run(task);
    }
    return ran;
}

static void run_timers(struct loop *loop)
{
    uint64_t now = loop_now(loop);

    while (loop->timer_count > 0 && loop->heap[1]->due <= now) {
        struct loop_timer *timer = loop->heap[1];
        loop_stop_timer(loop, timer);
        timer->expired(timer);
    }
}

/* Announces that the loop sleeps or has woken. It may not sleep on a posted task. */
static bool set_sleeping(struct loop *loop, bool sleeping)
{
    pthread_mutex_lock(&loop->posted_lock);
    sleeping = sleeping && list_is_empty(&loop->posted);
    loop->sleeping = sleeping;
    pthread_mutex_unlock(&loop->posted_lock);
    return sleeping;
}

static void run_watches(struct loop *loop, uint64_t wait)
{
    bool polling = wait > 0 && loop_now(loop) < loop->awake_until;
    bool sleeps = wait > 0 && !polling && set_sleeping(loop, true);
    int timeout = sleeps ? (int)min_u64((wait - 1) / MILLISECOND + 1, INT_MAX) : 0;
    int count = epoll_wait(loop->epoll_fd, loop->events, EVENT_BATCH, timeout);

    if (sleeps)
        set_sleeping(loop, false);
    /* The thread that is waited for may need this CPU. */
    if (polling && count == 0 && !loop->has_posted)
        sched_yield();
    loop->event_count = count;
    for (int i = 0; i < count; i++) {
        struct loop_watch *watch = loop->events[i].data.ptr;
        if (watch)
            watch->ready(watch, loop->events[i].events);
    }
    loop->event_count = 0;
}

void loop_run_once(struct loop *loop, uint64_t limit)
{
    uint64_t wait = run_tasks(loop) ? 0 : limit;

    if (loop->timer_count > 0) {
        uint64_t now = loop_now(loop), due = loop->heap[1]->due;
        wait = min_u64(wait, due > now ? due - now : 0);
    }
    if (loop->epoll_fd >= 0)
        run_watches(loop, wait);
    else if (wait != LOOP_FOREVER)
        loop->simulated_now += wait;
    run_timers(loop);
    run_tasks(loop);
}

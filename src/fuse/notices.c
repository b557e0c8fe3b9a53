/*
 * Tells the kernel what to drop from its caches. Such a write can wait for a directory's lock or a
 * page's, whose holder may be waiting for the loop, so threads send them. Each kind has its own
 * lane, and one that is stuck holds up no other. The threads see node ids, never nodes: an id that
 * has been forgotten or reused meanwhile costs at most a needless invalidation.
 *
 * An old kernel cannot expire a name, only drop it, which detaches what is mounted below and breaks
 * getcwd(3) there. So it is left a name that is merely in doubt and may be in such use.
 *
 * Threads that may wait for a caller are isolated (wire.h), so they can neither log nor post to
 * the loop. They ring `sent_fd` instead.
 */
#include "busy_names.h"
#include "internal.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define LANE_THREADS_MAX 4
#define QUEUE_LIMIT (1 << 18)
#define BATCH_MAX 1024
/* No entry has this name. An old kernel finds that out only once it has the directory's lock. */
#define NO_NAME "/"

struct queued_notice {
    struct list link;
    fuse_ino_t node, dir;
    struct loop_task *done;
    bool is_dir;
    char name[];
};

struct lane {
    struct frontend_notices *notices;
    void (*send)(struct frontend_notices *notices, struct list *batch);
    size_t batch_size, thread_limit;
    bool waits_for_callers;
    bool overflow_logged; /* the loop's */

    /* Under the lock. */
    pthread_t threads[LANE_THREADS_MAX];
    size_t thread_count;
    pthread_cond_t wakeup;
    struct list queue;
    size_t queued, idle_threads;
};

enum {
    LANE_DOUBTED_NAMES, /* only on an old kernel; feeds the next */
    LANE_NAMES,
    LANE_DATA,
    LANE_GIVE_BACK,
    LANE_DROPPED_NAMES, /* fed by the one before */
    LANE_COUNT
};

struct frontend_notices {
    struct frontend *frontend;
    pthread_mutex_t lock;
    struct lane lanes[LANE_COUNT];
    int sent_fd;
    struct loop_watch sent_watch;

    /* Under the lock. */
    bool stopping;
    size_t running_threads;
    struct list sent; /* those that somebody waits for */

    /* These belong to the thread that gives back. */
    bool cannot_prune;
    struct frontend_busy_names busy_names;
    uint64_t scan_good_until;
};

static bool enqueue(struct frontend_notices *notices, struct lane *lane,
                    const struct queued_notice *fields, const char *name);

static void send_names(struct frontend_notices *notices, struct list *batch)
{
    list_for_each (notice, batch, struct queued_notice, link)
        wire_expire_name(&notices->frontend->wire, notice->dir, notice->name);
}

/* Scans for each batch, since a mount may be as new as the request that led here. */
static void sift_doubted_names(struct frontend_notices *notices, struct list *batch)
{
    AUTO_FREE struct frontend_busy_names *busy = xmalloc(sizeof(*busy));
    bool is_known = busy_names_scan(busy, notices->frontend->proc_fd);

    list_for_each (notice, batch, struct queued_notice, link) {
        bool is_spared = !is_known || busy_names_contain(busy, notice->name);

        if (enqueue(notices, &notices->lanes[LANE_NAMES], notice,
                    is_spared ? NO_NAME : notice->name))
            notice->done = NULL;
    }
}

static void send_data(struct frontend_notices *notices, struct list *batch)
{
    list_for_each (notice, batch, struct queued_notice, link)
        wire_drop_data(&notices->frontend->wire, notice->node);
}

static bool prune(struct frontend_notices *notices, struct list *batch)
{
    uint64_t nodes[BATCH_MAX];
    size_t count = 0;

    list_for_each (notice, batch, struct queued_notice, link)
        nodes[count++] = notice->node;
    return wire_prune(&notices->frontend->wire, nodes, count) != -EINVAL;
}

/* Scanning /proc gets at most a tenth of the thread's time. */
static bool may_be_busy(struct frontend_notices *notices, const struct queued_notice *notice)
{
    const struct frontend *frontend = notices->frontend;
    uint64_t began = loop_now(frontend->loop);

    if (began >= notices->scan_good_until) {
        if (!busy_names_scan(&notices->busy_names, frontend->proc_fd))
            return notice->is_dir;
        notices->scan_good_until = began + 10 * (loop_now(frontend->loop) - began);
    }
    return busy_names_contain(&notices->busy_names, notice->name);
}

static void send_dropped_names(struct frontend_notices *notices, struct list *batch)
{
    list_for_each (notice, batch, struct queued_notice, link)
        wire_drop_name(&notices->frontend->wire, notice->dir, notice->name);
}

static void send_give_backs(struct frontend_notices *notices, struct list *batch)
{
    if (!notices->cannot_prune && prune(notices, batch))
        return;
    notices->cannot_prune = true;
    list_for_each (notice, batch, struct queued_notice, link)
        if (notice->name[0] && !may_be_busy(notices, notice))
            enqueue(notices, &notices->lanes[LANE_DROPPED_NAMES], notice, notice->name);
}

static void retire(struct frontend_notices *notices, struct list *batch)
{
    for (struct list *link; (link = list_pop(batch));) {
        struct queued_notice *notice = container_of(link, struct queued_notice, link);

        if (!notice->done) {
            free(notice);
            continue;
        }
        pthread_mutex_lock(&notices->lock);
        list_append(&notices->sent, link);
        pthread_mutex_unlock(&notices->lock);
        eventfd_write(notices->sent_fd, 1);
    }
}

static void wake_waiters(struct loop_watch *watch, uint32_t events)
{
    struct frontend_notices *notices = container_of(watch, struct frontend_notices, sent_watch);
    eventfd_t ignored;

    (void)events;
    eventfd_read(notices->sent_fd, &ignored);
    pthread_mutex_lock(&notices->lock);
    for (struct list *link; (link = list_pop(&notices->sent));) {
        struct queued_notice *notice = container_of(link, struct queued_notice, link);

        loop_defer(notices->frontend->loop, notice->done);
        free(notice);
    }
    pthread_mutex_unlock(&notices->lock);
}

/* Waits for work. False when it is time to end. */
static bool take_batch(struct lane *lane, struct list *batch)
{
    struct frontend_notices *notices = lane->notices;

    pthread_mutex_lock(&notices->lock);
    lane->idle_threads++;
    while (!lane->queued && !notices->stopping)
        pthread_cond_wait(&lane->wakeup, &notices->lock);
    lane->idle_threads--;

    bool goes_on = !notices->stopping;
    for (size_t taken = 0; goes_on && lane->queued && taken < lane->batch_size; taken++) {
        list_append(batch, list_pop(&lane->queue));
        lane->queued--;
    }
    if (!goes_on)
        notices->running_threads--;
    pthread_mutex_unlock(&notices->lock);
    return goes_on;
}

static void *run_lane(void *context)
{
    struct lane *lane = context;
    struct list batch;

    if (lane->waits_for_callers)
        wire_isolate_thread(&lane->notices->frontend->wire, lane->notices->sent_fd);
    list_init(&batch);
    while (take_batch(lane, &batch)) {
        lane->send(lane->notices, &batch);
        retire(lane->notices, &batch);
    }
    return NULL;
}

/* A notice that somebody waits for is never over the limit: the core bounds those. */
static bool enqueue(struct frontend_notices *notices, struct lane *lane,
                    const struct queued_notice *fields, const char *name)
{
    pthread_mutex_lock(&notices->lock);
    if (!notices->stopping && lane->queued >= lane->idle_threads &&
        lane->thread_count < lane->thread_limit &&
        pthread_create(&lane->threads[lane->thread_count], NULL, run_lane, lane) == 0) {
        lane->thread_count++;
        notices->running_threads++;
    }

    bool taken =
        !notices->stopping && lane->thread_count && (fields->done || lane->queued < QUEUE_LIMIT);
    if (taken) {
        size_t name_size = strlen(name) + 1;
        struct queued_notice *notice = xmalloc(sizeof(*notice) + name_size);

        *notice = *fields;
        memcpy(notice->name, name, name_size);
        list_append(&lane->queue, &notice->link);
        lane->queued++;
        pthread_cond_signal(&lane->wakeup);
    }
    pthread_mutex_unlock(&notices->lock);
    return taken;
}

static bool post(struct frontend *frontend, int lane_index, const struct queued_notice *fields,
                 const char *name)
{
    struct lane *lane = &frontend->notices->lanes[lane_index];

    if (!frontend->wire.ready || frontend->stopped)
        return false;
    if (enqueue(frontend->notices, lane, fields, name ? name : ""))
        return true;
    if (!lane->overflow_logged)
        log_warning("the kernel takes invalidations too slowly; some of what it has cached will "
                    "last until it expires");
    lane->overflow_logged = true;
    return false;
}

static struct frontend *frontend_of_host(struct core_host *host)
{
    return container_of(host, struct frontend, host);
}

static void expire_attr(struct core_host *host, uint64_t node)
{
    struct frontend *frontend = frontend_of_host(host);

    if (frontend->wire.ready)
        wire_expire_attr(&frontend->wire, node);
}

static void raise_size(struct core_host *host, uint64_t node, uint64_t size)
{
    wire_store_last_byte(&frontend_of_host(host)->wire, node, size);
}

static void expire_name(struct core_host *host, uint64_t dir, const char *name,
                        enum core_name_news news, struct loop_task *done)
{
    struct frontend *frontend = frontend_of_host(host);
    bool is_old = !frontend->wire.can_expire_names;
    int lane = is_old && news == NAME_IN_DOUBT ? LANE_DOUBTED_NAMES : LANE_NAMES;

    if (is_old && news == NAME_CHANGED_HERE)
        name = NO_NAME;
    if (!post(frontend, lane, &(struct queued_notice){.dir = dir, .done = done}, name) && done)
        loop_defer(frontend->loop, done);
}

static void drop_data(struct core_host *host, uint64_t node, struct loop_task *done)
{
    struct frontend *frontend = frontend_of_host(host);
    struct queued_notice fields = {.node = node, .done = done};

    if (post(frontend, LANE_DATA, &fields, NULL))
        return;
    /* The kernel then drops the pages itself, if it finds that the file has changed. */
    expire_attr(host, node);
    if (done)
        loop_defer(frontend->loop, done);
}

static void give_back(struct core_host *host, uint64_t dir, const char *name, uint64_t node,
                      bool is_dir)
{
    struct frontend *frontend = frontend_of_host(host);
    struct queued_notice fields = {
        .node = node,
        .dir = dir,
        .is_dir = is_dir,
    };

    post(frontend, LANE_GIVE_BACK, &fields, name);
}

struct frontend_notices *notices_new(struct frontend *frontend)
{
    static const struct lane kinds[LANE_COUNT] = {
        [LANE_DOUBTED_NAMES] = {.send = sift_doubted_names, BATCH_MAX, 1},
        [LANE_NAMES] = {.send = send_names, 1, LANE_THREADS_MAX, .waits_for_callers = true},
        [LANE_DATA] = {.send = send_data, 1, LANE_THREADS_MAX, .waits_for_callers = true},
        [LANE_GIVE_BACK] = {.send = send_give_backs, BATCH_MAX, 1},
        [LANE_DROPPED_NAMES] = {.send = send_dropped_names, 1, 2, .waits_for_callers = true},
    };
    struct frontend_notices *notices = xzalloc(sizeof(*notices));

    notices->frontend = frontend;
    notices->sent_fd = -1;
    notices->sent_watch.ready = wake_waiters;
    list_init(&notices->sent);
    pthread_mutex_init(&notices->lock, NULL);
    for (int i = 0; i < LANE_COUNT; i++) {
        struct lane *lane = &notices->lanes[i];

        *lane = kinds[i];
        lane->notices = notices;
        list_init(&lane->queue);
        pthread_cond_init(&lane->wakeup, NULL);
    }
    frontend->host.expire_attr = expire_attr;
    frontend->host.raise_size = raise_size;
    frontend->host.expire_name = expire_name;
    frontend->host.drop_data = drop_data;
    frontend->host.give_back = give_back;
    return notices;
}

int notices_start(struct frontend_notices *notices)
{
    notices->sent_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (notices->sent_fd < 0)
        return -errno;
    return loop_watch(notices->frontend->loop, &notices->sent_watch, notices->sent_fd, EPOLLIN);
}

bool notices_stop(struct frontend_notices *notices)
{
    pthread_mutex_lock(&notices->lock);
    notices->stopping = true;
    for (int i = 0; i < LANE_COUNT; i++)
        pthread_cond_broadcast(&notices->lanes[i].wakeup);
    bool ended = notices->running_threads == 0;
    pthread_mutex_unlock(&notices->lock);

    for (int i = 0; ended && i < LANE_COUNT; i++) {
        struct lane *lane = &notices->lanes[i];

        while (lane->thread_count)
            pthread_join(lane->threads[--lane->thread_count], NULL);
        retire(notices, &lane->queue);
    }
    return ended;
}

void notices_free(struct frontend_notices *notices)
{
    if (!notices)
        return;
    loop_unwatch(notices->frontend->loop, &notices->sent_watch);
    if (notices->sent_fd >= 0)
        close(notices->sent_fd);
    for (int i = 0; i < LANE_COUNT; i++)
        pthread_cond_destroy(&notices->lanes[i].wakeup);
    pthread_mutex_destroy(&notices->lock);
    free(notices);
}

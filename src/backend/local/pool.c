/*
 * Waking a thread costs more than most jobs, so one idle thread polls for a moment before it
 * sleeps, the loop polls for the answer, and background jobs get more threads only when slow.
 */
#include "pool.h"

#include "briskfs/thread.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#define POLL_TIME (100 * MICROSECOND)
#define REVIEW_INTERVAL (2 * MILLISECOND)
/* A thread that finishes fewer jobs than this between reviews is mostly waiting for a device. */
#define BRISK_JOBS_PER_REVIEW 8
/* A job that is still running this long after the pool was stopped counts as stuck. */
#define STOP_PATIENCE (500 * MILLISECOND)

struct local_thread {
    struct local_pool *pool;
    pthread_t id;
    pthread_cond_t wake;
    struct list sleep_link;
    struct local_job *job; /* the one that it is running */
    bool abandoned;
};

struct local_pool {
    struct loop *loop;
    struct local_pool_config config;

    /* The loop's own. */
    struct local_thread *threads;
    unsigned thread_count, outstanding;
    uint64_t last_progress;
    struct list ready;
    struct loop_task deliver_task;
    struct loop_watch doorbell; /* not loop_post(), which could not be taken back at the end */
    struct loop_timer review;
    bool has_stuck_threads;

    pthread_mutex_t lock;
    pthread_cond_t job_over; /* signalled only while stopping */
    struct list urgent, background, finished;
    struct list sleepers; /* the latest first, since its caches are warm */
    unsigned urgent_count;
    unsigned seekers; /* threads that will look at the queues before they sleep or work */
    unsigned background_running, background_allowed, background_finished;
    bool polling, stopping;
    atomic_uint submissions;
};

static struct local_job *take_job(struct local_pool *pool)
{
    struct list *link = list_pop(&pool->urgent);

    if (link)
        pool->urgent_count--;
    else if (pool->background_running < pool->background_allowed &&
             (link = list_pop(&pool->background)))
        pool->background_running++;
    return link ? container_of(link, struct local_job, link) : NULL;
}

static void poll_for_jobs(struct local_pool *pool)
{
    unsigned seen = pool->submissions;
    uint64_t deadline = loop_now(pool->loop) + POLL_TIME;

    pool->polling = true;
    pthread_mutex_unlock(&pool->lock);
    while (pool->submissions == seen && loop_now(pool->loop) < deadline)
        sched_yield();
    pthread_mutex_lock(&pool->lock);
    pool->polling = false;
}

static struct local_job *wait_for_job(struct local_thread *thread)
{
    struct local_pool *pool = thread->pool;
    bool polled = false;

    while (!pool->stopping) {
        struct local_job *job = take_job(pool);
        if (job)
            return job;
        if (!polled && !pool->polling) {
            poll_for_jobs(pool);
            polled = true;
            continue;
        }
        pool->seekers--;
        list_insert_after(&pool->sleepers, &thread->sleep_link);
        while (list_is_linked(&thread->sleep_link))
            pthread_cond_wait(&thread->wake, &pool->lock);
    }
    return NULL;
}

static void *work(void *argument)
{
    struct local_thread *thread = argument;
    struct local_pool *pool = thread->pool;
    struct local_worker *worker = pool->config.worker_new(pool->config.context);

    pthread_mutex_lock(&pool->lock);
    for (struct local_job *job; (job = wait_for_job(thread));) {
        pool->seekers--;
        thread->job = job;
        pthread_mutex_unlock(&pool->lock);
        job->run(job, worker);
        pthread_mutex_lock(&pool->lock);
        if (thread->abandoned)
            break;
        thread->job = NULL;
        if (pool->stopping)
            pthread_cond_signal(&pool->job_over);
        pool->seekers++;
        pool->background_running -= job->background;
        pool->background_finished += job->background;
        bool must_ring = list_is_empty(&pool->finished);
        list_append(&pool->finished, &job->link);
        if (must_ring) {
            pthread_mutex_unlock(&pool->lock);
            eventfd_write(pool->doorbell.fd, 1);
            pthread_mutex_lock(&pool->lock);
        }
    }
    pthread_mutex_unlock(&pool->lock);
    pool->config.worker_free(worker);
    return NULL;
}

/* Only the loop starts threads, so that each begins with the daemon's identity. */
static int start_thread(struct local_pool *pool)
{
    struct local_thread *thread = &pool->threads[pool->thread_count];

    thread->pool = pool;
    pthread_cond_init(&thread->wake, NULL);
    int error = thread_start(&thread->id, work, thread);
    if (error) {
        pthread_cond_destroy(&thread->wake);
        return -error;
    }
    pool->thread_count++;
    pool->seekers++;
    return 0;
}

static struct local_thread *rouse_sleeper(struct local_pool *pool)
{
    struct list *link = list_pop(&pool->sleepers);

    if (!link)
        return NULL;
    pool->seekers++;
    return container_of(link, struct local_thread, sleep_link);
}

/* Finds one more thread if the queues need it. Without one, jobs wait for those that there are. */
static void recruit_and_unlock(struct local_pool *pool)
{
    bool background_can_start =
        !list_is_empty(&pool->background) && pool->background_running < pool->background_allowed;
    struct local_thread *sleeper = NULL;

    if (pool->seekers < pool->urgent_count + background_can_start) {
        sleeper = rouse_sleeper(pool);
        if (!sleeper && pool->thread_count < pool->config.threads)
            start_thread(pool);
    }
    pthread_mutex_unlock(&pool->lock);
    if (sleeper)
        pthread_cond_signal(&sleeper->wake);
}

/* Quick jobs on many threads only fight over the same directory. Slow ones overlap well. */
static void review_background(struct loop_timer *timer)
{
    struct local_pool *pool = container_of(timer, struct local_pool, review);

    pthread_mutex_lock(&pool->lock);
    bool waiting = !list_is_empty(&pool->background);
    bool slow = pool->background_finished < BRISK_JOBS_PER_REVIEW * pool->background_allowed;
    if (waiting && slow)
        pool->background_allowed =
            min_u64(pool->background_allowed + 1, pool->config.background_threads);
    else if (pool->background_allowed > 1)
        pool->background_allowed--;
    bool saturated = pool->background_running == pool->config.background_threads;
    pool->background_finished = 0;
    recruit_and_unlock(pool);
    if (waiting)
        loop_start_timer(pool->loop, timer, saturated ? 50 * REVIEW_INTERVAL : REVIEW_INTERVAL);
}

static void count_job(struct local_pool *pool)
{
    if (pool->outstanding++ == 0)
        pool->last_progress = loop_now(pool->loop);
}

void pool_skip(struct local_pool *pool, struct local_job *job)
{
    count_job(pool);
    list_append(&pool->ready, &job->link);
    loop_defer(pool->loop, &pool->deliver_task);
}

void pool_submit(struct local_pool *pool, struct local_job *job)
{
    job->cancelled = pool->stopping;
    if (job->cancelled) {
        pool_skip(pool, job);
        return;
    }
    count_job(pool);
    if (!job->background)
        loop_stay_awake(pool->loop, POLL_TIME);
    else if (!timer_is_running(&pool->review))
        loop_start_timer(pool->loop, &pool->review, REVIEW_INTERVAL);

    pthread_mutex_lock(&pool->lock);
    list_append(job->background ? &pool->background : &pool->urgent, &job->link);
    pool->urgent_count += !job->background;
    pool->submissions++;
    recruit_and_unlock(pool);
}

bool pool_deliver(struct local_pool *pool)
{
    bool any = !list_is_empty(&pool->ready);

    for (struct list *link; (link = list_pop(&pool->ready));) {
        struct local_job *job = container_of(link, struct local_job, link);
        pool->outstanding--;
        job->finish(job);
    }
    return any;
}

static void run_deliver_task(struct loop_task *task)
{
    pool_deliver(container_of(task, struct local_pool, deliver_task));
}

static void answer_doorbell(struct loop_watch *watch, uint32_t events)
{
    struct local_pool *pool = container_of(watch, struct local_pool, doorbell);
    eventfd_t ignored;

    (void)events;
    eventfd_read(watch->fd, &ignored);
    pthread_mutex_lock(&pool->lock);
    list_splice(&pool->ready, &pool->finished);
    pthread_mutex_unlock(&pool->lock);
    pool->last_progress = loop_now(pool->loop);
    pool_deliver(pool);
}

uint64_t pool_silence(const struct local_pool *pool)
{
    return pool->outstanding > 0 ? loop_now(pool->loop) - pool->last_progress : 0;
}

static void init_monotonic(pthread_cond_t *condition)
{
    pthread_condattr_t settings;

    pthread_condattr_init(&settings);
    pthread_condattr_setclock(&settings, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &settings);
    pthread_condattr_destroy(&settings);
}

struct local_pool *pool_new(struct loop *loop, const struct local_pool_config *config)
{
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    if (fd < 0)
        return NULL;
    struct local_pool *pool = xzalloc(sizeof(*pool));
    pool->loop = loop;
    pool->config = *config;
    pool->threads = xzalloc(config->threads * sizeof(*pool->threads));
    pool->deliver_task.run = run_deliver_task;
    pool->doorbell = (struct loop_watch){.ready = answer_doorbell, .fd = fd};
    pool->review.expired = review_background;
    pool->background_allowed = 1;
    list_init(&pool->ready);
    list_init(&pool->urgent);
    list_init(&pool->background);
    list_init(&pool->finished);
    list_init(&pool->sleepers);
    pthread_mutex_init(&pool->lock, NULL);
    init_monotonic(&pool->job_over);

    /* One thread from the start, so that every job is sure to run. */
    int error = loop_watch(loop, &pool->doorbell, fd, EPOLLIN);
    pthread_mutex_lock(&pool->lock);
    if (error == 0)
        error = start_thread(pool);
    pthread_mutex_unlock(&pool->lock);
    if (error == 0)
        return pool;
    pool_free(pool);
    errno = -error;
    return NULL;
}

/* With the lock, which is let go while it waits. */
static void abandon_if_stuck(struct local_thread *thread, const struct timespec *deadline)
{
    struct local_pool *pool = thread->pool;

    while (thread->job && pthread_cond_timedwait(&pool->job_over, &pool->lock, deadline) == 0)
        continue;
    if (!thread->job || !thread->job->may_be_abandoned)
        return;
    thread->abandoned = thread->job->abandoned = pool->has_stuck_threads = true;
    list_append(&pool->ready, &thread->job->link);
}

static struct timespec monotonic_time_in(uint64_t delay)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    delay += now.tv_nsec;
    return (struct timespec){now.tv_sec + (time_t)(delay / SECOND), (long)(delay % SECOND)};
}

bool pool_stop(struct local_pool *pool)
{
    struct timespec deadline = monotonic_time_in(STOP_PATIENCE);

    pthread_mutex_lock(&pool->lock);
    pool->stopping = true;
    for (struct local_thread *sleeper; (sleeper = rouse_sleeper(pool));)
        pthread_cond_signal(&sleeper->wake);
    for (unsigned i = 0; i < pool->thread_count; i++)
        abandon_if_stuck(&pool->threads[i], &deadline);
    pthread_mutex_unlock(&pool->lock);
    for (unsigned i = 0; i < pool->thread_count; i++) {
        if (pool->threads[i].abandoned)
            thread_abandon(pool->threads[i].id);
        else
            pthread_join(pool->threads[i].id, NULL);
        pthread_cond_destroy(&pool->threads[i].wake);
    }
    list_splice(&pool->urgent, &pool->background);
    list_for_each (job, &pool->urgent, struct local_job, link)
        job->cancelled = true;
    list_splice(&pool->ready, &pool->finished);
    list_splice(&pool->ready, &pool->urgent);
    return !pool->has_stuck_threads;
}

void pool_free(struct local_pool *pool)
{
    if (!pool)
        return;
    loop_stop_timer(pool->loop, &pool->review);
    list_remove(&pool->deliver_task.link);
    loop_unwatch(pool->loop, &pool->doorbell);
    close(pool->doorbell.fd);
    if (pool->has_stuck_threads)
        return;
    pthread_cond_destroy(&pool->job_over);
    pthread_mutex_destroy(&pool->lock);
    free(pool->threads);
    free(pool);
}

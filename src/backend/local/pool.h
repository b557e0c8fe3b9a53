/*
 * Threads that run blocking jobs for the loop. They start on demand. Background jobs run only when
 * no other job waits, and never on all of a pool's threads. Call these on the loop's thread.
 */
#pragma once

#include "briskfs/loop.h"

struct local_pool;
struct local_worker;

struct local_job {
    void (*run)(struct local_job *job, struct local_worker *worker); /* on a thread of the pool */
    void (*finish)(struct local_job *job);                           /* then on the loop */
    bool background;
    bool may_be_abandoned; /* `run` uses nothing that `finish` would give back to its owner */
    bool cancelled;        /* it never ran */
    bool abandoned;        /* it is still running: `finish` must leave alone all that `run` uses */
    struct list link;
};

struct local_pool_config {
    unsigned threads, background_threads;
    void *context;
    struct local_worker *(*worker_new)(void *context);
    void (*worker_free)(struct local_worker *worker);
};

/* NULL, with errno set, when there are no descriptors or threads left. */
struct local_pool *pool_new(struct loop *loop, const struct local_pool_config *config);
void pool_submit(struct local_pool *pool, struct local_job *job);
/* Finishes a job that needs no thread, though not before returning. */
void pool_skip(struct local_pool *pool, struct local_job *job);
/* How long it has had jobs and finished none. */
uint64_t pool_silence(const struct local_pool *pool);
/*
 * Waits for the jobs that are running, but only a moment for those that may be abandoned. False if
 * it has abandoned any: their threads go on using `context`. From then on, jobs are cancelled.
 */
bool pool_stop(struct local_pool *pool);
/* Finishes the jobs that are over, and says whether there were any. */
bool pool_deliver(struct local_pool *pool);
/* It must have been stopped, and have nothing left to deliver. Stuck threads keep its memory. */
void pool_free(struct local_pool *pool);

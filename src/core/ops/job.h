/*
 * Each kind of request has a step function. It gives the answer, or WAIT once it has parked the
 * request or sent a call for it, and is then run again from the top. So a step checks its
 * conditions afresh each time, and whatever a request holds is given back when it finishes.
 */
#pragma once

#include "cache/listing.h"
#include "cache/waiters.h"
#include "calls/call.h"
#include "calls/change_log.h"
#include "calls/open_file.h"
#include "predict/stat_run.h"

#define WAIT 1
/* The reason for a call that does just what its request says. */
#define ASKED_FOR "only the backend can do that"

/* A request, while the core works on it. */
struct core_job {
    struct core *core;
    struct core_request *request;
    const char *kind_name;
    struct core_node *node, *other; /* what the request's ids stood for when it came */
    struct list all_link;
    struct core_waiter waiter;
    struct core_caller caller;
    struct core_call *call;       /* the latest, in flight or done */
    struct core_node *subject;    /* the file that a name led to */
    struct core_open_file *file;  /* the one in use, or being opened */
    struct core_stand_in *pinned; /* a stand-in, or their directory, that is being made */
    struct loop_timer timer;
    struct loop_task task;
    const char *needs_backend; /* LOOKUP: why the cache may not answer, or NULL */
    uint64_t began;
    union {             /* by kind */
        uint64_t since; /* OPENDIR, READDIR, REFRESH: how new what is known must be */
        struct {        /* LOCK */
            uint64_t retry_delay;
            struct list search_link; /* see deadlock.c */
            bool waits_as_process;
        };
        struct core_page_wait page_wait; /* LOOKUP, GETATTR, SETATTR, READLINK, UNLINK */
        struct {                         /* RMDIR */
            unsigned orphans_reaped;     /* when its sweep began */
            uint64_t lag_began;          /* when it last let removals go ahead of it, or 0 */
        };
    };
    unsigned phase, attempts, rounds, pending;
    int error;
    bool is_admitted, identified, abandoned, interrupted, committed, waited, holds_dirs,
        claims_subject, opens_subject, stats_dir;
    bool removed_before; /* its directory had lost its name when it came */
    bool is_second_try, recheck, tried_keeping, looked_up, swept, first_lock, dropped_data;
};

/* Whoever the request waits for must keep `queue` alive, and wake it. */
int job_park(struct core_job *job, struct list *queue);
/* These give 0 or WAIT. The second waits for the earlier removals of the caller and the opener. */
int job_wait_at(struct core_job *job, const struct core_barrier *barrier);
int job_wait_for_user(struct core_job *job);
/* The same for their creations. A change that waits for its call leaves that to the gate. */
int job_wait_for_creations(struct core_job *job);
/* For those of the file's own names, early or not. */
int job_wait_for_removals(struct core_job *job, struct core_node *node);
int job_sleep(struct core_job *job, uint64_t duration);
/* Waits until the kernel has dropped what it caches of the node. */
int job_drop_data(struct core_job *job, struct core_node *node);

const struct core_caller *job_caller(struct core_job *job);
/* NULL for a caller that cannot be named. Valid until another caller's is asked for. */
struct core_process *job_process(struct core_job *job);
/* A call as the request's caller. */
struct core_call *job_new_call(struct core_job *job, enum backend_op_kind kind,
                               struct core_node *target, const char *name);
/* Sends it as the request's latest call. The step runs again once all of its calls are done. */
int job_send(struct core_job *job, struct core_call *call, const char *why);
/* The same, for a call whose `done` does all that is needed. */
int job_send_aside(struct core_job *job, struct core_call *call, const char *why);
/* The operation of the latest call, if it is of this kind. */
struct backend_op *job_result(struct core_job *job, enum backend_op_kind kind);
void job_drop_call(struct core_job *job);

void job_set_subject(struct core_job *job, struct core_node *node);
/* The subject counts as open until it is replaced, or the job ends. */
void job_begin_open(struct core_job *job);
/* Answers with this node, and counts a lookup. `entry` is the request's name, if it is cached. */
int job_found(struct core_job *job, struct core_node *node, struct core_entry *entry);

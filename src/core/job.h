/*
 * Each kind of request has a step function. It gives the answer, or WAIT once it has parked the
 * request or sent a call for it, and is then run again from the top. So a step checks its
 * conditions afresh each time, and whatever a request holds is given back when it finishes.
 */
#pragma once

#include "call.h"
#include "stale.h"

#define WAIT 1

/* A request, while the core works on it. */
struct job {
    struct core *core;
    struct request *request;
    struct node *node, *other; /* what the request's ids stood for when it came */
    struct list queue_link, all_link;
    struct caller caller;
    struct call *call;       /* the latest, in flight or done */
    struct node *subject;    /* the file that a name led to */
    struct open_file *file;  /* the one in use, or being opened */
    struct stand_in *pinned; /* a stand-in, or their directory, that is being made */
    struct timer timer;
    struct task task;
    uint64_t began;
    union {                      /* by kind */
        uint64_t since;          /* OPENDIR, READDIR: how new what is known must be */
        uint64_t retry_delay;    /* LOCK */
        uint32_t names_listed;   /* LOOKUP: when it began to wait for a page */
        unsigned orphans_reaped; /* RMDIR: when its sweep began */
    };
    unsigned phase, attempts, pending;
    int error;
    bool identified, abandoned, interrupted, committed, waited, holds_dirs, claims_subject,
        opens_subject;
    bool looked_up, tried_page, swept, first_lock, wrote_mapping;
};

/* Whoever the request waits for must keep `queue` alive, and wake it. */
int job_park(struct job *job, struct list *queue);
void jobs_wake(struct core *core, struct list *queue);
int job_sleep(struct job *job, uint64_t duration);
/* Waits until the kernel has dropped what it caches of the node. */
int job_drop_data(struct job *job, struct node *node);

const struct caller *job_caller(struct job *job);
/* A call as the request's caller. */
struct call *job_new_call(struct job *job, enum op_kind kind, struct node *target,
                          const char *name);
/* Sends it as the request's latest call. The step runs again once all of its calls are done. */
int job_send(struct job *job, struct call *call);
/* The same, for a call whose `done` does all that is needed. */
int job_send_aside(struct job *job, struct call *call);
/* The operation of the latest call, if it is of this kind. */
struct op *job_result(struct job *job, enum op_kind kind);
void job_drop_call(struct job *job);
/* One of the things that the request waits for is done. */
void job_resume(struct job *job);

void job_set_subject(struct job *job, struct node *node);
/* Answers with this node. */
int job_found(struct job *job, struct node *node, uint64_t name_lifetime);
/* Counts a lookup for the kernel. */
void job_tell_kernel(struct core *core, struct node *node);

void jobs_init(struct core *core);
/* Finishes one waiting request with the error. False when there is none left. */
bool job_fail_one(struct core *core, int error);

int step_lookup(struct job *job);
int step_getattr(struct job *job);
int step_setattr(struct job *job);
int step_readlink(struct job *job);
int step_statfs(struct job *job);
int step_xattr(struct job *job);
int step_make(struct job *job);
int step_create(struct job *job);
int step_remove(struct job *job);
int step_rename(struct job *job);
int step_open(struct job *job);
int step_read(struct job *job);
int step_write(struct job *job);
int step_flush(struct job *job);
int step_fsync(struct job *job);
int step_release(struct job *job);
int step_lock(struct job *job);
int step_test_lock(struct job *job);
int step_opendir(struct job *job);
int step_readdir(struct job *job);
int step_releasedir(struct job *job);
int step_fsyncdir(struct job *job);
int step_sync(struct job *job);
int step_refresh(struct job *job);

/*
 * Each kind of request has a step function. It gives the answer, or WAIT once it has parked the
 * request or sent a call for it, and is then run again from the top. So a step checks its
 * conditions afresh each time, and whatever a request holds is given back when it finishes.
 */
#pragma once

#include "call.h"
#include "stale.h"

#define WAIT 1

/* Whoever the request waits for must keep `queue` alive, and wake it. */
int request_park(struct request *request, struct list *queue);
void requests_wake(struct core *core, struct list *queue);
int request_sleep(struct request *request, uint64_t duration);
/* Waits until the kernel has dropped what it caches of the node. */
int request_drop_data(struct request *request, struct node *node);

const struct caller *request_caller(struct request *request);
/* A call as the request's caller. */
struct call *request_new_call(struct request *request, enum op_kind kind, struct node *target,
                              const char *name);
/* Sends it as the request's latest call. The step runs again once all of its calls are done. */
int request_send(struct request *request, struct call *call);
/* The same, for a call whose `done` does all that is needed. */
int request_send_aside(struct request *request, struct call *call);
/* The operation of the latest call, if it is of this kind. */
struct op *request_result(struct request *request, enum op_kind kind);
void request_drop_call(struct request *request);
/* One of the things that the request waits for is done. */
void request_resume(struct request *request);

void request_set_subject(struct request *request, struct node *node);
/* Answers with this node. */
int request_found(struct request *request, struct node *node, uint64_t name_lifetime);
/* Counts a lookup for the kernel. */
void request_tell_kernel(struct core *core, struct node *node);

void requests_init(struct core *core);
/* Finishes one waiting request with the error. False when there is none left. */
bool request_fail_one(struct core *core, int error);

int step_lookup(struct request *request);
int step_getattr(struct request *request);
int step_setattr(struct request *request);
int step_readlink(struct request *request);
int step_statfs(struct request *request);
int step_xattr(struct request *request);
int step_make(struct request *request);
int step_create(struct request *request);
int step_remove(struct request *request);
int step_rename(struct request *request);
int step_open(struct request *request);
int step_read(struct request *request);
int step_write(struct request *request);
int step_flush(struct request *request);
int step_fsync(struct request *request);
int step_release(struct request *request);
int step_lock(struct request *request);
int step_test_lock(struct request *request);
int step_opendir(struct request *request);
int step_readdir(struct request *request);
int step_releasedir(struct request *request);
int step_fsyncdir(struct request *request);
int step_sync(struct request *request);
int step_refresh(struct request *request);

/* What the requests that change one node's attributes share. */
#pragma once

#include "ops/job.h"

/* The file that the request's node stands for by now. */
struct core_node *attributes_node(const struct core_job *job);
/* A call about that file, which an open file lets reach it even when no name does. */
struct core_call *attributes_new_call(struct core_job *job, enum backend_op_kind kind,
                                      const char *name);
/* What must hold before it is changed. Gives 0, WAIT or an error. */
int attributes_may_change(struct core_job *job);
/* The `done` of a call that sets a mode, an owner or an ACL. */
void attributes_doubt_rights(struct core_call *call);

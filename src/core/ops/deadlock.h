/* Finds deadlocks among the processes that wait for locks on this mount. */
#pragma once

#include "ops/job.h"

/* Whether this request, which has just been refused its lock, closes a circle of waiters. */
bool deadlock_is_closed_by(struct core_job *job);

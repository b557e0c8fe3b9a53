/* Runs requests. core.h has the rest. */
#pragma once

#include "ops/job.h"

/* Finishes one waiting request with the error. False when there is none left. */
bool job_fail_one(struct core *core, int error);

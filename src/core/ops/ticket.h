#pragma once

#include "ops/job.h"

/* Gives 0, WAIT or an error, before the request's own step first runs. */
int ticket_check(struct core_job *job);

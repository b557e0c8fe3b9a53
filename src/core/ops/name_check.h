/* Makes sure that the name which the kernel followed to a request's node still leads there. */
#pragma once

#include "ops/job.h"

/* Sends the lookups, if any are needed, beside the job's other calls. */
void name_check_start(struct core_job *job, struct core_node *node);
/* Gives 0, WAIT, or an error: -ESTALE makes the kernel look the path up again. */
int name_check_finish(struct core_job *job, struct core_node *node);

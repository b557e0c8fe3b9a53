/* Decides when each creation is sent. */
#pragma once

#include "calls/draft.h"

/* Starts what may go now, and sets the timer for the rest. */
void schedule_run(struct core_author *author);

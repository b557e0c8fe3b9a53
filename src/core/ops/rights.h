/* What the backend lets each set of credentials do in a directory. */
#pragma once

#include "ops/job.h"

/* The caller's rights as read at `since` or later. Gives 0, WAIT or an error. */
int rights_get(struct job *job, struct dir *dir, uint64_t since, unsigned *rights);

/* Whether the caller may search this directory and those above it. Gives 0, WAIT or an error. */
int rights_check_dir(struct job *job, struct node *dir);
/* The same for the directories above a node. */
int rights_check_above(struct job *job, struct node *node);

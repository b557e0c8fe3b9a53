/* Whether the backend lets a request's caller do what it asks. These give 0, WAIT or an error. */
#pragma once

#include "ops/job.h"

/* The caller's rights, as read at `since` or later. */
int rights_get(struct core_job *job, struct core_node *node, uint64_t since, unsigned *rights);
/* Whether the caller may search this directory and those above it. */
int rights_check_dir(struct core_job *job, struct core_node *dir);
/* The same for the directories that the kernel may have passed unchecked on its way to a node. */
int rights_check_above(struct core_job *job, struct core_node *node);
/* Whether each directory on a path is judged by its lookup, since the kernel caches none. */
bool lookups_judge_dirs(const struct core *core);

/* These check what the kernel would have, and so pass everything with permissions=kernel. */
int rights_require(struct core_job *job, struct core_node *node, unsigned needed);
int rights_check_link(struct core_job *job, struct core_node *file);

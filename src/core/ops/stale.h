/*
 * The kernel names a file by its node, and does not say which cached names led there. ESTALE makes
 * it look the whole path up again and repeat the call, but only once. This follows a thread through
 * that second try, in which the last name is checked with the backend and so can be believed.
 */
#pragma once

#include "ops/job.h"

/* Set from an ESTALE until the thread's call is known to have ended. */
struct stale_retry *stale_retry_of(struct job *job);
/* Whether a lookup may be part of the second try. */
bool stale_lookup_is_retry(struct job *job);
/* Whether the request is the second try, come back to this node. */
bool stale_is_second_try(struct job *job, const struct node *node);

/* Whether the kernel may have reached the request's node by a name that we know to be gone. */
bool stale_may_use_dead_name(struct job *job);

/* Whether the kernel must keep asking for the node's attributes, to show where a retry ends. */
bool stale_forbids_caching(const struct core *core, const struct node *node, uint64_t now);

/* Every request that acts for a caller ends here. */
void stale_track(struct job *job, int error);
void stale_forget_all(struct core *core);

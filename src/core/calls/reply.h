/* What a reply may be believed to say, and what it says about the cache. */
#pragma once

#include "calls/call.h"

/* Turns a reply that cannot be right into an error, and takes in the attributes of any other. */
void reply_take_in(struct core_call *call);

/* A reference to the node that a call has found or made. */
struct core_node *call_result_node(struct core_call *call);
/* Whether the reply to a lookup is this node. */
bool call_found(const struct core_call *call, const struct core_node *node);
/* Takes the reply to a lookup into the directory's index. Fits `done`. */
void call_learn_name(struct core_call *call);
/* For a lookup that found its directory stale. */
void call_learn_unreachable(struct core_call *call);
/* Whether it found the directory that it was sent to, or one above. */
bool call_found_own_dir(const struct core_call *call);

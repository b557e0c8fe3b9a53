/* What a reply may be believed to say, and what it says about the cache. */
#pragma once

#include "calls/call.h"

/* Turns a reply that cannot be right into an error, and takes in the attributes of any other. */
void reply_take_in(struct call *call);

/* A reference to the node that a call has found or made. */
struct node *call_result_node(struct call *call);
/* Whether the reply to a lookup is this node. */
bool call_found(const struct call *call, const struct node *node);
/* Takes the reply to a lookup into the directory's index. Fits `done`. */
void call_learn_name(struct call *call);

/* Asks the backend for rights. */
#pragma once

#include "cache/grant.h"
#include "calls/call.h"

/* Asks the backend, unless it has been asked at `since` or later. Its reply has attributes too. */
void access_ask(struct core *core, struct core_node *node, struct backend_credentials *credentials,
                uint64_t since, const char *why);
/* Keeps the rights that the reply to another kind of call has brought. */
void access_learn(const struct core_call *call);

/* Asks the backend for rights. */
#pragma once

#include "cache/grant.h"

/* Asks the backend, unless it has been asked at `since` or later. Its reply has attributes too. */
void access_ask(struct core *core, struct core_node *node, struct backend_credentials *credentials,
                uint64_t since, const char *why);

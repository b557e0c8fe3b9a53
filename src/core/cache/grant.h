/* What the backend lets each set of credentials do with a node. */
#pragma once

#include "cache/dir.h"

struct core_grant {
    struct core_grant *next;
    struct backend_credentials *credentials;
    uint64_t asked;    /* the newest call */
    uint64_t answered; /* when the call that gave `rights` or `error` was sent */
    unsigned calls_in_flight;
    unsigned rights;
    int error;
    unsigned bytes; /* as charged */
};

struct core_grant *grant_find(const struct core_node *node,
                              const struct backend_credentials *credentials);
/* A directory must have its `dir` already. */
struct core_grant *grant_new(struct core *core, struct core_node *node,
                             struct backend_credentials *credentials);
void grants_free(struct core *core, struct core_grants *grants);

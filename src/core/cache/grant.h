/* What the backend lets each set of credentials do with a node. */
#pragma once

#include "cache/dir.h"

struct grant {
    struct grant *next;
    struct credentials *credentials;
    uint64_t asked;    /* the newest call */
    uint64_t answered; /* when the call that gave `rights` or `error` was sent */
    unsigned calls_in_flight;
    unsigned rights;
    int error;
};

struct grant *grant_find(const struct node *node, const struct credentials *credentials);
struct grant *grant_new(struct core *core, struct grants *grants, struct credentials *credentials);
void grants_free(struct core *core, struct grants *grants);

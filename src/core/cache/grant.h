/* What the backend lets each set of credentials do in a directory. */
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

struct grant *grant_find(const struct dir *dir, const struct credentials *credentials);
struct grant *grant_new(struct core *core, struct dir *dir, struct credentials *credentials);
void grants_free(struct core *core, struct dir *dir);

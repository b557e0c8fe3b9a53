/* The names that occur in the path of some working directory, root directory or mount. */
#pragma once

#include "briskfs/util.h"

#define BUSY_NAME_BITS (1 << 18)

/* It errs towards "busy": it goes by the name alone, and by a hash of that. */
struct frontend_busy_names {
    uint8_t bits[BUSY_NAME_BITS / 8];
};

/* Replaces the contents with what /proc shows now. False if it shows nothing. */
bool busy_names_scan(struct frontend_busy_names *names, int proc_fd);
bool busy_names_contain(const struct frontend_busy_names *names, const char *name);

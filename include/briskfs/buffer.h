/*
 * Gives a remote backend what a local one gets from the page cache: writes that are answered at
 * once and made stable by OP_FLUSH, and reads that are fetched ahead. Attributes that pass through
 * it count the data that it still holds.
 */
#pragma once

#include "briskfs/backend.h"
#include "briskfs/loop.h"

struct buffer_config {
    bool sync_writes;   /* answer a write only once it is stable */
    bool no_read_ahead; /* read nothing that was not asked for */
};

/* The result owns `remote`. */
struct backend *buffer_backend_new(struct loop *loop, struct backend *remote,
                                   const struct buffer_config *config);
/* Holds for the reads and writes that come from now on. */
void buffer_reconfigure(struct backend *backend, const struct buffer_config *config);

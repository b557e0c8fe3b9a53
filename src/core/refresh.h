/* Paths from briskctl, which are followed through the cache alone. */
#pragma once

#include "job.h"

/* The last node on the path that is cached, and whether that is the path's end. */
struct node *resolve_cached(struct core *core, const char *path, bool *is_whole);

/* Keeps the cache within cache_size, a directory at a time, least recently used first. */
#pragma once

#include "dir.h"

void evictor_init(struct core *core);
void evictor_free(struct core *core);

/* Bytes as malloc() rounds them. */
void cache_charge(struct core *core, size_t bytes);
void cache_refund(struct core *core, size_t bytes);
/* Gives freed memory back to the system. */
void cache_trim_now(struct core *core);
bool cache_is_full(const struct core *core);
void cache_touch(struct core *core, struct dir *dir);
/* The last pass on the directory has ended, so it may be evicted now. */
void cache_unpinned(struct core *core, struct dir *dir);

/* The node is in use again, or is being freed. */
void evict_cancel(struct core *core, struct node *node);
/* Something that kept an unwanted node has let go of it. */
void evict_review(struct core *core, struct node *node);

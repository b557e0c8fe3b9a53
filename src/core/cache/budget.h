/* What the cache uses, against cache_size. evict.c acts on it. */
#pragma once

#include "cache/dir.h"

struct core_budget {
    struct core *core;
    struct loop_task task; /* the evictor */
    struct list lru;
    uint64_t given_back_bytes; /* of nodes that the kernel has been asked to forget */
    uint64_t threshold;        /* above the limit while what is left cannot be evicted */
    uint64_t last_reminder;

    struct loop_timer trim;
    uint64_t refunded_bytes; /* since it was last started */

    struct core_node **reviews; /* each holds a reference */
    size_t review_count, review_capacity;
};

void budget_init(struct core *core);
void budget_free(struct core *core);

/* Leaves out what the kernel has been asked to forget. */
uint64_t cache_bytes_in_use(const struct core *core);
void cache_count_given_back(struct core *core, struct core_node *node);

/* Bytes as malloc() rounds them. */
void cache_charge(struct core *core, size_t bytes);
void cache_refund(struct core *core, size_t bytes);
/* Gives freed memory back to the system. */
void cache_trim_now(struct core *core);
bool cache_is_full(const struct core *core);
void cache_touch(struct core *core, struct core_dir *dir);
/* The last pass on the directory has ended, so it may be evicted now. */
void cache_unpinned(struct core *core, struct core_dir *dir);

/* The node is in use again, or is being freed. */
void evict_cancel(struct core *core, struct core_node *node);
/* Something that kept an unwanted node has let go of it. */
void evict_review(struct core *core, struct core_node *node);

/*
 * Owns the count of cached bytes, the order in which directories were used, and the queue of nodes
 * to review. It frees nothing itself: it only starts the evictor, which runs later from the loop.
 */
#include "budget.h"

#include <malloc.h>

/* Freed memory goes back to the system once much has been freed, and that has let up. */
#define TRIM_BYTES (UINT64_C(1) << 20)
#define TRIM_DELAY SECOND
/* What an entry costs beside its node. */
#define TYPICAL_ENTRY_BYTES 80

static uint64_t allocated_size(size_t bytes)
{
    return (bytes + sizeof(size_t) + 15) & ~(uint64_t)15;
}

uint64_t cache_bytes_in_use(const struct core *core)
{
    return core->stats.cache_bytes -
           min_u64(core->budget->given_back_bytes, core->stats.cache_bytes);
}

bool cache_is_full(const struct core *core)
{
    return cache_bytes_in_use(core) > core->config.cache_size;
}

void cache_charge(struct core *core, size_t bytes)
{
    core->stats.cache_bytes += allocated_size(bytes);
    if (cache_bytes_in_use(core) > core->budget->threshold)
        loop_defer(core->loop, &core->budget->task);
}

static void trim(struct loop_timer *timer)
{
    (void)timer;
    /* Only glibc keeps freed pages in the middle of its heap until it is told otherwise. */
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void cache_trim_now(struct core *core)
{
    loop_start_timer(core->loop, &core->budget->trim, 0);
}

void cache_refund(struct core *core, size_t bytes)
{
    struct core_budget *budget = core->budget;

    core->stats.cache_bytes -= allocated_size(bytes);
    budget->refunded_bytes += bytes;
    if (budget->refunded_bytes < TRIM_BYTES)
        return;
    budget->refunded_bytes = 0;
    loop_start_timer(core->loop, &budget->trim, TRIM_DELAY);
}

void cache_touch(struct core *core, struct core_dir *dir)
{
    list_remove(&dir->lru_link);
    list_append(&core->budget->lru, &dir->lru_link);
}

void cache_unpinned(struct core *core, struct core_dir *dir)
{
    cache_touch(core, dir);
    if (cache_is_full(core))
        loop_defer(core->loop, &core->budget->task);
}

static uint64_t bytes_given_back(const struct core_node *node)
{
    return allocated_size(node_bytes(node)) + TYPICAL_ENTRY_BYTES;
}

void evict_cancel(struct core *core, struct core_node *node)
{
    if (node->flags & NODE_GIVEN_BACK)
        core->budget->given_back_bytes -= bytes_given_back(node);
    /* Its directory must come up for eviction again. */
    if ((node->flags & NODE_UNWANTED) && node->entry &&
        !list_is_linked(&node->parent->dir->lru_link))
        cache_touch(core, node->parent->dir);
    node->flags &= ~(NODE_UNWANTED | NODE_GIVEN_BACK);
}

/* Later, because the caller may be going through an index that a review would change. */
void evict_review(struct core *core, struct core_node *node)
{
    struct core_budget *budget = core->budget;

    if ((node->flags & NODE_UNDER_REVIEW) || node->references != 1 || !node->entry || core->freeing)
        return;
    if (budget->review_count == budget->review_capacity) {
        budget->review_capacity = 2 * budget->review_capacity + 64;
        budget->reviews =
            xreallocarray(budget->reviews, budget->review_capacity, sizeof(*budget->reviews));
    }
    node->flags |= NODE_UNDER_REVIEW;
    budget->reviews[budget->review_count++] = node_ref(node);
    loop_defer(core->loop, &budget->task);
}

void cache_count_given_back(struct core *core, struct core_node *node)
{
    node->flags |= NODE_GIVEN_BACK;
    core->budget->given_back_bytes += bytes_given_back(node);
}

void budget_init(struct core *core)
{
    struct core_budget *budget = core->budget = xzalloc(sizeof(*budget));

    budget->core = core;
    budget->trim.expired = trim;
    budget->threshold = core->config.cache_size;
    list_init(&budget->lru);
}

void budget_free(struct core *core)
{
    list_remove(&core->budget->task.link);
    loop_stop_timer(core->loop, &core->budget->trim);
    free(core->budget->reviews);
    free(core->budget);
}

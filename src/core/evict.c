/*
 * Evicting a directory drops its listing and the entries that nothing else needs. A node that the
 * kernel knows, or that has cached nodes below it, keeps its entry for now and is marked unwanted.
 * It is reviewed whenever something lets go of it: offered back to the kernel once it is a leaf,
 * and dropped when the kernel has forgotten it.
 */
#include "evict.h"

#include "listing.h"

#include <malloc.h>

/* Freed memory goes back to the system once much has been freed, and that has let up. */
#define TRIM_BYTES (UINT64_C(1) << 20)
#define TRIM_DELAY SECOND
/* What an entry costs beside its node. */
#define TYPICAL_ENTRY_BYTES 80

struct evictor {
    struct core *core;
    struct task task;
    struct list lru;
    uint64_t given_back_bytes; /* of nodes that the kernel has been asked to forget */
    uint64_t threshold;        /* above the limit while what is left cannot be evicted */
    uint64_t last_reminder;

    struct timer trim;
    uint64_t refunded_bytes; /* since it was last started */

    struct node **reviews; /* each holds a reference */
    size_t review_count, review_capacity;
};

static uint64_t allocated_size(size_t bytes)
{
    return (bytes + sizeof(size_t) + 15) & ~(uint64_t)15;
}

static uint64_t bytes_in_use(const struct core *core)
{
    return core->stats.cache_bytes -
           min_u64(core->evictor->given_back_bytes, core->stats.cache_bytes);
}

bool cache_is_full(const struct core *core)
{
    return bytes_in_use(core) > core->config.cache_size;
}

void cache_charge(struct core *core, size_t bytes)
{
    core->stats.cache_bytes += allocated_size(bytes);
    if (bytes_in_use(core) > core->evictor->threshold)
        loop_defer(core->loop, &core->evictor->task);
}

static void trim(struct timer *timer)
{
    (void)timer;
    malloc_trim(0);
}

void cache_trim_now(struct core *core)
{
    loop_start_timer(core->loop, &core->evictor->trim, 0);
}

void cache_refund(struct core *core, size_t bytes)
{
    struct evictor *evictor = core->evictor;

    core->stats.cache_bytes -= allocated_size(bytes);
    evictor->refunded_bytes += bytes;
    if (evictor->refunded_bytes < TRIM_BYTES)
        return;
    evictor->refunded_bytes = 0;
    loop_start_timer(core->loop, &evictor->trim, TRIM_DELAY);
}

void cache_touch(struct core *core, struct dir *dir)
{
    list_remove(&dir->lru_link);
    list_append(&core->evictor->lru, &dir->lru_link);
}

void cache_unpinned(struct core *core, struct dir *dir)
{
    cache_touch(core, dir);
    if (cache_is_full(core))
        loop_defer(core->loop, &core->evictor->task);
}

static uint64_t bytes_given_back(const struct node *node)
{
    return allocated_size(node_bytes(node)) + TYPICAL_ENTRY_BYTES;
}

void evict_cancel(struct core *core, struct node *node)
{
    if (node->flags & NODE_GIVEN_BACK)
        core->evictor->given_back_bytes -= bytes_given_back(node);
    /* Its directory must come up for eviction again. */
    if ((node->flags & NODE_UNWANTED) && node->entry &&
        !list_is_linked(&node->parent->dir->lru_link))
        cache_touch(core, node->parent->dir);
    node->flags &= ~(NODE_UNWANTED | NODE_GIVEN_BACK);
}

/* Later, because the caller may be going through an index that a review would change. */
void evict_review(struct core *core, struct node *node)
{
    struct evictor *evictor = core->evictor;

    if ((node->flags & NODE_UNDER_REVIEW) || node->references != 1 || !node->entry || core->freeing)
        return;
    if (evictor->review_count == evictor->review_capacity) {
        evictor->review_capacity = 2 * evictor->review_capacity + 64;
        evictor->reviews =
            xreallocarray(evictor->reviews, evictor->review_capacity, sizeof(*evictor->reviews));
    }
    node->flags |= NODE_UNDER_REVIEW;
    evictor->reviews[evictor->review_count++] = node_ref(node);
    loop_defer(core->loop, &evictor->task);
}

static void give_back(struct core *core, struct node *node)
{
    core->host->give_back(core->host, node->parent->id, node->entry->name, node->id,
                          node_is_dir(node));
}

static bool may_retire(const struct dir *dir, const struct entry *entry)
{
    return entry->state != ENTRY_REMOVING && entry->tick < dir_oldest_read(dir);
}

static bool is_being_read(const struct dir *dir)
{
    return dir->passes > 0;
}

static void review(struct core *core, struct node *node)
{
    /* One reference is its entry's, and one the review's. */
    if (!(node->flags & NODE_UNWANTED) || !node->entry || node->references != 2 ||
        (node_is_dir(node) && node->dir && list_is_linked(&node->dir->lru_link)))
        return;
    struct dir *dir = node->parent->dir;

    if (node->lookups > 0) {
        if (node->flags & NODE_GIVEN_BACK)
            return;
        node->flags |= NODE_GIVEN_BACK;
        core->evictor->given_back_bytes += bytes_given_back(node);
        give_back(core, node);
    } else if (!dir->listing && !is_being_read(dir) && may_retire(dir, node->entry)) {
        dir->complete_at = 0;
        dir_retire(core, dir, node->entry);
        if (dir->names.count == 0)
            table_trim(&dir->names);
    } else {
        evict_cancel(core, node);
    }
}

static void run_reviews(struct evictor *evictor)
{
    while (evictor->review_count > 0) {
        struct node *node = evictor->reviews[--evictor->review_count];

        review(evictor->core, node);
        /* Dropping our own reference must not ask for another review. */
        if (node->references > 1) {
            node->references--;
            node->flags &= ~NODE_UNDER_REVIEW;
        } else {
            node->flags &= ~NODE_UNDER_REVIEW;
            node_unref(evictor->core, node);
        }
    }
}

/* Says whether something had to stay that no review will come back to. */
static bool evict_entry(struct core *core, struct dir *dir, struct entry *entry)
{
    struct node *node = entry_node(entry);

    if (!may_retire(dir, entry))
        return true;
    if (node && node->entry == entry) {
        node->flags |= NODE_UNWANTED;
        evict_review(core, node);
        return false;
    }
    /* A second link: the kernel forgets the node only when it has dropped both names. */
    if (node && node->lookups > 0 && !node_is_dir(node) && !node_is_open(node))
        core->host->give_back(core->host, dir->node->id, entry->name, node->id, false);
    dir_retire(core, dir, entry);
    return false;
}

static void evict(struct core *core, struct dir *dir)
{
    struct node *node = node_ref(dir->node);
    bool comes_back = is_being_read(dir);

    if (!comes_back) {
        listing_drop(core, dir);
        dir->complete_at = 0;
        table_for_each (link, &dir->names)
            comes_back |= evict_entry(core, dir, container_of(link, struct entry, link));
        table_trim(&dir->names);
    }
    if (comes_back)
        cache_touch(core, dir);
    node_unref(core, node);
}

/* The kernel keeps what is in use when it is asked, so it is asked again if much has stayed. */
static void remind_kernel(struct evictor *evictor)
{
    struct core *core = evictor->core;
    uint64_t now = core_tick(core);

    if (evictor->given_back_bytes < core->config.cache_size / 4) {
        evictor->last_reminder = now;
        return;
    }
    if (now < evictor->last_reminder + 2 * SECOND)
        return;
    evictor->last_reminder = now;
    table_for_each (link, &core->nodes) {
        struct node *node = container_of(link, struct node, link);
        if ((node->flags & NODE_GIVEN_BACK) && node->entry && node->lookups > 0)
            give_back(core, node);
    }
}

static void run_evictor(struct task *task)
{
    struct evictor *evictor = container_of(task, struct evictor, task);
    struct core *core = evictor->core;
    uint64_t limit = core->config.cache_size;
    struct list round;

    run_reviews(evictor);
    if (!cache_is_full(core)) {
        evictor->threshold = limit;
        return;
    }
    /* Each directory once: those that must stay go back on the list. */
    list_init(&round);
    list_splice(&round, &evictor->lru);
    for (struct list *link; bytes_in_use(core) > limit - limit / 8 && (link = list_pop(&round));) {
        evict(core, container_of(link, struct dir, lru_link));
        run_reviews(evictor);
    }
    list_splice(&round, &evictor->lru);
    list_splice(&evictor->lru, &round);

    evictor->threshold = max_u64(limit, bytes_in_use(core) + limit / 16);
    list_remove(&task->link);
    remind_kernel(evictor);
}

void evictor_init(struct core *core)
{
    struct evictor *evictor = core->evictor = xzalloc(sizeof(*evictor));

    evictor->core = core;
    evictor->task.run = run_evictor;
    evictor->trim.expired = trim;
    evictor->threshold = core->config.cache_size;
    list_init(&evictor->lru);
}

void evictor_free(struct core *core)
{
    list_remove(&core->evictor->task.link);
    loop_stop_timer(core->loop, &core->evictor->trim);
    free(core->evictor->reviews);
    free(core->evictor);
}

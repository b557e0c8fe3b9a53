/*
 * Owns the marks on nodes that are to be evicted. It never drops what a request, a pass or the
 * kernel still uses, or an entry that must outrank a reply in flight.
 *
 * Evicting a directory drops its listing and the entries that nothing else needs. A node that the
 * kernel knows, or that has cached nodes below it, keeps its entry for now and is marked unwanted.
 * It is reviewed whenever something lets go of it: offered back to the kernel once it is a leaf,
 * and dropped when the kernel has forgotten it.
 */
#include "evict.h"

#include "cache/listing.h"
#include "cache/names.h"

static void give_back(struct core *core, struct core_node *node)
{
    core->host->give_back(core->host, node->parent->id, node->entry->name, node->id,
                          node_is_dir(node));
}

static bool may_retire(const struct core_dir *dir, const struct core_entry *entry)
{
    return entry->state != ENTRY_REMOVING && !(entry->flags & ENTRY_CHANGING) &&
           entry->tick < dir_oldest_read(dir);
}

static bool is_being_read(const struct core_dir *dir)
{
    return dir->passes > 0;
}

static void review(struct core *core, struct core_node *node)
{
    /* One reference is its entry's, and one the review's. */
    if (!(node->flags & NODE_UNWANTED) || !node->entry || node->references != 2 ||
        (node_is_dir(node) && node->dir && list_is_linked(&node->dir->lru_link)))
        return;
    struct core_dir *dir = node->parent->dir;

    if (node->lookups > 0) {
        if (node->flags & NODE_GIVEN_BACK)
            return;
        cache_count_given_back(core, node);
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

static void run_reviews(struct core_budget *budget)
{
    while (budget->review_count > 0) {
        struct core_node *node = budget->reviews[--budget->review_count];

        review(budget->core, node);
        /* Dropping our own reference must not ask for another review. */
        if (node->references > 1) {
            node->references--;
            node->flags &= ~NODE_UNDER_REVIEW;
        } else {
            node->flags &= ~NODE_UNDER_REVIEW;
            node_unref(budget->core, node);
        }
    }
}

/* Says whether something had to stay that no review will come back to. */
static bool evict_entry(struct core *core, struct core_dir *dir, struct core_entry *entry)
{
    struct core_node *node = entry_node(entry);

    if (!may_retire(dir, entry))
        return true;
    if (node && node->entry == entry && !node_has_aliases(node)) {
        node->flags |= NODE_UNWANTED;
        evict_review(core, node);
        return false;
    }
    /* The kernel forgets a file only when it has dropped all of its names. */
    if (node && node->lookups > 0 && !node_is_dir(node) && !node_is_open(node))
        core->host->give_back(core->host, dir->node->id, entry->name, node->id, false);
    /* An open may be on its way by this name. */
    if (node && entry_is_handed_out(core, entry))
        return true;
    dir_retire(core, dir, entry);
    return false;
}

static void evict(struct core *core, struct core_dir *dir)
{
    struct core_node *node = node_ref(dir->node);
    bool comes_back = is_being_read(dir);

    if (!comes_back) {
        listing_drop(core, dir);
        dir->complete_at = 0;
        table_for_each (link, &dir->names)
            comes_back |= evict_entry(core, dir, container_of(link, struct core_entry, link));
        table_trim(&dir->names);
    }
    if (comes_back)
        cache_touch(core, dir);
    node_unref(core, node);
}

/* The kernel keeps what is in use when it is asked, so it is asked again if much has stayed. */
static void remind_kernel(struct core_budget *budget)
{
    struct core *core = budget->core;
    uint64_t now = core_tick(core);

    if (budget->given_back_bytes < core->config.cache_size / 4) {
        budget->last_reminder = now;
        return;
    }
    if (now < budget->last_reminder + 2 * SECOND)
        return;
    budget->last_reminder = now;
    table_for_each (link, &core->nodes) {
        struct core_node *node = container_of(link, struct core_node, link);
        if ((node->flags & NODE_GIVEN_BACK) && node->entry && node->lookups > 0)
            give_back(core, node);
    }
}

static void run_evictor(struct loop_task *task)
{
    struct core_budget *budget = container_of(task, struct core_budget, task);
    struct core *core = budget->core;
    uint64_t limit = core->config.cache_size;
    struct list round;

    run_reviews(budget);
    if (!cache_is_full(core)) {
        budget->threshold = limit;
        return;
    }
    /* Each directory once: those that must stay go back on the list. */
    list_init(&round);
    list_splice(&round, &budget->lru);
    for (struct list *link;
         cache_bytes_in_use(core) > limit - limit / 8 && (link = list_pop(&round));) {
        evict(core, container_of(link, struct core_dir, lru_link));
        run_reviews(budget);
    }
    list_splice(&round, &budget->lru);
    list_splice(&budget->lru, &round);

    budget->threshold = max_u64(limit, cache_bytes_in_use(core) + limit / 16);
    list_remove(&task->link);
    remind_kernel(budget);
}

void evictor_init(struct core *core)
{
    core->budget->task.run = run_evictor;
}

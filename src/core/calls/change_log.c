/*
 * Owns the one log of changes that were answered early. Each kind's are in the order of the
 * answers, and a change leaves only when the backend has done it, a later one has undone it, or the
 * ledger has its failure. So a barrier that finds nothing here has nothing to wait for.
 */
#include "change_log.h"

#include "cache/path.h"
#include "cache/waiters.h"

#define REMAINING_LOGGED 100

static uint64_t *count_of(struct core *core, const struct core_early_change *change)
{
    return change->kind == CHANGE_REMOVAL ? &core->stats.backlog : &core->stats.pending_creations;
}

void change_log_add(struct core *core, struct core_early_change *change)
{
    node_ref(change->dir);
    credentials_ref(change->credentials);
    change->answered = core_tick(core);
    list_append(change->kind == CHANGE_REMOVAL ? &core->early_removals : &core->early_creations,
                &change->link);
    ++*count_of(core, change);
}

void change_log_end(struct core *core, struct core_early_change *change)
{
    assert(list_is_linked(&change->link));
    list_remove(&change->link);
    --*count_of(core, change);
    waiters_wake(core, &core->early_waiters);
    credentials_unref(change->credentials);
    node_unref(core, change->dir);
}

void change_log_bequeath(struct core_early_change *earlier, struct core_early_change *heir)
{
    if (heir->answered < earlier->answered)
        return;
    heir->answered = earlier->answered;
    list_remove(&heir->link);
    list_insert_after(&earlier->link, &heir->link);
}

static bool is_covered(const struct core_early_change *change, const struct core_barrier *barrier)
{
    bool is_by_user = !barrier->users;

    for (size_t i = 0; barrier->users && i < barrier->user_count; i++)
        is_by_user |= barrier->users[i] == change->credentials->uid;
    return is_by_user && (!barrier->top || node_is_at_or_below(change->dir, barrier->top));
}

static bool any_is_covered(const struct list *changes, const struct core_barrier *barrier)
{
    list_for_each (change, changes, struct core_early_change, link) {
        if (change->answered > barrier->before)
            break;
        if (is_covered(change, barrier))
            return true;
    }
    return false;
}

bool change_log_blocks(const struct core *core, const struct core_barrier *barrier)
{
    return ((barrier->kinds & CHANGE_REMOVAL) && any_is_covered(&core->early_removals, barrier)) ||
           ((barrier->kinds & CHANGE_CREATION) && any_is_covered(&core->early_creations, barrier));
}

static void report_remaining(struct core *core, const struct list *changes, uint64_t count)
{
    unsigned logged = 0;

    if (count == 0)
        return;
    log_error("%llu changes were answered but not confirmed", (unsigned long long)count);
    list_for_each (change, changes, struct core_early_change, link) {
        if (logged++ == REMAINING_LOGGED) {
            log_error("and %llu more", (unsigned long long)count - REMAINING_LOGGED);
            break;
        }
        AUTO_FREE char *path = node_path(core, change->dir, change->name, true);
        log_error("may not be %s: %s", change->participle, path);
    }
}

void change_log_report_remaining(struct core *core)
{
    report_remaining(core, &core->early_removals, core->stats.backlog);
    report_remaining(core, &core->early_creations, core->stats.pending_creations);
}

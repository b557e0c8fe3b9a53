/*
 * Owns the one list of changes that were answered early, whatever their kind. It is in the order of
 * the answers, and a change leaves it only when the backend has done it or the ledger has its
 * failure. So a barrier that finds nothing here has nothing to wait for.
 */
#include "change_log.h"

#include "cache/path.h"
#include "cache/waiters.h"

#define REMAINING_LOGGED 100

void change_log_add(struct core *core, struct core_early_change *change)
{
    node_ref(change->dir);
    credentials_ref(change->credentials);
    change->answered = core_tick(core);
    list_append(&core->early_changes, &change->link);
    core->stats.backlog++;
}

void change_log_end(struct core *core, struct core_early_change *change)
{
    assert(list_is_linked(&change->link));
    list_remove(&change->link);
    core->stats.backlog--;
    waiters_wake(core, &core->early_waiters);
    credentials_unref(change->credentials);
    node_unref(core, change->dir);
}

static bool is_covered(const struct core_early_change *change, const struct core_barrier *barrier)
{
    bool is_by_user = !barrier->users;

    for (size_t i = 0; barrier->users && i < barrier->user_count; i++)
        is_by_user |= barrier->users[i] == change->credentials->uid;
    return is_by_user && (!barrier->top || node_is_at_or_below(change->dir, barrier->top));
}

bool change_log_blocks(const struct core *core, const struct core_barrier *barrier)
{
    list_for_each (change, &core->early_changes, struct core_early_change, link) {
        if (change->answered > barrier->before)
            break;
        if (is_covered(change, barrier))
            return true;
    }
    return false;
}

void change_log_report_remaining(struct core *core)
{
    unsigned logged = 0;

    if (core->stats.backlog == 0)
        return;
    log_error("%llu changes were answered but not confirmed",
              (unsigned long long)core->stats.backlog);
    list_for_each (change, &core->early_changes, struct core_early_change, link) {
        if (logged++ == REMAINING_LOGGED) {
            log_error("and %llu more", (unsigned long long)core->stats.backlog - REMAINING_LOGGED);
            break;
        }
        AUTO_FREE char *path = node_path(core, change->dir, change->name, true);
        log_error("may not be %s: %s", change->participle, path);
    }
}

/*
 * LOOKUP: a name, from the index where that may be believed, and otherwise from the backend. It
 * owns nothing. No answer is given before the caller is known to have the right to search, and none
 * is older than LOOKUP_TIME.
 */
#include "cache/budget.h"
#include "cache/freshness.h"
#include "cache/names.h"
#include "cache/special_names.h"
#include "calls/reply.h"
#include "ops/change.h"
#include "ops/name_check.h"
#include "ops/rights.h"
#include "ops/steps.h"

static bool can_answer(struct core_job *job, struct core_dir *dir, const struct core_entry *entry)
{
    const struct core_node *node = entry_node(entry);

    if (!entry || entry->state == ENTRY_REMOVING)
        return entry != NULL;
    if (entry->state == ENTRY_LIVE && (!node || (node->flags & NODE_GONE)))
        return false;
    return (job_result(job, OP_LOOKUP) && entry->tick >= job->call->sent) ||
           entry_may_answer(job->core, dir, entry, job->began, job->needs_backend != NULL);
}

static void looked_up(struct core_call *call)
{
    struct core_dir *dir = call->target->dir;
    bool was_known = entry_is(dir_find(dir, call->name), ENTRY_LIVE);

    call_learn_name(call);
    if (call->op.error == -ENOENT)
        stat_run_count_missing(call->core, dir);
    if (call->op.error != 0 || was_known)
        return;
    /* The server hides such names, or its stamps have hidden a change. */
    if (!name_is_snapshot(call->name)) {
        dir_note_whole(dir, &(struct backend_attr){0}, 0);
        if (dir->listing && dir->listing->carried_at)
            dir->listing->is_outdated = true;
    }
    stat_run_count(call->core, job_caller(call->job), dir);
}

static const char *why_ask(const struct core_job *job, const struct core_entry *entry)
{
    if (!entry)
        return "the name is not cached";
    if (job->needs_backend)
        return job->needs_backend;
    if (entry->state == ENTRY_LIVE && !entry_node(entry))
        return "only the name is cached";
    return entry->flags & ENTRY_SUSPECT ? "the name is in doubt" : "the name is too old";
}

static int ask_backend(struct core_job *job, struct core_dir *dir, const struct core_entry *entry)
{
    struct core *core = job->core;

    /* It would find another spelling of a name that is being removed. */
    if (core->backend->ignores_case && dir->removals > 0)
        return job_park(job, &dir->waiters);
    if (entry && (entry->flags & ENTRY_CHANGING))
        return job_park(job, &dir->waiters);
    if (entry_is(entry, ENTRY_LIVE) && !job->needs_backend && !(entry->flags & ENTRY_SUSPECT) &&
        core->config.lookup_cache != LOOKUP_CACHE_NONE &&
        stat_run_miss(core, job_caller(job), dir, entry, &job->page_wait))
        return job_park(job, &dir->waiters);
    if (!entry_is(entry, ENTRY_LIVE) && !job->needs_backend &&
        stat_run_missing(core, job_caller(job), dir, &job->page_wait))
        return job_park(job, &dir->waiters);
    if (!entry && stat_run_unknown(core, job_caller(job), dir, &job->page_wait))
        return job_park(job, &dir->waiters);

    struct core_call *call = job_new_call(job, OP_LOOKUP, dir->node, job->request->name);
    call->done = looked_up;
    return job_send(job, call, why_ask(job, entry));
}

/*
 * If the lookup of a directory that the kernel holds fails, the kernel drops it for every user,
 * with all that is mounted below. So it is answered, and what the caller does there is refused.
 */
int lookup_refuse(struct core_job *job, int error)
{
    struct core_entry *entry = dir_find(dir_of(job->core, job->node), job->request->name);
    struct core_node *node = entry_is(entry, ENTRY_LIVE) ? entry_node(entry) : NULL;

    if ((error != -EACCES && !error_is_about_ticket(error)) || !node || !node_is_dir(node) ||
        node->entry != entry || node->lookups == 0 || (node->flags & NODE_GONE) ||
        lookups_judge_dirs(job->core))
        return error;
    return job_found(job, node, entry);
}

int step_lookup(struct core_job *job)
{
    struct core *core = job->core;
    struct core_dir *dir = dir_of(core, job->node);
    const struct backend_op *op = job_result(job, OP_LOOKUP);
    uint64_t now = core_tick(core);

    if (!name_is_valid(job->request->name, strlen(job->request->name)))
        return strlen(job->request->name) > NAME_LENGTH_MAX ? -ENAMETOOLONG : -ENOENT;
    if (op && op->error != 0 && op->error != -ENOENT)
        return lookup_refuse(job, op->error);
    /* The lookup need not wait for the caller's rights; only its answer does. */
    int access = rights_check_dir(job, dir->node);
    if (access < 0)
        return lookup_refuse(job, access);
    if ((dir->node->flags & NODE_GONE) || name_is_hidden(core, job->request->name))
        return access == WAIT ? WAIT : -ENOENT;

    struct core_entry *entry = dir_find(dir, job->request->name);
    if (job->phase++ == 0)
        job->needs_backend = entry_needs_backend(core, entry, now);
    if (!can_answer(job, dir, entry)) {
        uint64_t lacked_at = dir_lacks_name(core, dir, job->request->name, job->began);

        if (!lacked_at)
            return ask_backend(job, dir, entry);
        dir_learn_absent(core, dir, job->request->name, lacked_at);
        entry = NULL;
    }
    if (access == WAIT)
        return WAIT;

    struct core_node *node = entry_is(entry, ENTRY_LIVE) ? entry->node : NULL;
    /* This may be the kernel's last try, which another stale name of the file must not spoil. */
    if (node && (entry->flags & ENTRY_VOLATILE) && !node_is_dir(node) && job->rounds++ == 0) {
        node_withdraw_removed_name(core, node);
        if (node_has_aliases(node))
            name_check_start(job, node);
        if (job->pending > 0)
            return WAIT;
    }
    if (node && (entry->flags & ENTRY_CONTESTED) && !node_is_dir(node)) {
        /* That removal is too far on to keep the file for an open that follows this lookup. */
        if (job_wait_for_removals(job, node) == WAIT)
            return WAIT;
        node->flags |= NODE_CONTESTED;
    }
    *(op ? &core->stats.cache_misses : &core->stats.cache_hits) += 1;
    cache_touch(core, dir);
    int result = !node ? -ENOENT : node == core->root ? -ELOOP : job_found(job, node, entry);
    if (node)
        change_review_keeper(core, node);
    if (entry)
        entry_review_volatile(dir, entry, now);
    return result;
}

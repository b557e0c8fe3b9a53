/* LOOKUP: a name, from the index where that may be believed, and otherwise from the backend. */
#include "cache/budget.h"
#include "cache/freshness.h"
#include "cache/special_names.h"
#include "ops/rights.h"
#include "ops/steps.h"
#include "predict/walk.h"

/*
 * An open that would create the file need not ask first, if the name is probably free: the create
 * is exclusive on the backend, and turns into an open if the file exists. The caller must be
 * allowed to create it, or the kernel would refuse without asking. Nor need a walk that looks for
 * the same name in every directory.
 */
static bool may_assume_absent(struct job *job, struct dir *dir, const struct entry *entry)
{
    struct core *core = job->core;
    const struct requester *requester = job->request->requester;

    if (entry ? entry->state != ENTRY_ABSENT || (entry->flags & ENTRY_SUSPECT)
              : !dir_is_complete(dir))
        return false;
    if (core->config.lookup_cache != LOOKUP_CACHE_ALL || core->config.acdirmin == 0 ||
        !core->backend->cheap_attrs || core->backend->ignores_case)
        return false;
    if (walk_knows_missing(core, job_process(job), dir, job->request->name))
        return true;
    return !core->config.read_only && access_may_create(job, dir) && requester->is_creating &&
           requester->is_creating(job->request);
}

static bool can_answer(struct job *job, struct dir *dir, const struct entry *entry, uint64_t now)
{
    struct core *core = job->core;
    const struct node *node = entry_node(entry);

    if (!entry)
        return false;
    if (entry->state == ENTRY_REMOVING)
        return true;
    if (entry->state == ENTRY_LIVE && (!node || (node->flags & NODE_GONE)))
        return false;
    if (job_result(job, OP_LOOKUP) && entry->tick >= job->call->sent)
        return true;
    if (entry->flags & ENTRY_SUSPECT)
        return false;
    return entry->tick >= job->began ||
           (!job->needs_backend && dir_name_lifetime(core, dir, entry, now) > 0);
}

static void looked_up(struct call *call)
{
    struct dir *dir = call->target->dir;
    bool was_known = entry_is(dir_find(dir, call->name), ENTRY_LIVE);

    call_learn_name(call);
    if (call->op.error == 0 && !was_known)
        stat_run_count(call->core, job_caller(call->job), dir);
    if (call->op.error == -ENOENT)
        walk_note_missing(job_process(call->job), call->name);
}

static int ask_backend(struct job *job, struct dir *dir, const struct entry *entry)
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
    if (!entry && stat_run_unknown(core, job_caller(job), dir, &job->page_wait))
        return job_park(job, &dir->waiters);

    struct call *call = job_new_call(job, OP_LOOKUP, dir->node, job->request->name);
    call->done = looked_up;
    return job_send(job, call);
}

int step_lookup(struct job *job)
{
    struct core *core = job->core;
    struct dir *dir = dir_of(core, job->node);
    const struct op *op = job_result(job, OP_LOOKUP);
    uint64_t now = core_tick(core);

    if (!name_is_valid(job->request->name, strlen(job->request->name)))
        return strlen(job->request->name) > NAME_LENGTH_MAX ? -ENAMETOOLONG : -ENOENT;
    if (op && op->error != 0 && op->error != -ENOENT)
        return op->error;
    /* The lookup need not wait for the caller's rights; only its answer does. */
    int access = rights_check_dir(job, dir->node);
    if (access < 0)
        return access;
    if ((dir->node->flags & NODE_GONE) || name_is_hidden(core, job->request->name))
        return access == WAIT ? WAIT : -ENOENT;

    struct entry *entry = dir_find(dir, job->request->name);
    if (job->phase++ == 0)
        job->needs_backend = entry_needs_backend(entry, now);
    if (!can_answer(job, dir, entry, now) && !may_assume_absent(job, dir, entry))
        return ask_backend(job, dir, entry);
    if (access == WAIT)
        return WAIT;

    struct node *node = entry_is(entry, ENTRY_LIVE) ? entry->node : NULL;
    if (node && (entry->flags & ENTRY_CONTESTED) && !node_is_dir(node)) {
        /* That removal is too far on to keep the file for an open that follows this lookup. */
        if (node->removals > 0)
            return job_park(job, &core->early_waiters);
        node->flags |= NODE_CONTESTED;
    }
    *(op ? &core->stats.cache_misses : &core->stats.cache_hits) += 1;
    cache_touch(core, dir);
    int result = !node ? -ENOENT : node == core->root ? -ELOOP : job_found(job, node, entry);
    if (entry)
        entry_review_volatile(dir, entry, now);
    return result;
}

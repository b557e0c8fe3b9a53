/* LOOKUP: a name, from the index where that may be believed, and otherwise from the backend. */
#include "access.h"
#include "evict.h"
#include "process.h"
#include "stand_in.h"
#include "stat_run.h"
#include "walk.h"

/*
 * An open that would create the file need not ask first, if the name is probably free: the create
 * is exclusive on the backend, and turns into an open if the file exists. The caller must be
 * allowed to create it, or the kernel would refuse without asking. Nor need a walk that looks for
 * the same name in every directory.
 */
static bool may_assume_absent(struct request *request, struct dir *dir, const struct entry *entry)
{
    struct core *core = request->state.core;
    const struct requester *requester = request->requester;

    if (entry ? entry->state != ENTRY_ABSENT || (entry->flags & ENTRY_SUSPECT)
              : !dir_is_complete(dir))
        return false;
    if (core->config.lookup_cache != LOOKUP_CACHE_ALL || core->config.acdirmin == 0 ||
        !core->backend->cheap_attrs || core->backend->ignores_case)
        return false;
    if (walk_knows_missing(core, process_of(request), dir, request->name))
        return true;
    return !core->config.read_only && access_may_create(request, dir) && requester->is_creating &&
           requester->is_creating(request);
}

static bool can_answer(struct request *request, struct dir *dir, const struct entry *entry,
                       uint64_t now)
{
    struct core *core = request->state.core;
    const struct node *node = entry_node(entry);

    if (!entry)
        return false;
    if (entry->state == ENTRY_REMOVING)
        return true;
    if (entry->state == ENTRY_LIVE && (!node || (node->flags & NODE_GONE)))
        return false;
    if (request_result(request, OP_LOOKUP) && entry->tick >= request->state.call->sent)
        return true;
    if (entry->flags & ENTRY_SUSPECT)
        return false;
    if (node && !node_is_dir(node) && stale_lookup_is_retry(request))
        return entry->tick >= request->state.began;
    return entry->tick >= request->state.began || dir_name_lifetime(core, dir, entry, now) > 0;
}

/* A removal goes by name, so an entry that is in doubt will do for that, and for nothing else. */
static bool will_do_for_removal(struct request *request, const struct entry *entry, uint64_t now)
{
    struct core *core = request->state.core;
    const struct node *node = entry_node(entry);

    if (!node || node_is_dir(node) || (node->flags & NODE_GONE) || (entry->flags & ENTRY_SUSPECT) ||
        entry->tick + min_u64(core->config.acdirmax, core->config.acregmax) <= now)
        return false;
    return core->config.pipelined_deletes && core->config.lookup_cache != LOOKUP_CACHE_NONE &&
           !core->backend->ignores_case && !node_is_open(node) && !stale_lookup_is_retry(request) &&
           process_deletes_in_bulk(core, process_of(request));
}

static void looked_up(struct call *call)
{
    struct dir *dir = call->target->dir;
    bool was_known = entry_is(dir_find(dir, call->name), ENTRY_LIVE);

    call_learn_name(call);
    if (call->op.error == 0 && !was_known)
        stat_run_count(call->request, dir);
    if (call->op.error == -ENOENT)
        walk_note_missing(process_of(call->request), call->name);
}

static int ask_backend(struct request *request, struct dir *dir, const struct entry *entry)
{
    struct core *core = request->state.core;

    /* It would find another spelling of a name that is being removed. */
    if (core->backend->ignores_case && dir->removals > 0)
        return request_park(request, &dir->waiters);
    if (entry_is(entry, ENTRY_LIVE) && !(entry->flags & ENTRY_SUSPECT) &&
        core->config.lookup_cache != LOOKUP_CACHE_NONE &&
        stat_run_miss(request, dir, entry) == WAIT)
        return WAIT;
    if (!entry && stat_run_unknown(request, dir) == WAIT)
        return WAIT;

    struct call *call = request_new_call(request, OP_LOOKUP, dir->node, request->name);
    call->done = looked_up;
    return request_send(request, call);
}

int step_lookup(struct request *request)
{
    struct core *core = request->state.core;
    struct dir *dir = dir_of(core, request->node);
    const struct op *op = request_result(request, OP_LOOKUP);
    uint64_t now = core_tick(core);

    if (!name_is_valid(request->name, strlen(request->name)))
        return strlen(request->name) > NAME_LENGTH_MAX ? -ENAMETOOLONG : -ENOENT;
    if (op && op->error != 0 && op->error != -ENOENT)
        return op->error;
    /* The lookup need not wait for the caller's rights; only its answer does. */
    int access = access_check_dir(request, dir->node);
    if (access < 0)
        return access;
    if ((dir->node->flags & NODE_GONE) || name_is_hidden(core, request->name))
        return access == WAIT ? WAIT : -ENOENT;

    struct entry *entry = dir_find(dir, request->name);
    bool is_known = can_answer(request, dir, entry, now);
    bool is_for_removal = !is_known && will_do_for_removal(request, entry, now);
    if (!is_known && !is_for_removal && !may_assume_absent(request, dir, entry))
        return ask_backend(request, dir, entry);
    if (access == WAIT)
        return WAIT;

    *(op ? &core->stats.cache_misses : &core->stats.cache_hits) += 1;
    cache_touch(core, dir);
    if (!entry_is(entry, ENTRY_LIVE))
        return -ENOENT;
    if (entry->node == core->root)
        return -ELOOP;
    node_set_name(core, entry->node, dir->node, entry);
    request_set_subject(request, entry->node);
    request_found(request, entry->node, dir_name_lifetime(core, dir, entry, now));
    /* What follows counts as the second try, so it must come with a lookup of its own. */
    if (!node_is_dir(entry->node) && stale_lookup_is_retry(request))
        request->found.name_lifetime = 0;
    if (is_for_removal) {
        node_distrust_name(core, entry->node);
        request->found.attr_lifetime = 0;
    }
    return 0;
}

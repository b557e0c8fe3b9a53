/* UNLINK and RMDIR: decides which may be answered early, and carries out the others. */
#include "access.h"
#include "backlog.h"
#include "change.h"
#include "link_count.h"
#include "listing.h"
#include "pass.h"
#include "stand_in.h"
#include "walk.h"

/* How often a removal is sent anew for a file that keeps changing while replies get lost. */
#define REMOVAL_ATTEMPTS 16

enum phase {
    PREPARING,
    SENT,
    SWEEPING
};

static bool sticky_bit_allows(const struct core *core, const struct node *dir,
                              const struct node *victim, uid_t uid)
{
    if (!(dir->attr.mode & S_ISVTX))
        return true;
    /* A server may take root for somebody else. */
    return uid == 0 ? core->backend->keeps_unlinked
                    : uid == dir->attr.uid || uid == victim->attr.uid;
}

/* The caller has listed it, and seen to everything in it. */
static bool is_known_empty(struct core *core, const struct node *node,
                           const struct process *process)
{
    const struct dir *dir = node->dir;

    return dir && dir->visit.process == process->id && dir_is_complete(dir) && dir->live == 0 &&
           !dir->locked && dir->orphans_being_reaped == 0 && dir->orphans_stuck == 0 &&
           !stand_ins_are_in(core, node);
}

static bool may_answer_early(struct request *request, struct dir *dir, const struct entry *entry)
{
    struct core *core = request->state.core;
    const struct process *process = process_of(request);
    const struct node *victim = entry_node(entry);
    const unsigned needed = RIGHT_EXECUTE | RIGHT_DELETE;

    if (!core->config.pipelined_deletes || core->shutting_down || request->state.holds_dirs ||
        !process_deletes_in_bulk(core, process))
        return false;
    if (!victim || entry->state != ENTRY_LIVE || (entry->flags & ENTRY_SUSPECT) || dir->locked ||
        node_is_dir(victim) != (request->kind == REQUEST_RMDIR))
        return false;
    if ((access_known(core, dir, process->credentials) & needed) != needed ||
        !sticky_bit_allows(core, dir->node, victim, process->credentials->uid))
        return false;
    if (node_is_dir(victim))
        return is_known_empty(core, victim, process) && pass_is_held_by(dir, process);
    return !victim->use && !(victim->flags & (NODE_CONTENT_UNSURE | NODE_GONE));
}

/* Some deleters try rmdir first, to learn whether a directory needs listing. */
static bool is_known_full(struct request *request, const struct entry *entry)
{
    struct core *core = request->state.core;
    const struct process *process = process_of(request);
    const struct node *node = entry_node(entry);

    return request->kind == REQUEST_RMDIR && core->config.pipelined_deletes && node &&
           entry->state == ENTRY_LIVE && node_is_dir(node) && node->dir &&
           process_deletes_in_bulk(core, process) && walk_has_listing(core, process, node->dir) &&
           !node->dir->listing->edited && node->dir->listing->count > 0 &&
           node->dir->removals == 0 && node->dir->live > 0;
}

static void removed(struct call *call)
{
    struct core *core = call->core;
    struct node *victim = call->request->state.subject;
    struct dir *dir = call->target->dir;

    if (call->op.error == -ECANCELED && removal_mismatch(call, victim) == FILE_REPLACED) {
        /* The file that was meant no longer has the name. The new one stays. */
        removal_succeeded(core, dir, call->name, NULL);
        call->op.error = 0;
    } else if (call->op.error == 0) {
        removal_succeeded(core, dir, call->name, victim);
    } else if (call->op.error != -ECANCELED) {
        dir_doubt_name(core, dir, call->name);
    }
    if (call->op.error == 0)
        backlog_count_removal(core, core_tick(core) - call->sent);
}

static int send_removal(struct request *request, struct dir *dir)
{
    struct node *victim = request->state.subject;
    bool is_rmdir = request->kind == REQUEST_RMDIR;

    request->state.phase = SENT;
    if (!is_rmdir && victim && stand_in_needed(request->state.core, victim))
        return stand_in_make(request, OP_RENAME, dir->node, request->name);

    struct call *call =
        request_new_call(request, is_rmdir ? OP_RMDIR : OP_UNLINK, dir->node, request->name);
    call_expect(call, victim);
    call->done = removed;
    return request_send(request, call);
}

/*
 * A directory that looks empty may hold what a dead daemon left. Listing it reaps that. Gives 0
 * if it is worth another try.
 */
static int sweep(struct request *request)
{
    struct core *core = request->state.core;
    struct dir *dir = dir_of(core, request->state.subject);

    if (!request->state.swept) {
        if (dir->live > 0 || listing_is_busy(dir->listing))
            return -ENOTEMPTY;
        request->state.swept = true;
        request->state.orphans_reaped = dir->orphans_reaped;
        dir->orphans_stuck = 0;
        listing_start(core, dir, request_caller(request)->credentials, false, false);
    }
    if (listing_awaits_first_page(dir->listing) || dir->orphans_being_reaped > 0)
        return request_park(request, &dir->waiters);
    if (dir->live == 0 && dir->orphans_stuck > 0)
        return -EBUSY;
    return dir->live == 0 && dir->orphans_reaped != request->state.orphans_reaped ? 0 : -ENOTEMPTY;
}

static int remove_name(struct request *request)
{
    struct request_state *state = &request->state;
    struct dir *dir = dir_of(state->core, request->node);
    int result;

    if (state->phase == SENT) {
        result = state->call->op.error;
        if (result == -ENOTEMPTY && state->subject && node_is_dir(state->subject) && !state->swept)
            state->phase = SWEEPING;
        else if (result != -ECANCELED || ++state->attempts == REMOVAL_ATTEMPTS)
            return result == -ECANCELED ? -EIO : result;
    }
    if (state->phase == SWEEPING && (result = sweep(request)))
        return result;
    state->phase = PREPARING;

    if ((result = change_check(request)))
        return result;
    struct entry *entry = dir_find(dir, request->name);
    if (is_known_full(request, entry))
        return -ENOTEMPTY;
    if (may_answer_early(request, dir, entry)) {
        result = backlog_wait_for_room(request);
        if (result == 0)
            backlog_add(request, dir, entry);
        if (result == 0 && entry->node->attr.nlink > 1)
            link_count_hold(request, entry->node);
        if (result != -EAGAIN)
            return result;
    }

    /* A lone removal is a signal to others, like any change. Those of one bulk have no order. */
    if (!process_deletes_in_bulk(state->core, process_of(request)) &&
        (result = backlog_wait_for_user(request)))
        return result;
    if ((result = change_lock(request)) ||
        (result = change_wait_for_name(request, dir, request->name)) ||
        (result = change_claim(request, dir, request->name)))
        return result;
    if (request->kind == REQUEST_RMDIR && state->subject && node_is_dir(state->subject) &&
        (result = change_empty_dir(request, state->subject, dir->node)))
        return result;
    return send_removal(request, dir);
}

int step_remove(struct request *request)
{
    int result = remove_name(request);

    if (result != WAIT)
        process_count_removal(request, result);
    return result;
}

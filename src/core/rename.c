/*
 * RENAME. An open file that is renamed over first gets a stand-in by a hard link, so that its name
 * never goes missing. Only where links are refused is it moved aside, and back if the rename fails.
 */
#include "backlog.h"
#include "change.h"
#include "listing.h"
#include "stand_in.h"

#include <stdio.h>

#define RENAME_ATTEMPTS 16

enum phase {
    PREPARING,
    LINKING_ASIDE,
    MOVING_ASIDE,
    SENT,
    CHECKING,
    TIDYING
};

static struct node *take_node(const struct dir *dir, const char *name)
{
    struct node *node = entry_node(dir_find(dir, name));

    return node ? node_ref(node) : NULL;
}

/* The backend moved whatever had the name, which need not be the file that we knew by it. */
static void place(struct core *core, struct dir *dir, const char *name, struct node *node,
                  bool is_new)
{
    dir_name_added(core, dir, name, node, is_new)->flags |= ENTRY_SUSPECT;
    if (!node)
        return;
    node_expire_attr(core, node);
    if (node_is_dir(node) && node->dir)
        node->dir->expects_new_version = true;
}

static void renamed(struct call *call)
{
    struct core *core = call->core;
    struct dir *from = call->target->dir, *to = call->other->dir;
    struct node *replaced = call->request->state.subject;
    struct node *moved = take_node(from, call->name), *other = take_node(to, call->other_name);

    if (call->op.error == -ECANCELED && removal_mismatch(call, moved) == FILE_REPLACED)
        call->op.error = -ENOENT;

    if (call->op.error != 0 || (moved && moved == replaced)) {
        dir_doubt_name(core, from, call->name);
        dir_doubt_name(core, to, call->other_name);
    } else if (call->op.flags & RENAME_EXCHANGE) {
        place(core, from, call->name, other, false);
        place(core, to, call->other_name, moved, false);
    } else {
        dir_name_removed(core, from, call->name);
        /* A fetch may have seen the outcome before we did. */
        place(core, to, call->other_name, moved || other == replaced ? moved : other, call->index);
        if (replaced)
            node_lost_link(core, replaced);
    }
    node_unref(core, moved);
    node_unref(core, other);
}

/* Whether the name is missing from the fetch in flight for certain, and not just so far. */
static bool is_new_name(const struct dir *dir, const char *name)
{
    const struct entry *entry = dir_find(dir, name);

    return entry_is(entry, ENTRY_ABSENT) && (!dir->listing || entry->tick > dir->listing->started);
}

static int send_rename(struct request *request)
{
    struct call *call = request_new_call(request, OP_RENAME, request->node, request->name);

    call_set_other(call, request->other, request->other_name);
    call_expect(call, entry_node(dir_find(request->node->dir, request->name)));
    call->op.flags = request->flags;
    call->index = is_new_name(request->other->dir, request->other_name);
    call->done = renamed;
    request->state.phase = SENT;
    return request_send(request, call);
}

static int move_aside(struct request *request)
{
    request->state.phase = MOVING_ASIDE;
    request->state.committed = true;
    return stand_in_make(request, OP_RENAME, request->other, request->other_name);
}

static int prepare(struct request *request)
{
    struct core *core = request->state.core;
    int result;

    if (request->flags & ~core->backend->rename_flags)
        return -EINVAL;
    if ((result = change_check(request)) || (result = backlog_wait_for_user(request)) ||
        (result = change_lock(request)) ||
        (result = change_wait_for_name(request, request->node->dir, request->name)) ||
        (result = change_wait_for_name(request, request->other->dir, request->other_name)))
        return result;
    if (request->flags & (RENAME_EXCHANGE | RENAME_NOREPLACE))
        return send_rename(request);
    if ((result = change_claim(request, request->other->dir, request->other_name)))
        return result;

    struct node *replaced = request->state.subject;
    if (!replaced || replaced == entry_node(dir_find(request->node->dir, request->name)))
        return send_rename(request);
    if (node_is_dir(replaced) && (result = change_empty_dir(request, replaced, request->other)))
        return result;
    if (!stand_in_needed(core, replaced))
        return send_rename(request);
    /* A kernel NFS mount would still move the open name aside, to a .nfs name that is listed. */
    if (core->backend->needs_paths)
        return move_aside(request);
    request->state.phase = LINKING_ASIDE;
    return stand_in_make(request, OP_LINK, request->other, request->other_name);
}

int step_rename(struct request *request)
{
    struct request_state *state = &request->state;
    int error = state->call ? state->call->op.error : 0;

    switch (state->phase) {
    case LINKING_ASIDE:
        /* If the file is gone already, there is nothing to keep. */
        if (error == 0 || error == -ESTALE || error == -ENOENT)
            return send_rename(request);
        return move_aside(request);
    case MOVING_ASIDE:
        state->committed = error == 0;
        if (error != 0 && error != -ENOENT)
            return error == -ECANCELED ? -EBUSY : error;
        return send_rename(request);
    case SENT:
        if (error == -ECANCELED && ++state->attempts < RENAME_ATTEMPTS)
            return send_rename(request);
        state->error = error == -ECANCELED ? -EIO : error;
        if (!state->committed)
            return state->error;
        if (error == 0) {
            state->phase = TIDYING;
            return stand_in_confirm(request);
        }
        /* A rename that timed out may have worked, and moving back would destroy its file. */
        state->phase = CHECKING;
        return request_send(
            request, request_new_call(request, OP_LOOKUP, request->other, request->other_name));
    case CHECKING:
        if (error != -ENOENT)
            return state->error;
        state->phase = TIDYING;
        return stand_in_undo(request, request->other_name);
    case TIDYING:
        return state->error;
    default:
        return prepare(request);
    }
}

/*
 * Gets open files and locks back from a server that has restarted. The client is not ready
 * meanwhile, so nothing else is being sent and no turns are needed. What cannot be reclaimed is
 * dropped, and is never taken anew: somebody else may have held the lock in between.
 */
#include "state.h"

#include <errno.h>

#define RECLAIMS_AT_ONCE 32

static const struct nfs4_step lock_step;

static void give_up(struct nfs4_request *request)
{
    request_end(request, -ENOLCK);
}

/* Moves on to a holder with a range left, if there is one. */
static void reclaim_next_lock(struct nfs4_request *request)
{
    struct list *head = &request->state->holders;

    while (!request->holder || request->open.next_range >= request->holder->ranges.count) {
        struct list *next = request->holder ? request->holder->link.next : head->next;

        holder_leave(request);
        request->holder = list_item_or_null(next, head, struct nfs4_lock_holder, link);
        request->open.next_range = 0;
        if (!request->holder) {
            request_end(request, 0);
            return;
        }
        request->holder->requests++;
    }
    request_run(request, &lock_step);
}

static bool build_lock(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (request->open.next_range >= request->holder->ranges.count) {
        reclaim_next_lock(request);
        return false;
    }
    lock_add(request, compound, &request->holder->ranges.items[request->open.next_range], true);
    return true;
}

static void fail(struct nfs4_request *request, const struct nfs4_reply *reply)
{
    if (reply->status == NFS4ERR_STALE_STATEID)
        request_retry_after_recovery(request, true);
    else
        give_up(request);
}

static void read_lock(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (lock_read(request, reply)) {
        request->open.next_range++;
    } else if (reply->status == NFS4ERR_RECLAIM_BAD || reply->status == NFS4ERR_RECLAIM_CONFLICT ||
               reply->status == NFS4ERR_DENIED || reply->status == NFS4ERR_NO_GRACE) {
        holder_abandon(request->nfs, request->holder);
    } else {
        fail(request, reply);
        return;
    }
    reclaim_next_lock(request);
}

static const struct nfs4_step lock_step = {.build = build_lock,
                                           .reply = read_lock,
                                           .change = V4_LOCK,
                                           .exactly_once = true,
                                           .sequenced = true};

static void reopened(struct nfs4_request *request)
{
    open_record(request);
    request->open.checked = true;
    reclaim_next_lock(request);
}

static bool build_confirm(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_handle(compound, &request->state->handle);
    open_add_confirm(request, compound);
    return true;
}

static void read_confirm(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (reply_succeeded_in(reply, V4_OPEN_CONFIRM) && open_read_confirm(request, reply))
        reopened(request);
    else
        fail(request, reply);
}

static bool build_open(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_handle(compound, &request->state->handle);
    xdr_put_u32(open_add(request, compound), OPEN4_NOCREATE);
    xdr_put_u32(compound->writer, CLAIM_PREVIOUS);
    xdr_put_u32(compound->writer, OPEN_DELEGATE_NONE);
    return true;
}

static void read_open(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step confirm_step = {.build = build_confirm,
                                                  .reply = read_confirm,
                                                  .change = V4_OPEN_CONFIRM,
                                                  .sequenced = true};
    const struct nfs4_opened *opened = open_read(request, reply);

    if (!opened) {
        fail(request, reply);
        return;
    }
    close_return_delegation(request, opened, &request->state->handle);
    if (request->open.unconfirmed)
        request_run(request, &confirm_step);
    else
        reopened(request);
}

static void reset_owners(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    state_replace_owner(nfs, state);
    list_for_each (holder, &state->holders, struct nfs4_lock_holder, link)
        holder_rename(nfs, holder);
}

static void reclaim_ended(struct nfs4_request *request, int error)
{
    struct nfs4 *nfs = request->nfs;
    struct nfs4_open_state *state = request->state;

    holder_leave(request);
    if (error == -EAGAIN) {
        reset_owners(nfs, state);
        list_append(&nfs->to_reclaim, &state->reclaim_link);
    } else if (error && request->open.checked) {
        state_abandon(nfs, state);
    } else if (error) {
        state_drop(nfs, state);
    }
    nfs->reclaiming--;
    reclaim_run(nfs);
}

void reclaim_run(struct nfs4 *nfs)
{
    static const struct nfs4_step open_step = {.build = build_open,
                                               .reply = read_open,
                                               .change = V4_OPEN,
                                               .exactly_once = true,
                                               .sequenced = true};

    while (nfs->reclaiming < RECLAIMS_AT_ONCE && !nfs->client.interrupted &&
           !list_is_empty(&nfs->to_reclaim)) {
        struct nfs4_open_state *state =
            container_of(list_pop(&nfs->to_reclaim), struct nfs4_open_state, reclaim_link);

        if (state->closing || !state->access) {
            state->access = 0;
            continue;
        }

        struct nfs4_request *request = state_request_new(nfs, state);

        nfs->reclaiming++;
        request->recovery = true;
        request->ended = reclaim_ended;
        request->open.access = state->access;
        request_run(request, &open_step);
    }
    if (nfs->reclaiming == 0)
        client_reclaimed(nfs);
}

void reclaim_prepare(struct nfs4 *nfs, bool possible)
{
    nfs->spare_owner_count = 0;
    table_for_each (link, &nfs->states) {
        struct nfs4_open_state *state =
            state_ref(container_of(link, struct nfs4_open_state, by_handle));

        list_remove(&state->reclaim_link);
        reset_owners(nfs, state);
        if (possible)
            list_append(&nfs->to_reclaim, &state->reclaim_link);
        else
            state_drop(nfs, state);
        state_unref(nfs, state);
    }
}

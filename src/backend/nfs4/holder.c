/*
 * Who holds which locks. Each holder's ranges mirror what the server has granted, so that they can
 * be reclaimed, and so that the unlock which comes with every close costs nothing when there is
 * nothing to release. A holder lives while it has a range or a request.
 */
#include "state.h"

#include <fcntl.h>
#include <stdlib.h>

static bool overlaps(const struct nfs4_lock_range *range, const struct backend_file_lock *lock)
{
    return range->first <= lock->last && lock->first <= range->last;
}

bool holder_has_any_of(const struct nfs4_lock_holder *holder, const struct backend_file_lock *lock)
{
    for (size_t i = 0; i < holder->range_count; i++) {
        if (overlaps(&holder->ranges[i], lock))
            return true;
    }
    return false;
}

/* As fcntl(2) does: the lock replaces what it overlaps, and joins neighbours of its type. */
void holder_record(struct nfs4_lock_holder *holder, const struct backend_file_lock *lock)
{
    struct nfs4_lock_range *ranges = xreallocarray(NULL, holder->range_count + 2, sizeof(*ranges));
    struct nfs4_lock_range added = {lock->first, lock->last, lock->type};
    size_t count = 0;

    for (size_t i = 0; i < holder->range_count; i++) {
        struct nfs4_lock_range old = holder->ranges[i];

        if (old.type == lock->type && old.first <= lock->last + 1 && lock->first <= old.last + 1) {
            added.first = min_u64(added.first, old.first);
            added.last = max_u64(added.last, old.last);
        } else if (!overlaps(&old, lock)) {
            ranges[count++] = old;
        } else {
            if (old.first < lock->first)
                ranges[count++] = (struct nfs4_lock_range){old.first, lock->first - 1, old.type};
            if (old.last > lock->last)
                ranges[count++] = (struct nfs4_lock_range){lock->last + 1, old.last, old.type};
        }
    }
    if (lock->type != F_UNLCK)
        ranges[count++] = added;
    free(holder->ranges);
    holder->ranges = ranges;
    holder->range_count = count;
}

lock_owner4 holder_wire_owner(const struct nfs4 *nfs, const uint64_t *name)
{
    return (lock_owner4){nfs->client.id, {sizeof(*name), (char *)name}};
}

void holder_rename(struct nfs4 *nfs, struct nfs4_lock_holder *holder)
{
    holder->name = ++nfs->last_owner_name;
    holder->seqid = 0;
    holder->known = false;
}

struct nfs4_lock_holder *holder_find(const struct nfs4 *nfs, const struct backend_op *op)
{
    const struct backend_handle *handle = &nfs4_file_of(op)->state->handle;
    struct nfs4_open_state *state = NULL;

    while ((state = state_next_of(nfs, handle->bytes, handle->length, state))) {
        list_for_each (holder, &state->holders, struct nfs4_lock_holder, link) {
            if (holder->owner == op->lock.owner && holder->is_flock == op->lock.is_flock &&
                !state->lost)
                return holder;
        }
    }
    return NULL;
}

struct nfs4_lock_holder *holder_new(struct nfs4 *nfs, const struct backend_op *op)
{
    struct nfs4_lock_holder *holder = xzalloc(sizeof(*holder));

    holder->state = state_ref(nfs4_file_of(op)->state);
    holder->owner = op->lock.owner;
    holder->is_flock = op->lock.is_flock;
    holder_rename(nfs, holder);
    list_append(&holder->state->holders, &holder->link);
    return holder;
}

static bool build_release(struct nfs4_request *request, struct nfs4_compound *compound)
{
    lock_owner4 owner = holder_wire_owner(request->nfs, &request->lock_owner);

    if (request->generation != request->nfs->client.generation) {
        request_end(request, 0);
        return false;
    }
    /* It needs no PUTFH, and after one nfs-ganesha 4.3 drops a reference and soon crashes. */
    client_release_lock_owner(request->nfs, compound, &owner, &request->stateid);
    return true;
}

static void free_if_unused(struct nfs4 *nfs, struct nfs4_lock_holder *holder)
{
    static const struct nfs4_step release_step = {.build = build_release,
                                                  .reply = request_end_regardless};

    if (holder->requests > 0 || holder->range_count > 0)
        return;
    if (holder->known) {
        struct nfs4_request *request = state_request_new(nfs, holder->state);

        request->lock_owner = holder->name;
        request->stateid = holder->stateid;
        request->generation = nfs->client.generation;
        request_run(request, &release_step);
    }
    list_remove(&holder->link);
    state_unref(nfs, holder->state);
    free(holder->ranges);
    free(holder);
}

bool holders_forget(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    bool had_any = false;

    list_for_each (holder, &state->holders, struct nfs4_lock_holder, link) {
        had_any |= holder->range_count > 0;
        holder->range_count = 0;
        holder_rename(nfs, holder);
        free_if_unused(nfs, holder);
    }
    return had_any;
}

void holder_join(struct nfs4_request *request, struct nfs4_lock_holder *holder)
{
    request->holder = holder;
    state_enter(request, state_ref(holder->state));
    holder->requests++;
}

void holder_leave(struct nfs4_request *request)
{
    if (!request->holder)
        return;
    request->holder->requests--;
    free_if_unused(request->nfs, request->holder);
    request->holder = NULL;
}

/*
 * Who holds which locks. Each holder's ranges mirror what the server has granted, so that they can
 * be reclaimed, and so that the unlock which comes with every close costs nothing when there is
 * nothing to release. A holder lives while it has a range or a request.
 */
#include "state.h"

#include <stdlib.h>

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
            if (holder->owner == op->lock.owner && holder->is_flock == op->lock.is_flock)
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
    holder->pid = op->lock.pid;
    holder_rename(nfs, holder);
    list_append(&holder->state->holders, &holder->link);
    return holder;
}

static bool build_release(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (request->generation != request->nfs->client.generation) {
        request_end(request, 0);
        return false;
    }
    /* It needs no PUTFH, and after one nfs-ganesha 4.3 drops a reference and soon crashes. */
    if (client_has_sessions(request->nfs))
        put_stateid(compound_add(compound, V4_FREE_STATEID), &request->stateid);
    else
        put_owner(compound_add(compound, V4_RELEASE_LOCKOWNER), request->nfs->client.id,
                  request->lock_owner);
    return true;
}

static void free_if_unused(struct nfs4 *nfs, struct nfs4_lock_holder *holder)
{
    static const struct nfs4_step release_step = {.build = build_release,
                                                  .reply = request_end_regardless};

    if (holder->requests > 0 || holder->ranges.count > 0)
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
    ranges_clear(&holder->ranges);
    free(holder);
}

static bool serves_another(const struct nfs4_file *file, pid_t pid)
{
    list_for_each (holder, &file->state->holders, struct nfs4_lock_holder, link)
        if (holder->file == file && holder->ranges.count > 0 && holder->pid != pid)
            return true;
    return false;
}

/* Its process may write through any of the user's files, but for those that another has locked. */
void holder_lose(struct nfs4 *nfs, struct nfs4_lock_holder *holder)
{
    struct nfs4_open_state *state = holder->state;

    if (holder->ranges.count > 0) {
        ranges_clear(&holder->ranges);
        list_for_each (file, &state->files, struct nfs4_file, link)
            file->lost |= !serves_another(file, holder->pid);
        if (holder->file)
            holder->file->lost = true;
        if (!nfs->client.leaving)
            nfs_log_lost_lock(state->name ? state->name : "a file");
    }
    holder_rename(nfs, holder);
    free_if_unused(nfs, holder);
}

void holder_abandon(struct nfs4 *nfs, struct nfs4_lock_holder *holder)
{
    if (holder->known)
        close_send_unlock(state_request_new(nfs, holder->state), holder);
    holder_lose(nfs, holder);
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

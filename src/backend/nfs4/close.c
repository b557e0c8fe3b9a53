/*
 * Gives state back to the server, with nobody waiting. If a call went unanswered, its sequence
 * number may or may not be used up. The higher number is tried first, because the server would take
 * the lower one for a copy of that call.
 */
#include "state.h"

#define ATTEMPTS_MAX 4

static bool build_free(struct nfs4_request *request, struct nfs4_compound *compound)
{
    put_stateid(compound_add(compound, V4_FREE_STATEID), &request->stateid);
    return true;
}

void close_free_stateid(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_free, .reply = request_end_regardless};

    request_run(request, &step);
}

static void try_other_numbers(struct nfs4_request *request, const struct nfs4_reply *reply,
                              uint32_t *seqid)
{
    if (reply->status == NFS4ERR_BAD_SEQID && request->close.attempts++ == 0) {
        --*seqid;
        request_run(request, request->step);
    } else if (reply->status == NFS4ERR_OLD_STATEID && request->close.attempts++ < ATTEMPTS_MAX) {
        request->stateid.seqid++;
        request_run(request, request->step);
    } else if (status_says_revoked(reply->status) && client_has_sessions(request->nfs)) {
        close_free_stateid(request);
    } else {
        request_end(request, 0);
    }
}

static bool end_if_void(struct nfs4_request *request)
{
    if (request->generation == request->nfs->client.generation)
        return false;
    request_end(request, 0);
    return true;
}

static bool build_unlock(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (end_if_void(request))
        return false;
    compound_put_handle(compound, &request->state->handle);
    compound_unlock(compound, request->close.lock_seqid, &request->stateid, 0, INT64_MAX);
    request->lock_seqid = &request->close.lock_seqid;
    return true;
}

static void read_unlock(struct nfs4_request *request, struct nfs4_reply *reply)
{
    try_other_numbers(request, reply, &request->close.lock_seqid);
}

void close_send_unlock(struct nfs4_request *request, const struct nfs4_lock_holder *holder)
{
    static const struct nfs4_step step = {
        .build = build_unlock, .reply = read_unlock, .change = V4_LOCKU, .sequenced = true};

    request->generation = request->nfs->client.generation;
    request->stateid = holder->stateid;
    request->close.lock_seqid = holder->seqid + 1;
    request_run(request, &step);
}

static bool build_delegation_return(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (end_if_void(request))
        return false;
    compound_put_handle(compound, &request->delegated_file);
    put_stateid(compound_add(compound, V4_DELEGRETURN), &request->stateid);
    return true;
}

void close_return_delegation(const struct nfs4_request *opening, const struct nfs4_opened *opened,
                             const struct backend_handle *handle)
{
    static const struct nfs4_step step = {.build = build_delegation_return,
                                          .reply = request_end_regardless};

    if (!opened->is_delegated)
        return;

    struct nfs4_request *request = state_request_new(opening->nfs, opening->state);

    request->generation = opening->generation;
    request->stateid = opened->delegation;
    request->delegated_file = *handle;
    request_run(request, &step);
}

void close_add(struct nfs4_request *request, struct nfs4_compound *compound,
               const struct backend_handle *handle)
{
    compound_put_handle(compound, handle);
    xdr_put_u32(compound_add(compound, V4_CLOSE), request->state->owner.seqid);
    put_stateid(compound->writer, &request->stateid);
    request->open_seqid = &request->state->owner.seqid;
}

static bool build_close(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (end_if_void(request))
        return false;
    close_add(request, compound, &request->state->handle);
    return true;
}

static void read_close(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (reply->status != NFS4_OK)
        request->state->owner_in_doubt = true;
    try_other_numbers(request, reply, &request->state->owner.seqid);
}

static void close_ended(struct nfs4_request *request, int error)
{
    (void)error;
    request->state->access = 0;
}

void close_send(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_close,
                                          .reply = read_close,
                                          .change = V4_CLOSE,
                                          .exactly_once = true,
                                          .sequenced = true};

    if (request->state->owner_in_doubt)
        request->state->owner.seqid++;
    request->generation = request->nfs->client.generation;
    request->stateid = request->state->stateid;
    request->ended = close_ended;
    request_run(request, &step);
}

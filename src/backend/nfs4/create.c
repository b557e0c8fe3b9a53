/*
 * Creates regular files. GUARDED takes one round trip, and a re-sent copy is answered from the
 * server's record of the session or the open-owner. EXCLUSIVE leaves proof in the file itself,
 * which also survives a restart, but most servers keep it in the times, which must be set
 * afterwards. So must the mode on 4.0. It is used for a new owner, of which there is no record yet
 * and which needs a second call anyway. And for O_EXCL, until GUARDED with a birthmark can do that.
 */
#include "state.h"

#include <errno.h>
#include <fcntl.h>

#define SET_TIMES_NOW (SET_ATIME_NOW | SET_MTIME_NOW)

static const struct nfs4_step create_step, settle_step;

static void finish(struct nfs4_request *request)
{
    if (request->op->kind == OP_CREATE)
        file_new(request);
    request_end(request, 0);
}

static bool is_exclusive(const struct backend_op *op)
{
    return op->kind != OP_CREATE || (op->flags & O_EXCL);
}

static void choose_birthmark(struct nfs4_request *request)
{
    request->open.is_marked = true;
    request->open.birthmark = birthmark_new(&request->nfs->birthmarks, request->nfs->loop);
}

static void give_up_birthmarks(struct nfs4_request *request)
{
    request->nfs->birthmarks.state = BIRTHMARKS_LOST;
    request->open.is_marked = false;
}

static void learn_from_times(struct nfs4_request *request)
{
    birthmarks_learn(&request->nfs->birthmarks, request->nfs->loop, &request->op->attr,
                     request->open.is_marked ? &request->open.birthmark : NULL);
}

static void put_unset_attributes(const struct nfs4_request *request, struct rpc_writer *writer)
{
    unsigned set = request->open.unset;
    struct backend_attr attr = {.mode = request->op->mode, .atime = request->open.birthmark};

    if (request->open.is_marked)
        set = (set & ~SET_ATIME_NOW) | SET_ATIME;
    put_attributes_to_set(writer, set, &attr, NULL, NULL);
}

static bool build_settle(struct nfs4_request *request, struct nfs4_compound *compound)
{
    /* If the server has lost the open, the file is still there, and is used without state. */
    if (request->generation != request->nfs->client.generation)
        request->open.unconfirmed = false;
    compound_put_handle(compound, &request->state->handle);
    if (request->open.unconfirmed)
        open_add_confirm(request, compound);
    if (request->open.unset) {
        put_stateid(compound_add(compound, V4_SETATTR), &(struct nfs4_stateid){0});
        put_unset_attributes(request, compound->writer);
    }
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_settle(struct nfs4_request *request, struct nfs4_reply *reply)
{
    bool was_confirming = request->open.unconfirmed;
    bool was_refused =
        reply->failed == V4_SETATTR && request->open.unset && nfs_is_refusal(reply_error(reply));

    if (was_confirming && open_read_confirm(request, reply))
        open_record(request);
    /* The file is made, so a server that keeps its own mode or times for it fails nothing. */
    if (was_refused && request->open.is_marked)
        give_up_birthmarks(request);
    else if (was_refused)
        request->open.unset = request->open.unset & SET_MODE ? request->open.unset & ~SET_MODE : 0;
    if (request_read_attr(request, reply, &request->op->attr)) {
        if (request->open.unset & SET_TIMES_NOW)
            learn_from_times(request);
        finish(request);
    } else if (was_confirming || was_refused) {
        request_run(request, &settle_step);
    } else {
        request_end(request, reply_error(reply));
    }
}

static const struct nfs4_step settle_step = {
    .build = build_settle, .reply = read_settle, .change = V4_OPEN_CONFIRM, .sequenced = true};

static bool build_create(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    if (!request->state->owner.confirmed && !request->resent && !request->open.never_exclusive) {
        request->open.exclusive = true;
        request->open.is_marked = false;
    }
    compound_put_object(compound, &op->target);

    struct rpc_writer *open = open_add(request, compound);
    uint32_t how = !request->open.exclusive            ? GUARDED4
                   : client_has_sessions(request->nfs) ? EXCLUSIVE4_1
                                                       : EXCLUSIVE4;

    xdr_put_u32(open, OPEN4_CREATE);
    xdr_put_u32(open, how);
    if (how != GUARDED4)
        xdr_put_u64(open, request->open.verifier);
    if (how != EXCLUSIVE4)
        put_attributes_of_new_file(open, op,
                                   request->open.is_marked ? &request->open.birthmark : NULL,
                                   request->sends_umask);
    xdr_put_u32(open, CLAIM_NULL);
    xdr_put_string(open, op->name);
    request->open.unset =
        (how == EXCLUSIVE4 ? SET_MODE : 0) | (how == GUARDED4 ? 0 : SET_TIMES_NOW);
    compound_describe(compound);
    compound_put_object(compound, &op->target);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static bool build_find(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    compound_lookup(compound, request->op->name);
    compound_describe(compound);
    return true;
}

/* The server has lost the first copy's open, so its file is used without state. */
static void read_find(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_op *op = request->op;

    if (!request_read_description(request, reply) ||
        !birthmark_is_on(&op->attr, request->open.birthmark)) {
        request_end(request, -EEXIST);
        return;
    }
    state_set_handle(request->nfs, request->state, op->handle.bytes, op->handle.length);
    finish(request);
}

bool create_gives_up_umask(struct nfs4_request *request, const struct nfs4_reply *reply)
{
    if (!request->sends_umask || reply->status != NFS4ERR_ATTRNOTSUPP)
        return false;
    request->sends_umask = false;
    return true;
}

static void read_refusal(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step find_step = {.build = build_find, .reply = read_find};
    bool is_unsupported = reply->status == NFS4ERR_NOTSUPP ||
                          reply->status == NFS4ERR_ATTRNOTSUPP || reply->status == NFS4ERR_INVAL;

    if (state_recover(request, reply, &create_step))
        return;
    if (create_gives_up_umask(request, reply)) {
        request_run(request, &create_step);
    } else if (request->open.is_marked && request->resent && reply->status == NFS4ERR_EXIST) {
        request_run(request, &find_step);
    } else if (request->open.is_marked && (is_unsupported || reply->status == NFS4ERR_PERM)) {
        give_up_birthmarks(request);
        request->open.exclusive = true;
        request_run(request, &create_step);
    } else if (request->open.exclusive && is_unsupported) {
        request->open.exclusive = false;
        request->open.never_exclusive = true;
        request_run(request, &create_step);
    } else if (reply->failed == V4_OPEN &&
               (reply->status == NFS4ERR_ISDIR || reply->status == NFS4ERR_SYMLINK ||
                reply->status == NFS4ERR_WRONG_TYPE)) {
        request_end(request, -EEXIST);
    } else {
        request_end(request, reply_error(reply));
    }
}

/* Whether both times are those of the creation, and so hold no verifier. */
static bool has_true_times(const struct backend_attr *attr)
{
    return attr->atime.seconds == attr->ctime.seconds && attr->mtime.seconds == attr->ctime.seconds;
}

static void read_create(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_op *op = request->op;
    struct nfs4_open_state *state = request->state;
    const struct nfs4_opened *opened = open_read(request, reply);

    if (!opened) {
        read_refusal(request, reply);
        return;
    }
    if (!reply_handle(reply, &op->handle)) {
        state->owner_in_doubt = true;
        request_end(request, -EIO);
        return;
    }
    state_set_handle(request->nfs, state, op->handle.bytes, op->handle.length);
    close_return_delegation(request, opened, &op->handle);
    if (!request->open.unconfirmed)
        open_record(request);

    bool described = request_read_attr(request, reply, &op->attr);

    request_read_directory(request, reply, &opened->change, &op->dir_before, &op->dir_attr);
    if (described && has_true_times(&op->attr))
        request->open.unset &= ~SET_TIMES_NOW;
    if (request->open.is_marked)
        learn_from_times(request);
    else if ((request->open.unset & SET_TIMES_NOW) && is_exclusive(op) &&
             request->nfs->birthmarks.state == BIRTHMARKS_ON_TRIAL)
        choose_birthmark(request);
    if (!described || request->open.unconfirmed || request->open.unset)
        request_run(request, &settle_step);
    else
        finish(request);
}

static const struct nfs4_step create_step = {.build = build_create,
                                             .reply = read_create,
                                             .change = V4_OPEN,
                                             .exactly_once = true,
                                             .sequenced = true};

static void send_create(struct nfs4_request *request)
{
    request_run(request, &create_step);
}

void start_create(struct nfs4_request *request)
{
    struct nfs4 *nfs = request->nfs;
    const struct backend_op *op = request->op;

    state_enter(request, state_new(nfs, op->credentials));
    request->sends_umask = op->umasked_bits && takes_umask(&nfs->supported);
    request->state->gid = op->target.gid;
    state_set_name(request->state, &op->target, op->name);
    request->open.access = share_access_of(op->kind == OP_CREATE ? op->flags : O_WRONLY);
    if (is_exclusive(op) && nfs->birthmarks.state == BIRTHMARKS_KEPT)
        choose_birthmark(request);
    else
        request->open.exclusive = is_exclusive(op);
    request->open.verifier = nfs_create_verifier();
    state_take_turn(request, send_create);
}

/*
 * Creates regular files. GUARDED takes one round trip, and a re-sent copy is answered from the
 * server's record of the session or the open-owner. EXCLUSIVE leaves proof in the file itself,
 * which also survives a restart, but the mode and the times must be set afterwards. It is used for
 * O_EXCL, and for a new owner, of which there is no record yet and which needs a second call
 * anyway.
 */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

static const struct nfs4_step create_step, settle_step;

static void finish(struct nfs4_request *request)
{
    if (request->op->kind == OP_CREATE)
        request->op->file = (struct backend_file *)file_new(request->state, &request->op->attr);
    request_end(request, 0);
}

static bool build_settle(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct backend_attr attr = {.mode = request->op->mode};

    /* If the server has lost the open, the file is still there, and is used without state. */
    if (request->generation != request->nfs->client.generation)
        request->open.unconfirmed = false;
    compound_put_handle(compound, &request->state->handle);
    if (request->open.unconfirmed)
        open_add_confirm(request, compound);
    if (request->open.exclusive)
        compound_add(compound, V4_SETATTR, opsetattr)->obj_attributes = attributes_to_set(
            compound, SET_MODE | SET_ATIME_NOW | SET_MTIME_NOW, &attr, NULL, NULL);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_settle(struct nfs4_request *request, struct nfs4_reply *reply)
{
    bool was_confirming = request->open.unconfirmed;

    if (was_confirming && open_read_confirm(request, reply))
        open_record(request);
    if (request_read_attr(request, reply, &request->op->attr))
        finish(request);
    else if (was_confirming)
        request_run(request, &settle_step);
    else
        request_end(request, reply_error(reply));
}

static const struct nfs4_step settle_step = {
    .build = build_settle, .reply = read_settle, .change = V4_OPEN_CONFIRM, .sequenced = true};

static bool build_create(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;
    struct backend_attr attr = {.mode = op->mode};

    if (!request->state->owner.confirmed && !request->resent && !request->open.never_exclusive)
        request->open.exclusive = true;
    compound_put_object(compound, &op->target);

    OPEN4args *open = open_add(request, compound, request->open.access);
    createhow4 *how = &open->openhow.openflag4_u.how;

    open->claim = (open_claim4){CLAIM_NULL, {.file = compound_string(op->name)}};
    open->openhow.opentype = OPEN4_CREATE;
    how->mode = request->open.exclusive ? EXCLUSIVE4 : GUARDED4;
    if (request->open.exclusive)
        memcpy(how->createhow4_u.createverf, &request->open.verifier, sizeof(verifier4));
    else
        how->createhow4_u.createattrs = attributes_to_set(compound, SET_MODE, &attr, NULL, NULL);
    compound_describe(compound);
    compound_put_object(compound, &op->target);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_refusal(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (state_recover(request, reply, &request->state->stateid, &create_step))
        return;
    if (request->open.exclusive &&
        (reply->status == NFS4ERR_NOTSUPP || reply->status == NFS4ERR_INVAL)) {
        request->open.exclusive = false;
        request->open.never_exclusive = true;
        request_run(request, &create_step);
    } else if (reply->failed == V4_OPEN &&
               (reply->status == NFS4ERR_ISDIR || reply->status == NFS4ERR_SYMLINK ||
                reply->status == V4ERR_WRONG_TYPE)) {
        request_end(request, -EEXIST);
    } else {
        request_end(request, reply_error(reply));
    }
}

static void read_create(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_op *op = request->op;
    struct nfs4_open_state *state = request->state;
    const OPEN4resok *opened = open_read(request, reply);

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
    if (!request->open.unconfirmed)
        open_record(request);

    bool described = request_read_attr(request, reply, &op->attr);

    request_read_directory(request, reply, &opened->cinfo, &op->dir_before, &op->dir_attr);
    if (!described || request->open.unconfirmed || request->open.exclusive)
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
    uint64_t unique[2] = {nfs->client.verifier, ++nfs->last_owner_name};

    state_enter(request, state_new(nfs, op->credentials));
    request->state->gid = op->target.gid;
    state_set_name(request->state, &op->target, op->name);
    request->open.access = share_access_of(op->kind == OP_CREATE ? op->flags : O_WRONLY);
    request->open.exclusive = op->kind != OP_CREATE || (op->flags & O_EXCL);
    /* Servers keep it as two times, and some file systems cannot hold negative ones. */
    request->open.verifier = stable_hash(unique, sizeof(unique)) & UINT64_C(0x7fffff7f7fffff7f);
    state_take_turn(request, send_create);
}

/* File data. Each copy of a call takes the stateid anew, and none is sent once a lock is lost. */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

static bool begin_io(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (request->state->lost) {
        request_end(request, -EIO);
        return false;
    }
    compound_put_handle(compound, &request->state->handle);
    return true;
}

static void fail_io(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (!state_recover(request, reply, &request->state->stateid, request->step))
        request_end(request, reply_error(reply));
}

static void start_io(struct nfs4_request *request, const struct nfs4_step *step)
{
    state_enter(request, state_ref(nfs4_file_of(request->op)->state));
    request_run(request, step);
}

static bool build_read(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    if (!begin_io(request, compound))
        return false;
    *compound_add(compound, V4_READ, opread) =
        (READ4args){state_for_io(request, OPEN4_SHARE_ACCESS_READ), op->offset,
                    min_u64(op->size, request->nfs->backend.max_read)};
    return true;
}

static void read_read(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const nfs_resop4 *result = reply_next(reply, V4_READ);
    struct backend_op *op = request->op;

    if (!result) {
        fail_io(request, reply);
        return;
    }

    const READ4resok *ok = &result->nfs_resop4_u.opread.READ4res_u.resok4;

    if (ok->data.data_len > op->size) {
        request_end(request, -EIO);
        return;
    }
    op->count = ok->data.data_len;
    op->end_of_file = ok->eof;
    if (op->count > 0)
        op->data = memcpy(xmalloc(op->count), ok->data.data_val, op->count);
    request_end(request, 0);
}

void start_read(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_read, .reply = read_read};

    start_io(request, &step);
}

static bool build_write(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    if (!begin_io(request, compound))
        return false;
    *compound_add(compound, V4_WRITE, opwrite) = (WRITE4args){
        state_for_io(request, OPEN4_SHARE_ACCESS_WRITE),
        op->offset,
        op->flags & (O_SYNC | O_DSYNC) ? FILE_SYNC4 : UNSTABLE4,
        {min_u64(op->size, request->nfs->backend.max_write), (char *)op->source},
    };
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_write(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const nfs_resop4 *result = reply_next(reply, V4_WRITE);
    struct backend_op *op = request->op;

    if (!result) {
        fail_io(request, reply);
        return;
    }

    const WRITE4resok *ok = &result->nfs_resop4_u.opwrite.WRITE4res_u.resok4;

    if (ok->count > op->size) {
        request_end(request, -EIO);
        return;
    }
    op->count = ok->count;
    op->stable = ok->committed == FILE_SYNC4;
    memcpy(&op->write_verifier, ok->writeverf, sizeof(op->write_verifier));
    request_read_attr(request, reply, &op->attr);
    request_end(request, 0);
}

void start_write(struct nfs4_request *request)
{
    static const struct nfs4_step step = {
        .build = build_write, .reply = read_write, .change = V4_WRITE};

    nfs4_file_of(request->op)->untouched = false;
    start_io(request, &step);
}

static bool build_commit(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (!begin_io(request, compound))
        return false;
    compound_add_op(compound, V4_COMMIT);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_commit(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const nfs_resop4 *result = reply_next(reply, V4_COMMIT);
    struct backend_op *op = request->op;

    if (result) {
        memcpy(&op->write_verifier, result->nfs_resop4_u.opcommit.COMMIT4res_u.resok4.writeverf,
               sizeof(op->write_verifier));
        request_read_attr(request, reply, &op->attr);
    }
    request_end(request, result ? 0 : reply_error(reply));
}

void start_commit(struct nfs4_request *request)
{
    static const struct nfs4_step step = {
        .build = build_commit, .reply = read_commit, .change = V4_COMMIT};

    start_io(request, &step);
}

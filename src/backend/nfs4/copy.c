/*
 * Copies on the server, on 4.2 (RFC 7862): by sharing blocks if it can, and otherwise by a COPY
 * that it finishes before it answers. Where neither serves, -EOPNOTSUPP has the kernel read and
 * write the same bytes instead, which also finds out what is wrong with either file.
 */
#include "state.h"

#include <errno.h>

/* Little enough that a slow disk is done long before the call times out. */
#define COPY_MAX ((size_t)64 << 20)

static const struct nfs4_step copy_step;

static bool add_transfer(struct nfs4_request *request, struct nfs4_compound *compound, size_t size)
{
    const struct backend_op *op = request->op;
    const struct nfs4_file *source = (const struct nfs4_file *)op->source_file;
    struct nfs4_stateid reading = io_stateid(request->nfs, source, OPEN4_SHARE_ACCESS_READ);

    if (source->lost) {
        request_end(request, -EIO);
        return false;
    }
    compound_put_handle(compound, &source->state->handle);
    compound_add(compound, V4_SAVEFH);
    if (!io_begin(request, compound, OPEN4_SHARE_ACCESS_WRITE))
        return false;

    struct rpc_writer *transfer = compound_add(compound, request->step->change);

    put_stateid(transfer, &reading);
    put_stateid(transfer, &request->stateid);
    xdr_put_u64(transfer, op->source_offset);
    xdr_put_u64(transfer, op->offset);
    xdr_put_u64(transfer, size);
    return true;
}

static bool build_clone(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (!add_transfer(request, compound, request->op->size))
        return false;
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void run_copy(struct nfs4_request *request)
{
    if (request->nfs->lacks_copy)
        request_end(request, -EOPNOTSUPP);
    else
        request_run(request, &copy_step);
}

/* A server refuses to clone what is not whole blocks, or lies on two file systems. */
static void read_clone(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_op *op = request->op;

    if (!reply_next(reply, V4_CLONE)) {
        request->nfs->lacks_clone |= reply_is_unsupported(reply);
        run_copy(request);
        return;
    }
    op->count = op->size;
    request_read_attr(request, reply, &op->attr);
    request_end(request, 0);
}

static bool build_copy(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (!add_transfer(request, compound, min_u64(request->op->size, COPY_MAX)))
        return false;
    xdr_put_u32(compound->writer, true); /* in order, so that a short copy is a beginning */
    xdr_put_u32(compound->writer, true); /* finished before the reply */
    xdr_put_u32(compound->writer, 0);    /* from no other server */
    compound_commit(compound);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static int refusal_of_copy(struct nfs4_request *request, const struct nfs4_reply *reply)
{
    int error = reply_error(reply);

    request->nfs->lacks_copy |= reply_is_unsupported(reply);
    /* These may have come after a part was copied. */
    return error == -ENOSPC || error == -EDQUOT || error == -EFBIG || reply->status == NFS4ERR_IO
               ? error
               : -EOPNOTSUPP;
}

static void read_copy(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *copy = reply_next(reply, V4_COPY);
    const struct nfs4_result *commit = reply_next(reply, V4_COMMIT);
    struct backend_op *op = request->op;

    if (!copy) {
        request_end(request, refusal_of_copy(request, reply));
    } else if (copy->written.goes_on || copy->written.count > op->size) {
        request->nfs->lacks_copy = true;
        request_end(request, -EIO);
    } else if (!copy->written.is_stable &&
               (!commit || commit->written.verifier != copy->written.verifier)) {
        /* What may be lost is copied again, until that proves useless. */
        if (request->copies_lost++ < 2)
            request_run_later(request);
        else
            request_end(request, reply_error(reply));
    } else {
        op->count = copy->written.count;
        request_read_attr(request, reply, &op->attr);
        request_end(request, 0);
    }
}

static const struct nfs4_step copy_step = {
    .build = build_copy, .reply = read_copy, .change = V4_COPY, .exactly_once = true};

void start_copy(struct nfs4_request *request)
{
    static const struct nfs4_step clone_step = {
        .build = build_clone, .reply = read_clone, .change = V4_CLONE, .exactly_once = true};

    nfs4_file_of(request->op)->untouched = false;
    /* To both operations, a length of 0 means the whole rest of the file. */
    if (request->op->size == 0)
        request_end(request, 0);
    else if (request->nfs->lacks_clone)
        run_copy(request);
    else
        request_run(request, &clone_step);
}

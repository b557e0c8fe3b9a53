/* File data. Each copy of a call takes the stateid anew, and none is sent once a lock is lost. */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

static bool is_locked(const struct nfs4_open_state *state)
{
    return !list_is_empty(&state->holders);
}

static struct nfs4_stateid stateid_of(const struct nfs4_file *file)
{
    list_for_each (holder, &file->state->holders, struct nfs4_lock_holder, link)
        if (holder->file == file && holder->known && holder->ranges.count > 0)
            return holder->stateid;
    return file->state->stateid;
}

struct nfs4_stateid io_stateid(const struct nfs4 *nfs, const struct nfs4_file *file,
                               uint32_t access)
{
    if (!(file->state->access & access))
        return (struct nfs4_stateid){0};

    struct nfs4_stateid stateid = stateid_of(file);
    /* This means whichever is current, so that a lock that overtakes the call does not fail it. */
    if (client_has_sessions(nfs))
        stateid.seqid = 0;
    return stateid;
}

bool io_begin(struct nfs4_request *request, struct nfs4_compound *compound, uint32_t access)
{
    const struct nfs4_file *file = nfs4_file_of(request->op);
    struct nfs4 *nfs = request->nfs;

    if (file->lost) {
        request_end(request, -EIO);
        return false;
    }
    /* With neither a session nor a stateid, nothing else stops it once the lease has run out. */
    if (!client_has_sessions(nfs) && !(file->state->access & access) && is_locked(file->state))
        xdr_put_u64(compound_add(compound, V4_RENEW), nfs->client.id);
    compound_put_handle(compound, &file->state->handle);
    request->stateid = io_stateid(nfs, file, access);
    return true;
}

void io_fail(struct nfs4_request *request, const struct nfs4_reply *reply)
{
    if (!state_recover(request, reply, request->step))
        request_end(request, reply_error(reply));
}

void io_start(struct nfs4_request *request, const struct nfs4_step *step)
{
    state_enter(request, state_ref(nfs4_file_of(request->op)->state));
    request_run(request, step);
}

static bool build_read(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    /* A peek goes with the anonymous stateid, and says which version it has read. */
    if (!op->file) {
        compound_put_object(compound, &op->target);
        compound_getattr(compound, FILE_ATTRIBUTES);
    } else if (!io_begin(request, compound, OPEN4_SHARE_ACCESS_READ)) {
        return false;
    }

    struct rpc_writer *read = compound_add(compound, V4_READ);

    put_stateid(read, &request->stateid);
    xdr_put_u64(read, op->offset);
    xdr_put_u32(read, min_u64(op->size, request->nfs->backend.max_read));
    return true;
}

static void read_read(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_op *op = request->op;

    if (!op->file)
        request_read_attr(request, reply, &op->attr);
    const struct nfs4_result *result = reply_next(reply, V4_READ);
    if (!result) {
        io_fail(request, reply);
        return;
    }
    if (result->read.data.length > op->size) {
        request_end(request, -EIO);
        return;
    }
    op->count = result->read.data.length;
    op->end_of_file = result->read.end;
    if (op->count > 0)
        op->data = memcpy(xmalloc(op->count), result->read.data.data, op->count);
    request_end(request, 0);
}

void start_read(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_read, .reply = read_read};

    (request->op->file ? io_start : request_run)(request, &step);
}

static bool build_write(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    if (!io_begin(request, compound, OPEN4_SHARE_ACCESS_WRITE))
        return false;

    struct rpc_writer *write = compound_add(compound, V4_WRITE);

    put_stateid(write, &request->stateid);
    xdr_put_u64(write, op->offset);
    xdr_put_u32(write, op->flags & (O_SYNC | O_DSYNC) ? FILE_SYNC4 : UNSTABLE4);
    xdr_put_bytes(write, op->source, min_u64(op->size, request->nfs->backend.max_write));
    if (op->set) {
        put_stateid(compound_add(compound, V4_SETATTR), &(struct nfs4_stateid){0});
        put_attributes_to_set(compound->writer, op->set, &op->new_attr, NULL, NULL);
    }
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_write(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_WRITE);
    struct backend_op *op = request->op;

    if (!result) {
        io_fail(request, reply);
        return;
    }
    if (result->written.count > op->size) {
        request_end(request, -EIO);
        return;
    }
    op->count = result->written.count;
    op->stable = result->written.is_stable;
    op->write_verifier = result->written.verifier;
    op->times_were_set = reply_next(reply, V4_SETATTR) != NULL;
    request_read_attr(request, reply, &op->attr);
    request_end(request, 0);
}

void start_write(struct nfs4_request *request)
{
    static const struct nfs4_step step = {
        .build = build_write, .reply = read_write, .change = V4_WRITE};

    nfs4_file_of(request->op)->untouched = false;
    io_start(request, &step);
}

static bool build_commit(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (!io_begin(request, compound, OPEN4_SHARE_ACCESS_WRITE))
        return false;
    compound_commit(compound);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_commit(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_COMMIT);
    struct backend_op *op = request->op;

    if (result) {
        op->write_verifier = result->written.verifier;
        request_read_attr(request, reply, &op->attr);
    }
    request_end(request, result ? 0 : reply_error(reply));
}

void start_commit(struct nfs4_request *request)
{
    static const struct nfs4_step step = {
        .build = build_commit, .reply = read_commit, .change = V4_COMMIT};

    io_start(request, &step);
}

/* File data, one RPC for each operation. The write buffer above makes whole and stable what is not.
 */
#include "nfs3/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

struct backend_file *nfs3_file_new(struct nfs3 *nfs, const struct backend_op *op, nfs_fh3 handle)
{
    struct nfs3_file *file = xzalloc(sizeof(*file));

    handle_from_wire(&file->handle, &handle);
    file->gid = op->unchecked ? op->target.gid : op->attr.gid;
    file->locks = nlm_open(nfs->locks, &file->handle, op->credentials->uid);
    file->opened_as = op->attr;
    file->opened_at = op->unchecked ? 0 : loop_now(nfs->loop);
    return (struct backend_file *)file;
}

static uint32_t read_size(const struct nfs3_request *request)
{
    return (uint32_t)min_u64(request->op->size, request->nfs->backend.max_read);
}

static void send_read(struct nfs3_request *request)
{
    READ3args arguments = {nfs3_subject(request), request->op->offset, read_size(request)};

    nfs3_send(request, NFS3_READ, &arguments);
}

static void read_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    struct rpc_reader rest = reply->contents.rest;
    struct backend_op *op = request->op;
    uint32_t count = xdr_get_u32(&rest);
    bool end = xdr_get_bool(&rest);
    struct rpc_bytes data = xdr_get_bytes(&rest);

    attr_from_post_op(&op->attr, &reply->contents.attributes);
    if (!error && (rest.broken || count != data.length || count > read_size(request)))
        error = -EIO;
    if (!error) {
        op->data = memcpy(xmalloc(count + 1), data.data, count);
        op->count = count;
        op->end_of_file = end;
    }
    nfs3_finish(request, error);
}

void begin_read(struct nfs3_request *request)
{
    static const struct nfs3_step read = {.send = send_read, .reply = read_reply};

    nfs3_step(request, &read);
}

static uint32_t write_size(const struct nfs3_request *request)
{
    return (uint32_t)min_u64(request->op->size, request->nfs->backend.max_write);
}

static void send_write(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;
    WRITE3args arguments = {
        .file = nfs3_subject(request),
        .offset = op->offset,
        .count = write_size(request),
        .stable = op->flags & (O_SYNC | O_DSYNC) ? FILE_SYNC : UNSTABLE,
        .data = {write_size(request), (char *)op->source},
    };

    nfs3_send(request, NFS3_WRITE, &arguments);
}

static void write_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    const WRITE3resok *ok = &reply->write.WRITE3res_u.resok;
    struct backend_op *op = request->op;

    attr_from_post_op(&op->attr, &ok->file_wcc.after);
    if (!error && ok->count > write_size(request))
        error = -EIO;
    if (!error) {
        op->count = ok->count;
        op->stable = ok->committed == FILE_SYNC;
        memcpy(&op->write_verifier, ok->verf, sizeof(op->write_verifier));
    }
    nfs3_finish(request, error);
}

void begin_write(struct nfs3_request *request)
{
    static const struct nfs3_step write = {.send = send_write, .reply = write_reply};

    nfs3_file_of(request->op)->opened_at = 0;
    nfs3_step(request, &write);
}

static void send_commit(struct nfs3_request *request)
{
    nfs3_send(request, NFS3_COMMIT, &(COMMIT3args){.file = nfs3_subject(request)});
}

static void commit_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    const COMMIT3resok *ok = &reply->commit.COMMIT3res_u.resok;
    struct backend_op *op = request->op;

    attr_from_post_op(&op->attr, &ok->file_wcc.after);
    if (!error)
        memcpy(&op->write_verifier, ok->verf, sizeof(op->write_verifier));
    nfs3_finish(request, error);
}

void begin_commit(struct nfs3_request *request)
{
    static const struct nfs3_step commit = {.send = send_commit, .reply = commit_reply};

    nfs3_step(request, &commit);
}

/* Reserves space, punches holes and finds them, on 4.2 (RFC 7862). */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#define PUNCH_HOLE (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE)

static bool build_allocate(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (!io_begin(request, compound, OPEN4_SHARE_ACCESS_WRITE))
        return false;
    put_stateid(compound_add(compound, request->step->change), &request->stateid);
    xdr_put_u64(compound->writer, request->op->offset);
    xdr_put_u64(compound->writer, request->op->size);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_allocate(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (reply_next(reply, request->step->change)) {
        request_read_attr(request, reply, &request->op->attr);
        request_end(request, 0);
    } else if (reply_is_unsupported(reply)) {
        request_end(request, -EOPNOTSUPP);
    } else {
        io_fail(request, reply);
    }
}

void start_allocate(struct nfs4_request *request)
{
    static const struct nfs4_step reserve = {.build = build_allocate,
                                             .reply = read_allocate,
                                             .change = V4_ALLOCATE,
                                             .exactly_once = true};
    static const struct nfs4_step punch = {.build = build_allocate,
                                           .reply = read_allocate,
                                           .change = V4_DEALLOCATE,
                                           .exactly_once = true};
    int mode = request->op->flags;

    if (mode != 0 && mode != PUNCH_HOLE) {
        request_end(request, -EOPNOTSUPP);
        return;
    }
    nfs4_file_of(request->op)->untouched = false;
    io_start(request, mode == 0 ? &reserve : &punch);
}

static void add_seek(const struct nfs4_request *request, struct nfs4_compound *compound,
                     uint64_t offset, int whence)
{
    put_stateid(compound_add(compound, V4_SEEK), &request->stateid);
    xdr_put_u64(compound->writer, offset);
    xdr_put_u32(compound->writer, whence == SEEK_DATA ? NFS4_CONTENT_DATA : NFS4_CONTENT_HOLE);
}

/*
 * nfs-ganesha before 3.4 says NFS4ERR_NXIO when it cannot seek, which would make a copy all zeros.
 * So a seek goes first that succeeds in any file that is not empty.
 */
static bool build_seek(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    /* Given the anonymous stateid, nfs-ganesha reports success and an offset that means nothing. */
    if (!request->state->access) {
        request_end(request, -EOPNOTSUPP);
        return false;
    }
    if (!io_begin(request, compound, OPEN4_SHARE_ACCESS_BOTH))
        return false;
    add_seek(request, compound, 0, SEEK_HOLE);
    add_seek(request, compound, op->offset, op->flags);
    return true;
}

/* To take the whole file for data is always safe, so every doubt ends in -EOPNOTSUPP. */
static void read_seek(struct nfs4_request *request, struct nfs4_reply *reply)
{
    bool can_seek = reply_next(reply, V4_SEEK) != NULL;
    const struct nfs4_result *result = reply_next(reply, V4_SEEK);
    struct backend_op *op = request->op;

    request->nfs->lacks_seek |= reply_is_unsupported(reply);
    if (result && op->flags == SEEK_DATA && result->sought.end) {
        request_end(request, -ENXIO);
    } else if (result && result->sought.offset >= op->offset &&
               result->sought.offset <= INT64_MAX) {
        op->found_offset = result->sought.offset;
        request_end(request, 0);
    } else if (!state_recover(request, reply, request->step)) {
        request_end(request, can_seek && reply_error(reply) == -ENXIO ? -ENXIO : -EOPNOTSUPP);
    }
}

void start_seek(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_seek, .reply = read_seek};

    if (request->nfs->lacks_seek)
        request_end(request, -EOPNOTSUPP);
    else
        io_start(request, &step);
}

/* COMPOUND arguments and results. Nothing here knows of the client's state. */
#include "compound.h"

#include "attributes.h"
#include "rpc/common.h"

#include <assert.h>
#include <errno.h>
#include <string.h>

nfs_argop4 *compound_add_op(struct nfs4_compound *compound, enum nfs4_opcode opcode)
{
    assert(compound->count < COMPOUND_OPS_MAX);
    nfs_argop4 *op = &compound->ops[compound->count++];

    memset(op, 0, sizeof(*op));
    op->argop = (nfs_opnum4)opcode;
    return op;
}

uint32_t *compound_reserve(struct nfs4_compound *compound, size_t words)
{
    uint32_t *room = compound->scratch + compound->scratch_used;

    assert(compound->scratch_used + words <= ARRAY_SIZE(compound->scratch));
    compound->scratch_used += words;
    return room;
}

bitmap4 compound_bitmap(struct nfs4_compound *compound, uint64_t attributes)
{
    uint32_t *words = compound_reserve(compound, 2);

    words[0] = (uint32_t)attributes;
    words[1] = (uint32_t)(attributes >> 32);
    return (bitmap4){words[1] ? 2 : 1, words};
}

utf8string compound_string(const char *text)
{
    return (utf8string){strlen(text), (char *)text};
}

void compound_put_handle(struct nfs4_compound *compound, const struct backend_handle *handle)
{
    compound_add(compound, V4_PUTFH, opputfh)->object =
        (nfs_fh4){handle->length, (char *)handle->bytes};
}

void compound_put_object(struct nfs4_compound *compound, const struct backend_object *object)
{
    compound_add(compound, V4_PUTFH, opputfh)->object =
        (nfs_fh4){object->handle_length, (char *)object->handle};
}

void compound_lookup(struct nfs4_compound *compound, const char *name)
{
    compound_add(compound, V4_LOOKUP, oplookup)->objname = compound_string(name);
}

void compound_getattr(struct nfs4_compound *compound, uint64_t attributes)
{
    compound_add(compound, V4_GETATTR, opgetattr)->attr_request =
        compound_bitmap(compound, attributes);
}

void compound_describe(struct nfs4_compound *compound)
{
    compound_add_op(compound, V4_GETFH);
    compound_getattr(compound, FILE_ATTRIBUTES);
}

/* Every kind of result begins with its status. */
static uint32_t status_of(const nfs_resop4 *result)
{
    return result->nfs_resop4_u.opputfh.status;
}

bool reply_init(struct nfs4_reply *reply, const COMPOUND4res *result)
{
    *reply = (struct nfs4_reply){
        .status = result->status,
        .results = result->resarray.resarray_val,
        .count = result->resarray.resarray_len,
    };
    for (unsigned i = 0; i < reply->count; i++) {
        uint32_t status = status_of(&reply->results[i]);

        if (status == NFS4_OK)
            continue;
        if (i + 1 < reply->count || status != reply->status)
            return false;
        reply->failed = (enum nfs4_opcode)reply->results[i].resop;
    }
    return true;
}

const nfs_resop4 *reply_next(struct nfs4_reply *reply, enum nfs4_opcode opcode)
{
    for (unsigned i = reply->next; i < reply->count; i++) {
        const nfs_resop4 *result = &reply->results[i];

        if ((enum nfs4_opcode)result->resop == opcode && status_of(result) == NFS4_OK) {
            reply->next = i + 1;
            return result;
        }
    }
    return NULL;
}

bool reply_succeeded_in(const struct nfs4_reply *reply, enum nfs4_opcode opcode)
{
    struct nfs4_reply from_start = *reply;

    from_start.next = 0;
    return reply_next(&from_start, opcode) != NULL;
}

bool reply_handle(struct nfs4_reply *reply, struct backend_handle *handle)
{
    const nfs_resop4 *result = reply_next(reply, V4_GETFH);

    if (!result)
        return false;
    const nfs_fh4 *found = &result->nfs_resop4_u.opgetfh.GETFH4res_u.resok4.object;

    return nfs_handle_set(handle, found->nfs_fh4_val, found->nfs_fh4_len);
}

int reply_error(const struct nfs4_reply *reply)
{
    switch (reply->status) {
    case NFS4_OK:
        return -EIO;
    case NFS4ERR_FHEXPIRED:
        return -ESTALE;
    case NFS4ERR_SYMLINK:
        return -ENOTDIR;
    case NFS4ERR_WRONGSEC:
        return -EPERM;
    case NFS4ERR_MOVED:
        return -EREMOTE;
    case NFS4ERR_SHARE_DENIED:
    case NFS4ERR_LOCKED:
    case NFS4ERR_OPENMODE:
        return -EACCES;
    case NFS4ERR_FILE_OPEN:
        return -EBUSY;
    case NFS4ERR_ATTRNOTSUPP:
        return -EOPNOTSUPP;
    case NFS4ERR_BADOWNER:
    case NFS4ERR_BADCHAR:
    case NFS4ERR_BADNAME:
    case NFS4ERR_BAD_RANGE:
        return -EINVAL;
    case NFS4ERR_MINOR_VERS_MISMATCH:
        return -EPROTONOSUPPORT;
    default:
        return nfs_status_to_error(reply->status);
    }
}

bool handle_equals(const struct backend_handle *handle, const uint8_t *bytes, size_t length)
{
    return handle->length == length && memcmp(handle->bytes, bytes, length) == 0;
}

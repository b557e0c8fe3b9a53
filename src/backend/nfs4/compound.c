/* Nothing here knows of the client's state. */
#include "compound.h"

#include "attributes.h"

#include <assert.h>

void compound_begin(struct nfs4_compound *compound, struct rpc_writer *writer,
                    unsigned minor_version, unsigned limit)
{
    xdr_put_string(writer, ""); /* the tag */
    xdr_put_u32(writer, minor_version);
    *compound = (struct nfs4_compound){
        .writer = writer, .count_at = xdr_reserve_u32(writer), .limit = limit};
}

struct rpc_writer *compound_add(struct nfs4_compound *compound, enum nfs4_opcode opcode)
{
    assert(compound->count < COMPOUND_OPS_NEEDED || opcode == V4_GETATTR || opcode == V4_PUTFH);
    if (compound->count++ == compound->limit)
        compound->limit_at = compound->writer->used;
    xdr_put_u32(compound->writer, opcode);
    return compound->writer;
}

void compound_end(struct nfs4_compound *compound)
{
    if (compound->count > compound->limit)
        compound->writer->used = compound->limit_at;
    xdr_set_u32(compound->writer, compound->count_at, min_u64(compound->count, compound->limit));
}

void compound_put_handle(struct nfs4_compound *compound, const struct backend_handle *handle)
{
    xdr_put_bytes(compound_add(compound, V4_PUTFH), handle->bytes, handle->length);
}

void compound_put_object(struct nfs4_compound *compound, const struct backend_object *object)
{
    xdr_put_bytes(compound_add(compound, V4_PUTFH), object->handle, object->handle_length);
}

void compound_lookup(struct nfs4_compound *compound, const char *name)
{
    xdr_put_string(compound_add(compound, V4_LOOKUP), name);
}

void compound_getattr(struct nfs4_compound *compound, uint64_t attributes)
{
    put_bitmap(compound_add(compound, V4_GETATTR), attributes);
}

void compound_commit(struct nfs4_compound *compound)
{
    xdr_put_u64(compound_add(compound, V4_COMMIT), 0);
    xdr_put_u32(compound->writer, 0);
}

void compound_describe(struct nfs4_compound *compound)
{
    compound_add(compound, V4_GETFH);
    compound_getattr(compound, FILE_ATTRIBUTES);
}

void put_stateid(struct rpc_writer *writer, const struct nfs4_stateid *stateid)
{
    xdr_put_u32(writer, stateid->seqid);
    xdr_put_fixed(writer, stateid->other, sizeof(stateid->other));
}

void put_owner(struct rpc_writer *writer, uint64_t client_id, uint64_t name)
{
    xdr_put_u64(writer, client_id);
    xdr_put_bytes(writer, &name, sizeof(name));
}

void put_range(struct rpc_writer *writer, uint64_t first, uint64_t last)
{
    xdr_put_u64(writer, first);
    xdr_put_u64(writer, last >= INT64_MAX ? UINT64_MAX : last - first + 1);
}

void compound_unlock(struct nfs4_compound *compound, uint32_t seqid,
                     const struct nfs4_stateid *stateid, uint64_t first, uint64_t last)
{
    struct rpc_writer *unlock = compound_add(compound, V4_LOCKU);

    xdr_put_u32(unlock, WRITE_LT);
    xdr_put_u32(unlock, seqid);
    put_stateid(unlock, stateid);
    put_range(unlock, first, last);
}

/* Builds one COMPOUND, straight into the message. */
#pragma once

#include "briskfs/backend.h"
#include "protocol.h"
#include "rpc/xdr.h"

/*
 * The most operations that a call may have, and how many a server must take. A call has all that it
 * needs within that many, and asks only for attributes after them.
 */
#define COMPOUND_OPS_MAX 12
#define COMPOUND_OPS_NEEDED 7

struct nfs4_compound {
    struct rpc_writer *writer;
    size_t count_at, limit_at;
    unsigned count, limit;
};

/* Operations past `limit` are left out. */
void compound_begin(struct nfs4_compound *compound, struct rpc_writer *writer,
                    unsigned minor_version, unsigned limit);
/* Appends an operation, and gives the place for its arguments. */
struct rpc_writer *compound_add(struct nfs4_compound *compound, enum nfs4_opcode opcode);
void compound_end(struct nfs4_compound *compound);

void compound_put_handle(struct nfs4_compound *compound, const struct backend_handle *handle);
void compound_put_object(struct nfs4_compound *compound, const struct backend_object *object);
void compound_lookup(struct nfs4_compound *compound, const char *name);
void compound_getattr(struct nfs4_compound *compound, uint64_t attributes);
/* Of the whole file. */
void compound_commit(struct nfs4_compound *compound);
/* GETFH, and a GETATTR of all that struct backend_attr holds. */
void compound_describe(struct nfs4_compound *compound);

void put_stateid(struct rpc_writer *writer, const struct nfs4_stateid *stateid);
/* An open-owner or a lock-owner. */
void put_owner(struct rpc_writer *writer, uint64_t client_id, uint64_t name);
void put_range(struct rpc_writer *writer, uint64_t first, uint64_t last);
void compound_unlock(struct nfs4_compound *compound, uint32_t seqid,
                     const struct nfs4_stateid *stateid, uint64_t first, uint64_t last);

/* Builds one COMPOUND, and reads the reply to one. */
#pragma once

#include "briskfs/backend.h"
#include "rpc/libnfs.h"

/* The protocol's operations. Several of libnfs's names for them are taken by enum backend_op_kind.
 */
enum nfs4_opcode {
    V4_NONE = 0,
    V4_ACCESS = 3,
    V4_CLOSE = 4,
    V4_COMMIT = 5,
    V4_CREATE = 6,
    V4_DELEGRETURN = 8,
    V4_GETATTR = 9,
    V4_GETFH = 10,
    V4_LINK = 11,
    V4_LOCK = 12,
    V4_LOCKT = 13,
    V4_LOCKU = 14,
    V4_LOOKUP = 15,
    V4_NVERIFY = 17,
    V4_OPEN = 18,
    V4_OPEN_CONFIRM = 20,
    V4_PUTFH = 22,
    V4_PUTROOTFH = 24,
    V4_READ = 25,
    V4_READDIR = 26,
    V4_READLINK = 27,
    V4_REMOVE = 28,
    V4_RENAME = 29,
    V4_RENEW = 30,
    V4_RESTOREFH = 31,
    V4_SAVEFH = 32,
    V4_SETATTR = 34,
    V4_SETCLIENTID = 35,
    V4_SETCLIENTID_CONFIRM = 36,
    V4_VERIFY = 37,
    V4_WRITE = 38,
    V4_RELEASE_LOCKOWNER = 39,
    V4_EXCHANGE_ID = 42,
    V4_CREATE_SESSION = 43,
    V4_DESTROY_SESSION = 44,
    V4_FREE_STATEID = 45,
    V4_SEQUENCE = 53,
    V4_DESTROY_CLIENTID = 57,
    V4_RECLAIM_COMPLETE = 58,
};

/* The statuses of 4.1 that matter here. No libnfs names them all. */
enum {
    V4ERR_BADSESSION = 10052,
    V4ERR_BADSLOT = 10053,
    V4ERR_CONN_NOT_BOUND_TO_SESSION = 10055,
    V4ERR_SEQ_MISORDERED = 10063,
    V4ERR_RETRY_UNCACHED_REP = 10068,
    V4ERR_SEQ_FALSE_RETRY = 10076,
    V4ERR_BAD_HIGH_SLOT = 10077,
    V4ERR_DEADSESSION = 10078,
    V4ERR_WRONG_TYPE = 10083,
};

#define COMPOUND_OPS_MAX 12

/* Its operations point into it and at what they were given, so it is encoded where it is built. */
struct nfs4_compound {
    nfs_argop4 ops[COMPOUND_OPS_MAX];
    unsigned count;
    uint32_t scratch[256]; /* bitmaps and attribute values */
    unsigned scratch_used;
};

/* Appends a zeroed operation, and gives its arguments. */
#define compound_add(compound, opcode, member)                                                     \
    (&compound_add_op(compound, opcode)->nfs_argop4_u.member)

nfs_argop4 *compound_add_op(struct nfs4_compound *compound, enum nfs4_opcode opcode);
/* Room for this many 32-bit words, which lasts as long as the compound. */
uint32_t *compound_reserve(struct nfs4_compound *compound, size_t words);
/* Bit N of `attributes` stands for attribute N. */
bitmap4 compound_bitmap(struct nfs4_compound *compound, uint64_t attributes);
utf8string compound_string(const char *text);

void compound_put_handle(struct nfs4_compound *compound, const struct backend_handle *handle);
void compound_put_object(struct nfs4_compound *compound, const struct backend_object *object);
void compound_lookup(struct nfs4_compound *compound, const char *name);
void compound_getattr(struct nfs4_compound *compound, uint64_t attributes);
/* GETFH, and a GETATTR of all that struct backend_attr holds. */
void compound_describe(struct nfs4_compound *compound);

/*
 * Results are found by opcode, not by position: the reply to a re-sent call may be the server's
 * record of an earlier copy, which had other operations in it.
 */
struct nfs4_reply {
    uint32_t status;
    enum nfs4_opcode failed; /* the operation that gave `status`, or V4_NONE */
    const nfs_resop4 *results;
    unsigned count;
    unsigned next;
};

/* False if the statuses in it contradict each other. */
bool reply_init(struct nfs4_reply *reply, const COMPOUND4res *result);
/* The next result of this kind that succeeded, or NULL. It moves past one that it finds. */
const nfs_resop4 *reply_next(struct nfs4_reply *reply, enum nfs4_opcode opcode);
bool reply_succeeded_in(const struct nfs4_reply *reply, enum nfs4_opcode opcode);
/* The next GETFH. */
bool reply_handle(struct nfs4_reply *reply, struct backend_handle *handle);
/* For a reply that lacks what was wanted of it: never 0. */
int reply_error(const struct nfs4_reply *reply);

bool handle_equals(const struct backend_handle *handle, const uint8_t *bytes, size_t length);

/* The reply to a COMPOUND. It is decoded whole before anything acts on it, and points into the
 * message. */
#pragma once

#include "attributes.h"
#include "compound.h"
#include "rpc/flavours.h"

struct nfs4_change {
    uint64_t before, after; /* a directory's change attribute */
    bool is_atomic;
};

struct nfs4_opened {
    struct nfs4_stateid stateid;
    struct nfs4_change change;
    bool needs_confirming, is_delegated;
    struct nfs4_stateid delegation;
};

struct nfs4_channel {
    uint32_t max_request, max_response, max_operations, slots;
};

struct nfs4_entry {
    uint64_t cookie;
    struct rpc_bytes name;
    struct nfs4_fattr attributes;
};

/* Verifiers are opaque, and keep the order of their bytes. */
struct nfs4_result {
    enum nfs4_opcode opcode;
    union {
        uint32_t granted;            /* ACCESS */
        uint32_t stateid_status;     /* TEST_STATEID, of one */
        struct nfs4_stateid stateid; /* CLOSE, LOCK, LOCKU, OPEN_CONFIRM */
        struct rpc_bytes bytes;      /* GETFH, READLINK, GETXATTR */
        struct nfs4_fattr attributes;
        struct nfs4_change change; /* CREATE, LINK, REMOVE, SETXATTR, REMOVEXATTR */
        struct nfs4_opened opened;
        struct rpc_offer offer; /* SECINFO */
        struct {
            struct nfs4_change source, target;
        } renamed;
        struct {
            struct rpc_bytes data;
            bool end;
        } read;
        struct {
            uint64_t count, verifier;
            bool is_stable, goes_on;
        } written; /* WRITE, COMMIT, COPY */
        struct {
            uint64_t offset;
            bool end;
        } sought;
        struct {
            struct rpc_reader entries; /* for reply_next_entry() */
            uint64_t verifier;
            bool end;
        } page;
        struct {
            struct rpc_reader names;
            uint32_t count;
            uint64_t cookie;
            bool end;
        } xattrs;
        struct {
            uint64_t id, verifier;
            uint32_t sequence, flags;
        } client; /* SETCLIENTID, EXCHANGE_ID */
        struct {
            char id[NFS4_SESSION_ID_SIZE];
            struct nfs4_channel channel;
        } session;
        struct {
            uint32_t highest_slot, target_highest_slot, flags;
        } sequence;
    };
};

/*
 * Results are found by opcode, not by position: the reply to a re-sent call may be the server's
 * record of an earlier copy, which had other operations in it.
 */
struct nfs4_reply {
    uint32_t status;
    enum nfs4_opcode failed;                      /* the operation that gave `status`, or V4_NONE */
    struct backend_file_lock conflict;            /* with NFS4ERR_DENIED */
    struct nfs4_result results[COMPOUND_OPS_MAX]; /* those that succeeded */
    unsigned count, next;
};

/* False if it is cut short, or its statuses contradict each other. */
bool reply_decode(struct nfs4_reply *reply, struct rpc_reader *reader);
/* The next result of this kind, or NULL. It moves past one that it finds. */
const struct nfs4_result *reply_next(struct nfs4_reply *reply, enum nfs4_opcode opcode);
bool reply_succeeded_in(const struct nfs4_reply *reply, enum nfs4_opcode opcode);
/* The next GETFH, and the next GETATTR. */
bool reply_handle(struct nfs4_reply *reply, struct backend_handle *handle);
bool reply_attributes(struct nfs4_reply *reply, struct nfs4_attributes *decoded);
/* False at the end of a page. */
bool reply_next_entry(struct rpc_reader *entries, struct nfs4_entry *entry);
/* Whether the operation that failed is one that this server does not have. */
bool reply_is_unsupported(const struct nfs4_reply *reply);
/* For a reply that lacks what was wanted of it: never 0. */
int reply_error(const struct nfs4_reply *reply);

/* A directory's stamp before a change. It is known only if that change led to `after`. */
struct backend_stamp stamp_before(const struct nfs4_change *change,
                                  const struct backend_attr *after);

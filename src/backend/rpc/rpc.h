/*
 * Calls to one RPC program on one server, over connections that may break, stall and lose replies.
 * A submitted call ends in exactly one `done`, on the loop's thread and never inside rpc_submit().
 * Nothing is replayed blindly: the call's `send` builds every copy anew, and may choose to ask
 * something else first.
 */
#pragma once

#include "briskfs/nfs.h"
#include "briskfs/table.h"
#include "rpc/xdr.h"

/* The most file data or directory entries in one call or reply, and the most in all. */
#define RPC_PAYLOAD_MAX 0x100000
#define RPC_MESSAGE_MAX (RPC_PAYLOAD_MAX + 4096)
#define RPC_ADDRESS_TEXT_MAX 64
#define RPC_GROUPS_MAX 16
#define RPC_AUTH_GSS 6 /* RPCSEC_GSS */

struct rpc_channel;
struct rpc_client;
struct rpc_gss_context;

/* What AUTH_SYS says of a caller. Unused groups are 0, so that two can be compared as bytes. */
struct rpc_identity {
    uint32_t uid, gid, group_count;
    uint32_t groups[RPC_GROUPS_MAX];
};

/* One copy of a call: its transaction id, and a hash of what it asked. */
struct rpc_copy {
    uint32_t xid;
    uint64_t digest;
};

/* Each lane has connections of its own, opened on first use, unless `single_connection` is set. */
enum rpc_lane {
    LANE_METADATA,
    LANE_BACKGROUND, /* small calls that nobody waits for yet */
    LANE_LISTING,    /* replies that may be large, and that somebody waits for */
    LANE_PREFETCH,   /* the same, when nobody waits yet */
    LANE_DATA,       /* the least busy of `nconnect` */
};

/* Embedded in its owner, and zeroed at first. Once `done` is called it may be submitted again. */
struct rpc_call {
    /*
     * Called when a connection is ready, and again for each re-send. It calls rpc_begin() and
     * rpc_send(). If it does not send, the call is withdrawn: it is the owner's again, and gets no
     * `done`.
     */
    void (*send)(struct rpc_call *call);
    /*
     * `results` is at the procedure's results, and may be cut short or make no sense. It dies when
     * `done` returns, and is NULL if `error` is set:
     *   soft_error        a soft mount ran out of time
     *   -EIO              the reply made no sense
     *   -EACCES           the server rejected the credentials, or the port
     *   -ENOKEY           the user has no ticket that the server takes
     *   -EKEYEXPIRED      the user's ticket has expired
     *   -EPROTONOSUPPORT  before rpc_client_mounted() only: no such program or version
     *   -EOPNOTSUPP       it does not have this procedure
     *   FAILURE_TLS       before rpc_client_mounted() only; see tls.h
     *   -ESHUTDOWN        the client is being freed; submit nothing more
     *   -EAGAIN           before rpc_client_mounted() only: not reached; see rpc_complain()
     * It may submit calls, this one too, and must not free the client.
     */
    void (*done)(struct rpc_call *call, int error, struct rpc_reader *results);

    struct backend_credentials *credentials; /* NULL for the daemon's own */
    gid_t relevant_gids[3];                  /* these come first among the 16 groups that fit */
    unsigned relevant_gid_count;
    enum rpc_lane lane;
    bool hard; /* never times out, even on a soft mount, and waits for a ticket */
    /* It only keeps or gives back what its user holds, so the daemon's ticket may stand in. */
    bool may_be_own;

    /* Set when a copy was sent and its reply lost, so that it may have run. The owner clears it. */
    bool resent;

    /* The client's own. */
    struct rpc_client *client;
    struct rpc_channel *channel;
    uint32_t program; /* of the latest copy */
    struct list link;
    struct table_link by_xid;
    struct rpc_copy latest, unanswered; /* the second has a digest of 0 when there is none */
    struct loop_timer delay;
    uint64_t submitted_at, sent_at;
    unsigned timeouts, garbled, backoffs, refusals;
    struct rpc_gss_context *context; /* that has sealed the copy in flight */
    struct list window_link;
    uint32_t sequence;
    bool needs_no_ticket, is_own, outwaits_kdc;
};

struct rpc_hooks {
    /*
     * Optional. A connection has come up, and nothing has been sent on it yet. The server may have
     * restarted since the last one did.
     */
    void (*connected)(void *owner, bool after_loss);
    /* Optional. A connection has been lost or given up. It must not submit. */
    void (*disconnected)(void *owner);
    void *owner;
};

/*
 * Resolves the host, which blocks; connects on first use. Port 0 asks the portmapper, at every
 * connect. A name that does not resolve gives -EAGAIN if that may pass, or else -EHOSTUNREACH.
 */
int rpc_client_new(struct loop *loop, const struct nfs_config *config, uint32_t program,
                   uint32_t version, uint16_t port, struct rpc_client **client,
                   struct log_complaint *complaint);
/* For another program of the same server, wherever that moves. It may outlive `client`. */
struct rpc_client *rpc_client_new_beside(const struct rpc_client *client, uint32_t program,
                                         uint32_t version, uint16_t port);
/* Ends every call with -ESHUTDOWN. */
void rpc_client_free(struct rpc_client *client);
void rpc_client_set_hooks(struct rpc_client *client, const struct rpc_hooks *hooks);
/* Once, while no call is submitted. Calls go with AUTH_SYS until then. */
void rpc_client_set_flavour(struct rpc_client *client, enum nfs_flavour flavour);
/* With a Kerberos flavour: `knows` of struct backend, and OP_AUTHENTICATE. */
bool rpc_knows(struct rpc_client *client, uid_t uid);
void rpc_authenticate(struct rpc_client *client, struct backend_op *op);
/* Until this is called, a call that meets trouble fails within seconds, and nothing is logged. */
void rpc_client_mounted(struct rpc_client *client);
/* Fills in everything but `protocol`. */
void rpc_client_status(const struct rpc_client *client, struct backend_status *status);

/* Sets the credentials, the groups that matter and the lane that suit an operation. */
void rpc_call_prepare(struct rpc_call *call, const struct backend_op *op);

void rpc_submit(struct rpc_client *client, struct rpc_call *call);
/* For JUKEBOX, DELAY and GRACE: submits after a delay that grows with each use on this call. */
void rpc_submit_later(struct rpc_client *client, struct rpc_call *call);

/* From `send` only. The first gives the place for the arguments, and the second sends them. */
struct rpc_writer *rpc_begin(struct rpc_call *call, uint32_t procedure);
void rpc_send(struct rpc_call *call);
/*
 * In place of rpc_begin(), for a program that shares the client's port and version, as NFSACL does.
 * A server that lacks it gives -EOPNOTSUPP.
 */
struct rpc_writer *rpc_begin_in(struct rpc_call *call, uint32_t program, uint32_t procedure);

/* This machine, as calls name it. */
const char *rpc_machine_name(void);
void rpc_server_address(const struct rpc_client *client, char text[RPC_ADDRESS_TEXT_MAX]);
void identity_for_call(struct rpc_identity *identity, const struct backend_credentials *credentials,
                       const struct rpc_call *call);
void identity_put(struct rpc_writer *writer, const struct rpc_identity *identity);

/* Start-up. Runs the loop until `*finished` is set. */
void rpc_wait(struct rpc_client *client, const bool *finished);
/* The cause of the error that a `done` got, in a few words. */
const char *rpc_describe(const struct rpc_client *client, int error);
/* Words the error that a `done` got, with the remedy, and returns it. */
int rpc_complain(const struct rpc_client *client, int error, struct log_complaint *complaint);
/* The same for a server that answered EPERM or EACCES to the export; it knows of the port. */
int rpc_complain_of_refusal(const struct rpc_client *client, struct log_complaint *complaint);
/* Some servers hide an export from other ports. The end of a complaint that says so, or "". */
const char *rpc_port_advice(const struct rpc_client *client);

/*
 * What the parts of the NFSv4 backend share. An operation becomes a request, which goes through
 * steps of one COMPOUND each. request.c does all that is the same for every step.
 */
#pragma once

#include "briskfs/table.h"
#include "owners.h"
#include "reply.h"
#include "rpc/birthmark.h"
#include "rpc/common.h"
#include "rpc/resend.h"
#include "rpc/rpc.h"

struct nfs4_request;
struct nfs4_open_state;
struct nfs4_lock_holder;
struct nfs4_slot;

struct nfs4_step {
    /* Builds each copy. False if it has ended the request, or moved it to another step, instead. */
    bool (*build)(struct nfs4_request *request, struct nfs4_compound *compound);
    /* Ends the request, or runs a step. It never sees a status that only means "try again". */
    void (*reply)(struct nfs4_request *request, struct nfs4_reply *reply);
    enum nfs4_opcode change; /* once this has succeeded, the step must not run again */
    bool exactly_once;       /* a session keeps the reply for a re-sent copy */
    bool sequenced;          /* `change` uses up the sequence numbers that `build` noted */
    bool persistent;         /* a soft mount answers the operation, but sees the step through */
    bool sessionless;
    bool optional; /* it hears of every refusal, and none starts a recovery */
};

struct nfs4_request {
    struct nfs4 *nfs;
    struct backend_op *op; /* NULL for the backend's own work, and once it has been answered */
    struct rpc_call call;
    const struct nfs4_step *step;
    /* Optional. Called once at the end, before the operation is answered. */
    void (*ended)(struct nfs4_request *request, int error);
    /* Optional. Called after that, to give back what the request holds. */
    void (*release)(struct nfs4_request *request);
    bool recovery;    /* runs while the client is not ready */
    bool resent;      /* a copy of some step may have run unseen */
    bool sends_umask; /* for the file that it makes */

    /* For the steps. The request holds a reference on `state`. */
    struct nfs4_open_state *state;
    struct nfs4_lock_holder *holder;
    uint32_t *open_seqid, *lock_seqid;
    struct nfs4_stateid stateid; /* as sent */
    union {
        struct {
            uint32_t access;                            /* OPEN4_SHARE_ACCESS_* */
            void (*then)(struct nfs4_request *request); /* once the file is open, or cannot be */
            struct backend_file_lock lock;
            struct nfs4_file *closing;
            struct backend_handle found; /* what the name opened, which may be another file */
            uint64_t verifier;
            struct backend_file_time birthmark;
            bool is_marked;      /* the new file is given that */
            uint64_t lock_owner; /* with `lock_seqid`, as sent */
            uint32_t lock_seqid;
            size_t next_range;    /* to reclaim */
            uint32_t lock_access; /* what a lock needs, of the `access` that is asked for */
            unsigned unset;       /* enum backend_set_attr: what a new file still lacks */
            int refusal;
            bool exclusive, never_exclusive, by_name, unconfirmed, checked, held_before, widened;
        } open;
        struct {
            uint64_t id;
            uint64_t confirmation;
            uint32_t sequence;
        } client;
        char session_id[NFS4_SESSION_ID_SIZE];
        struct backend_handle delegated_file;
        uint64_t lock_owner;
        struct {
            uint32_t lock_seqid;
            unsigned attempts;
        } close;
        struct {
            uint64_t cookie;
            unsigned pages;
        } xattrs;
        bool bare_entries;
        unsigned copies_lost;
        struct {
            unsigned set;
            bool by_name;      /* owners go as names */
            bool just_checked; /* the next copy needs no VERIFY */
            struct backend_expectation
                before; /* the size and mtime that a truncation starts from */
        } setattr;
        struct {
            struct backend_expectation expected; /* the operation's, or else what was `looked_up` */
            struct backend_handle looked_up;
            bool by_number; /* identify the file by `inode`, not by its handle */
            uint64_t inode;
            bool just_checked; /* a lookup stands in for VERIFY, for one copy */
        } remove;
    };
    unsigned delays, recoveries, rejected_stateids;
    uint64_t checked_generation; /* of the client id that it had the server confirm */

    /* request.c's and session.c's own. */
    struct list link;  /* in nfs->requests */
    struct list queue; /* in whatever it waits for */
    struct loop_task task;
    struct loop_timer patience;
    uint64_t gives_up_at; /* on a queue */
    void (*resume)(struct nfs4_request *request);
    struct list unmapped;
    struct nfs4_slot *slot;
    bool slot_in_doubt;
    uint64_t generation;  /* the client's, when it was last built */
    uint64_t state_tests; /* likewise */
    int error;
};

/* An open-owner. On 4.0 it may have one OPEN, CLOSE or first LOCK in flight. */
struct nfs4_open_owner {
    uint64_t name;
    uint32_t seqid;
    bool confirmed;
    uint64_t idle_since;
};

#define SPARE_OWNERS_MAX 256

/* How the client id's fate reaches the open files and locks that rest on it. */
struct nfs4_client_hooks {
    /* There is a new id. `reclaimable` is false if we gave the old one's state up ourselves. */
    void (*state_lost)(struct nfs4 *nfs, bool reclaimable);
    /* The server now takes reclaims. Requests wait until client_reclaimed() is called. */
    void (*reclaim)(struct nfs4 *nfs);
    /* It may have revoked some. Requests wait until client_state_tested() is called. */
    void (*test_state)(struct nfs4 *nfs);
};

struct nfs4_client {
    struct nfs4_client_hooks hooks;
    unsigned minor_version;
    char *name;
    uint64_t verifier; /* a new one tells the server to drop all our state */
    uint64_t id;
    uint64_t generation;  /* moves when the server has lost our state; 0 before the first id */
    uint64_t state_tests; /* how often its state has been tested */
    bool ready;           /* false while the id is being set up and state reclaimed */
    bool id_is_void;      /* the server has said so */
    bool starting_over, needs_reclaim, interrupted;
    int error; /* why it could not be set up, while mounting */
    unsigned failures;
    uint64_t lease;
    struct loop_timer renewal, retry;
    bool renewing, leaving;
    struct list waiting; /* requests, until it is ready */
};

struct nfs4_sessions {
    struct list all;
    unsigned count;
    uint32_t sequence;      /* for the next CREATE_SESSION */
    bool sequence_in_doubt; /* the last one was refused, which may not have used its number up */
    bool growing;
    uint64_t refused_until;
    struct loop_timer review;
    size_t max_request, max_response;
    unsigned max_operations;
    struct list urgent, bulk; /* requests that wait for a slot */
};

/* One round of testing what the server has revoked. */
struct nfs4_revocation {
    unsigned testing;
    bool has_locks, found, failed;
    uint64_t old_news_until; /* an announcement starts no round before this */
};

struct nfs4 {
    struct backend backend;
    struct loop *loop;
    const struct nfs_config *config;
    struct rpc_client *rpc;
    bool mounted, stopping;
    size_t max_listing;
    struct nfs4_supported supported;                        /* as the export's root says */
    bool lacks_verify, lacks_seek, lacks_clone, lacks_copy; /* the server has said so */
    struct rpc_birthmarks birthmarks;
    struct list requests;

    struct nfs4_client client;
    struct nfs4_sessions sessions;

    struct table states; /* by handle */
    struct nfs4_open_owner spare_owners[SPARE_OWNERS_MAX];
    unsigned spare_owner_count;
    uint64_t last_owner_name;
    struct list to_reclaim;
    unsigned reclaiming;
    struct nfs4_revocation revocation;

    struct nfs4_owners *owners;
    struct list awaiting_owners;
    bool owners_are_late; /* a wait has run out, so nobody waits until the next answer */
    bool owners_by_name;  /* the server has refused a number */
};

/* request.c */
struct nfs4_request *request_new(struct nfs4 *nfs, struct backend_op *op);
void request_run(struct nfs4_request *request, const struct nfs4_step *step);
/* Runs the same step after a pause that grows. */
void request_run_later(struct nfs4_request *request);
/* The same once the client is ready again; a request that is part of recovery ends with -EAGAIN. */
void request_retry_after_recovery(struct nfs4_request *request, bool start_it);
/* The operation is answered from the loop. `error` may be 0. */
void request_end(struct nfs4_request *request, int error);
/* For a step's `reply`. */
void request_end_regardless(struct nfs4_request *request, struct nfs4_reply *reply);
void request_end_with_status(struct nfs4_request *request, struct nfs4_reply *reply);
/* Answers the operation now, and lets the request go on. Not from within submit(). */
void request_answer(struct nfs4_request *request, int error);
/* Puts it on a queue until request_wake(), or until a soft mount runs out of time. */
void request_wait(struct nfs4_request *request, struct list *queue,
                  void (*resume)(struct nfs4_request *request));
void request_wake(struct nfs4_request *request);
void request_wake_all(struct list *queue);
/* Waits until the user database has answered something, but goes on after a few seconds. */
void request_wait_for_owners(struct nfs4_request *request,
                             void (*resume)(struct nfs4_request *request));
/* Sends the step as it is: for `resume`. */
void request_submit(struct nfs4_request *request);
/* Sets the owners of `attr`, which must stay in place: they may come as the request ends. */
void request_take_owners(struct nfs4_request *request, const struct nfs4_attributes *from,
                         struct backend_attr *attr);
/* Fills in `attr` from the next GETATTR, likewise. False if there is none that will do. */
bool request_read_attr(struct nfs4_request *request, struct nfs4_reply *reply,
                       struct backend_attr *attr);
/* The same for a directory that the call has changed, with its stamp before that. */
void request_read_directory(struct nfs4_request *request, struct nfs4_reply *reply,
                            const struct nfs4_change *change, struct backend_stamp *before,
                            struct backend_attr *after);
/* Reads what compound_describe() asked for into the operation. */
bool request_read_description(struct nfs4_request *request, struct nfs4_reply *reply);
/* Ends them all with -ESHUTDOWN and without `ended`, once the RPC client is gone. */
void requests_abandon(struct nfs4 *nfs);

/* client.c */
void client_init(struct nfs4 *nfs, const struct nfs4_client_hooks *hooks);
/* Tries the minor version, and sets `ready` or `error` in the end. */
void client_start(struct nfs4 *nfs, unsigned minor_version);
/* Has the server confirm our id, and reclaims if it had lost it. Requests wait meanwhile. */
void client_recover(struct nfs4 *nfs);
/* Gives up all state, and gets a new id. */
void client_start_over(struct nfs4 *nfs);
void client_reclaimed(struct nfs4 *nfs);
/* With sessions: has every stateid tested. Requests wait meanwhile. */
void client_test_state(struct nfs4 *nfs);
void client_state_tested(struct nfs4 *nfs);
void client_set_lease(struct nfs4 *nfs, uint32_t seconds);
/* Tells the server that we are gone, if it answers within a moment. */
void client_leave(struct nfs4 *nfs);
void client_free(struct nfs4 *nfs);
bool client_has_sessions(const struct nfs4 *nfs);

/* session.c; `start` and `retire` are for 4.1 and later, and the rest do nothing on 4.0. */
void sessions_init(struct nfs4 *nfs);
/* Gets the first session of a new or confirmed id. `request` ends with the result. */
void sessions_start(struct nfs4_request *request);
/* Adds SEQUENCE. False if the request has to wait for a slot, which is then arranged. */
bool session_begin(struct nfs4_request *request, struct nfs4_compound *compound);
/* False if the reply was the session's business, and the request has been taken care of. */
bool session_end(struct nfs4_request *request, struct nfs4_reply *reply);
void session_release_slot(struct nfs4_request *request);
/* Stops using them all. `tell_server` is for an id that the server still knows. */
void sessions_retire(struct nfs4 *nfs, bool tell_server);
void sessions_free(struct nfs4 *nfs);

/* objects.c: reads ACCESS and GETATTR into the operation. */
bool read_rights(struct nfs4_request *request, struct nfs4_reply *reply);

/* The operations, in names.c, objects.c, list.c, create.c, open.c, io.c, sparse.c, copy.c,
 * lock.c and xattr.c. */
void start_lookup(struct nfs4_request *request);
void start_make(struct nfs4_request *request);
void start_link(struct nfs4_request *request);
void start_remove(struct nfs4_request *request);
void start_rename(struct nfs4_request *request);
void start_getattr(struct nfs4_request *request);
void start_setattr(struct nfs4_request *request);
void start_access(struct nfs4_request *request);
void start_readlink(struct nfs4_request *request);
void start_statfs(struct nfs4_request *request);
void start_list(struct nfs4_request *request);
void start_create(struct nfs4_request *request);
void start_open(struct nfs4_request *request);
void start_close(struct nfs4_request *request);
void start_read(struct nfs4_request *request);
void start_write(struct nfs4_request *request);
void start_commit(struct nfs4_request *request);
void start_allocate(struct nfs4_request *request);
void start_seek(struct nfs4_request *request);
void start_copy(struct nfs4_request *request);
void start_lock(struct nfs4_request *request);
void start_test_lock(struct nfs4_request *request);
void start_xattr(struct nfs4_request *request);
void start_list_xattrs(struct nfs4_request *request);

/* create.c. A volume below the export's root may lack mode_umask. Says whether to try without. */
bool create_gives_up_umask(struct nfs4_request *request, const struct nfs4_reply *reply);

/* xattr.c. Gives an enum backend_xattrs. */
unsigned xattrs_supported(const struct nfs4_supported *supported);

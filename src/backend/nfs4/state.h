/*
 * Open and lock state. One user's opens of one file share an open_state, which has an open-owner
 * to itself, so that different files never wait for each other. Whatever changes a state, or the
 * locks on it, first takes its turn.
 */
#pragma once

#include "briskfs/ranges.h"
#include "internal.h"

struct nfs4_open_state {
    struct table_link by_handle;
    unsigned references;          /* files, requests and lock holders */
    struct backend_handle handle; /* empty until a new file has been created */
    struct backend_credentials *credentials;
    gid_t gid;
    struct backend_handle directory; /* with `name`, where the file was last opened */
    char *name;

    struct nfs4_open_owner owner;
    bool owner_in_doubt; /* its seqid may not be the server's, so it is not used again */
    uint32_t access;     /* what the server has it open for; with 0, I/O goes without state */
    struct nfs4_stateid stateid;
    bool closing; /* no longer to be shared */

    struct nfs4_request *turn;
    struct list waiting; /* for the turn */
    struct list files, holders;
    struct list reclaim_link;
};

/* One open of a file: the `struct backend_file` that the layer above holds. */
struct nfs4_file {
    struct list link;
    struct nfs4_open_state *state;
    uint32_t access;
    bool lost; /* a lock that may have guarded it is gone, so its I/O fails */
    struct backend_expectation when_opened; /* size and mtime */
    bool untouched;                         /* not written or truncated through this file since */
};

static inline struct nfs4_file *nfs4_file_of(const struct backend_op *op)
{
    return (struct nfs4_file *)op->file;
}

/* What one owner holds on one file. It is a lock-owner of its own, and ends with its last lock. */
struct nfs4_lock_holder {
    struct list link;
    struct nfs4_open_state *state;
    struct nfs4_file *file; /* the last to lock; its close drops the locks */
    uint64_t owner;
    bool is_flock;
    pid_t pid;
    unsigned requests;

    uint64_t name;
    uint32_t seqid;
    bool known; /* to the server, by `stateid` */
    struct nfs4_stateid stateid;
    struct ranges ranges;
};

/* state.c */
struct nfs4_open_state *state_new(struct nfs4 *nfs, struct backend_credentials *credentials);
void state_set_handle(struct nfs4 *nfs, struct nfs4_open_state *state, const uint8_t *bytes,
                      size_t length);
void state_set_name(struct nfs4_open_state *state, const struct backend_object *directory,
                    const char *name);
/* Every state of a file, one after another: NULL starts and ends the round. */
struct nfs4_open_state *state_next_of(const struct nfs4 *nfs, const uint8_t *handle, size_t length,
                                      const struct nfs4_open_state *previous);
struct nfs4_open_state *state_ref(struct nfs4_open_state *state);
/* The last reference closes it on the server. */
void state_unref(struct nfs4 *nfs, struct nfs4_open_state *state);
/* For work of the backend's own on a state, in the name of its user. */
struct nfs4_request *state_request_new(struct nfs4 *nfs, struct nfs4_open_state *state);
/* Hands the caller's reference to the request, which leaves the state when it ends. */
void state_enter(struct nfs4_request *request, struct nfs4_open_state *state);
void state_take_turn(struct nfs4_request *request, void (*resume)(struct nfs4_request *request));
/* Gives up the request's turn and its reference, if it has them. */
void state_leave(struct nfs4_request *request);
void state_replace_owner(struct nfs4 *nfs, struct nfs4_open_state *state);
/* Stops relying on the server's state, and closes it in case it is still there. */
void state_abandon(struct nfs4 *nfs, struct nfs4_open_state *state);
/* The server no longer has it open. Its locks are lost. */
void state_drop(struct nfs4 *nfs, struct nfs4_open_state *state);
/* Makes it the result of the request's operation, which has its `attr`. */
void file_new(struct nfs4_request *request);
void file_free(struct nfs4 *nfs, struct nfs4_file *file);
void states_free(struct nfs4 *nfs);

/* A seqid of 0 in the one that was sent stands for any. */
bool stateid_names(const struct nfs4_stateid *sent, const struct nfs4_stateid *current);
bool status_says_revoked(uint32_t status);
/* That, or that the stateid or its owner's sequence number is out of date. */
bool status_rejects_stateid(uint32_t status);
/*
 * If the server rejected `request->stateid`, finds out why, runs `step` when that is dealt with,
 * and returns true.
 */
bool state_recover(struct nfs4_request *request, const struct nfs4_reply *reply,
                   const struct nfs4_step *step);

/* io.c */
/*
 * The stateid for I/O through a file: that of its lock, so that the server
 * refuses I/O once the lock is gone; else that of the open; else the anonymous one.
 */
struct nfs4_stateid io_stateid(const struct nfs4 *nfs, const struct nfs4_file *file,
                               uint32_t access);
/* Adds what comes before I/O through the operation's file, and notes its stateid. Else ends it. */
bool io_begin(struct nfs4_request *request, struct nfs4_compound *compound, uint32_t access);
void io_start(struct nfs4_request *request, const struct nfs4_step *step);
/* Runs the step again if its stateid can be mended, and otherwise ends with the reply's error. */
void io_fail(struct nfs4_request *request, const struct nfs4_reply *reply);

/* open.c */
uint32_t share_access_of(int flags);
/* Adds an OPEN by the state's owner, and gives the place for how it creates and what it claims. */
struct rpc_writer *open_add(struct nfs4_request *request, struct nfs4_compound *compound);
/* Notes the next OPEN's stateid in the request, and whether it is `unconfirmed`. Or NULL. */
const struct nfs4_opened *open_read(struct nfs4_request *request, struct nfs4_reply *reply);
void open_add_confirm(struct nfs4_request *request, struct nfs4_compound *compound);
bool open_read_confirm(struct nfs4_request *request, struct nfs4_reply *reply);
/* Makes the request's confirmed stateid the state's. */
void open_record(struct nfs4_request *request);
/* With the turn: tries to open for `request->open.access` too, then calls `request->open.then`. */
void open_widen(struct nfs4_request *request);

/* close.c */
/* Adds a CLOSE of the request's stateid. */
void close_add(struct nfs4_request *request, struct nfs4_compound *compound,
               const struct backend_handle *handle);
/* Releases all that a holder of an abandoned state may still have. */
void close_send_unlock(struct nfs4_request *request, const struct nfs4_lock_holder *holder);
/* We take no callbacks, so other clients would wait for a delegation that we kept. */
void close_return_delegation(const struct nfs4_request *opening, const struct nfs4_opened *opened,
                             const struct backend_handle *handle);
/* Ends with this. Until it is done, a 4.1 server goes on saying that something was revoked. */
void close_free_stateid(struct nfs4_request *request);
/* With the last reference. */
void close_send(struct nfs4_request *request);

/* lock.c */
/* Adds a LOCK by the request's holder. */
void lock_add(struct nfs4_request *request, struct nfs4_compound *compound,
              const struct ranges_item *range, bool reclaim);
bool lock_read(struct nfs4_request *request, struct nfs4_reply *reply);

/* holder.c */
/* The holder of the operation's lock owner on its file, or NULL. */
struct nfs4_lock_holder *holder_find(const struct nfs4 *nfs, const struct backend_op *op);
struct nfs4_lock_holder *holder_new(struct nfs4 *nfs, const struct backend_op *op);
/* The request works on the holder and its state, and keeps it alive until holder_leave(). */
void holder_join(struct nfs4_request *request, struct nfs4_lock_holder *holder);
void holder_leave(struct nfs4_request *request);
/* Makes it a lock-owner that the server has never heard of. */
void holder_rename(struct nfs4 *nfs, struct nfs4_lock_holder *holder);
/* Forgets its locks without telling the server, and fails the files that they may have guarded. */
void holder_lose(struct nfs4 *nfs, struct nfs4_lock_holder *holder);
/* The same, and unlocks in case the server still has some. */
void holder_abandon(struct nfs4 *nfs, struct nfs4_lock_holder *holder);

/* reclaim.c */
/* For a new client id. `possible` is false if we gave the state up ourselves. */
void reclaim_prepare(struct nfs4 *nfs, bool possible);
/* Calls client_reclaimed() in the end. */
void reclaim_run(struct nfs4 *nfs);

/* revoke.c */
/* Calls client_state_tested() in the end. */
void revocation_test(struct nfs4 *nfs);

/*
 * What the parts of the lock manager's client share.
 *
 * A server knows a lock's owner by this machine and a number, the svid. To free all of a machine's
 * locks would take those of its other mounts too, so ours are only ever unlocked one owner at a
 * time.
 */
#pragma once

#include "briskfs/ranges.h"
#include "nlm/journal.h"
#include "nlm/nlm.h"
#include "rpc/codecs.h"
#include "rpc/common.h"

/* The owner that holds nothing, and so meets every lock. Holders count from 1. */
#define OWNER_STRANGER 0
#define OWNERS_MAX 65536

/* The svids that belong to this daemon. */
struct nlm_owners {
    int claim; /* a descriptor, or -1 */
    uint32_t block, first;
    unsigned highest; /* index that has been taken */
    uint16_t *spare;  /* indexes that were given back */
    size_t spare_count;
};

/* What all opens of one file share. It lives while it has a file or a holder. */
struct nlm_target {
    struct table_link by_handle;
    struct backend_handle handle;
    struct list files, holders;
};

struct nlm_file {
    struct list link;
    struct nlm_target *target;
    uid_t uid;
    bool lost; /* a lock that may have guarded it is gone, so its I/O fails */
};

/* What one owner holds on one file. It lives while it has a range or a request. */
struct nlm_holder {
    struct list link, all_link;
    struct nlm_target *target;
    struct nlm_file *file; /* the last to lock; its close drops the locks */
    uint64_t owner;
    bool is_flock;
    pid_t pid;
    unsigned index; /* it gives the svid */
    struct backend_credentials *credentials;
    gid_t gid;
    char *name; /* of the file, for the log */

    /* What it surely holds: a lock counts once granted, and an unlock or downgrade once sent. */
    struct ranges ranges;
    struct nlm_entry *entry; /* in the journal */
    bool may_linger;         /* the server has refused an unlock */
    struct list requests;    /* the first one runs */
    unsigned checks;
};

/* The arguments of TEST, LOCK and UNLOCK. */
struct nlm_question {
    uint32_t procedure;
    const char *caller; /* NULL for this machine's present name */
    const struct backend_handle *handle;
    uint32_t svid;
    struct backend_file_lock lock;
    bool reclaim;
};

/* The status of a call that has failed, or whose reply makes no sense. It may have run. */
#define NLM_UNKNOWN UINT32_MAX

struct nlm_answer {
    uint32_t status;
    struct backend_file_lock conflict; /* of a TEST that is denied */
};

/* The server's state number, which moves when its machine restarts. */
struct nlm_boot {
    bool known;
    uint32_t number;
};

/* How far the server is known to have our locks. Each count is compared with its checked twin. */
struct nlm_recovery {
    uint64_t doubts, checked_doubts; /* connections made to the NFS service */
    uint64_t breaks, checked_breaks; /* connections to the lock manager that were lost */
    bool is_reached;                 /* the lock manager has answered once */
    bool is_in_grace;                /* at the last heartbeat */
    uint64_t complained_at;

    bool checking;
    uint64_t doubts_at_ping, breaks_at_ping;
    unsigned pending; /* checks of ranges */
    struct rpc_call ping;
    struct loop_task start;
    struct loop_timer heartbeat;
    struct list waiters;

    struct rpc_client *monitor; /* while the server's statd is asked */
    struct rpc_call boot_query;
    struct loop_task boot_known;
    struct nlm_boot boot, boot_now;
    bool awaits_boot;
};

struct nlm {
    struct loop *loop;
    const struct nfs_config *config;
    struct rpc_client *client;
    bool closing;

    struct table targets;
    struct list holders, requests;
    struct nlm_owners owners;
    struct nlm_journal *journal; /* from the first lock on */
    struct nlm_recovery recovery;

    struct list answered; /* operations */
    struct loop_task deliver;
};

/* call.c */
void nlm_send(struct rpc_call *call, const struct nlm_question *question);
/* Takes what a `done` got. */
struct nlm_answer nlm_read(uint32_t procedure, int error, struct rpc_reader *results);

/* owners.c */
/* Gives 0 or a negative errno. */
int nlm_owners_claim(struct nlm_owners *owners);
void nlm_owners_free(struct nlm_owners *owners);
/* An index that no holder has, since one file may have two handles; or else the stranger's. */
unsigned nlm_owner_take(struct nlm_owners *owners);
void nlm_owner_give_back(struct nlm_owners *owners, unsigned index);
uint32_t nlm_svid(const struct nlm_owners *owners, unsigned index);
/* A descriptor that keeps the block with this svid for us, or a negative errno. */
int nlm_claim_block_of(uint32_t svid);

/* holder.c */
struct nlm_holder *nlm_holder_find(const struct nlm_file *file,
                                   const struct backend_file_lock *lock);
/* NULL if there are too many. */
struct nlm_holder *nlm_holder_new(struct nlm *nlm, struct nlm_file *file,
                                  const struct backend_op *op);
/* Gives a call its identity. */
void nlm_holder_prepare_call(const struct nlm_holder *holder, struct rpc_call *call);
/* Forgets its locks, and fails the files that they may have guarded. */
void nlm_holder_lose(struct nlm_holder *holder);
void nlm_holder_free_if_unused(struct nlm *nlm, struct nlm_holder *holder);
void nlm_file_free(struct nlm *nlm, struct nlm_file *file);
void nlm_targets_free(struct nlm *nlm);

/* request.c */
/* Unlocks all that the holder may have, with nobody waiting. */
void nlm_request_release(struct nlm *nlm, struct nlm_holder *holder);
/* For when the journal has more on disk. */
void nlm_requests_wake(void *nlm);
void nlm_requests_abandon(struct nlm *nlm);
void nlm_deliver(struct loop_task *task);

/* recovery.c */
void nlm_recovery_init(struct nlm *nlm, struct rpc_client *nfs);
void nlm_recovery_stop(struct nlm *nlm);
/* False if the server is known to have our locks. Otherwise the waiter is queued until it is. */
bool nlm_wait_until_sure(struct nlm *nlm, struct nlm_waiter *waiter);
/* Starts a soft mount's time limit anew. When it passes, `resume` gets the mount's error. */
void nlm_waiter_limit(struct nlm *nlm, struct nlm_waiter *waiter);

/*
 * Locks on NFSv3, through the server's lock manager (NLM version 4). It only makes calls, and
 * listens for none. So it needs no rpc.statd or lockd on this machine, and disturbs none that runs
 * here.
 */
#pragma once

#include "rpc/rpc.h"

struct nlm;
struct nlm_file;

/* Something that waits until the server is known to have our locks. It starts out zeroed. */
struct nlm_waiter {
    /* With 0, and then it asks again; or with the error that ends it. */
    void (*resume)(struct nlm_waiter *waiter, int error);
    struct list link;
    struct loop_timer patience;
    const struct nfs_config *config;
};

/* Nothing is sent before the first lock. It watches the connections of `nfs`, the NFS client. */
struct nlm *nlm_new(struct loop *loop, const struct nfs_config *config, struct rpc_client *nfs);
/* Ends operations and waiters with -ESHUTDOWN, and frees every file. */
void nlm_free(struct nlm *nlm);
bool nlm_is_idle(const struct nlm *nlm);

/* Every open of a file is told, since a lock that is lost fails the user's other opens too. */
struct nlm_file *nlm_open(struct nlm *nlm, const struct backend_handle *handle, uid_t uid);
/* OP_LOCK, OP_TEST_LOCK, or OP_CLOSE, which frees the file. */
void nlm_submit(struct nlm *nlm, struct nlm_file *file, struct backend_op *op);

/*
 * Asked before each copy of a read or a change through the file. Gives 0 if it may be sent, -EIO if
 * a lock has been lost, and -EINPROGRESS if the waiter has been queued.
 */
int nlm_admit(struct nlm *nlm, const struct nlm_file *file, struct nlm_waiter *waiter);

/* Unlocks what daemons of this user have left on the server when they died. It runs the loop. */
void nlm_release_leftovers(const struct nfs_config *config, const struct rpc_client *nfs);

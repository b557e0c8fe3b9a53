/*
 * Whom a client trusts, and the certificate that it shows. They are read on a thread: the system's
 * trust store takes tens of milliseconds, and any file may be on a mount that hangs.
 */
#pragma once

#include "briskfs/offload.h"
#include "rpc/rpc.h"
#include "rpc/tls_config.h"

#include <gnutls/gnutls.h>
#include <semaphore.h>

struct rpc_tls_keys {
    bool is_loaded;
    /* These four are the thread's until then, and never change afterwards. */
    int error;
    struct log_complaint complaint;
    struct rpc_tls_config config;
    gnutls_certificate_credentials_t credentials;

    bool is_mutual, is_outdated;
    unsigned references;
    uint64_t begun_at;
    struct list waiters;
    struct offload offload;
    sem_t work_over;
};

struct rpc_tls_waiter {
    struct list link;
    struct loop_task *task;
};

/* A reference to the client's keys. If they are not loaded yet, the task runs when they are. */
struct rpc_tls_keys *tls_keys_get(struct rpc_client *client, struct rpc_tls_waiter *waiter);
/* For a connection that has ended. The next one reads the files again. */
void tls_keys_put(struct rpc_client *client, struct rpc_tls_keys *keys,
                  struct rpc_tls_waiter *waiter);

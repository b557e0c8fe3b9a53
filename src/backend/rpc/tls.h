/*
 * RPC with TLS (RFC 9289), as one connection sees it. Only the NFS program's connections use it:
 * MOUNT, the portmapper, NLM and NSM go in the clear, as they do with the kernel's client.
 */
#pragma once

#include "rpc/rpc.h"

#include <errno.h>
#include <sys/types.h>

/*
 * A failure of a connection, and before rpc_client_mounted() an error for `done`. It is no reason
 * to try another address or version. report_tls_failure() has been given the cause.
 */
#define FAILURE_TLS (-EBADE)
/* This one may pass, as any silence may. */
#define FAILURE_TLS_STALLED (-EBADR)

/* Linux refuses a wrong transport as it does a wrong flavour. The end of a complaint, or "". */
static inline const char *tls_advice(const struct nfs_config *config)
{
    if (config->xprtsec == XPRTSEC_NONE)
        return "; if the export demands TLS, mount with xprtsec=tls";
    if (config->xprtsec == XPRTSEC_TLS)
        return "; if the export demands this machine's certificate, mount with xprtsec=mtls";
    return "";
}

struct rpc_tls;

/* For a socket that has just connected. It stays the caller's, and must outlive this. */
struct rpc_tls *tls_new(struct rpc_client *client, int fd, struct loop_task *keys_loaded);
void tls_free(struct rpc_tls *tls);
/* Lets go of what the client's connections shared, once they are all freed. */
void tls_leave(struct rpc_client *client);

/*
 * Goes as far as it can, and gives 0 once the server has proved who it is. -EAGAIN waits for the
 * socket, and -EINPROGRESS for `keys_loaded` to be run. Anything else is a failure.
 */
int tls_negotiate(struct rpc_tls *tls);

/* After that, these are send() and recv(), with a failure or -EAGAIN in place of -1. */
ssize_t tls_send(struct rpc_tls *tls, const char *bytes, size_t size);
ssize_t tls_receive(struct rpc_tls *tls, char *room, size_t size);
/* Whether it holds bytes that the socket has yet to take. Sending nothing moves them on. */
bool tls_has_output(const struct rpc_tls *tls);
/* Whether it holds bytes from the socket, which will not announce them again. */
bool tls_has_input(const struct rpc_tls *tls);
/* Gives back the memory of buffers that are empty. */
void tls_trim(struct rpc_tls *tls);

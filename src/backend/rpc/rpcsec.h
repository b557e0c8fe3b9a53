/*
 * A flavour that seals calls, as the rest of the RPC layer sees it. RPCSEC_GSS (RFC 2203), in gss/,
 * is the only one. Every copy of a call takes a place in the window of one context, from when it is
 * sealed until it is answered or lost.
 */
#pragma once

#include "rpc/internal.h"

/* From `open`: the call has not run, and is to be sent again. */
#define RPCSEC_REFUSED (-EKEYREJECTED)

struct rpc_security {
    /* The context for the next copy. With NULL it has kept the call, to submit or end it later. */
    struct rpc_gss_context *(*admit)(struct rpc_security *security, struct rpc_call *call);
    void (*put_credential)(struct rpc_writer *writer, const struct rpc_gss_context *context);
    /* Adds the verifier to the call that is being sent, and protects its arguments. */
    void (*seal)(struct rpc_call *call, struct rpc_writer *writer);
    /*
     * As message_get_outcome(), for a sealed call. The results last until the next reply. After
     * FAILURE_GARBLED the call is still in flight.
     */
    int (*open)(struct rpc_call *call, struct rpc_reader *reader);
    void (*lose)(struct rpc_call *call);
    /* Once nothing is in flight. Ends the calls that it has kept with -ESHUTDOWN. */
    void (*free)(struct rpc_security *security);
};

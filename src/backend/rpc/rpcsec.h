/*
 * RPCSEC_GSS (RFC 2203), as the rest of the RPC layer sees it. A client that has a Kerberos flavour
 * keeps a ticket for each user, and makes contexts with the server from it. Every copy of a call
 * takes a place in the window of one context, from when it is sealed until it is answered or lost.
 *
 * A build without Kerberos has only no_kerberos.c behind this, and no client ever has a flavour.
 */
#pragma once

#include "rpc/internal.h"

/* From rpcsec_open(): the call has not run, and is to be sent again. */
#define RPCSEC_REFUSED (-EKEYREJECTED)

struct rpc_gss *rpcsec_new(struct rpc_client *client);
/* Once nothing is in flight. Ends the calls that wait here with -ESHUTDOWN. */
void rpcsec_free(struct rpc_gss *gss);
bool rpcsec_knows(struct rpc_gss *gss, uid_t uid);

/* The context for the next copy. With NULL it has kept the call, and submits or ends it later. */
struct rpc_gss_context *rpcsec_admit(struct rpc_gss *gss, struct rpc_call *call);
void rpcsec_put_credential(struct rpc_writer *writer, const struct rpc_gss_context *context);
/* Adds the verifier to the call that is being sent, and protects its arguments. */
void rpcsec_seal(struct rpc_call *call, struct rpc_writer *writer);
/*
 * As message_get_outcome(), for a sealed call. The results last until the next reply. After
 * FAILURE_GARBLED the call is still in flight.
 */
int rpcsec_open(struct rpc_call *call, struct rpc_reader *reader);
void rpcsec_lose(struct rpc_call *call);

/* One context with the server: how it is set up, its window, and the protection of its messages. */
#pragma once

#include "rpc/gss/ticket.h"
#include "rpc/rpcsec.h"

struct rpc_gss_user;

struct rpc_gss_context {
    struct list link;
    struct rpc_gss_user *user;
    enum nfs_flavour flavour;
    gss_ctx_id_t keys;
    char *handle; /* the server's name for it */
    size_t handle_length;

    uint32_t window; /* 0 until it is established */
    uint32_t next_sequence;
    struct list in_flight; /* calls, by sequence number */
    bool is_retired;       /* it takes no more calls */

    struct rpc_call greeting;  /* RPCSEC_GSS_INIT */
    struct rpc_bytes verifier; /* of the reply to that, during its `done` */
};

struct rpc_gss_context *context_new(struct rpc_gss_user *user, enum nfs_flavour flavour);
void context_free(struct rpc_gss_context *context);
/*
 * The two halves of the greeting. Each gives NULL, or the cause of a failure, which the caller
 * frees. The first starts afresh each time, since a server takes a token only once.
 */
char *context_make_token(struct rpc_gss_context *context, const struct rpc_ticket *ticket,
                         gss_buffer_desc *token);
char *context_take_reply(struct rpc_gss_context *context, const struct rpc_ticket *ticket,
                         struct rpc_reader *results);

/* How many calls it may have in flight at best, and how many more it can take now. */
uint32_t context_capacity(const struct rpc_gss_context *context);
uint32_t context_room(const struct rpc_gss_context *context);

void context_put_credential(struct rpc_writer *writer, const struct rpc_gss_context *context);
/* `writer` has the header from `header_at`, and then the arguments from `arguments_at`. */
void context_seal(const struct rpc_gss_context *context, uint32_t sequence,
                  struct rpc_writer *writer, size_t header_at, size_t arguments_at);
/*
 * As `open` of struct rpc_security. `reader` may be left pointing into `plain`, which is released
 * before it is filled.
 */
int context_open(const struct rpc_gss_context *context, uint32_t sequence,
                 struct rpc_reader *reader, gss_buffer_desc *plain);

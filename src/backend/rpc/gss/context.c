#include "rpc/gss/context.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define RPCSEC_GSS_VERSION 1
#define RPCSEC_GSS_DATA 0
#define RPCSEC_GSS_INIT 1
#define AUTH_TOO_WEAK 5
/* A credential has at most 400 bytes, of which 20 are not the handle. */
#define SERVER_HANDLE_MAX 380

struct rpc_gss_context *context_new(struct rpc_gss_user *user, enum nfs_flavour flavour)
{
    struct rpc_gss_context *context = xzalloc(sizeof(*context));

    context->user = user;
    context->flavour = flavour;
    list_init(&context->in_flight);
    return context;
}

static void drop_keys(struct rpc_gss_context *context)
{
    if (context->keys)
        gss_delete_sec_context(&(OM_uint32){0}, &context->keys, GSS_C_NO_BUFFER);
}

void context_free(struct rpc_gss_context *context)
{
    list_remove(&context->link);
    drop_keys(context);
    free(context->handle);
    free(context);
}

/* Calls run in any order, so GSS-API's own check of the sequence is not asked for. */
static char *negotiate(struct rpc_gss_context *context, const struct rpc_ticket *ticket,
                       gss_buffer_desc *input, gss_buffer_desc *output)
{
    OM_uint32 minor;
    OM_uint32 major = gss_init_sec_context(
        &minor, ticket->credential, &context->keys, ticket->service, gss_mech_krb5,
        GSS_C_MUTUAL_FLAG, 0, GSS_C_NO_CHANNEL_BINDINGS, input, NULL, output, NULL, NULL);

    return major == (input ? GSS_S_COMPLETE : GSS_S_CONTINUE_NEEDED)
               ? NULL
               : describe_gss_status(major, minor);
}

char *context_make_token(struct rpc_gss_context *context, const struct rpc_ticket *ticket,
                         gss_buffer_desc *token)
{
    drop_keys(context);
    return negotiate(context, ticket, GSS_C_NO_BUFFER, token);
}

static bool is_signed(const struct rpc_gss_context *context, struct rpc_bytes message,
                      struct rpc_bytes checksum)
{
    gss_buffer_desc text = gss_buffer_of(message), token = gss_buffer_of(checksum);

    return !GSS_ERROR(gss_verify_mic(&(OM_uint32){0}, context->keys, &text, &token, NULL));
}

static bool is_signed_number(const struct rpc_gss_context *context, uint32_t number,
                             struct rpc_bytes checksum)
{
    uint32_t word = htonl(number);

    return is_signed(context, (struct rpc_bytes){(char *)&word, sizeof(word)}, checksum);
}

char *context_take_reply(struct rpc_gss_context *context, const struct rpc_ticket *ticket,
                         struct rpc_reader *results)
{
    struct rpc_bytes handle = xdr_get_bytes(results);
    uint32_t major = xdr_get_u32(results);

    xdr_get_u32(results); /* the minor status, which only the server's own library can read */

    uint32_t window = xdr_get_u32(results);
    gss_buffer_desc token = gss_buffer_of(xdr_get_bytes(results));
    AUTO_RELEASE gss_buffer_desc nothing = GSS_C_EMPTY_BUFFER;

    /* Kerberos needs no second round. */
    if (!results->broken && major != GSS_S_COMPLETE)
        return describe_gss_status(major, 0);
    if (results->broken || handle.length > SERVER_HANDLE_MAX || window == 0)
        return xstrdup("its reply makes no sense");

    char *cause = negotiate(context, ticket, &token, &nothing);
    if (cause)
        return cause;
    if (!is_signed_number(context, window, context->verifier))
        return xstrdup("its reply has a wrong checksum");
    context->handle = memcpy(xmalloc(handle.length + 1), handle.data, handle.length);
    context->handle_length = handle.length;
    context->window = window;
    context->next_sequence = 1;
    return NULL;
}

/* nfs-ganesha loses track of a window that moves by its whole width at once. */
uint32_t context_capacity(const struct rpc_gss_context *context)
{
    return context->is_retired ? 0 : context->window - (context->window > 1);
}

/*
 * A server silently drops a call whose number is a window behind the highest that it has seen. It
 * may see them in any order, so the oldest unanswered call holds the window, however few follow it.
 */
uint32_t context_room(const struct rpc_gss_context *context)
{
    const struct rpc_call *oldest = list_item_or_null(context->in_flight.next, &context->in_flight,
                                                      struct rpc_call, window_link);
    uint32_t taken = oldest ? context->next_sequence - oldest->sequence : 0;

    return context->is_retired ? 0 : context_capacity(context) - taken;
}

void context_put_credential(struct rpc_writer *writer, const struct rpc_gss_context *context)
{
    static const uint32_t services[] = {
        [FLAVOUR_KRB5] = 1, [FLAVOUR_KRB5I] = 2, [FLAVOUR_KRB5P] = 3};

    xdr_put_u32(writer, RPC_AUTH_GSS);
    size_t length = xdr_reserve_u32(writer);
    xdr_put_u32(writer, RPCSEC_GSS_VERSION);
    xdr_put_u32(writer, context->window ? RPCSEC_GSS_DATA : RPCSEC_GSS_INIT);
    xdr_put_u32(writer, context->next_sequence);
    xdr_put_u32(writer, services[context->flavour]);
    xdr_put_bytes(writer, context->handle, context->handle_length);
    xdr_set_length(writer, length);
    /* The greeting has no verifier. That of any other call comes when it is sealed. */
    if (!context->window)
        xdr_put_u64(writer, 0);
}

/* After a failure here, an empty token goes out, which the server refuses. */
static void put_checksum(const struct rpc_gss_context *context, struct rpc_writer *writer,
                         size_t start, size_t length)
{
    gss_buffer_desc text = {length, writer->bytes + start};
    AUTO_RELEASE gss_buffer_desc token = GSS_C_EMPTY_BUFFER;

    gss_get_mic(&(OM_uint32){0}, context->keys, GSS_C_QOP_DEFAULT, &text, &token);
    xdr_put_bytes(writer, token.value, token.length);
}

static void put_encrypted(const struct rpc_gss_context *context, struct rpc_writer *writer,
                          const struct rpc_writer *body)
{
    gss_buffer_desc text = {body->used, body->bytes};
    AUTO_RELEASE gss_buffer_desc token = GSS_C_EMPTY_BUFFER;
    int is_encrypted = false;

    gss_wrap(&(OM_uint32){0}, context->keys, true, GSS_C_QOP_DEFAULT, &text, &is_encrypted, &token);
    xdr_put_bytes(writer, token.value, is_encrypted ? token.length : 0);
}

void context_seal(const struct rpc_gss_context *context, uint32_t sequence,
                  struct rpc_writer *writer, size_t header_at, size_t arguments_at)
{
    struct rpc_writer body = {0};

    if (context->flavour != FLAVOUR_KRB5)
        xdr_put_u32(&body, sequence);
    xdr_put_fixed(&body, writer->bytes + arguments_at, writer->used - arguments_at);
    writer->used = arguments_at;
    xdr_put_u32(writer, RPC_AUTH_GSS);
    put_checksum(context, writer, header_at, arguments_at - header_at);
    if (context->flavour == FLAVOUR_KRB5P) {
        put_encrypted(context, writer, &body);
    } else if (context->flavour == FLAVOUR_KRB5I) {
        xdr_put_bytes(writer, body.bytes, body.used);
        put_checksum(context, writer, writer->used - body.used, body.used);
    } else {
        xdr_put_fixed(writer, body.bytes, body.used);
    }
    free(body.bytes);
}

static bool open_results(const struct rpc_gss_context *context, uint32_t sequence,
                         struct rpc_reader *reader, gss_buffer_desc *plain)
{
    struct rpc_bytes body = xdr_get_bytes(reader);

    if (context->flavour == FLAVOUR_KRB5P) {
        gss_buffer_desc token = gss_buffer_of(body);
        int was_encrypted = false;

        release_buffer(plain);
        if (GSS_ERROR(
                gss_unwrap(&(OM_uint32){0}, context->keys, &token, plain, &was_encrypted, NULL)) ||
            !was_encrypted)
            return false;
        body = (struct rpc_bytes){plain->value, plain->length};
    } else if (!is_signed(context, body, xdr_get_bytes(reader))) {
        return false;
    }
    *reader = xdr_reader_of(body);
    return xdr_get_u32(reader) == sequence && !reader->broken;
}

int context_open(const struct rpc_gss_context *context, uint32_t sequence,
                 struct rpc_reader *reader, gss_buffer_desc *plain)
{
    struct rpc_reply_header header;
    int error = message_get_header(reader, &header);

    /* Servers differ in how they say that they have forgotten a context. */
    if (error == -EACCES)
        return header.auth_status == AUTH_TOO_WEAK ? error : RPCSEC_REFUSED;
    /* A server may say that of arguments which were changed on their way. */
    if (header.blames_arguments || !is_signed_number(context, sequence, header.verifier))
        return FAILURE_GARBLED;
    if (error || context->flavour == FLAVOUR_KRB5)
        return error;
    return open_results(context, sequence, reader, plain) ? 0 : FAILURE_GARBLED;
}

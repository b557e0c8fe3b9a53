/*
 * What RPCSEC_GSS decodes: the reply to a greeting, sealed replies, lists of flavours, and the
 * answer of the child that finds tickets. No input could pass a real checksum, so the functions
 * that check them are replaced: any token will do that is not empty, and nothing is encrypted.
 */
#include "fuzz.h"
#include "rpc/flavours.h"
#include "rpc/gss/context.h"

#include <string.h>

// NOLINTBEGIN(misc-unused-parameters,readability-*)
#pragma GCC diagnostic ignored "-Wunused-parameter"

/* So that the sanitizer sees a buffer that reaches past its message. */
static void *copy_of(const gss_buffer_desc *buffer)
{
    return memcpy(xmalloc(max_u64(buffer->length, 1)), buffer->value, buffer->length);
}

OM_uint32 gss_verify_mic(OM_uint32 *minor, gss_ctx_id_t keys, gss_buffer_t message,
                         gss_buffer_t token, gss_qop_t *quality)
{
    free(copy_of(message));
    free(copy_of(token));
    return token->length ? GSS_S_COMPLETE : GSS_S_BAD_SIG;
}

OM_uint32 gss_unwrap(OM_uint32 *minor, gss_ctx_id_t keys, gss_buffer_t token, gss_buffer_t plain,
                     int *was_encrypted, gss_qop_t *quality)
{
    if (token->length == 0)
        return GSS_S_BAD_SIG;
    *plain = (gss_buffer_desc){token->length, copy_of(token)};
    *was_encrypted = token->length % 8 != 7;
    return GSS_S_COMPLETE;
}

OM_uint32 gss_init_sec_context(OM_uint32 *minor, gss_cred_id_t credential, gss_ctx_id_t *keys,
                               gss_name_t service, gss_OID mechanism, OM_uint32 flags,
                               OM_uint32 lifetime, gss_channel_bindings_t bindings,
                               gss_buffer_t input, gss_OID *used, gss_buffer_t output,
                               OM_uint32 *granted, OM_uint32 *seconds)
{
    *minor = 0;
    free(copy_of(input));
    return input->length ? GSS_S_COMPLETE : GSS_S_DEFECTIVE_TOKEN;
}
// NOLINTEND(misc-unused-parameters,readability-*)

static void read_as_greeting(struct rpc_reader reader)
{
    struct rpc_gss_context *context = context_new(NULL, FLAVOUR_KRB5);
    struct rpc_writer credential = {0};

    context->verifier = (struct rpc_bytes){"mic", 3};

    AUTO_FREE char *cause = context_take_reply(context, &(struct rpc_ticket){0}, &reader);
    require(cause ? context->window == 0 : !reader.broken && context_room(context) > 0);
    context_put_credential(&credential, context);
    require(credential.used <= 8 + 400);
    free(credential.bytes);
    context_free(context);
}

static void read_as_sealed(struct rpc_reader reader, enum nfs_flavour flavour)
{
    AUTO_RELEASE gss_buffer_desc plain = GSS_C_EMPTY_BUFFER;

    if (context_open(&(struct rpc_gss_context){.flavour = flavour}, 1, &reader, &plain) != 0)
        return;
    require(!reader.broken);
    free(copy_of(&(gss_buffer_desc){reader.left, (void *)reader.at}));
}

static void read_as_offer(struct rpc_reader reader, struct rpc_offer (*read)(struct rpc_reader *))
{
    struct rpc_offer offer = read(&reader);
    struct log_complaint complaint;
    enum nfs_flavour choice;

    for (unsigned allowed = 1; allowed < FLAVOUR_BIT(FLAVOUR_COUNT); allowed++)
        require(!offer_choose(&offer, allowed, &choice) || (allowed & FLAVOUR_BIT(choice)));
    offer_complain(&offer, &(struct nfs_config){.host = "server", .export_path = "/"}, &complaint);
}

static void read_as_ticket(struct rpc_bytes answer)
{
    struct rpc_ticket ticket = {0};
    AUTO_FREE char *cause = NULL;

    require(ticket_decode(answer, 1, &ticket, &cause) ? cause && !ticket.ends_at : !cause);
    ticket_clear(&ticket);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct rpc_bytes input = {(const char *)data, size};

    read_as_greeting(xdr_reader_of(input));
    for (enum nfs_flavour flavour = FLAVOUR_KRB5; flavour < FLAVOUR_COUNT; flavour++)
        read_as_sealed(xdr_reader_of(input), flavour);
    read_as_offer(xdr_reader_of(input), offer_from_mount);
    read_as_offer(xdr_reader_of(input), offer_from_secinfo);
    read_as_ticket(input);
    return 0;
}

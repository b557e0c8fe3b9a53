/* The headers of calls and replies (RFC 5531). */
#include "rpc/codecs.h"
#include "rpc/rpcsec.h"

#include <errno.h>

static void put_auth_sys(struct rpc_writer *writer, const struct rpc_call *call)
{
    const struct rpc_client *client = call->client;
    struct rpc_identity identity;

    identity_for_call(&identity, call->credentials ? call->credentials : client->own_credentials,
                      call);
    xdr_put_u32(writer, AUTH_UNIX);
    size_t length = xdr_reserve_u32(writer);
    xdr_put_u32(writer, 0); /* the stamp */
    xdr_put_string(writer, rpc_machine_name());
    identity_put(writer, &identity);
    xdr_set_length(writer, length);
    xdr_put_u32(writer, AUTH_NONE);
    xdr_put_bytes(writer, "", 0);
}

void message_put_header(struct rpc_writer *writer, const struct rpc_call *call, uint32_t procedure)
{
    xdr_put_u32(writer, CALL);
    xdr_put_u32(writer, RPC_MSG_VERSION);
    xdr_put_u32(writer, call->program);
    xdr_put_u32(writer, call->client->version);
    xdr_put_u32(writer, procedure);
    if (call->client->sending.context)
        call->client->security->put_credential(writer, call->client->sending.context);
    else
        put_auth_sys(writer, call);
}

int message_get_header(struct rpc_reader *reader, struct rpc_reply_header *header)
{
    uint32_t verdict = xdr_get_u32(reader);

    *header = (struct rpc_reply_header){.verifier.data = ""};
    if (verdict == MSG_DENIED) {
        uint32_t reason = xdr_get_u32(reader);

        header->auth_status = xdr_get_u32(reader);
        return reason == AUTH_ERROR ? -EACCES : -EIO;
    }
    xdr_get_u32(reader); /* the verifier's flavour */
    header->verifier = xdr_get_bytes(reader);

    uint32_t outcome = xdr_get_u32(reader);
    if (verdict != MSG_ACCEPTED || reader->broken)
        return -EIO;
    header->blames_arguments = outcome == GARBAGE_ARGS;
    switch (outcome) {
    case SUCCESS:
        return 0;
    case PROG_UNAVAIL:
    case PROG_MISMATCH:
        return -EPROTONOSUPPORT;
    case PROC_UNAVAIL:
        return -EOPNOTSUPP;
    default:
        return -EIO;
    }
}

int message_get_outcome(struct rpc_reader *reader)
{
    return message_get_header(reader, &(struct rpc_reply_header){0});
}

/*
 * The headers of calls and replies (RFC 5531). Nothing else knows how a call is authenticated, and
 * every call and reply passes through here whole, so this is where another flavour belongs.
 */
#include "rpc/codecs.h"
#include "rpc/internal.h"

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
}

void message_put_header(struct rpc_writer *writer, const struct rpc_call *call, uint32_t procedure)
{
    xdr_put_u32(writer, CALL);
    xdr_put_u32(writer, RPC_MSG_VERSION);
    xdr_put_u32(writer, call->program);
    xdr_put_u32(writer, call->client->version);
    xdr_put_u32(writer, procedure);
    put_auth_sys(writer, call);
    xdr_put_u32(writer, AUTH_NONE);
    xdr_put_bytes(writer, "", 0);
}

int message_get_outcome(struct rpc_reader *reader)
{
    uint32_t verdict = xdr_get_u32(reader);

    if (verdict == MSG_DENIED)
        return xdr_get_u32(reader) == AUTH_ERROR ? -EACCES : -EIO;
    /* The verifier, which proves nothing under AUTH_SYS. */
    xdr_get_u32(reader);
    xdr_get_bytes(reader);

    uint32_t outcome = xdr_get_u32(reader);
    if (verdict != MSG_ACCEPTED || reader->broken)
        return -EIO;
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

#include "rpc/starttls.h"

#include "rpc/codecs.h"
#include "rpc/record.h"

#include <string.h>

#define FLAVOUR_NUMBER_OF_TLS 7
#define NULL_PROCEDURE 0
#define TOKEN "STARTTLS"

void starttls_put_call(struct rpc_writer *writer, uint32_t xid, uint32_t program, uint32_t version)
{
    size_t mark = xdr_reserve_u32(writer);

    xdr_put_u32(writer, xid);
    xdr_put_u32(writer, CALL);
    xdr_put_u32(writer, RPC_MSG_VERSION);
    xdr_put_u32(writer, program);
    xdr_put_u32(writer, version);
    xdr_put_u32(writer, NULL_PROCEDURE);
    xdr_put_u32(writer, FLAVOUR_NUMBER_OF_TLS);
    xdr_put_bytes(writer, "", 0);
    xdr_put_u32(writer, AUTH_NONE);
    xdr_put_bytes(writer, "", 0);
    xdr_set_u32(writer, mark, RECORD_LAST_FRAGMENT | (writer->used - mark - 4));
}

enum rpc_starttls_answer starttls_get_answer(struct rpc_bytes record, uint32_t xid)
{
    struct rpc_reader reader = xdr_reader_of(record);

    if (xdr_get_u32(&reader) != xid || xdr_get_u32(&reader) != REPLY)
        return STARTTLS_GARBLED;

    uint32_t verdict = xdr_get_u32(&reader);
    if (verdict == MSG_DENIED)
        return STARTTLS_DECLINED;

    uint32_t flavour = xdr_get_u32(&reader);
    struct rpc_bytes verifier = xdr_get_bytes(&reader);
    uint32_t outcome = xdr_get_u32(&reader);

    if (verdict != MSG_ACCEPTED || reader.broken)
        return STARTTLS_GARBLED;
    /* Whatever the outcome: the server will repeat it inside TLS, where it can be believed. */
    if (flavour == AUTH_NONE && verifier.length == strlen(TOKEN) &&
        memcmp(verifier.data, TOKEN, verifier.length) == 0)
        return STARTTLS_AGREED;
    return outcome == PROG_UNAVAIL || outcome == PROG_MISMATCH ? STARTTLS_NO_SUCH_PROGRAM
                                                               : STARTTLS_DECLINED;
}

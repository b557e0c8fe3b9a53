/* The one call that goes in the clear: it asks the server to begin TLS (RFC 9289, section 4.1). */
#pragma once

#include "rpc/xdr.h"

enum rpc_starttls_answer {
    STARTTLS_AGREED,
    STARTTLS_DECLINED,
    STARTTLS_NO_SUCH_PROGRAM, /* or version, which leaves open whether the server has TLS */
    STARTTLS_GARBLED,
};

/* A whole record, with its mark. */
void starttls_put_call(struct rpc_writer *writer, uint32_t xid, uint32_t program, uint32_t version);
enum rpc_starttls_answer starttls_get_answer(struct rpc_bytes record, uint32_t xid);

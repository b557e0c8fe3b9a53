/* For a build without Kerberos. Its options are refused, so no client gets as far as these. */
#include "rpc/rpcsec.h"

#include <stdlib.h>

// NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter)
#pragma GCC diagnostic ignored "-Wunused-parameter"

void nfs_find_ticket_if_asked(int argc, char **argv)
{
}

struct rpc_gss *rpcsec_new(struct rpc_client *client)
{
    abort();
}

void rpcsec_free(struct rpc_gss *gss)
{
    abort();
}

bool rpcsec_knows(struct rpc_gss *gss, uid_t uid)
{
    abort();
}

struct rpc_gss_context *rpcsec_admit(struct rpc_gss *gss, struct rpc_call *call)
{
    abort();
}

void rpcsec_put_credential(struct rpc_writer *writer, const struct rpc_gss_context *context)
{
    abort();
}

void rpcsec_seal(struct rpc_call *call, struct rpc_writer *writer)
{
    abort();
}

int rpcsec_open(struct rpc_call *call, struct rpc_reader *reader)
{
    abort();
}

void rpcsec_lose(struct rpc_call *call)
{
    abort();
}
// NOLINTEND(misc-unused-parameters,readability-non-const-parameter)

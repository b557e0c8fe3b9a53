/* In place of tls.c, for a build without GnuTLS. Its options are refused, so none can get here. */
#include "rpc/tls.h"

#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

struct rpc_tls *tls_new(struct rpc_client *client, int fd, struct loop_task *keys_loaded)
{
    abort();
}

int tls_negotiate(struct rpc_tls *tls)
{
    abort();
}

ssize_t tls_send(struct rpc_tls *tls, const char *bytes, size_t size)
{
    abort();
}

ssize_t tls_receive(struct rpc_tls *tls, char *room, size_t size)
{
    abort();
}

bool tls_has_output(const struct rpc_tls *tls)
{
    abort();
}

bool tls_has_input(const struct rpc_tls *tls)
{
    abort();
}

void tls_trim(struct rpc_tls *tls)
{
    abort();
}

void tls_free(struct rpc_tls *tls)
{
    abort();
}

/* Every client calls this one. */
void tls_leave(struct rpc_client *client)
{
}

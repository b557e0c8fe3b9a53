/* Gives a client its flavour, and tells whether a user can make calls under it. */
#include "rpc/gss/users.h"

#include <stdlib.h>

struct rpc_authentication {
    struct rpc_call call;
    struct backend_op *op;
};

void rpc_client_set_flavour(struct rpc_client *client, enum nfs_flavour flavour)
{
    client->flavour = flavour;
    if (flavour != FLAVOUR_SYS)
        client->security = gss_users_new(client);
}

bool rpc_knows(struct rpc_client *client, uid_t uid)
{
    return client->security && gss_users_include(client->security, uid);
}

static void end_authentication(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct rpc_authentication *authentication = container_of(call, struct rpc_authentication, call);
    struct backend_op *op = authentication->op;

    (void)results;
    free(authentication);
    op->error = error;
    op->done(op);
}

/* A call gets this far only with a context, which is all that was asked for. */
static void authenticated(struct rpc_call *call)
{
    end_authentication(call, 0, NULL);
}

void rpc_authenticate(struct rpc_client *client, struct backend_op *op)
{
    struct rpc_authentication *authentication = xmalloc(sizeof(*authentication));

    *authentication = (struct rpc_authentication){.call = {.send = authenticated,
                                                           .done = end_authentication,
                                                           .credentials = op->credentials,
                                                           .outwaits_kdc = !op->holds_directory},
                                                  .op = op};
    rpc_submit(client, &authentication->call);
}

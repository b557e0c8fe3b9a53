/* In place of this directory, for a build without Kerberos. Its options are refused. */
#include "rpc/gss/users.h"

#include <stdlib.h>

void nfs_find_ticket_if_asked(int argc, char **argv)
{
    (void)argc, (void)argv;
}

struct rpc_security *gss_users_new(struct rpc_client *client)
{
    (void)client;
    abort();
}

bool gss_users_include(struct rpc_security *security, uid_t uid)
{
    (void)security, (void)uid;
    abort();
}

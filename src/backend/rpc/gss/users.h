#pragma once

#include "rpc/rpcsec.h"

struct rpc_security *gss_users_new(struct rpc_client *client);
/* Whether the user has a valid ticket that the server has accepted. */
bool gss_users_include(struct rpc_security *security, uid_t uid);

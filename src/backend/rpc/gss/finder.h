/* The inside of the child that finds a ticket. It ends when it has answered, and frees little. */
#pragma once

#include "briskfs/util.h"

#include <krb5/krb5.h>

/* The last second is left unused, so that no call is on its way when the ticket ends. */
#define TICKET_MARGIN_SECONDS 1

struct rpc_finder {
    krb5_context library;
    krb5_principal service;
    char *realm;           /* the default one, or "" */
    krb5_principal former; /* or NULL; see struct rpc_login */
    int64_t former_until;
    krb5_creds *ticket; /* once one is found */
    bool saw_expired;
    krb5_error_code failure; /* the first that was neither absence nor expiry */
    char *cause;
};

static inline bool kdc_is_out_of_reach(krb5_error_code code)
{
    return code == KRB5_KDC_UNREACH || code == KRB5_REALM_CANT_RESOLVE;
}

/* sources.c. Each does nothing once there is a ticket, or once a KDC has failed to answer. */
void try_machine_keytab(struct rpc_finder *finder);
void try_caches(struct rpc_finder *finder);
void try_client_keytab(struct rpc_finder *finder);
/* For how long it may be used; 0 if not at all. */
uint32_t seconds_left(krb5_context library, const krb5_creds *ticket);
/* A new cache in memory for that principal, or NULL. */
krb5_ccache memory_cache_new(krb5_context library, krb5_principal client);

/*
 * The server's addresses. Once one of them has answered, it is kept for as long as the name has it:
 * another may be another machine, which does not know our handles or hold our locks.
 */
#include "briskfs/offload.h"
#include "rpc/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define LOOKUP_INTERVAL (2 * SECOND)

struct rpc_lookup {
    struct offload offload;
    struct rpc_host *host; /* not for the thread */
    int family, error;
    struct addrinfo *found;
    char name[];
};

static int resolve(const char *name, int family, struct addrinfo **found)
{
    return getaddrinfo(name, NULL,
                       &(struct addrinfo){.ai_family = family, .ai_socktype = SOCK_STREAM}, found);
}

static void take_addresses(struct rpc_host *host, const struct addrinfo *found)
{
    for (host->count = host->index = 0; found && host->count < ADDRESSES_MAX;
         found = found->ai_next)
        memcpy(&host->addresses[host->count++], found->ai_addr, found->ai_addrlen);
}

int host_new(const struct nfs_config *config, struct rpc_host **host,
             struct log_complaint *complaint)
{
    struct addrinfo *found;
    int error = resolve(config->host, config->family, &found);

    if (error)
        return complain(complaint, error == EAI_AGAIN ? -EAGAIN : -EHOSTUNREACH,
                        "cannot resolve host %s: %s; check the name, or give an address",
                        config->host, gai_strerror(error));
    *host = xzalloc(sizeof(**host));
    take_addresses(*host, found);
    freeaddrinfo(found);
    return 0;
}

void host_unref(struct rpc_host *host)
{
    if (--host->references > 0)
        return;
    if (host->lookup)
        offload_abandon(&host->lookup->offload);
    free(host);
}

bool host_try_next_address(struct rpc_host *host)
{
    if (host->has_answered || host->index + 1 >= host->count)
        return false;
    host->index++;
    return true;
}

void host_spell_address(const struct rpc_host *host, char text[RPC_ADDRESS_TEXT_MAX])
{
    const union rpc_address *address = host_address(host);

    text[0] = '\0';
    getnameinfo(&address->any, address_size(address), text, RPC_ADDRESS_TEXT_MAX, NULL, 0,
                NI_NUMERICHOST);
}

static void look_up(struct offload *offload)
{
    struct rpc_lookup *lookup = container_of(offload, struct rpc_lookup, offload);

    lookup->error = resolve(lookup->name, lookup->family, &lookup->found);
}

static void looked_up(struct offload *offload)
{
    struct rpc_lookup *lookup = container_of(offload, struct rpc_lookup, offload);
    struct rpc_host *host = lookup->host;
    char address[RPC_ADDRESS_TEXT_MAX];

    host->lookup = NULL;
    if (lookup->error)
        return;
    for (const struct addrinfo *each = lookup->found; each; each = each->ai_next)
        if (memcmp(each->ai_addr, host_address(host), each->ai_addrlen) == 0)
            return;

    /* The family that has worked is the one to which there is a route. */
    int family = host_address(host)->any.sa_family;
    take_addresses(host, lookup->found);
    for (unsigned i = host->count; i-- > 0;)
        if (host->addresses[i].any.sa_family == family)
            host->index = i;
    host->moves++;
    host_spell_address(host, address);
    log_notice("server %s has moved to %s", lookup->name, address);
}

static void free_lookup(struct offload *offload)
{
    struct rpc_lookup *lookup = container_of(offload, struct rpc_lookup, offload);

    if (!lookup->error)
        freeaddrinfo(lookup->found);
    free(lookup);
}

void host_look_up_again(struct rpc_host *host, struct loop *loop, const struct nfs_config *config)
{
    if (host->lookup || loop_now(loop) < host->looked_up_at + LOOKUP_INTERVAL)
        return;

    size_t size = strlen(config->host) + 1;
    struct rpc_lookup *lookup = xzalloc(sizeof(*lookup) + size);

    lookup->offload = (struct offload){.work = look_up, .done = looked_up, .free = free_lookup};
    lookup->host = host;
    lookup->family = config->family;
    lookup->error = EAI_AGAIN;
    memcpy(lookup->name, config->host, size);
    host->lookup = lookup;
    host->looked_up_at = loop_now(loop);
    offload_start(loop, &lookup->offload);
}

/*
 * Asks the portmapper where a program listens: at first, and when connections fail, because
 * a server that restarts may move. A client has one query at a time, for all of its channels.
 */
#include "rpc/codecs.h"
#include "rpc/internal.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct rpc_port_query {
    struct rpc_client *client, *portmapper;
    struct rpc_call call;
    struct loop_task conclude;
    int failure;
    uint16_t port;
};

/* Version 2 knows only IPv4, and some servers have no other. */
static uint32_t portmapper_version(const struct rpc_client *client)
{
    return host_address(client->host)->any.sa_family == AF_INET6 ? PMAP_V3 : PMAP_V2;
}

static void send_query(struct rpc_call *call)
{
    const struct rpc_client *client = container_of(call, struct rpc_port_query, call)->client;
    pmap2_mapping old = {.prog = client->program, .vers = client->version, .prot = IPPROTO_TCP};
    pmap3_mapping new = {
        .prog = client->program, .vers = client->version, .netid = "tcp6", .addr = "", .owner = ""};

    if (call->client->version == PMAP_V2)
        xdr_put_as(rpc_begin(call, PMAP2_GETPORT), pmap2_mapping, &old);
    else
        xdr_put_as(rpc_begin(call, PMAP3_GETADDR), pmap3_mapping, &new);
    rpc_send(call);
}

uint16_t portmap_get_port(struct rpc_reader *results, uint32_t version)
{
    unsigned long port;

    if (version == PMAP_V2) {
        port = xdr_get_u32(results);
    } else {
        /* A universal address ends in the port's two bytes, as in "::1.8.1". */
        struct rpc_bytes bytes = xdr_get_bytes(results);
        AUTO_FREE char *address = xasprintf("%.*s", (int)bytes.length, bytes.data);
        const char *low = strrchr(address, '.');
        const char *high = low ? memrchr(address, '.', low - address) : NULL;

        port = high ? strtoul(high + 1, NULL, 10) * 256 + strtoul(low + 1, NULL, 10) : 0;
    }
    return port <= UINT16_MAX ? port : 0;
}

static void query_done(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct rpc_port_query *query = container_of(call, struct rpc_port_query, call);

    if (error == -ESHUTDOWN)
        return;
    if (error) {
        query->failure = error == -EAGAIN ? query->portmapper->failure : -EPROTO;
    } else {
        query->port = portmap_get_port(results, call->client->version);
        query->failure = results->broken ? -EPROTO : query->port ? 0 : FAILURE_NOT_REGISTERED;
    }
    loop_defer(query->client->loop, &query->conclude);
}

static void conclude(struct loop_task *task)
{
    struct rpc_port_query *query = container_of(task, struct rpc_port_query, conclude);
    struct rpc_client *client = query->client;
    int failure = query->failure;

    if (!failure)
        client->port = query->port;
    else if (client->mounted)
        failure = 0; /* the server may well be where it was */
    client->portmapper_failed = failure != 0;
    client->port_query = NULL;
    port_query_free(query);
    for (unsigned i = 0; i < client->channel_count; i++)
        if (client->channels[i].wants_port)
            channel_port_known(&client->channels[i], failure);
}

void port_query_start(struct rpc_client *client)
{
    if (client->port_query)
        return;

    struct rpc_port_query *query = xzalloc(sizeof(*query));
    query->client = client;
    query->portmapper =
        rpc_client_new_beside(client, PMAP_PROGRAM, portmapper_version(client), PMAP_PORT);
    query->call.send = send_query;
    query->call.done = query_done;
    query->conclude.run = conclude;
    client->port_query = query;
    rpc_submit(query->portmapper, &query->call);
}

void port_query_free(struct rpc_port_query *query)
{
    if (!query)
        return;
    rpc_client_free(query->portmapper);
    list_remove(&query->conclude.link);
    free(query);
}

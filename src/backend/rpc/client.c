/* A client's life, the server's addresses, and the choice of a channel for each call. */
#include "rpc/internal.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define BUSY_DELAY_FIRST (50 * MILLISECOND)
#define BUSY_DELAY_MAX (3 * SECOND)

static struct rpc_client *client_new(struct loop *loop, const struct nfs_config *config,
                                     uint32_t program, uint32_t version, uint16_t port)
{
    struct rpc_client *client = xzalloc(sizeof(*client));

    client->loop = loop;
    client->config = config;
    client->program = program;
    client->version = version;
    client->port = port;
    client->asks_portmapper = client->port_in_doubt = port == 0;
    client->needs_reserved_port = config->source_port == PORT_RESERVED && program != PMAP_PROGRAM;
    client->own_credentials = credentials_of_process();
    list_init(&client->delayed);
    client->channel_count = LANE_DATA + min_u64(max_u64(config->nconnect, 1), DATA_CHANNELS_MAX);
    for (unsigned i = 0; i < client->channel_count; i++)
        channel_init(&client->channels[i], client);
    return client;
}

static void add_address(struct rpc_client *client, const struct addrinfo *found)
{
    struct rpc_address *address = &client->addresses[client->address_count++];
    const struct sockaddr_in *four = (const void *)found->ai_addr;
    const struct sockaddr_in6 *six = (const void *)found->ai_addr;

    address->family = found->ai_family;
    if (address->family == AF_INET6) {
        inet_ntop(AF_INET6, &six->sin6_addr, address->text, sizeof(address->text));
        address->interface = six->sin6_scope_id;
    } else {
        inet_ntop(AF_INET, &four->sin_addr, address->text, sizeof(address->text));
    }
}

int rpc_client_new(struct loop *loop, const struct nfs_config *config, uint32_t program,
                   uint32_t version, uint16_t port, struct rpc_client **result,
                   struct log_complaint *complaint)
{
    struct addrinfo hints = {.ai_family = config->family, .ai_socktype = SOCK_STREAM}, *found;
    int error = getaddrinfo(config->host, NULL, &hints, &found);

    if (error)
        return complain(complaint, error == EAI_AGAIN ? -EAGAIN : -EHOSTUNREACH,
                        "cannot resolve host %s: %s; check the name, or give an address",
                        config->host, gai_strerror(error));

    struct rpc_client *client = client_new(loop, config, program, version, port);
    for (struct addrinfo *each = found; each && client->address_count < ADDRESSES_MAX;
         each = each->ai_next)
        add_address(client, each);
    freeaddrinfo(found);
    *result = client;
    return 0;
}

struct rpc_client *rpc_client_new_beside(const struct rpc_client *client, uint32_t program,
                                         uint32_t version, uint16_t port)
{
    struct rpc_client *other = client_new(client->loop, client->config, program, version, port);

    other->addresses[other->address_count++] = *client_address(client);
    return other;
}

void rpc_client_free(struct rpc_client *client)
{
    if (!client)
        return;
    client->closing = true;
    port_query_free(client->port_query);
    for (unsigned i = 0; i < client->channel_count; i++)
        channel_shut_down(&client->channels[i]);
    for (struct list *link; (link = list_pop(&client->delayed));) {
        struct rpc_call *call = container_of(link, struct rpc_call, link);
        loop_stop_timer(client->loop, &call->delay);
        call->done(call, -ESHUTDOWN, NULL);
    }
    credentials_unref(client->own_credentials);
    free(client);
}

void rpc_client_set_hooks(struct rpc_client *client, const struct rpc_hooks *hooks)
{
    client->hooks = *hooks;
}

void rpc_client_mounted(struct rpc_client *client)
{
    client->mounted = true;
    /* libnfs falls back to a high port, from which the server may refuse data that we have taken.
     */
    client->needs_reserved_port =
        client->used_reserved_port && client->config->source_port != PORT_ANY;
}

void rpc_client_status(const struct rpc_client *client, struct backend_status *status)
{
    status->reachable = client->troubled_count == 0;
    status->reconnects = client->reconnects;
    status->calls = client->calls;
}

static struct rpc_channel *choose_channel(struct rpc_client *client, enum rpc_lane lane)
{
    struct rpc_channel *best = &client->channels[lane];

    if (lane == LANE_DATA)
        for (unsigned i = LANE_DATA + 1; i < client->channel_count; i++)
            if (client->channels[i].load < best->load)
                best = &client->channels[i];
    return best;
}

void rpc_submit(struct rpc_client *client, struct rpc_call *call)
{
    call->client = client;
    if (client->closing)
        list_append(&client->delayed, &call->link);
    else
        channel_submit(choose_channel(client, call->lane), call);
}

static void delay_over(struct loop_timer *timer)
{
    struct rpc_call *call = container_of(timer, struct rpc_call, delay);

    list_remove(&call->link);
    rpc_submit(call->client, call);
}

void rpc_submit_later(struct rpc_client *client, struct rpc_call *call)
{
    call->client = client;
    call->delay.expired = delay_over;
    list_append(&client->delayed, &call->link);
    loop_start_timer(client->loop, &call->delay,
                     min_u64(BUSY_DELAY_FIRST << min_u64(call->backoffs++, 16), BUSY_DELAY_MAX));
}

void rpc_wait(struct rpc_client *client, const bool *finished)
{
    while (!*finished)
        loop_run_once(client->loop, LOOP_FOREVER);
}

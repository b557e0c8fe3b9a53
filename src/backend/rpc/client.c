/* A client's life, and the choice of a channel for each call. */
#include "rpc/codecs.h"
#include "rpc/rpcsec.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#define BUSY_DELAY_FIRST (50 * MILLISECOND)
#define BUSY_DELAY_MAX (3 * SECOND)

static struct rpc_client *client_new(struct loop *loop, const struct nfs_config *config,
                                     struct rpc_host *host, uint32_t program, uint32_t version,
                                     uint16_t port)
{
    struct rpc_client *client = xzalloc(sizeof(*client));

    host->references++;
    client->host = host;
    client->loop = loop;
    client->config = config;
    client->program = program;
    client->version = version;
    client->port = port;
    client->asks_portmapper = client->port_in_doubt = port == 0;
    client->source_port =
        program == PMAP_PROGRAM || program == NSM_PROGRAM ? PORT_ANY : config->source_port;
    /* A server's cache of replies may still hold those of an earlier daemon on the same port. */
    client->last_xid = randombytes_random();
    client->own_credentials = credentials_of_process();
    list_init(&client->delayed);
    client->channel_count = LANE_DATA + min_u64(max_u64(config->nconnect, 1), DATA_CHANNELS_MAX);
    if (config->single_connection)
        client->channel_count = 1;
    for (unsigned i = 0; i < client->channel_count; i++)
        channel_init(&client->channels[i], client);
    return client;
}

int rpc_client_new(struct loop *loop, const struct nfs_config *config, uint32_t program,
                   uint32_t version, uint16_t port, struct rpc_client **result,
                   struct log_complaint *complaint)
{
    struct rpc_host *host;
    int error = host_new(config, &host, complaint);

    if (!error)
        *result = client_new(loop, config, host, program, version, port);
    return error;
}

struct rpc_client *rpc_client_new_beside(const struct rpc_client *client, uint32_t program,
                                         uint32_t version, uint16_t port)
{
    return client_new(client->loop, client->config, client->host, program, version, port);
}

void rpc_client_free(struct rpc_client *client)
{
    if (!client)
        return;
    client->closing = true;
    port_query_free(client->port_query);
    for (unsigned i = 0; i < client->channel_count; i++)
        channel_shut_down(&client->channels[i]);
    if (client->security)
        client->security->free(client->security);
    client->security = NULL;
    for (struct list *link; (link = list_pop(&client->delayed));) {
        struct rpc_call *call = container_of(link, struct rpc_call, link);
        loop_stop_timer(client->loop, &call->delay);
        call->done(call, -ESHUTDOWN, NULL);
    }
    tls_leave(client);
    host_unref(client->host);
    credentials_unref(client->own_credentials);
    free(client->kerberos_trouble);
    free(client);
}

void rpc_client_set_hooks(struct rpc_client *client, const struct rpc_hooks *hooks)
{
    client->hooks = *hooks;
}

void rpc_client_mounted(struct rpc_client *client)
{
    client->mounted = true;
    /* From a high port, the server may refuse data that we have taken. */
    if (client->used_reserved_port)
        client->source_port = PORT_RESERVED;
}

void rpc_server_address(const struct rpc_client *client, char text[RPC_ADDRESS_TEXT_MAX])
{
    host_spell_address(client->host, text);
}

void rpc_client_status(const struct rpc_client *client, struct backend_status *status)
{
    status->security = nfs_flavour_name(client->flavour);
    status->reachable = client->troubled_count == 0;
    status->reconnects = client->reconnects;
    status->calls = client->calls;
}

static struct rpc_channel *choose_channel(struct rpc_client *client, enum rpc_lane lane)
{
    struct rpc_channel *best = &client->channels[min_u64(lane, client->channel_count - 1)];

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

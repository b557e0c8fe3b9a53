/*
 * One TCP connection, and the libnfs context that lives and dies with it. libnfs knows a call only
 * by its ticket, so a call can end while the library still holds a copy of it. A connection is
 * never closed from inside libnfs.
 */
#include "rpc/internal.h"

#include <errno.h>
#include <limits.h>
#include <linux/capability.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <net/if.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A peer that has vanished is noticed after a minute. */
#define KEEPALIVE_IDLE_SECONDS 30
#define KEEPALIVE_INTERVAL_SECONDS 10
#define KEEPALIVE_COUNT 3
#define ABANDONED_MAX 256

struct rpc_ticket {
    struct list link;
    struct rpc_connection *connection;
    struct rpc_call *call; /* NULL once abandoned */
    void *buffer;
};

static void ticket_free(struct rpc_ticket *ticket)
{
    list_remove(&ticket->link);
    free(ticket->buffer);
    free(ticket);
}

void connection_abandon(struct rpc_connection *connection, struct rpc_call *call)
{
    call->ticket->call = NULL;
    call->ticket = NULL;
    connection->abandoned++;
}

static void take_reply(struct rpc_context *context, int status, void *reply, void *private_data)
{
    struct rpc_ticket *ticket = private_data;
    struct rpc_connection *connection = ticket->connection;
    struct rpc_call *call = ticket->call;

    (void)context;
    if (status != RPC_STATUS_SUCCESS) {
        int error = status == RPC_STATUS_ERROR ? libnfs_reply_error(reply) : 0;
        if (!error || !call)
            return;
        /* The ticket stays, because libnfs may yet write to its buffer. */
        connection_abandon(connection, call);
        connection->events->answered(connection->channel, call, error, NULL);
        return;
    }
    if (call) {
        call->ticket = NULL;
        libnfs_complete_reply(reply, ticket->buffer);
        connection->events->answered(connection->channel, call, 0, reply);
    } else {
        connection->abandoned--;
    }
    ticket_free(ticket);
}

static void use_identity(struct rpc_connection *connection, const struct rpc_call *call)
{
    struct rpc_identity identity;
    static char host[HOST_NAME_MAX + 1];

    identity_for_call(&identity,
                      call->credentials ? call->credentials : call->client->own_credentials, call);
    if (connection->has_identity && memcmp(&identity, &connection->identity, sizeof(identity)) == 0)
        return;
    if (!host[0])
        gethostname(host, sizeof(host) - 1);
    rpc_set_auth(connection->context,
                 libnfs_authunix_create(host, identity.uid, identity.gid, identity.group_count,
                                        identity.groups));
    connection->identity = identity;
    connection->has_identity = true;
}

bool connection_queue(struct rpc_connection *connection, struct rpc_call *call, uint32_t procedure,
                      void *arguments)
{
    struct rpc_ticket *ticket = xzalloc(sizeof(*ticket));
    struct rpc_libnfs_request request = {
        .program = call->client->program,
        .version = call->client->version,
        .procedure = procedure,
        .arguments = arguments,
        .callback = take_reply,
        .context = ticket,
    };

    use_identity(connection, call);
    bool queued = libnfs_queue(connection->context, &request);
    ticket->buffer = request.buffer;
    if (!queued) {
        ticket_free(ticket);
        return false;
    }
    ticket->connection = connection;
    ticket->call = call;
    call->ticket = ticket;
    list_append(&connection->tickets, &ticket->link);
    return true;
}

bool connection_is_backlogged(const struct rpc_connection *connection)
{
    return rpc_which_events(connection->context) & POLLOUT;
}

static void set_option(int fd, int level, int option, int value)
{
    setsockopt(fd, level, option, &value, sizeof(value));
}

void connection_cork(struct rpc_connection *connection, bool corked)
{
    set_option(connection->watch.fd, IPPROTO_TCP, TCP_CORK, corked);
}

bool connection_is_draining(struct rpc_connection *connection)
{
    struct tcp_info info = {0};
    socklen_t length = sizeof(info);
    int unsent = 0;

    getsockopt(connection->watch.fd, IPPROTO_TCP, TCP_INFO, &info, &length);
    ioctl(connection->watch.fd, SIOCOUTQNSD, &unsent);

    bool draining =
        connection->was_backlogged && info.tcpi_bytes_acked != connection->bytes_acknowledged;
    connection->was_backlogged = unsent > 0;
    connection->bytes_acknowledged = info.tcpi_bytes_acked;
    return draining;
}

static int watch_socket(struct rpc_connection *connection)
{
    return loop_watch(connection->channel->client->loop, &connection->watch,
                      rpc_get_fd(connection->context),
                      connection_is_backlogged(connection) ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

static int service(struct rpc_connection *connection, int events)
{
    if (rpc_service(connection->context, events) < 0)
        return libnfs_stream_was_garbled(connection->context) ? FAILURE_GARBLED : -ECONNRESET;
    return connection->abandoned > ABANDONED_MAX ? -ECONNABORTED : 0;
}

int connection_write(struct rpc_connection *connection)
{
    int error = connection_is_backlogged(connection) ? service(connection, POLLOUT) : 0;

    return error ? error : watch_socket(connection);
}

static int socket_error(int fd)
{
    int error = 0;
    socklen_t length = sizeof(error);

    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length);
    return error ? -error : -ECONNRESET;
}

static void socket_ready(struct loop_watch *watch, uint32_t events)
{
    struct rpc_connection *connection = container_of(watch, struct rpc_connection, watch);
    struct rpc_channel *channel = connection->channel;
    bool readable = connection->established && (events & EPOLLIN);
    int error = 0;

    /* Replies that came before a hang-up still count. */
    if (readable) {
        error = service(connection, POLLIN);
    } else if (events & (EPOLLERR | EPOLLHUP)) {
        error = socket_error(watch->fd);
    } else if (!connection->established) {
        error = service(connection, POLLOUT);
        connection->established = !error;
        if (!error)
            connection->events->connected(channel);
    }
    if (error)
        connection->events->failed(channel, error);
    else
        connection->events->served(channel, events, readable);
}

static void ignore_outcome(struct rpc_context *context, int status, void *data, void *private_data)
{
    (void)context, (void)status, (void)data, (void)private_data;
}

/* libnfs takes a reserved port whenever it may, so for `noresvport` this thread briefly may not. */
static int start_connecting(struct rpc_context *context, const struct rpc_client *client)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct rights[_LINUX_CAPABILITY_U32S_3] = {0};
    const uint32_t binding = CAP_TO_MASK(CAP_NET_BIND_SERVICE);
    bool lowered = client->config->source_port == PORT_ANY &&
                   syscall(SYS_capget, &header, rights) == 0 && (rights[0].effective & binding);

    if (lowered) {
        rights[0].effective &= ~binding;
        syscall(SYS_capset, &header, rights);
    }
    int error = 0;
    errno = 0;
    if (rpc_connect_async(context, client_address(client)->text, client->port, ignore_outcome,
                          NULL) != 0)
        error = errno ? -errno : -EHOSTUNREACH;
    if (lowered) {
        rights[0].effective |= binding;
        syscall(SYS_capset, &header, rights);
    }
    return error;
}

static bool has_reserved_port(int fd)
{
    /* The port is at the same place in both families. */
    struct sockaddr_in6 local = {0};
    socklen_t length = sizeof(local);

    return getsockname(fd, (struct sockaddr *)&local, &length) == 0 &&
           ntohs(local.sin6_port) < IPPORT_RESERVED;
}

static int set_up_socket(struct rpc_connection *connection, struct rpc_client *client)
{
    char interface[IF_NAMESIZE];

    if (client_address(client)->interface &&
        if_indextoname(client_address(client)->interface, interface))
        libnfs_use_interface(connection->context, interface);

    int error = start_connecting(connection->context, client);
    if (error)
        return error;

    int fd = rpc_get_fd(connection->context);
    client->used_reserved_port = has_reserved_port(fd);
    if (client->needs_reserved_port && !client->used_reserved_port)
        return FAILURE_NO_RESERVED_PORT;
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_COUNT);
    return watch_socket(connection);
}

int connection_new(struct rpc_channel *channel, const struct rpc_connection_events *events,
                   struct rpc_connection **result)
{
    struct rpc_context *context = libnfs_context_new();

    if (!context)
        return -ENOMEM;

    struct rpc_connection *connection = xzalloc(sizeof(*connection));
    connection->channel = channel;
    connection->events = events;
    connection->context = context;
    connection->watch.ready = socket_ready;
    list_init(&connection->tickets);

    int error = set_up_socket(connection, channel->client);
    if (error)
        connection_free(connection);
    else
        *result = connection;
    return error;
}

void connection_free(struct rpc_connection *connection)
{
    if (!connection)
        return;
    loop_unwatch(connection->channel->client->loop, &connection->watch);
    /* This resets the connection, so calls that have not left yet never will. */
    rpc_destroy_context(connection->context);
    list_for_each (ticket, &connection->tickets, struct rpc_ticket, link) {
        if (ticket->call)
            ticket->call->ticket = NULL;
        ticket_free(ticket);
    }
    free(connection);
}

/*
 * One TCP connection: records go out, and records come in. It knows nothing of calls, and keeps no
 * pointer to what it was given. One that needs TLS is not established until that is up, and so
 * has carried no record before.
 */
#include "rpc/codecs.h"
#include "rpc/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

/* Small calls share packets, and large ones are built only as the socket takes them. */
#define BATCH_SIZE ((size_t)64 << 10)

struct rpc_writer *connection_begin_record(struct rpc_connection *connection)
{
    connection->output.used = connection->complete;
    xdr_reserve_u32(&connection->output);
    return &connection->output;
}

void connection_end_record(struct rpc_connection *connection)
{
    struct rpc_writer *output = &connection->output;
    size_t mark = connection->complete;

    xdr_set_u32(output, mark, RECORD_LAST_FRAGMENT | (output->used - mark - 4));
    connection->complete = output->used;
}

bool connection_has_room(const struct rpc_connection *connection)
{
    return connection->complete < BATCH_SIZE;
}

static int watch_socket(struct rpc_connection *connection)
{
    bool has_output =
        connection->complete > 0 || (connection->tls && tls_has_output(connection->tls));

    return loop_watch(connection->loop, &connection->watch, connection->watch.fd,
                      has_output ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

int connection_write(struct rpc_connection *connection)
{
    size_t size = connection->complete - connection->written;
    const char *bytes = size ? connection->output.bytes + connection->written : NULL;
    ssize_t count = connection->tls ? tls_send(connection->tls, bytes, size)
                                    : socket_send(connection->watch.fd, bytes, size);

    if (count < 0 && count != -EAGAIN)
        return count;
    connection->written += count < 0 ? 0 : count;
    if (connection->written == connection->complete)
        connection->written = connection->complete = 0;
    return watch_socket(connection);
}

static int read_some(struct rpc_connection *connection)
{
    size_t size;
    char *room = records_room(&connection->input, &size);
    ssize_t count = connection->tls ? tls_receive(connection->tls, room, size)
                                    : socket_receive(connection->watch.fd, room, size);
    enum rpc_record_status status;
    struct rpc_bytes record;

    if (count < 0)
        return count == -EAGAIN ? 0 : count;
    records_add(&connection->input, count);
    while ((status = records_take(&connection->input, &record)) == RECORD_READY)
        if (!connection->events->received(connection->channel, record))
            return FAILURE_GARBLED;
    return status == RECORD_TOO_LARGE ? FAILURE_GARBLED : 0;
}

static int read_records(struct rpc_connection *connection)
{
    int error;

    do
        error = read_some(connection);
    while (!error && connection->tls && tls_has_input(connection->tls));
    return error;
}

static void establish(struct rpc_connection *connection)
{
    connection->established = true;
    connection->source_port = socket_source_port(connection->watch.fd);
    connection->events->connected(connection->channel);
}

/* A handshake does not count as hearing from the server, or a soft mount would never give up. */
static void negotiate(struct rpc_connection *connection)
{
    int error = tls_negotiate(connection->tls);

    if (error == -EINPROGRESS) {
        loop_unwatch(connection->loop, &connection->watch);
        return;
    }
    if (error == 0) {
        establish(connection);
        error = tls_has_input(connection->tls) ? read_records(connection) : 0;
    }
    if (error == 0 || error == -EAGAIN)
        error = watch_socket(connection);
    if (error)
        connection->events->failed(connection->channel, error);
    else if (connection->established)
        connection->events->served(connection->channel, EPOLLOUT, false);
}

static void keys_loaded(struct loop_task *task)
{
    negotiate(container_of(task, struct rpc_connection, keys_loaded));
}

static bool needs_tls(const struct rpc_client *client)
{
    return client->config->xprtsec != XPRTSEC_NONE && client->program == NFS_PROGRAM;
}

static void socket_ready(struct loop_watch *watch, uint32_t events)
{
    struct rpc_connection *connection = container_of(watch, struct rpc_connection, watch);
    struct rpc_channel *channel = connection->channel;
    bool readable = connection->established && (events & EPOLLIN);
    bool broken = events & (EPOLLERR | EPOLLHUP);
    int error = 0;

    if (!connection->tls && !broken && needs_tls(channel->client))
        connection->tls = tls_new(channel->client, watch->fd, &connection->keys_loaded);
    if (connection->tls && !connection->established) {
        negotiate(connection);
        return;
    }
    /* Replies that came before a hang-up still count. */
    if (readable)
        error = read_records(connection);
    else if (broken)
        error = socket_error(watch->fd);
    else if (!connection->established)
        establish(connection);
    if (error)
        connection->events->failed(channel, error);
    else
        connection->events->served(channel, events, readable);
}

bool connection_is_draining(struct rpc_connection *connection)
{
    struct rpc_progress before = connection->progress;

    connection->progress = socket_progress(connection->watch.fd);
    return before.has_unsent && before.acknowledged != connection->progress.acknowledged;
}

void connection_trim(struct rpc_connection *connection)
{
    records_trim(&connection->input);
    if (connection->tls)
        tls_trim(connection->tls);
    if (connection->complete > 0)
        return;
    free(connection->output.bytes);
    connection->output = (struct rpc_writer){0};
}

int connection_new(struct rpc_channel *channel, const struct rpc_connection_events *events,
                   uint16_t former_port, struct rpc_connection **result)
{
    int fd = socket_open(channel->client, former_port);

    if (fd < 0)
        return fd;

    struct rpc_connection *connection = xzalloc(sizeof(*connection));
    connection->loop = channel->client->loop;
    connection->channel = channel;
    connection->events = events;
    connection->watch = (struct loop_watch){.ready = socket_ready, .fd = fd};
    connection->keys_loaded.run = keys_loaded;

    int error = loop_watch(connection->loop, &connection->watch, fd, EPOLLOUT);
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
    loop_unwatch(connection->loop, &connection->watch);
    list_remove(&connection->keys_loaded.link);
    if (connection->tls)
        tls_free(connection->tls);
    close(connection->watch.fd);
    free(connection->input.bytes);
    free(connection->output.bytes);
    free(connection);
}

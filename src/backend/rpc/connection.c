/*
 * One TCP connection: records go out, and records come in. It knows nothing of calls, and keeps no
 * pointer to what it was given. All bytes pass through one send() and one recv(), which is where
 * TLS belongs.
 */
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

int connection_write(struct rpc_connection *connection)
{
    int fd = connection->watch.fd;

    if (connection->written < connection->complete) {
        ssize_t count = send(fd, connection->output.bytes + connection->written,
                             connection->complete - connection->written, MSG_NOSIGNAL);

        if (count < 0 && errno != EAGAIN)
            return -errno;
        connection->written += count < 0 ? 0 : count;
    }
    if (connection->written == connection->complete)
        connection->written = connection->complete = 0;
    return loop_watch(connection->loop, &connection->watch, fd,
                      connection->complete > 0 ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

static int read_records(struct rpc_connection *connection)
{
    size_t size;
    char *room = records_room(&connection->input, &size);
    ssize_t count = recv(connection->watch.fd, room, size, 0);
    enum rpc_record_status status;
    struct rpc_bytes record;

    if (count <= 0)
        return count == 0 ? -ECONNRESET : errno == EAGAIN ? 0 : -errno;
    records_add(&connection->input, count);
    while ((status = records_take(&connection->input, &record)) == RECORD_READY)
        if (!connection->events->received(connection->channel, record))
            return FAILURE_GARBLED;
    return status == RECORD_TOO_LARGE ? FAILURE_GARBLED : 0;
}

static void socket_ready(struct loop_watch *watch, uint32_t events)
{
    struct rpc_connection *connection = container_of(watch, struct rpc_connection, watch);
    struct rpc_channel *channel = connection->channel;
    bool readable = connection->established && (events & EPOLLIN);
    int error = 0;

    /* Replies that came before a hang-up still count. */
    if (readable) {
        error = read_records(connection);
    } else if (events & (EPOLLERR | EPOLLHUP)) {
        error = socket_error(watch->fd);
    } else if (!connection->established) {
        connection->established = true;
        connection->source_port = socket_source_port(watch->fd);
        connection->events->connected(channel);
    }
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
    close(connection->watch.fd);
    free(connection->input.bytes);
    free(connection->output.bytes);
    free(connection);
}

/*
 * Moves bytes between clients and the server. Whole records go to the rules; what they let through
 * is stamped with its time of arrival and written when that comes, so pipelining is kept. Under a
 * bandwidth limit the connections take turns on one wire each way, a slice at a time.
 */
#include "relay.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_PORTS 8
#define MAX_CONNECTIONS 256
#define SECOND UINT64_C(1000000000)
#define NEVER UINT64_MAX
#define READ_SIZE ((size_t)256 << 10)
#define MAX_RECORD ((size_t)80 << 20)
#define MAX_WAITING ((size_t)256 << 10) /* for the wire; beyond it the sender is not read */
#define MAX_TRAVELLING ((size_t)64 << 20)
#define SLICE ((size_t)8 << 10)
#define WIRE_QUEUE (SECOND / 1000) /* booked ahead, so that a late wake-up leaves no gap */

struct queue {
    uint8_t *bytes;
    size_t start, end, capacity;
};

struct backend_stamp {
    uint64_t arrival;
    size_t size;
};

/* `output` is `arrived` bytes, then those that `stamps` describes, then `waiting` bytes. */
struct flow {
    struct queue input, output, stamps;
    size_t arrived, waiting;
    bool ended, finished;
};

/* flows[d] is written to sockets[d], and read from the other one. */
struct connection {
    unsigned number;
    int sockets[2];
    struct flow flows[2];
};

struct link_settings settings;

static struct {
    const char *number;
    int listener;
} ports[MAX_PORTS];

static struct wire {
    uint64_t free_at, bytes;
    size_t turn;
} wires[2];

static struct connection *connections[MAX_CONNECTIONS];
static size_t port_count, connection_count;
static unsigned accepted;
static const char *listen_host, *server_host;
static int client_namespace = -1, server_namespace = -1;

_Noreturn void die(const char *what)
{
    fprintf(stderr, "slow-link: %s: %s\n", what, strerror(errno));
    _exit(1);
}

void *must(void *allocation)
{
    if (!allocation)
        die("out of memory");
    return allocation;
}

static uint64_t now(void)
{
    struct timespec time;

    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

static size_t length(const struct queue *queue)
{
    return queue->end - queue->start;
}

static uint8_t *reserve(struct queue *queue, size_t size)
{
    size_t used = length(queue);

    if (queue->bytes &&
        (used == 0 || (queue->end + size > queue->capacity && queue->start > used))) {
        memmove(queue->bytes, queue->bytes + queue->start, used);
        queue->start = 0;
        queue->end = used;
    }
    if (!queue->bytes || queue->end + size > queue->capacity) {
        queue->capacity = (queue->end + size) * 2;
        queue->bytes = must(realloc(queue->bytes, queue->capacity));
    }
    return queue->bytes + queue->end;
}

static void push(struct queue *queue, const void *bytes, size_t size)
{
    memcpy(reserve(queue, size), bytes, size);
    queue->end += size;
}

static struct addrinfo *resolve(const char *host, const char *port)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                             .ai_socktype = SOCK_STREAM};
    struct addrinfo *address;

    if (getaddrinfo(host, port, &hints, &address) != 0)
        die(host);
    return address;
}

static int new_socket(int family, int namespace)
{
    int on = 1;

    if (namespace >= 0 && setns(namespace, CLONE_NEWNET) < 0)
        die("setns");
    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (fd < 0)
        die("socket");
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    return fd;
}

void link_init(const char *listen_address, const char *server_address, const char *server_netns)
{
    listen_host = listen_address;
    server_host = server_address;
    if (!server_netns[0])
        return;
    client_namespace = open("/proc/self/ns/net", O_RDONLY);
    server_namespace = open(server_netns, O_RDONLY);
    if (client_namespace < 0 || server_namespace < 0)
        die(server_netns);
}

void link_add_port(const char *port)
{
    if (port_count == MAX_PORTS)
        die("too many ports");
    ports[port_count].number = port;
    ports[port_count++].listener = -1;
}

void link_listen(bool listening)
{
    for (size_t i = 0; i < port_count; i++) {
        if (!listening && ports[i].listener >= 0) {
            close(ports[i].listener);
            ports[i].listener = -1;
        } else if (listening && ports[i].listener < 0) {
            struct addrinfo *address = resolve(listen_host, ports[i].number);
            int fd = new_socket(address->ai_family, client_namespace);

            if (bind(fd, address->ai_addr, address->ai_addrlen) < 0 || listen(fd, 128) < 0)
                die("listen");
            freeaddrinfo(address);
            ports[i].listener = fd;
        }
    }
}

/* The server sees a privileged port exactly when the client used one. */
static int connect_to_server(const char *port, bool privileged)
{
    static unsigned attempts;
    struct addrinfo *address = resolve(server_host, port);
    int fd = -1;

    for (int tries = privileged ? 900 : 1; tries > 0 && fd < 0; tries--) {
        unsigned source_port = privileged ? 124 + ((unsigned)getpid() * 7 + attempts++) % 900 : 0;
        /* The wildcard address and the port are laid out alike in both families. */
        struct sockaddr_in6 source = {.sin6_family = address->ai_family,
                                      .sin6_port = htons(source_port)};

        fd = new_socket(address->ai_family, server_namespace);
        if (bind(fd, (struct sockaddr *)&source, address->ai_addrlen) < 0 ||
            (connect(fd, address->ai_addr, address->ai_addrlen) < 0 && errno != EINPROGRESS)) {
            close(fd);
            fd = -1;
        }
    }
    freeaddrinfo(address);
    return fd;
}

static void accept_client(size_t port)
{
    struct sockaddr_in6 peer = {0};
    socklen_t size = sizeof(peer);
    int client = accept4(ports[port].listener, (struct sockaddr *)&peer, &size, SOCK_NONBLOCK);

    if (client < 0)
        return;
    int server = connection_count < MAX_CONNECTIONS
                     ? connect_to_server(ports[port].number, ntohs(peer.sin6_port) < 1024)
                     : -1;
    if (server < 0) {
        close(client);
        return;
    }
    struct connection *connection = must(calloc(1, sizeof(*connection)));
    connection->number = ++accepted;
    connection->sockets[TO_SERVER] = server;
    connection->sockets[TO_CLIENT] = client;
    connections[connection_count++] = connection;
}

static void close_connection(size_t index)
{
    struct connection *connection = connections[index];

    for (int direction = 0; direction < 2; direction++) {
        close(connection->sockets[direction]);
        free(connection->flows[direction].input.bytes);
        free(connection->flows[direction].output.bytes);
        free(connection->flows[direction].stamps.bytes);
    }
    free(connection);
    connections[index] = connections[--connection_count];
}

void link_cut(void)
{
    while (connection_count > 0)
        close_connection(connection_count - 1);
}

void link_forward(const struct record *record)
{
    for (size_t i = 0; i < connection_count; i++) {
        struct flow *flow = &connections[i]->flows[record->direction];

        if (connections[i]->number == record->connection && !flow->finished) {
            push(&flow->output, record->bytes, record->size);
            flow->waiting += record->size;
        }
    }
}

/* The size of the first record, over all its fragments; 0 while it is incomplete. */
static size_t record_size(const struct queue *input)
{
    for (size_t size = 0; size + 4 <= length(input);) {
        uint32_t mark = word_at(input->bytes + input->start + size);

        size += 4 + (size_t)(mark & 0x7fffffff);
        if (mark >> 31)
            return size <= length(input) ? size : 0;
    }
    return 0;
}

/* False when a rule wants the link cut. */
static bool receive(struct connection *connection, enum direction direction)
{
    struct flow *flow = &connection->flows[direction];
    struct queue *input = &flow->input;
    ssize_t got = read(connection->sockets[!direction], reserve(input, READ_SIZE), READ_SIZE);

    if (got <= 0 || length(input) > MAX_RECORD) {
        flow->ended = got >= 0 || errno != EAGAIN;
        return true;
    }
    input->end += (size_t)got;
    for (size_t size; (size = record_size(input)) > 0; input->start += size) {
        struct record record = {connection->number, direction, input->bytes + input->start, size};

        if (!rules_apply(&record))
            return false;
    }
    return true;
}

/* Puts waiting bytes on the wire, and says when it has room for more. */
static uint64_t transmit(enum direction direction, uint64_t time)
{
    struct wire *wire = &wires[direction];
    uint64_t rate = settings.bytes_per_second;

    if (wire->free_at < time || !rate)
        wire->free_at = time;
    for (size_t idle = 0; idle < connection_count;) {
        if (wire->free_at > time + 2 * WIRE_QUEUE)
            return wire->free_at - WIRE_QUEUE;

        struct flow *flow = &connections[wire->turn++ % connection_count]->flows[direction];
        size_t size = rate && flow->waiting > SLICE ? SLICE : flow->waiting;

        idle = size ? 0 : idle + 1;
        if (!size)
            continue;
        wire->free_at += rate ? size * SECOND / rate : 0;
        wire->bytes += size;
        flow->waiting -= size;
        struct backend_stamp stamp = {wire->free_at + settings.one_way_delay, size};
        push(&flow->stamps, &stamp, sizeof(stamp));
    }
    return NEVER;
}

/* Writes what has arrived, and says when more will. */
static uint64_t deliver(struct connection *connection, enum direction direction, uint64_t time)
{
    struct flow *flow = &connection->flows[direction];
    int fd = connection->sockets[direction];
    uint64_t next = NEVER;

    while (length(&flow->stamps) > 0 && next == NEVER) {
        struct backend_stamp stamp;

        memcpy(&stamp, flow->stamps.bytes + flow->stamps.start, sizeof(stamp));
        if (stamp.arrival > time) {
            next = stamp.arrival;
        } else {
            flow->arrived += stamp.size;
            flow->stamps.start += sizeof(stamp);
        }
    }
    if (flow->arrived > 0) {
        ssize_t sent =
            send(fd, flow->output.bytes + flow->output.start, flow->arrived, MSG_NOSIGNAL);

        if (sent < 0) /* Nobody is there to read it, unless the socket is only full. */
            sent = errno == EAGAIN ? 0 : (ssize_t)flow->arrived;
        flow->output.start += (size_t)sent;
        flow->arrived -= (size_t)sent;
    }
    if (flow->ended && !flow->finished && length(&flow->output) == 0) {
        shutdown(fd, SHUT_WR);
        flow->finished = true;
    }
    return next;
}

static uint64_t earlier(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static uint64_t move_bytes(uint64_t time)
{
    uint64_t next = earlier(transmit(TO_SERVER, time), transmit(TO_CLIENT, time));

    for (size_t i = connection_count; i-- > 0;) {
        struct connection *connection = connections[i];

        next = earlier(next, deliver(connection, TO_SERVER, time));
        next = earlier(next, deliver(connection, TO_CLIENT, time));
        if (connection->flows[TO_SERVER].finished && connection->flows[TO_CLIENT].finished)
            close_connection(i);
    }
    return next;
}

static struct pollfd interest(const struct connection *connection, enum direction side)
{
    const struct flow *incoming = &connection->flows[!side];
    short events = 0;

    if (!incoming->ended && incoming->waiting < MAX_WAITING &&
        length(&incoming->output) < MAX_TRAVELLING)
        events |= POLLIN;
    if (connection->flows[side].arrived > 0 && !settings.stalled)
        events |= POLLOUT;
    return (struct pollfd){.fd = events ? connection->sockets[side] : -1, .events = events};
}

void link_run(void)
{
    struct pollfd fds[1 + MAX_PORTS + 2 * MAX_CONNECTIONS];
    struct pollfd *listeners = fds + 1, *sockets = listeners + port_count;

    do {
        uint64_t next = settings.stalled ? NEVER : move_bytes(now());
        uint64_t time = now(), wait = next > time ? next - time : 0;
        struct timespec timeout = {(time_t)(wait / SECOND), (long)(wait % SECOND)};
        size_t socket_count = 2 * connection_count;

        fds[0] = (struct pollfd){.fd = STDIN_FILENO, .events = POLLIN};
        for (size_t i = 0; i < port_count; i++)
            listeners[i] = (struct pollfd){.fd = ports[i].listener, .events = POLLIN};
        for (size_t i = 0; i < socket_count; i++)
            sockets[i] = interest(connections[i / 2], i % 2);
        if (ppoll(fds, 1 + port_count + socket_count, next == NEVER ? NULL : &timeout, NULL) < 0)
            continue;

        for (size_t i = 0; i < socket_count; i++) {
            if ((sockets[i].events & POLLIN) && (sockets[i].revents & ~POLLOUT) &&
                !receive(connections[i / 2], !(i % 2))) {
                link_cut();
                break;
            }
        }
        for (size_t i = 0; i < port_count; i++)
            if (listeners[i].revents)
                accept_client(i);
    } while (!fds[0].revents);
}

unsigned link_open_connections(void)
{
    return (unsigned)connection_count;
}

unsigned link_accepted_connections(void)
{
    return accepted;
}

uint64_t link_bytes(enum direction direction)
{
    return wires[direction].bytes;
}

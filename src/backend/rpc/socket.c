/* A TCP socket to the server, opened from the right port. */
#include "rpc/codecs.h"
#include "rpc/internal.h"

#include <errno.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <sodium.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* A peer that has vanished is noticed after a minute. */
#define KEEPALIVE_IDLE_SECONDS 30
#define KEEPALIVE_INTERVAL_SECONDS 10
#define KEEPALIVE_COUNT 3
#define LOCK_SERVICE_PATIENCE_MS 20000
/* Services, and some network cards, claim ports below the usual ones. So those come last. */
#define RESERVED_PORT_LOWEST 512
#define RESERVED_PORT_USUAL 665

static void set_option(int fd, int level, int option, int value)
{
    setsockopt(fd, level, option, &value, sizeof(value));
}

static int bind_port(int fd, int family, unsigned port)
{
    /* The port is at the same place in both families. */
    union rpc_address any = {.six = {.sin6_family = family, .sin6_port = htons(port)}};

    return bind(fd, &any.any, address_size(&any)) < 0 ? -errno : 0;
}

static int bind_reserved_port(int fd, int family)
{
    const unsigned usual = IPPORT_RESERVED - RESERVED_PORT_USUAL;
    unsigned first = randombytes_uniform(usual);
    int error = -EADDRINUSE;

    for (unsigned i = 0; i < IPPORT_RESERVED - RESERVED_PORT_LOWEST && error == -EADDRINUSE; i++)
        error = bind_port(fd, family, IPPORT_RESERVED - 1 - (i < usual ? (first + i) % usual : i));
    return error;
}

int socket_open(struct rpc_client *client, uint16_t former_port)
{
    union rpc_address server = *host_address(client->host);
    int family = server.any.sa_family;
    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd < 0)
        return -errno;
    /* Closing resets it: calls that have not left yet never will, and the port is free at once. */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_IDLE_SECONDS);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_INTERVAL_SECONDS);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_COUNT);
    /* TCP's own retries grow so rare that they could miss a rebooted server's grace period. */
    if (client->program == NLM_PROGRAM)
        set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, LOCK_SERVICE_PATIENCE_MS);

    if (former_port && bind_port(fd, family, former_port) == 0)
        client->used_reserved_port = former_port < IPPORT_RESERVED;
    else
        client->used_reserved_port =
            client->source_port != PORT_ANY && bind_reserved_port(fd, family) == 0;

    int error = 0;
    server.six.sin6_port = htons(client->port);
    if (client->source_port == PORT_RESERVED && !client->used_reserved_port)
        error = FAILURE_NO_RESERVED_PORT;
    else if (connect(fd, &server.any, address_size(&server)) < 0 && errno != EINPROGRESS)
        error = -errno;
    if (error)
        close(fd);
    return error ? error : fd;
}

uint16_t socket_source_port(int fd)
{
    union rpc_address local = {0};
    socklen_t length = sizeof(local);

    getsockname(fd, &local.any, &length);
    return ntohs(local.six.sin6_port);
}

int socket_error(int fd)
{
    int error = 0;
    socklen_t length = sizeof(error);

    getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &length);
    return error ? -error : -ECONNRESET;
}

ssize_t socket_send(int fd, const char *bytes, size_t size)
{
    ssize_t count = size ? send(fd, bytes, size, MSG_NOSIGNAL) : 0;

    return count < 0 ? -errno : count;
}

ssize_t socket_receive(int fd, char *room, size_t size)
{
    ssize_t count = recv(fd, room, size, 0);

    return count > 0 ? count : count == 0 ? -ECONNRESET : -errno;
}

struct rpc_progress socket_progress(int fd)
{
    struct tcp_info info = {0};
    socklen_t length = sizeof(info);
    int unsent = 0;

    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length);
    ioctl(fd, SIOCOUTQNSD, &unsent);
    return (struct rpc_progress){.acknowledged = info.tcpi_bytes_acked, .has_unsent = unsent > 0};
}

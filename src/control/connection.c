/* Finds a daemon's socket and exchanges lines with it. Every wait has a deadline. */
#include "connection.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define RETRY_PAUSE_MS 20
#define ERRNO_MAX 4095
/* In /proc/net/unix, where a listener's connections appear under its name too. */
#define LISTENING_FLAGS " 00010000 "

struct control_connection {
    int fd;
    bool is_new_guest; /* on root's mount, and not answered yet */
    char *input;
    size_t size, consumed;
    size_t scanned; /* there is no newline from `consumed` to here */
};

uint64_t monotonic_now(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

/* Never blocks: an impostor could leave its queue full for ever. */
static int connect_to(const char *name)
{
    struct sockaddr_un address;
    socklen_t length = socket_address(name, &address);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd < 0)
        return -errno;
    if (connect(fd, (struct sockaddr *)&address, length) == 0)
        return fd;

    int error = errno == EAGAIN ? -EAGAIN : -ESRCH;
    close(fd);
    return error;
}

int each_listening_socket(const char *prefix, bool (*visit)(void *context, const char *name),
                          void *context)
{
    AUTO_FREE char *marker = xasprintf(" @%s", prefix);
    AUTO_FREE char *line = NULL;
    size_t line_size = 0;
    FILE *sockets = fopen("/proc/self/net/unix", "re");

    if (!sockets)
        return -errno;
    while (getline(&line, &line_size, sockets) > 0) {
        char *name = strstr(line, marker);

        if (!name || !strstr(line, LISTENING_FLAGS))
            continue;
        name[strcspn(name, "\n")] = '\0';
        if (!visit(context, name + 2))
            break;
    }
    fclose(sockets);
    return 0;
}

struct daemon_search {
    uid_t owner;
    int result; /* a descriptor, or why there is none */
};

static bool try_socket(void *context, const char *name)
{
    struct daemon_search *search = context;
    int fd = connect_to(name);

    /* Only root can make such a file, and a user namespace may have no number for root. */
    if (fd >= 0 && name[0] != '/' && !peer_is_trusted(fd, search->owner))
        close(fd);
    else if (fd != -ESRCH)
        search->result = fd;
    return search->result < 0;
}

/* Tries each socket with the right kind of name until one belongs to root or the owner. */
static int connect_to_daemon(const struct mount *mount)
{
    AUTO_FREE char *prefix = socket_prefix(mount->device);
    struct daemon_search search = {.owner = mount->owner, .result = -ESRCH};

    if (mount->owner == 0)
        each_socket_file(prefix, try_socket, &search);
    if (search.result >= 0)
        return search.result;

    int error = each_listening_socket(prefix, try_socket, &search);
    return error ? error : search.result;
}

static struct control_connection *connection_new(int fd)
{
    struct control_connection *connection = xzalloc(sizeof(*connection));

    connection->fd = fd;
    connection->input = xmalloc(REPLY_SIZE_MAX);
    return connection;
}

bool may_ask(const struct mount *mount)
{
    return geteuid() == 0 || mount->owner == 0 || geteuid() == mount->owner;
}

int connection_open(const struct mount *mount, uint64_t deadline,
                    struct control_connection **connection)
{
    /* The kernel lists sockets a page at a time, and can skip one while others come and go. */
    unsigned misses = 0;
    int fd;

    if (!may_ask(mount))
        return -EACCES;
    while ((fd = connect_to_daemon(mount)) == -EAGAIN || (fd == -ESRCH && ++misses < 3)) {
        if (fd == -EAGAIN && monotonic_now() >= deadline)
            return -ETIMEDOUT;
        poll(NULL, 0, RETRY_PAUSE_MS);
    }
    if (fd < 0)
        return fd;
    *connection = connection_new(fd);
    (*connection)->is_new_guest = geteuid() != 0 && geteuid() != mount->owner;
    return 0;
}

struct control_connection *connection_open_own(const char *name)
{
    int fd = connect_to(name);

    if (fd < 0)
        return NULL;
    if (peer_of(fd).uid == geteuid())
        return connection_new(fd);
    close(fd);
    return NULL;
}

pid_t connection_pid(const struct control_connection *connection)
{
    return peer_of(connection->fd).pid;
}

void connection_close(struct control_connection *connection)
{
    if (!connection)
        return;
    close(connection->fd);
    free(connection->input);
    free(connection);
}

void connection_ask(struct control_connection *connection, json_object *request)
{
    AUTO_FREE char *text = format_message(request);
    AUTO_FREE char *line = xasprintf("%s\n", text);
    /* A request fits in the buffer of a new socket. */
    if (send(connection->fd, line, strlen(line), MSG_NOSIGNAL) != (ssize_t)strlen(line))
        shutdown(connection->fd, SHUT_RDWR);
}

static int read_more(struct control_connection *connection, uint64_t deadline)
{
    struct pollfd readable = {.fd = connection->fd, .events = POLLIN};
    uint64_t now = monotonic_now();

    if (now >= deadline)
        return -ETIMEDOUT;
    connection->size -= connection->consumed;
    if (connection->consumed > 0)
        memmove(connection->input, connection->input + connection->consumed, connection->size);
    connection->consumed = 0;
    connection->scanned = connection->size;
    if (connection->size == REPLY_SIZE_MAX)
        return -EPROTO;
    if (poll(&readable, 1, (int)min_u64((deadline - now) / MILLISECOND + 1, INT_MAX)) <= 0)
        return 0;

    ssize_t count = recv(connection->fd, connection->input + connection->size,
                         REPLY_SIZE_MAX - connection->size, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return 0;
    /* The daemon of an earlier release takes no guests. */
    if (count <= 0)
        return connection->is_new_guest ? -EACCES : -ECONNRESET;
    connection->is_new_guest = false;
    connection->size += count;
    return 0;
}

int connection_receive(struct control_connection *connection, uint64_t deadline,
                       json_object **reply)
{
    for (;;) {
        const char *line = connection->input + connection->consumed;
        const char *end = memchr(connection->input + connection->scanned, '\n',
                                 connection->size - connection->scanned);

        if (end) {
            connection->consumed = connection->scanned = end + 1 - connection->input;
            *reply = parse_message(line, end - line);
            return *reply ? 0 : -EPROTO;
        }

        int error = read_more(connection, deadline);
        if (error)
            return error;
    }
}

int error_in_reply(json_object *reply)
{
    return -(int)min_u64(get_count(reply, "errno"), ERRNO_MAX);
}

int connection_receive_report(struct control_connection *connection, uint64_t deadline,
                              json_object **report)
{
    AUTO_PUT json_object *reply = NULL;
    int error = connection_receive(connection, deadline, &reply);

    if (error || error_in_reply(reply))
        return error ? error : error_in_reply(reply);
    *report = json_object_get(get_member(reply, "status", json_type_object));
    return *report ? 0 : -EPROTO;
}

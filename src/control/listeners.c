/* Takes one connection for each turn of the loop, so a flood of them cannot starve the mount. */
#include "listeners.h"

#include "briskfs/log.h"
#include "protocol.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>

#define ACCEPT_PAUSE (100 * MILLISECOND)

static void pause_accepting(struct control_listeners *listeners)
{
    loop_unwatch(listeners->loop, &listeners->abstract.watch);
    loop_unwatch(listeners->loop, &listeners->in_directory.watch);
    loop_start_timer(listeners->loop, &listeners->pause, ACCEPT_PAUSE);
}

static void on_connection(struct loop_watch *watch, uint32_t events)
{
    struct control_listener *listener = container_of(watch, struct control_listener, watch);
    struct control_listeners *listeners = listener->all;

    (void)events;
    if (!listeners->has_room(listeners)) {
        pause_accepting(listeners);
        return;
    }

    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) {
        listeners->accepted(listeners, fd);
    } else if (errno != EAGAIN) {
        /* Out of descriptors: the socket stays readable, and the loop would spin. */
        pause_accepting(listeners);
    }
}

static bool watch(struct control_listener *listener)
{
    return listener->fd < 0 ||
           loop_watch(listener->all->loop, &listener->watch, listener->fd, EPOLLIN) == 0;
}

static void resume_accepting(struct loop_timer *timer)
{
    struct control_listeners *listeners = container_of(timer, struct control_listeners, pause);

    if (!watch(&listeners->abstract) || !watch(&listeners->in_directory))
        pause_accepting(listeners);
}

static int listen_at(const char *name)
{
    struct sockaddr_un address;
    socklen_t length = socket_address(name, &address);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd < 0)
        return -errno;
    if (bind(fd, (struct sockaddr *)&address, length) == 0 && listen(fd, SOMAXCONN) == 0)
        return fd;

    int error = -errno;
    close(fd);
    return error;
}

static bool remove_socket(void *context, const char *path)
{
    (void)context;
    unlink(path);
    return true;
}

/*
 * The device is ours now, so any socket that is there belongs to a mount that has gone. Its daemon
 * may yet remove it, which is why no name is used twice.
 */
static void listen_in_directory(struct control_listeners *listeners, const char *prefix,
                                const char *name)
{
    AUTO_FREE char *directory = xasprintf(SOCKET_ROOT "%s", prefix);

    /* The daemon's umask is 0. */
    mkdir(SOCKET_ROOT SOCKET_FAMILY, 0755);
    mkdir(directory, 0755);
    each_socket_file(prefix, remove_socket, NULL);
    listeners->path = xasprintf(SOCKET_ROOT "%s", name);
    listeners->in_directory.fd = listen_at(listeners->path);
    if (listeners->in_directory.fd >= 0)
        chmod(listeners->path, 0666);
    else
        log_notice("cannot listen in %s: %s; briskctl works only in this network namespace",
                   directory, strerror(-listeners->in_directory.fd));
}

int listeners_open(struct control_listeners *listeners, dev_t device)
{
    AUTO_FREE char *prefix = socket_prefix(device);
    AUTO_FREE char *name =
        xasprintf("%s%08x%08x", prefix, randombytes_random(), randombytes_random());

    listeners->abstract = listeners->in_directory =
        (struct control_listener){.watch.ready = on_connection, .all = listeners, .fd = -1};
    listeners->pause.expired = resume_accepting;
    listeners->abstract.fd = listen_at(name);
    if (listeners->abstract.fd < 0)
        return listeners->abstract.fd;
    if (geteuid() == 0 && device != NO_DEVICE)
        listen_in_directory(listeners, prefix, name);
    resume_accepting(&listeners->pause);
    return 0;
}

static void close_listener(struct control_listener *listener)
{
    loop_unwatch(listener->all->loop, &listener->watch);
    if (listener->fd >= 0)
        close(listener->fd);
    listener->fd = -1;
}

void listeners_close(struct control_listeners *listeners)
{
    loop_stop_timer(listeners->loop, &listeners->pause);
    close_listener(&listeners->abstract);
    close_listener(&listeners->in_directory);
    if (listeners->path)
        unlink(listeners->path);
    free(listeners->path);
    listeners->path = NULL;
}

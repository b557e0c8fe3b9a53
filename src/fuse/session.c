/* The frontend's life, and the loop that reads /dev/fuse. Reading never blocks. */
#include "internal.h"
#include "proc.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

/* After so many requests, the backend's replies and sends get their turn. */
#define REQUESTS_PER_TURN 32
/* A request this soon after the last reply means that another will follow as soon. */
#define BACK_TO_BACK (250 * MICROSECOND)

/* False when there is nothing to read. */
static bool serve_one(struct frontend *frontend)
{
    ssize_t size = read(frontend->wire.fd, frontend->buffer, WIRE_BUFFER_SIZE);

    if (size < 0 && (errno == EAGAIN || errno == EINTR || errno == ENOENT))
        return false;
    if (size <= 0) {
        if (size < 0 && errno != ENODEV)
            log_error("cannot read /dev/fuse: %s", strerror(errno));
        loop_unwatch(frontend->loop, &frontend->watch);
        frontend->closed = true;
        return false;
    }
    frontend->busy = loop_now(frontend->loop) - frontend->last_activity < BACK_TO_BACK;
    /* What was polled for has come. If it must wait for the server, polling on is in vain. */
    loop_allow_sleep(frontend->loop);
    if (frontend->closed)
        wire_refuse(&frontend->wire, frontend->buffer, size);
    else
        wire_dispatch(&frontend->wire, frontend->buffer, size);
    /* The first message is INIT, and there is no second chance. */
    if (!frontend->wire.ready)
        frontend->closed = true;
    return true;
}

static void serve(struct loop_watch *watch, uint32_t events)
{
    struct frontend *frontend = container_of(watch, struct frontend, watch);

    (void)events;
    for (int served = 0; served < REQUESTS_PER_TURN && serve_one(frontend);)
        served++;
}

struct frontend *frontend_new(struct loop *loop, const struct frontend_config *config)
{
    struct frontend *frontend = xzalloc(sizeof(*frontend));

    frontend->loop = loop;
    frontend->config = *config;
    frontend->wire.fd = -1;
    frontend->watch.ready = serve;
    frontend->buffer = xmalloc(WIRE_BUFFER_SIZE);
    frontend->proc_fd = proc_open();
    if (frontend->proc_fd < 0)
        log_warning("/proc does not show this PID namespace, so callers get no supplementary "
                    "groups and deletes are not pipelined; mount /proc");
    frontend->callers = callers_new(frontend->proc_fd, config->server_permissions);
    frontend->notices = notices_new(frontend);
    exchanges_init(frontend);
    interrupts_init(frontend);
    identity_init(frontend);
    return frontend;
}

struct core_host *frontend_host(struct frontend *frontend)
{
    return &frontend->host;
}

int frontend_start(struct frontend *frontend, struct core *core, int fd,
                   struct log_complaint *complaint)
{
    struct fuse_lowlevel_ops handlers = handlers_for(&frontend->config);

    frontend->core = core;

    int error = wire_open(&frontend->wire, fd, &handlers, &frontend->config);
    if (!error && fcntl(fd, F_SETFL, O_NONBLOCK) < 0)
        error = -errno;
    if (!error)
        error = notices_start(frontend->notices);
    if (!error)
        error = loop_watch(frontend->loop, &frontend->watch, fd, EPOLLIN);
    if (error)
        return complain(
            complaint, error,
            "cannot start a FUSE session: %s; check the limits on memory and open files",
            strerror(-error));
    return 0;
}

enum frontend_state frontend_state(const struct frontend *frontend)
{
    if (frontend->closed)
        return FRONTEND_CLOSED;
    return frontend->wire.ready ? FRONTEND_SERVING : FRONTEND_STARTING;
}

void frontend_close(struct frontend *frontend)
{
    frontend->closed = true;
}

void frontend_stop(struct frontend *frontend)
{
    if (frontend->stopped)
        return;
    frontend->closed = frontend->stopped = true;
    exchanges_stop(frontend);
    loop_stop_timer(frontend->loop, &frontend->interrupt_timer);
    /* An invalidation may be waiting for a lock whose holder waits for an answer. */
    while (!notices_stop(frontend->notices))
        if (!frontend->watch.active || !serve_one(frontend))
            poll(NULL, 0, 1);
    loop_unwatch(frontend->loop, &frontend->watch);
    /* Requests in the core may still be waiting to hear from those threads. */
    loop_run_once(frontend->loop, 0);
}

void frontend_free(struct frontend *frontend)
{
    if (!frontend)
        return;
    notices_free(frontend->notices);
    passthrough_release_all(frontend);
    wire_close(&frontend->wire);
    callers_free(frontend->callers);
    frontend_observe(frontend, NULL, NULL);
    if (frontend->proc_fd >= 0)
        close(frontend->proc_fd);
    while (frontend->spare_count)
        free(frontend->spare_buffers[--frontend->spare_count]);
    free(frontend->buffer);
    free(frontend);
}

/*
 * The control socket and its clients. Nothing here blocks, a stranger is dropped before a byte is
 * read, and clients, their buffers and their idle time are all bounded.
 *
 * A client is freed once it is closed and the core no longer has its request.
 */
#include "briskfs/control.h"

#include "briskfs/mount.h"
#include "probe.h"
#include "report.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#define CLIENTS_MAX 32
/* Waiting clients leave room for status, which is needed most when the server hangs. */
#define WAITERS_MAX 24
#define IDLE_LIMIT (10 * SECOND)
#define PROGRESS_INTERVAL (200 * MILLISECOND)
#define PROBE_POLL_INTERVAL MILLISECOND
#define ACCEPT_PAUSE (100 * MILLISECOND)
/* No mount has this number. */
#define NO_DEVICE 0

struct control {
    struct loop *loop;
    struct core *core;
    struct control_probe *probe;
    struct control_config config;
    bool mounted;
    int fd; /* negative if it could not listen again after the unmount */
    struct loop_watch listener;
    struct loop_timer pause;
    struct list clients; /* oldest first */
    unsigned client_count, waiter_count;
};

enum client_phase {
    CLIENT_ASKING,
    CLIENT_PROBING,
    CLIENT_WAITING,
    CLIENT_ANSWERED,
};

struct client {
    struct control *control; /* NULL once closed */
    struct list link;
    struct loop_watch watch;
    struct loop_timer
        timer; /* the next look at the probe or the progress, or else the idle limit */
    enum client_phase phase;
    uint64_t version, probe_deadline;

    char *input, *output;
    size_t input_size, output_size, output_sent;

    struct core_request request;
    char *path;
    bool in_core;
    uint64_t failures;
};

static void free_client(struct client *client)
{
    free(client->input);
    free(client->output);
    free(client->path);
    free(client);
}

static void close_client(struct client *client)
{
    struct control *control = client->control;

    loop_unwatch(control->loop, &client->watch);
    loop_stop_timer(control->loop, &client->timer);
    close(client->watch.fd);
    list_remove(&client->link);
    control->client_count--;
    control->waiter_count -= client->phase == CLIENT_WAITING;
    client->control = NULL;
    if (client->in_core)
        core_abandon(control->core, &client->request);
    else
        free_client(client);
}

/* Only queues, because the core may be the caller and must not be entered again from here. */
static void queue_reply(struct client *client, json_object *reply)
{
    add_count(reply, "protocol", client->version);

    AUTO_FREE char *line = format_message(reply);
    size_t length = strlen(line);
    client->output = xreallocarray(client->output, client->output_size + length + 1, 1);
    *stpcpy(client->output + client->output_size, line) = '\n';
    client->output_size += length + 1;
    loop_watch(client->control->loop, &client->watch, client->watch.fd, EPOLLOUT);
}

static void queue_last_reply(struct client *client, json_object *reply, int error)
{
    add_flag(reply, "done", true);
    if (error)
        add_count(reply, "errno", -error);
    queue_reply(client, reply);
    client->control->waiter_count -= client->phase == CLIENT_WAITING;
    client->phase = CLIENT_ANSWERED;
    loop_start_timer(client->control->loop, &client->timer, IDLE_LIMIT);
}

static void queue_progress(struct client *client)
{
    struct control *control = client->control;
    AUTO_PUT json_object *reply = json_object_new_object();
    json_object *progress = add_object(reply, "progress");
    const struct core_stats *stats = core_stats(control->core);
    add_count(progress, "backlog", stats->backlog);
    add_count(progress, "finished", stats->ops[OP_UNLINK].count + stats->ops[OP_RMDIR].count);
    add_count(progress, "per_second", stats->removals_per_second);
    add_flag(progress, "reachable", probe_status(control->probe).reachable);
    add_flag(progress, "mounted", control->mounted);
    queue_reply(client, reply);
}

static void queue_status_when_known(struct client *client)
{
    struct control *control = client->control;

    if (probe_is_undecided(control->probe) && loop_now(control->loop) < client->probe_deadline) {
        client->phase = CLIENT_PROBING;
        loop_start_timer(control->loop, &client->timer, PROBE_POLL_INTERVAL);
        return;
    }

    AUTO_PUT json_object *reply = json_object_new_object();
    struct backend_status link = probe_status(control->probe);
    report_status(add_object(reply, "status"), &control->config, control->core, &link);
    queue_last_reply(client, reply, 0);
}

static void start_status(struct client *client, json_object *message)
{
    struct control *control = client->control;
    uint64_t wait = min_u64(get_count(message, "probe_ms"), IDLE_LIMIT / MILLISECOND) * MILLISECOND;

    client->probe_deadline = loop_now(control->loop) + wait;
    /* A daemon that is ending sends nothing that it would have to wait for. */
    if (control->mounted)
        probe_start(control->probe);
    queue_status_when_known(client);
}

static void on_client_timer(struct loop_timer *timer)
{
    struct client *client = container_of(timer, struct client, timer);

    if (client->phase == CLIENT_PROBING) {
        queue_status_when_known(client);
        return;
    }
    if (client->phase != CLIENT_WAITING) {
        close_client(client);
        return;
    }
    if (client->output_size == 0)
        queue_progress(client);
    loop_start_timer(client->control->loop, timer, PROGRESS_INTERVAL);
}

static void on_failure(struct core_request *request, const struct core_late_failure *failure)
{
    struct client *client = container_of(request, struct client, request);

    /* Past the limit they are only counted. The log has every name. */
    client->failures++;
    if (!client->control || client->output_size > REPLY_SIZE_MAX)
        return;

    AUTO_PUT json_object *reply = json_object_new_object();
    report_failure(add_object(reply, "failure"), failure);
    queue_reply(client, reply);
}

static void on_finish(struct core_request *request, int error)
{
    struct client *client = container_of(request, struct client, request);

    client->in_core = false;
    if (!client->control) {
        free_client(client);
        return;
    }

    AUTO_PUT json_object *reply = json_object_new_object();
    add_count(reply, "failures", client->failures);
    queue_last_reply(client, reply, error);
}

static bool path_is_valid(const char *path)
{
    if (!path || !*path)
        return path != NULL;
    for (;;) {
        size_t length = strcspn(path, "/");

        if (!name_is_valid(path, length))
            return false;
        if (path[length] == '\0')
            return true;
        path += length + 1;
    }
}

static int start_waiting(struct client *client)
{
    struct control *control = client->control;

    if (control->waiter_count == WAITERS_MAX)
        return -EBUSY;
    control->waiter_count++;
    client->phase = CLIENT_WAITING;
    loop_start_timer(control->loop, &client->timer, PROGRESS_INTERVAL);
    return 0;
}

static int submit(struct client *client, enum core_request_kind kind, json_object *message)
{
    static const struct core_requester requester = {.finish = on_finish,
                                                    .report_failure = on_failure};

    client->path = get_name(message, "path");
    if (!path_is_valid(client->path))
        return -EINVAL;
    if (!client->control->mounted)
        return -ESHUTDOWN;

    int error = start_waiting(client);
    if (error)
        return error;
    client->request =
        (struct core_request){.kind = kind, .requester = &requester, .text = client->path};
    client->in_core = true;
    core_submit(client->control->core, &client->request);
    return 0;
}

static void answer(struct client *client, size_t length)
{
    AUTO_PUT json_object *message = parse_message(client->input, length);
    AUTO_PUT json_object *reply = json_object_new_object();
    const char *command = get_text(message, "command");
    uint64_t version = get_count(message, "protocol");
    int error = -EOPNOTSUPP;

    if (version > 0)
        client->version = min_u64(version, PROTOCOL_VERSION);
    if (version == 0) {
        error = -EPROTO;
    } else if (strcmp(command, "status") == 0) {
        start_status(client, message);
        return;
    } else if (strcmp(command, "sync") == 0) {
        error = submit(client, REQUEST_SYNC, message);
    } else if (strcmp(command, "refresh") == 0) {
        error = submit(client, REQUEST_REFRESH, message);
    } else if (strcmp(command, "watch") == 0) {
        error = start_waiting(client);
    }
    if (error)
        queue_last_reply(client, reply, error);
}

/* This and send_output() return whether the connection stays open. */
static bool receive_request(struct client *client)
{
    char chunk[4096];
    ssize_t count = recv(client->watch.fd, chunk, sizeof(chunk), 0);

    if (count <= 0)
        return count < 0 && (errno == EAGAIN || errno == EINTR);
    if (client->phase != CLIENT_ASKING || client->input_size + count > REQUEST_SIZE_MAX)
        return false;
    client->input = xreallocarray(client->input, client->input_size + count, 1);
    memcpy(client->input + client->input_size, chunk, count);
    client->input_size += count;

    const char *end = memchr(client->input, '\n', client->input_size);
    if (end)
        answer(client, end - client->input);
    return true;
}

static bool send_output(struct client *client)
{
    ssize_t count = send(client->watch.fd, client->output + client->output_sent,
                         client->output_size - client->output_sent, MSG_NOSIGNAL);

    if (count < 0)
        return errno == EAGAIN || errno == EINTR;
    client->output_sent += count;
    if (client->output_sent < client->output_size)
        return true;
    client->output_size = client->output_sent = 0;
    return client->phase == CLIENT_WAITING &&
           loop_watch(client->control->loop, &client->watch, client->watch.fd, EPOLLIN) == 0;
}

static void on_client_ready(struct loop_watch *watch, uint32_t events)
{
    struct client *client = container_of(watch, struct client, watch);

    (void)events;
    if (!(client->output_size > 0 ? send_output(client) : receive_request(client)))
        close_client(client);
}

/* A sync that ended with the backlog, or a status just now decided, has its answer queued. */
static void dismiss_client(struct client *client)
{
    if (client->output_size > 0)
        send_output(client);
    close_client(client);
}

static void drop_oldest_idle_client(struct control *control)
{
    list_for_each (client, &control->clients, struct client, link) {
        if (client->phase != CLIENT_WAITING) {
            dismiss_client(client);
            return;
        }
    }
}

static void add_client(struct control *control, int fd)
{
    struct client *client = xzalloc(sizeof(*client));

    client->watch.ready = on_client_ready;
    if (loop_watch(control->loop, &client->watch, fd, EPOLLIN) < 0) {
        close(fd);
        free(client);
        return;
    }
    if (control->client_count == CLIENTS_MAX)
        drop_oldest_idle_client(control);
    client->control = control;
    client->version = PROTOCOL_VERSION;
    client->timer.expired = on_client_timer;
    loop_start_timer(control->loop, &client->timer, IDLE_LIMIT);
    list_append(&control->clients, &client->link);
    control->client_count++;
}

/* A probe's verdict soon makes room. A client dropped before it would blame the daemon. */
static bool must_wait_for_room(struct control *control)
{
    if (control->client_count < CLIENTS_MAX)
        return false;
    list_for_each (client, &control->clients, struct client, link)
        if (client->phase == CLIENT_PROBING)
            return true;
    return false;
}

static void pause_accepting(struct control *control)
{
    loop_unwatch(control->loop, &control->listener);
    loop_start_timer(control->loop, &control->pause, ACCEPT_PAUSE);
}

/* One connection for each turn of the loop, so a flood of them cannot starve the mount. */
static void on_connection(struct loop_watch *watch, uint32_t events)
{
    struct control *control = container_of(watch, struct control, listener);

    (void)events;
    if (must_wait_for_room(control)) {
        pause_accepting(control);
        return;
    }

    int fd = accept4(control->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && peer_is_trusted(fd, getuid())) {
        add_client(control, fd);
    } else if (fd >= 0) {
        close(fd);
    } else if (errno != EAGAIN) {
        /* Out of descriptors: the socket stays readable, and the loop would spin. */
        pause_accepting(control);
    }
}

static void resume_accepting(struct loop_timer *timer)
{
    struct control *control = container_of(timer, struct control, pause);

    if (loop_watch(control->loop, &control->listener, control->fd, EPOLLIN) < 0)
        loop_start_timer(control->loop, timer, ACCEPT_PAUSE);
}

/* Not stat(), which would wait for this very thread, or for an automounter that waits for it. */
static int find_device(const char *mountpoint, dev_t *device)
{
    struct mount_table table;
    int error = mount_table_read(&table);

    if (error)
        return error;

    const struct mount *mount = mount_holding(&table, mountpoint);
    if (mount_is_briskfs(mount) && strcmp(mount->mountpoint, mountpoint) == 0)
        *device = mount->device;
    else
        error = -ENOENT;
    mount_table_clear(&table);
    return error;
}

static int listen_for(dev_t device)
{
    AUTO_FREE char *prefix = socket_prefix(device);
    AUTO_FREE char *name =
        xasprintf("%s%08x%08x", prefix, randombytes_random(), randombytes_random());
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

struct control *control_new(struct loop *loop, struct core *core, struct backend *backend,
                            const struct control_config *config, struct log_complaint *complaint)
{
    dev_t device = 0;
    int error = find_device(config->mountpoint, &device);

    if (error) {
        complain(complaint, error, "cannot find %s in /proc/self/mountinfo: %s; is /proc mounted?",
                 config->mountpoint, strerror(-error));
        return NULL;
    }

    int fd = listen_for(device);
    if (fd < 0) {
        complain(complaint, fd, "cannot open the socket for briskctl: %s; allow AF_UNIX sockets",
                 strerror(-fd));
        return NULL;
    }

    struct control *control = xmalloc(sizeof(*control));
    *control =
        (struct control){.loop = loop, .core = core, .config = *config, .mounted = true, .fd = fd};
    control->probe = probe_new(loop, core, backend);
    control->listener.ready = on_connection;
    control->pause.expired = resume_accepting;
    list_init(&control->clients);
    resume_accepting(&control->pause);
    return control;
}

static void stop_listening(struct control *control)
{
    if (control->fd < 0)
        return;
    loop_unwatch(control->loop, &control->listener);
    loop_stop_timer(control->loop, &control->pause);
    close(control->fd);
    control->fd = -1;
}

void control_unmounted(struct control *control)
{
    if (!control || !control->mounted)
        return;
    control->mounted = false;
    stop_listening(control);
    control->fd = listen_for(NO_DEVICE);
    if (control->fd >= 0)
        resume_accepting(&control->pause);
}

void control_free(struct control *control)
{
    if (!control)
        return;
    stop_listening(control);
    list_for_each (client, &control->clients, struct client, link)
        dismiss_client(client);
    probe_free(control->probe);
    free(control);
}

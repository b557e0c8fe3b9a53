/* One connection's bytes, in and out. Nothing blocks, and buffers and idle time are bounded. */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

static void give_up_place(struct control_client *client)
{
    if (client->control && client->uid != 0)
        guest_disconnected(&client->control->guests, client->uid);
    list_remove(&client->link);
    client->control = NULL;
}

void client_destroy(struct control_client *client)
{
    give_up_place(client);
    census_clear(&client->census);
    free(client->input);
    free(client->output);
    free(client->path);
    free(client);
}

static void close_client(struct control_client *client)
{
    struct control *control = client->control;

    loop_unwatch(control->loop, &client->watch);
    loop_stop_timer(control->loop, &client->timer);
    close(client->watch.fd);
    list_remove(&client->sampler_link);
    if (list_is_empty(&control->samplers))
        frontend_observe(control->frontend, NULL, NULL);
    client->is_closed = true;
    if (client->uid == 0 || control->is_ending)
        give_up_place(client);
    if (client->in_core)
        core_abandon(control->core, &client->request);
    else
        client_destroy(client);
}

static void idle_for_too_long(struct loop_timer *timer)
{
    close_client(container_of(timer, struct control_client, timer));
}

void client_after(struct control_client *client, uint64_t delay,
                  void (*step)(struct loop_timer *timer))
{
    client->timer.expired = step;
    loop_start_timer(client->control->loop, &client->timer, delay);
}

void client_reply(struct control_client *client, json_object *reply)
{
    add_count(reply, "protocol", client->version);

    AUTO_FREE char *line = format_message(reply);
    size_t length = strlen(line);
    client->output = xreallocarray(client->output, client->output_size + length + 1, 1);
    *stpcpy(client->output + client->output_size, line) = '\n';
    client->output_size += length + 1;
    loop_watch(client->control->loop, &client->watch, client->watch.fd, EPOLLOUT);
}

void client_reply_last(struct control_client *client, json_object *reply, int error)
{
    add_flag(reply, "done", true);
    if (error)
        add_count(reply, "errno", -error);
    client_reply(client, reply);
    client->phase = CLIENT_ANSWERED;
    client_after(client, IDLE_LIMIT, idle_for_too_long);
}

/* This and send_output() return whether the connection stays open. */
static bool receive_request(struct control_client *client)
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
    if (end) {
        AUTO_PUT json_object *message = parse_message(client->input, end - client->input);
        client->asked(client, message);
    }
    return true;
}

static bool send_output(struct control_client *client)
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
    struct control_client *client = container_of(watch, struct control_client, watch);

    (void)events;
    if (!(client->output_size > 0 ? send_output(client) : receive_request(client)))
        close_client(client);
}

/* A sync that ended with the backlog, or a status just now decided, has its answer queued. */
void client_dismiss(struct control_client *client)
{
    if (client->output_size > 0)
        send_output(client);
    close_client(client);
}

void client_add(struct control *control, int fd, uid_t uid,
                void (*asked)(struct control_client *client, json_object *message))
{
    struct control_client *client = xzalloc(sizeof(*client));

    client->control = control;
    client->uid = uid;
    client->asked = asked;
    client->version = PROTOCOL_VERSION;
    client->watch = (struct loop_watch){.ready = on_client_ready, .fd = fd};
    list_append(&control->clients, &client->link);
    client_after(client, IDLE_LIMIT, idle_for_too_long);
    if (loop_watch(control->loop, &client->watch, fd, EPOLLIN) < 0)
        close_client(client);
}

void clients_end(struct control *control)
{
    control->is_ending = true;
    list_for_each (client, &control->clients, struct control_client, link) {
        if (client->is_closed)
            give_up_place(client);
        else
            client_dismiss(client);
    }
}

unsigned clients_count(const struct control *control, uid_t uid, const enum control_phase *phase)
{
    unsigned count = 0;

    list_for_each (client, &control->clients, struct control_client, link)
        count += client->uid == uid && (!phase || client->phase == *phase);
    return count;
}

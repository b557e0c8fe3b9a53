/* What the files of the daemon's side share. */
#pragma once

#include "briskfs/control.h"
#include "census.h"
#include "guests.h"
#include "listeners.h"
#include "probe.h"

#define IDLE_LIMIT (10 * SECOND)

struct control {
    struct loop *loop;
    struct frontend *frontend;
    struct core *core;
    struct control_probe *probe;
    struct control_config config;
    bool mounted, is_ending;
    struct control_listeners listeners;
    struct control_guests guests;
    struct list clients;  /* oldest first */
    struct list samplers; /* those of them that run `top` */
};

enum control_phase {
    CLIENT_ASKING,
    CLIENT_PROBING,
    CLIENT_WAITING,
    CLIENT_ANSWERED,
};

/*
 * It lives until it is closed and the core no longer has its request. A guest keeps its place for
 * that long, or by hanging up it could leave any amount of work behind while the server hangs.
 */
struct control_client {
    struct control *control; /* NULL once it has no place */
    bool is_closed;
    struct list link;
    uid_t uid; /* of a guest; 0 for root and for the mount's owner */
    struct loop_watch watch;
    struct loop_timer timer; /* the command's next step, or else the idle limit */
    enum control_phase phase;
    uint64_t version;

    void (*asked)(struct control_client *client, json_object *message);
    char *input, *output;
    size_t input_size, output_size, output_sent;

    uint64_t due; /* the end of a status's wait for the probe, or the start of a top */
    uint64_t interval;
    struct list sampler_link;
    struct control_census census;

    struct core_request request;
    char *path;
    bool in_core;
    uint64_t failures;
};

/* client.c */
/* Takes over the descriptor. `asked` gets the request, or NULL for nonsense. */
void client_add(struct control *control, int fd, uid_t uid,
                void (*asked)(struct control_client *client, json_object *message));
/* These two only queue, because the core may be the caller and must not be entered again. */
void client_reply(struct control_client *client, json_object *reply);
void client_reply_last(struct control_client *client, json_object *reply, int error);
void client_after(struct control_client *client, uint64_t delay,
                  void (*step)(struct loop_timer *timer));
/* Sends what fits of what is queued, and closes. */
void client_dismiss(struct control_client *client);
/* For one that is closed, when the core has finished its request. */
void client_destroy(struct control_client *client);
/* Parts the clients from the control, which is being freed. */
void clients_end(struct control *control);
/* How many clients have this `uid`, or how many of those are in this phase. */
unsigned clients_count(const struct control *control, uid_t uid, const enum control_phase *phase);

/* commands.c */
void command_run(struct control_client *client, json_object *message);

/*
 * The control's life, and who gets in. Root and the mount's owner share one set of places, and
 * guests have theirs apart. A stranger is dropped before a byte is read.
 */
#include "briskfs/mount.h"
#include "internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CLIENTS_MAX 32

static void drop_oldest_idle_client(struct control *control)
{
    list_for_each (client, &control->clients, struct control_client, link) {
        if (client->uid == 0 && client->phase != CLIENT_WAITING) {
            client_dismiss(client);
            return;
        }
    }
}

/* A probe's verdict soon makes room. A client dropped before it would blame the daemon. */
static bool has_room(struct control_listeners *listeners)
{
    const struct control *control = container_of(listeners, struct control, listeners);
    const enum control_phase probing = CLIENT_PROBING;

    return clients_count(control, 0, NULL) < CLIENTS_MAX ||
           clients_count(control, 0, &probing) == 0;
}

static void turn_away_as_busy(int fd)
{
    AUTO_FREE char *line = xasprintf("{\"protocol\":1,\"done\":true,\"errno\":%d}\n", EBUSY);

    send(fd, line, strlen(line), MSG_NOSIGNAL);
    close(fd);
}

static void admit(struct control_listeners *listeners, int fd)
{
    struct control *control = container_of(listeners, struct control, listeners);
    uid_t uid = peer_of(fd).uid;

    if (peer_is_trusted(fd, getuid())) {
        if (clients_count(control, 0, NULL) == CLIENTS_MAX)
            drop_oldest_idle_client(control);
        client_add(control, fd, 0, command_run);
    } else if (geteuid() != 0) {
        close(fd);
    } else if (guest_may_connect(&control->guests, uid, loop_now(control->loop))) {
        client_add(control, fd, uid, command_run);
    } else {
        turn_away_as_busy(fd);
    }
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

struct control *control_new(struct loop *loop, struct frontend *frontend, struct core *core,
                            struct backend *backend, const struct control_config *config,
                            struct log_complaint *complaint)
{
    dev_t device = 0;
    int error = find_device(config->mountpoint, &device);

    if (error) {
        complain(complaint, error, "cannot find %s in /proc/self/mountinfo: %s; is /proc mounted?",
                 config->mountpoint, strerror(-error));
        return NULL;
    }

    struct control *control = xmalloc(sizeof(*control));
    *control = (struct control){
        .loop = loop,
        .frontend = frontend,
        .core = core,
        .probe = probe_new(loop, core, backend),
        .config = *config,
        .mounted = true,
        .listeners = {.loop = loop, .has_room = has_room, .accepted = admit},
    };
    list_init(&control->clients);
    list_init(&control->samplers);
    list_init(&control->guests.accounts);
    if ((error = listeners_open(&control->listeners, device)) == 0)
        return control;
    complain(complaint, error, "cannot open the socket for briskctl: %s; allow AF_UNIX sockets",
             strerror(-error));
    control_free(control);
    return NULL;
}

void control_unmounted(struct control *control)
{
    if (!control || !control->mounted)
        return;
    control->mounted = false;
    listeners_close(&control->listeners);
    listeners_open(&control->listeners, NO_DEVICE);
}

void control_free(struct control *control)
{
    if (!control)
        return;
    listeners_close(&control->listeners);
    clients_end(control);
    guests_clear(&control->guests);
    probe_free(control->probe);
    free(control);
}

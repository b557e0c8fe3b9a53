/* One call at most is outstanding, however often a monitor asks and however long a server hangs. */
#include "probe.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#define PATIENCE (2 * SECOND)
/* The call may need the portmapper and a new connection first. */
#define ROUND_TRIPS_ALLOWED 4

struct control_probe {
    struct loop *loop;
    struct core *core; /* NULL once only the backend still has the probe */
    struct backend *backend;
    struct backend_credentials *credentials;
    struct backend_op op;
    uint64_t overdue_at;
    bool in_flight, root_had_links, root_is_stale;
};

struct control_probe *probe_new(struct loop *loop, struct core *core, struct backend *backend)
{
    struct control_probe *probe = xzalloc(sizeof(*probe));
    gid_t gid = getegid();

    probe->loop = loop;
    probe->core = core;
    probe->backend = backend;
    probe->root_had_links = backend->root_attr.nlink > 0;
    probe->credentials = credentials_new(geteuid(), gid, &gid, 0);
    return probe;
}

void probe_free(struct control_probe *probe)
{
    if (!probe)
        return;
    probe->core = NULL;
    if (probe->in_flight)
        return;
    credentials_unref(probe->credentials);
    free(probe);
}

/* A removed local directory still has attributes. Some file systems never count a link. */
static bool shows_removal(const struct control_probe *probe)
{
    return probe->op.error == 0 && probe->op.attr.nlink == 0 && probe->root_had_links;
}

static void answered(struct backend_op *op)
{
    struct control_probe *probe = container_of(op, struct control_probe, op);

    probe->in_flight = false;
    /* Any other error is an answer too: a server may well refuse a squashed root. */
    probe->root_is_stale = op->error == -ESTALE || shows_removal(probe);
    if (!probe->core)
        probe_free(probe);
}

void probe_start(struct control_probe *probe)
{
    struct backend *backend = probe->backend;

    if (probe->in_flight)
        return;
    probe->in_flight = true;
    probe->overdue_at = loop_now(probe->loop) + PATIENCE +
                        ROUND_TRIPS_ALLOWED * core_stats(probe->core)->round_trip;
    probe->op = (struct backend_op){
        .kind = OP_GETATTR,
        .done = answered,
        .credentials = probe->credentials,
        .target = {.handle = backend->root.bytes,
                   .handle_length = backend->root.length,
                   .mode = backend->root_attr.mode,
                   .path = ""},
    };
    backend->submit(backend, &probe->op);
}

static bool is_overdue(const struct control_probe *probe)
{
    return probe->in_flight && loop_now(probe->loop) >= probe->overdue_at;
}

static struct backend_status own_status(struct backend *backend)
{
    struct backend_status status = {0};

    backend->status(backend, &status);
    return status;
}

bool probe_is_undecided(const struct control_probe *probe)
{
    return probe->in_flight && !is_overdue(probe) && own_status(probe->backend).reachable;
}

struct backend_status probe_status(const struct control_probe *probe)
{
    struct backend_status status = own_status(probe->backend);

    status.reachable = status.reachable && !is_overdue(probe) && !probe->root_is_stale;
    return status;
}

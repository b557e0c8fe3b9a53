/* The kernel's side: turns the requests on a /dev/fuse descriptor into requests to the core. */
#pragma once

#include "briskfs/core.h"
#include "briskfs/log.h"

struct frontend;

struct frontend_config {
    bool xattr;
    bool posix_acls;         /* they are among the source's extended attributes */
    bool server_permissions; /* as in struct core_config */
    bool local_posix_locks, local_flocks;
    bool passthrough; /* where the kernel and the backend allow it */
    bool debug;
};

enum frontend_state {
    FRONTEND_STARTING,
    FRONTEND_SERVING,
    FRONTEND_CLOSED, /* unmounted, aborted or told to close: the core gets nothing new */
};

struct frontend *frontend_new(struct loop *loop, const struct frontend_config *config);
/* After core_free(). */
void frontend_free(struct frontend *frontend);

struct core_host *frontend_host(struct frontend *frontend);
/* Takes over the descriptor, even if it fails. */
int frontend_start(struct frontend *frontend, struct core *core, int fd,
                   struct log_complaint *complaint);
enum frontend_state frontend_state(const struct frontend *frontend);

/* One request from the kernel, as `briskctl top` counts it. */
struct frontend_activity {
    uid_t uid;
    pid_t pid;        /* 0 when it cannot be named */
    const char *name; /* of the program; "" when unknown */
    uint64_t bytes;   /* to be read or written */
};

typedef void frontend_observer(void *context, const struct frontend_activity *activity);
/* Naming the senders costs time, so take the observer away, with NULL, when nobody looks. */
void frontend_observe(struct frontend *frontend, frontend_observer *observer, void *context);

/* New requests get ENOTCONN. Those that the core has are still answered. */
void frontend_close(struct frontend *frontend);
/* Fails every caller that still waits, and ends the threads. Before core_free(). */
void frontend_stop(struct frontend *frontend);

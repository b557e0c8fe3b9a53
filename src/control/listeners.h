/* The sockets on which a daemon waits for briskctl. protocol.h says how they are named. */
#pragma once

#include "briskfs/loop.h"

#include <sys/types.h>

struct control_listener {
    struct loop_watch watch;
    struct control_listeners *all;
    int fd; /* negative when it is not in use */
};

/* Starts out with only the loop and the callbacks set. */
struct control_listeners {
    struct loop *loop;
    /* If not, connections wait in the kernel's queue for a moment. */
    bool (*has_room)(struct control_listeners *listeners);
    void (*accepted)(struct control_listeners *listeners, int fd);

    struct control_listener abstract, in_directory;
    char *path;
    struct loop_timer pause;
};

/* No mount has this number. */
#define NO_DEVICE 0

/* Close them after a failure too. */
int listeners_open(struct control_listeners *listeners, dev_t device);
void listeners_close(struct control_listeners *listeners);

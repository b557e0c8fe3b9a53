/* What the files of the frontend share. All of it belongs to the loop's thread. */
#pragma once

#include "briskfs/table.h"
#include "callers.h"
#include "wire.h"

_Static_assert(CORE_ROOT_ID == FUSE_ROOT_ID, "node ids go to the kernel as they are");

#define SPARE_BUFFERS 4
#define JUDGED_VOLUMES 16

struct frontend_passthrough {
    struct table open_nodes;
    struct frontend_judged_volume {
        uint64_t mount_id;
        dev_t device;
        bool qualifies;
    } volumes[JUDGED_VOLUMES];
    bool refused; /* by the kernel, which allows it only to the host's root */
};

struct frontend {
    struct loop *loop;
    struct core *core;
    struct frontend_config config;
    struct core_host host;
    struct wire wire;
    struct loop_watch watch;
    bool closed, stopped;

    void *buffer; /* holds the message that is being dispatched */
    void *spare_buffers[SPARE_BUFFERS];
    size_t spare_count;
    uint64_t last_activity;
    bool busy; /* requests come back to back */

    struct frontend_exchange *submitting; /* until it finishes */
    struct list waiting;                  /* unanswered exchanges that outlived core_submit() */
    struct list interrupted;
    struct loop_timer interrupt_timer;
    struct list undelivered;
    struct loop_task undo_task;

    int proc_fd;
    struct frontend_callers *callers;
    struct frontend_notices *notices;
    struct frontend_passthrough passthrough;
    struct frontend_observation *observation; /* NULL while nobody looks */
};

/* One request, from the kernel to the core and back. */
struct frontend_exchange {
    struct core_request request;
    struct frontend *frontend;
    fuse_req_t req; /* NULL once it is answered */
    struct frontend_sender sender;
    struct list link; /* in `waiting` or `undelivered` */
    struct list interrupt_link;
    uint64_t interrupted_at;

    void *buffer; /* the message itself, when a large write points into it */

    char *listing;
    size_t listing_size;
    uint64_t *listed; /* the nodes in `listing`, each of which counts a lookup */
    size_t listed_count;

    char *free_space; /* in `copies` */
    char copies[];
};

static inline struct frontend *frontend_of(fuse_req_t req)
{
    return container_of(fuse_req_userdata(req), struct frontend, wire);
}

static inline void *pointer_of_id(uint64_t id)
{
    return (void *)(uintptr_t)id; // NOLINT(performance-no-int-to-ptr): the kernel hands ours back
}

/* A handle is a pointer, with this bit set if it is to an open directory. */
#define HANDLE_IS_DIR UINT64_C(1)

/* handlers.c */
struct fuse_lowlevel_ops handlers_for(const struct frontend_config *config);

/* exchange.c */
/* Hands over the buffer of the message that is being dispatched. */
void *exchange_take_buffer(struct frontend *frontend);
void exchanges_init(struct frontend *frontend);
/* `copy_size` is the room that exchange_copy() will need in all. */
struct frontend_exchange *exchange_new(fuse_req_t req, enum core_request_kind kind, fuse_ino_t node,
                                       size_t copy_size);
const void *exchange_copy(struct frontend_exchange *exchange, const void *data, size_t size);
void exchange_submit(struct frontend_exchange *exchange);
/* Answers the kernel ahead of the core, which still has the request. */
void exchange_fail_early(struct frontend_exchange *exchange, int error);
/* Fails all that wait, and forgets what there was to undo. */
void exchanges_stop(struct frontend *frontend);

/* interrupts.c */
void interrupts_init(struct frontend *frontend);
void interrupts_watch(struct frontend_exchange *exchange);

/* notices.c */
/* Fills in the host's invalidations. */
struct frontend_notices *notices_new(struct frontend *frontend);
int notices_start(struct frontend_notices *notices);
/* Takes no more. True once the threads have ended, which may need answers to requests. */
bool notices_stop(struct frontend_notices *notices);
void notices_free(struct frontend_notices *notices);

/* passthrough.c */
/* Counts an open that the kernel is about to hear of. Returns its backing id, or 0. */
int passthrough_open(struct frontend *frontend, uint64_t node, struct core_open_file *file);
/* Before the core closes the file, so that freeing a deleted one falls to the backend's threads. */
void passthrough_release(struct frontend *frontend, uint64_t node);
void passthrough_release_all(struct frontend *frontend);

/* activity.c */
void activity_report(const struct frontend_exchange *exchange);

/* identity.c */
void identity_init(struct frontend *frontend);

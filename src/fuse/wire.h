/* A libfuse session on /dev/fuse that behaves the same with every libfuse and kernel. */
#pragma once

#define FUSE_USE_VERSION 35

#include "briskfs/frontend.h"

#include <fuse_lowlevel.h>

#define WIRE_DATA_MAX ((size_t)1 << 20)
#define WIRE_BUFFER_SIZE (WIRE_DATA_MAX + 4096)

struct wire {
    struct fuse_session *session;
    int fd;                   /* libfuse has a duplicate */
    int catcher[2];           /* a pipe, for those of libfuse's replies that need amending */
    uint64_t wanted, offered; /* INIT flags */
    bool ready;
    bool can_pass_through, can_expire_names;
};

/* The wire is every request's user data. It owns `fd`, even after a failure. */
int wire_open(struct wire *wire, int fd, const struct fuse_lowlevel_ops *handlers,
              const struct frontend_config *config);
void wire_close(struct wire *wire);

/* Runs the handler of a message that was read from the device. */
void wire_dispatch(struct wire *wire, void *message, size_t size);
/* Answers it with ENOTCONN instead, unless it is an interrupt or takes no answer. */
void wire_refuse(struct wire *wire, void *message, size_t size);

/*
 * Leaves the calling thread, if it can, with no descriptors but `kept_fd` and a device of its own
 * under the wire's number. If the daemon is killed while this thread waits in the kernel for a
 * caller's lock, the main device still closes, which fails that caller and so frees the thread.
 */
void wire_isolate_thread(const struct wire *wire, int kept_fd);

/* Any thread may send these. They give -ENOENT for what the kernel does not know. */
int wire_expire_attr(const struct wire *wire, fuse_ino_t node);
int wire_drop_data(const struct wire *wire, fuse_ino_t node);
/* Puts a zero in the kernel's cache, which is the one way to tell it a size unasked. */
int wire_store_last_byte(const struct wire *wire, fuse_ino_t node, uint64_t size);
/* Unless it `can_expire_names`, this may be wire_drop_name(). */
int wire_expire_name(const struct wire *wire, fuse_ino_t dir, const char *name);
int wire_drop_name(const struct wire *wire, fuse_ino_t dir, const char *name);
/* Evicts those of the nodes that nobody uses. -EINVAL before Linux 6.18. */
int wire_prune(const struct wire *wire, const uint64_t *nodes, size_t count);

/* Registers a file for passthrough, and returns an id above 0 or an error. */
int wire_open_backing(const struct wire *wire, int fd);
void wire_close_backing(const struct wire *wire, int backing_id);
/* `entry` makes it the reply to a create. `backing_id` is 0 without passthrough. */
int wire_reply_open(const struct wire *wire, fuse_req_t req, const struct fuse_entry_param *entry,
                    const struct fuse_file_info *info, int backing_id);

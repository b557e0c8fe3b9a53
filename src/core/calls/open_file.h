/* Open files. One is closed on the backend when the kernel and every call have let go of it. */
#pragma once

#include "calls/call.h"

/* How often a close or an unlock is tried while the data before it waits for a ticket. */
#define PUT_OFF_INTERVAL SECOND

struct core_open_file {
    struct list all_link, node_link;
    unsigned references;
    struct core_node *node;
    struct core_node
        *known_as; /* whose id the kernel has it under: `node`, unless that is a successor */
    struct backend_file *backend_file; /* NULL while its node's draft serves it */
    struct backend_credentials *credentials;
    int flags;
    uint64_t opened_at;  /* when its open began, if it may be served contents; otherwise 0 */
    pid_t reader;        /* the process that opened it so, until the first read */
    bool is_the_kernels; /* its open has been answered */
    uint64_t written_at, flushed_at; /* what was written before a flush was sent is settled */
    bool released, passes_writes_through, has_locked, has_flock, is_leaving, last_flush_failed;
    struct backend_file_lock flock; /* as it was last granted */
    struct core *core;
    struct loop_timer next_close; /* runs while its close is put off */
    uint64_t refused_at;          /* when a close was last sent that had to be */
    struct list holders;          /* the owners that may hold byte ranges through it */
};

/* The reference that it returns is the kernel's, which open_file_release() gives up. */
struct core_open_file *open_file_new(struct core *core, struct core_node *node,
                                     struct backend_file *backend_file,
                                     struct backend_credentials *credentials, int flags);
/* From now on the file keeps this node's id from being retired. */
void open_file_hold_id(struct core_open_file *file, struct core_node *node);
void open_file_release(struct core *core, struct core_open_file *file);
void open_file_unref(struct core *core, struct core_open_file *file);
/* If its close has been put off, tries that now. */
void open_file_close_again(struct core_open_file *file);
void open_files_close_again(struct core *core, const struct core_node *node);
void open_files_release(struct core *core);
/* Any file that has the node open, or NULL. */
struct core_open_file *file_of(const struct core_node *node);
/* Something that used the file has ended. */
void file_use_ended(struct core *core, struct core_node *node);

/* Keeps an error of close, which no caller will hear of, for the log and the next sync. */
void open_file_report_loss(struct core *core, const struct core_open_file *file, int error);

/* Takes the reply to a flush or an fsync. Fits `done`. */
void open_file_flushed(struct core_call *call);

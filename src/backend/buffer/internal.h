/*
 * What the files of the buffer share. Submissions and replies only record what has happened and
 * wake the file. One task then moves every busy file along, and completes operations last of all.
 */
#pragma once

#include "briskfs/buffer.h"
#include "briskfs/table.h"
#include "window.h"

#include <errno.h>
#include <fcntl.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

struct buffer {
    struct backend backend;
    struct backend *remote;
    struct loop *loop;
    struct buffer_config config;
    bool closing;

    uint64_t clock; /* orders events: each takes the next number */
    struct table files;
    struct list busy_files;    /* with data or errands, in the order of their turns */
    struct list retired_files; /* closed, but replies from before that are still to come */
    struct list relays;        /* errands that the remote has, oldest first */
    struct list finished;      /* operations to complete */
    struct loop_task pump;

    struct buffer_window write_window, read_window;
    size_t write_memory, read_memory;
    size_t held_memory; /* not part of `write_memory`; see tickets.c */
    uint64_t written_behind;
};

/* What all opens of one file share. */
struct buffer_file {
    struct buffer *buffer;
    struct table_link table_link;
    struct list busy_link, retired_link;
    struct backend_handle handle;
    unsigned users; /* openers and errands */
    struct list openers;
    struct list errands; /* waiting, in order of arrival */

    struct backend_attr attr; /* the newest from the server */
    bool attr_covers_writes;
    uint64_t size;       /* counts what is held here */
    bool size_is_unsure; /* it is a lower bound, until a call sent after `resized_at` tells */
    uint64_t attr_at, changed_at, resized_at;
    unsigned range_changes; /* in flight; see op_changes_range() */

    struct list extents;   /* written and not yet stable: disjoint, by offset */
    size_t unsent;         /* bytes of those that the server has not acknowledged */
    uint64_t urgent_until; /* extents that were begun by then are to be made stable now */
    uint64_t last_write_end;
    bool streaming; /* it holds more than a small file's worth */
    bool committing;
    bool is_blank; /* it was created here, and the server's copy is not known to have changed */
    uint64_t read_back_end; /* up to here its pages were read while it was blank */
    struct loop_timer age;
    size_t memory;         /* of the extents */
    bool has_mapped_pages; /* among them, which may be anybody's, whoever their opener is */

    int ticket_error;               /* why the data is held, or 0 */
    uint64_t refused_at;            /* when the latest call was sent that had that error */
    uint64_t wanted_at;             /* when the latest errand came */
    struct loop_timer ticket_pause; /* nothing is sent while it runs */
};

/* One open of a file: the `struct backend_file` that the core sees. */
struct buffer_opener {
    struct buffer_file *file;
    struct list link;
    struct backend_file *remote_file;
    struct backend_credentials *credentials;
    int flags;
    unsigned calls_in_flight; /* the buffer's own, which use `remote_file` */

    bool has_written; /* since the last flush */
    int error;        /* data was lost; stays until fsync has said so */
    bool error_was_reported;
    uint64_t error_at;

    struct list blocks;          /* read ahead and not yet asked for, by offset */
    uint64_t read_end, read_run; /* where the reader is, and how far it has come in sequence */
    uint64_t ahead_end;
    bool reads_ahead;
    struct loop_timer read_idle;
};

/* An operation of the core's that the buffer has to do more with than pass on. */
struct buffer_errand {
    struct buffer *buffer;
    struct list link;
    struct backend_op *op;
    struct buffer_file *file;     /* the one that it waits for, if any */
    struct buffer_opener *opener; /* if the operation has a `file` */
    uint64_t since;               /* when it arrived, was taken on, or went to the remote */
    bool taken_on;                /* a write's data is held, or a read's blocks are chosen */
    bool asks_size;               /* an append's GETATTR is in flight, in `relayed` */
    bool times_are_set;           /* a SETATTR has been done along with a write */

    struct buffer_block **blocks;
    size_t block_count;
    uint64_t size_at_least;

    struct backend_op relayed;
};

static inline void file_charge(struct buffer_file *file, ssize_t bytes)
{
    file->memory += bytes;
    *(file->ticket_error ? &file->buffer->held_memory : &file->buffer->write_memory) += bytes;
}

static inline uint64_t tick(struct buffer *buffer)
{
    return ++buffer->clock;
}

/* files.c */
struct buffer_file *file_find(struct buffer *buffer, const uint8_t *handle, size_t length);
/* Makes it if need be. The caller must hold it. */
struct buffer_file *file_get(struct buffer *buffer, const uint8_t *handle, uint8_t length);
void file_wake(struct buffer_file *file);
void file_hold(struct buffer_file *file);
void file_release(struct buffer_file *file);
void files_sweep(struct buffer *buffer);
void files_free(struct buffer *buffer);
/* Learns from the reply to a call that was sent at `since`, and corrects what it is too old for. */
void file_merge_attr(struct buffer_file *file, struct backend_attr *attr, uint64_t since);
/* The server's copy may have changed. */
void file_doubt_contents(struct buffer_file *file);
/* The size may be anything by now. */
void file_doubt_size(struct buffer_file *file);
struct buffer_opener *opener_new(struct buffer *buffer, const struct backend_op *op,
                                 const struct backend_handle *handle);
void opener_free(struct buffer_opener *opener);
/* An operation of the buffer's own on the opener's remote file. */
struct backend_op opener_op(const struct buffer_opener *opener, enum backend_op_kind kind,
                            void (*done)(struct backend_op *op));

/* writes.c */
void writes_init(struct buffer_file *file);
/* Copies the data, unless the write has to wait. */
bool writes_accept(struct buffer_opener *opener, uint64_t offset, const struct backend_op *op);
/* Whether all that was written before `moment` is stable or lost. If not, hurries it. */
bool writes_settle(struct buffer_file *file, uint64_t moment);
bool writes_overlap(const struct buffer_file *file, uint64_t offset, size_t size);
/* Where the data that is held here ends, or 0. */
uint64_t writes_end(const struct buffer_file *file);
/* Answers a read if all of its data is held here, or lies in the holes of a blank file. */
bool writes_answer_read(struct buffer_file *file, struct backend_op *op);
void writes_discard(struct buffer_file *file);

/* flush.c */
void writes_send(struct buffer_file *file);
/* Lets a SETATTR that waits for the data travel with it, if one call can do both. */
void writes_offer_ride(struct buffer_errand *errand);

/* tickets.c */
/* For a write or a commit that was sent at `sent`. True if it failed only for lack of a ticket. */
bool tickets_note_reply(struct buffer_file *file, int error, uint64_t sent);
void tickets_try_now(struct buffer_file *file, uint64_t now);
/* Whether the data is held, and the errand can go ahead without it. */
bool tickets_let_pass(const struct buffer_errand *errand);
/* The error with which an errand ends instead of waiting for the file's data, or 0. */
int tickets_refusal(const struct buffer_errand *errand, const struct buffer_file *file);

/* reads.c */
void reads_init(struct buffer_opener *opener);
/* True once the read is over, with `error` as its result. */
bool reads_advance(struct buffer_errand *errand, int *error);
void reads_release(struct buffer_errand *errand);
/* Says whether there is more to fetch once the window opens. */
bool reads_fetch_ahead(struct buffer_opener *opener);
void reads_stop(struct buffer_opener *opener);
/* What has been read ahead of any opener may be out of date. */
void reads_forget(struct buffer_file *file);

/*
 * Takes extents to stable storage: when each is sent, what travels with it, when a COMMIT is due,
 * and what is sent again after a restart of the server.
 */
#include "extent.h"

#include <stdlib.h>

#define COMMIT_THRESHOLD (16 * MIB)
/* Up to this many go out as stable writes side by side, which saves the COMMIT's round trip. */
#define STABLE_EXTENTS_MAX 8
/* Only a server that leaves a stable write unstable can lose the same data more than once. */
#define LOSSES_MAX 8
/* The smallest there is. Linux's client writes whole pages of a file that it has made. */
#define PAGE_BYTES 4096
#define SET_TIMES (SET_ATIME | SET_MTIME | SET_ATIME_NOW | SET_MTIME_NOW)

struct buffer_write_call {
    struct backend_op op;
    struct buffer_extent *extent;
    struct buffer_transfer transfer;
    uint64_t sent;
};

struct buffer_commit_call {
    struct backend_op op;
    struct buffer_opener *opener;
    uint64_t sent;
};

/* Writers may be waiting, so nothing is kept back to be joined with more. */
static bool is_short_of_memory(const struct buffer *buffer)
{
    return buffer->write_memory >= STREAM_MEMORY_MAX;
}

static void send_again(struct buffer_extent *extent, int error)
{
    if (++extent->losses > LOSSES_MAX) {
        extent_lose(extent, error ? error : -EIO);
        return;
    }
    extent->unstable = false;
    extent_set_unsent(extent, 0, extent->length);
}

static void acknowledge(struct buffer_extent *extent, const struct backend_op *op)
{
    if (!op->stable && extent->unstable && extent->verifier != op->write_verifier) {
        send_again(extent, 0);
        return;
    }
    if (!op->stable) {
        extent->unstable = true;
        extent->verifier = op->write_verifier;
    }
    extent_set_unsent(extent, extent->unsent_start + op->count, extent->unsent_end);
    if (unsent_of(extent) == 0 && !extent->unstable)
        extent_free(extent);
}

/* Whatever is written after the times would move them again. The SETATTR then goes by itself. */
static void drop_off_rider(struct buffer_extent *extent, const struct backend_op *op)
{
    struct buffer_errand *rider = extent->rider;

    extent->rider = NULL;
    if (!rider || op->error || !op->times_were_set || op->count != op->size || !op->stable ||
        op->attr.mode == 0)
        return;
    rider->times_are_set = true;
    rider->op->attr = op->attr;
}

static void write_done(struct backend_op *op)
{
    struct buffer_write_call *call = container_of(op, struct buffer_write_call, op);
    struct buffer_extent *extent = call->extent;
    struct buffer_file *file = extent->opener->file;
    struct buffer *buffer = file->buffer;
    int error = op->error ? op->error : op->count == 0 || op->count > op->size ? -EIO : 0;

    window_receive(&buffer->write_window, &call->transfer, error ? 0 : op->count,
                   loop_now(buffer->loop));
    buffer->written_behind += error ? 0 : op->count;
    extent->in_flight = false;
    extent->opener->calls_in_flight--;
    /* Writes run in any order, so this one counts as sent before any attributes that are known. */
    file_merge_attr(file, &op->attr, file->resized_at);
    file->attr_covers_writes = op->attr.mode != 0;
    drop_off_rider(extent, op);

    bool is_held = tickets_note_reply(file, error, call->sent);
    if (!error)
        acknowledge(extent, op);
    else if (!is_held)
        extent_lose(extent, error);
    free(op->data);
    free(call);
    file_wake(file);
}

static void send_extent(struct buffer_extent *extent, bool stable)
{
    struct buffer *buffer = extent->opener->file->buffer;
    struct buffer_write_call *call = xmalloc(sizeof(*call));

    call->extent = extent;
    call->sent = tick(buffer);
    call->op = opener_op(extent->opener, OP_WRITE, write_done);
    call->op.offset = extent->offset + extent->unsent_start;
    call->op.source = extent->data + extent->unsent_start;
    call->op.size = unsent_of(extent);
    call->op.flags = stable ? O_SYNC : 0;
    if (extent->rider) {
        call->op.set = extent->rider->op->set;
        call->op.new_attr = extent->rider->op->new_attr;
    }
    extent->opener->file->is_blank = false;
    extent->in_flight = true;
    extent->opener->calls_in_flight++;
    window_send(&buffer->write_window, &call->transfer, call->op.size, loop_now(buffer->loop));
    buffer->remote->submit(buffer->remote, &call->op);
}

/* After a failed COMMIT too the data is written again, which either saves it or names the cause. */
static void commit_done(struct backend_op *op)
{
    struct buffer_commit_call *call = container_of(op, struct buffer_commit_call, op);
    struct buffer_file *file = call->opener->file;

    bool is_held = tickets_note_reply(file, op->error, call->sent);

    file->committing = false;
    call->opener->calls_in_flight--;
    file_merge_attr(file, &op->attr, file->resized_at);
    list_for_each (extent, &file->extents, struct buffer_extent, link) {
        if (!extent->in_commit)
            continue;
        extent->in_commit = false;
        if (op->error == 0 && extent->verifier == op->write_verifier)
            extent_free(extent);
        else if (!is_held)
            send_again(extent, op->error);
    }
    free(op->data);
    free(call);
    file_wake(file);
}

static void commit_if_due(struct buffer_file *file)
{
    struct buffer *buffer = file->buffer;
    bool urgent_written = false, urgent_unwritten = false;
    struct buffer_opener *opener = NULL;
    size_t memory = 0;

    list_for_each (extent, &file->extents, struct buffer_extent, link) {
        if (unsent_of(extent) > 0) {
            urgent_unwritten |= is_urgent(extent);
            continue;
        }
        urgent_written |= is_urgent(extent);
        memory += extent->capacity + EXTENT_OVERHEAD;
        opener = extent->opener;
    }
    if (!opener || !((urgent_written && !urgent_unwritten) || memory >= COMMIT_THRESHOLD ||
                     is_short_of_memory(buffer)))
        return;
    list_for_each (extent, &file->extents, struct buffer_extent, link)
        extent->in_commit = unsent_of(extent) == 0;

    struct buffer_commit_call *call = xmalloc(sizeof(*call));
    call->opener = opener;
    call->sent = tick(buffer);
    call->op = opener_op(opener, OP_FSYNC, commit_done);
    file->committing = true;
    opener->calls_in_flight++;
    buffer->remote->submit(buffer->remote, &call->op);
}

static bool can_skip_commit(const struct buffer_file *file)
{
    unsigned count = 0;

    list_for_each (extent, &file->extents, struct buffer_extent, link)
        if (extent->unstable || ++count > STABLE_EXTENTS_MAX)
            return false;
    return !file->streaming;
}

static bool is_ripe(const struct buffer_file *file, const struct buffer_extent *extent)
{
    bool may_grow = end_of(extent) == file->last_write_end && extent->length < extent->limit;

    return is_urgent(extent) || extent->losses > 0 || is_short_of_memory(file->buffer) ||
           (file->streaming && !may_grow);
}

static bool is_unsent(const struct buffer_extent *extent)
{
    return unsent_of(extent) == extent->length && !extent->in_flight && !extent->unstable &&
           extent->losses == 0;
}

/*
 * An assembler writes a new file in scattered pieces, and reads it back as it goes. Gaps in the
 * pages that it has read are written as zeros. No other hole is: it may be another client's to
 * fill.
 */
static bool can_join(const struct buffer_file *file, const struct buffer_extent *extent,
                     const struct buffer_extent *next)
{
    uint64_t gap = next->offset - end_of(extent);

    return gap == 0 || (file->is_blank && !file->streaming && gap < PAGE_BYTES &&
                        next->offset <= file->read_back_end);
}

/* Joins what follows, up to `most` bytes in all. */
static void absorb_followers(struct buffer_file *file, struct buffer_extent *extent, size_t most)
{
    static const char zeros[PAGE_BYTES];
    struct buffer_extent *next = extent_at(file, extent->link.next);

    while (next && can_join(file, extent, next) && end_of(next) - extent->offset <= most &&
           next->opener == extent->opener && is_unsent(extent) && is_unsent(next) &&
           is_ripe(file, next)) {
        struct buffer_extent *after = extent_at(file, next->link.next);

        extent->begun_at = min_u64(extent->begun_at, next->begun_at);
        extent->limit = max_u64(extent->limit, most);
        extent_store(extent, extent->length, zeros, next->offset - end_of(extent));
        extent_store(extent, extent->length, next->data, next->length);
        extent_free(next);
        next = after;
    }
}

static void join_small_file(struct buffer_file *file)
{
    size_t most = min_u64(SMALL_FILE_MAX, file->buffer->remote->max_write);

    for (struct buffer_extent *extent = extent_at(file, file->extents.next); extent;
         extent = extent_at(file, extent->link.next))
        if (is_ripe(file, extent))
            absorb_followers(file, extent, most);
}

void writes_offer_ride(struct buffer_errand *errand)
{
    struct buffer_file *file = errand->file;
    struct buffer_extent *extent = extent_at(file, file->extents.next);
    const struct backend_op *op = errand->op;

    if (file->buffer->remote->sets_times_with_write && op->kind == OP_SETATTR &&
        !(op->set & ~SET_TIMES) && !file->streaming && extent->link.next == &file->extents &&
        is_unsent(extent) && !extent->rider &&
        credentials_equal(op->credentials, extent->opener->credentials))
        extent->rider = errand;
}

void writes_send(struct buffer_file *file)
{
    struct buffer *buffer = file->buffer;
    uint64_t now = loop_now(buffer->loop);

    if (timer_is_running(&file->ticket_pause))
        return;
    /* Only an attempt can show that there is a ticket again. */
    if (file->ticket_error)
        file->urgent_until = buffer->clock;
    if (!file->streaming)
        join_small_file(file);
    bool stable = can_skip_commit(file);

    /* Urgent ones first: a writer lower in the file must not keep them from their turn. */
    for (int urgent = 1; urgent >= 0 && file->unsent > 0; urgent--) {
        for (struct buffer_extent *extent = extent_at(file, file->extents.next); extent;
             extent = extent_at(file, extent->link.next)) {
            if (unsent_of(extent) == 0 || extent->in_flight || is_urgent(extent) != urgent ||
                !is_ripe(file, extent))
                continue;
            /* After an error the rest goes at once, so that a soft mount times out only twice. */
            if (file->streaming && extent->opener->error == 0 &&
                !window_is_open(&buffer->write_window, now))
                break;
            /* Extents that were cut while the window was smaller go out as one. */
            if (file->streaming)
                absorb_followers(file, extent,
                                 window_piece(&buffer->write_window, buffer->remote->max_write));
            send_extent(extent, stable || extent->losses > 0);
        }
    }
    if (!file->committing)
        commit_if_due(file);
}

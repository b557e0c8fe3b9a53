/*
 * Write-behind. Written bytes stay in an extent until the server has them on stable storage, or
 * has refused them and every opener has the error.
 *
 * A file's extents never overlap, and one that is in flight is never changed: a write that falls
 * on an extent changes it in place, or waits. So extents may be sent, and sent again, in any order.
 */
#include "briskfs/log.h"
#include "internal.h"

#include <stdlib.h>
#include <string.h>

#define MEMORY_MAX (64 * MIB)
/* The rest is kept for small files, so that they never wait behind a big one. */
#define STREAM_MEMORY_MAX (56 * MIB)
#define COMMIT_THRESHOLD (16 * MIB)
/* Charged to each extent, which bounds their number too. */
#define EXTENT_OVERHEAD (16 * KIB)
#define BACKLOG_MIN (2 * MIB)
#define SMALL_FILE_MAX (256 * KIB)
/* Up to this many go out as stable writes side by side, which saves the COMMIT's round trip. */
#define STABLE_EXTENTS_MAX 8
#define AGE_MAX SECOND
/* Only a server that leaves a stable write unstable can lose the same data more than once. */
#define LOSSES_MAX 8
/* The smallest there is. Linux's client writes whole pages of a file that it has made. */
#define PAGE_BYTES 4096
#define SET_TIMES (SET_ATIME | SET_MTIME | SET_ATIME_NOW | SET_MTIME_NOW)

struct buffer_extent {
    struct list link;
    struct buffer_opener *opener;
    uint64_t offset, begun_at;
    char *data;
    size_t length, capacity, limit;
    size_t unsent_start, unsent_end; /* within `data` */
    bool in_flight;
    bool unstable; /* some of it was acknowledged under `verifier`, and not committed */
    bool in_commit;
    unsigned losses; /* after one it goes as a stable write, which no restart can lose again */
    uint64_t verifier;
    struct buffer_errand *rider; /* a SETATTR that waits for this extent, and goes with its write */
};

struct buffer_write_call {
    struct backend_op op;
    struct buffer_extent *extent;
    struct buffer_transfer transfer;
};

struct buffer_commit_call {
    struct backend_op op;
    struct buffer_opener *opener;
};

static uint64_t end_of(const struct buffer_extent *extent)
{
    return extent->offset + extent->length;
}

static size_t unsent_of(const struct buffer_extent *extent)
{
    return extent->unsent_end - extent->unsent_start;
}

static bool is_urgent(const struct buffer_extent *extent)
{
    return extent->begun_at <= extent->opener->file->urgent_until;
}

static struct buffer_extent *extent_at(const struct buffer_file *file, struct list *link)
{
    return list_item_or_null(link, &file->extents, struct buffer_extent, link);
}

/* The first extent that ends after `offset`, or the list's head. Most writes are at the end. */
static struct list *seek(const struct buffer_file *file, uint64_t offset)
{
    struct list *link = file->extents.prev;

    while (link != &file->extents && end_of(extent_at(file, link)) > offset)
        link = link->prev;
    return link->next;
}

static void set_unsent(struct buffer_extent *extent, size_t start, size_t end)
{
    extent->opener->file->unsent += (end - start) - unsent_of(extent);
    extent->unsent_start = start;
    extent->unsent_end = end;
}

static void extent_free(struct buffer_extent *extent)
{
    struct buffer_file *file = extent->opener->file;

    set_unsent(extent, 0, 0);
    file->buffer->write_memory -= extent->capacity + EXTENT_OVERHEAD;
    file->changed_at = tick(file->buffer);
    list_remove(&extent->link);
    free(extent->data);
    free(extent);
    if (list_is_empty(&file->extents)) {
        file->streaming = false;
        loop_stop_timer(file->buffer->loop, &file->age);
    }
}

static void grow_old(struct loop_timer *timer)
{
    struct buffer_file *file = container_of(timer, struct buffer_file, age);

    file->urgent_until = file->buffer->clock;
    file_wake(file);
}

void writes_init(struct buffer_file *file)
{
    list_init(&file->extents);
    file->age.expired = grow_old;
}

static struct buffer_extent *extent_new(struct buffer_opener *opener, uint64_t offset,
                                        struct buffer_extent *before)
{
    struct buffer_file *file = opener->file;
    struct buffer *buffer = file->buffer;
    struct buffer_extent *extent = xzalloc(sizeof(*extent));
    size_t max_write = buffer->remote->max_write;

    extent->opener = opener;
    extent->offset = offset;
    extent->begun_at = tick(buffer);
    extent->limit = list_is_empty(&file->extents) && !file->streaming
                        ? min_u64(SMALL_FILE_MAX, max_write)
                        : window_piece(&buffer->write_window, max_write);
    list_insert_after(before ? &before->link : &file->extents, &extent->link);
    buffer->write_memory += EXTENT_OVERHEAD;
    if (!timer_is_running(&file->age))
        loop_start_timer(buffer->loop, &file->age, AGE_MAX);
    return extent;
}

/* Copies in as much as fits, at a place inside the extent or at its end. */
static size_t extent_store(struct buffer_extent *extent, size_t start, const char *source,
                           size_t size)
{
    size_t end = min_u64(start + size, start < extent->length ? extent->length : extent->limit);

    if (end > extent->capacity) {
        size_t capacity = min_u64(max_u64(end, 4 * extent->capacity), extent->limit);
        extent->data = xreallocarray(extent->data, capacity, 1);
        extent->opener->file->buffer->write_memory += capacity - extent->capacity;
        extent->capacity = capacity;
    }
    memcpy(extent->data + start, source, end - start);
    extent->length = max_u64(extent->length, end);
    extent->in_commit = false;
    if (unsent_of(extent) == 0)
        set_unsent(extent, start, end);
    else
        set_unsent(extent, min_u64(start, extent->unsent_start), max_u64(end, extent->unsent_end));
    return end - start;
}

/* An urgent extent is left alone, or a busy writer could keep a flush waiting for ever. */
static bool may_change(const struct buffer_extent *extent, const struct buffer_opener *opener)
{
    return extent->opener == opener && !extent->in_flight && !is_urgent(extent);
}

static bool has_room(struct buffer_file *file)
{
    struct buffer *buffer = file->buffer;

    if (file->unsent >= max_u64(2 * window_size(&buffer->write_window), BACKLOG_MIN))
        return false;
    return buffer->write_memory < (file->streaming ? STREAM_MEMORY_MAX : MEMORY_MAX);
}

/* Writers may be waiting, so nothing is kept back to be joined with more. */
static bool is_short_of_memory(const struct buffer *buffer)
{
    return buffer->write_memory >= STREAM_MEMORY_MAX;
}

static bool way_is_clear(struct buffer_opener *opener, struct list *first, uint64_t end)
{
    struct buffer_file *file = opener->file;
    bool clear = true;

    for (struct buffer_extent *extent = extent_at(file, first); extent && extent->offset < end;
         extent = extent_at(file, extent->link.next)) {
        clear = clear && may_change(extent, opener);
        if (extent->opener != opener)
            file->urgent_until = max_u64(file->urgent_until, extent->begun_at);
    }
    return clear;
}

bool writes_accept(struct buffer_opener *opener, uint64_t offset, const void *source, size_t size)
{
    struct buffer_file *file = opener->file;
    const uint64_t end = offset + size;

    if (!has_room(file) || !way_is_clear(opener, seek(file, offset), end))
        return false;
    file->streaming |= file->unsent + size > SMALL_FILE_MAX;
    for (uint64_t at = offset; at < end;) {
        struct list *next = seek(file, at);
        struct buffer_extent *extent = extent_at(file, next), *before = extent_at(file, next->prev);
        uint64_t stop = end;

        if (!extent || extent->offset > at) {
            stop = extent ? min_u64(end, extent->offset) : end;
            bool joins = before && end_of(before) == at && before->length < before->limit &&
                         !before->unstable && may_change(before, opener);
            extent = joins ? before : extent_new(opener, at, before);
        }
        at += extent_store(extent, at - extent->offset, (const char *)source + (at - offset),
                           stop - at);
    }
    file->size = max_u64(file->size, end);
    file->last_write_end = end;
    file->attr_covers_writes = false;
    opener->has_written = true;
    reads_forget(file);
    return true;
}

bool writes_settle(struct buffer_file *file, uint64_t moment)
{
    file->urgent_until = max_u64(file->urgent_until, moment);
    list_for_each (extent, &file->extents, struct buffer_extent, link)
        if (extent->begun_at <= moment)
            return false;
    return true;
}

/* Every opener hears of it: mapped pages are written through whichever file the kernel picks. */
static void lose(struct buffer_extent *extent, int error)
{
    struct buffer_file *file = extent->opener->file;

    if (extent->opener->error == 0)
        log_warning("a write to inode %llu failed: %s", (unsigned long long)file->attr.inode,
                    strerror(-error));
    list_for_each (opener, &file->openers, struct buffer_opener, link) {
        opener->error = error;
        opener->error_was_reported = false;
        opener->error_at = tick(file->buffer);
    }
    file->attr_covers_writes = false;
    extent_free(extent);
}

static void send_again(struct buffer_extent *extent, int error)
{
    if (++extent->losses > LOSSES_MAX) {
        lose(extent, error ? error : -EIO);
        return;
    }
    extent->unstable = false;
    set_unsent(extent, 0, extent->length);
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
    set_unsent(extent, extent->unsent_start + op->count, extent->unsent_end);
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
    if (error)
        lose(extent, error);
    else
        acknowledge(extent, op);
    free(op->data);
    free(call);
    file_wake(file);
}

static void send_extent(struct buffer_extent *extent, bool stable)
{
    struct buffer *buffer = extent->opener->file->buffer;
    struct buffer_write_call *call = xmalloc(sizeof(*call));

    call->extent = extent;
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

    file->committing = false;
    call->opener->calls_in_flight--;
    file_merge_attr(file, &op->attr, file->resized_at);
    list_for_each (extent, &file->extents, struct buffer_extent, link) {
        if (!extent->in_commit)
            continue;
        extent->in_commit = false;
        if (op->error == 0 && extent->verifier == op->write_verifier)
            extent_free(extent);
        else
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

bool writes_overlap(const struct buffer_file *file, uint64_t offset, size_t size)
{
    const struct buffer_extent *extent = extent_at(file, seek(file, offset));

    return extent && extent->offset < offset + size;
}

uint64_t writes_end(const struct buffer_file *file)
{
    const struct buffer_extent *last = extent_at(file, file->extents.prev);

    return last ? end_of(last) : 0;
}

bool writes_answer_read(struct buffer_file *file, struct backend_op *op)
{
    const uint64_t end =
        min_u64(op->offset + op->size, file->size_is_unsure ? UINT64_MAX : file->size);
    struct buffer_extent *first = extent_at(file, seek(file, op->offset));
    uint64_t at = op->offset;

    for (struct buffer_extent *extent = first; extent && extent->offset <= at && at < end;
         extent = extent_at(file, extent->link.next))
        at = end_of(extent);
    bool knows_holes = file->is_blank && !file->size_is_unsure;
    if ((at < end && !knows_holes) || end <= op->offset)
        return false;

    if (knows_holes && op->offset <= file->read_back_end)
        file->read_back_end = max_u64(file->read_back_end, op->offset + op->size);
    op->count = end - op->offset;
    op->data = xzalloc(op->count);
    for (struct buffer_extent *extent = first; extent && extent->offset < end;
         extent = extent_at(file, extent->link.next)) {
        at = max_u64(extent->offset, op->offset);
        memcpy((char *)op->data + (at - op->offset), extent->data + (at - extent->offset),
               min_u64(end, end_of(extent)) - at);
    }
    return true;
}

void writes_discard(struct buffer_file *file)
{
    list_for_each (extent, &file->extents, struct buffer_extent, link)
        lose(extent, -ESHUTDOWN);
}

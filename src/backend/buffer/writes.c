/*
 * Write-behind. Written bytes stay in an extent until the server has them on stable storage, or
 * has refused them and every opener has the error.
 *
 * A file's extents never overlap, and one that is in flight is never changed: a write that falls
 * on an extent changes it in place, or waits. So extents may be sent, and sent again, in any order.
 */
#include "briskfs/log.h"
#include "extent.h"

#include <stdlib.h>
#include <string.h>

#define MEMORY_MAX (64 * MIB)
#define BACKLOG_MIN (2 * MIB)
#define AGE_MAX SECOND

/* The first extent that ends after `offset`, or the list's head. Most writes are at the end. */
static struct list *seek(const struct buffer_file *file, uint64_t offset)
{
    struct list *link = file->extents.prev;

    while (link != &file->extents && end_of(extent_at(file, link)) > offset)
        link = link->prev;
    return link->next;
}

void extent_set_unsent(struct buffer_extent *extent, size_t start, size_t end)
{
    extent->opener->file->unsent += (end - start) - unsent_of(extent);
    extent->unsent_start = start;
    extent->unsent_end = end;
}

void extent_free(struct buffer_extent *extent)
{
    struct buffer_file *file = extent->opener->file;

    extent_set_unsent(extent, 0, 0);
    file_charge(file, -(ssize_t)(extent->capacity + EXTENT_OVERHEAD));
    file->changed_at = tick(file->buffer);
    list_remove(&extent->link);
    free(extent->data);
    free(extent);
    if (list_is_empty(&file->extents)) {
        file->streaming = false;
        file->ticket_error = 0;
        file->has_mapped_pages = false;
        loop_stop_timer(file->buffer->loop, &file->ticket_pause);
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
    file_charge(file, EXTENT_OVERHEAD);
    if (!timer_is_running(&file->age))
        loop_start_timer(buffer->loop, &file->age, AGE_MAX);
    return extent;
}

size_t extent_store(struct buffer_extent *extent, size_t start, const char *source, size_t size)
{
    size_t end = min_u64(start + size, start < extent->length ? extent->length : extent->limit);

    if (end > extent->capacity) {
        size_t capacity = min_u64(max_u64(end, 4 * extent->capacity), extent->limit);
        extent->data = xreallocarray(extent->data, capacity, 1);
        file_charge(extent->opener->file, (ssize_t)(capacity - extent->capacity));
        extent->capacity = capacity;
    }
    memcpy(extent->data + start, source, end - start);
    extent->length = max_u64(extent->length, end);
    extent->in_commit = false;
    if (unsent_of(extent) == 0)
        extent_set_unsent(extent, start, end);
    else
        extent_set_unsent(extent, min_u64(start, extent->unsent_start),
                          max_u64(end, extent->unsent_end));
    return end - start;
}

/*
 * An urgent extent is left alone, or a busy writer could keep a flush waiting for ever. No flush
 * waits for one that is held.
 */
static bool may_change(const struct buffer_extent *extent, const struct buffer_opener *opener)
{
    return extent->opener == opener && !extent->in_flight &&
           (!is_urgent(extent) || opener->file->ticket_error);
}

static bool has_room(struct buffer_file *file)
{
    struct buffer *buffer = file->buffer;

    if (file->ticket_error)
        return buffer->held_memory < MEMORY_MAX;
    if (file->unsent >= max_u64(2 * window_size(&buffer->write_window), BACKLOG_MIN))
        return false;
    return buffer->write_memory < (file->streaming ? STREAM_MEMORY_MAX : MEMORY_MAX);
}

static bool way_is_clear(struct buffer_opener *opener, struct list *first, uint64_t end,
                         bool is_mapped)
{
    struct buffer_file *file = opener->file;
    bool clear = true;

    for (struct buffer_extent *extent = extent_at(file, first); extent && extent->offset < end;
         extent = extent_at(file, extent->link.next)) {
        /* The kernel might as well have picked that opener, and cannot wait for a ticket. */
        bool is_shared = is_mapped && file->ticket_error;

        clear = clear && may_change(extent, is_shared ? extent->opener : opener);
        if (extent->opener != opener)
            file->urgent_until = max_u64(file->urgent_until, extent->begun_at);
    }
    return clear;
}

bool writes_accept(struct buffer_opener *opener, uint64_t offset, const struct backend_op *op)
{
    struct buffer_file *file = opener->file;
    const void *source = op->source;
    const size_t size = op->size;
    const bool is_mapped = write_is_of_mapped_page(op->flags);
    const uint64_t end = offset + size;

    if (!has_room(file) || !way_is_clear(opener, seek(file, offset), end, is_mapped))
        return false;
    file->has_mapped_pages |= is_mapped;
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
void extent_lose(struct buffer_extent *extent, int error)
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
        extent_lose(extent, -ESHUTDOWN);
}

/*
 * The buffer as a backend: which operations wait for a file's data, which it answers itself, and
 * the relaying of the rest, whose replies are corrected for the data that is still held here.
 */
#include "internal.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static void finish_op(struct buffer *buffer, struct backend_op *op, int error)
{
    op->error = error;
    list_append(&buffer->finished, &op->backend_link);
    loop_defer(buffer->loop, &buffer->pump);
}

static void errand_finish(struct buffer_errand *errand, int error)
{
    finish_op(errand->buffer, errand->op, error);
    list_remove(&errand->link);
    reads_release(errand);
    if (errand->file)
        file_release(errand->file);
    free(errand);
}

static struct buffer_opener *source_of(const struct backend_op *op)
{
    return (struct buffer_opener *)op->source_file;
}

static void merge_attr(struct buffer_errand *errand, const uint8_t *handle, size_t length,
                       struct backend_attr *attr)
{
    struct buffer_file *file =
        S_ISREG(attr->mode) ? file_find(errand->buffer, handle, length) : NULL;

    if (file)
        file_merge_attr(file, attr, errand->since);
}

static void merge_reply(struct buffer_errand *errand)
{
    struct backend_op *op = errand->op;
    const struct backend_object *subject = op->kind == OP_LINK ? &op->other : &op->target;

    /* A peek's attributes say which version its bytes are of, so they stay as they came. */
    if (op->kind == OP_READ)
        return;
    if (op->kind == OP_LOOKUP || op->kind == OP_CREATE || op->kind == OP_RENAME)
        merge_attr(errand, op->handle.bytes, op->handle.length, &op->attr);
    else
        merge_attr(errand, subject->handle, subject->handle_length, &op->attr);
    for (size_t i = 0; op->kind == OP_LIST && op->error == 0 && i < op->page.count; i++) {
        struct backend_page_entry *entry = &op->page.entries[i];
        merge_attr(errand, entry->handle, entry->handle_length, &entry->attr);
    }
}

static void note_range_change(struct buffer_errand *errand)
{
    struct buffer_file *file = errand->file;
    const struct backend_op *op = errand->op;

    file->range_changes--;
    file_doubt_contents(file);
    file_wake(file);
    if (op_was_declined(op))
        return;
    if (op->error) {
        file_doubt_size(file);
    } else if (op->kind == OP_SETATTR) {
        file->size = op->new_attr.size;
        file->size_is_unsure = false;
    } else {
        file->size = max_u64(file->size, op_size_reached(op));
    }
    file->attr_covers_writes = false;
    file->changed_at = file->resized_at = tick(errand->buffer);
    errand->since = tick(errand->buffer);
}

/* Whoever held the lock may have written. */
static void note_lock(struct buffer_errand *errand)
{
    file_doubt_contents(errand->file);
    if (errand->op->attr.mode == 0)
        file_doubt_size(errand->file);
}

static void note_open(struct buffer_errand *errand)
{
    struct backend_op *op = errand->op;
    struct backend_handle handle = op->handle;

    if (op->kind == OP_OPEN) {
        handle.length = op->target.handle_length;
        memcpy(handle.bytes, op->target.handle, handle.length);
    }
    struct buffer_opener *opener = opener_new(errand->buffer, &errand->relayed, &handle);
    op->file = (struct backend_file *)opener;
    file_doubt_contents(opener->file);
}

static void note_creation(struct buffer_opener *opener, const struct backend_attr *attr)
{
    opener->file->is_blank = attr->mode != 0 && attr->size == 0 && opener->file->users == 1;
}

static void relay_done(struct backend_op *relayed)
{
    struct buffer_errand *errand = container_of(relayed, struct buffer_errand, relayed);
    struct backend_op *op = errand->op;
    void (*done)(struct backend_op *) = op->done;
    struct backend_file *own_file = op->file, *own_source = op->source_file;

    *op = *relayed;
    op->done = done;
    op->file = own_file;
    op->source_file = own_source;
    if (op->kind == OP_COPY && op->error == 0 && op->count > op->size)
        op->error = -EIO;
    if (op_changes_range(op) && errand->file)
        note_range_change(errand);
    if ((op->kind == OP_OPEN || op->kind == OP_CREATE) && op->error == 0)
        note_open(errand);
    merge_reply(errand);
    if (op->kind == OP_CREATE && op->error == 0)
        note_creation((struct buffer_opener *)op->file, &op->attr);
    if (op->kind == OP_CLOSE) {
        /* Only lost data counts. The remote closes in any case, and sees its unlocks through. */
        op->error = errand->opener->error_was_reported ? 0 : errand->opener->error;
        opener_free(errand->opener);
    } else if (op->kind == OP_LOCK && op->error == 0 && op->lock.type != F_UNLCK) {
        note_lock(errand);
    }
    errand_finish(errand, op->error);
}

static void relay(struct buffer_errand *errand)
{
    struct buffer *buffer = errand->buffer;

    errand->relayed = *errand->op;
    errand->relayed.done = relay_done;
    errand->relayed.file = errand->opener ? errand->opener->remote_file : NULL;
    if (errand->op->kind == OP_COPY)
        errand->relayed.source_file = source_of(errand->op)->remote_file;
    if (op_changes_range(errand->op) && errand->file)
        errand->file->range_changes++;
    errand->since = tick(buffer);
    list_remove(&errand->link);
    list_append(&buffer->relays, &errand->link);
    buffer->remote->submit(buffer->remote, &errand->relayed);
}

static void report_attr(const struct buffer_file *file, struct backend_op *op)
{
    if (!file->attr_covers_writes || file->size_is_unsure)
        return;
    op->attr = file->attr;
    op->attr.size = file->size;
}

/* The server clears setuid bits as it writes. After an error, each write gets its own answer. */
static bool writes_through(const struct buffer_errand *errand)
{
    const struct backend_op *op = errand->op;

    return errand->buffer->config.sync_writes || errand->opener->error != 0 ||
           ((op->flags | errand->opener->flags) & (O_DSYNC | O_DIRECT)) ||
           ((op->target.mode | errand->file->attr.mode) & (S_ISUID | S_ISGID));
}

static void size_learnt(struct backend_op *op)
{
    struct buffer_errand *errand = container_of(op, struct buffer_errand, relayed);

    errand->asks_size = false;
    file_wake(errand->file);
    if (op->error || op->attr.mode == 0)
        errand_finish(errand, op->error ? op->error : -EIO);
    else
        file_merge_attr(errand->file, &op->attr, errand->since);
}

static void ask_size(struct buffer_errand *errand)
{
    struct buffer *buffer = errand->buffer;

    errand->asks_size = true;
    errand->since = tick(buffer);
    errand->relayed = opener_op(errand->opener, OP_GETATTR, size_learnt);
    buffer->remote->submit(buffer->remote, &errand->relayed);
}

/* False while the data has not been taken, so that later writes keep their order. */
static bool advance_write(struct buffer_errand *errand)
{
    struct buffer_file *file = errand->file;
    struct buffer_opener *opener = errand->opener;
    struct backend_op *op = errand->op;

    if (!errand->taken_on) {
        uint64_t offset = op->offset;

        if (file->range_changes > 0 || errand->asks_size)
            return false;
        /* It would fail with the data that is held, and yet be written in the end. */
        if (file->ticket_error && writes_through(errand) && !write_is_of_mapped_page(op->flags) &&
            !writes_settle(file, errand->since))
            return false;
        if ((op->flags & O_APPEND) && file->size_is_unsure) {
            ask_size(errand);
            return false;
        }
        /* With `nocto` the kernel may be the only one to know the size. */
        if (op->flags & O_APPEND)
            offset = file->attr.mode ? file->size : max_u64(file->size, offset);
        if (offset > INT64_MAX - op->size || op->size == 0) {
            errand_finish(errand, op->size == 0 ? 0 : -EFBIG);
            return true;
        }
        if (!writes_accept(opener, offset, op))
            return false;
        op->count = op->size;
        if (!writes_through(errand)) {
            errand_finish(errand, 0);
            return true;
        }
        errand->taken_on = true;
        errand->since = tick(errand->buffer);
    }
    if (writes_settle(file, errand->since)) {
        report_attr(file, op);
        errand_finish(errand, opener->error_at > errand->since ? opener->error : 0);
    }
    return true;
}

static void advance_read(struct buffer_errand *errand)
{
    int error;

    if (reads_advance(errand, &error))
        errand_finish(errand, error);
}

static bool may_write(const struct buffer_opener *opener)
{
    return (opener->flags & O_ACCMODE) != O_RDONLY || opener->has_written;
}

static bool is_past_data(const struct buffer_errand *errand)
{
    return writes_settle(errand->file, errand->since) || tickets_let_pass(errand);
}

/* A flush leaves the error in place: it may be the close of a copy that a child inherited. */
static void advance_flush(struct buffer_errand *errand)
{
    struct buffer_opener *opener = errand->opener;
    bool is_fsync = errand->op->kind == OP_FSYNC;

    if (!is_fsync && !may_write(opener)) {
        errand_finish(errand, 0);
        return;
    }
    if (!is_past_data(errand))
        return;
    int error = opener->error;
    opener->error_was_reported = true;
    if (is_fsync)
        opener->error = 0;
    if (opener->has_written)
        report_attr(errand->file, errand->op);
    opener->has_written = opener->has_written && !list_is_empty(&errand->file->extents);
    errand_finish(errand, error);
}

static void advance_close(struct buffer_errand *errand)
{
    struct buffer_opener *opener = errand->opener;

    reads_stop(opener);
    if (!may_write(opener))
        opener->error = 0;
    else if (!is_past_data(errand))
        return;
    if (opener->calls_in_flight == 0)
        relay(errand);
}

/* False while it waits. No later write is taken meanwhile, so all that is held came before it. */
static bool advance_range_change(struct buffer_errand *errand)
{
    const struct backend_op *op = errand->op;

    if (!writes_settle(errand->file, errand->buffer->clock) || errand->file->range_changes > 0 ||
        (op->kind == OP_COPY && !writes_settle(source_of(op)->file, errand->since)))
        return false;
    relay(errand);
    return true;
}

static void advance_behind_data(struct buffer_errand *errand)
{
    if (errand->times_are_set)
        errand_finish(errand, 0);
    else if (is_past_data(errand))
        relay(errand);
    else
        writes_offer_ride(errand);
}

static int refusal_of(const struct buffer_errand *errand)
{
    int error = tickets_refusal(errand, errand->file);

    return !error && errand->op->kind == OP_COPY
               ? tickets_refusal(errand, source_of(errand->op)->file)
               : error;
}

static void advance_errands(struct buffer_file *file)
{
    bool writes_blocked = false;

    list_for_each (errand, &file->errands, struct buffer_errand, link) {
        int refusal = refusal_of(errand);

        if (refusal) {
            errand_finish(errand, refusal);
            continue;
        }
        switch (errand->op->kind) {
        case OP_READ:
            advance_read(errand);
            break;
        case OP_WRITE:
            if (errand->taken_on || !writes_blocked)
                writes_blocked |= !advance_write(errand);
            break;
        case OP_FLUSH:
        case OP_FSYNC:
            advance_flush(errand);
            break;
        case OP_CLOSE:
            advance_close(errand);
            break;
        default:
            if (op_changes_range(errand->op))
                writes_blocked = writes_blocked || !advance_range_change(errand);
            else
                advance_behind_data(errand);
        }
    }
}

static void complete_finished(struct buffer *buffer)
{
    for (struct list *link; (link = list_pop(&buffer->finished));) {
        struct backend_op *op = container_of(link, struct backend_op, backend_link);
        op->done(op);
    }
}

static void pump(struct loop_task *task)
{
    struct buffer *buffer = container_of(task, struct buffer, pump);
    struct list served;

    list_init(&served);
    list_for_each (file, &buffer->busy_files, struct buffer_file, busy_link) {
        uint64_t in_flight = buffer->write_window.in_flight + buffer->read_window.in_flight;
        bool wants_window = false;

        advance_errands(file);
        writes_send(file);
        list_for_each (opener, &file->openers, struct buffer_opener, link)
            wants_window |= reads_fetch_ahead(opener);
        if (!wants_window && list_is_empty(&file->errands) && list_is_empty(&file->extents)) {
            list_remove(&file->busy_link);
        } else if (in_flight != buffer->write_window.in_flight + buffer->read_window.in_flight) {
            /* It has had its turn at the windows. */
            list_remove(&file->busy_link);
            list_append(&served, &file->busy_link);
        }
    }
    list_splice(&buffer->busy_files, &served);
    files_sweep(buffer);
    complete_finished(buffer);
}

/* The file whose data must be stable before the operation goes out. */
static struct buffer_file *file_to_settle(struct buffer *buffer, const struct backend_op *op)
{
    /* An open may be on its way, whose reply will have the size from before. */
    if (op->kind == OP_SETATTR && op_changes_range(op))
        return file_get(buffer, op->target.handle, op->target.handle_length);
    switch (op->kind) {
    case OP_SETATTR:
    case OP_SETXATTR:
    case OP_REMOVEXATTR:
        return file_find(buffer, op->target.handle, op->target.handle_length);
    /* A new name publishes the file, and other clients must find it whole. */
    case OP_LINK:
        return file_find(buffer, op->other.handle, op->other.handle_length);
    case OP_RENAME:
        return file_find(buffer, op->expected.handle, op->expected.handle_length);
    case OP_READ:
    case OP_WRITE:
    case OP_FLUSH:
    case OP_FSYNC:
    case OP_CLOSE:
    case OP_LOCK:
    case OP_ALLOCATE:
    case OP_SEEK:
    case OP_COPY:
        return op->file ? ((struct buffer_opener *)op->file)->file : NULL;
    default:
        return NULL;
    }
}

static void submit(struct backend *backend, struct backend_op *op)
{
    struct buffer *buffer = container_of(backend, struct buffer, backend);

    if (buffer->closing) {
        finish_op(buffer, op, -ESHUTDOWN);
        return;
    }
    if ((op->kind == OP_UNLINK || op->kind == OP_RMDIR) && !op->file) {
        buffer->remote->submit(buffer->remote, op);
        return;
    }
    struct buffer_errand *errand = xzalloc(sizeof(*errand));
    errand->buffer = buffer;
    errand->op = op;
    errand->opener = (struct buffer_opener *)op->file;
    errand->file = file_to_settle(buffer, op);
    if (!errand->file) {
        relay(errand);
        return;
    }
    errand->since = tick(buffer);
    /* The source may have its turn before the destination. */
    if (op->kind == OP_COPY) {
        writes_settle(source_of(op)->file, errand->since);
        tickets_try_now(source_of(op)->file, errand->since);
    }
    tickets_try_now(errand->file, errand->since);
    file_hold(errand->file);
    list_append(&errand->file->errands, &errand->link);
    file_wake(errand->file);
}

static void status(struct backend *backend, struct backend_status *status)
{
    const struct buffer *buffer = container_of(backend, struct buffer, backend);

    buffer->remote->status(buffer->remote, status);
    status->written_behind = buffer->written_behind;
}

static bool knows(struct backend *backend, uid_t uid)
{
    const struct buffer *buffer = container_of(backend, struct buffer, backend);

    return !buffer->closing && backend_knows(buffer->remote, uid);
}

static void destroy(struct backend *backend)
{
    struct buffer *buffer = container_of(backend, struct buffer, backend);

    buffer->closing = true;
    buffer->remote->destroy(buffer->remote);
    list_for_each (file, &buffer->busy_files, struct buffer_file, busy_link)
        list_for_each (errand, &file->errands, struct buffer_errand, link)
            errand_finish(errand, -ESHUTDOWN);
    complete_finished(buffer);
    files_free(buffer);
    list_remove(&buffer->pump.link);
    free(buffer);
}

struct backend *buffer_backend_new(struct loop *loop, struct backend *remote,
                                   const struct buffer_config *config)
{
    struct buffer *buffer = xzalloc(sizeof(*buffer));

    buffer->backend = *remote;
    buffer->backend.submit = submit;
    buffer->backend.status = status;
    buffer->backend.destroy = destroy;
    buffer->backend.file_descriptor = NULL;
    buffer->backend.knows = remote->knows ? knows : NULL;
    buffer->remote = remote;
    buffer->loop = loop;
    buffer->config = *config;
    buffer->pump.run = pump;
    list_init(&buffer->busy_files);
    list_init(&buffer->retired_files);
    list_init(&buffer->relays);
    list_init(&buffer->finished);
    return &buffer->backend;
}

void buffer_reconfigure(struct backend *backend, const struct buffer_config *config)
{
    container_of(backend, struct buffer, backend)->config = *config;
}

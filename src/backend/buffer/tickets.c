/*
 * Data that cannot be sent because its writer has no valid ticket. It is never given up: the file
 * is held, and tried again every second and whenever somebody asks for something of it. Meanwhile
 * those who would wait for the data get the error, and the data takes no memory from other files.
 */
#include "extent.h"

#define RETRY_INTERVAL SECOND

static void set_ticket_error(struct buffer_file *file, int error)
{
    ssize_t memory = (ssize_t)file->memory;

    file_charge(file, -memory);
    file->ticket_error = error;
    file_charge(file, memory);
}

static void try_again(struct loop_timer *timer)
{
    file_wake(container_of(timer, struct buffer_file, ticket_pause));
}

bool tickets_note_reply(struct buffer_file *file, int error, uint64_t sent)
{
    if (error_is_about_ticket(error)) {
        set_ticket_error(file, error);
        file->refused_at = max_u64(file->refused_at, sent);
        file->ticket_pause.expired = try_again;
        if (sent > file->wanted_at)
            loop_start_timer(file->buffer->loop, &file->ticket_pause, RETRY_INTERVAL);
        return true;
    }
    if (sent > file->refused_at)
        set_ticket_error(file, 0);
    return false;
}

void tickets_try_now(struct buffer_file *file, uint64_t now)
{
    file->wanted_at = now;
    loop_stop_timer(file->buffer->loop, &file->ticket_pause);
}

static bool may_be_refused(const struct buffer_errand *errand)
{
    const struct backend_op *op = errand->op;

    if (op->kind == OP_READ)
        return !errand->taken_on && writes_overlap(errand->file, op->offset, op->size);
    if (op->kind == OP_WRITE)
        return !errand->asks_size && (errand->taken_on || !write_is_of_mapped_page(op->flags));
    return true;
}

/* An older refusal says nothing: there may have been a kinit since. */
static bool was_refused_since(const struct buffer_errand *errand, const struct buffer_file *file)
{
    return file->ticket_error && file->refused_at > errand->since;
}

bool tickets_let_pass(const struct buffer_errand *errand)
{
    const struct buffer_file *file = errand->file;

    if (!was_refused_since(errand, file))
        return false;
    if (errand->op->is_for_stand_in)
        return true;
    if ((errand->op->kind != OP_FLUSH && !op_lets_go(errand->op)) || file->has_mapped_pages)
        return false;
    list_for_each (extent, &file->extents, struct buffer_extent, link)
        if (extent->opener->credentials->uid == errand->opener->credentials->uid)
            return false;
    return true;
}

int tickets_refusal(const struct buffer_errand *errand, const struct buffer_file *file)
{
    if (!was_refused_since(errand, file) || tickets_let_pass(errand))
        return 0;
    list_for_each (extent, &file->extents, struct buffer_extent, link)
        if (extent->rider == errand)
            return 0;
    return may_be_refused(errand) ? file->ticket_error : 0;
}

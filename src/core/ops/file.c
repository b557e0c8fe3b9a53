/*
 * Reads, writes and closes, which the backend buffers if it must. They own nothing, and all run
 * with the opener's credentials. A write never overtakes a change to a range, or its user's early
 * changes.
 */
#include "file.h"

#include "cache/attr.h"
#include "cache/contents.h"
#include "cache/freshness.h"
#include "calls/ledger.h"
#include "ops/steps.h"
#include "predict/reader.h"

#include <fcntl.h>

int file_wait_for_range_changes(struct core_job *job, struct core_node *node)
{
    if (node_is_dir(node) || !node->use || node->use->range_changes == 0)
        return 0;
    return job_park(job, &node->use->waiters);
}

struct core_call *file_new_call(struct core_job *job, enum backend_op_kind kind)
{
    struct core_open_file *file = job->file;
    struct core_call *call = call_new(job->core, kind, file->node, NULL, file->credentials);

    call_set_file(call, file);
    call->op.offset = job->request->offset;
    call->op.size = job->request->size;
    call->op.source = job->request->source;
    call->op.flags = job->request->flags;
    return call;
}

bool file_has_contents(struct core *core, const struct core_open_file *file)
{
    return file->opened_at &&
           contents_may_serve(core, file->node, file->credentials, file->opened_at);
}

/* The kernel keeps what it is given, so they are dropped with their last byte. */
static int read_contents(struct core_job *job, const struct core_contents *contents)
{
    struct core_request *request = job->request;
    struct core_node *node = job->file->node;

    request->count = min_u64(request->size, contents->size - request->offset);
    request->data =
        memcpy(xmalloc(request->count), contents->bytes + request->offset, request->count);
    if (contents->asked < job->file->opened_at)
        node->has_young_pages |= !node_was_still(job->core, &node->attr, contents->asked);
    if (request->offset + request->count == contents->size)
        contents_drop(job->core, node);
    return 0;
}

int step_read(struct core_job *job)
{
    struct backend_op *op = job_result(job, OP_READ);
    struct core_open_file *file = job->file;

    if (op) {
        job->request->data = op->data;
        job->request->count = op->count;
        op->data = NULL;
        return op->error;
    }
    file->known_as->use->is_read_since_write = true;
    /* A read shows that the kernel has finished the open, and so has dropped the old pages. */
    if (file->node->use->page_dropper == file)
        file->node->flags |= NODE_PAGES_CURRENT;
    if (file->reader)
        reader_reads(job->core, process_find(job->core, file->reader), file->node);
    file->reader = 0;
    if (!(job->request->flags & O_DIRECT) && file_has_contents(job->core, file)) {
        const struct core_contents *contents = node_contents(file->node);

        if (!contents->bytes)
            return job_park(job, &file->node->use->waiters);
        if (job->request->offset < contents->size)
            return read_contents(job, contents);
    }
    return job_send(job, file_new_call(job, OP_READ), ASKED_FOR);
}

void file_note_write(struct core_call *call, uint64_t end)
{
    struct core_file_use *use = call->file->known_as->use;

    /* The mtime is provisional until the backend has the data. */
    call->target->flags |= NODE_CONTENT_UNSURE;
    call->file->written_at = core_tick(call->core);
    node_doubt_pages(call->target);
    if (use->is_read_since_write)
        use->crossed_at = call->file->written_at;
    use->is_read_since_write = false;
    use->own_size = max_u64(use->own_size, end);
    /* The kernel would keep set-id bits that the backend has cleared. */
    if (call->op.target.mode & (S_ISUID | S_ISGID))
        call->core->host->expire_attr(call->core->host, call->file->known_as->id);
    /* Written as another node's successor, so the kernel's inode for this one has not seen it. */
    if (call->file->known_as != call->target && call->target->lookups > 0)
        call->core->host->expire_attr(call->core->host, call->target->id);
}

static void written(struct core_call *call)
{
    file_note_write(call, call->op.error ? 0 : call->job->request->offset + call->op.count);
    waiters_wake(call->core, &call->target->use->waiters);
}

int step_write(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_WRITE);

    if (op) {
        job->request->count = op->count;
        return op->error;
    }
    if (job_wait_for_user(job) == WAIT || file_wait_for_range_changes(job, job->file->node) == WAIT)
        return WAIT;
    struct core_call *call = file_new_call(job, OP_WRITE);
    call->done = written;
    return job_send(job, call, ASKED_FOR);
}

static int send_flush(struct core_job *job, enum backend_op_kind kind)
{
    struct core_call *call = file_new_call(job, kind);

    call->done = open_file_flushed;
    return job_send(job, call, ASKED_FOR);
}

int step_flush(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_FLUSH);

    /* Its locks must go even if the process is killed meanwhile. */
    job->committed = true;
    if (job->phase++ == 0 && (job->file->flags & O_ACCMODE) != O_RDONLY)
        return send_flush(job, OP_FLUSH);
    if (op)
        job->error = op->error;
    if (lock_release_owner(job) == WAIT)
        return WAIT;
    if (job->error != 0 && job->abandoned && !error_is_about_ticket(job->error))
        open_file_report_loss(job->core, job->file, job->error);
    return job->error;
}

int step_fsync(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_FSYNC);

    if (!op)
        return send_flush(job, OP_FSYNC);
    return op->error ? op->error : ledger_loss_at(job->core, job->request, job->file->node);
}

int step_release(struct core_job *job)
{
    struct core_open_file *file = job->file;

    /* Closing it is an unlock. */
    if (file->has_locked && !file->is_leaving) {
        file->is_leaving = true;
        file->node->use->lockers_leaving++;
    }
    if (file->has_locked && (job_wait_for_user(job) == WAIT || job_wait_for_creations(job) == WAIT))
        return WAIT;
    open_file_release(job->core, file);
    return 0;
}

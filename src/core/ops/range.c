/*
 * fallocate, SEEK_DATA, SEEK_HOLE and copy_file_range. They own nothing. Each comes after every
 * change to its files' data that was sent before it, and what a backend lacks costs no call.
 */
#include "cache/freshness.h"
#include "ops/file.h"
#include "ops/steps.h"

#include <fcntl.h>
#include <unistd.h>

/* Gives 0 or WAIT. The kernel does not wait for a write whose caller was killed. */
static int wait_for_data(struct core_job *job, struct core_node *node)
{
    list_for_each (call, &job->core->calls, struct core_call, all_link) {
        if (call->sent > job->began)
            break;
        if (call->op.kind == OP_WRITE && call->target == node)
            return job_park(job, &node->use->waiters);
    }
    return file_wait_for_range_changes(job, node);
}

static void range_changed(struct core_call *call)
{
    if (!op_was_declined(&call->op))
        file_note_write(call, call->op.error ? 0 : op_size_reached(&call->op));
}

static int send_change(struct core_job *job, enum backend_op_kind kind)
{
    struct core_open_file *source = job->request->source_file;

    if (job_wait_for_user(job) == WAIT || wait_for_data(job, job->file->node) == WAIT ||
        (source && wait_for_data(job, source->node) == WAIT))
        return WAIT;

    struct core_call *call = file_new_call(job, kind);
    if (source)
        call_set_source_file(call, source);
    call->op.source_offset = job->request->source_offset;
    call->done = range_changed;
    job->committed = true;
    return job_send(job, call, ASKED_FOR);
}

/* The kernel drops the range's pages only when it hears of success. A failure may be partial. */
static int finish_change(struct core_job *job, const struct backend_op *op)
{
    if ((op->error != 0 || job->abandoned) && !op_was_declined(op) && !job->dropped_data)
        return job_drop_data(job, job->node);
    job->request->count = op->count;
    return op->error;
}

int step_allocate(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_ALLOCATE);

    if (op)
        return finish_change(job, op);
    return job->core->backend->can_allocate ? send_change(job, OP_ALLOCATE) : -EOPNOTSUPP;
}

int step_copy(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_COPY);
    const struct core_open_file *file = job->file;

    if (op)
        return finish_change(job, op);
    /* A copy runs as one user, and on a local source it syncs nothing. Writes do both right. */
    if (!job->core->backend->can_copy ||
        !credentials_equal(file->credentials, job->request->source_file->credentials) ||
        (file->flags & O_DSYNC) || job->core->config.sync_writes)
        return -EOPNOTSUPP;
    /* A write of what is here already is as quick, and can take the copy's times along. */
    if (file_has_contents(job->core, job->request->source_file))
        return -EOPNOTSUPP;
    return send_change(job, OP_COPY);
}

/* All is data, with a hole at the end. */
static int seek_by_size(struct core_job *job)
{
    struct core_request *request = job->request;
    const struct backend_op *op = job_result(job, OP_GETATTR);
    const struct core_node *node = job->file->node;

    if (op && (op->error != 0 || op->attr.mode == 0))
        return op->error ? op->error : -EIO;
    if (!op && node_attr_lifetime(job->core, node, core_tick(job->core)) == 0)
        return job_send(job, file_new_call(job, OP_GETATTR), "to learn where the file ends");

    uint64_t size = min_u64(op ? op->attr.size : node->attr.size, INT64_MAX);
    request->found_offset = request->flags == SEEK_DATA ? request->offset : size;
    return request->offset < size ? 0 : -ENXIO;
}

static bool may_be_mapped_to_write(const struct core_node *node)
{
    list_for_each (file, &node->use->files, struct core_open_file, node_link)
        if ((file->flags & O_ACCMODE) == O_RDWR && !file->passes_writes_through)
            return true;
    return false;
}

int step_seek(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_SEEK);

    if (job->request->offset > INT64_MAX)
        return -ENXIO;
    if (op && op->error != -EOPNOTSUPP) {
        job->request->found_offset = op->found_offset;
        return op->error;
    }
    if (job->call || !job->core->backend->can_seek)
        return seek_by_size(job);
    /* The kernel asks without writing out a mapping's pages, which would be taken for a hole. */
    if (!job->dropped_data && may_be_mapped_to_write(job->file->node))
        return job_drop_data(job, job->node);
    if (wait_for_data(job, job->file->node) == WAIT)
        return WAIT;
    return job_send(job, file_new_call(job, OP_SEEK), ASKED_FOR);
}

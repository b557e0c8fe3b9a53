/*
 * Paces a big writer. Left alone, the kernel gathers gigabytes and then fills the disk's queue
 * with them, and every journal write waits behind that. Here a run of sequential writes goes out
 * a step at a time while the writer carries on, and the writer waits only when it is far ahead.
 */
#include "internal.h"

#define STEP ((uint64_t)4 * 1024 * 1024)
/* Files smaller than this are left to the kernel: many are deleted before it writes them. */
#define HEAD_START (4 * STEP)
#define BACKLOG_MAX (64 * STEP)

static struct local_file *file_of(struct local_job *job)
{
    return container_of(job, struct local_file, write_out.job);
}

/* Starts a step before it waits for the one before, so that the disk is never idle. */
static void write_step(struct local_job *job, struct local_worker *worker)
{
    struct local_file *file = file_of(job);
    off_t offset = (off_t)file->write_out.job_offset;

    (void)worker;
    int error = result_of(sync_file_range(file->fd, offset, STEP, SYNC_FILE_RANGE_WRITE));
    if (error == 0 && offset >= (off_t)STEP)
        error = result_of(
            sync_file_range(file->fd, offset - (off_t)STEP, STEP, SYNC_FILE_RANGE_WAIT_BEFORE));
    file->write_out.job_error = error == -EIO || error == -ENOSPC || error == -EDQUOT ? error : 0;
}

static void start_step(struct local_file *file)
{
    struct local_write_out *run = &file->write_out;

    if (run->running || run->end - run->start < HEAD_START)
        return;
    run->running = true;
    run->job_offset = run->start;
    run->start += STEP;
    pool_submit(file->local->lanes[LANE_BULK_DATA], &run->job);
}

static void finish_step(struct local_job *job)
{
    struct local_file *file = file_of(job);
    struct local_write_out *run = &file->write_out;
    struct list held;

    run->running = false;
    if (run->error == 0)
        run->error = run->job_error;
    run->job_error = 0;
    if (job->cancelled)
        run->start = run->end;
    list_init(&held);
    list_splice(&held, &run->held_calls);
    start_step(file);
    for (struct list *link; (link = list_pop(&held));)
        call_dispatch(container_of(link, struct local_call, job.link));
}

void write_out_init(struct local_file *file)
{
    file->write_out.job = (struct local_job){.run = write_step, .finish = finish_step};
    list_init(&file->write_out.held_calls);
}

void write_out_note(struct local_file *file, uint64_t offset, size_t count)
{
    struct local_write_out *run = &file->write_out;

    /* A network file system paces itself. */
    if (file->volume.is_remote)
        return;
    if (offset + STEP < run->end || offset > run->end + STEP)
        run->start = run->end = offset;
    run->end = max_u64(run->end, offset + count);
    start_step(file);
}

bool write_out_holds(struct local_call *call)
{
    struct local_write_out *run = &local_file_of(&call->op)->write_out;
    enum backend_op_kind kind = call->op.kind;
    /* These report the error that a running step may take, and one of them ends the file. */
    bool takes_over = kind == OP_FSYNC || kind == OP_CLOSE;
    bool writes = kind == OP_WRITE || kind == OP_COPY;

    if (takes_over)
        run->start = run->end;
    if (!run->running || !(takes_over || (writes && run->end - run->start > BACKLOG_MAX)))
        return false;
    list_append(&run->held_calls, &call->job.link);
    return true;
}

/*
 * FSYNCDIR and briskctl's sync. They own nothing. Each returns only when every change and every
 * write below its directory that was answered before it began has reached the backend or failed. It
 * then reports those failures to their user, or to root.
 */
#include "cache/path.h"
#include "calls/ledger.h"
#include "calls/new_tree.h"
#include "ops/steps.h"

/* Somebody else's sync must not keep a failure from the writer's. */
static bool hears_of(const struct core_job *job, const struct core_open_file *file)
{
    return ledger_may_see(job->request->uid, file->credentials->uid);
}

static void report_unwritten(struct core_job *job, const struct core_open_file *file, int error)
{
    struct core_request *request = job->request;

    job->error = job->error ? job->error : error;
    if (request->kind != REQUEST_SYNC || job->abandoned)
        return;

    AUTO_FREE char *path = node_path(job->core, file->node, NULL, true);
    struct core_late_failure failure = {.action = "write",
                                        .path = path,
                                        .error = error,
                                        .uid = file->credentials->uid,
                                        .wall_clock = loop_wall_clock(job->core->loop),
                                        .reported = true};
    request->requester->report_failure(request, &failure);
}

static void flushed(struct core_call *call)
{
    if (call->op.error != 0 && !hears_of(call->job, call->file))
        return;
    open_file_flushed(call);
    if (call->op.error != 0)
        report_unwritten(call->job, call->file, call->op.error);
}

static bool is_unwritten(const struct core_open_file *file, const struct core_node *top)
{
    return file->written_at > file->flushed_at && node_is_at_or_below(file->node, top);
}

static void start_flushes(struct core_job *job, const struct core_node *top)
{
    list_for_each (file, &job->core->open_files, struct core_open_file, all_link) {
        if (!is_unwritten(file, top))
            continue;
        open_file_close_again(file);
        if (file->references == 0)
            continue;
        struct core_call *call = call_new(job->core, OP_FLUSH, file->node, NULL, file->credentials);
        call_set_file(call, file);
        call->done = flushed;
        job_send_aside(job, call, "a file below has unwritten data");
    }
}

/* Gives 0 or WAIT. A file that is being closed may hold the last pages of a mapping. */
static int write_out(struct core_job *job, const struct core_node *top)
{
    if (job->rounds++ == 0) {
        new_trees_end_at(job->core, top);
        start_flushes(job, top);
    }
    if (job->pending > 0)
        return WAIT;
    list_for_each (file, &job->core->open_files, struct core_open_file, all_link) {
        if (file->references == 0 && file->written_at < job->began &&
            file->refused_at < job->began && is_unwritten(file, top)) {
            open_file_close_again(file);
            return job_park(job, &file->node->use->waiters);
        }
    }
    return 0;
}

static void report_closes_put_off(struct core_job *job, const struct core_node *top)
{
    list_for_each (file, &job->core->open_files, struct core_open_file, all_link)
        if (file->refused_at > job->began && hears_of(job, file) && is_unwritten(file, top))
            report_unwritten(job, file, -EKEYEXPIRED);
}

static int wait_below(struct core_job *job, const struct core_node *top)
{
    /* A directory in a new tree depends on those above it, and may share files with any other. */
    const struct core_barrier barrier = {.before = job->began,
                                         .top = new_tree_top_or(top),
                                         .kinds = CHANGE_REMOVAL | CHANGE_CREATION};

    if (write_out(job, top) == WAIT || job_wait_at(job, &barrier) == WAIT)
        return WAIT;
    report_closes_put_off(job, top);
    return 0;
}

int step_fsyncdir(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_SYNCDIR);

    if (!op) {
        if (wait_below(job, job->node) == WAIT)
            return WAIT;
        if (!(job->node->flags & NODE_GONE))
            return job_send(job, job_new_call(job, OP_SYNCDIR, job->node, NULL), ASKED_FOR);
    }
    int error = ledger_report(job->core, job->request, job->node);
    error = error ? error : ledger_loss_at(job->core, job->request, job->node);
    return error ? error : job->error ? job->error : op ? op->error : 0;
}

int step_sync(struct core_job *job)
{
    bool is_whole;
    struct core_node *node = resolve_cached(job->core, job->request->text, &is_whole);

    /* A name that is not cached, or not a directory, may be what is being removed. */
    if (wait_below(job, node_is_dir(node) ? node : node->parent) == WAIT)
        return WAIT;
    int error = ledger_report(job->core, job->request, is_whole ? node : NULL);
    error = error ? error : ledger_loss_at(job->core, job->request, node);
    return error ? error : job->error;
}

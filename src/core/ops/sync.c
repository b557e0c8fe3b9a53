/*
 * FSYNCDIR and briskctl's sync. They own nothing. Each returns only when every change and every
 * write below its directory that was answered before it began has reached the backend or failed. It
 * then reports those failures to their user, or to root.
 */
#include "cache/path.h"
#include "calls/ledger.h"
#include "ops/steps.h"

static bool hears_of(const struct core_job *job, const struct backend_credentials *writer)
{
    return job->request->uid == 0 || job->request->uid == writer->uid;
}

static void flushed(struct core_call *call)
{
    struct core_job *job = call->job;
    struct core_request *request = job->request;
    int error = call->op.error;

    /* Somebody else's sync must not keep a failure from the writer's. */
    if (error != 0 && !hears_of(job, call->op.credentials))
        return;
    if (call->file)
        open_file_flushed(call);
    if (error == 0)
        return;
    job->error = job->error ? job->error : error;
    if (request->kind != REQUEST_SYNC || job->abandoned)
        return;

    AUTO_FREE char *path = node_path(job->core, call->target, NULL, true);
    struct core_late_failure failure = {.action = "write",
                                        .path = path,
                                        .error = error,
                                        .uid = call->op.credentials->uid,
                                        .wall_clock = loop_wall_clock(job->core->loop),
                                        .reported = true};
    request->requester->report_failure(request, &failure);
}

/* Gives 0 or WAIT. A file that is being closed may hold the last pages of a mapping. */
static int write_out(struct core_job *job, const struct core_node *top)
{
    struct core *core = job->core;
    bool is_first_round = job->rounds++ == 0;

    list_for_each (file, &core->open_files, struct core_open_file, all_link) {
        if (file->written_at <= file->flushed_at || !node_is_at_or_below(file->node, top))
            continue;

        bool is_closing = file->references == 0;
        /* Its close waits for kinit, which may never come. */
        bool is_held = is_closing && !backend_knows(core->backend, file->credentials->uid);

        if (is_closing && file->written_at < job->began && !is_first_round) {
            if (!is_held)
                return job_park(job, &file->node->use->waiters);
            if (!job->error && hears_of(job, file->credentials))
                job->error = -EKEYEXPIRED;
        }
        if (!is_first_round || (is_closing && !is_held))
            continue;
        struct core_call *call = call_new(core, is_held ? OP_AUTHENTICATE : OP_FLUSH, file->node,
                                          NULL, file->credentials);
        call_set_file(call, is_held ? NULL : file);
        call->done = flushed;
        job_send_aside(job, call, "a file below has unwritten data");
    }
    return job->pending > 0 ? WAIT : is_first_round ? write_out(job, top) : 0;
}

static int wait_below(struct core_job *job, const struct core_node *top)
{
    return write_out(job, top) == WAIT
               ? WAIT
               : job_wait_at(job, &(struct core_barrier){.before = job->began, .top = top});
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
    return error ? error : job->error;
}

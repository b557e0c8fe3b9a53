/*
 * Where the backend knows its users by tickets, one who has none gets nothing from the cache, and
 * no change of theirs is answered early. It owns nothing. What only finishes or gives back an open
 * file always passes, so that the end of a ticket loses no data.
 */
#include "ticket.h"

static bool needs_ticket(const struct core_job *job)
{
    const struct core_request *request = job->request;

    switch (request->kind) {
    /* A descriptor may have been handed to another user, and the mount point is everybody's. */
    case REQUEST_GETATTR:
        return job->node != job->core->root && !node_is_open(job->node);
    case REQUEST_WRITE:
        return !write_is_of_mapped_page(request->flags);
    case REQUEST_READDIR:
        return request->offset == 0 || !request->dir->listing;
    case REQUEST_RELEASEDIR:
    case REQUEST_SYNC:
    case REQUEST_REFRESH:
        return false;
    default:
        return !request->file;
    }
}

/* What is open is used with its opener's ticket. NULL for the caller's. */
static struct backend_credentials *opener_of(const struct core_request *request)
{
    if (request->kind == REQUEST_READDIR)
        return request->dir->credentials;
    return request->file ? request->file->credentials : NULL;
}

int ticket_check(struct core_job *job)
{
    struct core *core = job->core;
    const struct backend_op *op = job_result(job, OP_AUTHENTICATE);

    if (op) {
        int error = op->error;

        job_drop_call(job);
        job->waited = false;
        return error;
    }
    if (!core->backend->knows)
        return 0;

    struct backend_credentials *opener = opener_of(job->request);
    if (backend_knows(core->backend, opener ? opener->uid : job->request->uid) ||
        !needs_ticket(job))
        return 0;

    struct core_call *call = call_new(core, OP_AUTHENTICATE, core->root, NULL,
                                      opener ? opener : job_caller(job)->credentials);
    call->op.holds_directory =
        job->request->kind <= REQUEST_RENAME || job->request->kind == REQUEST_READDIR;
    return job_send(job, call, "the user is not known to have a ticket");
}

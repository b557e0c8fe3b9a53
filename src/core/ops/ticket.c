/*
 * Where the backend knows its users by tickets, one who has none gets nothing from the cache, and
 * no change of theirs is answered early. It owns nothing. What only finishes or gives back an open
 * file always passes, so that the end of a ticket loses no data.
 */
#include "ticket.h"

#include <fcntl.h>

static bool needs_ticket(const struct core_job *job)
{
    const struct core_request *request = job->request;

    switch (request->kind) {
    /* A descriptor may have been handed to another user, and the mount point is everybody's. */
    case REQUEST_GETATTR:
        return job->node != job->core->root && !node_is_open(job->node);
    /* The kernel would not offer a mapped page again. */
    case REQUEST_WRITE:
        return (request->flags & O_ACCMODE) != O_RDONLY;
    case REQUEST_READDIR:
    case REQUEST_RELEASEDIR:
    case REQUEST_SYNC:
    case REQUEST_REFRESH:
        return false;
    default:
        return !request->file;
    }
}

int ticket_check(struct core_job *job)
{
    const struct core_open_file *file = job->request->file;
    const struct backend_op *op = job_result(job, OP_AUTHENTICATE);

    if (op) {
        int error = op->error;

        job_drop_call(job);
        job->waited = false;
        return error;
    }
    if (backend_knows(job->core->backend, file ? file->credentials->uid : job->request->uid) ||
        !needs_ticket(job))
        return 0;
    return job_send(job,
                    call_new(job->core, OP_AUTHENTICATE, job->core->root, NULL,
                             file ? file->credentials : job_caller(job)->credentials),
                    "the user is not known to have a ticket");
}

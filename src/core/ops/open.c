/*
 * OPEN. It succeeds only if the name that the caller took led to the file at some time during the
 * open, and truncates only after that is known. Owns the nodes' successors.
 *
 * When a name has been replaced, ESTALE makes the kernel look it up again, but only once. If it is
 * replaced even between that lookup and the open, and the kernel has had the node by no other name,
 * the newest file is opened as the old node's successor. It answers for that node until it is
 * closed.
 */
#include "cache/attr.h"
#include "cache/names.h"
#include "calls/reply.h"
#include "ops/file.h"
#include "ops/name_check.h"
#include "ops/rights.h"
#include "ops/steps.h"

#include <fcntl.h>

#define SUCCESSOR_ATTEMPTS 64

static void opened(struct core_call *call)
{
    if (call->op.error == 0)
        call->job->file = open_file_new(call->core, call->target, call->op.file,
                                        call->op.credentials, call->op.flags);
}

static int send_open(struct core_job *job, struct core_node *node)
{
    if (job_wait_for_removals(job, node) == WAIT || file_wait_for_range_changes(job, node) == WAIT)
        return WAIT;
    if ((node->flags & NODE_GONE) && (!file_of(node) || node->use->successor))
        return -ESTALE;
    job_begin_open(job);

    struct core_call *call = job_new_call(job, OP_OPEN, node, NULL);
    call_locate_target(call);
    if (job->core->backend->needs_paths)
        call_set_file(call, file_of(node));
    call->op.flags = job->request->flags & ~(O_TRUNC | O_CREAT | O_EXCL);
    call->done = opened;
    job_send(job, call, ASKED_FOR);
    if (node == job->node)
        name_check_start(job, node);
    return WAIT;
}

int open_truncate(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_SETATTR);

    if (op && op->error == 0)
        job->file->known_as->use->own_size = 0;
    if (op || !(job->request->flags & O_TRUNC))
        return op ? op->error : 0;
    if (job_wait_for_user(job) == WAIT || file_wait_for_range_changes(job, job->subject) == WAIT)
        return WAIT;
    struct core_call *call = file_new_call(job, OP_SETATTR);
    call->op.set = SET_SIZE | SET_MTIME_NOW;
    if ((job->request->flags & O_ACCMODE) != O_RDONLY)
        call->op.set |= SET_THROUGH_FILE;
    return job_send(job, call, "O_TRUNC");
}

/* The backend's open goes by the access mode, and may take a program for a file to read. */
static unsigned rights_beyond_open(int flags)
{
    bool only_truncates = (flags & O_TRUNC) && (flags & O_ACCMODE) == O_RDONLY;

    return (flags & OPEN_FOR_EXEC ? RIGHT_EXECUTE : 0) | (only_truncates ? RIGHT_WRITE : 0);
}

int open_subject(struct core_job *job)
{
    struct core_node *node = job->subject;
    const struct backend_op *op = job_result(job, OP_OPEN);

    if (!op && !job->file) {
        int allowed = rights_require(job, node, rights_beyond_open(job->request->flags));
        return allowed != 0 && allowed != -ESTALE ? allowed : send_open(job, node);
    }
    /* Once the file holds the id, the open is decided. */
    if (!op || (job->file && job->file->known_as))
        return 0;
    int result = node == job->node ? name_check_finish(job, node) : 0;
    /* Meanwhile another open may have made the id stand for a newer file. */
    if (result == 0 && node->use->successor)
        return -ESTALE;
    return result != 0 ? result : op->error;
}

/* The file is gone, or has lost the name. If that is known, looks for the one that has it now. */
static int find_successor(struct core_job *job)
{
    const struct core_last_name *last = node_last_name(job->node);
    struct core_entry *entry = last ? dir_find(last->dir->dir, last->name) : NULL;

    if (entry && !last->is_only_way)
        entry->flags |= ENTRY_CONTESTED;
    if (!last || !last->is_only_way || (job->node->flags & NODE_UNCHECKED) || job->file ||
        ++job->attempts > SUCCESSOR_ATTEMPTS)
        return -ESTALE;

    struct core_node *chosen = job->node->use->successor;
    if (chosen && chosen == job->subject)
        return -ESTALE;
    job_drop_call(job);
    job_set_subject(job, chosen);
    if (chosen)
        return step_open(job);

    struct core_call *call = job_new_call(job, OP_LOOKUP, last->dir, last->name);
    call->done = call_learn_name;
    return job_send(job, call, "the name has been replaced again");
}

static int take_successor(struct core_job *job)
{
    const struct core_call *call = job->call;
    struct core_node *node = entry_node(dir_find(call->target->dir, call->name));

    if (call->op.error != 0 && call->op.error != -ENOENT)
        return call->op.error;
    if (!node || !S_ISREG(node->attr.mode))
        return -ESTALE;
    job_set_subject(job, node);
    job_drop_call(job);
    return 0;
}

/* The two would share the old node's cached pages, so it must be in no other use. */
static int succeed(struct core_job *job)
{
    struct core_node *old = job->node, *successor = job->file->node;

    if (old->id != job->request->node ||
        (node_use(old)->held > 0 && old->use->successor != successor))
        return -ESTALE;
    old->flags |= NODE_GONE;
    old->use->successor = successor;
    job->core->host->expire_attr(job->core->host, old->id);
    return 0;
}

/* Close-to-open: unless the file is provably unchanged, the kernel drops what it has cached. */
static void settle_cache(struct core_job *job)
{
    struct core *core = job->core;
    struct core_node *node = job->node;

    job->request->keep_pages =
        (node->flags & (NODE_PAGES_CURRENT | NODE_ATTR_EXPIRED)) == NODE_PAGES_CURRENT;
    if (job->request->keep_pages)
        return;
    /* copy_file_range(2) and sendfile(2) stop at the kernel's size, expired or not. */
    if (node->has_grown && node->use->held == 1 && node->attr.size > 0) {
        core->host->raise_size(core->host, node->id, node->attr.size);
        node->has_grown = false;
        node_doubt_pages(node);
    }
    /* Only once: another would void the GETATTR by which an earlier opener learns the size. */
    if ((node->flags & (NODE_EXPIRY_SENT | NODE_ATTR_EXPIRED)) != NODE_EXPIRY_SENT)
        core->host->expire_attr(core->host, node->id);
    node->flags |= NODE_EXPIRY_SENT;
    if (!(node->flags & NODE_ATTR_EXPIRED) && node_was_still(core, &node->attr, job->began))
        node->use->page_dropper = job->file;
}

int step_open(struct core_job *job)
{
    int result = 0;

    if (job->phase == 0) {
        if (job->core->config.read_only &&
            ((job->request->flags & O_ACCMODE) != O_RDONLY || (job->request->flags & O_TRUNC)))
            return -EROFS;
        if ((result = rights_check_above(job, job->node)))
            return result;
        job_set_subject(job, job->node);
        job->phase = 1;
    }
    if (!job->subject && (result = take_successor(job)))
        return result;

    result = open_subject(job);
    if (result != 0)
        return result == -ESTALE ? find_successor(job) : result;
    if (job->subject != job->node && !job->file->known_as && (result = succeed(job)))
        return result;
    open_file_hold_id(job->file, job->node);
    /* Last, so that an open which fails has not emptied the file. */
    if ((result = open_truncate(job)))
        return result;
    if (job->subject == job->node)
        settle_cache(job);
    return 0;
}

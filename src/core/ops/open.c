/*
 * OPEN. The kernel names a file by its node, which it may have cached under a name that another
 * client has since given to a new file. ESTALE makes it look the name up again, but only once. If
 * the file is replaced even then, the newest is opened as the old node's successor, and answers
 * for it until it is closed.
 */
#include "cache/freshness.h"
#include "ops/file.h"
#include "ops/rights.h"
#include "ops/stale.h"
#include "ops/steps.h"

#include <fcntl.h>

#define SUCCESSOR_ATTEMPTS 64

static void name_checked(struct call *call)
{
    if (call->op.error == -ESTALE)
        call->op.error = -ENOENT;
    call_learn_name(call);
}

void open_start_name_check(struct job *job, struct node *node)
{
    struct core *core = job->core;

    if (node == core->root || !core->config.close_to_open)
        return;
    /* A second try has had a file's name from the backend, but a directory's from the cache. */
    if (stale_is_second_try(job, node) &&
        (!node_is_dir(node) || stale_retry_of(job)->kind == job->request->kind))
        return;
    job->looked_up = true;
    /* A backend that goes by paths checks the name as it opens. */
    if (!node->entry || core->backend->needs_paths)
        return;
    struct call *call = job_new_call(job, OP_LOOKUP, node->parent, node->entry->name);
    call->done = name_checked;
    job_send_aside(job, call);
}

int open_finish_name_check(struct job *job, struct node *node)
{
    return job->looked_up && (!node->entry || stale_may_use_dead_name(job)) ? -ESTALE : 0;
}

static void opened(struct call *call)
{
    if (call->op.error == 0)
        call->job->file = open_file_new(call->core, call->target, call->op.file,
                                        call->op.credentials, call->op.flags);
}

static int send_open(struct job *job, struct node *node)
{
    if (node->removals > 0)
        return job_park(job, &job->core->early_waiters);
    if (file_wait_for_truncations(job, node) == WAIT)
        return WAIT;
    if ((node->flags & NODE_GONE) && (!file_of(node) || node->use->successor))
        return -ESTALE;
    node_use(node)->opening += !job->opens_subject;
    job->opens_subject = true;

    struct call *call = job_new_call(job, OP_OPEN, node, NULL);
    call_locate_target(call);
    if (job->core->backend->needs_paths && !call->name)
        call_set_file(call, file_of(node));
    call->op.flags = job->request->flags & ~(O_TRUNC | O_CREAT | O_EXCL);
    call->done = opened;
    job_send(job, call);
    if (node == job->node)
        open_start_name_check(job, node);
    return WAIT;
}

int open_truncate(struct job *job)
{
    const struct op *op = job_result(job, OP_SETATTR);

    if (op || !(job->request->flags & O_TRUNC))
        return op ? op->error : 0;
    if (job_wait_for_user(job) == WAIT || file_wait_for_truncations(job, job->subject) == WAIT)
        return WAIT;
    struct call *call = file_new_call(job, OP_SETATTR);
    call->op.set = SET_SIZE | SET_MTIME_NOW;
    if ((job->request->flags & O_ACCMODE) != O_RDONLY)
        call->op.set |= SET_THROUGH_FILE;
    return job_send(job, call);
}

int open_subject(struct job *job)
{
    struct node *node = job->subject;
    const struct op *op = job_result(job, OP_OPEN);

    if (!op && !job->file)
        return send_open(job, node);
    if (op && node == job->node && open_finish_name_check(job, node) != 0)
        return -ESTALE;
    return op ? op->error : 0;
}

/* Looks for the file that has the name now. */
static int find_successor(struct job *job)
{
    const struct stale_retry *retry = stale_retry_of(job);

    if (!stale_is_second_try(job, job->node) || !retry->dir || job->file ||
        ++job->attempts > SUCCESSOR_ATTEMPTS)
        return -ESTALE;
    job_set_subject(job, NULL);

    struct call *call = job_new_call(job, OP_LOOKUP, retry->dir, retry->name);
    call->done = call_learn_name;
    return job_send(job, call);
}

static int take_successor(struct job *job)
{
    const struct call *call = job->call;
    struct node *node = entry_node(dir_find(call->target->dir, call->name));

    if (call->op.error != 0 || !node)
        return call->op.error ? call->op.error : -ENOENT;
    if (!S_ISREG(node->attr.mode))
        return -ESTALE;
    job_set_subject(job, node);
    job_drop_call(job);
    return 0;
}

/* The two would share the old node's cached pages, so it must be in no other use. */
static int succeed(struct core *core, struct node *old, struct open_file *file)
{
    if (old->entry || (old->use && (file_of(old) || old->use->successor)))
        return -ESTALE;
    old->flags |= NODE_GONE;
    node_use(old)->successor = file->node;
    file->predecessor = node_ref(old);
    core->host->expire_attr(core->host, old->id);
    return 0;
}

/* Close-to-open: unless the file is provably unchanged, the kernel drops what it has cached. */
static void settle_cache(struct job *job)
{
    struct core *core = job->core;
    struct node *node = job->node;

    job->request->keep_pages =
        (node->flags & (NODE_PAGES_CURRENT | NODE_ATTR_EXPIRED)) == NODE_PAGES_CURRENT;
    if (job->request->keep_pages)
        return;
    core->host->expire_attr(core->host, node->id);
    if (!(node->flags & NODE_ATTR_EXPIRED) && node_was_still(core, &node->attr, job->began))
        node->use->page_dropper = job->file;
}

int step_open(struct job *job)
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
    if (job->subject != job->node && !job->file->predecessor &&
        (result = succeed(job->core, job->node, job->file)))
        return result;
    /* Last, so that an open which fails has not emptied the file. */
    if ((result = open_truncate(job)))
        return result;
    if (job->subject == job->node)
        settle_cache(job);
    return 0;
}

/* The life of an open file, and its reads and writes, which the backend buffers if it must. */
#include "file.h"

#include "backlog.h"
#include "failures.h"
#include "stand_in.h"

#include <fcntl.h>

struct open_file *open_file_new(struct core *core, struct node *node,
                                struct backend_file *backend_file, struct credentials *credentials,
                                int flags)
{
    struct open_file *file = xzalloc(sizeof(*file));

    file->references = 1;
    file->node = node_ref(node);
    file->backend_file = backend_file;
    file->credentials = credentials_ref(credentials);
    file->flags = flags;
    list_append(&core->open_files, &file->all_link);
    list_append(&node_use(node)->files, &file->node_link);
    core->stats.open_files++;
    return file;
}

struct open_file *file_of(const struct node *node)
{
    if (node_is_dir(node) || !node->use)
        return NULL;
    return list_item_or_null(node->use->files.next, &node->use->files, struct open_file, node_link);
}

void file_use_ended(struct core *core, struct node *node)
{
    jobs_wake(core, &node->use->waiters);
    if (node->use->stand_in)
        stand_in_review(core, node->use->stand_in);
    node_trim_use(node);
}

int file_wait_for_truncations(struct job *job, struct node *node)
{
    if (node_is_dir(node) || !node->use || node->use->truncations == 0)
        return 0;
    return job_park(job, &node->use->waiters);
}

static void report_loss(struct core *core, const struct open_file *file, int error)
{
    AUTO_FREE char *path = node_path(core, file->node, NULL, true);

    log_error("closing %s failed, and data written since it was last synced may be lost: %s", path,
              strerror(-error));
    failures_note_loss(core);
}

static void closed(struct call *call)
{
    struct core *core = call->core;
    struct open_file *file = call->context;
    int error = call->op.error;

    /* Pages of a mapping are written after the last close(2), so only the log can tell. */
    if (error != 0 && error != -ESHUTDOWN && (file->flags & O_ACCMODE) != O_RDONLY)
        report_loss(core, file, error);
    if (file->predecessor) {
        file->predecessor->use->successor = NULL;
        node_trim_use(file->predecessor);
        node_unref(core, file->predecessor);
    }
    if (file->passes_writes_through) {
        file->node->use->passthrough_writers--;
        node_expire_attr(core, file->node);
    }
    file->node->use->closing--;
    file_use_ended(core, file->node);
    node_unref(core, file->node);

    core->stats.open_files--;
    list_remove(&file->all_link);
    credentials_unref(file->credentials);
    free(file->lock_owners);
    free(file);
}

void open_file_unref(struct core *core, struct open_file *file)
{
    if (!file || --file->references > 0)
        return;
    struct file_use *use = file->node->use;
    list_remove(&file->node_link);
    use->closing++;
    if (use->page_dropper == file)
        use->page_dropper = NULL;

    struct call *call = call_new(core, OP_CLOSE, file->node, NULL, file->credentials);
    call->op.file = file->backend_file;
    call->done = closed;
    call->context = file;
    call_send(call);
}

void open_file_release(struct core *core, struct open_file *file)
{
    if (file->released)
        return;
    file->released = true;
    open_file_unref(core, file);
}

void open_files_release(struct core *core)
{
    list_for_each (file, &core->open_files, struct open_file, all_link)
        if (file->is_the_kernels)
            open_file_release(core, file);
}

struct call *file_new_call(struct job *job, enum op_kind kind)
{
    struct open_file *file = job->file;
    struct call *call = call_new(job->core, kind, file->node, NULL, file->credentials);

    call_set_file(call, file);
    call->op.offset = job->request->offset;
    call->op.size = job->request->size;
    call->op.source = job->request->source;
    call->op.flags = job->request->flags;
    return call;
}

int step_read(struct job *job)
{
    struct op *op = job_result(job, OP_READ);
    struct open_file *file = job->file;

    if (op) {
        job->request->data = op->data;
        job->request->count = op->count;
        op->data = NULL;
        return op->error;
    }
    /* A read shows that the kernel has finished the open, and so has dropped the old pages. */
    if (file->node->use->page_dropper == file)
        file->node->flags |= NODE_PAGES_CURRENT;
    return job_send(job, file_new_call(job, OP_READ));
}

static void written(struct call *call)
{
    /* The mtime is provisional until the backend has the data. */
    call->target->flags |= NODE_CONTENT_UNSURE;
    call->file->has_written = true;
    node_doubt_pages(call->target);
}

int step_write(struct job *job)
{
    const struct op *op = job_result(job, OP_WRITE);

    if (op) {
        job->request->count = op->count;
        return op->error;
    }
    if (backlog_wait_for_user(job) == WAIT ||
        file_wait_for_truncations(job, job->file->node) == WAIT)
        return WAIT;
    struct call *call = file_new_call(job, OP_WRITE);
    call->done = written;
    return job_send(job, call);
}

/* The kernel may have been shown a provisional mtime, which the backend's now replaces. */
static void settle_attr(struct job *job)
{
    struct core *core = job->core;
    struct open_file *file = job->file;

    if (!file->has_written)
        return;
    file->has_written = false;
    if (file->node->flags & NODE_CONTENT_UNSURE)
        node_expire_attr(core, file->node);
    core->host->expire_attr(core->host, job->node->id);
}

int step_flush(struct job *job)
{
    const struct op *op = job_result(job, OP_FLUSH);

    /* Its locks must go even if the process is killed meanwhile. */
    job->committed = true;
    if (job->phase++ == 0 && (job->file->flags & O_ACCMODE) != O_RDONLY)
        return job_send(job, file_new_call(job, OP_FLUSH));
    if (op) {
        job->error = op->error;
        settle_attr(job);
    }
    if (lock_release_owner(job) == WAIT)
        return WAIT;
    if (job->error != 0 && job->abandoned)
        report_loss(job->core, job->file, job->error);
    return job->error;
}

int step_fsync(struct job *job)
{
    const struct op *op = job_result(job, OP_FSYNC);

    if (!op)
        return job_send(job, file_new_call(job, OP_FSYNC));
    settle_attr(job);
    return op->error;
}

int step_release(struct job *job)
{
    struct open_file *file = job->file;

    /* Closing it is an unlock. */
    if (file->has_locked && backlog_wait_for_user(job) == WAIT)
        return WAIT;
    open_file_release(job->core, file);
    return 0;
}

int core_file_descriptor(struct core *core, struct open_file *file)
{
    if (!core->backend->file_descriptor || file->predecessor)
        return -1;
    return core->backend->file_descriptor(core->backend, file->backend_file);
}

void core_file_passed_through(struct core *core, struct open_file *file)
{
    if ((file->flags & O_ACCMODE) == O_RDONLY || file->passes_writes_through)
        return;
    file->passes_writes_through = true;
    file->node->use->passthrough_writers++;
    node_doubt_pages(file->node);
    core->host->expire_attr(core->host, file->node->id);
}

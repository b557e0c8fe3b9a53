#include "job.h"

#include "change.h"
#include "evict.h"
#include "file.h"
#include "link_count.h"
#include "node_id.h"
#include "pass.h"
#include "stand_in.h"

enum trait {
    ENDS_BULK = 1 << 0, /* starts the caller's count of removals again */
    ANONYMOUS = 1 << 1, /* never acts as its caller */
    TELLS_NODE = 1 << 2,
};

static const struct {
    const char *name;
    int (*step)(struct job *job);
    unsigned traits;
} kinds[REQUEST_KIND_COUNT] = {
    [REQUEST_LOOKUP] = {"lookup", step_lookup, TELLS_NODE},
    [REQUEST_CREATE] = {"create", step_create, ENDS_BULK | TELLS_NODE},
    [REQUEST_MKDIR] = {"mkdir", step_make, ENDS_BULK | TELLS_NODE},
    [REQUEST_MKNOD] = {"mknod", step_make, ENDS_BULK | TELLS_NODE},
    [REQUEST_SYMLINK] = {"symlink", step_make, ENDS_BULK | TELLS_NODE},
    [REQUEST_LINK] = {"link", step_make, ENDS_BULK | TELLS_NODE},
    [REQUEST_UNLINK] = {"unlink", step_remove, 0},
    [REQUEST_RMDIR] = {"rmdir", step_remove, 0},
    [REQUEST_RENAME] = {"rename", step_rename, ENDS_BULK},
    [REQUEST_GETATTR] = {"getattr", step_getattr, 0},
    [REQUEST_SETATTR] = {"setattr", step_setattr, ENDS_BULK},
    [REQUEST_READLINK] = {"readlink", step_readlink, 0},
    [REQUEST_STATFS] = {"statfs", step_statfs, 0},
    [REQUEST_GETXATTR] = {"getxattr", step_xattr, 0},
    [REQUEST_LISTXATTR] = {"listxattr", step_xattr, 0},
    [REQUEST_SETXATTR] = {"setxattr", step_xattr, ENDS_BULK},
    [REQUEST_REMOVEXATTR] = {"removexattr", step_xattr, ENDS_BULK},
    [REQUEST_OPEN] = {"open", step_open, ENDS_BULK},
    [REQUEST_READ] = {"read", step_read, ANONYMOUS},
    [REQUEST_WRITE] = {"write", step_write, ENDS_BULK | ANONYMOUS},
    [REQUEST_FLUSH] = {"flush", step_flush, ENDS_BULK | ANONYMOUS},
    [REQUEST_FSYNC] = {"fsync", step_fsync, ENDS_BULK | ANONYMOUS},
    [REQUEST_RELEASE] = {"release", step_release, ANONYMOUS},
    [REQUEST_LOCK] = {"lock", step_lock, ENDS_BULK | ANONYMOUS},
    [REQUEST_TEST_LOCK] = {"test_lock", step_test_lock, ANONYMOUS},
    [REQUEST_OPENDIR] = {"opendir", step_opendir, 0},
    [REQUEST_READDIR] = {"readdir", step_readdir, 0},
    [REQUEST_FSYNCDIR] = {"fsyncdir", step_fsyncdir, ENDS_BULK},
    [REQUEST_RELEASEDIR] = {"releasedir", step_releasedir, ANONYMOUS},
    [REQUEST_SYNC] = {"sync", step_sync, ANONYMOUS},
    [REQUEST_REFRESH] = {"refresh", step_refresh, ANONYMOUS},
};

const char *request_kind_name(enum request_kind kind)
{
    return kinds[kind].name;
}

const struct caller *job_caller(struct job *job)
{
    if (!job->identified) {
        job->identified = true;
        job->request->requester->identify(job->request, &job->caller);
    }
    return &job->caller;
}

void job_tell_kernel(struct core *core, struct node *node)
{
    node->lookups++;
    evict_cancel(core, node);
}

/* Hands what the request made to the kernel, or undoes it. */
static void settle_results(struct job *job, int error)
{
    bool opens = job->request->kind == REQUEST_OPEN || job->request->kind == REQUEST_CREATE;

    if (error == 0 && (kinds[job->request->kind].traits & TELLS_NODE))
        job_tell_kernel(job->core, job->subject);
    if (opens && error == 0) {
        job->request->file = job->file;
        job->request->file->is_the_kernels = true;
    } else {
        open_file_unref(job->core, job->file);
    }
    if (error != 0 && job->request->kind == REQUEST_OPENDIR && job->request->dir) {
        pass_close(job->core, job->request->dir);
        job->request->dir = NULL;
    }
}

static void finish(struct job *job, int error)
{
    struct core *core = job->core;
    struct request *request = job->request;
    void *data = request->data;

    if (job->abandoned)
        error = -EINTR;
    else if (error == 0 && core->shutting_down && job->file && !job->file->is_the_kernels)
        error = -ESHUTDOWN; /* nobody would close it */
    list_remove(&job->queue_link);
    list_remove(&job->all_link);
    loop_stop_timer(core->loop, &job->timer);
    latency_record(&core->stats.requests[job->request->kind], core_tick(core) - job->began, error);
    if (!(kinds[job->request->kind].traits & ANONYMOUS))
        stale_track(job, error);

    if (error == 0 && job->claims_subject)
        link_count_hold(job, job->subject);
    settle_results(job, error);
    job_drop_call(job);
    stand_in_unpin(job);
    change_release(job);
    job_set_subject(job, NULL);
    credentials_unref(job->caller.credentials);

    request->job = NULL;
    request->requester->finish(request, error);
    free(data);
    node_unref(core, job->node);
    node_unref(core, job->other);
    free(job);
}

static void run(struct job *job)
{
    list_remove(&job->queue_link);
    if (job->pending > 0)
        return;
    /* Once a change has been sent, the steps must go on, to keep the cache and the backend whole.
     */
    if (job->abandoned && !job->committed) {
        finish(job, -EINTR);
        return;
    }
    int result =
        job->core->freeing && !job->committed ? -ESHUTDOWN : kinds[job->request->kind].step(job);
    if (result != WAIT) {
        finish(job, result);
        return;
    }
    assert(job->pending > 0 || list_is_linked(&job->queue_link) || timer_is_running(&job->timer));
    job->waited = true;
    if (!(kinds[job->request->kind].traits & ANONYMOUS))
        job_caller(job);
}

static void run_woken(struct task *task)
{
    struct core *core = container_of(task, struct core, run_jobs);

    for (struct list *link; (link = list_pop(&core->runnable));)
        run(container_of(link, struct job, queue_link));
}

void jobs_init(struct core *core)
{
    list_init(&core->jobs);
    list_init(&core->runnable);
    core->run_jobs.run = run_woken;
}

void core_submit(struct core *core, struct request *request)
{
    struct node *node = node_by_id(core, request->node), *other = node_by_id(core, request->other);

    if ((request->node && !node) || (request->other && !other)) {
        latency_record(&core->stats.requests[request->kind], 0, -ESTALE);
        request->requester->finish(request, -ESTALE);
        return;
    }
    struct job *job = request->job = xmalloc(sizeof(*job));
    *job = (struct job){
        .core = core,
        .request = request,
        .node = node ? node_ref(node) : NULL,
        .other = other ? node_ref(other) : NULL,
        .file = request->file,
        .began = core_tick(core),
    };
    list_append(&core->jobs, &job->all_link);
    link_count_release(core, request->thread);
    if (job->file)
        job->file->references++;
    if (kinds[request->kind].traits & ENDS_BULK)
        process_end_removals(job);
    run(job);
}

void core_abandon(struct core *core, struct request *request)
{
    struct job *job = request->job;

    (void)core;
    job->abandoned = true;
    if (!job->committed)
        run(job);
}

void core_interrupt_lock(struct core *core, struct request *request)
{
    struct job *job = request->job;

    (void)core;
    job->interrupted = true;
    if (!job->committed)
        run(job);
}

bool job_fail_one(struct core *core, int error)
{
    struct list *link = list_pop(&core->jobs);

    if (link) {
        struct job *job = container_of(link, struct job, all_link);
        list_remove(&job->task.link);
        finish(job, error);
    }
    return link != NULL;
}

int job_park(struct job *job, struct list *queue)
{
    list_remove(&job->queue_link);
    list_append(queue, &job->queue_link);
    return WAIT;
}

void jobs_wake(struct core *core, struct list *queue)
{
    if (list_is_empty(queue))
        return;
    list_splice(&core->runnable, queue);
    loop_defer(core->loop, &core->run_jobs);
}

static void sleep_ended(struct timer *timer)
{
    run(container_of(timer, struct job, timer));
}

int job_sleep(struct job *job, uint64_t duration)
{
    job->timer.expired = sleep_ended;
    loop_start_timer(job->core->loop, &job->timer, duration);
    return WAIT;
}

void job_resume(struct job *job)
{
    job->pending--;
    run(job);
}

static void data_dropped(struct task *task)
{
    job_resume(container_of(task, struct job, task));
}

int job_drop_data(struct job *job, struct node *node)
{
    struct core *core = job->core;

    if (core->freeing)
        return -ESHUTDOWN;
    job->pending++;
    job->task.run = data_dropped;
    core->host->drop_data(core->host, node->id, &job->task);
    return WAIT;
}

struct call *job_new_call(struct job *job, enum op_kind kind, struct node *target, const char *name)
{
    return call_new(job->core, kind, target, name, job_caller(job)->credentials);
}

int job_send_aside(struct job *job, struct call *call)
{
    const struct node *file = call->op.kind == OP_LINK ? call->other : call->target;

    if ((file->flags & NODE_HAS_OTHER_NAMES) && stale_is_second_try(job, file) &&
        stale_retry_of(job)->dir) {
        call->via_dir = node_ref(stale_retry_of(job)->dir);
        call->via_name = xstrdup(stale_retry_of(job)->name);
    }
    call->job = job;
    job->pending++;
    call_send(call);
    return WAIT;
}

int job_send(struct job *job, struct call *call)
{
    job_drop_call(job);
    job->call = call;
    return job_send_aside(job, call);
}

struct op *job_result(struct job *job, enum op_kind kind)
{
    struct call *call = job->call;

    return call && call->op.kind == kind ? &call->op : NULL;
}

void job_drop_call(struct job *job)
{
    call_free(job->call);
    job->call = NULL;
}

void job_set_subject(struct job *job, struct node *node)
{
    struct node *old = job->subject;

    job->subject = node ? node_ref(node) : NULL;
    if (job->opens_subject) {
        job->opens_subject = false;
        old->use->opening--;
        file_use_ended(job->core, old);
    }
    node_unref(job->core, old);
}

int job_found(struct job *job, struct node *node, uint64_t name_lifetime)
{
    struct core *core = job->core;

    node_describe_by_name(core, node, core_tick(core), &job->request->found);
    job->request->found.node = node_id(core, node);
    /* The kernel would keep other spellings of a name that is removed. */
    job->request->found.name_lifetime = core->backend->ignores_case ? 0 : name_lifetime;
    return 0;
}

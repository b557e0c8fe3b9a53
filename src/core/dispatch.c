/*
 * Takes requests in, runs their steps, and answers them. Owns the list of jobs. Each job is
 * finished exactly once, with none of its calls in flight, and everything that it held is given
 * back then.
 */
#include "dispatch.h"

#include "cache/names.h"
#include "cache/node_id.h"
#include "ops/aside.h"
#include "ops/change.h"
#include "ops/pass.h"
#include "ops/steps.h"
#include "ops/ticket.h"

enum trait {
    ENDS_BULK = 1 << 0, /* starts the caller's count of removals again */
    ANONYMOUS = 1 << 1, /* never acts as its caller */
};

static const struct {
    const char *name;
    int (*step)(struct core_job *job);
    unsigned traits;
} kinds[REQUEST_KIND_COUNT] = {
    [REQUEST_LOOKUP] = {"lookup", step_lookup, 0},
    [REQUEST_CREATE] = {"create", step_create, ENDS_BULK},
    [REQUEST_MKDIR] = {"mkdir", step_make, ENDS_BULK},
    [REQUEST_MKNOD] = {"mknod", step_make, ENDS_BULK},
    [REQUEST_SYMLINK] = {"symlink", step_make, ENDS_BULK},
    [REQUEST_LINK] = {"link", step_make, ENDS_BULK},
    [REQUEST_UNLINK] = {"unlink", step_remove, 0},
    [REQUEST_RMDIR] = {"rmdir", step_remove, 0},
    [REQUEST_RENAME] = {"rename", step_rename, ENDS_BULK},
    [REQUEST_GETATTR] = {"getattr", step_getattr, 0},
    [REQUEST_SETATTR] = {"setattr", step_setattr, ENDS_BULK},
    [REQUEST_ACCESS] = {"access", step_access, 0},
    [REQUEST_READLINK] = {"readlink", step_readlink, 0},
    [REQUEST_STATFS] = {"statfs", step_statfs, 0},
    [REQUEST_GETXATTR] = {"getxattr", step_read_xattr, 0},
    [REQUEST_LISTXATTR] = {"listxattr", step_read_xattr, 0},
    [REQUEST_SETXATTR] = {"setxattr", step_change_xattr, ENDS_BULK},
    [REQUEST_REMOVEXATTR] = {"removexattr", step_change_xattr, ENDS_BULK},
    [REQUEST_OPEN] = {"open", step_open, ENDS_BULK},
    [REQUEST_READ] = {"read", step_read, ANONYMOUS},
    [REQUEST_WRITE] = {"write", step_write, ENDS_BULK | ANONYMOUS},
    [REQUEST_FLUSH] = {"flush", step_flush, ENDS_BULK | ANONYMOUS},
    [REQUEST_FSYNC] = {"fsync", step_fsync, ENDS_BULK | ANONYMOUS},
    [REQUEST_RELEASE] = {"release", step_release, ANONYMOUS},
    [REQUEST_LOCK] = {"lock", step_lock, ENDS_BULK | ANONYMOUS},
    [REQUEST_TEST_LOCK] = {"test_lock", step_test_lock, ANONYMOUS},
    [REQUEST_ALLOCATE] = {"allocate", step_allocate, ENDS_BULK | ANONYMOUS},
    [REQUEST_SEEK] = {"seek", step_seek, ANONYMOUS},
    [REQUEST_COPY] = {"copy", step_copy, ENDS_BULK | ANONYMOUS},
    [REQUEST_OPENDIR] = {"opendir", step_opendir, 0},
    [REQUEST_READDIR] = {"readdir", step_readdir, 0},
    [REQUEST_FSYNCDIR] = {"fsyncdir", step_fsyncdir, ENDS_BULK},
    [REQUEST_RELEASEDIR] = {"releasedir", step_releasedir, ANONYMOUS},
    [REQUEST_SYNC] = {"sync", step_sync, ANONYMOUS},
    [REQUEST_REFRESH] = {"refresh", step_refresh, ANONYMOUS},
};

const char *request_kind_name(enum core_request_kind kind)
{
    return kinds[kind].name;
}

/* Hands what the request made to the kernel, or undoes it. */
static void settle_results(struct core_job *job, int error)
{
    bool opens = job->request->kind == REQUEST_OPEN || job->request->kind == REQUEST_CREATE;

    if (opens && error == 0) {
        job->request->file = job->file;
        job->file->is_the_kernels = true;
        open_file_hold_id(job->file, job->file->node);
    } else {
        open_file_unref(job->core, job->file);
    }
    if (error != 0 && job->request->kind == REQUEST_OPENDIR && job->request->dir) {
        pass_close(job->core, job->request->dir);
        job->request->dir = NULL;
    }
}

static void finish(struct core_job *job, int error)
{
    struct core *core = job->core;
    struct core_request *request = job->request;
    void *data = request->data;

    /* To a request for a name in it, a directory that another client removed is simply empty. */
    if (error == -ESTALE && request->kind <= REQUEST_RENAME && dir_fate(job->node) == FATE_REMOVED)
        error = -ENOENT;
    /* As from the kernel's client. */
    if (error == -ENOKEY && core->backend->knows)
        error = -EACCES;
    if (job->abandoned)
        error = -EINTR;
    else if (error == 0 && core->shutting_down && job->file && !job->file->is_the_kernels)
        error = -ESHUTDOWN; /* nobody would close it */
    list_remove(&job->waiter.link);
    list_remove(&job->all_link);
    loop_stop_timer(core->loop, &job->timer);
    latency_record(&core->stats.requests[job->request->kind], core_tick(core) - job->began, error);

    /* A thread that has not been named may be taken for idle, which only costs its walk time. */
    process_note_activity(core, job->identified ? job->caller.pid : request->thread, job->began);
    if (error == 0 && job->claims_subject)
        change_note_removal(job);
    if (job->stats_dir)
        getattr_end(job, error);
    settle_results(job, error);
    open_file_unref(core, request->source_file);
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

static int take_step(struct core_job *job)
{
    int result = job->is_admitted ? 0 : ticket_check(job);

    if (result < 0 && job->request->kind == REQUEST_LOOKUP)
        return lookup_refuse(job, result);
    job->is_admitted = result == 0;
    return result != 0 ? result : kinds[job->request->kind].step(job);
}

static void run(struct core_job *job)
{
    list_remove(&job->waiter.link);
    if (job->pending > 0)
        return;
    /* Once a change is sent, the steps must go on, to keep the cache and the backend whole. */
    if (job->abandoned && !job->committed) {
        finish(job, -EINTR);
        return;
    }
    int result = job->core->freeing && !job->committed ? -ESHUTDOWN : take_step(job);
    if (result != WAIT) {
        finish(job, result);
        return;
    }
    assert(job->pending > 0 || list_is_linked(&job->waiter.link) || timer_is_running(&job->timer));
    job->waited = true;
    if (!(kinds[job->request->kind].traits & ANONYMOUS))
        job_caller(job);
}

static void run_again(struct core_waiter *waiter)
{
    run(container_of(waiter, struct core_job, waiter));
}

/* What is open must still be closed. */
static bool may_serve(const struct core_request *request, const struct core_node *node)
{
    return node && (!(node->flags & NODE_DISOWNED) || request->kind == REQUEST_FLUSH ||
                    request->kind == REQUEST_RELEASE || request->kind == REQUEST_RELEASEDIR);
}

void core_submit(struct core *core, struct core_request *request)
{
    struct core_node *node = node_by_id(core, request->node),
                     *other = node_by_id(core, request->other);

    if ((request->node && !may_serve(request, node)) ||
        (request->other && !may_serve(request, other))) {
        latency_record(&core->stats.requests[request->kind], 0, -ESTALE);
        request->requester->finish(request, -ESTALE);
        return;
    }
    struct core_job *job = request->job = xmalloc(sizeof(*job));
    *job = (struct core_job){
        .core = core,
        .request = request,
        .kind_name = kinds[request->kind].name,
        .waiter.woken = run_again,
        .node = node ? node_ref(node) : NULL,
        .other = other ? node_ref(other) : NULL,
        .file = request->file,
        .began = core_tick(core),
    };
    list_append(&core->jobs, &job->all_link);
    if (job->file)
        job->file->references++;
    if (request->source_file)
        request->source_file->references++;
    /* Naming the caller costs a read of /proc, which a write should not pay for nothing. */
    if ((kinds[request->kind].traits & ENDS_BULK) && request->thread != 0 &&
        processes_may_be_removing(core, job->began))
        process_end_removals(core, job_caller(job)->pid);
    run(job);
}

void core_abandon(struct core *core, struct core_request *request)
{
    struct core_job *job = request->job;

    (void)core;
    job->abandoned = true;
    change_abandon(job);
    if (!job->committed)
        run(job);
}

void core_interrupt_lock(struct core *core, struct core_request *request)
{
    struct core_job *job = request->job;

    (void)core;
    job->interrupted = true;
    if (!job->committed)
        run(job);
}

bool job_fail_one(struct core *core, int error)
{
    struct list *link = list_pop(&core->jobs);

    if (link) {
        struct core_job *job = container_of(link, struct core_job, all_link);
        list_remove(&job->task.link);
        finish(job, error);
    }
    return link != NULL;
}

void core_forget(struct core *core, uint64_t id, uint64_t lookups)
{
    struct core_node *node = node_by_id(core, id);

    if (!node) {
        node_id_forget_retired(core, id, lookups);
        return;
    }
    node_ref(node);
    if (node->lookups < UINT32_MAX)
        node->lookups -= min_u64(lookups, node->lookups);
    if (node->lookups == 0) {
        node_forgotten(core, node);
        change_drop_keeper(core, node);
    }
    node_unref(core, node);
}

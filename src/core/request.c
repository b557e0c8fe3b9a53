#include "request.h"

#include "change.h"
#include "evict.h"
#include "file.h"
#include "link_count.h"
#include "pass.h"
#include "stand_in.h"

enum trait {
    ENDS_BULK = 1 << 0, /* starts the caller's count of removals again */
    ANONYMOUS = 1 << 1, /* never acts as its caller */
    TELLS_NODE = 1 << 2,
};

static const struct {
    const char *name;
    int (*step)(struct request *request);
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

const struct caller *request_caller(struct request *request)
{
    if (!request->state.identified) {
        request->state.identified = true;
        request->requester->identify(request, &request->state.caller);
    }
    return &request->state.caller;
}

void request_tell_kernel(struct core *core, struct node *node)
{
    node->lookups++;
    evict_cancel(core, node);
}

/* Hands what the request made to the kernel, or undoes it. */
static void settle_results(struct request *request, int error)
{
    struct request_state *state = &request->state;
    bool opens = request->kind == REQUEST_OPEN || request->kind == REQUEST_CREATE;

    if (error == 0 && (kinds[request->kind].traits & TELLS_NODE))
        request_tell_kernel(state->core, request->found.node);
    if (opens && error == 0) {
        request->file = state->file;
        request->file->is_the_kernels = true;
    } else {
        open_file_unref(state->core, state->file);
    }
    if (error != 0 && request->kind == REQUEST_OPENDIR && request->dir) {
        pass_close(state->core, request->dir);
        request->dir = NULL;
    }
}

static void finish(struct request *request, int error)
{
    struct request_state *state = &request->state;
    struct core *core = state->core;
    struct node *node = request->node, *other = request->other;
    void *data = request->data;

    if (state->abandoned)
        error = -EINTR;
    else if (error == 0 && core->shutting_down && state->file && !state->file->is_the_kernels)
        error = -ESHUTDOWN; /* nobody would close it */
    list_remove(&state->queue_link);
    list_remove(&state->all_link);
    loop_stop_timer(core->loop, &state->timer);
    latency_record(&core->stats.requests[request->kind], core_tick(core) - state->began, error);
    if (!(kinds[request->kind].traits & ANONYMOUS))
        stale_track(request, error);

    if (error == 0 && state->claims_subject)
        link_count_hold(request, state->subject);
    settle_results(request, error);
    request_drop_call(request);
    stand_in_unpin(request);
    change_release(request);
    request_set_subject(request, NULL);
    credentials_unref(state->caller.credentials);

    request->requester->finish(request, error);
    free(data);
    node_unref(core, node);
    node_unref(core, other);
}

static void run(struct request *request)
{
    struct request_state *state = &request->state;

    list_remove(&state->queue_link);
    if (state->pending > 0)
        return;
    /* Once a change has been sent, the steps must go on, to keep the cache and the backend whole.
     */
    if (state->abandoned && !state->committed) {
        finish(request, -EINTR);
        return;
    }
    int result =
        state->core->freeing && !state->committed ? -ESHUTDOWN : kinds[request->kind].step(request);
    if (result != WAIT) {
        finish(request, result);
        return;
    }
    assert(state->pending > 0 || list_is_linked(&state->queue_link) ||
           timer_is_running(&state->timer));
    state->waited = true;
    if (!(kinds[request->kind].traits & ANONYMOUS))
        request_caller(request);
}

static void run_woken(struct task *task)
{
    struct core *core = container_of(task, struct core, run_requests);

    for (struct list *link; (link = list_pop(&core->runnable));)
        run(container_of(link, struct request, state.queue_link));
}

void requests_init(struct core *core)
{
    list_init(&core->requests);
    list_init(&core->runnable);
    core->run_requests.run = run_woken;
}

void core_submit(struct core *core, struct request *request)
{
    struct request_state *state = &request->state;

    state->core = core;
    state->began = core_tick(core);
    list_append(&core->requests, &state->all_link);
    link_count_release(core, request->thread);
    if (request->node)
        node_ref(request->node);
    if (request->other)
        node_ref(request->other);
    state->file = request->file;
    if (state->file)
        state->file->references++;
    if (kinds[request->kind].traits & ENDS_BULK)
        process_end_removals(request);
    run(request);
}

void core_abandon(struct core *core, struct request *request)
{
    (void)core;
    request->state.abandoned = true;
    if (!request->state.committed)
        run(request);
}

void core_interrupt_lock(struct core *core, struct request *request)
{
    (void)core;
    request->state.interrupted = true;
    if (!request->state.committed)
        run(request);
}

bool request_fail_one(struct core *core, int error)
{
    struct list *link = list_pop(&core->requests);

    if (link) {
        struct request *request = container_of(link, struct request, state.all_link);
        list_remove(&request->state.task.link);
        finish(request, error);
    }
    return link != NULL;
}

int request_park(struct request *request, struct list *queue)
{
    list_remove(&request->state.queue_link);
    list_append(queue, &request->state.queue_link);
    return WAIT;
}

void requests_wake(struct core *core, struct list *queue)
{
    if (list_is_empty(queue))
        return;
    list_splice(&core->runnable, queue);
    loop_defer(core->loop, &core->run_requests);
}

static void sleep_ended(struct timer *timer)
{
    run(container_of(timer, struct request, state.timer));
}

int request_sleep(struct request *request, uint64_t duration)
{
    request->state.timer.expired = sleep_ended;
    loop_start_timer(request->state.core->loop, &request->state.timer, duration);
    return WAIT;
}

void request_resume(struct request *request)
{
    request->state.pending--;
    run(request);
}

static void data_dropped(struct task *task)
{
    request_resume(container_of(task, struct request, state.task));
}

int request_drop_data(struct request *request, struct node *node)
{
    struct core *core = request->state.core;

    if (core->freeing)
        return -ESHUTDOWN;
    request->state.pending++;
    request->state.task.run = data_dropped;
    core->host->drop_data(core->host, node, &request->state.task);
    return WAIT;
}

struct call *request_new_call(struct request *request, enum op_kind kind, struct node *target,
                              const char *name)
{
    return call_new(request->state.core, kind, target, name, request_caller(request)->credentials);
}

int request_send_aside(struct request *request, struct call *call)
{
    const struct node *file = call->op.kind == OP_LINK ? call->other : call->target;

    if ((file->flags & NODE_HAS_OTHER_NAMES) && stale_is_second_try(request, file) &&
        stale_retry_of(request)->dir) {
        call->via_dir = node_ref(stale_retry_of(request)->dir);
        call->via_name = xstrdup(stale_retry_of(request)->name);
    }
    call->request = request;
    request->state.pending++;
    call_send(call);
    return WAIT;
}

int request_send(struct request *request, struct call *call)
{
    request_drop_call(request);
    request->state.call = call;
    return request_send_aside(request, call);
}

struct op *request_result(struct request *request, enum op_kind kind)
{
    struct call *call = request->state.call;

    return call && call->op.kind == kind ? &call->op : NULL;
}

void request_drop_call(struct request *request)
{
    call_free(request->state.call);
    request->state.call = NULL;
}

void request_set_subject(struct request *request, struct node *node)
{
    struct request_state *state = &request->state;
    struct node *old = state->subject;

    state->subject = node ? node_ref(node) : NULL;
    if (state->opens_subject) {
        state->opens_subject = false;
        old->use->opening--;
        file_use_ended(state->core, old);
    }
    node_unref(state->core, old);
}

int request_found(struct request *request, struct node *node, uint64_t name_lifetime)
{
    struct core *core = request->state.core;

    node_describe_by_name(core, node, core_tick(core), &request->found);
    request->found.node = node;
    /* The kernel would keep other spellings of a name that is removed. */
    request->found.name_lifetime = core->backend->ignores_case ? 0 : name_lifetime;
    return 0;
}

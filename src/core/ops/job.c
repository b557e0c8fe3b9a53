/*
 * What every step uses: its caller, its calls and its ways to wait. A job that waits is on one
 * queue, has a timer running, or both, or counts something in `pending`; it runs again only when
 * that count is 0. The caller is named once, before the first wait, while its thread is still in
 * the kernel.
 */
#include "job.h"

#include "cache/describe.h"
#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/draft.h"
#include "calls/reply.h"

const struct core_caller *job_caller(struct core_job *job)
{
    if (!job->identified) {
        job->identified = true;
        job->request->requester->identify(job->request, &job->caller);
    }
    return &job->caller;
}

struct core_process *job_process(struct core_job *job)
{
    struct core_process *process = process_of(job->core, job_caller(job));

    process_note_activity(job->core, job->caller.pid, job->began);
    return process;
}

int job_park(struct core_job *job, struct list *queue)
{
    waiter_park(&job->waiter, queue);
    return WAIT;
}

int job_wait_at(struct core_job *job, const struct core_barrier *barrier)
{
    if (!change_log_blocks(job->core, barrier))
        return 0;
    /* A removal in a new tree waits for the creations before it. */
    for (size_t i = 0; i < barrier->user_count; i++)
        author_hurry(author_find(job->core, barrier->users[i]), barrier->before);
    return job_park(job, &job->core->early_waiters);
}

static int wait_for_user(struct core_job *job, unsigned kinds)
{
    uid_t users[] = {job->request->uid, job->file ? job->file->credentials->uid : 0};

    return job_wait_at(job,
                       &(struct core_barrier){job->began, NULL, users, job->file ? 2 : 1, kinds});
}

int job_wait_for_user(struct core_job *job)
{
    return wait_for_user(job, CHANGE_REMOVAL);
}

int job_wait_for_creations(struct core_job *job)
{
    return wait_for_user(job, CHANGE_CREATION);
}

int job_wait_for_removals(struct core_job *job, struct core_node *node)
{
    return node_removals(node) > 0 ? job_park(job, node_waiters(node)) : 0;
}

static void sleep_ended(struct loop_timer *timer)
{
    struct core_job *job = container_of(timer, struct core_job, timer);

    job->waiter.woken(&job->waiter);
}

int job_sleep(struct core_job *job, uint64_t duration)
{
    job->timer.expired = sleep_ended;
    loop_start_timer(job->core->loop, &job->timer, duration);
    return WAIT;
}

/* One of the things that the job waits for is done. */
static void resume(struct core_job *job)
{
    assert(job->pending > 0);
    job->pending--;
    job->waiter.woken(&job->waiter);
}

static void call_ended(struct core_call *call)
{
    struct core_job *job = call->job;

    if (job->call != call)
        call_free(call);
    resume(job);
}

static void data_dropped(struct loop_task *task)
{
    resume(container_of(task, struct core_job, task));
}

int job_drop_data(struct core_job *job, struct core_node *node)
{
    struct core *core = job->core;

    if (core->freeing)
        return -ESHUTDOWN;
    job->pending++;
    job->dropped_data = true;
    job->task.run = data_dropped;
    core->host->drop_data(core->host, node->id, &job->task);
    return WAIT;
}

struct core_call *job_new_call(struct core_job *job, enum backend_op_kind kind,
                               struct core_node *target, const char *name)
{
    return call_new(job->core, kind, target, name, job_caller(job)->credentials);
}

int job_send_aside(struct core_job *job, struct core_call *call, const char *why)
{
    call->job = job;
    call->asked_by = job->kind_name;
    call->hand_back = call_ended;
    job->pending++;
    call_send(call, why);
    return WAIT;
}

int job_send(struct core_job *job, struct core_call *call, const char *why)
{
    job_drop_call(job);
    job->call = call;
    return job_send_aside(job, call, why);
}

struct backend_op *job_result(struct core_job *job, enum backend_op_kind kind)
{
    struct core_call *call = job->call;

    return call && call->op.kind == kind ? &call->op : NULL;
}

void job_drop_call(struct core_job *job)
{
    call_free(job->call);
    job->call = NULL;
}

void job_begin_open(struct core_job *job)
{
    node_use(job->subject)->opening += !job->opens_subject;
    job->opens_subject = true;
}

void job_set_subject(struct core_job *job, struct core_node *node)
{
    struct core_node *old = job->subject;

    job->subject = node ? node_ref(node) : NULL;
    if (job->opens_subject) {
        job->opens_subject = false;
        old->use->opening--;
        file_use_ended(job->core, old);
    }
    node_unref(job->core, old);
}

int job_found(struct core_job *job, struct core_node *node, struct core_entry *entry)
{
    struct core *core = job->core;
    struct core_found *found = &job->request->found;
    uint64_t now = core_tick(core);
    /* A change whose reply crossed this lookup may have run before the lookup began. */
    bool is_hearsay = job->request->kind == REQUEST_LOOKUP &&
                      !(job_result(job, OP_LOOKUP) && call_found(job->call, node));

    node_describe_by_name(core, node, attr_timeout(core, node, node_attr_lifetime(core, node, now)),
                          found);
    if (entry_is(entry, ENTRY_LIVE) && entry_node(entry) == node) {
        found->name_lifetime = entry_timeout(core, job->node->dir, entry, now);
        node_hand_out(core, job->node, entry, is_hearsay ? now : job->began, found->name_lifetime);
    } else {
        node_count_lookup(node);
    }
    node_tell_kernel(core, node);
    return 0;
}

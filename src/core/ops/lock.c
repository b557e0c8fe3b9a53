/*
 * File locks. They own nothing. The backend never waits for a lock, so a blocking request tries
 * again and again. One lock call at a time is in flight for a file, so that an interrupted one can
 * be taken back before its owner's next is sent. No lock is tried while a file that has been closed
 * may still hold one.
 *
 * Locks stay for as long as the data that was written under them waits for a ticket. Their owner
 * may be dead by then, so the release that its close asked for is put off and tried again.
 */
#include "cache/attr.h"
#include "calls/holders.h"
#include "ops/deadlock.h"
#include "ops/file.h"
#include "ops/steps.h"

#include <fcntl.h>

#define RETRY_FIRST (2 * MILLISECOND)
#define RETRY_LONGEST (250 * MILLISECOND)

enum lock_phase {
    TRYING,
    SENT,
    DROPPING_DATA,
    UNDOING
};

static void end_turn(struct core *core, struct core_file_use *use)
{
    use->locking = false;
    waiters_wake(core, &use->waiters);
}

static void release_is_due(struct loop_timer *timer);

static void owner_released(struct core_call *call)
{
    struct core_holder *holder = call->context;

    if (error_is_about_ticket(call->op.error)) {
        holder->refused_at = call->sent;
        holder->next_release.expired = release_is_due;
        loop_start_timer(call->core->loop, &holder->next_release, PUT_OFF_INTERVAL);
    } else {
        holders_drop(holder);
    }
    end_turn(call->core, call->target->use);
}

/* The call that drops all of an owner's locks. It takes the file's turn, which must be free. */
static struct core_call *new_release(struct core_holder *holder)
{
    struct core_open_file *file = holder->file;
    struct core_call *call = call_new(file->core, OP_LOCK, file->node, NULL, file->credentials);

    file->node->use->locking = true;
    call_set_file(call, file);
    call->op.lock =
        (struct backend_file_lock){.owner = holder->owner, .type = F_UNLCK, .last = INT64_MAX};
    call->context = holder;
    call->done = owner_released;
    return call;
}

static void release_again(struct core_holder *holder)
{
    call_send(new_release(holder), "a close could not drop its owner's locks yet");
}

static void release_is_due(struct loop_timer *timer)
{
    struct core_holder *holder = container_of(timer, struct core_holder, next_release);
    struct core_open_file *file = holder->file;

    /* The file's own close drops its locks. */
    if (file->references == 0)
        return;
    /* A backend may keep each unlock that it cannot send, so none is added without a ticket. */
    if (file->node->use->locking || !backend_knows(file->core->backend, file->credentials->uid))
        loop_start_timer(file->core->loop, timer, PUT_OFF_INTERVAL);
    else
        release_again(holder);
}

/*
 * Tries each release that has been put off, once. Its owner gets no lock while one is, since it
 * would take that lock along. Gives 0, WAIT or an error.
 */
static int finish_releases(struct core_job *job, struct core_file_use *use)
{
    for_each_holder (holder, job->file->node) {
        if (!timer_is_running(&holder->next_release))
            continue;
        if (holder->refused_at < job->began) {
            release_again(holder);
            return job_park(job, &use->waiters);
        }
        if (holder->owner == job->request->lock.owner)
            return -EKEYEXPIRED;
    }
    return 0;
}

static int send_lock(struct core_job *job, enum backend_op_kind kind, int type)
{
    struct core_call *call = file_new_call(job, kind);

    call_locate_target(call);
    call->op.lock = job->request->lock;
    call->op.lock.type = type;
    call->op.will_retry = job->request->wait && type != F_UNLCK;
    return job_send(job, call, ASKED_FOR);
}

/* What was done under a lock comes first, even if its caller was killed. Gives 0 or WAIT. */
static int wait_to_unlock(struct core_job *job)
{
    if (job_wait_for_user(job) == WAIT || job_wait_for_creations(job) == WAIT)
        return WAIT;
    return file_wait_for_range_changes(job, job->file->node);
}

static int try_lock(struct core_job *job, struct core_file_use *use)
{
    if (job->request->lock.type == F_UNLCK && !holders_may_hold(job->file, &job->request->lock))
        return 0;
    if (job->interrupted)
        return -EINTR;
    if (timer_is_running(&job->timer))
        return WAIT;
    if (job->core->shutting_down)
        return -ESHUTDOWN;
    if (job->request->lock.type != F_WRLCK && job->file->has_locked && wait_to_unlock(job) == WAIT)
        return WAIT;
    /* Whatever was written through a mapping must reach the backend while the lock holds. */
    if (job->request->lock.type != F_WRLCK && job->file->has_locked && !job->dropped_data &&
        (job->file->flags & O_ACCMODE) == O_RDWR)
        return job_drop_data(job, job->node);
    if (use->closes_put_off > 0 && job->rounds++ == 0)
        open_files_close_again(job->core, job->file->node);
    /* close(2) returns before we hear of it, and its caller takes the lock to be free by then. */
    if (use->locking || (use->lockers_leaving > 0 && job->request->lock.type != F_UNLCK))
        return job_park(job, &use->waiters);

    int result = job->request->lock.type == F_UNLCK ? 0 : finish_releases(job, use);
    if (result != 0)
        return result;
    use->locking = job->committed = true;
    job->phase = SENT;
    return send_lock(job, OP_LOCK, job->request->lock.type);
}

static bool is_refusal(int error)
{
    return error == -EAGAIN || error == -ENOLCK || error == -EBADF;
}

int step_lock(struct core_job *job)
{
    struct core_open_file *file = job->file;
    struct core_file_use *use = file->node->use;
    bool unlocks = job->request->lock.type == F_UNLCK;

    /* FUSE names the process for fcntl(2) only. */
    if (job->request->lock.is_flock && !unlocks)
        job->request->lock.pid = job_caller(job)->pid;
    if (job->phase == TRYING)
        return try_lock(job, use);

    int error = job->call->op.error;
    const struct backend_file_lock *sent = &job->call->op.lock;
    if (job->phase == SENT)
        job->first_lock = !holders_may_hold(file, sent);
    if (job->phase != DROPPING_DATA && error == 0)
        holders_note(file, sent);
    else if (job->phase == SENT && !unlocks && !is_refusal(error))
        holders_note_doubt(file, sent);
    if (job->phase == SENT && error == 0 && !unlocks) {
        /* Whoever held the lock may have written, within one tick of the timestamps too. */
        job->phase = DROPPING_DATA;
        node_expire_attr(job->core, file->node);
        node_doubt_pages(file->node);
        if (job_drop_data(job, job->node) == WAIT)
            return WAIT;
    }
    /* The caller was told EINTR. If it held some of the range before, an unlock would take that. */
    if (job->phase == DROPPING_DATA && job->abandoned && job->first_lock) {
        job->phase = UNDOING;
        return send_lock(job, OP_LOCK, F_UNLCK);
    }
    end_turn(job->core, use);
    job->committed = false;
    if (error != -EAGAIN || !job->request->wait || job->abandoned)
        return error;
    if (job->interrupted)
        return -EINTR;
    if (deadlock_is_closed_by(job))
        return -EDEADLK;

    job->phase = TRYING;
    job->retry_delay =
        job->retry_delay ? min_u64(job->retry_delay * 3 / 2, RETRY_LONGEST) : RETRY_FIRST;
    return job_sleep(job, job->retry_delay);
}

/* No backend can name a process. Any lock that is in the way is a true answer. */
static void prefer_own_holder(struct core_job *job, const struct backend_file_lock *wanted)
{
    struct core_request *request = job->request;

    for_each_holder (holder, job->file->node) {
        const struct ranges_item *range = holders_conflict(holder, wanted);

        if (!range)
            continue;
        request->lock = (struct backend_file_lock){
            .type = range->type, .first = range->first, .last = range->last, .pid = holder->pid};
        return;
    }
    if (!job->core->backend->flock_locks_bytes || request->lock.first > 0 ||
        request->lock.last < INT64_MAX)
        return;
    list_for_each (file, &job->file->node->use->files, struct core_open_file, node_link)
        if (file->has_flock && file->flock.type == request->lock.type)
            request->lock.pid = file->flock.pid;
}

int step_test_lock(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_TEST_LOCK);

    if (!op)
        return send_lock(job, OP_TEST_LOCK, job->request->lock.type);

    struct backend_file_lock wanted = job->request->lock;
    job->request->lock = op->lock;
    job->request->lock.pid = 0;
    if (op->error == 0 && op->lock.type != F_UNLCK)
        prefer_own_holder(job, &wanted);
    return op->error;
}

int lock_release_owner(struct core_job *job)
{
    struct core_node *node = job->file->node;
    struct core_holder *holder = holders_find(node, job->request->lock.owner);
    const struct backend_op *last = job_result(job, OP_LOCK);

    if (!holder || (last && error_is_about_ticket(last->error)))
        return 0;
    if (wait_to_unlock(job) == WAIT)
        return WAIT;
    if (node->use->locking)
        return job_park(job, &node->use->waiters);
    return job_send(job, new_release(holder), "a close drops its owner's locks");
}

/*
 * File locks. Owns each open file's record of who may hold locks through it. The backend never
 * waits for a lock, so a blocking request tries again and again. One lock call at a time is in
 * flight for a file, so that an interrupted one can be taken back before its owner's next is sent.
 * No lock is tried while a file that has been closed may still hold one.
 */
#include "cache/attr.h"
#include "cache/path.h"
#include "ops/file.h"
#include "ops/steps.h"

#include <fcntl.h>

#define RETRY_FIRST (2 * MILLISECOND)
#define RETRY_LONGEST (250 * MILLISECOND)
#define COMPLAINT_INTERVAL (60 * SECOND)

enum lock_phase {
    TRYING,
    SENT,
    DROPPING_DATA,
    UNDOING
};

static int refuse(struct core_job *job)
{
    struct core *core = job->core;
    uint64_t now = core_tick(core);

    if (core->last_lock_complaint + COMPLAINT_INTERVAL < now) {
        AUTO_FREE char *path = node_path(core, job->file->node, NULL, true);
        core->last_lock_complaint = now;
        log_warning("cannot lock %s: locks do not reach the server over NFSv3; mount with vers=4, "
                    "or with nolock if locks among this machine's processes are enough",
                    path);
    }
    return -ENOLCK;
}

static uint64_t *find_owner(const struct core_open_file *file, uint64_t owner)
{
    for (size_t i = 0; i < file->lock_owner_count; i++)
        if (file->lock_owners[i] == owner)
            return &file->lock_owners[i];
    return NULL;
}

static struct core_open_file *file_locked_by(const struct core_node *node, uint64_t owner)
{
    list_for_each (file, &node->use->files, struct core_open_file, node_link)
        if (find_owner(file, owner))
            return file;
    return NULL;
}

/* Says whether the owner held nothing on the file before. */
static bool remember_owner(struct core_open_file *file, const struct backend_file_lock *lock)
{
    bool is_first = lock->is_flock ? !file->has_flock : !file_locked_by(file->node, lock->owner);

    file->has_locked = true;
    if (lock->is_flock) {
        file->has_flock = true;
    } else if (!find_owner(file, lock->owner)) {
        file->lock_owners =
            xreallocarray(file->lock_owners, file->lock_owner_count + 1, sizeof(lock->owner));
        file->lock_owners[file->lock_owner_count++] = lock->owner;
    }
    return is_first;
}

static void forget_owner(struct core_open_file *file, uint64_t owner)
{
    uint64_t *place = find_owner(file, owner);

    if (place)
        *place = file->lock_owners[--file->lock_owner_count];
}

static void note_unlock(struct core_open_file *file, const struct backend_file_lock *lock)
{
    if (lock->is_flock)
        file->has_flock = false;
    else if (lock->first == 0 && lock->last == INT64_MAX)
        forget_owner(file, lock->owner);
}

static void end_turn(struct core *core, struct core_file_use *use)
{
    use->locking = false;
    waiters_wake(core, &use->waiters);
}

static int send_lock(struct core_job *job, enum backend_op_kind kind, int type)
{
    struct core_call *call = file_new_call(job, kind);

    call_locate_target(call);
    call->op.lock = job->request->lock;
    call->op.lock.type = type;
    return job_send(job, call, ASKED_FOR);
}

static int try_lock(struct core_job *job, struct core_file_use *use)
{
    if (job->interrupted)
        return -EINTR;
    if (timer_is_running(&job->timer))
        return WAIT;
    if (job->core->shutting_down)
        return -ESHUTDOWN;
    if (job->request->lock.type != F_WRLCK && job->file->has_locked &&
        job_wait_for_user(job) == WAIT)
        return WAIT;
    /* Whatever was written through a mapping must reach the backend while the lock holds. */
    if (job->request->lock.type != F_WRLCK && job->file->has_locked && !job->dropped_data &&
        (job->file->flags & O_ACCMODE) == O_RDWR)
        return job_drop_data(job, job->node);
    /* close(2) returns before we hear of it, and its caller takes the lock to be free by then. */
    if (use->locking || (use->lockers_leaving > 0 && job->request->lock.type != F_UNLCK))
        return job_park(job, &use->waiters);
    use->locking = job->committed = true;
    job->phase = SENT;
    return send_lock(job, OP_LOCK, job->request->lock.type);
}

int step_lock(struct core_job *job)
{
    struct core_open_file *file = job->file;
    struct core_file_use *use = file->node->use;
    bool unlocks = job->request->lock.type == F_UNLCK;

    if (!job->core->backend->can_lock)
        return unlocks ? 0 : refuse(job);
    if (job->phase == TRYING)
        return try_lock(job, use);

    int error = job->call->op.error;
    if (job->phase == SENT && error == 0 && unlocks)
        note_unlock(file, &job->request->lock);
    if (job->phase == SENT && error == 0 && !unlocks) {
        /* Whoever held the lock may have written, within one tick of the timestamps too. */
        job->first_lock = remember_owner(file, &job->request->lock);
        job->phase = DROPPING_DATA;
        node_expire_attr(job->core, file->node);
        node_doubt_pages(file->node);
        if (job_drop_data(job, job->node) == WAIT)
            return WAIT;
    }
    /* The caller was told EINTR. With other ranges held, unlocking this one might cut into them. */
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

    job->phase = TRYING;
    job->retry_delay =
        job->retry_delay ? min_u64(job->retry_delay * 3 / 2, RETRY_LONGEST) : RETRY_FIRST;
    return job_sleep(job, job->retry_delay);
}

int step_test_lock(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_TEST_LOCK);

    if (!job->core->backend->can_lock)
        return refuse(job);
    if (!op)
        return send_lock(job, OP_TEST_LOCK, job->request->lock.type);
    job->request->lock = op->lock;
    return op->error;
}

static void owner_released(struct core_call *call)
{
    end_turn(call->core, call->target->use);
}

int lock_release_owner(struct core_job *job)
{
    struct core_node *node = job->file->node;
    struct core_open_file *file = file_locked_by(node, job->request->lock.owner);

    if (!file)
        return 0;
    if (job_wait_for_user(job) == WAIT)
        return WAIT;
    if (node->use->locking)
        return job_park(job, &node->use->waiters);
    node->use->locking = true;
    forget_owner(file, job->request->lock.owner);

    struct core_call *call = call_new(job->core, OP_LOCK, node, NULL, file->credentials);
    call_set_file(call, file);
    call->op.lock = (struct backend_file_lock){
        .owner = job->request->lock.owner, .type = F_UNLCK, .last = INT64_MAX};
    call->done = owner_released;
    return job_send(job, call, "a close drops its owner's locks");
}

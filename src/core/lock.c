/*
 * File locks. The backend never waits for one, so a blocking request tries again and again. One
 * lock call at a time is in flight for a file, so that an interrupted one can be taken back
 * before its owner's next is sent.
 */
#include "backlog.h"
#include "file.h"

#include <fcntl.h>

#define RETRY_FIRST (2 * MILLISECOND)
#define RETRY_LONGEST (250 * MILLISECOND)
#define COMPLAINT_INTERVAL (60 * SECOND)

enum phase {
    TRYING,
    SENT,
    DROPPING_DATA,
    UNDOING
};

static int refuse(struct request *request)
{
    struct core *core = request->state.core;
    uint64_t now = core_tick(core);

    if (core->last_lock_complaint + COMPLAINT_INTERVAL < now) {
        AUTO_FREE char *path = node_path(core, request->state.file->node, NULL, true);
        core->last_lock_complaint = now;
        log_warning("cannot lock %s: locks do not reach the server over NFSv3; mount with vers=4, "
                    "or with nolock if locks among this machine's processes are enough",
                    path);
    }
    return -ENOLCK;
}

static uint64_t *find_owner(const struct open_file *file, uint64_t owner)
{
    for (size_t i = 0; i < file->lock_owner_count; i++)
        if (file->lock_owners[i] == owner)
            return &file->lock_owners[i];
    return NULL;
}

static struct open_file *file_locked_by(const struct node *node, uint64_t owner)
{
    list_for_each (file, &node->use->files, struct open_file, node_link)
        if (find_owner(file, owner))
            return file;
    return NULL;
}

/* Says whether the owner held nothing on the file before. */
static bool remember_owner(struct open_file *file, const struct file_lock *lock)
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

static void forget_owner(struct open_file *file, uint64_t owner)
{
    uint64_t *place = find_owner(file, owner);

    if (place)
        *place = file->lock_owners[--file->lock_owner_count];
}

static void note_unlock(struct open_file *file, const struct file_lock *lock)
{
    if (lock->is_flock)
        file->has_flock = false;
    else if (lock->first == 0 && lock->last == INT64_MAX)
        forget_owner(file, lock->owner);
}

static void end_turn(struct core *core, struct file_use *use)
{
    use->locking = false;
    requests_wake(core, &use->waiters);
}

static int send_lock(struct request *request, enum op_kind kind, int type)
{
    struct call *call = file_new_call(request, kind);

    call_locate_target(call);
    call->op.lock = request->lock;
    call->op.lock.type = type;
    return request_send(request, call);
}

static int try_lock(struct request *request, struct file_use *use)
{
    struct request_state *state = &request->state;

    if (state->interrupted)
        return -EINTR;
    if (timer_is_running(&state->timer))
        return WAIT;
    if (state->core->shutting_down)
        return -ESHUTDOWN;
    if (request->lock.type != F_WRLCK && state->file->has_locked &&
        backlog_wait_for_user(request) == WAIT)
        return WAIT;
    /* Whatever was written through a mapping must reach the backend while the lock holds. */
    if (request->lock.type != F_WRLCK && state->file->has_locked && !state->wrote_mapping &&
        (state->file->flags & O_ACCMODE) == O_RDWR) {
        state->wrote_mapping = true;
        return request_drop_data(request, request->node);
    }
    if (use->locking)
        return request_park(request, &use->waiters);
    use->locking = state->committed = true;
    state->phase = SENT;
    return send_lock(request, OP_LOCK, request->lock.type);
}

int step_lock(struct request *request)
{
    struct request_state *state = &request->state;
    struct open_file *file = state->file;
    struct file_use *use = file->node->use;
    bool unlocks = request->lock.type == F_UNLCK;

    if (!state->core->backend->can_lock)
        return unlocks ? 0 : refuse(request);
    if (state->phase == TRYING)
        return try_lock(request, use);

    int error = state->call->op.error;
    if (state->phase == SENT && error == 0 && unlocks)
        note_unlock(file, &request->lock);
    if (state->phase == SENT && error == 0 && !unlocks) {
        /* Whoever held the lock may have written, within one tick of the timestamps too. */
        state->first_lock = remember_owner(file, &request->lock);
        state->phase = DROPPING_DATA;
        node_expire_attr(state->core, file->node);
        node_doubt_pages(file->node);
        if (request_drop_data(request, request->node) == WAIT)
            return WAIT;
    }
    /* The caller was told EINTR. With other ranges held, unlocking this one might cut into them. */
    if (state->phase == DROPPING_DATA && state->abandoned && state->first_lock) {
        state->phase = UNDOING;
        return send_lock(request, OP_LOCK, F_UNLCK);
    }
    end_turn(state->core, use);
    state->committed = false;
    if (error != -EAGAIN || !request->wait || state->abandoned)
        return error;
    if (state->interrupted)
        return -EINTR;

    state->phase = TRYING;
    state->retry_delay =
        state->retry_delay ? min_u64(state->retry_delay * 3 / 2, RETRY_LONGEST) : RETRY_FIRST;
    return request_sleep(request, state->retry_delay);
}

int step_test_lock(struct request *request)
{
    const struct op *op = request_result(request, OP_TEST_LOCK);

    if (!request->state.core->backend->can_lock)
        return refuse(request);
    if (!op)
        return send_lock(request, OP_TEST_LOCK, request->lock.type);
    request->lock = op->lock;
    return op->error;
}

static void owner_released(struct call *call)
{
    end_turn(call->core, call->target->use);
}

int lock_release_owner(struct request *request)
{
    struct node *node = request->state.file->node;
    struct open_file *file = file_locked_by(node, request->lock.owner);

    if (!file)
        return 0;
    if (backlog_wait_for_user(request) == WAIT)
        return WAIT;
    if (node->use->locking)
        return request_park(request, &node->use->waiters);
    node->use->locking = true;
    forget_owner(file, request->lock.owner);

    struct call *call = call_new(request->state.core, OP_LOCK, node, NULL, file->credentials);
    call_set_file(call, file);
    call->op.lock =
        (struct file_lock){.owner = request->lock.owner, .type = F_UNLCK, .last = INT64_MAX};
    call->done = owner_released;
    return request_send(request, call);
}

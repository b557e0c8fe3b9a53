/*
 * Owns each open file's record of the locks that were taken through it. An owner has a holder in
 * every file that it has locked through, until it unlocks everything there. Its ranges are all in
 * one of them, the one that it used last.
 *
 * Locks stay for as long as the data that was written under them waits for a ticket. Their owner
 * may be dead by then, so the release that its close asked for is put off and tried again here.
 */
#include "holders.h"

#include "cache/waiters.h"

#include <fcntl.h>

static void drop_holder(struct core_holder *holder)
{
    loop_stop_timer(holder->file->core->loop, &holder->next_release);
    list_remove(&holder->link);
    ranges_clear(&holder->ranges);
    free(holder);
}

struct core_holder *holders_find(const struct core_node *node, uint64_t owner)
{
    for_each_holder (holder, node)
        if (holder->owner == owner)
            return holder;
    return NULL;
}

bool holders_may_hold(const struct core_open_file *file, const struct backend_file_lock *lock)
{
    if (lock->is_flock)
        return file->has_flock;
    for_each_holder (holder, file->node)
        if (holder->owner == lock->owner &&
            (holder->is_unsure || ranges_overlap(&holder->ranges, lock)))
            return true;
    return false;
}

const struct ranges_item *holders_conflict(const struct core_holder *holder,
                                           const struct backend_file_lock *lock)
{
    return holder->owner == lock->owner ? NULL : ranges_conflict(&holder->ranges, lock);
}

static struct core_holder *holder_of(struct core_open_file *file, uint64_t owner)
{
    list_for_each (holder, &file->holders, struct core_holder, link)
        if (holder->owner == owner)
            return holder;

    struct core_holder *added = xmalloc(sizeof(*added));
    *added = (struct core_holder){.file = file, .owner = owner};
    list_append(&file->holders, &added->link);
    return added;
}

static void note_unlock(struct core_open_file *file, const struct backend_file_lock *lock)
{
    for_each_holder (holder, file->node) {
        if (holder->owner != lock->owner)
            continue;
        ranges_apply(&holder->ranges, lock);
        if (holder->file == file && lock->first == 0 && lock->last == INT64_MAX)
            drop_holder(holder);
    }
}

/* A release from before a lock must not take that along. The owner's next close asks again. */
static void cancel_releases(const struct core_open_file *file, uint64_t owner)
{
    for_each_holder (holder, file->node)
        if (holder->owner == owner)
            loop_stop_timer(file->core->loop, &holder->next_release);
}

static void note_lock(struct core_open_file *file, const struct backend_file_lock *lock)
{
    struct core_holder *latest = holder_of(file, lock->owner);

    for_each_holder (holder, file->node) {
        if (holder == latest || holder->owner != lock->owner || holder->ranges.count == 0)
            continue;
        ranges_clear(&latest->ranges);
        latest->ranges = holder->ranges;
        holder->ranges = (struct ranges){0};
    }
    cancel_releases(file, lock->owner);
    latest->pid = lock->pid;
    ranges_apply(&latest->ranges, lock);
}

void holders_note(struct core_open_file *file, const struct backend_file_lock *lock)
{
    file->has_locked |= lock->type != F_UNLCK;
    if (lock->is_flock) {
        file->has_flock = lock->type != F_UNLCK;
        file->flock = *lock;
    } else if (lock->type == F_UNLCK) {
        note_unlock(file, lock);
    } else {
        note_lock(file, lock);
    }
}

void holders_note_doubt(struct core_open_file *file, const struct backend_file_lock *lock)
{
    file->has_locked = true;
    if (lock->is_flock)
        file->has_flock = true;
    else
        holder_of(file, lock->owner)->is_unsure = true;
}

void holders_end_turn(struct core *core, struct core_file_use *use)
{
    use->locking = false;
    waiters_wake(core, &use->waiters);
}

static void release_again(struct core_holder *holder)
{
    call_send(holders_new_release(holder), "a close could not drop its owner's locks yet");
}

static void release_is_due(struct loop_timer *timer)
{
    struct core_holder *holder = container_of(timer, struct core_holder, next_release);
    struct core_open_file *file = holder->file;

    /* The file's own close drops every lock. */
    if (file->references == 0)
        return;
    /* A backend may keep each unlock that it cannot send, so none is added without a ticket. */
    if (file->node->use->locking || !backend_knows(file->core->backend, file->credentials->uid))
        loop_start_timer(file->core->loop, timer, PUT_OFF_INTERVAL);
    else
        release_again(holder);
}

static void released(struct core_call *call)
{
    struct core_holder *holder = call->context;

    if (error_is_about_ticket(call->op.error)) {
        holder->refused_at = call->sent;
        holder->next_release.expired = release_is_due;
        loop_start_timer(call->core->loop, &holder->next_release, PUT_OFF_INTERVAL);
    } else {
        drop_holder(holder);
    }
    holders_end_turn(call->core, call->target->use);
}

struct core_call *holders_new_release(struct core_holder *holder)
{
    struct core_open_file *file = holder->file;
    struct core_call *call = call_new(file->core, OP_LOCK, file->node, NULL, file->credentials);

    file->node->use->locking = true;
    call_set_file(call, file);
    call->op.lock =
        (struct backend_file_lock){.owner = holder->owner, .type = F_UNLCK, .last = INT64_MAX};
    call->context = holder;
    call->done = released;
    return call;
}

void holders_release_again(const struct core_node *node, uint64_t before)
{
    for_each_holder (holder, node)
        if (!node->use->locking && timer_is_running(&holder->next_release) &&
            holder->refused_at < before)
            release_again(holder);
}

void holders_free(struct core_open_file *file)
{
    list_for_each (holder, &file->holders, struct core_holder, link)
        drop_holder(holder);
}

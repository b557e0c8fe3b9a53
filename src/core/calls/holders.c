/*
 * Owns each open file's record of the locks that were taken through it. An owner has a holder in
 * every file that it has locked through, until it unlocks everything there. Its ranges are all in
 * one of them, the one that it used last.
 */
#include "holders.h"

#include <fcntl.h>

struct core_holder *holders_find(const struct core_node *node, uint64_t owner)
{
    struct core_holder *found = NULL;

    for_each_holder (holder, node)
        if (holder->owner == owner && (!found || holder->ranges.count > 0))
            found = holder;
    return found;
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
            holders_drop(holder);
    }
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

void holders_drop(struct core_holder *holder)
{
    loop_stop_timer(holder->file->core->loop, &holder->next_release);
    list_remove(&holder->link);
    ranges_clear(&holder->ranges);
    free(holder);
}

void holders_free(struct core_open_file *file)
{
    list_for_each (holder, &file->holders, struct core_holder, link)
        holders_drop(holder);
}

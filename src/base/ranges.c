#include "briskfs/ranges.h"

#include <fcntl.h>
#include <stdlib.h>

static bool overlaps(const struct ranges_item *item, const struct backend_file_lock *lock)
{
    return item->first <= lock->last && lock->first <= item->last;
}

bool ranges_overlap(const struct ranges *ranges, const struct backend_file_lock *lock)
{
    for (size_t i = 0; i < ranges->count; i++)
        if (overlaps(&ranges->items[i], lock))
            return true;
    return false;
}

const struct ranges_item *ranges_conflict(const struct ranges *ranges,
                                          const struct backend_file_lock *lock)
{
    for (size_t i = 0; i < ranges->count; i++)
        if (overlaps(&ranges->items[i], lock) &&
            (lock->type == F_WRLCK || ranges->items[i].type == F_WRLCK))
            return &ranges->items[i];
    return NULL;
}

void ranges_apply(struct ranges *ranges, const struct backend_file_lock *lock)
{
    /* At most one range is split in two, and one is added. */
    struct ranges_item *items = xreallocarray(NULL, ranges->count + 2, sizeof(*items));
    struct ranges_item added = {lock->first, lock->last, lock->type};
    size_t count = 0;

    for (size_t i = 0; i < ranges->count; i++) {
        struct ranges_item old = ranges->items[i];

        if (old.type == lock->type && old.first <= lock->last + 1 && lock->first <= old.last + 1) {
            added.first = min_u64(added.first, old.first);
            added.last = max_u64(added.last, old.last);
        } else if (!overlaps(&old, lock)) {
            items[count++] = old;
        } else {
            if (old.first < lock->first)
                items[count++] = (struct ranges_item){old.first, lock->first - 1, old.type};
            if (old.last > lock->last)
                items[count++] = (struct ranges_item){lock->last + 1, old.last, old.type};
        }
    }
    if (lock->type != F_UNLCK)
        items[count++] = added;
    free(ranges->items);
    *ranges = (struct ranges){items, count};
}

void ranges_clear(struct ranges *ranges)
{
    free(ranges->items);
    *ranges = (struct ranges){0};
}

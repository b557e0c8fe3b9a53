/* The byte ranges that one owner has locked in one file, merged and split as fcntl(2) does. */
#pragma once

#include "briskfs/backend.h"

struct ranges_item {
    uint64_t first, last; /* inclusive */
    int type;             /* F_RDLCK or F_WRLCK */
};

/* A zeroed one is empty. The items are disjoint, and in no order. */
struct ranges {
    struct ranges_item *items;
    size_t count;
};

/* The lock replaces what it overlaps, and joins neighbours of its type. F_UNLCK only removes. */
void ranges_apply(struct ranges *ranges, const struct backend_file_lock *lock);
bool ranges_overlap(const struct ranges *ranges, const struct backend_file_lock *lock);
/* A range that keeps another owner from taking this lock, or NULL. */
const struct ranges_item *ranges_conflict(const struct ranges *ranges,
                                          const struct backend_file_lock *lock);
void ranges_clear(struct ranges *ranges);

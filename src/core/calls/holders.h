/* Who holds which locks through this mount. */
#pragma once

#include "briskfs/ranges.h"
#include "calls/open_file.h"

/* An owner of byte ranges that has locked through one open file. */
struct core_holder {
    struct list link;
    struct core_open_file *file;
    uint64_t owner;
    pid_t pid;
    bool is_unsure; /* it may hold more than `ranges` */
    struct ranges ranges;
    struct loop_timer next_release; /* runs while its release is put off; see ops/lock.c */
    uint64_t refused_at;            /* when a release was last sent that had to be */
};

#define for_each_holder(holder, node)                                                              \
    list_for_each (holder##_file, &(node)->use->files, struct core_open_file, node_link)           \
        list_for_each (holder, &holder##_file->holders, struct core_holder, link)

/* The one with the owner's ranges, else any of the owner's, or NULL. */
struct core_holder *holders_find(const struct core_node *node, uint64_t owner);
/* Whether the lock's owner may hold any of its range. */
bool holders_may_hold(const struct core_open_file *file, const struct backend_file_lock *lock);
/* A range by which this holder keeps another owner from the lock, or NULL. */
const struct ranges_item *holders_conflict(const struct core_holder *holder,
                                           const struct backend_file_lock *lock);

/* The backend has granted a lock or an unlock. */
void holders_note(struct core_open_file *file, const struct backend_file_lock *lock);
/* A lock has failed in a way that leaves open whether the server granted it. */
void holders_note_doubt(struct core_open_file *file, const struct backend_file_lock *lock);
void holders_drop(struct core_holder *holder);
void holders_free(struct core_open_file *file);

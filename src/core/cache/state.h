/*
 * What the parts of the core share.
 *
 * Time and order are one thing here. core_tick() is the loop's clock, made strictly increasing. A
 * fact read from the backend carries the tick at which its call was sent, and a change carries the
 * tick at which its reply came. Of two facts about one thing the later tick wins, which is how a
 * reply that predates a change is kept from undoing it.
 */
#pragma once

#include "briskfs/core.h"
#include "briskfs/log.h"
#include "briskfs/table.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct core {
    struct loop *loop;
    struct backend *backend;
    struct core_host *host;
    struct core_config config;
    struct core_stats stats;
    uint64_t last_tick;
    bool shutting_down, freeing;
    bool has_failed_to_read_acl;

    struct table nodes;
    struct core_node_ids *ids;
    struct core_node *root;
    uint64_t root_volume;
    struct list dirs;
    struct table aliases;
    struct list notices; /* oldest first */
    struct list notice_waiters;
    struct table doubts;
    unsigned withdrawals; /* names that the kernel is being told to look up again */

    struct list jobs, woken;
    struct loop_task run_woken;

    struct list calls, calls_behind_renames, calls_behind_removals;
    unsigned renames_in_flight, changes_in_flight;
    uint64_t last_awaited_call; /* when one was sent that is not in the background */
    bool gives_stamps; /* a change has come back with its directory's stamp from just before */
    struct backend_file_time backend_clock; /* a time that the backend's clock has reached */

    struct table processes;
    struct list processes_by_age;
    uint64_t last_removal, last_long_run;
    unsigned dirs_being_read_ahead, peeks_in_flight;
    uint64_t peek_bytes_in_flight;

    struct list file_contents; /* oldest first */
    uint64_t file_contents_bytes;
    struct loop_timer contents_expiry;

    struct table xattrs;
    struct list xattrs_by_age;
    uint64_t xattr_bytes;

    struct list open_files, stand_ins;
    uint64_t stand_ins_made;

    struct list early_removals, early_creations; /* the change log; oldest first */
    struct list early_waiters;                   /* woken when one of those ends */
    struct core_drafts *drafts;                  /* NULL until create=eager has been on */
    struct core_window *window;
    struct core_ledger *ledger;
    struct core_budget *budget;
};

/* Whether somebody without a ticket could see the attributes that the kernel keeps. */
static inline bool core_guards_attrs(const struct core *core)
{
    return core->backend->knows && !core->config.serves_one_user;
}

static inline uint64_t core_tick(struct core *core)
{
    core->last_tick = max_u64(core->last_tick + 1, loop_now(core->loop));
    return core->last_tick;
}

/* What is left of a lifetime that began at `start`. */
static inline uint64_t time_left(uint64_t start, uint64_t lifetime, uint64_t now)
{
    return start + lifetime > now ? start + lifetime - now : 0;
}

static inline void latency_record(struct core_latency *latency, uint64_t duration, int error)
{
    unsigned bucket = 0;

    for (uint64_t bound = 16 * MICROSECOND; duration > bound && bucket < LATENCY_BUCKETS - 1;
         bound *= 4)
        bucket++;
    latency->buckets[bucket]++;
    latency->count++;
    latency->errors += error != 0;
    latency->total_time += duration;
}

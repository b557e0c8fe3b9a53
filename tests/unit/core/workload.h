/* What the simulation's processes and its second client do. */
#pragma once

#include "briskfs/util.h"

#define SHELLS_MAX 12

struct scenario {
    uint64_t latency;
    unsigned stall_percent, loss_percent, failure_percent; /* of RPCs */
    bool kills, second_client, ends_abruptly;
    uint64_t cut_until;        /* the time before which no new RPC gets through */
    unsigned lie_percent;      /* of replies */
    unsigned nameless_percent; /* of processes, which have the id 0 */
    bool links;                /* most commands go to a few files that have several names */
    bool storm;      /* and all do nothing but open, truncate, link and remove them, with no rest */
    unsigned shells; /* each runs one random command after another */
};

extern struct scenario scenario;

/* Builds a tree, and returns when every process has ended. */
void run_workload(void);
/* For create=eager: makes new trees and works in them. Creations may still be pending when it
 * returns. */
void run_tree_workload(void);
/* Whether a command can end so with no fault injected. */
bool is_ordinary(int result);

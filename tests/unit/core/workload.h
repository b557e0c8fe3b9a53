/* What the simulation's processes and its second client do. */
#pragma once

#include "briskfs/util.h"

struct scenario {
    uint64_t latency;
    unsigned stall_percent, loss_percent, failure_percent; /* of RPCs */
    bool kills, second_client, ends_abruptly;
    unsigned shells; /* each runs one random command after another */
};

extern struct scenario scenario;

/* Builds a tree, and returns when every process has ended. */
void run_workload(void);

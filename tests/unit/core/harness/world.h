/* One mount of one scripted server, from its start to the checks that it left nothing behind. */
#pragma once

#include "model.h"
#include "programs.h"

#define ALICE 1000
#define BOB 1001

/* Longer than a directory must be still for its timestamps to be trusted. */
#define STILL (3 * SECOND)

/* Either may be NULL for the defaults. */
void world_start(const struct personality *personality, const struct core_config *config);
/* Waits until no request, RPC, removal or notice is outstanding. */
void world_settle(void);
/* Unmounts, and requires that no stand-in, open file or request is left. */
void world_stop(void);
/* Only tells the core to finish what is pending, and waits for that. */
void world_shut_down(void);
/* Frees everything without waiting, as a daemon does that has run out of time. */
void world_free(void);

/* How many of the core's log lines contain both texts. Each ends in a newline. */
unsigned logged(const char *first, const char *second);

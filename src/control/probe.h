/* Finds out whether the backend answers now. An idle mount has no other way to know. */
#pragma once

#include "briskfs/core.h"

struct probe;

struct probe *probe_new(struct loop *loop, struct core *core, struct backend *backend);
void probe_free(struct probe *probe);

/* Asks for the root's attributes, unless the last such call is still unanswered. */
void probe_start(struct probe *probe);
/* Whether waiting longer may still change the verdict. */
bool probe_is_undecided(const struct probe *probe);
/* The backend's own status. It is not `reachable` if the probe is overdue or found no root. */
struct backend_status probe_status(const struct probe *probe);

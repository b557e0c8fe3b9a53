/* Finds out whether the backend answers now. An idle mount has no other way to know. */
#pragma once

#include "briskfs/core.h"

struct control_probe;

struct control_probe *probe_new(struct loop *loop, struct core *core, struct backend *backend);
void probe_free(struct control_probe *probe);

/* Asks for the root's attributes, unless the last such call is still unanswered. */
void probe_start(struct control_probe *probe);
/* Whether waiting longer may still change the verdict. */
bool probe_is_undecided(const struct control_probe *probe);
/* The backend's own status. It is not `reachable` if the probe is overdue or found no root. */
struct backend_status probe_status(const struct control_probe *probe);

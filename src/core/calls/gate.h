/* What stands between the core's calls and the backend, once create=eager has been on. */
#pragma once

#include "cache/state.h"

/* Sets it up if the options ask for it. It then stays, since drafts leave traces in their nodes. */
void gate_configure(struct core *core);
void gate_free(struct core *core);

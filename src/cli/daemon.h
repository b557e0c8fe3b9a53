/* One mount, from reaching its source to the end of its backlog. */
#pragma once

#include "plan.h"

/*
 * Logs what goes wrong. In the foreground it returns at the mount's end, and says whether all work
 * was finished. Otherwise it returns twice: in the caller, as soon as it can say whether the mount
 * is usable, and in the daemon at the end.
 */
bool daemon_run(const struct cli_plan *plan, bool foreground);

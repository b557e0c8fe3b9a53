/* The daemon's state as JSON. docs/briskctl.md lists the fields, which never change meaning. */
#pragma once

#include "briskfs/core.h"
#include "protocol.h"

void report_status(json_object *status, struct core *core, const struct backend_status *link);
void report_failure(json_object *object, const struct core_late_failure *failure);

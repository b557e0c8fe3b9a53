/* The daemon's state as JSON. docs/briskctl.md lists the fields, which never change meaning. */
#pragma once

#include "briskfs/control.h"
#include "protocol.h"

void report_status(json_object *status, const struct control_config *config, struct core *core,
                   const struct backend_status *link);
void report_failure(json_object *object, const struct core_late_failure *failure);

/* The daemon's state as JSON. docs/briskctl.md lists the fields, which never change meaning. */
#pragma once

#include "briskfs/control.h"
#include "protocol.h"

/* These two make up a status. They tell `asker` only of their own failures, unless that is root. */
void report_counters(json_object *status, const struct control_config *config, struct core *core,
                     const struct backend_status *link, uid_t asker);
void report_recent_failures(json_object *status, struct core *core, uid_t asker);
void report_failure(json_object *object, const struct core_late_failure *failure);

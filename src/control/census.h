/* Who has sent how many requests since the last sample of one `briskctl top`. */
#pragma once

#include "briskfs/frontend.h"
#include "briskfs/table.h"
#include "protocol.h"

/* Starts out zeroed. */
struct control_census {
    struct table users, processes;
};

void census_count(struct control_census *census, const struct frontend_activity *activity);
/* Adds the busiest of each kind to a sample. */
void census_report(const struct control_census *census, json_object *sample);
void census_clear(struct control_census *census);

/* briskctl top. */
#pragma once

#include "status.h"

struct control_top {
    uint64_t interval;
    uint64_t count;    /* of samples; 0 for no end */
    uint64_t patience; /* with a daemon whose sample is due */
    bool json;
};

/* Also ends when the mounts have gone. Prints its own errors; -ENOENT means there is no mount. */
int top_run(const struct control_top *top, struct control_status *targets, size_t count);

/* top_text.c. `document` is what --json prints for one sample. */
void print_top_text(json_object *document);

/* The backend for a local directory. */
#pragma once

#include "briskfs/backend.h"
#include "briskfs/log.h"
#include "briskfs/loop.h"

struct local_config {
    const char *path;
    const char *mount_point; /* canonical; never entered, even if it lies inside the source */
};

/* Call it before mounting, since the source may be the mount point, and after the last fork(). */
int local_backend_open(struct loop *loop, const struct local_config *config,
                       struct backend **backend, struct log_complaint *complaint);

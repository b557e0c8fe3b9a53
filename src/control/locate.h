/* Finds the briskfs mount that holds a path, without ever hanging on that mount. */
#pragma once

#include "briskfs/mount.h"

enum control_depth {
    TO_MOUNT, /* takes the part inside the mount as it is written, and never touches the mount */
    TO_FILE,  /* follows links inside the mount too, and stops at the last name that exists */
};

struct control_place {
    const struct mount *mount; /* NULL when the path is in no briskfs mount */
    char *path;                /* absolute, without links or dots */
    bool widened;              /* the mount did not answer in time, so `path` is its mount point */
};

int locate(const struct mount_table *table, const char *path, enum control_depth depth,
           struct control_place *place);
/* Whether the kernel says that the daemon is gone. False when in doubt. */
bool mount_is_disconnected(const struct mount *mount);

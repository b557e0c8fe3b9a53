/*
 * The caller's own daemons whose mount is not in our table. They serve files that were open at a
 * lazy unmount, finish pending work, or have a mount in another namespace.
 */
#pragma once

#include "connection.h"

/* An array of their reports. One that does not answer in time has only its process id. */
json_object *fetch_unmounted(const struct mount_table *table, uint64_t deadline);

/*
 * Daemons whose mount is not in our table: they serve files that were open at a lazy unmount,
 * finish pending work, or have a mount in another namespace.
 */
#pragma once

#include "connection.h"

/* An array with the report of each that answers in time, and its `owner_uid`. */
json_object *fetch_unmounted(const struct mount_table *table, uint64_t limit);

/* Where a node is, by the names that are cached. */
#pragma once

#include "cache/dir.h"

/* Compares handles, so that a directory that was given a new node is still itself. */
bool node_is_at_or_below(const struct core_node *node, const struct core_node *top);
/* The first of its names that is not in doubt, if there is one. */
struct core_entry *node_best_name(const struct core_node *node, struct core_node **dir);
/* The directory and the name by which the node can be reached now. Either may be NULL. */
struct core_node *node_locate(const struct core_node *node, const char **name);
/* From the root, with `name` added if given. Where a name is unknown: NULL, or "?" if `lenient`. */
char *node_path(const struct core *core, const struct core_node *node, const char *name,
                bool lenient);

/* The last node on a path from the root that is cached, and whether that is the path's end. */
struct core_node *resolve_cached(struct core *core, const char *path, bool *is_whole);

/* Nodes as the kernel is told of them. */
#pragma once

#include "cache/dir.h"

/* These fill in all but the name's timeout. The attributes may be kept for `lifetime` at most. */
void node_describe_for_stat(struct core *core, struct core_node *node, uint64_t lifetime,
                            struct core_found *found);
void node_describe_by_name(struct core *core, struct core_node *node, uint64_t lifetime,
                           struct core_found *found);
/* What the second one gave is on its way to the kernel. */
void node_tell_kernel(struct core *core, struct core_node *node);

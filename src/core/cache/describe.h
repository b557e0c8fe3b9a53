/* Nodes as the kernel is told of them. */
#pragma once

#include "cache/dir.h"

/* The attributes as the kernel is to see them. */
void node_describe(struct core *core, struct node *node, uint64_t now, struct found *found);
/* The same, for the answer to a lookup or in a listing. */
void node_describe_by_name(struct core *core, struct node *node, uint64_t now, struct found *found);
/* Counts a lookup for the kernel. */
void node_tell_kernel(struct core *core, struct node *node);

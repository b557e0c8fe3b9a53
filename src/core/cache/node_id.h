/* The numbers by which the kernel knows nodes. */
#pragma once

#include "cache/node.h"

void node_ids_init(struct core *core);
void node_ids_free(struct core *core);

/* Gives the node an id if it has none. */
uint64_t node_id(struct core *core, struct core_node *node);
/* Of a node that has an id. */
uint32_t node_generation(const struct core *core, const struct core_node *node);
/* NULL for an id that no node has. */
struct core_node *node_by_id(const struct core *core, uint64_t id);
/* The node is being freed. */
void node_id_release(struct core *core, struct core_node *node);

/* Parts the node from its id, which stands for nothing until the kernel has forgotten it. */
void node_id_retire(struct core *core, struct core_node *node);
void node_id_forget_retired(struct core *core, uint64_t id, uint64_t lookups);

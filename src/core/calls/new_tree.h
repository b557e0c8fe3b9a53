/* When a directory is the top of a new tree, and when that ends. */
#pragma once

#include "calls/call.h"

bool new_trees_may_begin(const struct core *core);
/* This MKDIR has made the node. It begins a tree if the options and the directory allow one. */
void new_tree_begin(const struct core_call *mkdir, struct core_node *node);
/* Ends the trees that lie at or below the node, or have it in them. NULL stands for all. */
void new_trees_end_at(struct core *core, const struct core_node *node);
/* The top of the tree that has the node in it, or else the node. */
const struct core_node *new_tree_top_or(const struct core_node *node);
/* Drops what has not been sent. No call may be in flight. */
void new_trees_free(struct core *core);

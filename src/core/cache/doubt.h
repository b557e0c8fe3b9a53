/* Makes the kernel ask again before it uses a node's attributes, pages or name. */
#pragma once

#include "cache/node.h"

void doubt_raise(struct core *core, struct core_node *node);
/* A rename takes the kernel's name from under its notice, so the new name needs one too. */
void doubt_follow_rename(struct core *core, struct core_node *node);
/* Whether the kernel has heard of them all. Each that ends wakes `core->notice_waiters`. */
bool doubts_are_heard(const struct core *core);

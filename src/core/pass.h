/* Open directories, and the pass that each is making. */
#pragma once

#include "process.h"

/* Whether the process has listed the directory on a handle that is still open. */
bool pass_is_held_by(const struct dir *dir, const struct process *process);
/* When the pass began that the process was reading a moment ago; otherwise `now`. */
uint64_t pass_began_or(const struct dir *dir, const struct process *process, uint64_t now);
/* As node_attr_lifetime(), for a process that is reading the node's directory since `began`. */
uint64_t pass_attr_lifetime(struct core *core, const struct node *node, uint64_t began,
                            uint64_t now);
void pass_close(struct core *core, struct open_dir *open_dir);
void pass_close_all(struct core *core);

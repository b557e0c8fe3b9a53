/* Notices processes that ask one file after another for its ACL or attributes, and asks early. */
#pragma once

#include "cache/xattrs.h"
#include "predict/process.h"

/*
 * The process has a question about the node, which `answer` will serve unless it is NULL. Says
 * whether that is a reason to read ahead.
 */
bool xattr_run_note(struct core *core, struct core_process *process, struct core_node *node,
                    const char *question, struct core_xattr_answer *answer);
/* Spends the process's credits on the files after that one. It may push any answer out. */
void xattr_run_read_ahead(struct core *core, struct core_process *process, struct core_node *node);

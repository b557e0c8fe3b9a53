/*
 * The kernel subtracts a removal from its own link count a moment after it has been answered. If
 * another thread is shown the new count in that moment, the kernel reaches zero and refuses to link
 * the file. So a file that lives on counts as being removed until the remover's next request.
 */
#pragma once

#include "ops/job.h"

/* The request has removed one of the node's names, and is about to be answered. */
void link_count_hold(struct job *job, struct node *node);
/* The thread has come back, so the kernel is done with its last removal. */
void link_count_release(struct core *core, pid_t thread);
void link_count_release_all(struct core *core);

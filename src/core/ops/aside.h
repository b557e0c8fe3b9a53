/* Steps that move open files out of a removal's way. Each gives 0, WAIT or an error. */
#pragma once

#include "ops/job.h"

/* Gives the request's subject a stand-in in `dir`, by OP_LINK or by OP_RENAME from `name`. */
int stand_in_make(struct core_job *job, enum backend_op_kind how, struct core_node *dir,
                  const char *name);
/*
 * A file that a rename moves aside is only kept, until the rename is known to have worked. These
 * then make it a true stand-in, or give it back its name.
 */
int stand_in_confirm(struct core_job *job);
int stand_in_undo(struct core_job *job, const char *name);
/* Moves them all from `dir` to a holder in `parent`. Gives 0, WAIT or -EBUSY. */
int stand_ins_move_out(struct core_job *job, struct core_node *dir, struct core_node *parent);
void stand_in_unpin(struct core_job *job);

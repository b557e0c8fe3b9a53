/* Turns drafts into ordinary files, of which only the backend has the truth. */
#pragma once

#include "calls/creation.h"

/* The draft and all below it take no more changes, and end once they are sent. May be NULL. */
void hand_over(struct core_draft *draft);
/* The same for its top, without delay. */
void hand_over_tree(struct core_tree *tree);
/* Ends those that are ready, and the oldest settled ones if memory is short. */
void hand_over_run(struct core *core);
/* A file that is open on the draft alone, or NULL. */
struct core_open_file *draft_opener(const struct core_draft *draft);

/* These end a creation whose delivery has failed: as a whole, or only in making a link. */
void hand_over_failed(struct core_creation *creation, bool had_data, int error, const char *cause);
void hand_over_without_name(struct core_creation *creation, int error);

/* Notices processes that walk a tree, and reads the directories that they will want next. */
#pragma once

#include "predict/process.h"

/*
 * If the directory was read for this process's walk a moment ago, the tick from which knowledge
 * of it is good enough for that walk. Otherwise 0.
 */
uint64_t walk_accepts_since(struct core *core, struct process *process, const struct dir *dir);
/* The process has begun a pass, on knowledge as new as `since`. */
void walk_visit(struct core *core, struct process *process, struct dir *dir, uint64_t since);
/* Whether the directory's listing, as far as it has come, was read or confirmed for this walk. */
bool walk_has_listing(struct core *core, const struct process *process, const struct dir *dir);
/*
 * A walker may probe each directory for one name, such as .gitignore. Once the backend has denied
 * that name, it is not one that the server hides, and a listing that lacks it can be believed.
 */
void walk_note_missing(struct process *process, const char *name);
bool walk_knows_missing(struct core *core, const struct process *process, const struct dir *dir,
                        const char *name);
void walk_end(struct process *process);

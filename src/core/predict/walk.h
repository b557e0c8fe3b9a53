/* Notices processes that walk a tree, and reads the directories that they will want next. */
#pragma once

#include "predict/process.h"

/*
 * If the directory was read for this process's walk a moment ago, the tick from which knowledge
 * of it is good enough for that walk. Otherwise 0.
 */
uint64_t walk_accepts_since(struct core *core, struct core_process *process,
                            const struct core_dir *dir);
/* After a pause, confirms what was read ahead, all at once. */
void walk_resume(struct core_process *process);
/* The process has begun a pass, on knowledge as new as `since`. */
void walk_visit(struct core *core, struct core_process *process, struct core_dir *dir,
                uint64_t since);
/* The process is about to try an rmdir, which a listing could answer. */
void walk_approach(struct core *core, struct core_process *process, struct core_dir *dir);
/* Whether the first page of that listing is on its way. It will wake the directory. */
bool walk_is_reading_ahead(const struct core_process *process, const struct core_dir *dir);
/* Whether its listing, as far as it has come, was read for this walk, which has not got there. */
bool walk_has_read_ahead(struct core *core, const struct core_process *process,
                         const struct core_dir *dir);
/* Fills in those that were read for the process's walk, nearest first, and gives their number. */
size_t walk_listings_ahead(const struct core_process *process, struct core_listing **listings,
                           size_t most);
/* The process has read a file, which pays for a directory as well. */
void walk_earn_credit(struct core_process *process);
void walk_end(struct core_process *process);

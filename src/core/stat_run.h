/* Turns a run of lookups or stats in one directory into listing calls. */
#pragma once

#include "process.h"

/*
 * The request needs the backend for a name that exists. Gives WAIT if a page that should answer it
 * is on its way, and otherwise 0: ask for this one alone.
 */
int stat_run_miss(struct job *job, struct dir *dir, const struct entry *entry);
/* The same for a name that the cache knows nothing about. */
int stat_run_unknown(struct job *job, struct dir *dir);
/* A lookup has found a name that the cache did not have. */
void stat_run_count(struct job *job, struct dir *dir);
/* The process is about to begin a pass. */
void stat_run_note_pass(struct core *core, struct process *process, const struct dir *dir);
/* Whether a pass that began at `began` should wait for attributes that are on their way. */
bool stat_run_read_ahead(struct job *job, struct dir *dir, const struct entry *entry,
                         uint64_t began);

/* Turns a run of lookups or stats in one directory into listing calls. */
#pragma once

#include "predict/process.h"

/* What one request has waited for, so that it does so only once. Starts out zeroed. */
struct page_wait {
    bool tried_page;
    uint32_t names_listed; /* when it began to wait */
};

/*
 * A request needs the backend for a name that exists. True if a page that should answer it is on
 * its way, and will wake the directory. Otherwise, ask for this one alone.
 */
bool stat_run_miss(struct core *core, const struct caller *caller, struct dir *dir,
                   const struct entry *entry, struct page_wait *wait);
/* The same for a name that the cache knows nothing about. */
bool stat_run_unknown(struct core *core, const struct caller *caller, struct dir *dir,
                      struct page_wait *wait);
/* A lookup has found a name that the cache did not have. */
void stat_run_count(struct core *core, const struct caller *caller, struct dir *dir);
/* The process is about to begin a pass. */
void stat_run_note_pass(struct core *core, struct process *process, const struct dir *dir);
/* Whether a pass that began at `began` should wait for attributes that are on their way. */
bool stat_run_read_ahead(struct core *core, const struct caller *caller, struct dir *dir,
                         const struct entry *entry, uint64_t began);

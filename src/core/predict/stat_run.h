/* Turns a run of lookups or stats in one directory into listing calls. */
#pragma once

#include "predict/process.h"

/* What one request has waited for, so that it does so only once. Starts out zeroed. */
struct core_page_wait {
    bool tried_page;
    uint32_t names_listed; /* when it began to wait */
};

/*
 * A request needs the backend for a name that exists. True if a page that should answer it is on
 * its way, and will wake the directory. Otherwise, ask for this one alone.
 */
bool stat_run_miss(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                   const struct core_entry *entry, struct core_page_wait *wait);
/* The same for a name that the cache knows nothing about. */
bool stat_run_unknown(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                      struct core_page_wait *wait);
/* The same for a name that may well be missing, in a directory that is being filled. */
bool stat_run_missing(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                      struct core_page_wait *wait);
/* A lookup has found that its name is missing. */
void stat_run_count_missing(struct core *core, struct core_dir *dir);
/* A lookup has found a name that the cache did not have. */
void stat_run_count(struct core *core, const struct core_caller *caller, struct core_dir *dir);
/* The process is about to begin a pass. */
void stat_run_note_pass(struct core *core, struct core_process *process,
                        const struct core_dir *dir);
/* Whether a pass that began at `began` should wait for attributes that are on their way. */
bool stat_run_read_ahead(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                         const struct core_entry *entry, uint64_t began);

/* What the core remembers about the processes that have lately listed, read or removed something.
 */
#pragma once

#include "cache/listing.h"

/* How keen a process is on one kind of contents; see reader.c. */
struct core_appetite {
    unsigned run, credits;
    uint64_t last_read;
};

struct core_process {
    struct table_link link;
    struct list age_link;
    uint64_t id; /* changes with the process's start time and credentials */
    pid_t pid, parent;
    uint64_t start_time;
    struct backend_credentials *credentials;

    uint64_t last_active; /* when a request of its last came, or was answered */
    uint64_t resumed_at;  /* when the first one came after its last pause */
    unsigned removals_in_a_row;
    uint64_t last_removal, failures_seen;
    uint64_t long_run_at;       /* its last removal in a run that was long enough by itself */
    uint64_t long_run_failures; /* the mount's late failures by then */
    uint64_t wants_attrs_until; /* it has been looking at the files that it lists */
    uint64_t looks_up_until;    /* it has been looking up one name after another */
    struct core_appetite appetites[CONTENTS_KIND_COUNT];
    struct core_xattr_run *xattr_run; /* from malloc(), and owns nothing */
    struct core_walk *walk;
    uint32_t last_top_parent;    /* where the last directory is that it came to outside a walk, */
    char *last_top_name;         /* and its name there */
    uint32_t unguessed_siblings; /* how many of those in a row followed a sibling unforeseen */
};

/* NULL for a caller that cannot be named. Valid until the next call of this function. */
struct core_process *process_of(struct core *core, const struct core_caller *caller);
/* The record of this process, if there is one. */
struct core_process *process_find(struct core *core, pid_t pid);
/* A request of this process, if it is known, has been with the core from `began` until now. */
void process_note_activity(struct core *core, pid_t pid, uint64_t began);
bool process_wants_attrs(struct core *core, const struct core_process *process);
/* Whether it was the last to open or list the directory, and not only had it read ahead. */
bool process_has_listed(const struct core_process *process, const struct core_dir *dir);
/* Whether it has listed the directory on a handle that is still open. */
bool process_holds_pass(const struct core_process *process, const struct core_dir *dir);

bool process_deletes_in_bulk(struct core *core, struct core_process *process);
void process_count_removal(struct core *core, struct core_process *process, int error);
/* Its rmdir has failed because the directory is not empty. */
void process_note_refusal(const struct core_process *process, struct core_dir *dir);
void process_note_pass(const struct core_process *process, struct core_dir *dir);
/* Whether any process may be in a run of removals. */
bool processes_may_be_removing(const struct core *core, uint64_t now);
/* The process has done something other than removing. */
void process_end_removals(struct core *core, pid_t pid);

void process_free_all(struct core *core);

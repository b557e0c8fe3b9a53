/*
 * Owns what is remembered of recent callers, and tells which are deleting in bulk. The oldest
 * record makes room for a new one; a process without one is only served more slowly. Other
 * credentials, or another start time, make it a new process.
 */
#include "process.h"

#include "cache/freshness.h"
#include "calls/ledger.h"
#include "predict/walk.h"

#define PROCESSES_KEPT 1024
#define BULK_REMOVALS 16
/* After this long without a removal, the count starts again. */
#define BULK_PAUSE (10 * SECOND)
/* For this long after a long run, the runs of that process and of its siblings count as bulk. */
#define BULK_MEMORY (5 * SECOND)
/* It adopts orphans and starts services, so its children have nothing to do with each other. */
#define INIT_PID 1

struct core_process *process_find(struct core *core, pid_t pid)
{
    struct table_link *link = table_find(&core->processes, (uint32_t)pid);

    return link ? container_of(link, struct core_process, link) : NULL;
}

static void process_free(struct core *core, struct core_process *process)
{
    walk_end(process);
    table_remove(&core->processes, &process->link);
    list_remove(&process->age_link);
    credentials_unref(process->credentials);
    free(process->last_top_name);
    free(process->xattr_run);
    free(process);
}

static void free_oldest(struct core *core)
{
    process_free(core,
                 container_of(list_pop(&core->processes_by_age), struct core_process, age_link));
}

void process_free_all(struct core *core)
{
    while (core->processes.count > 0)
        free_oldest(core);
    table_trim(&core->processes);
}

static bool is_same(const struct core_process *process, const struct core_caller *caller)
{
    return credentials_equal(process->credentials, caller->credentials) &&
           (!process->start_time || !caller->start_time ||
            process->start_time == caller->start_time);
}

struct core_process *process_of(struct core *core, const struct core_caller *caller)
{
    if (caller->pid == 0)
        return NULL;
    struct core_process *process = process_find(core, caller->pid);
    if (process && !is_same(process, caller)) {
        process_free(core, process);
        process = NULL;
    }
    if (!process) {
        if (core->processes.count >= PROCESSES_KEPT)
            free_oldest(core);
        process = xzalloc(sizeof(*process));
        process->id = core_tick(core);
        process->pid = caller->pid;
        /* Most opens are followed by a read, and many processes open only one file. */
        process->appetites[CONTENTS_OF_FILES].credits = 1;
        process->failures_seen = core->stats.late_failures;
        process->credentials = credentials_ref(caller->credentials);
        table_insert(&core->processes, &process->link, (uint32_t)caller->pid);
    }
    process->parent = caller->parent;
    if (caller->start_time)
        process->start_time = caller->start_time;
    list_remove(&process->age_link);
    list_append(&core->processes_by_age, &process->age_link);
    return process;
}

void process_note_activity(struct core *core, pid_t pid, uint64_t began)
{
    struct core_process *process = process_find(core, pid);

    if (!process)
        return;
    if (began > process->last_active + WALK_PAUSE)
        process->resumed_at = began;
    process->last_active = core->last_tick;
}

static bool are_siblings(const struct core_process *a, const struct core_process *b)
{
    return a->parent > INIT_PID && a->parent == b->parent &&
           a->credentials->uid == b->credentials->uid;
}

/* A late failure shows that the backend's word cannot be relied on, so it ends the memory. */
static bool follows_long_run(const struct core *core, const struct core_process *process,
                             uint64_t now)
{
    if (core->last_long_run + BULK_MEMORY <= now)
        return false;
    list_for_each (other, &core->processes_by_age, struct core_process, age_link)
        if (other->long_run_at + BULK_MEMORY > now &&
            other->long_run_failures == core->stats.late_failures &&
            (other == process || are_siblings(other, process)))
            return true;
    return false;
}

bool process_deletes_in_bulk(struct core *core, struct core_process *process)
{
    uint64_t now = core_tick(core);

    if (!process)
        return false;
    if (ledger_blames(core, process->pid, &process->failures_seen))
        process->removals_in_a_row = 0;
    if (process->removals_in_a_row == 0 || process->last_removal + BULK_PAUSE <= now)
        return false;
    return process->removals_in_a_row == BULK_REMOVALS || follows_long_run(core, process, now);
}

bool process_wants_attrs(struct core *core, const struct core_process *process)
{
    return process && process->wants_attrs_until > core_tick(core);
}

void process_count_removal(struct core *core, struct core_process *process, int error)
{
    uint64_t now = core_tick(core);

    if (!process)
        return;
    if (process->last_removal + BULK_PAUSE <= now)
        process->removals_in_a_row = 0;
    process->last_removal = core->last_removal = now;
    /* A refusal neither counts nor interrupts: some deleters try unlink on every directory. */
    if (error != 0)
        return;
    if (process->removals_in_a_row < BULK_REMOVALS)
        process->removals_in_a_row++;
    if (process->removals_in_a_row == BULK_REMOVALS) {
        process->long_run_at = core->last_long_run = now;
        process->long_run_failures = core->stats.late_failures;
    }
}

void process_note_refusal(const struct core_process *process, struct core_dir *dir)
{
    dir->refused_to = process ? process->id : 0;
}

void process_note_pass(const struct core_process *process, struct core_dir *dir)
{
    if (process && dir->refused_to == process->id)
        dir->probed_by = process->id;
}

void process_end_removals(struct core *core, pid_t pid)
{
    struct core_process *process = process_find(core, pid);

    if (process)
        process->removals_in_a_row = 0;
}

bool processes_may_be_removing(const struct core *core, uint64_t now)
{
    return core->last_removal + BULK_PAUSE > now;
}

bool process_has_listed(const struct core_process *process, const struct core_dir *dir)
{
    return process && dir->visit.process == process->id && !dir->visit.is_ahead;
}

bool process_holds_pass(const struct core_process *process, const struct core_dir *dir)
{
    return process && dir_reader(dir, process->id);
}

#include "process.h"

#include "walk.h"

#define PROCESSES_KEPT 1024
#define BULK_REMOVALS 16
/* After this long without a removal, the count starts again. */
#define BULK_PAUSE (10 * SECOND)

static struct process *find(struct core *core, pid_t pid)
{
    struct table_link *link = table_find(&core->processes, (uint32_t)pid);

    return link ? container_of(link, struct process, link) : NULL;
}

static void process_free(struct core *core, struct process *process)
{
    walk_end(process);
    table_remove(&core->processes, &process->link);
    list_remove(&process->age_link);
    credentials_unref(process->credentials);
    free(process);
}

static void free_oldest(struct core *core)
{
    process_free(core, container_of(list_pop(&core->processes_by_age), struct process, age_link));
}

void process_free_all(struct core *core)
{
    while (core->processes.count > 0)
        free_oldest(core);
    table_trim(&core->processes);
}

static bool is_same(const struct process *process, const struct caller *caller)
{
    return credentials_equal(process->credentials, caller->credentials) &&
           (!process->start_time || !caller->start_time ||
            process->start_time == caller->start_time);
}

struct process *process_of(struct job *job)
{
    struct core *core = job->core;
    const struct caller *caller = job_caller(job);

    if (caller->pid == 0)
        return NULL;
    struct process *process = find(core, caller->pid);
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
        process->credentials = credentials_ref(caller->credentials);
        table_insert(&core->processes, &process->link, (uint32_t)caller->pid);
    }
    if (caller->start_time)
        process->start_time = caller->start_time;
    list_remove(&process->age_link);
    list_append(&core->processes_by_age, &process->age_link);
    return process;
}

bool process_deletes_in_bulk(struct core *core, const struct process *process)
{
    return process && process->removals_in_a_row >= BULK_REMOVALS &&
           process->last_removal + BULK_PAUSE > core_tick(core);
}

bool process_wants_attrs(struct core *core, const struct process *process)
{
    return process && process->wants_attrs_until > core_tick(core);
}

void process_count_removal(struct job *job, int error)
{
    struct core *core = job->core;
    struct process *process = process_of(job);
    uint64_t now = core_tick(core);

    if (!process)
        return;
    if (process->last_removal + BULK_PAUSE <= now)
        process->removals_in_a_row = 0;
    /* A refusal neither counts nor interrupts: some deleters try unlink on every directory. */
    if (error == 0 && process->removals_in_a_row < BULK_REMOVALS)
        process->removals_in_a_row++;
    process->last_removal = core->last_removal = now;
}

void process_end_removals_of(struct core *core, pid_t pid)
{
    struct process *process = find(core, pid);

    if (process)
        process->removals_in_a_row = 0;
}

void process_end_removals(struct job *job)
{
    struct core *core = job->core;

    /* Naming the caller costs a read of /proc, which a write should not pay for nothing. */
    if (core->last_removal + BULK_PAUSE > job->began && job->request->thread != 0)
        process_end_removals_of(core, job_caller(job)->pid);
}

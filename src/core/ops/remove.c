/*
 * UNLINK and RMDIR. It owns nothing. It decides which may be answered early, and carries out the
 * others. A removal is early only for a bulk deleter, with the backend's word that it may delete
 * there, and with a place in the window. A file that is open gets a stand-in instead.
 */
#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/fetch.h"
#include "calls/removal.h"
#include "calls/stand_in.h"
#include "calls/window.h"
#include "ops/aside.h"
#include "ops/change.h"
#include "ops/steps.h"
#include "predict/walk.h"

#include <linux/capability.h>

/* How often a removal is sent anew for a file that keeps changing while replies get lost. */
#define REMOVAL_ATTEMPTS 16

enum remove_phase {
    PREPARING,
    SENT,
    SWEEPING
};

static bool sticky_bit_allows(const struct core *core, const struct core_node *dir,
                              const struct core_node *victim,
                              const struct backend_credentials *credentials)
{
    uid_t uid = credentials->uid;

    if (!(dir->attr.mode & S_ISVTX))
        return true;
    /* A server may take root for somebody else. */
    return uid == 0 ? core->backend->keeps_unlinked &&
                          !(credentials->dropped_capabilities & CAP_TO_MASK(CAP_FOWNER))
                    : uid == dir->attr.uid || uid == victim->attr.uid;
}

/* The caller has listed it, and seen to everything in it. */
static bool is_known_empty(struct core *core, const struct core_node *node,
                           const struct core_process *process)
{
    const struct core_dir *dir = node->dir;

    return dir && dir->visit.process == process->id && dir_is_complete(dir) && dir->live == 0 &&
           !dir->locked && dir->orphans_being_reaped == 0 && dir->orphans_stuck == 0 &&
           !stand_ins_are_in(core, node);
}

static bool is_in_use(const struct core_node *file)
{
    const struct core_file_use *use = file->use;

    return use && (node_is_open(file) || use->closing || use->range_changes || use->stand_in);
}

static bool may_answer_early(struct core_job *job, struct core_dir *dir,
                             const struct core_entry *entry)
{
    struct core *core = job->core;
    struct core_process *process = job_process(job);
    const struct core_node *victim = entry_node(entry);
    const unsigned needed = RIGHT_EXECUTE | RIGHT_DELETE;

    if (!core->config.pipelined_deletes || core->shutting_down || job->holds_dirs ||
        !process_deletes_in_bulk(core, process))
        return false;
    if (!victim || entry->state != ENTRY_LIVE || (entry->flags & ENTRY_SUSPECT) || dir->locked ||
        node_is_dir(victim) != (job->request->kind == REQUEST_RMDIR))
        return false;
    if ((rights_known(core, dir->node, process->credentials) & needed) != needed ||
        !sticky_bit_allows(core, dir->node, victim, process->credentials))
        return false;
    if (node_is_dir(victim))
        return is_known_empty(core, victim, process) && process_holds_pass(process, dir);
    return !is_in_use(victim) && !(victim->flags & (NODE_CONTENT_UNSURE | NODE_GONE));
}

/*
 * Some deleters try rmdir first, to learn whether a directory needs listing. A refusal that is out
 * of date costs them nothing. Any other deleter takes it as final, as they do themselves once they
 * have looked inside, and so gets the backend's answer.
 */
static bool is_known_full(struct core_job *job, const struct core_entry *entry)
{
    struct core *core = job->core;
    struct core_process *process = job_process(job);
    const struct core_node *node = entry_node(entry);

    return job->request->kind == REQUEST_RMDIR && core->config.pipelined_deletes && node &&
           entry->state == ENTRY_LIVE && !(entry->flags & ENTRY_SUSPECT) && node_is_dir(node) &&
           node->dir && process_deletes_in_bulk(core, process) && process->probes_with_rmdir &&
           walk_has_read_ahead(core, process, node->dir) && !node->dir->listing->is_outdated &&
           node->dir->listing->count > 0 && node->dir->removals == 0 && node->dir->live > 0;
}

static void removed(struct core_call *call)
{
    struct core *core = call->core;
    struct core_node *victim = call->job->subject;
    struct core_dir *dir = call->target->dir;

    if (call->op.error == -ECANCELED && removal_mismatch(call, victim) == FILE_REPLACED) {
        /* The file that was meant no longer has the name. The new one stays. */
        removal_succeeded(core, dir, call->name, NULL);
        call->op.error = 0;
    } else if (call->op.error == 0) {
        removal_note_doubt(core, dir, call->name, call->job->began);
        removal_succeeded(core, dir, call->name, victim);
    } else if (call->op.error != -ECANCELED) {
        dir_doubt_name(core, dir, call->name);
    }
    if (call->op.error == 0)
        window_count_removal(core, core_tick(core) - call->sent);
}

static int send_removal(struct core_job *job, struct core_dir *dir)
{
    struct core_node *victim = job->subject;
    bool is_rmdir = job->request->kind == REQUEST_RMDIR;

    job->phase = SENT;
    if (!is_rmdir && victim && stand_in_needed(job->core, victim))
        return stand_in_make(job, OP_RENAME, dir->node, job->request->name);

    struct core_call *call =
        job_new_call(job, is_rmdir ? OP_RMDIR : OP_UNLINK, dir->node, job->request->name);
    call_expect(call, victim);
    call->done = removed;
    return job_send(job, call, "it may not be answered early");
}

/*
 * A directory that looks empty may hold what a dead daemon left. Listing it reaps that. Gives 0
 * if it is worth another try.
 */
static int sweep(struct core_job *job)
{
    struct core *core = job->core;
    struct core_dir *dir = dir_of(core, job->subject);

    if (!job->swept) {
        if (dir->live > 0 || listing_is_busy(dir->listing))
            return -ENOTEMPTY;
        job->swept = true;
        job->orphans_reaped = dir->orphans_reaped;
        dir->orphans_stuck = 0;
        fetch_start(core, dir, job_caller(job)->credentials, false, false,
                    "to find what keeps a directory from being empty");
    }
    if (listing_awaits_first_page(dir->listing) || dir->orphans_being_reaped > 0)
        return job_park(job, &dir->waiters);
    if (dir->live == 0 && dir->orphans_stuck > 0)
        return -EBUSY;
    return dir->live == 0 && dir->orphans_reaped != job->orphans_reaped ? 0 : -ENOTEMPTY;
}

static int remove_name(struct core_job *job)
{
    struct core_dir *dir = dir_of(job->core, job->node);
    int result;

    if (job->phase == SENT) {
        result = job->call->op.error;
        if (result == -ENOTEMPTY && job->subject && node_is_dir(job->subject) && !job->swept)
            job->phase = SWEEPING;
        else if (result != -ECANCELED || ++job->attempts == REMOVAL_ATTEMPTS)
            return result == -ECANCELED ? -EIO : result;
    }
    if (job->phase == SWEEPING && (result = sweep(job)))
        return result;
    job->phase = PREPARING;

    if ((result = change_check(job)))
        return result;
    struct core_entry *entry = dir_find(dir, job->request->name);
    if (is_known_full(job, entry))
        return -ENOTEMPTY;
    if (may_answer_early(job, dir, entry)) {
        enum core_room room = window_room(job->core);

        if (room == ROOM_LATER)
            return job_park(job, &job->core->early_waiters);
        if (room == ROOM_NOW) {
            removal_start(job->core, dir, entry, job_caller(job));
            if (node_has_several_names(entry->node))
                node_note_removal(job->core, entry->node, dir->node, entry->name);
            return 0;
        }
    }

    /* A lone removal is a signal to others, like any change. Those of one bulk have no order. */
    if (!process_deletes_in_bulk(job->core, job_process(job)) && (result = job_wait_for_user(job)))
        return result;
    if ((result = change_lock(job)) ||
        (result = change_wait_for_name(job, dir, job->request->name)) ||
        (result = change_claim(job, dir, job->request->name)))
        return result;
    if (job->request->kind == REQUEST_RMDIR && job->subject && node_is_dir(job->subject) &&
        (result = change_empty_dir(job, job->subject, dir->node)))
        return result;
    return send_removal(job, dir);
}

int step_remove(struct core_job *job)
{
    int result = remove_name(job);

    if (result == -ENOTEMPTY && job->subject && node_is_dir(job->subject))
        process_note_refusal(job_process(job), dir_of(job->core, job->subject));
    if (result != WAIT)
        process_count_removal(job->core, job_process(job), result);
    return result;
}

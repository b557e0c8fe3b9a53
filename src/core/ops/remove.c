/*
 * UNLINK and RMDIR. It owns nothing. It decides which may be answered early, and carries out the
 * others. A removal is early only for a bulk deleter or under delete=eager, with the backend's word
 * that the caller may delete there, and with a place in the window. A file that is open gets a
 * stand-in instead.
 *
 * A file in its user's new tree may go early too. If the backend has not heard of it yet, it takes
 * the way of a removal that waits, and the gate answers that from memory.
 */
#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/draft.h"
#include "calls/fetch.h"
#include "calls/ledger.h"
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

static bool is_eager(const struct core *core)
{
    return core->config.deletes == DELETE_EAGER;
}

/* Only early removals, if anything, keep the backend from removing it. */
static bool seems_empty(struct core *core, const struct core_dir *dir)
{
    return dir->live == 0 && !dir->locked && dir->orphans_being_reaped == 0 &&
           dir->orphans_stuck == 0 && !stand_ins_are_in(core, dir->node);
}

/* It must be empty as far as the caller has seen on this walk, or as the backend has just shown. */
static bool rmdir_may_be_early(struct core_job *job, const struct core_dir *parent,
                               const struct core_dir *dir)
{
    struct core *core = job->core;
    struct core_process *process = job_process(job);

    if (!dir || dir->is_being_removed || !dir_is_complete(dir) || !seems_empty(core, dir))
        return false;
    bool is_read_ahead = walk_has_read_ahead(core, process, dir);
    if (!is_eager(core))
        return process_holds_pass(process, parent) &&
               (process_has_listed(process, dir) || is_read_ahead);
    return is_read_ahead || dir_was_whole_lately(dir, job->began) ||
           (process_has_listed(process, dir) &&
            (dir->last_read + WALK_TIME > job->began || process_deletes_in_bulk(core, process)));
}

static bool is_in_use(const struct core_node *file)
{
    const struct core_file_use *use = file->use;

    return use &&
           (node_is_open(file) || use_awaits_close(use) || use->range_changes || use->stand_in);
}

/* The file or directory that the request is for, unless the cache is in doubt about it. */
static struct core_node *known_victim(const struct core_job *job, const struct core_entry *entry)
{
    struct core_node *victim = entry_node(entry);

    return victim && entry->state == ENTRY_LIVE && !(entry->flags & ENTRY_SUSPECT) &&
                   node_is_dir(victim) == (job->request->kind == REQUEST_RMDIR)
               ? victim
               : NULL;
}

static bool is_own_draft(struct core_job *job, const struct core_node *node)
{
    return draft_is_of(draft_of(node), job_caller(job)->credentials);
}

static bool may_answer_early(struct core_job *job, struct core_dir *dir,
                             const struct core_node *victim)
{
    struct core *core = job->core;
    struct core_process *process = job_process(job);
    const struct backend_credentials *credentials = job_caller(job)->credentials;
    const unsigned needed = RIGHT_EXECUTE | RIGHT_DELETE;

    if (core->config.deletes == DELETE_SYNC || core->shutting_down || job->holds_dirs ||
        dir->locked || dir->is_being_removed ||
        !(is_eager(core) || process_deletes_in_bulk(core, process) ||
          (!node_is_dir(victim) && is_own_draft(job, victim))))
        return false;
    if ((rights_known(core, dir->node, credentials) & needed) != needed ||
        !sticky_bit_allows(core, dir->node, victim, credentials))
        return false;
    if (node_is_dir(victim))
        return rmdir_may_be_early(job, dir, victim->dir);
    return !is_in_use(victim) && !(victim->flags & (NODE_CONTENT_UNSURE | NODE_GONE));
}

/*
 * An early removal spares a file that is not as it was last seen. Whoever names one file means it
 * as it is now, so that removal waits unless the file has just been seen.
 */
static bool is_too_old_for_lone_removal(struct core_job *job, const struct core_entry *entry)
{
    return !node_is_dir(entry->node) && !is_own_draft(job, entry->node) &&
           !process_deletes_in_bulk(job->core, job_process(job)) &&
           !entry_was_seen_lately(entry, job->began);
}

/*
 * Some deleters try rmdir first, and list the directory if that fails, as this one has done with
 * the parent. A refusal that is out of date costs them nothing. Any other deleter takes it as
 * final, as they do themselves the second time, and so gets the backend's answer.
 */
static bool is_probe(struct core_job *job, const struct core_dir *victim)
{
    const struct core_process *process = job_process(job);
    const struct core_dir *parent = job->node->dir;

    return job->core->config.deletes != DELETE_SYNC && process &&
           parent->probed_by == process->id && victim->refused_to != process->id;
}

static bool is_known_full(struct core_job *job, const struct core_dir *dir)
{
    return walk_has_read_ahead(job->core, job_process(job), dir) && !dir->listing->is_outdated &&
           dir->listing->count > 0 && dir->removals == 0 && dir->live > 0;
}

/*
 * A listing that was read ahead can answer a probe, and lets an eager rmdir be early. So these
 * lead a walk, as passes do. Gives 0, WAIT or -ENOTEMPTY.
 */
static int look_inside(struct core_job *job, struct core_dir *victim)
{
    bool probes = is_probe(job, victim);

    if (job->holds_dirs || !(probes || is_eager(job->core)))
        return 0;
    if (job->rounds++ == 0)
        walk_approach(job->core, job_process(job), victim);
    if (walk_is_reading_ahead(job_process(job), victim))
        return job_park(job, &victim->waiters);
    return probes && is_known_full(job, victim) ? -ENOTEMPTY : 0;
}

/* Any other failure shows that the name may not be what it seemed. */
static bool is_no_surprise(const struct core_call *call, const struct core_node *victim)
{
    const struct core_dir *dir = victim && node_is_dir(victim) ? victim->dir : NULL;

    return call_came_too_soon(call) ||
           (call->op.error == -ENOTEMPTY && dir && (dir->live > 0 || !dir_is_complete(dir)));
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
    } else if (call->op.error != -ECANCELED && !is_no_surprise(call, victim)) {
        dir_doubt_name(core, dir, call->name);
    }
    if (call->op.kind == OP_RMDIR && call->job->lag_began != 0 && call->job->attempts == 0)
        window_adapt_lag(core, call_came_too_soon(call));
    if (call->op.error == 0)
        window_count_removal(call);
}

/* With `follows`, it goes the way that the early removals there have gone, to arrive after them. */
static int send_removal(struct core_job *job, struct core_dir *dir, const struct core_dir *follows)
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
    call->follows = follows;
    call->op.background = follows != NULL;
    return job_send(job, call, "it may not be answered early");
}

/*
 * A server refuses an RMDIR that comes too soon, so the first try need not wait for the replies to
 * the removals beneath. Each level of directories only stays a little behind the one below it.
 */
static int remove_dir(struct core_job *job, struct core_dir *parent)
{
    struct core *core = job->core;
    struct core_dir *victim = dir_of(core, job->subject);

    if (victim->removals > 0 && !job->call && seems_empty(core, victim)) {
        uint64_t now = core_tick(core), lag = window_rmdir_lag(core);

        if (job->lag_began == 0)
            job->lag_began = now;
        if (job->lag_began + lag <= now) {
            if (!removal_send_deepest(core, victim->node))
                return send_removal(job, parent, victim);
            job->lag_began = now;
        }
        job_sleep(job, job->lag_began + lag - now);
        return job_park(job, &victim->waiters);
    }
    int result = change_empty_dir(job, victim->node, parent->node);
    return result != 0 ? result : send_removal(job, parent, NULL);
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

/* Gives 0 once it is on its way, WAIT or an error. */
static int remove_early(struct core_job *job, struct core_dir *dir, struct core_entry *entry,
                        enum core_room room)
{
    struct core *core = job->core;
    struct core_node *victim = entry->node;
    int result = ledger_refusal(core, job->request->uid);

    if (result != 0 || (!is_own_draft(job, victim) && (result = job_wait_for_creations(job))))
        return result;
    if (room == ROOM_LATER) {
        author_hurry(author_find(core, job->request->uid), job->began);
        return job_park(job, &core->early_waiters);
    }
    removal_start(core, dir, entry, job_caller(job));
    if (node_has_several_names(victim))
        node_note_removal(core, victim, dir->node, entry->name);
    return 0;
}

static int remove_name(struct core_job *job)
{
    struct core_dir *dir = dir_of(job->core, job->node);
    int result;

    if (job->phase == SENT && call_came_too_soon(job->call)) {
        job->attempts++;
    } else if (job->phase == SENT) {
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
    struct core_node *victim = known_victim(job, entry);
    if (victim && node_is_dir(victim) && (result = look_inside(job, dir_of(job->core, victim)))) {
        if (result != WAIT)
            job_set_subject(job, victim);
        return result;
    }
    bool is_unsent = draft_name_is_unsent(draft_find_name(draft_of(dir->node), job->request->name));
    bool is_early = victim && !is_unsent && may_answer_early(job, dir, victim);
    if (is_early && is_too_old_for_lone_removal(job, entry)) {
        if (stat_run_miss(job->core, job_caller(job), dir, entry, &job->page_wait))
            return job_park(job, &dir->waiters);
    } else if (is_early) {
        enum core_room room = window_room(job->core);

        if (room != ROOM_NEVER)
            return remove_early(job, dir, entry, room);
    }

    /* A lone removal is a signal to others, like any change. Those of one bulk have no order. */
    if (!is_unsent && !process_deletes_in_bulk(job->core, job_process(job)) &&
        (result = job_wait_for_user(job)))
        return result;
    if ((result = change_lock(job)) ||
        (result = change_wait_for_name(job, dir, job->request->name)) ||
        (result = change_claim(job, dir, job->request->name)))
        return result;
    if (job->request->kind == REQUEST_RMDIR && job->subject && node_is_dir(job->subject))
        return remove_dir(job, dir);
    return send_removal(job, dir, NULL);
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

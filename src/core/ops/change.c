/*
 * The steps that all changes to a directory share. Owns the directories' locks and the claims on
 * files that are about to lose a name. A directory has one waited change in flight at most, and no
 * name is used again while its early removal is.
 */
#include "change.h"

#include "cache/freshness.h"
#include "cache/names.h"
#include "cache/special_names.h"
#include "calls/reply.h"
#include "calls/stand_in.h"
#include "ops/aside.h"
#include "ops/rights.h"

#include <fcntl.h>

static int check_name(struct core *core, const char *name)
{
    if (!name)
        return 0;
    if (strlen(name) > NAME_LENGTH_MAX)
        return -ENAMETOOLONG;
    return name_is_valid(name, strlen(name)) && !name_is_hidden(core, name) ? 0 : -EINVAL;
}

static struct core_node *second_dir(const struct core_job *job)
{
    return job->request->kind == REQUEST_RENAME ? job->other : job->node;
}

static int wait_for_fetch(struct core_job *job, struct core_node *node)
{
    return node->dir && listing_is_fragile(node->dir->listing) ? job_park(job, &node->dir->waiters)
                                                               : 0;
}

int change_check(struct core_job *job)
{
    struct core *core = job->core;
    int result = check_name(core, job->request->name);

    if (job->holds_dirs)
        return 0;
    if (result == 0)
        result = check_name(core, job->request->other_name);
    if (result != 0 || core->config.read_only)
        return result ? result : -EROFS;
    if ((job->node->flags | second_dir(job)->flags) & NODE_GONE)
        return -ENOENT;

    if ((result = wait_for_fetch(job, job->node)) ||
        (result = wait_for_fetch(job, second_dir(job))))
        return result;
    result = rights_check_dir(job, job->node);
    if (result == 0 && job->request->kind == REQUEST_RENAME)
        result = rights_check_dir(job, job->other);
    if (result == 0 && job->request->kind == REQUEST_LINK)
        result = rights_check_above(job, job->other);
    if (result == 0 && job->request->kind == REQUEST_LINK)
        result = rights_check_link(job, job->other);
    return result;
}

/* The kernel does this too, but lets go when a caller is killed while its change is in flight. */
int change_lock(struct core_job *job)
{
    struct core_dir *first = dir_of(job->core, job->node);
    struct core_dir *second = dir_of(job->core, second_dir(job));

    if (job->holds_dirs)
        return 0;
    if (first->locked || second->locked)
        return job_park(job, first->locked ? &first->waiters : &second->waiters);
    first->locked = second->locked = job->holds_dirs = true;
    return 0;
}

void change_abandon(struct core_job *job)
{
    if (job->holds_dirs)
        job->node->dir->is_abandoned = second_dir(job)->dir->is_abandoned = true;
}

static void unlock(struct core *core, struct core_dir *dir)
{
    dir->locked = dir->is_abandoned = false;
    waiters_wake(core, &dir->waiters);
}

void change_note_removal(struct core_job *job)
{
    const struct core_request *request = job->request;

    node_note_removal(job->core, job->subject, second_dir(job),
                      request->kind == REQUEST_RENAME ? request->other_name : request->name);
}

void change_release(struct core_job *job)
{
    if (job->holds_dirs) {
        unlock(job->core, job->node->dir);
        unlock(job->core, second_dir(job)->dir);
    }
    /* A file that still has a name would be kept for as long as the kernel caches that. */
    if (job->tried_keeping && job->subject->entry)
        change_drop_keeper(job->core, job->subject);
    if (job->claims_subject)
        node_end_removal(job->core, job->subject);
    job->holds_dirs = job->claims_subject = false;
}

int change_wait_for_name(struct core_job *job, struct core_dir *dir, const char *name)
{
    if (dir->removals > 0 &&
        (job->core->backend->ignores_case || entry_is(dir_find(dir, name), ENTRY_REMOVING)))
        return job_park(job, &dir->waiters);
    return 0;
}

static void keeper_opened(struct core_call *call)
{
    struct core_node *node = call->target;

    if (call->op.error != 0)
        return;
    struct core_open_file *file =
        open_file_new(call->core, node, call->op.file, call->op.credentials, O_RDONLY);
    if (node->use->keeper || node->use->successor || node->lookups == 0 ||
        call->core->shutting_down) {
        open_file_release(call->core, file);
        return;
    }
    file->is_the_kernels = true;
    open_file_hold_id(file, node);
    node->use->keeper = file;
}

void change_drop_keeper(struct core *core, struct core_node *node)
{
    if (!node_is_dir(node) && node->use && node->use->keeper)
        open_file_release(core, node->use->keeper);
}

void change_review_keeper(struct core *core, struct core_node *node)
{
    if (node_removals(node) == 0)
        change_drop_keeper(core, node);
}

/*
 * An open that has looked a name up, and not reached us yet, loses its file to a removal. It gets
 * ESTALE, and the kernel tries once more. So where that has happened, the next files are kept open
 * until the kernel forgets them, which it does when no such open is left.
 */
static int keep_for_late_opens(struct core_job *job, struct core_node *node)
{
    bool is_contested =
        (node->flags & NODE_CONTESTED) || (node->entry && (node->entry->flags & ENTRY_CONTESTED));
    bool stays_in_reach =
        node_has_aliases(node) ||
        (!job->core->backend->needs_paths && node->attr.nlink > (node_stand_in(node) ? 2 : 1));

    if (job->tried_keeping || !is_contested || stays_in_reach || !S_ISREG(node->attr.mode))
        return 0;
    job->tried_keeping = true;

    struct core_call *call = job_new_call(job, OP_OPEN, node, NULL);
    call_locate_target(call);
    call->done = keeper_opened;
    return job_send_aside(job, call, "an open may be on its way to the file that loses its name");
}

static bool must_ask(struct core_job *job, struct core_dir *dir, const struct core_entry *entry)
{
    const struct core_node *known = entry_node(entry);

    if (!known)
        return !entry_is(entry, ENTRY_ABSENT);
    /* Making a stand-in would hide whatever has the name now, even a directory. */
    return entry->tick < job->began && (stand_in_needed(job->core, known) ||
                                        entry_may_be_replaced(job->core, dir, entry, job->began));
}

int change_claim(struct core_job *job, struct core_dir *dir, const char *name)
{
    if (!job->subject) {
        const struct core_entry *entry = dir_find(dir, name);

        if (!job->looked_up && must_ask(job, dir, entry)) {
            struct core_call *call = job_new_call(job, OP_LOOKUP, dir->node, name);
            job->looked_up = true;
            call->done = call_learn_name;
            return job_send_aside(job, call, "to learn which file loses the name");
        }
        job_set_subject(job, entry_node(entry));
    }

    struct core_node *node = job->subject;
    if (!node || node_is_dir(node))
        return 0;
    /* One name at a time, or each removal would give the file a stand-in of its own. */
    if (!job->claims_subject && job_wait_for_removals(job, node) == WAIT)
        return WAIT;
    node_use(node)->removals += !job->claims_subject;
    job->claims_subject = true;
    if (keep_for_late_opens(job, node) == WAIT)
        return WAIT;
    /* A close may still be writing, and on a kernel NFS source it would leave a stand-in. */
    return node->use->closing > 0 ? job_park(job, &node->use->waiters) : 0;
}

int change_empty_dir(struct core_job *job, struct core_node *victim, struct core_node *parent)
{
    struct core_dir *dir = dir_of(job->core, victim);

    if (dir->removals > 0 || dir->orphans_being_reaped > 0)
        return job_park(job, &dir->waiters);
    return stand_ins_move_out(job, victim, parent);
}

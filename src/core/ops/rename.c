/*
 * RENAME. It owns nothing, and always waits for the backend. An open file that is renamed over
 * first gets a stand-in by a hard link, so that its name never goes missing. Only where a link will
 * not do is it moved aside, and back if the rename fails.
 */
#include "cache/attr.h"
#include "cache/doubt.h"
#include "cache/names.h"
#include "calls/removal.h"
#include "calls/stand_in.h"
#include "ops/aside.h"
#include "ops/change.h"
#include "ops/steps.h"

#include <linux/fs.h>

#define RENAME_ATTEMPTS 16

enum rename_phase {
    PREPARING,
    LINKING_ASIDE,
    MOVING_ASIDE,
    SENT,
    CHECKING,
    TIDYING
};

/* What a name led to, and how the kernel had it. */
struct moving_name {
    struct core_node *node; /* a reference, or NULL */
    bool was_first;
    uint32_t lease_end;
};

static struct moving_name take_source(const struct core_dir *dir, const char *name)
{
    const struct core_entry *entry = dir_find(dir, name);
    struct core_node *node = entry_node(entry);

    return node ? (struct moving_name){node_ref(node), node->entry == entry, entry->lease_end}
                : (struct moving_name){0};
}

/* The backend moved whatever had the name, which need not be the file that we knew by it. */
static void place(struct core *core, struct core_dir *dir, const char *name,
                  struct moving_name source, bool is_new)
{
    struct core_node *node = source.node;
    struct core_entry *entry = dir_name_added(core, dir, name, node, is_new);

    entry->flags |= ENTRY_SUSPECT;
    listing_edited(core, dir, true);
    /* The kernel may have moved a name from under the notice that withdraws it. */
    if (core->withdrawals > 0)
        core->host->expire_name(core->host, dir->node->id, name, NAME_IN_DOUBT, NULL);
    if (!node)
        return;
    node_move_name(core, dir->node, entry, source.was_first, source.lease_end);
    doubt_follow_rename(core, node);
    node_expire_attr(core, node);
    if (node_is_dir(node) && node->dir)
        node->dir->expects_new_version = true;
}

static void renamed(struct core_call *call)
{
    struct core *core = call->core;
    struct core_dir *from = call->target->dir, *to = call->other->dir;
    struct core_node *replaced = call->job->subject;
    struct moving_name moved = take_source(from, call->name),
                       other = take_source(to, call->other_name);

    if (call->op.error == -ECANCELED && removal_mismatch(call, moved.node) == FILE_REPLACED)
        call->op.error = -ENOENT;

    if (call->op.error != 0 || (moved.node && moved.node == replaced)) {
        dir_doubt_name(core, from, call->name);
        dir_doubt_name(core, to, call->other_name);
    } else if (call->op.flags & RENAME_EXCHANGE) {
        place(core, from, call->name, other, false);
        place(core, to, call->other_name, moved, false);
    } else {
        removal_note_doubt(core, to, call->other_name, call->job->began);
        dir_name_removed(core, from, call->name);
        /* A fetch may have seen the outcome before we did. */
        place(core, to, call->other_name, moved.node || other.node == replaced ? moved : other,
              call->index);
        if (replaced)
            node_lost_link(core, replaced);
    }
    node_unref(core, moved.node);
    node_unref(core, other.node);
}

/* Whether the name is missing from the fetch in flight for certain, and not just so far. */
static bool is_new_name(const struct core_dir *dir, const char *name)
{
    const struct core_entry *entry = dir_find(dir, name);

    return entry_is(entry, ENTRY_ABSENT) && (!dir->listing || entry->tick > dir->listing->started);
}

static int send_rename(struct core_job *job)
{
    struct core_call *call = job_new_call(job, OP_RENAME, job->node, job->request->name);

    call_set_other(call, job->other, job->request->other_name);
    call_expect(call, entry_node(dir_find(job->node->dir, job->request->name)));
    call->op.flags = job->request->flags;
    call->index = is_new_name(job->other->dir, job->request->other_name);
    call->done = renamed;
    job->phase = SENT;
    return job_send(job, call, ASKED_FOR);
}

static int move_aside(struct core_job *job)
{
    job->phase = MOVING_ASIDE;
    job->committed = true;
    return stand_in_make(job, OP_RENAME, job->other, job->request->other_name);
}

/*
 * The sticky bit may refuse the rename, and then the removal of the link too. The new file's owner
 * shows who the server takes the caller for.
 */
static bool link_may_stick(const struct core_job *job, const struct core_node *replaced)
{
    const struct core_node *moved = entry_node(dir_find(job->node->dir, job->request->name));
    uid_t user = moved ? moved->attr.uid : job->request->uid;

    return (job->other->attr.mode & S_ISVTX) && user != 0 && user != replaced->attr.uid &&
           user != job->other->attr.uid;
}

static int prepare(struct core_job *job)
{
    struct core *core = job->core;
    int result;

    if (job->request->flags & ~core->backend->rename_flags)
        return -EINVAL;
    if ((result = change_check(job)) || (result = job_wait_for_user(job)) ||
        (result = change_lock(job)) ||
        (result = change_wait_for_name(job, job->node->dir, job->request->name)) ||
        (result = change_wait_for_name(job, job->other->dir, job->request->other_name)))
        return result;
    if (job->request->flags & (RENAME_EXCHANGE | RENAME_NOREPLACE))
        return send_rename(job);
    if ((result = change_claim(job, job->other->dir, job->request->other_name)))
        return result;

    struct core_node *replaced = job->subject;
    if (!replaced || replaced == entry_node(dir_find(job->node->dir, job->request->name)))
        return send_rename(job);
    if (node_is_dir(replaced) && (result = change_empty_dir(job, replaced, job->other)))
        return result;
    if (!stand_in_needed(core, replaced))
        return send_rename(job);
    /* A kernel NFS mount would still move the open name aside, to a .nfs name that is listed. */
    if (core->backend->needs_paths || link_may_stick(job, replaced))
        return move_aside(job);
    job->phase = LINKING_ASIDE;
    return stand_in_make(job, OP_LINK, job->other, job->request->other_name);
}

int step_rename(struct core_job *job)
{
    int error = job->call ? job->call->op.error : 0;

    switch (job->phase) {
    case LINKING_ASIDE:
        /* If the file is gone already, there is nothing to keep. */
        if (error == 0 || error == -ESTALE || error == -ENOENT)
            return send_rename(job);
        return move_aside(job);
    case MOVING_ASIDE:
        job->committed = error == 0;
        if (error != 0 && error != -ENOENT)
            return error == -ECANCELED ? -EBUSY : error;
        return send_rename(job);
    case SENT:
        if (error == -ECANCELED && ++job->attempts < RENAME_ATTEMPTS)
            return send_rename(job);
        job->error = error == -ECANCELED ? -EIO : error;
        if (!job->committed)
            return job->error;
        if (error == 0) {
            job->phase = TIDYING;
            return stand_in_confirm(job);
        }
        /* A rename that timed out may have worked, and moving back would destroy its file. */
        job->phase = CHECKING;
        return job_send(job, job_new_call(job, OP_LOOKUP, job->other, job->request->other_name),
                        "to learn whether a failed rename was done");
    case CHECKING:
        if (error != -ENOENT)
            return job->error;
        job->phase = TIDYING;
        return stand_in_undo(job, job->request->other_name);
    case TIDYING:
        return job->error;
    default:
        return prepare(job);
    }
}

/*
 * The steps that give an open file a stand-in, and that move stand-ins out of a directory which is
 * to go. A job pins one stand-in at most, and nothing removes a pinned one. A file that a failed
 * rename has moved aside is never removed: it is moved back, or stays under a name that is listed.
 */
#include "aside.h"

#include "cache/attr.h"
#include "cache/path.h"
#include "cache/special_names.h"
#include "calls/removal.h"
#include "calls/reply.h"
#include "calls/stand_in.h"
#include "calls/window.h"

#include <stdio.h>

#define KEPT_SUFFIX ".kept"

static struct core_stand_in *pin_new(struct core_job *job, struct core_node *dir)
{
    stand_in_unpin(job);
    job->pinned = stand_in_new(job->core, dir, job_caller(job)->credentials);
    return job->pinned;
}

void stand_in_unpin(struct core_job *job)
{
    struct core_stand_in *stand_in = job->pinned;

    if (!stand_in)
        return;
    job->pinned = NULL;
    assert(stand_in->pins > 0);
    stand_in->pins--;
    stand_in_wake(job->core, stand_in);
    stand_in_review(job->core, stand_in);
}

static void made(struct core_call *call)
{
    struct core *core = call->core;
    struct core_job *job = call->job;
    struct core_stand_in *stand_in = job->pinned;
    struct core_node *node = job->subject;
    struct core_dir *dir = stand_in->dir->dir;

    stand_in->in_flight = false;
    if (call->op.error == -ECANCELED && removal_mismatch(call, node) == FILE_REPLACED)
        call->op.error = -ENOENT;
    if (call->op.error != 0) {
        if (call->op.kind == OP_RENAME)
            dir_doubt_name(core, dir, call->name);
        return;
    }
    stand_in->node = node_ref(node);
    node_use(node)->stand_in = stand_in;
    if (call->op.kind == OP_RENAME)
        node_expire_attr(core, node);
    if (job->request->kind == REQUEST_UNLINK) {
        removal_note_doubt(core, dir, call->name, job->began);
        dir_name_removed(core, dir, call->name);
        window_count_removal(call);
    }
}

int stand_in_make(struct core_job *job, enum backend_op_kind how, struct core_node *dir,
                  const char *name)
{
    struct core_stand_in *stand_in = pin_new(job, dir);
    size_t length = strlen(stand_in->name);

    stand_in->is_kept = how == OP_RENAME && job->request->kind == REQUEST_RENAME;
    if (stand_in->is_kept)
        snprintf(stand_in->name + length, sizeof(stand_in->name) - length, KEPT_SUFFIX);

    struct core_call *call = job_new_call(job, how, dir, how == OP_LINK ? stand_in->name : name);
    if (how == OP_LINK) {
        call_set_other(call, job->subject, NULL);
    } else {
        call_set_other(call, dir, stand_in->name);
        call_expect(call, job->subject);
    }
    call->op.is_for_stand_in = true;
    call->done = made;
    return job_send(job, call, "to keep an open file that loses its name");
}

static void kept_file_moved(struct core_call *call)
{
    struct core *core = call->core;
    struct core_stand_in *stand_in = call->job->pinned;
    struct core_dir *dir = stand_in->dir->dir;

    stand_in->in_flight = false;
    if (call->op.error != 0)
        return;
    dir_name_removed(core, dir, call->name);
    stand_in->is_kept = false;
    if (name_is_hidden(core, call->other_name)) {
        stand_in->name[strlen(call->other_name)] = '\0';
    } else {
        dir_doubt_name(core, dir, call->other_name);
        stand_in_let_go(core, stand_in, false);
    }
}

int stand_in_undo(struct core_job *job, const char *name)
{
    struct core_stand_in *stand_in = job->pinned;
    struct core_call *call = job_new_call(job, OP_RENAME, stand_in->dir, stand_in->name);

    stand_in->in_flight = true;
    call_set_other(call, stand_in->dir, name);
    call_expect(call, stand_in->node);
    call->op.is_for_stand_in = true;
    call->tidies_up = true;
    call->done = kept_file_moved;
    return job_send(job, call, "to settle a file that was moved aside");
}

int stand_in_confirm(struct core_job *job)
{
    AUTO_FREE char *name = xstrdup(job->pinned->name);

    name[strlen(name) - strlen(KEPT_SUFFIX)] = '\0';
    return stand_in_undo(job, name);
}

static void holder_made(struct core_call *call)
{
    struct core_stand_in *holder = call->job->pinned;
    struct core_node *node = call->op.error == 0 ? call_result_node(call) : NULL;

    holder->in_flight = false;
    if (!node) {
        call->job->error = -EBUSY;
        return;
    }
    holder->node = node;
    dir_of(call->core, node)->stand_in = holder;
}

/* Only its maker may enter a holder, and the maker has just proved that it can reach the files. */
static int make_holder(struct core_job *job, struct core_node *parent)
{
    struct core_stand_in *holder = pin_new(job, parent);
    struct core_call *call = job_new_call(job, OP_MKDIR, parent, holder->name);

    call->op.mode = S_IFDIR | S_IRWXU;
    call->done = holder_made;
    return job_send(job, call, "stand-ins need a place outside a directory that is to go");
}

static void moved(struct core_call *call)
{
    struct core *core = call->core;
    struct core_job *job = call->job;
    struct core_stand_in *stand_in = call->context, *holder = job->pinned;
    struct core_node *old_dir = stand_in->dir;

    stand_in->in_flight = false;
    stand_in_wake(core, stand_in);
    if (call->op.error == 0) {
        holder->pins++;
        stand_in->dir = node_ref(holder->node);
        credentials_unref(stand_in->credentials);
        stand_in->credentials = credentials_ref(holder->credentials);
        stand_in_leave_dir(core, old_dir);
    } else if (call->op.error == -ENOENT) {
        stand_in_let_go(core, stand_in, true);
    } else {
        job->error = -EBUSY;
    }
    stand_in_review(core, stand_in);
}

static int move_to_holder(struct core_job *job, struct core_stand_in *stand_in)
{
    struct core_call *call = job_new_call(job, OP_RENAME, stand_in->dir, stand_in->name);

    stand_in->in_flight = true;
    call_set_other(call, job->pinned->node, stand_in->name);
    call->done = moved;
    call->context = stand_in;
    return job_send(job, call, "a stand-in is in the way");
}

int stand_ins_move_out(struct core_job *job, struct core_node *dir, struct core_node *parent)
{
    struct core *core = job->core;
    bool any = false;

    if (job->error != 0)
        return job->error;
    list_for_each (stand_in, &core->stand_ins, struct core_stand_in, link) {
        if (stand_in_visible_dir(stand_in) != dir)
            continue;
        /* A bind mount or a wrong reply can put the parent inside. There is no way out then. */
        if (node_is_at_or_below(parent, dir))
            return -EBUSY;
        any = true;
        if (!stand_in->in_flight && stand_in->node && !stand_in_is_holder(stand_in) &&
            stand_in->pins == 0)
            return job->pinned ? move_to_holder(job, stand_in) : make_holder(job, parent);
    }
    /* The rest are being made or removed, and an empty holder removes itself. */
    return any ? job_park(job, &dir->dir->waiters) : 0;
}

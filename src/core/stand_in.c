#include "stand_in.h"

#include "backlog.h"

#include <stdio.h>

#define KEPT_SUFFIX ".kept"

bool stand_in_needed(const struct core *core, const struct node *node)
{
    return !core->backend->keeps_unlinked && node_is_open(node) && !node->use->stand_in;
}

static bool is_holder(const struct stand_in *stand_in)
{
    return stand_in->node && node_is_dir(stand_in->node);
}

/* Makes one that does not exist on the backend yet, pinned by the request. */
static struct stand_in *stand_in_new(struct job *job, struct node *dir)
{
    struct core *core = job->core;
    struct stand_in *stand_in = xzalloc(sizeof(*stand_in));

    stand_in_unpin(job);
    snprintf(stand_in->name, sizeof(stand_in->name), STAND_IN_FORMAT,
             (unsigned long long)core->host->host_id, (unsigned long long)core->host->daemon_id,
             (unsigned long long)++core->stand_ins_made);
    stand_in->dir = node_ref(dir);
    stand_in->credentials = credentials_ref(job_caller(job)->credentials);
    stand_in->pins = 1;
    stand_in->in_flight = true;
    list_append(&core->stand_ins, &stand_in->link);
    core->stats.stand_ins++;
    job->pinned = stand_in;
    return stand_in;
}

/* The directory that a user would say it is in. */
static struct node *visible_dir(const struct stand_in *stand_in)
{
    const struct stand_in *holder = node_stand_in(stand_in->dir);

    return holder ? holder->dir : stand_in->dir;
}

static void wake(struct core *core, const struct stand_in *stand_in)
{
    jobs_wake(core, &dir_of(core, visible_dir(stand_in))->waiters);
}

static void leave_dir(struct core *core, struct node *dir)
{
    struct stand_in *holder = node_stand_in(dir);

    if (holder) {
        holder->pins--;
        stand_in_review(core, holder);
    }
    node_unref(core, dir);
}

static void let_go_of_node(struct core *core, struct stand_in *stand_in, bool was_removed)
{
    struct node *node = stand_in->node;

    if (!node)
        return;
    stand_in->node = NULL;
    *(node_is_dir(node) ? &node->dir->stand_in : &node->use->stand_in) = NULL;
    if (was_removed)
        node_lost_link(core, node);
    if (!node_is_dir(node))
        node_trim_use(node);
    node_unref(core, node);
}

static void stand_in_free(struct core *core, struct stand_in *stand_in)
{
    wake(core, stand_in);
    list_remove(&stand_in->link);
    core->stats.stand_ins--;
    let_go_of_node(core, stand_in, true);
    leave_dir(core, stand_in->dir);
    credentials_unref(stand_in->credentials);
    free(stand_in);
}

static void removed(struct call *call)
{
    struct stand_in *stand_in = call->context;
    int error = call->op.error;

    if (error != 0 && error != -ENOENT && error != -ESTALE && error != -ESHUTDOWN) {
        AUTO_FREE char *path = node_path(call->core, stand_in->dir, stand_in->name, true);
        log_warning("could not remove the stand-in %s: %s", path, strerror(-error));
    }
    stand_in_free(call->core, stand_in);
}

void stand_in_review(struct core *core, struct stand_in *stand_in)
{
    struct node *node = stand_in->node;

    if (stand_in->in_flight || stand_in->pins > 0)
        return;
    if (node && stand_in->is_kept) {
        AUTO_FREE char *path = node_path(core, stand_in->dir, stand_in->name, true);
        log_error("a rename over an open file went wrong half way; the old file is now %s", path);
        dir_doubt_name(core, stand_in->dir->dir, stand_in->name);
        let_go_of_node(core, stand_in, false);
    }
    if (!stand_in->node) {
        stand_in_free(core, stand_in);
        return;
    }
    if (!is_holder(stand_in) && (node_is_open(node) || node->use->closing > 0))
        return;

    struct call *call = call_new(core, is_holder(stand_in) ? OP_RMDIR : OP_UNLINK, stand_in->dir,
                                 stand_in->name, stand_in->credentials);
    stand_in->in_flight = true;
    call->done = removed;
    call->context = stand_in;
    call_send(call);
}

void stand_in_unpin(struct job *job)
{
    struct stand_in *stand_in = job->pinned;

    if (!stand_in)
        return;
    job->pinned = NULL;
    stand_in->pins--;
    wake(job->core, stand_in);
    stand_in_review(job->core, stand_in);
}

static void made(struct call *call)
{
    struct core *core = call->core;
    struct job *job = call->job;
    struct stand_in *stand_in = job->pinned;
    struct node *node = job->subject;
    struct dir *dir = stand_in->dir->dir;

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
        dir_name_removed(core, dir, call->name);
        backlog_count_removal(core, core_tick(core) - call->sent);
    }
}

int stand_in_make(struct job *job, enum op_kind how, struct node *dir, const char *name)
{
    struct stand_in *stand_in = stand_in_new(job, dir);
    size_t length = strlen(stand_in->name);

    stand_in->is_kept = how == OP_RENAME && job->request->kind == REQUEST_RENAME;
    if (stand_in->is_kept)
        snprintf(stand_in->name + length, sizeof(stand_in->name) - length, KEPT_SUFFIX);

    struct call *call = job_new_call(job, how, dir, how == OP_LINK ? stand_in->name : name);
    if (how == OP_LINK) {
        call_set_other(call, job->subject, NULL);
    } else {
        call_set_other(call, dir, stand_in->name);
        call_expect(call, job->subject);
    }
    call->done = made;
    return job_send(job, call);
}

static void kept_file_moved(struct call *call)
{
    struct core *core = call->core;
    struct stand_in *stand_in = call->job->pinned;
    struct dir *dir = stand_in->dir->dir;

    stand_in->in_flight = false;
    if (call->op.error != 0)
        return;
    dir_name_removed(core, dir, call->name);
    stand_in->is_kept = false;
    if (name_is_hidden(core, call->other_name)) {
        stand_in->name[strlen(call->other_name)] = '\0';
    } else {
        dir_doubt_name(core, dir, call->other_name);
        let_go_of_node(core, stand_in, false);
    }
}

int stand_in_undo(struct job *job, const char *name)
{
    struct stand_in *stand_in = job->pinned;
    struct call *call = job_new_call(job, OP_RENAME, stand_in->dir, stand_in->name);

    stand_in->in_flight = true;
    call_set_other(call, stand_in->dir, name);
    call_expect(call, stand_in->node);
    call->done = kept_file_moved;
    return job_send(job, call);
}

int stand_in_confirm(struct job *job)
{
    AUTO_FREE char *name = xstrdup(job->pinned->name);

    name[strlen(name) - strlen(KEPT_SUFFIX)] = '\0';
    return stand_in_undo(job, name);
}

bool stand_ins_are_in(const struct core *core, const struct node *dir)
{
    list_for_each (stand_in, &core->stand_ins, struct stand_in, link)
        if (stand_in->dir == dir)
            return true;
    return false;
}

static void holder_made(struct call *call)
{
    struct stand_in *holder = call->job->pinned;
    struct node *node = call->op.error == 0 ? call_result_node(call) : NULL;

    holder->in_flight = false;
    if (!node || !node_is_dir(node)) {
        node_unref(call->core, node);
        call->job->error = -EBUSY;
        return;
    }
    holder->node = node;
    dir_of(call->core, node)->stand_in = holder;
}

/* Only its maker may enter a holder, and the maker has just proved that it can reach the files. */
static int make_holder(struct job *job, struct node *parent)
{
    struct stand_in *holder = stand_in_new(job, parent);
    struct call *call = job_new_call(job, OP_MKDIR, parent, holder->name);

    call->op.mode = S_IFDIR | S_IRWXU;
    call->done = holder_made;
    return job_send(job, call);
}

static void moved(struct call *call)
{
    struct core *core = call->core;
    struct job *job = call->job;
    struct stand_in *stand_in = call->context, *holder = job->pinned;
    struct node *old_dir = stand_in->dir;

    stand_in->in_flight = false;
    wake(core, stand_in);
    if (call->op.error == 0) {
        holder->pins++;
        stand_in->dir = node_ref(holder->node);
        credentials_unref(stand_in->credentials);
        stand_in->credentials = credentials_ref(holder->credentials);
        leave_dir(core, old_dir);
    } else if (call->op.error == -ENOENT) {
        let_go_of_node(core, stand_in, true);
    } else {
        job->error = -EBUSY;
    }
    stand_in_review(core, stand_in);
}

static int move_to_holder(struct job *job, struct stand_in *stand_in)
{
    struct call *call = job_new_call(job, OP_RENAME, stand_in->dir, stand_in->name);

    stand_in->in_flight = true;
    call_set_other(call, job->pinned->node, stand_in->name);
    call->done = moved;
    call->context = stand_in;
    return job_send(job, call);
}

int stand_ins_move_out(struct job *job, struct node *dir, struct node *parent)
{
    struct core *core = job->core;
    bool any = false;

    if (job->error != 0)
        return job->error;
    list_for_each (stand_in, &core->stand_ins, struct stand_in, link) {
        if (visible_dir(stand_in) != dir)
            continue;
        any = true;
        if (!stand_in->in_flight && stand_in->node && !is_holder(stand_in) && stand_in->pins == 0)
            return job->pinned ? move_to_holder(job, stand_in) : make_holder(job, parent);
    }
    /* The rest are being made or removed, and an empty holder removes itself. */
    return any ? job_park(job, &dir->dir->waiters) : 0;
}

bool stand_in_is_in_use(const struct core *core, const char *name)
{
    size_t length = strlen(name);

    list_for_each (stand_in, &core->stand_ins, struct stand_in, link)
        if (strncmp(stand_in->name, name, length) == 0 &&
            (!stand_in->name[length] || stand_in->is_kept))
            return true;
    return false;
}

void stand_ins_log_remaining(struct core *core)
{
    list_for_each (stand_in, &core->stand_ins, struct stand_in, link) {
        AUTO_FREE char *path = node_path(core, stand_in->dir, stand_in->name, true);
        log_warning("the stand-in %s may be left; the next mount on this host removes it", path);
    }
}

/*
 * The requests that add a name: CREATE, MKDIR, MKNOD, SYMLINK and LINK. They own nothing. Each
 * is exclusive on the backend, so none can replace what another client has made. Only in a new tree
 * is its call answered before it gets there.
 */
#include "cache/contents.h"
#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/new_tree.h"
#include "calls/reply.h"
#include "calls/xattr_read.h"
#include "ops/change.h"
#include "ops/file.h"
#include "ops/steps.h"

#include <fcntl.h>

/* How often a create may find the name taken, and then find it gone again. */
#define CREATE_ATTEMPTS 16
#define ALL_ACCESS (S_IRWXU | S_IRWXG | S_IRWXO)

/* The kernel would now refuse this user much of what it has just made. */
static void note_foreign_owner(struct core *core, const struct backend_op *op)
{
    uid_t uid = op->credentials->uid;

    if (core->config.server_permissions || core->stats.needs_server_permissions || uid == 0 ||
        op->kind == OP_LINK || op->attr.uid == uid)
        return;
    core->stats.needs_server_permissions = true;
    log_warning(
        "a file that uid %u has made belongs to uid %u, as on an export that squashes users; "
        "mount with permissions=server, or users will be refused their own files",
        uid, op->attr.uid);
}

static void name_made(struct core_call *call)
{
    struct core *core = call->core;
    struct core_job *job = call->job;
    struct backend_op *op = &call->op;
    struct core_dir *dir = call->target->dir;

    if (op->error != 0) {
        dir_doubt_name(core, dir, call->name);
        return;
    }
    struct core_node *node = op->kind == OP_LINK ? node_ref(call->other) : call_result_node(call);
    note_foreign_owner(core, op);
    job_set_subject(job, node);
    listing_add_name(core, dir, dir_name_added(core, dir, call->name, node, true));
    /* It has a name again, so the kernel may never forget it. */
    if (op->kind == OP_LINK)
        change_drop_keeper(core, node);
    if (op->kind == OP_MKDIR && (!node->dir || call->is_from_memory)) {
        dir_of(core, node)->complete_at = core_tick(core);
        node->dir->is_familiar = true;
        dir_note_whole(node->dir, &op->attr, call->sent);
        if (default_acl_is_known(core, dir, call->sent))
            node->dir->default_acl = dir->default_acl;
        new_tree_begin(call, node);
    }
    if (op->kind == OP_SYMLINK)
        contents_keep_text(core, node, op->text, op->credentials, call->sent);
    if (op->kind == OP_CREATE)
        job->file = open_file_new(core, node, op->file, op->credentials, job->request->flags);
    node_unref(core, node);
}

static int answer_with_subject(struct core_job *job)
{
    return job_found(job, job->subject, dir_find(job->node->dir, job->request->name));
}

/* Its last name is missing, so the kernel, which may have no try left, would find nothing there. */
static bool was_unlinked(const struct core_node *file)
{
    const struct core_last_name *last = node_last_name(file);

    return last && entry_is(dir_find(last->dir->dir, last->name), ENTRY_ABSENT);
}

static struct core_call *new_making_call(struct core_job *job, enum backend_op_kind kind)
{
    struct core_call *call = job_new_call(job, kind, job->node, job->request->name);

    call->op.mode = job->request->mode;
    call->op.umasked_bits = job->request->umasked_bits;
    call->op.rdev = job->request->rdev;
    call->op.text = job->request->text;
    call->op.flags = job->request->flags;
    return call;
}

static bool goes_by_default_acl(const struct core_job *job, enum backend_op_kind kind)
{
    return (job->core->backend->xattrs & XATTRS_POSIX_ACLS) && kind != OP_SYMLINK &&
           kind != OP_LINK;
}

/* Where the backend will not or cannot show it, the umask applies. One that is away may yet. */
static int go_without_default_acl(struct core *core, int error)
{
    struct backend_status status;

    core->backend->status(core->backend, &status);
    if (error == -EIO && !status.reachable)
        return error;
    if (error == -EIO && !core->has_failed_to_read_acl) {
        core->has_failed_to_read_acl = true;
        log_warning("cannot read a default ACL, so the umask applies; if the server's ACLs are "
                    "faulty, mount with noacl");
    }
    return error == -EACCES || error == -EPERM || error == -EINVAL || error == -EIO ? 0 : error;
}

/* Gives 0, WAIT or an error. */
static int learn_default_acl(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_GETACL);

    if (default_acl_is_known(job->core, dir_of(job->core, job->node), job->began))
        return 0;
    if (op)
        return go_without_default_acl(job->core, op->error);
    return job_send(job,
                    xattr_read_new(job->core, job->node, job_caller(job)->credentials, ALL_XATTRS),
                    "a default ACL would take the place of the umask");
}

/*
 * The backend copies the ACL to the new file, but may set the mode after that, which would widen
 * the copy. So the mode is the final one from the start.
 */
static void apply_default_acl(const struct core_job *job, struct backend_op *op)
{
    const struct core_dir *dir = job->node->dir;

    if (!default_acl_is_known(job->core, dir, job->began) || !dir->default_acl.exists)
        return;
    op->mode = (op->mode | op->umasked_bits) & (dir->default_acl.mode | ~ALL_ACCESS);
    op->umasked_bits = 0;
}

/* Asks for the default ACL beside the caller's rights, and not after them. */
static int check_directory(struct core_job *job, enum backend_op_kind kind)
{
    int allowed = change_check(job);
    int learnt = allowed >= 0 && goes_by_default_acl(job, kind) ? learn_default_acl(job) : 0;

    return allowed != 0 ? allowed : learnt;
}

static int make(struct core_job *job, enum backend_op_kind kind)
{
    const struct backend_op *op = job_result(job, kind);
    int result;

    if (op)
        return op->error != 0 ? op->error : answer_with_subject(job);
    if ((result = check_directory(job, kind)) || (result = job_wait_for_user(job)) ||
        (result = change_lock(job)) ||
        (result = change_wait_for_name(job, job->node->dir, job->request->name)))
        return result;
    if (kind == OP_LINK && job_wait_for_removals(job, job->other) == WAIT)
        return WAIT;
    if (kind == OP_LINK && (job->other->flags & NODE_GONE))
        return was_unlinked(job->other) ? -ENOENT : -ESTALE;

    struct core_call *call = new_making_call(job, kind);
    if (goes_by_default_acl(job, kind))
        apply_default_acl(job, &call->op);
    if (kind == OP_LINK)
        call_set_other(call, job->other, NULL);
    if (kind == OP_LINK && job->core->backend->can_create_unnamed && !job->other->entry)
        call_set_file(call, file_of(job->other));
    call->done = name_made;
    return job_send(job, call, ASKED_FOR);
}

int step_make(struct core_job *job)
{
    static const enum backend_op_kind op_kinds[REQUEST_KIND_COUNT] = {
        [REQUEST_MKDIR] = OP_MKDIR,
        [REQUEST_MKNOD] = OP_MKNOD,
        [REQUEST_SYMLINK] = OP_SYMLINK,
        [REQUEST_LINK] = OP_LINK,
    };

    return make(job, op_kinds[job->request->kind]);
}

/* Gives -ENOENT if the name has gone again. */
static int open_existing(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_LOOKUP);

    if (op) {
        struct core_node *node = entry_node(dir_find(job->node->dir, job->request->name));

        if (op->error != 0 || !node)
            return op->error ? op->error : -ENOENT;
        if (!S_ISREG(node->attr.mode))
            return -ESTALE;
        job_set_subject(job, node);
        job_drop_call(job);
    }
    int result = open_subject(job);
    if (result != 0)
        return result == -ESTALE && !job->file ? -ENOENT : result;
    open_file_hold_id(job->file, job->subject);
    result = open_truncate(job);
    return result != 0 ? result : answer_with_subject(job);
}

/* Says whether the name was marked already, so that the lookup before had the backend's word. */
static bool mark_raced(struct core_job *job)
{
    struct core_dir *dir = job->node->dir;
    struct core_entry *entry = dir_find(dir, job->request->name);
    bool was_marked = entry && (entry->flags & ENTRY_VOLATILE);

    if (entry)
        dir_mark_volatile(job->core, dir, entry);
    return was_marked;
}

static void unnamed_made(struct core_call *call)
{
    struct core_job *job = call->job;

    if (call->op.error != 0)
        return;
    struct core_node *node = call_result_node(call);
    job_set_subject(job, node);
    job->file =
        open_file_new(call->core, node, call->op.file, call->op.credentials, job->request->flags);
    node_unref(call->core, node);
}

/* O_TMPFILE. Nobody can see the file before it is linked, so it waits for no other change. */
static int create_unnamed(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_CREATE);

    if (op)
        return op->error != 0 ? op->error : job_found(job, job->subject, NULL);
    if (!job->core->backend->can_create_unnamed)
        return -EOPNOTSUPP;
    int result = change_check(job);
    if (result != 0)
        return result;

    struct core_call *call = new_making_call(job, OP_CREATE);
    call->done = unnamed_made;
    return job_send(job, call, ASKED_FOR);
}

int step_create(struct core_job *job)
{
    if (!job->request->name)
        return create_unnamed(job);
    if (job->phase == 1) {
        int result = open_existing(job);
        if (result != -ENOENT || job->file)
            return result;
        job_drop_call(job);
        job_set_subject(job, NULL);
        job->phase = 0;
    }

    int result = make(job, OP_CREATE);
    if (result != -EEXIST || (job->request->flags & O_EXCL))
        return result;
    /* It is the kernel's job to follow a link and check an open, but it tries again only once. */
    if (!mark_raced(job) || ++job->attempts > CREATE_ATTEMPTS)
        return -ESTALE;
    change_release(job);
    job->phase = 1;

    struct core_call *call = job_new_call(job, OP_LOOKUP, job->node, job->request->name);
    call->done = call_learn_name;
    return job_send(job, call, "another client has just made the file");
}

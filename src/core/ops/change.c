/*
 * The steps that all changes to a directory share. Owns the directories' locks and the claims on
 * files that are about to lose a name. A directory has one waited change in flight at most, and no
 * name is used again while its early removal is.
 */
#include "change.h"

#include "cache/freshness.h"
#include "cache/special_names.h"
#include "calls/stand_in.h"
#include "ops/aside.h"
#include "ops/file.h"
#include "ops/rights.h"
#include "ops/stale.h"
#include "ops/steps.h"

#include <fcntl.h>

/* How often a create may find the name taken, and then find it gone again. */
#define CREATE_ATTEMPTS 16

static int check_name(struct core *core, const char *name)
{
    if (!name)
        return 0;
    if (strlen(name) > NAME_LENGTH_MAX)
        return -ENAMETOOLONG;
    return name_is_valid(name, strlen(name)) && !name_is_hidden(core, name) ? 0 : -EINVAL;
}

static struct node *second_dir(const struct job *job)
{
    return job->request->kind == REQUEST_RENAME ? job->other : job->node;
}

static int wait_for_fetch(struct job *job, struct node *node)
{
    return node->dir && listing_is_fragile(node->dir->listing) ? job_park(job, &node->dir->waiters)
                                                               : 0;
}

int change_check(struct job *job)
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
    return result;
}

/* The kernel does this too, but lets go when a caller is killed while its change is in flight. */
int change_lock(struct job *job)
{
    struct dir *first = dir_of(job->core, job->node);
    struct dir *second = dir_of(job->core, second_dir(job));

    if (job->holds_dirs)
        return 0;
    if (first->locked || second->locked)
        return job_park(job, first->locked ? &first->waiters : &second->waiters);
    first->locked = second->locked = job->holds_dirs = true;
    return 0;
}

static void unlock(struct core *core, struct dir *dir)
{
    dir->locked = false;
    waiters_wake(core, &dir->waiters);
}

void change_release(struct job *job)
{
    if (job->holds_dirs) {
        unlock(job->core, job->node->dir);
        unlock(job->core, second_dir(job)->dir);
    }
    if (job->claims_subject && --job->subject->removals == 0)
        waiters_wake(job->core, &job->core->early_waiters);
    job->holds_dirs = job->claims_subject = false;
}

int change_wait_for_name(struct job *job, struct dir *dir, const char *name)
{
    if (dir->removals > 0 &&
        (job->core->backend->ignores_case || entry_is(dir_find(dir, name), ENTRY_REMOVING)))
        return job_park(job, &dir->waiters);
    return 0;
}

int change_claim(struct job *job, struct dir *dir, const char *name)
{
    if (!job->subject) {
        const struct entry *entry = dir_find(dir, name);
        const struct node *known = entry_node(entry);
        /* Making a stand-in would hide whatever has the name now, even a directory. */
        bool must_ask = known ? stand_in_needed(job->core, known) && entry->tick < job->began
                              : !entry_is(entry, ENTRY_ABSENT);

        if (must_ask && !job->looked_up) {
            struct call *call = job_new_call(job, OP_LOOKUP, dir->node, name);
            job->looked_up = true;
            call->done = call_learn_name;
            return job_send_aside(job, call);
        }
        job_set_subject(job, entry_node(entry));
    }

    struct node *node = job->subject;
    if (!node || node_is_dir(node))
        return 0;
    node->removals += !job->claims_subject;
    job->claims_subject = true;
    /* A close may still be writing, and on a kernel NFS source it would leave a stand-in. */
    return node->use && node->use->closing > 0 ? job_park(job, &node->use->waiters) : 0;
}

int change_empty_dir(struct job *job, struct node *victim, struct node *parent)
{
    struct dir *dir = dir_of(job->core, victim);

    if (dir->removals > 0 || dir->orphans_being_reaped > 0)
        return job_park(job, &dir->waiters);
    return stand_ins_move_out(job, victim, parent);
}

static void name_made(struct call *call)
{
    struct core *core = call->core;
    struct job *job = call->job;
    struct op *op = &call->op;
    struct dir *dir = call->target->dir;
    struct node *node = NULL;

    if (op->error == 0)
        node = op->kind == OP_LINK ? node_ref(call->other) : call_result_node(call);
    if (!node) {
        op->error = op->error ? op->error : -EIO;
        dir_doubt_name(core, dir, call->name);
        return;
    }
    job_set_subject(job, node);
    dir_name_added(core, dir, call->name, node, true);
    if (op->kind == OP_MKDIR && node_is_dir(node) && !node->dir)
        dir_of(core, node)->complete_at = core_tick(core);
    if (op->kind == OP_CREATE)
        job->file = open_file_new(core, node, op->file, op->credentials, job->request->flags);
    node_unref(core, node);
}

static int answer_with_subject(struct job *job)
{
    struct core *core = job->core;
    struct dir *dir = job->node->dir;
    const struct entry *entry = dir_find(dir, job->request->name);

    return job_found(job, job->subject,
                     entry ? dir_name_lifetime(core, dir, entry, core_tick(core)) : 0);
}

static int make(struct job *job, enum op_kind kind)
{
    const struct op *op = job_result(job, kind);
    int result;

    if (op)
        return op->error != 0 ? op->error : answer_with_subject(job);
    if ((result = change_check(job)) || (result = job_wait_for_user(job)) ||
        (result = change_lock(job)) ||
        (result = change_wait_for_name(job, job->node->dir, job->request->name)))
        return result;
    if (kind == OP_LINK && job->other->removals > 0)
        return job_park(job, &job->core->early_waiters);

    struct call *call = job_new_call(job, kind, job->node, job->request->name);
    if (kind == OP_LINK)
        call_set_other(call, job->other, NULL);
    call->op.mode = job->request->mode;
    call->op.umasked_bits = job->request->umasked_bits;
    call->op.rdev = job->request->rdev;
    call->op.text = job->request->text;
    call->op.flags = job->request->flags;
    call->done = name_made;
    return job_send(job, call);
}

int step_make(struct job *job)
{
    static const enum op_kind op_kinds[REQUEST_KIND_COUNT] = {
        [REQUEST_MKDIR] = OP_MKDIR,
        [REQUEST_MKNOD] = OP_MKNOD,
        [REQUEST_SYMLINK] = OP_SYMLINK,
        [REQUEST_LINK] = OP_LINK,
    };

    return make(job, op_kinds[job->request->kind]);
}

/* Gives -ENOENT if the name has gone again. */
static int open_existing(struct job *job)
{
    const struct op *op = job_result(job, OP_LOOKUP);

    if (op) {
        struct node *node = entry_node(dir_find(job->node->dir, job->request->name));

        if (op->error != 0 || !node)
            return op->error ? op->error : -ENOENT;
        if (!S_ISREG(node->attr.mode))
            return -ESTALE;
        job_set_subject(job, node);
        job_drop_call(job);
    }
    int result = open_subject(job);
    if (result != 0)
        return result == -ESTALE ? -ENOENT : result;
    result = open_truncate(job);
    return result != 0 ? result : answer_with_subject(job);
}

int step_create(struct job *job)
{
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
    if (!stale_retry_of(job) || ++job->attempts > CREATE_ATTEMPTS)
        return -ESTALE;
    change_release(job);
    job->phase = 1;

    struct call *call = job_new_call(job, OP_LOOKUP, job->node, job->request->name);
    call->done = call_learn_name;
    return job_send(job, call);
}

/* When a change may be answered, and in what order it may reach the server (P5). */
#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#define BULK_AFTER 16
#define BULK_MEMORY (5 * SECOND + MILLISECOND)
#define WALKERS_PAUSE (100 * MILLISECOND)

static bool is_removal(enum core_request_kind kind)
{
    return kind == REQUEST_UNLINK || kind == REQUEST_RMDIR;
}

static bool changes_name(enum core_request_kind kind)
{
    return kind >= REQUEST_CREATE && kind <= REQUEST_RENAME;
}

static bool op_removes(const struct backend_op *op)
{
    return op->kind == OP_UNLINK || op->kind == OP_RMDIR;
}

static bool op_changes_name(const struct backend_op *op)
{
    return op->kind >= OP_CREATE && op->kind <= OP_RENAME;
}

/* Moving an open file aside is how it is removed. */
static bool op_takes_name(const struct backend_op *op)
{
    return op_removes(op) || (op->kind == OP_RENAME && is_stand_in(op->other_name));
}

static struct early_removal *pending_removal(const struct history *history)
{
    return history->early && history->early->settled == NOT_YET ? history->early : NULL;
}

static bool removal_is_in_flight(const struct history *history)
{
    for (struct list *link = server.rpcs.prev; link != &server.rpcs; link = link->prev) {
        struct rpc *rpc = container_of(link, struct rpc, link);
        if (op_takes_name(rpc->op) && rpc->target == history->dir &&
            strcmp(rpc->op->name, history->name) == 0)
            return true;
    }
    return false;
}

static void settle(struct early_removal *removal)
{
    removal->settled = moment_now().step;
    list_remove(&removal->pending_link);
}

void model_request_sent(struct message *message)
{
    enum core_request_kind kind = message->request.kind;
    struct process *process = leader_of(message->process);

    if (process->requests++ == 0 && loop_now(test_loop) > process->last_active + WALKERS_PAUSE)
        process->resumed = moment_now();
    message->leader = process;
    message->resumed = process->resumed;
    if (model_has_trees())
        model_tree_request_sent(message);
    if (is_removal(kind))
        process->removals_in_a_row++;
    else if (changes_name(kind) || kind == REQUEST_SETATTR || kind == REQUEST_OPEN ||
             kind == REQUEST_WRITE || kind == REQUEST_FLUSH || kind == REQUEST_FSYNC ||
             kind == REQUEST_LOCK)
        process->removals_in_a_row = 0;
    /* A removal that waits behind a creation is called off if that fails. */
    if (model_has_trees() && core_stats(kernel.core)->late_failures > 0)
        list_for_each (removal, &model.pending, struct early_removal, pending_link)
            removal->doubtful |= !removal_is_in_flight(removal->history);
    if (server.in_flight == 0 && !list_is_empty(&model.pending) &&
        core_stats(kernel.core)->backlog == 0)
        list_for_each (removal, &model.pending, struct early_removal, pending_link) {
            require(removal->doubtful, "P5: the removal of %ju/%s was answered and never sent",
                    (uintmax_t)removal->history->dir, removal->history->name);
            settle(removal);
        }
}

static bool follows_long_run(const struct process *process)
{
    uint64_t siblings = process->parent ? process->parent->childrens_long_run_at : 0;

    return max_u64(process->long_run_at, siblings) + BULK_MEMORY > loop_now(test_loop);
}

static void note_removal(struct process *process, uint64_t now)
{
    if (process->removals_in_a_row < BULK_AFTER)
        return;
    process->long_run_at = now;
    if (process->parent)
        process->parent->childrens_long_run_at = now;
}

void model_request_ended(struct message *message, int error)
{
    if (is_removal(message->request.kind))
        note_removal(message->leader, message->ended.time);
    message->leader->requests--;
    message->leader->last_active = message->ended.time;
    message->error = error;
    if (model.enabled)
        model_data_request_answered(message);
    if (model_has_trees())
        model_tree_request_ended(message);
}

static void acknowledge(struct history *history, uint64_t requested)
{
    struct version *version = &history->versions[history->ran_version];

    version->acknowledged = min_u64(version->acknowledged, moment_now().step);
    if (version->file && version->made > requested && version[-1].file == 0)
        version->requested = requested;
}

static bool has_listed(const struct process *process, uint64_t dir)
{
    list_for_each (stream, &process->streams, struct stream, link)
        if (stream->inode->attr.inode == dir && stream->listed)
            return true;
    /* The core cannot know of a close until it is told. */
    list_for_each (release, &kernel.posted, struct message, link)
        if (release->dir == dir && leader_of(release->process) == process)
            return true;
    return false;
}

static void note_early_answer(struct message *message, struct history *history)
{
    struct process *process = leader_of(message->process);
    bool is_dir = message->request.kind == REQUEST_RMDIR;
    const char *what =
        text("P5: the removal of %ju/%s is answered early", (uintmax_t)history->dir, history->name);
    /* Another client may have moved a draft out of its tree. */
    bool is_eager = model.config.deletes == DELETE_EAGER ||
                    (!is_dir && model_was_new(message->victim, message->began.step));

    require(model.config.deletes != DELETE_SYNC, "%s with delete=sync", what);
    require(is_eager || (process->pid &&
                         process->removals_in_a_row > (follows_long_run(process) ? 1 : BULK_AFTER)),
            "%s, as number %u in a row", what, process->removals_in_a_row);
    if (is_dir)
        require(is_eager || has_listed(process, history->dir), "%s, with its parent not open",
                what);
    else
        require(removal_is_in_flight(history) || model_has_trees(), "%s, before it is sent", what);
    if (pending_removal(history))
        settle(history->early);

    struct early_removal *removal = xmalloc(sizeof(*removal));
    *removal = (struct early_removal){.previous = history->early,
                                      .history = history,
                                      .uid = process->uid,
                                      .is_dir = is_dir,
                                      .requested = message->began.step,
                                      .answered = moment_now().step,
                                      .settled = NOT_YET};
    history->early = removal;
    list_append(&model.pending, &removal->pending_link);
    model.early_removals++;
    model.early_rmdirs += is_dir;
}

static void check_nothing_pending_beneath(uint64_t dir, const struct message *message)
{
    list_for_each (removal, &model.pending, struct early_removal, pending_link)
        require(removal->doubtful || removal->answered > message->began.step ||
                    !store_is_within(store_file(removal->history->dir), store_file(dir)),
                "P5: %s returns while %ju/%s is pending", request_kind_name(message->request.kind),
                (uintmax_t)removal->history->dir, removal->history->name);
}

void model_request_answered(struct message *message)
{
    enum core_request_kind kind = message->request.kind;

    if (!model.enabled || message->error)
        return;
    if (kind == REQUEST_FSYNCDIR)
        check_nothing_pending_beneath(message->dir, message);
    if (!changes_name(kind))
        return;

    struct history *history = history_of(message->dir, message->name);
    if (history->replied < message->began.step) {
        if (model_was_new(message->dir, message->began.step))
            return;
        require(is_removal(kind), "%s of %s succeeds without the server's word",
                request_kind_name(kind), message->name);
        note_early_answer(message, history);
        return;
    }
    acknowledge(history, message->began.step);
    if (kind != REQUEST_RENAME)
        return;
    history = history_of(message->other, message->other_name);
    acknowledge(history, message->began.step);
    history->versions[history->ran_version].mistaken_for = message->moved;
}

static bool truncates_by_opening(const struct message *message, const struct backend_op *op)
{
    return op->kind == OP_SETATTR && (op->set & SET_SIZE) &&
           message->request.kind == REQUEST_OPEN && (message->request.flags & O_TRUNC);
}

/* The oldest unfinished request that the RPC can be for. */
static struct message *request_behind(const struct rpc *rpc)
{
    static const enum core_request_kind kinds[OP_KIND_COUNT] = {
        [OP_CREATE] = REQUEST_CREATE,   [OP_MKDIR] = REQUEST_MKDIR,
        [OP_MKNOD] = REQUEST_MKNOD,     [OP_SYMLINK] = REQUEST_SYMLINK,
        [OP_LINK] = REQUEST_LINK,       [OP_RENAME] = REQUEST_RENAME,
        [OP_SETATTR] = REQUEST_SETATTR, [OP_UNLINK] = REQUEST_UNLINK,
        [OP_RMDIR] = REQUEST_RMDIR,     [OP_WRITE] = REQUEST_WRITE,
        [OP_LOCK] = REQUEST_LOCK,       [OP_ALLOCATE] = REQUEST_ALLOCATE,
        [OP_COPY] = REQUEST_COPY};
    const struct backend_op *op = rpc->op;

    /* Creations go in the background, and theirs were answered before. */
    if (model_has_trees() && op->background && !op_removes(op))
        return NULL;
    /* The buffer's writes are for requests that were answered long ago. */
    if (op->kind == OP_WRITE && server.personality.buffered)
        return NULL;
    if (kinds[op->kind] == REQUEST_LOOKUP || (op->kind == OP_LOCK && op->lock.type != F_UNLCK))
        return NULL;
    list_for_each (message, &kernel.messages, struct message, link)
        if ((message->request.kind == kinds[op->kind] || truncates_by_opening(message, op)) &&
            message->dir == rpc->target &&
            (!op->name || op->kind == OP_LOCK || strcmp(op->name, message->name) == 0) &&
            (op->kind != OP_LOCK || message->request.lock.type == F_UNLCK) &&
            (op->kind == OP_WRITE || message->request.uid == op->credentials->uid))
            return message;
    return NULL;
}

static void check_removal_sent(const struct rpc *rpc)
{
    const struct backend_op *op = rpc->op;
    struct stored_file *victim = store_child(store_file(rpc->target), op->name);
    struct early_removal *early = pending_removal(history_of(rpc->target, op->name));

    require(request_behind(rpc) || (early && early->uid == op->credentials->uid),
            "P8: uid %d did not ask to remove %ju/%s", (int)op->credentials->uid,
            (uintmax_t)rpc->target, op->name);
    require(!early || op->expected.handle, "P5: a re-sent removal of %s could not be checked",
            op->name);
    if (op->kind != OP_RMDIR || !victim || !op->expected.handle ||
        memcmp(op->expected.handle, &victim->id, sizeof(victim->id)) != 0)
        return;
    list_for_each (removal, &model.pending, struct early_removal, pending_link)
        require(removal->doubtful || removal->history->dir != victim->id ||
                    removal_is_in_flight(removal->history),
                "P5: RMDIR of %s is sent before the removal of %s", op->name,
                removal->history->name);
}

static void check_not_pending(uint64_t dir, const char *name)
{
    struct early_removal *removal = pending_removal(history_of(dir, name));

    require(!removal || removal->doubtful, "P5: %ju/%s is used again before its removal is done",
            (uintmax_t)dir, name);
}

void model_rpc_sent(struct rpc *rpc)
{
    const struct backend_op *op = rpc->op;

    if (model_has_trees() && op->kind == OP_CREATE && is_stand_in(op->name))
        model_stand_in_made(rpc);
    if (!model.enabled || (op->name && is_stand_in(op->name)))
        return;
    if (model_has_trees())
        model_tree_rpc_sent(rpc, request_behind(rpc));
    if (op_removes(op) && !model_was_new(rpc->target, moment_now().step))
        check_removal_sent(rpc);
    if (op_takes_name(op))
        return;
    if (op_changes_name(op))
        check_not_pending(rpc->target, op->name);
    if (op->kind == OP_RENAME)
        check_not_pending(rpc->other, op->other_name);

    struct message *message = request_behind(rpc);
    if (!message)
        return;
    list_for_each (removal, &model.pending, struct early_removal, pending_link)
        require(removal->doubtful || removal->uid != message->request.uid ||
                    removal->answered > message->began.step,
                "P5: %s overtakes its user's removal of %ju/%s", op_kind_name(op->kind),
                (uintmax_t)removal->history->dir, removal->history->name);
}

static void note_run(uint64_t dir, const char *name)
{
    struct history *history = history_of(dir, name);

    history->ran_version = history->count - 1;
    history->ran_step = moment_now().step;
}

void model_rpc_ran(const struct rpc *rpc)
{
    const struct backend_op *op = rpc->op;

    if (model.enabled)
        model_data_rpc_ran(rpc);
    if (model_has_trees())
        model_tree_rpc_ran(rpc);
    if (model.enabled && op->kind == OP_SETATTR && (op->set & SET_SIZE) && !op->error &&
        !model_was_new(rpc->target, moment_now().step))
        model_truncation_ran(rpc);
    if (!model.enabled || !op_changes_name(op) || rpc->runs > 1)
        return;
    note_run(rpc->target, op->name);
    if (op->kind == OP_RENAME)
        note_run(rpc->other, op->other_name);
}

static void note_reply(struct history *history, const struct rpc *rpc)
{
    struct moment now = moment_now();

    history->replied = now.step;
    history->replied_at = now.time;
    /* A change that ran and then timed out is as unknown to the mount as another client's. */
    if (rpc->timeout)
        history->taken_at = now;
    for (size_t i = 0; i < history->count; i++)
        if (history->versions[i].finished.step == NOT_YET)
            history->versions[i].finished = now;
}

void model_rpc_answered(const struct rpc *rpc)
{
    const struct backend_op *op = rpc->op;

    if (model.enabled)
        model_data_rpc_answered(rpc);
    if (model_has_trees())
        model_tree_rpc_answered(rpc);
    if (model.enabled && op->error == -ESTALE && (op->kind == OP_LOOKUP || op->kind == OP_ACCESS))
        history_of(rpc->target, "")->lost_step = moment_now().step;
    if (!model.enabled || !op_changes_name(op))
        return;

    struct history *history = history_of(rpc->target, op->name);
    struct early_removal *removal = pending_removal(history);
    bool worked = op->error == 0 || op->error == -ENOENT || op->error == -ECANCELED;
    note_reply(history, rpc);
    if (op->kind == OP_RENAME && !op->error && history->versions[history->ran_version].file)
        history->seemed_moved = moment_now();
    if (op->kind == OP_RENAME)
        note_reply(history_of(rpc->other, op->other_name), rpc);
    if (op->error)
        list_for_each (other, &model.pending, struct early_removal, pending_link)
            other->doubtful |=
                other->is_dir && op->error != -ENOENT && (op_removes(op) || is_stand_in(op->name));
    if (!removal || !op_takes_name(op))
        return;
    /*
     * These may be tried again: a path that a rename made wrong, an RMDIR that came too soon, and a
     * file that had changed.
     */
    if ((op->error == -ESTALE && server.personality.needs_paths) || op->error == -ENOTEMPTY ||
        (op->error == -ECANCELED &&
         memcmp(op->handle.bytes, op->expected.handle, op->handle.length) == 0)) {
        removal->doubtful = true;
        return;
    }
    /* The sticky bit goes by the owner of the file, and another client may have replaced that. */
    require(!model.rights_never_change || rpc->refusal ||
                (op->error == -EPERM && history->taken_at.step) ||
                (op->error != -EACCES && op->error != -EPERM),
            "P5: the removal of %s was answered early for a caller without the right", op->name);
    settle(removal);
    if (worked)
        acknowledge(history, NOT_YET);
    model.late_failures += !worked;
}

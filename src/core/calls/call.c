/*
 * Owns the list of calls in flight; every operation reaches the backend from here. A call is
 * completed exactly once, and keeps its nodes and its file alive until it is freed. The attributes
 * in a reply are taken in before anybody else sees it.
 */
#include "call.h"

#include "cache/contents.h"
#include "cache/freshness.h"
#include "cache/names.h"
#include "cache/path.h"
#include "cache/waiters.h"
#include "calls/draft.h"
#include "calls/open_file.h"
#include "calls/reply.h"

struct core_call *call_new(struct core *core, enum backend_op_kind kind, struct core_node *target,
                           const char *name, struct backend_credentials *credentials)
{
    struct core_call *call = xzalloc(sizeof(*call));

    call->core = core;
    call->op.kind = kind;
    call->op.credentials = credentials_ref(credentials);
    call->target = node_ref(target);
    call->op.name = call->name = name ? xstrdup(name) : NULL;
    return call;
}

void call_set_other(struct core_call *call, struct core_node *other, const char *name)
{
    call->other = node_ref(other);
    call->op.other_name = call->other_name = name ? xstrdup(name) : NULL;
}

void call_locate_target(struct core_call *call)
{
    const char *name;
    struct core_node *dir = node_locate(call->target, &name);

    /* The caller may have no right to use that name, and have come by another. */
    list_for_each (alias, node_aliases(call->target), struct core_alias, link) {
        if (dir && (rights_known(call->core, dir, call->op.credentials) & RIGHT_EXECUTE))
            break;
        dir = alias->dir;
        name = alias->entry->name;
    }
    if (!dir || !name)
        return;
    call_set_other(call, dir, NULL);
    call->op.name = call->name = xstrdup(name);
}

void call_set_file(struct core_call *call, struct core_open_file *file)
{
    if (!file)
        return;
    file->references++;
    call->file = file;
    call->op.file = file->backend_file;
}

void call_set_source_file(struct core_call *call, struct core_open_file *file)
{
    call_set_other(call, file->node, NULL);
    file->references++;
    call->source_file = file;
    call->op.source_file = file->backend_file;
}

/*
 * Whether only another client can have moved the file's change attribute since it was learned. The
 * removal of each name moves it, and buffered writes land at any time until the file is closed.
 */
static bool is_left_alone(const struct core_node *node)
{
    return !node_is_dir(node) && !(node->flags & (NODE_ATTR_EXPIRED | NODE_CONTENT_UNSURE)) &&
           !node_has_several_names(node) && !node->was_open_to_write &&
           !(node->use && node->use->changes);
}

/* The name of a draft was never looked up on the backend, so there it must be checked first. */
static void describe_expected(struct core_call *call)
{
    const struct core_node *node = call->expected;

    call->op.expected = (struct backend_expectation){
        .always = call->op.expected.always || call->expects_draft,
        .at_any_cost = call->expects_draft,
        .handle = node->handle,
        .handle_length = node->handle_length,
        .size = node->attr.size,
        .mtime = node->attr.mtime,
        .change = call->op.kind == OP_UNLINK && is_left_alone(node) ? node->attr.change : 0,
    };
}

void call_expect(struct core_call *call, struct core_node *node)
{
    if (!node)
        return;
    call->expected = node_ref(node);
    call->expects_draft = draft_of(node) != NULL;
    describe_expected(call);
}

void call_free(struct core_call *call)
{
    if (!call)
        return;
    open_file_unref(call->core, call->file);
    open_file_unref(call->core, call->source_file);
    node_unref(call->core, call->target);
    node_unref(call->core, call->other);
    node_unref(call->core, call->expected);
    credentials_unref(call->op.credentials);
    free(call->op.data);
    free(call->name);
    free(call->other_name);
    free(call->target_path);
    free(call->other_path);
    free(call);
}

static void mark_name(struct core_dir *dir, const char *name, bool is_changing)
{
    struct core_entry *entry = dir_find(dir, name);

    if (entry && is_changing && entry->state == ENTRY_LIVE)
        entry->flags |= ENTRY_CHANGING;
    else if (entry)
        entry->flags &= ~ENTRY_CHANGING;
}

static void count_dir_change(struct core_call *call, struct core_node *node, int step)
{
    struct core_dir *dir = dir_of(call->core, node);
    int error = call->op.error;

    /* Any other failure may have come after the change was made. */
    if (step < 0 && error != -EPERM && error != -EACCES && error != -EROFS)
        dir->last_change = core_tick(call->core);

    if (dir->changes_in_flight == 0)
        dir_expect_change(dir);
    dir->changes_in_flight += step;
}

static void count_file_change(struct core_call *call, struct core_node *node, int step)
{
    if (node_is_dir(node))
        return;
    node_use(node)->changes += step;
    if (op_changes_range(&call->op))
        node->use->range_changes += step;
    if (step < 0)
        file_use_ended(call->core, node);
}

static void count_change(struct core_call *call, int step)
{
    struct core *core = call->core;

    if (call->is_delivery)
        return;
    if (op_changes_target(call->op.kind) && call->op.kind != OP_WRITE)
        count_file_change(call, call->target, step);
    else if (call->op.kind == OP_LINK)
        count_file_change(call, call->other, step);
    if (!op_changes_dir(call->op.kind))
        return;
    core->changes_in_flight += step;
    count_dir_change(call, call->target, step);
    if (call->op.kind >= OP_UNLINK && call->job)
        mark_name(call->target->dir, call->name, step > 0);
    if (call->op.kind == OP_RENAME) {
        count_dir_change(call, call->other, step);
        mark_name(call->other->dir, call->other_name, step > 0);
    }
}

/* Says whether the node's path differs from the one that was sent last. */
static bool describe(struct core_call *call, struct backend_object *object,
                     const struct core_node *node, char **path)
{
    struct core *core = call->core;

    if (!node)
        return false;

    char *old = *path;
    *path = core->backend->needs_paths ? node_path(core, node, NULL, false) : NULL;
    *object = (struct backend_object){
        .handle = node->handle,
        .handle_length = node->handle_length,
        .mode = node->attr.mode,
        .uid = node->attr.uid,
        .gid = node->attr.gid,
        .path = *path,
    };
    bool moved = *path && (!old || strcmp(old, *path) != 0);
    free(old);
    return moved;
}

static bool describe_both(struct core_call *call)
{
    bool moved = describe(call, &call->op.target, call->target, &call->target_path);

    return describe(call, &call->op.other, call->other, &call->other_path) || moved;
}

static void submit(struct core_call *call)
{
    struct core *core = call->core;

    core->renames_in_flight += call->op.kind == OP_RENAME;
    if (core->freeing)
        return;
    if (core->drafts && !call->is_delivery) {
        list_append(&core->drafts->new_calls, &call->wait_link);
        loop_defer(core->loop, &core->drafts->gate);
    } else {
        core->backend->submit(core->backend, &call->op);
    }
}

/* Its nodes may have got their handles meanwhile, and its files may have been opened. */
void call_forward(struct core_call *call)
{
    struct core *core = call->core;

    describe_both(call);
    if (call->expects_draft)
        describe_expected(call);
    if (call->file)
        call->op.file = call->file->backend_file;
    if (call->source_file)
        call->op.source_file = call->source_file->backend_file;
    /* The window goes by how long the backend takes over these. */
    if (call->op.kind == OP_UNLINK || call->op.kind == OP_RMDIR)
        call->sent = core_tick(core);
    core->backend->submit(core->backend, &call->op);
}

void call_answer(struct core_call *call, int error)
{
    call->is_from_memory = true;
    call->op.error = error;
    call->op.done(&call->op);
}

static void note_round_trip(struct core_call *call, uint64_t latency)
{
    uint64_t *smoothed = &call->core->stats.round_trip;
    enum backend_op_kind kind = call->op.kind;

    if (kind != OP_LOOKUP && kind != OP_ACCESS && kind != OP_GETATTR)
        return;
    /* One outage must not count for long. */
    *smoothed = *smoothed ? (7 * *smoothed + min_u64(latency, 8 * *smoothed)) / 8 : latency;
}

static void close_stray_file(const struct core_call *opening)
{
    struct core_call *call =
        call_new(opening->core, OP_CLOSE, opening->target, NULL, opening->op.credentials);

    call->op.file = opening->op.file;
    call_send(call, "its open was answered wrongly");
}

static void complete(struct core_call *call)
{
    struct core *core = call->core;
    uint64_t latency = core_tick(core) - call->sent;

    if (!call->is_from_memory) {
        latency_record(&core->stats.ops[call->op.kind], latency, call->op.error);
        note_round_trip(call, latency);
    }
    list_remove(&call->all_link);
    core->stats.calls_in_flight--;
    reply_take_in(call);
    if (call->has_stray_file)
        close_stray_file(call);
    count_change(call, -1);
    /* The kernel cannot know that a change which no request waits for has moved the times. */
    if (op_changes_dir(call->op.kind) && !call->job && !call->op.background && call->target->id)
        core->host->expire_attr(core->host, call->target->id);
    if (call->op.error == -ESTALE) {
        node_doubt_path(core, call->target);
        /* Otherwise a name that has just been called missing would be found in the cache again. */
        if (node_is_dir(call->target) && call->target->dir && call->target->dir->is_stale)
            dir_doubt_all(core, call->target->dir);
        if (call->other && op_changes_dir(call->op.kind))
            node_doubt_path(core, call->other);
    }
    if (call->done)
        call->done(call);
    list_remove(&call->read.link);
    assert(call->target);
    if (node_is_dir(call->target) && call->target->dir)
        waiters_wake(core, &call->target->dir->waiters);
    if (call->other && node_is_dir(call->other) && call->other->dir)
        waiters_wake(core, &call->other->dir->waiters);

    if (call->hand_back)
        call->hand_back(call);
    else
        call_free(call);
}

static void doubt_path_taken(const struct core_node *node)
{
    struct core_node *dir;

    if (node && node_has_aliases(node))
        node_best_name(node, &dir)->flags |= ENTRY_SUSPECT;
}

static void parent_answered(struct core_call *call)
{
    struct core_node *node = call->context;

    call_learn_name(call);
    /* The index ignores replies about a name that is being removed here too. */
    bool is_going = entry_is(node->entry, ENTRY_REMOVING) ||
                    (node->entry && (node->entry->flags & ENTRY_CHANGING));
    if (is_going && call->op.error == -ENOENT)
        node->dir->name_fate = FATE_REMOVED;
    else if (is_going && call->op.error == 0 && !call_found(call, node))
        node->dir->name_fate = FATE_REPLACED;
    node->dir->is_asking_parent = false;
    node->dir->is_stale = !call_found(call, node);
    for (struct list *link; (link = list_pop(&node->dir->stale_calls));)
        complete(container_of(link, struct core_call, wait_link));
    node_unref(call->core, node);
}

/*
 * ESTALE does not say whether a directory was removed or the export has gone, so its parent is
 * asked. With two objects in the call, it does not even say which is meant.
 */
static void ask_parent_or_complete(struct core_call *call)
{
    struct core_node *node = call->target;
    struct core_dir *dir =
        node_is_dir(node) && !call->other && !call->is_delivery ? node->dir : NULL;

    if (dir)
        dir->is_stale = call->op.error == -ESTALE;
    if (!dir || !dir->is_stale || !node->entry || dir_fate(node) != FATE_UNKNOWN ||
        call->core->freeing) {
        complete(call);
        return;
    }
    list_append(&dir->stale_calls, &call->wait_link);
    if (dir->is_asking_parent)
        return;
    dir->is_asking_parent = true;

    struct core_call *lookup =
        call_new(call->core, OP_LOOKUP, node->parent, node->entry->name, call->op.credentials);
    lookup->done = parent_answered;
    lookup->context = node_ref(node);
    call_send(lookup, "to learn whether a stale directory is gone");
}

/*
 * A path is wrong without the file being gone if a rename through the mount overtook the call, or
 * if the file lives on under another name.
 */
static void retry_or_complete(struct core_call *call)
{
    struct core *core = call->core;
    bool moved = describe_both(call);

    if (!moved) {
        doubt_path_taken(call->op.kind == OP_LINK ? call->other : call->target);
        moved = describe_both(call);
    }
    if (moved) {
        call->op.error = 0;
        free(call->op.data);
        call->op.data = NULL;
        call->op.attr = call->op.dir_attr = call->op.other_dir_attr = (struct backend_attr){0};
        call->op.backend_link = (struct list){0};
        call->op.backend_state = NULL;
        submit(call);
    } else if (core->renames_in_flight > 0) {
        list_append(&core->calls_behind_renames, &call->wait_link);
    } else {
        ask_parent_or_complete(call);
    }
}

static void op_done(struct backend_op *op)
{
    struct core_call *call = container_of(op, struct core_call, op);
    struct core *core = call->core;
    bool is_rename = op->kind == OP_RENAME;

    if (call->follows && call->follows->removals > 0 && !core->freeing) {
        list_append(&core->calls_behind_removals, &call->wait_link);
        return;
    }
    core->renames_in_flight -= is_rename;
    if (op->error == -ESTALE && op->kind != OP_CLOSE && core->backend->needs_paths &&
        !core->freeing)
        retry_or_complete(call);
    else
        ask_parent_or_complete(call);
    if (!is_rename || core->freeing)
        return;

    struct list waiting;
    list_init(&waiting);
    list_splice(&waiting, &core->calls_behind_renames);
    for (struct list *link; (link = list_pop(&waiting));)
        retry_or_complete(container_of(link, struct core_call, wait_link));
}

void call_complete_followers(struct core *core)
{
    struct list ready;

    list_init(&ready);
    list_for_each (call, &core->calls_behind_removals, struct core_call, wait_link) {
        if (call->follows->removals == 0) {
            list_remove(&call->wait_link);
            list_append(&ready, &call->wait_link);
        }
    }
    for (struct list *link; (link = list_pop(&ready));)
        op_done(&container_of(link, struct core_call, wait_link)->op);
}

static void log_call(const struct core_call *call, const char *why)
{
    const char *name = call->op.kind < OP_LIST ? call->name : NULL;
    AUTO_FREE char *path = node_path(call->core, call->target, name, true);

    log_debug("call %s /%s as uid %u%s%s: %s", op_kind_name(call->op.kind), path,
              call->op.credentials->uid, call->asked_by ? ", for " : "",
              call->asked_by ? call->asked_by : "", why);
}

void call_send(struct core_call *call, const char *why)
{
    struct core *core = call->core;

    if (core->config.debug)
        log_call(call, why);
    call->op.done = op_done;
    call->sent = call->read.sent = core_tick(core);
    if (!call->op.background)
        core->last_awaited_call = call->sent;
    list_append(&core->calls, &call->all_link);
    core->stats.calls_in_flight++;
    if (call->op.kind == OP_LOOKUP || call->op.kind == OP_LIST)
        list_append(&dir_of(core, call->target)->reads, &call->read.link);
    if ((op_changes_target(call->op.kind) || call->op.kind == OP_LOCK) && !call->is_delivery)
        contents_drop(core, call->target);
    count_change(call, 1);
    describe_both(call);
    submit(call);
}

bool call_fail_one(struct core *core, int error)
{
    struct list *link = list_pop(&core->calls);

    if (!link)
        return false;
    struct core_call *call = container_of(link, struct core_call, all_link);
    list_remove(&call->wait_link);
    call->op.error = error;
    complete(call);
    return true;
}

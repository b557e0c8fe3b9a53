/* What the server has of a new tree after a sync, and what it may be sent before that (P10). */
#include "model_trees.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

const char *stored_difference(const struct intent *intent)
{
    const struct stored_file *file = store_file(intent->id);

    if (intent->is_reserved)
        return "no file";
    if (!attr_same_rights(&file->attr, &intent->attr))
        return "another mode or owner";
    if (!S_ISDIR(file->attr.mode) && (file->attr.size != intent->attr.size ||
                                      memcmp(file->contents, intent->contents, CONTENTS_MAX) != 0))
        return "other contents";
    if (intent->times & SET_MTIME && file_time_compare(file->attr.mtime, intent->attr.mtime) != 0)
        return "another mtime";
    if (intent->times & SET_ATIME && file_time_compare(file->attr.atime, intent->attr.atime) != 0)
        return "another atime";
    return intent->unstable || intent->lost ? "data that is not stable" : NULL;
}

static bool has_had(const struct history *history, uint64_t file)
{
    for (size_t i = 1; i < history->count; i++)
        if (history->versions[i].file == file)
            return true;
    return false;
}

/* What another client has done to the name since then is its own affair. */
static bool name_is_kept(const struct history *history)
{
    const struct version *latest = &history->versions[history->count - 1];

    if (latest->file == history->intended || !history->promise.answered)
        return true;
    return latest->is_foreign && (!history->intended || has_had(history, history->intended));
}

/* The promises that something waits for. */
struct scope {
    uint64_t before;
    uid_t uid;
    bool is_for_all; /* users */
    bool has_removals, has_open_files;
    const char *what;
};

static bool covers(const struct scope *scope, const struct promise *promise)
{
    return promise_is_firm(promise, scope->before) &&
           (scope->is_for_all || promise->uid == scope->uid);
}

static void require_file_kept(const struct scope *scope, const struct intent *intent)
{
    if (!intent || !covers(scope, &intent->state) || intent->links.running > 0)
        return;
    /* Its failure stays under the name from which another user has moved it. */
    if (intent->links.answered > intent->made && intent->links.uid != intent->state.uid &&
        has_late_failures())
        return;
    /* Only the name that it was opened by is sure to be known to the mount. */
    if (intent->writers > 0 && (!scope->has_open_files || intent->links.answered > intent->made))
        return;

    const char *difference = stored_difference(intent);
    require(!difference, "P10: %s while the server has %s for inode %ju", scope->what, difference,
            (uintmax_t)intent->id);
}

static unsigned require_dir_kept(const struct scope *scope, const struct intent *dir)
{
    unsigned count = 0;

    if (dir->attr.nlink > 0)
        require_file_kept(scope, dir);
    for_each_name_in (history, dir) {
        /* A file that is given another name meanwhile is owed all the same. */
        if (!promise_is_firm(&history->promise, scope->has_open_files ? scope->before : NOT_YET) ||
            !history->promise.answered)
            continue;
        require(!covers(scope, &history->promise) || name_is_kept(history) ||
                    (!history->intended && !scope->has_removals),
                "P10: %s while %ju/%s is not inode %ju on the server", scope->what,
                (uintmax_t)dir->id, history->name, (uintmax_t)history->intended);
        if (history->intended && !S_ISDIR(intent_of(history->intended)->attr.mode))
            require_file_kept(scope, intent_in_tree(history->intended));
        count++;
    }
    return count;
}

#define for_each_tree_dir(each)                                                                    \
    for (struct intent * (each) = next_tree_dir(0); (each); (each) = next_tree_dir((each)->id))

static struct intent *next_tree_dir(uint64_t after)
{
    for (size_t i = after; i < model.intent_count; i++)
        if (model.intents[i]->top && S_ISDIR(model.intents[i]->attr.mode))
            return model.intents[i];
    return NULL;
}

void check_order(uid_t uid, uint64_t before, uint64_t top, bool removes, const char *what)
{
    struct scope scope = {before, uid, .has_removals = !removes && !has_late_failures(),
                          .what = text("%s by uid %d goes ahead", what, (int)uid)};

    for_each_tree_dir (dir)
        if (dir->top != top && dir->new_until == NOT_YET)
            model.ordered_changes += require_dir_kept(&scope, dir) > 0;
}

static const char *path_of(const struct history *name)
{
    const struct stored_file *dir = store_file(name->dir);

    if (dir == store.root)
        return name->name;
    if (intent_in_tree(dir->id))
        return text("%s/%s", path_of(intent_of(dir->id)->name), name->name);
    list_for_each (entry, &dir->parent->names, struct stored_name, dir_link)
        if (entry->file == dir)
            return text("%s/%s", path_of(history_of(dir->parent->id, entry->text)), name->name);
    return "";
}

static bool is_at_or_below(const char *path, const char *top)
{
    size_t length = strlen(top);

    return strncmp(path, top, length) == 0 && (!path[length] || path[length] == '/');
}

/* A failure is reported by its path, which another directory may have by now. */
static bool may_have_lost_path(const struct stored_file *dir)
{
    while (dir && intent_of(dir->id)->is_reserved)
        dir = dir->parent;
    return dir && dir->attr.nlink == 0;
}

/* briskctl must name the path, or a directory above it. */
static void require_named(const struct message *message, const struct history *name,
                          const struct promise *promise)
{
    const struct intent *file = intent_in_tree(name->intended);

    if (message->request.kind != REQUEST_SYNC || model.dirs_have_moved || !file ||
        may_have_lost_path(store_file(name->dir)) || file->links.answered > file->made ||
        file->links.running > 0 || !promise_is_firm(promise, message->began.step))
        return;

    const char *path = path_of(name);
    if (*message->name && !is_at_or_below(path, message->name))
        return;
    model.named_failures++;
    for (size_t i = 0; i < message->failure_count; i++) {
        const char *named = message->failures[i];

        /* A directory's mtime is dropped with a name in it that fails. */
        if (is_at_or_below(path, named) || (promise == &file->state && is_at_or_below(named, path)))
            return;
    }
    broken("P10: a sync does not name %s, for which the server has %s", path,
           promise == &file->state ? stored_difference(file) : "no name");
}

static bool is_told(const struct message *message, const struct promise *promise)
{
    return promise->uid == message->request.uid || message->request.uid == 0;
}

static void excuse_file(const struct message *message, struct intent *intent,
                        const struct history *name)
{
    if (!intent || !is_told(message, &intent->state) || !stored_difference(intent))
        return;
    if (!name->promise.is_disputed && name->intended == intent->id)
        require_named(message, name, &intent->state);
    intent->state.is_disputed = true;
}

/* A promise that is reported as broken is held against the mount no longer. */
static void excuse_dir(const struct message *message, struct intent *dir)
{
    excuse_file(message, dir, dir->name);
    for_each_name_in (history, dir) {
        if (is_told(message, &history->promise) && !name_is_kept(history)) {
            require_named(message, history, &history->promise);
            history->promise.is_disputed = true;
        }
        excuse_file(message, intent_in_tree(history->intended), history);
    }
}

static void check_fsync(const struct message *message)
{
    const struct intent *intent = intent_in_tree(message->dir);

    if (!intent || message->error || intent->attr.nlink == 0 || intent->links.running > 0 ||
        !promise_is_firm(&intent->state, message->began.step) || intent->writers > 1 ||
        (intent->writers == 1 && !message->is_by_writer) ||
        (may_have_failed() && intent->state.uid != message->request.uid))
        return;

    const char *difference = stored_difference(intent);
    model.synced_names++;
    require(!difference, "P10: fsync returns while the server has %s for inode %ju", difference,
            (uintmax_t)intent->id);
}

static bool may_have_moved(const struct stored_file *dir, uint64_t since)
{
    for (; dir; dir = dir->parent)
        if (intent_in_tree(dir->id) && !promise_is_firm(&intent_of(dir->id)->links, since))
            return model.dirs_have_moved;
    return false;
}

void check_sync(const struct message *message)
{
    enum core_request_kind kind = message->request.kind;

    if (kind == REQUEST_FSYNC) {
        check_fsync(message);
        return;
    }

    struct stored_file *top =
        kind == REQUEST_SYNC ? store_resolve(message->name) : store_file(message->dir);
    struct scope scope = {message->began.step,
                          message->request.uid,
                          .is_for_all = message->request.uid == 0 || !may_have_failed(),
                          .has_removals = true,
                          .has_open_files = true,
                          .what = "a sync succeeds"};
    model.last_sync = loop_now(test_loop);
    for_each_tree_dir (dir) {
        const struct stored_file *stored = store_file(dir->id);
        bool is_below = top && store_is_within(stored, top);

        if (message->error &&
            (is_below || !top || model.dirs_have_moved || may_have_lost_path(stored)))
            excuse_dir(message, dir);
        if (message->error || !is_below ||
            (top != store.root && may_have_moved(stored, scope.before)))
            continue;
        model.synced_names += require_dir_kept(&scope, dir);
        dir->was_synced |= dir->made < scope.before && dir->attr.uid == scope.uid;
    }
}

void model_all_created(void)
{
    struct scope scope = {NOT_YET, .is_for_all = true, .has_removals = true, .has_open_files = true,
                          .what = "the mount ends"};

    if (!model_has_trees())
        return;
    for_each_tree_dir (dir)
        if (core_unreported_failures(kernel.core, 0) == 0)
            require_dir_kept(&scope, dir);
}

/* A chmod that shuts others out must come before what is made below it afterwards. */
static void check_not_exposed(const struct intent *draft, uint64_t dir)
{
    for (const struct stored_file *at = store_file(dir); at; at = at->parent) {
        const struct intent *above = intent_in_tree(at->id);

        require(!above || above->mode_changed > draft->made || above->state.running > 0 ||
                    above->state.is_disputed || above->has_failed ||
                    !(at->attr.mode & ~above->attr.mode & (S_IRWXG | S_IRWXO)),
                "P10: inode %ju is made while inode %ju is still open to others",
                (uintmax_t)draft->id, (uintmax_t)at->id);
    }
}

static bool op_makes_file(const struct backend_op *op)
{
    return op->kind == OP_CREATE || op->kind == OP_MKDIR || op->kind == OP_SYMLINK;
}

static uint64_t tree_of(uint64_t file)
{
    return model_was_new(file, moment_now().step) ? intent_of(file)->top : 0;
}

void model_tree_rpc_sent(struct rpc *rpc, const struct message *behind)
{
    const struct backend_op *op = rpc->op;
    bool removes = op->kind == OP_UNLINK || op->kind == OP_RMDIR ||
                   (op->kind == OP_RENAME && is_stand_in(op->other_name));
    const struct history *history = history_of(rpc->target, op->name ? op->name : "");
    struct intent *draft = op_makes_file(op) ? intent_in_tree(history->draft) : NULL;
    const char *what = op_kind_name(op->kind);

    if (draft && draft->is_reserved && op->background) {
        draft->is_sent = true;
        rpc->draft = draft->id;
        require(op->credentials->uid == draft->attr.uid, "P8: %s is made as another user",
                op->name);
        check_not_exposed(draft, rpc->target);
        check_order(draft->attr.uid, draft->requested, draft->top, false, what);
    } else if (behind && !(op->kind == OP_LOCK && has_late_failures())) {
        /* An unlock is never refused. */
        check_order(behind->request.uid, behind->began.step, tree_of(rpc->target), removes, what);
    } else if (!behind && removes && history->is_guarded && op->background) {
        check_order(history->promise.uid, history->requested, 0, true, what);
    } else if (removes && history->early && history->early->settled == NOT_YET) {
        check_order(history->early->uid, history->early->requested, 0, true, what);
    }
    require(behind || model.successors > 0 || intent_of(rpc->target)->was_asked_for ||
                (op->kind != OP_WRITE && (op->kind != OP_SETATTR || (op->set & SET_SIZE))),
            "P10: %s of inode %ju, which nobody has asked to change", what, (uintmax_t)rpc->target);
}

void model_tree_name_changing(const struct history *history)
{
    const struct version *latest = &history->versions[history->count - 1];

    if (is_stand_in(history->name) ||
        (!history->intended && history->promise.uid != intent_of(history->dir)->attr.uid)) {
        intent_of(history->dir)->loses_mtime = true;
        intent_of(history->dir)->times &= ~SET_MTIME;
    }
    if (!store.serving || !latest->file || !latest->is_foreign || history->promise.running > 0 ||
        !model_was_new(history->dir, latest->made) || history->promise.is_disputed)
        return;
    /* P5 lets an early removal take what has replaced a file, but not what was there before it. */
    require(!history->intended && history->removed &&
                (history->removed == latest->file ||
                 (!history->is_guarded && has_had(history, history->removed))),
            "P10: %ju/%s, which another client has made, is removed or replaced",
            (uintmax_t)history->dir, history->name);
}

static uint64_t bits_below(uint64_t position)
{
    return position >= CONTENTS_MAX ? UINT64_MAX : (UINT64_C(1) << position) - 1;
}

/* A write that was answered early must leave another client's alone. */
static void check_overwrite(struct intent *intent, const struct backend_op *op)
{
    if (op->kind == OP_OPEN && op->background && intent->has_their_data && intent->writers == 0 &&
        !kernel_had_open(intent->node, NOT_YET))
        intent->intruder = op->file;
    if (op->kind == OP_CLOSE && op->file == intent->intruder)
        intent->intruder = NULL;
    if (op->kind != OP_WRITE && !(op->kind == OP_SETATTR && op->set & (SET_SIZE | SET_MTIME)))
        return;
    require(!op->file || op->file != intent->intruder || intent->state.running > 0,
            "P10: what another client has written to inode %ju is overwritten",
            (uintmax_t)intent->id);
    intent->has_their_data = false;
}

void model_tree_rpc_ran(const struct rpc *rpc)
{
    const struct backend_op *op = rpc->op;
    struct intent *intent = intent_of(rpc->target);
    uint64_t size = store_file(rpc->target)->attr.size;

    if (!op->error || op->kind == OP_CLOSE)
        check_overwrite(intent, op);
    if (op->error || rpc->runs > 1)
        return;
    if (op->kind == OP_WRITE) {
        uint64_t offset = op->flags & O_APPEND ? size - op->count : op->offset;
        uint64_t bytes = bits_below(offset + op->count) & ~bits_below(offset);

        intent->lost &= ~bytes;
        intent->unstable = op->stable ? intent->unstable & ~bytes : intent->unstable | bytes;
    }
    if (op->kind == OP_FSYNC)
        intent->unstable = 0;
    intent->unstable &= bits_below(size);
    intent->lost &= bits_below(size);
}

void model_tree_rpc_answered(const struct rpc *rpc)
{
    enum backend_op_kind kind = rpc->op->kind;

    model.last_activity = loop_now(test_loop);
    if (kind == OP_SETATTR)
        intent_of(rpc->target)->changed_on_server = moment_now().step;
    if (!rpc->op->error || error_is_about_ticket(rpc->op->error))
        return;
    if (kind == OP_MKDIR && rpc->op->resent && !rpc->timeout && !rpc->refusal) {
        const struct stored_file *found = store_child(store_file(rpc->target), rpc->op->name);

        if (rpc->draft)
            intent_of(rpc->draft)->was_in_doubt = true;
        if (rpc->draft && found && found->id != rpc->draft && S_ISDIR(found->attr.mode) &&
            found->attr.uid == rpc->op->credentials->uid)
            give_up("a re-sent MKDIR may adopt its user's empty directory");
        return;
    }
    if (rpc->draft)
        intent_of(rpc->draft)->has_failed = true;
    if (kind == OP_SETATTR || (kind >= OP_WRITE && kind <= OP_CLOSE))
        intent_of(rpc->target)->has_failed = true;
}

void model_trees_restarted(void)
{
    for (size_t i = 0; i < model.intent_count; i++) {
        model.intents[i]->lost |= model.intents[i]->unstable;
        model.intents[i]->unstable = 0;
    }
}

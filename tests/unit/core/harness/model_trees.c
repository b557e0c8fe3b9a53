/*
 * Follows the requests that change new trees, and says which file a provisional inode number is. A
 * file that is answered early gets an id in the store at once, and the server later makes it there.
 */
#include "model_trees.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define TREE_IDLE_MAX (3 * SECOND + 500 * MILLISECOND)

struct intent *intent_of(uint64_t file)
{
    while (model.intent_count < store_file(file)->id) {
        struct intent *intent = xzalloc(sizeof(*intent));

        model.intents = xreallocarray(model.intents, model.intent_count + 1, sizeof(void *));
        model.intents[model.intent_count++] = intent;
        intent->id = model.intent_count;
    }
    return model.intents[file - 1];
}

struct intent *intent_in_tree(uint64_t file)
{
    return file && model_has_trees() && intent_of(file)->top ? intent_of(file) : NULL;
}

void model_trees_stop(void)
{
    for (size_t i = 0; i < model.intent_count; i++)
        free(model.intents[i]);
    free(model.intents);
}

bool model_was_new(uint64_t file, uint64_t since)
{
    const struct intent *intent = intent_in_tree(file);

    return intent && intent->new_until > since;
}

bool model_follows_bytes(uint64_t file, uint64_t since)
{
    return model.enabled && !model_was_new(file, since) &&
           !(model_has_trees() && intent_of(file)->was_appended_to);
}

bool model_was_draft(uint64_t file)
{
    return intent_in_tree(file) && intent_of(file)->provisional;
}

bool promise_is_firm(const struct promise *promise, uint64_t since)
{
    return !promise->is_disputed && promise->running == 0 && promise->answered < since;
}

bool has_late_failures(void)
{
    return core_stats(kernel.core)->late_failures > 0;
}

bool may_have_failed(void)
{
    return server.faults > 0 || model.trees_are_shared || has_late_failures();
}

static bool changes_name(enum core_request_kind kind)
{
    return kind >= REQUEST_CREATE && kind <= REQUEST_RENAME;
}

static bool makes_file(enum core_request_kind kind)
{
    return kind >= REQUEST_CREATE && kind <= REQUEST_SYMLINK;
}

static bool changes_file(const struct core_request *request)
{
    return request->kind == REQUEST_SETATTR || request->kind == REQUEST_WRITE ||
           request->kind == REQUEST_ALLOCATE || request->kind == REQUEST_COPY ||
           (request->kind == REQUEST_OPEN && (request->flags & O_TRUNC));
}

bool is_change(const struct message *message)
{
    return changes_name(message->request.kind) || changes_file(&message->request);
}

static uint64_t file_numbered(uint64_t number)
{
    for (size_t i = 0; i < model.intent_count; i++)
        if (model.intents[i]->provisional == number)
            return i + 1;
    return 0;
}

static uint64_t reserve(const struct message *message, uint64_t number)
{
    const struct intent *dir = intent_in_tree(message->dir);

    require(makes_file(message->request.kind), "inode number %jx comes from nowhere",
            (uintmax_t)number);
    require(message->request.kind != REQUEST_MKNOD, "P10: mknod is answered early");
    require(model_was_new(message->dir, message->began.step) &&
                (dir->attr.uid == message->request.uid || dir->state.is_disputed),
            "P10: %s is made early outside a new tree of its user's", message->name);

    struct intent *intent = intent_of(store_reserve(store_file(message->dir))->id);
    intent->provisional = number;
    intent->is_reserved = true;
    model.early_creations++;
    return intent->id;
}

static bool may_get_new_number(const struct intent *intent, const struct message *message,
                               const struct core_found *found)
{
    bool was_linked = intent->links.answered > intent->made || intent->links.is_disputed;

    /* A listing without handles does not say that two names are one file's. */
    if (was_linked && message->request.kind == REQUEST_READDIR && !found->node)
        return true;
    /* A name that has failed is like one that another client has taken, which ends its node. */
    return intent->has_failed || intent->state.is_disputed ||
           ((was_linked || intent->was_in_doubt) && has_late_failures());
}

void model_file_shown(const struct message *message, struct core_found *found)
{
    uint64_t number = found->attr.inode;

    if (!model_has_trees() || number == 0) {
        if (number && file_numbered(number))
            found->attr.inode = file_numbered(number);
        return;
    }
    if (is_provisional(number)) {
        uint64_t file = file_numbered(number);

        found->attr.inode = file ? file : reserve(message, number);
        trace("    inode number %jx is %ju", (uintmax_t)number, (uintmax_t)found->attr.inode);
    }

    struct intent *intent = intent_of(found->attr.inode);
    bool is_held = kernel_holds(intent->node, intent->id);

    require(number == intent->shown || !is_held || may_get_new_number(intent, message, found),
            "P10: the cached inode %ju was number %jx, and is now %jx", (uintmax_t)intent->id,
            (uintmax_t)intent->shown, (uintmax_t)number);
    if (found->node) {
        intent->shown = number;
        intent->node = found->node;
    }
    /* A top that was evicted as soon as it had been sent is learned anew, even from a slow reply.
     */
    if (!is_held && intent->top == intent->id && intent->changed_on_server > message->began.step)
        return;
    /* With a name, attributes that may not be cached only tell the kernel to ask. */
    if (found->attr_lifetime > 0 || message->request.kind == REQUEST_GETATTR ||
        message->request.kind == REQUEST_SETATTR)
        check_attr_shown(&found->attr, message->began.step);
}

struct stored_file *model_file_reserved(const struct rpc *rpc, uint32_t mode)
{
    struct intent *intent = rpc->draft ? intent_of(rpc->draft) : NULL;

    if (!intent || !intent->is_reserved || ((intent->attr.mode ^ mode) & S_IFMT))
        return NULL;
    intent->is_reserved = false;
    return store_file(intent->id);
}

void give_up(const char *why)
{
    trace("the model is off from here on: %s", why);
    model.enabled = false;
    model.given_up++;
}

/* A draft may be made under a name that no request has shown. */
void model_stand_in_made(struct rpc *rpc)
{
    unsigned count = 0;

    for (size_t i = 0; i < model.intent_count; i++) {
        const struct intent *intent = model.intents[i];
        const struct intent *dir = intent_in_tree(intent->hidden_in);

        if (!dir || !intent->is_reserved || intent->is_sent ||
            intent->attr.uid != rpc->op->credentials->uid)
            continue;
        if (dir->id == rpc->target || (dir->attr.nlink == 0 || dir->links.running > 0)) {
            rpc->draft = intent->id;
            count++;
        }
    }
    if (count == 1) {
        intent_of(rpc->draft)->is_sent = true;
        return;
    }
    rpc->draft = 0;
    give_up("it cannot tell whose stand-in this is");
}

static void note_hiding(const struct message *message, bool has_ended)
{
    struct intent *victim = intent_in_tree(message->victim);
    uint64_t dir = message->request.kind == REQUEST_RENAME ? message->other : message->dir;

    if (!victim || !victim->is_reserved || !S_ISREG(victim->attr.mode))
        return;
    if (!has_ended)
        victim->hidden_in = victim->hidden_in ? victim->hidden_in : dir;
    else if (kernel_had_open(victim->node, message->began.step))
        intent_of(dir)->loses_mtime = true;
    else
        victim->hidden_in = 0;
}

void model_file_touched(uint64_t file, bool contents)
{
    if (!model_has_trees() || store.serving)
        return;
    intent_of(file)->state.is_disputed = intent_of(file)->links.is_disputed = true;
    intent_of(file)->has_their_data |= contents;
    model.trees_are_shared |= intent_of(file)->top != 0;
}

static void hand_back(struct intent *intent)
{
    struct moment now = moment_now();

    intent->new_until = now.step;
    model.trees_ended += intent->top == intent->id;
    for_each_name_in (history, intent) {
        /* Another client's changes could not be seen until now. */
        for (size_t i = 1; i < history->count; i++)
            if (history->versions[i].is_foreign)
                history->versions[i].finished = now;
        if (history->taken_at.step)
            history->taken_at = now;
        else if (!history->promise.is_disputed && !has_late_failures())
            history->versions[history->count - 1].acknowledged = now.step;
    }
}

/* The model cannot tell when a tree ends, so it waits for a moment at which that is certain. */
static void end_old_trees(void)
{
    const struct core_stats *stats = core_stats(kernel.core);

    if (server.in_flight > 0 || stats->pending_creations > 0 || stats->backlog > 0 ||
        !list_is_empty(&kernel.messages) || loop_now(test_loop) == model.last_sync)
        return;

    bool is_idle = loop_now(test_loop) > model.last_activity + TREE_IDLE_MAX;
    for (size_t i = 0; i < model.intent_count; i++) {
        struct intent *intent = model.intents[i];

        intent->hidden_in = 0;
        if (intent->new_until == NOT_YET && intent->writers == 0 && (is_idle || intent->was_synced))
            hand_back(intent);
    }
}

static struct history *name_in_tree(uint64_t dir, const char *name)
{
    return intent_in_tree(dir) ? history_of(dir, name) : NULL;
}

static void expect(struct message *message, struct promise *promise)
{
    promise->running++;
    message->promises[message->promise_count++] = promise;
}

static void expect_links(struct message *message, uint64_t file)
{
    if (intent_in_tree(file))
        expect(message, &intent_of(file)->links);
}

static void expect_name(struct message *message, uint64_t dir, const char *name)
{
    struct history *history = name_in_tree(dir, name);

    if (!history)
        return;
    expect(message, &history->promise);
    intent_of(dir)->times &= ~SET_MTIME;
}

static void count_standing(void *context, const struct core_late_failure *failure)
{
    struct message *message = context;

    message->follows_failure |=
        failure->uid == message->request.uid && !failure->reported && failure->action[0] == 'c';
}

static bool follows_failure(struct message *message)
{
    message->follows_failure = false;
    core_each_late_failure(kernel.core, message->request.uid, count_standing, message);
    return message->follows_failure;
}

void model_tree_request_sent(struct message *message)
{
    const struct core_request *request = &message->request;

    end_old_trees();
    message->faults_before = server.faults;
    if (is_change(message))
        follows_failure(message);
    if (changes_name(request->kind)) {
        expect_name(message, message->dir, message->name);
        expect_links(message, request->kind == REQUEST_LINK ? message->other : message->moved);
        expect_links(message, message->victim);
        note_hiding(message, false);
    }
    if (request->kind == REQUEST_RENAME)
        expect_name(message, message->other, message->other_name);
    if (!changes_file(request))
        return;

    struct intent *intent = intent_of(message->dir);
    intent->was_asked_for = true;
    intent->was_appended_to |=
        request->kind == REQUEST_WRITE &&
        ((request->flags & O_APPEND) || request->offset + request->size >= CONTENTS_MAX);
    /* An open truncates without the inode's lock, so the order of the two is not known. */
    intent->state.is_disputed |= intent->state.running > 0;
    expect(message, &intent->state);
}

static void set_mode(struct intent *intent, uint32_t mode)
{
    uint32_t needed = S_ISDIR(mode) ? S_IRWXU : S_IRUSR | S_IWUSR;

    intent->attr.mode = mode;
    intent->mode_changed = moment_now().step;
    intent->was_guarded |= (mode & needed) != needed;
}

static void set_size(struct intent *intent, uint64_t size)
{
    if (size < CONTENTS_MAX)
        memset(intent->contents + size, 0, CONTENTS_MAX - size);
    intent->attr.size = size;
    intent->times &= ~SET_MTIME;
}

static void apply_setattr(struct intent *intent, unsigned set, const struct backend_attr *attr)
{
    if (set & SET_MODE)
        set_mode(intent, (intent->attr.mode & S_IFMT) | (attr->mode & ALLPERMS));
    if (set & SET_UID) {
        intent->was_guarded |= attr->uid != intent->attr.uid;
        intent->attr.uid = attr->uid;
    }
    if (set & SET_GID)
        intent->attr.gid = attr->gid;
    if (set & SET_SIZE)
        set_size(intent, attr->size);
    if (set & SET_ATIME)
        intent->attr.atime = attr->atime;
    if (set & SET_MTIME)
        intent->attr.mtime = attr->mtime;
    intent->times |= set & (intent->loses_mtime ? SET_ATIME : SET_ATIME | SET_MTIME);
    intent->times &=
        ~((set & SET_ATIME_NOW ? SET_ATIME : 0) | (set & SET_MTIME_NOW ? SET_MTIME : 0));
}

static void apply_write(struct intent *intent, const struct core_request *request)
{
    uint64_t offset = request->flags & O_APPEND ? intent->attr.size : request->offset;

    set_size(intent, max_u64(intent->attr.size, offset + request->size));
    if (offset < CONTENTS_MAX)
        memcpy(intent->contents + offset, request->source,
               min_u64(request->size, CONTENTS_MAX - 1 - offset));
}

static void bind_name(const struct message *message, uint64_t dir, const char *name, uint64_t file)
{
    struct history *history = name_in_tree(dir, name);

    if (intent_in_tree(file))
        intent_of(file)->name = history_of(dir, name);
    if (!history)
        return;
    history->removed = file ? 0 : message->victim;
    history->intended = file;
    history->is_guarded =
        message->request.kind == REQUEST_UNLINK && history->replied < message->began.step &&
        model.config.deletes == DELETE_PIPELINED && message->leader->removals_in_a_row == 1;
    history->requested = message->began.step;
    if (file && intent_of(file)->is_reserved)
        history->draft = file;
}

static void describe_new_file(struct intent *intent, const struct message *message)
{
    static const uint32_t types[REQUEST_KIND_COUNT] = {
        [REQUEST_CREATE] = S_IFREG, [REQUEST_MKDIR] = S_IFDIR, [REQUEST_SYMLINK] = S_IFLNK | 0777};
    const struct core_request *request = &message->request;
    bool is_top = request->kind == REQUEST_MKDIR && !intent->provisional;

    intent->top = is_top ? intent->id : intent_of(message->dir)->top;
    intent->made = intent->state.answered = intent->links.answered = moment_now().step;
    intent->names = history_of(intent->id, "");
    intent->requested = message->began.step;
    intent->new_until = is_top || intent->provisional ? NOT_YET : 0;
    intent->state.uid = intent->attr.uid = request->uid;
    intent->attr.gid = message->leader->gid;
    intent->attr.nlink = 1;
    set_mode(intent, types[request->kind] | request->mode);
    /* What a default ACL says is not modelled. */
    intent->state.is_disputed |= store_file(intent->top ? intent->top : 1)->default_acl_mode != 0;
    if (request->kind == REQUEST_SYMLINK)
        intent->attr.size = stpcpy(intent->contents, request->text) - intent->contents;
}

static void apply_creation(const struct message *message)
{
    struct intent *intent = intent_of(message->request.found.attr.inode);

    /* A create may have opened the file that was in its way. */
    if (intent->made)
        intent->state.is_disputed = true;
    else
        describe_new_file(intent, message);
    intent->was_asked_for = true;
    bind_name(message, message->dir, message->name, intent->id);
}

static void apply_name_change(const struct message *message)
{
    enum core_request_kind kind = message->request.kind;

    if (message->victim)
        intent_of(message->victim)->attr.nlink--;
    /* Its stand-ins move up. */
    if (message->victim && intent_of(message->victim)->loses_mtime)
        intent_of(kind == REQUEST_RENAME ? message->other : message->dir)->loses_mtime = true;
    if (makes_file(kind)) {
        apply_creation(message);
    } else if (kind == REQUEST_LINK) {
        intent_of(message->other)->attr.nlink++;
        bind_name(message, message->dir, message->name, message->other);
    } else {
        bind_name(message, message->dir, message->name, 0);
    }
    if (kind != REQUEST_RENAME)
        return;
    bind_name(message, message->other, message->other_name, message->moved);
    /* The server moves what has the name by now. */
    const struct history *source = history_of(message->dir, message->name);
    if (source->taken_at.step || source->promise.is_disputed)
        history_of(message->other, message->other_name)->promise.is_disputed = true;
}

static void apply(const struct message *message)
{
    const struct core_request *request = &message->request;

    /* What has failed of the file is not this user's to hear. */
    if (changes_file(request) && intent_of(message->dir)->state.uid != request->uid &&
        has_late_failures())
        intent_of(message->dir)->state.is_disputed = true;
    if (changes_name(request->kind))
        apply_name_change(message);
    else if (request->kind == REQUEST_SETATTR)
        apply_setattr(intent_of(message->dir), request->set, &request->new_attr);
    else if (request->kind == REQUEST_WRITE)
        apply_write(intent_of(message->dir), request);
    else if (request->kind == REQUEST_OPEN)
        set_size(intent_of(message->dir), 0);
    else
        intent_of(message->dir)->state.is_disputed = true;
}

static bool may_have_acted(const struct message *message)
{
    if (message->abandoned || server.faults > message->faults_before)
        return true;
    if (!changes_name(message->request.kind))
        return false;

    /* The second copy of a call whose reply was lost may fail, though the first has worked. */
    const struct history *history = history_of(message->dir, message->name);
    return history->versions[history->ran_version].made > message->began.step;
}

static void follow_descriptor(const struct message *message)
{
    const struct core_request *request = &message->request;
    bool opens = request->kind == REQUEST_OPEN || request->kind == REQUEST_CREATE;

    if (opens && !message->error && (request->flags & O_ACCMODE) != O_RDONLY)
        intent_of(request->kind == REQUEST_OPEN ? message->dir : request->found.attr.inode)
            ->writers++;
    if (opens || !request->file)
        return;

    struct intent *intent = intent_of(message->dir);
    /* A write's error may come from any later call, and is then reported. */
    intent->state.is_disputed |= message->error && (intent->has_failed || message->abandoned ||
                                                    error_is_about_ticket(message->error));
    if ((request->kind == REQUEST_FLUSH || request->kind == REQUEST_RELEASE) &&
        message->is_by_writer) {
        intent->state.is_disputed |= request->kind == REQUEST_RELEASE;
        intent->writers--;
        intent->state.answered = moment_now().step;
    }
}

void model_tree_request_ended(struct message *message)
{
    enum core_request_kind kind = message->request.kind;
    bool succeeds = !message->error;

    for (unsigned i = 0; i < message->promise_count; i++) {
        message->promises[i]->running--;
        message->promises[i]->is_disputed |= !succeeds && may_have_acted(message);
    }
    note_hiding(message, true);
    check_answer(message);
    if (message->follows_failure && follows_failure(message)) {
        require(!succeeds, "P10: %s succeeds while its user's failure is unreported",
                request_kind_name(kind));
        model.refused_changes++;
    }
    if (succeeds && is_change(message))
        apply(message);
    for (unsigned i = 0; succeeds && i < message->promise_count; i++) {
        message->promises[i]->answered = moment_now().step;
        message->promises[i]->uid = message->request.uid;
    }
    follow_descriptor(message);
    if (is_change(message) || message->request.file)
        model.last_activity = loop_now(test_loop);
    if (!message->abandoned &&
        (kind == REQUEST_FSYNCDIR || kind == REQUEST_SYNC || kind == REQUEST_FSYNC))
        check_sync(message);
    /* The write buffer sends it when it likes, so the answer itself must wait. */
    if (kind == REQUEST_WRITE && succeeds && !model_was_new(message->dir, message->began.step))
        check_order(message->request.uid, message->began.step, 0, false, "a write");
}

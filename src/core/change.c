/* The steps that all changes to a directory share, and the requests that add a name. */
#include "change.h"

#include "access.h"
#include "backlog.h"
#include "file.h"
#include "listing.h"
#include "stand_in.h"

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

static struct node *second_dir(const struct request *request)
{
    return request->kind == REQUEST_RENAME ? request->other : request->node;
}

static int wait_for_fetch(struct request *request, struct node *node)
{
    return node->dir && listing_is_fragile(node->dir->listing)
               ? request_park(request, &node->dir->waiters)
               : 0;
}

int change_check(struct request *request)
{
    struct core *core = request->state.core;
    int result = check_name(core, request->name);

    if (request->state.holds_dirs)
        return 0;
    if (result == 0)
        result = check_name(core, request->other_name);
    if (result != 0 || core->config.read_only)
        return result ? result : -EROFS;
    if ((request->node->flags | second_dir(request)->flags) & NODE_GONE)
        return -ENOENT;

    if ((result = wait_for_fetch(request, request->node)) ||
        (result = wait_for_fetch(request, second_dir(request))))
        return result;
    result = access_check_dir(request, request->node);
    if (result == 0 && request->kind == REQUEST_RENAME)
        result = access_check_dir(request, request->other);
    if (result == 0 && request->kind == REQUEST_LINK)
        result = access_check_above(request, request->other);
    return result;
}

/* The kernel does this too, but lets go when a caller is killed while its change is in flight. */
int change_lock(struct request *request)
{
    struct dir *first = dir_of(request->state.core, request->node);
    struct dir *second = dir_of(request->state.core, second_dir(request));

    if (request->state.holds_dirs)
        return 0;
    if (first->locked || second->locked)
        return request_park(request, first->locked ? &first->waiters : &second->waiters);
    first->locked = second->locked = request->state.holds_dirs = true;
    return 0;
}

static void unlock(struct core *core, struct dir *dir)
{
    dir->locked = false;
    requests_wake(core, &dir->waiters);
}

void change_release(struct request *request)
{
    struct request_state *state = &request->state;

    if (state->holds_dirs) {
        unlock(state->core, request->node->dir);
        unlock(state->core, second_dir(request)->dir);
    }
    if (state->claims_subject && --state->subject->removals == 0)
        requests_wake(state->core, backlog_waiters(state->core));
    state->holds_dirs = state->claims_subject = false;
}

int change_wait_for_name(struct request *request, struct dir *dir, const char *name)
{
    if (dir->removals > 0 && (request->state.core->backend->ignores_case ||
                              entry_is(dir_find(dir, name), ENTRY_REMOVING)))
        return request_park(request, &dir->waiters);
    return 0;
}

int change_claim(struct request *request, struct dir *dir, const char *name)
{
    struct request_state *state = &request->state;

    if (!state->subject) {
        const struct entry *entry = dir_find(dir, name);
        const struct node *known = entry_node(entry);
        /* Making a stand-in would hide whatever has the name now, even a directory. */
        bool must_ask = known ? stand_in_needed(state->core, known) && entry->tick < state->began
                              : !entry_is(entry, ENTRY_ABSENT);

        if (must_ask && !state->looked_up) {
            struct call *call = request_new_call(request, OP_LOOKUP, dir->node, name);
            state->looked_up = true;
            call->done = call_learn_name;
            return request_send_aside(request, call);
        }
        request_set_subject(request, entry_node(entry));
    }

    struct node *node = state->subject;
    if (!node || node_is_dir(node))
        return 0;
    node->removals += !state->claims_subject;
    state->claims_subject = true;
    /* A close may still be writing, and on a kernel NFS source it would leave a stand-in. */
    return node->use && node->use->closing > 0 ? request_park(request, &node->use->waiters) : 0;
}

int change_empty_dir(struct request *request, struct node *victim, struct node *parent)
{
    struct dir *dir = dir_of(request->state.core, victim);

    if (dir->removals > 0 || dir->orphans_being_reaped > 0)
        return request_park(request, &dir->waiters);
    return stand_ins_move_out(request, victim, parent);
}

static void name_made(struct call *call)
{
    struct core *core = call->core;
    struct request *request = call->request;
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
    request_set_subject(request, node);
    dir_name_added(core, dir, call->name, node, true);
    if (op->kind == OP_MKDIR && node_is_dir(node) && !node->dir)
        dir_of(core, node)->complete_at = core_tick(core);
    if (op->kind == OP_CREATE)
        request->state.file = open_file_new(core, node, op->file, op->credentials, request->flags);
    node_unref(core, node);
}

static int answer_with_subject(struct request *request)
{
    struct core *core = request->state.core;
    struct dir *dir = request->node->dir;
    const struct entry *entry = dir_find(dir, request->name);

    return request_found(request, request->state.subject,
                         entry ? dir_name_lifetime(core, dir, entry, core_tick(core)) : 0);
}

static int make(struct request *request, enum op_kind kind)
{
    const struct op *op = request_result(request, kind);
    int result;

    if (op)
        return op->error != 0 ? op->error : answer_with_subject(request);
    if ((result = change_check(request)) || (result = backlog_wait_for_user(request)) ||
        (result = change_lock(request)) ||
        (result = change_wait_for_name(request, request->node->dir, request->name)))
        return result;
    if (kind == OP_LINK && request->other->removals > 0)
        return request_park(request, backlog_waiters(request->state.core));

    struct call *call = request_new_call(request, kind, request->node, request->name);
    if (kind == OP_LINK)
        call_set_other(call, request->other, NULL);
    call->op.mode = request->mode;
    call->op.umasked_bits = request->umasked_bits;
    call->op.rdev = request->rdev;
    call->op.text = request->text;
    call->op.flags = request->flags;
    call->done = name_made;
    return request_send(request, call);
}

int step_make(struct request *request)
{
    static const enum op_kind op_kinds[REQUEST_KIND_COUNT] = {
        [REQUEST_MKDIR] = OP_MKDIR,
        [REQUEST_MKNOD] = OP_MKNOD,
        [REQUEST_SYMLINK] = OP_SYMLINK,
        [REQUEST_LINK] = OP_LINK,
    };

    return make(request, op_kinds[request->kind]);
}

/* Gives -ENOENT if the name has gone again. */
static int open_existing(struct request *request)
{
    const struct op *op = request_result(request, OP_LOOKUP);

    if (op) {
        struct node *node = entry_node(dir_find(request->node->dir, request->name));

        if (op->error != 0 || !node)
            return op->error ? op->error : -ENOENT;
        if (!S_ISREG(node->attr.mode))
            return -ESTALE;
        request_set_subject(request, node);
        request_drop_call(request);
    }
    int result = open_subject(request);
    if (result != 0)
        return result == -ESTALE ? -ENOENT : result;
    result = open_truncate(request);
    return result != 0 ? result : answer_with_subject(request);
}

int step_create(struct request *request)
{
    struct request_state *state = &request->state;

    if (state->phase == 1) {
        int result = open_existing(request);
        if (result != -ENOENT || state->file)
            return result;
        request_drop_call(request);
        request_set_subject(request, NULL);
        state->phase = 0;
    }

    int result = make(request, OP_CREATE);
    if (result != -EEXIST || (request->flags & O_EXCL))
        return result;
    /* It is the kernel's job to follow a link and check an open, but it tries again only once. */
    if (!stale_retry_of(request) || ++state->attempts > CREATE_ATTEMPTS)
        return -ESTALE;
    change_release(request);
    state->phase = 1;

    struct call *call = request_new_call(request, OP_LOOKUP, request->node, request->name);
    call->done = call_learn_name;
    return request_send(request, call);
}

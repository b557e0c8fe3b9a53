/*
 * OPEN. The kernel names a file by its node, which it may have cached under a name that another
 * client has since given to a new file. ESTALE makes it look the name up again, but only once. If
 * the file is replaced even then, the newest is opened as the old node's successor, and answers
 * for it until it is closed.
 */
#include "access.h"
#include "backlog.h"
#include "file.h"

#include <fcntl.h>

#define SUCCESSOR_ATTEMPTS 64

static void name_checked(struct call *call)
{
    if (call->op.error == -ESTALE)
        call->op.error = -ENOENT;
    call_learn_name(call);
}

void open_start_name_check(struct request *request, struct node *node)
{
    struct core *core = request->state.core;

    if (node == core->root || !core->config.close_to_open)
        return;
    /* A second try has had a file's name from the backend, but a directory's from the cache. */
    if (stale_is_second_try(request, node) &&
        (!node_is_dir(node) || stale_retry_of(request)->kind == request->kind))
        return;
    request->state.looked_up = true;
    /* A backend that goes by paths checks the name as it opens. */
    if (!node->entry || core->backend->needs_paths)
        return;
    struct call *call = request_new_call(request, OP_LOOKUP, node->parent, node->entry->name);
    call->done = name_checked;
    request_send_aside(request, call);
}

int open_finish_name_check(struct request *request, struct node *node)
{
    return request->state.looked_up && (!node->entry || stale_may_use_dead_name(request)) ? -ESTALE
                                                                                          : 0;
}

static void opened(struct call *call)
{
    if (call->op.error == 0)
        call->request->state.file = open_file_new(call->core, call->target, call->op.file,
                                                  call->op.credentials, call->op.flags);
}

static int send_open(struct request *request, struct node *node)
{
    struct request_state *state = &request->state;

    if (node->removals > 0)
        return request_park(request, backlog_waiters(state->core));
    if (file_wait_for_truncations(request, node) == WAIT)
        return WAIT;
    if ((node->flags & NODE_GONE) && (!file_of(node) || node->use->successor))
        return -ESTALE;
    node_use(node)->opening += !state->opens_subject;
    state->opens_subject = true;

    struct call *call = request_new_call(request, OP_OPEN, node, NULL);
    call_locate_target(call);
    if (state->core->backend->needs_paths && !call->name)
        call_set_file(call, file_of(node));
    call->op.flags = request->flags & ~(O_TRUNC | O_CREAT | O_EXCL);
    call->done = opened;
    request_send(request, call);
    if (node == request->node)
        open_start_name_check(request, node);
    return WAIT;
}

int open_truncate(struct request *request)
{
    const struct op *op = request_result(request, OP_SETATTR);

    if (op || !(request->flags & O_TRUNC))
        return op ? op->error : 0;
    if (backlog_wait_for_user(request) == WAIT ||
        file_wait_for_truncations(request, request->state.subject) == WAIT)
        return WAIT;
    struct call *call = file_new_call(request, OP_SETATTR);
    call->op.set = SET_SIZE | SET_MTIME_NOW;
    if ((request->flags & O_ACCMODE) != O_RDONLY)
        call->op.set |= SET_THROUGH_FILE;
    return request_send(request, call);
}

int open_subject(struct request *request)
{
    struct node *node = request->state.subject;
    const struct op *op = request_result(request, OP_OPEN);

    if (!op && !request->state.file)
        return send_open(request, node);
    if (op && node == request->node && open_finish_name_check(request, node) != 0)
        return -ESTALE;
    return op ? op->error : 0;
}

/* Looks for the file that has the name now. */
static int find_successor(struct request *request)
{
    const struct stale_retry *retry = stale_retry_of(request);

    if (!stale_is_second_try(request, request->node) || !retry->dir || request->state.file ||
        ++request->state.attempts > SUCCESSOR_ATTEMPTS)
        return -ESTALE;
    request_set_subject(request, NULL);

    struct call *call = request_new_call(request, OP_LOOKUP, retry->dir, retry->name);
    call->done = call_learn_name;
    return request_send(request, call);
}

static int take_successor(struct request *request)
{
    const struct call *call = request->state.call;
    struct node *node = entry_node(dir_find(call->target->dir, call->name));

    if (call->op.error != 0 || !node)
        return call->op.error ? call->op.error : -ENOENT;
    if (!S_ISREG(node->attr.mode))
        return -ESTALE;
    request_set_subject(request, node);
    request_drop_call(request);
    return 0;
}

/* The two would share the old node's cached pages, so it must be in no other use. */
static int succeed(struct core *core, struct node *old, struct open_file *file)
{
    if (old->entry || (old->use && (file_of(old) || old->use->successor)))
        return -ESTALE;
    old->flags |= NODE_GONE;
    node_use(old)->successor = file->node;
    file->predecessor = node_ref(old);
    core->host->expire_attr(core->host, old);
    return 0;
}

/* Close-to-open: unless the file is provably unchanged, the kernel drops what it has cached. */
static void settle_cache(struct request *request)
{
    struct core *core = request->state.core;
    struct node *node = request->node;

    request->keep_pages =
        (node->flags & (NODE_PAGES_CURRENT | NODE_ATTR_EXPIRED)) == NODE_PAGES_CURRENT;
    if (request->keep_pages)
        return;
    core->host->expire_attr(core->host, node);
    if (!(node->flags & NODE_ATTR_EXPIRED) &&
        node_was_still(core, &node->attr, request->state.began))
        node->use->page_dropper = request->state.file;
}

int step_open(struct request *request)
{
    struct request_state *state = &request->state;
    int result = 0;

    if (state->phase == 0) {
        if (state->core->config.read_only &&
            ((request->flags & O_ACCMODE) != O_RDONLY || (request->flags & O_TRUNC)))
            return -EROFS;
        if ((result = access_check_above(request, request->node)))
            return result;
        request_set_subject(request, request->node);
        state->phase = 1;
    }
    if (!state->subject && (result = take_successor(request)))
        return result;

    result = open_subject(request);
    if (result != 0)
        return result == -ESTALE ? find_successor(request) : result;
    if (state->subject != request->node && !state->file->predecessor &&
        (result = succeed(state->core, request->node, state->file)))
        return result;
    /* Last, so that an open which fails has not emptied the file. */
    if ((result = open_truncate(request)))
        return result;
    if (state->subject == request->node)
        settle_cache(request);
    return 0;
}

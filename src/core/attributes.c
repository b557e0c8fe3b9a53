/* Requests about one node that need no open file: attributes, link text, statfs and xattrs. */
#include "access.h"
#include "backlog.h"
#include "file.h"
#include "pass.h"
#include "stat_run.h"

static struct node *node_of(const struct request *request)
{
    struct node *node = request->node;

    return !node_is_dir(node) && node->use && node->use->successor ? node->use->successor : node;
}

/* An open file reaches the node even when no name does. */
static struct call *new_call(struct request *request, enum op_kind kind, const char *name)
{
    struct call *call = request_new_call(request, kind, node_of(request), name);

    call_set_file(call, request->state.file ? request->state.file : file_of(call->target));
    return call;
}

static int answer(struct request *request, struct node *node, uint64_t lifetime)
{
    struct core *core = request->state.core;

    node_describe(core, node, core_tick(core), &request->found);
    request->found.attr_lifetime = node == request->node ? lifetime : 0;
    return 0;
}

static uint64_t lifetime_for_caller(struct request *request, struct node *node, uint64_t now)
{
    struct core *core = request->state.core;
    uint64_t lifetime = node_attr_lifetime(core, node, now);

    if (lifetime > 0 || !node->entry || list_is_empty(&node->parent->dir->open_dirs))
        return lifetime;
    return pass_attr_lifetime(core, node,
                              pass_began_or(node->parent->dir, process_of(request), now), now);
}

/* Also finishes a SETATTR. */
int step_getattr(struct request *request)
{
    struct core *core = request->state.core;
    struct node *node = node_of(request);
    const struct op *op = request_result(request, OP_GETATTR);
    uint64_t now = core_tick(core), lifetime = lifetime_for_caller(request, node, now);
    bool is_expired = node->flags & NODE_ATTR_EXPIRED;

    if (op && op->error != 0)
        return op->error;
    /* Only where the kernel can try again: it cannot for a descriptor or a working directory. */
    if (request->kind == REQUEST_GETATTR && node == request->node && !node_is_dir(node) &&
        !node_is_open(node) && stale_may_use_dead_name(request))
        return -ESTALE;
    if (node->removals > 0)
        return request_park(request, backlog_waiters(core));
    if ((node->flags & NODE_GONE) && !file_of(node))
        return answer(request, node, 0);
    if (lifetime > 0 || (!is_expired && node->attr_tick >= request->state.began)) {
        *(request->state.waited ? &core->stats.cache_misses : &core->stats.cache_hits) += 1;
        return answer(request, node, lifetime);
    }
    /* Changes keep overtaking the reply. It is new enough for a request that came before them. */
    if (op) {
        if (op->attr.mode == 0)
            return -EIO;
        uint64_t size = max_u64(op->attr.size, node->attr.size);
        node->attr = op->attr;
        node->attr.size = size;
        return answer(request, node, 0);
    }

    if (node->entry && !is_expired && !node_is_open(node) &&
        stat_run_miss(request, node->parent->dir, node->entry) == WAIT)
        return WAIT;
    /* The next request will want the caller's rights there, and that call brings attributes. */
    if (node_is_dir(node) && !request->state.looked_up) {
        unsigned rights;
        if (access_get(request, dir_of(core, node), request->state.began, &rights) == WAIT)
            return WAIT;
        request->state.looked_up = true;
    }
    return request_send(request, new_call(request, OP_GETATTR, NULL));
}

/* What must hold before a node is changed. */
static int may_change(struct request *request)
{
    if (request->state.core->config.read_only)
        return -EROFS;
    int result = request->state.file ? 0 : access_check_above(request, node_of(request));
    if (result == 0)
        result = file_wait_for_truncations(request, node_of(request));
    return result != 0 ? result : backlog_wait_for_user(request);
}

static void rights_may_have_changed(struct call *call)
{
    if (node_is_dir(call->target) && call->target->dir)
        call->target->dir->rights_doubted_at = core_tick(call->core);
}

int step_setattr(struct request *request)
{
    const struct op *op = request_result(request, OP_SETATTR);

    if (op && op->error != 0)
        return op->error;
    if (request->state.phase > 0 || request->set == 0)
        return step_getattr(request);
    int result = may_change(request);
    if (result != 0)
        return result;

    struct call *call = new_call(request, OP_SETATTR, NULL);
    struct open_file *file = request->state.file;
    call->op.set = request->set;
    call->op.new_attr = request->new_attr;
    if (file && (request->set & SET_SIZE)) {
        call->op.set |= SET_THROUGH_FILE;
        credentials_unref(call->op.credentials);
        call->op.credentials = credentials_ref(file->credentials);
    }
    if (request->set & (SET_MODE | SET_UID | SET_GID))
        call->done = rights_may_have_changed;
    request->state.phase = 1;
    return request_send(request, call);
}

/* Hands the reply's data to the request. */
static int take_data(struct request *request, struct op *op)
{
    request->data = op->data;
    request->count = op->count;
    op->data = NULL;
    return op->error;
}

int step_readlink(struct request *request)
{
    struct op *op = request_result(request, OP_READLINK);

    if (op && op->error == 0) {
        op->data = xreallocarray(op->data, op->count + 1, 1);
        ((char *)op->data)[op->count] = '\0';
    }
    if (op)
        return take_data(request, op);
    int result = access_check_above(request, request->node);
    return result != 0 ? result : request_send(request, new_call(request, OP_READLINK, NULL));
}

int step_statfs(struct request *request)
{
    struct core *core = request->state.core;
    const struct op *op = request_result(request, OP_STATFS);
    struct node *node = request->node ? request->node : core->root;

    /* df must work in a directory that is gone. */
    if (op && op->error == -ESTALE && request->state.call->target != core->root)
        node = core->root;
    else if (op)
        return op->error;
    while (node != core->root && (!node_is_dir(node) || (node->flags & NODE_GONE)))
        node = node->parent ? node->parent : core->root;

    struct call *call = request_new_call(request, OP_STATFS, node, NULL);
    call->op.statfs = &request->statfs;
    return request_send(request, call);
}

int step_xattr(struct request *request)
{
    static const enum op_kind op_kinds[REQUEST_KIND_COUNT] = {
        [REQUEST_GETXATTR] = OP_GETXATTR,
        [REQUEST_LISTXATTR] = OP_LISTXATTR,
        [REQUEST_SETXATTR] = OP_SETXATTR,
        [REQUEST_REMOVEXATTR] = OP_REMOVEXATTR,
    };
    enum op_kind kind = op_kinds[request->kind];
    struct op *op = request_result(request, kind);
    bool changes = kind == OP_SETXATTR || kind == OP_REMOVEXATTR;

    if (op)
        return take_data(request, op);
    int result = changes ? may_change(request) : access_check_above(request, node_of(request));
    if (result != 0)
        return result;

    struct call *call = new_call(request, kind, request->name);
    call->op.source = request->source;
    call->op.size = request->size;
    call->op.flags = request->flags;
    if (changes)
        call->done = rights_may_have_changed;
    return request_send(request, call);
}

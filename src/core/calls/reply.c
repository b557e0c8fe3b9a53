/*
 * Every reply passes through here before anything acts on it. It owns nothing. Afterwards, a reply
 * that reports success has the type that was asked for and no more data than was, whatever the
 * server sent. So the rest of the core may rely on both.
 */
#include "reply.h"

#include "cache/attr.h"
#include "cache/contents.h"
#include "cache/freshness.h"
#include "calls/draft.h"

#include <fcntl.h>

static bool is_other_type(const struct backend_attr *attr, uint32_t mode)
{
    return attr->mode != 0 && ((attr->mode ^ mode) & S_IFMT);
}

static uint32_t type_made_by(const struct backend_op *op)
{
    switch (op->kind) {
    case OP_CREATE:
        return S_IFREG;
    case OP_MKDIR:
        return S_IFDIR;
    case OP_SYMLINK:
        return S_IFLNK;
    case OP_MKNOD:
        return op->mode & S_IFMT ? op->mode & S_IFMT : S_IFREG;
    default:
        return 0;
    }
}

/* The server has given the node's handle to another file. */
static bool shows_reuse(struct core_call *call, struct core_node *node,
                        const struct backend_attr *attr)
{
    if (!is_other_type(attr, node->attr.mode))
        return false;
    node_disown_handle(call->core, node);
    return true;
}

bool call_found_own_dir(const struct core_call *call)
{
    for (const struct core_node *above = call->target; above; above = above->parent)
        if (call_found(call, above))
            return true;
    return false;
}

static int fault_in(struct core_call *call)
{
    const struct backend_op *op = &call->op;
    uint32_t made = type_made_by(op);

    if (op->kind > OP_LIST && shows_reuse(call, call->target, &op->attr))
        return -ESTALE;
    if (op->error != 0)
        return 0;
    if ((made || op->kind == OP_LOOKUP) && (op->handle.length == 0 || op->attr.mode == 0))
        return -EIO;
    if (made && is_other_type(&op->attr, made))
        return -EIO;
    /* A new file cannot be the directory that it is in, or one above. */
    if (made && call_found_own_dir(call))
        return -EIO;
    if (op->kind == OP_SEEK && (op->found_offset < op->offset || op->found_offset > INT64_MAX))
        return -EIO;
    bool is_sized = op->kind == OP_READ || op->kind == OP_COPY || op->kind == OP_WRITE ||
                    ((op->kind == OP_GETXATTR || op->kind == OP_LISTXATTR) && op->size > 0);
    return is_sized && op->count > op->size ? -EIO : 0;
}

/*
 * A peek's attributes are the server's own, and know nothing of data that is buffered here. Any
 * write since it was sent has abandoned it.
 */
static bool is_abandoned_peek(const struct core_call *call)
{
    return call->op.kind == OP_READ && !call->file &&
           !contents_are_expected(call->target, call->sent);
}

/* Its removal by another client can hide behind our change, and new files would be too open. */
static void doubt_default_acl(struct core *core, const struct core_node *node)
{
    if (node_is_dir(node) && node->dir && node->dir->default_acl.exists)
        node->dir->default_acl.doubted_at = core_tick(core);
}

static void take_attributes(struct core_call *call)
{
    struct core *core = call->core;
    struct backend_op *op = &call->op;

    if (op_changes_dir(op->kind)) {
        node_changed(core, call->target, &op->dir_attr, call->sent);
        dir_carry_stamp(core, call->target->dir, &op->dir_before, &op->dir_attr, call->sent);
        if (op->kind == OP_RENAME && call->other != call->target) {
            node_changed(core, call->other, &op->other_dir_attr, call->sent);
            dir_carry_stamp(core, call->other->dir, &op->other_dir_before, &op->other_dir_attr,
                            call->sent);
        }
        if (op->kind == OP_LINK)
            node_changed(core, call->other, &op->attr, call->sent);
        if (op->error == 0 && op->dir_attr.mode && !call->is_from_memory)
            core->backend_clock = op->dir_attr.ctime;
    } else if (op->kind == OP_LOOKUP || op->kind == OP_LIST) {
        /* A listing keeps these as its version, to compare with the node's. */
        if (node_draft_attr(call->target))
            op->dir_attr = *node_draft_attr(call->target);
        node_learn_attr(core, call->target, &op->dir_attr, call->sent);
    } else if (op->kind == OP_WRITE && op->error == 0 && op->attr.mode == 0 &&
               !(op->flags & O_APPEND) && core->backend->cheap_attrs) {
        node_extended(core, call->target, op->offset + op->count);
    } else if (op_changes_target(op->kind) && !(op_changes_range(op) && op_was_declined(op))) {
        node_changed(core, call->target, &op->attr, call->sent);
        doubt_default_acl(core, call->target);
    } else if (!is_abandoned_peek(call)) {
        node_learn_attr(core, call->target, &op->attr, call->sent);
    }
}

void reply_take_in(struct core_call *call)
{
    struct backend_op *op = &call->op;
    int fault = fault_in(call);

    if (fault) {
        call->has_stray_file = op->error == 0 && (op->kind == OP_OPEN || op->kind == OP_CREATE);
        op->error = fault;
    }
    if (op_changes_dir(op->kind) && op->error == 0 && !call->is_from_memory) {
        draft_note_change(call->target, &op->dir_attr);
        draft_note_change(call->other, &op->other_dir_attr);
    }
    if (!call->is_delivery)
        take_attributes(call);
}

struct core_node *call_result_node(struct core_call *call)
{
    const struct backend_op *op = &call->op;
    struct core_node *old = node_find(call->core, op->handle.bytes, op->handle.length);

    assert(op->error == 0);
    /* A file that was known before this one was made only had the same handle. */
    if (old && type_made_by(op) && old->attr_tick < call->sent)
        node_disown_handle(call->core, old);
    return node_get(call->core, op->handle.bytes, op->handle.length, &op->attr, call->sent);
}

bool call_found(const struct core_call *call, const struct core_node *node)
{
    return call->op.error == 0 &&
           node_has_handle(node, call->op.handle.bytes, call->op.handle.length);
}

static void note_replacement(const struct core_call *call)
{
    struct core_dir *dir = call->target->dir;
    struct core_entry *entry = dir_find(dir, call->name);
    const struct core_node *node = entry_node(entry);

    if (node && node->lookups > 0 && !node_is_dir(node) && !call_found(call, node) &&
        !entry_outranks(entry, call->sent))
        dir_mark_volatile(call->core, dir, entry);
}

void call_learn_unreachable(struct core_call *call)
{
    note_replacement(call);
    dir_learn_unreachable(call->core, call->target->dir, call->name, call->sent);
}

void call_learn_name(struct core_call *call)
{
    struct backend_op *op = &call->op;
    struct backend_page_entry found = {
        .name = call->name,
        .handle = op->handle.bytes,
        .handle_length = op->handle.length,
        .attr = op->attr,
    };

    if (op->error != 0 && op->error != -ENOENT)
        return;

    struct core_dir *dir = call->target->dir;
    note_replacement(call);
    if (op->error == 0)
        dir_learn(call->core, dir, &found, call->sent);
    else
        dir_learn_absent(call->core, dir, call->name, call->sent);
}

/*
 * Puts a question to the backend, and hands the reply to the cache. It owns nothing. A call that
 * nobody waits for counts among the peeks.
 */
#include "xattr_read.h"

#include "calls/peek.h"

#include <linux/limits.h>

static void learn_default_acl(struct core_dir *dir, const struct core_call *call)
{
    const struct backend_op *op = &call->op;

    if (call->sent < dir->default_acl.asked || (op->error != 0 && op->error != -EOPNOTSUPP))
        return;
    dir->default_acl.asked = call->sent;
    dir->default_acl.exists = op->error == 0 && op->count > op->access_acl_size;
    dir->default_acl.mode = op->default_acl_mode;
}

static void arrived(struct core_call *call)
{
    struct core_node *node = call->target;

    call->core->peeks_in_flight -= call->op.background;
    if (call->op.kind == OP_GETACL && node_is_dir(node) && node->dir)
        learn_default_acl(node->dir, call);
    xattrs_arrived(call->core, node, call->sent, &call->op);
}

struct core_call *xattr_read_new(struct core *core, struct core_node *node,
                                 struct backend_credentials *credentials, const char *question)
{
    bool is_name = strcmp(question, ALL_XATTRS) != 0;
    enum backend_op_kind kind = is_name                                     ? OP_GETXATTR
                                : core->backend->xattrs & XATTRS_POSIX_ACLS ? OP_GETACL
                                                                            : OP_LISTXATTR;
    struct core_call *call = call_new(core, kind, node, is_name ? question : NULL, credentials);

    call->op.size = XATTR_SIZE_MAX;
    call->done = arrived;
    return call;
}

bool xattr_read_ahead_has_room(struct core *core)
{
    return peek_may_start(core) && xattrs_have_room(core);
}

void xattr_read_ahead(struct core *core, struct core_node *node,
                      struct backend_credentials *credentials, const char *question)
{
    struct core_call *call = xattr_read_new(core, node, credentials, question);

    call->op.background = true;
    core->peeks_in_flight++;
    call_send(call, "reading ahead of a run of questions about extended attributes");
    xattrs_expect(core, node, credentials, question, call->sent)->is_guess = true;
}

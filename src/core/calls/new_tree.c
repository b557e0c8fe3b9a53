/*
 * Begins and ends new trees. The reply to the top's MKDIR shows what the backend does with this
 * user's files, and one ACCESS that it lets them make more. A tree ends for good.
 */
#include "new_tree.h"

#include "cache/path.h"
#include "calls/hand_over.h"
#include "calls/ledger.h"

#define IDLE_TIME (3 * SECOND)
/* It keeps the arithmetic in range, whatever a server says. */
#define CLOCK_SECONDS_MAX UINT32_MAX

bool new_trees_may_begin(const struct core *core)
{
    return core->config.creates == CREATE_EAGER && !core->config.read_only &&
           !core->config.sync_writes && !core->shutting_down;
}

/* A tree that waits for the backend is not idle: its callers may be waiting too. */
static void check_idleness(struct loop_timer *timer)
{
    struct core_tree *tree = container_of(timer, struct core_tree, idle);
    struct loop *loop = tree->author->core->loop;
    uint64_t left = time_left(tree->last_change, IDLE_TIME, loop_now(loop));

    if (left > 0 || tree->creations > 0)
        loop_start_timer(loop, timer, left > 0 ? left : IDLE_TIME);
    else
        hand_over_tree(tree);
}

/* The least correction that puts the top's ctime between the call and its reply. */
static int64_t clock_offset(const struct core_call *mkdir)
{
    struct core *core = mkdir->core;
    struct backend_file_time ctime = mkdir->op.attr.ctime;
    int64_t made = ctime.seconds * (int64_t)SECOND + ctime.nanoseconds;
    int64_t latest = loop_wall_clock(core->loop);
    int64_t earliest = latest - (int64_t)(core_tick(core) - mkdir->sent);

    return made > latest ? made - latest : made < earliest ? made - earliest : 0;
}

static void rights_known_of_top(struct core_call *call)
{
    const unsigned needed = RIGHT_READ | RIGHT_WRITE | RIGHT_EXECUTE | RIGHT_DELETE;
    struct core_draft *top = draft_of(call->target);

    if (!top)
        return;
    top->tree->is_allowed = call->op.error == 0 && (call->op.rights & needed) == needed;
    if (!top->tree->is_allowed)
        hand_over_tree(top->tree);
    drafts_wake(call->core);
}

/* An ACL that cannot be seen here, or the server's own umask, would do the same to the drafts. */
static bool is_as_asked(const struct backend_op *op)
{
    return ((op->attr.mode ^ op->mode) & (S_IRWXU | OTHERS_BITS)) == 0;
}

void new_tree_begin(const struct core_call *mkdir, struct core_node *node)
{
    struct core *core = mkdir->core;
    const struct backend_op *op = &mkdir->op;
    const struct core_default_acl *acl = &node->dir->default_acl;

    if (!new_trees_may_begin(core) || mkdir->is_from_memory || !is_as_asked(op) ||
        (op->attr.mode & S_IRWXU) != S_IRWXU || op->attr.ctime.seconds < 0 ||
        op->attr.ctime.seconds > CLOCK_SECONDS_MAX || ledger_refusal(core, op->credentials->uid))
        return;

    struct core_tree *tree = draft_new_top(core, node, op->credentials)->tree;
    tree->clock_offset = clock_offset(mkdir);
    tree->has_no_acls = (core->backend->xattrs & XATTRS_POSIX_ACLS) && acl->asked && !acl->exists;
    tree->last_change = core_tick(core);
    tree->idle.expired = check_idleness;
    loop_start_timer(core->loop, &tree->idle, IDLE_TIME);

    struct core_call *call = call_new(core, OP_ACCESS, node, NULL, op->credentials);
    call->is_delivery = true;
    call->done = rights_known_of_top;
    call_send(call, "to learn whether changes in it may be answered early");
}

const struct core_node *new_tree_top_or(const struct core_node *node)
{
    const struct core_draft *draft = draft_of(node);

    return draft ? draft->tree->top->node : node;
}

void new_trees_end_at(struct core *core, const struct core_node *node)
{
    if (!core->drafts)
        return;
    list_for_each (author, &core->drafts->authors, struct core_author, link)
        list_for_each (tree, &author->trees, struct core_tree, link)
            if (!node || node_is_at_or_below(tree->top->node, new_tree_top_or(node)))
                hand_over_tree(tree);
}

void new_trees_free(struct core *core)
{
    if (!core->drafts)
        return;
    new_trees_end_at(core, NULL);
    list_for_each (creation, &core->early_creations, struct core_creation, change.link)
        creation_end(creation);
    for (struct list *link; (link = list_pop(&core->drafts->reviews));)
        draft_free(container_of(link, struct core_draft, state_link));
    assert(list_is_empty(&core->drafts->all));
}

/*
 * Owns the calls that have not reached the backend yet. Every call but a delivery's comes through
 * here, and is answered from memory, held or let through. These hold for those that go through:
 *
 *   - None names a file that the backend does not have yet.
 *   - None changes or opens a file that has a draft. That is handed over first.
 *   - One that looks into a tree comes after its author's earlier creations. So the backend judges
 *     other users by the modes that the mount shows.
 *   - A change comes after its user's earlier creations, and is refused if one has failed.
 *
 * The last rule would be empty if a user could go on in a second tree. So their creations are in
 * one tree at a time, and two that are both busy take turns.
 */
#include "gate.h"

#include "cache/names.h"
#include "calls/draft_answers.h"
#include "calls/hand_over.h"
#include "calls/ledger.h"
#include "calls/open_file.h"
#include "calls/reply.h"
#include "calls/schedule.h"

/* Each change of turn drains the link, so a turn lasts many round trips. */
#define TURN_TIME (250 * MILLISECOND)
#define TOUCHED_MAX 3

/* Beside 0, an error and NOT_FROM_MEMORY. */
enum {
    HOLD = NOT_FROM_MEMORY + 1,
    LET_THROUGH
};

static bool is_change(const struct backend_op *op)
{
    return op_changes_dir(op->kind) || op_changes_target(op->kind);
}

/* Not the core's own housekeeping, nor a mapped page, which the kernel would not offer again. */
static bool is_users_change(const struct core_call *call)
{
    const struct backend_op *op = &call->op;

    return is_change(op) && !call->tidies_up && (call->job || op->expected.always) &&
           !(op->kind == OP_WRITE && write_is_of_mapped_page(op->flags));
}

static int refusal_of(const struct core_call *call)
{
    if (!is_users_change(call))
        return 0;
    return call->refusal ? call->refusal : ledger_refusal(call->core, call->op.credentials->uid);
}

/* A user with nothing pending is never kept out by others, whose tickets may have run out. */
static bool has_room(const struct core_author *author)
{
    const struct core *core = author->core;

    return author->creations == 0 || (core->drafts->memory < DRAFT_MEMORY_MAX &&
                                      core->stats.pending_creations < CREATIONS_MAX);
}

static bool takes_turn(struct core_tree *tree)
{
    struct core_author *author = tree->author;
    uint64_t now = core_tick(author->core);

    if (author->creations == 0) {
        author->current_tree = tree->serial;
        author->turn_wanted_at = 0;
    } else if (author->current_tree != tree->serial && author->turn_wanted_at == 0) {
        author->turn_wanted_at = now;
        author_hurry(author, now);
    } else if (author->turn_wanted_at != 0 && author->turn_wanted_at + TURN_TIME < now) {
        author_hurry(author, now);
        return false;
    }
    return author->current_tree == tree->serial;
}

static int try_memory(struct core_call *call)
{
    struct core_draft *draft = draft_of(call->target);
    struct backend_op *op = &call->op;

    /* The kernel shows anybody the attributes of what it holds. */
    if (!draft || !(draft_is_of(draft, op->credentials) || op->kind == OP_GETATTR))
        return NOT_FROM_MEMORY;
    struct core_tree *tree = draft->tree;
    if (!tree->is_allowed && op->kind != OP_GETATTR)
        return draft->is_leaving ? NOT_FROM_MEMORY : HOLD;
    if (!is_change(op))
        return draft_read(draft, op);

    enum core_draft_plan plan = draft_plan(call);
    if (plan == PLAN_NONE)
        return NOT_FROM_MEMORY;
    tree->last_change = core_tick(call->core);
    if (plan == PLAN_CREATION && !(takes_turn(tree) && has_room(tree->author)))
        return HOLD;
    return draft_change(call);
}

static struct core_draft *draft_named(const struct core_node *dir, const char *text)
{
    const struct core_draft_name *name = draft_find_name(draft_of(dir), text);

    /* A top is in an ordinary directory. The kernel has looked it up, so the index has it. */
    return name ? name->file : draft_of(entry_node(dir_find(dir->dir, text)));
}

/* The drafts that must end before the call can go through. Some of them may be NULL. */
static void find_touched(const struct core_call *call, struct core_draft *touched[TOUCHED_MAX])
{
    enum backend_op_kind kind = call->op.kind;
    bool uses_file = kind >= OP_OPEN && (kind != OP_READ || call->file);

    if (op_changes_dir(kind) && call->name)
        touched[0] = draft_named(call->target, call->name);
    else if (is_change(&call->op) || uses_file || kind == OP_SYNCDIR)
        touched[0] = draft_of(call->target);
    if (kind == OP_RENAME)
        touched[1] = draft_named(call->other, call->other_name);
    else if (kind == OP_LINK || kind == OP_COPY)
        touched[1] = draft_of(call->other);
    touched[2] = draft_of(call->expected);
}

/* Its author's creations need not come first if they cannot bear on the answer. */
static bool looks_into(const struct core_call *call, const struct core_draft *draft)
{
    enum backend_op_kind kind = call->op.kind;

    if (!draft || node_lacks_handle(draft->node))
        return draft != NULL;
    if (kind == OP_STATFS || kind == OP_AUTHENTICATE || kind >= OP_OPEN)
        return kind == OP_READ && !call->file;
    return !draft_is_of(draft, call->op.credentials) ||
           !(kind == OP_LOOKUP || is_change(&call->op));
}

/* A file that has outgrown its draft is still part of the tree, and streams beside the others. */
static bool writes_in_current_tree(const struct core_call *call, const struct core_author *author)
{
    const struct core_birth *birth = node_birth(call->target);
    const struct core_draft *dir = draft_of(call->target->parent);

    return call->op.kind == OP_WRITE && birth && birth->tree == author->current_tree && dir &&
           dir->tree->serial == birth->tree && !node_has_several_names(call->target);
}

/* An early removal hurries nothing: `rm -r` may yet take back what comes before it. */
static bool is_awaited(const struct core_call *call)
{
    return call->job || !is_change(&call->op);
}

static bool waits_for(const struct core_call *call, struct core_author *author, bool hurries)
{
    const struct core_barrier barrier = {call->held_at, NULL, &author->uid, 1, CHANGE_CREATION};

    if (!change_log_blocks(call->core, &barrier))
        return false;
    if (hurries)
        author_hurry(author, call->held_at);
    return true;
}

static bool is_behind_creations(const struct core_call *call)
{
    struct core_author *own = author_find(call->core, call->op.credentials->uid);
    const struct core_draft *named[] = {draft_of(call->target), draft_of(call->other)};
    bool is_behind = own && is_change(&call->op) && !writes_in_current_tree(call, own) &&
                     waits_for(call, own, is_awaited(call));

    for (size_t i = 0; i < ARRAY_SIZE(named); i++)
        if (looks_into(call, named[i]))
            is_behind |= waits_for(call, named[i]->tree->author, true);
    return is_behind;
}

static void give_up_name(const struct core_node *node, const char *text)
{
    struct core_draft *dir = draft_of(node);

    if (!dir)
        return;
    draft_lose_name(dir, text);
    draft_touch(dir, true);
    dir->tree->last_change = core_tick(draft_core(dir));
}

static bool renames_on_a_drafts_word(const struct core_call *call)
{
    const struct core_draft *dir = draft_of(call->other);

    return call->op.kind == OP_RENAME && dir && call->expected && !call->op.is_for_stand_in &&
           (draft_find_name(dir, call->other_name) || !draft_may_have_name(dir, call->other_name));
}

/* Where case is ignored, the new name may be the source's own. */
static void target_looked_up(struct core_call *lookup)
{
    struct core_call *rename = lookup->context;
    int error = lookup->op.error;

    if (lookup->core->freeing)
        return;
    const struct core_node *replaced = entry_node(dir_find(rename->other->dir, rename->other_name));
    if (error == 0 && !call_found(lookup, rename->expected) &&
        !(replaced && call_found(lookup, replaced)))
        error = -EEXIST;
    rename->refusal = error == -ENOENT ? 0 : error;
    rename->doubts_target = false;
    list_append(&lookup->core->drafts->new_calls, &rename->wait_link);
    loop_defer(lookup->core->loop, &lookup->core->drafts->gate);
}

/* Its caller could not see what another client has put there. The call comes back afterwards. */
static void look_up_target(struct core_call *rename)
{
    struct core_call *lookup = call_new(rename->core, OP_LOOKUP, rename->other, rename->other_name,
                                        rename->op.credentials);

    lookup->is_delivery = true;
    lookup->done = target_looked_up;
    lookup->context = rename;
    call_send(lookup, "a rename must not replace what a draft has hidden");
}

/* One large file in an archive must not end the tree for all that come after it. */
static void note_activity(const struct core_call *call)
{
    const struct core_draft *dir = draft_of(call->target->parent);

    if (call->op.kind == OP_WRITE && node_birth(call->target) &&
        draft_is_of(dir, call->op.credentials))
        dir->tree->last_change = call->held_at;
}

static bool must_wait(struct core_call *call)
{
    struct core_draft *touched[TOUCHED_MAX] = {NULL};
    bool is_waiting = false;

    if (call->held_at == 0) {
        call->held_at = core_tick(call->core);
        note_activity(call);
        call->doubts_target = renames_on_a_drafts_word(call);
        if (op_changes_dir(call->op.kind) && call->name)
            give_up_name(call->target, call->name);
        if (call->op.kind == OP_RENAME)
            give_up_name(call->other, call->other_name);
    }
    find_touched(call, touched);
    for (size_t i = 0; i < TOUCHED_MAX; i++) {
        struct core_draft *draft = touched[i];

        if (!draft)
            continue;
        hand_over(draft);
        draft->awaits_write |= call->op.kind == OP_WRITE;
        if (is_awaited(call) && (!list_is_empty(&draft->creations) || node_is_dir(draft->node)))
            author_hurry(draft->tree->author, call->held_at);
        is_waiting = true;
    }
    return is_behind_creations(call) || is_waiting;
}

static bool lacks_backend_file(const struct core_call *call)
{
    bool needs_file = call->op.kind >= OP_READ || (call->op.set & SET_THROUGH_FILE);

    return (needs_file && call->file && !call->file->backend_file) ||
           (call->source_file && !call->source_file->backend_file);
}

/* The error of a call about a file that the backend never got, or got only in part; or 0. */
static int loss_of(const struct core_call *call)
{
    const struct core_birth *birth = node_birth(call->target);
    enum backend_op_kind kind = call->op.kind;
    bool is_out_of_reach = node_lacks_handle(call->target) || node_lacks_handle(call->other) ||
                           lacks_backend_file(call);
    bool is_about_data = kind == OP_FSYNC || kind == OP_FLUSH || kind == OP_SYNCDIR;

    if (birth && birth->error && (kind == OP_FSYNC || (is_out_of_reach && is_about_data)))
        return ledger_error_for_others(birth->error);
    return is_out_of_reach ? -ESTALE : 0;
}

static void review_birth(struct core_birth *birth, const struct backend_op *op)
{
    /* Whoever empties a file has no more use for what was lost of it. */
    if (op->kind == OP_SETATTR && (op->set & SET_SIZE) && op->new_attr.size == 0)
        birth->error = 0;
    /* It may be the only sound copy from now on, so its writes wait like any outside the tree. */
    if (op->kind == OP_FSYNC)
        birth->tree = 0;
}

/* With coarse timestamps, the ctime may not show that the draft's times are out of date. */
static void forget_last_draft(const struct core_node *node)
{
    if (node && node_is_dir(node) && node->dir)
        node->dir->last_draft.exists = false;
}

static int judge(struct core_call *call)
{
    const struct backend_op *op = &call->op;

    if (op->kind == OP_CLOSE)
        return op->file ? LET_THROUGH : 0;
    int result = refusal_of(call);
    if (result != 0)
        return result;
    if (call->held_at == 0 && (result = try_memory(call)) != NOT_FROM_MEMORY)
        return result;
    if (must_wait(call))
        return HOLD;
    if ((result = loss_of(call)))
        return result;
    if (node_birth(call->target))
        review_birth(node_birth(call->target), op);
    if (is_change(op)) {
        forget_last_draft(call->target);
        forget_last_draft(call->other);
    }
    return LET_THROUGH;
}

static void judge_all(struct core_drafts *drafts, struct list *calls)
{
    for (struct list *link; (link = list_pop(calls));) {
        struct core_call *call = container_of(link, struct core_call, wait_link);
        int verdict = judge(call);

        if (verdict == HOLD)
            list_append(&drafts->held_calls, link);
        else if (verdict == LET_THROUGH && call->doubts_target)
            look_up_target(call);
        else if (verdict == LET_THROUGH)
            call_forward(call);
        else
            call_answer(call, verdict);
    }
}

static void run(struct loop_task *task)
{
    struct core_drafts *drafts = container_of(task, struct core_drafts, gate);

    hand_over_run(drafts->core);
    if (drafts->has_news) {
        struct list held;

        drafts->has_news = false;
        list_init(&held);
        list_splice(&held, &drafts->held_calls);
        judge_all(drafts, &held);
    }
    judge_all(drafts, &drafts->new_calls);
    list_for_each (author, &drafts->authors, struct core_author, link)
        schedule_run(author);
}

void gate_configure(struct core *core)
{
    if (core->drafts || core->config.creates != CREATE_EAGER)
        return;
    struct core_drafts *drafts = core->drafts = xzalloc(sizeof(*drafts));

    drafts->core = core;
    drafts->gate.run = run;
    list_init(&drafts->authors);
    list_init(&drafts->all);
    list_init(&drafts->settled_files);
    list_init(&drafts->settled_dirs);
    list_init(&drafts->reviews);
    list_init(&drafts->new_calls);
    list_init(&drafts->held_calls);
}

void gate_free(struct core *core)
{
    if (!core->drafts)
        return;
    list_remove(&core->drafts->gate.link);
    free(core->drafts);
    core->drafts = NULL;
}

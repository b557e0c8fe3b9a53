/*
 * Ends drafts. One that is leaving ends when it has no creation and no child, and the backend has
 * opened it for each caller who has it open. From then on the cache believes nothing about it that
 * came from memory.
 *
 * A failure ends all of its user's trees. What has failed is in the ledger under each of its names,
 * and a directory stands for all that was to be in it. The rest is still sent.
 */
#include "hand_over.h"

#include "cache/attr.h"
#include "calls/call.h"
#include "calls/ledger.h"
#include "calls/open_file.h"

/* What is settled only serves to read back, so it leaves room for what is not. */
#define SETTLED_UP_TO (DRAFT_MEMORY_MAX - DRAFT_MEMORY_MAX / 8)
/* An empty directory may be about to be filled, so it stays unless there are very many. */
#define DIRS_KEPT 32768

static void leave(struct core_draft *draft)
{
    if (draft->is_leaving)
        return;
    draft->is_leaving = true;
    draft_core(draft)->stats.new_trees -= draft == draft->tree->top;
    list_for_each (name, &draft->children, struct core_draft_name, dir_link)
        leave(name->file);
    draft_review(draft);
}

void hand_over(struct core_draft *draft)
{
    if (!draft || draft->is_leaving)
        return;
    leave(draft);
    drafts_wake(draft_core(draft));
}

void hand_over_tree(struct core_tree *tree)
{
    hand_over(tree->top);
    if (tree->creations > 0)
        author_hurry(tree->author, core_tick(tree->author->core));
}

struct core_open_file *draft_opener(const struct core_draft *draft)
{
    if (!node_is_open(draft->node))
        return NULL;
    list_for_each (file, &draft->node->use->files, struct core_open_file, node_link)
        if (!file->backend_file)
            return file;
    return NULL;
}

static void release(struct core_draft *draft)
{
    struct core *core = draft_core(draft);
    struct core_node *node = draft->node;
    struct core_birth *birth = node_birth(node);

    list_for_each (name, &draft->names, struct core_draft_name, file_link)
        draft_lose_name(name->dir, name->text);
    if (node_is_dir(node) || draft->real_tick == 0) {
        node_expire_attr(core, node);
        if (node->lookups > 0)
            core->host->expire_attr(core->host, node->id);
    } else {
        birth->shown_ctime = draft->attr.ctime;
        birth->real_ctime = draft->real.ctime;
        node_replace_attr(core, node, &draft->real, draft->real_tick);
    }
    if (node_is_dir(node)) {
        dir_doubt_all(core, node->dir);
        node->dir->last_draft = (struct core_last_draft){
            .real_ctime = draft->real_ctime,
            .mtime = draft->attr.mtime,
            .ctime = draft->attr.ctime,
            .size = draft->attr.size,
            .exists = !draft->has_failed && !list_is_empty(&node->dir->open_dirs),
        };
    }
    draft_free(draft);
}

static struct core_draft *first_of(const struct list *drafts)
{
    return list_item_or_null(drafts->next, drafts, struct core_draft, state_link);
}

static struct core_draft *next_to_leave(const struct core_drafts *drafts)
{
    struct core_draft *draft = first_of(&drafts->reviews);

    if (!draft && drafts->memory > SETTLED_UP_TO)
        draft = first_of(&drafts->settled_files);
    if (!draft && drafts->dir_count > DIRS_KEPT)
        draft = first_of(&drafts->settled_dirs);
    return draft;
}

void hand_over_run(struct core *core)
{
    for (struct core_draft *draft; (draft = next_to_leave(core->drafts));) {
        leave(draft);
        if (draft->has_served_openers || !draft_opener(draft)) {
            release(draft);
            continue;
        }
        creation_update_file(draft);
        author_hurry(draft->tree->author, core_tick(core));
    }
}

static void report(const struct core_early_change *change, struct core *core, int error,
                   const char *cause)
{
    if (!core->freeing)
        ledger_add(core, change, error, cause);
}

/* A sync may report the failure before the gate next looks at the calls that wait behind it. */
static void stop_author(struct core_author *author, int error)
{
    struct list *waiting[] = {&author->core->drafts->new_calls, &author->core->drafts->held_calls};

    list_for_each (tree, &author->trees, struct core_tree, link)
        hand_over_tree(tree);
    for (size_t i = 0; i < ARRAY_SIZE(waiting); i++)
        list_for_each (call, waiting[i], struct core_call, wait_link)
            if (call->op.credentials->uid == author->uid)
                call->refusal = ledger_error_for_others(error);
}

/* The backend will never have this name, or anything below it. */
static void withdraw_name(struct core_draft_name *name, int error)
{
    struct core_draft *file = name->file;
    struct core *core = draft_core(file);
    struct core_dir *dir = name->dir->node->dir;

    for (struct list *link; (link = file->children.next) != &file->children;)
        withdraw_name(container_of(link, struct core_draft_name, dir_link), error);
    if (file->names.next == file->names.prev)
        node_birth(file->node)->error = error;
    draft_lose_name(name->dir, name->text);
    if (!core->freeing) {
        dir_learn_absent(core, dir, name->text, core_tick(core));
        dir_doubt_name(core, dir, name->text);
    }
    creation_cancel_name(name);
}

static void set_verb(struct core_early_change *change, const char *verb, const char *participle)
{
    change->verb = verb;
    change->participle = participle;
}

void hand_over_without_name(struct core_creation *creation, int error)
{
    struct core_draft *draft = creation->draft;

    stop_author(draft->tree->author, error);
    report(&creation->change, draft_core(draft), error, strerror(-error));
    draft->being_sent = NULL;
    withdraw_name(creation->name, error);
}

/* Whoever syncs the directory of any of its names must hear of it. */
static void report_each_name(const struct core_creation *creation, bool had_data, int error,
                             const char *cause)
{
    const struct core_draft *draft = creation->draft;

    list_for_each (name, &draft->names, struct core_draft_name, file_link) {
        struct core_early_change change = creation->change;

        change.dir = name->dir->node;
        change.name = name->text;
        if (name->creation)
            set_verb(&change, "create", "created");
        else if (had_data)
            set_verb(&change, "write", "written");
        else
            set_verb(&change, "change", "changed");
        report(&change, draft_core(draft), error, cause);
    }
}

static struct core_draft_name *unsent_name_of(const struct core_draft *draft)
{
    list_for_each (name, &draft->names, struct core_draft_name, file_link)
        if (name->creation)
            return name;
    return NULL;
}

void hand_over_failed(struct core_creation *creation, bool had_data, int error, const char *cause)
{
    struct core_draft *draft = creation->draft;
    struct core *core = draft_core(draft);
    struct core_node *node = node_ref(draft->node);
    bool is_made = !node_lacks_handle(node);

    stop_author(draft->tree->author, error);
    if (node_is_dir(node) && is_made) {
        report(&creation->change, core, error, cause);
        draft->has_failed = true;
        creation_end(creation);
        node_unref(core, node);
        return;
    }
    /* The name that made the file is there, whatever has become of the data. */
    if (is_made && creation->name && !creation->is_link) {
        creation->name->creation = NULL;
        creation->name = NULL;
    }
    report_each_name(creation, had_data || draft->unsent_end > 0, error, cause);
    node_birth(node)->error = error;
    draft->being_sent = NULL;
    draft->set = 0;
    draft->unsent_start = draft->unsent_end = draft->real_tick = 0;
    draft->has_served_openers = true;
    for (struct core_draft_name *name; draft_of(node) && (name = unsent_name_of(draft));)
        withdraw_name(name, error);
    if (is_made)
        list_for_each (other, &draft->creations, struct core_creation, draft_link)
            creation_end(other);
    node_unref(core, node);
}

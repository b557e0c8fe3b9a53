/*
 * Owns the removals that were answered early. Each is in the change log, and its entry stays hidden
 * in the index, until the backend has answered. A file's call is in flight from the start; a
 * directory's is sent when the last removal in it is done, or as soon as somebody waits for it.
 * Either way it ends after those in it, which all began before it, so none waits for itself. A
 * failure puts the name back.
 */
#include "removal.h"

#include "cache/attr.h"
#include "cache/freshness.h"
#include "cache/names.h"
#include "cache/path.h"
#include "calls/ledger.h"
#include "calls/window.h"

#define ATTEMPTS 4

struct core_removal {
    struct core_early_change change;
    struct core_node *victim;
    struct core_entry *entry; /* stays in the index for as long as it is ENTRY_REMOVING */
    struct backend_file_time
        backend_clock; /* the backend's was at least this when it was answered */
    unsigned attempts;
};

enum core_mismatch removal_mismatch(struct core_call *call, struct core_node *victim)
{
    const struct backend_op *op = &call->op;

    if (!victim || !node_has_handle(victim, op->handle.bytes, op->handle.length))
        return FILE_REPLACED;
    node_changed(call->core, victim, &op->attr, core_tick(call->core));
    return FILE_CHANGED;
}

void removal_note_doubt(struct core *core, struct core_dir *dir, const char *name, uint64_t began)
{
    const struct core_entry *entry = dir_find(dir, name);

    if (entry_may_be_replaced(core, dir, entry, began) && S_ISREG(entry->node->attr.mode) &&
        entry->node->lookups > 0)
        entry->node->flags |= NODE_MAY_MISLEAD;
}

void removal_succeeded(struct core *core, struct core_dir *dir, const char *name,
                       struct core_node *victim)
{
    if (!victim)
        entry_taken(core, dir->node, dir_find(dir, name), FATE_REPLACED);
    dir_name_removed(core, dir, name);
    if (victim)
        node_lost_link(core, victim);
    else
        dir_doubt_name(core, dir, name);
}

static void put_back(struct core *core, struct core_removal *removal, int error, const char *cause)
{
    struct core_dir *dir = removal->change.dir->dir;
    struct core_entry *entry = removal->entry;

    assert(entry->state == ENTRY_REMOVING);
    ledger_add(core, &removal->change, error, cause);
    dir_set_state(dir, entry, ENTRY_LIVE);
    dir_doubt_name(core, dir, entry->name);
    /* The kernel holds a removed directory's inode to be dead for good, so it needs a new one. */
    if (node_is_dir(removal->victim)) {
        dir_drop_node(core, entry);
        node_lost_link(core, removal->victim);
    } else if (removal->victim->lookups > 0) {
        core->host->expire_attr(core->host, removal->victim->id);
    }
}

static void send_removal(struct core *core, struct core_removal *removal);

static void end_removal(struct core *core, struct core_removal *removal)
{
    struct core_dir *dir = removal->change.dir->dir;

    if (node_is_dir(removal->victim))
        removal->victim->dir->is_being_removed = false;
    else
        node_end_removal(core, removal->victim);
    bool was_last = --dir->removals == 0;
    if (was_last && dir->own_removal)
        send_removal(core, dir->own_removal);
    else if (was_last && dir->is_shown_early)
        core->host->expire_attr(core->host, dir->node->id);
    node_unref(core, removal->victim);
    change_log_end(core, &removal->change);
    free(removal);
    if (was_last)
        call_complete_followers(core);
}

/* By its path, a backend also loses a directory that was only renamed to make way for another. */
static bool went_with_its_dir(const struct core_call *call)
{
    enum core_fate fate = call->op.error == -ESTALE ? dir_fate(call->target) : FATE_UNKNOWN;

    return fate == FATE_REMOVED || (fate == FATE_REPLACED && !call->core->backend->needs_paths);
}

/* Settles the name, or says that the removal is worth sending again. */
static bool needs_another_try(struct core *core, struct core_removal *removal,
                              struct core_call *call)
{
    struct core_dir *dir = call->target->dir;
    const struct backend_op *op = &call->op;
    bool may_try = ++removal->attempts < ATTEMPTS;

    if (call_came_too_soon(call))
        return true;
    if (op->error != -ECANCELED) {
        /* The directory is there, so the server meant the file. It may have lost a race for it. */
        if (op->error == -ESTALE && !dir->is_stale && may_try)
            return true;
        put_back(core, removal, op->error, strerror(-op->error));
    } else if (removal_mismatch(call, removal->victim) == FILE_REPLACED) {
        if (op->resent)
            removal_succeeded(core, dir, call->name, NULL);
        else
            put_back(core, removal, -EBUSY, "another client has replaced it, so it was kept");
    } else {
        /* It was changed before the caller removed it. Only our cache had not heard. */
        if (op->attr.mode && file_time_compare(op->attr.ctime, removal->backend_clock) < 0 &&
            may_try)
            return true;
        put_back(core, removal, -EBUSY, "another client has changed it, so it was kept");
    }
    return false;
}

static void removal_answered(struct core_call *call)
{
    struct core *core = call->core;
    struct core_removal *removal = call->context;
    int error = call->op.error;

    window_note_progress(core);
    if (error == 0 || error == -ENOENT || went_with_its_dir(call)) {
        removal_succeeded(core, call->target->dir, call->name, error == 0 ? removal->victim : NULL);
        window_count_removal(call);
        window_adapt(core, core_tick(core) - call->sent);
    } else if (needs_another_try(core, removal, call)) {
        send_removal(core, removal);
        return;
    }
    end_removal(core, removal);
}

static void send_removal(struct core *core, struct core_removal *removal)
{
    bool is_dir = node_is_dir(removal->victim);
    struct core_call *call = call_new(core, is_dir ? OP_RMDIR : OP_UNLINK, removal->change.dir,
                                      removal->entry->name, removal->change.credentials);

    if (is_dir) {
        struct core_dir *victim = removal->victim->dir;

        removal->change.dir->dir->unsent_rmdirs -= victim->own_removal == removal;
        victim->own_removal = NULL;
        call->follows = victim->removals > 0 ? victim : NULL;
    }
    call_expect(call, removal->victim);
    call->op.expected.always = true;
    call->op.background = true;
    call->done = removal_answered;
    call->context = removal;
    call_send(call,
              removal->attempts ? "its first try did not remove it" : "it was answered early");
}

/* Newest first, so that a directory is passed over before the RMDIRs in it are sent. */
bool removal_send_deepest(struct core *core, const struct core_node *top)
{
    bool any = false;

    for (struct list *link = core->early_removals.prev; link != &core->early_removals;
         link = link->prev) {
        struct core_removal *removal = container_of(link, struct core_removal, change.link);
        const struct core_dir *victim = node_is_dir(removal->victim) ? removal->victim->dir : NULL;

        if (victim && victim->own_removal == removal && victim->unsent_rmdirs == 0 &&
            node_is_at_or_below(removal->change.dir, top)) {
            send_removal(core, removal);
            any = true;
        }
    }
    return any;
}

void removal_start(struct core *core, struct core_dir *dir, struct core_entry *entry,
                   const struct core_caller *caller)
{
    struct core_removal *removal = xmalloc(sizeof(*removal));
    struct core_node *victim = entry->node;

    assert(entry->state == ENTRY_LIVE && victim && !dir->locked && !dir->is_being_removed);
    *removal = (struct core_removal){
        .change = {.kind = CHANGE_REMOVAL,
                   .verb = "remove",
                   .participle = "removed",
                   .dir = dir->node,
                   .name = entry->name,
                   .credentials = caller->credentials,
                   .pid = caller->pid},
        .victim = node_ref(victim),
        .entry = entry,
        .backend_clock = core->backend_clock,
    };
    if (core->stats.backlog == 0)
        window_note_progress(core);
    change_log_add(core, &removal->change);
    core->stats.early_removals++;
    dir->removals++;
    /* The kernel drops the directory's attributes itself when it has the answer. */
    dir->is_shown_early = false;
    dir_set_state(dir, entry, ENTRY_REMOVING);
    if (core->backend->ignores_case)
        dir_doubt_all(core, dir);

    if (node_is_dir(victim))
        victim->dir->is_being_removed = true;
    else
        node_use(victim)->removals++;
    if (node_is_dir(victim) && victim->dir->removals > 0) {
        victim->dir->own_removal = removal;
        dir->unsent_rmdirs++;
    } else {
        send_removal(core, removal);
    }
}

/*
 * What a call that goes by a path may reach, and how it may fail (P4). The kernel tells the core
 * only a node, so the model keeps the names that each process followed.
 */
#include "model.h"

#include <fcntl.h>

void model_call_begins(struct process *process)
{
    process->call_began = moment_now();
    process->trail_length = 0;
    process->way = (struct way){0};
}

void model_name_followed(struct process *process, uint64_t dir, const char *name,
                         struct moment began)
{
    if (!model.enabled)
        return;
    process->way = (struct way){.name = history_of(dir, name),
                                .began = min_u64(began.step, process->call_began.step),
                                .passed = moment_now().step};
    if (process->trail_length < ARRAY_SIZE(process->trail))
        process->trail[process->trail_length++] = process->way.name;
}

/* A change through the mount may count from as late as its reply. */
static bool has_led_to(const struct way *way, uint64_t file)
{
    for (size_t i = way->name->count; i-- > 0;) {
        const struct version *version = &way->name->versions[i];

        if (version->file == file)
            return true;
        if (version->finished.step < way->began)
            break;
    }
    return false;
}

bool model_name_has_stayed(const struct way *way, uint64_t file)
{
    const struct version *latest = &way->name->versions[way->name->count - 1];
    const struct early_removal *removal = way->name->early;

    return latest->file == file && latest->made < way->passed &&
           !(removal && removal->settled > way->began);
}

static bool is_harmless(const struct core_request *request)
{
    return request->kind == REQUEST_OPEN && !(request->flags & O_TRUNC) &&
           ((request->flags & O_ACCMODE) == O_RDONLY || (request->flags & O_APPEND));
}

/*
 * A file that is held open keeps its node id when another client takes one of its names. A request
 * that had already passed that name, and is slow to arrive, is then like one by a surviving name.
 */
static bool is_accepted_straggler(const struct message *message, uint64_t file)
{
    return file == message->dir && message->way.name->taken_at.step && message->was_held &&
           (message->follows_lookup || (is_harmless(&message->request) && message->follows_notice));
}

/* The mount removed the name during the call, and did not know that it was another file's. */
static bool was_removed_unchecked(const struct way *way, uint64_t file)
{
    const struct version *versions = way->name->versions;
    bool was_taken = false;

    for (size_t i = 1; i < way->name->count; i++) {
        if (was_taken && !versions[i].is_foreign)
            return versions[i].finished.step >= way->began;
        was_taken |= versions[i].is_foreign && versions[i - 1].file == file;
    }
    return false;
}

/* How many names another client has given the file, or has taken from it. */
static unsigned foreign_changes(uint64_t file, bool given)
{
    unsigned count = 0;

    table_for_each (link, &model.histories) {
        const struct history *history = container_of(link, struct history, link);

        for (size_t i = 1; i < history->count; i++)
            count += history->versions[i].is_foreign && history->versions[i - !given].file == file;
    }
    return count;
}

bool model_dir_seemed_removed(uint64_t dir, struct moment began)
{
    if (!server.personality.needs_paths || history_of(dir, "")->lost_step < began.step)
        return false;
    for (const struct stored_file *at = store_file(dir); at && at != store.root; at = at->parent)
        if (foreign_changes(at->id, false) > 0)
            return true;
    return false;
}

static bool may_reach(const struct message *message, uint64_t file)
{
    if (!message->way.name || !model.config.close_to_open || has_led_to(&message->way, file) ||
        model_was_new(message->way.name->dir, message->way.began))
        return true;
    bool is_accepted =
        is_accepted_straggler(message, file) ||
        (is_harmless(&message->request) && was_removed_unchecked(&message->way, file));
    model.stragglers += is_accepted;
    return is_accepted;
}

void model_file_opened(const struct message *message, uint64_t file)
{
    if (!model.enabled)
        return;
    model.linked_opens += store_file(file)->attr.nlink > 1;
    require(may_reach(message, file),
            "an open of %ju/%s reaches inode %ju, which had lost the name",
            (uintmax_t)message->way.name->dir, message->way.name->name, (uintmax_t)file);
}

static bool truncates(const struct core_request *request)
{
    if (request->kind == REQUEST_SETATTR)
        return request->set & SET_SIZE;
    return (request->kind == REQUEST_OPEN || request->kind == REQUEST_CREATE) &&
           (request->flags & O_TRUNC);
}

void model_truncation_ran(const struct rpc *rpc)
{
    list_for_each (message, &kernel.messages, struct message, link)
        if (truncates(&message->request) && message->request.uid == rpc->op->credentials->uid &&
            may_reach(message, rpc->target))
            return;
    broken("inode %ju is truncated, and no caller's name has led to it", (uintmax_t)rpc->target);
}

void model_link_refused(const struct way *source, uint64_t file)
{
    require(!model.enabled || !model_name_has_stayed(source, file) ||
                foreign_changes(file, true) > 0 || model_was_new(source->name->dir, source->began),
            "the kernel counts no link of inode %ju, which is still %ju/%s", (uintmax_t)file,
            (uintmax_t)source->name->dir, source->name->name);
}

void model_call_was_stale(const struct process *process, enum core_request_kind kind)
{
    /* A lookup on the second try may be as old as any other. */
    uint64_t allowance = SECOND + server.slowest_reply;

    if (!model.enabled)
        return;
    model.stale_calls++;
    /* A draft that has failed is like a file that another client has removed. */
    if (model_has_trees() && core_stats(kernel.core)->late_failures > 0)
        return;
    for (unsigned i = 0; i < process->trail_length; i++) {
        struct moment taken = process->trail[i]->taken_at;

        if (taken.step && (taken.time + allowance >= process->call_began.time ||
                           model_was_new(process->trail[i]->dir, process->call_began.step)))
            return;
    }
    /*
     * Each name that the file has lost can use up one of the kernel's two tries. One can use up
     * both of a SETATTR, which must not wait for a notice that its directory holds up.
     */
    bool was_held_up =
        kind == REQUEST_SETATTR &&
        (kernel.withdrawals_held > 0 || kernel.withdrawal_freed > process->call_began.step);
    unsigned needed = was_held_up ? 1 : 2;
    const struct history *last = process->way.name;
    for (size_t i = last ? last->count : 0; i-- > 0;) {
        if (last->versions[i].file && foreign_changes(last->versions[i].file, false) >= needed)
            return;
        if (last->versions[i].made < process->call_began.step)
            break;
    }
    broken("P4: pid %d gets ESTALE, and no other client has just changed a name on its path",
           process->pid);
}

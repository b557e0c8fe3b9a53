/*
 * Checks the core's whole structure against what each file says always holds. It owns and changes
 * nothing, and takes time in proportion to the cache, so only tests call it.
 */
#include "cache/contents.h"
#include "cache/names.h"
#include "cache/node_id.h"
#include "cache/xattrs.h"
#include "calls/call.h"
#include "calls/creation.h"
#include "ops/job.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return #condition;                                                                     \
    } while (0)

/* What is found by going through everything, to compare with the counts that are kept. */
struct census {
    uint64_t entries, removing, linked_to_files, file_names, aliases;
    uint64_t claims, held, openings, notices;
};

static bool is_name_of(const struct core_node *node, const struct core_node *dir,
                       const struct core_entry *entry)
{
    return entry_node(entry) == node && dir && node_is_dir(dir) && dir->dir &&
           dir_find(dir->dir, entry->name) == entry;
}

static const char *check_use(const struct core_node *node, struct census *census)
{
    const struct core_file_use *use = node->use;
    unsigned names = node->entry != NULL;
    bool is_past_unchecked = false;

    list_for_each (alias, &use->aliases, struct core_alias, link) {
        CHECK(node->entry && alias->entry != node->entry);
        CHECK(is_name_of(node, alias->dir, alias->entry));
        CHECK(alias->entry->lease_end == 0 || (alias->entry->flags & ENTRY_SUSPECT));
        CHECK(alias->is_settled || !is_past_unchecked);
        is_past_unchecked = alias->is_settled;
        census->aliases++;
        names++;
    }
    CHECK(names == (node->entry != NULL) + use->alias_count);
    CHECK(node->references >= names + use->held);
    list_for_each (file, &use->files, struct core_open_file, node_link) {
        CHECK(file->node == node && file->references > 0);
        /* So a successor is kept alive by the files that hold its forerunner's id. */
        CHECK(!file->known_as ||
              node == (file->known_as->use->successor ? file->known_as->use->successor
                                                      : file->known_as));
    }
    CHECK(!use->successor || use->held > 0);
    CHECK(!use->keeper || use->keeper->known_as == node);
    CHECK(!use->contents || use->contents->node == node);
    CHECK(!use->stand_in || use->stand_in->node == node);
    census->held += use->held;
    census->openings += use->opening;
    census->notices += use->withdrawal.notices;
    return NULL;
}

static const char *check_node(struct core *core, const struct core_node *node,
                              struct census *census)
{
    uint32_t depth = 0;

    CHECK(node->references > 0 || node->lookups > 0);
    CHECK(node->id ? node_by_id(core, node->id) == node : node->lookups == 0);
    CHECK(node->lookups > 0 || !(node->flags & (NODE_LEASED | NODE_CONTESTED)));
    CHECK(!(node->flags & NODE_DISOWNED) || (node->flags & NODE_GONE));
    CHECK(!node->entry || is_name_of(node, node->parent, node->entry));
    CHECK(node != core->root || (!node->parent && !(node->flags & NODE_GONE)));
    for (const struct core_node *above = node->parent; above; above = above->parent)
        CHECK(node_is_dir(above) && ++depth < core->nodes.count);
    if (node_is_dir(node)) {
        CHECK(!node->dir || node->dir->node == node);
        return NULL;
    }
    census->file_names += node->entry != NULL;
    census->claims += node_removals(node);
    return node->use ? check_use(node, census) : NULL;
}

static const char *check_listing(const struct core_dir *dir, const struct core_listing *listing)
{
    CHECK(listing->dir == dir && listing->references >= listing->passes);
    CHECK(listing->fetching == (listing->fetch != NULL));
    CHECK(!listing->fetching || listing == dir->listing);
    CHECK(listing->leading_gaps <= listing->count && listing->count <= listing->capacity);
    for (uint32_t slot = 0; slot < listing->count; slot++)
        CHECK(listing->slots[slot]->references > (listing->slots[slot]->state != ENTRY_RETIRED));
    return NULL;
}

static const char *check_dir(const struct core_dir *dir, struct census *census)
{
    uint32_t in_state[ENTRY_RETIRED + 1] = {0}, passes = 0, unsent_rmdirs = 0;
    const char *broken = dir->listing ? check_listing(dir, dir->listing) : NULL;

    table_for_each (link, &dir->names) {
        const struct core_entry *entry = container_of(link, struct core_entry, link);
        const struct core_node *node = entry_node(entry);

        in_state[entry->state]++;
        CHECK(node ? entry->state != ENTRY_ABSENT : entry->state != ENTRY_REMOVING);
        CHECK(node || entry->lease_end == 0);
        CHECK(!(entry->flags & ENTRY_CHANGING) || dir->changes_in_flight > 0);
        unsent_rmdirs +=
            entry->state == ENTRY_REMOVING && node_is_dir(node) && node->dir->own_removal;
        census->linked_to_files += node && !node_is_dir(node);
    }
    CHECK(in_state[ENTRY_LIVE] == dir->live && in_state[ENTRY_ABSENT] == dir->absent);
    CHECK(in_state[ENTRY_REMOVING] == dir->removals && in_state[ENTRY_RETIRED] == 0);
    list_for_each (open_dir, &dir->open_dirs, struct core_open_dir, link) {
        passes += open_dir->listing != NULL;
        if (!broken && open_dir->listing && open_dir->listing != dir->listing)
            broken = check_listing(dir, open_dir->listing);
    }
    CHECK(passes == dir->passes && unsent_rmdirs == dir->unsent_rmdirs);
    CHECK(dir->is_asking_parent || list_is_empty(&dir->stale_calls));
    census->entries += dir->names.count;
    census->removing += dir->removals;
    census->notices += dir->withdrawal.notices;
    return broken;
}

static const char *check_in_flight(struct core *core, const struct census *census)
{
    uint64_t changes = 0, early = 0, early_files = 0, answered = 0, files = 0, held = 0;
    uint64_t stand_ins = 0, claims = 0, openings = 0;

    list_for_each (call, &core->calls, struct core_call, all_link)
        changes += op_changes_dir(call->op.kind) && !call->is_delivery;
    list_for_each (call, &core->calls_behind_removals, struct core_call, wait_link)
        CHECK(call->follows->removals > 0);
    list_for_each (change, &core->early_removals, struct core_early_change, link) {
        const struct core_entry *entry = dir_find(change->dir->dir, change->name);

        CHECK(change->answered > answered && entry_is(entry, ENTRY_REMOVING));
        answered = change->answered;
        early_files += !node_is_dir(entry->node);
        early++;
    }
    list_for_each (file, &core->open_files, struct core_open_file, all_link) {
        held += file->known_as && file->references > 0;
        files++;
    }
    list_for_each (stand_in, &core->stand_ins, struct core_stand_in, link)
        stand_ins++;
    list_for_each (job, &core->jobs, struct core_job, all_link) {
        CHECK(job->pending > 0 || list_is_linked(&job->waiter.link) ||
              timer_is_running(&job->timer));
        claims += job->claims_subject;
        openings += job->opens_subject;
    }
    CHECK(changes == core->changes_in_flight);
    CHECK(early == core->stats.backlog && early == census->removing);
    CHECK(early <= core->config.max_inflight);
    CHECK(files == core->stats.open_files && held == census->held);
    CHECK(stand_ins == core->stats.stand_ins);
    CHECK(census->claims >= early_files + claims);
    CHECK(census->claims <= early_files + claims + stand_ins);
    CHECK(openings == census->openings);
    return NULL;
}

static const char *check_xattrs(const struct core *core)
{
    uint64_t count = 0, asked = 0;

    list_for_each (answer, &core->xattrs_by_age, struct core_xattr_answer, age_link) {
        CHECK(xattrs_find(core, answer->node, answer->credentials, answer->question) == answer);
        CHECK(answer->asked > asked && (!answer->has_come || list_is_empty(&answer->waiters)));
        asked = answer->asked;
        count++;
    }
    CHECK(count == core->xattrs.count && (count == 0) == (core->xattr_bytes == 0));
    return NULL;
}

static const char *check_draft(const struct core_draft *draft)
{
    const struct core_node *node = draft->node;
    unsigned names = 0, prompt = 0;

    CHECK(draft_of(node) == draft && (draft == draft->tree->top) == !node->has_birth);
    CHECK(draft->is_leaving || !draft->tree->top->is_leaving);
    list_for_each (name, &draft->names, struct core_draft_name, file_link) {
        CHECK(name->file == draft && draft_find_name(name->dir, name->text) == name);
        CHECK(name->dir->tree == draft->tree && (draft->is_leaving || !name->dir->is_leaving));
        CHECK(name->creation ? name->creation->name == name
                             : !node_lacks_handle(node) && !node_lacks_handle(name->dir->node));
        names++;
    }
    CHECK(names <= 1 || !node_is_dir(node));
    list_for_each (creation, &draft->creations, struct core_creation, draft_link) {
        CHECK(creation->draft == draft && list_is_linked(&creation->change.link));
        CHECK(list_is_linked(&creation->queue_link) == (creation != draft->being_sent));
        prompt += creation_is_prompt(creation);
    }
    CHECK(prompt == draft->prompt_creations);
    CHECK(!draft_has_unsent_state(draft) || !list_is_empty(&draft->creations));
    CHECK(!S_ISREG(node->attr.mode) || draft->attr.size <= draft->capacity);
    return NULL;
}

static const char *check_drafts(const struct core *core)
{
    uint64_t memory = 0, pending_bytes = 0, trees = 0, creations = 0, answered = 0;
    const char *broken;

    if (!core->drafts)
        return NULL;
    list_for_each (draft, &core->drafts->all, struct core_draft, all_link) {
        if ((broken = check_draft(draft)))
            return broken;
        memory += draft->memory;
        pending_bytes += draft->pending_bytes;
        trees += !draft->is_leaving && draft == draft->tree->top;
    }
    list_for_each (change, &core->early_creations, struct core_early_change, link) {
        CHECK(change->answered > answered);
        answered = change->answered;
        creations++;
    }
    CHECK(memory == core->drafts->memory && pending_bytes == core->stats.pending_creation_bytes);
    CHECK(trees == core->stats.new_trees && creations == core->stats.pending_creations);
    return NULL;
}

const char *core_check(struct core *core)
{
    struct census census = {0};
    const char *broken;

    table_for_each (link, &core->nodes)
        if ((broken = check_node(core, container_of(link, struct core_node, link), &census)))
            return broken;
    list_for_each (dir, &core->dirs, struct core_dir, all_link)
        if ((broken = check_dir(dir, &census)))
            return broken;
    list_for_each (contents, &core->file_contents, struct core_contents, age_link)
        CHECK(node_contents(contents->node) == contents && contents->size <= SMALL_FILE_BYTES + 1);
    CHECK(list_is_empty(&core->file_contents) == (core->file_contents_bytes == 0));
    CHECK(core->peeks_in_flight > 0 || core->peek_bytes_in_flight == 0);
    CHECK(census.entries == core->stats.entries);
    CHECK(census.aliases == core->aliases.count);
    CHECK(census.linked_to_files == census.file_names + census.aliases);
    CHECK(census.notices == core->withdrawals);
    broken = check_xattrs(core);
    broken = broken ? broken : check_drafts(core);
    return broken ? broken : check_in_flight(core, &census);
}

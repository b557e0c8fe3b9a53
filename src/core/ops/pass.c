/*
 * OPENDIR, READDIR and RELEASEDIR. Owns the open directories, each with one pass at most. A pass is
 * a position in a listing. At its start it joins a listing that is known to be current, or starts a
 * fetch, and from then on it only reads. Offsets 0 and 1 are "." and "..", and slot i has offset i
 * + 2.
 */
#include "pass.h"

#include "cache/budget.h"
#include "cache/describe.h"
#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/fetch.h"
#include "ops/change.h"
#include "ops/name_check.h"
#include "ops/rights.h"
#include "ops/steps.h"
#include "predict/walk.h"

#include <dirent.h>

#define FIRST_SLOT_OFFSET 2
/* opendir(3) reaches us as two requests. This close together, the first one's check serves both. */
#define SAME_CALL_GAP (500 * MICROSECOND)
#define READING_PAUSE (2 * SECOND)

/* A directory whose stamp has not moved has the same rights too, so the name check can do both. */
static int get_rights(struct core_job *job, struct core_dir *dir, unsigned *rights)
{
    struct core *core = job->core;
    uint64_t since = job->since;

    *rights = rights_known(core, dir->node, job_caller(job)->credentials);
    if (*rights != 0 && listing_is_trusted(dir->listing, since)) {
        if (job->pending > 0)
            return WAIT;
        if (listing_holds_since(dir->listing, since))
            return 0;
    }
    return rights_get(job, dir->node, since, rights);
}

int step_opendir(struct core_job *job)
{
    struct core *core = job->core;
    struct core_node *node = job->node;
    struct core_dir *dir = dir_of(core, node);
    uint64_t *since = &job->since;
    unsigned rights = 0;

    if (node->flags & NODE_GONE)
        return -ENOENT;
    if (*since == 0) {
        job->removed_before = dir_seems_removed(node);
        *since = walk_accepts_since(core, job_process(job), dir);
        if (*since != 0) {
            *since = max_u64(*since, dir->grants.doubted_at);
        } else {
            *since = job->began;
            name_check_start(job, node);
        }
        walk_resume(job_process(job));
        dir->visit.is_ahead = false;
    }
    int here = get_rights(job, dir, &rights);
    int above = rights_check_above(job, node);
    if (job->pending > 0 || here == WAIT || above == WAIT)
        return WAIT;
    /* The kernel tries only twice, so the try that finds it stale must also find its name gone. */
    if (here == -ESTALE && job->rounds == 0)
        job->recheck = true;
    int error = above ? above : name_check_finish(job, node);
    /* Whoever holds a removed directory may open it, as a deleter does on its way back up. */
    bool is_dead = here == -ESTALE && job->removed_before;
    if (error != 0 || (!is_dead && (here != 0 || !(rights & RIGHT_READ))))
        return error ? error : here ? here : -EACCES;

    struct core_open_dir *open_dir = job->request->dir = xzalloc(sizeof(*open_dir));
    open_dir->node = node_ref(node);
    open_dir->credentials = credentials_ref(job_caller(job)->credentials);
    open_dir->is_dead = is_dead;
    open_dir->may_search = rights & RIGHT_EXECUTE;
    open_dir->checked_since = *since == job->began ? *since : 0;
    open_dir->opened = core_tick(core);
    list_append(&dir->open_dirs, &open_dir->link);
    return 0;
}

void pass_close(struct core *core, struct core_open_dir *open_dir)
{
    listing_detach(core, open_dir->listing);
    list_remove(&open_dir->link);
    credentials_unref(open_dir->credentials);
    node_unref(core, open_dir->node);
    free(open_dir);
}

int step_releasedir(struct core_job *job)
{
    struct core_dir *dir = job->node->dir;

    pass_close(job->core, job->request->dir);
    if (dir->last_draft.exists && list_is_empty(&dir->open_dirs)) {
        dir->last_draft.exists = false;
        job->core->host->expire_attr(job->core->host, job->node->id);
    }
    return 0;
}

void pass_close_all(struct core *core)
{
    struct list all;

    list_init(&all);
    list_for_each (dir, &core->dirs, struct core_dir, all_link)
        list_splice(&all, &dir->open_dirs);
    for (struct list *link; (link = list_pop(&all));)
        pass_close(core, container_of(link, struct core_open_dir, link));
}

uint64_t pass_began_or(const struct core_dir *dir, const struct core_process *process, uint64_t now)
{
    const struct core_open_dir *open_dir = process ? dir_reader(dir, process->id) : NULL;

    return open_dir && open_dir->last_read + READING_PAUSE > now ? open_dir->began : now;
}

/* Decides how new the pass's knowledge of the directory must be. */
static void begin_pass(struct core_job *job, struct core_dir *dir)
{
    struct core *core = job->core;
    struct core_open_dir *open_dir = job->request->dir;
    struct core_process *process = job_process(job);
    uint64_t began = job->began, since = 0;

    if (open_dir->opened) {
        since = walk_accepts_since(core, process, dir);
        if (!since && began - open_dir->opened < min_u64(SAME_CALL_GAP, core->stats.round_trip / 8))
            since = open_dir->checked_since;
    }
    job->since = since ? since : began;
    listing_detach(core, open_dir->listing);
    open_dir->listing = NULL;
    open_dir->opened = 0;
    open_dir->began = began;
    dir->is_familiar = true;
    open_dir->reader = process ? process->id : 0;
    process_note_pass(process, dir);
    stat_run_note_pass(core, process, dir);
    walk_visit(core, process, dir, job->since);
}

static int choose_listing(struct core_job *job, struct core_dir *dir)
{
    struct core *core = job->core;
    struct core_listing *listing = dir->listing;
    enum core_verdict verdict = listing_verdict(dir, job->since, job->began);

    if (job->node->flags & NODE_GONE)
        return -ENOENT;
    if (verdict == LISTING_NEEDS_STAMP && !job_result(job, OP_GETATTR))
        return job_send(job,
                        call_new(core, OP_GETATTR, job->node, NULL, job->request->dir->credentials),
                        "to confirm the cached listing");
    /* Those who wait here share the next fetch, which starts after all of them began. */
    if (verdict == LISTING_NEEDS_PAGE || (verdict != LISTING_CURRENT && listing_is_busy(listing)))
        return job_park(job, &dir->waiters);

    if (verdict == LISTING_CURRENT) {
        core->stats.cache_hits++;
        core->stats.shared_fetches += listing_is_busy(listing);
    } else {
        core->stats.cache_misses++;
        listing = fetch_start(
            core, dir, job->request->dir->credentials, process_wants_attrs(core, job_process(job)),
            false, listing ? "the cached listing may be out of date" : "no listing is cached");
    }
    job->request->dir->listing = listing;
    fetch_attach(core, listing);
    return 0;
}

static bool add_dot(struct core_job *job, uint32_t offset)
{
    struct core_node *node = job->node;
    struct core_listed_name dot = {.name = offset == 0 ? "." : "..", .next_offset = offset + 1};

    if (offset == 1 && node->parent)
        node = node->parent;
    dot.found.attr.mode = S_IFDIR;
    dot.found.attr.inode = node_inode(job->core, node);
    return job->request->requester->add_entry(job->request, &dot);
}

static bool add_name(struct core_job *job, struct core_entry *entry, uint32_t slot, uint64_t now)
{
    struct core *core = job->core;
    const struct core_open_dir *open_dir = job->request->dir;
    struct core_node *node = entry_node(entry);
    struct core_listed_name listed = {.name = entry->name,
                                      .next_offset = slot + FIRST_SLOT_OFFSET + 1};
    bool gives_node = node && open_dir->may_search && node != core->root &&
                      !(node->flags & NODE_GONE) && !(entry->flags & ENTRY_SUSPECT) &&
                      !node_size_is_unsure(node);

    if (gives_node) {
        uint64_t lifetime = pass_attr_lifetime(core, node, open_dir->began, now);

        node_describe_by_name(core, node, listed_attr_timeout(core, node, lifetime, slot),
                              &listed.found);
        listed.found.name_lifetime = entry_timeout(core, job->node->dir, entry, now);
    } else {
        listed.found.attr.inode = node ? node_inode(core, node) : entry->inode;
        listed.found.attr.mode = DTTOIF(entry->type);
    }
    if (!job->request->requester->add_entry(job->request, &listed))
        return false;
    if (gives_node) {
        node_hand_out(core, job->node, entry, 0, listed.found.name_lifetime);
        node_tell_kernel(core, node);
        change_review_keeper(core, node);
    }
    return true;
}

static bool lacks_attrs(struct core *core, const struct core_entry *entry, uint64_t began)
{
    return !entry_node(entry) || node_attr_lifetime(core, entry->node, began) == 0;
}

static int read_listing(struct core_job *job, struct core_dir *dir)
{
    struct core *core = job->core;
    struct core_open_dir *open_dir = job->request->dir;
    struct core_listing *listing = open_dir->listing;
    struct core_process *process = job_process(job);
    bool wants_attrs = open_dir->may_search && process_wants_attrs(core, process);
    /* It will need these names for a while, and a lookup of each would wait for the backend. */
    bool deletes = open_dir->may_search && process_deletes_in_bulk(core, process);
    uint64_t now = core_tick(core), offset = job->request->offset;
    bool added = false;

    if (wants_attrs)
        listing_want_attrs(listing);
    if (listing->count == 0 && (listing->fetching || listing->error))
        return listing->fetching ? job_park(job, &dir->waiters) : listing->error;
    dir->last_read = open_dir->last_read = now;
    for (; offset < FIRST_SLOT_OFFSET; offset++, added = true)
        if (!add_dot(job, offset))
            return 0;

    /* A deleter that keeps reopening a directory must not pay for its gaps each time. */
    while (listing->leading_gaps < listing->count &&
           listing->slots[listing->leading_gaps]->state >= ENTRY_ABSENT)
        listing->leading_gaps++;
    for (uint64_t slot = max_u64(offset - FIRST_SLOT_OFFSET, listing->leading_gaps);
         slot < listing->count; slot++) {
        struct core_entry *entry = listing->slots[slot];

        if (entry->state != ENTRY_LIVE)
            continue;
        bool is_wanting = (wants_attrs && lacks_attrs(core, entry, open_dir->began)) ||
                          (deletes && entry->tick + core->config.acdirmin / 2 < now);
        if (is_wanting &&
            stat_run_read_ahead(core, job_caller(job), dir, entry, deletes ? now : open_dir->began))
            return added ? 0 : job_park(job, &dir->waiters);
        if (!add_name(job, entry, slot, now))
            return 0;
        added = true;
    }
    if (added)
        return 0;
    if (listing->fetching)
        return job_park(job, &dir->waiters);
    if (dir->visit.process == open_dir->reader)
        dir->visit.finished = true;
    return listing->error;
}

int step_readdir(struct core_job *job)
{
    struct core *core = job->core;
    struct core_open_dir *open_dir = job->request->dir;
    struct core_dir *dir = job->node->dir;
    const struct core_listing *listing = open_dir->listing;

    if (open_dir->is_dead)
        return core->backend->needs_paths ? -ESTALE : -ENOENT;
    if (job->phase++ == 0) {
        cache_touch(core, dir);
        if (job->request->offset == 0 || !listing)
            begin_pass(job, dir);
    } else if (listing && listing->error == -EACCES && job->request->offset == 0 &&
               job->attempts++ == 0) {
        /* The fetch may have been somebody else's, with fewer rights. */
        listing_detach(core, open_dir->listing);
        open_dir->listing = NULL;
    }

    int result = open_dir->listing ? 0 : choose_listing(job, dir);
    return result != 0 ? result : read_listing(job, dir);
}

#include "stat_run.h"

#include "listing.h"
#include "pass.h"

#include <dirent.h>

/* Misses in a row that pay for one listing call. */
#define MISSES_PER_PAGE 4
/* A large page must save more calls, if nothing says that all of it is wanted. */
#define NAMES_PER_MISS 512
#define INTEREST_TIME (2 * SECOND)
/* By its size attribute: listing such a directory costs little more than a lookup. */
#define SMALL_DIR 8192

/* Without a cache, a page would answer only the request that asked for it. */
static bool pages_can_help(const struct core *core)
{
    return core->config.acregmin > 0 && core->config.acdirmin > 0;
}

static void count_miss(struct core *core, struct dir *dir)
{
    uint64_t now = core_tick(core);

    if (now > dir->last_miss + SECOND + 4 * core->stats.round_trip)
        dir->misses = 0;
    dir->misses++;
    dir->last_miss = now;
}

/* The fetch gets a page for every few misses, so a short run never lists a huge directory. */
static void fetch_for_run(struct job *job, struct dir *dir)
{
    struct core *core = job->core;
    struct listing *listing = dir->listing;

    if (dir->misses % MISSES_PER_PAGE != 0)
        return;
    if (listing && listing->fetching)
        listing_allow_pages(core, listing, 1);
    else if (!listing || listing->ended + core->config.acregmin < dir->last_miss)
        listing_start(core, dir, job_caller(job)->credentials, true, false)->is_for_lookups = true;
}

void stat_run_count(struct job *job, struct dir *dir)
{
    struct core *core = job->core;

    if (!pages_can_help(core) || core->config.lookup_cache == LOOKUP_CACHE_NONE)
        return;
    count_miss(core, dir);
    fetch_for_run(job, dir);

    struct process *process = dir->misses >= MISSES_PER_PAGE ? process_of(job) : NULL;
    if (process)
        process->looks_up_until = dir->last_miss + INTEREST_TIME;
}

/*
 * A process in a run waits for the page that the run has asked for, once. And having had a run in
 * one directory, as git status does, it will have one in the next.
 */
int stat_run_unknown(struct job *job, struct dir *dir)
{
    if (!job->tried_page) {
        bool worth_listing =
            !dir->listing && !dir_is_complete(dir) && dir->node->attr.size <= SMALL_DIR;

        if (!worth_listing && !listing_awaits_page_for_lookups(dir->listing))
            return 0;
        const struct process *process = process_of(job);
        if (!process || process->looks_up_until <= job->began)
            return 0;
        if (worth_listing)
            listing_start(job->core, dir, process->credentials, true, false)->is_for_lookups = true;
        job->tried_page = true;
        job->names_listed = dir->listing ? dir->listing->count : 0;
    }
    bool is_same_page = dir->listing && job->names_listed == dir->listing->count;
    return is_same_page && listing_awaits_page_for_lookups(dir->listing)
               ? job_park(job, &dir->waiters)
               : 0;
}

static bool page_has_expired(const struct core *core, const struct listing_page *page, uint64_t at)
{
    return !page->refreshing &&
           (!page->attrs_read || page->attrs_read + core->config.acregmin <= at);
}

static void refresh(struct job *job, struct dir *dir, struct listing_page *page)
{
    struct core *core = job->core;
    struct process *process = process_of(job);

    dir->misses = 0;
    if (process)
        process->wants_attrs_until = core_tick(core) + INTEREST_TIME;
    listing_refresh_page(core, dir->listing, page, job_caller(job)->credentials);
}

/* Somebody who goes through the listing in order will want the next page too. */
static void refresh_next(struct job *job, struct dir *dir, struct listing_page *page, uint64_t at)
{
    if (page + 1 < dir->listing->pages + dir->listing->page_count &&
        page_has_expired(job->core, page + 1, at))
        refresh(job, dir, page + 1);
}

int stat_run_miss(struct job *job, struct dir *dir, const struct entry *entry)
{
    struct core *core = job->core;
    struct listing_page *page = listing_page_of(dir, entry);

    if (page && page->refreshing)
        return job_park(job, &dir->waiters);
    /* A walk looks up subdirectories without caring about the files beside them. */
    if (job->tried_page || !pages_can_help(core) || (entry->type == DT_DIR && !entry_node(entry)))
        return 0;
    job->tried_page = true;
    count_miss(core, dir);
    if (!page) {
        fetch_for_run(job, dir);
        return 0;
    }

    const struct process *process = process_of(job);
    uint32_t size = listing_page_size(dir->listing, page);
    uint64_t now = dir->last_miss;
    bool is_keen = process_wants_attrs(core, process) || process_deletes_in_bulk(core, process);
    bool is_run = dir->misses >= (is_keen ? 2 : MISSES_PER_PAGE - 1 + size / NAMES_PER_MISS);
    bool is_reader =
        pass_is_held_by(dir, process) ||
        (process && dir->visit.process == process->id && dir->last_read + SECOND > now);
    bool worthwhile = page_has_expired(core, page, now)
                          ? is_run || is_reader
                          : is_run && page->attrs_read < dir->doubted_at;
    if (!worthwhile || size < 2)
        return 0;
    refresh(job, dir, page);
    if (is_reader && !core->backend->cheap_attrs)
        refresh_next(job, dir, page, now);
    return job_park(job, &dir->waiters);
}

/*
 * Whoever has just peeked into a directory and now reads it in earnest has business with its files.
 * A name that the kernel gets without attributes costs a lookup later, and a stat all the same.
 */
void stat_run_note_pass(struct core *core, struct process *process, const struct dir *dir)
{
    uint64_t now = core_tick(core);

    if (process && !core->backend->cheap_attrs && dir->visit.process == process->id &&
        !dir->visit.finished && dir->last_read + SECOND > now)
        process->wants_attrs_until = now + INTEREST_TIME;
}

bool stat_run_read_ahead(struct job *job, struct dir *dir, const struct entry *entry,
                         uint64_t began)
{
    struct core *core = job->core;
    struct listing_page *page = listing_page_of(dir, entry);

    if (!page || !pages_can_help(core))
        return false;
    if (page_has_expired(core, page, began))
        refresh(job, dir, page);
    if (page->refreshing)
        refresh_next(job, dir, page, began);
    return page->refreshing;
}

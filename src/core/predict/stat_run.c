/*
 * Notices runs of lookups and stats in one directory, and reads pages in place of single names.
 * Owns each directory's count of misses. It only starts calls and advises waiting for them: what
 * may answer a request is not decided here. A request waits for one page at most.
 */
#include "stat_run.h"

#include "cache/freshness.h"
#include "calls/fetch.h"

#include <dirent.h>

/* Misses in a row that pay for one listing call. */
#define MISSES_PER_PAGE 4
/* A large page must save more calls, if nothing says that all of it is wanted. */
#define NAMES_PER_MISS 512
#define INTEREST_TIME (2 * SECOND)
/* By its size attribute: listing such a directory costs little more than a lookup. */
#define SMALL_DIR 8192
#define FEW_PAGES 16

/* Without a cache, a page would answer only the request that asked for it. */
static bool pages_can_help(const struct core *core)
{
    return core->config.prefetch && core->config.acregmin > 0 && core->config.acdirmin > 0;
}

static void count_miss(struct core *core, struct core_dir *dir)
{
    uint64_t now = core_tick(core);

    if (now > dir->last_miss + SECOND + 4 * core->stats.round_trip)
        dir->misses = 0;
    dir->misses++;
    dir->last_miss = now;
}

/* The fetch gets a page for every few misses, so a short run never lists a huge directory. */
static void fetch_for_run(struct core *core, const struct core_caller *caller, struct core_dir *dir)
{
    struct core_listing *listing = dir->listing;

    if (dir->misses % MISSES_PER_PAGE != 0)
        return;
    if (listing && listing->fetching)
        fetch_allow_pages(core, listing, 1);
    else if (!listing || listing->ended + core->config.acregmin < dir->last_miss)
        fetch_start(core, dir, caller->credentials, true, false, "a run of lookups")
            ->is_for_lookups = true;
}

void stat_run_count(struct core *core, const struct core_caller *caller, struct core_dir *dir)
{
    if (!pages_can_help(core) || core->config.lookup_cache == LOOKUP_CACHE_NONE)
        return;
    count_miss(core, dir);
    fetch_for_run(core, caller, dir);

    struct core_process *process = dir->misses >= MISSES_PER_PAGE ? process_of(core, caller) : NULL;
    if (process)
        process->looks_up_until = dir->last_miss + INTEREST_TIME;
}

/*
 * A process in a run waits for the page that the run has asked for, once. And having had a run in
 * one directory, as git status does, it will have one in the next.
 */
bool stat_run_unknown(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                      struct core_page_wait *wait)
{
    if (!pages_can_help(core))
        return false;
    if (!wait->tried_page) {
        bool worth_listing =
            !dir->listing && !dir_is_complete(dir) && dir->node->attr.size <= SMALL_DIR;

        if (!worth_listing && !listing_awaits_page_for_lookups(dir->listing))
            return false;
        struct core_process *process = process_of(core, caller);
        if (!process || process->looks_up_until <= core_tick(core))
            return false;
        if (worth_listing)
            fetch_start(core, dir, process->credentials, true, false, "a run of lookups")
                ->is_for_lookups = true;
        wait->tried_page = true;
        wait->names_listed = dir->listing ? dir->listing->count : 0;
    }
    bool is_same_page = dir->listing && wait->names_listed == dir->listing->count;
    return is_same_page && listing_awaits_page_for_lookups(dir->listing);
}

static bool page_has_expired(const struct core *core, const struct core_listing_page *page,
                             uint64_t at)
{
    return !page->refreshing &&
           (!page->attrs_read || page->attrs_read + core->config.acregmin <= at);
}

static void refresh(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                    struct core_listing_page *page)
{
    struct core_process *process = process_of(core, caller);

    dir->misses = 0;
    if (process)
        process->wants_attrs_until = core_tick(core) + INTEREST_TIME;
    fetch_page_again(core, dir->listing, page, caller->credentials);
}

/* Somebody who goes through the listing in order will want the next page too. */
static void refresh_next(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                         struct core_listing_page *page, uint64_t at)
{
    if (page + 1 < dir->listing->pages + dir->listing->page_count &&
        page_has_expired(core, page + 1, at))
        refresh(core, caller, dir, page + 1);
}

/* A page answers lookups only for a moment, so it must come quickly and be the right one. */
static bool helps_lookups(const struct core_listing *listing, const struct core_listing_page *page,
                          uint64_t now)
{
    return page->attrs_read + LOOKUP_TIME <= now && listing->page_time < LOOKUP_TIME / 2 &&
           (listing->page_count <= FEW_PAGES || page == &listing->pages[listing->last_missed_page]);
}

bool stat_run_miss(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                   const struct core_entry *entry, struct core_page_wait *wait)
{
    struct core_listing_page *page = listing_page_of(dir, entry);

    if (page && page->refreshing)
        return true;
    /* A walk looks up subdirectories without caring about the files beside them. */
    if (wait->tried_page || !pages_can_help(core) || (entry->type == DT_DIR && !entry_node(entry)))
        return false;
    wait->tried_page = true;
    count_miss(core, dir);
    if (!page) {
        fetch_for_run(core, caller, dir);
        return false;
    }

    struct core_process *process = process_of(core, caller);
    uint32_t size = listing_page_size(dir->listing, page);
    uint64_t now = dir->last_miss;
    bool is_keen = process_wants_attrs(core, process) || process_deletes_in_bulk(core, process);
    bool is_run = dir->misses >= (is_keen ? 2 : MISSES_PER_PAGE - 1 + size / NAMES_PER_MISS);
    bool is_reader =
        process_holds_pass(process, dir) ||
        (process && dir->visit.process == process->id && dir->last_read + SECOND > now);
    bool worthwhile = page_has_expired(core, page, now)
                          ? is_run || is_reader
                          : is_run && (page->attrs_read < dir->doubted_at ||
                                       helps_lookups(dir->listing, page, now));
    dir->listing->last_missed_page = page - dir->listing->pages;
    if (!worthwhile || size < 2)
        return false;
    refresh(core, caller, dir, page);
    if (is_reader && !core->backend->cheap_attrs)
        refresh_next(core, caller, dir, page, now);
    return true;
}

/*
 * Whoever has just peeked into a directory and now reads it in earnest has business with its files.
 * A name that the kernel gets without attributes costs a lookup later, and a stat all the same.
 */
void stat_run_note_pass(struct core *core, struct core_process *process, const struct core_dir *dir)
{
    uint64_t now = core_tick(core);

    if (process && core->config.prefetch && !core->backend->cheap_attrs &&
        dir->visit.process == process->id && !dir->visit.finished && dir->last_read + SECOND > now)
        process->wants_attrs_until = now + INTEREST_TIME;
}

bool stat_run_read_ahead(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                         const struct core_entry *entry, uint64_t began)
{
    struct core_listing_page *page = listing_page_of(dir, entry);

    if (!page || !pages_can_help(core))
        return false;
    if (page_has_expired(core, page, began))
        refresh(core, caller, dir, page);
    if (page->refreshing)
        refresh_next(core, caller, dir, page, began);
    return page->refreshing;
}

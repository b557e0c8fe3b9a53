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
/* What a name adds to its directory's size, on a typical file system. */
#define BYTES_PER_NAME 32
/* Listing this many names takes about as long as a lookup over a slow link. */
#define NAMES_PER_LOOKUP 1024
/* A listing that tells of missing names may be needed each second, so its bytes count too. */
#define NAMES_PER_MISSING_NAME 64
#define FILLED_DIR_NAMES_MOST 8192

/* Without a cache, a page would answer only the request that asked for it. A draft needs none. */
static bool pages_can_help(const struct core *core, const struct core_dir *dir)
{
    return core->config.prefetch && core->config.acregmin > 0 && core->config.acdirmin > 0 &&
           !dir->draft_attr;
}

static uint64_t names_expected(const struct core_dir *dir)
{
    return max_u64(dir->live, dir->node->attr.size / BYTES_PER_NAME);
}

static bool is_in_same_run(struct core *core, uint64_t tick)
{
    return core_tick(core) <= tick + SECOND + 4 * core->stats.round_trip;
}

static void note_miss(struct core *core, struct core_dir *dir)
{
    if (!is_in_same_run(core, dir->last_miss))
        dir->misses = dir->names_missing = 0;
    dir->last_miss = core_tick(core);
}

static void count_miss(struct core *core, struct core_dir *dir)
{
    note_miss(core, dir);
    dir->misses++;
}

/* A run is likely to go on for as long again. Whoever removes what it finds rarely stops early. */
static bool pays_for_listing(struct core *core, const struct core_caller *caller,
                             const struct core_dir *dir)
{
    if (dir->misses >= MISSES_PER_PAGE + names_expected(dir) / NAMES_PER_LOOKUP)
        return true;
    const struct core_process *process = process_of(core, caller);
    return process && process->removals_in_a_row > 0;
}

/* The fetch gets a page for every few misses, so a short run never lists a huge directory. */
static void fetch_for_run(struct core *core, const struct core_caller *caller, struct core_dir *dir)
{
    struct core_listing *listing = dir->listing;

    if (dir->misses % MISSES_PER_PAGE != 0 || !pays_for_listing(core, caller, dir))
        return;
    if (listing && listing->fetching)
        fetch_allow_pages(core, listing, 1);
    else if (!listing || listing->ended + core->config.acregmin < dir->last_miss)
        fetch_start(core, dir, caller->credentials, true, false, "a run of lookups")
            ->is_for_lookups = true;
}

void stat_run_count(struct core *core, const struct core_caller *caller, struct core_dir *dir)
{
    if (!pages_can_help(core, dir) || core->config.lookup_cache == LOOKUP_CACHE_NONE)
        return;
    count_miss(core, dir);
    fetch_for_run(core, caller, dir);

    struct core_process *process = dir->misses >= MISSES_PER_PAGE ? process_of(core, caller) : NULL;
    if (process)
        process->looks_up_until = dir->last_miss + INTEREST_TIME;
}

void stat_run_count_missing(struct core *core, struct core_dir *dir)
{
    note_miss(core, dir);
    dir->names_missing++;
}

/*
 * The kernel looks each name up before it makes it. A whole index answers those lookups for as long
 * as the stamps of our changes follow on from each other, so one listing may serve for them all.
 */
static bool is_worth_making_whole(struct core *core, const struct core_caller *caller,
                                  const struct core_dir *dir)
{
    const struct core_listing *listing = dir->listing;
    uint64_t names = names_expected(dir);
    bool is_being_filled = is_in_same_run(core, dir->last_change);
    bool others_are_at_work = dir->doubted_at && is_in_same_run(core, dir->doubted_at);
    /* git looks for every name before it makes the first. */
    bool is_in_a_run = (is_being_filled || dir->is_familiar) &&
                       dir->names_missing >= MISSES_PER_PAGE + names / NAMES_PER_MISSING_NAME;
    /* Some servers give no stamp from before a mkdir. One listing mends that. */
    bool has_lost_track = is_being_filled && dir->is_familiar && dir_is_complete(dir) &&
                          dir->whole_at != 0 && !dir->whole_as.known && names <= NAMES_PER_LOOKUP;

    if (listing && (listing->passes > 0 || is_in_same_run(core, listing->started)))
        return false;
    return (is_in_a_run || has_lost_track) && !others_are_at_work &&
           names <= FILLED_DIR_NAMES_MOST && dir->changes_in_flight == 0 &&
           dir_could_lack_names(core, dir) &&
           (rights_known(core, dir->node, caller->credentials) & RIGHT_READ);
}

static bool awaits_page(const struct core_dir *dir, const struct core_page_wait *wait)
{
    return dir->listing && wait->names_listed == dir->listing->count &&
           listing_awaits_page_for_lookups(dir->listing);
}

bool stat_run_missing(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                      struct core_page_wait *wait)
{
    if (!wait->tried_page && pages_can_help(core, dir) &&
        is_worth_making_whole(core, caller, dir)) {
        struct core_listing *listing =
            fetch_start(core, dir, caller->credentials, true, false, "a run of new names");

        listing->is_for_lookups = dir->is_familiar = wait->tried_page = true;
        fetch_allow_pages(core, listing, FEW_PAGES);
        dir->names_missing = 0;
    }
    return wait->tried_page && awaits_page(dir, wait);
}

/*
 * A process in a run waits for the page that the run has asked for, once. And having had a run in
 * one directory, as git status does, it will have one in the next.
 */
bool stat_run_unknown(struct core *core, const struct core_caller *caller, struct core_dir *dir,
                      struct core_page_wait *wait)
{
    if (!pages_can_help(core, dir))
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
    return awaits_page(dir, wait);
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
    if (wait->tried_page || !pages_can_help(core, dir) ||
        (entry->type == DT_DIR && !entry_node(entry)))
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

    if (!page || !pages_can_help(core, dir))
        return false;
    if (page_has_expired(core, page, began))
        refresh(core, caller, dir, page);
    if (page->refreshing)
        refresh_next(core, caller, dir, page, began);
    return page->refreshing;
}

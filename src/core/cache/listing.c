/*
 * Owns listings and the passes' hold on them. A slot never changes once it is filled, and keeps its
 * entry alive. A listing lives as long as its directory, a pass or a call refers to it.
 */
#include "listing.h"

#include "cache/budget.h"
#include "cache/waiters.h"

/* A paused fetch keeps removed names in the index, so it is not kept for long. */
#define PAUSE_LIMIT (5 * SECOND)
/* Beyond this, asking about each new name costs more than reading the directory again. */
#define ADDED_NAMES_KEPT 16

void listing_end_fetch(struct core *core, struct core_listing *listing, int error)
{
    if (!listing->fetching)
        return;
    listing->fetching = false;
    listing->error = error;
    listing->ended = core_tick(core);
    credentials_unref(listing->fetch->credentials);
    free(listing->fetch->trail);
    free(listing->fetch);
    listing->fetch = NULL;
    waiters_wake(core, &listing->dir->waiters);
}

void listing_unref(struct core *core, struct core_listing *listing)
{
    if (--listing->references > 0)
        return;
    for (uint32_t i = 0; i < listing->count; i++)
        entry_unref(core, listing->slots[i]);
    cache_refund(core, sizeof(*listing));
    if (listing->capacity)
        cache_refund(core, listing->capacity * sizeof(*listing->slots));
    free(listing->slots);
    free(listing->pages);
    free(listing);
}

void listing_drop(struct core *core, struct core_dir *dir)
{
    struct core_listing *listing = dir->listing;

    if (!listing)
        return;
    /* Passes are left unfinished only when the directory itself has been removed. */
    listing_end_fetch(core, listing, -ENOENT);
    dir->listing = NULL;
    listing_unref(core, listing);
}

void listing_resize(struct core *core, struct core_listing *listing, uint32_t capacity)
{
    if (listing->capacity)
        cache_refund(core, listing->capacity * sizeof(*listing->slots));
    listing->slots = xreallocarray(listing->slots, capacity, sizeof(*listing->slots));
    listing->capacity = capacity;
    if (capacity)
        cache_charge(core, capacity * sizeof(*listing->slots));
}

void listing_append(struct core *core, struct core_listing *listing, struct core_entry *entry)
{
    if (listing->count == listing->capacity)
        listing_resize(core, listing, listing->count + listing->count / 2 + 1);
    entry->references++;
    listing->slots[listing->count++] = entry;
}

void listing_want_attrs(struct core_listing *listing)
{
    if (listing->fetching)
        listing->fetch->want_attrs = true;
}

bool listing_is_busy(const struct core_listing *listing)
{
    return listing && listing->fetching && listing->passes > 0;
}

bool listing_awaits_first_page(const struct core_listing *listing)
{
    return listing && listing->fetching && listing->version.mode == 0;
}

bool listing_awaits_page_for_lookups(const struct core_listing *listing)
{
    return listing && listing->fetching && listing->fetch->in_flight && listing->is_for_lookups;
}

bool listing_is_fragile(const struct core_listing *listing)
{
    return listing_is_busy(listing) && listing->fetch->fragile;
}

void listing_detach(struct core *core, struct core_listing *listing)
{
    if (!listing)
        return;
    /* Later readers may be waiting to replace it. */
    if (--listing->passes == 0)
        waiters_wake(core, &listing->dir->waiters);
    if (--listing->dir->passes == 0)
        cache_unpinned(core, listing->dir);
    listing_unref(core, listing);
}

void listing_edited(struct core *core, struct core_dir *dir, bool incomplete)
{
    struct core_listing *listing = dir->listing;
    uint64_t now = core_tick(core);

    if (!listing)
        return;
    listing->is_outdated |= incomplete;
    if (incomplete && !listing->superseded_at)
        listing->superseded_at = now;
    if (listing->fetching && !listing->fetch->in_flight &&
        listing->fetch->last_reply + PAUSE_LIMIT < now)
        listing_drop(core, dir);
}

/* One that is being read takes none, since a pass must leave out what is made after it began. */
void listing_add_name(struct core *core, struct core_dir *dir, struct core_entry *entry)
{
    struct core_listing *listing = dir->listing;

    if (!listing || listing->is_outdated || listing->fetching || listing->passes > 0 ||
        core->backend->ignores_case || listing->count >= LISTING_MAX ||
        listing->added_here >= ADDED_NAMES_KEPT) {
        listing_edited(core, dir, true);
        return;
    }
    listing->added_here++;
    entry->page = listing->first_page;
    listing_append(core, listing, entry);
}

bool listing_has_passed(const struct core_listing *listing, const struct core_entry *entry)
{
    return entry && entry->page >= listing->first_page && (entry->flags & ENTRY_FETCHED);
}

struct core_listing_page *listing_page_of(const struct core_dir *dir,
                                          const struct core_entry *entry)
{
    const struct core_listing *listing = dir->listing;

    if (!listing || !listing_has_passed(listing, entry) ||
        entry->page - listing->first_page >= listing->page_count)
        return NULL;
    return &listing->pages[entry->page - listing->first_page];
}

uint32_t listing_page_size(const struct core_listing *listing, const struct core_listing_page *page)
{
    bool is_last = page == &listing->pages[listing->page_count - 1];

    return (is_last ? listing->count : page[1].first_slot) - page->first_slot;
}

void entry_unref(struct core *core, struct core_entry *entry)
{
    if (--entry->references > 0)
        return;
    cache_refund(core, entry_bytes(entry->name) + BUCKET_BYTES);
    free(entry);
}

const struct core_open_dir *dir_reader(const struct core_dir *dir, uint64_t process)
{
    if (!process)
        return NULL;
    /* Newest first. */
    for (struct list *link = dir->open_dirs.prev; link != &dir->open_dirs; link = link->prev) {
        const struct core_open_dir *open_dir = container_of(link, struct core_open_dir, link);
        if (open_dir->listing && open_dir->reader == process)
            return open_dir;
    }
    return NULL;
}

uint32_t listing_slot_of(const struct core_listing *listing, const struct core_entry *entry)
{
    const struct core_listing_page *page = listing_page_of(listing->dir, entry);
    uint32_t first = page ? page->first_slot : 0;

    for (uint32_t i = 0; page && i < listing_page_size(listing, page); i++)
        if (listing->slots[first + i] == entry)
            return first + i;
    return first;
}

/*
 * A listing is the outcome of one fetch: entries in the order of their arrival. It only grows, so
 * a position in it never moves, and a removed name is a gap. A directory has one fetch at a time.
 * Older listings live on for as long as passes read them.
 */
#pragma once

#include "call.h"

/* Where one reply's entries came from, so that their attributes can be read again together. */
struct listing_page {
    uint64_t cookie, verifier;
    uint64_t attrs_read; /* 0 if it brought names only */
    uint32_t first_slot;
    bool refreshing;
};

struct listing {
    struct dir *dir;
    unsigned references, passes;

    struct entry **slots;
    uint32_t count, capacity;
    uint32_t leading_gaps;
    struct listing_page *pages;
    uint32_t page_count, first_page;

    uint64_t started, ended;
    int error;
    bool fetching; /* until the end or an error; it may be paused */

    struct attr version;    /* the directory's, when the fetch began; `mode` is 0 until page one */
    uint64_t trusted_until; /* while an equal version proves that the listing is current */
    uint64_t superseded_at; /* it lacks a name that passes begun after this must show */
    bool edited;
    bool is_for_lookups; /* a run of them started it */

    struct fetch *fetch;
};

/* The most names that one directory may list. Offsets must stay below 2^31. */
#define LISTING_MAX 50000000

/* Starts a fetch in place of the directory's listing, which no pass may be waiting on. */
struct listing *listing_start(struct core *core, struct dir *dir, struct credentials *credentials,
                              bool want_attrs, bool background);
/* A fetch that no pass reads pauses after one page. This lets it have more. */
void listing_allow_pages(struct core *core, struct listing *listing, unsigned pages);
/* The pages that are not yet asked for will bring attributes. */
void listing_want_attrs(struct listing *listing);
/* Whether a fetch that passes depend on is under way. */
bool listing_is_busy(const struct listing *listing);
bool listing_awaits_first_page(const struct listing *listing);
/* Whether a page is on its way of a fetch that a run of lookups started. */
bool listing_awaits_page_for_lookups(const struct listing *listing);
/* Whether changes must wait for it, because each might make it start again. */
bool listing_is_fragile(const struct listing *listing);
/* Whether an unchanged directory would prove the listing current. */
bool listing_is_trusted(const struct listing *listing, uint64_t now);

void listing_attach(struct core *core, struct listing *listing);
void listing_detach(struct core *core, struct listing *listing);
/* Lets go of the directory's listing. Passes keep reading it. */
void listing_drop(struct core *core, struct dir *dir);
/* The directory was changed through the mount. `incomplete`: the listing may now lack a name. */
void listing_edited(struct core *core, struct dir *dir, bool incomplete);

/* The page of the directory's listing that brought this entry, or NULL. */
struct listing_page *listing_page_of(const struct dir *dir, const struct entry *entry);
uint32_t listing_page_size(const struct listing *listing, const struct listing_page *page);
/* Reads a page's attributes again, and wakes the directory. */
void listing_refresh_page(struct core *core, struct listing *listing, struct listing_page *page,
                          struct credentials *credentials);

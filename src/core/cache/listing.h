/*
 * A listing is the outcome of one fetch: entries in the order of their arrival. It only grows, so
 * a position in it never moves, and a removed name is a gap. A directory has one fetch at a time.
 * Older listings live on for as long as passes read them.
 */
#pragma once

#include "cache/dir.h"

/* Where one reply's entries came from, so that their attributes can be read again together. */
struct core_listing_page {
    uint64_t cookie, verifier;
    uint64_t attrs_read; /* 0 if it brought names only */
    uint32_t first_slot;
    bool refreshing;
};

struct core_position {
    uint64_t cookie, verifier;
    bool overlaps; /* the page from here must begin with a name that has been passed */
};

/* How far the backend has been read; see calls/fetch.c. */
struct core_fetch {
    struct backend_credentials *credentials;
    const char *why;
    bool want_attrs, background, in_flight;
    bool fragile;        /* the server has refused a page, perhaps for a change of ours */
    unsigned allowance;  /* pages that may be read while no pass is attached */
    uint64_t last_asked; /* the page that was last taken */
    uint64_t last_reply;

    struct core_position *trail; /* from the start to the next page; never empty */
    size_t depth, trail_capacity;
    unsigned idle_pages, stale_replies;
};

enum core_contents_kind {
    CONTENTS_OF_FILES,
    CONTENTS_OF_LINKS,
    CONTENTS_KIND_COUNT
};

/* How far a listing's files or links have been fetched for a process; see predict/reader.c. */
struct core_sweep {
    uint64_t process;
    uint32_t first, passed; /* slots */
};

struct core_listing {
    struct core_dir *dir;
    unsigned references, passes;

    struct core_entry **slots;
    uint32_t count, capacity;
    uint32_t leading_gaps;
    struct core_listing_page *pages;
    uint32_t page_count, first_page, last_missed_page;
    uint64_t page_time; /* how long the latest took to come */

    uint64_t started, ended;
    int error;
    bool fetching; /* until the end or an error; it may be paused */

    struct backend_attr
        version;            /* the directory's, when the fetch began; `mode` is 0 until page one */
    uint64_t trusted_until; /* while an equal version proves that the listing is current */
    uint64_t superseded_at; /* it lacks a name that passes begun after this must show */
    uint64_t carried_at;    /* when a change made here last moved `version` on, or 0 */
    uint32_t added_here;    /* names that such changes appended; no page has their attributes */
    bool is_outdated;       /* no stamp can confirm it any more */
    bool is_for_lookups;    /* a run of them started it */

    struct core_sweep sweeps[CONTENTS_KIND_COUNT];
    struct core_sweep xattr_sweep; /* see predict/xattr_run.c */
    struct core_fetch *fetch;
};

/* The most names that one directory may list. Offsets must stay below 2^31. */
#define LISTING_MAX 50000000

void listing_unref(struct core *core, struct core_listing *listing);
void listing_resize(struct core *core, struct core_listing *listing, uint32_t capacity);
void listing_end_fetch(struct core *core, struct core_listing *listing, int error);
/* Whether the listing's fetch has passed this entry in its present place. */
bool listing_has_passed(const struct core_listing *listing, const struct core_entry *entry);

/* The pages that are not yet asked for will bring attributes. */
void listing_want_attrs(struct core_listing *listing);
/* Whether a fetch that passes depend on is under way. */
bool listing_is_busy(const struct core_listing *listing);
bool listing_awaits_first_page(const struct core_listing *listing);
/* Whether a page is on its way of a fetch that a run of lookups started. */
bool listing_awaits_page_for_lookups(const struct core_listing *listing);
/* Whether changes must wait for it, because each might make it start again. */
bool listing_is_fragile(const struct core_listing *listing);

void listing_detach(struct core *core, struct core_listing *listing);
/* Lets go of the directory's listing. Passes keep reading it. */
void listing_drop(struct core *core, struct core_dir *dir);
/* The directory was changed through the mount. `incomplete`: the listing may now lack a name. */
void listing_edited(struct core *core, struct core_dir *dir, bool incomplete);
/* A name was made through the mount. The listing takes it, or else is outdated. */
void listing_add_name(struct core *core, struct core_dir *dir, struct core_entry *entry);

/* Gives the entry a slot at the end. */
void listing_append(struct core *core, struct core_listing *listing, struct core_entry *entry);

/* The page of the directory's listing that brought this entry, or NULL. */
struct core_listing_page *listing_page_of(const struct core_dir *dir,
                                          const struct core_entry *entry);
/* The entry's slot in its directory's listing, or else one near it. */
uint32_t listing_slot_of(const struct core_listing *listing, const struct core_entry *entry);
uint32_t listing_page_size(const struct core_listing *listing,
                           const struct core_listing_page *page);

/* Listings keep a retired entry alive, as a gap. */
void entry_unref(struct core *core, struct core_entry *entry);

/* An open directory, and the pass that it is making. */
struct core_open_dir {
    struct list link;
    struct core_node *node;
    struct backend_credentials *credentials;
    bool may_search;
    bool is_dead; /* it was gone when it was opened, so nobody has judged the right to read it */
    uint64_t checked_since, opened; /* 0 once a pass has begun */

    struct core_listing *listing; /* NULL until the pass has one */
    uint64_t reader;              /* the id of the process that began it */
    uint64_t began, last_read;
};

/* A handle that is still open, on which the process with this id has listed the directory. */
const struct core_open_dir *dir_reader(const struct core_dir *dir, uint64_t process);

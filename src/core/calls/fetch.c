/*
 * Owns the fetches. A directory has one at a time, with one page in flight. It lists each name
 * once, and ends in an error unless it has passed every name that was there throughout.
 *
 * Some servers' cookies are positions, which shift when an earlier name is removed, so that the
 * next page skips names. To notice that, each page is asked for from a little before the end of the
 * last. It must then begin with a name that the fetch has already passed; if it does not, the fetch
 * steps back a page.
 */
#include "fetch.h"

#include "cache/budget.h"
#include "cache/freshness.h"
#include "cache/path.h"
#include "cache/special_names.h"
#include "calls/stand_in.h"

#define MORE_PAGES 1
#define OVERLAP 8
#define STALE_RETRIES 3
#define LARGE_LISTING 50000
/* Pages that may bring nothing new: this many, and more for each page that did. */
#define IDLE_PAGES 64
#define IDLE_PAGES_PER_PAGE 16

static void push_position(struct core_fetch *fetch, struct core_position position)
{
    if (fetch->depth == fetch->trail_capacity) {
        fetch->trail_capacity = 2 * fetch->trail_capacity + 2;
        fetch->trail = xreallocarray(fetch->trail, fetch->trail_capacity, sizeof(*fetch->trail));
    }
    fetch->trail[fetch->depth++] = position;
}

static struct core_call *page_call(struct core *core, struct core_listing *listing, uint64_t cookie,
                                   uint64_t verifier, struct backend_credentials *credentials)
{
    struct core_call *call = call_new(core, OP_LIST, listing->dir->node, NULL, credentials);

    call->op.page.cookie = cookie;
    call->op.page.verifier = verifier;
    call->context = listing;
    listing->references++;
    return call;
}

static void page_arrived(struct core_call *call);

/* A fetch goes on as any of its readers who has a ticket. False if it has not changed hands. */
static bool hand_over(struct core *core, struct core_listing *listing)
{
    struct core_fetch *fetch = listing->fetch;

    if (backend_knows(core->backend, fetch->credentials->uid))
        return false;
    list_for_each (open_dir, &listing->dir->open_dirs, struct core_open_dir, link) {
        if (open_dir->listing == listing &&
            backend_knows(core->backend, open_dir->credentials->uid)) {
            credentials_unref(fetch->credentials);
            fetch->credentials = credentials_ref(open_dir->credentials);
            return true;
        }
    }
    return false;
}

static void continue_fetch(struct core *core, struct core_listing *listing)
{
    struct core_fetch *fetch = listing->fetch;

    if (!fetch || fetch->in_flight)
        return;
    if (listing->passes == 0 && fetch->allowance == 0 && !listing_awaits_first_page(listing))
        return;
    if (fetch->allowance > 0)
        fetch->allowance--;
    hand_over(core, listing);

    const struct core_position *next = &fetch->trail[fetch->depth - 1];
    struct core_call *call =
        page_call(core, listing, next->cookie, next->verifier, fetch->credentials);
    call->op.page.want_attrs = fetch->want_attrs;
    call->op.background = fetch->background && listing->passes == 0;
    call->done = page_arrived;
    fetch->in_flight = true;
    call_send(call, listing->passes > 0 ? "a pass needs the next page" : fetch->why);
    if (listing->started == 0)
        listing->started = call->sent;
}

struct core_listing *fetch_start(struct core *core, struct core_dir *dir,
                                 struct backend_credentials *credentials, bool want_attrs,
                                 bool background, const char *why)
{
    struct core_listing *listing = xzalloc(sizeof(*listing));

    assert(!listing_is_busy(dir->listing));
    listing_drop(core, dir);
    dir->listing = listing;
    listing->dir = dir;
    listing->references = 1;
    listing->first_page = ++dir->pages_made;
    listing->fetching = true;
    listing->fetch = xzalloc(sizeof(*listing->fetch));
    listing->fetch->credentials = credentials_ref(credentials);
    listing->fetch->want_attrs = want_attrs;
    listing->fetch->background = background;
    listing->fetch->why = why;
    push_position(listing->fetch, (struct core_position){0});
    core->stats.fetches++;
    cache_charge(core, sizeof(*listing));
    cache_touch(core, dir);
    fetch_allow_pages(core, listing, 1);
    return listing;
}

void fetch_allow_pages(struct core *core, struct core_listing *listing, unsigned pages)
{
    if (!listing->fetching)
        return;
    listing->fetch->allowance += pages;
    continue_fetch(core, listing);
}

void fetch_attach(struct core *core, struct core_listing *listing)
{
    listing->references++;
    listing->passes++;
    listing->dir->passes++;
    continue_fetch(core, listing);
}

/* A name that was removed and made again may lie anywhere, so it must also be the same file. */
static bool is_anchor(struct core *core, const struct core_listing *listing,
                      const struct backend_page_entry *found)
{
    const struct core_entry *entry = dir_find(listing->dir, found->name);
    const struct core_node *dir = listing->dir->node, *node = entry_node(entry);

    if (!listing_has_passed(listing, entry))
        return false;
    /* A mount point is listed with the number of the directory that it covers. */
    if (node)
        return node->attr.inode == found->attr.inode || (node_is_dir(node) && !found->attr.mode);
    return entry->inode == node_map_inode(core, dir, dir->attr.volume, found->attr.inode);
}

/* Hidden names are not in the index, so they cannot show that a page joins the last. */
static bool may_have_skipped(struct core *core, const struct core_listing *listing,
                             const struct core_call *call)
{
    const struct core_fetch *fetch = listing->fetch;
    const struct backend_page *page = &call->op.page;

    if (fetch->depth == 1)
        return false;
    /* With no overlap to go by, our own removals at least must not cause a skip. */
    if (!fetch->trail[fetch->depth - 1].overlaps)
        return listing->dir->changes_in_flight > 0 || listing->dir->last_change > fetch->last_asked;
    for (size_t i = 0; i < page->count; i++)
        if (!name_is_hidden(core, page->entries[i].name))
            return !is_anchor(core, listing, &page->entries[i]);
    return true;
}

/* Gives the number of names that were new to the listing. */
static uint32_t add_entries(struct core *core, struct core_listing *listing,
                            const struct core_call *call)
{
    const struct backend_page *page = &call->op.page;
    struct core_dir *dir = listing->dir;
    uint32_t serial = listing->first_page + listing->page_count, first_slot = listing->count;
    uint32_t added = 0;

    if (listing->count + page->count > listing->capacity)
        listing_resize(core, listing, listing->count + listing->count / 2 + page->count);
    for (size_t i = 0; i < page->count; i++) {
        const struct backend_page_entry *found = &page->entries[i];

        if (i % LEARNT_TOGETHER == 0)
            dir_prepare_to_learn(core, dir, found, page->count - i);
        if (name_is_hidden(core, found->name)) {
            orphan_reap(core, dir, found->name, listing->fetch->credentials);
            continue;
        }
        struct core_entry *entry = dir_learn(core, dir, found, call->sent);
        /* A name that was given a new file meanwhile may lie elsewhere now. */
        bool in_place = entry->tick <= call->sent || entry->state != ENTRY_LIVE;
        if (entry->page < listing->first_page) {
            entry->flags &= ~ENTRY_FETCHED;
            entry->page = serial;
            listing_append(core, listing, entry);
            added++;
        }
        if (in_place)
            entry->flags |= ENTRY_FETCHED;
    }
    if (added == 0)
        return 0;

    listing->pages =
        xreallocarray(listing->pages, listing->page_count + 1, sizeof(*listing->pages));
    listing->pages[listing->page_count++] = (struct core_listing_page){
        .cookie = listing->fetch->trail[listing->fetch->depth - 1].cookie,
        .verifier = listing->fetch->trail[listing->fetch->depth - 1].verifier,
        .attrs_read = page->want_attrs || core->backend->cheap_attrs ? call->sent : 0,
        .first_slot = first_slot,
    };
    dir->pages_made = serial;
    return added;
}

/* Resumes so that the next page repeats names that are likely to be still there. */
static struct core_position next_position(struct core *core, const struct backend_page *page)
{
    size_t resume = page->count - 1 - min_u64(OVERLAP, page->count / 2);
    struct core_position position = {page->entries[resume].cookie, page->verifier, false};

    for (size_t i = resume + 1; i < page->count; i++)
        position.overlaps = position.overlaps || !name_is_hidden(core, page->entries[i].name);
    /* A server that repeats entries itself would otherwise be asked for this page for ever. */
    if (position.cookie == page->cookie)
        position.overlaps = false;
    if (!position.overlaps)
        position.cookie = page->entries[page->count - 1].cookie;
    return position;
}

static int give_up(struct core *core, struct core_listing *listing, int error, const char *why)
{
    AUTO_FREE char *path = node_path(core, listing->dir->node, NULL, true);

    log_warning("cannot list /%s: %s", path, why);
    return error;
}

/* Gives 0 when the listing is complete, WAIT when it goes on, or an error. */
static int take_page(struct core *core, struct core_listing *listing, const struct core_call *call)
{
    struct core_fetch *fetch = listing->fetch;
    const struct backend_page *page = &call->op.page;
    uint32_t added = 0;

    /*
     * A server may fail a page because a name in it vanished meanwhile. And ENOENT must never
     * reach the reader, whose libc takes it for the end of the directory.
     */
    bool lost_a_race =
        call->op.error == -ENOENT || (call->op.error == -ESTALE && !core->backend->needs_paths &&
                                      ++fetch->stale_replies <= STALE_RETRIES);

    if (error_is_about_ticket(call->op.error) && hand_over(core, listing))
        return MORE_PAGES;
    /* A directory that is reached by its path may only have been renamed, and be full of names. */
    if (call->op.error == -ESTALE && !core->backend->needs_paths &&
        dir_fate(call->target) == FATE_REMOVED)
        return -ENOENT;
    if (call->op.error != 0 && call->op.error != -ESPIPE && !lost_a_race)
        return call->op.error;
    if (listing->count + page->count > LISTING_MAX)
        return give_up(core, listing, -EOVERFLOW, "it has more than 50,000,000 names");

    if (lost_a_race) {
        fetch->fragile = true;
    } else if (call->op.error == -ESPIPE) {
        fetch->depth = 1;
        fetch->fragile = true;
    } else if (may_have_skipped(core, listing, call)) {
        fetch->depth--;
    } else {
        if (listing->version.mode == 0)
            listing_note_version(core, listing, &call->op.dir_attr);
        added = add_entries(core, listing, call);
        if (page->end)
            return 0;
        if (page->count > 0)
            push_position(fetch, next_position(core, page));
        fetch->last_asked = call->sent;
        fetch->stale_replies = 0;
    }
    /* Pages that a slow change of our own makes us read again are not the server's fault. */
    if (added == 0 && listing->dir->changes_in_flight == 0 &&
        ++fetch->idle_pages > IDLE_PAGES + IDLE_PAGES_PER_PAGE * listing->page_count)
        return give_up(core, listing, -EIO, "the server's listing does not advance");
    return MORE_PAGES;
}

static void page_arrived(struct core_call *call)
{
    struct core *core = call->core;
    struct core_listing *listing = call->context;

    if (listing->fetching) {
        listing->fetch->in_flight = false;
        listing->fetch->last_reply = core_tick(core);
        listing->page_time = listing->fetch->last_reply - call->sent;

        int result = take_page(core, listing, call);
        if (result == MORE_PAGES)
            continue_fetch(core, listing);
        else
            listing_end_fetch(core, listing, result);
        if (result == 0) {
            listing_resize(core, listing, listing->count);
            dir_learn_complete(core, listing->dir, listing->started, listing->first_page);
            dir_note_whole(listing->dir, &listing->version, listing->started);
            /* Megabytes of replies have left holes between the entries. */
            if (listing->count >= LARGE_LISTING)
                cache_trim_now(core);
        }
    }
    listing_unref(core, listing);
}

static void page_refreshed(struct core_call *call)
{
    struct core_listing *listing = call->context;
    struct core_listing_page *page = &listing->pages[call->index];

    page->refreshing = false;
    page->attrs_read = call->sent;
    listing->page_time = core_tick(call->core) - call->sent;
    for (size_t i = 0; call->op.error == 0 && i < call->op.page.count; i++) {
        const struct backend_page_entry *found = &call->op.page.entries[i];

        if (!name_is_hidden(call->core, found->name))
            dir_learn(call->core, listing->dir, found, call->sent);
    }
    listing_unref(call->core, listing);
}

void fetch_page_again(struct core *core, struct core_listing *listing,
                      struct core_listing_page *page, struct backend_credentials *credentials)
{
    struct core_call *call = page_call(core, listing, page->cookie, page->verifier, credentials);

    page->refreshing = true;
    call->op.page.want_attrs = true;
    call->index = page - listing->pages;
    call->done = page_refreshed;
    call_send(call, "a page in place of many lookups or stats");
}

/*
 * Owns the walks. One begins when a process lists a directory and then one of its subdirectories,
 * or two siblings one after the other. The directories that it may come to are kept as stops in
 * depth-first order, and those just after the last one that it came to are read ahead. Reading one
 * costs a credit, and only arrivals earn credits, so what a walk wastes is in proportion to what it
 * uses. After a pause, or when it grows old, a stop is read or confirmed again before it serves.
 */
#include "walk.h"

#include "cache/budget.h"
#include "cache/freshness.h"
#include "cache/waiters.h"
#include "calls/access.h"
#include "calls/fetch.h"
#include "calls/window.h"
#include "predict/siblings.h"

#define IDLE_TIME (5 * SECOND)
#define FIRST_CREDITS 4
#define CREDITS_PER_HIT 3
#define REACH_MOST 256
/* What is renewed is renewed a second before it expires, and this many stops ahead at least. */
#define RENEWAL_AGE (WALK_TIME - SECOND)
#define RENEWAL_REACH 16
#define IN_FLIGHT_MOST 64
#define NAMES_AHEAD_MOST 50000
#define CACHE_BYTES_PER_STOP 2048
#define AHEAD_OF_WALK "reading ahead of a walk"

struct core_stop {
    struct list link;
    struct core_waiter waiter; /* for replies about its directory */
    struct core_walk *walk;
    struct core_node *node;
    unsigned depth;
    uint64_t read_at; /* 0 until it is read ahead */
    uint32_t slots_expanded;
    bool reached; /* the process has listed it, or tried to remove it */
    bool visited; /* the former */
    bool in_flight;
};

struct core_walk {
    struct core *core;
    struct core_process *process;
    uint64_t id, resumed_at;
    struct list stops;
    size_t stop_count;
    struct core_stop *cursor; /* the last one that the process came to */
    unsigned credits, reach;
    struct loop_timer idle;
};

static void land(struct core_stop *stop)
{
    stop->walk->core->dirs_being_read_ahead -= stop->in_flight;
    stop->in_flight = false;
}

static void stop_free(struct core_stop *stop)
{
    land(stop);
    list_remove(&stop->link);
    list_remove(&stop->waiter.link);
    stop->walk->stop_count--;
    if (stop->node->dir->stop == stop)
        stop->node->dir->stop = NULL;
    node_unref(stop->walk->core, stop->node);
    free(stop);
}

void walk_end(struct core_process *process)
{
    struct core_walk *walk = process->walk;

    if (!walk)
        return;
    for (struct list *link; (link = list_pop(&walk->stops));)
        stop_free(container_of(link, struct core_stop, link));
    loop_stop_timer(walk->core->loop, &walk->idle);
    process->walk = NULL;
    free(walk);
}

static void went_idle(struct loop_timer *timer)
{
    walk_end(container_of(timer, struct core_walk, idle)->process);
}

static void progressed(struct core_waiter *waiter);

static struct core_stop *stop_new(struct core_walk *walk, struct core_node *node, unsigned depth,
                                  struct list *after)
{
    struct core_stop *stop = xzalloc(sizeof(*stop));

    stop->walk = walk;
    stop->node = node_ref(node);
    stop->depth = depth;
    list_insert_after(after, &stop->link);
    walk->stop_count++;
    dir_of(walk->core, node)->stop = stop;
    stop->waiter.woken = progressed;
    waiter_park(&stop->waiter, &node->dir->waiters);
    return stop;
}

/* The first stop is the one that the walk passed by longest ago. */
static bool make_room(struct core_walk *walk, const struct core_stop *parent,
                      const struct list *place)
{
    const struct core_stop *first = container_of(walk->stops.next, struct core_stop, link);

    if (walk->stop_count <
        max_u64(REACH_MOST, walk->core->config.cache_size / CACHE_BYTES_PER_STOP))
        return true;
    if (first == walk->cursor || first == parent || &first->link == place)
        return false;
    stop_free(container_of(list_pop(&walk->stops), struct core_stop, link));
    return true;
}

/* Adds the subdirectories that the stop's listing has brought since the last time. */
static void expand(struct core_stop *stop)
{
    struct core_walk *walk = stop->walk;
    const struct core_listing *listing = stop->node->dir->listing;
    struct list *place = &stop->link;

    if (!listing || stop->slots_expanded >= listing->count)
        return;
    while (stop->slots_expanded > 0 && place->next != &walk->stops &&
           container_of(place->next, struct core_stop, link)->depth > stop->depth)
        place = place->next;
    for (; stop->slots_expanded < listing->count; stop->slots_expanded++) {
        struct core_node *node = entry_subdirectory(listing->slots[stop->slots_expanded]);

        if (!node || (node->dir && (node->dir->visit.walk == walk->id ||
                                    (node->dir->stop && node->dir->stop->walk == walk))))
            continue;
        if (!make_room(walk, stop, place))
            break;
        place = &stop_new(walk, node, stop->depth + 1, place)->link;
    }
}

static void fetch_stop(struct core_stop *stop)
{
    struct core *core = stop->walk->core;
    const struct core_process *process = stop->walk->process;
    struct core_dir *dir = stop->node->dir;

    if (listing_is_busy(dir->listing) || listing_awaits_first_page(dir->listing))
        return;
    stop->slots_expanded = 0;
    dir->is_familiar = true;
    fetch_start(core, dir, process->credentials, process_wants_attrs(core, process), true,
                AHEAD_OF_WALK);
}

/* A listing that only needs confirming will do, unless the walk would then miss its attributes. */
static bool may_be_enough(struct core *core, const struct core_process *process,
                          const struct core_listing *listing, uint64_t now)
{
    if (!listing_is_trusted(listing, now))
        return false;
    return !process_wants_attrs(core, process) || listing->page_count == 0 ||
           listing->pages[0].attrs_read + core->config.acregmin > now;
}

static void read_ahead(struct core_stop *stop)
{
    struct core_walk *walk = stop->walk;
    struct core *core = walk->core;
    struct core_dir *dir = stop->node->dir;

    land(stop);
    walk->credits--;
    stop->read_at = core_tick(core);
    stop->in_flight = true;
    core->dirs_being_read_ahead++;
    core->stats.dirs_read_ahead++;
    dir->visit = (struct core_visit){walk->process->id, walk->id, stop->read_at, .is_ahead = true};
    if (!may_be_enough(core, walk->process, dir->listing, stop->read_at))
        fetch_stop(stop);
    access_ask(core, stop->node, walk->process->credentials, stop->read_at, AHEAD_OF_WALK);
}

static bool may_send(const struct core_walk *walk)
{
    const struct core *core = walk->core;

    return walk->credits > 0 && !core->shutting_down && !cache_is_full(core) &&
           core->dirs_being_read_ahead < IN_FLIGHT_MOST && window_may_read_ahead(core);
}

static bool is_removed(const struct core_stop *stop)
{
    return (stop->node->flags & NODE_GONE) || entry_is(stop->node->entry, ENTRY_REMOVING);
}

/* Goes round the end of the list, since some programs take directories in an order of their own. */
static void pump(struct core_walk *walk)
{
    uint64_t now = core_tick(walk->core), names = 0;
    struct list *link = walk->cursor->link.next;
    bool has_slowed = false;

    for (unsigned seen = 0; link != &walk->cursor->link && seen < walk->reach &&
                            names < NAMES_AHEAD_MOST && may_send(walk);
         link = link->next, seen++) {
        if (link == &walk->stops)
            continue;
        struct core_stop *stop = container_of(link, struct core_stop, link);
        const struct core_dir *dir = stop->node->dir;

        if (stop->visited || dir->stop != stop || is_removed(stop))
            continue;
        /* An rmdir is followed by that of a sibling, long before anything below is wanted. */
        if (!walk->cursor->visited && stop->depth > walk->cursor->depth)
            continue;
        if (stop->read_at <= walk->process->resumed_at) {
            read_ahead(stop);
        } else if (stop->in_flight || stop->read_at + RENEWAL_AGE > now) {
            names += dir->listing ? dir->listing->count : 0;
        } else {
            /* It was read too far ahead. */
            if (!has_slowed && walk->reach > RENEWAL_REACH)
                walk->reach = max_u64(walk->reach / 2, RENEWAL_REACH);
            has_slowed = true;
            if (seen < walk->reach)
                read_ahead(stop);
        }
    }
}

static void progressed(struct core_waiter *waiter)
{
    struct core_stop *stop = container_of(waiter, struct core_stop, waiter);
    struct core *core = stop->walk->core;
    struct core_dir *dir = stop->node->dir;

    waiter_park(waiter, &dir->waiters);
    if (dir->stop != stop || (!stop->visited && stop->read_at == 0))
        return;
    const struct core_listing *listing = dir->listing;
    if (stop->in_flight && listing && listing->started < stop->read_at &&
        !attr_same_version(&listing->version, &dir->node->attr) && !core->shutting_down)
        fetch_stop(stop);
    if (listing_awaits_first_page(dir->listing))
        return;
    bool had_news = stop->in_flight || (dir->listing && stop->slots_expanded < dir->listing->count);
    land(stop);
    expand(stop);
    if (had_news)
        pump(stop->walk);
}

uint64_t walk_accepts_since(struct core *core, struct core_process *process,
                            const struct core_dir *dir)
{
    const struct core_visit *visit = &dir->visit;
    const struct core_listing *listing = dir->listing;
    uint64_t lifetime = 0;

    if (!process || visit->process != process->id || visit->finished)
        return 0;
    if (process->walk && visit->walk == process->walk->id)
        lifetime = WALK_TIME;
    /*
     * A deleter that drops a pass half way and opens the directory again is still on its walk.
     * Reading a huge directory again every few seconds would make that quadratic.
     */
    if (core->config.deletes != DELETE_SYNC && process_deletes_in_bulk(core, process))
        lifetime = max_u64(WALK_TIME,
                           listing && listing->ended ? 4 * (listing->ended - listing->started) : 0);
    return visit_may_serve(visit, process->resumed_at, lifetime, core_tick(core)) ? visit->since
                                                                                  : 0;
}

void walk_resume(struct core_process *process)
{
    struct core_walk *walk = process ? process->walk : NULL;

    if (!walk || walk->resumed_at >= process->resumed_at)
        return;
    walk->resumed_at = process->resumed_at;
    pump(walk);
}

void walk_earn_credit(struct core_process *process)
{
    struct core_walk *walk = process->walk;

    if (walk && walk->credits == 0) {
        walk->credits++;
        pump(walk);
    }
}

size_t walk_listings_ahead(const struct core_process *process, struct core_listing **listings,
                           size_t most)
{
    const struct core_walk *walk = process->walk;
    size_t count = 0, seen = 0;

    if (!walk)
        return 0;
    for (struct list *link = walk->cursor->link.next;
         link != &walk->cursor->link && seen < walk->reach && count < most;
         link = link->next, seen++) {
        if (link == &walk->stops)
            continue;
        const struct core_stop *stop = container_of(link, struct core_stop, link);

        if (!stop->visited && stop->read_at != 0 && stop->node->dir->listing)
            listings[count++] = stop->node->dir->listing;
    }
    return count;
}

bool walk_has_read_ahead(struct core *core, const struct core_process *process,
                         const struct core_dir *dir)
{
    uint64_t now = core_tick(core);

    return process && process->walk && dir->visit.walk == process->walk->id &&
           dir->visit.is_ahead &&
           visit_may_serve(&dir->visit, process->resumed_at, WALK_TIME, now) &&
           listing_verdict(dir, dir->visit.since, now) == LISTING_CURRENT &&
           dir->listing->started >= dir->doubted_at;
}

static bool is_descent(struct core *core, const struct core_process *process,
                       const struct core_dir *dir, const struct core_dir *parent)
{
    if (!parent || parent->visit.process != process->id)
        return false;
    if (process->walk)
        return parent->visit.walk == process->walk->id && dir->visit.walk != process->walk->id;
    return (dir->visit.process != process->id || dir->visit.since < parent->visit.since) &&
           (parent->last_read + WALK_TIME > core_tick(core) || process_holds_pass(process, parent));
}

static struct core_walk *walk_new(struct core *core, struct core_process *process,
                                  struct core_dir *first)
{
    struct core_walk *walk = process->walk = xzalloc(sizeof(*walk));

    walk->core = core;
    walk->process = process;
    walk->id = walk->resumed_at = core_tick(core);
    walk->credits = FIRST_CREDITS;
    walk->reach = REACH_MOST;
    walk->idle.expired = went_idle;
    list_init(&walk->stops);
    walk->cursor = stop_new(walk, first->node, 0, &walk->stops);
    return walk;
}

static void start_below(struct core *core, struct core_process *process, struct core_dir *top)
{
    struct core_walk *walk = walk_new(core, process, top);

    top->visit.walk = walk->id;
    top->visit.finished = walk->cursor->visited = true;
    expand(walk->cursor);
}

/* Somebody else has listed the parent, as a shell does for a glob. */
static void start_among_siblings(struct core *core, struct core_process *process,
                                 struct core_dir *dir)
{
    struct core_node *next[SIBLINGS_AHEAD];

    /* Each guess scans the parent's listing. They grow rarer until one of them is right. */
    process->unguessed_siblings++;
    if (process->unguessed_siblings & (process->unguessed_siblings - 1))
        return;
    size_t count = siblings_after(dir->node, process->last_top_name, next);
    if (count == 0)
        return;
    struct core_walk *walk = walk_new(core, process, dir);
    for (size_t i = 0; i < count; i++)
        stop_new(walk, next[i], 0, walk->stops.prev);
}

/* The stop at `link`, if that is as deep as `stop` or deeper. */
static struct core_stop *at_or_below(struct list *link, const struct core_stop *stop)
{
    struct core_stop *other = list_item_or_null(link, &stop->walk->stops, struct core_stop, link);

    return other && other->depth >= stop->depth ? other : NULL;
}

/*
 * A program that sorts its directories skips about among siblings. So those that it has skipped go
 * behind the last sibling, and are read before anything further away.
 */
static void requeue_skipped(struct core_stop *stop)
{
    struct core_stop *first = stop, *other = stop, *last = stop;

    for (unsigned seen = 0; seen < REACH_MOST && (other = at_or_below(other->link.prev, stop));
         seen++)
        if (other->node->parent == stop->node->parent && !other->visited)
            first = other;
    for (unsigned seen = 0; first != stop && (other = at_or_below(last->link.next, stop)); seen++) {
        if (seen >= REACH_MOST && other->depth == stop->depth)
            break;
        last = other;
    }
    while (first != stop) {
        other = container_of(first->link.next, struct core_stop, link);
        list_remove(&first->link);
        list_insert_after(&last->link, &first->link);
        last = first;
        first = other;
    }
}

static void earn_credits(struct core_walk *walk, const struct core_stop *stop)
{
    if (stop->read_at == 0) {
        walk->credits++;
    } else if (stop->read_at + WALK_TIME > core_tick(walk->core)) {
        if (stop->depth == 0)
            walk->process->unguessed_siblings = 0;
        walk->credits += CREDITS_PER_HIT;
        walk->reach = min_u64(walk->reach + 1, REACH_MOST);
    } else {
        /* The walk is slower than we thought, and its stops cannot all be renewed for nothing. */
        walk->credits++;
        walk->reach = max_u64(walk->reach / 2, 2);
    }
    walk->credits = min_u64(walk->credits, REACH_MOST);
}

static void arrive(struct core_walk *walk, struct core_stop *stop, bool lists)
{
    struct core_stop *left = walk->cursor;
    const struct core_listing *listing = left->node->dir->listing;

    if (!stop->reached || (lists && !stop->visited))
        earn_credits(walk, stop);
    stop->reached = true;
    stop->visited |= lists;
    loop_start_timer(walk->core->loop, &walk->idle, IDLE_TIME);
    if (stop == left)
        return;
    requeue_skipped(stop);
    walk->cursor = stop;
    if (is_removed(left) || (left->visited && !(listing && listing->fetching)))
        stop_free(left);
}

static struct core_stop *stop_on(const struct core_walk *walk, const struct core_dir *dir)
{
    return walk && dir->stop && dir->stop->walk == walk ? dir->stop : NULL;
}

static bool is_expected(const struct core_process *process, const struct core_dir *dir)
{
    const struct core_stop *stop = stop_on(process->walk, dir);

    return stop && !stop->visited;
}

static bool is_next_sibling(const struct core_process *process, const struct core_dir *dir)
{
    const struct core_node *node = dir->node;

    return process->last_top_name && process->last_top_parent == node->parent->id &&
           strcmp(process->last_top_name, node->entry->name) != 0 &&
           !process_has_listed(process, dir);
}

/* Coming back to a directory, or jumping elsewhere, is the start of something new. */
static void change_course(struct core *core, struct core_process *process, struct core_dir *dir)
{
    struct core_node *node = dir->node;
    struct core_dir *parent = node->parent ? node->parent->dir : NULL;

    if (process->walk && is_descent(core, process, dir, parent))
        return;
    walk_end(process);
    if (!parent || !core->config.prefetch || core->config.acdirmin == 0)
        return;
    if (is_descent(core, process, dir, parent)) {
        start_below(core, process, parent);
    } else if (node->entry) {
        if (is_next_sibling(process, dir))
            start_among_siblings(core, process, dir);
        free(process->last_top_name);
        process->last_top_name = xstrdup(node->entry->name);
        process->last_top_parent = node->parent->id;
    }
}

/* Gives the directory's stop, or NULL if the process is on no walk. */
static struct core_stop *come_to(struct core *core, struct core_process *process,
                                 struct core_dir *dir, bool lists)
{
    if (!is_expected(process, dir))
        change_course(core, process, dir);

    struct core_walk *walk = process->walk;
    if (!walk)
        return NULL;
    struct core_stop *stop = stop_on(walk, dir);
    if (!stop)
        stop = stop_new(walk, dir->node, walk->cursor->depth + 1, &walk->cursor->link);
    arrive(walk, stop, lists);
    return stop;
}

void walk_visit(struct core *core, struct core_process *process, struct core_dir *dir,
                uint64_t since)
{
    if (!process || (!is_expected(process, dir) && dir->visit.process == process->id &&
                     dir->visit.since == since))
        return;

    struct core_stop *stop = come_to(core, process, dir, true);
    dir->visit =
        (struct core_visit){process->id, stop ? stop->walk->id : 0, since, .is_ahead = false};
    if (!stop)
        return;
    /* A listing that this pass is about to replace has its subdirectories in other slots. */
    if (stop->read_at != since)
        stop->slots_expanded = 0;
    if (listing_is_trusted(dir->listing, since))
        expand(stop);
    pump(stop->walk);
}

void walk_approach(struct core *core, struct core_process *process, struct core_dir *dir)
{
    /* A deleter removes what it has listed on its way back up. */
    if (!process || process_has_listed(process, dir))
        return;
    walk_resume(process);

    struct core_stop *stop = come_to(core, process, dir, false);
    if (stop)
        pump(stop->walk);
}

bool walk_is_reading_ahead(const struct core_process *process, const struct core_dir *dir)
{
    const struct core_stop *stop = process ? stop_on(process->walk, dir) : NULL;

    return stop && !stop->visited && stop->read_at != 0 && listing_awaits_first_page(dir->listing);
}

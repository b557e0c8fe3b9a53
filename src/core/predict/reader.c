/*
 * Owns each process's credits for contents, and each listing's sweeps. A peek costs a credit, and
 * only reading earns any, so a process that reads nothing has one file fetched at most.
 *
 * A small file is fetched while its open is being checked, which takes no guess about the order.
 * Links need no open, and with `nocto` neither do files. For those, a sweep goes once round the
 * directory's listing, from where the reader is.
 */
#include "reader.h"

#include "cache/freshness.h"
#include "calls/access.h"
#include "calls/peek.h"
#include "predict/walk.h"

#include <dirent.h>

#define CREDITS_MOST 256
/*
 * A reader with an order of its own gains only once most of a directory is fetched. So misses earn
 * more as its run grows, in a directory that is small enough for that.
 */
#define CREDITS_PER_MISS_MOST 32
#define SWEPT_IN_ANY_ORDER_MOST 4096
/* What waits longer than this for its reader was fetched early enough. */
#define TIMELY (WALK_TIME / 4)
#define SLOTS_AT_ONCE 4096
#define AHEAD_OF_READER "reading ahead of a reader"

static enum core_contents_kind kind_of(const struct core_node *node)
{
    return S_ISLNK(node->attr.mode) ? CONTENTS_OF_LINKS : CONTENTS_OF_FILES;
}

static bool may_read_ahead(const struct core *core, const struct core_process *process)
{
    return process && core->config.prefetch && core->config.acregmin > 0 && core->backend->can_peek;
}

static bool is_worth_a_peek(const struct core *core, const struct core_node *node)
{
    return peek_is_possible(core, node) && !node_has_current_pages(node);
}

static struct core_listing *listing_to_sweep(const struct core *core, const struct core_node *node)
{
    bool needs_open = kind_of(node) == CONTENTS_OF_FILES && core->config.close_to_open;

    return node->entry && !needs_open ? node->parent->dir->listing : NULL;
}

static void sweep_on(struct core *core, struct core_process *process, const struct core_node *from)
{
    struct core_listing *listing = listing_to_sweep(core, from);
    enum core_contents_kind kind = kind_of(from);
    unsigned *credits = &process->appetites[kind].credits;

    if (!listing || *credits == 0 ||
        !(rights_known(core, from->parent, process->credentials) & RIGHT_READ))
        return;
    struct core_sweep *sweep = &listing->sweeps[kind];
    if (sweep->process != process->id)
        *sweep = (struct core_sweep){process->id, listing_slot_of(listing, from->entry), 0};
    for (unsigned seen = 0; *credits > 0 && sweep->passed < listing->count && seen < SLOTS_AT_ONCE;
         seen++, sweep->passed++) {
        struct core_entry *entry = listing->slots[(sweep->first + sweep->passed) % listing->count];
        struct core_node *node = entry->state == ENTRY_LIVE ? entry_node(entry) : NULL;

        if (!node || node == from || kind_of(node) != kind || !is_worth_a_peek(core, node) ||
            node_contents(node) || node_is_open(node))
            continue;
        if (!peek_has_room(core, node))
            break;
        --*credits;
        /* A server may let somebody read a file that they may not open. */
        if (kind == CONTENTS_OF_FILES)
            access_ask(core, node, process->credentials,
                       open_rights_usable_since(core, node, core_tick(core)), AHEAD_OF_READER);
        peek_start(core, node, process->credentials, AHEAD_OF_READER);
    }
}

void reader_opens(struct core *core, struct core_process *process, struct core_node *node,
                  uint64_t began)
{
    if (!may_read_ahead(core, process) || !is_worth_a_peek(core, node))
        return;

    struct core_appetite *appetite = &process->appetites[CONTENTS_OF_FILES];
    const struct core_contents *contents = node_contents(node);
    bool is_provided = contents && (!contents->bytes ||
                                    contents_may_serve(core, node, process->credentials, began));

    if (!is_provided && appetite->credits > 0 && peek_has_room(core, node)) {
        appetite->credits--;
        peek_start(core, node, process->credentials, "to have it when the open returns");
        node_contents(node)->is_guess = false;
    }
    sweep_on(core, process, node);
}

static unsigned credits_earned(struct core *core, const struct core_node *node, unsigned run)
{
    const struct core_contents *contents = node_contents(node);
    const struct core_listing *listing = listing_to_sweep(core, node);

    if (contents && contents->is_guess)
        return contents->asked + TIMELY > core_tick(core) ? 2 : 1;
    if (!listing)
        return 1;
    return min_u64((run + 1) / 2,
                   listing->count > SWEPT_IN_ANY_ORDER_MOST ? 2 : CREDITS_PER_MISS_MOST);
}

void reader_reads(struct core *core, struct core_process *process, struct core_node *node)
{
    struct core_contents *contents = node_contents(node);
    enum core_contents_kind kind = kind_of(node);

    if (!may_read_ahead(core, process) || !peek_is_possible(core, node) ||
        (kind == CONTENTS_OF_LINKS && contents && !contents->is_guess))
        return;

    struct core_appetite *appetite = &process->appetites[kind];
    uint64_t now = core_tick(core);
    if (appetite->last_read + WALK_TIME < now)
        *appetite = (struct core_appetite){0};
    appetite->last_read = now;
    appetite->run++;
    appetite->credits =
        min_u64(appetite->credits + credits_earned(core, node, appetite->run), CREDITS_MOST);
    if (contents)
        contents->is_guess = false;
    /* With nothing else to wait for, each directory that the walk has not guessed would show. */
    if (kind == CONTENTS_OF_FILES && !core->config.close_to_open)
        walk_earn_credit(process);
    /* One link is no sign of more. */
    if (kind == CONTENTS_OF_LINKS && appetite->run > 1)
        sweep_on(core, process, node);
}

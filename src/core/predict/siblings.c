/*
 * A program's operands come in the order of a listing, as from find, or sorted by name, as from a
 * glob. The order in which its last two are closer together is taken for the one that it uses. This
 * owns nothing, and takes time in proportion to the listing.
 */
#include "siblings.h"

#include "cache/listing.h"

static int ascending(const void *a, const void *b)
{
    return strcmp((*(struct core_entry *const *)a)->name, (*(struct core_entry *const *)b)->name);
}

static int descending(const void *a, const void *b)
{
    return ascending(b, a);
}

static bool lies_between(const char *name, const char *a, const char *b)
{
    int from_a = strcmp(name, a), from_b = strcmp(name, b);

    return (from_a > 0 && from_b < 0) || (from_a < 0 && from_b > 0);
}

/* The slot after `current`, if the listing's order is the likelier one. Otherwise 0. */
static uint32_t slot_to_go_on_from(const struct core_listing *listing, const char *previous,
                                   const struct core_entry *current)
{
    uint32_t skipped_by_slot = 0, skipped_by_name = 0, next = 0;
    bool is_past_previous = false;

    for (uint32_t slot = 0; slot < listing->count; slot++) {
        const struct core_entry *entry = listing->slots[slot];

        if (entry == current && is_past_previous) {
            next = slot + 1;
        } else if (strcmp(entry->name, previous) == 0) {
            is_past_previous = true;
        } else if (entry_subdirectory(entry)) {
            skipped_by_slot += is_past_previous && next == 0;
            skipped_by_name += lies_between(entry->name, previous, current->name);
        }
    }
    return skipped_by_slot < skipped_by_name ? next : 0;
}

static size_t next_as_listed(const struct core_listing *listing, uint32_t slot,
                             struct core_node **next)
{
    size_t count = 0;

    for (; slot < listing->count && count < SIBLINGS_AHEAD; slot++)
        if (entry_subdirectory(listing->slots[slot]))
            next[count++] = listing->slots[slot]->node;
    return count;
}

/* Keeps only the nearest as it goes, so that a huge directory is never sorted whole. */
static size_t next_by_name(const struct core_listing *listing, const struct core_entry *current,
                           int (*compare)(const void *, const void *), struct core_node **next)
{
    struct core_entry *nearest[2 * SIBLINGS_AHEAD], *bound = NULL;
    size_t count = 0;

    for (uint32_t slot = 0; slot < listing->count; slot++) {
        struct core_entry *entry = listing->slots[slot];

        if (!entry_subdirectory(entry) || compare(&entry, &current) <= 0 ||
            (bound && compare(&entry, &bound) > 0))
            continue;
        nearest[count++] = entry;
        if (count == ARRAY_SIZE(nearest)) {
            qsort(nearest, count, sizeof(*nearest), compare);
            count = SIBLINGS_AHEAD;
            bound = nearest[count - 1];
        }
    }
    qsort(nearest, count, sizeof(*nearest), compare);
    count = min_u64(count, SIBLINGS_AHEAD);
    for (size_t i = 0; i < count; i++)
        next[i] = nearest[i]->node;
    return count;
}

size_t siblings_after(const struct core_node *dir, const char *previous,
                      struct core_node *next[SIBLINGS_AHEAD])
{
    const struct core_listing *listing = dir->parent->dir->listing;
    const struct core_entry *current = dir->entry;

    if (!listing)
        return 0;
    uint32_t slot = slot_to_go_on_from(listing, previous, current);
    if (slot != 0)
        return next_as_listed(listing, slot, next);
    return next_by_name(listing, current,
                        strcmp(previous, current->name) < 0 ? ascending : descending, next);
}

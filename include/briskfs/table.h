/* An intrusive hash table with chaining. A zeroed table is empty. Users compare their own keys. */
#pragma once

#include "briskfs/util.h"

/* Packed, because every cached file holds two. */
struct table_link {
    struct table_link *next __attribute__((packed, aligned(4)));
    uint32_t hash;
};

struct table {
    struct table_link **buckets;
    uint32_t size, count;
};

/* Keyed with a secret of this process, so that nobody can choose keys that collide. */
uint32_t table_hash(const void *key, size_t length);
/* For a table whose key is an address. */
uint32_t table_hash_pointer(const void *pointer);
/* The same in every process, for numbers that must survive a remount. */
uint64_t stable_hash(const void *key, size_t length);

void table_insert(struct table *table, struct table_link *link, uint32_t hash);
void table_remove(struct table *table, struct table_link *link);
/* The links that have this hash, one after another, then NULL. */
struct table_link *table_find(const struct table *table, uint32_t hash);
struct table_link *table_find_next(const struct table_link *link);
/* Brings what these searches will read into the CPU's cache, with the misses overlapping. */
void table_prefetch(const struct table *table, const uint32_t *hashes, size_t count);
/* The link after `link` in bucket order; NULL starts and ends the round. */
struct table_link *table_next(const struct table *table, const struct table_link *link);
/* Gives back buckets after many removals; all of them when the table is empty. */
void table_trim(struct table *table);

/* The body may remove the current link, and must not insert or trim. */
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a declarator
#define table_for_each(link, table)                                                                \
    for (struct table_link *link = NULL, *link##_next = table_next(table, NULL);                   \
         (link = link##_next) && (link##_next = table_next(table, link), true);)
// NOLINTEND(bugprone-macro-parentheses)

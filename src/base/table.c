/* The number of buckets is 0 or a power of two, and is at least half the number of links. */
#include "briskfs/table.h"

#include <pthread.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#define SMALLEST_SIZE 4
/* How far ahead of a round the links are fetched, in buckets. */
#define LOOK_AHEAD 8

static unsigned char secret[crypto_shorthash_KEYBYTES];

static void choose_secret(void)
{
    randombytes_buf(secret, sizeof(secret));
}

static uint64_t siphash(const void *key, size_t length, const unsigned char *with)
{
    unsigned char digest[crypto_shorthash_BYTES];
    uint64_t hash;

    crypto_shorthash(digest, key, length, with);
    memcpy(&hash, digest, sizeof(hash));
    return hash;
}

uint32_t table_hash(const void *key, size_t length)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, choose_secret);
    return (uint32_t)siphash(key, length, secret);
}

uint32_t table_hash_pointer(const void *pointer)
{
    return table_hash(&pointer, sizeof(pointer));
}

uint64_t stable_hash(const void *key, size_t length)
{
    static const unsigned char no_secret[crypto_shorthash_KEYBYTES];

    return siphash(key, length, no_secret);
}

static struct table_link **bucket_of(const struct table *table, uint32_t hash)
{
    return &table->buckets[hash & (table->size - 1)];
}

static void push(struct table *table, struct table_link *link)
{
    struct table_link **bucket = bucket_of(table, link->hash);

    link->next = *bucket;
    *bucket = link;
}

static void resize(struct table *table, uint32_t size)
{
    struct table old = *table;

    table->buckets = xzalloc(size * sizeof(*table->buckets));
    table->size = size;
    table_for_each (link, &old)
        push(table, link);
    free(old.buckets);
}

void table_insert(struct table *table, struct table_link *link, uint32_t hash)
{
    if (table->count / 2 >= table->size)
        resize(table, table->size ? 2 * table->size : SMALLEST_SIZE);
    link->hash = hash;
    push(table, link);
    table->count++;
}

void table_remove(struct table *table, struct table_link *link)
{
    struct table_link **bucket = bucket_of(table, link->hash), *before = NULL;

    for (struct table_link *at = *bucket; at != link; at = at->next)
        before = at;
    if (before)
        before->next = link->next;
    else
        *bucket = link->next;
    table->count--;
}

static struct table_link *first_with(struct table_link *link, uint32_t hash)
{
    while (link && link->hash != hash)
        link = link->next;
    return link;
}

struct table_link *table_find(const struct table *table, uint32_t hash)
{
    return table->size ? first_with(*bucket_of(table, hash), hash) : NULL;
}

struct table_link *table_find_next(const struct table_link *link)
{
    return first_with(link->next, link->hash);
}

void table_prefetch(const struct table *table, const uint32_t *hashes, size_t count)
{
    if (table->size == 0)
        return;
    for (size_t i = 0; i < count; i++)
        __builtin_prefetch(*bucket_of(table, hashes[i]));
    for (size_t i = 0; i < count; i++) {
        const struct table_link *first = *bucket_of(table, hashes[i]);
        if (first)
            __builtin_prefetch(first->next);
    }
}

static struct table_link *enter_bucket(const struct table *table, uint32_t index)
{
    const struct table_link *soon = *bucket_of(table, index + LOOK_AHEAD);

    __builtin_prefetch(*bucket_of(table, index + 2 * LOOK_AHEAD));
    if (soon)
        __builtin_prefetch(soon->next);
    return table->buckets[index];
}

struct table_link *table_next(const struct table *table, const struct table_link *link)
{
    if (link && link->next)
        return link->next;
    for (uint32_t i = link ? (link->hash & (table->size - 1)) + 1 : 0; i < table->size; i++)
        if (enter_bucket(table, i))
            return table->buckets[i];
    return NULL;
}

void table_trim(struct table *table)
{
    uint32_t size = table->size;

    if (table->count == 0) {
        free(table->buckets);
        *table = (struct table){0};
        return;
    }
    while (size > SMALLEST_SIZE && table->count < size / 4)
        size /= 2;
    if (size != table->size)
        resize(table, size);
}

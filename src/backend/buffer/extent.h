/* A run of written bytes that are not stable yet. writes.c holds them, and flush.c sends them. */
#pragma once

#include "internal.h"

/* The rest of the memory is kept for small files, so that they never wait behind a big one. */
#define STREAM_MEMORY_MAX (56 * MIB)
/* Charged to each extent, which bounds their number too. */
#define EXTENT_OVERHEAD (16 * KIB)
#define SMALL_FILE_MAX (256 * KIB)

struct buffer_extent {
    struct list link;
    struct buffer_opener *opener;
    uint64_t offset, begun_at;
    char *data;
    size_t length, capacity, limit;
    size_t unsent_start, unsent_end; /* within `data` */
    bool in_flight;
    bool unstable; /* some of it was acknowledged under `verifier`, and not committed */
    bool in_commit;
    unsigned losses; /* after one it goes as a stable write, which no restart can lose again */
    uint64_t verifier;
    struct buffer_errand *rider; /* a SETATTR that waits for this extent, and goes with its write */
};

static inline uint64_t end_of(const struct buffer_extent *extent)
{
    return extent->offset + extent->length;
}

static inline size_t unsent_of(const struct buffer_extent *extent)
{
    return extent->unsent_end - extent->unsent_start;
}

static inline bool is_urgent(const struct buffer_extent *extent)
{
    return extent->begun_at <= extent->opener->file->urgent_until;
}

static inline struct buffer_extent *extent_at(const struct buffer_file *file, struct list *link)
{
    return list_item_or_null(link, &file->extents, struct buffer_extent, link);
}

void extent_set_unsent(struct buffer_extent *extent, size_t start, size_t end);
/* Copies in as much as fits, at a place inside the extent or at its end. */
size_t extent_store(struct buffer_extent *extent, size_t start, const char *source, size_t size);
void extent_free(struct buffer_extent *extent);
/* Frees it, and gives the file's openers the error. */
void extent_lose(struct buffer_extent *extent, int error);

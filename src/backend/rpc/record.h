/* Puts records together from the fragments of a stream (RFC 5531, section 11), in bounded memory.
 */
#pragma once

#include "rpc/xdr.h"

#define RECORD_LAST_FRAGMENT (UINT32_C(1) << 31)

/*
 * A zeroed one is empty. `bytes` holds the record so far from `start`, and then, from `next` to
 * `end`, what has not been looked at. That begins with a fragment's mark.
 */
struct rpc_records {
    char *bytes;
    size_t capacity, start, assembled, next, end;
};

enum rpc_record_status {
    RECORD_READY,
    RECORD_INCOMPLETE,
    RECORD_TOO_LARGE,
};

/* Where the stream's next bytes go, once all records are taken. It is never empty. */
char *records_room(struct rpc_records *records, size_t *size);
void records_add(struct rpc_records *records, size_t count);
/* The record lasts until the next call of records_room() or records_trim(). */
enum rpc_record_status records_take(struct rpc_records *records, struct rpc_bytes *record);
/* Gives the memory back, unless a record has begun. */
void records_trim(struct rpc_records *records);

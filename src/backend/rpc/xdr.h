/*
 * XDR (RFC 4506), through one cursor for each direction. A reader never leaves its bytes: a read
 * past their end gives zeros and marks it `broken`, which is checked once, before anything is used.
 */
#pragma once

#include "briskfs/util.h"

/* Points into what is being read. */
struct rpc_bytes {
    const char *data;
    size_t length;
};

struct rpc_reader {
    const char *at;
    size_t left;
    bool broken;
};

/* Grows as it is written. A zeroed one is empty, and its owner frees `bytes`. */
struct rpc_writer {
    char *bytes;
    size_t used, capacity;
};

static inline struct rpc_reader xdr_reader_of(struct rpc_bytes bytes)
{
    return (struct rpc_reader){bytes.data, bytes.length, false};
}

uint32_t xdr_get_u32(struct rpc_reader *reader);
uint64_t xdr_get_u64(struct rpc_reader *reader);
bool xdr_get_bool(struct rpc_reader *reader);
/* Opaque data of a known length, and the same after its length. Empty if the reader breaks. */
struct rpc_bytes xdr_take(struct rpc_reader *reader, uint64_t length);
struct rpc_bytes xdr_get_bytes(struct rpc_reader *reader);
void xdr_get_fixed(struct rpc_reader *reader, void *value, size_t length);

void xdr_put_u32(struct rpc_writer *writer, uint32_t value);
void xdr_put_u64(struct rpc_writer *writer, uint64_t value);
void xdr_put_fixed(struct rpc_writer *writer, const void *data, size_t length);
void xdr_put_bytes(struct rpc_writer *writer, const void *data, size_t length);
void xdr_put_string(struct rpc_writer *writer, const char *text);
/* Leaves a word to be set later, and returns its place. */
size_t xdr_reserve_u32(struct rpc_writer *writer);
void xdr_set_u32(struct rpc_writer *writer, size_t place, uint32_t value);
/* Sets a reserved word to the length of all that follows it. */
void xdr_set_length(struct rpc_writer *writer, size_t place);

#include "rpc/xdr.h"

#include <endian.h>
#include <string.h>

static uint64_t padded(uint64_t length)
{
    return (length + 3) & ~UINT64_C(3);
}

struct rpc_bytes xdr_take(struct rpc_reader *reader, uint64_t length)
{
    struct rpc_bytes bytes = {reader->at, length};

    if (reader->broken || length > reader->left || padded(length) > reader->left) {
        reader->broken = true;
        return (struct rpc_bytes){"", 0};
    }
    reader->at += padded(length);
    reader->left -= padded(length);
    return bytes;
}

void xdr_get_fixed(struct rpc_reader *reader, void *value, size_t length)
{
    const char *data = xdr_take(reader, length).data;

    if (reader->broken)
        memset(value, 0, length);
    else
        memcpy(value, data, length);
}

uint32_t xdr_get_u32(struct rpc_reader *reader)
{
    uint32_t word;

    xdr_get_fixed(reader, &word, sizeof(word));
    return be32toh(word);
}

uint64_t xdr_get_u64(struct rpc_reader *reader)
{
    uint64_t word;

    xdr_get_fixed(reader, &word, sizeof(word));
    return be64toh(word);
}

bool xdr_get_bool(struct rpc_reader *reader)
{
    return xdr_get_u32(reader) != 0;
}

struct rpc_bytes xdr_get_bytes(struct rpc_reader *reader)
{
    return xdr_take(reader, xdr_get_u32(reader));
}

void xdr_put_fixed(struct rpc_writer *writer, const void *data, size_t length)
{
    size_t end = writer->used + padded(length);

    if (length == 0)
        return;
    if (end > writer->capacity) {
        writer->capacity = end + end / 2 + 1024;
        writer->bytes = xreallocarray(writer->bytes, writer->capacity, 1);
    }
    memset(writer->bytes + end - 4, 0, 4);
    memcpy(writer->bytes + writer->used, data, length);
    writer->used = end;
}

void xdr_put_u32(struct rpc_writer *writer, uint32_t value)
{
    uint32_t word = htobe32(value);

    xdr_put_fixed(writer, &word, sizeof(word));
}

void xdr_put_u64(struct rpc_writer *writer, uint64_t value)
{
    uint64_t word = htobe64(value);

    xdr_put_fixed(writer, &word, sizeof(word));
}

void xdr_put_bytes(struct rpc_writer *writer, const void *data, size_t length)
{
    xdr_put_u32(writer, length);
    xdr_put_fixed(writer, data, length);
}

void xdr_put_string(struct rpc_writer *writer, const char *text)
{
    xdr_put_bytes(writer, text, strlen(text));
}

size_t xdr_reserve_u32(struct rpc_writer *writer)
{
    xdr_put_u32(writer, 0);
    return writer->used - 4;
}

void xdr_set_u32(struct rpc_writer *writer, size_t place, uint32_t value)
{
    uint32_t word = htobe32(value);

    memcpy(writer->bytes + place, &word, sizeof(word));
}

void xdr_set_length(struct rpc_writer *writer, size_t place)
{
    xdr_set_u32(writer, place, writer->used - place - 4);
}

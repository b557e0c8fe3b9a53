/*
 * Checked versions of the five XDR primitives on which all of libnfs's decoders are built. Its own
 * trust the server's lengths, recurse once for each entry of a listing, and misalign what they
 * allocate. The dynamic linker binds the library's calls to these definitions instead.
 *
 * The position in a stream never moves backwards or past its end.
 */
#include "rpc/libnfs.h"

#include <string.h>

#define ARRAY_BYTES_MAX (16U << 20)

/* A linked list that is being walked. The pointer to the next item is always an item's last field.
 */
struct rpc_chain {
    zdrproc_t item_codec;
    char **next;
};

static _Thread_local struct rpc_chain *current_chain;

static uint32_t bytes_left(const ZDR *stream)
{
    return stream->pos < stream->size ? (uint32_t)(stream->size - stream->pos) : 0;
}

/* Steps over `size` bytes and their padding, and returns where they start, or NULL. */
static char *take(ZDR *stream, uint32_t size)
{
    uint64_t padded = ((uint64_t)size + 3) & ~UINT64_C(3);

    if (padded > bytes_left(stream))
        return NULL;
    char *start = stream->buf + stream->pos;
    if (stream->x_op == ZDR_ENCODE)
        memset(start + size, 0, padded - size);
    stream->pos += (int)padded;
    return start;
}

bool_t libnfs_zdr_opaque(ZDR *stream, char *bytes, uint32_t size)
{
    char *wire = take(stream, size);

    if (!wire || size == 0)
        return wire != NULL;
    if (stream->x_op == ZDR_ENCODE)
        memcpy(wire, bytes, size);
    else
        memcpy(bytes, wire, size);
    return TRUE;
}

/* libnfs passes limits that mean nothing, so users check the lengths that matter to them. */
bool_t libnfs_zdr_bytes(ZDR *stream, char **bytes, uint32_t *size, uint32_t limit)
{
    (void)limit;
    if (!zdr_u_int(stream, size))
        return FALSE;
    if (stream->x_op == ZDR_ENCODE)
        return libnfs_zdr_opaque(stream, *bytes, *size);
    *bytes = take(stream, *size);
    return *bytes != NULL;
}

bool_t libnfs_zdr_string(ZDR *stream, char **text, uint32_t limit)
{
    uint32_t length = stream->x_op == ZDR_ENCODE ? (uint32_t)strlen(*text) : 0;

    if (!libnfs_zdr_bytes(stream, text, &length, limit))
        return FALSE;
    if (stream->x_op == ZDR_ENCODE)
        return TRUE;
    /* A NUL would silently turn one name into another. */
    if (memchr(*text, '\0', length))
        return FALSE;
    if (length % 4 == 0)
        *text = memcpy(libnfs_reply_memory(stream, length + 1), *text, length);
    (*text)[length] = '\0';
    return TRUE;
}

bool_t libnfs_zdr_array(ZDR *stream, char **items, uint32_t *count, uint32_t limit,
                        uint32_t item_size, zdrproc_t item_codec)
{
    (void)limit;
    if (!zdr_u_int(stream, count))
        return FALSE;
    if (stream->x_op == ZDR_DECODE) {
        if (*count > bytes_left(stream) / 4 || *count > ARRAY_BYTES_MAX / item_size)
            return FALSE;
        *items = libnfs_reply_memory(stream, *count * item_size);
    }
    for (size_t i = 0; i < *count; i++)
        if (!item_codec(stream, *items + i * item_size))
            return FALSE;
    return TRUE;
}

bool_t libnfs_zdr_pointer(ZDR *stream, char **item, uint32_t item_size, zdrproc_t item_codec)
{
    struct rpc_chain *outer = current_chain;

    if (outer && outer->item_codec == item_codec) {
        outer->next = item;
        return TRUE;
    }

    struct rpc_chain chain = {.item_codec = item_codec, .next = item};
    bool good = true;

    current_chain = &chain;
    while (good && chain.next) {
        item = chain.next;
        chain.next = NULL;

        bool_t present = *item != NULL;
        good = zdr_bool(stream, &present);
        if (good && stream->x_op == ZDR_DECODE)
            *item = present ? libnfs_reply_memory(stream, item_size) : NULL;
        if (good && present)
            good = item_codec(stream, *item);
    }
    current_chain = outer;
    return good;
}

/* A libnfs that was linked with -Bsymbolic keeps its own, which takes this length for -4. */
bool libnfs_decoders_are_checked(void)
{
    uint32_t wire = htonl(UINT32_MAX - 3);
    nfs_fh3 handle = {0};
    ZDR stream;

    zdrmem_create(&stream, (char *)&wire, sizeof(wire), ZDR_DECODE);
    return !zdr_nfs_fh3(&stream, &handle);
}

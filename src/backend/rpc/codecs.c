/* libnfs's codecs need an aligned buffer, and do not always keep within it. Each gets one to spare.
 */
#include "rpc/codecs.h"

#include <assert.h>
#include <limits.h>
#include <string.h>

/* The largest are those of a SYMLINK, and the result of a RENAME. */
#define ARGUMENTS_MAX (PATH_MAX + 1024)
#define RESULT_MAX 256

void xdr_put_with(struct rpc_writer *writer, zdrproc_t codec, const void *value)
{
    _Alignas(uint32_t) char bytes[ARGUMENTS_MAX] = {0};
    ZDR stream;

    zdrmem_create(&stream, bytes, sizeof(bytes), ZDR_ENCODE);
    bool fits = codec(&stream, (void *)value);
    assert(fits);
    (void)fits;
    xdr_put_fixed(writer, bytes, zdr_getpos(&stream));
}

void xdr_get_with(struct rpc_reader *reader, zdrproc_t codec, void *value)
{
    _Alignas(uint32_t) char bytes[RESULT_MAX] = {0};
    ZDR stream;

    memcpy(bytes, reader->at, min_u64(reader->left, sizeof(bytes)));
    zdrmem_create(&stream, bytes, sizeof(bytes), ZDR_DECODE);
    reader->broken |= !codec(&stream, value);
    xdr_take(reader, zdr_getpos(&stream));
}

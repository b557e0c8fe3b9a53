#include "rpc/record.h"

#include "rpc/rpc.h"

#include <stdlib.h>
#include <string.h>

#define MARK_SIZE 4
#define READ_SIZE ((size_t)64 << 10)

/* The next fragment's mark, or 0 until it has come. */
static uint32_t next_mark(const struct rpc_records *records)
{
    if (records->end - records->next < MARK_SIZE)
        return 0;
    return xdr_get_u32(&(struct rpc_reader){records->bytes + records->next, MARK_SIZE, false});
}

char *records_room(struct rpc_records *records, size_t *size)
{
    size_t unread = records->end - records->next;
    size_t fragment = MARK_SIZE + (next_mark(records) & ~RECORD_LAST_FRAGMENT);

    if (records->next > records->assembled) {
        if (records->start > 0)
            memmove(records->bytes, records->bytes + records->start, records->assembled);
        memmove(records->bytes + records->assembled, records->bytes + records->next, unread);
        records->start = 0;
        records->next = records->assembled;
        records->end = records->next + unread;
    }
    /* Little is read beyond a large fragment, since that will have to be moved. */
    *size = fragment - unread + READ_SIZE;
    if (records->end + *size > records->capacity) {
        records->capacity = records->end + *size + READ_SIZE;
        records->bytes = xreallocarray(records->bytes, records->capacity, 1);
    }
    return records->bytes + records->end;
}

void records_add(struct rpc_records *records, size_t count)
{
    records->end += count;
}

enum rpc_record_status records_take(struct rpc_records *records, struct rpc_bytes *record)
{
    uint32_t mark;

    do {
        mark = next_mark(records);
        size_t length = mark & ~RECORD_LAST_FRAGMENT, data = records->next + MARK_SIZE;

        if (records->assembled + length > RPC_MESSAGE_MAX)
            return RECORD_TOO_LARGE;
        if (data + length > records->end)
            return RECORD_INCOMPLETE;
        if (records->assembled == 0)
            records->start = data;
        else
            memmove(records->bytes + records->start + records->assembled, records->bytes + data,
                    length);
        records->assembled += length;
        records->next = data + length;
    } while (!(mark & RECORD_LAST_FRAGMENT));

    *record = (struct rpc_bytes){records->bytes + records->start, records->assembled};
    records->assembled = 0;
    return RECORD_READY;
}

void records_trim(struct rpc_records *records)
{
    if (records->assembled > 0 || records->next < records->end)
        return;
    free(records->bytes);
    *records = (struct rpc_records){0};
}

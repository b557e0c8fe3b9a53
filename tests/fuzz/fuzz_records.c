/*
 * What comes before a protocol's own decoders: any stream, cut into reads in any way, gives the
 * same records, and each is read as a reply's header and as the portmapper's result. The input is
 * also read as the header and as a slot of a lock journal.
 */
#include "fuzz.h"
#include "nlm/journal.h"
#include "rpc/codecs.h"
#include "rpc/internal.h"

#include <string.h>

static void read_as_reply(struct rpc_bytes record)
{
    /* Of the exact size, so that the sanitizer sees any read past its end. */
    AUTO_FREE char *copy = memcpy(xmalloc(max_u64(record.length, 1)), record.data, record.length);
    const struct rpc_reader whole = {copy, record.length, false};
    struct rpc_reader reader = whole;

    require(message_get_outcome(&reader) != 0 || !reader.broken);
    for (uint32_t version = PMAP_V2; version <= PMAP_V3; version++) {
        reader = whole;
        require(portmap_get_port(&reader, version) == 0 || !reader.broken);
    }
}

/* Gives a hash of all the records. */
static uint64_t read_stream(const uint8_t *data, size_t size, size_t step)
{
    enum rpc_record_status status = RECORD_INCOMPLETE;
    struct rpc_records records = {0};
    struct rpc_bytes record;
    uint64_t hash = 0;

    for (size_t at = 0, count; at < size && status != RECORD_TOO_LARGE; at += count) {
        char *room = records_room(&records, &count);

        count = min_u64(count, min_u64(step, size - at));
        memcpy(room, data + at, count);
        records_add(&records, count);
        while ((status = records_take(&records, &record)) == RECORD_READY) {
            hash = 31 * hash + stable_hash(record.data, record.length);
            read_as_reply(record);
        }
        require(records.capacity < (size_t)2 * RPC_MESSAGE_MAX);
        if (at % 64 == 0)
            records_trim(&records);
    }
    free(records.bytes);
    return hash;
}

static void read_as_journal(const uint8_t *data, size_t size)
{
    AUTO_FREE char *block = xzalloc(JOURNAL_HEADER_SIZE);
    struct rpc_reader reader = {block, JOURNAL_HEADER_SIZE, false};
    struct nlm_journal_header header;
    struct nlm_record record;

    memcpy(block, data, min_u64(size, JOURNAL_HEADER_SIZE));
    if (journal_get_header(&reader, &header))
        require(header.host.length + header.address.length < JOURNAL_HEADER_SIZE);
    reader = (struct rpc_reader){block, JOURNAL_HEADER_SIZE, false};
    while (journal_get_record(&reader, &record))
        require(record.handle.length > 0 && record.identity.group_count <= RPC_GROUPS_MAX);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    read_as_journal(data, size);
    if (size > 0)
        require(read_stream(data + 1, size - 1, data[0] + 1) ==
                read_stream(data + 1, size - 1, size));
    return 0;
}

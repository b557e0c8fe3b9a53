/* Where journals are, and what is in them. Later releases must go on reading every version. */
#include "nlm/journal.h"

#include "rpc/common.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "briskfs lock journal"
#define HOST_LENGTH_MAX 255

static void pad(struct rpc_writer *writer, size_t end)
{
    while (writer->used < end)
        xdr_put_u32(writer, 0);
}

void journal_put_header(struct rpc_writer *writer, const char *host, const char *address)
{
    size_t end = writer->used + JOURNAL_HEADER_SIZE;

    xdr_put_fixed(writer, MAGIC, strlen(MAGIC));
    xdr_put_u32(writer, JOURNAL_VERSION);
    xdr_put_bytes(writer, host, strnlen(host, HOST_LENGTH_MAX));
    xdr_put_string(writer, address);
    xdr_put_string(writer, rpc_machine_name());
    pad(writer, end);
}

void journal_put_record(struct rpc_writer *writer, const struct nlm_record *record)
{
    size_t end = writer->used + JOURNAL_SLOT_SIZE;

    xdr_put_bytes(writer, record->handle.bytes, record->handle.length);
    xdr_put_u32(writer, record->svid);
    identity_put(writer, &record->identity);
    pad(writer, end);
}

bool journal_get_header(struct rpc_reader *reader, struct nlm_journal_header *header)
{
    struct rpc_reader block = xdr_reader_of(xdr_take(reader, JOURNAL_HEADER_SIZE));
    struct rpc_bytes magic = xdr_take(&block, strlen(MAGIC));

    *header = (struct nlm_journal_header){.version = xdr_get_u32(&block)};
    if (header->version == JOURNAL_VERSION) {
        header->host = xdr_get_bytes(&block);
        header->address = xdr_get_bytes(&block);
        header->caller = xdr_get_bytes(&block);
    }
    return !block.broken && memcmp(magic.data, MAGIC, magic.length) == 0;
}

/* A slot that a crash left half written names no lock: that is only asked for afterwards. */
bool journal_get_record(struct rpc_reader *reader, struct nlm_record *record)
{
    while (reader->left >= JOURNAL_SLOT_SIZE && !reader->broken) {
        struct rpc_reader slot = xdr_reader_of(xdr_take(reader, JOURNAL_SLOT_SIZE));
        struct rpc_bytes handle = xdr_get_bytes(&slot);
        struct rpc_identity *identity = &record->identity;

        record->svid = xdr_get_u32(&slot);
        identity->uid = xdr_get_u32(&slot);
        identity->gid = xdr_get_u32(&slot);
        identity->group_count = min_u64(xdr_get_u32(&slot), RPC_GROUPS_MAX);
        for (unsigned i = 0; i < identity->group_count; i++)
            identity->groups[i] = xdr_get_u32(&slot);
        if (!slot.broken && nfs_handle_set(&record->handle, handle.data, handle.length))
            return true;
    }
    return false;
}

/* Not in the user's home, which may be shared between machines, or be this very mount. */
char *journal_directory(void)
{
    const char *parent = secure_getenv("BRISKFS_STATE_DIR");

    if (geteuid() == 0)
        return xasprintf("%s/briskfs", parent ? parent : "/var/lib");
    return xasprintf("%s/briskfs-%u", parent ? parent : "/var/tmp", geteuid());
}

int journal_open_directory(const char *path)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | (geteuid() == 0 ? 0 : O_NOFOLLOW));
    struct stat status;

    if (fd < 0)
        return -errno;
    if (fstat(fd, &status) == 0 && status.st_uid == geteuid() &&
        !(status.st_mode & (S_IWGRP | S_IWOTH)))
        return fd;
    close(fd);
    return -EPERM;
}

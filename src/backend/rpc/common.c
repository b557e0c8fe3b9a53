/* Translations between the protocols and backend.h. Both versions number these things alike. */
#include "rpc/common.h"

#include "nfs4/protocol.h"
#include "rpc/codecs.h"
#include "rpc/rpc.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define TRANSFER_UNIT 4096
#define TRANSFER_MIN 512

int nfs_status_to_error(uint32_t status)
{
    static const struct {
        uint32_t status;
        int error;
    } errors[] = {
        {NFS3_OK, 0},
        {NFS3ERR_PERM, EPERM},
        {NFS3ERR_NOENT, ENOENT},
        {NFS3ERR_NXIO, ENXIO},
        {NFS3ERR_ACCES, EACCES},
        {NFS3ERR_EXIST, EEXIST},
        {NFS3ERR_XDEV, EXDEV},
        {NFS3ERR_NODEV, ENODEV},
        {NFS3ERR_NOTDIR, ENOTDIR},
        {NFS3ERR_ISDIR, EISDIR},
        {NFS3ERR_INVAL, EINVAL},
        {NFS3ERR_FBIG, EFBIG},
        {NFS3ERR_NOSPC, ENOSPC},
        {NFS3ERR_ROFS, EROFS},
        {NFS3ERR_MLINK, EMLINK},
        {NFS3ERR_NAMETOOLONG, ENAMETOOLONG},
        {NFS3ERR_NOTEMPTY, ENOTEMPTY},
        {NFS3ERR_DQUOT, EDQUOT},
        {NFS3ERR_STALE, ESTALE},
        {NFS3ERR_REMOTE, EREMOTE},
        {NFS3ERR_BADHANDLE, ESTALE},
        {NFS3ERR_BAD_COOKIE, ESPIPE},
        {NFS3ERR_NOTSUPP, EOPNOTSUPP},
        {NFS3ERR_BADTYPE, EPERM},
        {NFS4ERR_DENIED, EAGAIN},
        {NFS4ERR_LOCKED, EACCES},
        {NFS4ERR_FHEXPIRED, ESTALE},
        {NFS4ERR_SHARE_DENIED, EACCES},
        {NFS4ERR_WRONGSEC, EPERM},
        {NFS4ERR_MOVED, EREMOTE},
        {NFS4ERR_MINOR_VERS_MISMATCH, EPROTONOSUPPORT},
        {NFS4ERR_SYMLINK, ENOTDIR},
        {NFS4ERR_ATTRNOTSUPP, EOPNOTSUPP},
        {NFS4ERR_OPENMODE, EACCES},
        {NFS4ERR_BADOWNER, EINVAL},
        {NFS4ERR_BADCHAR, EINVAL},
        {NFS4ERR_BADNAME, EINVAL},
        {NFS4ERR_BAD_RANGE, EINVAL},
        {NFS4ERR_LOCK_NOTSUPP, ENOLCK},
        {NFS4ERR_DEADLOCK, EDEADLK},
        {NFS4ERR_FILE_OPEN, EBUSY},
        {NFS4ERR_NOXATTR, ENODATA},
        {NFS4ERR_XATTR2BIG, E2BIG},
    };

    for (size_t i = 0; i < ARRAY_SIZE(errors); i++)
        if (errors[i].status == status)
            return -errors[i].error;
    return -EIO;
}

static const uint32_t modes_by_type[] = {
    [NF3REG] = S_IFREG, [NF3DIR] = S_IFDIR,   [NF3BLK] = S_IFBLK,  [NF3CHR] = S_IFCHR,
    [NF3LNK] = S_IFLNK, [NF3SOCK] = S_IFSOCK, [NF3FIFO] = S_IFIFO,
};

uint32_t nfs_type_to_mode(uint32_t type)
{
    return type < ARRAY_SIZE(modes_by_type) ? modes_by_type[type] : 0;
}

uint32_t nfs_type_from_mode(uint32_t mode)
{
    for (uint32_t type = 0; type < ARRAY_SIZE(modes_by_type); type++)
        if (modes_by_type[type] == (mode & S_IFMT))
            return type;
    return 0;
}

bool nfs_handle_set(struct backend_handle *handle, const void *bytes, size_t length)
{
    if (length == 0 || length > HANDLE_MAX)
        return false;
    handle->length = (uint8_t)length;
    memcpy(handle->bytes, bytes, length);
    return true;
}

bool nfs_handle_is(const struct backend_handle *handle, const void *bytes, size_t length)
{
    return bytes && handle->length == length && memcmp(handle->bytes, bytes, length) == 0;
}

uint32_t nfs_access_mask(uint32_t mode)
{
    return ACCESS3_READ | ACCESS3_MODIFY | ACCESS3_EXTEND |
           (S_ISDIR(mode) ? ACCESS3_LOOKUP | ACCESS3_DELETE : ACCESS3_EXECUTE);
}

unsigned nfs_access_to_rights(uint32_t granted, uint32_t mode)
{
    const uint32_t writing = ACCESS3_MODIFY | ACCESS3_EXTEND;

    granted &= nfs_access_mask(mode);
    return (granted & ACCESS3_READ ? RIGHT_READ : 0) |
           ((granted & writing) == writing ? RIGHT_WRITE : 0) |
           (granted & (ACCESS3_LOOKUP | ACCESS3_EXECUTE) ? RIGHT_EXECUTE : 0) |
           (granted & ACCESS3_DELETE ? RIGHT_DELETE : 0);
}

bool nfs_rights_allow_open(unsigned rights, int flags)
{
    unsigned needed = 0;

    /* Servers let whoever may execute a file read it, which is for execve(2) alone to use. */
    if (flags & OPEN_FOR_EXEC)
        needed |= RIGHT_EXECUTE;
    else if ((flags & O_ACCMODE) != O_WRONLY)
        needed |= RIGHT_READ;
    if ((flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC))
        needed |= RIGHT_WRITE;
    return (rights & needed) == needed;
}

struct backend_file_lock nfs_lock_in_the_way(bool exclusive, uint64_t offset, uint64_t length)
{
    uint64_t first = min_u64(offset, INT64_MAX);

    return (struct backend_file_lock){.type = exclusive ? F_WRLCK : F_RDLCK,
                                      .first = first,
                                      .last = first + min_u64(length - 1, INT64_MAX - first)};
}

void nfs_log_lost_lock(const char *name)
{
    log_error("a lock on \"%s\" is lost, because the server no longer has it; "
              "reads and writes fail until the file is opened again",
              name);
}

int nfs_take_link_text(struct backend_op *op, struct rpc_bytes text)
{
    if (text.length >= PATH_MAX)
        return -ENAMETOOLONG;
    if (text.length == 0 || memchr(text.data, '\0', text.length))
        return -EIO;
    op->data = memcpy(xmalloc(text.length), text.data, text.length);
    op->count = text.length;
    return 0;
}

bool nfs_is_refusal(int error)
{
    return error == -EPERM || error == -EACCES || error == -EOPNOTSUPP || error == -EINVAL;
}

uint64_t nfs_create_verifier(void)
{
    uint64_t verifier;

    randombytes_buf(&verifier, sizeof(verifier));
    /* Servers keep each half as a time, which some file systems hold in 31 bits. */
    return verifier & UINT64_C(0x7f7f7f7f7f7f7f7f);
}

size_t nfs_listing_size(size_t rsize)
{
    return max_u64(nfs_transfer_size(rsize, 0), TRANSFER_UNIT);
}

uint64_t nfs_soft_time_limit(const struct nfs_config *config)
{
    return config->timeout * (config->retransmissions + 1);
}

size_t nfs_transfer_size(size_t option, uint64_t server_limit)
{
    uint64_t size = RPC_PAYLOAD_MAX;

    if (option)
        size = min_u64(size, option);
    if (server_limit)
        size = min_u64(size, server_limit);
    return size >= TRANSFER_UNIT ? size - size % TRANSFER_UNIT : max_u64(size, TRANSFER_MIN);
}

int page_builder_add(struct rpc_page_builder *builder, const struct backend_page_entry *entry,
                     size_t name_length)
{
    if (name_length > 0 && name_length <= 2 && memcmp(entry->name, "..", name_length) == 0)
        return 0;
    if (!name_is_valid(entry->name, name_length) || entry->handle_length > HANDLE_MAX)
        return -EIO;

    size_t needed = builder->used + name_length + 1 + entry->handle_length;
    if (needed > builder->room) {
        builder->room = 2 * needed + 1024;
        builder->bytes = xreallocarray(builder->bytes, builder->room, 1);
    }
    if (builder->count == builder->capacity) {
        builder->capacity = 2 * builder->capacity + 32;
        builder->entries = xreallocarray(builder->entries, builder->capacity, sizeof(*entry));
    }
    builder->entries[builder->count++] = *entry;

    char *end = mempcpy(builder->bytes + builder->used, entry->name, name_length);
    *end++ = '\0';
    if (entry->handle_length > 0)
        memcpy(end, entry->handle, entry->handle_length);
    builder->used = needed;
    return 0;
}

void page_builder_finish(struct rpc_page_builder *builder, struct backend_op *op)
{
    size_t table_size = builder->count * sizeof(struct backend_page_entry);
    struct backend_page_entry *entries =
        xreallocarray(builder->entries, table_size + builder->used + 1, 1);
    char *bytes = (char *)entries + table_size;

    if (builder->used > 0)
        memcpy(bytes, builder->bytes, builder->used);
    for (size_t i = 0; i < builder->count; i++) {
        entries[i].name = bytes;
        bytes += strlen(bytes) + 1;
        entries[i].handle = entries[i].handle_length > 0 ? (uint8_t *)bytes : NULL;
        bytes += entries[i].handle_length;
    }
    op->data = op->page.entries = entries;
    op->page.count = builder->count;
    builder->entries = NULL;
    page_builder_discard(builder);
}

void page_builder_discard(struct rpc_page_builder *builder)
{
    free(builder->entries);
    free(builder->bytes);
    *builder = (struct rpc_page_builder){0};
}

/* Values stand in the order of their attribute numbers. No length from the server is trusted. */
#include "attributes.h"

#include "briskfs/table.h"
#include "rpc/common.h"

#include <sys/stat.h>
#include <sys/sysmacros.h>

static struct nfs4_supported get_long_bitmap(struct rpc_reader *reader)
{
    uint64_t count = xdr_get_u32(reader);
    uint32_t words[3] = {0};

    for (unsigned i = 0; i < ARRAY_SIZE(words) && count > 0; i++, count--)
        words[i] = xdr_get_u32(reader);
    xdr_take(reader, 4 * count);
    return (struct nfs4_supported){(uint64_t)words[1] << 32 | words[0], words[2]};
}

uint64_t get_bitmap(struct rpc_reader *reader)
{
    return get_long_bitmap(reader).attributes;
}

void put_bitmap(struct rpc_writer *writer, uint64_t attributes)
{
    xdr_put_u32(writer, attributes >> 32 ? 2 : 1);
    xdr_put_u32(writer, (uint32_t)attributes);
    if (attributes >> 32)
        xdr_put_u32(writer, attributes >> 32);
}

struct nfs4_fattr get_fattr(struct rpc_reader *reader)
{
    uint64_t present = get_bitmap(reader);

    return (struct nfs4_fattr){present, xdr_get_bytes(reader)};
}

static struct backend_file_time read_time(struct rpc_reader *reader)
{
    int64_t seconds = (int64_t)xdr_get_u64(reader);

    return (struct backend_file_time){seconds, min_u64(xdr_get_u32(reader), SECOND - 1)};
}

static uint64_t read_volume(struct rpc_reader *reader)
{
    uint64_t fsid[2];

    fsid[0] = xdr_get_u64(reader);
    fsid[1] = xdr_get_u64(reader);
    return stable_hash(fsid, sizeof(fsid));
}

static uint32_t read_device(struct rpc_reader *reader)
{
    uint32_t major_number = xdr_get_u32(reader);
    uint32_t minor_number = xdr_get_u32(reader);

    return (uint32_t)makedev(major_number, minor_number);
}

static void read_value(struct rpc_reader *reader, int attribute, struct nfs4_attributes *decoded)
{
    struct backend_attr *attr = &decoded->attr;

    switch (attribute) {
    case FATTR4_SUPPORTED_ATTRS:
        decoded->supported = get_long_bitmap(reader);
        break;
    case FATTR4_TYPE:
        decoded->type = nfs_type_to_mode(xdr_get_u32(reader));
        break;
    case FATTR4_FH_EXPIRE_TYPE:
        decoded->handle_expiry = xdr_get_u32(reader);
        break;
    case FATTR4_CHANGE:
        attr->change = xdr_get_u64(reader);
        break;
    case FATTR4_SIZE:
        attr->size = xdr_get_u64(reader);
        reader->broken |= attr->size > INT64_MAX;
        break;
    case FATTR4_FSID:
        attr->volume = read_volume(reader);
        break;
    case FATTR4_LEASE_TIME:
        decoded->lease_seconds = xdr_get_u32(reader);
        break;
    case FATTR4_RDATTR_ERROR:
        decoded->entry_status = xdr_get_u32(reader);
        break;
    case FATTR4_CASE_INSENSITIVE:
        decoded->ignores_case = xdr_get_u32(reader);
        break;
    case FATTR4_FILEHANDLE:
        decoded->handle = xdr_get_bytes(reader);
        break;
    case FATTR4_FILEID:
    case FATTR4_MOUNTED_ON_FILEID: /* only ever asked for in place of the other */
        attr->inode = xdr_get_u64(reader);
        break;
    case FATTR4_FILES_AVAIL:
        decoded->files_available = xdr_get_u64(reader);
        break;
    case FATTR4_FILES_FREE:
        decoded->files_free = xdr_get_u64(reader);
        break;
    case FATTR4_FILES_TOTAL:
        decoded->files_total = xdr_get_u64(reader);
        break;
    case FATTR4_MAXNAME:
        decoded->name_max = xdr_get_u32(reader);
        break;
    case FATTR4_MAXREAD:
        decoded->max_read = xdr_get_u64(reader);
        break;
    case FATTR4_MAXWRITE:
        decoded->max_write = xdr_get_u64(reader);
        break;
    case FATTR4_MODE:
        attr->mode = xdr_get_u32(reader) & PERMISSION_BITS;
        break;
    case FATTR4_NUMLINKS:
        attr->nlink = xdr_get_u32(reader);
        break;
    case FATTR4_OWNER:
        decoded->owner = xdr_get_bytes(reader);
        break;
    case FATTR4_OWNER_GROUP:
        decoded->group = xdr_get_bytes(reader);
        break;
    case FATTR4_RAWDEV:
        attr->rdev = read_device(reader);
        break;
    case FATTR4_SPACE_AVAIL:
        decoded->space_available = xdr_get_u64(reader);
        break;
    case FATTR4_SPACE_FREE:
        decoded->space_free = xdr_get_u64(reader);
        break;
    case FATTR4_SPACE_TOTAL:
        decoded->space_total = xdr_get_u64(reader);
        break;
    case FATTR4_SPACE_USED:
        attr->blocks = (xdr_get_u64(reader) + 511) / 512;
        break;
    case FATTR4_TIME_ACCESS:
        attr->atime = read_time(reader);
        break;
    case FATTR4_TIME_METADATA:
        attr->ctime = read_time(reader);
        break;
    case FATTR4_TIME_MODIFY:
        attr->mtime = read_time(reader);
        break;
    default:
        reader->broken = true;
    }
}

bool attributes_decode(const struct nfs4_fattr *encoded, struct nfs4_attributes *decoded)
{
    struct rpc_reader reader = xdr_reader_of(encoded->values);
    struct backend_attr *attr = &decoded->attr;

    *decoded = (struct nfs4_attributes){.present = encoded->present};
    for (uint64_t left = decoded->present; left && !reader.broken; left &= left - 1)
        read_value(&reader, __builtin_ctzll(left), decoded);

    /* The protocol makes these optional, and a pseudo file system may go without. */
    if (!(decoded->present & ATTRIBUTE(MODE)))
        attr->mode = 0555;
    if (!(decoded->present & ATTRIBUTE(NUMLINKS)))
        attr->nlink = 1;

    bool enough = decoded->type && (decoded->present & ATTRIBUTE(SIZE));

    attr->mode = enough ? attr->mode | decoded->type : 0;
    return !reader.broken;
}

/* Begins an fattr4, and gives the place of its length. */
static size_t begin_values(struct rpc_writer *writer, uint64_t present)
{
    put_bitmap(writer, present);
    return xdr_reserve_u32(writer);
}

static void put_time(struct rpc_writer *writer, struct backend_file_time time)
{
    xdr_put_u64(writer, (uint64_t)time.seconds);
    xdr_put_u32(writer, time.nanoseconds);
}

static void put_new_time(struct rpc_writer *writer, bool now, struct backend_file_time time)
{
    xdr_put_u32(writer, now ? SET_TO_SERVER_TIME4 : SET_TO_CLIENT_TIME4);
    if (!now)
        put_time(writer, time);
}

void put_attributes_to_set(struct rpc_writer *writer, unsigned set, const struct backend_attr *attr,
                           const char *owner, const char *group)
{
    bool atime = set & (SET_ATIME | SET_ATIME_NOW), mtime = set & (SET_MTIME | SET_MTIME_NOW);
    size_t length = begin_values(
        writer,
        (set & SET_SIZE ? ATTRIBUTE(SIZE) : 0) | (set & SET_MODE ? ATTRIBUTE(MODE) : 0) |
            (set & SET_UID ? ATTRIBUTE(OWNER) : 0) | (set & SET_GID ? ATTRIBUTE(OWNER_GROUP) : 0) |
            (atime ? ATTRIBUTE(TIME_ACCESS_SET) : 0) | (mtime ? ATTRIBUTE(TIME_MODIFY_SET) : 0));

    if (set & SET_SIZE)
        xdr_put_u64(writer, attr->size);
    if (set & SET_MODE)
        xdr_put_u32(writer, attr->mode & PERMISSION_BITS);
    if (set & SET_UID)
        xdr_put_string(writer, owner);
    if (set & SET_GID)
        xdr_put_string(writer, group);
    if (atime)
        put_new_time(writer, set & SET_ATIME_NOW, attr->atime);
    if (mtime)
        put_new_time(writer, set & SET_MTIME_NOW, attr->mtime);
    xdr_set_length(writer, length);
}

/* Without ACLs nothing is inherited, and Linux's server once ignored the umask there. */
bool takes_umask(const struct nfs4_supported *supported)
{
    return (supported->later_attributes & LATER_ATTRIBUTE(MODE_UMASK)) &&
           (supported->attributes & ATTRIBUTE(ACL));
}

void put_attributes_of_new_file(struct rpc_writer *writer, const struct backend_op *op,
                                const struct backend_file_time *atime, bool with_umask)
{
    struct backend_attr attr = {.mode = op->kind == OP_SYMLINK ? 0777 : op->mode};

    if (atime)
        attr.atime = *atime;
    if (!with_umask) {
        put_attributes_to_set(writer, SET_MODE | (atime ? SET_ATIME : 0), &attr, NULL, NULL);
        return;
    }
    xdr_put_u32(writer, 3);
    xdr_put_u32(writer, 0);
    xdr_put_u32(writer, atime ? ATTRIBUTE(TIME_ACCESS_SET) >> 32 : 0);
    xdr_put_u32(writer, LATER_ATTRIBUTE(MODE_UMASK));

    size_t length = xdr_reserve_u32(writer);
    if (atime)
        put_new_time(writer, false, *atime);
    xdr_put_u32(writer, (op->mode | op->umasked_bits) & PERMISSION_BITS);
    xdr_put_u32(writer, op->umasked_bits);
    xdr_set_length(writer, length);
}

void put_attributes_of_directory(struct rpc_writer *writer)
{
    size_t length = begin_values(writer, ATTRIBUTE(TYPE));

    xdr_put_u32(writer, nfs_type_from_mode(S_IFDIR));
    xdr_set_length(writer, length);
}

void put_attributes_expected(struct rpc_writer *writer, const struct backend_expectation *expected,
                             bool identity_only, const uint64_t *inode)
{
    uint64_t present = inode ? ATTRIBUTE(FILEID) : expected->handle ? ATTRIBUTE(FILEHANDLE) : 0;

    if (!identity_only)
        present |=
            ATTRIBUTE(SIZE) | ATTRIBUTE(TIME_MODIFY) | (expected->change ? ATTRIBUTE(CHANGE) : 0);

    size_t length = begin_values(writer, present);
    if (present & ATTRIBUTE(CHANGE))
        xdr_put_u64(writer, expected->change);
    if (present & ATTRIBUTE(SIZE))
        xdr_put_u64(writer, expected->size);
    if (present & ATTRIBUTE(FILEHANDLE))
        xdr_put_bytes(writer, expected->handle, expected->handle_length);
    if (inode)
        xdr_put_u64(writer, *inode);
    if (present & ATTRIBUTE(TIME_MODIFY))
        put_time(writer, expected->mtime);
    xdr_set_length(writer, length);
}

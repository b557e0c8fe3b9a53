/* Values stand in the order of their attribute numbers. No length from the server is trusted. */
#include "attributes.h"

#include "briskfs/table.h"
#include "rpc/common.h"

#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

struct nfs4_reader {
    const char *at;
    size_t left;
    bool broken;
};

static uint32_t read_u32(struct nfs4_reader *reader)
{
    uint32_t word;

    if (reader->left < sizeof(word)) {
        reader->broken = true;
        return 0;
    }
    memcpy(&word, reader->at, sizeof(word));
    reader->at += sizeof(word);
    reader->left -= sizeof(word);
    return ntohl(word);
}

static uint64_t read_u64(struct nfs4_reader *reader)
{
    uint64_t high = read_u32(reader);

    return high << 32 | read_u32(reader);
}

static struct nfs4_bytes read_bytes(struct nfs4_reader *reader)
{
    uint64_t length = read_u32(reader), padded = (length + 3) & ~UINT64_C(3);
    struct nfs4_bytes bytes = {reader->at, length};

    if (reader->broken || padded > reader->left) {
        reader->broken = true;
        return (struct nfs4_bytes){0};
    }
    reader->at += padded;
    reader->left -= padded;
    return bytes;
}

static struct backend_file_time read_time(struct nfs4_reader *reader)
{
    int64_t seconds = (int64_t)read_u64(reader);

    return (struct backend_file_time){seconds, min_u64(read_u32(reader), SECOND - 1)};
}

static uint64_t read_volume(struct nfs4_reader *reader)
{
    uint64_t fsid[2];

    fsid[0] = read_u64(reader);
    fsid[1] = read_u64(reader);
    return stable_hash(fsid, sizeof(fsid));
}

static uint32_t read_device(struct nfs4_reader *reader)
{
    uint32_t major_number = read_u32(reader);

    return (uint32_t)makedev(major_number, read_u32(reader));
}

static void read_value(struct nfs4_reader *reader, int attribute, struct nfs4_attributes *decoded)
{
    struct backend_attr *attr = &decoded->attr;

    switch (attribute) {
    case FATTR4_TYPE:
        decoded->type = nfs_type_to_mode(read_u32(reader));
        break;
    case FATTR4_FH_EXPIRE_TYPE:
        decoded->handle_expiry = read_u32(reader);
        break;
    case FATTR4_CHANGE:
        attr->change = read_u64(reader);
        break;
    case FATTR4_SIZE:
        attr->size = read_u64(reader);
        reader->broken |= attr->size > INT64_MAX;
        break;
    case FATTR4_FSID:
        attr->volume = read_volume(reader);
        break;
    case FATTR4_LEASE_TIME:
        decoded->lease_seconds = read_u32(reader);
        break;
    case FATTR4_RDATTR_ERROR:
        decoded->entry_status = read_u32(reader);
        break;
    case FATTR4_CASE_INSENSITIVE:
        decoded->ignores_case = read_u32(reader);
        break;
    case FATTR4_FILEHANDLE:
        decoded->handle = read_bytes(reader);
        break;
    case FATTR4_FILEID:
    case FATTR4_MOUNTED_ON_FILEID: /* only ever asked for in place of the other */
        attr->inode = read_u64(reader);
        break;
    case FATTR4_FILES_AVAIL:
        decoded->files_available = read_u64(reader);
        break;
    case FATTR4_FILES_FREE:
        decoded->files_free = read_u64(reader);
        break;
    case FATTR4_FILES_TOTAL:
        decoded->files_total = read_u64(reader);
        break;
    case FATTR4_MAXNAME:
        decoded->name_max = read_u32(reader);
        break;
    case FATTR4_MAXREAD:
        decoded->max_read = read_u64(reader);
        break;
    case FATTR4_MAXWRITE:
        decoded->max_write = read_u64(reader);
        break;
    case FATTR4_MODE:
        attr->mode = read_u32(reader) & ALLPERMS;
        break;
    case FATTR4_NUMLINKS:
        attr->nlink = read_u32(reader);
        break;
    case FATTR4_OWNER:
        decoded->owner = read_bytes(reader);
        break;
    case FATTR4_OWNER_GROUP:
        decoded->group = read_bytes(reader);
        break;
    case FATTR4_RAWDEV:
        attr->rdev = read_device(reader);
        break;
    case FATTR4_SPACE_AVAIL:
        decoded->space_available = read_u64(reader);
        break;
    case FATTR4_SPACE_FREE:
        decoded->space_free = read_u64(reader);
        break;
    case FATTR4_SPACE_TOTAL:
        decoded->space_total = read_u64(reader);
        break;
    case FATTR4_SPACE_USED:
        attr->blocks = (read_u64(reader) + 511) / 512;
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

bool attributes_decode(const fattr4 *encoded, struct nfs4_attributes *decoded)
{
    struct nfs4_reader reader = {encoded->attr_vals.attrlist4_val, encoded->attr_vals.attrlist4_len,
                                 false};
    struct backend_attr *attr = &decoded->attr;

    *decoded = (struct nfs4_attributes){0};
    /* Later words stand for later values, which can stay unread. */
    for (unsigned i = 0; i < encoded->attrmask.bitmap4_len && i < 2; i++)
        decoded->present |= (uint64_t)encoded->attrmask.bitmap4_val[i] << (32 * i);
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

bool reply_attributes(struct nfs4_reply *reply, struct nfs4_attributes *decoded)
{
    const nfs_resop4 *result = reply_next(reply, V4_GETATTR);

    return result &&
           attributes_decode(&result->nfs_resop4_u.opgetattr.GETATTR4res_u.resok4.obj_attributes,
                             decoded);
}

/* Appends values to a compound's scratch space, which nothing else may use meanwhile. */
struct nfs4_writer {
    struct nfs4_compound *compound;
    uint32_t *start;
    uint64_t present;
};

static struct nfs4_writer start_writing(struct nfs4_compound *compound)
{
    return (struct nfs4_writer){compound, compound_reserve(compound, 0), 0};
}

static void write_u32(struct nfs4_writer *writer, uint32_t value)
{
    *compound_reserve(writer->compound, 1) = htonl(value);
}

static void write_u64(struct nfs4_writer *writer, uint64_t value)
{
    write_u32(writer, value >> 32);
    write_u32(writer, (uint32_t)value);
}

static void write_bytes(struct nfs4_writer *writer, const void *data, size_t length)
{
    size_t words = (length + 3) / 4;

    write_u32(writer, length);
    memcpy(memset(compound_reserve(writer->compound, words), 0, 4 * words), data, length);
}

static void write_time(struct nfs4_writer *writer, struct backend_file_time time)
{
    write_u64(writer, (uint64_t)time.seconds);
    write_u32(writer, time.nanoseconds);
}

static void write_new_time(struct nfs4_writer *writer, bool now, struct backend_file_time time)
{
    write_u32(writer, now ? SET_TO_SERVER_TIME4 : SET_TO_CLIENT_TIME4);
    if (!now)
        write_time(writer, time);
}

/* Notes that the attribute's value comes next, if it is wanted. */
static bool include(struct nfs4_writer *writer, uint64_t attribute, bool wanted)
{
    if (wanted)
        writer->present |= attribute;
    return wanted;
}

static fattr4 finish_writing(struct nfs4_writer *writer)
{
    size_t length = 4 * (size_t)(compound_reserve(writer->compound, 0) - writer->start);

    return (fattr4){compound_bitmap(writer->compound, writer->present),
                    {length, (char *)writer->start}};
}

fattr4 attributes_to_set(struct nfs4_compound *compound, unsigned set,
                         const struct backend_attr *attr, const char *owner, const char *group)
{
    struct nfs4_writer writer = start_writing(compound);

    if (include(&writer, ATTRIBUTE(SIZE), set & SET_SIZE))
        write_u64(&writer, attr->size);
    if (include(&writer, ATTRIBUTE(MODE), set & SET_MODE))
        write_u32(&writer, attr->mode & ALLPERMS);
    if (include(&writer, ATTRIBUTE(OWNER), set & SET_UID))
        write_bytes(&writer, owner, strlen(owner));
    if (include(&writer, ATTRIBUTE(OWNER_GROUP), set & SET_GID))
        write_bytes(&writer, group, strlen(group));
    if (include(&writer, ATTRIBUTE(TIME_ACCESS_SET), set & (SET_ATIME | SET_ATIME_NOW)))
        write_new_time(&writer, set & SET_ATIME_NOW, attr->atime);
    if (include(&writer, ATTRIBUTE(TIME_MODIFY_SET), set & (SET_MTIME | SET_MTIME_NOW)))
        write_new_time(&writer, set & SET_MTIME_NOW, attr->mtime);
    return finish_writing(&writer);
}

fattr4 attributes_of_directory(struct nfs4_compound *compound)
{
    struct nfs4_writer writer = start_writing(compound);

    writer.present = ATTRIBUTE(TYPE);
    write_u32(&writer, NF4DIR);
    return finish_writing(&writer);
}

fattr4 attributes_expected(struct nfs4_compound *compound,
                           const struct backend_expectation *expected, bool identity_only,
                           const uint64_t *inode)
{
    struct nfs4_writer writer = start_writing(compound);

    if (include(&writer, ATTRIBUTE(SIZE), !identity_only))
        write_u64(&writer, expected->size);
    if (include(&writer, ATTRIBUTE(FILEHANDLE), expected->handle && !inode))
        write_bytes(&writer, expected->handle, expected->handle_length);
    if (include(&writer, ATTRIBUTE(FILEID), inode))
        write_u64(&writer, *inode);
    if (include(&writer, ATTRIBUTE(TIME_MODIFY), !identity_only))
        write_time(&writer, expected->mtime);
    return finish_writing(&writer);
}

/* Many servers never set `atomic`, so it is not asked for. */
struct backend_stamp stamp_before(const change_info4 *change, const struct backend_attr *after)
{
    /* A counter of 0 stands for none. */
    if (!after->mode || change->before == 0 || change->after == 0 || change->after != after->change)
        return (struct backend_stamp){0};
    return (struct backend_stamp){.known = true, .change = change->before};
}

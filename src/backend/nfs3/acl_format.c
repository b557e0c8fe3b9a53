/*
 * NFSACL is Solaris's, and differs from Linux in three ways: its entries come in any order, those
 * of the owner and the group carry their ids, and even an ACL of mode bits alone has a mask.
 */
#include "nfs3/acl_format.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define ALL_RIGHTS 7
#define NO_ID UINT32_MAX
#define MODE_ENTRIES 3
#define WIRE_DEFAULT_FLAG 0x1000
#define XATTR_VERSION 2

/* Both forms number them alike. */
enum tag {
    TAG_OWNER = 0x01,
    TAG_USER = 0x02,
    TAG_OWNING_GROUP = 0x04,
    TAG_GROUP = 0x08,
    TAG_MASK = 0x10,
    TAG_OTHER = 0x20,
};

#define NAMED_TAGS (TAG_USER | TAG_GROUP)
#define MODE_TAGS (TAG_OWNER | TAG_OWNING_GROUP | TAG_OTHER)

/* These follow the version. All is little-endian. */
struct xattr_entry {
    uint16_t tag, rights;
    uint32_t id;
};

static int compare_entries(const void *a, const void *b)
{
    const struct nfs3_acl_entry *left = a, *right = b;

    if (left->tag != right->tag)
        return left->tag < right->tag ? -1 : 1;
    return (left->id > right->id) - (left->id < right->id);
}

/* Sorts the entries, and says whether they make an ACL. */
static bool put_in_order(struct nfs3_acl *acl)
{
    uint32_t seen = 0;

    for (size_t i = 0; i < acl->count; i++) {
        struct nfs3_acl_entry *entry = &acl->entries[i];
        bool is_named = entry->tag & NAMED_TAGS;

        if (__builtin_popcount(entry->tag) != 1 || entry->tag > TAG_OTHER ||
            entry->rights > ALL_RIGHTS || (is_named ? entry->id == NO_ID : seen & entry->tag))
            return false;
        if (!is_named)
            entry->id = NO_ID;
        seen |= entry->tag;
    }
    qsort(acl->entries, acl->count, sizeof(*acl->entries), compare_entries);
    return seen == 0 ||
           ((seen & MODE_TAGS) == MODE_TAGS && (!(seen & NAMED_TAGS) || (seen & TAG_MASK)));
}

void acl_from_wire(struct nfs3_acl *acl, struct rpc_reader *reader)
{
    uint32_t announced = xdr_get_u32(reader), count = xdr_get_u32(reader);
    struct nfs3_acl_entry *entries = acl->entries;

    reader->broken |= count != announced || count > ACL_ENTRIES_MAX;
    for (acl->count = 0; acl->count < count && !reader->broken; acl->count++) {
        struct nfs3_acl_entry *entry = &entries[acl->count];

        entry->tag = xdr_get_u32(reader) & ~WIRE_DEFAULT_FLAG;
        entry->id = xdr_get_u32(reader);
        /* Solaris sets further bits in a mask. */
        entry->rights = xdr_get_u32(reader) & ALL_RIGHTS;
    }
    reader->broken |= !put_in_order(acl);
    if (!reader->broken && acl->count == MODE_ENTRIES + 1 && entries[1].rights == entries[2].rights)
        acl_from_mode(acl, acl_to_mode(acl));
}

static void put_entry(struct rpc_writer *writer, uint32_t tag, uint32_t id, uint32_t rights)
{
    xdr_put_u32(writer, tag);
    xdr_put_u32(writer, id);
    xdr_put_u32(writer, rights);
}

void acl_to_wire(const struct nfs3_acl *acl, bool is_default, const struct backend_object *file,
                 struct rpc_writer *writer)
{
    uint32_t flag = is_default ? WIRE_DEFAULT_FLAG : 0;
    bool lacks_mask = acl->count == MODE_ENTRIES;

    xdr_put_u32(writer, acl->count + lacks_mask);
    xdr_put_u32(writer, acl->count + lacks_mask);
    for (size_t i = 0; i < acl->count; i++) {
        const struct nfs3_acl_entry *entry = &acl->entries[i];
        uint32_t id = entry->tag == TAG_OWNER          ? file->uid
                      : entry->tag == TAG_OWNING_GROUP ? file->gid
                      : entry->tag & NAMED_TAGS        ? entry->id
                                                       : 0;

        put_entry(writer, entry->tag | flag, id, entry->rights);
        if (lacks_mask && entry->tag == TAG_OWNING_GROUP)
            put_entry(writer, TAG_MASK | flag, 0, entry->rights);
    }
}

int acl_from_xattr(struct nfs3_acl *acl, const void *value, size_t size)
{
    struct xattr_entry entry;
    uint32_t version;

    acl->count = 0;
    if (size == 0)
        return 0;
    if (size % sizeof(entry) != sizeof(version))
        return -EINVAL;
    memcpy(&version, value, sizeof(version));
    if (le32toh(version) != XATTR_VERSION)
        return -EINVAL;
    if (size / sizeof(entry) > ACL_ENTRIES_MAX)
        return -ENOSPC;
    for (size_t at = sizeof(version); at < size; at += sizeof(entry)) {
        memcpy(&entry, (const char *)value + at, sizeof(entry));
        acl->entries[acl->count++] =
            (struct nfs3_acl_entry){le16toh(entry.tag), le32toh(entry.id), le16toh(entry.rights)};
    }
    return put_in_order(acl) ? 0 : -EINVAL;
}

void acl_to_xattr(const struct nfs3_acl *acl, struct backend_op *op)
{
    uint32_t version = htole32(XATTR_VERSION);
    size_t size = sizeof(version) + acl->count * sizeof(struct xattr_entry);

    if (acl->count == 0)
        return;
    op->data = xreallocarray(op->data, op->count + size, 1);

    char *end = mempcpy((char *)op->data + op->count, &version, sizeof(version));
    for (size_t i = 0; i < acl->count; i++) {
        const struct nfs3_acl_entry *from = &acl->entries[i];
        struct xattr_entry entry = {htole16(from->tag), htole16(from->rights), htole32(from->id)};

        end = mempcpy(end, &entry, sizeof(entry));
    }
    op->count += size;
}

void acl_from_mode(struct nfs3_acl *acl, uint32_t mode)
{
    acl->count = MODE_ENTRIES;
    acl->entries[0] = (struct nfs3_acl_entry){TAG_OWNER, NO_ID, mode >> 6 & ALL_RIGHTS};
    acl->entries[1] = (struct nfs3_acl_entry){TAG_OWNING_GROUP, NO_ID, mode >> 3 & ALL_RIGHTS};
    acl->entries[2] = (struct nfs3_acl_entry){TAG_OTHER, NO_ID, mode & ALL_RIGHTS};
}

/* The last entry but one is the mask, or without a mask the owning group's. */
uint32_t acl_to_mode(const struct nfs3_acl *acl)
{
    if (acl->count == 0)
        return 0;
    return acl->entries[0].rights << 6 | acl->entries[acl->count - 2].rights << 3 |
           acl->entries[acl->count - 1].rights;
}

bool acl_is_extended(const struct nfs3_acl *acl)
{
    return acl->count > MODE_ENTRIES;
}

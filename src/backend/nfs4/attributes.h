/* fattr4, which libnfs leaves as a bitmap and a string of bytes. */
#pragma once

#include "compound.h"

#define ATTRIBUTE(name) (UINT64_C(1) << FATTR4_##name)

#define IDENTITY_ATTRIBUTES (ATTRIBUTE(TYPE) | ATTRIBUTE(FSID) | ATTRIBUTE(FILEID))
#define FILE_ATTRIBUTES                                                                            \
    (IDENTITY_ATTRIBUTES | ATTRIBUTE(CHANGE) | ATTRIBUTE(SIZE) | ATTRIBUTE(MODE) |                 \
     ATTRIBUTE(NUMLINKS) | ATTRIBUTE(OWNER) | ATTRIBUTE(OWNER_GROUP) | ATTRIBUTE(RAWDEV) |         \
     ATTRIBUTE(SPACE_USED) | ATTRIBUTE(TIME_ACCESS) | ATTRIBUTE(TIME_METADATA) |                   \
     ATTRIBUTE(TIME_MODIFY))
#define SPACE_ATTRIBUTES                                                                           \
    (ATTRIBUTE(FILES_AVAIL) | ATTRIBUTE(FILES_FREE) | ATTRIBUTE(FILES_TOTAL) |                     \
     ATTRIBUTE(MAXNAME) | ATTRIBUTE(SPACE_AVAIL) | ATTRIBUTE(SPACE_FREE) | ATTRIBUTE(SPACE_TOTAL))
#define EXPORT_ATTRIBUTES                                                                          \
    (ATTRIBUTE(FH_EXPIRE_TYPE) | ATTRIBUTE(LEASE_TIME) | ATTRIBUTE(CASE_INSENSITIVE) |             \
     ATTRIBUTE(MAXREAD) | ATTRIBUTE(MAXWRITE))

#define OWNER_LENGTH_MAX 320

/* Points into the reply. */
struct nfs4_bytes {
    const char *data;
    size_t length;
};

/* What the server left out is zero. */
struct nfs4_attributes {
    uint64_t present;
    uint32_t type;            /* S_IFREG and so on */
    struct backend_attr attr; /* `mode` is 0 unless there is enough for a stat; no owners yet */
    struct nfs4_bytes owner, group, handle;
    uint32_t entry_status, lease_seconds, handle_expiry, name_max, ignores_case;
    uint64_t max_read, max_write;
    uint64_t files_available, files_free, files_total;
    uint64_t space_available, space_free, space_total;
};

/* False if it is malformed, or holds an attribute that is never asked for. */
bool attributes_decode(const fattr4 *encoded, struct nfs4_attributes *decoded);
/* The next GETATTR. */
bool reply_attributes(struct nfs4_reply *reply, struct nfs4_attributes *decoded);

/* `set` is an enum backend_set_attr. The names, at most OWNER_LENGTH_MAX long, stand for the ids.
 */
fattr4 attributes_to_set(struct nfs4_compound *compound, unsigned set,
                         const struct backend_attr *attr, const char *owner, const char *group);
/* For VERIFY and NVERIFY. */
fattr4 attributes_of_directory(struct nfs4_compound *compound);
/* `inode`, if given, is used in place of the handle. */
fattr4 attributes_expected(struct nfs4_compound *compound,
                           const struct backend_expectation *expected, bool identity_only,
                           const uint64_t *inode);

/* A directory's stamp before a change. It is known only if that change led to `after`. */
struct backend_stamp stamp_before(const change_info4 *change, const struct backend_attr *after);

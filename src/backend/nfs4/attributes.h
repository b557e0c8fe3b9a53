/* fattr4: a bitmap, and then the values of the attributes that it names. */
#pragma once

#include "briskfs/backend.h"
#include "protocol.h"
#include "rpc/xdr.h"

#define ATTRIBUTE(name) (UINT64_C(1) << FATTR4_##name)
/* For those from 64 on, in the third word of a bitmap. */
#define LATER_ATTRIBUTE(name) (UINT32_C(1) << (FATTR4_##name - 64))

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
    (ATTRIBUTE(SUPPORTED_ATTRS) | ATTRIBUTE(FH_EXPIRE_TYPE) | ATTRIBUTE(LEASE_TIME) |              \
     ATTRIBUTE(CASE_INSENSITIVE) | ATTRIBUTE(MAXREAD) | ATTRIBUTE(MAXWRITE))

#define OWNER_LENGTH_MAX 320

/* Not yet decoded. It points into the reply. */
struct nfs4_fattr {
    uint64_t present;
    struct rpc_bytes values;
};

/* The attributes that a file system has. */
struct nfs4_supported {
    uint64_t attributes;
    uint32_t later_attributes;
};

/* What the server left out is zero. */
struct nfs4_attributes {
    uint64_t present;
    uint32_t type;            /* S_IFREG and so on */
    struct backend_attr attr; /* `mode` is 0 unless there is enough for a stat; no owners yet */
    struct rpc_bytes owner, group, handle;
    uint32_t entry_status, lease_seconds, handle_expiry, name_max, ignores_case;
    struct nfs4_supported supported;
    uint64_t max_read, max_write;
    uint64_t files_available, files_free, files_total;
    uint64_t space_available, space_free, space_total;
};

/* Bit N stands for attribute N. Later ones have later values, which can stay unread. */
uint64_t get_bitmap(struct rpc_reader *reader);
void put_bitmap(struct rpc_writer *writer, uint64_t attributes);
struct nfs4_fattr get_fattr(struct rpc_reader *reader);
/* False if it is malformed, or holds an attribute that is never asked for. */
bool attributes_decode(const struct nfs4_fattr *encoded, struct nfs4_attributes *decoded);

/* `set` is an enum backend_set_attr. The names stand for the ids. */
void put_attributes_to_set(struct rpc_writer *writer, unsigned set, const struct backend_attr *attr,
                           const char *owner, const char *group);
/* Whether the server would apply the umask itself, unless the directory has an ACL to inherit. */
bool takes_umask(const struct nfs4_supported *supported);
/* For the file that `op` makes, with `atime` if that is given. */
void put_attributes_of_new_file(struct rpc_writer *writer, const struct backend_op *op,
                                const struct backend_file_time *atime, bool with_umask);
/* For VERIFY and NVERIFY. */
void put_attributes_of_directory(struct rpc_writer *writer);
/* `inode`, if given, is used in place of the handle. */
void put_attributes_expected(struct rpc_writer *writer, const struct backend_expectation *expected,
                             bool identity_only, const uint64_t *inode);

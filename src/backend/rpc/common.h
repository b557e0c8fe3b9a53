/* What NFSv3 and NFSv4 have in common above the transport. */
#pragma once

#include "briskfs/nfs.h"
#include "rpc/xdr.h"

/* The separate ranges that one owner may lock in one file. */
#define RANGES_MAX 16384

/* 0 or a negative errno, for an nfsstat3 or an nfsstat4. Whatever has no errno gives -EIO. */
int nfs_status_to_error(uint32_t status);
/* S_IFREG and so on for an ftype3 or an nfs_ftype4, or 0. */
uint32_t nfs_type_to_mode(uint32_t type);
/* The reverse, for the type bits of `mode`. */
uint32_t nfs_type_from_mode(uint32_t mode);
/* False if the handle is empty or too long. */
bool nfs_handle_set(struct backend_handle *handle, const void *bytes, size_t length);
bool nfs_handle_is(const struct backend_handle *handle, const void *bytes, size_t length);

/* The ACCESS bits to ask for, and the enum backend_right that the granted ones amount to. */
uint32_t nfs_access_mask(uint32_t mode);
unsigned nfs_access_to_rights(uint32_t granted, uint32_t mode);
/* Whether `rights` allow an open(2) with these flags. */
bool nfs_rights_allow_open(unsigned rights, int flags);

/* A lock that a server describes. A length of 0, or one past the largest offset, is to the end. */
struct backend_file_lock nfs_lock_in_the_way(bool exclusive, uint64_t offset, uint64_t length);
void nfs_log_lost_lock(const char *name);
/* Makes it the result of an OP_READLINK, or gives an error if no link can have that text. */
int nfs_take_link_text(struct backend_op *op, struct rpc_bytes text);
/* Whether the server will not set these attributes, as one may where ACLs rule. */
bool nfs_is_refusal(int error);
/* The mark by which a file shows that an exclusive create has made it. */
uint64_t nfs_create_verifier(void);
/* The most to ask for in one page of a listing. Servers give far more than they advertise. */
size_t nfs_listing_size(size_t rsize);
/* How long an operation on a soft mount waits for something other than its own reply. */
uint64_t nfs_soft_time_limit(const struct nfs_config *config);
/* The size for reads or writes, from the option and the server's limit; either may be 0. */
size_t nfs_transfer_size(size_t option, uint64_t server_limit);

/* Collects the entries of one listing reply. It starts out zeroed. */
struct rpc_page_builder {
    struct backend_page_entry *entries;
    size_t count, capacity;
    char *bytes; /* each entry's name and handle, in order */
    size_t used, room;
};

/*
 * Copies the entry, its handle, and its name, which need not be terminated. Skips "." and "..".
 * A name that no file can have, or an oversized handle, gives -EIO.
 */
int page_builder_add(struct rpc_page_builder *builder, const struct backend_page_entry *entry,
                     size_t name_length);
/* Hands the entries to the operation's `page` and `data`. */
void page_builder_finish(struct rpc_page_builder *builder, struct backend_op *op);
void page_builder_discard(struct rpc_page_builder *builder);

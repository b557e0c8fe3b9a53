/* A POSIX ACL between its two forms: the value of an extended attribute, and NFSACL's list. */
#pragma once

#include "briskfs/backend.h"
#include "rpc/xdr.h"

#define ACL_ENTRIES_MAX 1024

struct nfs3_acl_entry {
    uint32_t tag, id, rights;
};

/* Sorted by tag and then by id, as Linux demands. With no entries, there is no ACL. */
struct nfs3_acl {
    size_t count;
    struct nfs3_acl_entry entries[ACL_ENTRIES_MAX];
};

/* Breaks the reader if it is no ACL. */
void acl_from_wire(struct nfs3_acl *acl, struct rpc_reader *reader);
void acl_to_wire(const struct nfs3_acl *acl, bool is_default, const struct backend_object *file,
                 struct rpc_writer *writer);

/* Gives -EINVAL if it is no ACL, and -ENOSPC if NFSACL cannot carry it. */
int acl_from_xattr(struct nfs3_acl *acl, const void *value, size_t size);
/* Appends it to the operation's `data`. No ACL takes no bytes. */
void acl_to_xattr(const struct nfs3_acl *acl, struct backend_op *op);

void acl_from_mode(struct nfs3_acl *acl, uint32_t mode);
uint32_t acl_to_mode(const struct nfs3_acl *acl);
/* Whether it says more than mode bits can. */
bool acl_is_extended(const struct nfs3_acl *acl);

/*
 * An operation runs as a request, which takes one step after another. A step is one RPC: it builds
 * the arguments, reads the reply, and then either finishes the request or takes another step.
 */
#pragma once

#include "nlm/nlm.h"
#include "rpc/birthmark.h"
#include "rpc/codecs.h"
#include "rpc/common.h"
#include "rpc/resend.h"
#include "rpc/rpc.h"

#include <string.h>

/* NFSACL shares NFS's port and version. */
#define ACL_PROGRAM 100227

enum nfs3_acl_procedure {
    ACL_NULL,
    ACL_GET,
    ACL_SET
};

/* For nfs3_get_result(), beside NFS's own procedures. */
#define ANY_ACL_PROCEDURE (NFS3_COMMIT + 1)

struct nfs3 {
    struct backend backend;
    struct loop *loop;
    const struct nfs_config *config;
    struct rpc_client *client;
    struct nlm *locks;
    bool closing;
    unsigned requests;
    bool is_listed; /* among the server's mounts */

    struct list answered; /* operations that needed no RPC */
    struct loop_task deliver;

    uint32_t preferred_listing_size; /* what the server advertises */
    uint32_t name_max;
    struct rpc_birthmarks birthmarks;
};

/* One open of a file: the `struct backend_file` that the layer above holds. */
struct nfs3_file {
    struct backend_handle handle;
    uint32_t gid;
    struct nlm_file *locks;
    /* How the file looked at its open. `opened_at` is 0 once that may be out of date. */
    struct backend_attr opened_as;
    uint64_t opened_at;
};

static inline struct nfs3_file *nfs3_file_of(const struct backend_op *op)
{
    return (struct nfs3_file *)op->file;
}

/* A decoded reply. It points into the message. */
union nfs3_result {
    nfsstat3 status; /* each begins with it */
    GETATTR3res getattr;
    SETATTR3res setattr;
    LOOKUP3res lookup;
    ACCESS3res access;
    WRITE3res write;
    CREATE3res create; /* also of MKDIR, SYMLINK and MKNOD */
    REMOVE3res remove; /* also of RMDIR */
    RENAME3res rename;
    LINK3res link;
    FSSTAT3res fsstat;
    FSINFO3res fsinfo;
    PATHCONF3res pathconf;
    COMMIT3res commit;
    struct {
        nfsstat3 status;
        post_op_attr attributes;
        struct rpc_reader rest;
    } contents; /* of READLINK, READ, the listings and NFSACL */
};

struct nfs3_request;

struct nfs3_step {
    void (*send)(struct nfs3_request *request);
    /* `error` is the reply's status, or -EOPNOTSUPP with a reply that is zeroed past its status. */
    void (*reply)(struct nfs3_request *request, int error, const union nfs3_result *reply);
    /* If a second copy could do harm: the step to take instead of sending one. */
    const struct nfs3_step *instead_of_resend;
};

struct nfs3_request {
    struct rpc_call call;
    struct nfs3 *nfs;
    struct backend_op *op;
    const struct nfs3_step *step;
    struct nlm_waiter waiter;
    uint32_t procedure; /* of the latest copy */
    unsigned attempts;  /* copies that were lost, or that lost a race */

    /* The file as it was before a removal, a rename or a truncation. */
    struct backend_expectation before;
    struct backend_handle looked_up;
    struct backend_file_time ctime_before;
    bool guarded;   /* a SETATTR goes ahead only at that ctime */
    bool truncated; /* its size is known to have been set */

    bool exclusive; /* a CREATE with this verifier */
    uint64_t verifier;
    bool mode_was_refused; /* to the file that it made */
    bool is_marked;        /* the new file is given this birthmark */
    struct backend_file_time birthmark;

    uint32_t listing_size;
    struct nfs3_acls *acls; /* what a SETACL sends */
};

/* backend.c. It knows nothing of the export yet. */
struct backend nfs3_backend(const struct nfs_config *config);

/* procedures.c. `arguments` is the procedure's libnfs structure. */
void nfs3_put_arguments(struct rpc_writer *writer, uint32_t procedure, const void *arguments);
/* False if the reply is cut short or makes no sense. */
bool nfs3_get_result(struct rpc_reader *reader, uint32_t procedure, union nfs3_result *result);

/* request.c */
/* Queues the end of an operation that needs no RPC. The second completes all such. */
void nfs3_answer(struct nfs3 *nfs, struct backend_op *op, int error);
void nfs3_deliver(struct loop_task *task);
void nfs3_start(struct nfs3 *nfs, struct backend_op *op,
                void (*begin)(struct nfs3_request *request));
void nfs3_step(struct nfs3_request *request, const struct nfs3_step *step);
/* For a step's `send`. */
void nfs3_send(struct nfs3_request *request, uint32_t procedure, const void *arguments);
void nfs3_finish(struct nfs3_request *request, int error);
/* The same for a request that has taken no step, and so is still inside submit(). */
void nfs3_finish_later(struct nfs3_request *request, int error);
/* Finishes with success, after a GETATTR if the operation has no `attr` yet. */
void nfs3_finish_with_attr(struct nfs3_request *request);
/* The file that the operation is about: the one it found or made, or else its target. */
nfs_fh3 nfs3_subject(const struct nfs3_request *request);
void send_getattr(struct nfs3_request *request);
void send_lookup(struct nfs3_request *request);
/* Returns `error`, or -EIO for a reply that cannot be used. */
int take_lookup(int error, const LOOKUP3res *result, struct backend_handle *handle,
                struct backend_attr *attr, struct backend_attr *dir_attr);
int take_getattr(int error, const GETATTR3res *result, struct backend_attr *attr);

/* The first step of each kind of operation. */
void begin_lookup(struct nfs3_request *request); /* request.c */
void begin_getattr(struct nfs3_request *request);
void begin_create(struct nfs3_request *request); /* create.c */
void begin_make(struct nfs3_request *request);
void begin_link(struct nfs3_request *request);
void begin_remove(struct nfs3_request *request); /* remove.c */
void begin_rename(struct nfs3_request *request);
void begin_list(struct nfs3_request *request);    /* list.c */
void begin_setattr(struct nfs3_request *request); /* attributes.c */
void begin_access(struct nfs3_request *request);
void begin_readlink(struct nfs3_request *request);
void begin_statfs(struct nfs3_request *request);
void begin_read(struct nfs3_request *request); /* data.c */
void begin_write(struct nfs3_request *request);
void begin_commit(struct nfs3_request *request);
void begin_getacl(struct nfs3_request *request); /* acl.c */
void begin_setacl(struct nfs3_request *request);

/* data.c: an open file, for an operation that has its `attr` or is `unchecked`. */
struct backend_file *nfs3_file_new(struct nfs3 *nfs, const struct backend_op *op, nfs_fh3 handle);

/* attributes.c. These leave `attr` alone, and return false, unless the server's are usable. */
nfstime3 time_to_wire(struct backend_file_time time);
bool attr_from_wire(struct backend_attr *attr, const fattr3 *wire);
bool attr_from_post_op(struct backend_attr *attr, const post_op_attr *wire);
/* What a reply says of a directory that the call changed. `before` is known only with `after`. */
void directory_from_wcc(struct backend_stamp *before, struct backend_attr *after,
                        const wcc_data *wire);

static inline nfs_fh3 wire_handle(const uint8_t *bytes, size_t length)
{
    return (nfs_fh3){.data = {.data_len = length, .data_val = (char *)bytes}};
}

static inline diropargs3 wire_name(const struct backend_object *directory, const char *name)
{
    return (diropargs3){wire_handle(directory->handle, directory->handle_length), (char *)name};
}

static inline bool handle_from_wire(struct backend_handle *handle, const nfs_fh3 *wire)
{
    return nfs_handle_set(handle, wire->data.data_val, wire->data.data_len);
}

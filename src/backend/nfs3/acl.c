/*
 * POSIX ACLs, through the NFSACL program. SETACL replaces both of a directory's ACLs, whichever it
 * is told to. So the one that is to stay is read just before each copy, and never from a cache.
 */
#include "nfs3/acl_format.h"
#include "nfs3/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

/* Which parts a call is about: the entries and the count of each ACL. */
#define ACCESS_PARTS 0x3
#define DEFAULT_PARTS 0xc

struct nfs3_acls {
    struct nfs3_acl access, inherited;
};

static uint32_t parts_of(const struct backend_op *op)
{
    return ACCESS_PARTS | (S_ISDIR(op->target.mode) ? DEFAULT_PARTS : 0);
}

static bool is_about_default(const struct backend_op *op)
{
    return strcmp(op->name, XATTR_DEFAULT_ACL) == 0;
}

static struct rpc_writer *begin_call(struct nfs3_request *request, uint32_t procedure)
{
    struct rpc_writer *writer = rpc_begin_in(&request->call, ACL_PROGRAM, procedure);
    nfs_fh3 handle = nfs3_subject(request);

    request->procedure = ANY_ACL_PROCEDURE;
    xdr_put_bytes(writer, handle.data.data_val, handle.data.data_len);
    xdr_put_u32(writer, parts_of(request->op));
    return writer;
}

static void send_getacl(struct nfs3_request *request)
{
    begin_call(request, ACL_GET);
    rpc_send(&request->call);
}

/* Returns `error`, or -EIO for a reply that cannot be used. */
static int take_acls(struct backend_op *op, int error, const union nfs3_result *reply,
                     struct nfs3_acls *acls)
{
    struct rpc_reader rest = reply->contents.rest;

    op->attr = (struct backend_attr){0};
    attr_from_post_op(&op->attr, &reply->contents.attributes);
    if (error)
        return error;
    if ((xdr_get_u32(&rest) & parts_of(op)) != parts_of(op))
        return -EIO;
    acl_from_wire(&acls->access, &rest);
    acls->inherited.count = 0;
    if (S_ISDIR(op->target.mode))
        acl_from_wire(&acls->inherited, &rest);
    return rest.broken ? -EIO : 0;
}

static void getacl_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    struct backend_op *op = request->op;
    struct nfs3_acls acls;

    error = take_acls(op, error, reply, &acls);
    if (!error) {
        if (acl_is_extended(&acls.access))
            acl_to_xattr(&acls.access, op);
        op->access_acl_size = op->count;
        acl_to_xattr(&acls.inherited, op);
        op->default_acl_mode = acl_to_mode(&acls.inherited);
    }
    nfs3_finish(request, error);
}

void begin_getacl(struct nfs3_request *request)
{
    static const struct nfs3_step getacl = {.send = send_getacl, .reply = getacl_reply};

    nfs3_step(request, &getacl);
}

static void send_setacl(struct nfs3_request *request)
{
    struct rpc_writer *writer = begin_call(request, ACL_SET);

    acl_to_wire(&request->acls->access, false, &request->op->target, writer);
    acl_to_wire(&request->acls->inherited, true, &request->op->target, writer);
    rpc_send(&request->call);
}

static void setacl_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    request->op->attr = (struct backend_attr){0};
    attr_from_post_op(&request->op->attr, &reply->contents.attributes);
    nfs3_finish(request, error);
}

static void old_acls_known(struct nfs3_request *request, int error, const union nfs3_result *reply);

static const struct nfs3_step read_old_acls = {.send = send_getacl, .reply = old_acls_known};
static const struct nfs3_step set_whole = {.send = send_setacl, .reply = setacl_reply};
static const struct nfs3_step set_over_old = {send_setacl, setacl_reply, &read_old_acls};

/* A removal is the setting of no ACL. */
static int take_new_acl(struct nfs3_acl *acl, const struct backend_op *op)
{
    return acl_from_xattr(acl, op->source, op->kind == OP_SETXATTR ? op->size : 0);
}

static void old_acls_known(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    struct backend_op *op = request->op;
    struct nfs3_acls *acls = request->acls;
    struct nfs3_acl *changed = is_about_default(op) ? &acls->inherited : &acls->access;

    if ((error = take_acls(op, error, reply, acls))) {
        nfs3_finish(request, error);
        return;
    }

    bool had_one = is_about_default(op) ? changed->count > 0 : acl_is_extended(changed);
    uint32_t mode = acls->access.count > 0 ? acl_to_mode(&acls->access)
                    : op->attr.mode        ? op->attr.mode
                                           : op->target.mode;

    error = take_new_acl(changed, op);
    if (error || (changed->count == 0 && !had_one)) {
        nfs3_finish(request, error);
        return;
    }
    /* The protocol has no file without an access ACL. */
    if (acls->access.count == 0)
        acl_from_mode(&acls->access, mode);
    nfs3_step(request, &set_over_old);
}

void begin_setacl(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;
    struct nfs3_acls *acls = request->acls = xzalloc(sizeof(*acls));
    int error = take_new_acl(&acls->access, op);
    bool is_dir = S_ISDIR(op->target.mode), removes = acls->access.count == 0;

    if (error)
        nfs3_finish_later(request, error);
    else if (is_about_default(op) && !is_dir)
        nfs3_finish_later(request, removes ? 0 : -EACCES);
    else
        nfs3_step(request, is_dir || removes ? &read_old_acls : &set_whole);
}

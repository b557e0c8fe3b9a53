/*
 * Extended attributes: `user.*` on 4.2 (RFC 8276), and on every version the ACL, which programs get
 * and set in its wire form as `system.nfs4_acl`.
 */
#include "internal.h"

#include <errno.h>
#include <linux/limits.h>
#include <string.h>
#include <sys/xattr.h>

/* What a call holds beside a name and a value. */
#define CALL_OVERHEAD 2048
/* A list that has not ended by then makes no progress. */
#define PAGES_MAX 256

unsigned xattrs_supported(const struct nfs4_supported *supported)
{
    return (supported->attributes & ATTRIBUTE(ACL) ? XATTRS_NFS4_ACL : 0) |
           (supported->later_attributes & LATER_ATTRIBUTE(XATTR_SUPPORT) ? XATTRS_USER : 0);
}

static bool is_acl(const struct backend_op *op)
{
    return strcmp(op->name, XATTR_NFS4_ACL) == 0;
}

static const char *key_of(const struct backend_op *op)
{
    return op->name + strlen(XATTR_USER_NAMES);
}

static int error_of(const struct nfs4_reply *reply)
{
    return reply_is_unsupported(reply) ? -EOPNOTSUPP : reply_error(reply);
}

static void append(struct backend_op *op, const void *bytes, size_t length)
{
    op->data = xreallocarray(op->data, op->count + length, 1);
    memcpy((char *)op->data + op->count, bytes, length);
    op->count += length;
}

static void end_with_data(struct nfs4_request *request)
{
    const struct backend_op *op = request->op;

    if (op->count > XATTR_SIZE_MAX)
        request_end(request, -E2BIG);
    else
        request_end(request, op->size > 0 && op->count > op->size ? -ERANGE : 0);
}

static bool build_get(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    if (is_acl(request->op))
        compound_getattr(compound, ATTRIBUTE(ACL));
    else
        xdr_put_string(compound_add(compound, V4_GETXATTR), key_of(request->op));
    return true;
}

static void read_get(struct nfs4_request *request, struct nfs4_reply *reply)
{
    bool wants_acl = is_acl(request->op);
    const struct nfs4_result *result = reply_next(reply, wants_acl ? V4_GETATTR : V4_GETXATTR);

    if (!result) {
        request_end(request, error_of(reply));
    } else if (wants_acl && result->attributes.present != ATTRIBUTE(ACL)) {
        request_end(request, -EOPNOTSUPP);
    } else {
        struct rpc_bytes value = wants_acl ? result->attributes.values : result->bytes;

        append(request->op, value.data, value.length);
        end_with_data(request);
    }
}

static bool build_set_acl(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    put_stateid(compound_add(compound, V4_SETATTR), &(struct nfs4_stateid){0});
    put_bitmap(compound->writer, ATTRIBUTE(ACL));
    xdr_put_bytes(compound->writer, request->op->source, request->op->size);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static bool build_set(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    compound_put_object(compound, &op->target);
    xdr_put_u32(compound_add(compound, V4_SETXATTR), op->flags & XATTR_CREATE ? SETXATTR4_CREATE
                                                     : op->flags & XATTR_REPLACE
                                                         ? SETXATTR4_REPLACE
                                                         : SETXATTR4_EITHER);
    xdr_put_string(compound->writer, key_of(op));
    xdr_put_bytes(compound->writer, op->source, op->size);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static bool build_remove(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    xdr_put_string(compound_add(compound, V4_REMOVEXATTR), key_of(request->op));
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

/* EEXIST after a lost copy stands, as for a directory: nothing proves whose the attribute is. */
static void read_change(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (reply_next(reply, request->step->change)) {
        request_read_attr(request, reply, &request->op->attr);
        request_end(request, 0);
        return;
    }

    bool was_ours =
        request->resent && reply->failed == V4_REMOVEXATTR && reply->status == NFS4ERR_NOXATTR;
    request_end(request, was_ours ? 0 : error_of(reply));
}

static int check(const struct nfs4 *nfs, const struct backend_op *op)
{
    if (op->kind == OP_SETXATTR && op->size + CALL_OVERHEAD > nfs->sessions.max_request)
        return -E2BIG;
    if (!is_acl(op))
        return 0;
    /* A file always has an ACL, and one is at least its count. */
    if (op->kind == OP_REMOVEXATTR || (op->kind == OP_SETXATTR && (op->size == 0 || op->size % 4)))
        return -EINVAL;
    return 0;
}

void start_xattr(struct nfs4_request *request)
{
    static const struct nfs4_step get = {.build = build_get, .reply = read_get};
    static const struct nfs4_step set_acl = {
        .build = build_set_acl, .reply = read_change, .change = V4_SETATTR, .exactly_once = true};
    static const struct nfs4_step set = {
        .build = build_set, .reply = read_change, .change = V4_SETXATTR, .exactly_once = true};
    static const struct nfs4_step remove = {.build = build_remove,
                                            .reply = read_change,
                                            .change = V4_REMOVEXATTR,
                                            .exactly_once = true};
    const struct backend_op *op = request->op;
    int error = check(request->nfs, op);

    if (error)
        request_end(request, error);
    else if (op->kind == OP_SETXATTR)
        request_run(request, is_acl(op) ? &set_acl : &set);
    else
        request_run(request, op->kind == OP_GETXATTR ? &get : &remove);
}

static bool build_list(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    xdr_put_u64(compound_add(compound, V4_LISTXATTRS), request->xattrs.cookie);
    xdr_put_u32(compound->writer, min_u64(request->nfs->max_listing, XATTR_LIST_MAX));
    return true;
}

static bool append_names(struct backend_op *op, const struct nfs4_result *result)
{
    struct rpc_reader names = result->xattrs.names;

    for (uint32_t i = 0; i < result->xattrs.count && op->count <= XATTR_LIST_MAX; i++) {
        struct rpc_bytes key = xdr_get_bytes(&names);

        if (key.length == 0 || key.length + strlen(XATTR_USER_NAMES) > XATTR_NAME_MAX ||
            memchr(key.data, '\0', key.length))
            return false;
        append(op, XATTR_USER_NAMES, strlen(XATTR_USER_NAMES));
        append(op, key.data, key.length);
        append(op, "", 1);
    }
    return true;
}

static void read_list(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_LISTXATTRS);
    /* As on the kernel's client, there are none where the caller may not see them. */
    bool has_none = reply->failed == V4_LISTXATTRS &&
                    (reply->status == NFS4ERR_ACCESS || reply_is_unsupported(reply));

    if (!result && !has_none) {
        request_end(request, error_of(reply));
    } else if (result &&
               (!append_names(request->op, result) || ++request->xattrs.pages > PAGES_MAX)) {
        request_end(request, -EIO);
    } else if (has_none || result->xattrs.end || request->op->count > XATTR_LIST_MAX) {
        end_with_data(request);
    } else {
        request->xattrs.cookie = result->xattrs.cookie;
        request_run(request, request->step);
    }
}

void start_list_xattrs(struct nfs4_request *request)
{
    static const struct nfs4_step list = {.build = build_list, .reply = read_list};

    if (request->nfs->backend.xattrs & XATTRS_NFS4_ACL)
        append(request->op, XATTR_NFS4_ACL, sizeof(XATTR_NFS4_ACL));
    if (request->nfs->backend.xattrs & XATTRS_USER)
        request_run(request, &list);
    else
        end_with_data(request);
}

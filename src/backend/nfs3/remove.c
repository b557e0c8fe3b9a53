/*
 * Operations that take a name away. The protocol acts on whatever has the name when a call runs, so
 * no second copy is sent before a LOOKUP has shown that the name is still the same file. If the
 * caller does not know which file that is, a LOOKUP comes before the first copy too.
 */
#include "nfs3/internal.h"

#include <errno.h>

static void send_removal(struct nfs3_request *request);
static void removal_reply(struct nfs3_request *request, int error, const union nfs3_result *reply);
static void removal_checked(struct nfs3_request *request, int error,
                            const union nfs3_result *reply);
static void send_rename(struct nfs3_request *request);
static void rename_reply(struct nfs3_request *request, int error, const union nfs3_result *reply);
static void source_checked(struct nfs3_request *request, int error, const union nfs3_result *reply);

static const struct nfs3_step check_removal = {.send = send_lookup, .reply = removal_checked};
static const struct nfs3_step removal = {send_removal, removal_reply, &check_removal};
static const struct nfs3_step check_source = {.send = send_lookup, .reply = source_checked};
static const struct nfs3_step renaming = {send_rename, rename_reply, &check_source};

static bool is_missing(int error)
{
    /* A stale directory has been removed, with all of its names. */
    return error == -ENOENT || error == -ESTALE;
}

static void send_root_getattr(struct nfs3_request *request)
{
    const struct backend_handle *root = &request->nfs->backend.root;

    nfs3_send(request, NFS3_GETATTR, &(GETATTR3args){wire_handle(root->bytes, root->length)});
}

static void export_checked(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    (void)reply;
    nfs3_finish(request, error ? -ESTALE : 0);
}

static void finish_removal(struct nfs3_request *request, int error)
{
    static const struct nfs3_step check_export = {.send = send_root_getattr,
                                                  .reply = export_checked};
    bool was_sent = request->attempts > 0;

    /* A server that has come back without the export calls every handle stale. */
    if (was_sent && error == -ESTALE)
        nfs3_step(request, &check_export);
    else
        nfs3_finish(request, was_sent && error == -ENOENT ? 0 : error);
}

/* The file has been looked up into the operation's results, which only a mismatch may keep. */
static void forget_found(struct backend_op *op)
{
    op->handle.length = 0;
    op->attr = (struct backend_attr){0};
}

static void expect_found(struct nfs3_request *request)
{
    struct backend_op *op = request->op;

    request->looked_up = op->handle;
    request->before = resend_expect(&request->looked_up, &op->attr);
}

static void send_removal(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;
    diropargs3 what = wire_name(&op->target, op->name);

    if (op->kind == OP_RMDIR)
        nfs3_send(request, NFS3_RMDIR, &(RMDIR3args){what});
    else
        nfs3_send(request, NFS3_REMOVE, &(REMOVE3args){what});
}

/* Both results are laid out alike, and the same on failure. */
static void removal_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    const REMOVE3res *result = &reply->remove;
    struct backend_op *op = request->op;

    op->dir_attr = (struct backend_attr){0};
    directory_from_wcc(&op->dir_before, &op->dir_attr, &result->REMOVE3res_u.resok.dir_wcc);
    /* Some servers use EEXIST for a directory that is not empty. */
    finish_removal(request, error == -EEXIST ? -ENOTEMPTY : error);
}

static void judge_removal(struct nfs3_request *request)
{
    struct backend_op *op = request->op;

    if (!request->before.handle)
        expect_found(request);
    if (!resend_may_change_name(op->kind, &request->before, &op->handle, &op->attr)) {
        nfs3_finish(request, -ECANCELED);
        return;
    }
    forget_found(op);
    nfs3_step(request, &removal);
}

static void removal_attributes_known(struct nfs3_request *request, int error,
                                     const union nfs3_result *reply)
{
    error = take_getattr(error, &reply->getattr, &request->op->attr);
    if (!error) {
        judge_removal(request);
        return;
    }
    forget_found(request->op);
    finish_removal(request, error == -ESTALE ? -ENOENT : error);
}

static void removal_checked(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    static const struct nfs3_step getattr = {.send = send_getattr,
                                             .reply = removal_attributes_known};
    struct backend_op *op = request->op;

    error = take_lookup(error, &reply->lookup, &op->handle, &op->attr, &op->dir_attr);
    if (error)
        finish_removal(request, error);
    else if (!op->attr.mode)
        nfs3_step(request, &getattr);
    else
        judge_removal(request);
}

void begin_remove(struct nfs3_request *request)
{
    request->before = request->op->expected;
    nfs3_step(request,
              request->before.handle && !request->before.at_any_cost ? &removal : &check_removal);
}

static void send_rename(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;
    RENAME3args arguments = {wire_name(&op->target, op->name),
                             wire_name(&op->other, op->other_name)};

    nfs3_send(request, NFS3_RENAME, &arguments);
}

static void send_destination_lookup(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;

    nfs3_send(request, NFS3_LOOKUP, &(LOOKUP3args){wire_name(&op->other, op->other_name)});
}

/* A source that is gone proves nothing: another client may have claimed it by a rename of its own.
 */
static void destination_checked(struct nfs3_request *request, int error,
                                const union nfs3_result *reply)
{
    struct backend_op *op = request->op;
    struct backend_handle handle;
    struct backend_attr attr;

    error = take_lookup(error, &reply->lookup, &handle, &attr, &op->other_dir_attr);
    if (!error && nfs_handle_is(&handle, request->before.handle, request->before.handle_length)) {
        forget_found(op);
        nfs3_finish(request, 0);
    } else if (error && !is_missing(error)) {
        nfs3_finish(request, error);
    } else {
        nfs3_finish(request, op->handle.length > 0 ? -ECANCELED : -ENOENT);
    }
}

static const struct nfs3_step check_destination = {.send = send_destination_lookup,
                                                   .reply = destination_checked};

static void rename_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    const RENAME3resok *result = &reply->rename.RENAME3res_u.resok;
    struct backend_op *op = request->op;

    op->dir_attr = (struct backend_attr){0};
    directory_from_wcc(&op->dir_before, &op->dir_attr, &result->fromdir_wcc);
    directory_from_wcc(&op->other_dir_before, &op->other_dir_attr, &result->todir_wcc);
    /* The first copy may have been slow rather than lost. */
    if (error == -ENOENT && request->attempts > 0)
        nfs3_step(request, &check_destination);
    else
        nfs3_finish(request, error);
}

static void source_checked(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    struct backend_op *op = request->op;

    error = take_lookup(error, &reply->lookup, &op->handle, &op->attr, &op->dir_attr);
    if (!error && !request->before.handle)
        expect_found(request);
    if (!error && resend_may_change_name(op->kind, &request->before, &op->handle, &op->attr)) {
        forget_found(op);
        nfs3_step(request, &renaming);
    } else if (request->attempts > 0 && (!error || is_missing(error))) {
        nfs3_step(request, &check_destination);
    } else {
        nfs3_finish(request, error ? error : -ECANCELED);
    }
}

void begin_rename(struct nfs3_request *request)
{
    request->before = request->op->expected;
    nfs3_step(request, request->before.handle ? &renaming : &check_source);
}

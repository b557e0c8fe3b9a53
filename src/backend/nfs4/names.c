/*
 * Operations on a name in a directory. REMOVE takes whatever has the name, so a removal first has
 * the server check, in the same COMPOUND, that it is the right kind of thing or the very file. A
 * re-sent call that fails is called a success only if the server shows that it has been done.
 */
#include "state.h"

#include "rpc/common.h"

#include <errno.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

static void add_attributes_of(struct nfs4_compound *compound, const struct backend_object *object)
{
    compound_put_object(compound, object);
    compound_getattr(compound, FILE_ATTRIBUTES);
}

/* The directory's attributes come first, so that they also come with ENOENT. */
static bool build_lookup(struct nfs4_request *request, struct nfs4_compound *compound)
{
    add_attributes_of(compound, &request->op->target);
    compound_lookup(compound, request->op->name);
    compound_describe(compound);
    return true;
}

static int read_found(struct nfs4_request *request, struct nfs4_reply *reply)
{
    request_read_attr(request, reply, &request->op->dir_attr);
    return request_read_description(request, reply) ? 0 : reply_error(reply);
}

static void read_lookup(struct nfs4_request *request, struct nfs4_reply *reply)
{
    request_end(request, read_found(request, reply));
}

void start_lookup(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_lookup, .reply = read_lookup};

    request_run(request, &step);
}

static bool build_make(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;
    struct backend_attr attr = {.mode = op->kind == OP_SYMLINK ? ACCESSPERMS : op->mode};

    compound_put_object(compound, &op->target);

    CREATE4args *create = compound_add(compound, V4_CREATE, opcreate);
    createtype4 *type = &create->objtype;

    if (op->kind == OP_SYMLINK) {
        type->type = NF4LNK;
        type->createtype4_u.linkdata = compound_string(op->text);
    } else {
        type->type = op->kind == OP_MKDIR ? NF4DIR : nfs_type_from_mode(op->mode);
        type->createtype4_u.devdata = (specdata4){major(op->rdev), minor(op->rdev)};
    }
    create->objname = compound_string(op->name);
    create->createattrs = attributes_to_set(compound, SET_MODE, &attr, NULL, NULL);
    compound_describe(compound);
    add_attributes_of(compound, &op->target);
    return true;
}

static void read_make(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const nfs_resop4 *result = reply_next(reply, V4_CREATE);
    struct backend_op *op = request->op;

    if (!result) {
        request_end(request, reply_error(reply));
    } else if (!request_read_description(request, reply)) {
        start_lookup(request);
    } else {
        request_read_directory(request, reply,
                               &result->nfs_resop4_u.opcreate.CREATE4res_u.resok4.cinfo,
                               &op->dir_before, &op->dir_attr);
        request_end(request, 0);
    }
}

void start_make(struct nfs4_request *request)
{
    static const struct nfs4_step step = {
        .build = build_make, .reply = read_make, .change = V4_CREATE, .exactly_once = true};

    if (request->op->kind == OP_MKNOD && S_ISREG(request->op->mode))
        start_create(request);
    else
        request_run(request, &step);
}

static void read_link_proof(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct backend_op *op = request->op;
    bool linked = read_found(request, reply) == 0 &&
                  handle_equals(&op->handle, op->other.handle, op->other.handle_length);

    request_end(request, linked ? 0 : -EEXIST);
}

static bool build_link(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    compound_put_object(compound, &op->other);
    compound_add_op(compound, V4_SAVEFH);
    compound_put_object(compound, &op->target);
    compound_add(compound, V4_LINK, oplink)->newname = compound_string(op->name);
    compound_getattr(compound, FILE_ATTRIBUTES);
    add_attributes_of(compound, &op->other);
    return true;
}

static void read_link(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step proof_step = {.build = build_lookup, .reply = read_link_proof};
    const nfs_resop4 *result = reply_next(reply, V4_LINK);
    struct backend_op *op = request->op;

    if (result) {
        request_read_directory(request, reply, &result->nfs_resop4_u.oplink.LINK4res_u.resok4.cinfo,
                               &op->dir_before, &op->dir_attr);
        request_read_attr(request, reply, &op->attr);
        request_end(request, 0);
    } else if (reply->status == NFS4ERR_EXIST && request->resent) {
        request_run(request, &proof_step);
    } else {
        request_end(request, reply_error(reply));
    }
}

void start_link(struct nfs4_request *request)
{
    static const struct nfs4_step step = {
        .build = build_link, .reply = read_link, .change = V4_LINK, .exactly_once = true};

    request_run(request, &step);
}

static bool is_conditional(const struct nfs4_request *request)
{
    return request->remove.expected.always || request->resent;
}

static void send_change(struct nfs4_request *request);

static void add_verify(struct nfs4_compound *compound, enum nfs4_opcode opcode, fattr4 attributes)
{
    compound_add(compound, opcode, opverify)->obj_attributes = attributes;
}

/*
 * Finds out what failed VERIFY. If it is the expected file after all, this server cannot compare
 * handles, and is asked to compare the inode number that it has just given for that handle.
 */
static void read_mismatch(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct backend_expectation *expected = &request->remove.expected;
    struct backend_op *op = request->op;
    bool is_rename = op->kind == OP_RENAME;
    int error = read_found(request, reply);

    if (error) {
        request_end(request, error == -ENOENT && request->resent && !is_rename ? 0 : error);
    } else if (request->remove.by_number ||
               !(is_rename ? handle_equals(&op->handle, expected->handle, expected->handle_length)
                           : nfs_expectation_holds(expected, &op->handle, &op->attr))) {
        request_end(request, -ECANCELED);
    } else {
        request->remove.by_number = true;
        request->remove.inode = op->attr.inode;
        send_change(request);
    }
}

static const struct nfs4_step mismatch_step = {.build = build_lookup, .reply = read_mismatch};

static bool build_remove(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;
    bool is_rmdir = op->kind == OP_RMDIR;

    compound_put_object(compound, &op->target);
    compound_lookup(compound, op->name);
    if (is_conditional(request))
        add_verify(compound, V4_VERIFY,
                   attributes_expected(compound, &request->remove.expected, is_rmdir,
                                       request->remove.by_number ? &request->remove.inode : NULL));
    else
        add_verify(compound, is_rmdir ? V4_VERIFY : V4_NVERIFY, attributes_of_directory(compound));
    compound_put_object(compound, &op->target);
    compound_add(compound, V4_REMOVE, opremove)->target = compound_string(op->name);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_remove(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const nfs_resop4 *result = reply_next(reply, V4_REMOVE);
    struct backend_op *op = request->op;

    if (result) {
        request_read_directory(request, reply,
                               &result->nfs_resop4_u.opremove.REMOVE4res_u.resok4.cinfo,
                               &op->dir_before, &op->dir_attr);
        request_end(request, 0);
    } else if (reply->status == NFS4ERR_NOENT && request->resent) {
        request_end(request, 0);
    } else if (reply->failed == V4_VERIFY && is_conditional(request)) {
        request_run(request, &mismatch_step);
    } else if (reply->status == NFS4ERR_NOT_SAME) {
        request_end(request, -ENOTDIR);
    } else if (reply->status == NFS4ERR_SAME) {
        request_end(request, -EISDIR);
    } else {
        request_end(request, reply->status == NFS4ERR_EXIST ? -ENOTEMPTY : reply_error(reply));
    }
}

/* 4.0 needs an open file's name to open it more widely for a lock. */
static void renamed(struct nfs4_request *request)
{
    const struct backend_expectation *expected = &request->remove.expected;
    const struct backend_op *op = request->op;
    struct nfs4_open_state *state = NULL;

    while ((state = state_next_of(request->nfs, expected->handle, expected->handle_length, state)))
        state_set_name(state, &op->other, op->other_name);
    request_end(request, 0);
}

static bool build_rename_proof(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->other);
    compound_lookup(compound, request->op->other_name);
    compound_add_op(compound, V4_GETFH);
    return true;
}

static void read_rename_proof(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct backend_expectation *expected = &request->remove.expected;
    struct backend_handle found;

    if (reply_handle(reply, &found) &&
        handle_equals(&found, expected->handle, expected->handle_length))
        renamed(request);
    else
        request_run(request, &mismatch_step);
}

static bool build_rename(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    compound_put_object(compound, &op->target);
    compound_add_op(compound, V4_SAVEFH);
    if (is_conditional(request)) {
        compound_lookup(compound, op->name);
        add_verify(compound, V4_VERIFY,
                   attributes_expected(compound, &request->remove.expected, true,
                                       request->remove.by_number ? &request->remove.inode : NULL));
    }
    compound_put_object(compound, &op->other);
    *compound_add(compound, V4_RENAME, oprename) =
        (RENAME4args){compound_string(op->name), compound_string(op->other_name)};
    compound_getattr(compound, FILE_ATTRIBUTES);
    add_attributes_of(compound, &op->target);
    return true;
}

static void read_rename(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step proof_step = {.build = build_rename_proof,
                                                .reply = read_rename_proof};
    const nfs_resop4 *result = reply_next(reply, V4_RENAME);
    struct backend_op *op = request->op;

    if (result) {
        const RENAME4resok *ok = &result->nfs_resop4_u.oprename.RENAME4res_u.resok4;

        request_read_directory(request, reply, &ok->target_cinfo, &op->other_dir_before,
                               &op->other_dir_attr);
        request_read_directory(request, reply, &ok->source_cinfo, &op->dir_before, &op->dir_attr);
        renamed(request);
    } else if (is_conditional(request) &&
               (reply->status == NFS4ERR_NOENT || reply->failed == V4_VERIFY)) {
        request_run(request, &proof_step);
    } else {
        request_end(request, reply->status == NFS4ERR_EXIST ? -ENOTEMPTY : reply_error(reply));
    }
}

static void send_change(struct nfs4_request *request)
{
    static const struct nfs4_step remove_step = {
        .build = build_remove, .reply = read_remove, .change = V4_REMOVE};
    static const struct nfs4_step rename_step = {
        .build = build_rename, .reply = read_rename, .change = V4_RENAME, .exactly_once = true};

    request_run(request, request->op->kind == OP_RENAME ? &rename_step : &remove_step);
}

static void read_subject(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_handle *handle = &request->remove.looked_up;
    struct nfs4_attributes found;

    if (!reply_next(reply, V4_LOOKUP) || !reply_handle(reply, handle) ||
        !reply_attributes(reply, &found)) {
        request_end(request, reply_error(reply));
        return;
    }
    request->remove.expected = (struct backend_expectation){.handle = handle->bytes,
                                                            .handle_length = handle->length,
                                                            .size = found.attr.size,
                                                            .mtime = found.attr.mtime};
    request->resent = false;
    send_change(request);
}

/* A second copy is safe only if it can name the file that the first was meant for. */
static void identify_and_change(struct nfs4_request *request)
{
    static const struct nfs4_step identify_step = {.build = build_lookup, .reply = read_subject};

    request->remove.expected = request->op->expected;
    if (request->remove.expected.handle)
        send_change(request);
    else
        request_run(request, &identify_step);
}

void start_remove(struct nfs4_request *request)
{
    identify_and_change(request);
}

void start_rename(struct nfs4_request *request)
{
    if (request->op->flags)
        request_end(request, -EINVAL);
    else
        identify_and_change(request);
}

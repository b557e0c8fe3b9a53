/*
 * Operations on a name in a directory. REMOVE takes whatever has the name, so a removal first has
 * the server check, in the same COMPOUND, that it is the right kind of thing or the very file.
 * Where the server has no VERIFY, each copy follows a lookup instead, as on NFSv3. A re-sent call
 * that fails is called a success only if the server shows that it has been done.
 */
#include "state.h"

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

    compound_put_object(compound, &op->target);

    struct rpc_writer *create = compound_add(compound, V4_CREATE);
    uint32_t type = op->kind == OP_SYMLINK ? S_IFLNK : op->kind == OP_MKDIR ? S_IFDIR : op->mode;

    xdr_put_u32(create, nfs_type_from_mode(type));
    if (S_ISLNK(type)) {
        xdr_put_string(create, op->text);
    } else if (S_ISBLK(type) || S_ISCHR(type)) {
        xdr_put_u32(create, major(op->rdev));
        xdr_put_u32(create, minor(op->rdev));
    }
    xdr_put_string(create, op->name);
    put_attributes_of_new_file(create, op, NULL, request->sends_umask);
    compound_describe(compound);
    add_attributes_of(compound, &op->target);
    return true;
}

static void read_make(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_CREATE);
    struct backend_op *op = request->op;

    if (!result && create_gives_up_umask(request, reply)) {
        request_run(request, request->step);
    } else if (!result) {
        request_end(request, reply_error(reply));
    } else if (!request_read_description(request, reply)) {
        start_lookup(request);
    } else {
        request_read_directory(request, reply, &result->change, &op->dir_before, &op->dir_attr);
        request_end(request, 0);
    }
}

void start_make(struct nfs4_request *request)
{
    static const struct nfs4_step step = {
        .build = build_make, .reply = read_make, .change = V4_CREATE, .exactly_once = true};

    request->sends_umask = request->op->umasked_bits && takes_umask(&request->nfs->supported);
    if (request->op->kind == OP_MKNOD && S_ISREG(request->op->mode))
        start_create(request);
    else
        request_run(request, &step);
}

static void read_link_proof(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct backend_op *op = request->op;
    bool linked = read_found(request, reply) == 0 &&
                  nfs_handle_is(&op->handle, op->other.handle, op->other.handle_length);

    request_end(request, linked ? 0 : -EEXIST);
}

static bool build_link(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    compound_put_object(compound, &op->other);
    compound_add(compound, V4_SAVEFH);
    compound_put_object(compound, &op->target);
    xdr_put_string(compound_add(compound, V4_LINK), op->name);
    compound_getattr(compound, FILE_ATTRIBUTES);
    add_attributes_of(compound, &op->other);
    return true;
}

static void read_link(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step proof_step = {.build = build_lookup, .reply = read_link_proof};
    const struct nfs4_result *result = reply_next(reply, V4_LINK);
    struct backend_op *op = request->op;

    if (result) {
        request_read_directory(request, reply, &result->change, &op->dir_before, &op->dir_attr);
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

static void add_check_of_file(const struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_lookup(compound, request->op->name);
    put_attributes_expected(compound_add(compound, V4_VERIFY), &request->remove.expected,
                            request->op->kind != OP_UNLINK,
                            request->remove.by_number ? &request->remove.inode : NULL);
}

/* Whether this copy would go with no check at all. */
static bool must_look_first(struct nfs4_request *request)
{
    bool just_checked = request->remove.just_checked;

    request->remove.just_checked = false;
    return request->nfs->lacks_verify && !just_checked;
}

/* True if that is why the check failed. The change is then sent again. */
static bool learn_lack_of_verify(struct nfs4_request *request, const struct nfs4_reply *reply)
{
    bool in_check =
        reply->failed == V4_VERIFY || reply->failed == V4_NVERIFY || reply->failed == V4_ILLEGAL;
    bool compared_handles = is_conditional(request) && !request->remove.by_number;
    bool cannot_compare = reply->status == NFS4ERR_ATTRNOTSUPP || reply->status == NFS4ERR_INVAL;

    if (!in_check || !(reply_is_unsupported(reply) || (cannot_compare && !compared_handles)))
        return false;
    if (!request->nfs->lacks_verify)
        log_notice("%s cannot check a file as it removes it, so each removal takes a lookup first",
                   request->nfs->config->host);
    request->nfs->lacks_verify = true;
    send_change(request);
    return true;
}

/*
 * Judges what has the name. If VERIFY failed for the expected file, this server cannot compare
 * handles, and is asked to compare the inode number that it has just given for that handle.
 */
static void read_occupant(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_op *op = request->op;
    int error = read_found(request, reply);

    if (error) {
        request_end(request,
                    error == -ENOENT && request->resent && op->kind != OP_RENAME ? 0 : error);
    } else if (!is_conditional(request) && S_ISDIR(op->attr.mode) != (op->kind == OP_RMDIR)) {
        request_end(request, op->kind == OP_RMDIR ? -ENOTDIR : -EISDIR);
    } else if (is_conditional(request) &&
               ((request->remove.by_number && !request->nfs->lacks_verify) ||
                !resend_may_change_name(op->kind, &request->remove.expected, &op->handle,
                                        &op->attr))) {
        request_end(request, -ECANCELED);
    } else {
        request->remove.by_number = request->remove.just_checked = true;
        request->remove.inode = op->attr.inode;
        send_change(request);
    }
}

static const struct nfs4_step occupant_step = {.build = build_lookup, .reply = read_occupant};

static bool build_remove(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    if (must_look_first(request)) {
        request_run(request, &occupant_step);
        return false;
    }
    if (!request->nfs->lacks_verify) {
        compound_put_object(compound, &op->target);
        if (is_conditional(request)) {
            add_check_of_file(request, compound);
        } else {
            compound_lookup(compound, op->name);
            put_attributes_of_directory(
                compound_add(compound, op->kind == OP_RMDIR ? V4_VERIFY : V4_NVERIFY));
        }
    }
    compound_put_object(compound, &op->target);
    xdr_put_string(compound_add(compound, V4_REMOVE), op->name);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

/* Once the directory has served a lookup, only the file can be stale: another copy has won. */
static bool finds_name_gone(const struct nfs4_reply *reply)
{
    return reply->status == NFS4ERR_NOENT ||
           (reply->status == NFS4ERR_STALE && reply_succeeded_in(reply, V4_LOOKUP));
}

static void read_remove(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_REMOVE);
    struct backend_op *op = request->op;

    if (learn_lack_of_verify(request, reply))
        return;
    if (result) {
        request_read_directory(request, reply, &result->change, &op->dir_before, &op->dir_attr);
        request_end(request, 0);
    } else if (request->resent && finds_name_gone(reply)) {
        request_end(request, 0);
    } else if (reply->failed == V4_VERIFY && is_conditional(request)) {
        request_run(request, &occupant_step);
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
    compound_add(compound, V4_GETFH);
    return true;
}

static void read_rename_proof(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct backend_expectation *expected = &request->remove.expected;
    struct backend_handle found;

    if (reply_handle(reply, &found) &&
        nfs_handle_is(&found, expected->handle, expected->handle_length))
        renamed(request);
    else
        request_run(request, &occupant_step);
}

static const struct nfs4_step rename_proof_step = {.build = build_rename_proof,
                                                   .reply = read_rename_proof};

static bool build_rename(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    if (is_conditional(request) && must_look_first(request)) {
        request_run(request, &rename_proof_step);
        return false;
    }
    compound_put_object(compound, &op->target);
    compound_add(compound, V4_SAVEFH);
    if (is_conditional(request) && !request->nfs->lacks_verify)
        add_check_of_file(request, compound);
    compound_put_object(compound, &op->other);
    xdr_put_string(compound_add(compound, V4_RENAME), op->name);
    xdr_put_string(compound->writer, op->other_name);
    compound_getattr(compound, FILE_ATTRIBUTES);
    add_attributes_of(compound, &op->target);
    return true;
}

static void read_rename(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_RENAME);
    struct backend_op *op = request->op;

    if (learn_lack_of_verify(request, reply))
        return;
    if (result) {
        request_read_directory(request, reply, &result->renamed.target, &op->other_dir_before,
                               &op->other_dir_attr);
        request_read_directory(request, reply, &result->renamed.source, &op->dir_before,
                               &op->dir_attr);
        renamed(request);
    } else if (is_conditional(request) &&
               (reply->status == NFS4ERR_NOENT || reply->failed == V4_VERIFY)) {
        request_run(request, &rename_proof_step);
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
    request->remove.expected = resend_expect(handle, &found.attr);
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

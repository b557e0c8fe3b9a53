/* Operations on one object that need it neither open nor named. */
#include "state.h"

#include <errno.h>
#include <stdio.h>

#define STATFS_BLOCK 4096

static bool build_getattr(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

static void read_getattr(struct nfs4_request *request, struct nfs4_reply *reply)
{
    request_end(request,
                request_read_attr(request, reply, &request->op->attr) ? 0 : reply_error(reply));
}

void start_getattr(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_getattr, .reply = read_getattr};

    request_run(request, &step);
}

/* False if the user database has yet to answer. */
static bool spell_owner(const struct nfs4_request *request, enum nfs4_owner_kind kind, bool wanted,
                        uint32_t id, char text[OWNER_LENGTH_MAX + 1])
{
    if (wanted && request->setattr.by_name)
        return owners_find_name(request->nfs->owners, kind, id, text);
    snprintf(text, OWNER_LENGTH_MAX + 1, "%u", id);
    return true;
}

static const struct nfs4_step setattr_step;

static bool build_setattr(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;
    char owner[OWNER_LENGTH_MAX + 1], group[OWNER_LENGTH_MAX + 1];

    if (!spell_owner(request, OWNER_USER, op->set & SET_UID, op->new_attr.uid, owner) ||
        !spell_owner(request, OWNER_GROUP, op->set & SET_GID, op->new_attr.gid, group)) {
        session_release_slot(request);
        request_wait_for_owners(request, request_submit);
        return false;
    }
    if (!request->state)
        compound_put_object(compound, &op->target);
    else if (!io_begin(request, compound, OPEN4_SHARE_ACCESS_WRITE))
        return false;
    if (request->resent && (request->setattr.set & SET_SIZE) && !request->setattr.just_checked) {
        compound_getattr(compound, FILE_ATTRIBUTES);
        put_attributes_expected(compound_add(compound, V4_VERIFY), &request->setattr.before, false,
                                NULL);
    }
    request->setattr.just_checked = false;
    put_stateid(compound_add(compound, V4_SETATTR), &request->stateid);
    put_attributes_to_set(compound->writer, request->setattr.set, &op->new_attr, owner, group);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

/* If the file is as it was, VERIFY has failed because the server does not have it. */
static void read_failed_check(struct nfs4_request *request, struct nfs4_reply *reply)
{
    enum rpc_truncation verdict = TRUNCATION_IN_DOUBT;
    struct nfs4_attributes now;

    if (reply_attributes(reply, &now))
        verdict = resend_judge_truncation(&request->setattr.before, &now.attr,
                                          request->op->new_attr.size);
    if (verdict == TRUNCATION_IN_DOUBT) {
        request_end(request, -EIO);
        return;
    }
    if (verdict == TRUNCATION_IS_DONE)
        request->setattr.set &= ~SET_SIZE;
    request->setattr.just_checked = true;
    request_run(request, &setattr_step);
}

static void read_setattr(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (reply_next(reply, V4_SETATTR)) {
        request->nfs->owners_by_name |= request->setattr.by_name;
        if (request_read_attr(request, reply, &request->op->attr))
            request_end(request, 0);
        else
            start_getattr(request);
    } else if (reply->failed == V4_VERIFY || reply->failed == V4_ILLEGAL) {
        read_failed_check(request, reply);
    } else if (reply->status == NFS4ERR_BADOWNER && !request->setattr.by_name) {
        request->setattr.by_name = true;
        request_run(request, request->step);
    } else {
        io_fail(request, reply);
    }
}

static const struct nfs4_step setattr_step = {
    .build = build_setattr, .reply = read_setattr, .change = V4_SETATTR, .exactly_once = true};

static void read_before_truncation(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4_attributes before;

    if (!reply_attributes(reply, &before)) {
        request_end(request, reply_error(reply));
        return;
    }
    request->setattr.before = resend_expect(NULL, &before.attr);
    request->resent = false;
    request_run(request, &setattr_step);
}

void start_setattr(struct nfs4_request *request)
{
    static const struct nfs4_step learn_step = {.build = build_getattr,
                                                .reply = read_before_truncation};
    const struct backend_op *op = request->op;
    const struct nfs4_step *step = &setattr_step;

    request->setattr.set = op->set;
    request->setattr.by_name = request->nfs->owners_by_name;
    if (op->set & SET_SIZE) {
        if (op->file && (op->set & SET_THROUGH_FILE))
            state_enter(request, state_ref(nfs4_file_of(op)->state));
        /* O_TRUNC comes straight after the open, which has told us. */
        if (op->file && nfs4_file_of(op)->untouched)
            request->setattr.before = nfs4_file_of(op)->when_opened;
        else
            step = &learn_step;
        if (op->file)
            nfs4_file_of(op)->untouched = false;
    }
    request_run(request, step);
}

static bool build_access(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    xdr_put_u32(compound_add(compound, V4_ACCESS), nfs_access_mask(request->op->target.mode));
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

bool read_rights(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_ACCESS);
    struct backend_op *op = request->op;

    if (!result || !request_read_attr(request, reply, &op->attr))
        return false;
    op->rights = nfs_access_to_rights(result->granted, op->attr.mode);
    return true;
}

static void read_access(struct nfs4_request *request, struct nfs4_reply *reply)
{
    request_end(request, read_rights(request, reply) ? 0 : reply_error(reply));
}

void start_access(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_access, .reply = read_access};

    request_run(request, &step);
}

static bool build_readlink(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    compound_add(compound, V4_READLINK);
    return true;
}

static void read_readlink(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_READLINK);

    request_end(request,
                result ? nfs_take_link_text(request->op, result->bytes) : reply_error(reply));
}

void start_readlink(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_readlink, .reply = read_readlink};

    request_run(request, &step);
}

static bool build_statfs(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_object(compound, &request->op->target);
    compound_getattr(compound, SPACE_ATTRIBUTES);
    return true;
}

static void read_statfs(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4_attributes space;

    if (!reply_attributes(reply, &space)) {
        request_end(request, reply_error(reply));
        return;
    }
    *request->op->statfs = (struct statvfs){
        .f_bsize = STATFS_BLOCK,
        .f_frsize = STATFS_BLOCK,
        .f_blocks = space.space_total / STATFS_BLOCK,
        .f_bfree = space.space_free / STATFS_BLOCK,
        .f_bavail = space.space_available / STATFS_BLOCK,
        .f_files = space.files_total,
        .f_ffree = space.files_free,
        .f_favail = space.files_available,
        .f_namemax = space.name_max ? min_u64(space.name_max, NAME_LENGTH_MAX) : NAME_LENGTH_MAX,
    };
    request_end(request, 0);
}

void start_statfs(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_statfs, .reply = read_statfs};

    request_run(request, &step);
}

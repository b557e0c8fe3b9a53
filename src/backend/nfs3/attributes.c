/* What can be asked of one object, or set on it. */
#include "nfs3/internal.h"

#include <errno.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#define STATFS_BLOCK 4096
#define GUARDED_ATTEMPTS_MAX 16

static struct backend_file_time time_from_wire(nfstime3 wire)
{
    return (struct backend_file_time){wire.seconds, (uint32_t)min_u64(wire.nseconds, SECOND - 1)};
}

/* The protocol has no times before 1970 or after 2106. */
nfstime3 time_to_wire(struct backend_file_time time)
{
    if (time.seconds < 0)
        return (nfstime3){0};
    return (nfstime3){(uint32_t)min_u64(time.seconds, UINT32_MAX), time.nanoseconds};
}

bool attr_from_wire(struct backend_attr *attr, const fattr3 *wire)
{
    uint32_t type = nfs_type_to_mode(wire->type);

    if (!type || wire->size > INT64_MAX)
        return false;
    *attr = (struct backend_attr){
        .volume = wire->fsid,
        .inode = wire->fileid,
        .size = wire->size,
        .blocks = wire->used / 512 + (wire->used % 512 != 0),
        .atime = time_from_wire(wire->atime),
        .mtime = time_from_wire(wire->mtime),
        .ctime = time_from_wire(wire->ctime),
        .mode = type | (wire->mode & PERMISSION_BITS),
        .nlink = wire->nlink,
        .uid = wire->uid,
        .gid = wire->gid,
    };
    if (S_ISBLK(type) || S_ISCHR(type))
        attr->rdev = (uint32_t)makedev(wire->rdev.specdata1, wire->rdev.specdata2);
    return true;
}

bool attr_from_post_op(struct backend_attr *attr, const post_op_attr *wire)
{
    return wire->attributes_follow && attr_from_wire(attr, &wire->post_op_attr_u.attributes);
}

void directory_from_wcc(struct backend_stamp *before, struct backend_attr *after,
                        const wcc_data *wire)
{
    const wcc_attr *earlier = &wire->before.pre_op_attr_u.attributes;

    *before = (struct backend_stamp){0};
    if (attr_from_post_op(after, &wire->after) && wire->before.attributes_follow)
        *before = (struct backend_stamp){.known = true,
                                         .mtime = time_from_wire(earlier->mtime),
                                         .ctime = time_from_wire(earlier->ctime)};
}

static time_how how_to_set(unsigned set, unsigned given, unsigned now)
{
    if (set & now)
        return SET_TO_SERVER_TIME;
    return set & given ? SET_TO_CLIENT_TIME : DONT_CHANGE;
}

static void send_setattr(struct nfs3_request *request)
{
    const struct backend_attr *attr = &request->op->new_attr;
    unsigned set = request->op->set;
    SETATTR3args arguments = {.object = nfs3_subject(request)};

    arguments.new_attributes = (sattr3){
        .mode = {(set & SET_MODE) != 0, {attr->mode & PERMISSION_BITS}},
        .uid = {(set & SET_UID) != 0, {attr->uid}},
        .gid = {(set & SET_GID) != 0, {attr->gid}},
        .size = {(set & SET_SIZE) && !request->truncated, {attr->size}},
        .atime = {how_to_set(set, SET_ATIME, SET_ATIME_NOW), {time_to_wire(attr->atime)}},
        .mtime = {how_to_set(set, SET_MTIME, SET_MTIME_NOW), {time_to_wire(attr->mtime)}},
    };
    arguments.guard = (sattrguard3){request->guarded, {time_to_wire(request->ctime_before)}};
    nfs3_send(request, NFS3_SETATTR, &arguments);
}

static void setattr_reply(struct nfs3_request *request, int error, const union nfs3_result *reply);
static void truncation_checked(struct nfs3_request *request, int error,
                               const union nfs3_result *reply);

static const struct nfs3_step setattr = {.send = send_setattr, .reply = setattr_reply};
static const struct nfs3_step check_truncation = {.send = send_getattr,
                                                  .reply = truncation_checked};
static const struct nfs3_step truncation = {send_setattr, setattr_reply, &check_truncation};

static void setattr_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    const SETATTR3res *result = &reply->setattr;

    if (result->status == NFS3ERR_NOT_SYNC && request->guarded &&
        ++request->attempts < GUARDED_ATTEMPTS_MAX) {
        nfs3_step(request, &check_truncation);
        return;
    }
    attr_from_post_op(&request->op->attr, &result->SETATTR3res_u.resok.obj_wcc.after);
    if (error)
        nfs3_finish(request, error);
    else
        nfs3_finish_with_attr(request);
}

static void truncate_from(struct nfs3_request *request, const struct backend_attr *before)
{
    request->before = resend_expect(NULL, before);
    request->ctime_before = before->ctime;
    nfs3_step(request, &truncation);
}

static void truncation_checked(struct nfs3_request *request, int error,
                               const union nfs3_result *reply)
{
    struct backend_op *op = request->op;
    struct backend_attr now;

    error = take_getattr(error, &reply->getattr, &now);
    if (error) {
        nfs3_finish(request, error);
        return;
    }

    enum rpc_truncation verdict =
        op->resent ? resend_judge_truncation(&request->before, &now, op->new_attr.size)
                   : TRUNCATION_IS_DUE;
    if (verdict == TRUNCATION_IS_DUE) {
        request->guarded = op->resent;
        truncate_from(request, &now);
    } else if (verdict == TRUNCATION_IS_DONE) {
        request->guarded = false;
        request->truncated = true;
        nfs3_step(request, &setattr);
    } else {
        op->attr = now;
        nfs3_finish(request, -EIO);
    }
}

static void state_before_known(struct nfs3_request *request, int error,
                               const union nfs3_result *reply)
{
    struct backend_attr before;

    error = take_getattr(error, &reply->getattr, &before);
    if (error)
        nfs3_finish(request, error);
    else
        truncate_from(request, &before);
}

void begin_setattr(struct nfs3_request *request)
{
    static const struct nfs3_step learn_state = {.send = send_getattr, .reply = state_before_known};
    struct nfs3_file *file = nfs3_file_of(request->op);

    if (!(request->op->set & SET_SIZE))
        nfs3_step(request, &setattr);
    else if (file && file->opened_at && loop_now(request->nfs->loop) - file->opened_at < SECOND)
        truncate_from(request, &file->opened_as);
    else
        nfs3_step(request, &learn_state);
    if (file)
        file->opened_at = 0;
}

static uint32_t mode_for_access(const struct backend_op *op)
{
    return op->kind == OP_OPEN ? S_IFREG : op->target.mode;
}

static void send_access(struct nfs3_request *request)
{
    ACCESS3args arguments = {nfs3_subject(request), nfs_access_mask(mode_for_access(request->op))};

    nfs3_send(request, NFS3_ACCESS, &arguments);
}

static void access_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    const ACCESS3resok *ok = &reply->access.ACCESS3res_u.resok;
    struct backend_op *op = request->op;

    attr_from_post_op(&op->attr, &ok->obj_attributes);
    if (!error)
        op->rights = nfs_access_to_rights(ok->access, mode_for_access(op));
    if (!error && op->kind == OP_OPEN && !nfs_rights_allow_open(op->rights, op->flags))
        error = -EACCES;
    if (error)
        nfs3_finish(request, error);
    else
        nfs3_finish_with_attr(request);
}

void begin_access(struct nfs3_request *request)
{
    static const struct nfs3_step access = {.send = send_access, .reply = access_reply};

    nfs3_step(request, &access);
}

static void send_readlink(struct nfs3_request *request)
{
    nfs3_send(request, NFS3_READLINK, &(READLINK3args){nfs3_subject(request)});
}

static void readlink_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    struct rpc_reader rest = reply->contents.rest;

    nfs3_finish(request, error ? error : nfs_take_link_text(request->op, xdr_get_bytes(&rest)));
}

void begin_readlink(struct nfs3_request *request)
{
    static const struct nfs3_step readlink = {.send = send_readlink, .reply = readlink_reply};

    nfs3_step(request, &readlink);
}

static void send_fsstat(struct nfs3_request *request)
{
    nfs3_send(request, NFS3_FSSTAT, &(FSSTAT3args){nfs3_subject(request)});
}

static void fsstat_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    const FSSTAT3resok *ok = &reply->fsstat.FSSTAT3res_u.resok;

    if (!error)
        *request->op->statfs = (struct statvfs){
            .f_bsize = STATFS_BLOCK,
            .f_frsize = STATFS_BLOCK,
            .f_blocks = ok->tbytes / STATFS_BLOCK,
            .f_bfree = ok->fbytes / STATFS_BLOCK,
            .f_bavail = ok->abytes / STATFS_BLOCK,
            .f_files = ok->tfiles,
            .f_ffree = ok->ffiles,
            .f_favail = ok->afiles,
            .f_namemax = request->nfs->name_max,
        };
    nfs3_finish(request, error);
}

void begin_statfs(struct nfs3_request *request)
{
    static const struct nfs3_step fsstat = {.send = send_fsstat, .reply = fsstat_reply};

    nfs3_step(request, &fsstat);
}

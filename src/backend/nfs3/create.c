/*
 * Operations that add a name. None of them replaces anything, so a second copy is harmless, but it
 * finds the first one's work and answers EEXIST. That becomes success only with proof: the
 * verifier or the birthmark of a CREATE, or the handle of a LINK. Directories, symbolic links and
 * device nodes carry no such mark, and are used as locks, so for them EEXIST stands.
 */
#include "nfs3/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

static sattr3 initial_attributes(const struct backend_op *op)
{
    return (sattr3){.mode = {true, {op->kind == OP_SYMLINK ? 0777 : op->mode & PERMISSION_BITS}}};
}

static sattr3 marked_attributes(const struct nfs3_request *request)
{
    sattr3 attributes = initial_attributes(request->op);

    if (request->is_marked)
        attributes.atime = (set_atime){SET_TO_CLIENT_TIME, {time_to_wire(request->birthmark)}};
    return attributes;
}

static void choose_birthmark(struct nfs3_request *request)
{
    request->is_marked = true;
    request->birthmark = birthmark_new(&request->nfs->birthmarks, request->nfs->loop);
}

static void learn_from_times(struct nfs3_request *request)
{
    birthmarks_learn(&request->nfs->birthmarks, request->nfs->loop, &request->op->attr,
                     request->is_marked ? &request->birthmark : NULL);
}

static void take_created(struct backend_op *op, int error, const CREATE3res *result)
{
    const CREATE3resok *ok = &result->CREATE3res_u.resok;

    directory_from_wcc(&op->dir_before, &op->dir_attr,
                       error ? &result->CREATE3res_u.resfail.dir_wcc : &ok->dir_wcc);
    if (!error && ok->obj.handle_follows &&
        handle_from_wire(&op->handle, &ok->obj.post_op_fh3_u.handle))
        attr_from_post_op(&op->attr, &ok->obj_attributes);
    else
        op->dir_before.known = false; /* a LOOKUP may follow, and bring later attributes */
}

static void finish_creation(struct nfs3_request *request, int error)
{
    if (error)
        nfs3_finish(request, error);
    else if (request->op->handle.length == 0)
        begin_lookup(request);
    else
        nfs3_finish_with_attr(request);
}

static void send_create(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;
    CREATE3args arguments = {.where = wire_name(&op->target, op->name)};

    arguments.how.mode = request->exclusive ? EXCLUSIVE : GUARDED;
    if (request->exclusive)
        memcpy(arguments.how.createhow3_u.verf, &request->verifier, sizeof(request->verifier));
    else
        arguments.how.createhow3_u.g_obj_attributes = marked_attributes(request);
    nfs3_send(request, NFS3_CREATE, &arguments);
}

/* An exclusive CREATE sets no mode, and leaves its verifier in the file's times. */
static void send_first_attributes(struct nfs3_request *request)
{
    SETATTR3args arguments = {.object = nfs3_subject(request),
                              .new_attributes = marked_attributes(request)};

    arguments.new_attributes.mode.set_it = !request->mode_was_refused;
    if (!request->is_marked)
        arguments.new_attributes.atime.set_it = SET_TO_SERVER_TIME;
    arguments.new_attributes.mtime.set_it = SET_TO_SERVER_TIME;
    nfs3_send(request, NFS3_SETATTR, &arguments);
}

/* The file is made, so a server that keeps its own mode or times for it does not fail the create.
 */
static void first_attributes_set(struct nfs3_request *request, int error,
                                 const union nfs3_result *reply)
{
    const SETATTR3res *result = &reply->setattr;

    request->op->attr = (struct backend_attr){0};
    attr_from_post_op(&request->op->attr, &result->SETATTR3res_u.resok.obj_wcc.after);
    if (!error)
        learn_from_times(request);
    if (nfs_is_refusal(error) && request->is_marked) {
        request->nfs->birthmarks.state = BIRTHMARKS_LOST;
        request->is_marked = false;
        nfs3_step(request, request->step);
    } else if (nfs_is_refusal(error) && !request->mode_was_refused) {
        request->mode_was_refused = true;
        nfs3_step(request, request->step);
    } else {
        finish_creation(request, nfs_is_refusal(error) ? 0 : error);
    }
}

static const struct nfs3_step set_first_attributes = {.send = send_first_attributes,
                                                      .reply = first_attributes_set};

static void exclusive_file_found(struct nfs3_request *request, int error,
                                 const union nfs3_result *reply)
{
    struct backend_op *op = request->op;

    error = take_lookup(error, &reply->lookup, &op->handle, &op->attr, &op->dir_attr);
    if (error)
        nfs3_finish(request, error);
    else
        nfs3_step(request, &set_first_attributes);
}

/*
 * Without O_EXCL it does not matter who made the file, and EEXIST makes the core open it. But a new
 * file may be written whatever its mode, so one that looks like the first copy's is taken as new.
 */
static bool is_first_copys(const struct nfs3_request *request, const struct backend_attr *attr)
{
    const struct backend_op *op = request->op;

    if (request->is_marked)
        return birthmark_is_on(attr, request->birthmark);
    return attr->size == 0 && attr->mode == (S_IFREG | (op->mode & PERMISSION_BITS)) &&
           attr->uid == op->credentials->uid;
}

static void existing_file_found(struct nfs3_request *request, int error,
                                const union nfs3_result *reply)
{
    struct backend_op *op = request->op;
    struct backend_handle handle;
    struct backend_attr attr;

    if (take_lookup(error, &reply->lookup, &handle, &attr, &op->dir_attr) != 0 ||
        !is_first_copys(request, &attr)) {
        nfs3_finish(request, -EEXIST);
        return;
    }
    op->handle = handle;
    op->attr = attr;
    nfs3_finish_with_attr(request);
}

static void create_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    static const struct nfs3_step find_exclusive = {.send = send_lookup,
                                                    .reply = exclusive_file_found};
    static const struct nfs3_step find_existing = {.send = send_lookup,
                                                   .reply = existing_file_found};
    struct backend_op *op = request->op;

    take_created(op, error, &reply->create);
    if (error == -EOPNOTSUPP && request->exclusive) {
        request->exclusive = false;
        nfs3_step(request, request->step);
    } else if (request->is_marked &&
               (error == -EPERM || error == -EINVAL || error == -EOPNOTSUPP)) {
        request->nfs->birthmarks.state = BIRTHMARKS_ON_TRIAL;
        request->is_marked = false;
        begin_create(request);
    } else if (error == -EEXIST && op->resent && (request->is_marked || !(op->flags & O_EXCL))) {
        nfs3_step(request, &find_existing);
    } else if (!error && request->exclusive) {
        if (request->nfs->birthmarks.state == BIRTHMARKS_ON_TRIAL)
            choose_birthmark(request);
        nfs3_step(request, op->handle.length > 0 ? &set_first_attributes : &find_exclusive);
    } else {
        if (request->is_marked)
            learn_from_times(request);
        finish_creation(request, error);
    }
}

void begin_create(struct nfs3_request *request)
{
    static const struct nfs3_step create = {.send = send_create, .reply = create_reply};
    bool needs_proof = request->op->flags & O_EXCL;

    if (needs_proof && request->nfs->birthmarks.state == BIRTHMARKS_KEPT) {
        choose_birthmark(request);
    } else if (needs_proof) {
        request->exclusive = true;
        request->verifier = nfs_create_verifier();
    }
    nfs3_step(request, &create);
}

static void send_mknod(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;
    MKNOD3args arguments = {.where = wire_name(&op->target, op->name)};

    arguments.what.type = nfs_type_from_mode(op->mode);
    /* Every member of the union starts with the attributes. */
    arguments.what.mknoddata3_u.chr_device =
        (devicedata3){initial_attributes(op), {major(op->rdev), minor(op->rdev)}};
    nfs3_send(request, NFS3_MKNOD, &arguments);
}

static void send_make(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;
    diropargs3 where = wire_name(&op->target, op->name);

    if (op->kind == OP_MKDIR)
        nfs3_send(request, NFS3_MKDIR, &(MKDIR3args){where, initial_attributes(op)});
    else if (op->kind == OP_SYMLINK)
        nfs3_send(request, NFS3_SYMLINK,
                  &(SYMLINK3args){where, {initial_attributes(op), (char *)op->text}});
    else if (S_ISREG(op->mode))
        send_create(request);
    else
        send_mknod(request);
}

/* The four results are laid out alike. */
static void make_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    take_created(request->op, error, &reply->create);
    finish_creation(request, error);
}

void begin_make(struct nfs3_request *request)
{
    static const struct nfs3_step make = {.send = send_make, .reply = make_reply};

    nfs3_step(request, &make);
}

static void send_link(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;
    LINK3args arguments = {wire_handle(op->other.handle, op->other.handle_length),
                           wire_name(&op->target, op->name)};

    nfs3_send(request, NFS3_LINK, &arguments);
}

static void existing_link_found(struct nfs3_request *request, int error,
                                const union nfs3_result *reply)
{
    struct backend_op *op = request->op;
    struct backend_handle handle;
    struct backend_attr attr;
    bool ours = take_lookup(error, &reply->lookup, &handle, &attr, &op->dir_attr) == 0 &&
                nfs_handle_is(&handle, op->other.handle, op->other.handle_length);

    if (ours)
        op->attr = attr;
    nfs3_finish(request, ours ? 0 : -EEXIST);
}

static void link_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    static const struct nfs3_step find_existing = {.send = send_lookup,
                                                   .reply = existing_link_found};
    const LINK3resok *result = &reply->link.LINK3res_u.resok;
    struct backend_op *op = request->op;

    attr_from_post_op(&op->attr, &result->file_attributes);
    directory_from_wcc(&op->dir_before, &op->dir_attr, &result->linkdir_wcc);
    if (error == -EEXIST && op->resent)
        nfs3_step(request, &find_existing);
    else
        nfs3_finish(request, error);
}

void begin_link(struct nfs3_request *request)
{
    static const struct nfs3_step link = {.send = send_link, .reply = link_reply};

    nfs3_step(request, &link);
}

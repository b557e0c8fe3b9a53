/*
 * Opens existing files. A file that the server will not open for us, though the caller
 * has the right, is used without state: on 4.0 that is one whose name is gone or unknown. So
 * is an `unchecked` one, until it is locked. The caller's right always comes from ACCESS, because
 * OPEN lets anybody read what they may execute.
 */
#include "state.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

static const struct nfs4_step open_step;

uint32_t share_access_of(int flags)
{
    if ((flags & O_ACCMODE) == O_RDONLY)
        return OPEN4_SHARE_ACCESS_READ;
    return (flags & O_ACCMODE) == O_WRONLY ? OPEN4_SHARE_ACCESS_WRITE : OPEN4_SHARE_ACCESS_BOTH;
}

struct rpc_writer *open_add(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct nfs4_open_owner *owner = &request->state->owner;
    struct rpc_writer *open = compound_add(compound, V4_OPEN);

    xdr_put_u32(open, owner->seqid);
    xdr_put_u32(open, request->open.access);
    xdr_put_u32(open, 0); /* denies nothing to others */
    put_owner(open, request->nfs->client.id, owner->name);
    request->open_seqid = &owner->seqid;
    request->stateid = request->state->stateid;
    return open;
}

const struct nfs4_opened *open_read(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_OPEN);

    if (!result)
        return NULL;
    request->stateid = result->opened.stateid;
    request->open.unconfirmed =
        result->opened.needs_confirming && !client_has_sessions(request->nfs);
    request->state->owner.confirmed = !request->open.unconfirmed;
    request->state->owner.idle_since = 0;
    return &result->opened;
}

void open_add_confirm(struct nfs4_request *request, struct nfs4_compound *compound)
{
    put_stateid(compound_add(compound, V4_OPEN_CONFIRM), &request->stateid);
    xdr_put_u32(compound->writer, request->state->owner.seqid);
    request->open_seqid = &request->state->owner.seqid;
}

bool open_read_confirm(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_OPEN_CONFIRM);

    request->open.unconfirmed = false;
    if (!result) {
        state_drop(request->nfs, request->state);
        return false;
    }
    request->stateid = result->stateid;
    request->state->owner.confirmed = true;
    return true;
}

void open_record(struct nfs4_request *request)
{
    request->state->stateid = request->stateid;
    request->state->access |= request->open.access;
}

/* Between two steps, the server may have lost what the first one got. */
static bool restart_if_void(struct nfs4_request *request)
{
    if (request->generation == request->nfs->client.generation)
        return false;
    request_run(request, &open_step);
    return true;
}

static bool build_close_stray(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (restart_if_void(request))
        return false;
    close_add(request, compound, &request->open.found);
    return true;
}

static void read_close_stray(struct nfs4_request *request, struct nfs4_reply *reply)
{
    (void)reply;
    request->open.then(request);
}

static void accept_open(struct nfs4_request *request)
{
    static const struct nfs4_step close_stray_step = {.build = build_close_stray,
                                                      .reply = read_close_stray,
                                                      .change = V4_CLOSE,
                                                      .sequenced = true};
    const struct backend_handle *found = &request->open.found;

    if (nfs_handle_is(&request->state->handle, found->bytes, found->length)) {
        open_record(request);
        request->open.then(request);
    } else {
        request_run(request, &close_stray_step);
    }
}

static bool build_confirm(struct nfs4_request *request, struct nfs4_compound *compound)
{
    if (restart_if_void(request))
        return false;
    compound_put_handle(compound, &request->open.found);
    open_add_confirm(request, compound);
    return true;
}

static void read_confirm(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (open_read_confirm(request, reply))
        accept_open(request);
    else
        request->open.then(request);
}

static void add_check(struct nfs4_compound *compound)
{
    xdr_put_u32(compound_add(compound, V4_ACCESS), nfs_access_mask(S_IFREG));
    compound_getattr(compound, FILE_ATTRIBUTES);
}

static bool is_for_open(const struct nfs4_request *request)
{
    return request->op && request->op->kind == OP_OPEN;
}

static bool build_open(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct nfs4_open_state *state = request->state;

    request->open.found = state->handle;
    request->open.by_name = !client_has_sessions(request->nfs);
    if (request->open.by_name && !state->name) {
        request->open.then(request);
        return false;
    }
    compound_put_handle(compound, request->open.by_name ? &state->directory : &state->handle);
    xdr_put_u32(open_add(request, compound), OPEN4_NOCREATE);
    xdr_put_u32(compound->writer, request->open.by_name ? CLAIM_NULL : CLAIM_FH);
    if (request->open.by_name) {
        xdr_put_string(compound->writer, state->name);
        compound_add(compound, V4_GETFH);
    }
    if (is_for_open(request))
        add_check(compound);
    return true;
}

static void read_open(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step confirm_step = {.build = build_confirm,
                                                  .reply = read_confirm,
                                                  .change = V4_OPEN_CONFIRM,
                                                  .sequenced = true};
    struct nfs4_open_state *state = request->state;
    struct backend_handle *found = &request->open.found;
    const struct nfs4_opened *opened = open_read(request, reply);

    if (!opened) {
        if (state_recover(request, reply, &open_step))
            return;
        request->open.refusal = reply_error(reply);
        if (reply->status == NFS4ERR_SHARE_DENIED)
            request_end(request, request->open.refusal);
        else
            request->open.then(request);
        return;
    }
    if (request->open.by_name && !reply_handle(reply, found)) {
        state_abandon(request->nfs, state);
        request->open.then(request);
        return;
    }
    close_return_delegation(request, opened, found);
    if (is_for_open(request) && nfs_handle_is(&state->handle, found->bytes, found->length))
        request->open.checked = read_rights(request, reply);
    if (request->open.unconfirmed)
        request_run(request, &confirm_step);
    else
        accept_open(request);
}

static const struct nfs4_step open_step = {.build = build_open,
                                           .reply = read_open,
                                           .change = V4_OPEN,
                                           .exactly_once = true,
                                           .sequenced = true};

static bool is_wide_enough(const struct nfs4_request *request)
{
    return (request->state->access & request->open.access) == request->open.access;
}

void open_widen(struct nfs4_request *request)
{
    if (is_wide_enough(request))
        request->open.then(request);
    else
        request_run(request, &open_step);
}

static void grant(struct nfs4_request *request)
{
    file_new(request);
    request_end(request, 0);
}

static void grant_or_refuse(struct nfs4_request *request)
{
    if (nfs_rights_allow_open(request->op->rights, request->op->flags))
        grant(request);
    else
        request_end(request, request->open.refusal == -EROFS ? -EROFS : -EACCES);
}

static bool build_check(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_handle(compound, &request->state->handle);
    add_check(compound);
    return true;
}

static void read_check(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (read_rights(request, reply))
        grant_or_refuse(request);
    else
        request_end(request, reply_error(reply));
}

static void check_rights(struct nfs4_request *request)
{
    static const struct nfs4_step check_step = {.build = build_check, .reply = read_check};

    if (request->open.checked)
        grant_or_refuse(request);
    else
        request_run(request, &check_step);
}

static struct nfs4_open_state *find_or_make_state(struct nfs4 *nfs, const struct backend_op *op)
{
    const struct backend_object *target = &op->target;
    struct nfs4_open_state *state = NULL;

    while ((state = state_next_of(nfs, target->handle, target->handle_length, state))) {
        if (!state->closing && state->credentials->uid == op->credentials->uid)
            return state_ref(state);
    }
    state = state_new(nfs, op->credentials);
    state_set_handle(nfs, state, target->handle, target->handle_length);
    state->gid = target->gid;
    return state;
}

void start_open(struct nfs4_request *request)
{
    struct backend_op *op = request->op;

    state_enter(request, find_or_make_state(request->nfs, op));
    state_set_name(request->state, &op->other, op->name);
    request->open.access = share_access_of(op->flags);
    request->open.then = check_rights;
    if (op->unchecked)
        grant(request);
    else if (is_wide_enough(request))
        check_rights(request);
    else
        state_take_turn(request, open_widen);
}

/* Takes, tests and releases byte-range locks. flock() is a lock on the whole file. */
#include "state.h"

#include <errno.h>
#include <fcntl.h>

static const struct nfs4_step lock_step, unlock_step;

static void locks_release_file(struct nfs4_request *request);

static uint32_t wire_type(int type)
{
    return type == F_RDLCK ? READ_LT : WRITE_LT;
}

void lock_add(struct nfs4_request *request, struct nfs4_compound *compound,
              const struct ranges_item *range, bool reclaim)
{
    struct nfs4_lock_holder *holder = request->holder;
    struct nfs4_open_state *state = request->state;

    compound_put_handle(compound, &state->handle);

    struct rpc_writer *lock = compound_add(compound, V4_LOCK);

    xdr_put_u32(lock, wire_type(range->type));
    xdr_put_u32(lock, reclaim);
    put_range(lock, range->first, range->last);
    xdr_put_u32(lock, !holder->known);
    request->lock_seqid = &holder->seqid;
    request->stateid = holder->known ? holder->stateid : state->stateid;
    if (!holder->known) {
        xdr_put_u32(lock, state->owner.seqid);
        request->open_seqid = &state->owner.seqid;
    }
    put_stateid(lock, &request->stateid);
    xdr_put_u32(lock, holder->seqid);
    if (!holder->known)
        put_owner(lock, request->nfs->client.id, holder->name);
}

bool lock_read(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_LOCK);
    struct nfs4_lock_holder *holder = request->holder;

    if (result) {
        holder->stateid = result->stateid;
        holder->known = true;
    } else if (!holder->known) {
        holder_rename(request->nfs, holder); /* servers differ on whether they now know it */
    }
    return result != NULL;
}

static int lock_error(const struct nfs4_request *request, const struct nfs4_reply *reply)
{
    switch (reply->status) {
    case NFS4ERR_DENIED:
    case NFS4ERR_GRACE:
        return -EAGAIN;
    case NFS4ERR_DEADLOCK:
        return -EDEADLK;
    case NFS4ERR_OPENMODE:
        return -EBADF;
    case NFS4ERR_NOTSUPP:
    case NFS4ERR_LOCK_NOTSUPP:
    case NFS4ERR_LOCK_RANGE:
        log_warning("%s does not support a lock that was asked for; mount with local_lock=all if "
                    "local locks will do",
                    request->nfs->config->host);
        return -ENOLCK;
    default:
        return reply_error(reply);
    }
}

static void lock_if_open(struct nfs4_request *request)
{
    const char *name = request->state->name;

    if (request->state->access & request->open.lock_access) {
        request_run(request, &lock_step);
    } else if (request->open.access != request->open.lock_access) {
        request->open.access = request->open.lock_access;
        open_widen(request);
    } else if (request->open.refusal == -EACCES || request->open.refusal == -EROFS) {
        request_end(request, -EBADF);
    } else {
        log_warning("cannot lock \"%s\": the server no longer opens the file by that name",
                    name ? name : "a file");
        request_end(request, -ENOLCK);
    }
}

static bool build_lock(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_file_lock *lock = &request->open.lock;
    uint32_t missing = request->open.access & ~request->state->access;

    if (request->op && nfs4_file_of(request->op)->lost) {
        request_end(request, -EIO);
    } else if (request->holder->ranges.count >= RANGES_MAX) {
        request_end(request, -ENOLCK);
    } else if ((missing & request->open.lock_access) || (missing && !request->open.widened)) {
        /*
         * flock() takes either kind on any descriptor, but the server wants a matching open. And
         * the file's I/O can name the lock only if the open allows that I/O.
         */
        request->open.widened = true;
        open_widen(request);
    } else {
        request->open.lock_owner = request->holder->name;
        request->open.lock_seqid = request->holder->seqid;
        lock_add(request, compound, &(struct ranges_item){lock->first, lock->last, lock->type},
                 false);
        compound_getattr(compound, FILE_ATTRIBUTES);
        return true;
    }
    return false;
}

/* The open was given up while the call was under way, so what it got protects no I/O. */
static void give_back_and_ask_again(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_LOCK);

    if (result) {
        struct nfs4_lock_holder former = {
            .stateid = result->stateid,
            .seqid = request->open.lock_seqid,
        };

        close_send_unlock(state_request_new(request->nfs, request->state), &former);
    }
    request_run(request, &lock_step);
}

/* The caller is told that it failed. What it may have held there before cannot be kept. */
static void undo_lock(struct nfs4_request *request)
{
    if (request->open.held_before) {
        state_abandon(request->nfs, request->state);
        request_end(request, 0);
    } else {
        request->open.lock.type = F_UNLCK;
        request_run(request, &unlock_step);
    }
}

static void read_lock(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4_lock_holder *holder = request->holder;

    if (holder->name != request->open.lock_owner) {
        give_back_and_ask_again(request, reply);
        return;
    }
    if (state_recover(request, reply, &lock_step))
        return;
    if (!lock_read(request, reply)) {
        request_end(request, lock_error(request, reply));
        return;
    }
    ranges_apply(&holder->ranges, &request->open.lock);
    if (!request->op) {
        undo_lock(request);
        return;
    }
    request_read_attr(request, reply, &request->op->attr);
    request_end(request, 0);
}

static const struct nfs4_step lock_step = {.build = build_lock,
                                           .reply = read_lock,
                                           .change = V4_LOCK,
                                           .exactly_once = true,
                                           .sequenced = true,
                                           .persistent = true};

static void unlocked(struct nfs4_request *request, int error)
{
    if (!request->open.closing) {
        request_end(request, error);
        return;
    }
    holder_leave(request);
    state_leave(request);
    locks_release_file(request);
}

static bool build_unlock(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct nfs4_lock_holder *holder = request->holder;
    const struct backend_file_lock *lock = &request->open.lock;

    if (!ranges_overlap(&holder->ranges, lock)) {
        unlocked(request, 0);
        return false;
    }
    compound_put_handle(compound, &request->state->handle);
    compound_unlock(compound, holder->seqid, &holder->stateid, lock->first, lock->last);
    request->lock_seqid = &holder->seqid;
    request->stateid = holder->stateid;
    return true;
}

static void read_unlock(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4_lock_holder *holder = request->holder;
    const struct nfs4_result *result = reply_next(reply, V4_LOCKU);

    if (state_recover(request, reply, &unlock_step))
        return;
    if (result)
        holder->stateid = result->stateid;
    ranges_apply(&holder->ranges, &request->open.lock);
    unlocked(request, result || reply->status == NFS4ERR_STALE ? 0 : lock_error(request, reply));
}

static const struct nfs4_step unlock_step = {.build = build_unlock,
                                             .reply = read_unlock,
                                             .change = V4_LOCKU,
                                             .exactly_once = true,
                                             .sequenced = true,
                                             .persistent = true};

static void send_lock(struct nfs4_request *request)
{
    const struct backend_file_lock *lock = &request->open.lock;

    request->open.held_before = ranges_overlap(&request->holder->ranges, lock);
    request_run(request, lock->type == F_UNLCK ? &unlock_step : &lock_step);
}

static void queue_for(struct nfs4_request *request, struct nfs4_lock_holder *holder)
{
    holder_join(request, holder);
    if (request->open.lock.type == F_UNLCK)
        request->step = &unlock_step; /* persistent, also while it waits */
    state_take_turn(request, send_lock);
}

static void lock_ended(struct nfs4_request *request, int error)
{
    (void)error;
    holder_leave(request);
}

void start_lock(struct nfs4_request *request)
{
    const struct backend_op *op = request->op;
    struct nfs4_lock_holder *holder = holder_find(request->nfs, op);

    if (op->lock.type != F_UNLCK) {
        if (nfs4_file_of(op)->lost) {
            request_end(request, -EIO);
            return;
        }
        if (!holder)
            holder = holder_new(request->nfs, op);
        holder->file = nfs4_file_of(op);
    } else if (!holder) {
        request_end(request, 0);
        return;
    }
    request->open.lock = op->lock;
    request->open.lock_access =
        op->lock.type == F_RDLCK ? OPEN4_SHARE_ACCESS_READ : OPEN4_SHARE_ACCESS_WRITE;
    request->open.access = request->open.lock_access | nfs4_file_of(op)->access;
    request->open.then = lock_if_open;
    request->ended = lock_ended;
    queue_for(request, holder);
}

/* Parts one more holder from the file that is being closed, or gives NULL. */
static struct nfs4_lock_holder *detach_holder(struct nfs4_request *request)
{
    const struct backend_handle *handle = &request->open.closing->state->handle;
    struct nfs4_open_state *state = NULL;

    while ((state = state_next_of(request->nfs, handle->bytes, handle->length, state))) {
        list_for_each (holder, &state->holders, struct nfs4_lock_holder, link) {
            if (holder->file != request->open.closing)
                continue;
            holder->file = NULL;
            return holder;
        }
    }
    return NULL;
}

static void locks_release_file(struct nfs4_request *request)
{
    struct nfs4_lock_holder *holder = detach_holder(request);

    if (holder)
        queue_for(request, holder);
    else
        request_end(request, 0);
}

static void close_ended(struct nfs4_request *request, int error)
{
    (void)error;
    holder_leave(request);
    /* An unlock that has failed leaves the holders after it. */
    while (detach_holder(request))
        continue;
    file_free(request->nfs, request->open.closing);
}

/* It waits for the file's locks to go, but not for CLOSE, whose result would change nothing. */
void start_close(struct nfs4_request *request)
{
    request->open.closing = nfs4_file_of(request->op);
    request->open.lock = (struct backend_file_lock){.type = F_UNLCK, .last = INT64_MAX};
    request->ended = close_ended;
    locks_release_file(request);
}

static bool build_test(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;
    const struct nfs4_lock_holder *holder = holder_find(request->nfs, op);

    compound_put_handle(compound, &nfs4_file_of(op)->state->handle);
    xdr_put_u32(compound_add(compound, V4_LOCKT), wire_type(op->lock.type));
    put_range(compound->writer, op->lock.first, op->lock.last);
    put_owner(compound->writer, request->nfs->client.id, holder ? holder->name : 0);
    return true;
}

static void read_test(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_file_lock *lock = &request->op->lock;

    if (reply_next(reply, V4_LOCKT)) {
        lock->type = F_UNLCK;
        request_end(request, 0);
    } else if (reply->failed == V4_LOCKT && reply->status == NFS4ERR_DENIED) {
        *lock = reply->conflict;
        request_end(request, 0);
    } else {
        request_end(request, lock_error(request, reply));
    }
}

void start_test_lock(struct nfs4_request *request)
{
    static const struct nfs4_step test_step = {.build = build_test, .reply = read_test};

    request_run(request, &test_step);
}

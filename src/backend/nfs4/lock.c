/* Takes, tests and releases byte-range locks. flock() is a lock on the whole file. */
#include "state.h"

#include <errno.h>
#include <fcntl.h>

#define RANGES_MAX 16384 /* of one holder */

static const struct nfs4_step lock_step, unlock_step;

static void locks_release_file(struct nfs4_request *request);

static uint64_t wire_length(uint64_t first, uint64_t last)
{
    return last >= INT64_MAX ? UINT64_MAX : last - first + 1;
}

static nfs_lock_type4 wire_type(int type)
{
    return type == F_RDLCK ? READ_LT : WRITE_LT;
}

void lock_add(struct nfs4_request *request, struct nfs4_compound *compound,
              const struct ranges_item *range, bool reclaim)
{
    struct nfs4_lock_holder *holder = request->holder;
    struct nfs4_open_state *state = request->state;

    compound_put_handle(compound, &state->handle);

    LOCK4args *lock = compound_add(compound, V4_LOCK, oplock);

    lock->locktype = wire_type(range->type);
    lock->reclaim = reclaim;
    lock->offset = range->first;
    lock->length = wire_length(range->first, range->last);
    lock->locker.new_lock_owner = !holder->known;
    request->lock_seqid = &holder->seqid;
    request->stateid = holder->known ? holder->stateid : state->stateid;
    if (holder->known) {
        lock->locker.locker4_u.lock_owner = (exist_lock_owner4){holder->stateid, holder->seqid};
    } else {
        lock->locker.locker4_u.open_owner =
            (open_to_lock_owner4){state->owner.seqid, state->stateid, holder->seqid,
                                  holder_wire_owner(request->nfs, &holder->name)};
        request->open_seqid = &state->owner.seqid;
    }
}

bool lock_read(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const nfs_resop4 *result = reply_next(reply, V4_LOCK);
    struct nfs4_lock_holder *holder = request->holder;

    if (result) {
        holder->stateid = result->nfs_resop4_u.oplock.LOCK4res_u.resok4.lock_stateid;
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

    if (request->state->access & request->open.access) {
        request_run(request, &lock_step);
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

    if (request->state->lost) {
        request_end(request, -EIO);
    } else if (request->holder->ranges.count >= RANGES_MAX) {
        request_end(request, -ENOLCK);
    } else if (!(request->state->access & request->open.access)) {
        /* flock() takes either kind on any descriptor, but the server wants a matching open. */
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
    const nfs_resop4 *result = reply_next(reply, V4_LOCK);

    if (result) {
        struct nfs4_lock_holder former = {
            .stateid = result->nfs_resop4_u.oplock.LOCK4res_u.resok4.lock_stateid,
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

static bool build_size(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_handle(compound, &request->state->handle);
    compound_getattr(compound, FILE_ATTRIBUTES);
    return true;
}

/* With the size from before the lock, an append would overwrite what the last holder wrote. */
static void read_size(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (request->op && request_read_attr(request, reply, &request->op->attr)) {
        request_end(request, 0);
        return;
    }
    request_answer(request, reply_error(reply));
    undo_lock(request);
}

static void read_lock(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step size_step = {
        .build = build_size, .reply = read_size, .persistent = true};
    struct nfs4_lock_holder *holder = request->holder;

    if (holder->name != request->open.lock_owner) {
        give_back_and_ask_again(request, reply);
        return;
    }
    if (state_recover(request, reply, holder->known ? &holder->stateid : &request->state->stateid,
                      &lock_step))
        return;
    if (!lock_read(request, reply)) {
        request_end(request, lock_error(request, reply));
        return;
    }
    ranges_apply(&holder->ranges, &request->open.lock);
    if (!request->op)
        undo_lock(request);
    else if (request_read_attr(request, reply, &request->op->attr))
        request_end(request, 0);
    else
        request_run(request, &size_step);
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
    *compound_add(compound, V4_LOCKU, oplocku) =
        (LOCKU4args){WRITE_LT, holder->seqid, holder->stateid, lock->first,
                     wire_length(lock->first, lock->last)};
    request->lock_seqid = &holder->seqid;
    request->stateid = holder->stateid;
    return true;
}

static void read_unlock(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4_lock_holder *holder = request->holder;
    const nfs_resop4 *result = reply_next(reply, V4_LOCKU);

    if (state_recover(request, reply, &holder->stateid, &unlock_step))
        return;
    if (result)
        holder->stateid = result->nfs_resop4_u.oplocku.LOCKU4res_u.lock_stateid;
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
        if (nfs4_file_of(op)->state->lost) {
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
    request->open.access =
        op->lock.type == F_RDLCK ? OPEN4_SHARE_ACCESS_READ : OPEN4_SHARE_ACCESS_WRITE;
    request->open.then = lock_if_open;
    request->ended = lock_ended;
    queue_for(request, holder);
}

static void locks_release_file(struct nfs4_request *request)
{
    const struct backend_handle *handle = &request->open.closing->state->handle;
    struct nfs4_open_state *state = NULL;

    while ((state = state_next_of(request->nfs, handle->bytes, handle->length, state))) {
        list_for_each (holder, &state->holders, struct nfs4_lock_holder, link) {
            if (holder->file != request->open.closing)
                continue;
            holder->file = NULL;
            queue_for(request, holder);
            return;
        }
    }
    request_end(request, 0);
}

static void close_ended(struct nfs4_request *request, int error)
{
    (void)error;
    holder_leave(request);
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
    static const uint64_t nobody = 0;
    const struct backend_op *op = request->op;
    const struct nfs4_lock_holder *holder = holder_find(request->nfs, op);

    compound_put_handle(compound, &nfs4_file_of(op)->state->handle);
    *compound_add(compound, V4_LOCKT, oplockt) = (LOCKT4args){
        wire_type(op->lock.type), op->lock.first, wire_length(op->lock.first, op->lock.last),
        holder_wire_owner(request->nfs, holder ? &holder->name : &nobody)};
    return true;
}

static void read_test(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct backend_file_lock *lock = &request->op->lock;

    if (reply_next(reply, V4_LOCKT)) {
        lock->type = F_UNLCK;
        request_end(request, 0);
    } else if (reply->failed == V4_LOCKT && reply->status == NFS4ERR_DENIED) {
        const LOCK4denied *denied =
            &reply->results[reply->count - 1].nfs_resop4_u.oplockt.LOCKT4res_u.denied;

        lock->owner = 0;
        lock->type =
            denied->locktype == READ_LT || denied->locktype == READW_LT ? F_RDLCK : F_WRLCK;
        lock->first = min_u64(denied->offset, INT64_MAX);
        lock->last = lock->first + min_u64(denied->length - 1, INT64_MAX - lock->first);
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

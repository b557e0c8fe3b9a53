/*
 * The life of a request. At any time it is in exactly one place: with the RPC client, on a queue,
 * deferred to the loop, or running one of its own callbacks. Its operation is answered once.
 */
#include "state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OWNER_PATIENCE (5 * SECOND)
#define TICKET_CHECK_INTERVAL SECOND
#define SHORT_WAIT_DELAYS 6 /* about three seconds in all */

/* An id in a result, for which the user database is being asked. */
struct nfs4_unmapped_owner {
    struct list link;
    uint32_t *id;
    enum nfs4_owner_kind kind;
    size_t length;
    char text[];
};

static void run_resume(struct loop_task *task)
{
    struct nfs4_request *request = container_of(task, struct nfs4_request, task);

    request->resume(request);
}

static void defer(struct nfs4_request *request, void (*resume)(struct nfs4_request *request))
{
    request->resume = resume;
    if (!request->nfs->stopping)
        loop_defer(request->nfs->loop, &request->task);
}

static void stop_waiting(struct nfs4_request *request)
{
    list_remove(&request->queue);
    list_remove(&request->task.link);
    loop_stop_timer(request->nfs->loop, &request->patience);
}

static void forget_unmapped(struct nfs4_request *request)
{
    for (struct list *link; (link = list_pop(&request->unmapped));)
        free(container_of(link, struct nfs4_unmapped_owner, link));
}

void request_answer(struct nfs4_request *request, int error)
{
    struct backend_op *op = request->op;

    if (!op)
        return;
    forget_unmapped(request);
    request->op = NULL;
    op->error = error;
    op->resent = request->resent;
    resend_drop_doubtful_stamps(op);
    op->done(op);
}

static void answer_and_free(struct nfs4_request *request)
{
    stop_waiting(request);
    list_remove(&request->link);
    request_answer(request, request->error);
    credentials_unref(request->call.credentials);
    free(request);
}

static void map_owners_and_answer(struct nfs4_request *request)
{
    list_for_each (owner, &request->unmapped, struct nfs4_unmapped_owner, link) {
        struct rpc_bytes text = {owner->text, owner->length};

        if (owners_find_id(request->nfs->owners, owner->kind, text, owner->id)) {
            list_remove(&owner->link);
            free(owner);
        }
    }
    if (list_is_empty(&request->unmapped))
        answer_and_free(request);
    else
        request_wait_for_owners(request, map_owners_and_answer);
}

static void conclude(struct nfs4_request *request)
{
    if (request->ended)
        request->ended(request, request->error);
    if (request->release)
        request->release(request);
    map_owners_and_answer(request);
}

void request_end(struct nfs4_request *request, int error)
{
    stop_waiting(request);
    session_release_slot(request);
    /* These are still set only if a copy that changes state has gone unanswered. */
    if (request->open_seqid || request->lock_seqid)
        request->state->owner_in_doubt = true;
    request->error = error;
    defer(request, conclude);
}

static void give_up(struct nfs4_request *request, int error)
{
    if (request->step && request->step->persistent)
        request_answer(request, error);
    else
        request_end(request, error);
}

/* What it waits behind may be waiting for kinit, unless one of the two tickets can move that. */
static bool lacks_any_ticket(const struct nfs4_request *request)
{
    struct backend *backend = &request->nfs->backend;
    const struct backend_credentials *credentials = request->call.credentials;

    return credentials && !backend_knows(backend, credentials->uid) &&
           !backend_knows(backend, geteuid());
}

static void keep_waiting(struct nfs4_request *request)
{
    struct nfs4 *nfs = request->nfs;
    uint64_t now = loop_now(nfs->loop), left = max_u64(request->gives_up_at, now) - now;

    if (request->op && (nfs->config->soft || nfs->backend.knows))
        loop_start_timer(nfs->loop, &request->patience,
                         nfs->backend.knows ? min_u64(left, TICKET_CHECK_INTERVAL) : left);
}

static void check_patience(struct loop_timer *timer)
{
    struct nfs4_request *request = container_of(timer, struct nfs4_request, patience);

    if (loop_now(request->nfs->loop) >= request->gives_up_at)
        give_up(request, request->nfs->config->soft_error);
    else if (lacks_any_ticket(request))
        give_up(request, -EKEYEXPIRED);
    else
        keep_waiting(request);
}

void request_wait(struct nfs4_request *request, struct list *queue,
                  void (*resume)(struct nfs4_request *request))
{
    const struct nfs_config *config = request->nfs->config;

    request->resume = resume;
    list_append(queue, &request->queue);
    request->patience.expired = check_patience;
    request->gives_up_at =
        config->soft ? loop_now(request->nfs->loop) + nfs_soft_time_limit(config) : UINT64_MAX;
    keep_waiting(request);
}

static void stop_waiting_for_owners(struct loop_timer *timer)
{
    struct nfs4_request *request = container_of(timer, struct nfs4_request, patience);

    if (!request->nfs->owners_are_late)
        log_warning("the user database is not answering; new owners show as nobody until it does");
    request->nfs->owners_are_late = true;
    if (request->resume == map_owners_and_answer)
        answer_and_free(request);
    else
        request_end(request, -EIO);
}

void request_wait_for_owners(struct nfs4_request *request,
                             void (*resume)(struct nfs4_request *request))
{
    request->resume = resume;
    list_append(&request->nfs->awaiting_owners, &request->queue);
    request->patience.expired = stop_waiting_for_owners;
    loop_start_timer(request->nfs->loop, &request->patience,
                     request->nfs->owners_are_late ? 0 : OWNER_PATIENCE);
}

void request_wake(struct nfs4_request *request)
{
    stop_waiting(request);
    defer(request, request->resume);
}

void request_wake_all(struct list *queue)
{
    while (!list_is_empty(queue))
        request_wake(container_of(queue->next, struct nfs4_request, queue));
}

void request_submit(struct nfs4_request *request)
{
    rpc_submit(request->nfs->rpc, &request->call);
}

void request_run(struct nfs4_request *request, const struct nfs4_step *step)
{
    session_release_slot(request);
    request->step = step;
    request->call.hard = request->nfs->mounted && !request->op;
    defer(request, request_submit);
}

void request_run_later(struct nfs4_request *request)
{
    rpc_submit_later(request->nfs->rpc, &request->call);
}

/* While mounting, a client that cannot be set up is given up, and will never be ready. */
static void wait_for_client(struct nfs4_request *request)
{
    struct nfs4_client *client = &request->nfs->client;

    if (client->error)
        request_end(request, client->error);
    else
        request_wait(request, &client->waiting, request_submit);
}

void request_retry_after_recovery(struct nfs4_request *request, bool start_it)
{
    struct nfs4_client *client = &request->nfs->client;

    request->open_seqid = request->lock_seqid = NULL;
    if (start_it || request->recovery)
        client_recover(request->nfs);
    if (request->recovery)
        request_end(request, -EAGAIN);
    else if (!client->ready && request->recoveries++ == 0)
        wait_for_client(request);
    else
        request_run_later(request);
}

void request_end_regardless(struct nfs4_request *request, struct nfs4_reply *reply)
{
    (void)reply;
    request_end(request, 0);
}

void request_end_with_status(struct nfs4_request *request, struct nfs4_reply *reply)
{
    request_end(request, reply->status == NFS4_OK ? 0 : reply_error(reply));
}

static void note_lost_copy(struct nfs4_request *request)
{
    request->resent |= request->call.resent;
    request->call.resent = false;
}

static void send_copy(struct rpc_call *call)
{
    struct nfs4_request *request = container_of(call, struct nfs4_request, call);
    struct nfs4_client *client = &request->nfs->client;
    struct nfs4_compound compound;

    note_lost_copy(request);
    if (!client->ready && !request->recovery) {
        wait_for_client(request);
        return;
    }
    compound_begin(&compound, rpc_begin(call, NFS4_COMPOUND), client->minor_version,
                   request->nfs->sessions.max_operations);
    if (!session_begin(request, &compound))
        return;
    request->open_seqid = request->lock_seqid = NULL;
    if (!request->step->build(request, &compound))
        return;
    request->generation = client->generation;
    request->state_tests = client->state_tests;
    request->slot_in_doubt = true;
    compound_end(&compound);
    rpc_send(call);
}

/* RFC 7530, section 9.1.7. */
static bool uses_up_seqid(const struct nfs4_reply *reply, enum nfs4_opcode opcode)
{
    if (reply->failed != opcode)
        return reply_succeeded_in(reply, opcode);
    switch (reply->status) {
    case NFS4ERR_STALE_CLIENTID:
    case NFS4ERR_STALE_STATEID:
    case NFS4ERR_BAD_STATEID:
    case NFS4ERR_BAD_SEQID:
    case NFS4ERR_BADXDR:
    case NFS4ERR_RESOURCE:
    case NFS4ERR_NOFILEHANDLE:
    case NFS4ERR_MOVED:
        return false;
    default:
        return true;
    }
}

/* False if the owners that the call spoke for have gone with an old client id. */
static bool advance_seqids(struct nfs4_request *request, const struct nfs4_reply *reply)
{
    bool current = request->generation == request->nfs->client.generation;

    if (current && uses_up_seqid(reply, request->step->change)) {
        if (request->open_seqid)
            ++*request->open_seqid;
        if (request->lock_seqid)
            ++*request->lock_seqid;
    }
    request->open_seqid = request->lock_seqid = NULL;
    return current;
}

/* True if the status says nothing about the step itself, which will run again. */
static bool try_again(struct nfs4_request *request, const struct nfs4_reply *reply)
{
    struct nfs4 *nfs = request->nfs;

    if (request->step->optional ||
        (request->step->change && reply_succeeded_in(reply, request->step->change)))
        return false;
    /* The core asks again, and lets a signal end the wait meanwhile. */
    if (reply->status == NFS4ERR_GRACE && reply->failed == V4_LOCK && request->op &&
        request->op->will_retry)
        return false;
    switch (reply->status) {
    case NFS4ERR_RESOURCE: /* may pass, or may mean that the call is too much for this server */
        if (request->delays >= SHORT_WAIT_DELAYS)
            return false;
        /* fall through */
    case NFS4ERR_CB_PATH_DOWN: /* until a delegation has been returned */
    case NFS4ERR_DELAY:
    case NFS4ERR_GRACE:
        if (++request->delays > SHORT_WAIT_DELAYS && !nfs->mounted)
            request_end(request, -EAGAIN);
        else
            request_run_later(request);
        return true;
    case NFS4ERR_EXPIRED:
        if (reply->failed != V4_OPEN && reply->failed != V4_RENEW && reply->failed != V4_LOCKT)
            return false; /* it may be about a stateid alone */
        /* fall through */
    case NFS4ERR_STALE_CLIENTID:
        if (request->generation == nfs->client.generation)
            nfs->client.id_is_void = true;
        request_retry_after_recovery(request, request->generation == nfs->client.generation);
        return true;
    default:
        return false;
    }
}

static void fail_to_send(struct nfs4_request *request, int error)
{
    const struct nfs_config *config = request->nfs->config;
    bool lacks_ticket = error_is_about_ticket(error);
    /* An unlock must get through in the end, and so must what may have run. */
    bool is_put_off = lacks_ticket ? request->call.may_be_own || request->resent
                                   : config->soft && error == config->soft_error;

    if (request->step->persistent && is_put_off && !request->call.hard) {
        /* Its caller hears of a failure, so a lock that it gets is given back at once. */
        request->call.hard = request->call.may_be_own = true;
        request_submit(request);
        request_answer(request, error);
        return;
    }
    /* A copy that the server has turned away has used up no number. */
    if (lacks_ticket && !request->resent) {
        request->open_seqid = request->lock_seqid = NULL;
        request->slot_in_doubt = false;
    }
    request_end(request, error);
}

static void receive(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct nfs4_request *request = container_of(call, struct nfs4_request, call);
    struct nfs4_reply reply;

    if (request->nfs->stopping)
        return;
    note_lost_copy(request);
    if (!error && !reply_decode(&reply, results))
        error = -EIO;
    if (error) {
        fail_to_send(request, error);
        return;
    }
    if (!session_end(request, &reply))
        return;
    if (request->step->sequenced && !advance_seqids(request, &reply)) {
        request->resent = true;
        request_run(request, request->step);
        return;
    }
    if (!try_again(request, &reply))
        request->step->reply(request, &reply);
}

struct nfs4_request *request_new(struct nfs4 *nfs, struct backend_op *op)
{
    struct nfs4_request *request = xzalloc(sizeof(*request));
    struct rpc_call *call = &request->call;

    request->nfs = nfs;
    request->op = op;
    request->task.run = run_resume;
    list_init(&request->unmapped);
    list_append(&nfs->requests, &request->link);
    call->send = send_copy;
    call->done = receive;
    if (!op)
        return request;
    rpc_call_prepare(call, op);
    /* The request may outlive its operation. */
    if (call->credentials)
        credentials_ref(call->credentials);
    if (op->kind == OP_OPEN && op->other.handle)
        call->relevant_gids[call->relevant_gid_count++] = op->other.gid;
    return request;
}

static void take_owner(struct nfs4_request *request, enum nfs4_owner_kind kind,
                       struct rpc_bytes text, uint32_t *id)
{
    if (owners_find_id(request->nfs->owners, kind, text, id))
        return;

    struct nfs4_unmapped_owner *owner = xmalloc(sizeof(*owner) + text.length);

    owner->id = id;
    owner->kind = kind;
    owner->length = text.length;
    memcpy(owner->text, text.data, text.length);
    list_append(&request->unmapped, &owner->link);
}

void request_take_owners(struct nfs4_request *request, const struct nfs4_attributes *from,
                         struct backend_attr *attr)
{
    take_owner(request, OWNER_USER, from->owner, &attr->uid);
    take_owner(request, OWNER_GROUP, from->group, &attr->gid);
}

bool request_read_attr(struct nfs4_request *request, struct nfs4_reply *reply,
                       struct backend_attr *attr)
{
    struct nfs4_attributes decoded;

    if (!reply_attributes(reply, &decoded) || !decoded.attr.mode)
        return false;
    *attr = decoded.attr;
    request_take_owners(request, &decoded, attr);
    return true;
}

void request_read_directory(struct nfs4_request *request, struct nfs4_reply *reply,
                            const struct nfs4_change *change, struct backend_stamp *before,
                            struct backend_attr *after)
{
    if (request_read_attr(request, reply, after))
        *before = stamp_before(change, after);
}

bool request_read_description(struct nfs4_request *request, struct nfs4_reply *reply)
{
    return reply_handle(reply, &request->op->handle) &&
           request_read_attr(request, reply, &request->op->attr);
}

void requests_abandon(struct nfs4 *nfs)
{
    for (struct list *link; (link = list_pop(&nfs->requests));) {
        struct nfs4_request *request = container_of(link, struct nfs4_request, link);

        request->error = -ESHUTDOWN;
        forget_unmapped(request);
        answer_and_free(request);
    }
}

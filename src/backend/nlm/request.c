/*
 * Takes, tests and releases locks. flock() is a lock on the whole file. A holder's requests run one
 * at a time, and each may safely be sent again. On a soft mount the operation may time out, but a
 * call that may have reached the server is always seen through.
 */
#include "nlm/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

struct nlm_request {
    struct nlm *nlm;
    struct list link, queue; /* in nlm->requests, and in the holder's */
    struct rpc_call call;
    struct nlm_waiter waiter;
    struct backend_op *op;     /* NULL once it has been answered */
    struct nlm_file *file;     /* valid while there is an operation, or if it `closes` */
    struct nlm_holder *holder; /* NULL for a test */
    struct backend_handle handle;
    struct nlm_question question;
    bool closes, awaits_journal;
    bool may_have_run; /* a copy has gone unanswered */
    bool is_downgrade; /* and has been sent */
};

static const struct backend_file_lock everything = {.type = F_UNLCK, .last = INT64_MAX};

void nlm_deliver(struct loop_task *task)
{
    struct nlm *nlm = container_of(task, struct nlm, deliver);

    for (struct list *link; (link = list_pop(&nlm->answered));) {
        struct backend_op *op = container_of(link, struct backend_op, backend_link);
        op->done(op);
    }
}

static void answer(struct nlm_request *request, int error)
{
    struct nlm *nlm = request->nlm;

    loop_stop_timer(nlm->loop, &request->waiter.patience);
    if (!request->op)
        return;
    request->op->error = error;
    list_append(&nlm->answered, &request->op->backend_link);
    loop_defer(nlm->loop, &nlm->deliver);
    request->op = NULL;
}

static void request_free(struct nlm_request *request)
{
    list_remove(&request->link);
    list_remove(&request->queue);
    list_remove(&request->waiter.link);
    credentials_unref(request->call.credentials);
    free(request);
}

static void run(struct nlm_request *request)
{
    request->awaits_journal =
        request->question.procedure == NLM4_LOCK && !journal_has_written(request->holder->entry);
    if (!request->awaits_journal && !nlm_wait_until_sure(request->nlm, &request->waiter))
        rpc_submit(request->nlm->client, &request->call);
}

void nlm_requests_wake(void *context)
{
    struct nlm *nlm = context;

    list_for_each (request, &nlm->requests, struct nlm_request, link)
        if (request->awaits_journal)
            run(request);
}

static void join(struct nlm_request *request, struct nlm_holder *holder,
                 const struct backend_file_lock *lock)
{
    bool is_first = list_is_empty(&holder->requests);

    request->holder = holder;
    request->question.procedure = lock->type == F_UNLCK ? NLM4_UNLOCK : NLM4_LOCK;
    request->question.svid = nlm_svid(&request->nlm->owners, holder->index);
    request->question.lock = *lock;
    /* A lock goes by the rights of the file that it is taken through, and the rest by those of the
     * last lock. */
    if (lock->type == F_UNLCK) {
        credentials_unref(request->call.credentials);
        nlm_holder_prepare_call(holder, &request->call);
        credentials_ref(request->call.credentials);
    }
    list_append(&holder->requests, &request->queue);
    if (is_first)
        run(request);
}

static void leave(struct nlm_request *request)
{
    struct nlm_holder *holder = request->holder;

    if (!holder)
        return;
    request->holder = NULL;
    request->may_have_run = false;
    list_remove(&request->queue);
    if (list_is_empty(&holder->requests))
        nlm_holder_free_if_unused(request->nlm, holder);
    else
        run(container_of(holder->requests.next, struct nlm_request, queue));
}

/* A close goes on to the next holder that locked through its file. */
static void finish(struct nlm_request *request, int error)
{
    leave(request);
    if (request->closes) {
        list_for_each (holder, &request->file->target->holders, struct nlm_holder, link) {
            if (holder->file == request->file) {
                holder->file = NULL;
                join(request, holder, &everything);
                return;
            }
        }
        nlm_file_free(request->nlm, request->file);
    }
    answer(request, request->closes ? 0 : error);
    request_free(request);
}

static bool is_held_exclusively(const struct ranges *held, const struct backend_file_lock *lock)
{
    const struct ranges_item *range = ranges_conflict(held, lock);

    return range && range->first <= lock->first && range->last >= lock->last;
}

static void send_copy(struct rpc_call *call)
{
    struct nlm_request *request = container_of(call, struct nlm_request, call);
    const struct backend_file_lock *lock = &request->question.lock;
    uint32_t procedure = request->question.procedure;

    request->may_have_run |= call->resent || request->is_downgrade;
    call->resent = false;
    if (nlm_wait_until_sure(request->nlm, &request->waiter))
        return;
    if (procedure != NLM4_UNLOCK && !request->op && !request->may_have_run) {
        finish(request, 0);
    } else if (procedure == NLM4_LOCK && request->op && request->file->lost) {
        /* Whatever an earlier copy got is given up with the rest. */
        nlm_holder_lose(request->holder);
        nlm_request_release(request->nlm, request->holder);
        finish(request, -EIO);
    } else {
        request->is_downgrade |= procedure == NLM4_LOCK && lock->type == F_RDLCK &&
                                 is_held_exclusively(&request->holder->ranges, lock);
        if (procedure == NLM4_UNLOCK ||
            (request->is_downgrade && request->holder->ranges.count > 0))
            ranges_apply(&request->holder->ranges, lock);
        nlm_send(call, &request->question);
    }
}

static int refusal(const struct nlm_request *request, uint32_t status)
{
    log_warning("%s has refused a lock call of user %u (NLM status %d); check that its rpc.statd "
                "runs, and that the user may open the file for that kind of lock",
                request->nlm->config->host, request->call.credentials->uid, (int)status);
    return -ENOLCK;
}

static int error_of(const struct nlm_request *request, uint32_t status)
{
    switch (status) {
    case NLM4_GRANTED:
        return 0;
    case NLM4_DENIED:
    case NLM4_DENIED_GRACE_PERIOD:
        return -EAGAIN;
    case NLM4_DEADLCK:
        return -EDEADLK;
    case NLM4_ROFS:
        return -EROFS;
    case NLM4_STALE_FH:
        return -ESTALE;
    case NLM4_FBIG:
        return -EOVERFLOW;
    default:
        return refusal(request, status);
    }
}

static void take_lock(struct nlm_request *request, uint32_t status)
{
    struct nlm_holder *holder = request->holder;
    struct backend_file_lock *lock = &request->question.lock;
    bool is_in_doubt = status == NLM_UNKNOWN || status == NLM4_BLOCKED;

    if (status == NLM4_GRANTED && request->op) {
        ranges_apply(&holder->ranges, lock);
    } else if ((status == NLM4_GRANTED || is_in_doubt) && !ranges_overlap(&holder->ranges, lock)) {
        /* The caller is told that it failed, so the server must not keep it. */
        answer(request, error_of(request, status));
        lock->type = F_UNLCK;
        request->question.procedure = NLM4_UNLOCK;
        run(request);
        return;
    } else if (status != NLM4_GRANTED && request->is_downgrade && !is_in_doubt &&
               !request->may_have_run && holder->ranges.count > 0) {
        lock->type = F_WRLCK;
        ranges_apply(&holder->ranges, lock);
    } else if (status == NLM4_GRANTED || request->is_downgrade) {
        /* The caller is told that it failed, but what it held before is no longer sure. */
        nlm_holder_lose(holder);
        nlm_request_release(request->nlm, holder);
    }
    finish(request, error_of(request, status));
}

static void receive(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct nlm_request *request = container_of(call, struct nlm_request, call);
    uint32_t procedure = request->question.procedure;
    struct nlm_answer result = nlm_read(procedure, error, results);
    struct backend_op *op = request->op;

    if (request->nlm->closing)
        return;
    if (result.status == NLM4_DENIED_GRACE_PERIOD &&
        !(procedure == NLM4_LOCK && op && op->will_retry && !request->is_downgrade)) {
        if (op)
            nlm_waiter_limit(request->nlm, &request->waiter);
        rpc_submit_later(request->nlm->client, call);
    } else if (procedure == NLM4_LOCK) {
        take_lock(request, result.status);
    } else if (procedure == NLM4_UNLOCK) {
        bool is_free = result.status == NLM4_GRANTED || result.status == NLM4_STALE_FH;

        request->holder->may_linger |= !is_free;
        finish(request, is_free || !op ? 0 : refusal(request, result.status));
    } else if (op && result.status <= NLM4_DENIED) {
        op->lock = result.status == NLM4_DENIED ? result.conflict : everything;
        finish(request, 0);
    } else {
        finish(request, error_of(request, result.status));
    }
}

static void resume(struct nlm_waiter *waiter, int error)
{
    struct nlm_request *request = container_of(waiter, struct nlm_request, waiter);

    if (error == 0)
        run(request);
    else if (error == -ENOLCK)
        finish(request, request->question.procedure == NLM4_UNLOCK ? 0 : error);
    else
        answer(request, error);
}

static struct nlm_request *request_new(struct nlm *nlm, const struct nlm_target *target)
{
    struct nlm_request *request = xzalloc(sizeof(*request));

    request->nlm = nlm;
    request->call = (struct rpc_call){.send = send_copy, .done = receive, .hard = true};
    request->waiter.resume = resume;
    request->handle = target->handle;
    request->question.handle = &request->handle;
    list_append(&nlm->requests, &request->link);
    return request;
}

void nlm_request_release(struct nlm *nlm, struct nlm_holder *holder)
{
    join(request_new(nlm, holder->target), holder, &everything);
}

static bool prepare_to_lock(struct nlm *nlm)
{
    int error = nlm_owners_claim(&nlm->owners);

    if (error) {
        log_warning("cannot reserve numbers for the owners of locks: %s", strerror(-error));
        return false;
    }
    if (!nlm->journal) {
        char address[RPC_ADDRESS_TEXT_MAX];

        rpc_server_address(nlm->client, address);
        nlm->journal = journal_new(nlm->loop, nlm->config->host, address, nlm_requests_wake, nlm);
    }
    return true;
}

static void start_lock(struct nlm_request *request, struct nlm_holder *holder)
{
    const struct backend_op *op = request->op;

    if (request->file->lost) {
        finish(request, -EIO);
        return;
    }
    if (!holder)
        holder = nlm_holder_new(request->nlm, request->file, op);
    if (!holder || holder->ranges.count >= RANGES_MAX) {
        finish(request, -ENOLCK);
        return;
    }
    holder->file = request->file;
    join(request, holder, &op->lock);
}

void nlm_submit(struct nlm *nlm, struct nlm_file *file, struct backend_op *op)
{
    struct nlm_request *request = request_new(nlm, file->target);
    struct nlm_holder *holder = nlm_holder_find(file, &op->lock);

    request->op = op;
    request->file = file;
    request->closes = op->kind == OP_CLOSE;
    rpc_call_prepare(&request->call, op);
    credentials_ref(op->credentials);
    nlm_waiter_limit(nlm, &request->waiter);

    if (request->closes) {
        finish(request, 0);
    } else if (op->kind == OP_LOCK && op->lock.type == F_UNLCK) {
        if (holder &&
            (ranges_overlap(&holder->ranges, &op->lock) || !list_is_empty(&holder->requests)))
            join(request, holder, &op->lock);
        else
            finish(request, 0);
    } else if (!prepare_to_lock(nlm)) {
        finish(request, -ENOLCK);
    } else if (op->kind == OP_LOCK) {
        start_lock(request, holder);
    } else {
        request->question.procedure = NLM4_TEST;
        request->question.svid = nlm_svid(&nlm->owners, holder ? holder->index : OWNER_STRANGER);
        request->question.lock = op->lock;
        run(request);
    }
}

void nlm_requests_abandon(struct nlm *nlm)
{
    list_for_each (request, &nlm->requests, struct nlm_request, link) {
        answer(request, -ESHUTDOWN);
        request_free(request);
    }
}

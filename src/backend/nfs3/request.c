/* Drives a request through its steps, and holds the two that most operations may need. */
#include "nfs3/internal.h"

#include <errno.h>
#include <stdlib.h>

void nfs3_deliver(struct loop_task *task)
{
    struct nfs3 *nfs = container_of(task, struct nfs3, deliver);

    for (struct list *link; (link = list_pop(&nfs->answered));) {
        struct backend_op *op = container_of(link, struct backend_op, backend_link);
        op->done(op);
    }
}

void nfs3_answer(struct nfs3 *nfs, struct backend_op *op, int error)
{
    op->error = error;
    list_append(&nfs->answered, &op->backend_link);
    loop_defer(nfs->loop, &nfs->deliver);
}

static void request_free(struct nfs3_request *request)
{
    request->nfs->requests--;
    free(request->acls);
    free(request);
}

void nfs3_finish_later(struct nfs3_request *request, int error)
{
    nfs3_answer(request->nfs, request->op, error);
    request_free(request);
}

void nfs3_finish(struct nfs3_request *request, int error)
{
    struct backend_op *op = request->op;

    op->resent |= request->call.resent;
    request_free(request);
    op->error = error;
    resend_drop_doubtful_stamps(op);
    op->done(op);
}

void nfs3_step(struct nfs3_request *request, const struct nfs3_step *step)
{
    const struct nfs_config *config = request->nfs->config;

    /* Checks that are answered must not keep alive for ever a call that never is. */
    if (step->instead_of_resend && config->soft && request->attempts > config->retransmissions) {
        nfs3_finish(request, config->soft_error);
        return;
    }
    request->step = step;
    rpc_submit(request->nfs->client, &request->call);
}

void nfs3_send(struct nfs3_request *request, uint32_t procedure, const void *arguments)
{
    request->procedure = procedure;
    nfs3_put_arguments(rpc_begin(&request->call, procedure), procedure, arguments);
    rpc_send(&request->call);
}

static void locks_checked(struct nlm_waiter *waiter, int error)
{
    struct nfs3_request *request = container_of(waiter, struct nfs3_request, waiter);

    list_remove(&waiter->link);
    loop_stop_timer(request->nfs->loop, &waiter->patience);
    if (error)
        nfs3_finish(request, error);
    else
        rpc_submit(request->nfs->client, &request->call);
}

static bool relies_on_locks(const struct backend_op *op)
{
    return op->file && (op->kind == OP_READ || op->kind == OP_WRITE || op->kind == OP_FSYNC ||
                        (op->kind == OP_SETATTR && (op->set & SET_THROUGH_FILE)));
}

static void send_step(struct rpc_call *call)
{
    struct nfs3_request *request = container_of(call, struct nfs3_request, call);
    const struct backend_op *op = request->op;
    int error = relies_on_locks(op)
                    ? nlm_admit(request->nfs->locks, nfs3_file_of(op)->locks, &request->waiter)
                    : 0;

    if (error) {
        if (error != -EINPROGRESS)
            nfs3_finish(request, error);
        return;
    }
    if (call->resent && request->step->instead_of_resend) {
        request->step = request->step->instead_of_resend;
        request->attempts++;
    }
    request->op->resent |= call->resent;
    call->resent = false;
    request->step->send(request);
}

static void step_done(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct nfs3_request *request = container_of(call, struct nfs3_request, call);
    const struct nfs3_step *step = request->step;
    union nfs3_result reply;

    if (error == -EOPNOTSUPP) {
        memset(&reply, 0, sizeof(reply));
        reply.status = NFS3ERR_NOTSUPP;
    } else if (error || !nfs3_get_result(results, request->procedure, &reply)) {
        nfs3_finish(request, error ? error : -EIO);
        return;
    }

    uint32_t status = reply.status;
    if (status == NFS3ERR_JUKEBOX) {
        /* The name may change hands during the wait. */
        if (step->instead_of_resend)
            request->step = step->instead_of_resend;
        rpc_submit_later(request->nfs->client, call);
    } else {
        /* Later numbers belong to NFSv4. */
        step->reply(request, status > NFS3ERR_JUKEBOX ? -EIO : nfs_status_to_error(status), &reply);
    }
}

void nfs3_start(struct nfs3 *nfs, struct backend_op *op,
                void (*begin)(struct nfs3_request *request))
{
    struct nfs3_request *request = xzalloc(sizeof(*request));

    nfs->requests++;
    request->nfs = nfs;
    request->op = op;
    request->waiter.resume = locks_checked;
    request->call.send = send_step;
    request->call.done = step_done;
    rpc_call_prepare(&request->call, op);
    if (op->file && op->kind != OP_OPEN && op->kind != OP_CREATE)
        request->call.relevant_gids[request->call.relevant_gid_count++] = nfs3_file_of(op)->gid;
    begin(request);
}

nfs_fh3 nfs3_subject(const struct nfs3_request *request)
{
    const struct backend_op *op = request->op;

    if (op->handle.length > 0)
        return wire_handle(op->handle.bytes, op->handle.length);
    if (op->target.handle_length == 0 && op->file)
        return wire_handle(nfs3_file_of(op)->handle.bytes, nfs3_file_of(op)->handle.length);
    return wire_handle(op->target.handle, op->target.handle_length);
}

void send_getattr(struct nfs3_request *request)
{
    nfs3_send(request, NFS3_GETATTR, &(GETATTR3args){nfs3_subject(request)});
}

int take_getattr(int error, const GETATTR3res *result, struct backend_attr *attr)
{
    if (error)
        return error;
    return attr_from_wire(attr, &result->GETATTR3res_u.resok.obj_attributes) ? 0 : -EIO;
}

static void getattr_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    error = take_getattr(error, &reply->getattr, &request->op->attr);
    if (error)
        nfs3_finish(request, error);
    else
        nfs3_finish_with_attr(request);
}

void begin_getattr(struct nfs3_request *request)
{
    static const struct nfs3_step getattr = {.send = send_getattr, .reply = getattr_reply};

    nfs3_step(request, &getattr);
}

void nfs3_finish_with_attr(struct nfs3_request *request)
{
    struct backend_op *op = request->op;

    if (!op->attr.mode) {
        begin_getattr(request);
        return;
    }
    if (op->kind == OP_OPEN || op->kind == OP_CREATE)
        op->file = nfs3_file_new(request->nfs, op, nfs3_subject(request));
    nfs3_finish(request, 0);
}

void send_lookup(struct nfs3_request *request)
{
    const struct backend_op *op = request->op;

    nfs3_send(request, NFS3_LOOKUP, &(LOOKUP3args){wire_name(&op->target, op->name)});
}

int take_lookup(int error, const LOOKUP3res *result, struct backend_handle *handle,
                struct backend_attr *attr, struct backend_attr *dir_attr)
{
    const LOOKUP3resok *ok = &result->LOOKUP3res_u.resok;

    attr_from_post_op(dir_attr,
                      error ? &result->LOOKUP3res_u.resfail.dir_attributes : &ok->dir_attributes);
    if (error)
        return error;
    if (!handle_from_wire(handle, &ok->object))
        return -EIO;
    *attr = (struct backend_attr){0};
    attr_from_post_op(attr, &ok->obj_attributes);
    return 0;
}

static void lookup_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    struct backend_op *op = request->op;

    error = take_lookup(error, &reply->lookup, &op->handle, &op->attr, &op->dir_attr);
    if (error)
        nfs3_finish(request, error);
    else
        nfs3_finish_with_attr(request);
}

void begin_lookup(struct nfs3_request *request)
{
    static const struct nfs3_step lookup = {.send = send_lookup, .reply = lookup_reply};

    nfs3_step(request, &lookup);
}

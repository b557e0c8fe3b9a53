/* The life of an RPC: sent, run once or more, answered exactly once and never inside submit(). */
#include "server.h"

#include "briskfs/buffer.h"
#include "model.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

struct server server;

static const char *describe(const struct rpc *rpc)
{
    const struct backend_op *op = rpc->op;
    const char *detail = op->name ? op->name : "";

    if (op->kind == OP_RENAME)
        detail = text("%s to %ju/%s", op->name, (uintmax_t)rpc->other, op->other_name);
    else if (op->kind == OP_LIST)
        detail = text(" from %ju", (uintmax_t)op->page.cookie);
    return text("#%u %s %ju/%s uid %d", rpc->number, op_kind_name(op->kind), (uintmax_t)rpc->target,
                detail, (int)op->credentials->uid);
}

bool rpc_matches(const struct rpc *rpc, enum backend_op_kind kind, const char *name)
{
    const struct backend_op *op = rpc->op;

    return (kind == ANY_OP || kind == op->kind) &&
           (!name || (op->name && strcmp(name, op->name) == 0));
}

struct rpc *find_rpc(enum backend_op_kind kind, const char *name)
{
    list_for_each (rpc, &server.rpcs, struct rpc, link)
        if (rpc_matches(rpc, kind, name))
            return rpc;
    return NULL;
}

void rpc_run(struct rpc *rpc)
{
    struct backend_op *op = rpc->op;

    if (rpc->runs++ == 0)
        rpc->first_run = loop_now(test_loop);
    op->resent = rpc->runs > 1;
    store.serving = true;
    if (server.expired_uid && server.expired_uid == op->credentials->uid && !op->resent)
        rpc->refusal = -EKEYEXPIRED;
    /* A close frees the file whatever becomes of the call. */
    int error = rpc->refusal && op->kind != OP_CLOSE ? 0 : serve(rpc);
    op->error = rpc->refusal ? rpc->refusal : error;
    store.serving = false;
    model_rpc_ran(rpc);
    trace("    server runs %s: %d", describe(rpc), op->error);
}

void rpc_reply(struct rpc *rpc)
{
    struct backend_op *op = rpc->op;

    if (rpc->runs == 0)
        rpc_run(rpc);
    if (rpc->timeout) {
        op->error = rpc->timeout;
        op->resent = true;
        op->attr = op->dir_attr = op->other_dir_attr = (struct backend_attr){0};
        op->dir_before = op->other_dir_before = (struct backend_stamp){0};
        op->handle.length = 0;
    }
    if (rpc->is_spoilt && op->error != -ESHUTDOWN) {
        spoil_reply(op);
        trace("    the next reply is a lie");
    }
    trace("    reply %s: %d", describe(rpc), op->error);
    server.faults += rpc->refusal || rpc->timeout;
    server.slowest_reply = max_u64(server.slowest_reply, loop_now(test_loop) - rpc->first_run);
    server.in_flight--;
    loop_stop_timer(test_loop, &rpc->timer);
    list_remove(&rpc->link);
    model_rpc_answered(rpc);
    free(rpc);
    op->done(op);
}

static void schedule(struct rpc *rpc)
{
    if (!rpc->held_by || (rpc->held_by->action == HOLD_REPLY && rpc->runs == 0))
        loop_start_timer(test_loop, &rpc->timer, rpc->runs ? rpc->reply_delay : rpc->call_delay);
}

static void advance(struct loop_timer *timer)
{
    struct rpc *rpc = container_of(timer, struct rpc, timer);

    if (rpc->runs > rpc->losses) {
        rpc_reply(rpc);
        return;
    }
    rpc_run(rpc);
    schedule(rpc);
}

static void apply_rule(struct rule *rule, struct rpc *rpc)
{
    if (rule->times == 0 || !rpc_matches(rpc, rule->kind, rule->name) ||
        (rule->target && rule->target != rpc->target))
        return;
    if (rule->skip > 0) {
        rule->skip--;
        return;
    }
    rule->times--;
    if (rule->action == REFUSE)
        rpc->refusal = rule->error;
    else if (!rpc->held_by)
        rpc->held_by = rule;
}

static uint64_t id_of(const struct backend_object *object)
{
    uint64_t id = 0;

    if (object->handle_length == sizeof(id))
        memcpy(&id, object->handle, sizeof(id));
    return id;
}

static void submit(struct backend *backend, struct backend_op *op)
{
    struct rpc *rpc = xzalloc(sizeof(*rpc));

    (void)backend;
    require(op->credentials && op->done, "%s has no credentials or no callback",
            op_kind_name(op->kind));
    require(!op->error && !op->data && !op->attr.mode && !op->dir_attr.mode,
            "the results of %s are not zeroed", op_kind_name(op->kind));
    *rpc = (struct rpc){.op = op,
                        .number = ++server.sent[ANY_OP],
                        .target = id_of(&op->target),
                        .other = id_of(&op->other),
                        .timer.expired = advance,
                        .call_delay = ROUND_TRIP / 2,
                        .reply_delay = ROUND_TRIP / 2};
    trace("    send %s", describe(rpc));
    server.sent[op->kind]++;
    server.listings += op->kind == OP_LIST && op->page.cookie == 0;
    server.most_in_flight = max_u64(server.most_in_flight, ++server.in_flight);
    require(!op->file || serve_has_open(op->file), "%s of a file that is closed",
            op_kind_name(op->kind));
    require(op->kind != OP_COPY || serve_has_open(op->source_file), "a copy's source is closed");
    if (op->kind == OP_CLOSE)
        list_for_each (other, &server.rpcs, struct rpc, link)
            require((other->op->file != op->file && other->op->source_file != op->file) ||
                        (other->op->kind == OP_CLOSE && other->runs),
                    "a file is closed under %s", describe(other));
    model_rpc_sent(rpc);
    list_append(&server.rpcs, &rpc->link);
    for (unsigned i = 0; i < server.rule_count; i++)
        apply_rule(&server.rules[i], rpc);
    if (server.plan)
        server.plan(rpc);
    schedule(rpc);
}

static void report_status(struct backend *backend, struct backend_status *status)
{
    (void)backend;
    *status = (struct backend_status){
        .protocol = "scripted", .reachable = !server.unreachable, .calls = server.sent[ANY_OP]};
}

static bool knows(struct backend *backend, uid_t uid)
{
    (void)backend;
    return uid == 0 || uid != server.expired_uid;
}

static void destroy(struct backend *backend)
{
    (void)backend;
    for (struct rpc *rpc; (rpc = find_rpc(ANY_OP, NULL));) {
        rpc->refusal = -ESHUTDOWN;
        rpc_reply(rpc);
    }
    serve_free_files();
}

void server_start(const struct personality *personality)
{
    size_t transfer_size = personality->transfer_size ? personality->transfer_size : CONTENTS_MAX;

    store_start(&personality->store);
    server = (struct server){
        .personality = *personality,
        .backend = {.submit = submit,
                    .status = report_status,
                    .destroy = destroy,
                    .knows = personality->has_tickets ? knows : NULL,
                    .root.length = sizeof(store.root->id),
                    .root_attr = store.root->attr,
                    .needs_paths = personality->needs_paths,
                    .cheap_attrs = !personality->costly_attrs,
                    .keeps_unlinked = personality->keeps_unlinked,
                    .ignores_case = personality->store.ignores_case,
                    .can_peek = personality->can_peek,
                    .can_allocate = personality->has_ranges,
                    .can_seek = personality->has_ranges,
                    .can_copy = personality->has_ranges,
                    .xattrs = personality->xattrs,
                    .max_read = transfer_size,
                    .max_write = transfer_size},
    };
    memcpy(server.backend.root.bytes, &store.root->id, sizeof(store.root->id));
    list_init(&server.rpcs);
    list_init(&server.files);
}

/* Nothing is passed through. With this, core_file_descriptor() tells a successor by its -1. */
static int any_descriptor(struct backend *backend, struct backend_file *file)
{
    (void)backend;
    (void)file;
    return 0;
}

struct backend *server_backend(const struct core_config *config)
{
    struct buffer_config buffering = {.no_read_ahead = !config->prefetch};
    struct backend *backend = &server.backend;

    if (server.personality.buffered)
        backend = buffer_backend_new(test_loop, backend, &buffering);
    backend->file_descriptor = any_descriptor;
    return backend;
}

void server_restart(void)
{
    trace("the server restarts");
    server.write_verifier++;
    model_server_restarted();
}

void server_reset_counts(void)
{
    memset(server.sent, 0, sizeof(server.sent));
    server.listings = server.most_in_flight = 0;
}

static struct rule *add_rule(struct rule rule)
{
    require(server.rule_count < ARRAY_SIZE(server.rules), "the test has too many rules");
    rule.times = UINT_MAX;
    server.rules[server.rule_count] = rule;
    return &server.rules[server.rule_count++];
}

struct rule *hold_calls(enum backend_op_kind kind, const char *name)
{
    return add_rule((struct rule){.kind = kind, .name = name, .action = HOLD_CALL});
}

struct rule *hold_replies(enum backend_op_kind kind, const char *name)
{
    return add_rule((struct rule){.kind = kind, .name = name, .action = HOLD_REPLY});
}

struct rule *refuse_calls(enum backend_op_kind kind, const char *name, int error)
{
    return add_rule((struct rule){.kind = kind, .name = name, .action = REFUSE, .error = error});
}

void lift(struct rule *rule)
{
    rule->times = 0;
    list_for_each (rpc, &server.rpcs, struct rpc, link) {
        if (rpc->held_by != rule)
            continue;
        rpc->held_by = NULL;
        schedule(rpc);
    }
}

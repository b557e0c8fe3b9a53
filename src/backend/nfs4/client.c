/*
 * The client id and its lease. Setting the id up and recovering it are one procedure: identify
 * ourselves, reclaim if the server has lost our state, and let the waiting requests go. Only one
 * runs at a time; a call for another meanwhile makes it go round again.
 */
#include "internal.h"

#include <errno.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_LEASE (60 * SECOND)
#define LEASE_SECONDS_MAX 3600
#define RETRY_DELAY_MAX (10 * SECOND)
#define LEAVING_TIME (2 * SECOND)

static void identify(struct nfs4 *nfs);

bool client_has_sessions(const struct nfs4 *nfs)
{
    return nfs->client.minor_version > 0;
}

static void note_id(struct nfs4 *nfs, uint64_t id, bool is_new)
{
    struct nfs4_client *client = &nfs->client;

    if (!is_new && id == client->id && !client->id_is_void && client->generation > 0)
        return;
    if (nfs->mounted && !client->leaving)
        log_notice("%s has restarted, or has ended our lease; restoring open files and locks",
                   nfs->config->host);
    client->id = id;
    client->generation++;
    client->needs_reclaim = true;
    client->hooks.state_lost(nfs, !client->starting_over);
    client->id_is_void = client->starting_over = false;
}

static void put_client_owner(struct rpc_writer *writer, const struct nfs4_client *client)
{
    xdr_put_u64(writer, client->verifier);
    xdr_put_string(writer, client->name);
}

static bool build_exchange(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct rpc_writer *exchange = compound_add(compound, V4_EXCHANGE_ID);

    put_client_owner(exchange, &request->nfs->client);
    xdr_put_u32(exchange, EXCHGID4_FLAG_USE_NON_PNFS);
    xdr_put_u32(exchange, 0); /* no protection of state */
    xdr_put_u32(exchange, 0); /* no name of the implementation */
    return true;
}

static void read_exchange(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4 *nfs = request->nfs;
    const struct nfs4_result *result = reply_next(reply, V4_EXCHANGE_ID);

    if (!result) {
        request_end(request, reply_error(reply));
        return;
    }

    bool is_new = !(result->client.flags & EXCHGID4_FLAG_CONFIRMED_R);

    if (is_new) {
        nfs->sessions.sequence = result->client.sequence;
        nfs->sessions.sequence_in_doubt = false;
    } else {
        nfs->client.id_is_void = false;
    }
    sessions_retire(nfs, !is_new);
    note_id(nfs, result->client.id, is_new);
    sessions_start(request);
}

static bool build_reclaim_complete(struct nfs4_request *request, struct nfs4_compound *compound)
{
    (void)request;
    xdr_put_u32(compound_add(compound, V4_RECLAIM_COMPLETE), false); /* for every file system */
    return true;
}

static bool build_destroy(struct nfs4_request *request, struct nfs4_compound *compound)
{
    xdr_put_u64(compound_add(compound, V4_DESTROY_CLIENTID), request->nfs->client.id);
    return true;
}

static const struct nfs4_step exchange_step = {
    .build = build_exchange, .reply = read_exchange, .sessionless = true};
static const struct nfs4_step reclaim_complete_step = {.build = build_reclaim_complete,
                                                       .reply = request_end_regardless};
static const struct nfs4_step destroy_step = {
    .build = build_destroy, .reply = request_end_regardless, .sessionless = true};

static bool build_confirm(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct rpc_writer *confirm = compound_add(compound, V4_SETCLIENTID_CONFIRM);

    xdr_put_u64(confirm, request->client.id);
    xdr_put_fixed(confirm, &request->client.confirmation, sizeof(request->client.confirmation));
    return true;
}

static void read_confirm(struct nfs4_request *request, struct nfs4_reply *reply)
{
    if (reply->status == NFS4_OK)
        note_id(request->nfs, request->client.id, false);
    request_end_with_status(request, reply);
}

static bool build_set_id(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct rpc_writer *set = compound_add(compound, V4_SETCLIENTID);

    put_client_owner(set, &request->nfs->client);
    /* No program, address or port: a server that cannot call back hands out no delegations. */
    xdr_put_u32(set, 0);
    xdr_put_string(set, "tcp");
    xdr_put_string(set, "0.0.0.0.0.0");
    xdr_put_u32(set, 0);
    return true;
}

static void read_set_id(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step confirm_step = {.build = build_confirm, .reply = read_confirm};
    const struct nfs4_result *result = reply_next(reply, V4_SETCLIENTID);

    if (!result) {
        request_end(request, reply_error(reply));
        return;
    }
    request->client.id = result->client.id;
    request->client.confirmation = result->client.verifier;
    request_run(request, &confirm_step);
}

static void run_for_recovery(struct nfs4 *nfs, const struct nfs4_step *step,
                             void (*ended)(struct nfs4_request *request, int error))
{
    struct nfs4_request *request = request_new(nfs, NULL);

    request->recovery = true;
    request->ended = ended;
    request_run(request, step);
}

static void retry_identifying(struct loop_timer *timer)
{
    identify(container_of(timer, struct nfs4, client.retry));
}

/* True if the procedure has failed or been interrupted, and is dealt with. */
static bool go_round_again(struct nfs4 *nfs, int error)
{
    struct nfs4_client *client = &nfs->client;

    if (!error && !client->interrupted)
        return false;
    if (!nfs->mounted && (error || client->failures > 3)) {
        client->error = error ? error : -EIO;
        request_wake_all(&client->waiting);
        return true;
    }
    if (error && client->failures == 3)
        log_error("%s does not accept this client (%s); still trying", nfs->config->host,
                  strerror(-error));
    /* Only a new id gets past a disagreement about the old one. */
    if (error && client->failures >= 3 && client->failures % 3 == 0)
        client_start_over(nfs);
    loop_start_timer(nfs->loop, &client->retry,
                     min_u64(RETRY_DELAY_MAX, (10 * MILLISECOND) << min_u64(client->failures, 16)));
    client->failures++;
    return true;
}

static bool build_lease_query(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_put_handle(compound, &request->nfs->backend.root);
    compound_getattr(compound, ATTRIBUTE(LEASE_TIME));
    return true;
}

static void read_lease_query(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4_attributes export;

    if (reply_attributes(reply, &export) && export.lease_seconds > 0)
        client_set_lease(request->nfs, export.lease_seconds);
    request_end(request, 0);
}

static void become_ready(struct nfs4 *nfs)
{
    static const struct nfs4_step lease_step = {.build = build_lease_query,
                                                .reply = read_lease_query};
    struct nfs4_client *client = &nfs->client;

    /* A server may come back with a shorter lease. */
    if (client->needs_reclaim && nfs->mounted && !client->leaving)
        request_run(request_new(nfs, NULL), &lease_step);
    client->ready = true;
    client->needs_reclaim = false;
    client->failures = 0;
    request_wake_all(&client->waiting);
}

static void reclaim_completed(struct nfs4_request *request, int error)
{
    if (!go_round_again(request->nfs, error))
        become_ready(request->nfs);
}

void client_reclaimed(struct nfs4 *nfs)
{
    if (go_round_again(nfs, 0))
        return;
    if (client_has_sessions(nfs))
        run_for_recovery(nfs, &reclaim_complete_step, reclaim_completed);
    else
        become_ready(nfs);
}

void client_test_state(struct nfs4 *nfs)
{
    nfs->client.ready = nfs->client.interrupted = false;
    nfs->client.hooks.test_state(nfs);
}

void client_state_tested(struct nfs4 *nfs)
{
    nfs->client.state_tests++;
    if (!go_round_again(nfs, 0))
        become_ready(nfs);
}

static void identified(struct nfs4_request *request, int error)
{
    struct nfs4 *nfs = request->nfs;

    if (go_round_again(nfs, error))
        return;
    if (nfs->client.needs_reclaim)
        nfs->client.hooks.reclaim(nfs);
    else
        become_ready(nfs);
}

static void identify(struct nfs4 *nfs)
{
    static const struct nfs4_step set_id_step = {.build = build_set_id, .reply = read_set_id};

    nfs->client.ready = nfs->client.interrupted = false;
    run_for_recovery(nfs, client_has_sessions(nfs) ? &exchange_step : &set_id_step, identified);
}

void client_recover(struct nfs4 *nfs)
{
    if (nfs->client.ready)
        identify(nfs);
    else
        nfs->client.interrupted = true;
}

void client_start_over(struct nfs4 *nfs)
{
    nfs->client.verifier++;
    nfs->client.starting_over = true;
    client_recover(nfs);
}

static bool build_renewal(struct nfs4_request *request, struct nfs4_compound *compound)
{
    /* Every SEQUENCE renews the lease. */
    if (!client_has_sessions(request->nfs))
        xdr_put_u64(compound_add(compound, V4_RENEW), request->nfs->client.id);
    return true;
}

static void renewal_ended(struct nfs4_request *request, int error)
{
    (void)error;
    request->nfs->client.renewing = false;
}

static void renew(struct nfs4 *nfs)
{
    static const struct nfs4_step step = {.build = build_renewal, .reply = request_end_regardless};

    if (nfs->client.renewing || nfs->client.leaving || !nfs->mounted)
        return;

    struct nfs4_request *request = request_new(nfs, NULL);

    nfs->client.renewing = true;
    request->ended = renewal_ended;
    request_run(request, &step);
}

static void renewal_due(struct loop_timer *timer)
{
    struct nfs4 *nfs = container_of(timer, struct nfs4, client.renewal);

    loop_start_timer(nfs->loop, timer, nfs->client.lease / 3);
    renew(nfs);
}

/* If the server has restarted, its grace period is running out. */
static void connected(void *owner, bool after_loss)
{
    struct nfs4 *nfs = owner;

    if (after_loss && nfs->states.count > 0)
        renew(nfs);
}

void client_set_lease(struct nfs4 *nfs, uint32_t seconds)
{
    struct nfs4_client *client = &nfs->client;

    client->lease = seconds ? min_u64(seconds, LEASE_SECONDS_MAX) * SECOND : DEFAULT_LEASE;
    loop_start_timer(nfs->loop, &client->renewal, client->lease / 3);
}

void client_init(struct nfs4 *nfs, const struct nfs4_client_hooks *hooks)
{
    struct nfs4_client *client = &nfs->client;

    randombytes_buf(&client->verifier, sizeof(client->verifier));
    /* Two mounts under one name would take each other's state for that of an earlier boot. */
    client->name =
        xasprintf("briskfs %s %d %016" PRIx64, rpc_machine_name(), getpid(), client->verifier);
    client->hooks = *hooks;
    client->renewal.expired = renewal_due;
    client->retry.expired = retry_identifying;
    list_init(&client->waiting);
    rpc_client_set_hooks(nfs->rpc, &(struct rpc_hooks){.connected = connected, .owner = nfs});
}

void client_start(struct nfs4 *nfs, unsigned minor_version)
{
    nfs->client.minor_version = minor_version;
    nfs->client.error = 0;
    nfs->client.failures = 0;
    identify(nfs);
}

static bool settle(struct nfs4 *nfs, uint64_t deadline)
{
    while (!list_is_empty(&nfs->requests)) {
        uint64_t now = loop_now(nfs->loop);

        if (now >= deadline)
            return false;
        loop_run_once(nfs->loop, deadline - now);
    }
    return true;
}

void client_leave(struct nfs4 *nfs)
{
    uint64_t deadline = loop_now(nfs->loop) + LEAVING_TIME;
    struct backend_status status;

    nfs->client.leaving = true;
    rpc_client_status(nfs->rpc, &status);
    if (!nfs->client.ready || !status.reachable)
        return;
    /* Running the loop would complete operations whose owner expects to hear only of the end. */
    list_for_each (request, &nfs->requests, struct nfs4_request, link) {
        if (request->op)
            return;
    }
    if (!settle(nfs, deadline))
        return;
    if (nfs->states.count > 0) {
        client_start_over(nfs);
        if (!settle(nfs, deadline))
            return;
    }
    if (client_has_sessions(nfs)) {
        sessions_retire(nfs, true);
        if (!settle(nfs, deadline))
            return;
        run_for_recovery(nfs, &destroy_step, NULL);
        settle(nfs, deadline);
    }
}

void client_free(struct nfs4 *nfs)
{
    loop_stop_timer(nfs->loop, &nfs->client.renewal);
    loop_stop_timer(nfs->loop, &nfs->client.retry);
    free(nfs->client.name);
}

/*
 * The client id and its lease. Setting the id up and recovering it are one procedure: identify
 * ourselves, reclaim if the server has lost our state, and let the waiting requests go. Only one
 * runs at a time; a call for another meanwhile makes it go round again.
 */
#include "internal.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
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

static void note_id(struct nfs4 *nfs, clientid4 id, bool is_new)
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

#ifdef LIBNFS_HAS_SESSIONS

static bool build_exchange(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct nfs4_client *client = &request->nfs->client;
    EXCHANGE_ID4args *exchange = compound_add(compound, V4_EXCHANGE_ID, opexchangeid);

    memcpy(exchange->eia_clientowner.co_verifier, &client->verifier, sizeof(verifier4));
    exchange->eia_clientowner.co_ownerid.co_ownerid_val = client->name;
    exchange->eia_clientowner.co_ownerid.co_ownerid_len = strlen(client->name);
    exchange->eia_flags = EXCHGID4_FLAG_USE_NON_PNFS;
    return true;
}

static void read_exchange(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4 *nfs = request->nfs;
    const nfs_resop4 *result = reply_next(reply, V4_EXCHANGE_ID);

    if (!result) {
        request_end(request, reply_error(reply));
        return;
    }

    const EXCHANGE_ID4resok *ok = &result->nfs_resop4_u.opexchangeid.EXCHANGE_ID4res_u.eir_resok4;
    bool is_new = !(ok->eir_flags & EXCHGID4_FLAG_CONFIRMED_R);

    if (is_new)
        nfs->sessions.sequence = ok->eir_sequenceid;
    else
        nfs->client.id_is_void = false;
    sessions_retire(nfs, !is_new);
    note_id(nfs, ok->eir_clientid, is_new);
    sessions_start(request);
}

static bool build_reclaim_complete(struct nfs4_request *request, struct nfs4_compound *compound)
{
    (void)request;
    compound_add_op(compound, V4_RECLAIM_COMPLETE);
    return true;
}

static bool build_destroy(struct nfs4_request *request, struct nfs4_compound *compound)
{
    compound_add(compound, V4_DESTROY_CLIENTID, opdestroyclientid)->dca_clientid =
        request->nfs->client.id;
    return true;
}

static const struct nfs4_step exchange_step = {
    .build = build_exchange, .reply = read_exchange, .sessionless = true};
static const struct nfs4_step reclaim_complete_step = {.build = build_reclaim_complete,
                                                       .reply = request_end_regardless};
static const struct nfs4_step destroy_step = {
    .build = build_destroy, .reply = request_end_regardless, .sessionless = true};

#endif

bool client_claim_by_handle(const struct nfs4 *nfs, open_claim4 *claim)
{
#ifdef LIBNFS_HAS_SESSIONS
    claim->claim = CLAIM_FH;
#else
    (void)claim;
#endif
    return client_has_sessions(nfs);
}

void client_release_lock_owner(const struct nfs4 *nfs, struct nfs4_compound *compound,
                               const lock_owner4 *owner, const stateid4 *stateid)
{
#ifdef LIBNFS_HAS_SESSIONS
    if (client_has_sessions(nfs)) {
        compound_add(compound, V4_FREE_STATEID, opfreestateid)->fsa_stateid = *stateid;
        return;
    }
#endif
    (void)nfs, (void)stateid;
    compound_add(compound, V4_RELEASE_LOCKOWNER, oprelease_lockowner)->lock_owner = *owner;
}

static bool build_confirm(struct nfs4_request *request, struct nfs4_compound *compound)
{
    SETCLIENTID_CONFIRM4args *confirm =
        compound_add(compound, V4_SETCLIENTID_CONFIRM, opsetclientid_confirm);

    confirm->clientid = request->client.id;
    memcpy(confirm->setclientid_confirm, request->client.confirmation, sizeof(verifier4));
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
    struct nfs4_client *client = &request->nfs->client;
    SETCLIENTID4args *set = compound_add(compound, V4_SETCLIENTID, opsetclientid);

    memcpy(set->client.verifier, &client->verifier, sizeof(verifier4));
    set->client.id.id_val = client->name;
    set->client.id.id_len = strlen(client->name);
    /* No address and no port: a server that cannot call back hands out no delegations. */
    set->callback.cb_location = (clientaddr4){"tcp", "0.0.0.0.0.0"};
    return true;
}

static void read_set_id(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step confirm_step = {.build = build_confirm, .reply = read_confirm};
    const nfs_resop4 *result = reply_next(reply, V4_SETCLIENTID);

    if (!result) {
        request_end(request, reply_error(reply));
        return;
    }

    const SETCLIENTID4resok *ok = &result->nfs_resop4_u.opsetclientid.SETCLIENTID4res_u.resok4;

    request->client.id = ok->clientid;
    memcpy(request->client.confirmation, ok->setclientid_confirm, sizeof(verifier4));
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

#ifdef LIBNFS_HAS_SESSIONS
static void reclaim_completed(struct nfs4_request *request, int error)
{
    if (!go_round_again(request->nfs, error))
        become_ready(request->nfs);
}
#endif

void client_reclaimed(struct nfs4 *nfs)
{
    if (go_round_again(nfs, 0))
        return;
#ifdef LIBNFS_HAS_SESSIONS
    if (client_has_sessions(nfs)) {
        run_for_recovery(nfs, &reclaim_complete_step, reclaim_completed);
        return;
    }
#endif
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
    const struct nfs4_step *step = &set_id_step;

#ifdef LIBNFS_HAS_SESSIONS
    if (client_has_sessions(nfs))
        step = &exchange_step;
#endif
    nfs->client.ready = nfs->client.interrupted = false;
    run_for_recovery(nfs, step, identified);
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
        compound_add(compound, V4_RENEW, oprenew)->clientid = request->nfs->client.id;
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
static void reconnected(void *owner)
{
    struct nfs4 *nfs = owner;

    if (nfs->states.count > 0)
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
    char host[256] = "";

    if (getrandom(&client->verifier, sizeof(client->verifier), GRND_NONBLOCK) < 0)
        client->verifier = (uint64_t)loop_wall_clock(nfs->loop);
    gethostname(host, sizeof(host) - 1);
    /* Two mounts under one name would take each other's state for that of an earlier boot. */
    client->name = xasprintf("briskfs %s %d %016" PRIx64, host, getpid(), client->verifier);
    client->hooks = *hooks;
    client->renewal.expired = renewal_due;
    client->retry.expired = retry_identifying;
    list_init(&client->waiting);
    rpc_client_set_hooks(nfs->rpc, &(struct rpc_hooks){reconnected, nfs});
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
#ifdef LIBNFS_HAS_SESSIONS
    if (client_has_sessions(nfs)) {
        sessions_retire(nfs, true);
        if (!settle(nfs, deadline))
            return;
        run_for_recovery(nfs, &destroy_step, NULL);
        settle(nfs, deadline);
    }
#endif
}

void client_free(struct nfs4 *nfs)
{
    loop_stop_timer(nfs->loop, &nfs->client.renewal);
    loop_stop_timer(nfs->loop, &nfs->client.retry);
    free(nfs->client.name);
}

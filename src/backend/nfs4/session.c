/*
 * The sessions of 4.1. Servers give a session a few dozen slots, and a bulk delete has hundreds of
 * calls in flight, so more sessions are made as slots run short. A re-sent call keeps its slot,
 * which lets the server answer from its cache. A slot whose call is given up unanswered is in an
 * unknown state, and its session is retired.
 */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

void sessions_init(struct nfs4 *nfs)
{
    list_init(&nfs->sessions.all);
    list_init(&nfs->sessions.urgent);
    list_init(&nfs->sessions.bulk);
    nfs->sessions.max_request = nfs->sessions.max_response = SIZE_MAX;
}

#ifdef LIBNFS_HAS_SESSIONS

#define SESSIONS_MAX 48
#define SLOTS_WANTED 256   /* in one session */
#define SLOTS_ENOUGH 1280  /* in all */
#define SLOTS_FOR_URGENT 8 /* bulk work leaves this many free, or a quarter if that is less */
#define CACHED_REPLY_MAX 2048
#define MESSAGE_MAX (RPC_PAYLOAD_MAX + 4096)
#define PAUSE_AFTER_REFUSAL (30 * SECOND)

#define STATE_REVOKED                                                                              \
    (SEQ4_STATUS_EXPIRED_ALL_STATE_REVOKED | SEQ4_STATUS_EXPIRED_SOME_STATE_REVOKED |              \
     SEQ4_STATUS_ADMIN_STATE_REVOKED)

struct nfs4_slot {
    struct nfs4_session *session;
    uint32_t sequence; /* of its last call that the server is known to have seen */
    bool busy;
};

struct nfs4_session {
    struct list link;
    sessionid4 id;
    bool retired, tell_server;
    unsigned busy;
    unsigned usable; /* the server may want fewer used than it gave */
    unsigned slot_count;
    struct nfs4_slot slots[];
};

struct nfs4_slot_counts {
    unsigned usable, free;
};

static void grow_if_short(struct nfs4 *nfs);

static struct nfs4_slot_counts count_slots(const struct nfs4_sessions *sessions)
{
    struct nfs4_slot_counts counts = {0};

    list_for_each (session, &sessions->all, struct nfs4_session, link) {
        if (session->retired)
            continue;
        counts.usable += session->usable;
        if (session->busy < session->usable)
            counts.free += session->usable - session->busy;
    }
    return counts;
}

static bool is_bulk(const struct nfs4_request *request)
{
    return request->call.lane != LANE_METADATA && request->call.lane != LANE_LISTING;
}

static bool take_slot(struct nfs4_request *request)
{
    struct nfs4_sessions *sessions = &request->nfs->sessions;
    struct nfs4_slot_counts counts = count_slots(sessions);

    if (is_bulk(request) && counts.free <= min_u64(SLOTS_FOR_URGENT, counts.usable / 4))
        return false;
    list_for_each (session, &sessions->all, struct nfs4_session, link) {
        if (session->retired || session->busy >= session->usable)
            continue;

        struct nfs4_slot *slot = session->slots;

        while (slot->busy)
            slot++;
        slot->busy = true;
        session->busy++;
        request->slot = slot;
        request->slot_in_doubt = false;
        return true;
    }
    return false;
}

static void serve_queue(struct list *queue)
{
    list_for_each (request, queue, struct nfs4_request, queue) {
        if (!take_slot(request))
            break;
        request_wake(request);
    }
}

static void serve_queues(struct nfs4 *nfs)
{
    serve_queue(&nfs->sessions.urgent);
    serve_queue(&nfs->sessions.bulk);
}

static bool build_destroy(struct nfs4_request *request, struct nfs4_compound *compound)
{
    memcpy(compound_add(compound, V4_DESTROY_SESSION, opdestroysession)->dsa_sessionid,
           request->session_id, sizeof(sessionid4));
    return true;
}

static void free_if_done(struct nfs4 *nfs, struct nfs4_session *session)
{
    static const struct nfs4_step destroy = {
        .build = build_destroy, .reply = request_end_regardless, .sessionless = true};

    if (!session->retired || session->busy > 0)
        return;
    if (session->tell_server) {
        struct nfs4_request *request = request_new(nfs, NULL);

        memcpy(request->session_id, session->id, sizeof(sessionid4));
        request->recovery = true;
        request_run(request, &destroy);
    }
    list_remove(&session->link);
    nfs->sessions.count--;
    free(session);
}

void session_release_slot(struct nfs4_request *request)
{
    struct nfs4 *nfs = request->nfs;
    struct nfs4_slot *slot = request->slot;

    if (!slot)
        return;

    struct nfs4_session *session = slot->session;

    request->slot = NULL;
    slot->busy = false;
    session->busy--;
    if (request->slot_in_doubt)
        session->retired = true;
    if (session->retired) {
        free_if_done(nfs, session);
        /* They look again, in case that was the last session. */
        request_wake_all(&nfs->sessions.urgent);
        request_wake_all(&nfs->sessions.bulk);
    }
    serve_queues(nfs);
}

void sessions_retire(struct nfs4 *nfs, bool tell_server)
{
    list_for_each (session, &nfs->sessions.all, struct nfs4_session, link) {
        session->retired = true;
        session->tell_server = tell_server;
        free_if_done(nfs, session);
    }
    nfs->sessions.refused_until = 0;
    request_wake_all(&nfs->sessions.urgent);
    request_wake_all(&nfs->sessions.bulk);
}

bool session_begin(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct nfs4 *nfs = request->nfs;

    if (!client_has_sessions(nfs) || request->step->sessionless)
        return true;
    /* Only the slot that a lost copy used can tell what became of it. */
    if (request->slot && request->slot->session->retired && !request->slot_in_doubt)
        session_release_slot(request);
    if (!request->slot) {
        if (count_slots(&nfs->sessions).usable == 0) {
            request_retry_after_recovery(request, true);
            return false;
        }

        bool taken = take_slot(request);

        grow_if_short(nfs);
        if (!taken) {
            request_wait(request, is_bulk(request) ? &nfs->sessions.bulk : &nfs->sessions.urgent,
                         request_submit);
            return false;
        }
    }

    const struct nfs4_slot *slot = request->slot;
    SEQUENCE4args *sequence = compound_add(compound, V4_SEQUENCE, opsequence);

    memcpy(sequence->sa_sessionid, slot->session->id, sizeof(sessionid4));
    sequence->sa_sequenceid = slot->sequence + 1;
    sequence->sa_slotid = slot - slot->session->slots;
    sequence->sa_highest_slotid = slot->session->slot_count - 1;
    sequence->sa_cachethis = request->step->exactly_once;
    return true;
}

static void take_sequence_result(struct nfs4_request *request, const SEQUENCE4resok *result)
{
    struct nfs4 *nfs = request->nfs;
    struct nfs4_session *session = request->slot->session;

    session->usable = min_u64(session->slot_count, result->sr_target_highest_slotid + UINT64_C(1));
    if (session->retired || !nfs->client.ready)
        return;
    if (result->sr_status_flags & (STATE_REVOKED | SEQ4_STATUS_RESTART_RECLAIM_NEEDED))
        client_start_over(nfs);
}

bool session_end(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4_slot *slot = request->slot;

    if (!slot)
        return true;

    const nfs_resop4 *result = reply_next(reply, V4_SEQUENCE);
    bool ran_unseen =
        reply->status == V4ERR_RETRY_UNCACHED_REP || reply->status == V4ERR_SEQ_FALSE_RETRY;

    if (result || ran_unseen) {
        if (result)
            take_sequence_result(request,
                                 &result->nfs_resop4_u.opsequence.SEQUENCE4res_u.sr_resok4);
        slot->sequence++;
        request->slot_in_doubt = false;
        session_release_slot(request);
        if (!ran_unseen)
            return true;
        request->resent = true;
        request_run_later(request);
        return false;
    }
    switch (reply->status) {
    case NFS4ERR_DELAY: /* an earlier copy is still running */
        request_run_later(request);
        return false;
    case V4ERR_BADSESSION:
    case V4ERR_DEADSESSION:
    case NFS4ERR_STALE_CLIENTID:
    case NFS4ERR_EXPIRED:
    case V4ERR_BADSLOT:
    case V4ERR_BAD_HIGH_SLOT:
    case V4ERR_SEQ_MISORDERED:
    case V4ERR_CONN_NOT_BOUND_TO_SESSION: {
        bool is_news = !slot->session->retired;

        session_release_slot(request);
        request_retry_after_recovery(request, is_news);
        return false;
    }
    default:
        request_end(request, reply_error(reply));
        return false;
    }
}

static bool build_create(struct nfs4_request *request, struct nfs4_compound *compound)
{
    static callback_sec_parms4 no_security = {.cb_secflavor = AUTH_NONE};
    CREATE_SESSION4args *create = compound_add(compound, V4_CREATE_SESSION, opcreatesession);

    create->csa_clientid = request->nfs->client.id;
    create->csa_sequence = request->nfs->sessions.sequence;
    create->csa_fore_chan_attrs = (channel_attrs4){
        .ca_maxrequestsize = MESSAGE_MAX,
        .ca_maxresponsesize = MESSAGE_MAX,
        .ca_maxresponsesize_cached = CACHED_REPLY_MAX,
        .ca_maxoperations = COMPOUND_OPS_MAX,
        .ca_maxrequests = SLOTS_WANTED,
    };
    /* Never connected, so that the server hands out no delegations. */
    create->csa_back_chan_attrs = (channel_attrs4){
        .ca_maxrequestsize = 4096,
        .ca_maxresponsesize = 4096,
        .ca_maxoperations = 2,
        .ca_maxrequests = 1,
    };
    create->csa_cb_program = NFS4_CALLBACK;
    create->csa_sec_parms.csa_sec_parms_len = 1;
    create->csa_sec_parms.csa_sec_parms_val = &no_security;
    request->client.id = create->csa_clientid;
    request->client.sequence = create->csa_sequence;
    return true;
}

static void add_session(struct nfs4_sessions *sessions, const CREATE_SESSION4resok *result)
{
    const channel_attrs4 *channel = &result->csr_fore_chan_attrs;
    unsigned count = max_u64(1, min_u64(channel->ca_maxrequests, SLOTS_WANTED));
    struct nfs4_session *session = xzalloc(sizeof(*session) + count * sizeof(struct nfs4_slot));

    memcpy(session->id, result->csr_sessionid, sizeof(sessionid4));
    session->tell_server = true;
    session->usable = session->slot_count = count;
    for (unsigned i = 0; i < count; i++)
        session->slots[i].session = session;
    list_append(&sessions->all, &session->link);
    sessions->count++;
    sessions->sequence++;
    sessions->max_request = min_u64(sessions->max_request, channel->ca_maxrequestsize);
    sessions->max_response = min_u64(sessions->max_response, channel->ca_maxresponsesize);
}

static void read_create(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4 *nfs = request->nfs;
    const nfs_resop4 *result = reply_next(reply, V4_CREATE_SESSION);

    /* Two requests with one sequence number are told of the same session. */
    if (request->client.id != nfs->client.id ||
        request->client.sequence != nfs->sessions.sequence) {
        request_end(request, -EAGAIN);
    } else if (result) {
        add_session(&nfs->sessions,
                    &result->nfs_resop4_u.opcreatesession.CREATE_SESSION4res_u.csr_resok4);
        request_end(request, 0);
    } else {
        request_end(request, reply_error(reply));
    }
}

static const struct nfs4_step create_step = {
    .build = build_create, .reply = read_create, .sessionless = true};

void sessions_start(struct nfs4_request *request)
{
    request_run(request, &create_step);
}

static void growth_ended(struct nfs4_request *request, int error)
{
    struct nfs4 *nfs = request->nfs;

    nfs->sessions.growing = false;
    if (error)
        nfs->sessions.refused_until = loop_now(nfs->loop) + PAUSE_AFTER_REFUSAL;
    serve_queues(nfs);
    grow_if_short(nfs);
}

static void grow_if_short(struct nfs4 *nfs)
{
    struct nfs4_sessions *sessions = &nfs->sessions;
    struct nfs4_slot_counts counts = count_slots(sessions);

    if (!nfs->client.ready || sessions->growing || counts.free > counts.usable / 3 ||
        counts.usable == 0 || counts.usable >= SLOTS_ENOUGH || sessions->count >= SESSIONS_MAX ||
        loop_now(nfs->loop) < sessions->refused_until)
        return;

    struct nfs4_request *request = request_new(nfs, NULL);

    sessions->growing = true;
    request->ended = growth_ended;
    request_run(request, &create_step);
}

void sessions_free(struct nfs4 *nfs)
{
    for (struct list *link; (link = list_pop(&nfs->sessions.all));)
        free(container_of(link, struct nfs4_session, link));
}

#else

bool session_begin(struct nfs4_request *request, struct nfs4_compound *compound)
{
    (void)request, (void)compound;
    return true;
}

bool session_end(struct nfs4_request *request, struct nfs4_reply *reply)
{
    (void)request, (void)reply;
    return true;
}

void session_release_slot(struct nfs4_request *request)
{
    (void)request;
}

void sessions_free(struct nfs4 *nfs)
{
    (void)nfs;
}

#endif

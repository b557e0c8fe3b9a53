/*
 * The sessions of 4.1 and 4.2. Servers give a session a few dozen slots, and a bulk delete has
 * hundreds of calls in flight, so more sessions are made as slots run short. A re-sent call keeps
 * its slot, which lets the server answer from its cache. A slot whose call is given up unanswered
 * is in an unknown state, and its session is retired.
 *
 * Every slot costs the server memory. So sessions that lie idle are given back, and none is added
 * while the server asks for fewer slots to be used.
 */
#include "internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define SESSIONS_MAX 48
#define SLOTS_WANTED 256   /* in one session */
#define SLOTS_ENOUGH 1280  /* in all */
#define SLOTS_FOR_URGENT 8 /* bulk work leaves this many free, or a quarter if that is less */
#define CACHED_REPLY_MAX 2048
#define PAUSE_AFTER_REFUSAL (30 * SECOND)
#define REVIEW_INTERVAL (5 * SECOND)

#define ALL_STATE_GONE (SEQ4_STATUS_EXPIRED_ALL_STATE_REVOKED | SEQ4_STATUS_RESTART_RECLAIM_NEEDED)
#define SOME_STATE_GONE (SEQ4_STATUS_EXPIRED_SOME_STATE_REVOKED | SEQ4_STATUS_ADMIN_STATE_REVOKED)

struct nfs4_slot {
    struct nfs4_session *session;
    uint32_t sequence; /* of its last call that the server is known to have seen */
    bool busy;
};

struct nfs4_session {
    struct list link;
    char id[NFS4_SESSION_ID_SIZE];
    bool retired, tell_server;
    bool used; /* since the last review */
    unsigned busy;
    unsigned slot_count; /* as it was created */
    unsigned kept;       /* the server has taken the rest back, with their sequence numbers */
    unsigned usable;     /* of those, how many it wants used */
    bool is_throttled;   /* it wants fewer used than it gave, and offers none back */
    struct nfs4_slot slots[];
};

struct nfs4_slot_counts {
    unsigned usable, free;
    bool is_throttled;
};

static void grow_if_short(struct nfs4 *nfs);

static struct nfs4_slot_counts count_slots(const struct nfs4_sessions *sessions)
{
    struct nfs4_slot_counts counts = {0};

    list_for_each (session, &sessions->all, struct nfs4_session, link) {
        if (session->retired)
            continue;
        counts.usable += session->usable;
        counts.is_throttled |= session->is_throttled;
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
        session->used = true;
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
    xdr_put_fixed(compound_add(compound, V4_DESTROY_SESSION), request->session_id,
                  NFS4_SESSION_ID_SIZE);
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

        memcpy(request->session_id, session->id, sizeof(session->id));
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

/* The server takes slots back only once a call has promised to use none of them. */
static unsigned highest_slot(const struct nfs4_session *session)
{
    unsigned count = session->slot_count;

    while (count > session->usable && !session->slots[count - 1].busy)
        count--;
    return count - 1;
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
    struct rpc_writer *sequence = compound_add(compound, V4_SEQUENCE);

    xdr_put_fixed(sequence, slot->session->id, NFS4_SESSION_ID_SIZE);
    xdr_put_u32(sequence, slot->sequence + 1);
    xdr_put_u32(sequence, slot - slot->session->slots);
    xdr_put_u32(sequence, highest_slot(slot->session));
    xdr_put_u32(sequence, request->step->exactly_once);
    return true;
}

static void take_sequence_result(struct nfs4_request *request, const struct nfs4_result *result)
{
    struct nfs4 *nfs = request->nfs;
    struct nfs4_session *session = request->slot->session;
    uint64_t target = result->sequence.target_highest_slot + UINT64_C(1);

    session->kept = min_u64(session->kept, result->sequence.highest_slot + UINT64_C(1));
    session->usable = min_u64(session->kept, target);
    session->is_throttled = target < session->slot_count && target <= session->kept;
    if (session->retired || !nfs->client.ready)
        return;
    if (result->sequence.flags & ALL_STATE_GONE)
        client_start_over(nfs);
    /* A call from before the last test only repeats what led to it. */
    else if ((result->sequence.flags & SOME_STATE_GONE) &&
             request->state_tests == nfs->client.state_tests &&
             loop_now(nfs->loop) >= nfs->revocation.old_news_until)
        client_test_state(nfs);
}

bool session_end(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4_slot *slot = request->slot;

    if (!slot)
        return true;

    const struct nfs4_result *result = reply_next(reply, V4_SEQUENCE);
    bool ran_unseen =
        reply->status == NFS4ERR_RETRY_UNCACHED_REP || reply->status == NFS4ERR_SEQ_FALSE_RETRY;

    if (result || ran_unseen) {
        if (result)
            take_sequence_result(request, result);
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
    case NFS4ERR_BADSESSION:
    case NFS4ERR_DEADSESSION:
    case NFS4ERR_STALE_CLIENTID:
    case NFS4ERR_EXPIRED:
    case NFS4ERR_BADSLOT:
    case NFS4ERR_BAD_HIGH_SLOT:
    case NFS4ERR_SEQ_MISORDERED:
    case NFS4ERR_CONN_NOT_BOUND_TO_SESSION: {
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

static void put_channel(struct rpc_writer *writer, const struct nfs4_channel *channel,
                        uint32_t max_cached)
{
    xdr_put_u32(writer, 0); /* no padding */
    xdr_put_u32(writer, channel->max_request);
    xdr_put_u32(writer, channel->max_response);
    xdr_put_u32(writer, max_cached);
    xdr_put_u32(writer, channel->max_operations);
    xdr_put_u32(writer, channel->slots);
    xdr_put_u32(writer, 0); /* no RDMA */
}

static bool build_create(struct nfs4_request *request, struct nfs4_compound *compound)
{
    static const struct nfs4_channel calls = {RPC_MESSAGE_MAX, RPC_MESSAGE_MAX, COMPOUND_OPS_MAX,
                                              SLOTS_WANTED};
    /* Never connected, so that the server hands out no delegations. */
    static const struct nfs4_channel callbacks = {4096, 4096, 2, 1};
    struct rpc_writer *create = compound_add(compound, V4_CREATE_SESSION);

    request->client.id = request->nfs->client.id;
    request->client.sequence = request->nfs->sessions.sequence;
    xdr_put_u64(create, request->client.id);
    xdr_put_u32(create, request->client.sequence);
    xdr_put_u32(create, 0); /* no flags */
    put_channel(create, &calls, CACHED_REPLY_MAX);
    put_channel(create, &callbacks, 0);
    xdr_put_u32(create, NFS4_CALLBACK_PROGRAM);
    xdr_put_u32(create, 1); /* one flavour for callbacks, */
    xdr_put_u32(create, 0); /* which is AUTH_NONE */
    return true;
}

static void review_sessions(struct loop_timer *timer)
{
    struct nfs4 *nfs = container_of(timer, struct nfs4, sessions.review);
    unsigned live = 0;

    list_for_each (session, &nfs->sessions.all, struct nfs4_session, link) {
        if (!session->retired && live > 0 && !session->used && session->busy == 0) {
            session->retired = true;
            free_if_done(nfs, session);
        } else {
            live += !session->retired;
            session->used = false;
        }
    }
    if (live > 1)
        loop_start_timer(nfs->loop, timer, REVIEW_INTERVAL);
}

static int add_session(struct nfs4 *nfs, const struct nfs4_result *result)
{
    struct nfs4_sessions *sessions = &nfs->sessions;
    const struct nfs4_channel *channel = &result->session.channel;
    unsigned count = max_u64(1, min_u64(channel->slots, SLOTS_WANTED));
    struct nfs4_session *session = xzalloc(sizeof(*session) + count * sizeof(struct nfs4_slot));

    memcpy(session->id, result->session.id, sizeof(session->id));
    session->tell_server = session->used = true;
    session->usable = session->kept = session->slot_count = count;
    for (unsigned i = 0; i < count; i++)
        session->slots[i].session = session;
    list_append(&sessions->all, &session->link);
    if (++sessions->count > 1 && !timer_is_running(&sessions->review))
        loop_start_timer(nfs->loop, &sessions->review, REVIEW_INTERVAL);
    if (channel->max_operations < COMPOUND_OPS_NEEDED) {
        log_warning("%s takes %u operations in an NFSv4.%u call, and briskfs needs %d",
                    nfs->config->host, channel->max_operations, nfs->client.minor_version,
                    COMPOUND_OPS_NEEDED);
        session->retired = true;
        free_if_done(nfs, session);
        return -EPROTONOSUPPORT;
    }
    sessions->max_request = min_u64(sessions->max_request, channel->max_request);
    sessions->max_response = min_u64(sessions->max_response, channel->max_response);
    sessions->max_operations = min_u64(sessions->max_operations, channel->max_operations);
    return 0;
}

/* RFC 8881, section 18.36.4: a refusal uses the number up, once the server has looked at it. */
static bool uses_up_sequence(const struct nfs4_reply *reply)
{
    return reply->status == NFS4_OK ||
           (reply->failed == V4_CREATE_SESSION && reply->status != NFS4ERR_STALE_CLIENTID &&
            reply->status != NFS4ERR_SEQ_MISORDERED && reply->status != NFS4ERR_DELAY);
}

static void read_create(struct nfs4_request *request, struct nfs4_reply *reply)
{
    struct nfs4 *nfs = request->nfs;
    struct nfs4_sessions *sessions = &nfs->sessions;
    const struct nfs4_result *result = reply_next(reply, V4_CREATE_SESSION);

    /* Two requests with one sequence number are told of the same session. */
    if (request->client.id != nfs->client.id || request->client.sequence != sessions->sequence) {
        request_end(request, -EAGAIN);
        return;
    }
    /* Some servers count only what they grant. */
    if (reply->status == NFS4ERR_SEQ_MISORDERED && sessions->sequence_in_doubt) {
        sessions->sequence--;
        sessions->sequence_in_doubt = false;
        request_run(request, request->step);
        return;
    }
    if (uses_up_sequence(reply)) {
        sessions->sequence++;
        sessions->sequence_in_doubt = !result;
    }
    request_end(request, result ? add_session(nfs, result) : reply_error(reply));
}

void sessions_start(struct nfs4_request *request)
{
    static const struct nfs4_step step = {
        .build = build_create, .reply = read_create, .sessionless = true};

    request_run(request, &step);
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
    /* A server that allows one session may refuse a second with NFS4ERR_STALE_CLIENTID. */
    static const struct nfs4_step create_step = {
        .build = build_create, .reply = read_create, .sessionless = true, .optional = true};
    struct nfs4_sessions *sessions = &nfs->sessions;
    struct nfs4_slot_counts counts = count_slots(sessions);

    if (!nfs->client.ready || sessions->growing || counts.free > counts.usable / 3 ||
        counts.is_throttled || counts.usable == 0 || counts.usable >= SLOTS_ENOUGH ||
        sessions->count >= SESSIONS_MAX || loop_now(nfs->loop) < sessions->refused_until)
        return;

    struct nfs4_request *request = request_new(nfs, NULL);

    sessions->growing = true;
    request->ended = growth_ended;
    request_run(request, &create_step);
}

void sessions_init(struct nfs4 *nfs)
{
    struct nfs4_sessions *sessions = &nfs->sessions;

    list_init(&sessions->all);
    list_init(&sessions->urgent);
    list_init(&sessions->bulk);
    sessions->review.expired = review_sessions;
    sessions->max_request = sessions->max_response = SIZE_MAX;
    sessions->max_operations = COMPOUND_OPS_MAX;
}

void sessions_free(struct nfs4 *nfs)
{
    loop_stop_timer(nfs->loop, &nfs->sessions.review);
    for (struct list *link; (link = list_pop(&nfs->sessions.all));)
        free(container_of(link, struct nfs4_session, link));
}

/*
 * When calls are sent, sent again and given up. Each call of a channel is on exactly one of its
 * lists, and can be found by its id exactly while it is in flight.
 *
 * TCP loses nothing, and a second copy of a call is a risk, so being slow is never reason enough
 * for one. A call is sent again only if its connection broke, if the connection stayed silent for
 * the whole of `timeo` times `retrans` + 1, or if the server answers much later calls and not it.
 *
 * A server's duplicate-request cache knows a call by its id, its bytes and its source port. So a
 * copy that asks just what a lost one did keeps its id, and a new connection takes the old port.
 */
#include "rpc/codecs.h"
#include "rpc/rpcsec.h"

#include <errno.h>
#include <sys/epoll.h>

#define DEFAULT_TIMEOUT (60 * SECOND)
#define TIMEOUT_MAX (600 * SECOND)
#define PROBE_AFTER (3 * SECOND)
#define CONNECT_PATIENCE (10 * SECOND)
#define START_UP_CONNECT_PATIENCE (4 * SECOND)
#define START_UP_REPLY_PATIENCE (8 * SECOND)
#define TLS_PATIENCE (12 * SECOND)
#define BACKOFF_FIRST (20 * MILLISECOND)
#define BACKOFF_MAX (5 * SECOND)
/* How many times longer a call may take while the server works through other old calls. */
#define BACKLOG_ALLOWANCE 20
#define GATHER_FROM_LOAD 32
#define GATHER_CALLS 16
#define GATHER_TIME MILLISECOND
/* Beyond this much of its arguments, one call's copies differ in nothing but length. */
#define DIGESTED_MAX 1024

static uint64_t timeout_of(const struct rpc_channel *channel)
{
    uint64_t timeout = channel->client->config->timeout;

    return timeout ? min_u64(timeout, TIMEOUT_MAX) : DEFAULT_TIMEOUT;
}

static uint64_t major_timeout_of(const struct rpc_channel *channel)
{
    return timeout_of(channel) * (min_u64(channel->client->config->retransmissions, 1000) + 1);
}

static bool is_soft(const struct rpc_call *call)
{
    return call->client->config->soft && !call->hard;
}

static struct rpc_call *first_call(const struct list *head)
{
    return list_item_or_null(head->next, head, struct rpc_call, link);
}

static void release(struct rpc_channel *channel, struct rpc_call *call)
{
    list_remove(&call->link);
    call->channel = NULL;
    channel->load--;
}

static void finish(struct rpc_channel *channel, struct rpc_call *call, int error,
                   struct rpc_reader *results)
{
    release(channel, call);
    call->timeouts = 0;
    /* A suspect stays one: its owner may ask something else, and then the same again. */
    if (call == &channel->probe)
        call->garbled = 0;
    call->done(call, error, results);
}

/* `calls` is the caller's own list, so that what a `done` submits is not on it. */
static void fail_all(struct rpc_channel *channel, struct list *calls, int error)
{
    for (struct list *link; (link = list_pop(calls));)
        finish(channel, container_of(link, struct rpc_call, link), error, NULL);
}

static void fail_waiting(struct rpc_channel *channel, int error)
{
    struct list calls;

    list_init(&calls);
    list_splice(&calls, &channel->waiting);
    fail_all(channel, &calls, error);
}

/* Takes a call out of flight, and off its list, with no reply. */
static void lose(struct rpc_channel *channel, struct rpc_call *call)
{
    call->resent = true;
    if (!call->unanswered.digest)
        call->unanswered = call->latest;
    if (call->context)
        channel->client->security->lose(call);
    table_remove(&channel->by_xid, &call->by_xid);
    list_remove(&call->link);
}

static void requeue(struct rpc_channel *channel, struct rpc_call *call)
{
    lose(channel, call);
    list_insert_after(&channel->waiting, &call->link);
}

static void channel_wake(struct rpc_channel *channel)
{
    loop_defer(channel->client->loop, &channel->flush);
}

static void start_watchdog(struct rpc_channel *channel)
{
    if (!timer_is_running(&channel->watchdog))
        loop_start_timer(channel->client->loop, &channel->watchdog,
                         max_u64(min_u64(timeout_of(channel) / 4, SECOND), 10 * MILLISECOND));
}

/*
 * One packet with many calls costs both ends far less than a packet for each. Only calls that
 * nobody waits for are held, and only behind many others.
 */
static bool gather(struct rpc_channel *channel, const struct rpc_call *call)
{
    if (call->lane != LANE_BACKGROUND || channel->load < GATHER_FROM_LOAD ||
        ++channel->gathered >= GATHER_CALLS)
        return false;
    if (!timer_is_running(&channel->gathering))
        loop_start_timer(channel->client->loop, &channel->gathering, GATHER_TIME);
    return true;
}

static void gathering_over(struct loop_timer *timer)
{
    channel_wake(container_of(timer, struct rpc_channel, gathering));
}

void channel_submit(struct rpc_channel *channel, struct rpc_call *call)
{
    call->channel = channel;
    call->submitted_at = loop_now(channel->client->loop);
    if (channel->load++ == 0)
        channel->heard_at = call->submitted_at;
    list_append(&channel->waiting, &call->link);
    start_watchdog(channel);
    if (!gather(channel, call))
        channel_wake(channel);
}

static void send_probe(struct rpc_call *probe)
{
    rpc_begin(probe, 0);
    rpc_send(probe);
}

static void probe_done(struct rpc_call *probe, int error, struct rpc_reader *results)
{
    (void)probe, (void)error, (void)results;
}

static void submit_probe(struct rpc_channel *channel)
{
    if (channel->probe.channel)
        return;
    channel_submit(channel, &channel->probe);
    /* It goes ahead of calls that must wait their turn. */
    list_remove(&channel->probe.link);
    list_insert_after(&channel->waiting, &channel->probe.link);
}

static void set_troubled(struct rpc_channel *channel, int failure)
{
    if (channel->troubled)
        return;
    channel->troubled = true;
    if (channel->client->troubled_count++ == 0)
        report_down(channel->client, failure);
}

static void clear_troubled(struct rpc_channel *channel)
{
    struct rpc_client *client = channel->client;

    if (!channel->troubled)
        return;
    channel->troubled = false;
    if (--client->troubled_count == 0)
        report_up(client);
    /* The others need not sit out their back-off. */
    for (unsigned i = 0; i < client->channel_count; i++) {
        loop_stop_timer(client->loop, &client->channels[i].backoff);
        channel_wake(&client->channels[i]);
    }
}

static void channel_answered(struct rpc_channel *channel, struct rpc_call *call, int error,
                             struct rpc_reader *results)
{
    uint64_t now = loop_now(channel->client->loop);

    if (error == -EPROTONOSUPPORT && call->program != channel->client->program)
        error = -EOPNOTSUPP;
    /* After a restart, another service may have the old port. */
    if (error == -EPROTONOSUPPORT && channel->client->mounted) {
        requeue(channel, call);
        channel->misdirected = true;
        return;
    }
    table_remove(&channel->by_xid, &call->by_xid);
    if (call->latest.xid == call->unanswered.xid && error != RPCSEC_REFUSED)
        call->unanswered = (struct rpc_copy){0};
    channel->client->host->has_answered = true;
    channel->former_port = 0;
    channel->heard_at = now;
    channel->newest_answered = max_u64(channel->newest_answered, call->sent_at);
    if (now - call->sent_at >= timeout_of(channel) / 2)
        channel->slow_reply_at = now;
    if (call != &channel->probe)
        channel->failures = channel->stalls = 0;
    channel->client->port_in_doubt = false;
    clear_troubled(channel);
    if (error == RPCSEC_REFUSED) {
        release(channel, call);
        channel_submit(channel, call);
    } else {
        finish(channel, call, error, results);
    }
}

static bool channel_received(struct rpc_channel *channel, struct rpc_bytes record)
{
    struct rpc_reader reader = xdr_reader_of(record);
    struct table_link *link = table_find(&channel->by_xid, xdr_get_u32(&reader));
    uint32_t direction = xdr_get_u32(&reader);

    if (reader.broken || direction > REPLY)
        return false;
    /* Nobody wants the reply to a copy that was given up, and we offer no callbacks. */
    if (!link || direction != REPLY)
        return true;

    struct rpc_call *call = container_of(link, struct rpc_call, by_xid);
    int error = call->context ? channel->client->security->open(call, &reader)
                              : message_get_outcome(&reader);

    /* What has been changed on its way says nothing, not even which call it is about. */
    if (error == FAILURE_GARBLED)
        return false;
    channel_answered(channel, call, error, error ? NULL : &reader);
    return true;
}

static void channel_connected(struct rpc_channel *channel)
{
    struct rpc_client *client = channel->client;

    channel->connected_at = loop_now(client->loop);
    client->reconnects += channel->lost_one;
    if (client->hooks.connected)
        client->hooks.connected(client->hooks.owner, channel->lost_one);
    channel->lost_one = false;
}

static void disconnect(struct rpc_channel *channel)
{
    const struct rpc_hooks *hooks = &channel->client->hooks;

    if (channel->connection && channel->connection->established) {
        channel->lost_one = true;
        if (!list_is_empty(&channel->in_flight) && !channel->former_port)
            channel->former_port = channel->connection->source_port;
        if (hooks->disconnected && !channel->client->closing)
            hooks->disconnected(hooks->owner);
    }
    connection_free(channel->connection);
    channel->connection = NULL;
    channel->misdirected = false;
    while (!list_is_empty(&channel->in_flight))
        requeue(channel, container_of(channel->in_flight.prev, struct rpc_call, link));
}

/*
 * A reply that wrecks the stream cannot be traced to its call. Each suspect is therefore sent once
 * more, alone, and fails if that happens again.
 */
static void blame_for_garbage(struct rpc_channel *channel, struct list *culprits)
{
    list_for_each (call, &channel->in_flight, struct rpc_call, link) {
        if (call->garbled++ > 0) {
            lose(channel, call);
            list_append(culprits, &call->link);
        }
    }
}

static void fail_at_start_up(struct rpc_channel *channel, int failure)
{
    struct rpc_client *client = channel->client;

    if (failure == FAILURE_TLS) {
        fail_waiting(channel, failure);
    } else if (host_try_next_address(client->host)) {
        channel_wake(channel);
    } else if (failure == FAILURE_NOT_REGISTERED) {
        fail_waiting(channel, -EPROTONOSUPPORT);
    } else if (failure == FAILURE_NO_RESERVED_PORT) {
        fail_waiting(channel, -EACCES);
    } else {
        fail_waiting(channel, failure == FAILURE_GARBLED ? -EIO : -EAGAIN);
    }
}

static void channel_failed(struct rpc_channel *channel, int failure)
{
    struct rpc_client *client = channel->client;
    struct list culprits;

    /* A server that took the connection is most likely still there. */
    if (!channel->connection || !channel->connection->established || channel->misdirected ||
        channel->failures > 2 || !client->mounted)
        client->port_in_doubt = client->asks_portmapper;
    list_init(&culprits);
    if (failure == FAILURE_GARBLED)
        blame_for_garbage(channel, &culprits);
    disconnect(channel);
    client->failure = failure;
    /* A firewall may remember the old connection, and drop all that comes from its port. */
    channel->spares_former_port = failure == -ETIMEDOUT && !channel->spares_former_port;

    /* Servers close idle connections, and that is no trouble. */
    if (channel->load == 0)
        return;
    if (client->mounted) {
        uint64_t limit = min_u64(BACKOFF_MAX, timeout_of(channel));
        loop_start_timer(client->loop, &channel->backoff,
                         min_u64(BACKOFF_FIRST << min_u64(channel->failures++, 16), limit));
        set_troubled(channel, failure);
        if (channel->failures > 1)
            host_look_up_again(client->host, client->loop, client->config);
    } else {
        fail_at_start_up(channel, failure);
    }
    fail_all(channel, &culprits, -EIO);
}

static void channel_served(struct rpc_channel *channel, uint32_t events, bool heard)
{
    if (heard && !channel->misdirected)
        channel->heard_at = loop_now(channel->client->loop);
    if (!timer_is_running(&channel->gathering) || (events & EPOLLOUT))
        channel_wake(channel);
}

static void open_connection(struct rpc_channel *channel)
{
    static const struct rpc_connection_events events = {
        .connected = channel_connected,
        .received = channel_received,
        .served = channel_served,
        .failed = channel_failed,
    };
    int error =
        connection_new(channel, &events, channel->spares_former_port ? 0 : channel->former_port,
                       &channel->connection);

    channel->host_moves = channel->client->host->moves;
    channel->connected_at = loop_now(channel->client->loop);
    if (error)
        channel_failed(channel, error);
}

void channel_port_known(struct rpc_channel *channel, int failure)
{
    channel->wants_port = false;
    if (failure)
        channel_failed(channel, failure);
    else
        open_connection(channel);
}

static struct rpc_call *next_to_send(struct rpc_channel *channel)
{
    struct rpc_call *call = first_call(&channel->waiting);
    struct rpc_call *oldest = first_call(&channel->in_flight);

    if (call && call != &channel->probe && oldest && (call->garbled || oldest->garbled))
        return NULL;
    return call;
}

struct rpc_writer *rpc_begin_in(struct rpc_call *call, uint32_t program, uint32_t procedure)
{
    struct rpc_client *client = call->client;
    struct rpc_writer *writer = connection_begin_record(client->sending.channel->connection);

    call->program = program;
    client->sending.xid_at = xdr_reserve_u32(writer);
    message_put_header(writer, call, procedure);
    client->sending.arguments_at = writer->used;
    client->sending.procedure = procedure;
    return writer;
}

struct rpc_writer *rpc_begin(struct rpc_call *call, uint32_t procedure)
{
    return rpc_begin_in(call, call->client->program, procedure);
}

/* Never 0. */
static uint64_t digest_of(const struct rpc_client *client, const struct rpc_writer *writer)
{
    size_t length = writer->used - client->sending.arguments_at;
    uint64_t hash =
        stable_hash(writer->bytes + client->sending.arguments_at, min_u64(length, DIGESTED_MAX));

    return (hash + ((uint64_t)client->sending.procedure << 32) + 2 * length) | 1;
}

void rpc_send(struct rpc_call *call)
{
    struct rpc_client *client = call->client;
    struct rpc_channel *channel = client->sending.channel;
    struct rpc_writer *writer = &channel->connection->output;
    uint64_t digest = digest_of(client, writer);

    call->latest = digest == call->unanswered.digest
                       ? call->unanswered
                       : (struct rpc_copy){++client->last_xid, digest};
    xdr_set_u32(writer, client->sending.xid_at, call->latest.xid);
    if (client->sending.context)
        client->security->seal(call, writer);
    connection_end_record(channel->connection);

    call->channel = channel;
    call->sent_at = loop_now(client->loop);
    channel->load++;
    client->calls++;
    list_append(&channel->in_flight, &call->link);
    table_insert(&channel->by_xid, &call->by_xid, call->latest.xid);
}

static bool admit(struct rpc_client *client, struct rpc_call *call)
{
    bool is_sealed = client->security && !call->needs_no_ticket;

    client->sending.context = is_sealed ? client->security->admit(client->security, call) : NULL;
    return !is_sealed || client->sending.context;
}

static void send_waiting(struct rpc_channel *channel)
{
    struct rpc_connection *connection = channel->connection;

    channel->client->sending.channel = channel;
    for (struct rpc_call *call;
         connection_has_room(connection) && (call = next_to_send(channel));) {
        /* Its owner may free it rather than send it. */
        release(channel, call);
        if (admit(channel->client, call))
            call->send(call);
    }

    int error = connection_write(connection);
    if (error)
        channel_failed(channel, error);
    else if (connection_has_room(connection) && next_to_send(channel))
        channel_wake(channel);
}

/* Once the server has moved, a connection to where it was must carry nothing more. */
static bool is_left_behind(const struct rpc_channel *channel)
{
    return channel->connection && channel->host_moves != channel->client->host->moves;
}

static void flush(struct loop_task *task)
{
    struct rpc_channel *channel = container_of(task, struct rpc_channel, flush);
    struct rpc_client *client = channel->client;

    channel->gathered = 0;
    loop_stop_timer(client->loop, &channel->gathering);
    if (is_left_behind(channel)) {
        disconnect(channel);
        client->port_in_doubt = client->asks_portmapper;
    }
    if (channel->misdirected) {
        channel_failed(channel, FAILURE_NOT_REGISTERED);
    } else if (channel->connection) {
        if (channel->connection->established)
            send_waiting(channel);
    } else if (channel->load > 0 && !channel->wants_port && !timer_is_running(&channel->backoff)) {
        channel->wants_port = client->port_in_doubt;
        if (channel->wants_port)
            port_query_start(client);
        else
            open_connection(channel);
    }
}

static void backoff_over(struct loop_timer *timer)
{
    channel_wake(container_of(timer, struct rpc_channel, backoff));
}

/* Whether the server has left this call behind, and is not just working through a queue. */
static bool is_overtaken(const struct rpc_channel *channel, const struct rpc_call *call,
                         uint64_t now)
{
    uint64_t patience = timeout_of(channel);

    if (!is_soft(call))
        patience = min_u64(patience * (call->timeouts + 1), TIMEOUT_MAX);
    if (channel->newest_answered < call->sent_at + patience)
        return false;
    return now - channel->slow_reply_at >= timeout_of(channel) ||
           now - call->sent_at >= patience * BACKLOG_ALLOWANCE;
}

static void resend_overtaken(struct rpc_channel *channel, uint64_t now)
{
    const struct nfs_config *config = channel->client->config;
    struct list expired;
    bool any = false;

    list_init(&expired);
    list_for_each (call, &channel->in_flight, struct rpc_call, link) {
        if (channel->newest_answered <= call->sent_at)
            break;
        if (!is_overtaken(channel, call, now))
            continue;
        any = true;
        requeue(channel, call);
        if (++call->timeouts > config->retransmissions && is_soft(call)) {
            list_remove(&call->link);
            list_append(&expired, &call->link);
        }
    }
    if (!any)
        return;
    /*
     * NFSv4 allows a second copy only on a new connection. And under Kerberos, a late reply to the
     * first would look forged.
     */
    if ((channel->client->version == 4 && channel->client->program == NFS_PROGRAM) ||
        channel->client->security)
        disconnect(channel);
    channel_wake(channel);
    fail_all(channel, &expired, config->soft_error);
}

static void watch_connection(struct rpc_channel *channel, uint64_t now)
{
    bool mounted = channel->client->mounted;

    if (!channel->connection->established && channel->connection->tls) {
        if (now - channel->connected_at >= TLS_PATIENCE)
            channel_failed(channel, FAILURE_TLS_STALLED);
        return;
    }
    if (!channel->connection->established) {
        if (now - channel->connected_at >= (mounted ? CONNECT_PATIENCE : START_UP_CONNECT_PATIENCE))
            channel_failed(channel, -ETIMEDOUT);
        return;
    }
    if (connection_is_draining(channel->connection))
        channel->heard_at = now;

    uint64_t silence = now - max_u64(channel->heard_at, channel->connected_at);
    if (!mounted) {
        if (silence >= START_UP_REPLY_PATIENCE)
            channel_failed(channel, FAILURE_SILENT);
        return;
    }

    uint64_t probe_after = min_u64(timeout_of(channel), PROBE_AFTER);
    uint64_t patience = major_timeout_of(channel);
    if (!channel->client->config->soft)
        patience = max_u64(patience, min_u64(patience * (channel->stalls + 1), TIMEOUT_MAX));
    if (silence >= patience) {
        channel->stalls++;
        channel_failed(channel, FAILURE_SILENT);
        return;
    }
    if (silence >= probe_after)
        submit_probe(channel);
    if (silence >= 2 * probe_after && now - channel->probe.submitted_at >= probe_after)
        set_troubled(channel, FAILURE_SILENT);
    resend_overtaken(channel, now);
}

static bool has_expired(const struct rpc_channel *channel, const struct rpc_call *call,
                        uint64_t now)
{
    return is_soft(call) &&
           now - max_u64(call->submitted_at, channel->heard_at) >= major_timeout_of(channel);
}

/* On a soft mount, ends the calls that have waited out their time while the server was down. */
static void expire_soft_calls(struct rpc_channel *channel, uint64_t now)
{
    struct list expired;
    bool any_in_flight = false;

    list_for_each (call, &channel->in_flight, struct rpc_call, link)
        any_in_flight |= has_expired(channel, call, now);
    /* The server should not get them late. */
    if (any_in_flight) {
        disconnect(channel);
        channel_wake(channel);
    }
    list_init(&expired);
    list_for_each (call, &channel->waiting, struct rpc_call, link) {
        if (has_expired(channel, call, now)) {
            list_remove(&call->link);
            list_append(&expired, &call->link);
        }
    }
    fail_all(channel, &expired, channel->client->config->soft_error);
}

static void watchdog_tick(struct loop_timer *timer)
{
    struct rpc_channel *channel = container_of(timer, struct rpc_channel, watchdog);
    struct rpc_client *client = channel->client;
    uint64_t now = loop_now(client->loop);

    if (is_left_behind(channel))
        channel_wake(channel);
    else if (channel->connection && channel->load > 0)
        watch_connection(channel, now);
    if (client->config->soft && channel->troubled)
        expire_soft_calls(channel, now);
    /* Somebody has to notice that the server is back. */
    if (channel->troubled && channel->load == 0)
        submit_probe(channel);
    if (channel->load > 0)
        start_watchdog(channel);
    else if (channel->connection)
        connection_trim(channel->connection);
}

void channel_init(struct rpc_channel *channel, struct rpc_client *client)
{
    channel->client = client;
    list_init(&channel->waiting);
    list_init(&channel->in_flight);
    channel->flush.run = flush;
    channel->watchdog.expired = watchdog_tick;
    channel->gathering.expired = gathering_over;
    channel->backoff.expired = backoff_over;
    channel->probe = (struct rpc_call){.send = send_probe,
                                       .done = probe_done,
                                       .client = client,
                                       .hard = true,
                                       .needs_no_ticket = true};
}

void channel_shut_down(struct rpc_channel *channel)
{
    disconnect(channel);
    fail_waiting(channel, -ESHUTDOWN);
    loop_stop_timer(channel->client->loop, &channel->watchdog);
    loop_stop_timer(channel->client->loop, &channel->backoff);
    loop_stop_timer(channel->client->loop, &channel->gathering);
    list_remove(&channel->flush.link);
    table_trim(&channel->by_xid);
}

/*
 * When calls are sent, sent again and given up. Each call of a channel is on exactly one of its
 * lists, and is in flight exactly while it has a ticket.
 *
 * TCP loses nothing, and a second copy of a call is a risk, so being slow is never reason enough
 * for one. A call is sent again only if its connection broke, if the connection stayed silent for
 * the whole of `timeo` times `retrans` + 1, or if the server answers much later calls and not it.
 */
#include "rpc/internal.h"

#include <errno.h>
#include <sys/epoll.h>

#define DEFAULT_TIMEOUT (60 * SECOND)
#define TIMEOUT_MAX (600 * SECOND)
#define PROBE_AFTER (3 * SECOND)
#define CONNECT_PATIENCE (10 * SECOND)
#define START_UP_CONNECT_PATIENCE (4 * SECOND)
#define START_UP_REPLY_PATIENCE (8 * SECOND)
#define BACKOFF_FIRST (20 * MILLISECOND)
#define BACKOFF_MAX (5 * SECOND)
/* How many times longer a call may take while the server works through other old calls. */
#define BACKLOG_ALLOWANCE 20
#define GATHER_FROM_LOAD 32
#define GATHER_CALLS 16
#define GATHER_TIME MILLISECOND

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

static void finish(struct rpc_channel *channel, struct rpc_call *call, int error, void *reply)
{
    release(channel, call);
    call->timeouts = call->garbled = 0;
    call->done(call, error, reply);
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

/* Puts a call whose reply will not come at the head of its queue. */
static void requeue(struct rpc_channel *channel, struct rpc_call *call)
{
    call->resent = true;
    list_remove(&call->link);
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
    rpc_send(probe, 0, NULL);
}

static void probe_done(struct rpc_call *probe, int error, void *reply)
{
    (void)probe, (void)error, (void)reply;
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
                             void *reply)
{
    uint64_t now = loop_now(channel->client->loop);

    /* After a restart, another service may have the old port. */
    if (error == -EPROTONOSUPPORT && channel->client->mounted) {
        requeue(channel, call);
        channel->misdirected = true;
        return;
    }
    channel->client->answered = true;
    channel->heard_at = now;
    channel->newest_answered = max_u64(channel->newest_answered, call->sent_at);
    if (now - call->sent_at >= timeout_of(channel) / 2)
        channel->slow_reply_at = now;
    if (call != &channel->probe)
        channel->failures = channel->stalls = 0;
    channel->client->port_in_doubt = false;
    clear_troubled(channel);
    finish(channel, call, error, reply);
}

static void channel_connected(struct rpc_channel *channel)
{
    struct rpc_client *client = channel->client;

    channel->connected_at = loop_now(client->loop);
    if (!channel->lost_one)
        return;
    channel->lost_one = false;
    client->reconnects++;
    if (client->hooks.reconnected)
        client->hooks.reconnected(client->hooks.owner);
}

static void disconnect(struct rpc_channel *channel)
{
    if (channel->connection && channel->connection->established)
        channel->lost_one = true;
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
            call->resent = true;
            list_remove(&call->link);
            list_append(culprits, &call->link);
        }
    }
}

static void fail_at_start_up(struct rpc_channel *channel, int failure)
{
    struct rpc_client *client = channel->client;

    if (!client->answered && client->address_index + 1 < client->address_count) {
        client->address_index++;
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

    /* Servers close idle connections, and that is no trouble. */
    if (channel->load == 0)
        return;
    if (client->mounted) {
        uint64_t limit = min_u64(BACKOFF_MAX, timeout_of(channel));
        loop_start_timer(client->loop, &channel->backoff,
                         min_u64(BACKOFF_FIRST << min_u64(channel->failures++, 16), limit));
        set_troubled(channel, failure);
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
        .answered = channel_answered,
        .served = channel_served,
        .failed = channel_failed,
    };
    int error = connection_new(channel, &events, &channel->connection);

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

void rpc_send(struct rpc_call *call, uint32_t procedure, void *arguments)
{
    struct rpc_channel *channel = call->client->sending_on;

    call->channel = channel;
    channel->load++;
    if (!connection_queue(channel->connection, call, procedure, arguments)) {
        list_append(&channel->unsendable, &call->link);
        return;
    }
    call->sent_at = loop_now(call->client->loop);
    call->client->calls++;
    list_append(&channel->in_flight, &call->link);
}

static void send_waiting(struct rpc_channel *channel)
{
    struct rpc_connection *connection = channel->connection;
    bool has_room = !connection_is_backlogged(connection);
    bool corked =
        has_room && channel->waiting.next != channel->waiting.prev && next_to_send(channel) != NULL;

    if (corked)
        connection_cork(connection, true);
    channel->client->sending_on = channel;
    for (struct rpc_call *call; has_room && (call = next_to_send(channel));) {
        /* Its owner may free it rather than send it. */
        release(channel, call);
        call->send(call);
    }

    int error = connection_write(connection);
    if (corked)
        connection_cork(connection, false);
    if (error)
        channel_failed(channel, error);
    else if (!connection_is_backlogged(connection) && next_to_send(channel))
        channel_wake(channel);
    fail_all(channel, &channel->unsendable, -EMSGSIZE);
}

static void flush(struct loop_task *task)
{
    struct rpc_channel *channel = container_of(task, struct rpc_channel, flush);
    struct rpc_client *client = channel->client;

    channel->gathered = 0;
    loop_stop_timer(client->loop, &channel->gathering);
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
        connection_abandon(channel->connection, call);
        requeue(channel, call);
        if (++call->timeouts > config->retransmissions && is_soft(call)) {
            list_remove(&call->link);
            list_append(&expired, &call->link);
        }
    }
    if (!any)
        return;
    /* NFSv4 allows a second copy only on a new connection. */
    if (channel->client->version == NFS_V4)
        disconnect(channel);
    channel_wake(channel);
    fail_all(channel, &expired, config->soft_error);
}

static void watch_connection(struct rpc_channel *channel, uint64_t now)
{
    bool mounted = channel->client->mounted;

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

static void collect_expired(struct rpc_channel *channel, struct list *calls, struct list *expired,
                            uint64_t now)
{
    list_for_each (call, calls, struct rpc_call, link) {
        uint64_t since = max_u64(call->submitted_at, channel->heard_at);
        if (is_soft(call) && now - since >= major_timeout_of(channel)) {
            list_remove(&call->link);
            list_append(expired, &call->link);
        }
    }
}

/* On a soft mount, ends the calls that have waited out their time while the server was down. */
static void expire_soft_calls(struct rpc_channel *channel, uint64_t now)
{
    struct list expired;

    list_init(&expired);
    collect_expired(channel, &channel->in_flight, &expired, now);
    /* libnfs may still be reading their data, and the server should not get them late. */
    if (!list_is_empty(&expired)) {
        list_for_each (call, &expired, struct rpc_call, link)
            call->resent = true;
        disconnect(channel);
        channel_wake(channel);
    }
    collect_expired(channel, &channel->waiting, &expired, now);
    fail_all(channel, &expired, channel->client->config->soft_error);
}

static void watchdog_tick(struct loop_timer *timer)
{
    struct rpc_channel *channel = container_of(timer, struct rpc_channel, watchdog);
    struct rpc_client *client = channel->client;
    uint64_t now = loop_now(client->loop);

    if (channel->connection && channel->load > 0)
        watch_connection(channel, now);
    if (client->config->soft && channel->troubled)
        expire_soft_calls(channel, now);
    /* Somebody has to notice that the server is back. */
    if (channel->troubled && channel->load == 0)
        submit_probe(channel);
    if (channel->load > 0)
        start_watchdog(channel);
}

void channel_init(struct rpc_channel *channel, struct rpc_client *client)
{
    channel->client = client;
    list_init(&channel->waiting);
    list_init(&channel->in_flight);
    list_init(&channel->unsendable);
    channel->flush.run = flush;
    channel->watchdog.expired = watchdog_tick;
    channel->gathering.expired = gathering_over;
    channel->backoff.expired = backoff_over;
    channel->probe =
        (struct rpc_call){.send = send_probe, .done = probe_done, .client = client, .hard = true};
}

void channel_shut_down(struct rpc_channel *channel)
{
    disconnect(channel);
    fail_waiting(channel, -ESHUTDOWN);
    loop_stop_timer(channel->client->loop, &channel->watchdog);
    loop_stop_timer(channel->client->loop, &channel->backoff);
    loop_stop_timer(channel->client->loop, &channel->gathering);
    list_remove(&channel->flush.link);
}

/*
 * The inside of the RPC layer. A client has channels. A channel is a queue of calls that outlives
 * the connections which carry them, one after another.
 */
#pragma once

#include "rpc/rpc.h"

#include <netdb.h>

#define ADDRESSES_MAX 4
#define DATA_CHANNELS_MAX 16
#define AUTH_GROUPS_MAX 16

struct rpc_address {
    int family;
    char text[INET6_ADDRSTRLEN];
    unsigned interface; /* the scope of a link-local address, or 0 */
};

/* What AUTH_SYS says of a caller. Unused groups are 0, so that two can be compared as bytes. */
struct rpc_identity {
    uint32_t uid, gid, group_count;
    uint32_t groups[AUTH_GROUPS_MAX];
};

/* What a connection tells the channel that it carries. None comes from inside connection_new(). */
struct rpc_connection_events {
    void (*connected)(struct rpc_channel *channel);
    /* The reply to a call. This one comes from inside libnfs, and must not free the connection. */
    void (*answered)(struct rpc_channel *channel, struct rpc_call *call, int error, void *reply);
    /* The socket has been served. `events` is what it was ready for, `heard` if it was read. */
    void (*served)(struct rpc_channel *channel, uint32_t events, bool heard);
    void (*failed)(struct rpc_channel *channel, int failure);
};

struct rpc_connection {
    struct rpc_channel *channel;
    const struct rpc_connection_events *events;
    struct rpc_context *context;
    struct loop_watch watch;
    bool established;
    struct list tickets;
    unsigned abandoned; /* tickets whose reply nobody wants */
    struct rpc_identity identity;
    bool has_identity;
    bool was_backlogged; /* these two are as connection_is_draining() last saw them */
    uint64_t bytes_acknowledged;
};

struct rpc_channel {
    struct rpc_client *client;
    struct rpc_connection *connection;
    struct list waiting;
    struct list in_flight;  /* oldest first */
    unsigned load;          /* calls on those two lists */
    struct list unsendable; /* empty between flushes */
    bool wants_port;
    bool misdirected; /* something else answers at this port */

    struct loop_task flush;
    struct loop_timer watchdog, backoff, gathering;
    unsigned gathered;
    struct rpc_call probe; /* a NULL call; its `channel` is set while it is submitted */

    bool troubled;     /* the server counts as down until it answers here */
    bool lost_one;     /* the next connection is a reconnect */
    unsigned failures; /* connections in a row that did no work */
    unsigned stalls;   /* those of them that were given up as silent */

    uint64_t heard_at;        /* the server last showed life here, or was first needed */
    uint64_t connected_at;    /* or began to connect */
    uint64_t newest_answered; /* the latest `sent_at` of a call that has been answered */
    uint64_t slow_reply_at;   /* when a call was last answered after a long wait */
};

struct rpc_port_query;

struct rpc_client {
    struct loop *loop;
    const struct nfs_config *config;
    uint32_t program, version;
    struct rpc_hooks hooks;
    struct backend_credentials *own_credentials;

    struct rpc_address addresses[ADDRESSES_MAX];
    unsigned address_count, address_index;
    uint16_t port; /* the last one known */
    bool asks_portmapper, port_in_doubt;
    struct rpc_port_query *port_query;

    struct rpc_channel channels[LANE_DATA + DATA_CHANNELS_MAX];
    unsigned channel_count, troubled_count;
    struct list delayed;
    struct rpc_channel *sending_on; /* during a call's `send` */

    bool mounted, closing;
    bool answered;           /* so the address is the right one */
    bool used_reserved_port; /* on the latest connection */
    bool needs_reserved_port;
    uint64_t down_since;
    uint64_t calls, reconnects;

    /* Why the latest connection failed. */
    int failure;
    bool portmapper_failed;
};

/* Failures of a connection that have no errno of their own. */
#define FAILURE_SILENT (-ETIME)
#define FAILURE_GARBLED (-EBADMSG)
#define FAILURE_NOT_REGISTERED (-EPROTONOSUPPORT)
#define FAILURE_NO_RESERVED_PORT (-ENOTUNIQ)

static inline const struct rpc_address *client_address(const struct rpc_client *client)
{
    return &client->addresses[client->address_index];
}

/* connection.c. The outcome is `connected` or `failed`, unless this fails. */
int connection_new(struct rpc_channel *channel, const struct rpc_connection_events *events,
                   struct rpc_connection **connection);
/* Calls that are in flight lose their tickets, and hear nothing. */
void connection_free(struct rpc_connection *connection);
/* Gives the call a ticket. False if its arguments cannot be encoded. */
bool connection_queue(struct rpc_connection *connection, struct rpc_call *call, uint32_t procedure,
                      void *arguments);
void connection_abandon(struct rpc_connection *connection, struct rpc_call *call);
/* Whether the socket has yet to take some of what was queued. */
bool connection_is_backlogged(const struct rpc_connection *connection);
/* While corked, small calls share packets. */
void connection_cork(struct rpc_connection *connection, bool corked);
int connection_write(struct rpc_connection *connection);
/* Whether the server has taken more of a backlog since this was last asked. */
bool connection_is_draining(struct rpc_connection *connection);

/* channel.c */
void channel_init(struct rpc_channel *channel, struct rpc_client *client);
void channel_shut_down(struct rpc_channel *channel);
void channel_submit(struct rpc_channel *channel, struct rpc_call *call);
void channel_port_known(struct rpc_channel *channel, int failure);

/* portmap.c. Ends in channel_port_known() for each channel that `wants_port`. */
void port_query_start(struct rpc_client *client);
void port_query_free(struct rpc_port_query *query);

/* report.c */
void report_down(struct rpc_client *client, int failure);
void report_up(struct rpc_client *client);

/* identity.c */
struct backend_credentials *credentials_of_process(void);
void identity_for_call(struct rpc_identity *identity, const struct backend_credentials *credentials,
                       const struct rpc_call *call);

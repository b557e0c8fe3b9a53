/*
 * The inside of the RPC layer. A client has channels. A channel is a queue of calls that outlives
 * the connections which carry them, one after another.
 */
#pragma once

#include "rpc/record.h"
#include "rpc/rpc.h"
#include "rpc/tls.h"

#include <netdb.h>
#include <netinet/in.h>

#define ADDRESSES_MAX 4
#define DATA_CHANNELS_MAX 16

union rpc_address {
    struct sockaddr_in6 six;
    struct sockaddr_in four;
    struct sockaddr any;
};

/* The server, shared by the clients of its programs. */
struct rpc_host {
    unsigned references;
    union rpc_address addresses[ADDRESSES_MAX];
    unsigned count, index;
    bool has_answered; /* so the address is the right one */
    unsigned moves;    /* how often its name has since led elsewhere */
    struct rpc_lookup *lookup;
    uint64_t looked_up_at;
};

/* What a connection tells the channel that it carries. None comes from inside connection_new(). */
struct rpc_connection_events {
    void (*connected)(struct rpc_channel *channel);
    /* False if the record is no RPC message. This one must not free the connection. */
    bool (*received)(struct rpc_channel *channel, struct rpc_bytes record);
    /* The socket has been served. `events` is what it was ready for, `heard` if it was read. */
    void (*served)(struct rpc_channel *channel, uint32_t events, bool heard);
    void (*failed)(struct rpc_channel *channel, int failure);
};

struct rpc_progress {
    uint64_t acknowledged; /* bytes */
    bool has_unsent;
};

struct rpc_connection {
    struct loop *loop;
    struct rpc_channel *channel;
    const struct rpc_connection_events *events;
    struct loop_watch watch;
    struct rpc_tls *tls; /* from when the socket has connected, if the mount asks for it */
    struct loop_task keys_loaded;
    bool established;     /* and secure, if it is to be */
    uint16_t source_port; /* once it is established */
    struct rpc_records input;
    struct rpc_writer output;
    size_t written, complete;     /* of the output: what the socket has, and the whole records */
    struct rpc_progress progress; /* as connection_is_draining() last saw it */
};

struct rpc_channel {
    struct rpc_client *client;
    struct rpc_connection *connection;
    struct list waiting;
    struct list in_flight;   /* oldest first */
    unsigned load;           /* calls on those two lists */
    struct table by_xid;     /* the calls in flight */
    unsigned host_moves;     /* when the connection was made */
    uint16_t former_port;    /* of the connection that lost calls, or 0 */
    bool spares_former_port; /* the last attempt from there got no answer */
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
struct rpc_security;

struct rpc_client {
    struct loop *loop;
    const struct nfs_config *config;
    uint32_t program, version;
    struct rpc_hooks hooks;
    struct backend_credentials *own_credentials;
    enum nfs_flavour flavour;
    struct rpc_security *security; /* NULL under AUTH_SYS */
    char *kerberos_trouble;        /* while mounting: why the daemon has no ticket that works */

    struct rpc_host *host;
    uint16_t port; /* the last one known */
    bool asks_portmapper, port_in_doubt;
    struct rpc_port_query *port_query;

    struct rpc_channel channels[LANE_DATA + DATA_CHANNELS_MAX];
    unsigned channel_count, troubled_count;
    struct list delayed;
    uint32_t last_xid;
    /* During a call's `send`: its channel, and where its id, procedure and arguments stand. */
    struct {
        struct rpc_channel *channel;
        struct rpc_gss_context *context; /* NULL for AUTH_SYS */
        size_t xid_at, arguments_at;
        uint32_t procedure;
    } sending;

    bool mounted, closing;
    enum nfs_port_choice source_port;
    bool used_reserved_port; /* on the latest connection */
    uint64_t down_since;
    uint64_t calls, reconnects;

    /* Why the latest connection failed. */
    int failure;
    bool portmapper_failed;
    struct log_complaint tls_failure; /* empty once the server has answered again */

    struct rpc_tls_keys *tls_keys;
};

/* Failures of a connection that have no errno of their own. */
#define FAILURE_SILENT (-ETIME)
#define FAILURE_GARBLED (-EBADMSG)
#define FAILURE_NOT_REGISTERED (-EPROTONOSUPPORT)
#define FAILURE_NO_RESERVED_PORT (-ENOTUNIQ)

static inline const union rpc_address *host_address(const struct rpc_host *host)
{
    return &host->addresses[host->index];
}

static inline socklen_t address_size(const union rpc_address *address)
{
    return address->any.sa_family == AF_INET6 ? sizeof(address->six) : sizeof(address->four);
}

/* host.c. Resolving blocks. A new host has no references yet. */
int host_new(const struct nfs_config *config, struct rpc_host **host,
             struct log_complaint *complaint);
void host_unref(struct rpc_host *host);
/* False if there is none, or this one has answered. */
bool host_try_next_address(struct rpc_host *host);
/* In the background, and not too often. It moves the host if the name has lost its address. */
void host_look_up_again(struct rpc_host *host, struct loop *loop, const struct nfs_config *config);
void host_spell_address(const struct rpc_host *host, char text[RPC_ADDRESS_TEXT_MAX]);

/* socket.c. A socket that is connecting, from `former_port` if that is given and free. */
int socket_open(struct rpc_client *client, uint16_t former_port);
uint16_t socket_source_port(int fd);
int socket_error(int fd);
/* These give a count, -EAGAIN or a failure. The end of the stream is a failure. */
ssize_t socket_send(int fd, const char *bytes, size_t size);
ssize_t socket_receive(int fd, char *room, size_t size);
struct rpc_progress socket_progress(int fd);

/* connection.c. The outcome is `connected` or `failed`, unless this fails. */
int connection_new(struct rpc_channel *channel, const struct rpc_connection_events *events,
                   uint16_t former_port, struct rpc_connection **connection);
void connection_free(struct rpc_connection *connection);
/* A record that is begun and not ended is never sent. */
struct rpc_writer *connection_begin_record(struct rpc_connection *connection);
void connection_end_record(struct rpc_connection *connection);
/* Whether more should be queued before the socket has taken what is. */
bool connection_has_room(const struct rpc_connection *connection);
int connection_write(struct rpc_connection *connection);
/* Whether the server has taken more of a backlog since this was last asked. */
bool connection_is_draining(struct rpc_connection *connection);
/* Gives back the memory of buffers that are empty. */
void connection_trim(struct rpc_connection *connection);

/* message.c. What follows a call's id, up to its arguments. */
void message_put_header(struct rpc_writer *writer, const struct rpc_call *call, uint32_t procedure);
/* Reads what follows a reply's id and direction, up to its results. Gives the error for `done`. */
int message_get_outcome(struct rpc_reader *reader);

struct rpc_reply_header {
    uint32_t auth_status; /* with -EACCES */
    bool blames_arguments;
    struct rpc_bytes verifier;
};

/* The same, for a flavour that looks at more. */
int message_get_header(struct rpc_reader *reader, struct rpc_reply_header *header);

/* channel.c */
void channel_init(struct rpc_channel *channel, struct rpc_client *client);
void channel_shut_down(struct rpc_channel *channel);
void channel_submit(struct rpc_channel *channel, struct rpc_call *call);
void channel_port_known(struct rpc_channel *channel, int failure);

/* portmap.c. Ends in channel_port_known() for each channel that `wants_port`. */
void port_query_start(struct rpc_client *client);
void port_query_free(struct rpc_port_query *query);
/* From a reply of that version of the portmapper; 0 if the program has none. */
uint16_t portmap_get_port(struct rpc_reader *results, uint32_t version);

/* report.c */
void report_down(struct rpc_client *client, int failure);
void report_up(struct rpc_client *client);
void report_tls_failure(struct rpc_client *client, const char *cause_and_remedy);

/* identity.c */
struct backend_credentials *credentials_of_process(void);

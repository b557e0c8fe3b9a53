/*
 * One connection's TLS session. It loads the keys, asks the server to begin, and shakes hands. The
 * reply to that question is the only thing read in the clear, into a buffer of its own, so nothing
 * reaches the caller that GnuTLS has not authenticated.
 *
 * GnuTLS never sees the socket, only the two buffers here. So one system call moves many of its
 * records, and it is never left with half a write.
 */
#include "rpc/tls.h"

#include "rpc/internal.h"
#include "rpc/starttls.h"
#include "rpc/tls_words.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#define BATCH_SIZE ((size_t)128 << 10)
#define ONLY_TLS_1_3 "-VERS-ALL:+VERS-TLS1.3"
#define PROTOCOL_NAME "sunrpc"

enum stage {
    STAGE_LOADING,
    STAGE_ASKING,
    STAGE_SHAKING_HANDS,
    STAGE_SECURE,
    STAGE_FAILED,
};

struct rpc_tls {
    struct rpc_client *client;
    int fd;
    enum stage stage;
    struct rpc_tls_keys *keys;
    struct rpc_tls_waiter waiter;
    uint32_t xid;
    struct rpc_records answer;
    char *name; /* which the server's certificate must have */
    gnutls_session_t session;

    struct rpc_writer output; /* the socket has `written` of it */
    size_t written;
    char *input; /* BATCH_SIZE bytes; GnuTLS has yet to see those from `taken` to `received` */
    size_t taken, received;
};

bool tls_has_output(const struct rpc_tls *tls)
{
    return tls->output.used > 0;
}

bool tls_has_input(const struct rpc_tls *tls)
{
    return tls->taken < tls->received || gnutls_record_check_pending(tls->session) > 0;
}

static ssize_t push(gnutls_transport_ptr_t transport, const void *bytes, size_t size)
{
    struct rpc_writer *output = &((struct rpc_tls *)transport)->output;

    if (output->used + size > output->capacity) {
        output->capacity = 2 * (output->used + size);
        output->bytes = xreallocarray(output->bytes, output->capacity, 1);
    }
    memcpy(output->bytes + output->used, bytes, size);
    output->used += size;
    return size;
}

static ssize_t pull(gnutls_transport_ptr_t transport, void *room, size_t size)
{
    struct rpc_tls *tls = transport;
    size_t count = min_u64(size, tls->received - tls->taken);

    if (count == 0) {
        gnutls_transport_set_errno(tls->session, EAGAIN);
        return -1;
    }
    memcpy(room, tls->input + tls->taken, count);
    tls->taken += count;
    return count;
}

static int write_socket(struct rpc_tls *tls)
{
    if (!tls_has_output(tls))
        return 0;

    ssize_t count =
        socket_send(tls->fd, tls->output.bytes + tls->written, tls->output.used - tls->written);
    if (count < 0)
        return count == -EAGAIN ? 0 : count;
    tls->written += count;
    if (tls->written == tls->output.used)
        tls->written = tls->output.used = 0;
    return 0;
}

/* Only when GnuTLS has taken all that came before. */
static int read_socket(struct rpc_tls *tls)
{
    if (!tls->input)
        tls->input = xmalloc(BATCH_SIZE);

    ssize_t count = socket_receive(tls->fd, tls->input, BATCH_SIZE);
    tls->taken = 0;
    tls->received = count < 0 ? 0 : count;
    return count < 0 ? count : 0;
}

static int fail(struct rpc_tls *tls, const char *cause_and_remedy)
{
    tls->stage = STAGE_FAILED;
    report_tls_failure(tls->client, cause_and_remedy);
    return FAILURE_TLS;
}

static int fail_with_status(struct rpc_tls *tls, int status)
{
    struct log_complaint complaint;

    tls_word_failure(tls->session, status, tls->name, tls->keys, &complaint);
    /* For the server's log. Behind a backlog it would release calls that are about to be resent. */
    if (!tls_has_output(tls) && status != GNUTLS_E_FATAL_ALERT_RECEIVED &&
        gnutls_alert_send_appropriate(tls->session, status) == 0)
        write_socket(tls);
    return fail(tls, complaint.text);
}

/* A certificate has neither a name's final dot nor an address's zone. */
static char *name_to_check(const char *host)
{
    size_t length = strcspn(host, "%");

    return xasprintf("%.*s", (int)(length - (length > 1 && host[length - 1] == '.')), host);
}

static bool is_address(const char *name)
{
    struct in_addr address;

    return strchr(name, ':') || inet_pton(AF_INET, name, &address) == 1;
}

/*
 * The protocol's name is offered and not insisted on, because Linux's server never confirms it. Our
 * certificate is shown even if the server does not list its authority, so that a refusal says why.
 */
static int open_session(struct rpc_tls *tls)
{
    const gnutls_datum_t protocol = {(unsigned char *)PROTOCOL_NAME, strlen(PROTOCOL_NAME)};
    gnutls_session_t session;
    int status = gnutls_init(&session, GNUTLS_CLIENT | GNUTLS_NONBLOCK | GNUTLS_NO_TICKETS |
                                           GNUTLS_FORCE_CLIENT_CERT);

    if (status < 0)
        return status;
    tls->session = session;
    gnutls_transport_set_ptr(session, tls);
    gnutls_transport_set_push_function(session, push);
    gnutls_transport_set_pull_function(session, pull);
    gnutls_handshake_set_timeout(session, 0); /* the channel keeps the time */
    gnutls_session_set_verify_cert(session, tls->name, 0);
    if ((status = gnutls_set_default_priority_append(session, ONLY_TLS_1_3, NULL, 0)) < 0 ||
        (status = gnutls_alpn_set_protocols(session, &protocol, 1, 0)) < 0 ||
        (status = gnutls_credentials_set(session, GNUTLS_CRD_CERTIFICATE, tls->keys->credentials)))
        return status;
    if (is_address(tls->name))
        return 0;
    return gnutls_server_name_set(session, GNUTLS_NAME_DNS, tls->name, strlen(tls->name));
}

static int ask(struct rpc_tls *tls)
{
    struct rpc_client *client = tls->client;

    if (!tls->keys->is_loaded)
        return -EINPROGRESS;
    if (tls->keys->error)
        return tls->keys->error == FAILURE_TLS ? fail(tls, tls->keys->complaint.text)
                                               : tls->keys->error;

    int status = open_session(tls);
    if (status < 0) {
        AUTO_FREE char *text = xasprintf("GnuTLS cannot begin a session (%s); check that this "
                                         "machine's cryptographic policy allows TLS 1.3",
                                         gnutls_strerror(status));
        return fail(tls, text);
    }
    tls->xid = ++client->last_xid;
    starttls_put_call(&tls->output, tls->xid, client->program, client->version);
    tls->stage = STAGE_ASKING;
    return 0;
}

static int take_answer(struct rpc_tls *tls)
{
    struct rpc_bytes record;
    size_t size;
    char *room = records_room(&tls->answer, &size);
    int error = write_socket(tls);
    ssize_t count = error ? error : socket_receive(tls->fd, room, size);

    if (count < 0)
        return count;
    records_add(&tls->answer, count);

    enum rpc_record_status status = records_take(&tls->answer, &record);
    if (status != RECORD_READY)
        return status == RECORD_INCOMPLETE ? -EAGAIN : FAILURE_GARBLED;
    switch (starttls_get_answer(record, tls->xid)) {
    case STARTTLS_AGREED:
        break;
    case STARTTLS_DECLINED:
        return fail(tls, "it does not offer TLS; turn that on at the server (Linux needs 6.4 and "
                         "tlshd), or leave out xprtsec to go unencrypted");
    case STARTTLS_NO_SUCH_PROGRAM:
        return FAILURE_NOT_REGISTERED;
    case STARTTLS_GARBLED:
        return FAILURE_GARBLED;
    }
    /* It is our turn to speak, so no honest server has sent more. */
    if (tls->answer.next < tls->answer.end)
        return fail(tls, "it went on in the clear after agreeing to TLS; check what stands between "
                         "here and there");
    records_trim(&tls->answer);
    tls->stage = STAGE_SHAKING_HANDS;
    return 0;
}

static int shake_hands(struct rpc_tls *tls)
{
    int error = read_socket(tls), status;

    if (error == 0 || error == -EAGAIN) {
        do
            status = gnutls_handshake(tls->session);
        while (status < 0 && !gnutls_error_is_fatal(status) && tls->taken < tls->received);
        if (status < 0 && gnutls_error_is_fatal(status))
            return fail_with_status(tls, status);
        if (status == 0)
            tls->stage = STAGE_SECURE;
        error = write_socket(tls);
    }
    /* Linux's server agrees to TLS whether or not it has anybody to shake hands. */
    if (error == -ECONNRESET || error == -EPIPE)
        return fail(tls, "it agreed to TLS and then hung up; check that tlshd, or its like, runs "
                         "on the server and has a certificate");
    return error || tls->stage == STAGE_SECURE ? error : -EAGAIN;
}

int tls_negotiate(struct rpc_tls *tls)
{
    int error = 0;

    if (tls->stage == STAGE_LOADING)
        error = ask(tls);
    if (!error && tls->stage == STAGE_ASKING)
        error = take_answer(tls);
    return error ? error : shake_hands(tls);
}

ssize_t tls_receive(struct rpc_tls *tls, char *room, size_t size)
{
    int error = tls_has_input(tls) ? 0 : read_socket(tls);

    if (error)
        return error;

    ssize_t count = gnutls_record_recv(tls->session, room, size);
    if (count >= 0)
        return count ? count : -ECONNRESET;
    return gnutls_error_is_fatal(count) ? fail_with_status(tls, count) : -EAGAIN;
}

/*
 * A server judges our certificate after our half of the handshake is over. So its refusal may lie
 * unread when a write finds that it has hung up.
 */
static int explain_hang_up(struct rpc_tls *tls, int error)
{
    char dropped[256];
    ssize_t count;

    do
        count = tls_receive(tls, dropped, sizeof(dropped));
    while (count == -EAGAIN && tls_has_input(tls));
    return count == FAILURE_TLS ? FAILURE_TLS : error;
}

ssize_t tls_send(struct rpc_tls *tls, const char *bytes, size_t size)
{
    size_t sent = 0;
    int error;

    while (!(error = write_socket(tls)) && !tls_has_output(tls) && sent < size) {
        while (sent < size && tls->output.used < BATCH_SIZE) {
            ssize_t count = gnutls_record_send(tls->session, bytes + sent, size - sent);

            if (count < 0)
                return fail_with_status(tls, count);
            sent += count;
        }
    }
    return error ? explain_hang_up(tls, error) : (ssize_t)sent;
}

void tls_trim(struct rpc_tls *tls)
{
    if (!tls_has_output(tls)) {
        free(tls->output.bytes);
        tls->output = (struct rpc_writer){0};
    }
    if (tls->taken == tls->received) {
        free(tls->input);
        tls->input = NULL;
    }
}

struct rpc_tls *tls_new(struct rpc_client *client, int fd, struct loop_task *keys_loaded)
{
    struct rpc_tls *tls = xzalloc(sizeof(*tls));

    tls->client = client;
    tls->fd = fd;
    tls->name = name_to_check(client->config->host);
    tls->waiter.task = keys_loaded;
    tls->keys = tls_keys_get(client, &tls->waiter);
    return tls;
}

void tls_free(struct rpc_tls *tls)
{
    if (tls->stage == STAGE_SECURE && !tls_has_output(tls) &&
        gnutls_bye(tls->session, GNUTLS_SHUT_WR) == 0)
        write_socket(tls);
    if (tls->session)
        gnutls_deinit(tls->session);
    tls_keys_put(tls->client, tls->keys, &tls->waiter);
    free(tls->answer.bytes);
    free(tls->output.bytes);
    free(tls->input);
    free(tls->name);
    free(tls);
}

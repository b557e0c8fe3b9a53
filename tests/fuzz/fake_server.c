#include "fake_server.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define NFS4_ERROR_BASE 10000

enum damage {
    INTACT,
    LOST,
    FAILED,
    ANY_WORD,
    SMALL_WORD,
    STATUS_WORD,
    FAILED_OPERATION,
    CUT_SHORT,
    DAMAGE_COUNT,
};

struct rpc_client {
    struct loop *loop;
    uint32_t program, version;
    struct list calls;
    struct loop_task answer;
    struct rpc_hooks hooks;
    struct wire wire;
    struct rpc_writer message; /* the current call */
    uint32_t called_program, procedure;
    bool was_sent;
};

static const uint8_t *input;
static size_t input_left;

void input_start(const uint8_t *data, size_t size)
{
    input = data;
    input_left = size;
}

uint8_t input_byte(void)
{
    return input_left > 0 ? (input_left--, *input++) : 0;
}

bool input_is_over(void)
{
    return input_left == 0;
}

static uint32_t input_word(void)
{
    uint32_t word = 0;

    for (int i = 0; i < 4; i++)
        word = word << 8 | input_byte();
    return word;
}

static uint32_t input_status(void)
{
    uint8_t byte = input_byte();

    return byte < 128 ? byte : NFS4_ERROR_BASE + byte - 128;
}

/* Applies damage until the input says to stop, and returns what stopped it. */
static enum damage damage_wire(struct wire *wire)
{
    enum damage damage;

    while ((damage = input_byte() % DAMAGE_COUNT) > FAILED && wire->count > 0) {
        size_t place = input_byte() % wire->count;

        if (damage == CUT_SHORT)
            wire->count = place;
        else if (damage == FAILED_OPERATION)
            wire->words[0] = wire->words[place] = htonl(input_status());
        else if (damage == STATUS_WORD)
            wire->words[place] = htonl(input_status());
        else
            wire->words[place] = htonl(damage == ANY_WORD ? input_word() : input_byte());
    }
    return damage;
}

static void deliver(struct rpc_client *client, struct rpc_call *call)
{
    /* Of the exact size, so that the sanitizer sees any read past its end. */
    size_t size = 4 * client->wire.count;
    AUTO_FREE char *bytes = memcpy(xmalloc(max_u64(size, 1)), client->wire.words, size);

    call->done(call, 0, &(struct rpc_reader){bytes, size, false});
}

static void answer_calls(struct loop_task *task)
{
    struct rpc_client *client = container_of(task, struct rpc_client, answer);

    for (struct list *link; (link = list_pop(&client->calls));) {
        struct rpc_call *call = container_of(link, struct rpc_call, link);

        client->was_sent = false;
        call->client = client;
        call->send(call);
        if (!client->was_sent)
            continue;

        enum damage damage = damage_wire(&client->wire);
        if (damage == LOST) {
            call->resent = true;
            if (client->hooks.disconnected)
                client->hooks.disconnected(client->hooks.owner);
            rpc_submit(client, call);
            if (client->hooks.connected)
                client->hooks.connected(client->hooks.owner, true);
        } else if (damage == FAILED) {
            call->done(call, input_byte() % 2 ? -EOPNOTSUPP : -ETIMEDOUT, NULL);
        } else {
            deliver(client, call);
        }
    }
}

struct rpc_writer *rpc_begin_in(struct rpc_call *call, uint32_t program, uint32_t procedure)
{
    struct rpc_client *client = call->client;
    const uint32_t header[] = {1, 0, 2, program, client->version, procedure, 0, 0, 0, 0};

    client->called_program = program;
    client->procedure = procedure;
    client->message.used = 0;
    for (size_t i = 0; i < ARRAY_SIZE(header); i++)
        xdr_put_u32(&client->message, header[i]);
    return &client->message;
}

struct rpc_writer *rpc_begin(struct rpc_call *call, uint32_t procedure)
{
    return rpc_begin_in(call, call->client->program, procedure);
}

void rpc_send(struct rpc_call *call)
{
    struct rpc_client *client = call->client;

    client->was_sent = true;
    client->wire.count = 0;
    plausible_reply(&client->wire, client->called_program, client->version, client->procedure,
                    &client->message);
}

void rpc_submit(struct rpc_client *client, struct rpc_call *call)
{
    list_append(&client->calls, &call->link);
    loop_defer(client->loop, &client->answer);
}

void rpc_submit_later(struct rpc_client *client, struct rpc_call *call)
{
    rpc_submit(client, call);
}

static struct rpc_client *client_new(struct loop *loop, uint32_t program, uint32_t version)
{
    struct rpc_client *client = xzalloc(sizeof(*client));

    client->loop = loop;
    client->program = program;
    client->version = version;
    client->wire.file_type = NF3DIR;
    client->answer.run = answer_calls;
    list_init(&client->calls);
    return client;
}

int rpc_client_new(struct loop *loop, const struct nfs_config *config, uint32_t program,
                   uint32_t version, uint16_t port, struct rpc_client **client,
                   struct log_complaint *complaint)
{
    (void)config, (void)port, (void)complaint;
    *client = client_new(loop, program, version);
    return 0;
}

struct rpc_client *rpc_client_new_beside(const struct rpc_client *client, uint32_t program,
                                         uint32_t version, uint16_t port)
{
    (void)port;
    return client_new(client->loop, program, version);
}

void rpc_client_free(struct rpc_client *client)
{
    if (!client)
        return;
    for (struct list *link; (link = list_pop(&client->calls));) {
        struct rpc_call *call = container_of(link, struct rpc_call, link);
        call->done(call, -ESHUTDOWN, NULL);
    }
    list_remove(&client->answer.link);
    free(client->message.bytes);
    free(client);
}

void rpc_client_set_hooks(struct rpc_client *client, const struct rpc_hooks *hooks)
{
    client->hooks = *hooks;
}

void rpc_client_set_flavour(struct rpc_client *client, enum nfs_flavour flavour)
{
    (void)client, (void)flavour;
}

bool rpc_knows(struct rpc_client *client, uid_t uid)
{
    (void)client, (void)uid;
    return true;
}

void rpc_authenticate(struct rpc_client *client, struct backend_op *op)
{
    (void)client, (void)op;
    abort();
}

void rpc_client_mounted(struct rpc_client *client)
{
    client->wire.file_type = NF3REG;
}

void rpc_client_status(const struct rpc_client *client, struct backend_status *status)
{
    (void)client;
    *status = (struct backend_status){.reachable = true};
}

void rpc_wait(struct rpc_client *client, const bool *finished)
{
    while (!*finished)
        loop_run_once(client->loop, LOOP_FOREVER);
}

void rpc_server_address(const struct rpc_client *client, char text[RPC_ADDRESS_TEXT_MAX])
{
    (void)client;
    text[0] = '\0';
}

const char *rpc_describe(const struct rpc_client *client, int error)
{
    (void)client;
    return strerror(-error);
}

const char *rpc_port_advice(const struct rpc_client *client)
{
    (void)client;
    return "";
}

int rpc_complain(const struct rpc_client *client, int error, struct log_complaint *complaint)
{
    (void)client;
    return complain(complaint, error, "failed");
}

int rpc_complain_of_refusal(const struct rpc_client *client, struct log_complaint *complaint)
{
    return rpc_complain(client, -EACCES, complaint);
}

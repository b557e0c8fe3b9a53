/*
 * Owns each user's ticket and contexts, and the calls that wait for them. Users share nothing, so
 * one who waits for a KDC holds up no other. Events only record what has happened; review() then
 * works out what the user needs next.
 *
 * That a user has no ticket is never remembered. A call fails only on the word of a search that
 * began after it came, so whatever follows kinit succeeds. The exception is a search that takes
 * long. A call has its place in windows and sessions that others need, and cannot wait for that.
 */
#include "rpc/gss/users.h"

#include "rpc/gss/context.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define CONTEXTS_MAX 64
#define REFUSALS_MAX 4
#define RETRY_INTERVAL SECOND
#define SEARCH_PATIENCE (3 * SECOND)
/* RFC 2203 ends a context at 2^31. */
#define SEQUENCE_MAX 0x7fff0000

struct rpc_gss {
    struct rpc_security security;
    struct rpc_client *client;
    struct table users;
    gss_buffer_desc plain; /* the latest reply that was decrypted */
};

struct rpc_gss_user {
    struct table_link by_uid;
    struct rpc_client *client;
    uid_t uid;

    struct rpc_ticket ticket;
    bool is_proven;    /* the server has accepted it, or the one that it has replaced */
    bool has_run_out;  /* the last one was used to its end */
    uint64_t renew_at; /* when to look for a later one */
    struct rpc_login login;
    struct rpc_ticket_search *search;
    uint64_t search_began;
    char *trouble; /* what was last logged, until things work again */

    struct list contexts;
    unsigned greetings; /* in flight */
    bool growth_failed;

    struct list waiting;  /* calls */
    struct list searched; /* those that were waiting when the search began */
    struct list stalled;  /* those that cannot fail, until the next try */
    struct loop_task review;
    struct loop_timer retry;
};

struct rpc_gss_supply {
    unsigned contexts, capacity, room;
    struct rpc_gss_context *roomiest;
};

static struct rpc_gss *gss_of(struct rpc_security *security)
{
    return container_of(security, struct rpc_gss, security);
}

static void wake(struct rpc_gss_user *user)
{
    loop_defer(user->client->loop, &user->review);
}

static bool has_ticket(const struct rpc_gss_user *user)
{
    return loop_now(user->client->loop) < user->ticket.ends_at;
}

static void retire_contexts(struct rpc_gss_user *user)
{
    list_for_each (context, &user->contexts, struct rpc_gss_context, link)
        context->is_retired = true;
    wake(user);
}

static int64_t wall_seconds(const struct rpc_gss_user *user, uint64_t later)
{
    return (loop_wall_clock(user->client->loop) + (int64_t)later) / (int64_t)SECOND;
}

static void note_login(struct rpc_gss_user *user)
{
    const char *principal = user->ticket.principal;
    uint64_t now = loop_now(user->client->loop);

    if (user->login.principal && strcmp(user->login.principal, principal) != 0)
        log_notice("uid %u is now %s, and no longer %s", user->uid, principal,
                   user->login.principal);
    free(user->login.principal);
    user->login = (struct rpc_login){xstrdup(principal),
                                     wall_seconds(user, max_u64(user->ticket.ends_at, now) - now)};
    user->is_proven = true;
}

static void drop_ticket(struct rpc_gss_user *user)
{
    if (has_ticket(user) && user->is_proven)
        user->login.until = wall_seconds(user, 0);
    ticket_clear(&user->ticket);
    user->is_proven = false;
    retire_contexts(user);
}

static void report_trouble(struct rpc_gss_user *user, const char *cause)
{
    struct rpc_client *client = user->client;

    if (user->trouble && strcmp(user->trouble, cause) == 0)
        return;
    free(user->trouble);
    user->trouble = xstrdup(cause);
    if (client->mounted) {
        log_warning("uid %u cannot use Kerberos with %s: %s", user->uid, client->config->host,
                    cause);
    } else {
        free(client->kerberos_trouble);
        client->kerberos_trouble = xstrdup(cause);
    }
}

static void report_success(struct rpc_gss_user *user)
{
    if (user->trouble)
        log_notice("uid %u has a Kerberos ticket for %s now", user->uid,
                   user->client->config->host);
    free(user->trouble);
    user->trouble = NULL;
}

static void fail_calls(struct rpc_gss_user *user, struct list *calls, int error)
{
    struct rpc_client *client = user->client;
    struct list failing;

    list_init(&failing);
    list_splice(&failing, calls);
    for (struct list *link; (link = list_pop(&failing));) {
        struct rpc_call *call = container_of(link, struct rpc_call, link);

        if (error_is_about_ticket(error) && call->may_be_own &&
            user->uid != client->own_credentials->uid) {
            call->is_own = true;
            rpc_submit(client, call);
        } else if (call->hard && !client->closing) {
            list_append(&user->stalled, link);
        } else {
            call->done(call, error, NULL);
        }
    }
    wake(user);
}

static void take_ticket(struct rpc_gss_user *user, struct rpc_ticket *ticket)
{
    /* The same end, but for rounding, means that the user has renewed nothing. */
    if (has_ticket(user) && ticket->ends_at <= user->ticket.ends_at + 2 * SECOND) {
        ticket_clear(ticket);
        return;
    }
    user->is_proven &= has_ticket(user);
    ticket_clear(&user->ticket);
    user->ticket = *ticket;
    user->has_run_out = false;
    retire_contexts(user);
}

static void search_ended(void *owner, int error, struct rpc_ticket *ticket, const char *cause)
{
    struct rpc_gss_user *user = owner;
    uint64_t now = loop_now(user->client->loop);

    user->search = NULL;
    wake(user);
    if (!error)
        take_ticket(user, ticket);
    if (has_ticket(user) || !error) {
        uint64_t left = max_u64(user->ticket.ends_at, now) - now;

        user->renew_at = now + max_u64(SECOND, left - left / 8);
        list_splice(&user->searched, &user->waiting);
        list_splice(&user->waiting, &user->searched);
        return;
    }
    /* A keyring forgets a ticket when it expires. */
    if (error == -ENOKEY && user->has_run_out) {
        error = -EKEYEXPIRED;
        cause = TICKET_HAS_EXPIRED;
    }
    report_trouble(user, cause);
    if (error != -EKEYEXPIRED && (error != -EAGAIN || user->client->mounted))
        error = -ENOKEY;
    fail_calls(user, &user->searched, error);
}

static void start_search(struct rpc_gss_user *user)
{
    user->search_began = loop_now(user->client->loop);
    user->search = ticket_search_start(user->client, user->uid, &user->login, search_ended, user);
}

static void take_impatient(struct list *impatient, struct list *calls)
{
    list_for_each (call, calls, struct rpc_call, link) {
        if (!call->outwaits_kdc) {
            list_remove(&call->link);
            list_append(impatient, &call->link);
        }
    }
}

static void wait_for_ticket(struct rpc_gss_user *user)
{
    struct list impatient;

    if (!user->search) {
        list_splice(&user->searched, &user->waiting);
        start_search(user);
    }
    if (!user->client->mounted ||
        loop_now(user->client->loop) < user->search_began + SEARCH_PATIENCE)
        return;
    list_init(&impatient);
    take_impatient(&impatient, &user->searched);
    take_impatient(&impatient, &user->waiting);
    if (list_is_empty(&impatient))
        return;
    /* A KDC that stays away would otherwise be logged in two ways, by turns. */
    if (!user->trouble)
        report_trouble(user, "the KDC is slow to answer; try again in a moment");
    fail_calls(user, &impatient, user->has_run_out ? -EKEYEXPIRED : -ENOKEY);
}

static struct rpc_gss_supply supply_of(const struct rpc_gss_user *user)
{
    struct rpc_gss_supply supply = {0};
    uint32_t most = 0;

    list_for_each (context, &user->contexts, struct rpc_gss_context, link) {
        uint32_t room = min_u64(context_room(context), UINT16_MAX);

        supply.contexts += context_capacity(context) > 0;
        supply.capacity += min_u64(context_capacity(context), UINT16_MAX);
        supply.room += room;
        if (room > most) {
            most = room;
            supply.roomiest = context;
        }
    }
    return supply;
}

/* `cause` is NULL if the server was not reached. */
static void end_greeting(struct rpc_gss_context *context, int error, const char *cause)
{
    struct rpc_gss_user *user = context->user;
    bool counts = !context->is_retired;

    user->greetings--;
    wake(user);
    if (!error) {
        note_login(user);
        return;
    }
    context_free(context);
    user->growth_failed |= counts;
    if (!counts || user->greetings > 0 || supply_of(user).contexts > 0 || !has_ticket(user))
        return;
    if (cause) {
        /* The server may have a new key since the ticket was issued. */
        bool deserves_another = user->is_proven;
        AUTO_FREE char *trouble = xasprintf(
            "the server does not accept the ticket (%s); check its keytab and its clock", cause);

        drop_ticket(user);
        if (deserves_another)
            return;
        report_trouble(user, trouble);
    }
    fail_calls(user, &user->waiting, error);
}

static void send_greeting(struct rpc_call *call)
{
    struct rpc_gss_context *context = container_of(call, struct rpc_gss_context, greeting);
    AUTO_RELEASE gss_buffer_desc token = GSS_C_EMPTY_BUFFER;
    AUTO_FREE char *cause = NULL;

    if (context->is_retired ||
        (cause = context_make_token(context, &context->user->ticket, &token))) {
        end_greeting(context, -ENOKEY, cause);
        return;
    }
    call->client->sending.context = context;
    xdr_put_bytes(rpc_begin(call, 0), token.value, token.length);
    rpc_send(call);
}

static void greeting_done(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct rpc_gss_context *context = container_of(call, struct rpc_gss_context, greeting);
    AUTO_FREE char *cause = NULL;
    /* A soft mount gives EIO also for a server that is away, which has refused nothing. */
    bool is_faulty = error == -EIO && call->client->troubled_count == 0;

    if (!error && !context->is_retired)
        cause = context_take_reply(context, &context->user->ticket, results);
    else if (error == -EACCES || error == -EOPNOTSUPP || is_faulty)
        cause = xstrdup("it gives no reason");
    end_greeting(context, cause || context->is_retired ? -ENOKEY : error, cause);
}

/* Contexts are added before the room runs out, and each round doubles their number. */
static void grow_if_short(struct rpc_gss_user *user, struct rpc_gss_supply supply)
{
    if (user->greetings > 0 || supply.room > supply.capacity / 2 ||
        (user->growth_failed && supply.contexts > 0))
        return;
    user->growth_failed = false;
    for (unsigned count = supply.contexts;
         count < min_u64(max_u64(2 * (uint64_t)supply.contexts, 1), CONTEXTS_MAX); count++) {
        struct rpc_gss_context *context = context_new(user, user->client->flavour);

        context->greeting = (struct rpc_call){
            .send = send_greeting, .done = greeting_done, .needs_no_ticket = true};
        list_append(&user->contexts, &context->link);
        user->greetings++;
        rpc_submit(user->client, &context->greeting);
    }
}

static void review(struct loop_task *task)
{
    struct rpc_gss_user *user = container_of(task, struct rpc_gss_user, review);

    if (user->ticket.credential && !has_ticket(user)) {
        user->has_run_out = user->is_proven;
        drop_ticket(user);
    }
    list_for_each (context, &user->contexts, struct rpc_gss_context, link)
        if (context->is_retired && context->window && list_is_empty(&context->in_flight))
            context_free(context);

    bool has_calls = !list_is_empty(&user->waiting) || !list_is_empty(&user->searched);
    if ((has_calls || !list_is_empty(&user->stalled) || user->growth_failed) &&
        !timer_is_running(&user->retry))
        loop_start_timer(user->client->loop, &user->retry, RETRY_INTERVAL);
    if (!has_calls)
        return;
    if (!has_ticket(user)) {
        wait_for_ticket(user);
        return;
    }

    struct rpc_gss_supply supply = supply_of(user);
    grow_if_short(user, supply);
    list_splice(&user->waiting, &user->stalled);
    for (struct list *link; supply.room-- > 0 && (link = list_pop(&user->waiting));)
        rpc_submit(user->client, container_of(link, struct rpc_call, link));
}

static void try_again(struct loop_timer *timer)
{
    struct rpc_gss_user *user = container_of(timer, struct rpc_gss_user, retry);

    user->growth_failed = false;
    list_splice(&user->waiting, &user->stalled);
    wake(user);
}

static struct rpc_gss_user *user_find(const struct rpc_gss *gss, uid_t uid)
{
    struct table_link *link = table_find(&gss->users, uid);

    return link ? container_of(link, struct rpc_gss_user, by_uid) : NULL;
}

static struct rpc_gss_user *user_of(struct rpc_gss *gss, const struct rpc_call *call)
{
    uid_t uid =
        (call->credentials && !call->is_own ? call->credentials : gss->client->own_credentials)
            ->uid;
    struct rpc_gss_user *user = user_find(gss, uid);

    if (user)
        return user;
    user = xzalloc(sizeof(*user));
    user->client = gss->client;
    user->uid = uid;
    user->review.run = review;
    user->retry.expired = try_again;
    list_init(&user->contexts);
    list_init(&user->waiting);
    list_init(&user->searched);
    list_init(&user->stalled);
    table_insert(&gss->users, &user->by_uid, uid);
    return user;
}

bool gss_users_include(struct rpc_security *security, uid_t uid)
{
    const struct rpc_gss_user *user = user_find(gss_of(security), uid);

    return user && user->is_proven && has_ticket(user);
}

static struct rpc_gss_context *admit(struct rpc_security *security, struct rpc_call *call)
{
    struct rpc_gss_user *user = user_of(gss_of(security), call);
    struct rpc_gss_supply supply = supply_of(user);

    if (call->refusals >= REFUSALS_MAX) {
        struct list refused;

        call->refusals = 0;
        list_init(&refused);
        list_append(&refused, &call->link);
        report_trouble(user, "the server refuses calls under contexts that it has just made; "
                             "check its clock and its log");
        drop_ticket(user);
        fail_calls(user, &refused, -ENOKEY);
        return NULL;
    }
    if (!has_ticket(user) || !supply.roomiest) {
        list_insert_after(call->lane == LANE_METADATA ? &user->waiting : user->waiting.prev,
                          &call->link);
        wake(user);
        return NULL;
    }
    /* A ticket that is renewed in time makes no call wait for the KDC. */
    if (!user->search && loop_now(user->client->loop) >= user->renew_at)
        start_search(user);
    grow_if_short(user, supply);
    /* This call may have been given room that it will not use. */
    if (!list_is_empty(&user->waiting))
        wake(user);
    return supply.roomiest;
}

static void seal(struct rpc_call *call, struct rpc_writer *writer)
{
    const struct rpc_client *client = call->client;
    struct rpc_gss_context *context = call->context = client->sending.context;

    if (call == &context->greeting)
        return;
    call->sequence = context->next_sequence++;
    context->is_retired |= context->next_sequence > SEQUENCE_MAX;
    list_append(&context->in_flight, &call->window_link);
    context_seal(context, call->sequence, writer, client->sending.xid_at,
                 client->sending.arguments_at);
}

static void leave_window(struct rpc_call *call)
{
    struct rpc_gss_context *context = call->context;

    list_remove(&call->window_link);
    call->context = NULL;
    if (context->is_retired || !list_is_empty(&context->user->waiting))
        wake(context->user);
}

static int open_reply(struct rpc_call *call, struct rpc_reader *reader)
{
    struct rpc_gss_context *context = call->context;
    struct rpc_reply_header header;
    int error;

    if (call == &context->greeting) {
        error = message_get_header(reader, &header);
        context->verifier = header.verifier;
    } else {
        error =
            context_open(context, call->sequence, reader, &gss_of(call->client->security)->plain);
    }
    if (error == FAILURE_GARBLED) {
        log_warning("a message to or from %s has failed its Kerberos check, and is not used",
                    call->client->config->host);
        return error;
    }
    /* A server that has forgotten one has most likely restarted, and forgotten all. */
    if (error == RPCSEC_REFUSED && !context->is_retired)
        retire_contexts(context->user);
    call->refusals = error == RPCSEC_REFUSED ? call->refusals + 1 : 0;
    if (!error && call != &context->greeting)
        report_success(context->user);
    leave_window(call);
    return error;
}

/* Whether the server has seen the copy's number is unknown, and so is where its window stands. */
static void lose(struct rpc_call *call)
{
    call->context->is_retired |= call != &call->context->greeting;
    leave_window(call);
}

static void user_free(struct rpc_gss_user *user)
{
    list_splice(&user->waiting, &user->searched);
    list_splice(&user->waiting, &user->stalled);
    fail_calls(user, &user->waiting, -ESHUTDOWN);
    if (user->search)
        ticket_search_abandon(user->search);
    list_for_each (context, &user->contexts, struct rpc_gss_context, link)
        context_free(context);
    ticket_clear(&user->ticket);
    list_remove(&user->review.link);
    loop_stop_timer(user->client->loop, &user->retry);
    free(user->login.principal);
    free(user->trouble);
    free(user);
}

static void free_all(struct rpc_security *security)
{
    struct rpc_gss *gss = gss_of(security);

    table_for_each (link, &gss->users) {
        table_remove(&gss->users, link);
        user_free(container_of(link, struct rpc_gss_user, by_uid));
    }
    table_trim(&gss->users);
    release_buffer(&gss->plain);
    free(gss);
}

struct rpc_security *gss_users_new(struct rpc_client *client)
{
    struct rpc_gss *gss = xzalloc(sizeof(*gss));

    gss->security = (struct rpc_security){.admit = admit,
                                          .put_credential = context_put_credential,
                                          .seal = seal,
                                          .open = open_reply,
                                          .lose = lose,
                                          .free = free_all};
    gss->client = client;
    return &gss->security;
}

/* The daemon's side of a search for a ticket: runs the child, and takes in its answer. */
#include "rpc/gss/ticket.h"

#include "briskfs/offload.h"

#include <errno.h>
#include <fcntl.h>
#include <gssapi/gssapi_ext.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

struct rpc_ticket_search {
    struct offload offload;
    ticket_found *found;
    void *context;
    char *uid, *host, *principal, *until;
    char address[RPC_ADDRESS_TEXT_MAX];
    int failure; /* to run the child, as a positive errno */
    char *answer;
    size_t length;
};

char *describe_gss_status(OM_uint32 major, OM_uint32 minor)
{
    AUTO_RELEASE gss_buffer_desc text = GSS_C_EMPTY_BUFFER;

    gss_display_status(&(OM_uint32){0}, minor ? minor : major,
                       minor ? GSS_C_MECH_CODE : GSS_C_GSS_CODE, GSS_C_NO_OID, &(OM_uint32){0},
                       &text);
    if (text.length == 0)
        return xasprintf("GSS-API status %#x, %d", major, (int)minor);
    return xasprintf("%.*s", (int)text.length, (char *)text.value);
}

void ticket_clear(struct rpc_ticket *ticket)
{
    gss_release_cred(&(OM_uint32){0}, &ticket->credential);
    gss_release_name(&(OM_uint32){0}, &ticket->service);
    free(ticket->principal);
    *ticket = (struct rpc_ticket){0};
}

int ticket_decode(struct rpc_bytes answer, uint64_t now, struct rpc_ticket *ticket, char **cause)
{
    struct rpc_reader reader = xdr_reader_of(answer);
    uint32_t error = xdr_get_u32(&reader), seconds = xdr_get_u32(&reader);
    gss_buffer_desc text = gss_buffer_of(xdr_get_bytes(&reader));
    struct rpc_bytes principal = xdr_get_bytes(&reader);
    gss_buffer_desc exported = gss_buffer_of(xdr_get_bytes(&reader));
    OM_uint32 major, minor;

    if (reader.broken) {
        *cause = xstrdup("the search for a ticket was killed, or took too long; check the KDC");
        return -EAGAIN;
    }
    if (error) {
        *cause = xasprintf("%.*s", (int)text.length, (char *)text.value);
        return error == ENOKEY || error == EKEYEXPIRED || error == EAGAIN ? -(int)error : -EACCES;
    }
    if ((major = gss_import_name(&minor, &text, GSS_KRB5_NT_PRINCIPAL_NAME, &ticket->service)) ||
        (major = gss_import_cred(&minor, &exported, &ticket->credential))) {
        *cause = describe_gss_status(major, minor);
        ticket_clear(ticket);
        return -EACCES;
    }
    ticket->principal = xasprintf("%.*s", (int)principal.length, principal.data);
    ticket->ends_at = now + seconds * SECOND;
    return 0;
}

/* This very program, even if an upgrade has replaced its file. */
static int spawn_finder(struct rpc_ticket_search *search, int output, pid_t *child)
{
    char *arguments[] = {"briskfs",       FINDER_FLAG,       search->uid,   search->host,
                         search->address, search->principal, search->until, NULL};
    posix_spawn_file_actions_t actions;

    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);

    int failure = posix_spawn(child, "/proc/self/exe", &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

static void run_finder(struct offload *offload)
{
    struct rpc_ticket_search *search = container_of(offload, struct rpc_ticket_search, offload);
    int ends[2];
    pid_t child;

    if (pipe2(ends, O_CLOEXEC) < 0) {
        search->failure = errno;
        return;
    }
    search->failure = spawn_finder(search, ends[1], &child);
    close(ends[1]);
    search->answer = xmalloc(FINDER_ANSWER_MAX);
    for (ssize_t count; (count = read(ends[0], search->answer + search->length,
                                      FINDER_ANSWER_MAX - search->length)) > 0;)
        search->length += count;
    close(ends[0]);
    if (!search->failure)
        waitpid(child, NULL, 0);
}

static void finder_ended(struct offload *offload)
{
    struct rpc_ticket_search *search = container_of(offload, struct rpc_ticket_search, offload);
    struct rpc_ticket ticket = {0};
    AUTO_FREE char *cause = NULL;
    int error = -EAGAIN;

    if (search->failure)
        cause = xasprintf("cannot start the search for a ticket: %s", strerror(search->failure));
    else
        error = ticket_decode((struct rpc_bytes){search->answer, search->length},
                              loop_now(offload->loop), &ticket, &cause);
    search->found(search->context, error, &ticket, cause);
}

static void free_search(struct offload *offload)
{
    struct rpc_ticket_search *search = container_of(offload, struct rpc_ticket_search, offload);

    free(search->uid);
    free(search->host);
    free(search->principal);
    free(search->until);
    free(search->answer);
    free(search);
}

struct rpc_ticket_search *ticket_search_start(const struct rpc_client *client, uid_t uid,
                                              const struct rpc_login *login, ticket_found *found,
                                              void *context)
{
    struct rpc_ticket_search *search = xmalloc(sizeof(*search));

    *search = (struct rpc_ticket_search){
        .offload = {.work = run_finder, .done = finder_ended, .free = free_search},
        .found = found,
        .context = context,
        .uid = xasprintf("%u", uid),
        .host = xstrdup(client->config->host),
        .principal = xstrdup(login->principal ? login->principal : ""),
        .until = xasprintf("%lld", (long long)login->until),
        .failure = EAGAIN,
    };
    host_spell_address(client->host, search->address);
    offload_start(client->loop, &search->offload);
    return search;
}

void ticket_search_abandon(struct rpc_ticket_search *search)
{
    offload_abandon(&search->offload);
}

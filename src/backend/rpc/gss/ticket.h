/*
 * A user's ticket for the NFS service. Finding one reads that user's files and keyrings, and may
 * wait long for a KDC. So a child process does it, as that user. What comes back holds the one
 * ticket and its key, from which contexts can be made with no further waiting.
 */
#pragma once

#include "rpc/internal.h"

#include <gssapi/gssapi_krb5.h>

/* Followed by a uid, the server's name and address, and the two members of a struct rpc_login. */
#define FINDER_FLAG "--find-ticket"

/*
 * The child answers in XDR: an errno, the seconds for which the ticket may be used, the service's
 * principal or else what is wrong, the user's principal, and the exported credential.
 */
#define FINDER_ANSWER_MAX ((size_t)1 << 20)

#define TICKET_HAS_EXPIRED "the ticket has expired; run kinit"

struct rpc_ticket {
    gss_cred_id_t credential;
    gss_name_t service;
    char *principal;
    uint64_t ends_at;
};

/*
 * Whom the server has taken a user for. Their open files and unwritten data must not pass to
 * another principal whose cache is lying about. So another counts only if it has logged in since.
 */
struct rpc_login {
    char *principal; /* NULL at first */
    int64_t until;   /* in seconds since the epoch */
};

struct rpc_ticket_search;

/*
 * `error` is 0, or:
 *   -ENOKEY       the user has no ticket
 *   -EKEYEXPIRED  the user has only expired ones
 *   -EAGAIN       no KDC has answered
 *   -EACCES       anything else
 * The callee takes over the ticket. `cause` is for people, and ends in the remedy.
 */
typedef void ticket_found(void *context, int error, struct rpc_ticket *ticket, const char *cause);

struct rpc_ticket_search *ticket_search_start(const struct rpc_client *client, uid_t uid,
                                              const struct rpc_login *login, ticket_found *found,
                                              void *context);
/* Before `found`. */
void ticket_search_abandon(struct rpc_ticket_search *search);
/* Makes a ticket of the child's answer. The caller frees `*cause`. */
int ticket_decode(struct rpc_bytes answer, uint64_t now, struct rpc_ticket *ticket, char **cause);
/* Leaves it zeroed, which is no ticket. */
void ticket_clear(struct rpc_ticket *ticket);
/* What GSS-API says of a status. The caller frees it. */
char *describe_gss_status(OM_uint32 major, OM_uint32 minor);

static inline gss_buffer_desc gss_buffer_of(struct rpc_bytes bytes)
{
    return (gss_buffer_desc){.length = bytes.length, .value = (void *)bytes.data};
}

static inline void release_buffer(gss_buffer_desc *buffer)
{
    gss_release_buffer(&(OM_uint32){0}, buffer);
}

/* Marks a buffer that GSS-API has filled, to be released when it leaves its scope. */
#define AUTO_RELEASE __attribute__((cleanup(release_buffer)))

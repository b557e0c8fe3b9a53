/* The child that finds one user's ticket for one server; ticket.h says what it answers. */
#include "rpc/gss/finder.h"

#include "rpc/gss/ticket.h"

#include <errno.h>
#include <grp.h>
#include <gssapi/gssapi_ext.h>
#include <linux/keyctl.h>
#include <pwd.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Longer than the library waits for a KDC. */
#define PATIENCE_SECONDS 45
#define NOBODY 65534

static _Noreturn void answer(int error, uint32_t seconds, const char *text, const char *principal,
                             const gss_buffer_desc *exported)
{
    struct rpc_writer writer = {0};

    xdr_put_u32(&writer, error);
    xdr_put_u32(&writer, seconds);
    xdr_put_string(&writer, text);
    xdr_put_string(&writer, principal);
    xdr_put_bytes(&writer, exported->value, exported->length);
    _exit(fwrite(writer.bytes, 1, writer.used, stdout) != writer.used || fflush(stdout) != 0);
}

static _Noreturn void give_up(int error, const char *cause)
{
    answer(error, 0, cause, "", &(gss_buffer_desc)GSS_C_EMPTY_BUFFER);
}

/* Nothing that points to the daemon's own tickets may come along. */
static void become(uid_t uid)
{
    const struct passwd *user = getpwuid(uid);
    gid_t gid = user ? user->pw_gid : NOBODY;

    if (setgroups(0, NULL) < 0 || setresgid(gid, gid, gid) < 0 || setresuid(uid, uid, uid) < 0)
        give_up(EACCES, "only a mount that root has made can use other users' tickets");
    unsetenv("KRB5CCNAME");
    unsetenv("KRB5_CLIENT_KTNAME");
    /* A process that may not use keyrings cannot read the one that it has inherited either. */
    if (syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL) < 0 && errno != ENOSYS &&
        errno != EPERM)
        give_up(EAGAIN, xasprintf("cannot make a keyring: %s", strerror(errno)));
}

/* As with rpc.gssd, only a full name is taken as it was typed. */
static const char *server_name(const char *host, const char *address)
{
    static const struct addrinfo numeric = {.ai_flags = AI_NUMERICHOST};
    static char name[NI_MAXHOST];
    struct addrinfo *found;

    if (strchr(host, '.') && getaddrinfo(host, NULL, &numeric, &found) != 0)
        return host;
    if (getaddrinfo(address, NULL, &numeric, &found) == 0 &&
        getnameinfo(found->ai_addr, found->ai_addrlen, name, sizeof(name), NULL, 0, NI_NAMEREQD) ==
            0)
        return name;
    return host;
}

static void check(krb5_context library, krb5_error_code code)
{
    if (code)
        give_up(EACCES,
                xasprintf("%s; check /etc/krb5.conf", krb5_get_error_message(library, code)));
}

static _Noreturn void hand_over(krb5_context library, krb5_creds *ticket)
{
    krb5_ccache cache = memory_cache_new(library, ticket->client);
    gss_buffer_desc exported;
    gss_cred_id_t credential;
    OM_uint32 major, minor;
    krb5_ticket *decoded;
    char *service, *principal;

    /* The name that was asked for may lack a realm. Under the true one, no KDC is asked again. */
    check(library, cache ? krb5_decode_ticket(&ticket->ticket, &decoded) : ENOMEM);
    ticket->server = decoded->server;
    check(library, krb5_cc_store_cred(library, cache, ticket));
    check(library, krb5_unparse_name(library, ticket->server, &service));
    check(library, krb5_unparse_name(library, ticket->client, &principal));
    if ((major = gss_krb5_import_cred(&minor, cache, NULL, NULL, &credential)) ||
        (major = gss_export_cred(&minor, credential, &exported)))
        give_up(EACCES, describe_gss_status(major, minor));
    answer(0, seconds_left(library, ticket), service, principal, &exported);
}

static _Noreturn void explain(const struct rpc_finder *finder, const char *host)
{
    if (kdc_is_out_of_reach(finder->failure))
        give_up(EAGAIN, xasprintf("%s; check that the KDC is up", finder->cause));
    if (finder->failure == KRB5KDC_ERR_S_PRINCIPAL_UNKNOWN)
        give_up(EACCES, xasprintf("the KDC does not know nfs/%s; mount the server by the name that "
                                  "its principal has",
                                  host));
    if (finder->failure)
        give_up(EACCES, xasprintf("%s; try kinit%s", finder->cause, getuid() ? "" : " -k"));
    if (finder->saw_expired)
        give_up(EKEYEXPIRED, TICKET_HAS_EXPIRED);
    give_up(ENOKEY, getuid() ? "there is no ticket; run kinit"
                             : "there is no ticket, and the keytab has no key for this machine; "
                               "add host/NAME to /etc/krb5.keytab, or run kinit");
}

void nfs_find_ticket_if_asked(int argc, char **argv)
{
    if (argc != 7 || strcmp(argv[1], FINDER_FLAG) != 0)
        return;

    uid_t uid = strtoul(argv[2], NULL, 10);
    struct rpc_finder finder = {0};
    sigset_t none;

    syscall(__NR_close_range, STDERR_FILENO + 1, ~0U, 0);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    alarm(PATIENCE_SECONDS);
    if (uid != geteuid())
        become(uid);
    prctl(PR_SET_PDEATHSIG, SIGKILL);

    const char *host = server_name(argv[3], argv[4]);
    check(NULL, krb5_init_context(&finder.library));
    check(finder.library,
          krb5_sname_to_principal(finder.library, host, "nfs", KRB5_NT_SRV_HST, &finder.service));
    if (argv[5][0])
        check(finder.library, krb5_parse_name(finder.library, argv[5], &finder.former));
    finder.former_until = strtoll(argv[6], NULL, 10);
    if (krb5_get_default_realm(finder.library, &finder.realm) != 0)
        finder.realm = "";
    if (uid == 0)
        try_machine_keytab(&finder);
    try_caches(&finder);
    try_client_keytab(&finder);
    if (!finder.ticket)
        explain(&finder, host);
    hand_over(finder.library, finder.ticket);
}

/*
 * Connections that open within a short time share one reading of the files. A reconnect never
 * does, so it sees what has been renewed. A client has one thread at most, however long that hangs.
 */
#include "rpc/tls_keys.h"

#include "rpc/internal.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define SHARED_FOR (60 * SECOND)
#define LEAVING_SECONDS 2

/* GnuTLS does not say why it could not open a file. */
static int check_readable(struct rpc_tls_keys *keys, enum rpc_tls_setting setting)
{
    const char *value = keys->config.values[setting];

    if (!value || value[0] != '/' || access(value, R_OK) == 0)
        return 0;
    return complain(&keys->complaint, FAILURE_TLS,
                    "cannot read '%s': %s; correct %s in %s, or let this user read the file", value,
                    strerror(errno), tls_config_key(setting), keys->config.path);
}

/* `count` is how many GnuTLS took from the file, or its error. */
static int check_taken(struct rpc_tls_keys *keys, enum rpc_tls_setting setting, const char *what,
                       int count)
{
    if (count > 0)
        return 0;
    return complain(&keys->complaint, FAILURE_TLS,
                    "'%s' holds no %s in PEM form; convert it, or correct %s in %s",
                    keys->config.values[setting], what, tls_config_key(setting), keys->config.path);
}

/* Unlike tlshd, this never takes the system's store in place of one that is named and missing. */
static int load_authorities(struct rpc_tls_keys *keys)
{
    const char *store = keys->config.values[TLS_TRUSTSTORE];

    if (store)
        return check_taken(
            keys, TLS_TRUSTSTORE, "certificate",
            gnutls_certificate_set_x509_trust_file(keys->credentials, store, GNUTLS_X509_FMT_PEM));
    if (gnutls_certificate_set_x509_system_trust(keys->credentials) > 0)
        return 0;
    return complain(&keys->complaint, FAILURE_TLS,
                    "the system's trust store is empty; install ca-certificates, or set "
                    "x509.truststore under [authenticate.client] in %s",
                    keys->config.path);
}

static int load_revocations(struct rpc_tls_keys *keys)
{
    const char *list = keys->config.values[TLS_CRL];

    if (!list)
        return 0;
    return check_taken(
        keys, TLS_CRL, "revocation list",
        gnutls_certificate_set_x509_crl_file(keys->credentials, list, GNUTLS_X509_FMT_PEM));
}

static int load_own_certificate(struct rpc_tls_keys *keys)
{
    const char *certificate = keys->config.values[TLS_CERTIFICATE];
    const char *key = keys->config.values[TLS_PRIVATE_KEY];

    if (!certificate || !key)
        return complain(&keys->complaint, FAILURE_TLS,
                        "xprtsec=mtls needs a certificate for this machine; set x509.certificate "
                        "and x509.private_key under [authenticate.client] in %s",
                        keys->config.path);
    if (check_readable(keys, TLS_CERTIFICATE) || check_readable(keys, TLS_PRIVATE_KEY))
        return FAILURE_TLS;

    int status = gnutls_certificate_set_x509_key_file(keys->credentials, certificate, key,
                                                      GNUTLS_X509_FMT_PEM);
    if (status >= 0)
        return 0;
    return complain(&keys->complaint, FAILURE_TLS,
                    "cannot use the certificate '%s' with the key '%s' (%s); %s must name a pair "
                    "in PEM form, with no passphrase",
                    certificate, key, gnutls_strerror(status), keys->config.path);
}

static void load(struct offload *offload)
{
    struct rpc_tls_keys *keys = container_of(offload, struct rpc_tls_keys, offload);
    bool failed = tls_config_read(&keys->config, &keys->complaint) ||
                  check_readable(keys, TLS_TRUSTSTORE) || load_authorities(keys) ||
                  check_readable(keys, TLS_CRL) || load_revocations(keys) ||
                  (keys->is_mutual && load_own_certificate(keys));

    keys->error = failed ? FAILURE_TLS : 0;
    sem_post(&keys->work_over);
}

static void loaded(struct offload *offload)
{
    struct rpc_tls_keys *keys = container_of(offload, struct rpc_tls_keys, offload);

    keys->is_loaded = true;
    for (struct list *link; (link = list_pop(&keys->waiters));)
        loop_defer(offload->loop, container_of(link, struct rpc_tls_waiter, link)->task);
}

static void unref(struct rpc_tls_keys *keys)
{
    if (--keys->references > 0)
        return;
    gnutls_certificate_free_credentials(keys->credentials);
    tls_config_free(&keys->config);
    sem_destroy(&keys->work_over);
    free(keys);
}

/* This is on the thread only if the work was abandoned, and then nobody else has a reference. */
static void offload_over(struct offload *offload)
{
    unref(container_of(offload, struct rpc_tls_keys, offload));
}

static struct rpc_tls_keys *start_loading(const struct rpc_client *client)
{
    struct rpc_tls_keys *keys = xzalloc(sizeof(*keys));

    if (gnutls_certificate_allocate_credentials(&keys->credentials) < 0)
        abort();           /* as for any lack of memory */
    keys->error = -ENOMEM; /* unless a thread can be started */
    keys->is_mutual = client->config->xprtsec == XPRTSEC_MTLS;
    keys->references = 2; /* the client's and the offload's */
    keys->begun_at = loop_now(client->loop);
    keys->offload = (struct offload){.work = load, .done = loaded, .free = offload_over};
    list_init(&keys->waiters);
    sem_init(&keys->work_over, 0, 0);
    offload_start(client->loop, &keys->offload);
    return keys;
}

struct rpc_tls_keys *tls_keys_get(struct rpc_client *client, struct rpc_tls_waiter *waiter)
{
    struct rpc_tls_keys *keys = client->tls_keys;

    if (keys && keys->is_loaded &&
        (keys->is_outdated || loop_now(client->loop) - keys->begun_at > SHARED_FOR))
        tls_leave(client);
    if (!client->tls_keys)
        client->tls_keys = start_loading(client);
    keys = client->tls_keys;
    keys->references++;
    if (!keys->is_loaded)
        list_append(&keys->waiters, &waiter->link);
    return keys;
}

void tls_keys_put(struct rpc_client *client, struct rpc_tls_keys *keys,
                  struct rpc_tls_waiter *waiter)
{
    client->tls_keys->is_outdated = true;
    list_remove(&waiter->link);
    unref(keys);
}

void tls_leave(struct rpc_client *client)
{
    struct rpc_tls_keys *keys = client->tls_keys;

    client->tls_keys = NULL;
    if (!keys)
        return;
    if (keys->is_loaded) {
        unref(keys);
        return;
    }
    /* The process may be about to exit, and GnuTLS then frees what the thread is using. */
    sem_timedwait(&keys->work_over, &(struct timespec){.tv_sec = time(NULL) + LEAVING_SECONDS});
    keys->references--;
    offload_abandon(&keys->offload);
}

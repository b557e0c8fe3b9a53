/* What the user is told about the server: at start-up, and when it goes and comes back. */
#include "rpc/codecs.h"
#include "rpc/internal.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define PRIVILEGE_REMEDY "mount as root, or add \"insecure\" to the export's options on the server"

static const char *describe(int failure)
{
    switch (failure) {
    case FAILURE_SILENT:
        return "it does not answer";
    case FAILURE_GARBLED:
        return "its reply makes no sense";
    case FAILURE_NOT_REGISTERED:
        return "the service is not running";
    case FAILURE_NO_RESERVED_PORT:
        return "no privileged port is free here, which noresvport would not need";
    case FAILURE_TLS:
        return "TLS failed";
    case FAILURE_TLS_STALLED:
        return "TLS was not set up in time";
    default:
        return strerror(-failure);
    }
}

static const char *subject_of(const struct rpc_client *client)
{
    return client->program == NLM_PROGRAM ? "the lock service of server" : "server";
}

void report_down(struct rpc_client *client, int failure)
{
    client->down_since = loop_now(client->loop);
    log_warning("%s %s is not responding (%s); %s", subject_of(client), client->config->host,
                describe(failure),
                client->config->soft ? "calls fail when they time out" : "still trying");
}

/* The server may count as down already, for another cause. Each new one is logged once. */
void report_tls_failure(struct rpc_client *client, const char *cause_and_remedy)
{
    struct log_complaint failure;

    complain(&failure, FAILURE_TLS, "no TLS with server %s: %s", client->config->host,
             cause_and_remedy);
    if (client->mounted && strcmp(failure.text, client->tls_failure.text) != 0)
        log_error("%s", failure.text);
    client->tls_failure = failure;
}

void report_up(struct rpc_client *client)
{
    client->tls_failure.text[0] = '\0';
    log_notice("%s %s is responding again, after %" PRIu64 " s", subject_of(client),
               client->config->host,
               (loop_now(client->loop) - client->down_since + SECOND / 2) / SECOND);
}

const char *rpc_describe(const struct rpc_client *client, int error)
{
    return describe(error == -EAGAIN ? client->failure : error);
}

static int word_refusal(const struct rpc_client *client, struct log_complaint *complaint)
{
    const struct nfs_config *config = client->config;

    if (client->used_reserved_port)
        return complain(complaint, -EACCES,
                        "server %s refuses access to %s; check that it exports that path to this "
                        "machine with sec=%s (showmount -e %s)",
                        config->host, config->export_path, nfs_flavour_name(client->flavour),
                        config->host);
    return complain(complaint, -EACCES,
                    "server %s refuses access to %s, probably because it demands a privileged "
                    "port; %s" PRIVILEGE_REMEDY ", and check that it exports that path to this "
                    "machine",
                    config->host, config->export_path,
                    config->source_port == PORT_ANY ? "leave out noresvport and " : "");
}

int rpc_complain_of_refusal(const struct rpc_client *client, struct log_complaint *complaint)
{
    struct log_complaint refusal;
    int error = word_refusal(client, &refusal);

    /* MOUNT goes in the clear whatever the export demands. */
    return complain(complaint, error, "%s%s", refusal.text,
                    client->program == NFS_PROGRAM ? tls_advice(client->config) : "");
}

const char *rpc_port_advice(const struct rpc_client *client)
{
    return client->used_reserved_port ? "" : "; if it demands a privileged port, " PRIVILEGE_REMEDY;
}

int rpc_complain(const struct rpc_client *client, int error, struct log_complaint *complaint)
{
    const char *host = client->config->host;
    bool is_mount = client->program == MOUNT_PROGRAM;
    const char *service = is_mount ? "MOUNT" : "NFS";

    if (client->kerberos_trouble)
        return complain(complaint, error, "cannot mount %s from %s with sec=%s: %s",
                        client->config->export_path, host, nfs_flavour_name(client->flavour),
                        client->kerberos_trouble);
    if (error == FAILURE_TLS)
        return complain(complaint, error, "%s", client->tls_failure.text);
    if (error == -EACCES && client->failure == FAILURE_NO_RESERVED_PORT)
        return complain(complaint, error,
                        "resvport asks for a privileged port, and none is available; mount as "
                        "root, or leave the option out");
    if (error == -EACCES)
        return rpc_complain_of_refusal(client, complaint);
    if (error == -EPROTONOSUPPORT)
        return complain(complaint, error,
                        "server %s does not offer %s version %" PRIu32 " over TCP; check that its "
                        "NFS service is running, or choose another version with vers=",
                        host, service, client->version);
    if (error == -EAGAIN && client->portmapper_failed)
        return complain(complaint, error,
                        "cannot reach the portmapper of server %s on port %d: %s; check that the "
                        "server is up and not behind a firewall, or give port= and mountport=",
                        host, PMAP_PORT, describe(client->failure));
    if (error == -EAGAIN)
        return complain(complaint, error,
                        "cannot reach the %s service of server %s on port %u: %s; check that the "
                        "server is up and not behind a firewall, and the %s option",
                        service, host, client->port, describe(client->failure),
                        is_mount ? "mountport" : "port");
    return complain(complaint, error,
                    "server %s gave no usable %s reply on port %u: %s; check that this is its %s "
                    "port",
                    host, service, client->port, strerror(-error), service);
}

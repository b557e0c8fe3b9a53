#include "in_effect.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static char *format_size(uint64_t bytes)
{
    static const char *const units[] = {"", "K", "M", "G", "T"};
    size_t unit = 0;

    for (; bytes % 1024 == 0 && unit + 1 < ARRAY_SIZE(units); unit++)
        bytes /= 1024;
    return xasprintf("%" PRIu64 "%s", bytes, units[unit]);
}

static char *describe_nfs(const struct nfs_config *nfs, struct backend *backend)
{
    static const char *const transports[] = {
        [XPRTSEC_NONE] = "", [XPRTSEC_TLS] = ",xprtsec=tls", [XPRTSEC_MTLS] = ",xprtsec=mtls"};
    const char *soft = nfs->soft_error == -ETIMEDOUT ? "softerr" : "soft";
    struct backend_status status;

    backend->status(backend, &status);
    return xasprintf(
        "vers=%s,sec=%s,rsize=%zu,wsize=%zu,%s,timeo=%" PRIu64 ",retrans=%u,nconnect=%u%s%s%s%s,",
        status.protocol + strlen("nfs"), status.security, backend->max_read, backend->max_write,
        nfs->soft ? soft : "hard", nfs->timeout / DECISECOND, nfs->retransmissions, nfs->nconnect,
        nfs->single_connection ? ",single_connection" : "", nfs->no_rdirplus ? ",nordirplus" : "",
        nfs->sync_writes ? ",write=wait" : "", transports[nfs->xprtsec]);
}

static char *describe_caching(const struct core_config *core)
{
    static const char *const lookups[] = {[LOOKUP_CACHE_ALL] = "all",
                                          [LOOKUP_CACHE_POSITIVE] = "positive",
                                          [LOOKUP_CACHE_NONE] = "none"};
    AUTO_FREE char *size = format_size(core->cache_size);

    return xasprintf("acregmin=%" PRIu64 ",acregmax=%" PRIu64 ",acdirmin=%" PRIu64
                     ",acdirmax=%" PRIu64 ",%s,lookupcache=%s,cache_size=%s,prefetch=%s",
                     core->acregmin / SECOND, core->acregmax / SECOND, core->acdirmin / SECOND,
                     core->acdirmax / SECOND, core->close_to_open ? "cto" : "nocto",
                     lookups[core->lookup_cache], size, core->prefetch ? "on" : "off");
}

static const char *local_locks(const struct frontend_config *frontend)
{
    if (frontend->local_posix_locks)
        return frontend->local_flocks ? "all" : "posix";
    return frontend->local_flocks ? "flock" : "none";
}

static const char *describe_xattrs(const struct cli_options *options)
{
    if (options->nfs.no_acl)
        return options->frontend.xattr ? "xattr,noacl" : "noxattr,noacl";
    return options->frontend.xattr ? "xattr,acl" : "noxattr";
}

char *options_in_effect(const struct cli_options *options, struct backend *backend,
                        bool server_permissions)
{
    static const char *const deletes[] = {
        [DELETE_SYNC] = "sync", [DELETE_PIPELINED] = "pipelined", [DELETE_EAGER] = "eager"};
    AUTO_FREE char *source = options->nfs.host ? describe_nfs(&options->nfs, backend) : NULL;
    /* Whether passthrough happens is up to the kernel, file by file. */
    const char *local = options->frontend.passthrough ? "" : "nopassthrough,";
    AUTO_FREE char *caching = describe_caching(&options->core);

    return xasprintf("%s%s,%s,local_lock=%s,permissions=%s,delete=%s,create=%s,max_inflight=%u,"
                     "shutdown_timeout=%" PRIu64,
                     source ? source : local, describe_xattrs(options), caching,
                     local_locks(&options->frontend), server_permissions ? "server" : "kernel",
                     deletes[options->core.deletes],
                     options->core.creates == CREATE_EAGER ? "eager" : "sync",
                     options->core.max_inflight, options->shutdown_timeout / SECOND);
}

/* The NFS backends. */
#pragma once

#include "briskfs/backend.h"
#include "briskfs/log.h"
#include "briskfs/loop.h"

enum nfs_port_choice {
    PORT_RESERVED_IF_ALLOWED,
    PORT_RESERVED, /* resvport */
    PORT_ANY,      /* noresvport */
};

/* How calls are authenticated: the values of `sec`. */
enum nfs_flavour {
    FLAVOUR_SYS,
    FLAVOUR_KRB5,
    FLAVOUR_KRB5I,
    FLAVOUR_KRB5P,
    FLAVOUR_COUNT
};

#define FLAVOUR_BIT(flavour) (1U << (flavour))

static inline const char *nfs_flavour_name(enum nfs_flavour flavour)
{
    static const char *const names[FLAVOUR_COUNT] = {"sys", "krb5", "krb5i", "krb5p"};

    return names[flavour];
}

enum nfs_xprtsec {
    XPRTSEC_NONE,
    XPRTSEC_TLS,
    XPRTSEC_MTLS, /* the client shows a certificate too */
};

/* The fields mean what the nfs(5) options of the same names mean. */
struct nfs_config {
    const char *host; /* a name or an address, without brackets */
    const char *export_path;
    int family;                /* AF_UNSPEC, AF_INET or AF_INET6 */
    int version;               /* 3, 4, or 0 for the best */
    int minor_version;         /* -1 for the best */
    uint16_t port, mount_port; /* 0: ask the portmapper, or use 2049 for version 4 */
    enum nfs_port_choice source_port;
    unsigned flavours; /* a FLAVOUR_BIT for each that `sec` allows; never 0 */
    enum nfs_xprtsec xprtsec;
    bool soft;
    int soft_error;   /* -EIO, or -ETIMEDOUT for softerr */
    uint64_t timeout; /* timeo */
    unsigned retransmissions;
    size_t rsize, wsize;    /* 0: as large as the server takes */
    unsigned nconnect;      /* connections for file data; metadata has its own */
    bool single_connection; /* briskfs's own: everything shares one */
    bool no_rdirplus;
    bool no_acl;
    bool no_close_to_open;
    bool sync_writes;   /* sync or noac */
    bool no_read_ahead; /* prefetch=off */
};

/*
 * Makes one attempt to reach the export, running the loop meanwhile, and gives up within seconds.
 * The result is ready for the core, write buffer included. -EAGAIN means that the server could not
 * be reached, so that `bg` or `retry` may try again. The config must outlive the backend.
 */
int nfs_backend_open(struct loop *loop, const struct nfs_config *config, struct backend **backend,
                     struct log_complaint *complaint);
/* For a remount: takes `sync_writes` and `no_read_ahead`, and keeps nothing of the config. */
void nfs_backend_reconfigure(struct backend *backend, const struct nfs_config *config);
/*
 * The backend runs this program again to find a user's Kerberos ticket. So main() calls this first,
 * and in that child it does not return.
 */
void nfs_find_ticket_if_asked(int argc, char **argv);

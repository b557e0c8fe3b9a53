/* Chooses the NFS version, and puts the write buffer on top of it. */
#include "briskfs/nfs.h"

#include "briskfs/buffer.h"
#include "nfs3/nfs3.h"
#include "nfs4/nfs4.h"
#include "rpc/libnfs.h"

#include <errno.h>

/* NFSv4 has locks and safer deletes, but is not worth writing files 3 KiB at a time. */
#define PREFERS_VERSION_4 (COMPOUND_WRITE_MAX == RPC_PAYLOAD_MAX)

/*
 * When both versions fail, the one that got further knows why. A server that answers may still be
 * starting its other version, so "try again" outranks "no such version".
 */
static int insight(int error)
{
    if (error == -EPROTONOSUPPORT)
        return 0;
    return error == -EAGAIN ? 1 : 2;
}

static int open_best(struct loop *loop, const struct nfs_config *config, struct backend **backend,
                     struct log_complaint *complaint)
{
    struct log_complaint second_complaint;
    int error = (PREFERS_VERSION_4 ? nfs4_open : nfs3_open)(loop, config, backend, complaint);

    if (error == 0 || error == -EHOSTUNREACH)
        return error;

    int second =
        (PREFERS_VERSION_4 ? nfs3_open : nfs4_open)(loop, config, backend, &second_complaint);
    if (second == 0)
        return 0;
    if (insight(second) <= insight(error))
        return error;
    *complaint = second_complaint;
    return second;
}

int nfs_backend_open(struct loop *loop, const struct nfs_config *config, struct backend **backend,
                     struct log_complaint *complaint)
{
    struct backend *remote = NULL;
    int error;

    if (!libnfs_carries_file_data())
        return complain(complaint, -ELIBBAD,
                        "this libnfs 6 binds its functions to itself, and briskfs cannot read or "
                        "write files through it; use one linked without -Bsymbolic or "
                        "-Bsymbolic-functions, or build briskfs with libnfs 5");
    if (config->version == 3)
        error = nfs3_open(loop, config, &remote, complaint);
    else if (config->version == 4)
        error = nfs4_open(loop, config, &remote, complaint);
    else
        error = open_best(loop, config, &remote, complaint);
    if (error)
        return error;

    if (!libnfs_decoders_are_checked())
        log_warning("this libnfs was linked with -Bsymbolic, so a malformed reply can crash the "
                    "daemon; use a libnfs that was not");
    *backend = buffer_backend_new(loop, remote,
                                  &(struct buffer_config){.sync_writes = config->sync_writes,
                                                          .no_read_ahead = config->no_read_ahead});
    return 0;
}

/*
 * Chooses the NFS version, and puts the write buffer on top of it.
 *
 * An NFSv4 path starts at a root of the server's choosing, so one path may name two directories. A
 * line with no version gets NFSv4 only where that cannot change what it mounts: where NFSv3 does
 * not have the path, or shows the same directory with the same owners.
 */
#include "briskfs/nfs.h"

#include "briskfs/buffer.h"
#include "nfs3/nfs3.h"
#include "nfs4/nfs4.h"
#include "rpc/common.h"
#include "rpc/tls.h"

#include <errno.h>

/* Their file system ids cannot be compared, and many servers give each version its own handles. */
static bool is_same_directory(const struct backend *four, const struct backend *three)
{
    const struct backend_attr *a = &four->root_attr, *b = &three->root_attr;

    return a->inode == b->inode &&
           (nfs_handle_is(&four->root, three->root.bytes, three->root.length) ||
            (a->mode == b->mode && a->nlink == b->nlink && a->size == b->size &&
             file_time_compare(a->mtime, b->mtime) == 0 &&
             file_time_compare(a->ctime, b->ctime) == 0));
}

/* The directory may have changed between the two looks. One that never rests cannot be told. */
static bool is_same_by_now(struct loop *loop, const struct nfs_config *config,
                           const struct backend *three)
{
    struct log_complaint complaint;
    struct backend *four;

    if (nfs4_open(loop, config, &four, &complaint) != 0)
        return false;

    bool is_same = is_same_directory(four, three);
    four->destroy(four);
    return is_same;
}

/* Takes both, and gives back one. */
static struct backend *choose(struct loop *loop, const struct nfs_config *config,
                              struct backend *four, struct backend *three)
{
    const char *difference = NULL;

    if (!is_same_directory(four, three) && !is_same_by_now(loop, config, three))
        difference = "may be another directory";
    else if (four->root_attr.uid != three->root_attr.uid ||
             four->root_attr.gid != three->root_attr.gid)
        difference = "has another owner";
    if (difference)
        log_warning("using NFSv3, because %s:%s %s over NFSv4; choose with vers=3 or vers=4",
                    config->host, config->export_path, difference);

    struct backend *unwanted = difference ? four : three;
    unwanted->destroy(unwanted);
    return difference ? three : four;
}

/*
 * When both versions fail, the one that got further knows why. A server that answers may still be
 * starting its other version, so "try again" outranks "no such version".
 */
static int insight(int error)
{
    if (error == -EPROTONOSUPPORT)
        return 0;
    if (error == FAILURE_TLS)
        return 3;
    return error == -EAGAIN ? 1 : 2;
}

static int open_best(struct loop *loop, const struct nfs_config *config, struct backend **backend,
                     struct log_complaint *complaint)
{
    bool three_first = config->mount_port != 0;
    int error = (three_first ? nfs3_open : nfs4_open)(loop, config, backend, complaint);

    if (error == -EHOSTUNREACH || error == FAILURE_TLS)
        return error;
    /* Anybody on the way could answer for MOUNT, so it does not overrule a secured NFSv4. */
    if (error == 0 && (three_first || config->xprtsec != XPRTSEC_NONE || (*backend)->knows))
        return 0;

    struct log_complaint second_complaint;
    struct backend *other;
    int second = (three_first ? nfs4_open : nfs3_open)(loop, config, &other, &second_complaint);

    if (second == 0) {
        *backend = error ? other : choose(loop, config, *backend, other);
        return 0;
    }
    if (error == 0 || insight(second) <= insight(error))
        return error;
    *complaint = second_complaint;
    return second;
}

static struct buffer_config buffering_of(const struct nfs_config *config)
{
    return (struct buffer_config){.sync_writes = config->sync_writes,
                                  .no_read_ahead = config->no_read_ahead};
}

int nfs_backend_open(struct loop *loop, const struct nfs_config *config, struct backend **backend,
                     struct log_complaint *complaint)
{
    struct backend *remote = NULL;
    int error;

    if (config->version == 3)
        error = nfs3_open(loop, config, &remote, complaint);
    else if (config->version == 4)
        error = nfs4_open(loop, config, &remote, complaint);
    else
        error = open_best(loop, config, &remote, complaint);
    if (error)
        return error;

    struct buffer_config buffering = buffering_of(config);
    *backend = buffer_backend_new(loop, remote, &buffering);
    return 0;
}

void nfs_backend_reconfigure(struct backend *backend, const struct nfs_config *config)
{
    struct buffer_config buffering = buffering_of(config);

    buffer_reconfigure(backend, &buffering);
}

/* Start-up: finds the server, gets the export's handle from MOUNT, and learns the server's limits.
 */
#include "nfs3/internal.h"
#include "nfs3/nfs3.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#define LISTING_SIZE_MIN 4096

/* One call that start-up waits for. */
struct nfs3_question {
    struct rpc_call call;
    struct nfs3 *nfs;
    uint32_t procedure;
    void *arguments;
    /* Gets a reply whose status is OK, and returns a negative errno if it is unusable. */
    int (*take)(struct nfs3 *nfs, const void *reply);
    int failure; /* of the RPC */
    int error;   /* in its reply */
    bool finished;
};

static void send_question(struct rpc_call *call)
{
    struct nfs3_question *question = container_of(call, struct nfs3_question, call);

    rpc_send(call, question->procedure, question->arguments);
}

static void question_done(struct rpc_call *call, int error, void *reply)
{
    struct nfs3_question *question = container_of(call, struct nfs3_question, call);

    question->finished = true;
    question->failure = error;
    if (error || !question->take)
        return;
    /* MOUNT numbers its errors as NFS does. */
    uint32_t status = *(const uint32_t *)reply;
    if (status == NFS3_OK)
        question->error = question->take(question->nfs, reply);
    else
        question->error = status == NFS3ERR_JUKEBOX ? -EAGAIN : nfs_status_to_error(status);
}

static int complain_of_export(const struct nfs_config *config, const struct rpc_client *client,
                              int error, struct log_complaint *complaint)
{
    if (error == -EACCES || error == -EPERM)
        return rpc_complain_of_refusal(client, complaint);
    if (error == -ENOENT || error == -ENOTDIR)
        return complain(complaint, error,
                        "server %s has no directory %s to export; see showmount -e %s",
                        config->host, config->export_path, config->host);
    return complain(complaint, error, "server %s cannot serve %s: %s; see the server's log",
                    config->host, config->export_path, strerror(-error));
}

static int ask(struct nfs3 *nfs, struct rpc_client *client, uint32_t procedure, void *arguments,
               int (*take)(struct nfs3 *nfs, const void *reply), struct log_complaint *complaint)
{
    struct nfs3_question question = {
        .call = {.send = send_question, .done = question_done},
        .nfs = nfs,
        .procedure = procedure,
        .arguments = arguments,
        .take = take,
    };

    rpc_submit(client, &question.call);
    rpc_wait(client, &question.finished);
    if (question.failure)
        return rpc_complain(client, question.failure, complaint);
    return question.error ? complain_of_export(nfs->config, client, question.error, complaint) : 0;
}

static int take_root(struct nfs3 *nfs, const void *reply)
{
    const mountres3_ok *ok = &((const mountres3 *)reply)->mountres3_u.mountinfo;
    bool takes_sys = ok->auth_flavors.auth_flavors_len == 0;

    /* AUTH_NONE in the list means that any flavour will do. */
    for (u_int i = 0; i < ok->auth_flavors.auth_flavors_len; i++)
        takes_sys |= ok->auth_flavors.auth_flavors_val[i] == AUTH_UNIX ||
                     ok->auth_flavors.auth_flavors_val[i] == AUTH_NONE;
    nfs->refuses_auth_sys = !takes_sys;
    return nfs_handle_set(&nfs->backend.root, ok->fhandle.fhandle3_val, ok->fhandle.fhandle3_len)
               ? 0
               : -EIO;
}

static int take_limits(struct nfs3 *nfs, const void *reply)
{
    const FSINFO3resok *ok = &((const FSINFO3res *)reply)->FSINFO3res_u.resok;

    nfs->backend.max_read = nfs_transfer_size(nfs->config->rsize, ok->rtmax);
    nfs->backend.max_write = nfs_transfer_size(nfs->config->wsize, ok->wtmax);
    nfs->preferred_listing_size = (uint32_t)max_u64(ok->dtpref, LISTING_SIZE_MIN);
    return 0;
}

static int take_root_attributes(struct nfs3 *nfs, const void *reply)
{
    int error = take_getattr(0, reply, &nfs->backend.root_attr);

    return error || S_ISDIR(nfs->backend.root_attr.mode) ? error : -ENOTDIR;
}

static int take_name_rules(struct nfs3 *nfs, const void *reply)
{
    const PATHCONF3resok *ok = &((const PATHCONF3res *)reply)->PATHCONF3res_u.resok;

    nfs->backend.ignores_case = ok->case_insensitive;
    if (ok->name_max > 0)
        nfs->name_max = (uint32_t)min_u64(ok->name_max, NAME_LENGTH_MAX);
    return 0;
}

static int find_root(struct nfs3 *nfs, struct log_complaint *complaint)
{
    const struct nfs_config *config = nfs->config;

    if (strlen(config->export_path) > MNTPATHLEN)
        return complain(complaint, -ENAMETOOLONG,
                        "the export's path is longer than the %d bytes that NFSv3 allows; mount a "
                        "directory above it",
                        MNTPATHLEN);

    struct rpc_client *mountd =
        rpc_client_new_beside(nfs->client, MOUNT_PROGRAM, MOUNT_V3, config->mount_port);
    int error = ask(nfs, mountd, MOUNT3_MNT, (char *)config->export_path, take_root, complaint);

    rpc_client_free(mountd);
    if (!error && nfs->refuses_auth_sys)
        return complain(complaint, -EACCES,
                        "server %s exports %s only with Kerberos; add sec=sys to the export, or "
                        "mount it with the kernel's client and use that as the source",
                        config->host, config->export_path);
    return error;
}

static int start_up(struct nfs3 *nfs, struct log_complaint *complaint)
{
    struct rpc_client *client = nfs->client;
    int error = ask(nfs, client, NFS3_NULL, NULL, NULL, complaint);

    if (!error)
        error = find_root(nfs, complaint);
    if (error)
        return error;

    nfs_fh3 root = wire_handle(nfs->backend.root.bytes, nfs->backend.root.length);
    error = ask(nfs, client, NFS3_FSINFO, &(FSINFO3args){root}, take_limits, complaint);
    if (!error)
        error =
            ask(nfs, client, NFS3_GETATTR, &(GETATTR3args){root}, take_root_attributes, complaint);
    if (error)
        return error;

    /* Not every server has this one. */
    error = ask(nfs, client, NFS3_PATHCONF, &(PATHCONF3args){root}, take_name_rules, complaint);
    return error == -EAGAIN ? error : 0;
}

int nfs3_open(struct loop *loop, const struct nfs_config *config, struct backend **backend,
              struct log_complaint *complaint)
{
    struct rpc_client *client;
    int error = rpc_client_new(loop, config, NFS_PROGRAM, NFS_V3, config->port, &client, complaint);

    if (error)
        return error;

    struct nfs3 *nfs = nfs3_new(loop, config, client);
    error = start_up(nfs, complaint);
    if (error) {
        nfs->backend.destroy(&nfs->backend);
        return error;
    }
    rpc_client_mounted(client);
    *backend = &nfs->backend;
    return 0;
}

/*
 * Start-up finds the server, gets the export's handle from MOUNT, and learns the server's limits.
 * The end takes the mount off the server's list.
 */
#include "nfs3/internal.h"
#include "nfs3/nfs3.h"
#include "rpc/flavours.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define LISTING_SIZE_MIN 4096
#define LEAVING_TIME (2 * SECOND)

/* One call that start-up or the end waits for. */
struct nfs3_question {
    struct rpc_call call;
    struct nfs3 *nfs;
    uint32_t procedure;
    /* Sets `error` from the reply. */
    int (*take)(struct nfs3_question *question, struct rpc_reader *results);
    union nfs3_result result; /* of a procedure whose results have a fixed size */
    struct rpc_offer offer;
    int failure; /* of the RPC */
    int error;   /* in its reply */
    bool finished;
};

static void send_to_mountd(struct rpc_call *call)
{
    struct nfs3_question *question = container_of(call, struct nfs3_question, call);

    xdr_put_string(rpc_begin(call, question->procedure), question->nfs->config->export_path);
    rpc_send(call);
}

/* The arguments of each of these procedures are a handle. */
static void send_about_root(struct rpc_call *call)
{
    struct nfs3_question *question = container_of(call, struct nfs3_question, call);
    const struct backend_handle *root = &question->nfs->backend.root;
    struct rpc_writer *writer = rpc_begin(call, question->procedure);

    if (question->procedure != NFS3_NULL)
        xdr_put_bytes(writer, root->bytes, root->length);
    rpc_send(call);
}

static void question_done(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct nfs3_question *question = container_of(call, struct nfs3_question, call);

    question->finished = true;
    question->failure = error;
    if (error || !question->take)
        return;
    question->error = question->take(question, results);
    if (results->broken)
        question->failure = -EIO;
}

/* MOUNT numbers its errors as NFS does. */
static int error_of(uint32_t status)
{
    return status == NFS3ERR_JUKEBOX ? -EAGAIN : nfs_status_to_error(status);
}

static int take_result(struct nfs3_question *question, struct rpc_reader *results)
{
    nfs3_get_result(results, question->procedure, &question->result);
    return error_of(question->result.status);
}

static int take_root(struct nfs3_question *question, struct rpc_reader *results)
{
    int error = error_of(xdr_get_u32(results));

    if (error)
        return error;

    struct rpc_bytes handle = xdr_get_bytes(results);

    question->offer = offer_from_mount(results);
    return nfs_handle_set(&question->nfs->backend.root, handle.data, handle.length) ? 0 : -EIO;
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

static int ask(struct rpc_client *client, struct nfs3_question *question,
               struct log_complaint *complaint)
{
    rpc_submit(client, &question->call);
    rpc_wait(client, &question->finished);
    if (question->failure)
        return rpc_complain(client, question->failure, complaint);
    if (question->error)
        return complain_of_export(question->nfs->config, client, question->error, complaint);
    return 0;
}

static int ask_about_root(struct nfs3 *nfs, uint32_t procedure, union nfs3_result *result,
                          struct log_complaint *complaint)
{
    struct nfs3_question question = {
        .call = {.send = send_about_root, .done = question_done},
        .nfs = nfs,
        .procedure = procedure,
        .take = procedure == NFS3_NULL ? NULL : take_result,
    };
    int error = ask(nfs->client, &question, complaint);

    *result = question.result;
    return error;
}

static struct rpc_client *mountd_of(const struct nfs3 *nfs)
{
    return rpc_client_new_beside(nfs->client, MOUNT_PROGRAM, MOUNT_V3, nfs->config->mount_port);
}

static bool knows(struct backend *backend, uid_t uid)
{
    return rpc_knows(container_of(backend, struct nfs3, backend)->client, uid);
}

static int find_root(struct nfs3 *nfs, struct log_complaint *complaint)
{
    const struct nfs_config *config = nfs->config;
    struct nfs3_question question = {.call = {.send = send_to_mountd, .done = question_done},
                                     .nfs = nfs,
                                     .procedure = MOUNT3_MNT,
                                     .take = take_root};

    if (strlen(config->export_path) > MNTPATHLEN)
        return complain(complaint, -ENAMETOOLONG,
                        "the export's path is longer than the %d bytes that NFSv3 allows; mount a "
                        "directory above it",
                        MNTPATHLEN);

    struct rpc_client *mountd = mountd_of(nfs);
    int error = ask(mountd, &question, complaint);

    rpc_client_free(mountd);
    nfs->is_listed = !error;
    if (error)
        return error;

    enum nfs_flavour flavour;
    if (!offer_choose(&question.offer, config->flavours, &flavour))
        return offer_complain(&question.offer, config, complaint);
    rpc_client_set_flavour(nfs->client, flavour);
    nfs->backend.knows = flavour == FLAVOUR_SYS ? NULL : knows;
    return 0;
}

static int describe_root(struct nfs3 *nfs, struct log_complaint *complaint)
{
    struct backend *backend = &nfs->backend;
    union nfs3_result result;
    const FSINFO3resok *limits = &result.fsinfo.FSINFO3res_u.resok;
    const PATHCONF3resok *rules = &result.pathconf.PATHCONF3res_u.resok;
    int error = ask_about_root(nfs, NFS3_FSINFO, &result, complaint);

    if (error)
        return error;
    backend->max_read = nfs_transfer_size(nfs->config->rsize, limits->rtmax);
    backend->max_write = nfs_transfer_size(nfs->config->wsize, limits->wtmax);
    nfs->preferred_listing_size = (uint32_t)max_u64(limits->dtpref, LISTING_SIZE_MIN);

    if ((error = ask_about_root(nfs, NFS3_GETATTR, &result, complaint)))
        return error;
    error = take_getattr(0, &result.getattr, &backend->root_attr);
    if (error || !S_ISDIR(backend->root_attr.mode))
        return complain_of_export(nfs->config, nfs->client, error ? error : -ENOTDIR, complaint);

    /* Not every server has this one. */
    if ((error = ask_about_root(nfs, NFS3_PATHCONF, &result, complaint)))
        return error == -EAGAIN ? error : 0;
    backend->ignores_case = rules->case_insensitive;
    if (rules->name_max > 0)
        nfs->name_max = (uint32_t)min_u64(rules->name_max, NAME_LENGTH_MAX);
    return 0;
}

static void send_acl_ping(struct rpc_call *call)
{
    rpc_begin_in(call, ACL_PROGRAM, ACL_NULL);
    rpc_send(call);
}

/* The mount works without NFSACL, so a server that takes the question badly does not fail it. */
static void look_for_acls(struct nfs3 *nfs)
{
    struct nfs3_question question = {.call = {.send = send_acl_ping, .done = question_done}};

    if (nfs->config->no_acl)
        return;

    uint64_t began = loop_now(nfs->loop);

    /* A connection that has only broken is worth a second try. Silence is not. */
    for (unsigned tries = 0; tries < 2; tries++) {
        question.finished = false;
        rpc_submit(nfs->client, &question.call);
        rpc_wait(nfs->client, &question.finished);
        if (question.failure != -EAGAIN || loop_now(nfs->loop) - began > 2 * SECOND)
            break;
    }
    if (!question.failure)
        nfs->backend.xattrs = XATTRS_POSIX_ACLS;
    else if (question.failure != -EOPNOTSUPP)
        log_warning("going without ACLs, because %s does not say whether it has them: %s; mount "
                    "with noacl to skip the question",
                    nfs->config->host, rpc_describe(nfs->client, question.failure));
}

/* The list is only for people to read, so this is not worth a long wait. */
static void leave_list(struct nfs3 *nfs)
{
    struct nfs3_question question = {.call = {.send = send_to_mountd, .done = question_done},
                                     .nfs = nfs,
                                     .procedure = MOUNT3_UMNT};
    struct rpc_client *mountd = mountd_of(nfs);
    uint64_t now = loop_now(nfs->loop), deadline = now + LEAVING_TIME;

    rpc_submit(mountd, &question.call);
    for (; !question.finished && now < deadline; now = loop_now(nfs->loop))
        loop_run_once(nfs->loop, deadline - now);
    rpc_client_free(mountd);
}

static void destroy(struct backend *backend)
{
    struct nfs3 *nfs = container_of(backend, struct nfs3, backend);
    struct backend_status status;

    nfs->closing = true;
    rpc_client_status(nfs->client, &status);
    /* Running the loop would complete operations whose owner expects to hear only of the end. */
    if (nfs->is_listed && status.reachable && nfs->requests == 0 && list_is_empty(&nfs->answered) &&
        nlm_is_idle(nfs->locks))
        leave_list(nfs);
    rpc_client_free(nfs->client);
    nlm_free(nfs->locks);
    nfs3_deliver(&nfs->deliver);
    list_remove(&nfs->deliver.link);
    free(nfs);
}

int nfs3_open(struct loop *loop, const struct nfs_config *config, struct backend **backend,
              struct log_complaint *complaint)
{
    struct rpc_client *client;
    int error = rpc_client_new(loop, config, NFS_PROGRAM, NFS_V3, config->port, &client, complaint);

    if (error)
        return error;

    struct nfs3 *nfs = xzalloc(sizeof(*nfs));
    nfs->backend = nfs3_backend(config);
    nfs->backend.destroy = destroy;
    nfs->loop = loop;
    nfs->config = config;
    nfs->client = client;
    nfs->locks = nlm_new(loop, config, client);
    nfs->name_max = NAME_LENGTH_MAX;
    nfs->deliver.run = nfs3_deliver;
    list_init(&nfs->answered);

    error = ask_about_root(nfs, NFS3_NULL, &(union nfs3_result){0}, complaint);
    if (error || (error = find_root(nfs, complaint)) || (error = describe_root(nfs, complaint))) {
        destroy(&nfs->backend);
        return error;
    }
    look_for_acls(nfs);
    nlm_release_leftovers(config, client);
    rpc_client_mounted(client);
    *backend = &nfs->backend;
    return 0;
}

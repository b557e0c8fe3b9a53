/* Mounts an NFSv4 export, hands each operation to its first step, and takes it all down again. */
#include "nfs4.h"

#include "nlm/nlm.h"
#include "state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define NFS_PORT 2049
#define MESSAGE_OVERHEAD 1024 /* what a call or a reply holds beside its data */
#define BEST_MINOR_VERSION 2

/* The way down the export's path. It goes on under another flavour where the server wants one. */
struct nfs4_mounting {
    struct backend_op op; /* takes the root's attributes */
    bool finished;
    const char *rest; /* of the export's path */
    char name[NAME_LENGTH_MAX + 1];
    uint32_t status;
    unsigned untried;       /* the flavours that are allowed, and have not failed at `name` */
    struct rpc_offer offer; /* once one has; empty if the server has not said */
};

static void succeed(struct nfs4_request *request)
{
    request_end(request, 0);
}

static void submit(struct backend *backend, struct backend_op *op)
{
    static void (*const starts[OP_KIND_COUNT])(struct nfs4_request * request) = {
        [OP_LOOKUP] = start_lookup,     [OP_CREATE] = start_create,
        [OP_MKDIR] = start_make,        [OP_MKNOD] = start_make,
        [OP_SYMLINK] = start_make,      [OP_LINK] = start_link,
        [OP_UNLINK] = start_remove,     [OP_RMDIR] = start_remove,
        [OP_RENAME] = start_rename,     [OP_LIST] = start_list,
        [OP_GETATTR] = start_getattr,   [OP_SETATTR] = start_setattr,
        [OP_ACCESS] = start_access,     [OP_READLINK] = start_readlink,
        [OP_STATFS] = start_statfs,     [OP_SYNCDIR] = succeed,
        [OP_OPEN] = start_open,         [OP_READ] = start_read,
        [OP_WRITE] = start_write,       [OP_FLUSH] = succeed,
        [OP_FSYNC] = start_commit,      [OP_CLOSE] = start_close,
        [OP_LOCK] = start_lock,         [OP_TEST_LOCK] = start_test_lock,
        [OP_ALLOCATE] = start_allocate, [OP_SEEK] = start_seek,
        [OP_COPY] = start_copy,         [OP_LISTXATTR] = start_list_xattrs,
        [OP_GETXATTR] = start_xattr,    [OP_SETXATTR] = start_xattr,
        [OP_REMOVEXATTR] = start_xattr,
    };
    struct nfs4 *nfs = container_of(backend, struct nfs4, backend);

    if (op->kind == OP_AUTHENTICATE && !nfs->stopping) {
        rpc_authenticate(nfs->rpc, op);
        return;
    }

    struct nfs4_request *request = request_new(nfs, op);
    if (!nfs->stopping)
        starts[op->kind](request);
}

static bool knows(struct backend *backend, uid_t uid)
{
    const struct nfs4 *nfs = container_of(backend, struct nfs4, backend);

    return !nfs->stopping && rpc_knows(nfs->rpc, uid);
}

static void status(struct backend *backend, struct backend_status *status)
{
    static const char *const names[BEST_MINOR_VERSION + 1] = {"nfs4.0", "nfs4.1", "nfs4.2"};
    const struct nfs4 *nfs = container_of(backend, struct nfs4, backend);

    rpc_client_status(nfs->rpc, status);
    status->protocol = names[nfs->client.minor_version];
}

static void destroy(struct backend *backend)
{
    struct nfs4 *nfs = container_of(backend, struct nfs4, backend);

    client_leave(nfs);
    nfs->stopping = true;
    rpc_client_free(nfs->rpc);
    requests_abandon(nfs);
    states_free(nfs);
    sessions_free(nfs);
    client_free(nfs);
    owners_free(nfs->owners);
    free(nfs);
}

static void owners_answered(void *context)
{
    struct nfs4 *nfs = context;

    nfs->owners_are_late = false;
    request_wake_all(&nfs->awaiting_owners);
}

static void take_limits(struct nfs4 *nfs, const struct nfs4_attributes *export)
{
    const struct nfs_config *config = nfs->config;
    size_t request = max_u64(nfs->sessions.max_request, 2 * MESSAGE_OVERHEAD) - MESSAGE_OVERHEAD;
    size_t reply = max_u64(nfs->sessions.max_response, 2 * MESSAGE_OVERHEAD) - MESSAGE_OVERHEAD;

    nfs->max_listing = min_u64(nfs_listing_size(config->rsize), reply);
    nfs->backend.max_read = min_u64(nfs_transfer_size(config->rsize, export->max_read), reply);
    nfs->backend.max_write = min_u64(nfs_transfer_size(config->wsize, export->max_write), request);
    nfs->backend.ignores_case = export->ignores_case;
    nfs->supported = export->supported;
    /* Those are extensions of 4.2, whatever a server lists. */
    if (nfs->client.minor_version < 2)
        nfs->supported.later_attributes = 0;
    nfs->backend.xattrs = xattrs_supported(&nfs->supported);
    client_set_lease(nfs, export->lease_seconds);
    if (export->handle_expiry & (FH4_VOLATILE_ANY | FH4_VOL_RENAME))
        log_warning("%s may let file handles expire; files in use then give ESTALE", config->host);
}

/* Moves to the path's next component. It is empty at the end, and false means too long. */
static bool next_component(struct nfs4_mounting *mounting)
{
    size_t length;

    do {
        mounting->rest += strspn(mounting->rest, "/");
        length = strcspn(mounting->rest, "/");
        if (length > NAME_LENGTH_MAX)
            return false;
        memcpy(mounting->name, mounting->rest, length);
        mounting->name[length] = '\0';
        mounting->rest += length;
    } while (strcmp(mounting->name, ".") == 0);
    return true;
}

static const struct nfs4_mounting *put_place(struct nfs4_request *request,
                                             struct nfs4_compound *compound)
{
    const struct nfs4_mounting *mounting = container_of(request->op, struct nfs4_mounting, op);

    if (mounting->op.handle.length == 0)
        compound_add(compound, V4_PUTROOTFH);
    else
        compound_put_handle(compound, &mounting->op.handle);
    return mounting;
}

static bool build_secinfo(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct nfs4_mounting *mounting = put_place(request, compound);

    xdr_put_string(compound_add(compound, V4_SECINFO), mounting->name);
    return true;
}

static void read_secinfo(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_SECINFO);

    if (result)
        container_of(request->op, struct nfs4_mounting, op)->offer = result->offer;
    request_end(request, -EACCES);
}

/* One component to a call, down from the root of the server's pseudo file system. */
static bool build_walk(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct nfs4_mounting *mounting = put_place(request, compound);

    if (mounting->name[0]) {
        compound_lookup(compound, mounting->name);
        compound_add(compound, V4_GETFH);
    } else {
        compound_describe(compound);
        compound_getattr(compound, EXPORT_ATTRIBUTES);
    }
    return true;
}

static void read_walk(struct nfs4_request *request, struct nfs4_reply *reply)
{
    static const struct nfs4_step secinfo_step = {.build = build_secinfo, .reply = read_secinfo};
    struct nfs4_mounting *mounting = container_of(request->op, struct nfs4_mounting, op);
    struct nfs4_attributes export;

    mounting->status = reply->status;
    if (reply->status == NFS4ERR_WRONGSEC && mounting->name[0]) {
        request_run(request, &secinfo_step);
    } else if (mounting->name[0] && reply_handle(reply, &mounting->op.handle)) {
        mounting->untried = request->nfs->config->flavours;
        mounting->offer = (struct rpc_offer){0};
        if (next_component(mounting))
            request_run(request, request->step);
        else
            request_end(request, -ENAMETOOLONG);
    } else if (request_read_description(request, reply) && reply_attributes(reply, &export)) {
        take_limits(request->nfs, &export);
        request_end(request, S_ISDIR(mounting->op.attr.mode) ? 0 : -ENOTDIR);
    } else {
        request_end(request, reply_error(reply));
    }
}

static void walk_done(struct backend_op *op)
{
    container_of(op, struct nfs4_mounting, op)->finished = true;
}

static int complain_of_export(const struct nfs4 *nfs, const struct nfs4_mounting *mounting,
                              struct log_complaint *complaint)
{
    const char *host = nfs->config->host, *path = nfs->config->export_path;
    int error = mounting->op.error;

    if (mounting->status == NFS4ERR_WRONGSEC)
        return offer_complain(&mounting->offer, nfs->config, complaint);
    if (mounting->status == NFS4ERR_ACCESS || mounting->status == NFS4ERR_PERM)
        return rpc_complain_of_refusal(nfs->rpc, complaint);
    if (error == -ENOENT)
        return complain(complaint, error,
                        "%s does not export %s to this host over NFSv4; check its exports, and "
                        "that the path starts from its NFSv4 root%s",
                        host, path, rpc_port_advice(nfs->rpc));
    if (error == -ENOTDIR || error == -ENAMETOOLONG || mounting->status != NFS4_OK)
        return complain(complaint, error,
                        "cannot mount %s from %s: %s; give the path of an exported directory, "
                        "with no symbolic links in it",
                        path, host, strerror(-error));
    return rpc_complain(nfs->rpc, error, complaint);
}

static int find_export(struct nfs4 *nfs, struct nfs4_mounting *mounting,
                       struct log_complaint *complaint)
{
    static const struct nfs4_step walk_step = {.build = build_walk, .reply = read_walk};

    /* The first name of all is not there yet. */
    if (mounting->finished || next_component(mounting)) {
        mounting->finished = false;
        request_run(request_new(nfs, &mounting->op), &walk_step);
        rpc_wait(nfs->rpc, &mounting->finished);
    } else {
        mounting->op.error = -ENAMETOOLONG;
    }
    if (nfs->client.error)
        return rpc_complain(nfs->rpc, nfs->client.error, complaint);
    if (mounting->op.error)
        return complain_of_export(nfs, mounting, complaint);
    nfs->backend.root = mounting->op.handle;
    nfs->backend.root_attr = mounting->op.attr;
    return 0;
}

static int introduce_client(struct nfs4 *nfs, struct log_complaint *complaint)
{
    const struct nfs_config *config = nfs->config;
    struct nfs4_client *client = &nfs->client;
    int best = config->minor_version < 0 ? BEST_MINOR_VERSION : config->minor_version;
    int worst = config->minor_version < 0 ? 0 : best;

    for (int minor = best; minor >= worst; minor--) {
        client_start(nfs, minor);
        while (!client->ready && !client->error)
            loop_run_once(nfs->loop, LOOP_FOREVER);
        if (client->error != -EPROTONOSUPPORT)
            break;
    }
    if (client->error == -EPROTONOSUPPORT && config->minor_version >= 0)
        return complain(complaint, client->error,
                        "%s does not speak NFSv4.%d; leave out vers= to use the best version "
                        "that it has",
                        config->host, best);
    if (client->error == -EPERM)
        return rpc_complain_of_refusal(nfs->rpc, complaint);
    return client->error ? rpc_complain(nfs->rpc, client->error, complaint) : 0;
}

static int open_with(struct loop *loop, const struct nfs_config *config, enum nfs_flavour flavour,
                     struct nfs4_mounting *mounting, struct backend **backend,
                     struct log_complaint *complaint)
{
    struct rpc_client *rpc;
    int error = rpc_client_new(loop, config, NFS4_PROGRAM, 4,
                               config->port ? config->port : NFS_PORT, &rpc, complaint);

    if (error)
        return error;

    struct nfs4 *nfs = xzalloc(sizeof(*nfs));

    nfs->backend = (struct backend){
        .submit = submit,
        .status = status,
        .destroy = destroy,
        .knows = flavour == FLAVOUR_SYS ? NULL : knows,
        .cheap_attrs = !config->no_rdirplus,
        .sets_times_with_write = true,
        .can_peek = true,
        .opens_hold_state = true,
    };
    nfs->loop = loop;
    nfs->config = config;
    nfs->rpc = rpc;
    rpc_client_set_flavour(rpc, flavour);
    nfs->owners = owners_new(loop, owners_answered, nfs);
    list_init(&nfs->requests);
    list_init(&nfs->to_reclaim);
    list_init(&nfs->awaiting_owners);
    sessions_init(nfs);
    client_init(nfs, &(struct nfs4_client_hooks){reclaim_prepare, reclaim_run, revocation_test});

    error = introduce_client(nfs, complaint);
    if (!error)
        error = find_export(nfs, mounting, complaint);
    if (error) {
        destroy(&nfs->backend);
        return error;
    }
    nfs->backend.flock_locks_bytes = true;
    nfs->backend.can_allocate = nfs->backend.can_seek = nfs->backend.can_copy =
        nfs->client.minor_version >= 2;
    /* The daemon that left them may have had NFSv3. */
    nlm_release_leftovers(config, rpc);
    nfs->mounted = true;
    rpc_client_mounted(rpc);
    *backend = &nfs->backend;
    return 0;
}

/* A server knows a client id by its principal, so each flavour begins with a new one. */
int nfs4_open(struct loop *loop, const struct nfs_config *config, struct backend **backend,
              struct log_complaint *complaint)
{
    struct nfs4_mounting mounting = {
        .op.done = walk_done, .rest = config->export_path, .untried = config->flavours};
    const struct rpc_offer all = offer_of_all();
    enum nfs_flavour flavour;
    bool is_a_guess = false; /* so if it fails, the first complaint stands */
    int error = -EACCES;

    while (
        offer_choose(mounting.offer.count ? &mounting.offer : &all, mounting.untried, &flavour)) {
        struct log_complaint latest;

        mounting.status = NFS4_OK;
        int outcome = open_with(loop, config, flavour, &mounting, backend, &latest);
        if (outcome == 0)
            return 0;
        if (!is_a_guess) {
            error = outcome;
            *complaint = latest;
        }
        if (mounting.status != NFS4ERR_WRONGSEC) {
            /* Some servers turn the call itself away, for its flavour or for something else. */
            if (outcome != -EACCES || mounting.status != NFS4_OK)
                break;
            is_a_guess = true;
        }
        /* A server that lists the flavour which it has refused wants something else: TLS. */
        is_a_guess |= offer_choose(&mounting.offer, FLAVOUR_BIT(flavour), &flavour);
        mounting.untried &= ~FLAVOUR_BIT(flavour);
    }
    return error;
}

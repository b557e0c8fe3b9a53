/*
 * Pages of a directory. It asks for the largest reply that libnfs takes, since servers give much
 * more than they advertise. One unusable entry fails the whole page: a listing is never short.
 */
#include "nfs3/internal.h"

#include <dirent.h>
#include <errno.h>
#include <string.h>

static void fill_verifier(cookieverf3 verifier, const struct backend_page *page)
{
    uint64_t value = page->cookie ? page->verifier : 0;

    memcpy(verifier, &value, sizeof(value));
}

static void send_readdir(struct nfs3_request *request)
{
    READDIR3args arguments = {.dir = nfs3_subject(request),
                              .cookie = request->op->page.cookie,
                              .count = request->listing_size};

    fill_verifier(arguments.cookieverf, &request->op->page);
    rpc_send(&request->call, NFS3_READDIR, &arguments);
}

static void send_readdirplus(struct nfs3_request *request)
{
    READDIRPLUS3args arguments = {.dir = nfs3_subject(request),
                                  .cookie = request->op->page.cookie,
                                  .dircount = request->listing_size,
                                  .maxcount = request->listing_size};

    fill_verifier(arguments.cookieverf, &request->op->page);
    rpc_send(&request->call, NFS3_READDIRPLUS, &arguments);
}

static void finish_page(struct nfs3_request *request, struct rpc_page_builder *builder, int error,
                        const cookieverf3 verifier, bool end)
{
    struct backend_op *op = request->op;

    if (error) {
        log_error("server %s listed a name or a handle that no file can have",
                  request->nfs->config->host);
        page_builder_discard(builder);
    } else {
        page_builder_finish(builder, op);
        memcpy(&op->page.verifier, verifier, sizeof(op->page.verifier));
        op->page.end = end;
    }
    nfs3_finish(request, error);
}

static void listing_failed(struct nfs3_request *request, int error, nfsstat3 status)
{
    struct nfs3 *nfs = request->nfs;

    if ((status == NFS3ERR_INVAL || status == NFS3ERR_TOOSMALL || status == NFS3ERR_SERVERFAULT) &&
        request->listing_size > nfs->preferred_listing_size) {
        request->listing_size = nfs->preferred_listing_size;
        nfs3_step(request, request->step);
    } else {
        nfs3_finish(request, status == NFS3ERR_NOT_SYNC ? -ESPIPE : error);
    }
}

static void readdir_reply(struct nfs3_request *request, int error, void *reply)
{
    const READDIR3res *result = reply;
    const READDIR3resok *ok = &result->READDIR3res_u.resok;
    struct rpc_page_builder builder = {0};

    attr_from_post_op(&request->op->dir_attr, &ok->dir_attributes);
    if (error) {
        listing_failed(request, error, result->status);
        return;
    }
    for (const entry3 *wire = ok->reply.entries; wire && !error; wire = wire->nextentry) {
        struct backend_page_entry entry = {
            .name = wire->name, .cookie = wire->cookie, .attr.inode = wire->fileid};
        error = page_builder_add(&builder, &entry, strlen(wire->name));
    }
    finish_page(request, &builder, error, ok->cookieverf, ok->reply.eof);
}

static const struct nfs3_step list_names = {.send = send_readdir, .reply = readdir_reply};

static int add_full_entry(struct rpc_page_builder *builder, const entryplus3 *wire)
{
    const nfs_fh3 *handle = &wire->name_handle.post_op_fh3_u.handle;
    struct backend_page_entry entry = {
        .name = wire->name, .cookie = wire->cookie, .attr.inode = wire->fileid};

    if (wire->name_handle.handle_follows) {
        if (handle->data.data_len > NFS3_FHSIZE)
            return -EIO;
        entry.handle = (const uint8_t *)handle->data.data_val;
        entry.handle_length = (uint8_t)handle->data.data_len;
    }
    if (attr_from_post_op(&entry.attr, &wire->name_attributes))
        entry.type = IFTODT(entry.attr.mode);
    return page_builder_add(builder, &entry, strlen(wire->name));
}

static void readdirplus_reply(struct nfs3_request *request, int error, void *reply)
{
    const READDIRPLUS3res *result = reply;
    const READDIRPLUS3resok *ok = &result->READDIRPLUS3res_u.resok;
    struct rpc_page_builder builder = {0};

    attr_from_post_op(&request->op->dir_attr, &ok->dir_attributes);
    if (error == -EOPNOTSUPP)
        request->nfs->backend.cheap_attrs = false;
    /* A directory that may be read but not searched still has names to give. */
    if (error == -EOPNOTSUPP || error == -EACCES) {
        nfs3_step(request, &list_names);
        return;
    }
    if (error) {
        listing_failed(request, error, result->status);
        return;
    }
    for (const entryplus3 *wire = ok->reply.entries; wire && !error; wire = wire->nextentry)
        error = add_full_entry(&builder, wire);
    finish_page(request, &builder, error, ok->cookieverf, ok->reply.eof);
}

void begin_list(struct nfs3_request *request)
{
    static const struct nfs3_step list_all = {.send = send_readdirplus, .reply = readdirplus_reply};

    request->listing_size = RPC_PAYLOAD_MAX;
    nfs3_step(request, request->nfs->backend.cheap_attrs ? &list_all : &list_names);
}

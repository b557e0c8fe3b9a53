/*
 * Pages of a directory. One unusable entry fails the whole page: a listing is never short.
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
    nfs3_send(request, NFS3_READDIR, &arguments);
}

static void send_readdirplus(struct nfs3_request *request)
{
    READDIRPLUS3args arguments = {.dir = nfs3_subject(request),
                                  .cookie = request->op->page.cookie,
                                  .dircount = request->listing_size,
                                  .maxcount = request->listing_size};

    fill_verifier(arguments.cookieverf, &request->op->page);
    nfs3_send(request, NFS3_READDIRPLUS, &arguments);
}

static int add_entry(struct rpc_page_builder *builder, struct rpc_reader *reader, bool is_full)
{
    struct backend_page_entry entry = {.attr.inode = xdr_get_u64(reader)};
    struct rpc_bytes name = xdr_get_bytes(reader), handle = {0};
    post_op_attr attributes = {0};

    entry.name = name.data;
    entry.cookie = xdr_get_u64(reader);
    if (is_full) {
        xdr_get_as(reader, post_op_attr, &attributes);
        if (xdr_get_bool(reader))
            handle = xdr_get_bytes(reader);
    }
    if (reader->broken || handle.length > NFS3_FHSIZE)
        return -EIO;
    entry.handle = (const uint8_t *)handle.data;
    entry.handle_length = (uint8_t)handle.length;
    if (attr_from_post_op(&entry.attr, &attributes))
        entry.type = IFTODT(entry.attr.mode);
    return page_builder_add(builder, &entry, name.length);
}

static void finish_page(struct nfs3_request *request, struct rpc_reader reader)
{
    struct backend_op *op = request->op;
    struct rpc_page_builder builder = {0};
    uint64_t verifier;
    int error = 0;

    xdr_get_fixed(&reader, &verifier, sizeof(verifier));
    while (!error && xdr_get_bool(&reader))
        error = add_entry(&builder, &reader, request->procedure == NFS3_READDIRPLUS);
    if (error && !reader.broken)
        log_error("server %s listed a name or a handle that no file can have",
                  request->nfs->config->host);

    bool end = xdr_get_bool(&reader);
    if (error || reader.broken) {
        page_builder_discard(&builder);
        nfs3_finish(request, -EIO);
        return;
    }
    page_builder_finish(&builder, op);
    op->page.verifier = verifier;
    op->page.end = end;
    nfs3_finish(request, 0);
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

static void readdir_reply(struct nfs3_request *request, int error, const union nfs3_result *reply)
{
    attr_from_post_op(&request->op->dir_attr, &reply->contents.attributes);
    if (error)
        listing_failed(request, error, reply->status);
    else
        finish_page(request, reply->contents.rest);
}

static const struct nfs3_step list_names = {.send = send_readdir, .reply = readdir_reply};

static void readdirplus_reply(struct nfs3_request *request, int error,
                              const union nfs3_result *reply)
{
    if (error == -EOPNOTSUPP)
        request->nfs->backend.cheap_attrs = false;
    /* A directory that may be read but not searched still has names to give. */
    if (error == -EOPNOTSUPP || error == -EACCES)
        nfs3_step(request, &list_names);
    else
        readdir_reply(request, error, reply);
}

void begin_list(struct nfs3_request *request)
{
    static const struct nfs3_step list_all = {.send = send_readdirplus, .reply = readdirplus_reply};

    request->listing_size = nfs_listing_size(request->nfs->config->rsize);
    nfs3_step(request, request->nfs->backend.cheap_attrs ? &list_all : &list_names);
}

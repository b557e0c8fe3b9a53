/*
 * One page of a directory, as large as the connection carries. The directory's attributes are read
 * before its entries, so that they never vouch for a change that the page lacks.
 */
#include "internal.h"

#include <dirent.h>
#include <errno.h>

static uint64_t entry_attributes(const struct nfs4_request *request)
{
    if (request->bare_entries)
        return ATTRIBUTE(RDATTR_ERROR) | ATTRIBUTE(MOUNTED_ON_FILEID);
    if (request->nfs->config->no_rdirplus)
        return ATTRIBUTE(RDATTR_ERROR) | IDENTITY_ATTRIBUTES;
    return ATTRIBUTE(RDATTR_ERROR) | ATTRIBUTE(FILEHANDLE) | FILE_ATTRIBUTES;
}

static bool build_list(struct nfs4_request *request, struct nfs4_compound *compound)
{
    const struct backend_op *op = request->op;

    compound_put_object(compound, &op->target);
    compound_getattr(compound, FILE_ATTRIBUTES);

    struct rpc_writer *list = compound_add(compound, V4_READDIR);
    uint64_t verifier = op->page.cookie ? op->page.verifier : 0;

    xdr_put_u64(list, op->page.cookie);
    xdr_put_fixed(list, &verifier, sizeof(verifier));
    xdr_put_u32(list, request->nfs->max_listing); /* of names */
    xdr_put_u32(list, request->nfs->max_listing); /* in all */
    put_bitmap(list, entry_attributes(request));
    return true;
}

/* Sets `*unmapped` if the entry's owners are not known yet. */
static int add_entry(struct nfs4_request *request, struct rpc_page_builder *builder,
                     const struct nfs4_entry *entry, bool *unmapped)
{
    struct nfs4_owners *owners = request->nfs->owners;
    struct nfs4_attributes decoded;

    if (!attributes_decode(&entry->attributes, &decoded) || decoded.handle.length > HANDLE_MAX)
        return -EIO;

    struct backend_page_entry added = {
        .name = entry->name.data,
        .cookie = entry->cookie,
        .type = IFTODT(decoded.type),
        .attr = decoded.attr,
    };

    if (decoded.entry_status != NFS4_OK)
        added.attr.mode = 0;
    if (added.attr.mode) {
        added.handle = (const uint8_t *)decoded.handle.data;
        added.handle_length = decoded.handle.length;
        *unmapped |= !owners_find_id(owners, OWNER_USER, decoded.owner, &added.attr.uid);
        *unmapped |= !owners_find_id(owners, OWNER_GROUP, decoded.group, &added.attr.gid);
    }
    /* An entry that the server will not describe still needs a number, or readdir() drops it. */
    if (!added.attr.inode)
        added.attr.inode = stable_hash(added.name, entry->name.length) | 1;
    return page_builder_add(builder, &added, entry->name.length);
}

/* Once the entries are in their final place, the request can fill in their owners later. */
static void await_owners(struct nfs4_request *request, struct rpc_reader entries)
{
    struct backend_page_entry *added = request->op->page.entries;
    struct nfs4_attributes decoded;

    for (struct nfs4_entry entry; reply_next_entry(&entries, &entry);) {
        if (!name_is_valid(entry.name.data, entry.name.length))
            continue;
        if (added->attr.mode && attributes_decode(&entry.attributes, &decoded))
            request_take_owners(request, &decoded, &added->attr);
        added++;
    }
}

static int take_page(struct nfs4_request *request, const struct nfs4_result *result)
{
    struct backend_op *op = request->op;
    struct rpc_reader entries = result->page.entries;
    struct rpc_page_builder builder = {0};
    bool unmapped = false;

    for (struct nfs4_entry entry; reply_next_entry(&entries, &entry);) {
        int error = add_entry(request, &builder, &entry, &unmapped);

        if (error) {
            page_builder_discard(&builder);
            return error;
        }
    }
    page_builder_finish(&builder, op);
    op->page.end = result->page.end;
    op->page.verifier = result->page.verifier;
    if (unmapped)
        await_owners(request, result->page.entries);
    return 0;
}

static void read_list(struct nfs4_request *request, struct nfs4_reply *reply)
{
    request_read_attr(request, reply, &request->op->dir_attr);

    const struct nfs4_result *result = reply_next(reply, V4_READDIR);

    if (result) {
        request_end(request, take_page(request, result));
    } else if (reply->status == NFS4ERR_BAD_COOKIE || reply->status == NFS4ERR_NOT_SAME) {
        request_end(request, -ESPIPE);
    } else if (reply->failed == V4_READDIR && !request->bare_entries &&
               (reply->status == NFS4ERR_ACCESS || reply->status == NFS4ERR_NOTSUPP ||
                reply->status == NFS4ERR_ATTRNOTSUPP)) {
        /* Names need only the right to read the directory; attributes need the right to search. */
        request->bare_entries = true;
        request_run(request, request->step);
    } else {
        request_end(request, reply_error(reply));
    }
}

void start_list(struct nfs4_request *request)
{
    static const struct nfs4_step step = {.build = build_list, .reply = read_list};

    request_run(request, &step);
}

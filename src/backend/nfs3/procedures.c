/*
 * Encodes calls and decodes replies. libnfs's codecs do all that has a fixed size. Handles, names,
 * entries and file data, whose lengths are the server's word, go through the checked cursor.
 */
#include "nfs3/internal.h"

static void get_handle(struct rpc_reader *reader, nfs_fh3 *handle)
{
    struct rpc_bytes bytes = xdr_get_bytes(reader);

    *handle = wire_handle((const uint8_t *)bytes.data, bytes.length);
}

static void get_lookup(struct rpc_reader *reader, union nfs3_result *result)
{
    LOOKUP3resok *ok = &result->lookup.LOOKUP3res_u.resok;

    xdr_get_as(reader, nfsstat3, &result->lookup.status);
    if (result->status != NFS3_OK) {
        xdr_get_as(reader, LOOKUP3resfail, &result->lookup.LOOKUP3res_u.resfail);
        return;
    }
    get_handle(reader, &ok->object);
    xdr_get_as(reader, post_op_attr, &ok->obj_attributes);
    xdr_get_as(reader, post_op_attr, &ok->dir_attributes);
}

static void get_created(struct rpc_reader *reader, union nfs3_result *result)
{
    CREATE3resok *ok = &result->create.CREATE3res_u.resok;

    xdr_get_as(reader, nfsstat3, &result->create.status);
    if (result->status != NFS3_OK) {
        xdr_get_as(reader, CREATE3resfail, &result->create.CREATE3res_u.resfail);
        return;
    }
    ok->obj.handle_follows = xdr_get_bool(reader);
    if (ok->obj.handle_follows)
        get_handle(reader, &ok->obj.post_op_fh3_u.handle);
    xdr_get_as(reader, post_op_attr, &ok->obj_attributes);
    xdr_get_as(reader, wcc_data, &ok->dir_wcc);
}

static void get_contents(struct rpc_reader *reader, union nfs3_result *result)
{
    xdr_get_as(reader, nfsstat3, &result->contents.status);
    xdr_get_as(reader, post_op_attr, &result->contents.attributes);
    result->contents.rest = *reader;
}

#define FIXED(name)                                                                                \
    [NFS3_##                                                                                       \
        name] = {.arguments = (zdrproc_t)zdr_##name##3args, .result = (zdrproc_t)zdr_##name##3res}
#define COUNTED(name, decoder)                                                                     \
    [NFS3_##name] = {.arguments = (zdrproc_t)zdr_##name##3args, .get = (decoder)}

static const struct {
    zdrproc_t arguments, result;
    void (*get)(struct rpc_reader *reader, union nfs3_result *result);
} procedures[] = {
    FIXED(GETATTR),
    FIXED(SETATTR),
    COUNTED(LOOKUP, get_lookup),
    FIXED(ACCESS),
    COUNTED(READLINK, get_contents),
    COUNTED(READ, get_contents),
    [NFS3_WRITE] = {.result = (zdrproc_t)zdr_WRITE3res},
    COUNTED(CREATE, get_created),
    COUNTED(MKDIR, get_created),
    COUNTED(SYMLINK, get_created),
    COUNTED(MKNOD, get_created),
    FIXED(REMOVE),
    FIXED(RMDIR),
    FIXED(RENAME),
    FIXED(LINK),
    COUNTED(READDIR, get_contents),
    COUNTED(READDIRPLUS, get_contents),
    FIXED(FSSTAT),
    FIXED(FSINFO),
    FIXED(PATHCONF),
    FIXED(COMMIT),
    [ANY_ACL_PROCEDURE] = {.get = get_contents},
};

void nfs3_put_arguments(struct rpc_writer *writer, uint32_t procedure, const void *arguments)
{
    if (procedure != NFS3_WRITE) {
        xdr_put_with(writer, procedures[procedure].arguments, arguments);
        return;
    }

    const WRITE3args *write = arguments;
    xdr_put_bytes(writer, write->file.data.data_val, write->file.data.data_len);
    xdr_put_u64(writer, write->offset);
    xdr_put_u32(writer, write->count);
    xdr_put_u32(writer, write->stable);
    xdr_put_bytes(writer, write->data.data_val, write->data.data_len);
}

bool nfs3_get_result(struct rpc_reader *reader, uint32_t procedure, union nfs3_result *result)
{
    memset(result, 0, sizeof(*result));
    if (procedures[procedure].get)
        procedures[procedure].get(reader, result);
    else
        xdr_get_with(reader, procedures[procedure].result, result);
    return !reader->broken;
}

/* Everything that differs between versions of libnfs, or that its headers do not promise. */
#include "rpc/libnfs.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* Every version exports these. */
void *zdr_malloc(ZDR *stream, uint32_t size);
void rpc_set_timeout(struct rpc_context *context, int milliseconds);
void rpc_set_interface(struct rpc_context *context, const char *interface);

#ifdef LIBNFS_API_V2
#define QUEUE(call, ...) (rpc_##call##_task(__VA_ARGS__) != NULL)
#define QUEUE_SIZED(call, ...) (rpc_##call##_task2(__VA_ARGS__) != NULL)
#else
#define QUEUE(call, ...) (rpc_##call##_async(__VA_ARGS__) == 0)
#define QUEUE_SIZED(call, ...) (rpc_##call##_async2(__VA_ARGS__) == 0)
#endif

#define QUEUE_REQUEST(call)                                                                        \
    QUEUE(call, context, request->callback, request->arguments, request->context)

#define REPLY_HASH_BUCKETS 1024
/* Room for a symbolic link's text, owners' names and the like. */
#define COMPOUND_SPARE_ROOM 8192

struct rpc_context *libnfs_context_new(void)
{
    struct rpc_context *context = rpc_init_context();

    if (!context)
        return NULL;
    rpc_set_timeout(context, -1);
#ifdef LIBNFS_HAS_HASH_SIZE
    rpc_set_hash_size(context, REPLY_HASH_BUCKETS);
#endif
    /* From 5.0.3 on it sends with writev(). */
    struct sigaction action;
    if (sigaction(SIGPIPE, NULL, &action) == 0 && action.sa_handler == SIG_DFL)
        signal(SIGPIPE, SIG_IGN);
    return context;
}

void libnfs_use_interface(struct rpc_context *context, const char *interface)
{
    rpc_set_interface(context, interface);
}

void *libnfs_reply_memory(ZDR *stream, uint32_t size)
{
    const uint32_t alignment = _Alignof(uint64_t);
    char *memory = zdr_malloc(stream, size + alignment);

    return memset(memory + (-(uintptr_t)memory & (alignment - 1)), 0, size);
}

#ifdef LIBNFS_API_V2
/*
 * Version 6 moves file data past its codecs, and then takes any failed READ for a broken
 * connection. As in xdr.c, these definitions take the place of the library's. The first two put the
 * data of NFSv4 back into the COMPOUND.
 */
uint32_t zdr_READ4resok(ZDR *stream, READ4resok *result)
{
    return zdr_bool(stream, &result->eof) &&
           zdr_bytes(stream, &result->data.data_val, &result->data.data_len, UINT32_MAX);
}

uint32_t zdr_WRITE4args(ZDR *stream, WRITE4args *arguments)
{
    return zdr_stateid4(stream, &arguments->stateid) && zdr_offset4(stream, &arguments->offset) &&
           zdr_stable_how4(stream, &arguments->stable) &&
           zdr_bytes(stream, &arguments->data.data_val, &arguments->data.data_len, UINT32_MAX);
}

/* Where a reply says MSG_ACCEPTED, which is a word of zeros. */
#define ZERO_WORD_POSITION 8

uint32_t zdr_READ3res_zero_copy(ZDR *stream, READ3res *result);

/* The library goes on to read a length at the position that this leaves, and then that much data.
 */
uint32_t zdr_READ3res_zero_copy(ZDR *stream, READ3res *result)
{
    READ3resok *ok = &result->READ3res_u.resok;
    bool good =
        zdr_nfsstat3(stream, &result->status) && zdr_post_op_attr(stream, &ok->file_attributes);

    if (good && result->status == NFS3_OK) {
        good = zdr_count3(stream, &ok->count) && zdr_bool(stream, &ok->eof) &&
               zdr_u_int(stream, &ok->data.data_len);
        if (good)
            return zdr_setpos(stream, zdr_getpos(stream) - 4);
    }
    zdr_setpos(stream, ZERO_WORD_POSITION);
    return good;
}

/* A compiler may have inlined the library's own, so this tries them through their callers. */
bool libnfs_carries_file_data(void)
{
    uint32_t reply[] = {htonl(NFS4_OK), htonl(true), htonl(4), 0}, call[16];
    READ4res read = {0};
    nfs_argop4 write = {.argop = NFS4_OP_WRITE, .nfs_argop4_u.opwrite.data = {4, "data"}};
    ZDR stream;

    zdrmem_create(&stream, (char *)reply, sizeof(reply), ZDR_DECODE);
    if (!zdr_READ4res(&stream, &read) || zdr_getpos(&stream) != sizeof(reply))
        return false;
    zdrmem_create(&stream, (char *)call, sizeof(call), ZDR_ENCODE);
    return zdr_nfs_argop4(&stream, &write) &&
           memcmp((char *)call + zdr_getpos(&stream) - 4, "data", 4) == 0;
}

static bool queue_read(struct rpc_context *context, struct rpc_libnfs_request *request)
{
    READ3args *arguments = request->arguments;
    size_t size = max_u64(arguments->count, 1);

    request->buffer = xmalloc(size);
    return QUEUE(nfs3_read, context, request->callback, request->buffer, size, arguments,
                 request->context);
}
#else
bool libnfs_carries_file_data(void)
{
    return true;
}

static bool queue_read(struct rpc_context *context, struct rpc_libnfs_request *request)
{
    return QUEUE_REQUEST(nfs3_read);
}
#endif

void libnfs_complete_reply(void *reply, void *buffer)
{
    READ3res *result = reply;

    if (buffer && result->status == NFS3_OK)
        result->READ3res_u.resok.data.data_val = buffer;
}

static bool queue_nfs3(struct rpc_context *context, struct rpc_libnfs_request *request)
{
    switch (request->procedure) {
    case NFS3_GETATTR:
        return QUEUE_REQUEST(nfs3_getattr);
    case NFS3_SETATTR:
        return QUEUE_REQUEST(nfs3_setattr);
    case NFS3_LOOKUP:
        return QUEUE_REQUEST(nfs3_lookup);
    case NFS3_ACCESS:
        return QUEUE_REQUEST(nfs3_access);
    case NFS3_READLINK:
        return QUEUE_REQUEST(nfs3_readlink);
    case NFS3_WRITE:
        return QUEUE_REQUEST(nfs3_write);
    case NFS3_CREATE:
        return QUEUE_REQUEST(nfs3_create);
    case NFS3_MKDIR:
        return QUEUE_REQUEST(nfs3_mkdir);
    case NFS3_SYMLINK:
        return QUEUE_REQUEST(nfs3_symlink);
    case NFS3_MKNOD:
        return QUEUE_REQUEST(nfs3_mknod);
    case NFS3_REMOVE:
        return QUEUE_REQUEST(nfs3_remove);
    case NFS3_RMDIR:
        return QUEUE_REQUEST(nfs3_rmdir);
    case NFS3_RENAME:
        return QUEUE_REQUEST(nfs3_rename);
    case NFS3_LINK:
        return QUEUE_REQUEST(nfs3_link);
    case NFS3_READDIR:
        return QUEUE_REQUEST(nfs3_readdir);
    case NFS3_READDIRPLUS:
        return QUEUE_REQUEST(nfs3_readdirplus);
    case NFS3_FSSTAT:
        return QUEUE_REQUEST(nfs3_fsstat);
    case NFS3_FSINFO:
        return QUEUE_REQUEST(nfs3_fsinfo);
    case NFS3_PATHCONF:
        return QUEUE_REQUEST(nfs3_pathconf);
    case NFS3_COMMIT:
        return QUEUE_REQUEST(nfs3_commit);
    case NFS3_READ:
        return queue_read(context, request);
    default:
        return false;
    }
}

static bool queue_compound(struct rpc_context *context, struct rpc_libnfs_request *request)
{
#ifdef LIBNFS_HAS_LARGE_COMPOUNDS
    COMPOUND4args *compound = request->arguments;
    size_t room = COMPOUND_SPARE_ROOM;

    for (u_int i = 0; i < compound->argarray.argarray_len; i++) {
        const nfs_argop4 *operation = &compound->argarray.argarray_val[i];
        if (operation->argop == NFS4_OP_WRITE)
            room += operation->nfs_argop4_u.opwrite.data.data_len;
    }
    return QUEUE_SIZED(nfs4_compound, context, request->callback, compound, request->context, room);
#else
    return QUEUE_REQUEST(nfs4_compound);
#endif
}

static bool queue_portmap(struct rpc_context *context, struct rpc_libnfs_request *request)
{
    const pmap2_mapping *mapping = request->arguments;

    if (request->version == PMAP_V3)
        return QUEUE(pmap3_getaddr, context, request->arguments, request->callback,
                     request->context);
    return QUEUE(pmap2_getport, context, mapping->prog, mapping->vers, mapping->prot,
                 request->callback, request->context);
}

bool libnfs_queue(struct rpc_context *context, struct rpc_libnfs_request *request)
{
    if (request->procedure == 0)
        return QUEUE(null, context, request->program, request->version, request->callback,
                     request->context);
    if (request->program == PMAP_PROGRAM)
        return queue_portmap(context, request);
    if (request->program == MOUNT_PROGRAM)
        return request->procedure == MOUNT3_MNT && QUEUE_REQUEST(mount3_mnt);
    return request->version == NFS_V3 ? queue_nfs3(context, request)
                                      : queue_compound(context, request);
}

/* libnfs reports these as text only. */
int libnfs_reply_error(const char *text)
{
    if (!text || strstr(text, "reconnect"))
        return 0;
    if (strstr(text, "not accepted"))
        return -EACCES;
    if (strstr(text, "Procedure not available"))
        return -EOPNOTSUPP;
    if (strstr(text, "Program not available") || strstr(text, "version mismatch"))
        return -EPROTONOSUPPORT;
    return -EIO;
}

bool libnfs_stream_was_garbled(struct rpc_context *context)
{
    static const char *const signs[] = {"exceeds limit", "garbage pdu", "adjust_inbuf", "Fragment",
                                        "recordmarker"};
    const char *text = rpc_get_error(context);

    for (size_t i = 0; text && i < ARRAY_SIZE(signs); i++)
        if (strstr(text, signs[i]))
            return true;
    return false;
}

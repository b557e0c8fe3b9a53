/* libnfs's raw API, made to look the same from 4.0 to 6. Include libnfs through this file only. */
#pragma once

#include "briskfs/util.h"

#include <netinet/in.h>
#include <sys/time.h>

#include <nfsc/libnfs.h>

/* It defines types with these names. */
#define groups mount_groups
#define name mount_name
#include <nfsc/libnfs-raw-mount.h>
#undef groups
#undef name

#include <nfsc/libnfs-raw-nfs.h>
#include <nfsc/libnfs-raw-portmap.h>
#include <nfsc/libnfs-raw.h>

/* These names of NFSv4 operations are taken by backend.h. */
#define OP_ACCESS NFS4_OP_ACCESS
#define OP_CLOSE NFS4_OP_CLOSE
#define OP_CREATE NFS4_OP_CREATE
#define OP_GETATTR NFS4_OP_GETATTR
#define OP_LINK NFS4_OP_LINK
#define OP_LOCK NFS4_OP_LOCK
#define OP_LOOKUP NFS4_OP_LOOKUP
#define OP_OPEN NFS4_OP_OPEN
#define OP_READ NFS4_OP_READ
#define OP_READLINK NFS4_OP_READLINK
#define OP_RENAME NFS4_OP_RENAME
#define OP_SETATTR NFS4_OP_SETATTR
#define OP_WRITE NFS4_OP_WRITE
#include <nfsc/libnfs-raw-nfs4.h>
#undef OP_ACCESS
#undef OP_CLOSE
#undef OP_CREATE
#undef OP_GETATTR
#undef OP_LINK
#undef OP_LOCK
#undef OP_LOOKUP
#undef OP_OPEN
#undef OP_READ
#undef OP_READLINK
#undef OP_RENAME
#undef OP_SETATTR
#undef OP_WRITE

/*
 * The build defines LIBNFS_HAS_SESSIONS where libnfs can speak NFSv4.1, and
 * LIBNFS_HAS_LARGE_COMPOUNDS where it can encode a COMPOUND of more than 4 KiB.
 */

/* The most file data or directory entries in one call or reply. */
#define RPC_PAYLOAD_MAX 0x100000

/* The most data in the WRITE of a COMPOUND that has a handle and a few small operations too. */
#ifdef LIBNFS_HAS_LARGE_COMPOUNDS
#define COMPOUND_WRITE_MAX RPC_PAYLOAD_MAX
#else
#define COMPOUND_WRITE_MAX 3072
#endif

/* One call, in the form that the functions below take. */
struct rpc_libnfs_request {
    uint32_t program, version, procedure;
    void *arguments;
    rpc_cb callback;
    void *context;
    void *buffer; /* out: from malloc(), or NULL; libnfs may write to it until it calls back */
};

/* A context with libnfs's own timers off, or NULL. */
struct rpc_context *libnfs_context_new(void);
/* Link-local IPv6 addresses need this, because libnfs drops their scope. */
void libnfs_use_interface(struct rpc_context *context, const char *interface);
/* Encodes and queues a call. False if it does not fit, and then there is no callback. */
bool libnfs_queue(struct rpc_context *context, struct rpc_libnfs_request *request);
/* Puts what libnfs read into a request's `buffer` where the decoded reply should have it. */
void libnfs_complete_reply(void *reply, void *buffer);
/* The errno for the text that a callback got with RPC_STATUS_ERROR; 0 if the link was at fault. */
int libnfs_reply_error(const char *text);
/* After rpc_service() has failed: whether the cause was what the server sent. */
bool libnfs_stream_was_garbled(struct rpc_context *context);
/* Memory that lasts as long as the decoded reply, aligned for any of its fields. */
void *libnfs_reply_memory(ZDR *stream, uint32_t size);
/* False for a version 6 that keeps its own codecs of READ and WRITE, and so cannot be used. */
bool libnfs_carries_file_data(void);
/* Whether libnfs's decoders use the checked primitives of xdr.c. */
bool libnfs_decoders_are_checked(void);

/* libnfs's raw API, made to look the same from 4.0 to 6. Include libnfs through this file only. */
#pragma once

#include "briskfs/util.h"

#include <netinet/in.h>
#include <sys/time.h>

#include <nfsc/libnfs.h>

#include <nfsc/libnfs-raw-mount.h>
#include <nfsc/libnfs-raw-nfs.h>
#include <nfsc/libnfs-raw-nfs4.h>
#include <nfsc/libnfs-raw-portmap.h>
#include <nfsc/libnfs-raw.h>

/*
 * The build defines LIBNFS_HAS_SESSIONS where libnfs can speak NFSv4.1, and
 * LIBNFS_HAS_LARGE_COMPOUNDS where it can encode a COMPOUND of more than 4 KiB.
 */

/* The most file data or directory entries in one call or reply. */
#define RPC_PAYLOAD_MAX (1024 * 1024)

/* The most data in the WRITE of a COMPOUND that has a handle and a few small operations too. */
#ifdef LIBNFS_HAS_LARGE_COMPOUNDS
#define COMPOUND_WRITE_MAX RPC_PAYLOAD_MAX
#else
#define COMPOUND_WRITE_MAX 3072
#endif

/* One call, in the form that the functions below take. */
struct libnfs_request {
    uint32_t program, version, procedure;
    void *arguments;
    rpc_cb callback;
    void *context;
    void *buffer; /* out: from malloc(), or NULL; libnfs may write to it until it calls back */
};

/* A context with libnfs's own timers off, or NULL. */
struct rpc_context *libnfs_context_new(void);
int libnfs_connect(struct rpc_context *context, const char *address, uint16_t port,
                   uint32_t program, uint32_t version);
/* Encodes and queues a call. False if it does not fit, and then there is no callback. */
bool libnfs_queue(struct rpc_context *context, struct libnfs_request *request);
/* Puts what libnfs read into a request's `buffer` where the decoded reply should have it. */
void libnfs_complete_reply(void *reply, void *buffer);
/* The errno for the text that a callback got with RPC_STATUS_ERROR; 0 if the link was at fault. */
int libnfs_reply_error(const char *text);

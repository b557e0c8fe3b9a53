/*
 * libnfs's types and codecs, which are all that is used of it, and are the same in every release.
 * Include libnfs through this file only.
 */
#pragma once

#include "rpc/xdr.h"

#include <nfsc/libnfs-zdr.h>

/* It defines types with these names. */
#define groups mount_groups
#define name mount_name
#include <nfsc/libnfs-raw-mount.h>
#undef groups
#undef name

#include <nfsc/libnfs-raw-nfs.h>
#include <nfsc/libnfs-raw-nlm.h>
#include <nfsc/libnfs-raw-nsm.h>
#include <nfsc/libnfs-raw-portmap.h>

/* `value` points to a `type`. It may hold handles, names and a path, but no file data. */
#define xdr_put_as(writer, type, value)                                                            \
    xdr_put_with(writer, (zdrproc_t)zdr_##type, (const type *){value})
/*
 * Only for a type with no list, string or other counted part: libnfs would trust the server's
 * count.
 */
#define xdr_get_as(reader, type, value) xdr_get_with(reader, (zdrproc_t)zdr_##type, (type *){value})

void xdr_put_with(struct rpc_writer *writer, zdrproc_t codec, const void *value);
void xdr_get_with(struct rpc_reader *reader, zdrproc_t codec, void *value);

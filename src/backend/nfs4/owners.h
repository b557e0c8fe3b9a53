/* Turns the protocol's owners and groups, numbers or name@domain, into ids and back. */
#pragma once

#include "attributes.h"
#include "briskfs/loop.h"
#include "idmap.h"

struct nfs4_owners;

/* `answered` is called when a question that had to wait may have its answer. */
struct nfs4_owners *owners_new(struct loop *loop, void (*answered)(void *context), void *context);
void owners_free(struct nfs4_owners *owners);

/*
 * Neither waits. False means that the user database is being asked, and gives a stand-in for the
 * meantime: ID_NOBODY, or the id in digits. An unknown owner gets much the same.
 */
bool owners_find_id(struct nfs4_owners *owners, enum nfs4_owner_kind kind, struct rpc_bytes owner,
                    uint32_t *id);
bool owners_find_name(struct nfs4_owners *owners, enum nfs4_owner_kind kind, uint32_t id,
                      char name[OWNER_LENGTH_MAX + 1]);

/* Chooses among the flavours that a server lists for an export, as the kernel's client does. */
#pragma once

#include "briskfs/nfs.h"
#include "rpc/xdr.h"

/* A zeroed one is empty. */
struct rpc_offer {
    enum nfs_flavour flavours[FLAVOUR_COUNT]; /* those that briskfs has, in the server's order */
    unsigned count;
};

/* From the reply to MNT, and to SECINFO. */
struct rpc_offer offer_from_mount(struct rpc_reader *reader);
struct rpc_offer offer_from_secinfo(struct rpc_reader *reader);
/* For a server that does not say: every flavour, the strongest first. */
struct rpc_offer offer_of_all(void);
/* `sys` if both sides allow it, or else the server's first that is `allowed`. False if none is. */
bool offer_choose(const struct rpc_offer *offer, unsigned allowed, enum nfs_flavour *choice);
/* For when that has failed. Gives -EACCES. */
int offer_complain(const struct rpc_offer *offer, const struct nfs_config *config,
                   struct log_complaint *complaint);

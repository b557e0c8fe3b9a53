/* The NFSv4 backend, below the write buffer. */
#pragma once

#include "briskfs/nfs.h"

/*
 * As nfs_backend_open(). -EPROTONOSUPPORT means that the server does not speak a version that the
 * config allows, and -ENOENT that its NFSv4 name space does not have the export.
 */
int nfs4_open(struct loop *loop, const struct nfs_config *config, struct backend **backend,
              struct log_complaint *complaint);

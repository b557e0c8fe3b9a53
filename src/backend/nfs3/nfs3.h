/* NFS version 3. */
#pragma once

#include "briskfs/nfs.h"

/* As nfs_backend_open(), without the write buffer. */
int nfs3_open(struct loop *loop, const struct nfs_config *config, struct backend **backend,
              struct log_complaint *complaint);

/* What tlshd.conf(5) says to a client. The kernel's client goes by the same file. */
#pragma once

#include "briskfs/log.h"

#include <stdio.h>

enum rpc_tls_setting {
    TLS_TRUSTSTORE,
    TLS_CRL,
    TLS_CERTIFICATE,
    TLS_PRIVATE_KEY,
    TLS_SETTING_COUNT
};

/* It starts out zeroed, and is freed whether or not it could be read. */
struct rpc_tls_config {
    const char *path;                /* where it is, or would be */
    char *values[TLS_SETTING_COUNT]; /* an absolute path or a URL; NULL if not set */
};

/* Blocks. Having no file is no error, unless the environment names one. */
int tls_config_read(struct rpc_tls_config *config, struct log_complaint *complaint);
/* The same for a file that is open. `path` must be set. */
int tls_config_parse(struct rpc_tls_config *config, FILE *file, struct log_complaint *complaint);
void tls_config_free(struct rpc_tls_config *config);
const char *tls_config_key(enum rpc_tls_setting setting);

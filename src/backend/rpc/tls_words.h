/* Words the failures of a TLS session, each with its remedy. */
#pragma once

#include "rpc/tls_keys.h"

/* `status` is GnuTLS's error, and `name` what the server's certificate had to show. */
void tls_word_failure(gnutls_session_t session, int status, const char *name,
                      const struct rpc_tls_keys *keys, struct log_complaint *complaint);

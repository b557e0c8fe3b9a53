#include "rpc/tls_words.h"

#include "rpc/tls.h"

#include <arpa/inet.h>
#include <gnutls/x509.h>
#include <stdlib.h>

#define NAME_SIZE 256
#define NAMES_SHOWN 4

/* False after the last. The text is empty for a kind of name that no host has. */
static bool spell_alternative_name(gnutls_x509_crt_t certificate, unsigned index,
                                   char text[NAME_SIZE])
{
    char name[NAME_SIZE] = "";
    size_t size = sizeof(name) - 1;
    int kind = gnutls_x509_crt_get_subject_alt_name(certificate, index, name, &size, NULL);

    snprintf(text, NAME_SIZE, "%s", kind == GNUTLS_SAN_DNSNAME ? name : "");
    if (kind == GNUTLS_SAN_IPADDRESS)
        inet_ntop(size == sizeof(struct in_addr) ? AF_INET : AF_INET6, name, text, NAME_SIZE);
    return kind >= 0;
}

static char *names_in(gnutls_x509_crt_t certificate)
{
    char name[NAME_SIZE], *names = NULL;
    size_t size = sizeof(name);

    for (unsigned i = 0; i < NAMES_SHOWN && spell_alternative_name(certificate, i, name); i++) {
        if (name[0]) {
            AUTO_FREE char *earlier = names;
            names = earlier ? xasprintf("%s, %s", earlier, name) : xstrdup(name);
        }
    }
    if (names)
        return names;
    return xstrdup(gnutls_x509_crt_get_dn(certificate, name, &size) == 0 ? name : "another name");
}

static void word_distrust(gnutls_x509_crt_t certificate, const struct rpc_tls_config *config,
                          struct log_complaint *complaint)
{
    const char *store = config->values[TLS_TRUSTSTORE];
    char issuer[NAME_SIZE];
    size_t size = sizeof(issuer);
    bool is_named = gnutls_x509_crt_get_issuer_dn(certificate, issuer, &size) == 0;

    complain(complaint, FAILURE_TLS,
             "its certificate is signed by '%s', which is not trusted in %s; add that authority's "
             "certificate there, or set x509.truststore under [authenticate.client] in %s",
             is_named ? issuer : "?", store ? store : "the system's trust store", config->path);
}

/* The gravest fault comes first: the name and dates of a forgery do not matter. */
static void word_faults(gnutls_x509_crt_t certificate, unsigned faults, const char *name,
                        const struct rpc_tls_config *config, struct log_complaint *complaint)
{
    if (faults & GNUTLS_CERT_REVOKED) {
        complain(complaint, FAILURE_TLS,
                 "its certificate has been revoked; the server needs a new one");
    } else if (faults & GNUTLS_CERT_SIGNER_NOT_FOUND) {
        word_distrust(certificate, config, complaint);
    } else if (faults & (GNUTLS_CERT_EXPIRED | GNUTLS_CERT_NOT_ACTIVATED)) {
        complain(complaint, FAILURE_TLS,
                 "its certificate, or that of an authority above it, %s; renew it, or correct "
                 "this machine's clock",
                 faults & GNUTLS_CERT_EXPIRED ? "has expired" : "is not valid yet");
    } else if (faults == (GNUTLS_CERT_INVALID | GNUTLS_CERT_UNEXPECTED_OWNER)) {
        AUTO_FREE char *names = names_in(certificate);

        complain(complaint, FAILURE_TLS,
                 "its certificate is for %s, not for %s; mount it by a name in the certificate, "
                 "or have this one added",
                 names, name);
    } else {
        gnutls_datum_t text = {0};

        gnutls_certificate_verification_status_print(faults, GNUTLS_CRT_X509, &text, 0);
        complain(complaint, FAILURE_TLS,
                 "its certificate fails a check (%.*s); the server needs a new one",
                 text.size ? (int)text.size - 1 : 0, text.size ? (char *)text.data : "");
        gnutls_free(text.data);
    }
}

static void word_certificate(gnutls_session_t session, const char *name,
                             const struct rpc_tls_config *config, struct log_complaint *complaint)
{
    unsigned count = 0;
    const gnutls_datum_t *chain = gnutls_certificate_get_peers(session, &count);
    gnutls_x509_crt_t certificate = NULL;

    if (count > 0 && gnutls_x509_crt_init(&certificate) == 0 &&
        gnutls_x509_crt_import(certificate, chain, GNUTLS_X509_FMT_DER) == 0)
        word_faults(certificate, gnutls_session_get_verify_cert_status(session), name, config,
                    complaint);
    else
        complain(complaint, FAILURE_TLS, "it shows no certificate; give the server one");
    gnutls_x509_crt_deinit(certificate);
}

static bool is_about_a_certificate(gnutls_alert_description_t alert)
{
    return (alert >= GNUTLS_A_BAD_CERTIFICATE && alert <= GNUTLS_A_CERTIFICATE_UNKNOWN) ||
           alert == GNUTLS_A_UNKNOWN_CA || alert == GNUTLS_A_ACCESS_DENIED ||
           alert == GNUTLS_A_CERTIFICATE_REQUIRED;
}

static void word_alert(gnutls_alert_description_t alert, const struct rpc_tls_keys *keys,
                       struct log_complaint *complaint)
{
    const char *said = gnutls_alert_get_name(alert);

    if (!said)
        said = "an unknown alert";
    if (!is_about_a_certificate(alert))
        complain(complaint, FAILURE_TLS,
                 "it ended the session (%s); check that it has TLS 1.3, and see its log", said);
    else if (keys->is_mutual)
        complain(complaint, FAILURE_TLS,
                 "it refuses this machine's certificate %s (%s); check that it is current, and "
                 "that the server trusts its authority",
                 keys->config.values[TLS_CERTIFICATE], said);
    else
        complain(complaint, FAILURE_TLS,
                 "it demands a certificate of this machine (%s); mount with xprtsec=mtls", said);
}

void tls_word_failure(gnutls_session_t session, int status, const char *name,
                      const struct rpc_tls_keys *keys, struct log_complaint *complaint)
{
    switch (status) {
    case GNUTLS_E_CERTIFICATE_VERIFICATION_ERROR:
        word_certificate(session, name, &keys->config, complaint);
        break;
    case GNUTLS_E_FATAL_ALERT_RECEIVED:
        word_alert(gnutls_alert_get(session), keys, complaint);
        break;
    case GNUTLS_E_DECRYPTION_FAILED:
        complain(complaint, FAILURE_TLS,
                 "what it sent was changed on the way; check the network between here and there");
        break;
    default:
        complain(complaint, FAILURE_TLS,
                 "what it sent is not good TLS 1.3 (%s); see its log, and check what stands "
                 "between here and there",
                 gnutls_strerror(status));
    }
}

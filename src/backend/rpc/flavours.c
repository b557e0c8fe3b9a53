#include "rpc/flavours.h"

#include "rpc/codecs.h"
#include "rpc/tls.h"

#include <stdio.h>
#include <string.h>

/* RFC 2623. krb5i and krb5p follow it, as their services do. */
#define PSEUDO_FLAVOUR_KRB5 390003
#define SERVICE_NONE 1

static void add(struct rpc_offer *offer, enum nfs_flavour flavour)
{
    for (unsigned i = 0; i < offer->count; i++)
        if (offer->flavours[i] == flavour)
            return;
    offer->flavours[offer->count++] = flavour;
}

static void add_kerberos(struct rpc_offer *offer, uint32_t strength)
{
    if (strength <= FLAVOUR_KRB5P - FLAVOUR_KRB5)
        add(offer, FLAVOUR_KRB5 + strength);
}

static void add_all(struct rpc_offer *offer)
{
    for (unsigned flavour = FLAVOUR_COUNT; flavour-- > 0;)
        add(offer, flavour);
}

struct rpc_offer offer_of_all(void)
{
    struct rpc_offer offer = {0};

    add_all(&offer);
    return offer;
}

struct rpc_offer offer_from_mount(struct rpc_reader *reader)
{
    struct rpc_offer offer = {0};
    uint32_t count = xdr_get_u32(reader);
    bool takes_any = count == 0;

    for (uint32_t i = 0; i < count && !reader->broken; i++) {
        uint32_t flavour = xdr_get_u32(reader);

        if (flavour == AUTH_UNIX)
            add(&offer, FLAVOUR_SYS);
        add_kerberos(&offer, flavour - PSEUDO_FLAVOUR_KRB5);
        takes_any |= flavour == AUTH_NONE;
    }
    if (takes_any)
        add_all(&offer);
    return offer;
}

static bool is_kerberos(struct rpc_bytes mechanism)
{
    static const char oid[] = "\x2a\x86\x48\x86\xf7\x12\x01\x02\x02";
    const size_t length = sizeof(oid) - 1;

    /* Some servers put the tag and the length of ASN.1 before it. */
    return (mechanism.length == length || mechanism.length == length + 2) &&
           memcmp(mechanism.data + mechanism.length - length, oid, length) == 0;
}

struct rpc_offer offer_from_secinfo(struct rpc_reader *reader)
{
    struct rpc_offer offer = {0};

    for (uint32_t count = xdr_get_u32(reader); count > 0 && !reader->broken; count--) {
        uint32_t flavour = xdr_get_u32(reader);

        if (flavour == AUTH_UNIX)
            add(&offer, FLAVOUR_SYS);
        if (flavour != RPC_AUTH_GSS)
            continue;

        struct rpc_bytes mechanism = xdr_get_bytes(reader);
        uint32_t quality = xdr_get_u32(reader), service = xdr_get_u32(reader);
        if (is_kerberos(mechanism) && quality == 0)
            add_kerberos(&offer, service - SERVICE_NONE);
    }
    return offer;
}

bool offer_choose(const struct rpc_offer *offer, unsigned allowed, enum nfs_flavour *choice)
{
    bool found = false;

    for (unsigned i = 0; i < offer->count; i++) {
        enum nfs_flavour flavour = offer->flavours[i];

        if ((allowed & FLAVOUR_BIT(flavour)) && (!found || flavour == FLAVOUR_SYS)) {
            *choice = flavour;
            found = true;
        }
    }
    return found;
}

int offer_complain(const struct rpc_offer *offer, const struct nfs_config *config,
                   struct log_complaint *complaint)
{
    char list[sizeof(":sys:krb5:krb5i:krb5p")] = "";
    enum nfs_flavour tried;

    /* Linux refuses a wrong transport in the same way, and then lists what it has refused. */
    if (offer->count == 0 || offer_choose(offer, config->flavours, &tried))
        return complain(complaint, -EACCES,
                        "server %s refuses %s under each flavour that was tried; check "
                        "sec= in its exports and in this mount's options%s",
                        config->host, config->export_path, tls_advice(config));
    for (size_t i = 0, used = 0; i < offer->count; i++)
        used +=
            snprintf(list + used, sizeof(list) - used, ":%s", nfs_flavour_name(offer->flavours[i]));
    return complain(complaint, -EACCES, "server %s exports %s only with sec=%s; %s", config->host,
                    config->export_path, list + 1,
                    HAVE_KERBEROS ? "mount with that, or change the export"
                                  : "this build has no Kerberos, so add sec=sys to the export");
}

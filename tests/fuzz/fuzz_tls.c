/* What TLS reads before GnuTLS takes over: the reply to the probe, and tlshd.conf. */
#include "fuzz.h"
#include "rpc/starttls.h"
#include "rpc/tls_config.h"

#include <string.h>

static void read_as_answer(struct rpc_bytes record)
{
    struct rpc_reader reader = xdr_reader_of(record);
    uint32_t xid = xdr_get_u32(&reader);

    if (starttls_get_answer(record, xid) == STARTTLS_AGREED)
        require(memmem(record.data, record.length, "STARTTLS", 8));
    require(starttls_get_answer(record, xid + 1) == STARTTLS_GARBLED);
}

/* After a heading, so that most inputs reach the keys. */
static void read_as_config(const char *heading, struct rpc_bytes text)
{
    size_t start = strlen(heading), size = start + text.length;
    AUTO_FREE char *contents = xreallocarray(xstrdup(heading), size + 1, 1);
    struct rpc_tls_config config = {.path = "/etc/tlshd.conf"};
    struct log_complaint complaint;

    memcpy(contents + start, text.data, text.length);

    FILE *file = fmemopen(contents, size, "r");
    require(file);
    if (tls_config_parse(&config, file, &complaint) != 0)
        require(strstr(complaint.text, "line "));
    for (enum rpc_tls_setting setting = 0; setting < TLS_SETTING_COUNT; setting++)
        require(!config.values[setting] || strpbrk(config.values[setting], "/:"));
    tls_config_free(&config);
    fclose(file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const struct rpc_bytes input = {(const char *)data, size};

    read_as_answer(input);
    read_as_config("\n", input);
    read_as_config("[authenticate.client]\nx509.crl=", input);
    return 0;
}

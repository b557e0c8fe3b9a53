/*
 * Tells which names briskfs hides, and which a server may. It keeps no state: the answer depends
 * only on the name, and on which daemons of this host are alive.
 */
#include "special_names.h"

#include <ctype.h>
#include <stdio.h>

bool name_is_hidden(struct core *core, const char *name)
{
    const size_t prefix = strlen(STAND_IN_PREFIX);
    char *end, canonical[NAME_LENGTH_MAX + 1];

    if (name[0] != '.' || strncmp(name, STAND_IN_PREFIX, prefix) != 0)
        return false;
    unsigned long long host = strtoull(name + prefix, &end, 16);
    unsigned long long daemon = *end ? strtoull(end + 1, &end, 16) : 0;
    unsigned long long serial = *end ? strtoull(end + 1, &end, 16) : 0;
    /* Only a name exactly as we would have written it. */
    snprintf(canonical, sizeof(canonical), STAND_IN_FORMAT, host, daemon, serial);
    if (strcmp(name, canonical) != 0 || host != core->host->host_id)
        return false;
    return daemon == core->host->daemon_id || !core->host->daemon_is_alive(core->host, daemon);
}

bool name_may_be_unlisted(const char *name)
{
    return ispunct((unsigned char)name[0]) && name[0] != '_' && name[0] != '-';
}

bool name_is_snapshot(const char *name)
{
    static const char *const names[] = {".snapshot", ".snapshots", ".snap",    ".zfs",
                                        ".ckpt",     "~snapshot",  "#snapshot"};

    if (!name_may_be_unlisted(name))
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

/* Owners' names, as the site has set them up in /etc/idmapd.conf. Both calls may block for long. */
#pragma once

#include "briskfs/util.h"

#define ID_NOBODY 65534

enum nfs4_owner_kind {
    OWNER_USER,
    OWNER_GROUP,
};

/* False gives the site's id for unknown owners. */
bool idmap_find_id(enum nfs4_owner_kind kind, const char *owner, uint32_t *id);
/* NULL if the id has no name. `server_domain` may be NULL. */
char *idmap_find_name(enum nfs4_owner_kind kind, uint32_t id, const char *server_domain);

/* Names that are not ordinary files' names. */
#pragma once

#include "cache/state.h"

#define STAND_IN_PREFIX ".briskfs-"
#define STAND_IN_FORMAT STAND_IN_PREFIX "%016llx-%016llx-%llx"

/* Whether the name is a stand-in of this daemon, or of a dead one of this host. */
bool name_is_hidden(struct core *core, const char *name);
/* Servers leave names such as .snapshot out of their listings. */
bool name_may_be_unlisted(const char *name);
/* Whether servers are known to keep snapshots under this name. */
bool name_is_snapshot(const char *name);

/* The calls that read extended attributes and ACLs for the cache. */
#pragma once

#include "cache/xattrs.h"
#include "calls/call.h"

/* Its reply fills the answer that xattrs_expect() is told of, if any. */
struct core_call *xattr_read_new(struct core *core, struct core_node *node,
                                 struct backend_credentials *credentials, const char *question);
bool xattr_read_ahead_has_room(struct core *core);
void xattr_read_ahead(struct core *core, struct core_node *node,
                      struct backend_credentials *credentials, const char *question);

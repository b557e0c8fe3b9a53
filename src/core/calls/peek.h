/* A peek fetches a link's text or a small file's bytes, with nothing open and nobody waiting. */
#pragma once

#include "cache/contents.h"

/* Whether it is a link or a small file that a peek could fetch, and nothing here is changing it. */
bool peek_is_possible(const struct core *core, const struct core_node *node);
/* Whether max_inflight and the cache leave room for that. */
bool peek_has_room(const struct core *core, const struct core_node *node);
void peek_start(struct core *core, struct core_node *node, struct backend_credentials *credentials,
                const char *why);
/* Whether the calls in flight leave room for one more that nobody waits for. */
bool peek_may_start(const struct core *core);

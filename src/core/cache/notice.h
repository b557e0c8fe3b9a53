/* Invalidations of names whose arrival in the kernel the core waits for. */
#pragma once

#include "cache/node.h"

/* Takes over a reference to the node. `sent` is the notice's tick. */
typedef void notice_heard(struct core *core, struct core_node *node, uint64_t sent);

void notice_send(struct core *core, const struct core_node *dir, const char *name,
                 enum core_name_news news, struct core_node *node, notice_heard *heard);
/* The kernel has gone, so all count as heard. */
void notices_give_up(struct core *core);

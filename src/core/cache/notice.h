/* Invalidations whose arrival in the kernel the core waits for. */
#pragma once

#include "cache/node.h"

/* Takes over a reference to the node. `sent` is the notice's tick. */
typedef void notice_heard(struct core *core, struct core_node *node, uint64_t sent);

void notice_send(struct core *core, const struct core_node *dir, const char *name,
                 enum core_name_news news, struct core_node *node, notice_heard *heard);
/* Of the node's attributes and pages. */
void notice_drop_data(struct core *core, struct core_node *node, notice_heard *heard);
/* Each arrival wakes `core->notice_waiters`. */
bool notices_have_arrived(const struct core *core, uint64_t sent_before);
/* The kernel has gone, so all count as heard. */
void notices_give_up(struct core *core);

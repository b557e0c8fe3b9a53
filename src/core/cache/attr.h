/* Takes what replies say into a node's attributes. */
#pragma once

#include "cache/dir.h"

/* Takes in attributes from a call that was sent at `sent`, unless newer ones are known. */
void node_learn_attr(struct core *core, struct core_node *node, const struct backend_attr *attr,
                     uint64_t sent);
/* The same for the reply to a change, which may have brought none. */
void node_changed(struct core *core, struct core_node *node, const struct backend_attr *attr,
                  uint64_t sent);
/* The backend's attributes, which are from `tick`, take the place of a draft's. */
void node_replace_attr(struct core *core, struct core_node *node, const struct backend_attr *attr,
                       uint64_t tick);
/* A buffered write reached `end`. Its size and mtime stand in until the backend has the data. */
void node_extended(struct core *core, struct core_node *node, uint64_t end);
void node_expire_attr(struct core *core, struct core_node *node);
/* The next open must drop the pages that the kernel has cached. */
void node_doubt_pages(struct core_node *node);

/* Whether any change after `tick` must have moved the ctime, if the backend's clock is right. */
bool node_was_still(struct core *core, const struct backend_attr *attr, uint64_t tick);
/* A call sent at `sent` is the first to show this change stamp. */
void dir_note_version(struct core *core, struct core_dir *dir, const struct backend_attr *attr,
                      uint64_t sent);

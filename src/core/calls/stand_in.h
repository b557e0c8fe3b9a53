/*
 * A stand-in is the hidden name that keeps an open file on the backend after its own name has
 * gone. A holder is a private directory of stand-ins that rmdir has moved out of its way, and is
 * a stand-in itself.
 */
#pragma once

#include "calls/call.h"

/* Whether a name must be kept for this file when its last one is removed. */
bool stand_in_needed(const struct core *core, const struct core_node *node);
/* Makes one that does not exist on the backend yet. It is pinned once, and in flight. */
struct core_stand_in *stand_in_new(struct core *core, struct core_node *dir,
                                   struct backend_credentials *credentials);
bool stand_in_is_holder(const struct core_stand_in *stand_in);
/* The directory that a user would say it is in. */
struct core_node *stand_in_visible_dir(const struct core_stand_in *stand_in);
void stand_in_wake(struct core *core, const struct core_stand_in *stand_in);
/* A stand-in is no longer in `dir`. */
void stand_in_leave_dir(struct core *core, struct core_node *dir);
void stand_in_let_go(struct core *core, struct core_stand_in *stand_in, bool was_removed);
/* Removes it, if nothing needs it any more. */
void stand_in_review(struct core *core, struct core_stand_in *stand_in);

bool stand_ins_are_in(const struct core *core, const struct core_node *dir);
bool stand_in_is_in_use(const struct core *core, const char *name);
void stand_ins_log_remaining(struct core *core);

/* A listing showed a hidden name. Removes it, unless it is in use. */
void orphan_reap(struct core *core, struct core_dir *dir, const char *name,
                 struct backend_credentials *credentials);

/* Removals that have been answered and are not done yet. */
#pragma once

#include "calls/call.h"

/* What a removal's -ECANCELED says about the file that it was meant for. */
enum core_mismatch {
    FILE_CHANGED,
    FILE_REPLACED
};
enum core_mismatch removal_mismatch(struct core_call *call, struct core_node *victim);
/* A request from `began` has removed or replaced this name. Call it before the entry changes. */
void removal_note_doubt(struct core *core, struct core_dir *dir, const char *name, uint64_t began);
/* Edits the cache for a name that is gone. No `victim` means that another client came first. */
void removal_succeeded(struct core *core, struct core_dir *dir, const char *name,
                       struct core_node *victim);

/* Hides the entry, and removes it in the background. The window must have room. */
void removal_start(struct core *core, struct core_dir *dir, struct core_entry *entry,
                   const struct core_caller *caller);
/*
 * Of the RMDIRs in `top` and below it that wait for replies, sends those that have nothing unsent
 * beneath them. False if none waits.
 */
bool removal_send_deepest(struct core *core, const struct core_node *top);

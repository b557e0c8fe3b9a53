/* Removals that have been answered and are not done yet. */
#pragma once

#include "calls/call.h"

/* What a removal's -ECANCELED says about the file that it was meant for. */
enum mismatch {
    FILE_CHANGED,
    FILE_REPLACED
};
enum mismatch removal_mismatch(struct call *call, struct node *victim);
/* Edits the cache for a name that the backend has removed. */
void removal_succeeded(struct core *core, struct dir *dir, const char *name, struct node *victim);

/* Hides the entry, and removes it in the background. The window must have room. */
void removal_start(struct core *core, struct dir *dir, struct entry *entry,
                   const struct caller *caller);

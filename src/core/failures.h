/* Removals that failed after they were answered, until somebody has been told. */
#pragma once

#include "job.h"

void failures_init(struct core *core);
void failures_free(struct core *core);
/* Logs and keeps one. */
void failures_add(struct core *core, struct node *dir, const char *name, uid_t uid, int error,
                  const char *cause);
/* Work was lost that no caller can be told of. Counts against a clean exit. */
void failures_note_loss(struct core *core);
bool failures_since_shutdown(const struct core *core);

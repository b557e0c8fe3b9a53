/* What the backend lets each set of credentials do in a directory. */
#pragma once

#include "job.h"

/* The rights, if they are known and recent; otherwise none. */
unsigned access_known(struct core *core, struct dir *dir, const struct credentials *credentials);
/* Asks the backend, unless it has been asked at `since` or later. Its reply has attributes too. */
void access_ask(struct core *core, struct dir *dir, struct credentials *credentials,
                uint64_t since);
/* The caller's rights as read at `since` or later. Gives 0, WAIT or an error. */
int access_get(struct job *job, struct dir *dir, uint64_t since, unsigned *rights);

/* Whether the caller may search this directory and those above it. Gives 0, WAIT or an error. */
int access_check_dir(struct job *job, struct node *dir);
/* The same for the directories above a node. */
int access_check_above(struct job *job, struct node *node);
/* Whether both the backend and the kernel are known to let the caller add a name. */
bool access_may_create(struct job *job, struct dir *dir);
void access_free(struct core *core, struct dir *dir);

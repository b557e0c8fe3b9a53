/* What every change to a directory goes through. Each of these gives 0, WAIT or an error. */
#pragma once

#include "ops/job.h"

/* Checks the caller's path, and that the mount and the names allow a change. */
int change_check(struct core_job *job);
/* Takes the request's directories. Changes to one directory reach the backend one at a time. */
int change_lock(struct core_job *job);
/* The caller was killed. No name in the directories that it holds is leased until it ends. */
void change_abandon(struct core_job *job);
/* Waits until no early removal could take the name. */
int change_wait_for_name(struct core_job *job, struct core_dir *dir, const char *name);
/*
 * Makes the file under this name, if any, the request's subject, and keeps others from opening it
 * until the request is done.
 */
int change_claim(struct core_job *job, struct core_dir *dir, const char *name);
/* Waits for the removals in a directory that is to go, and moves the stand-ins out of it. */
int change_empty_dir(struct core_job *job, struct core_node *victim, struct core_node *parent);
/* Gives back what the functions above took. */
void change_release(struct core_job *job);

/* The file that the request has claimed has lost its name. */
void change_note_removal(struct core_job *job);
/* No open can be on its way to this node any more. */
void change_drop_keeper(struct core *core, struct core_node *node);
/* The kernel is given a name for the node, and so may never forget it. */
void change_review_keeper(struct core *core, struct core_node *node);

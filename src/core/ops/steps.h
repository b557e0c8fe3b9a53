/* One step function for each kind of request. */
#pragma once

#include "ops/job.h"

int step_lookup(struct job *job);
int step_getattr(struct job *job);
int step_setattr(struct job *job);
int step_access(struct job *job);
int step_readlink(struct job *job);
int step_statfs(struct job *job);
int step_xattr(struct job *job);
int step_make(struct job *job);
int step_create(struct job *job);
int step_remove(struct job *job);
int step_rename(struct job *job);
int step_open(struct job *job);
int step_read(struct job *job);
int step_write(struct job *job);
int step_flush(struct job *job);
int step_fsync(struct job *job);
int step_release(struct job *job);
int step_lock(struct job *job);
int step_test_lock(struct job *job);
int step_opendir(struct job *job);
int step_readdir(struct job *job);
int step_releasedir(struct job *job);
int step_fsyncdir(struct job *job);
int step_sync(struct job *job);
int step_refresh(struct job *job);

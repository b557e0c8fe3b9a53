/* One step function for each kind of request. */
#pragma once

#include "ops/job.h"

int step_lookup(struct core_job *job);
/* The answer to a lookup that its caller may not make. */
int lookup_refuse(struct core_job *job, int error);
int step_getattr(struct core_job *job);
/* For a job that `stats_dir`. */
void getattr_end(struct core_job *job, int error);
int step_setattr(struct core_job *job);
int step_access(struct core_job *job);
int step_readlink(struct core_job *job);
int step_statfs(struct core_job *job);
int step_read_xattr(struct core_job *job);
int step_change_xattr(struct core_job *job);
int step_make(struct core_job *job);
int step_create(struct core_job *job);
int step_remove(struct core_job *job);
int step_rename(struct core_job *job);
int step_open(struct core_job *job);
int step_read(struct core_job *job);
int step_write(struct core_job *job);
int step_flush(struct core_job *job);
int step_fsync(struct core_job *job);
int step_release(struct core_job *job);
int step_lock(struct core_job *job);
int step_test_lock(struct core_job *job);
int step_allocate(struct core_job *job);
int step_seek(struct core_job *job);
int step_copy(struct core_job *job);
int step_opendir(struct core_job *job);
int step_readdir(struct core_job *job);
int step_releasedir(struct core_job *job);
int step_fsyncdir(struct core_job *job);
int step_sync(struct core_job *job);
int step_refresh(struct core_job *job);

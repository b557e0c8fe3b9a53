/* Open directories. */
#pragma once

#include "ops/job.h"

/* When the pass began that the process was reading a moment ago; otherwise `now`. */
uint64_t pass_began_or(const struct core_dir *dir, const struct core_process *process,
                       uint64_t now);
void pass_close(struct core *core, struct core_open_dir *open_dir);
void pass_close_all(struct core *core);

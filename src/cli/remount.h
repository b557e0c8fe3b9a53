/* `mount -o remount`, as the mount helper does it. */
#pragma once

#include "briskfs/log.h"

/* -EINVAL when an option is refused, and then nothing has changed. */
int remount_run(const char *mount_point, const char *options, bool only_check,
                struct log_complaint *complaint);

/* Reading /proc. */
#pragma once

#include "briskfs/util.h"

#include <sys/types.h>

/* A /proc directory whose numbers are those of this process's PID namespace, or -1. */
int proc_open(void);
/* Reads the start of a file, terminated. The path is relative to `dir_fd`. */
bool proc_read(int dir_fd, char *text, size_t size, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* What follows `label`, such as "\nUid:", in a status file; "" if it is missing. */
const char *proc_field(const char *status, const char *label);
/* In ticks since boot, or 0. This waits for a process that is in the middle of an exec. */
uint64_t proc_start_time(int proc_fd, pid_t pid);

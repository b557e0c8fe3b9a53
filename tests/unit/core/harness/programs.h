/* The programs that people run on a mount, made of system calls, and a way to run them at once. */
#pragma once

#include "syscalls.h"

#define BATCH 24 /* the entries that fit in one of Linux's READDIRPLUS requests */

typedef int program(struct process *process, const char *path);

struct core_job {
    struct process *process;
    program *run;
    char path[NAME_LENGTH_MAX + 1];
    struct event ended;
    int result;
};

/* Processes and jobs last until programs_stop(). */
struct process *process_new(uid_t uid);
struct process *child_new(struct process *parent);
struct process *thread_new(struct process *leader);
void programs_stop(void);

struct core_job *job_start(struct process *process, program *run, const char *path);
int job_wait(struct core_job *job);

/* Reads to the end, and returns 0 or the error. */
int read_rest(struct stream *stream, unsigned batch);
/* The caller clears `names`. */
int list_names(struct process *process, const char *path, struct names *names);

/* These return the number of names that they saw, or the first error. */
int run_ls(struct process *process, const char *path);
int run_ls_l(struct process *process, const char *path);
int run_du(struct process *process, const char *path);
int run_getfattr_r(struct process *process, const char *path);

/* These return 0 or the first error. */
int run_stat(struct process *process, const char *path);
int run_touch(struct process *process, const char *path);
int run_sync_dir(struct process *process, const char *path);
int run_setfattr(struct process *process, const char *path);
/* Like rm with a wildcard: lists, closes the directory, and unlinks all that it can. */
int run_rm_all(struct process *process, const char *path);
/* Like GNU's, but it always tries the rmdir, whose error it returns. */
int run_rm_r(struct process *process, const char *path);
int write_file(struct process *process, const char *path, const char *contents);
int read_file(struct process *process, const char *path, char *contents);

/* Being a daemon: descriptors, limits, signals, the log, and leaving the caller's terminal. */
#pragma once

#include "briskfs/log.h"

/* The first thing that a program does. */
void process_begin(void);
void process_set_debug(bool debug);

/*
 * Forks. Returns true in the child. The parent returns once the child has called
 * process_detach(), or has ended, and `*succeeded` says which.
 */
bool process_fork(bool *succeeded);
/* Lets the waiting parent go. Does nothing if there is none. */
void process_detach(void);

/* The sysctl fs.protected_hardlinks. True, the safe side, if it cannot be read. */
bool process_has_protected_hardlinks(void);

/* Before any thread starts. Returns a signalfd for the signals that ask a daemon to end. */
int process_prepare_to_serve(struct log_complaint *complaint);

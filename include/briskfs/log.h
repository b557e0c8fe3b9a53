/*
 * The daemon's log. Any thread may write to it. Each message is escaped as a whole, so a file
 * name can be passed with %s and still stays on one line of plain text.
 */
#pragma once

#include "briskfs/util.h"

#include <syslog.h>

enum log_target {
    LOG_TO_STDERR,  /* "briskfs: message" */
    LOG_TO_JOURNAL, /* standard error, with the <priority> prefix that journald reads */
    LOG_TO_SYSLOG,
};

void log_setup(enum log_target target, bool debug);
void log_at(int priority, const char *format, ...) __attribute__((format(printf, 2, 3)));

#define log_error(...) log_at(LOG_ERR, __VA_ARGS__)
#define log_warning(...) log_at(LOG_WARNING, __VA_ARGS__)
#define log_notice(...) log_at(LOG_NOTICE, __VA_ARGS__)
#define log_debug(...) log_at(LOG_DEBUG, __VA_ARGS__)

/* A copy in which every byte outside printable ASCII is \xNN, and a backslash is doubled. */
char *escape_bytes(const char *text);

/* Why start-up failed: one line that names the cause and the remedy. */
struct log_complaint {
    char text[2048];
};

/* Fills in the complaint and returns `error`, a negative errno. */
int complain(struct log_complaint *complaint, int error, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

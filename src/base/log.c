#include "briskfs/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static atomic_int current_target = LOG_TO_STDERR;
static atomic_bool debugging;

void log_setup(enum log_target target, bool debug)
{
    if (target == LOG_TO_SYSLOG)
        openlog("briskfs", LOG_PID, LOG_DAEMON);
    current_target = target;
    debugging = debug;
}

char *escape_bytes(const char *text)
{
    char *escaped = xmalloc(4 * strlen(text) + 1), *end = escaped;

    for (const unsigned char *byte = (const unsigned char *)text; *byte; byte++) {
        if (*byte < ' ' || *byte > '~') {
            end += sprintf(end, "\\x%02x", *byte);
            continue;
        }
        if (*byte == '\\')
            *end++ = '\\';
        *end++ = (char)*byte;
    }
    *end = '\0';
    return escaped;
}

void log_at(int priority, const char *format, ...)
{
    int saved_errno = errno;
    va_list arguments;
    char message[8192];

    if (priority == LOG_DEBUG && !debugging)
        return;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);

    char *line = escape_bytes(message);
    if (current_target == LOG_TO_SYSLOG)
        syslog(priority, "%s", line);
    else if (current_target == LOG_TO_JOURNAL)
        fprintf(stderr, "<%d>%s\n", priority, line);
    else
        fprintf(stderr, "briskfs: %s\n", line);
    free(line);
    errno = saved_errno;
}

int complain(struct log_complaint *complaint, int error, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(complaint->text, sizeof(complaint->text), format, arguments);
    va_end(arguments);
    return error;
}

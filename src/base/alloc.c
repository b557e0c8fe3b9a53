/* Allocation that cannot fail. Everything closed or synced is on the backend, so dying is safe. */
#include "briskfs/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <syslog.h>

static void *or_abort(void *memory)
{
    if (memory)
        return memory;
    /* Not log_error(), which allocates. */
    fputs("briskfs: out of memory\n", stderr);
    syslog(LOG_CRIT, "out of memory");
    abort();
}

void *xmalloc(size_t size)
{
    return or_abort(malloc(size ? size : 1));
}

void *xzalloc(size_t size)
{
    return or_abort(calloc(1, size ? size : 1));
}

void *xreallocarray(void *old, size_t count, size_t size)
{
    return or_abort(reallocarray(old, count ? count : 1, size));
}

char *xstrdup(const char *text)
{
    return or_abort(strdup(text));
}

char *xasprintf(const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return or_abort(length < 0 ? NULL : text);
}

void free_indirect(void *pointer_to_pointer)
{
    free(*(void **)pointer_to_pointer);
}

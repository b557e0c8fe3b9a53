/* A source is remote if a colon comes before its first slash, and a local directory otherwise. */
#include "source.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define URL_PREFIX "nfs://"
#define HOST_LENGTH_MAX 255
#define EXPORT_LENGTH_MAX 1024 /* the MOUNT protocol's */
#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"

/* Each of these returns NULL, or what is wrong and how to put it right. */

static const char *check_bracketed(const char *host)
{
    AUTO_FREE char *address = xstrdup(host);
    char *zone = strchr(address, '%');
    struct in6_addr parsed;

    if (zone)
        *zone++ = '\0';
    if (inet_pton(AF_INET6, address, &parsed) != 1 ||
        (zone && (!*zone || zone[strspn(zone, HOST_CHARACTERS)])))
        return "brackets hold an IPv6 address, as in [2001:db8::1]:/export";
    return NULL;
}

/* `ends` holds the characters that may follow the host. */
static const char *take_host(const char **cursor, const char *ends, struct cli_source *source)
{
    bool bracketed = **cursor == '[';
    const char *start = *cursor + bracketed;
    size_t length = strcspn(start, bracketed ? "]" : ends);

    if (bracketed && start[length] != ']')
        return "a bracket is not closed; write [2001:db8::1]:/export";
    if (length > HOST_LENGTH_MAX)
        return "the server's name is longer than 255 bytes; check it";
    source->host = xasprintf("%.*s", (int)length, start);
    *cursor = start + length + bracketed;
    if (bracketed)
        return check_bracketed(source->host);
    if (length == 0)
        return "it names no server; write host:/export, with an IPv6 address in brackets";
    if (strspn(source->host, HOST_CHARACTERS) < length)
        return "the server must be one host name or address; write host:/export, or ./NAME for a "
               "local directory";
    return NULL;
}

static const char *tidy_export(char *path)
{
    char *end = path;

    for (const char *from = path; *from; from++)
        if (*from != '/' || from == path || end[-1] != '/')
            *end++ = *from;
    if (end > path + 1 && end[-1] == '/')
        end--;
    *end = '\0';
    if (end - path > EXPORT_LENGTH_MAX)
        return "the export's path is longer than 1024 bytes; mount a directory above it";
    return NULL;
}

static const char *decode_percents(char *path)
{
    char *end = path;

    for (const char *from = path; *from; from++) {
        if (*from != '%') {
            *end++ = *from;
            continue;
        }
        if (!isxdigit((unsigned char)from[1]) || !isxdigit((unsigned char)from[2]))
            return "% must be followed by two hexadecimal digits; write %25 for the sign itself";
        *end = (char)strtol((char[]){from[1], from[2], '\0'}, NULL, 16);
        if (*end++ == '\0')
            return "a path cannot hold %00; remove it";
        from += 2;
    }
    *end = '\0';
    return NULL;
}

static const char *parse_url(const char *cursor, struct cli_source *source)
{
    const char *problem = take_host(&cursor, ":/", source);

    if (problem)
        return problem;
    if (*cursor == ':') {
        size_t digits = strspn(++cursor, "0123456789");
        unsigned long port = digits ? strtoul(cursor, NULL, 10) : 0;

        if (port == 0 || port > UINT16_MAX)
            return "the port must be from 1 to 65535; write nfs://host:2049/export";
        source->port = (uint16_t)port;
        cursor += digits;
    }
    if (*cursor != '/')
        return "it names no export; write nfs://host/export";
    if (strchr(cursor, '?'))
        return "a URL takes no query; give options with -o, and write %3F for the sign itself";
    source->path = xstrdup(cursor);
    problem = decode_percents(source->path);
    return problem ? problem : tidy_export(source->path);
}

static const char *parse_host_and_export(const char *cursor, struct cli_source *source)
{
    const char *problem = take_host(&cursor, ":", source);

    if (problem)
        return problem;
    if (cursor[0] == ':' && memchr(cursor + 1, ':', strcspn(cursor + 1, "/")))
        return "it has too many colons; put an IPv6 address in brackets, and a port in -o port=N";
    if (cursor[0] != ':' || cursor[1] != '/')
        return "the export must be an absolute path; write host:/export, or ./NAME for a local "
               "directory";
    source->path = xstrdup(cursor + 1);
    return tidy_export(source->path);
}

int source_parse(const char *text, struct cli_source *source, struct log_complaint *complaint)
{
    const char *problem = NULL;

    *source = (struct cli_source){0};
    if (!*text)
        problem = "it is empty; write host:/export or a directory";
    else if (strnlen(text, PATH_MAX) == PATH_MAX)
        problem = "it is longer than 4095 bytes; use a shorter path";
    else if (strncasecmp(text, URL_PREFIX, strlen(URL_PREFIX)) == 0)
        problem = parse_url(text + strlen(URL_PREFIX), source);
    else if (text[strcspn(text, ":/")] == ':')
        problem = parse_host_and_export(text, source);
    else
        source->path = xstrdup(text);

    if (!problem)
        return 0;
    source_free(source);
    return complain(complaint, -EINVAL, "bad source '%.200s': %s", text, problem);
}

void source_free(struct cli_source *source)
{
    free(source->host);
    free(source->path);
    *source = (struct cli_source){0};
}

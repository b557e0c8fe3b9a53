/*
 * tlshd reads its file with GLib's key-file parser. This takes what that takes, and what people add
 * by habit: a byte order mark, quotes, capitals, and comments after a semicolon. A setting that is
 * missed would widen the trust, so a line that makes no sense is an error.
 */
#include "rpc/tls_config.h"

#include <ctype.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PATH_VARIABLE "BRISKFS_TLS_CONFIG"
#define CLIENT_GROUP "authenticate.client"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define POST_QUANTUM_KEYS "x509.pq."

enum group {
    GROUP_NONE_YET,
    GROUP_CLIENT,
    GROUP_OTHER,
};

const char *tls_config_key(enum rpc_tls_setting setting)
{
    static const char *const keys[TLS_SETTING_COUNT] = {
        [TLS_TRUSTSTORE] = "x509.truststore",
        [TLS_CRL] = "x509.crl",
        [TLS_CERTIFICATE] = "x509.certificate",
        [TLS_PRIVATE_KEY] = "x509.private_key",
    };

    return keys[setting];
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static char *trim(char *text)
{
    char *end = text + strlen(text);

    while (end > text && isspace((unsigned char)end[-1]))
        *--end = '\0';
    while (isspace((unsigned char)*text))
        text++;
    return text;
}

static bool is_blank_or_comment(const char *text)
{
    return text[0] == '\0' || text[0] == '#' || text[0] == ';';
}

static char *unquote(char *text)
{
    size_t length = strlen(text);

    if (length < 2 || !strchr("\"'", text[0]) || text[length - 1] != text[0])
        return text;
    text[length - 1] = '\0';
    return text + 1;
}

static void unescape(char *text)
{
    static const char letters[] = "sntr\\", meanings[] = " \n\t\r\\";
    char *to = text;

    for (const char *from = text; *from; from++) {
        const char *letter = from[0] == '\\' && from[1] ? strchr(letters, from[1]) : NULL;

        *to++ = letter ? meanings[letter - letters] : *from;
        from += letter != NULL;
    }
    *to = '\0';
}

/* tlshd runs in the root directory, so that is where a relative path starts. */
static char *value_of(char *text)
{
    text = unquote(text);
    unescape(text);
    if (text[0] == '\0')
        return NULL;

    bool is_url = text[strcspn(text, ":/")] == ':';
    return xasprintf("%s%s", is_url || text[0] == '/' ? "" : "/", text);
}

static void set(struct rpc_tls_config *config, const char *key, char *text)
{
    for (enum rpc_tls_setting setting = 0; setting < TLS_SETTING_COUNT; setting++) {
        if (strcasecmp(key, tls_config_key(setting)) == 0) {
            free(config->values[setting]);
            config->values[setting] = value_of(text);
            return;
        }
    }
    /* A later tlshd may know it. Each attempt to reconnect comes here, and once is enough. */
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;

    if (!starts_with(key, POST_QUANTUM_KEYS) && !atomic_flag_test_and_set(&has_warned))
        log_warning("ignoring the unknown key '%.100s' under [" CLIENT_GROUP "] in %s", key,
                    config->path);
}

/* Gives what is wrong with the line, or NULL. */
static const char *take_line(struct rpc_tls_config *config, enum group *group, char *line)
{
    if (is_blank_or_comment(line))
        return NULL;

    char *mark = strchr(line, line[0] == '[' ? ']' : '=');
    if (!mark || (line[0] == '[' && !is_blank_or_comment(trim(mark + 1))))
        return "is not a [group], a key=value or a # comment; correct it";
    *mark = '\0';
    if (line[0] == '[')
        *group = strcasecmp(trim(line + 1), CLIENT_GROUP) == 0 ? GROUP_CLIENT : GROUP_OTHER;
    else if (*group == GROUP_NONE_YET)
        return "is in no group; put [" CLIENT_GROUP "] above it";
    else if (*group == GROUP_CLIENT)
        set(config, trim(line), trim(mark + 1));
    return NULL;
}

static int complain_of_file(const struct rpc_tls_config *config, int error,
                            struct log_complaint *complaint)
{
    return complain(complaint, error,
                    "cannot read %s: %s; make it readable, or name another file in " PATH_VARIABLE,
                    config->path, strerror(-error));
}

int tls_config_parse(struct rpc_tls_config *config, FILE *file, struct log_complaint *complaint)
{
    enum group group = GROUP_NONE_YET;
    AUTO_FREE char *line = NULL;
    size_t capacity = 0;
    ssize_t length;

    for (unsigned number = 1; (length = getline(&line, &capacity, file)) >= 0; number++) {
        size_t skipped = starts_with(line, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
        const char *fault = "is not plain text; save the file as UTF-8, with Unix line ends";

        /* A lone carriage return would hide the lines after it inside this one. */
        if (strlen(line) == (size_t)length && !strchr(trim(line + skipped), '\r'))
            fault = take_line(config, &group, trim(line + skipped));
        if (fault)
            return complain(complaint, -EINVAL, "line %u of %s %s", number, config->path, fault);
    }
    return feof(file) ? 0 : complain_of_file(config, -errno, complaint);
}

/* In tlshd's order. If neither is there, the first is the one that every release reads. */
static const char *usual_path(void)
{
    static const char older[] = "/etc/tlshd.conf", newer[] = "/etc/tlshd/config";
    bool has_older = access(older, F_OK) == 0;

    return has_older || (access(newer, F_OK) != 0 && errno == ENOENT) ? older : newer;
}

int tls_config_read(struct rpc_tls_config *config, struct log_complaint *complaint)
{
    const char *named = secure_getenv(PATH_VARIABLE);
    bool is_named = named && named[0];

    config->path = is_named ? named : usual_path();
    /* The daemon leaves its working directory, and reads the file again later. */
    if (config->path[0] != '/')
        return complain(complaint, -EINVAL, PATH_VARIABLE " is '%s'; give an absolute path", named);

    FILE *file = fopen(config->path, "re");
    if (!file)
        return errno == ENOENT && !is_named ? 0 : complain_of_file(config, -errno, complaint);

    int error = tls_config_parse(config, file, complaint);
    fclose(file);
    return error;
}

void tls_config_free(struct rpc_tls_config *config)
{
    for (enum rpc_tls_setting setting = 0; setting < TLS_SETTING_COUNT; setting++)
        free(config->values[setting]);
}

/* Socket names and JSON messages. Nothing here trusts its input, and names survive exactly. */
#include "protocol.h"

#include <glob.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

#define REPLACEMENT_CHARACTER 0xfffd
#define NESTING_MAX 16

void put_indirect(json_object **object)
{
    json_object_put(*object);
}

char *socket_prefix(dev_t device)
{
    return xasprintf(SOCKET_FAMILY "%u:%u/", major(device), minor(device));
}

socklen_t socket_address(const char *name, struct sockaddr_un *address)
{
    size_t length = strlen(name);

    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (length + 1 >= sizeof(address->sun_path))
        return 0;
    memcpy(address->sun_path + (name[0] != '/'), name, length + 1);
    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

void each_socket_file(const char *prefix, bool (*visit)(void *context, const char *path),
                      void *context)
{
    AUTO_FREE char *pattern = xasprintf(SOCKET_ROOT "%s*", prefix);
    glob_t found;

    if (glob(pattern, 0, NULL, &found) != 0)
        return;
    for (size_t i = 0; i < found.gl_pathc && visit(context, found.gl_pathv[i]);)
        i++;
    globfree(&found);
}

struct ucred peer_of(int fd)
{
    struct ucred peer = {.uid = (uid_t)-1};
    socklen_t size = sizeof(peer);

    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer;
}

bool peer_is_trusted(int fd, uid_t owner)
{
    uid_t peer = peer_of(fd).uid;

    return peer == 0 || peer == owner;
}

size_t decode_utf8(const char *text, uint32_t *code)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;

    *code = bytes[0];
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] > 0xf4)
        return 0;

    size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3f);
    }
    bool is_surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < smallest[length] || *code > 0x10ffff || is_surrogate ? 0 : length;
}

json_object *new_request(const char *command)
{
    json_object *request = json_object_new_object();

    add_count(request, "protocol", PROTOCOL_VERSION);
    add_text(request, "command", command);
    return request;
}

json_object *parse_message(const char *line, size_t length)
{
    json_tokener *tokener = json_tokener_new_ex(NESTING_MAX);

    if (!tokener)
        return NULL;
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    json_object *message = json_tokener_parse_ex(tokener, line, (int)length);
    json_tokener_free(tokener);
    if (json_object_is_type(message, json_type_object))
        return message;
    json_object_put(message);
    return NULL;
}

/* json-c leaves DEL and everything above it as it is, and some of that controls a terminal. */
char *format_message(json_object *message)
{
    const char *text = json_object_to_json_string_ext(message, JSON_C_TO_STRING_NOSLASHESCAPE);
    char *ascii = xmalloc(6 * strlen(text) + 1), *end = ascii;

    while (*text) {
        uint32_t code;
        size_t length = decode_utf8(text, &code);

        if (length == 0)
            end += sprintf(end, "\\u%04x", REPLACEMENT_CHARACTER);
        else if (code <= '~')
            *end++ = (char)code;
        else if (code <= 0xffff)
            end += sprintf(end, "\\u%04x", code);
        else
            end += sprintf(end, "\\u%04x\\u%04x", 0xd800 + ((code - 0x10000) >> 10),
                           0xdc00 + (code & 0x3ff));
        text += length ? length : 1;
    }
    *end = '\0';
    return ascii;
}

static json_object *add(json_object *parent, const char *key, json_object *value)
{
    if (!parent || !value || json_object_object_add(parent, key, value) < 0)
        abort(); /* out of memory, as in xmalloc() */
    return value;
}

json_object *add_object(json_object *parent, const char *key)
{
    return add(parent, key, json_object_new_object());
}

json_object *add_array(json_object *parent, const char *key)
{
    return add(parent, key, json_object_new_array());
}

void add_count(json_object *parent, const char *key, uint64_t count)
{
    add(parent, key, json_object_new_int64((int64_t)min_u64(count, INT64_MAX)));
}

void add_seconds(json_object *parent, const char *key, uint64_t duration)
{
    double seconds = (double)duration / SECOND;
    AUTO_FREE char *text = xasprintf("%.6f", seconds);

    add(parent, key, json_object_new_double_s(seconds, text));
}

void add_flag(json_object *parent, const char *key, bool flag)
{
    add(parent, key, json_object_new_boolean(flag));
}

void add_text(json_object *parent, const char *key, const char *text)
{
    add(parent, key, json_object_new_string(text));
}

void add_name(json_object *parent, const char *key, const char *name)
{
    size_t size = strlen(name);
    AUTO_FREE char *text = xzalloc(3 * size + 1);
    char *end = text;

    for (const char *next = name; *next;) {
        uint32_t code;
        size_t length = decode_utf8(next, &code);

        end = length ? mempcpy(end, next, length) : stpcpy(end, "\xef\xbf\xbd");
        next += length ? length : 1;
    }
    add_text(parent, key, text);
    if (strcmp(text, name) == 0)
        return;

    AUTO_FREE char *hex_key = xasprintf("%s_hex", key);
    AUTO_FREE char *hex = xmalloc(2 * size + 1);
    add_text(parent, hex_key, sodium_bin2hex(hex, 2 * size + 1, (const uint8_t *)name, size));
}

json_object *get_member(json_object *parent, const char *key, json_type type)
{
    json_object *member = json_object_object_get(parent, key);

    return json_object_is_type(member, type) ? member : NULL;
}

uint64_t get_count(json_object *parent, const char *key)
{
    int64_t count = json_object_get_int64(get_member(parent, key, json_type_int));

    return count < 0 ? 0 : (uint64_t)count;
}

bool get_flag(json_object *parent, const char *key)
{
    return json_object_get_boolean(get_member(parent, key, json_type_boolean));
}

double get_seconds(json_object *parent, const char *key)
{
    return json_object_get_double(get_member(parent, key, json_type_double));
}

const char *get_text(json_object *parent, const char *key)
{
    json_object *member = get_member(parent, key, json_type_string);

    return member ? json_object_get_string(member) : "";
}

char *get_name(json_object *parent, const char *key)
{
    AUTO_FREE char *hex_key = xasprintf("%s_hex", key);
    const char *hex = get_text(parent, hex_key);
    json_object *text = get_member(parent, key, json_type_string);

    if (!text)
        return NULL;

    size_t size = *hex ? strlen(hex) / 2 : (size_t)json_object_get_string_len(text);
    char *name = xzalloc(size + 1);
    bool valid = true;
    if (*hex)
        valid = sodium_hex2bin((uint8_t *)name, size, hex, strlen(hex), NULL, NULL, NULL) == 0;
    else
        memcpy(name, json_object_get_string(text), size);
    if (valid && strlen(name) == size)
        return name;
    free(name);
    return NULL;
}

/*
 * What briskctl and the daemon say to each other: one request on a connection, then replies, each
 * a JSON object on one line.
 *
 * The socket is abstract, so a crash leaves nothing behind and a user needs no directory for it.
 * Its name ends in random digits, so nobody can take it first. The name proves nothing: each side
 * checks the other's user id. An abstract name is seen in one network namespace only, so root's
 * daemon also listens under the same name in SOCKET_ROOT, where nobody else can put a socket.
 *
 * Root's daemon also answers other users, its guests, and shows them only what is their own.
 *
 *   request  {"protocol": N, "command": C, "path": P, "probe_ms": M}
 *   status   -> {"done": true, "status": {...}}, after up to M ms of waiting for the server
 *   sync     -> any number of {"progress": {...}}, {"failure": {...}} and
 *               {"earlier_failure": {...}}, then {"done": true}
 *   drain    -> like sync, but leaves every failure for its user to find
 *   refresh  -> any number of {"progress": {...}}, then {"done": true}
 *   watch    -> {"progress": {...}} until the daemon exits
 *   top      -> {"sample": {...}} at once, and every "interval_ms" until the mount has gone
 *   remount  -> {"done": true}, with a "complaint" if it refuses "options"; "check" changes nothing
 *
 * A last reply may carry "errno". Every reply carries "protocol": the older of the two sides'
 * versions. Commands and fields are only ever added, each side ignores fields that it does not
 * know, and an unknown command gives EOPNOTSUPP. So an upgrade can leave daemons running.
 */
#pragma once

#include "briskfs/util.h"

#include <json.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

#define PROTOCOL_VERSION 1
/* What the name of every daemon's socket starts with. */
#define SOCKET_FAMILY "briskfs/"
#define SOCKET_ROOT "/run/"
#define REQUEST_SIZE_MAX ((size_t)64 * 1024)
#define REPLY_SIZE_MAX ((size_t)16 * 1024 * 1024)

#define AUTO_PUT __attribute__((cleanup(put_indirect)))
void put_indirect(json_object **object);

/* What the name of the socket of a mount's daemon starts with. */
char *socket_prefix(dev_t device);
/* The address's length, or 0 if the name does not fit. It is abstract unless it starts with /. */
socklen_t socket_address(const char *name, struct sockaddr_un *address);
/* Visits the paths in SOCKET_ROOT that have this prefix, until `visit` gives false. */
void each_socket_file(const char *prefix, bool (*visit)(void *context, const char *path),
                      void *context);
/* Who is at the other end. If the kernel does not say, the user is -1, which nobody is. */
struct ucred peer_of(int fd);
/* Whether the other end is root or `owner`. */
bool peer_is_trusted(int fd, uid_t owner);

json_object *new_request(const char *command);
/* NULL unless the line is one JSON object. */
json_object *parse_message(const char *line, size_t length);
/* One line of printable ASCII, without its newline. */
char *format_message(json_object *message);

json_object *add_object(json_object *parent, const char *key);
json_object *add_array(json_object *parent, const char *key);
void add_count(json_object *parent, const char *key, uint64_t count);
void add_seconds(json_object *parent, const char *key, uint64_t duration);
void add_flag(json_object *parent, const char *key, bool flag);
void add_text(json_object *parent, const char *key, const char *text);
/* Bytes that are not UTF-8 become U+FFFD, and then KEY_hex holds the exact name. */
void add_name(json_object *parent, const char *key, const char *name);

/* These take a NULL parent, and give NULL, 0 or "" for what is missing or of another type. */
json_object *get_member(json_object *parent, const char *key, json_type type);
uint64_t get_count(json_object *parent, const char *key);
bool get_flag(json_object *parent, const char *key);
double get_seconds(json_object *parent, const char *key);
const char *get_text(json_object *parent, const char *key);
/* NULL when it is missing or malformed. */
char *get_name(json_object *parent, const char *key);

/* The length of the UTF-8 character at `text`, or 0 if there is none. */
size_t decode_utf8(const char *text, uint32_t *code);

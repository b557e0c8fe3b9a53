/* A client's connection to a mount's daemon, which root must not trust: any user can run one. */
#pragma once

#include "briskfs/mount.h"
#include "protocol.h"

/* For reading an answer that arrived while another daemon used up the time. */
#define ANSWER_GRACE (200 * MILLISECOND)

struct control_connection;

uint64_t monotonic_now(void);
/* Whether the mount is root's or this user's, or this user is root. The daemon checks too. */
bool may_ask(const struct mount *mount);
/* Visits the abstract sockets whose names start with `prefix`, until `visit` gives false. */
int each_listening_socket(const char *prefix, bool (*visit)(void *context, const char *name),
                          void *context);

/*
 * -EACCES when the caller may not ask, -ESRCH when no daemon listens within reach, and -ETIMEDOUT
 * when it takes no connections.
 */
int connection_open(const struct mount *mount, uint64_t deadline,
                    struct control_connection **connection);
/* NULL unless it takes a connection at once, and belongs to this process's user. */
struct control_connection *connection_open_own(const char *name);
pid_t connection_pid(const struct control_connection *connection);
void connection_close(struct control_connection *connection);

/* Takes what new_request() began. A failure shows in connection_receive(). */
void connection_ask(struct control_connection *connection, json_object *request);
/* -ETIMEDOUT at the deadline, -ECONNRESET when the daemon has hung up, -EPROTO for nonsense. */
int connection_receive(struct control_connection *connection, uint64_t deadline,
                       json_object **reply);
/* The answer to a status. */
int connection_receive_report(struct control_connection *connection, uint64_t deadline,
                              json_object **report);
/* The error that a last reply carries, or 0. */
int error_in_reply(json_object *reply);

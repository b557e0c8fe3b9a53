/* No mount vouches for these sockets, so even root listens to no other user's. */
#include "unmounted.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct unmounted_search {
    const struct mount_table *table;
    struct control_connection **connections;
    size_t count;
};

static bool has_mount(const struct mount_table *table, const char *name)
{
    for (size_t i = 0; i < table->count; i++) {
        AUTO_FREE char *prefix = socket_prefix(table->mounts[i].device);

        if (mount_is_briskfs(&table->mounts[i]) && strncmp(name, prefix, strlen(prefix)) == 0)
            return true;
    }
    return false;
}

static bool ask_if_unmounted(void *context, const char *name)
{
    struct unmounted_search *search = context;
    struct control_connection *connection =
        has_mount(search->table, name) ? NULL : connection_open_own(name);

    if (connection) {
        AUTO_PUT json_object *request = new_request("status");

        connection_ask(connection, request);
        search->connections =
            xreallocarray(search->connections, search->count + 1, sizeof(*search->connections));
        search->connections[search->count++] = connection;
    }
    return true;
}

json_object *fetch_unmounted(const struct mount_table *table, uint64_t deadline)
{
    struct unmounted_search search = {.table = table};
    json_object *reports = json_object_new_array();

    each_listening_socket(SOCKET_FAMILY, ask_if_unmounted, &search);
    for (size_t i = 0; i < search.count; i++) {
        json_object *report;

        deadline = max_u64(deadline, monotonic_now() + ANSWER_GRACE);

        int error = connection_receive_report(search.connections[i], deadline, &report);
        if (error == -ETIMEDOUT) {
            report = json_object_new_object();
            add_count(add_object(report, "daemon"), "pid", connection_pid(search.connections[i]));
        }
        /* One that has hung up has just ended. */
        if (!error || error == -ETIMEDOUT)
            json_object_array_add(reports, report);
        connection_close(search.connections[i]);
    }
    free(search.connections);
    return reports;
}

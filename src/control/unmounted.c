/* No mount vouches for these sockets, so anybody may be behind one, and all of it is bounded. */
#include "unmounted.h"

#include <string.h>

#define DAEMONS_MAX 64
/* A daemon answers from memory. One that does not must not hold up the status of the mounts. */
#define PATIENCE SECOND

struct search {
    const struct mount_table *table;
    struct control_connection *connections[DAEMONS_MAX];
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
    struct search *search = context;
    struct control_connection *connection =
        has_mount(search->table, name) ? NULL : connection_open_socket(name);

    if (connection) {
        connection_ask(connection, "status", NULL, 0);
        search->connections[search->count++] = connection;
    }
    return search->count < DAEMONS_MAX;
}

json_object *fetch_unmounted(const struct mount_table *table, uint64_t limit)
{
    struct search search = {.table = table};
    json_object *reports = json_object_new_array();
    uint64_t deadline = monotonic_now() + min_u64(limit, PATIENCE);

    each_listening_socket(SOCKET_FAMILY, ask_if_unmounted, &search);
    for (size_t i = 0; i < search.count; i++) {
        json_object *report;

        /* After the deadline, what has arrived meanwhile is still read. */
        if (connection_receive_report(search.connections[i],
                                      max_u64(deadline, monotonic_now() + 10 * MILLISECOND),
                                      &report) == 0) {
            add_count(report, "owner_uid", connection_peer(search.connections[i]));
            json_object_array_add(reports, report);
        }
        connection_close(search.connections[i]);
    }
    return reports;
}

/* Memory is bounded: past a limit, new senders go uncounted until the next sample. */
#include "census.h"

#include <stdio.h>
#include <stdlib.h>

#define SENDERS_MAX 4096
#define SENDERS_REPORTED 10

struct sender {
    struct table_link link;
    uid_t uid;
    pid_t pid;
    uint64_t requests, bytes;
    char name[32];
};

static struct sender *find_sender(struct table *table, uid_t uid, pid_t pid)
{
    uint32_t key[] = {uid, pid}, hash = table_hash(key, sizeof(key));
    struct sender *sender;

    for (struct table_link *link = table_find(table, hash); link; link = table_find_next(link)) {
        sender = container_of(link, struct sender, link);
        if (sender->uid == uid && sender->pid == pid)
            return sender;
    }
    if (table->count == SENDERS_MAX)
        return NULL;
    sender = xzalloc(sizeof(*sender));
    sender->uid = uid;
    sender->pid = pid;
    table_insert(table, &sender->link, hash);
    return sender;
}

static void count(struct sender *sender, const struct frontend_activity *activity)
{
    if (!sender)
        return;
    sender->requests++;
    sender->bytes += activity->bytes;
    snprintf(sender->name, sizeof(sender->name), "%s", activity->name);
}

void census_count(struct control_census *census, const struct frontend_activity *activity)
{
    count(find_sender(&census->users, activity->uid, 0), activity);
    count(find_sender(&census->processes, activity->uid, activity->pid), activity);
}

static int busiest_first(const void *first, const void *second)
{
    const struct sender *const *a = first, *const *b = second;

    return ((*a)->requests < (*b)->requests) - ((*a)->requests > (*b)->requests);
}

static void report_busiest(const struct table *table, bool are_processes, json_object *array)
{
    AUTO_FREE struct sender **senders = xreallocarray(NULL, table->count, sizeof(void *));
    size_t total = 0;

    table_for_each (link, table)
        senders[total++] = container_of(link, struct sender, link);
    qsort(senders, total, sizeof(void *), busiest_first);
    for (size_t i = 0; i < min_u64(total, SENDERS_REPORTED); i++) {
        json_object *entry = json_object_new_object();

        add_count(entry, "uid", senders[i]->uid);
        if (are_processes) {
            add_count(entry, "pid", senders[i]->pid);
            add_name(entry, "name", senders[i]->name);
        }
        add_count(entry, "requests", senders[i]->requests);
        add_count(entry, "bytes", senders[i]->bytes);
        json_object_array_add(array, entry);
    }
}

void census_report(const struct control_census *census, json_object *sample)
{
    report_busiest(&census->users, false, add_array(sample, "users"));
    report_busiest(&census->processes, true, add_array(sample, "processes"));
}

static void clear(struct table *table)
{
    table_for_each (link, table) {
        table_remove(table, link);
        free(container_of(link, struct sender, link));
    }
    table_trim(table);
}

void census_clear(struct control_census *census)
{
    clear(&census->users);
    clear(&census->processes);
}

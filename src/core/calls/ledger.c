/*
 * Owns the one record of late failures. Each is reported once, to its user or to root. Only the
 * most recent are kept by name. An older one that is still unreported leaves a mark on its
 * directory, so that no number of failures can make a sync succeed.
 */
#include "ledger.h"

#include "cache/path.h"

#define FAILURES_KEPT 1000
#define MARKS_KEPT 100000

struct record {
    struct list link;
    struct core_node *dir; /* NULL once it is reported */
    struct core_late_failure failure;
    uid_t uid; /* whose change it was */
    pid_t pid;
    uint64_t count; /* of a mark: how many failures it stands for */
};

struct core_ledger {
    struct list recent, marks;
    unsigned recent_count, mark_count;
    uint64_t unplaced; /* failures that there was no mark left for */
    bool since_shutdown;
};

void ledger_init(struct core *core)
{
    core->ledger = xzalloc(sizeof(*core->ledger));
    list_init(&core->ledger->recent);
    list_init(&core->ledger->marks);
}

static void record_free(struct core *core, struct record *record)
{
    list_remove(&record->link);
    node_unref(core, record->dir);
    free((char *)record->failure.path);
    free(record);
}

void ledger_free(struct core *core)
{
    list_splice(&core->ledger->recent, &core->ledger->marks);
    for (struct list *link; (link = list_pop(&core->ledger->recent));)
        record_free(core, container_of(link, struct record, link));
    free(core->ledger);
}

static void forget_oldest(struct core *core)
{
    struct core_ledger *ledger = core->ledger;
    struct record *oldest = container_of(list_pop(&ledger->recent), struct record, link);
    struct record *last = list_is_empty(&ledger->marks)
                              ? NULL
                              : container_of(ledger->marks.prev, struct record, link);

    assert(ledger->marks.prev);
    ledger->recent_count--;
    if (oldest->dir && last && last->dir == oldest->dir && last->uid == oldest->uid) {
        last->count++;
    } else if (oldest->dir && ledger->mark_count == MARKS_KEPT) {
        ledger->unplaced++;
    } else if (oldest->dir) {
        char *slash = strrchr(oldest->failure.path, '/');
        *(slash ? slash : (char *)oldest->failure.path) = '\0';
        ledger->mark_count++;
        list_append(&ledger->marks, &oldest->link);
        return;
    }
    record_free(core, oldest);
}

void ledger_add(struct core *core, const struct core_early_change *change, int error,
                const char *cause)
{
    struct record *record = xmalloc(sizeof(*record));

    *record = (struct record){
        .dir = node_ref(change->dir),
        .failure = {.action = change->verb,
                    .path = node_path(core, change->dir, change->name, true),
                    .error = error,
                    .wall_clock = loop_wall_clock(core->loop)},
        .uid = change->credentials->uid,
        .pid = change->pid,
        .count = 1,
    };
    list_append(&core->ledger->recent, &record->link);
    log_error("could not %s %s after answering that it was %s: %s", change->verb,
              record->failure.path, change->participle, cause);
    core->stats.late_failures++;
    core->stats.unreported_failures++;
    ledger_note_loss(core);
    if (++core->ledger->recent_count > FAILURES_KEPT)
        forget_oldest(core);
}

bool ledger_blames(const struct core *core, pid_t pid, uint64_t *seen)
{
    const struct list *recent = &core->ledger->recent;
    uint64_t unseen = core->stats.late_failures - *seen;

    *seen = core->stats.late_failures;
    for (const struct list *link = recent->prev; unseen > 0 && link != recent;
         link = link->prev, unseen--)
        if (container_of(link, struct record, link)->pid == pid)
            return true;
    return unseen > 0;
}

void ledger_note_loss(struct core *core)
{
    core->ledger->since_shutdown = core->shutting_down;
}

bool ledger_has_loss(const struct core *core)
{
    return core->ledger->since_shutdown;
}

void core_each_late_failure(struct core *core,
                            void (*visit)(void *context, const struct core_late_failure *failure),
                            void *context)
{
    list_for_each (record, &core->ledger->recent, struct record, link)
        visit(context, &record->failure);
}

static bool path_is_at_or_below(const char *path, const char *top)
{
    size_t length = strlen(top);

    return length == 0 ||
           (strncmp(path, top, length) == 0 && (!path[length] || path[length] == '/'));
}

/* Reports the record if it lies below `top` or the request's path. Says whether it did. */
static bool report(struct core *core, struct core_request *request, const struct core_node *top,
                   struct record *record, int *first_error)
{
    if (!record->dir ||
        !((top && node_is_at_or_below(record->dir, top)) ||
          (request->text && path_is_at_or_below(record->failure.path, request->text))))
        return false;
    /* Another user's database must neither fail for it, nor keep it from the deleter. */
    if (request->uid != 0 && request->uid != record->uid)
        return false;
    if (*first_error == 0)
        *first_error = record->failure.error;
    if (request->kind == REQUEST_SYNC)
        request->requester->report_failure(request, &record->failure);
    record->failure.reported = true;
    core->stats.unreported_failures -= record->count;
    node_unref(core, record->dir);
    record->dir = NULL;
    return true;
}

int ledger_report(struct core *core, struct core_request *request, const struct core_node *top)
{
    int error = 0;

    list_for_each (mark, &core->ledger->marks, struct record, link)
        if (report(core, request, top, mark, &error)) {
            core->ledger->mark_count--;
            record_free(core, mark);
        }
    if (core->stats.unreported_failures > 0)
        list_for_each (record, &core->ledger->recent, struct record, link)
            report(core, request, top, record, &error);
    if (core->ledger->unplaced == 0)
        return error;
    /* These may lie anywhere, so every sync fails until one has covered the whole mount. */
    if (top == core->root) {
        core->stats.unreported_failures -= core->ledger->unplaced;
        core->ledger->unplaced = 0;
    }
    return error ? error : -EIO;
}

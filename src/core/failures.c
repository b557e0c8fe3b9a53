/*
 * Only the most recent failures are kept by name. An older one that is still unreported leaves a
 * mark on its directory, so that no number of failures can make a sync succeed.
 */
#include "failures.h"

#include "backlog.h"
#include "refresh.h"

#define FAILURES_KEPT 1000
#define MARKS_KEPT 100000

struct record {
    struct list link;
    struct node *dir; /* NULL once it is reported */
    struct late_failure failure;
    uid_t uid;      /* the deleter's */
    uint64_t count; /* of a mark: how many failures it stands for */
};

struct failures {
    struct list recent, marks;
    unsigned recent_count, mark_count;
    uint64_t unplaced; /* failures that there was no mark left for */
    bool since_shutdown;
};

void failures_init(struct core *core)
{
    core->failures = xzalloc(sizeof(*core->failures));
    list_init(&core->failures->recent);
    list_init(&core->failures->marks);
}

static struct record *record_new(struct core *core, struct list *list, struct node *dir,
                                 const char *name, int error)
{
    struct record *record = xzalloc(sizeof(*record));

    record->dir = node_ref(dir);
    record->failure.path = node_path(core, dir, name, true);
    record->failure.error = error;
    record->failure.wall_clock = loop_wall_clock(core->loop);
    list_append(list, &record->link);
    return record;
}

static void record_free(struct core *core, struct record *record)
{
    list_remove(&record->link);
    node_unref(core, record->dir);
    free((char *)record->failure.path);
    free(record);
}

void failures_free(struct core *core)
{
    list_splice(&core->failures->recent, &core->failures->marks);
    for (struct list *link; (link = list_pop(&core->failures->recent));)
        record_free(core, container_of(link, struct record, link));
    free(core->failures);
}

static void forget_oldest(struct core *core)
{
    struct failures *failures = core->failures;
    struct record *oldest = container_of(list_pop(&failures->recent), struct record, link);
    struct record *last = list_is_empty(&failures->marks)
                              ? NULL
                              : container_of(failures->marks.prev, struct record, link);

    assert(failures->marks.prev);
    failures->recent_count--;
    if (oldest->dir && last && last->dir == oldest->dir && last->uid == oldest->uid) {
        last->count++;
    } else if (oldest->dir && failures->mark_count == MARKS_KEPT) {
        failures->unplaced++;
    } else if (oldest->dir) {
        char *slash = strrchr(oldest->failure.path, '/');
        *(slash ? slash : (char *)oldest->failure.path) = '\0';
        failures->mark_count++;
        list_append(&failures->marks, &oldest->link);
        return;
    }
    record_free(core, oldest);
}

void failures_add(struct core *core, struct node *dir, const char *name, uid_t uid, int error,
                  const char *cause)
{
    struct record *record = record_new(core, &core->failures->recent, dir, name, error);

    log_error("could not remove %s after answering that it was removed: %s", record->failure.path,
              cause);
    record->count = 1;
    record->uid = uid;
    core->stats.late_failures++;
    core->stats.unreported_failures++;
    failures_note_loss(core);
    if (++core->failures->recent_count > FAILURES_KEPT)
        forget_oldest(core);
}

void failures_note_loss(struct core *core)
{
    core->failures->since_shutdown = core->shutting_down;
}

bool failures_since_shutdown(const struct core *core)
{
    return core->failures->since_shutdown;
}

void core_each_late_failure(struct core *core,
                            void (*visit)(void *context, const struct late_failure *failure),
                            void *context)
{
    list_for_each (record, &core->failures->recent, struct record, link)
        visit(context, &record->failure);
}

static bool path_is_at_or_below(const char *path, const char *top)
{
    size_t length = strlen(top);

    return length == 0 ||
           (strncmp(path, top, length) == 0 && (!path[length] || path[length] == '/'));
}

/* Reports the record if it lies below `top` or the request's path. Says whether it did. */
static bool report(struct job *job, struct record *record, const struct node *top)
{
    struct core *core = job->core;

    if (!record->dir ||
        !((top && node_is_at_or_below(record->dir, top)) ||
          (job->request->text && path_is_at_or_below(record->failure.path, job->request->text))))
        return false;
    /* Another user's database must neither fail for it, nor keep it from the deleter. */
    if (job->request->uid != 0 && job->request->uid != record->uid)
        return false;
    if (job->error == 0)
        job->error = record->failure.error;
    if (job->request->kind == REQUEST_SYNC)
        job->request->requester->report_failure(job->request, &record->failure);
    record->failure.reported = true;
    core->stats.unreported_failures -= record->count;
    node_unref(core, record->dir);
    record->dir = NULL;
    return true;
}

static int report_all(struct job *job, const struct node *top)
{
    struct core *core = job->core;

    list_for_each (mark, &core->failures->marks, struct record, link)
        if (report(job, mark, top)) {
            core->failures->mark_count--;
            record_free(core, mark);
        }
    if (core->stats.unreported_failures > 0)
        list_for_each (record, &core->failures->recent, struct record, link)
            report(job, record, top);
    if (core->failures->unplaced == 0)
        return job->error;
    /* These may lie anywhere, so every sync fails until one has covered the whole mount. */
    if (top == core->root) {
        core->stats.unreported_failures -= core->failures->unplaced;
        core->failures->unplaced = 0;
    }
    return job->error ? job->error : -EIO;
}

int step_fsyncdir(struct job *job)
{
    const struct op *op = job_result(job, OP_SYNCDIR);

    if (!op) {
        if (backlog_wait_below(job, job->node) == WAIT)
            return WAIT;
        if (!(job->node->flags & NODE_GONE))
            return job_send(job, job_new_call(job, OP_SYNCDIR, job->node, NULL));
    }
    int error = report_all(job, job->node);
    return error == 0 && op ? op->error : error;
}

int step_sync(struct job *job)
{
    bool is_whole;
    struct node *node = resolve_cached(job->core, job->request->text, &is_whole);

    /* A name that is not cached, or not a directory, may be what is being removed. */
    if (backlog_wait_below(job, node_is_dir(node) ? node : node->parent) == WAIT)
        return WAIT;
    return report_all(job, is_whole ? node : NULL);
}

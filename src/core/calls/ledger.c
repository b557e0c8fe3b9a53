/*
 * Owns the one record of late failures. Each is reported once, to its user or to root. Only the
 * most recent are kept by name. An older one that is still unreported leaves a mark on its
 * directory, so that no number of failures can make a sync succeed.
 *
 * A failed creation stops its user's changes until it is reported. Root's fsync of a directory may
 * be any program's, so that leaves another user's standing.
 */
#include "ledger.h"

#include "cache/path.h"

#define FAILURES_KEPT 1000
#define MARKS_KEPT 100000

struct record {
    struct list link;
    struct core_node *dir; /* NULL once it is reported */
    struct core_late_failure failure;
    pid_t pid;
    bool stops_user;
    uint64_t count;                    /* of a mark: how many failures it stands for */
    bool named_to_root, named_to_user; /* by briskctl sync */
};

/* One for each user who has had a failure. */
struct tally {
    struct list link;
    uid_t uid;
    uint64_t unreported;
    uint64_t unplaced;              /* those of them that there was no mark left for */
    uint64_t stops, unplaced_stops; /* of each of those two, the creations */
    int refusal;                    /* what the user's changes get while there are any */
};

struct core_ledger {
    struct list recent, marks, tallies;
    unsigned recent_count, mark_count;
    bool since_shutdown;
};

void ledger_init(struct core *core)
{
    core->ledger = xzalloc(sizeof(*core->ledger));
    list_init(&core->ledger->recent);
    list_init(&core->ledger->marks);
    list_init(&core->ledger->tallies);
}

static struct tally *tally_of(struct core_ledger *ledger, uid_t uid)
{
    list_for_each (tally, &ledger->tallies, struct tally, link)
        if (tally->uid == uid)
            return tally;

    struct tally *tally = xzalloc(sizeof(*tally));
    tally->uid = uid;
    list_append(&ledger->tallies, &tally->link);
    return tally;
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
    for (struct list *link; (link = list_pop(&core->ledger->tallies));)
        free(container_of(link, struct tally, link));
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
    if (oldest->dir && last && last->dir == oldest->dir &&
        last->failure.uid == oldest->failure.uid && last->stops_user == oldest->stops_user) {
        last->count++;
    } else if (oldest->dir && ledger->mark_count == MARKS_KEPT) {
        tally_of(ledger, oldest->failure.uid)->unplaced++;
        tally_of(ledger, oldest->failure.uid)->unplaced_stops += oldest->stops_user;
    } else if (oldest->dir) {
        char *slash = strrchr(oldest->failure.path, '/');
        *(slash ? slash : (char *)oldest->failure.path) = '\0';
        ledger->mark_count++;
        list_append(&ledger->marks, &oldest->link);
        return;
    }
    record_free(core, oldest);
}

static void stop_user(struct tally *tally, int error)
{
    if (tally->stops++ > 0)
        return;
    tally->refusal = ledger_error_for_others(error);
    log_error("uid %u can change nothing on this mount until a sync has reported that; "
              "'briskctl sync' lists what is missing",
              tally->uid);
}

int ledger_refusal(const struct core *core, uid_t uid)
{
    list_for_each (tally, &core->ledger->tallies, struct tally, link)
        if (tally->uid == uid && tally->stops > 0)
            return tally->refusal;
    return 0;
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
                    .uid = change->credentials->uid,
                    .wall_clock = loop_wall_clock(core->loop)},
        .pid = change->pid,
        .stops_user = change->kind == CHANGE_CREATION,
        .count = 1,
    };
    list_append(&core->ledger->recent, &record->link);
    log_error("could not %s %s after answering that it was %s: %s", change->verb,
              record->failure.path, change->participle, cause);
    core->stats.late_failures++;
    tally_of(core->ledger, record->failure.uid)->unreported++;
    if (record->stops_user)
        stop_user(tally_of(core->ledger, record->failure.uid), error);
    core->ledger->since_shutdown = core->shutting_down;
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

bool ledger_has_loss(const struct core *core)
{
    return core->ledger->since_shutdown;
}

uint64_t core_unreported_failures(const struct core *core, uid_t uid)
{
    uint64_t count = 0;

    list_for_each (tally, &core->ledger->tallies, struct tally, link)
        count += ledger_may_see(uid, tally->uid) ? tally->unreported : 0;
    return count;
}

uint64_t core_unreported_creations(const struct core *core, uid_t uid)
{
    uint64_t count = 0;

    list_for_each (tally, &core->ledger->tallies, struct tally, link)
        count += ledger_may_see(uid, tally->uid) ? tally->stops : 0;
    return count;
}

void core_each_late_failure(struct core *core, uid_t uid,
                            void (*visit)(void *context, const struct core_late_failure *failure),
                            void *context)
{
    list_for_each (record, &core->ledger->recent, struct record, link)
        if (ledger_may_see(uid, record->failure.uid))
            visit(context, &record->failure);
}

static bool path_is_at_or_below(const char *path, const char *top)
{
    size_t length = strlen(top);

    return length == 0 ||
           (strncmp(path, top, length) == 0 && (!path[length] || path[length] == '/'));
}

/* Root's sync must not leave a user with only an errno. */
static void note_named(struct record *record, uid_t asker)
{
    record->named_to_root = true;
    record->named_to_user |= asker == record->failure.uid;
}

/* What is synced may have the path of a failed creation, and be another client's or cut short. */
static bool is_at_or_above(const struct record *record, uid_t asker, const char *path)
{
    return record->dir && record->stops_user && ledger_may_see(asker, record->failure.uid) &&
           path_is_at_or_below(path, record->failure.path);
}

/* It stays unreported, since it stands for more than this path. */
static int loss_above(struct core *core, struct core_request *request, const char *path)
{
    const struct list *lists[] = {&core->ledger->marks, &core->ledger->recent};

    for (size_t i = 0; i < ARRAY_SIZE(lists); i++) {
        list_for_each (record, lists[i], struct record, link) {
            if (!is_at_or_above(record, request->uid, path))
                continue;
            if (request->kind == REQUEST_SYNC)
                request->requester->report_failure(request, &record->failure);
            return record->failure.error;
        }
    }
    return 0;
}

int ledger_loss_at(struct core *core, struct core_request *request, const struct core_node *node)
{
    if (core_unreported_creations(core, request->uid) == 0)
        return 0;
    AUTO_FREE char *path =
        request->text ? xstrdup(request->text) : node_path(core, node, NULL, true);
    return loss_above(core, request, path);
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
    if (!ledger_may_see(request->uid, record->failure.uid))
        return false;
    if (*first_error == 0)
        *first_error = record->failure.error;
    if (request->kind == REQUEST_SYNC) {
        request->requester->report_failure(request, &record->failure);
        note_named(record, request->uid);
    } else if (record->stops_user && request->uid != record->failure.uid) {
        return false;
    }
    record->failure.reported = true;
    if (record->stops_user)
        tally_of(core->ledger, record->failure.uid)->stops -= record->count;
    tally_of(core->ledger, record->failure.uid)->unreported -= record->count;
    node_unref(core, record->dir);
    record->dir = NULL;
    return true;
}

/* Whoever got only an errno from fsync comes to briskctl to learn what it meant. */
static void recall(struct core *core, struct core_request *request)
{
    list_for_each (record, &core->ledger->recent, struct record, link) {
        if (!record->failure.reported ||
            (request->uid == 0 ? record->named_to_root : record->named_to_user) ||
            !ledger_may_see(request->uid, record->failure.uid) ||
            !path_is_at_or_below(record->failure.path, request->text))
            continue;
        note_named(record, request->uid);
        request->requester->recall_failure(request, &record->failure);
    }
}

/* These may lie anywhere, so every sync of their user's fails until one has covered the mount. */
static bool report_unplaced(struct core *core, uid_t uid, bool covers_all)
{
    bool found = false;

    list_for_each (tally, &core->ledger->tallies, struct tally, link) {
        if (tally->unplaced == 0 || !ledger_may_see(uid, tally->uid))
            continue;
        found = true;
        if (covers_all) {
            tally->unreported -= tally->unplaced;
            tally->stops -= tally->unplaced_stops;
            tally->unplaced = tally->unplaced_stops = 0;
        }
    }
    return found;
}

int ledger_report(struct core *core, struct core_request *request, const struct core_node *top)
{
    int error = 0;

    if (request->kind == REQUEST_SYNC && request->requester->recall_failure)
        recall(core, request);
    list_for_each (mark, &core->ledger->marks, struct record, link)
        if (report(core, request, top, mark, &error)) {
            core->ledger->mark_count--;
            record_free(core, mark);
        }
    if (core_unreported_failures(core, request->uid) > 0)
        list_for_each (record, &core->ledger->recent, struct record, link)
            report(core, request, top, record, &error);
    return report_unplaced(core, request->uid, top == core->root) && !error ? -EIO : error;
}

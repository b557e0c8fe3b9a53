/*
 * Every removal here has a place in the window. A file's call is in flight from the start; a
 * directory's is sent when the last removal in it is done.
 *
 * The window grows while removals take little longer than one alone does, and shrinks when they
 * queue, so that they do not slow down whatever shares the link or the server. While nothing else
 * uses the mount they may queue for longer, which lets a server that is short of CPU batch them.
 */
#include "backlog.h"

#include "failures.h"
#include "file.h"
#include "process.h"

#define WINDOW_LEAST 32
#define WINDOW_FIRST 64
#define QUEUEING_ALLOWED (2 * MILLISECOND)
#define QUEUEING_ALONE_LEAST (10 * MILLISECOND)
#define QUEUEING_ALONE_MOST (40 * MILLISECOND)
#define ALONE_AFTER (100 * MILLISECOND)
#define QUIET_TIME (500 * MILLISECOND)
#define REMAINING_LOGGED 100
#define ATTEMPTS 4

struct removal {
    struct list link;
    struct node *dir, *victim;
    struct entry *entry; /* stays in the index for as long as it is ENTRY_REMOVING */
    struct credentials *credentials;
    pid_t pid;
    uint64_t answered;
    struct file_time backend_clock; /* the backend's was at least this when it was answered */
    unsigned attempts;
};

struct backlog {
    struct list removals; /* oldest first */
    struct list waiters;
    uint64_t last_progress;

    unsigned window;
    bool was_full;
    uint64_t least_latency;
    uint64_t round_count, round_latency;

    uint64_t second_began, in_this_second, in_last_second;
};

static void set_window(struct core *core, uint64_t window)
{
    window = min_u64(max_u64(window, WINDOW_LEAST), core->config.max_inflight);
    core->stats.delete_window = core->backlog->window = window;
}

void backlog_init(struct core *core)
{
    core->backlog = xzalloc(sizeof(*core->backlog));
    list_init(&core->backlog->removals);
    list_init(&core->backlog->waiters);
    set_window(core, WINDOW_FIRST);
}

void backlog_free(struct core *core)
{
    assert(list_is_empty(&core->backlog->removals));
    free(core->backlog);
}

struct list *backlog_waiters(struct core *core)
{
    return &core->backlog->waiters;
}

uint64_t backlog_rate(struct core *core)
{
    struct backlog *backlog = core->backlog;
    uint64_t seconds = (core_tick(core) - backlog->second_began) / SECOND;

    if (seconds > 0) {
        backlog->in_last_second = seconds == 1 ? backlog->in_this_second : 0;
        backlog->in_this_second = 0;
        backlog->second_began += seconds * SECOND;
    }
    return backlog->in_last_second;
}

void backlog_count_removal(struct core *core, uint64_t latency)
{
    struct backlog *backlog = core->backlog;

    /* After a pause, the link and the server may be different ones. */
    if (backlog_rate(core) + backlog->in_this_second == 0 || latency < backlog->least_latency)
        backlog->least_latency = latency;
    backlog->in_this_second++;
    core->stats.removals++;
}

static uint64_t queueing_allowed(struct core *core, uint64_t latency)
{
    if (core_tick(core) <= core->last_awaited_call + ALONE_AFTER + 2 * latency)
        return QUEUEING_ALLOWED;
    return min_u64(QUEUEING_ALONE_LEAST + 3 * core->backlog->least_latency, QUEUEING_ALONE_MOST);
}

static void adapt_window(struct core *core, uint64_t latency)
{
    struct backlog *backlog = core->backlog;

    backlog->round_latency += latency;
    if (++backlog->round_count < backlog->window)
        return;

    uint64_t mean = backlog->round_latency / backlog->round_count;
    uint64_t target = backlog->least_latency * 5 / 4 + queueing_allowed(core, mean);
    if (mean > target * 5 / 4) {
        /* If the smallest window is this slow, the delay is not of our making. */
        if (backlog->window <= WINDOW_LEAST)
            backlog->least_latency += (mean - backlog->least_latency) / 8;
        set_window(core, backlog->window * 7 / 8);
    } else if (mean <= target && backlog->was_full) {
        set_window(core, backlog->window * 3 / 2);
    }
    backlog->was_full = false;
    backlog->round_count = backlog->round_latency = 0;
}

int backlog_wait_for_room(struct job *job)
{
    struct core *core = job->core;
    struct backlog *backlog = core->backlog;
    struct backend_status status = {0};
    uint64_t count = core->stats.backlog;

    core->backend->status(core->backend, &status);
    if (count == 0)
        return status.reachable && core->dirs_being_read_ahead < core->config.max_inflight
                   ? 0
                   : -EAGAIN;
    bool is_quiet = !status.reachable || core_tick(core) > backlog->last_progress + QUIET_TIME +
                                                               4 * backlog->least_latency;
    backlog->was_full = backlog->was_full || count >= backlog->window;
    if (is_quiet || count >= backlog->window ||
        count + core->dirs_being_read_ahead >= core->config.max_inflight)
        return job_park(job, &backlog->waiters);
    return 0;
}

enum mismatch removal_mismatch(struct call *call, struct node *victim)
{
    const struct op *op = &call->op;

    if (!victim || !node_has_handle(victim, op->handle.bytes, op->handle.length))
        return FILE_REPLACED;
    node_changed(call->core, victim, &op->attr, core_tick(call->core));
    return FILE_CHANGED;
}

void removal_succeeded(struct core *core, struct dir *dir, const char *name, struct node *victim)
{
    dir_name_removed(core, dir, name);
    if (victim)
        node_lost_link(core, victim);
    else
        dir_doubt_name(core, dir, name);
}

static void put_back(struct core *core, struct removal *removal, int error, const char *cause)
{
    struct dir *dir = removal->dir->dir;
    struct entry *entry = removal->entry;

    failures_add(core, removal->dir, entry->name, removal->credentials->uid, error, cause);
    process_end_removals_of(core, removal->pid);
    dir_set_state(dir, entry, ENTRY_LIVE);
    dir_doubt_name(core, dir, entry->name);
    /* The kernel holds a removed directory's inode to be dead for good, so it needs a new one. */
    if (node_is_dir(removal->victim)) {
        dir_drop_node(core, entry);
        node_lost_link(core, removal->victim);
    } else if (removal->victim->lookups > 0) {
        core->host->expire_attr(core->host, removal->victim->id);
    }
}

static void send_removal(struct core *core, struct removal *removal);

static void end_removal(struct core *core, struct removal *removal)
{
    struct dir *dir = removal->dir->dir;

    list_remove(&removal->link);
    core->stats.backlog--;
    if (!node_is_dir(removal->victim))
        removal->victim->removals--;
    if (--dir->removals == 0 && dir->own_removal)
        send_removal(core, dir->own_removal);
    jobs_wake(core, &core->backlog->waiters);

    credentials_unref(removal->credentials);
    node_unref(core, removal->victim);
    node_unref(core, removal->dir);
    free(removal);
}

static void removal_answered(struct call *call)
{
    struct core *core = call->core;
    struct removal *removal = call->context;
    struct dir *dir = call->target->dir;
    const struct op *op = &call->op;

    core->backlog->last_progress = core_tick(core);
    if (op->error == 0 || op->error == -ENOENT) {
        removal_succeeded(core, dir, call->name, op->error == 0 ? removal->victim : NULL);
        backlog_count_removal(core, core->backlog->last_progress - call->sent);
        adapt_window(core, core->backlog->last_progress - call->sent);
    } else if (op->error != -ECANCELED) {
        put_back(core, removal, op->error, strerror(-op->error));
    } else if (removal_mismatch(call, removal->victim) == FILE_REPLACED) {
        if (op->resent)
            removal_succeeded(core, dir, call->name, NULL);
        else
            put_back(core, removal, -EBUSY, "another client has replaced it, so it was kept");
    } else if (op->attr.mode && file_time_compare(op->attr.ctime, removal->backend_clock) < 0 &&
               ++removal->attempts < ATTEMPTS) {
        /* It was changed before the caller removed it. Only our cache had not heard. */
        send_removal(core, removal);
        return;
    } else {
        put_back(core, removal, -EBUSY, "another client has changed it, so it was kept");
    }
    end_removal(core, removal);
}

static void send_removal(struct core *core, struct removal *removal)
{
    bool is_dir = node_is_dir(removal->victim);
    struct call *call = call_new(core, is_dir ? OP_RMDIR : OP_UNLINK, removal->dir,
                                 removal->entry->name, removal->credentials);

    if (is_dir)
        removal->victim->dir->own_removal = NULL;
    call_expect(call, removal->victim);
    call->op.expected.always = true;
    call->op.background = true;
    call->done = removal_answered;
    call->context = removal;
    call_send(call);
}

void backlog_add(struct job *job, struct dir *dir, struct entry *entry)
{
    struct core *core = job->core;
    struct removal *removal = xmalloc(sizeof(*removal));
    struct node *victim = entry->node;

    *removal = (struct removal){
        .dir = node_ref(dir->node),
        .victim = node_ref(victim),
        .entry = entry,
        .credentials = credentials_ref(job_caller(job)->credentials),
        .pid = job_caller(job)->pid,
        .answered = core_tick(core),
        .backend_clock = core->backend_clock,
    };
    if (core->stats.backlog++ == 0)
        core->backlog->last_progress = removal->answered;
    core->stats.early_removals++;
    list_append(&core->backlog->removals, &removal->link);
    dir->removals++;
    dir_set_state(dir, entry, ENTRY_REMOVING);
    if (core->backend->ignores_case)
        dir_doubt_all(core, dir);

    if (!node_is_dir(victim))
        victim->removals++;
    if (node_is_dir(victim) && victim->dir->removals > 0)
        victim->dir->own_removal = removal;
    else
        send_removal(core, removal);
}

int backlog_wait_for_user(struct job *job)
{
    struct backlog *backlog = job->core->backlog;
    const struct open_file *file = job->file;

    list_for_each (removal, &backlog->removals, struct removal, link) {
        uid_t uid = removal->credentials->uid;

        if (removal->answered > job->began)
            break;
        if (uid == job->request->uid || (file && uid == file->credentials->uid))
            return job_park(job, &backlog->waiters);
    }
    return 0;
}

int backlog_wait_below(struct job *job, const struct node *top)
{
    struct backlog *backlog = job->core->backlog;

    list_for_each (removal, &backlog->removals, struct removal, link) {
        if (removal->answered > job->began)
            break;
        if (node_is_at_or_below(removal->dir, top))
            return job_park(job, &backlog->waiters);
    }
    return 0;
}

void backlog_log_remaining(struct core *core)
{
    unsigned logged = 0;

    if (core->stats.backlog == 0)
        return;
    log_error("%llu removals were answered but not confirmed; these names may still exist",
              (unsigned long long)core->stats.backlog);
    list_for_each (removal, &core->backlog->removals, struct removal, link) {
        if (logged++ == REMAINING_LOGGED) {
            log_error("and %llu more", (unsigned long long)core->stats.backlog - REMAINING_LOGGED);
            break;
        }
        AUTO_FREE char *path = node_path(core, removal->dir, removal->entry->name, true);
        log_error("may not be removed: %s", path);
    }
}

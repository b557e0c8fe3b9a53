/* The model kernel's caches and its conversation with the core, whose side of core.h it checks. */
#include "kernel.h"

#include "model.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct kernel kernel;

static uint64_t next_delay(void)
{
    return kernel.delay ? kernel.delay() : 0;
}

static uint32_t hash_node(uint64_t node)
{
    return node * UINT64_C(0x9e3779b97f4a7c15) >> 32;
}

static struct inode *inode_of(uint64_t node)
{
    for (struct table_link *link = table_find(&kernel.inodes, hash_node(node)); link;
         link = table_find_next(link))
        if (container_of(link, struct inode, link)->node == node)
            return container_of(link, struct inode, link);
    return NULL;
}

bool kernel_holds(uint64_t node, uint64_t file)
{
    return inode_of(node) && inode_of(node)->attr.inode == file;
}

bool kernel_had_open(uint64_t node, uint64_t since)
{
    return inode_of(node) && (inode_of(node)->opens > 0 || inode_of(node)->held_at > since);
}

static void send_forget(struct loop_timer *timer)
{
    struct inode *inode = container_of(timer, struct inode, forget_timer);

    trace("  forget %ju", (uintmax_t)inode->attr.inode);
    kernel.notices--;
    if (kernel.core)
        core_forget(kernel.core, inode->node, inode->lookups);
    free(inode);
}

struct inode *inode_ref(struct inode *inode)
{
    inode->references++;
    return inode;
}

void inode_unref(struct inode **pointer)
{
    struct inode *inode = *pointer;

    *pointer = NULL;
    if (!inode || --inode->references > 0)
        return;
    table_remove(&kernel.inodes, &inode->link);
    kernel.notices++;
    inode->forget_timer.expired = send_forget;
    loop_start_timer(test_loop, &inode->forget_timer, next_delay());
}

void inode_set_attr(struct inode *inode, const struct core_found *found, struct moment asked)
{
    uint64_t number = inode->attr.inode;
    /* An open that met a replaced file answers with its successor; see src/core/ops/open.c. */
    bool may_be_succeeded = !found->node && S_ISREG(inode->attr.mode) && inode->held_at;

    require((found->attr.inode == number || may_be_succeeded || server.personality.lies) &&
                (found->attr.mode & S_IFMT) == (inode->attr.mode & S_IFMT),
            "the node of inode %ju became inode %ju, or changed its type",
            (uintmax_t)inode->attr.inode, (uintmax_t)found->attr.inode);
    if (asked.step < inode->attr_step)
        return;
    inode->attr = found->attr;
    inode->attr.inode = number;
    inode->attr_expiry = loop_now(test_loop) + found->attr_lifetime;
    inode->attr_step = moment_now().step;
}

void inode_expire_attr(struct inode *inode)
{
    inode->attr_expiry = 0;
    inode->attr_step = moment_now().step;
}

struct inode *inode_found(const struct core_found *found, struct moment asked)
{
    require(found->node && found->attr.mode & S_IFMT, "an answer has no node or no type");

    struct inode *inode = inode_of(found->node);
    if (!inode) {
        inode = xzalloc(sizeof(*inode));
        inode->node = found->node;
        inode->attr = found->attr;
        list_init(&inode->lock_waiters);
        table_insert(&kernel.inodes, &inode->link, hash_node(found->node));
    }
    inode->lookups++;
    inode_set_attr(inode, found, asked);
    return inode_ref(inode);
}

struct lock_waiter {
    struct list link;
    struct event woken;
};

void inode_lock(struct inode *inode, bool exclusive)
{
    while (exclusive ? inode->lock != 0 : inode->lock < 0) {
        struct lock_waiter waiter = {0};
        list_append(&inode->lock_waiters, &waiter.link);
        event_await(&waiter.woken);
    }
    inode->locked_at = moment_now();
    inode->lock = exclusive ? -1 : inode->lock + 1;
}

void inode_unlock(struct inode *inode)
{
    inode->lock = inode->lock < 0 ? 0 : inode->lock - 1;
    for (struct list *link; inode->lock == 0 && (link = list_pop(&inode->lock_waiters));)
        event_set(&container_of(link, struct lock_waiter, link)->woken);
}

static uint32_t hash_dentry(const struct inode *dir, const char *name)
{
    return stable_hash(name, strlen(name)) + dir->attr.inode;
}

struct dentry *dentry_find(const struct inode *dir, const char *name)
{
    for (struct table_link *link = table_find(&kernel.dentries, hash_dentry(dir, name)); link;
         link = table_find_next(link)) {
        struct dentry *dentry = container_of(link, struct dentry, link);
        if (dentry->dir == dir && strcmp(dentry->name, name) == 0)
            return dentry;
    }
    return NULL;
}

void dentry_drop(struct dentry *dentry)
{
    if (!dentry)
        return;
    table_remove(&kernel.dentries, &dentry->link);
    list_remove(&dentry->all_link);
    dentry->inode->alias = NULL;
    inode_unref(&dentry->inode);
    inode_unref(&dentry->dir);
    free(dentry);
}

void dentry_set(struct inode *dir, const char *name, struct inode *inode, uint64_t expiry)
{
    size_t size = strlen(name) + 1;
    struct dentry *dentry = xzalloc(sizeof(*dentry) + size);

    memcpy(dentry->name, name, size);
    dentry->dir = inode_ref(dir);
    dentry->inode = inode_ref(inode);
    dentry->expiry = expiry;
    dentry_drop(dentry_find(dir, name));
    if (S_ISDIR(inode->attr.mode)) {
        dentry_drop(inode->alias);
        inode->alias = dentry;
    }
    table_insert(&kernel.dentries, &dentry->link, hash_dentry(dir, dentry->name));
    list_append(&kernel.all_dentries, &dentry->all_link);
}

void kernel_drop_caches(void)
{
    for (struct list *link; (link = list_pop(&kernel.all_dentries));)
        dentry_drop(container_of(link, struct dentry, all_link));
}

static struct message *message_of(struct core_request *request)
{
    return container_of(request, struct message, request);
}

void message_free(struct message **pointer)
{
    struct message *message = *pointer;

    if (!message || (message->abandoned && !message->finished)) {
        if (message)
            message->process = NULL; /* finish() frees it */
        return;
    }
    for (size_t i = 0; i < message->entry_count; i++)
        free(message->entries[i].name);
    free(message->entries);
    names_clear(&(struct names){message->failures, message->failure_count});
    inode_unref(&message->pinned);
    free(message);
}

void note_open_count(struct inode *inode, int step)
{
    inode->opens += step;
    inode->held_at = moment_now().step;
}

static void finish(struct core_request *request, int error)
{
    struct message *message = message_of(request);
    const char *kind = request_kind_name(request->kind);

    trace("  answer %s %ju/%s: %d, inode %ju", kind, (uintmax_t)message->dir, message->name, error,
          (uintmax_t)request->found.attr.inode);
    require(!message->finished, "%s is finished twice", kind);
    require(error <= 0, "%s gives the positive error %d", kind, error);
    require(!message->abandoned || error == -EINTR, "an abandoned %s gives %d", kind, error);
    require(!error || message->entry_count == 0, "a failed readdir has counted lookups");
    message->finished = true;
    message->ended = moment_now();
    list_remove(&message->link);
    if (!error && request->found.attr.mode) {
        kernel.last_number = request->found.attr.inode;
        model_file_shown(message, &request->found);
    }
    model_request_ended(message, error);
    if (!error && request->data) {
        size_t count = min_u64(request->count, sizeof(message->data) - 1);
        memcpy(message->data, request->data, count);
        message->data[count] = '\0';
    }
    if (!message->abandoned) {
        message->error = error;
        if (request->kind == REQUEST_RELEASE)
            note_open_count(message->pinned, -1);
        if (request->kind == REQUEST_LOOKUP && !error && inode_of(request->found.node))
            inode_of(request->found.node)->looked_up_at = message->ended.step;
        model_request_answered(message);
        if (message->process)
            message->process->waiting_for = NULL;
        event_set(&message->answered);
    } else if (!message->process) {
        message_free(&message);
    }
}

static void identify(struct core_request *request, struct core_caller *caller)
{
    struct message *message = message_of(request);
    const struct process *process = message->process;

    require(message->submitting && !message->identified,
            "the caller of %s is identified twice, or after a wait",
            request_kind_name(request->kind));
    message->identified = true;
    *caller = (struct core_caller){
        .pid = process->pid,
        .parent = process->parent ? process->parent->pid : 0,
        .start_time = process->start_time,
        .credentials = credentials_new(process->uid, process->gid, &process->extra_group,
                                       process->extra_group != 0),
        .overrides_modes = process->uid == 0 || process->pid == 0,
    };
}

static bool add_entry(struct core_request *request, const struct core_listed_name *entry)
{
    struct message *message = message_of(request);

    require(!message->abandoned, "an abandoned readdir is given entries");
    require(entry->next_offset < UINT32_C(1) << 31, "P2: offset %u is too big", entry->next_offset);
    if (message->entry_count == message->entry_limit)
        return false;
    trace("    entry %s, inode %ju%s, next %u", entry->name, (uintmax_t)entry->found.attr.inode,
          entry->found.node ? "" : " (name only)", entry->next_offset);
    message->entries[message->entry_count] =
        (struct dirent_copy){xstrdup(entry->name), entry->next_offset, entry->found};
    model_file_shown(message, &message->entries[message->entry_count++].found);
    return true;
}

static void report_failure(struct core_request *request, const struct core_late_failure *failure)
{
    struct message *message = message_of(request);
    struct names failures = {message->failures, message->failure_count};

    names_add(&failures, failure->path);
    message->failures = failures.items;
    message->failure_count = failures.count;
    kernel.reported_failures++;
    snprintf(message->data, sizeof(message->data), "%s", failure->path);
}

/* The model has no locks of open files. */
static bool waits_as_process(struct core_request *request)
{
    (void)request;
    return true;
}

struct message *message_new(struct process *process, enum core_request_kind kind,
                            struct inode *inode, const char *name)
{
    static const struct core_requester requester = {.finish = finish,
                                                    .waits_as_process = waits_as_process,
                                                    .identify = identify,
                                                    .add_entry = add_entry,
                                                    .report_failure = report_failure};
    struct message *message = xzalloc(sizeof(*message));

    message->process = process;
    message->request.kind = kind;
    message->request.requester = &requester;
    message->request.uid = process->uid;
    message->request.thread = process->thread;
    if (inode) {
        message->request.node = inode->node;
        message->dir = inode->attr.inode;
    }
    if (name) {
        snprintf(message->name, sizeof(message->name), "%s", name);
        message->request.name = message->name;
    }
    return message;
}

static void submit(struct message *message)
{
    if (!kernel.core) {
        message->error = -ENOTCONN;
        event_set(&message->answered);
        return;
    }
    trace("  pid %d uid %d asks %s %ju/%s %s offset %ju", message->process->pid,
          (int)message->process->uid, request_kind_name(message->request.kind),
          (uintmax_t)message->dir, message->name, message->other_name,
          (uintmax_t)message->request.offset);
    model_request_sent(message);
    message->began = moment_now();
    list_append(&kernel.messages, &message->link);
    message->submitting = true;
    core_submit(kernel.core, &message->request);
    message->submitting = false;
}

int message_call(struct message *message)
{
    if (message->process->killed)
        return -EINTR;
    message->process->waiting_for = message;
    submit(message);
    event_await(&message->answered);

    uint64_t delay = next_delay();
    if (delay)
        pass_time(delay);
    return message->error;
}

int message_call_by_path(struct message *message, struct inode *inode)
{
    uint64_t delay = kernel.preemption ? kernel.preemption() : 0;

    if (delay)
        pass_time(delay);
    message->way = message->process->way;
    message->was_held = inode->opens > 0 || inode->held_at > message->way.began;
    message->follows_lookup = inode->looked_up_at > message->way.passed;
    message->follows_notice = inode->heard_at > message->way.passed;
    return message_call(message);
}

static void send_in_background(void *argument)
{
    AUTO_MESSAGE *message = argument;
    struct process nobody = {0};

    pass_time(next_delay());
    list_remove(&message->link);
    message->process = &nobody;
    message->request.uid = 0;
    message->request.thread = 0;
    submit(message);
    event_await(&message->answered);
    kernel.notices--;
}

void message_post(struct message *message, struct inode *pinned)
{
    message->pinned = pinned;
    list_append(&kernel.posted, &message->link);
    kernel.notices++;
    fiber_spawn(send_in_background, message);
}

void kernel_kill(struct process *process)
{
    struct message *message = process->waiting_for;

    trace("pid %d is killed", process->pid);
    process->killed = true;
    process->waiting_for = NULL;
    if (!message)
        return;
    message->abandoned = true;
    message->error = -EINTR;
    event_set(&message->answered);
    core_abandon(kernel.core, &message->request);
}

/* An invalidation. Its ids may have been forgotten or used again when it arrives. */
struct notice {
    uint64_t dir, only_if_unused;
    char *name;
    struct loop_task *done;
    bool withdraws; /* the name was taken from a file that keeps its id */
};

static void deliver_notice(void *argument)
{
    struct notice *notice = argument;

    pass_time(next_delay());
    struct inode *known = inode_of(notice->dir);
    if (known) {
        AUTO_INODE *dir = inode_ref(known);
        bool is_held = notice->withdraws && dir->lock != 0;

        kernel.withdrawals_held += is_held;
        inode_lock(dir, true);
        kernel.withdrawals_held -= is_held;
        if (is_held)
            kernel.withdrawal_freed = moment_now().step;
        struct dentry *dentry = dentry_find(dir, notice->name);
        if (dentry && notice->done)
            dentry->inode->heard_at = moment_now().step;
        if (dentry && (!notice->only_if_unused || dentry->inode->references == 1))
            dentry_drop(dentry);
        inode_unlock(dir);
    }
    if (notice->done && kernel.core)
        loop_defer(test_loop, notice->done);
    kernel.notices--;
    free(notice->name);
    free(notice);
}

static void post_notice(uint64_t dir, const char *name, uint64_t node, struct loop_task *done,
                        bool withdraws)
{
    struct notice *notice = xmalloc(sizeof(*notice));

    trace("  core %s %s", node ? "gives back" : "expires", name);
    *notice = (struct notice){.dir = dir,
                              .only_if_unused = node,
                              .name = xstrdup(name),
                              .done = done,
                              .withdraws = withdraws};
    kernel.notices++;
    fiber_spawn(deliver_notice, notice);
}

static void give_back(struct core_host *host, uint64_t dir, const char *name, uint64_t node,
                      bool is_dir)
{
    (void)host;
    (void)is_dir;
    post_notice(dir, name, node, NULL, false);
}

static void expire_name(struct core_host *host, uint64_t dir, const char *name,
                        enum core_name_news news, struct loop_task *done)
{
    (void)host;
    post_notice(dir, name, 0, done, done && news == NAME_TAKEN);
}

static void expire_attr(struct core_host *host, uint64_t node)
{
    struct inode *inode = inode_of(node);

    (void)host;
    if (inode)
        inode_expire_attr(inode);
}

static void raise_size(struct core_host *host, uint64_t node, uint64_t size)
{
    struct inode *inode = inode_of(node);

    (void)host;
    if (!inode || inode->attr.size >= size)
        return;
    inode->attr.size = size;
    inode_expire_attr(inode);
}

static void drop_data(struct core_host *host, uint64_t node, struct loop_task *done)
{
    struct inode *inode = inode_of(node);

    if (inode)
        inode->cached_contents = 0;
    expire_attr(host, node);
    kernel.data_drops++;
    if (done)
        loop_defer(test_loop, done);
}

static bool daemon_is_alive(struct core_host *host, uint64_t daemon_id)
{
    return daemon_id == host->daemon_id || kernel.other_daemons_live;
}

void kernel_start(const struct core_config *config)
{
    kernel = (struct kernel){.host = {.expire_attr = expire_attr,
                                      .expire_name = expire_name,
                                      .drop_data = drop_data,
                                      .raise_size = raise_size,
                                      .give_back = give_back,
                                      .host_id = HOST_ID,
                                      .daemon_id = DAEMON_ID,
                                      .daemon_is_alive = daemon_is_alive}};
    list_init(&kernel.all_dentries);
    list_init(&kernel.messages);
    list_init(&kernel.posted);
    list_init(&kernel.rename_lock.lock_waiters);
    kernel.core = core_new(test_loop, server_backend(config), &kernel.host, config);

    struct core_found root = {.node = CORE_ROOT_ID, .attr = store.root->attr};
    kernel.root = inode_found(&root, moment_now());
}

void kernel_abort(void)
{
    model.enabled = false;
    core_free(kernel.core);
    kernel.core = NULL;
    require(list_is_empty(&kernel.messages), "a request outlives the core");
}

void kernel_stop(void)
{
    kernel_abort();
    /* Processes that were still waiting get their errors, and let go of their inodes. */
    pass_time(SECOND);
    kernel_drop_caches();
    inode_unref(&kernel.root);
    while (kernel.notices > 0)
        pass_time(SECOND);
    require(kernel.inodes.count == 0, "the test left %u inodes in use", kernel.inodes.count);
    table_trim(&kernel.inodes);
    table_trim(&kernel.dentries);
}

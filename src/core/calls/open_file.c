/*
 * Owns the open files. The kernel and each call hold a reference, and the last one to go closes the
 * file on the backend, so nothing is in flight on a file that is being closed.
 *
 * A close whose data waits for a ticket is put off, and tried again every second. That may take
 * days, so nobody waits for the file in between.
 */
#include "open_file.h"

#include "cache/attr.h"
#include "cache/path.h"
#include "cache/waiters.h"
#include "calls/holders.h"
#include "calls/ledger.h"
#include "calls/stand_in.h"

#include <fcntl.h>

struct core_open_file *open_file_new(struct core *core, struct core_node *node,
                                     struct backend_file *backend_file,
                                     struct backend_credentials *credentials, int flags)
{
    struct core_open_file *file = xzalloc(sizeof(*file));

    file->core = core;
    file->references = 1;
    file->node = node_ref(node);
    file->backend_file = backend_file;
    file->credentials = credentials_ref(credentials);
    file->flags = flags;
    list_init(&file->holders);
    node->was_open_to_write |= (flags & O_ACCMODE) != O_RDONLY;
    list_append(&core->open_files, &file->all_link);
    list_append(&node_use(node)->files, &file->node_link);
    core->stats.open_files++;
    return file;
}

struct core_open_file *file_of(const struct core_node *node)
{
    if (node_is_dir(node) || !node->use)
        return NULL;
    return list_item_or_null(node->use->files.next, &node->use->files, struct core_open_file,
                             node_link);
}

void file_use_ended(struct core *core, struct core_node *node)
{
    waiters_wake(core, &node->use->waiters);
    if (node->use->stand_in)
        stand_in_review(core, node->use->stand_in);
    node_trim_use(node);
}

void open_file_report_loss(struct core *core, const struct core_open_file *file, int error)
{
    struct core_early_change write = {
        .verb = "write", .participle = "written", .credentials = file->credentials};

    write.dir = node_locate(file->node, &write.name);
    /* It has been removed, so nobody will miss its data. */
    if (!write.name && error == -ESTALE)
        return;
    write.dir = write.dir ? write.dir : core->root;
    write.name = write.name ? write.name : "?";
    ledger_add(core, &write, error, strerror(-error));
}

static void close_is_due(struct loop_timer *timer);

static void put_close_off(struct core_open_file *file, uint64_t sent)
{
    struct core_file_use *use = file->node->use;

    file->refused_at = sent;
    file->next_close.expired = close_is_due;
    loop_start_timer(file->core->loop, &file->next_close, PUT_OFF_INTERVAL);
    use->lockers_leaving -= file->is_leaving;
    use->closing--;
    use->closes_put_off++;
    waiters_wake(file->core, &use->waiters);
}

/* A local source may repeat the error of a flush at the close. */
static bool has_told_of_failure(const struct core_open_file *file)
{
    return file->last_flush_failed && file->written_at <= file->flushed_at;
}

static void closed(struct core_call *call)
{
    struct core *core = call->core;
    struct core_open_file *file = call->context;
    int error = call->op.error;

    if (error_is_about_ticket(error) && core->backend->knows) {
        put_close_off(file, call->sent);
        return;
    }
    /* Pages of a mapping are written after the last close(2), and so is data that was held. */
    if (error != 0 && error != -ESHUTDOWN && (file->flags & O_ACCMODE) != O_RDONLY &&
        !has_told_of_failure(file))
        open_file_report_loss(core, file, error);
    if (file->passes_writes_through) {
        file->node->use->passthrough_writers--;
        node_expire_attr(core, file->node);
    }
    file->node->use->lockers_leaving -= file->is_leaving;
    file->node->use->closing--;
    file_use_ended(core, file->node);
    node_unref(core, file->node);

    core->stats.open_files--;
    list_remove(&file->all_link);
    credentials_unref(file->credentials);
    holders_free(file);
    free(file);
}

static void send_close(struct core_open_file *file, const char *why)
{
    struct core_call *call = call_new(file->core, OP_CLOSE, file->node, NULL, file->credentials);

    call->op.file = file->backend_file;
    call->done = closed;
    call->context = file;
    call_send(call, why);
}

static void close_is_due(struct loop_timer *timer)
{
    struct core_open_file *file = container_of(timer, struct core_open_file, next_close);
    struct core_file_use *use = file->node->use;

    use->closes_put_off--;
    use->closing++;
    use->lockers_leaving += file->is_leaving;
    send_close(file, "its data had to wait for a ticket");
}

void open_file_close_again(struct core_open_file *file)
{
    if (!timer_is_running(&file->next_close))
        return;
    loop_stop_timer(file->core->loop, &file->next_close);
    close_is_due(&file->next_close);
}

void open_files_close_again(struct core *core, const struct core_node *node)
{
    list_for_each (file, &core->open_files, struct core_open_file, all_link)
        if (file->node == node)
            open_file_close_again(file);
}

void open_file_hold_id(struct core_open_file *file, struct core_node *node)
{
    if (file->known_as)
        return;
    file->known_as = node_ref(node);
    if (node_use(node)->held++ > 0)
        return;
    /* This open drops the pages that earlier ones wrote, and the kernel may not know the size. */
    node->use->own_size = node->attr.size;
    node->use->crossed_at = 0;
    node->use->is_read_since_write = false;
}

static void let_go_of_id(struct core *core, struct core_node *node)
{
    if (!node)
        return;
    assert(node->use->held > 0);
    if (--node->use->held == 0) {
        node->use->successor = NULL;
        if (core_guards_attrs(core) && !core->shutting_down)
            core->host->expire_attr(core->host, node->id);
    }
    node_trim_use(node);
    node_unref(core, node);
}

void open_file_unref(struct core *core, struct core_open_file *file)
{
    if (!file || --file->references > 0)
        return;
    struct core_file_use *use = file->node->use;
    list_remove(&file->node_link);
    use->closing++;
    if (use->page_dropper == file)
        use->page_dropper = NULL;
    if (use->keeper == file)
        use->keeper = NULL;
    let_go_of_id(core, file->known_as);
    send_close(file, "the file is no longer in use");
}

void open_file_release(struct core *core, struct core_open_file *file)
{
    if (file->released)
        return;
    file->released = true;
    open_file_unref(core, file);
}

void open_files_release(struct core *core)
{
    list_for_each (file, &core->open_files, struct core_open_file, all_link) {
        open_file_close_again(file);
        if (file->is_the_kernels)
            open_file_release(core, file);
    }
}

int core_file_descriptor(struct core *core, struct core_open_file *file)
{
    if (!core->backend->file_descriptor || file->known_as != file->node)
        return -1;
    return core->backend->file_descriptor(core->backend, file->backend_file);
}

void core_file_passed_through(struct core *core, struct core_open_file *file)
{
    if ((file->flags & O_ACCMODE) == O_RDONLY || file->passes_writes_through)
        return;
    file->passes_writes_through = true;
    file->node->use->passthrough_writers++;
    node_doubt_pages(file->node);
    core->host->expire_attr(core->host, file->node->id);
}

void open_file_flushed(struct core_call *call)
{
    struct core *core = call->core;
    struct core_open_file *file = call->file;

    /* Without a ticket, the data is neither written nor lost. */
    if (error_is_about_ticket(call->op.error))
        return;
    file->last_flush_failed = call->op.error != 0;
    if (file->written_at <= file->flushed_at)
        return;
    file->flushed_at = max_u64(file->flushed_at, call->sent);
    /* The kernel may have been shown a provisional mtime, which the backend's now replaces. */
    if (file->node->flags & NODE_CONTENT_UNSURE)
        node_expire_attr(core, file->node);
    core->host->expire_attr(core->host, file->known_as->id);
}

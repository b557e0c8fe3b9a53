/*
 * OPEN. It succeeds only if the name that the caller took led to the file at some time during the
 * open, and truncates only after that is known. Owns the nodes' successors.
 *
 * When a name has been replaced, ESTALE makes the kernel look it up again, but only once. If it is
 * replaced even between that lookup and the open, and the kernel has had the node by no other name,
 * the newest file is opened as the old node's successor. It answers for that node until it is
 * closed.
 *
 * An open for reading is not checked by a call of its own if the opener's rights to the file are
 * known, and the lookup that confirms its name will show whether they still hold.
 */
#include "cache/attr.h"
#include "cache/contents.h"
#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/access.h"
#include "calls/reply.h"
#include "ops/file.h"
#include "ops/name_check.h"
#include "ops/rights.h"
#include "ops/steps.h"
#include "predict/reader.h"

#include <fcntl.h>

#define SUCCESSOR_ATTEMPTS 64

static bool only_reads(int flags)
{
    return (flags & O_ACCMODE) == O_RDONLY && !(flags & O_TRUNC);
}

static unsigned right_to_read(int flags)
{
    return flags & OPEN_FOR_EXEC ? RIGHT_EXECUTE : RIGHT_READ;
}

/* Whether the open is of the kind that what is cached may serve. */
static bool is_plain_read(const struct core_job *job, const struct core_node *node)
{
    int flags = job->request->flags;

    return job->core->backend->can_peek && node == job->node && !(node->flags & NODE_GONE) &&
           only_reads(flags) && !(flags & O_DIRECT);
}

static void opened(struct core_call *call)
{
    struct core_job *job = call->job;

    if (call->op.error != 0)
        return;
    job->file = open_file_new(call->core, call->target, call->op.file, call->op.credentials,
                              call->op.flags);
    if (!is_plain_read(job, call->target))
        return;
    job->file->opened_at = job->began;
    job->file->reader = job_caller(job)->pid;
    if (!call->op.unchecked)
        access_learn(call);
}

/* Only for speed: confirm_rights() asks the backend after all if this was too hopeful. */
static bool may_go_unchecked(struct core_job *job, const struct core_node *node)
{
    struct core *core = job->core;
    const struct backend_credentials *credentials = job_caller(job)->credentials;
    const struct core_grant *grant = grant_find(node, credentials);

    if (!grant || (node->flags & NODE_ATTR_EXPIRED) ||
        grant->asked < file_rights_hold_since(core, node) ||
        !(grant->calls_in_flight || (grant->rights & right_to_read(job->request->flags))))
        return false;
    /* While a file is young, a new ACL may leave its timestamp as it was. */
    if (core->config.close_to_open)
        return !core->backend->opens_hold_state && node->entry && (node->flags & NODE_UNCHECKED) &&
               node_was_still(core, &node->attr, grant->asked);
    /* A read would have to go to the backend anyway, too late to find that the file has gone. */
    if (!node_has_current_pages(node) && !contents_may_serve(core, node, credentials, job->began))
        return false;
    return node_attr_lifetime(core, node, job->began) > 0 &&
           (!core->backend->opens_hold_state || node->attr.size <= SMALL_FILE_BYTES);
}

static int confirm_rights(struct core_job *job, struct core_node *node)
{
    unsigned rights = 0;
    int result =
        rights_get(job, node, open_rights_usable_since(job->core, node, job->began), &rights);

    return result != 0 || (rights & right_to_read(job->request->flags)) ? result : -EACCES;
}

/* A second change within one timestamp would never show, so such pages are read once more. */
static void review_young_pages(struct core_job *job, struct core_node *node)
{
    if (node->has_young_pages && node_was_still(job->core, &node->attr, job->began)) {
        node->has_young_pages = false;
        node_doubt_pages(node);
    }
}

static int send_open(struct core_job *job, struct core_node *node)
{
    if (job_wait_for_removals(job, node) == WAIT || file_wait_for_range_changes(job, node) == WAIT)
        return WAIT;
    if ((node->flags & NODE_GONE) && (!file_of(node) || node->use->successor))
        return -ESTALE;
    job_begin_open(job);

    struct core_call *call = job_new_call(job, OP_OPEN, node, NULL);
    call_locate_target(call);
    if (job->core->backend->needs_paths)
        call_set_file(call, file_of(node));
    call->op.flags = job->request->flags & ~(O_TRUNC | O_CREAT | O_EXCL);
    review_young_pages(job, node);
    /* An earlier opener would put them into the pages that this one reads. */
    if (job->core->config.close_to_open)
        contents_drop(job->core, node);
    call->op.unchecked = is_plain_read(job, node) && may_go_unchecked(job, node);
    call->done = opened;
    job_send(job, call, call->op.unchecked ? "it needs no word from the server" : ASKED_FOR);
    if (node == job->node)
        name_check_start(job, node);
    if (is_plain_read(job, node) && !(job->request->flags & O_NOATIME))
        reader_opens(job->core, job_process(job), node, job->began);
    return WAIT;
}

int open_truncate(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_SETATTR);

    if (op && op->error == 0)
        job->file->known_as->use->own_size = 0;
    if (op || !(job->request->flags & O_TRUNC))
        return op ? op->error : 0;
    if (job_wait_for_user(job) == WAIT || file_wait_for_range_changes(job, job->subject) == WAIT)
        return WAIT;
    struct core_call *call = file_new_call(job, OP_SETATTR);
    call->op.set = SET_SIZE | SET_MTIME_NOW;
    if ((job->request->flags & O_ACCMODE) != O_RDONLY)
        call->op.set |= SET_THROUGH_FILE;
    return job_send(job, call, "O_TRUNC");
}

/* The backend's open goes by the access mode, and may take a program for a file to read. */
static unsigned rights_beyond_open(int flags)
{
    bool only_truncates = (flags & O_TRUNC) && (flags & O_ACCMODE) == O_RDONLY;

    return (flags & OPEN_FOR_EXEC ? RIGHT_EXECUTE : 0) | (only_truncates ? RIGHT_WRITE : 0);
}

int open_subject(struct core_job *job)
{
    struct core_node *node = job->subject;
    const struct backend_op *op = job_result(job, OP_OPEN);

    if (!op && !job->file) {
        int allowed = rights_require(job, node, rights_beyond_open(job->request->flags));
        return allowed != 0 && allowed != -ESTALE ? allowed : send_open(job, node);
    }
    /* Once the file holds the id, the open is decided. */
    if (!op || (job->file && job->file->known_as))
        return 0;
    int result = node == job->node ? name_check_finish(job, node) : 0;
    /* Meanwhile another open may have made the id stand for a newer file. */
    if (result == 0 && node->use->successor)
        return -ESTALE;
    if (result != 0 || op->error != 0)
        return result != 0 ? result : op->error;
    return op->unchecked ? confirm_rights(job, node) : 0;
}

/* A handle means one file, whatever has its name now. Gives 0, WAIT or -ESTALE. */
static int require_path(struct core_job *job)
{
    struct core_request *request = job->request;
    enum core_open_way way =
        request->requester->way_of_open ? request->requester->way_of_open(request) : OPEN_BY_PATH;

    if (way == OPEN_NOT_KNOWN_YET)
        return job_sleep(job, job->attempts * MILLISECOND);
    return way == OPEN_BY_PATH ? 0 : -ESTALE;
}

/* The file is gone, or has lost the name. If that is known, looks for the one that has it now. */
static int find_successor(struct core_job *job)
{
    const struct core_last_name *last = node_last_name(job->node);

    if (last && !last->is_only_way)
        dir_mark_contested(last->dir->dir, last->name);
    if (!last || !last->is_only_way || (job->node->flags & NODE_UNCHECKED) || job->file ||
        ++job->attempts > SUCCESSOR_ATTEMPTS)
        return -ESTALE;
    int result = require_path(job);
    if (result != 0)
        return result;

    struct core_node *chosen = job->node->use->successor;
    if (chosen && chosen == job->subject)
        return -ESTALE;
    job_drop_call(job);
    job_set_subject(job, chosen);
    if (chosen)
        return step_open(job);

    struct core_call *call = job_new_call(job, OP_LOOKUP, last->dir, last->name);
    call->done = call_learn_name;
    return job_send(job, call, "the name has been replaced again");
}

static int take_successor(struct core_job *job)
{
    const struct core_call *call = job->call;
    struct core_node *node = entry_node(dir_find(call->target->dir, call->name));

    if (call->op.error != 0 && call->op.error != -ENOENT)
        return call->op.error;
    if (!node || !S_ISREG(node->attr.mode))
        return -ESTALE;
    job_set_subject(job, node);
    job_drop_call(job);
    return 0;
}

/* The two would share the old node's cached pages, so it must be in no other use. */
static int succeed(struct core_job *job)
{
    struct core_node *old = job->node, *successor = job->file->node;

    if (old->id != job->request->node ||
        (node_use(old)->held > 0 && old->use->successor != successor))
        return -ESTALE;
    old->flags |= NODE_GONE;
    old->use->successor = successor;
    job->core->host->expire_attr(job->core->host, old->id);
    return 0;
}

/* Close-to-open: unless the file is provably unchanged, the kernel drops what it has cached. */
static void settle_cache(struct core_job *job)
{
    struct core *core = job->core;
    struct core_node *node = job->node;

    job->request->keep_pages = node_has_current_pages(node);
    if (job->request->keep_pages)
        return;
    /* copy_file_range(2) and sendfile(2) stop at the kernel's size, expired or not. */
    if (node->has_grown && node->use->held == 1 && node->attr.size > 0) {
        core->host->raise_size(core->host, node->id, node->attr.size);
        node->has_grown = false;
        node_doubt_pages(node);
    }
    /* Only once: another would void the GETATTR by which an earlier opener learns the size. */
    if ((node->flags & (NODE_EXPIRY_SENT | NODE_ATTR_EXPIRED)) != NODE_EXPIRY_SENT)
        core->host->expire_attr(core->host, node->id);
    node->flags |= NODE_EXPIRY_SENT;
    bool was_still = node_was_still(core, &node->attr, job->began);
    if (!(node->flags & NODE_ATTR_EXPIRED) && (was_still || !core->config.close_to_open)) {
        node->use->page_dropper = job->file;
        node->has_young_pages |= !was_still;
    }
}

int step_open(struct core_job *job)
{
    int result = 0;

    if (job->phase == 0) {
        if (job->core->config.read_only &&
            ((job->request->flags & O_ACCMODE) != O_RDONLY || (job->request->flags & O_TRUNC)))
            return -EROFS;
        if ((result = rights_check_above(job, job->node)))
            return result;
        job_set_subject(job, job->node);
        job->phase = 1;
    }
    if (!job->subject && (result = take_successor(job)))
        return result;

    result = open_subject(job);
    if (result != 0)
        return result == -ESTALE ? find_successor(job) : result;
    if (job->subject != job->node && !job->file->known_as && (result = succeed(job)))
        return result;
    open_file_hold_id(job->file, job->node);
    /* Last, so that an open which fails has not emptied the file. */
    if ((result = open_truncate(job)))
        return result;
    if (job->subject == job->node)
        settle_cache(job);
    return 0;
}

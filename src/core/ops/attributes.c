/*
 * Requests about one node that need no open file: attributes and statfs.
 * They own nothing. A change waits for its user's early changes, and for those to a range that
 * are in flight.
 */
#include "attributes.h"

#include "cache/describe.h"
#include "cache/freshness.h"
#include "cache/names.h"
#include "ops/file.h"
#include "ops/name_check.h"
#include "ops/pass.h"
#include "ops/rights.h"
#include "ops/steps.h"

struct core_node *attributes_node(const struct core_job *job)
{
    struct core_node *node = job->node;

    return !node_is_dir(node) && node->use && node->use->successor ? node->use->successor : node;
}

struct core_call *attributes_new_call(struct core_job *job, enum backend_op_kind kind,
                                      const char *name)
{
    struct core_call *call = job_new_call(job, kind, attributes_node(job), name);

    call_set_file(call, job->file ? job->file : file_of(call->target));
    return call;
}

/* Gives 0, WAIT or an error. Not for a SETATTR, during which the kernel writes no page back. */
static int drop_stale_pages(struct core_job *job)
{
    struct core_node *node = job->node;

    if (job->request->kind != REQUEST_GETATTR || !node_may_have_stale_page(node))
        return 0;
    if (!job->dropped_data)
        return job_drop_data(job, node);
    node->use->dropped_at = max_u64(node->use->dropped_at, job->began);
    return 0;
}

static int answer(struct core_job *job, struct core_node *node, uint64_t lifetime)
{
    int result = drop_stale_pages(job);

    if (result != 0)
        return result;
    node_describe_for_stat(job->core, node,
                           node == job->node ? attr_timeout(job->core, node, lifetime) : 0,
                           &job->request->found);
    return 0;
}

static uint64_t lifetime_for_caller(struct core_job *job, struct core_node *node, uint64_t now)
{
    struct core *core = job->core;
    uint64_t lifetime = node_attr_lifetime(core, node, now);

    if (lifetime > 0 || !node->entry || list_is_empty(&node->parent->dir->open_dirs))
        return lifetime;
    return pass_attr_lifetime(core, node, pass_began_or(node->parent->dir, job_process(job), now),
                              now);
}

void getattr_end(struct core_job *job, int error)
{
    struct core_dir *dir = job->node->dir;

    dir->stats_waiting--;
    if (error != 0 && dir->mode_changed_at > job->began && !job->core->freeing)
        job->core->host->expire_attr(job->core->host, job->request->node);
}

/* Also finishes a SETATTR. */
int step_getattr(struct core_job *job)
{
    struct core *core = job->core;
    struct core_node *node = attributes_node(job);
    const struct backend_op *op = job_result(job, OP_GETATTR);
    uint64_t now = core_tick(core), lifetime = lifetime_for_caller(job, node, now);
    bool is_expired = node->flags & NODE_ATTR_EXPIRED;

    if (!job->waited)
        job->removed_before = node_is_dir(node) && dir_seems_removed(node);
    /* The kernel asks at each step through a directory, also of a deleter on its way back up. */
    if (job->removed_before && op && op->error == -ESTALE) {
        answer(job, node, 0);
        job->request->found.attr.nlink = 0;
        return 0;
    }
    if (op && op->error != 0)
        return op->error;
    if (job_wait_for_removals(job, node) == WAIT)
        return WAIT;
    if ((node->flags & NODE_GONE) && !file_of(node))
        return answer(job, node, 0);
    if (lifetime > 0 || node_attr_is_since(node, job->began)) {
        *(job->waited ? &core->stats.cache_misses : &core->stats.cache_hits) += 1;
        return answer(job, node, lifetime);
    }
    /* Changes keep overtaking the reply. It is new enough for a request that came before them. */
    if (op) {
        if (op->attr.mode == 0)
            return -EIO;
        uint64_t size = max_u64(op->attr.size, node->attr.size);
        node->attr = op->attr;
        node->attr.size = size;
        return answer(job, node, 0);
    }

    if (node_is_dir(node) && job->request->kind == REQUEST_GETATTR && !job->stats_dir) {
        job->stats_dir = true;
        dir_of(core, node)->stats_waiting++;
    }
    if (node->entry && !is_expired && !node_is_open(node) &&
        stat_run_miss(core, job_caller(job), node->parent->dir, node->entry, &job->page_wait))
        return job_park(job, &node->parent->dir->waiters);
    /* The next request will want the caller's rights there, and that call brings attributes. */
    if (node_is_dir(node) && !job->looked_up) {
        unsigned rights;
        if (rights_get(job, node, job->began, &rights) == WAIT)
            return WAIT;
        job->looked_up = true;
    }
    return job_send(job, attributes_new_call(job, OP_GETATTR, NULL),
                    is_expired ? "the attributes are in doubt" : "the attributes are too old");
}

int attributes_may_change(struct core_job *job)
{
    if (job->core->config.read_only)
        return -EROFS;
    /* An early removal would take this change for another client's, and keep the file. */
    if (job_wait_for_removals(job, attributes_node(job)) == WAIT)
        return WAIT;
    /* Its handle may be another file's by now. */
    if ((attributes_node(job)->flags & NODE_GONE) && !file_of(attributes_node(job)))
        return -ESTALE;
    int result = job->file ? 0 : rights_check_above(job, attributes_node(job));
    if (result == 0)
        result = file_wait_for_range_changes(job, attributes_node(job));
    return result != 0 ? result : job_wait_for_user(job);
}

void attributes_doubt_rights(struct core_call *call)
{
    struct core_node *node = call->target;

    if (node_grants(node))
        node_grants(node)->doubted_at = core_tick(call->core);
    /* The stamp need not have moved, if the last change came within the same tick of its clock. */
    xattrs_drop(call->core, node);
    /* The kernel ends a directory's timeout at a chmod, so its next lookup is an ordinary one. */
    if (node_is_dir(node) && node->entry && (call->op.set & SET_MODE))
        node->entry->lease_end = 0;
}

/*
 * truncate(2) destroys as much as an open does; ftruncate(2) has a file, and no name. And a backend
 * that goes by paths would take a file's other name if the caller's had gone.
 */
static int check_name(struct core_job *job)
{
    bool truncates = (job->request->set & SET_SIZE) && !job->file && !node_is_dir(job->node);

    if (!job->subject) {
        if (!truncates && !(job->core->backend->needs_paths && node_has_aliases(job->node) &&
                            !file_of(job->node)))
            return 0;
        job_set_subject(job, job->node);
        job_begin_open(job);
        name_check_start(job, job->node);
    }
    /* A server lets an owner truncate even a read-only file, for the sake of open ones. */
    int result = truncates ? rights_require(job, job->node, RIGHT_WRITE) : 0;
    if (job->pending > 0 || result == WAIT)
        return WAIT;
    int named = name_check_finish(job, job->node);
    return named != 0 ? named : result;
}

int step_setattr(struct core_job *job)
{
    const struct backend_op *op = job_result(job, OP_SETATTR);

    if (op && op->error != 0)
        return op->error;
    if (op && (job->request->set & SET_SIZE) && node_is_open(job->node))
        job->node->use->own_size = job->request->new_attr.size;
    if (job->phase > 0 || job->request->set == 0)
        return step_getattr(job);
    int result = attributes_may_change(job);
    if (result != 0 || (result = check_name(job)))
        return result;

    struct core_call *call = attributes_new_call(job, OP_SETATTR, NULL);
    struct core_open_file *file = job->file;
    call->op.set = job->request->set;
    call->op.new_attr = job->request->new_attr;
    if (file && (job->request->set & SET_SIZE)) {
        call->op.set |= SET_THROUGH_FILE;
        credentials_unref(call->op.credentials);
        call->op.credentials = credentials_ref(file->credentials);
    }
    if (job->request->set & (SET_MODE | SET_UID | SET_GID))
        call->done = attributes_doubt_rights;
    job->phase = 1;
    return job_send(job, call, ASKED_FOR);
}

int step_statfs(struct core_job *job)
{
    struct core *core = job->core;
    const struct backend_op *op = job_result(job, OP_STATFS);
    struct core_node *node = job->node ? job->node : core->root;

    /* df must work in a directory that is gone. */
    if (op && op->error == -ESTALE && job->call->target != core->root)
        node = core->root;
    else if (op)
        return op->error;
    while (node != core->root &&
           (!node_is_dir(node) || (node->flags & NODE_GONE) || node_lacks_handle(node)))
        node = node->parent ? node->parent : core->root;

    struct core_call *call = job_new_call(job, OP_STATFS, node, NULL);
    call->op.statfs = &job->request->statfs;
    return job_send(job, call, ASKED_FOR);
}

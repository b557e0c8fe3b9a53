/*
 * Extended attributes, and the ACLs that programs read and set as such. They own nothing. A name
 * that the backend cannot have is refused before anything else, since the kernel asks for some with
 * every `ls -l` and every write. Those who ask the same at once, as the same user, share one call.
 */
#include "cache/freshness.h"
#include "calls/xattr_read.h"
#include "ops/attributes.h"
#include "ops/rights.h"
#include "ops/steps.h"
#include "predict/xattr_run.h"

static bool can_have(const struct backend *backend, const char *name)
{
    unsigned kinds = XATTRS_ANY;

    if (strcmp(name, XATTR_ACCESS_ACL) == 0 || strcmp(name, XATTR_DEFAULT_ACL) == 0)
        kinds |= XATTRS_POSIX_ACLS;
    else if (strcmp(name, XATTR_NFS4_ACL) == 0)
        kinds |= XATTRS_NFS4_ACL;
    else if (strncmp(name, XATTR_USER_NAMES, strlen(XATTR_USER_NAMES)) == 0)
        kinds |= XATTRS_USER;
    return backend->xattrs & kinds;
}

static int give_bytes(struct core_request *request, const char *bytes, size_t size)
{
    if (request->size > 0 && size > request->size)
        return -ERANGE;
    if (request->size > 0 && size > 0)
        request->data = memcpy(xmalloc(size), bytes, size);
    request->count = size;
    return 0;
}

static int give_from_acls(struct core_request *request, struct core_xattr_value acls)
{
    size_t access_size = acls.access_acl_size, default_size = acls.size - access_size;

    if (request->kind == REQUEST_LISTXATTR) {
        char names[sizeof(XATTR_ACCESS_ACL) + sizeof(XATTR_DEFAULT_ACL)], *end = names;

        if (access_size > 0)
            end = mempcpy(end, XATTR_ACCESS_ACL, sizeof(XATTR_ACCESS_ACL));
        if (default_size > 0)
            end = mempcpy(end, XATTR_DEFAULT_ACL, sizeof(XATTR_DEFAULT_ACL));
        return give_bytes(request, names, end - names);
    }
    if (strcmp(request->name, XATTR_ACCESS_ACL) == 0)
        return access_size > 0 ? give_bytes(request, acls.bytes, access_size) : -ENODATA;
    return default_size > 0 ? give_bytes(request, acls.bytes + access_size, default_size)
                            : -ENODATA;
}

static int give_value(struct core_job *job, struct core_xattr_value value)
{
    /* As on the kernel's client, there are none to list where they cannot be had. */
    if (job->request->kind == REQUEST_LISTXATTR &&
        (value.error == -EOPNOTSUPP || value.error == -EACCES))
        return 0;
    if (value.error != 0)
        return value.error;
    if (job->core->backend->xattrs & XATTRS_POSIX_ACLS)
        return give_from_acls(job->request, value);
    return give_bytes(job->request, value.bytes, value.size);
}

static int ask_for_cache(struct core_job *job, struct core_node *node, const char *question)
{
    struct backend_credentials *credentials = job_caller(job)->credentials;
    struct core_call *call = xattr_read_new(job->core, node, credentials, question);

    job_send(job, call, "the answer is not cached for this caller");
    xattrs_expect(job->core, node, credentials, question, call->sent);
    return WAIT;
}

static int read_through_cache(struct core_job *job, struct core_node *node)
{
    struct core *core = job->core;
    bool is_about_all =
        job->request->kind == REQUEST_LISTXATTR || (core->backend->xattrs & XATTRS_POSIX_ACLS);
    const char *question = is_about_all ? ALL_XATTRS : job->request->name;

    if (job->call)
        return give_value(job, xattr_value_of(&job->call->op));
    /* NFS has none on a symbolic link. */
    if (S_ISLNK(node->attr.mode) || core->backend->xattrs == 0)
        return job->request->kind == REQUEST_LISTXATTR ? 0 : -ENODATA;
    int result = rights_check_above(job, node);
    if (result != 0)
        return result;

    struct core_xattr_answer *answer =
        xattrs_find(core, node, job_caller(job)->credentials, question);
    struct core_process *process = job->phase++ == 0 ? job_process(job) : NULL;

    if (answer && !xattr_may_answer(core, answer, job->began))
        answer = NULL;
    bool is_in_a_run = xattr_run_note(core, process, node, question, answer);
    if (!answer)
        result = ask_for_cache(job, node, question);
    else if (!answer->has_come)
        result = job_park(job, &answer->waiters);
    else
        result = give_value(job, answer->value);
    if (is_in_a_run)
        xattr_run_read_ahead(core, process, node);
    return result;
}

int step_read_xattr(struct core_job *job)
{
    struct core_request *request = job->request;
    enum backend_op_kind kind = request->kind == REQUEST_GETXATTR ? OP_GETXATTR : OP_LISTXATTR;
    struct backend_op *op = job_result(job, kind);

    if (kind == OP_GETXATTR && !can_have(job->core->backend, request->name))
        return -EOPNOTSUPP;
    if (!(job->core->backend->xattrs & XATTRS_ANY))
        return read_through_cache(job, attributes_node(job));
    if (op)
        return op->error != 0 ? op->error : give_bytes(request, op->data, op->count);
    int result = rights_check_above(job, attributes_node(job));
    if (result != 0)
        return result;

    struct core_call *call = attributes_new_call(job, kind, request->name);
    call->op.size = request->size;
    return job_send(job, call, ASKED_FOR);
}

static void changed(struct core_call *call)
{
    attributes_doubt_rights(call);
    if (node_is_dir(call->target) && call->target->dir)
        call->target->dir->default_acl.doubted_at = core_tick(call->core);
}

int step_change_xattr(struct core_job *job)
{
    const struct core_request *request = job->request;
    enum backend_op_kind kind = request->kind == REQUEST_SETXATTR ? OP_SETXATTR : OP_REMOVEXATTR;
    const struct backend_op *op = job_result(job, kind);

    if (op)
        return op->error;
    if (!can_have(job->core->backend, request->name))
        return -EOPNOTSUPP;
    int result = attributes_may_change(job);
    if (result != 0)
        return result;

    struct core_call *call = attributes_new_call(job, kind, request->name);
    call->op.source = request->source;
    call->op.size = request->size;
    call->op.flags = request->flags;
    call->done = changed;
    return job_send(job, call, ASKED_FOR);
}

/*
 * Judges callers. It owns nothing, and goes by what the backend has said about the caller's own
 * credentials. The kernel skips the daemon for names that it has cached, and checks mode bits at
 * most. So no listing, open or change passes unless the backend lets its caller search every
 * directory on the way, either here or in the lookup that came just before.
 */
#include "rights.h"

#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/access.h"
#include "ops/steps.h"

#include <unistd.h>

/* For this long a path walk may still be under way that the old mode bits let through. */
#define MODE_CHANGE_GRACE SECOND

int rights_get(struct core_job *job, struct core_node *node, uint64_t since, unsigned *rights)
{
    struct backend_credentials *credentials = job_caller(job)->credentials;
    const struct core_grant *grant = grant_find(node, credentials);

    /* An error is not cached: it answers only the requests that were there before its call. */
    if (grant && grant->answered >= since && (!grant->error || grant->answered >= job->began)) {
        *rights = grant->rights;
        return grant->error;
    }
    access_ask(job->core, node, credentials, since,
               grant ? "the caller's rights are too old" : "the caller's rights are not known");
    return job_park(job, node_waiters(node));
}

static int check(struct core_job *job, struct core_node *node, unsigned needed)
{
    unsigned rights = 0;
    int result =
        rights_get(job, node, min_u64(rights_usable_since(job->core, node), job->began), &rights);

    return result != 0 || (rights & needed) == needed ? result : -EACCES;
}

static unsigned rights_by_mode(const struct backend_credentials *credentials,
                               const struct backend_attr *attr)
{
    unsigned shift = credentials->uid == attr->uid                  ? 6
                     : credentials_in_group(credentials, attr->gid) ? 3
                                                                    : 0;
    unsigned bits = attr->mode >> shift;

    return (bits & S_IROTH ? RIGHT_READ : 0) | (bits & S_IWOTH ? RIGHT_WRITE : 0) |
           (bits & S_IXOTH ? RIGHT_EXECUTE : 0);
}

/* fchmod(2) and its like reach us as chmod(2) does, and need no path. */
static bool may_be_on_descriptor(const struct core_job *job, const struct core_node *node)
{
    return job->request->kind != REQUEST_OPEN && job->request->kind != REQUEST_LINK &&
           file_of(node);
}

/*
 * The kernel would have stopped a path walk at `dir`, so the caller must have started below, from a
 * working directory or a descriptor. That is allowed. A caller that cannot be named may have the
 * power to pass, and is believed only about an open file of its own.
 */
static bool was_not_walked(struct core_job *job, const struct core_node *dir,
                           const struct core_node *node)
{
    const struct core_caller *caller = job_caller(job);
    uid_t uid = caller->credentials->uid;
    bool may_pass =
        caller->overrides_modes &&
        !(caller->pid == 0 && uid != 0 && uid == node->attr.uid && may_be_on_descriptor(job, node));

    return !job->core->config.server_permissions && !may_pass &&
           !(rights_by_mode(caller->credentials, &dir->attr) & RIGHT_EXECUTE) &&
           dir->dir->mode_changed_at + MODE_CHANGE_GRACE < job->began;
}

static bool is_open_by_caller(struct core_job *job, const struct core_node *node)
{
    list_for_each (file, &node->use->files, struct core_open_file, node_link)
        if (file->credentials->uid == job->request->uid)
            return true;
    return false;
}

static int check_chain(struct core_job *job, const struct core_node *node)
{
    int verdict = 0;

    /* Goes on past a directory that must be waited for, so that all are asked about at once. */
    for (struct core_node *above = node->parent; above; above = above->parent) {
        int result = above->flags & NODE_GONE ? -ESTALE : check(job, above, RIGHT_EXECUTE);

        /* The kernel may still lead callers through a directory that has gone. */
        if (result == -ESTALE)
            continue;
        if (result == -EACCES && was_not_walked(job, above, node))
            break;
        if (result == WAIT) {
            verdict = WAIT;
        } else if (result != 0 && verdict == WAIT) {
            break;
        } else if (result != 0) {
            return result;
        }
    }
    return verdict;
}

/* The id under which the request named one of its nodes. */
static uint64_t id_of(const struct core_job *job, const struct core_node *node)
{
    if (node == job->other)
        return job->request->other;
    return node == job->node ? job->request->node : node->id;
}

bool lookups_judge_dirs(const struct core *core)
{
    const struct core_config *config = &core->config;

    return !config->server_permissions &&
           (config->acdirmax == 0 || config->lookup_cache == LOOKUP_CACHE_NONE);
}

int rights_check_above(struct core_job *job, struct core_node *node)
{
    enum core_request_kind kind = job->request->kind;

    /* A name without a timeout was looked up just now, and judged then. */
    if (node_is_dir(node) ? lookups_judge_dirs(job->core)
                          : !(node->flags & NODE_LEASED) &&
                                !node_was_withdrawn(node, id_of(job, node), job->began))
        return 0;
    if (may_be_on_descriptor(job, node) && is_open_by_caller(job, node))
        return 0;
    if (!node_is_dir(node) && node->id != id_of(job, node))
        return -ESTALE;

    int result = check_chain(job, node);
    if (result != -EACCES || !node_has_aliases(node))
        return result;
    /* The caller may have come by another name. Without the lease, the retry will show. */
    if (node->flags & NODE_LEASED)
        node_withdraw_lease(job->core, node);
    return kind == REQUEST_OPEN && node_is_withdrawing(node) ? job_park(job, node_waiters(node))
                                                             : -ESTALE;
}

/*
 * An empty directory has nothing to give away, and the backend judges the change that ends that.
 * So its owner's rights are asked for beside that change, not before it.
 */
static int check_search(struct core_job *job, struct core_node *node)
{
    struct backend_credentials *credentials = job_caller(job)->credentials;
    const struct core_grant *grant = grant_find(node, credentials);
    const struct core_dir *dir = node->dir;

    if (!dir || !dir_is_complete(dir) || dir->live > 0 || (grant && grant->answered) ||
        credentials->uid != node->attr.uid || !(node->attr.mode & S_IXUSR))
        return check(job, node, RIGHT_EXECUTE);
    access_ask(job->core, node, credentials, rights_usable_since(job->core, node),
               "the caller's rights are not known");
    return 0;
}

int rights_check_dir(struct core_job *job, struct core_node *dir)
{
    int here = check_search(job, dir);
    int above = here < 0 ? 0 : rights_check_above(job, dir);

    return above != 0 ? above : here;
}

/*
 * Interactive rm asks about every file. An owner has what the mode bits give, where the backend has
 * been seen to honour them for this caller in the directory. A change is judged by the backend
 * anyway.
 */
static bool owner_has(struct core_job *job, const struct core_node *node, unsigned needed)
{
    struct core *core = job->core;
    const struct backend_credentials *credentials = job_caller(job)->credentials;
    const struct core_node *dir = node->parent;

    return !node_is_dir(node) && dir && credentials->uid != 0 &&
           credentials->uid == node->attr.uid && node_attr_lifetime(core, node, job->began) > 0 &&
           (rights_by_mode(credentials, &node->attr) & needed) == needed &&
           (rights_by_mode(credentials, &dir->attr) & RIGHT_WRITE) &&
           (rights_known(core, dir, credentials) & RIGHT_WRITE);
}

int rights_require(struct core_job *job, struct core_node *node, unsigned needed)
{
    if (!job->core->config.server_permissions || needed == 0 || owner_has(job, node, needed))
        return 0;
    return check(job, node, needed);
}

/* The kernel applies the rest of protected_hardlinks, which goes by type and set-id bits. */
int rights_check_link(struct core_job *job, struct core_node *file)
{
    uid_t uid = job->request->uid;

    if (!job->core->config.protected_hardlinks || uid == 0 || uid == file->attr.uid)
        return 0;
    int result = rights_require(job, file, RIGHT_READ | RIGHT_WRITE);
    return result == -EACCES ? -EPERM : result;
}

int step_access(struct core_job *job)
{
    int mask = job->request->flags, result = rights_check_above(job, job->node);

    if (result != 0)
        return result;
    return rights_require(job, job->node,
                          (mask & R_OK ? RIGHT_READ : 0) | (mask & W_OK ? RIGHT_WRITE : 0) |
                              (mask & X_OK ? RIGHT_EXECUTE : 0));
}

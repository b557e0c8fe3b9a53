/*
 * The kernel checks mode bits, and skips the daemon for names that it has cached. So ACLs and
 * squashing on the backend are enforced here, for every directory on the way to a file, from
 * what the backend has said about the caller's own credentials.
 */
#include "rights.h"

#include "cache/freshness.h"
#include "cache/names.h"
#include "calls/access.h"

/* For this long a path walk may still be under way that the old mode bits let through. */
#define MODE_CHANGE_GRACE SECOND

int rights_get(struct job *job, struct dir *dir, uint64_t since, unsigned *rights)
{
    struct credentials *credentials = job_caller(job)->credentials;
    const struct grant *grant = grant_find(dir, credentials);

    /* An error is not cached: it answers only the requests that were there before its call. */
    if (grant && grant->answered >= since && (!grant->error || grant->answered >= job->began)) {
        *rights = grant->rights;
        return grant->error;
    }
    access_ask(job->core, dir, credentials, since);
    return job_park(job, &dir->waiters);
}

static int may_search(struct job *job, struct node *node)
{
    struct core *core = job->core;
    struct dir *dir = dir_of(core, node);
    unsigned rights = 0;
    int result = rights_get(job, dir, min_u64(rights_usable_since(core, dir), job->began), &rights);

    if (result != 0)
        return result;
    return rights & RIGHT_EXECUTE ? 0 : -EACCES;
}

static bool mode_bits_give(const struct credentials *credentials, const struct attr *attr,
                           uint32_t others_bit)
{
    if (credentials->uid == attr->uid)
        return attr->mode & (others_bit << 6);
    return attr->mode &
           (credentials_in_group(credentials, attr->gid) ? others_bit << 3 : others_bit);
}

/*
 * The kernel would have stopped a path walk here, so the caller must have started below, from a
 * working directory or a descriptor. That is allowed.
 */
static bool was_not_walked(struct job *job, const struct node *node)
{
    const struct caller *caller = job_caller(job);

    return !mode_bits_give(caller->credentials, &node->attr, S_IXOTH) && !caller->overrides_modes &&
           node->dir->mode_changed_at + MODE_CHANGE_GRACE < job->began;
}

static bool is_open_by_caller(struct job *job, const struct node *node)
{
    if (!file_of(node))
        return false;
    list_for_each (file, &node->use->files, struct open_file, node_link)
        if (file->credentials->uid == job->request->uid)
            return true;
    return false;
}

static int check_chain(struct job *job, const struct node *node)
{
    int verdict = 0;

    /* Goes on past a directory that must be waited for, so that all are asked about at once. */
    for (struct node *above = node->parent; above && !(above->flags & NODE_GONE);
         above = above->parent) {
        int result = may_search(job, above);

        if (result == -ESTALE || (result == -EACCES && was_not_walked(job, above)))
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
static uint64_t id_of(const struct job *job, const struct node *node)
{
    if (node == job->other)
        return job->request->other;
    return node == job->node ? job->request->node : node->id;
}

int rights_check_above(struct job *job, struct node *node)
{
    const struct core_config *config = &job->core->config;
    enum request_kind kind = job->request->kind;

    /* A name without a timeout was looked up just now, and judged then. */
    if (node_is_dir(node) ? config->acdirmax == 0 || config->lookup_cache == LOOKUP_CACHE_NONE
                          : !(node->flags & NODE_LEASED) &&
                                !node_was_withdrawn(node, id_of(job, node), job->began))
        return 0;
    /* It may be a call on a descriptor, which gets no second try and needs no path. */
    if (kind != REQUEST_OPEN && kind != REQUEST_LINK && is_open_by_caller(job, node))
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

int rights_check_dir(struct job *job, struct node *dir)
{
    int here = may_search(job, dir);
    int above = here < 0 ? 0 : rights_check_above(job, dir);

    return above != 0 ? above : here;
}

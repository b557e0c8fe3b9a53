/*
 * The kernel checks mode bits, and skips the daemon for names that it has cached. So ACLs and
 * squashing on the backend are enforced here, for every directory on the way to a file, from
 * what the backend has said about the caller's own credentials.
 */
#include "rights.h"

#include "cache/freshness.h"
#include "calls/access.h"
#include "ops/stale.h"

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

bool access_may_create(struct job *job, struct dir *dir)
{
    const struct credentials *credentials = job_caller(job)->credentials;

    return (rights_known(job->core, dir, credentials) & RIGHT_WRITE) &&
           (credentials->uid == 0 || mode_bits_give(credentials, &dir->node->attr, S_IWOTH));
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

/* Like stat, these are asked for in the middle of other calls, and must not use up their retry. */
static bool reads_only(const struct job *job)
{
    return job->request->kind == REQUEST_READLINK || job->request->kind == REQUEST_GETXATTR ||
           job->request->kind == REQUEST_LISTXATTR;
}

int rights_check_above(struct job *job, struct node *node)
{
    const struct core_config *config = &job->core->config;
    int verdict = 0;

    /* The kernel caches no names then, so each directory was checked by a lookup in it. */
    if (config->acdirmax == 0 || config->lookup_cache == LOOKUP_CACHE_NONE)
        return 0;
    /* It may be a call on a descriptor, which gets no second try and needs no path. */
    if (job->request->kind != REQUEST_OPEN && job->request->kind != REQUEST_LINK &&
        is_open_by_caller(job, node))
        return 0;
    if (node->flags & NODE_HAS_OTHER_NAMES) {
        const struct stale_retry *retry = stale_retry_of(job);

        /* The lookups of a second try have checked the very path that the caller took. */
        if (stale_is_second_try(job, node) && retry->dir)
            return 0;
        if (!stale_is_second_try(job, node) && !reads_only(job))
            return -ESTALE;
    }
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

int rights_check_dir(struct job *job, struct node *dir)
{
    int here = may_search(job, dir);
    int above = here < 0 ? 0 : rights_check_above(job, dir);

    return above != 0 ? above : here;
}

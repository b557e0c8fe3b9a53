/*
 * The kernel checks mode bits, and skips the daemon for names that it has cached. So ACLs and
 * squashing on the backend are enforced here, for every directory on the way to a file, from
 * what the backend has said about the caller's own credentials.
 */
#include "access.h"

#include "evict.h"
#include "file.h"

#define GRANTS_PER_DIR 64
/* For this long a path walk may still be under way that the old mode bits let through. */
#define MODE_CHANGE_GRACE SECOND

struct grant {
    struct grant *next;
    struct credentials *credentials;
    uint64_t asked;    /* the newest call */
    uint64_t answered; /* when the call that gave `rights` or `error` was sent */
    unsigned calls_in_flight;
    unsigned rights;
    int error;
};

static struct grant *find_grant(const struct dir *dir, const struct credentials *credentials)
{
    struct grant *grant = dir->grants;

    while (grant && !credentials_equal(grant->credentials, credentials))
        grant = grant->next;
    return grant;
}

static void free_grant(struct core *core, struct grant **place)
{
    struct grant *grant = *place;

    *place = grant->next;
    credentials_unref(grant->credentials);
    cache_refund(core, sizeof(*grant));
    free(grant);
}

void access_free(struct core *core, struct dir *dir)
{
    while (dir->grants)
        free_grant(core, &dir->grants);
}

/* A home directory's parent has a grant for each active user, so only idle ones make room. */
static void drop_idle_grants(struct core *core, struct dir *dir)
{
    uint64_t now = core_tick(core), idle = max_u64(core->config.acdirmax, 10 * SECOND);
    unsigned count = 0;

    for (struct grant **place = &dir->grants; *place;) {
        if (++count > GRANTS_PER_DIR && !(*place)->calls_in_flight && (*place)->asked + idle < now)
            free_grant(core, place);
        else
            place = &(*place)->next;
    }
}

static void answered(struct call *call)
{
    struct grant *grant = call->context;

    grant->calls_in_flight--;
    if (call->sent < grant->answered)
        return;
    grant->answered = call->sent;
    grant->error = call->op.error == -EACCES ? 0 : call->op.error;
    grant->rights = call->op.error ? 0 : call->op.rights;
}

void access_ask(struct core *core, struct dir *dir, struct credentials *credentials, uint64_t since)
{
    struct grant *grant = find_grant(dir, credentials);

    if (!grant) {
        drop_idle_grants(core, dir);
        grant = xzalloc(sizeof(*grant));
        grant->credentials = credentials_ref(credentials);
        grant->next = dir->grants;
        dir->grants = grant;
        cache_charge(core, sizeof(*grant));
    } else if (grant->asked >= since && (grant->calls_in_flight > 0 || !grant->error)) {
        return;
    }
    struct call *call = call_new(core, OP_ACCESS, dir->node, NULL, credentials);
    call->done = answered;
    call->context = grant;
    grant->calls_in_flight++;
    call_send(call);
    grant->asked = call->sent;
}

/* The oldest answer that may still be used. */
static uint64_t oldest_usable(struct core *core, const struct dir *dir)
{
    uint64_t now = core_tick(core), cache_time = node_cache_time(core, dir->node);

    return max_u64(dir->rights_doubted_at, now > cache_time ? now - cache_time : 1);
}

unsigned access_known(struct core *core, struct dir *dir, const struct credentials *credentials)
{
    const struct grant *grant = find_grant(dir, credentials);

    return grant && grant->answered >= oldest_usable(core, dir) ? grant->rights : 0;
}

int access_get(struct job *job, struct dir *dir, uint64_t since, unsigned *rights)
{
    struct credentials *credentials = job_caller(job)->credentials;
    const struct grant *grant = find_grant(dir, credentials);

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
    int result = access_get(job, dir, min_u64(oldest_usable(core, dir), job->began), &rights);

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

    return (access_known(job->core, dir, credentials) & RIGHT_WRITE) &&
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

int access_check_above(struct job *job, struct node *node)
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

int access_check_dir(struct job *job, struct node *dir)
{
    int here = may_search(job, dir);
    int above = here < 0 ? 0 : access_check_above(job, dir);

    return above != 0 ? above : here;
}

/* The kernel retries at once, but each of its lookups may take a while. */
#include "stale.h"

#include "cache/node_id.h"

#define RETRY_TIME (5 * SECOND)
/* Ample time for the kernel to hear that a name is gone, or to go from a lookup to its call. */
#define KERNEL_LAG SECOND

struct stale_retry *stale_retry_of(struct job *job)
{
    struct core *core = job->core;

    for (size_t i = 0; i < ARRAY_SIZE(core->stale_retries); i++) {
        struct stale_retry *retry = &core->stale_retries[i];
        if (retry->thread == job->request->thread && retry->at != 0 &&
            retry->at + RETRY_TIME > job->began)
            return retry;
    }
    return NULL;
}

/* The kernel may look the last name up twice. Any other name after it is another path's. */
static bool is_on_path(const struct stale_retry *retry, const struct job *lookup)
{
    return !retry->is_past_file &&
           (!retry->has_file ||
            (retry->dir == lookup->node && strcmp(retry->name, lookup->request->name) == 0));
}

bool stale_lookup_is_retry(struct job *job)
{
    const struct stale_retry *retry = stale_retry_of(job);

    return retry && is_on_path(retry, job);
}

bool stale_is_second_try(struct job *job, const struct node *node)
{
    const struct stale_retry *retry = stale_retry_of(job);

    /* A link looks up a second path after its file's, and then checks the file's attributes. */
    bool is_for_link = job->request->kind == REQUEST_LINK || job->request->kind == REQUEST_GETATTR;
    if (!retry || retry->found != node || (retry->is_past_file && !is_for_link))
        return false;
    /* The ESTALE may have come from the kernel's permission check, or from a call that is over. */
    return retry->kind == job->request->kind || retry->at + KERNEL_LAG > job->began;
}

bool stale_may_use_dead_name(struct job *job)
{
    struct node *node = job->node;

    if (job->core->last_dead_name + KERNEL_LAG < job->began)
        node->flags &= ~NODE_HAS_DEAD_NAME;
    return (node->flags & NODE_HAS_DEAD_NAME) && !stale_is_second_try(job, node);
}

static void forget_name(struct core *core, struct stale_retry *retry)
{
    node_unref(core, retry->dir);
    free(retry->name);
    retry->dir = NULL;
    retry->name = NULL;
}

static void clear(struct core *core, struct stale_retry *retry)
{
    forget_name(core, retry);
    *retry = (struct stale_retry){0};
}

void stale_forget_all(struct core *core)
{
    for (size_t i = 0; i < ARRAY_SIZE(core->stale_retries); i++)
        clear(core, &core->stale_retries[i]);
}

static struct stale_retry *oldest(struct core *core)
{
    struct stale_retry *found = &core->stale_retries[0];

    for (size_t i = 1; i < ARRAY_SIZE(core->stale_retries); i++)
        if (core->stale_retries[i].at < found->at)
            found = &core->stale_retries[i];
    return found;
}

static void follow_lookup(struct core *core, struct stale_retry *retry, const struct job *lookup,
                          int error)
{
    const struct node *node = node_by_id(core, lookup->request->found.node);

    if (!is_on_path(retry, lookup)) {
        retry->is_past_file = true;
        return;
    }
    /* The call may end here, and the next may reach the stale node by another cached name. */
    if (error != 0) {
        retry->found = NULL;
        return;
    }
    forget_name(core, retry);
    retry->dir = node_ref(lookup->node);
    retry->name = xstrdup(lookup->request->name);
    retry->found = node;
    retry->has_attrs = false;
    /* A path goes on through a symbolic link, unless that is what is being linked. */
    retry->has_file = !node_is_dir(node) && (!S_ISLNK(node->attr.mode) || node == retry->linked);
    retry->at = core->last_retry_step = core_tick(core);
}

bool stale_forbids_caching(const struct core *core, const struct node *node, uint64_t now)
{
    if (!(node->flags & NODE_HAS_OTHER_NAMES) || core->last_retry_step + KERNEL_LAG <= now)
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(core->stale_retries); i++) {
        const struct stale_retry *retry = &core->stale_retries[i];
        if (retry->kind == REQUEST_GETATTR && retry->found == node && retry->at + KERNEL_LAG > now)
            return true;
    }
    return false;
}

/*
 * The ESTALE was for a stat, or for the permission check of a call that is still to come. Either
 * asks for the attributes once more, if the kernel may not keep them. So a further request for them
 * begins a new call, which may have come by another of the file's names.
 */
static void watch_for_next_call(struct core *core, struct stale_retry *retry,
                                const struct node *node)
{
    if (retry->kind != REQUEST_GETATTR || node != retry->found ||
        !(node->flags & NODE_HAS_OTHER_NAMES))
        return;
    if (retry->has_attrs)
        clear(core, retry);
    else
        retry->has_attrs = true;
}

void stale_track(struct job *job, int error)
{
    struct core *core = job->core;
    struct stale_retry *retry = stale_retry_of(job);
    enum request_kind kind = job->request->kind;

    if (error == -ESTALE) {
        retry = retry ? retry : oldest(core);
        clear(core, retry);
        retry->thread = job->request->thread;
        retry->at = core->last_retry_step = core_tick(core);
        retry->kind = kind;
        retry->linked = kind == REQUEST_LINK ? job->other : NULL;
        retry->found = retry->linked ? retry->linked : job->node;
    } else if (retry && kind == REQUEST_LOOKUP) {
        follow_lookup(core, retry, job, error);
    } else if (retry && kind == REQUEST_GETATTR) {
        watch_for_next_call(core, retry, job->node);
    } else if (retry && kind != REQUEST_GETXATTR && kind != REQUEST_READLINK) {
        clear(core, retry);
    }

    const struct node *described = job->request->found.node ? job->subject : job->node;
    if (job->request->found.attr_lifetime > 0 &&
        stale_forbids_caching(core, described, core_tick(core)))
        job->request->found.attr_lifetime = 0;
}

/*
 * Owns the grants: the backend's last word on what one set of credentials may do with one node.
 * There is one for each such pair at most, and it is not freed while a call for it is in flight.
 */
#include "grant.h"

#include "cache/budget.h"

#define GRANTS_PER_NODE 64

struct core_grant *grant_find(const struct core_node *node,
                              const struct backend_credentials *credentials)
{
    struct core_grant *grant = node_grants(node) ? node_grants(node)->first : NULL;

    while (grant && !credentials_equal(grant->credentials, credentials))
        grant = grant->next;
    return grant;
}

static void free_grant(struct core *core, struct core_grant **place)
{
    struct core_grant *grant = *place;

    *place = grant->next;
    credentials_unref(grant->credentials);
    cache_refund(core, grant->bytes);
    free(grant);
}

void grants_free(struct core *core, struct core_grants *grants)
{
    while (grants->first)
        free_grant(core, &grants->first);
}

/* A home directory's parent has a grant for each active user, so only idle ones make room. */
static void drop_idle_grants(struct core *core, struct core_grants *grants)
{
    uint64_t now = core_tick(core), idle = max_u64(core->config.acdirmax, 10 * SECOND);
    unsigned count = 0;

    for (struct core_grant **place = &grants->first; *place;) {
        if (++count > GRANTS_PER_NODE && !(*place)->calls_in_flight && (*place)->asked + idle < now)
            free_grant(core, place);
        else
            place = &(*place)->next;
    }
}

struct core_grant *grant_new(struct core *core, struct core_node *node,
                             struct backend_credentials *credentials)
{
    struct core_grants *grants = node_is_dir(node) ? &node->dir->grants : &node_use(node)->grants;
    struct core_grant *grant = xzalloc(sizeof(*grant));

    drop_idle_grants(core, grants);
    grant->credentials = credentials_ref(credentials);
    grant->next = grants->first;
    grants->first = grant;
    /* Most files would have no `use` without it. */
    grant->bytes = sizeof(*grant) + (node_is_dir(node) ? 0 : sizeof(*node->use));
    cache_charge(core, grant->bytes);
    return grant;
}

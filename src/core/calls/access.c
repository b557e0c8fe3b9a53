/*
 * Sends the ACCESS calls that fill in grants. Those who ask at once share one call, and an older
 * reply never replaces a newer one.
 */
#include "access.h"

#include "cache/waiters.h"

static void record(struct core_grant *grant, const struct core_call *call)
{
    if (call->sent < grant->answered)
        return;
    grant->answered = call->sent;
    grant->error = call->op.error == -EACCES ? 0 : call->op.error;
    grant->rights = call->op.error ? 0 : call->op.rights;
}

static void answered(struct core_call *call)
{
    struct core_grant *grant = call->context;

    grant->calls_in_flight--;
    waiters_wake(call->core, node_waiters(call->target));
    record(grant, call);
}

static struct core_grant *add_grant(struct core *core, struct core_node *node,
                                    struct backend_credentials *credentials)
{
    if (node_is_dir(node))
        dir_of(core, node);
    return grant_new(core, node, credentials);
}

void access_learn(const struct core_call *call)
{
    struct core_grant *grant = grant_find(call->target, call->op.credentials);

    if (!grant)
        grant = add_grant(call->core, call->target, call->op.credentials);
    grant->asked = max_u64(grant->asked, call->sent);
    record(grant, call);
}

void access_ask(struct core *core, struct core_node *node, struct backend_credentials *credentials,
                uint64_t since, const char *why)
{
    struct core_grant *grant = grant_find(node, credentials);

    if (!grant) {
        grant = add_grant(core, node, credentials);
    } else if (grant->asked >= since && (grant->calls_in_flight > 0 || !grant->error)) {
        return;
    }
    struct core_call *call = call_new(core, OP_ACCESS, node, NULL, credentials);
    call->done = answered;
    call->context = grant;
    grant->calls_in_flight++;
    call_send(call, why);
    grant->asked = call->sent;
}

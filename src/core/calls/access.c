/*
 * Sends the ACCESS calls that fill in grants. Those who ask at once share one call, and an older
 * reply never replaces a newer one.
 */
#include "access.h"

#include "cache/waiters.h"
#include "calls/call.h"

static void answered(struct core_call *call)
{
    struct core_grant *grant = call->context;

    grant->calls_in_flight--;
    waiters_wake(call->core, node_waiters(call->target));
    if (call->sent < grant->answered)
        return;
    grant->answered = call->sent;
    grant->error = call->op.error == -EACCES ? 0 : call->op.error;
    grant->rights = call->op.error ? 0 : call->op.rights;
}

void access_ask(struct core *core, struct core_node *node, struct backend_credentials *credentials,
                uint64_t since, const char *why)
{
    struct core_grant *grant = grant_find(node, credentials);

    if (!grant) {
        grant = grant_new(core,
                          node_is_dir(node) ? &dir_of(core, node)->grants : &node_use(node)->grants,
                          credentials);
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

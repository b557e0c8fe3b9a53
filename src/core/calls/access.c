/*
 * Sends the ACCESS calls that fill in grants. Those who ask at once share one call, and an older
 * reply never replaces a newer one.
 */
#include "access.h"

#include "calls/call.h"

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
    struct grant *grant = grant_find(dir, credentials);

    if (!grant) {
        grant = grant_new(core, dir, credentials);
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

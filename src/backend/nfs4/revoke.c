/*
 * Finds out which opens and locks a 4.1 server has revoked, by testing every stateid, and gives up
 * those alone. The client is not ready meanwhile, so nothing is written under a lock that is gone.
 */
#include "state.h"

#include <errno.h>

static bool build_test(struct nfs4_request *request, struct nfs4_compound *compound)
{
    struct rpc_writer *test = compound_add(compound, V4_TEST_STATEID);

    xdr_put_u32(test, 1);
    put_stateid(test, &request->stateid);
    return true;
}

static void read_test(struct nfs4_request *request, struct nfs4_reply *reply)
{
    const struct nfs4_result *result = reply_next(reply, V4_TEST_STATEID);
    struct nfs4_open_state *state = request->state;
    struct nfs4 *nfs = request->nfs;

    if (!result || !status_says_revoked(result->stateid_status)) {
        request_end(request, result ? 0 : reply_error(reply));
        return;
    }
    nfs->revocation.found = true;
    if (stateid_names(&request->stateid, &state->stateid))
        state_abandon(nfs, state);
    list_for_each (holder, &state->holders, struct nfs4_lock_holder, link)
        if (holder->known && stateid_names(&request->stateid, &holder->stateid))
            holder_lose(nfs, holder);
    close_free_stateid(request);
}

static void end_one(struct nfs4 *nfs)
{
    if (--nfs->revocation.testing > 0)
        return;
    /*
     * If it was nothing that we know of, the server will go on announcing it. Starting over ends
     * that, but would cost the locks.
     */
    if (nfs->revocation.failed || (!nfs->revocation.found && !nfs->revocation.has_locks))
        client_start_over(nfs);
    else if (!nfs->revocation.found)
        nfs->revocation.old_news_until = loop_now(nfs->loop) + nfs->client.lease / 3;
    client_state_tested(nfs);
}

static void test_ended(struct nfs4_request *request, int error)
{
    /* After -EAGAIN the client recovers, and the server then says again what it has said. */
    request->nfs->revocation.failed |= error && error != -EAGAIN;
    end_one(request->nfs);
}

static void test(struct nfs4 *nfs, struct nfs4_open_state *state,
                 const struct nfs4_stateid *stateid)
{
    static const struct nfs4_step step = {.build = build_test, .reply = read_test};
    struct nfs4_request *request = state_request_new(nfs, state);

    nfs->revocation.testing++;
    request->recovery = true;
    request->ended = test_ended;
    request->stateid = *stateid;
    request->stateid.seqid = 0; /* whichever is current */
    request_run(request, &step);
}

void revocation_test(struct nfs4 *nfs)
{
    nfs->revocation = (struct nfs4_revocation){.testing = 1};
    table_for_each (link, &nfs->states) {
        struct nfs4_open_state *state = container_of(link, struct nfs4_open_state, by_handle);

        if (state->access && !state->closing)
            test(nfs, state, &state->stateid);
        list_for_each (holder, &state->holders, struct nfs4_lock_holder, link) {
            nfs->revocation.has_locks = true;
            if (holder->known)
                test(nfs, state, &holder->stateid);
        }
    }
    end_one(nfs);
}

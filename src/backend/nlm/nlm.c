/* Puts the parts together and takes them apart. */
#include "nlm/internal.h"

#include <errno.h>
#include <stdlib.h>

struct nlm *nlm_new(struct loop *loop, const struct nfs_config *config, struct rpc_client *nfs)
{
    struct nlm *nlm = xzalloc(sizeof(*nlm));

    nlm->loop = loop;
    nlm->config = config;
    nlm->client = rpc_client_new_beside(nfs, NLM_PROGRAM, NLM_V4, 0);
    nlm->owners.claim = -1;
    nlm->deliver.run = nlm_deliver;
    list_init(&nlm->holders);
    list_init(&nlm->requests);
    list_init(&nlm->answered);
    nlm_recovery_init(nlm, nfs);
    return nlm;
}

bool nlm_is_idle(const struct nlm *nlm)
{
    return list_is_empty(&nlm->requests) && list_is_empty(&nlm->answered);
}

int nlm_admit(struct nlm *nlm, const struct nlm_file *file, struct nlm_waiter *waiter)
{
    if (file->lost)
        return -EIO;
    list_for_each (holder, &file->target->holders, struct nlm_holder, link) {
        if (holder->ranges.count == 0)
            continue;
        if (!nlm_wait_until_sure(nlm, waiter))
            break;
        nlm_waiter_limit(nlm, waiter);
        return -EINPROGRESS;
    }
    return 0;
}

void nlm_free(struct nlm *nlm)
{
    nlm->closing = true;
    rpc_client_free(nlm->client);
    nlm_requests_abandon(nlm);
    nlm_recovery_stop(nlm);
    nlm_deliver(&nlm->deliver);
    list_remove(&nlm->deliver.link);
    nlm_targets_free(nlm);
    journal_free(nlm->journal);
    nlm_owners_free(&nlm->owners);
    free(nlm);
}

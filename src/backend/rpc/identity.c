/* Who a call is from. AUTH_SYS has room for 16 groups, so those that decide the call go first. */
#include "rpc/internal.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

struct backend_credentials *credentials_of_process(void)
{
    int count = getgroups(0, NULL);
    AUTO_FREE gid_t *groups = xreallocarray(NULL, count > 0 ? count : 1, sizeof(gid_t));

    count = count > 0 ? getgroups(count, groups) : 0;
    return credentials_new(geteuid(), getegid(), groups, count > 0 ? count : 0);
}

const char *rpc_machine_name(void)
{
    static char name[HOST_NAME_MAX + 1];

    if (!name[0])
        gethostname(name, sizeof(name) - 1);
    return name;
}

static void add_group(struct rpc_identity *identity, gid_t gid)
{
    if (gid == identity->gid)
        return;
    for (unsigned i = 0; i < identity->group_count; i++)
        if (identity->groups[i] == gid)
            return;
    identity->groups[identity->group_count++] = gid;
}

void identity_for_call(struct rpc_identity *identity, const struct backend_credentials *credentials,
                       const struct rpc_call *call)
{
    *identity = (struct rpc_identity){.uid = credentials->uid, .gid = credentials->gid};
    if (credentials->group_count > RPC_GROUPS_MAX)
        for (unsigned i = 0; i < call->relevant_gid_count; i++)
            if (credentials_in_group(credentials, call->relevant_gids[i]))
                add_group(identity, call->relevant_gids[i]);
    for (unsigned i = 0; i < credentials->group_count && identity->group_count < RPC_GROUPS_MAX;
         i++)
        add_group(identity, credentials->groups[i]);
}

void identity_put(struct rpc_writer *writer, const struct rpc_identity *identity)
{
    xdr_put_u32(writer, identity->uid);
    xdr_put_u32(writer, identity->gid);
    xdr_put_u32(writer, identity->group_count);
    for (unsigned i = 0; i < identity->group_count; i++)
        xdr_put_u32(writer, identity->groups[i]);
}

void rpc_call_prepare(struct rpc_call *call, const struct backend_op *op)
{
    call->credentials = op->credentials;
    call->may_be_own = op_lets_go(op);
    call->relevant_gid_count = 0;
    call->relevant_gids[call->relevant_gid_count++] = op->target.gid;
    if (op->kind == OP_LINK || op->kind == OP_RENAME || op->kind == OP_COPY)
        call->relevant_gids[call->relevant_gid_count++] = op->other.gid;
    if (op->kind == OP_SETATTR && (op->set & SET_GID))
        call->relevant_gids[call->relevant_gid_count++] = op->new_attr.gid;

    if (op->kind == OP_READ || op->kind == OP_WRITE || op->kind == OP_FSYNC ||
        op->kind == OP_ALLOCATE || op->kind == OP_COPY)
        call->lane = LANE_DATA;
    else if (op->kind == OP_LIST)
        call->lane = op->background ? LANE_PREFETCH : LANE_LISTING;
    else
        call->lane = op->background ? LANE_BACKGROUND : LANE_METADATA;
}

/* The calls on the wire. None blocks, because the server would have to call back to grant it. */
#include "nlm/internal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

void nlm_send(struct rpc_call *call, const struct nlm_question *question)
{
    const struct backend_file_lock *range = &question->lock;
    struct rpc_writer *writer = rpc_begin(call, question->procedure);
    bool exclusive = range->type == F_WRLCK;
    char owner[sizeof("briskfs 00000000")];
    /* The cookie is only for matching a callback to its call, but not every server takes none. */
    nlm_cookie cookie = {{sizeof(question->svid), (char *)&question->svid}};
    nlm4_lock lock = {
        .caller_name = (char *)(question->caller ? question->caller : rpc_machine_name()),
        .fh = {{question->handle->length, (char *)question->handle->bytes}},
        .oh = owner,
        .svid = question->svid,
        .l_offset = range->first,
        .l_len = range->last >= INT64_MAX ? 0 : range->last - range->first + 1,
    };
    /* No state number: a server that sees this machine's change may free all of its locks. */
    NLM4_LOCKargs locking = {cookie, .exclusive = exclusive, lock, question->reclaim, .state = 0};
    NLM4_TESTargs testing = {cookie, exclusive, lock};
    NLM4_UNLOCKargs unlocking = {cookie, lock};

    snprintf(owner, sizeof(owner), "briskfs %08" PRIx32, question->svid);
    if (question->procedure == NLM4_LOCK)
        xdr_put_as(writer, NLM4_LOCKargs, &locking);
    else if (question->procedure == NLM4_TEST)
        xdr_put_as(writer, NLM4_TESTargs, &testing);
    else
        xdr_put_as(writer, NLM4_UNLOCKargs, &unlocking);
    rpc_send(call);
}

struct nlm_answer nlm_read(uint32_t procedure, int error, struct rpc_reader *results)
{
    struct nlm_answer answer = {.status = NLM_UNKNOWN};

    if (error)
        return answer;
    xdr_get_bytes(results); /* the cookie */
    answer.status = xdr_get_u32(results);
    if (procedure == NLM4_TEST && answer.status == NLM4_DENIED) {
        bool exclusive = xdr_get_bool(results);

        /* Servers put what they like in the holder's svid and name. */
        xdr_get_u32(results);
        xdr_get_bytes(results);
        uint64_t offset = xdr_get_u64(results);
        answer.conflict = nfs_lock_in_the_way(exclusive, offset, xdr_get_u64(results));
    }
    if (results->broken)
        answer.status = NLM_UNKNOWN;
    return answer;
}

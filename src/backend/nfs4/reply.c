#include "reply.h"

#include "rpc/common.h"

#include <errno.h>

static void skip_words(struct rpc_reader *reader, uint64_t count)
{
    xdr_take(reader, 4 * count);
}

static struct nfs4_stateid get_stateid(struct rpc_reader *reader)
{
    struct nfs4_stateid stateid = {.seqid = xdr_get_u32(reader)};

    xdr_get_fixed(reader, stateid.other, sizeof(stateid.other));
    return stateid;
}

static uint64_t get_verifier(struct rpc_reader *reader)
{
    uint64_t verifier;

    xdr_get_fixed(reader, &verifier, sizeof(verifier));
    return verifier;
}

static struct nfs4_change get_change(struct rpc_reader *reader)
{
    struct nfs4_change change;

    change.is_atomic = xdr_get_u32(reader) != 0;
    change.before = xdr_get_u64(reader);
    change.after = xdr_get_u64(reader);
    return change;
}

static void get_opened(struct rpc_reader *reader, struct nfs4_opened *opened)
{
    opened->stateid = get_stateid(reader);
    opened->change = get_change(reader);
    opened->needs_confirming = xdr_get_u32(reader) & OPEN4_RESULT_CONFIRM;
    get_bitmap(reader);

    uint32_t kind = xdr_get_u32(reader);
    opened->is_delegated = kind == OPEN_DELEGATE_READ || kind == OPEN_DELEGATE_WRITE;
    if (opened->is_delegated) {
        opened->delegation = get_stateid(reader);
        /* Whether it is recalled, a writer's limit on space, and an entry of an ACL. */
        skip_words(reader, kind == OPEN_DELEGATE_WRITE ? 7 : 4);
        xdr_get_bytes(reader);
    } else if (kind == OPEN_DELEGATE_NONE_EXT) {
        uint32_t why = xdr_get_u32(reader);

        skip_words(reader, why == WND4_CONTENTION || why == WND4_RESOURCE);
    } else {
        reader->broken |= kind != OPEN_DELEGATE_NONE;
    }
}

bool reply_next_entry(struct rpc_reader *entries, struct nfs4_entry *entry)
{
    if (!xdr_get_bool(entries))
        return false;
    entry->cookie = xdr_get_u64(entries);
    entry->name = xdr_get_bytes(entries);
    entry->attributes = get_fattr(entries);
    return !entries->broken;
}

static void get_page(struct rpc_reader *reader, struct nfs4_result *result)
{
    struct nfs4_entry entry;

    result->page.verifier = get_verifier(reader);
    result->page.entries = *reader;
    while (reply_next_entry(reader, &entry))
        continue;
    result->page.end = xdr_get_bool(reader);
}

static void get_xattr_names(struct rpc_reader *reader, struct nfs4_result *result)
{
    result->xattrs.cookie = xdr_get_u64(reader);
    result->xattrs.count = xdr_get_u32(reader);
    result->xattrs.names = *reader;
    for (uint32_t i = 0; i < result->xattrs.count && !reader->broken; i++)
        xdr_get_bytes(reader);
    result->xattrs.end = xdr_get_bool(reader);
}

static void get_written(struct rpc_reader *reader, struct nfs4_result *result)
{
    bool is_copy = result->opcode == V4_COPY;

    /* A copy that has not finished comes with a stateid to ask about it. */
    result->written.goes_on = is_copy && xdr_get_bool(reader);
    if (result->written.goes_on)
        get_stateid(reader);
    result->written.count = is_copy ? xdr_get_u64(reader) : xdr_get_u32(reader);
    result->written.is_stable = xdr_get_u32(reader) == FILE_SYNC4;
    result->written.verifier = get_verifier(reader);
    skip_words(reader, is_copy ? 2 : 0);
}

static struct nfs4_channel get_channel(struct rpc_reader *reader)
{
    struct nfs4_channel channel;

    skip_words(reader, 1); /* padding */
    channel.max_request = xdr_get_u32(reader);
    channel.max_response = xdr_get_u32(reader);
    skip_words(reader, 1); /* the largest reply that it keeps */
    channel.max_operations = xdr_get_u32(reader);
    channel.slots = xdr_get_u32(reader);
    skip_words(reader, xdr_get_u32(reader)); /* for RDMA */
    return channel;
}

/* In a call of ours, EXCHANGE_ID stands alone. So the server's names, which end it, stay unread. */
static void get_client(struct rpc_reader *reader, struct nfs4_result *result)
{
    result->client.id = xdr_get_u64(reader);
    if (result->opcode == V4_SETCLIENTID) {
        result->client.verifier = get_verifier(reader);
    } else {
        result->client.sequence = xdr_get_u32(reader);
        result->client.flags = xdr_get_u32(reader);
    }
}

static void get_result(struct rpc_reader *reader, struct nfs4_result *result)
{
    switch (result->opcode) {
    case V4_ACCESS:
        skip_words(reader, 1); /* the rights that it could check */
        result->granted = xdr_get_u32(reader);
        break;
    case V4_CLOSE:
    case V4_LOCK:
    case V4_LOCKU:
    case V4_OPEN_CONFIRM:
        result->stateid = get_stateid(reader);
        break;
    case V4_COMMIT:
        result->written.verifier = get_verifier(reader);
        break;
    case V4_WRITE:
    case V4_COPY:
        get_written(reader, result);
        break;
    case V4_CREATE:
        result->change = get_change(reader);
        get_bitmap(reader);
        break;
    case V4_LINK:
    case V4_REMOVE:
    case V4_SETXATTR:
    case V4_REMOVEXATTR:
        result->change = get_change(reader);
        break;
    case V4_RENAME:
        result->renamed.source = get_change(reader);
        result->renamed.target = get_change(reader);
        break;
    case V4_GETATTR:
        result->attributes = get_fattr(reader);
        break;
    case V4_SETATTR:
        get_bitmap(reader);
        break;
    case V4_GETFH:
    case V4_READLINK:
    case V4_GETXATTR:
        result->bytes = xdr_get_bytes(reader);
        break;
    case V4_OPEN:
        get_opened(reader, &result->opened);
        break;
    case V4_READ:
        result->read.end = xdr_get_bool(reader);
        result->read.data = xdr_get_bytes(reader);
        break;
    case V4_READDIR:
        get_page(reader, result);
        break;
    case V4_LISTXATTRS:
        get_xattr_names(reader, result);
        break;
    case V4_SECINFO:
        result->offer = offer_from_secinfo(reader);
        break;
    case V4_SEEK:
        result->sought.end = xdr_get_bool(reader);
        result->sought.offset = xdr_get_u64(reader);
        break;
    case V4_SETCLIENTID:
    case V4_EXCHANGE_ID:
        get_client(reader, result);
        break;
    case V4_CREATE_SESSION:
        xdr_get_fixed(reader, result->session.id, sizeof(result->session.id));
        skip_words(reader, 2); /* its sequence number and flags */
        result->session.channel = get_channel(reader);
        get_channel(reader); /* for callbacks */
        break;
    case V4_SEQUENCE:
        xdr_take(reader, NFS4_SESSION_ID_SIZE);
        skip_words(reader, 2); /* the call's sequence number and slot */
        result->sequence.highest_slot = xdr_get_u32(reader);
        result->sequence.target_highest_slot = xdr_get_u32(reader);
        result->sequence.flags = xdr_get_u32(reader);
        break;
    case V4_TEST_STATEID:
        reader->broken |= xdr_get_u32(reader) != 1;
        result->stateid_status = xdr_get_u32(reader);
        break;
    case V4_ALLOCATE:
    case V4_CLONE:
    case V4_DEALLOCATE:
    case V4_DELEGRETURN:
    case V4_DESTROY_CLIENTID:
    case V4_DESTROY_SESSION:
    case V4_FREE_STATEID:
    case V4_LOCKT:
    case V4_LOOKUP:
    case V4_NVERIFY:
    case V4_PUTFH:
    case V4_PUTROOTFH:
    case V4_RECLAIM_COMPLETE:
    case V4_RELEASE_LOCKOWNER:
    case V4_RENEW:
    case V4_SAVEFH:
    case V4_SETCLIENTID_CONFIRM:
    case V4_VERIFY:
        break;
    default:
        reader->broken = true;
    }
}

static struct backend_file_lock get_conflict(struct rpc_reader *reader)
{
    uint64_t offset = xdr_get_u64(reader);
    uint64_t length = xdr_get_u64(reader);
    uint32_t type = xdr_get_u32(reader);

    return nfs_lock_in_the_way(type != READ_LT && type != READW_LT, offset, length);
}

bool reply_decode(struct nfs4_reply *reply, struct rpc_reader *reader)
{
    reply->status = xdr_get_u32(reader);
    reply->failed = V4_NONE;
    reply->count = reply->next = 0;
    xdr_get_bytes(reader); /* the tag */

    uint32_t count = xdr_get_u32(reader);
    if (count > COMPOUND_OPS_MAX)
        return false;
    while (reply->count < count && !reader->broken) {
        struct nfs4_result *result = &reply->results[reply->count];

        result->opcode = xdr_get_u32(reader);
        uint32_t status = xdr_get_u32(reader);
        if (status != NFS4_OK) {
            reply->failed = result->opcode;
            if (status == NFS4ERR_DENIED && result->opcode == V4_LOCKT)
                reply->conflict = get_conflict(reader);
            return !reader->broken && reply->count + 1 == count && status == reply->status;
        }
        get_result(reader, result);
        reply->count++;
    }
    return !reader->broken;
}

const struct nfs4_result *reply_next(struct nfs4_reply *reply, enum nfs4_opcode opcode)
{
    for (unsigned i = reply->next; i < reply->count; i++) {
        if (reply->results[i].opcode == opcode) {
            reply->next = i + 1;
            return &reply->results[i];
        }
    }
    return NULL;
}

bool reply_succeeded_in(const struct nfs4_reply *reply, enum nfs4_opcode opcode)
{
    for (unsigned i = 0; i < reply->count; i++)
        if (reply->results[i].opcode == opcode)
            return true;
    return false;
}

bool reply_handle(struct nfs4_reply *reply, struct backend_handle *handle)
{
    const struct nfs4_result *result = reply_next(reply, V4_GETFH);

    return result && nfs_handle_set(handle, result->bytes.data, result->bytes.length);
}

bool reply_attributes(struct nfs4_reply *reply, struct nfs4_attributes *decoded)
{
    const struct nfs4_result *result = reply_next(reply, V4_GETATTR);

    return result && attributes_decode(&result->attributes, decoded);
}

bool reply_is_unsupported(const struct nfs4_reply *reply)
{
    return reply->status == NFS4ERR_NOTSUPP || reply->status == NFS4ERR_OP_ILLEGAL;
}

int reply_error(const struct nfs4_reply *reply)
{
    return reply->status == NFS4_OK ? -EIO : nfs_status_to_error(reply->status);
}

/* Such a counter stands still through a tick of the clock, so a change can hide behind another. */
static bool counter_is_ctime(const struct backend_attr *attr)
{
    uint64_t seconds = attr->ctime.seconds, nanoseconds = attr->ctime.nanoseconds;

    return attr->change == (seconds << 32) + nanoseconds ||
           attr->change == seconds * SECOND + nanoseconds;
}

struct backend_stamp stamp_before(const struct nfs4_change *change,
                                  const struct backend_attr *after)
{
    /* A counter of 0 stands for none. */
    if (!after->mode || change->before == 0 || change->after == 0 || change->after != after->change)
        return (struct backend_stamp){0};
    return (struct backend_stamp){.known = true,
                                  .is_atomic = change->is_atomic && !counter_is_ctime(after),
                                  .change = change->before};
}

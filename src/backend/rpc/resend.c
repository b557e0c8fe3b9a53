#include "rpc/resend.h"

#include "briskfs/log.h"
#include "rpc/common.h"

#include <inttypes.h>
#include <sys/stat.h>

struct backend_expectation resend_expect(const struct backend_handle *handle,
                                         const struct backend_attr *attr)
{
    return (struct backend_expectation){
        .handle = handle ? handle->bytes : NULL,
        .handle_length = handle ? handle->length : 0,
        .size = attr->size,
        .mtime = attr->mtime,
    };
}

static bool is_unwritten(const struct backend_expectation *before, const struct backend_attr *now)
{
    return before->size == now->size && file_time_compare(before->mtime, now->mtime) == 0 &&
           (before->change == 0 || now->change == 0 || before->change == now->change);
}

bool resend_may_change_name(enum backend_op_kind kind, const struct backend_expectation *expected,
                            const struct backend_handle *handle, const struct backend_attr *attr)
{
    if (!nfs_handle_is(handle, expected->handle, expected->handle_length))
        return false;
    /* Moving a file that has been written to loses nothing, and only an empty directory goes. */
    return kind == OP_RENAME || S_ISDIR(attr->mode) || is_unwritten(expected, attr);
}

enum rpc_truncation resend_judge_truncation(const struct backend_expectation *before,
                                            const struct backend_attr *now, uint64_t size)
{
    if (is_unwritten(before, now))
        return TRUNCATION_IS_DUE;
    if (now->size == size)
        return TRUNCATION_IS_DONE;
    log_warning("cannot tell whether inode %" PRIu64 " was truncated: the reply was lost and "
                "the file has been written since, so it is left as it is",
                now->inode);
    return TRUNCATION_IN_DOUBT;
}

void resend_drop_doubtful_stamps(struct backend_op *op)
{
    if (op->error || op->resent)
        op->dir_before = op->other_dir_before = (struct backend_stamp){0};
}

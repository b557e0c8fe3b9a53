/*
 * What a client may do after a copy of a call has gone unanswered, on either protocol. When a copy
 * is sent at all is for channel.c to say. The versions differ only in how they look at the file.
 */
#pragma once

#include "briskfs/backend.h"

/* What a lookup has found, as an expectation. It points into `handle`. */
struct backend_expectation resend_expect(const struct backend_handle *handle,
                                         const struct backend_attr *attr);
/* Whether the file found under the name of a removal or a rename is still the one to act on. */
bool resend_may_change_name(enum backend_op_kind kind, const struct backend_expectation *expected,
                            const struct backend_handle *handle, const struct backend_attr *attr);

enum rpc_truncation {
    TRUNCATION_IS_DUE, /* the file is as it was */
    TRUNCATION_IS_DONE,
    TRUNCATION_IN_DOUBT, /* this is logged, and the operation fails with -EIO */
};

/* A second truncation would destroy what somebody has written since the first. */
enum rpc_truncation resend_judge_truncation(const struct backend_expectation *before,
                                            const struct backend_attr *now, uint64_t size);

/* For an operation that is over. After a re-send, the reply may not be that of the copy that ran.
 */
void resend_drop_doubtful_stamps(struct backend_op *op);

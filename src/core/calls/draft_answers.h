/* The calls that drafts answer. Each of these is only for a call with its tree's credentials. */
#pragma once

#include "calls/call.h"
#include "calls/draft.h"

/* In place of 0 or an error: only the backend can answer. */
#define NOT_FROM_MEMORY 1

/* For a call that changes nothing. Fills in its results, and gives its error. */
int draft_read(struct core_draft *draft, struct backend_op *op);
/* Fills in the results that say which file an operation has found or made. */
void draft_describe(const struct core_draft *draft, struct backend_op *op);

enum core_draft_plan {
    PLAN_NONE,    /* it is not one that may be early */
    PLAN_FREE,    /* it adds nothing to what must be sent */
    PLAN_CREATION /* it does, and so needs room and its tree's turn */
};

/* Whether a change to the call's target, which has a draft, may be answered from memory. */
enum core_draft_plan draft_plan(const struct core_call *call);
/* Makes a change that has a plan, fills in its results, and gives its error. */
int draft_change(struct core_call *call);

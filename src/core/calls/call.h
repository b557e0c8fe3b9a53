/* A call is one backend operation, with the references that it needs while it is in flight. */
#pragma once

#include "cache/dir.h"

struct core_call {
    struct backend_op op;
    struct core *core;
    struct core_node *target, *other, *expected;
    struct core_open_file *file, *source_file;
    uint64_t sent;
    const char *asked_by; /* the kind of request that waits for it, if any */
    /*
     * An RMDIR that was sent right behind the early removals in this directory, which its maker
     * keeps alive. It completes after them, whichever is answered first.
     */
    const struct core_dir *follows;
    bool has_stray_file; /* the backend has opened one, in a reply that is refused */

    /* These matter only with create=eager; see gate.c. */
    bool is_delivery;    /* it serves the drafts, past the gate and unseen by the cache */
    bool is_from_memory; /* the gate has answered it */
    bool tidies_up;      /* it finishes or undoes a change that was let through */
    bool expects_draft;  /* `expected` had a draft when the call was made */
    bool doubts_target;  /* of a rename: only a draft has said what has the new name */
    int refusal;         /* the error that keeps it from the backend, if that is settled */
    uint64_t held_at;    /* when the gate found that it must go to the backend, or 0 */

    /* Runs first, once the attributes in the reply have been taken in. */
    void (*done)(struct core_call *call);
    void *context;
    size_t index; /* more context */
    /* Runs last, and takes the call over. Without it, the call is freed. */
    void (*hand_back)(struct core_call *call);
    struct core_job *job; /* for those two */

    struct list all_link, wait_link;
    struct core_name_read read;
    char *name, *other_name, *target_path, *other_path;
};

static inline bool op_changes_dir(enum backend_op_kind kind)
{
    return kind >= OP_CREATE && kind <= OP_RENAME;
}

static inline bool op_changes_target(enum backend_op_kind kind)
{
    return kind == OP_SETATTR || kind == OP_WRITE || kind == OP_SETXATTR ||
           kind == OP_REMOVEXATTR || kind == OP_ALLOCATE || kind == OP_COPY;
}

struct core_call *call_new(struct core *core, enum backend_op_kind kind, struct core_node *target,
                           const char *name, struct backend_credentials *credentials);
void call_set_other(struct core_call *call, struct core_node *other, const char *name);
/* Tells the backend where the target was last seen, since NFSv4.0 can only open by name. */
void call_locate_target(struct core_call *call);
void call_set_file(struct core_call *call, struct core_open_file *file);
void call_set_source_file(struct core_call *call, struct core_open_file *file);
/* Says which file a removal or a rename is meant for. */
void call_expect(struct core_call *call, struct core_node *node);
/* `why` is for the debug log. */
void call_send(struct core_call *call, const char *why);
/* For the gate, which either lets a call go on to the backend or fills in its results. */
void call_forward(struct core_call *call);
void call_answer(struct core_call *call, int error);
void call_free(struct core_call *call);
/* A directory's last early removal has ended. */
void call_complete_followers(struct core *core);
/* Whether an RMDIR may have been refused only because it overtook a removal that it followed. */
static inline bool call_came_too_soon(const struct core_call *call)
{
    return call->follows && call->op.error == -ENOTEMPTY;
}
/* Completes a call that the backend never will. False when there is none left. */
bool call_fail_one(struct core *core, int error);

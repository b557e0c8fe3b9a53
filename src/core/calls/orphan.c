/*
 * Owns the removal of orphans, and each directory's counts of them. An orphan is a stand-in that
 * nobody uses: a dead daemon of this host left it, or this one could not remove it. It is never
 * listed, and is removed when a listing comes across it. The stand-ins of other hosts and of
 * running daemons are never touched.
 */
#include "cache/special_names.h"
#include "cache/waiters.h"
#include "calls/reply.h"
#include "calls/stand_in.h"

#include <stdio.h>

struct orphan {
    struct core_node *dir, *holder;
    struct backend_credentials *credentials;
    unsigned calls_in_flight, removed;
    bool is_last_page;
    struct core_stand_in place; /* only its `dir` and `name`, which give a holder its path */
};

static void send_for(struct core *core, struct orphan *orphan, enum backend_op_kind kind,
                     struct core_node *dir, const char *name, void (*done)(struct core_call *call))
{
    struct core_call *call = call_new(core, kind, dir, name, orphan->credentials);

    call->done = done;
    call->context = orphan;
    orphan->calls_in_flight++;
    call_send(call, "to remove a stand-in that nobody uses");
}

static void finished(struct core_call *call)
{
    struct core *core = call->core;
    struct orphan *orphan = call->context;
    struct core_dir *dir = orphan->dir->dir;

    dir->orphans_being_reaped--;
    if (call->op.error == 0 || call->op.error == -ENOENT)
        dir->orphans_reaped++;
    else
        dir->orphans_stuck++;
    waiters_wake(core, &dir->waiters);
    if (orphan->holder && orphan->holder->dir->stand_in == &orphan->place)
        orphan->holder->dir->stand_in = NULL;
    node_unref(core, orphan->holder);
    node_unref(core, orphan->dir);
    credentials_unref(orphan->credentials);
    free(orphan);
}

static void holder_listed(struct core_call *call);

static void member_removed(struct core_call *call)
{
    struct orphan *orphan = call->context;

    orphan->removed += call->op.kind == OP_UNLINK && call->op.error == 0;
    if (--orphan->calls_in_flight > 0)
        return;
    if (orphan->removed > 0 && !orphan->is_last_page)
        send_for(call->core, orphan, OP_LIST, orphan->holder, NULL, holder_listed);
    else
        send_for(call->core, orphan, OP_RMDIR, orphan->dir, orphan->place.name, finished);
}

static void holder_listed(struct core_call *call)
{
    struct orphan *orphan = call->context;
    const struct backend_page *page = &call->op.page;

    orphan->removed = 0;
    orphan->is_last_page = page->end;
    for (size_t i = 0; call->op.error == 0 && i < page->count; i++) {
        const char *name = page->entries[i].name;

        if (name_is_hidden(call->core, name) && !stand_in_is_in_use(call->core, name))
            send_for(call->core, orphan, OP_UNLINK, orphan->holder, name, member_removed);
    }
    member_removed(call);
}

static void adopt_holder(struct core_call *call, struct orphan *orphan)
{
    orphan->holder = call_result_node(call);
    if (!dir_of(call->core, orphan->holder)->stand_in)
        orphan->holder->dir->stand_in = &orphan->place;
}

static void looked_up(struct core_call *call)
{
    struct orphan *orphan = call->context;

    orphan->calls_in_flight--;
    /* A holder cannot be the directory that it is in, or one above. */
    if (call_found_own_dir(call))
        call->op.error = -EIO;
    if (call->op.error != 0) {
        finished(call);
    } else if (S_ISDIR(call->op.attr.mode)) {
        adopt_holder(call, orphan);
        send_for(call->core, orphan, OP_LIST, orphan->holder, NULL, holder_listed);
    } else {
        send_for(call->core, orphan, OP_UNLINK, orphan->dir, orphan->place.name, finished);
    }
}

void orphan_reap(struct core *core, struct core_dir *dir, const char *name,
                 struct backend_credentials *credentials)
{
    if (core->config.read_only || stand_in_is_in_use(core, name))
        return;

    struct orphan *orphan = xzalloc(sizeof(*orphan));
    snprintf(orphan->place.name, sizeof(orphan->place.name), "%s", name);
    orphan->place.dir = orphan->dir = node_ref(dir->node);
    orphan->credentials = credentials_ref(credentials);
    dir->orphans_being_reaped++;
    send_for(core, orphan, OP_LOOKUP, dir->node, name, looked_up);
}

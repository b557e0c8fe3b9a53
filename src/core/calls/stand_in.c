/*
 * Owns the stand-ins of this daemon. One is removed as soon as its file is closed and no request
 * has it pinned, and never before. A holder is pinned by each stand-in in it.
 */
#include "stand_in.h"

#include "cache/path.h"
#include "cache/special_names.h"
#include "cache/waiters.h"

#include <stdio.h>

bool stand_in_needed(const struct core *core, const struct core_node *node)
{
    return !core->backend->keeps_unlinked && node_is_open(node) && !node->use->stand_in;
}

bool stand_in_is_holder(const struct core_stand_in *stand_in)
{
    return stand_in->node && node_is_dir(stand_in->node);
}

struct core_stand_in *stand_in_new(struct core *core, struct core_node *dir,
                                   struct backend_credentials *credentials)
{
    struct core_stand_in *stand_in = xzalloc(sizeof(*stand_in));

    snprintf(stand_in->name, sizeof(stand_in->name), STAND_IN_FORMAT,
             (unsigned long long)core->host->host_id, (unsigned long long)core->host->daemon_id,
             (unsigned long long)++core->stand_ins_made);
    stand_in->dir = node_ref(dir);
    stand_in->credentials = credentials_ref(credentials);
    stand_in->pins = 1;
    stand_in->in_flight = true;
    list_append(&core->stand_ins, &stand_in->link);
    core->stats.stand_ins++;
    return stand_in;
}

struct core_node *stand_in_visible_dir(const struct core_stand_in *stand_in)
{
    const struct core_stand_in *holder = node_stand_in(stand_in->dir);

    return holder ? holder->dir : stand_in->dir;
}

void stand_in_wake(struct core *core, const struct core_stand_in *stand_in)
{
    waiters_wake(core, &dir_of(core, stand_in_visible_dir(stand_in))->waiters);
}

void stand_in_leave_dir(struct core *core, struct core_node *dir)
{
    struct core_stand_in *holder = node_stand_in(dir);

    if (holder) {
        holder->pins--;
        stand_in_review(core, holder);
    }
    node_unref(core, dir);
}

void stand_in_let_go(struct core *core, struct core_stand_in *stand_in, bool was_removed)
{
    struct core_node *node = stand_in->node;

    if (!node)
        return;
    stand_in->node = NULL;
    *(node_is_dir(node) ? &node->dir->stand_in : &node->use->stand_in) = NULL;
    if (was_removed)
        node_lost_link(core, node);
    if (!node_is_dir(node))
        node_trim_use(node);
    node_unref(core, node);
}

static void stand_in_free(struct core *core, struct core_stand_in *stand_in)
{
    stand_in_wake(core, stand_in);
    list_remove(&stand_in->link);
    core->stats.stand_ins--;
    stand_in_let_go(core, stand_in, true);
    stand_in_leave_dir(core, stand_in->dir);
    credentials_unref(stand_in->credentials);
    free(stand_in);
}

static void removed(struct core_call *call)
{
    struct core_stand_in *stand_in = call->context;
    int error = call->op.error;

    if (error != 0 && error != -ENOENT && error != -ESTALE && error != -ESHUTDOWN) {
        AUTO_FREE char *path = node_path(call->core, stand_in->dir, stand_in->name, true);
        log_warning("could not remove the stand-in %s: %s", path, strerror(-error));
    }
    if (!stand_in_is_holder(stand_in))
        node_end_removal(call->core, stand_in->node);
    stand_in_free(call->core, stand_in);
}

void stand_in_review(struct core *core, struct core_stand_in *stand_in)
{
    struct core_node *node = stand_in->node;

    if (stand_in->in_flight || stand_in->pins > 0)
        return;
    if (node && stand_in->is_kept) {
        AUTO_FREE char *path = node_path(core, stand_in->dir, stand_in->name, true);
        log_error("a rename over an open file went wrong half way; the old file is now %s", path);
        dir_doubt_name(core, stand_in->dir->dir, stand_in->name);
        stand_in_let_go(core, stand_in, false);
    }
    if (!stand_in->node) {
        stand_in_free(core, stand_in);
        return;
    }
    if (!stand_in_is_holder(stand_in) && (node_is_open(node) || use_awaits_close(node->use)))
        return;

    struct core_call *call = call_new(core, stand_in_is_holder(stand_in) ? OP_RMDIR : OP_UNLINK,
                                      stand_in->dir, stand_in->name, stand_in->credentials);
    stand_in->in_flight = true;
    /* An open that came now would succeed, and then lose its file. */
    if (!stand_in_is_holder(stand_in))
        node->use->removals++;
    call->done = removed;
    call->context = stand_in;
    call_send(call, "the stand-in is no longer needed");
}

bool stand_ins_are_in(const struct core *core, const struct core_node *dir)
{
    list_for_each (stand_in, &core->stand_ins, struct core_stand_in, link)
        if (stand_in->dir == dir)
            return true;
    return false;
}

bool stand_in_is_in_use(const struct core *core, const char *name)
{
    size_t length = strlen(name);

    list_for_each (stand_in, &core->stand_ins, struct core_stand_in, link)
        if (strncmp(stand_in->name, name, length) == 0 &&
            (!stand_in->name[length] || stand_in->is_kept))
            return true;
    return false;
}

void stand_ins_log_remaining(struct core *core)
{
    list_for_each (stand_in, &core->stand_ins, struct core_stand_in, link) {
        AUTO_FREE char *path = node_path(core, stand_in->dir, stand_in->name, true);
        log_warning("the stand-in %s may be left; the next mount on this host removes it", path);
    }
}

/*
 * The core's beginning and end, and its statistics. Owns `struct core`. When core_free() returns,
 * every request has been answered and every call has been completed.
 */
#include "cache/budget.h"
#include "cache/contents.h"
#include "cache/evict.h"
#include "cache/node_id.h"
#include "cache/notice.h"
#include "cache/path.h"
#include "calls/delivery.h"
#include "calls/gate.h"
#include "calls/ledger.h"
#include "calls/new_tree.h"
#include "calls/stand_in.h"
#include "calls/window.h"
#include "dispatch.h"
#include "ops/pass.h"

struct core_config core_default_config(void)
{
    return (struct core_config){
        .acregmin = 3 * SECOND,
        .acregmax = 60 * SECOND,
        .acdirmin = 30 * SECOND,
        .acdirmax = 60 * SECOND,
        .lookup_cache = LOOKUP_CACHE_ALL,
        .close_to_open = true,
        .deletes = DELETE_PIPELINED,
        .prefetch = true,
        .protected_hardlinks = true,
        .cache_size = UINT64_C(512) << 20,
        .max_inflight = 1024,
    };
}

struct core *core_new(struct loop *loop, struct backend *backend, struct core_host *host,
                      const struct core_config *config)
{
    struct core *core = xzalloc(sizeof(*core));

    core->loop = loop;
    core->backend = backend;
    core->host = host;
    core->config = *config;
    core->stats.server_permissions = config->server_permissions;
    list_init(&core->dirs);
    list_init(&core->notices);
    list_init(&core->notice_waiters);
    list_init(&core->calls);
    list_init(&core->calls_behind_renames);
    list_init(&core->calls_behind_removals);
    list_init(&core->processes_by_age);
    list_init(&core->xattrs_by_age);
    list_init(&core->open_files);
    list_init(&core->stand_ins);
    list_init(&core->jobs);
    list_init(&core->early_removals);
    list_init(&core->early_creations);
    list_init(&core->early_waiters);
    waiters_init(core);
    budget_init(core);
    contents_init(core);
    node_ids_init(core);
    evictor_init(core);
    window_init(core);
    ledger_init(core);
    gate_configure(core);

    core->root_volume = backend->root_attr.volume;
    core->root = node_get(core, backend->root.bytes, backend->root.length, &backend->root_attr,
                          core_tick(core));
    node_id(core, core->root);
    return core;
}

void core_reconfigure(struct core *core, const struct core_config *config)
{
    core->config = *config;
    window_fit_limit(core);
    gate_configure(core);
    if (!new_trees_may_begin(core))
        new_trees_end_at(core, NULL);
    /* The evictor takes up the new size, whether or not it has work to do. */
    loop_defer(core->loop, &core->budget->task);
}

void core_shut_down(struct core *core)
{
    core->shutting_down = true;
    open_files_release(core);
    new_trees_end_at(core, NULL);
}

bool core_is_finished(const struct core *core)
{
    return core->stats.backlog == 0 && core->stats.pending_creations == 0 &&
           core->stats.open_files == 0 && core->stats.stand_ins == 0 &&
           core->changes_in_flight == 0;
}

bool core_log_unfinished(struct core *core)
{
    change_log_report_remaining(core);
    list_for_each (file, &core->open_files, struct core_open_file, all_link) {
        AUTO_FREE char *path = node_path(core, file->node, NULL, true);
        log_error("%s was still open: what was written since it was last synced may be lost", path);
    }
    stand_ins_log_remaining(core);
    if (core->changes_in_flight > 0)
        log_error("%u changes were never answered, and may or may not have been made",
                  core->changes_in_flight);
    return !core_is_finished(core) || ledger_has_loss(core);
}

void core_free(struct core *core)
{
    static struct backend no_backend;

    if (!core)
        return;
    /* From here on no call reaches the backend: each is failed below, as are those it leads to. */
    core->shutting_down = core->freeing = true;
    core->backend->destroy(core->backend);
    core->backend = &no_backend;
    deliveries_resume(core);
    do {
        while (call_fail_one(core, -ESHUTDOWN) || job_fail_one(core, -ESHUTDOWN))
            continue;
        open_files_release(core);
    } while (!list_is_empty(&core->calls));

    new_trees_free(core);
    gate_free(core);
    notices_give_up(core);
    pass_close_all(core);
    process_free_all(core);
    ledger_free(core);
    assert(list_is_empty(&core->early_removals) && list_is_empty(&core->early_creations));
    free(core->window);
    node_free_all(core);
    node_ids_free(core);
    budget_free(core);
    list_remove(&core->run_woken.link);
    free(core);
}

const struct core_stats *core_stats(struct core *core)
{
    core->stats.cache_limit = core->config.cache_size;
    core->stats.nodes = core->nodes.count;
    core->stats.removals_per_second = window_rate(core);
    return &core->stats;
}

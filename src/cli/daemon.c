/*
 * Puts the parts together and takes them apart. The source is reached before anything is mounted,
 * and the mount goes before the backlog is finished, so nobody meets a mount that cannot serve.
 */
#include "daemon.h"

#include "access_probe.h"
#include "briskfs/control.h"
#include "briskfs/local.h"
#include "in_effect.h"
#include "process.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mount.h>
#include <sys/signalfd.h>
#include <unistd.h>

#define RETRY_IN_BACKGROUND (SECOND * 60 * 10000) /* nfs(5) */
#define RETRY_PAUSE_MAX (10 * SECOND)
#define UNMOUNT_PATIENCE (5 * SECOND)
#define SIGNAL_BURST SECOND
#define ACCESS_PROBE_PATIENCE (3 * SECOND)

struct daemon {
    const struct cli_plan *plan;
    struct cli_options options; /* the plan's, as remounts have left them */
    struct loop *loop;
    struct loop_watch signal_watch;
    unsigned signals;
    uint64_t first_signal_time;

    struct backend *backend;
    struct frontend *frontend;
    struct core *core;
    struct control *control;
    struct control_settings settings;
    bool server_permissions;
    bool mounted;
    struct mount_numbers mount; /* zeros until it is mounted */
    int fuse_fd;                /* the frontend's */
    uint64_t unmount_deadline;
};

/*
 * A second signal gives up unwritten data, so it must be meant. One request to stop often arrives
 * twice: systemd follows SIGTERM with SIGHUP in a login session, and timeout(1) repeats its signal.
 */
static void count_signal(struct loop_watch *watch, uint32_t events)
{
    struct daemon *daemon = container_of(watch, struct daemon, signal_watch);
    struct signalfd_siginfo received;
    uint64_t now = loop_now(daemon->loop);

    (void)events;
    if (read(watch->fd, &received, sizeof(received)) <= 0)
        return;
    if (daemon->signals == 0)
        daemon->first_signal_time = now;
    else if (received.ssi_signo == SIGHUP || now - daemon->first_signal_time < SIGNAL_BURST)
        return;
    daemon->signals++;
}

static int open_loop(struct daemon *daemon, struct log_complaint *complaint)
{
    int signal_fd = process_prepare_to_serve(complaint);

    if (signal_fd < 0)
        return signal_fd;
    daemon->loop = loop_new();
    daemon->signal_watch.ready = count_signal;

    int error =
        daemon->loop ? loop_watch(daemon->loop, &daemon->signal_watch, signal_fd, EPOLLIN) : -errno;
    if (!error)
        return 0;
    close(signal_fd);
    return complain(complaint, error, "cannot start: %s; raise the limit on open files",
                    strerror(-error));
}

static void pause_for(struct daemon *daemon, uint64_t duration)
{
    uint64_t end = loop_now(daemon->loop) + duration;

    for (uint64_t now; !daemon->signals && (now = loop_now(daemon->loop)) < end;)
        loop_run_once(daemon->loop, end - now);
}

static int reach_server(struct daemon *daemon, struct log_complaint *complaint)
{
    const struct cli_options *options = &daemon->plan->options;
    uint64_t patience = options->background ? RETRY_IN_BACKGROUND : 0;
    uint64_t deadline =
        loop_now(daemon->loop) + (options->retry == RETRY_UNSET ? patience : options->retry);

    for (uint64_t pause = SECOND; !daemon->signals; pause = min_u64(2 * pause, RETRY_PAUSE_MAX)) {
        int error = nfs_backend_open(daemon->loop, &options->nfs, &daemon->backend, complaint);
        uint64_t now = loop_now(daemon->loop);

        if (error != -EAGAIN || now >= deadline)
            return error;
        if (pause == SECOND)
            log_warning("%s (still trying%s)", complaint->text,
                        options->background ? ", in the background" : "");
        if (options->background)
            process_detach();
        pause_for(daemon, min_u64(pause, deadline - now));
    }
    return 0;
}

static bool server_exceeds_modes(struct daemon *daemon)
{
    struct cli_access_probe *probe = access_probe_start(daemon->backend);
    uint64_t now, end = loop_now(daemon->loop) + ACCESS_PROBE_PATIENCE;
    enum cli_access_finding finding;

    while ((finding = access_probe_finding(probe)) == ACCESS_STILL_ASKING && !daemon->signals &&
           (now = loop_now(daemon->loop)) < end)
        loop_run_once(daemon->loop, end - now);
    access_probe_free(probe);
    if (finding == ACCESS_STILL_ASKING && !daemon->signals)
        log_notice("%s was too slow to show whether it squashes users, so the mode bits count; "
                   "if it does, mount with permissions=server",
                   daemon->plan->shown_source);
    return finding == ACCESS_EXCEEDS_MODES;
}

static bool takes_server_permissions(struct daemon *daemon)
{
    const struct cli_options *options = &daemon->plan->options;

    if (options->permissions != PERMISSIONS_AUTO)
        return options->permissions == PERMISSIONS_SERVER;
    /* With tickets, a uid does not say whom the server takes a caller for. */
    return daemon->backend->knows || mount_serves_one_user(options->allow_other) ||
           server_exceeds_modes(daemon);
}

static int open_source(struct daemon *daemon, struct log_complaint *complaint)
{
    const struct cli_plan *plan = daemon->plan;
    struct local_config local = {.path = plan->source.path, .mount_point = plan->mount_point};
    int error = plan->source.host
                    ? reach_server(daemon, complaint)
                    : local_backend_open(daemon->loop, &local, &daemon->backend, complaint);

    if (error)
        return error;
    loop_run_once(daemon->loop, 0);
    daemon->server_permissions = !daemon->signals && takes_server_permissions(daemon);
    if (daemon->signals)
        return complain(complaint, -EINTR, "stopped by a signal; nothing was mounted");
    return 0;
}

static int attach(struct daemon *daemon, struct log_complaint *complaint)
{
    const struct cli_plan *plan = daemon->plan;
    struct mount_config config = {
        .source = plan->shown_source,
        .mount_point = plan->mount_point,
        .flags = plan->options.mount_flags,
        .allow_other = plan->options.allow_other,
        .server_permissions = daemon->server_permissions,
        .labels = plan->options.labels[0] ? plan->options.labels : NULL,
    };
    AUTO_FREE char *earlier = NULL, *source = NULL;
    struct mount_numbers occupant;
    int error = plan->source.host ? plan_clear_dead_mounts(plan, complaint) : 0;

    if (error)
        return error;
    /* Reaching the server may have taken days. */
    if (mount_table_find(plan->mount_point, &occupant, &earlier))
        return complain(complaint, -EBUSY, "%.200s was mounted on %.200s meanwhile; leaving it",
                        earlier, plan->mount_point);

    int fd = mount_attach(&config, complaint);
    if (fd < 0)
        return fd;
    daemon->mounted = true;
    daemon->fuse_fd = fd;
    mount_table_find(plan->mount_point, &daemon->mount, &source);
    return frontend_start(daemon->frontend, daemon->core, fd, complaint);
}

static struct core_config configure_core(const struct daemon *daemon)
{
    struct core_config core = daemon->options.core;

    core.server_permissions = daemon->server_permissions;
    core.serves_one_user = mount_serves_one_user(daemon->options.allow_other);
    core.sync_writes = daemon->options.mount_flags & MS_SYNCHRONOUS;
    core.protected_hardlinks = process_has_protected_hardlinks();
    return core;
}

static void make_frontend_and_core(struct daemon *daemon)
{
    struct frontend_config frontend = daemon->options.frontend;
    struct core_config core = configure_core(daemon);

    frontend.server_permissions = daemon->server_permissions;
    daemon->frontend = frontend_new(daemon->loop, &frontend);
    daemon->core = core_new(daemon->loop, daemon->backend, frontend_host(daemon->frontend), &core);
}

static void describe_options(struct daemon *daemon)
{
    free(daemon->settings.in_effect);
    daemon->settings.in_effect =
        options_in_effect(&daemon->options, daemon->backend, daemon->server_permissions);
}

static int remount(struct control_settings *settings, const char *text, bool only_check,
                   struct log_complaint *complaint)
{
    struct daemon *daemon = container_of(settings, struct daemon, settings);
    struct cli_options options = daemon->options;
    /* Without an fstab line, mount(8) passes on what the mount table shows. */
    AUTO_FREE char *facts = xasprintf(
        "%s%s%s%s", settings->in_effect, daemon->server_permissions ? "" : ",default_permissions",
        geteuid() == 0 ? ",allow_other" : "", options.frontend.passthrough ? ",passthrough" : "");
    int error = options_remount(text, facts, &daemon->plan->source, &options, complaint);

    if (error || only_check)
        return error;
    if (options.core.prefetch != daemon->options.core.prefetch)
        mount_set_read_ahead(daemon->mount.device, options.core.prefetch);
    daemon->options = options;

    struct core_config core = configure_core(daemon);
    core_reconfigure(daemon->core, &core);
    if (daemon->plan->source.host)
        nfs_backend_reconfigure(daemon->backend, &options.nfs);
    describe_options(daemon);
    log_at(LOG_INFO, "remounted %s: %s,%s", daemon->plan->mount_point, core.read_only ? "ro" : "rw",
           settings->in_effect);
    return 0;
}

static int start(struct daemon *daemon, struct log_complaint *complaint)
{
    const struct cli_plan *plan = daemon->plan;
    int error = open_loop(daemon, complaint);

    if (error || (error = open_source(daemon, complaint)))
        return error;
    make_frontend_and_core(daemon);
    if ((error = attach(daemon, complaint)))
        return error;

    describe_options(daemon);
    struct control_config config = {.source = plan->shown_source,
                                    .mountpoint = plan->mount_point,
                                    .settings = &daemon->settings};
    daemon->control = control_new(daemon->loop, daemon->frontend, daemon->core, daemon->backend,
                                  &config, complaint);
    if (!daemon->control)
        return -EIO;

    while (frontend_state(daemon->frontend) == FRONTEND_STARTING)
        loop_run_once(daemon->loop, LOOP_FOREVER);
    if (frontend_state(daemon->frontend) != FRONTEND_SERVING)
        return complain(complaint, -EPROTO, "the kernel did not start the mount; see dmesg");
    if (plan->options.core.prefetch)
        mount_set_read_ahead(daemon->mount.device, true);
    return 0;
}

/* Only while the kernel still holds our mount do its numbers prove that it is ours. */
static bool is_attached(const struct daemon *daemon)
{
    AUTO_FREE char *mount_point = mount_table_locate(&daemon->mount);

    return mount_point != NULL;
}

static void detach(const struct daemon *daemon)
{
    AUTO_FREE char *mount_point = mount_table_locate(&daemon->mount);
    struct log_complaint complaint;

    if (mount_point && mount_detach(mount_point, &complaint) < 0)
        log_warning("%s", complaint.text);
}

/* Unwritten data must not wait for an unmount that hangs. */
static bool serve_during_unmount(void *context)
{
    struct daemon *daemon = context;

    loop_run_once(daemon->loop, MILLISECOND);
    return daemon->signals < 2 && loop_now(daemon->loop) < daemon->unmount_deadline;
}

static void serve(struct daemon *daemon)
{
    struct backend_status status;

    process_detach();
    daemon->backend->status(daemon->backend, &status);
    log_at(LOG_INFO, "mounted %s on %s (%s)", daemon->plan->shown_source, daemon->plan->mount_point,
           status.protocol);
    while (frontend_state(daemon->frontend) == FRONTEND_SERVING && !daemon->signals)
        loop_run_once(daemon->loop, LOOP_FOREVER);

    control_unmounted(daemon->control);
    daemon->unmount_deadline = loop_now(daemon->loop) + UNMOUNT_PATIENCE;
    if (frontend_state(daemon->frontend) == FRONTEND_SERVING)
        mount_detach_all(daemon->mount.device, daemon->fuse_fd, serve_during_unmount, daemon);
    frontend_close(daemon->frontend);
}

/* Such calls fail each second for as long as their user's data waits for a ticket. */
static bool may_be_repeated(const struct core_stats *stats, enum backend_op_kind kind)
{
    return kind == OP_CLOSE ||
           (stats->pending_creations > 0 && kind != OP_UNLINK && kind != OP_RMDIR);
}

/* Grows while work gets done. One flush on a slow link can outlast any timeout, so bytes count. */
static uint64_t progress_of(struct daemon *daemon)
{
    const struct core_stats *stats = core_stats(daemon->core);
    struct backend_status status = {0};

    daemon->backend->status(daemon->backend, &status);

    uint64_t count = status.written_behind + stats->finished_creations;
    for (enum backend_op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        count +=
            stats->ops[kind].count - (may_be_repeated(stats, kind) ? stats->ops[kind].errors : 0);
    return count;
}

static bool finish_backlog(struct daemon *daemon)
{
    uint64_t patience = daemon->options.shutdown_timeout;
    uint64_t completed = 0, deadline = loop_now(daemon->loop) + patience;

    core_shut_down(daemon->core);
    if (!core_is_finished(daemon->core))
        log_at(LOG_INFO, "finishing the work that is left for %s", daemon->plan->shown_source);
    while (!core_is_finished(daemon->core)) {
        uint64_t now = loop_now(daemon->loop), count = progress_of(daemon);

        if (count != completed) {
            completed = count;
            deadline = now + patience;
        }
        if (daemon->signals > 1 || now >= deadline) {
            log_error("giving up on the work that is left for %s: %s", daemon->plan->shown_source,
                      daemon->signals > 1 ? "a second signal came"
                                          : "nothing finished within shutdown_timeout");
            return false;
        }
        loop_run_once(daemon->loop, deadline - now);
    }
    return true;
}

static void take_apart(struct daemon *daemon)
{
    if (daemon->frontend)
        frontend_stop(daemon->frontend);
    control_free(daemon->control);
    free(daemon->settings.in_effect);
    if (daemon->core)
        core_free(daemon->core);
    else if (daemon->backend)
        daemon->backend->destroy(daemon->backend);
    frontend_free(daemon->frontend);
    if (daemon->signal_watch.active)
        close(daemon->signal_watch.fd);
    loop_free(daemon->loop);
}

static bool run(const struct cli_plan *plan)
{
    struct daemon daemon = {.plan = plan, .options = plan->options, .settings.remount = remount};
    struct log_complaint complaint;
    bool succeeded = start(&daemon, &complaint) == 0;

    if (succeeded) {
        serve(&daemon);
        bool finished = finish_backlog(&daemon);
        succeeded = !core_log_unfinished(daemon.core) && finished;
        if (!finished) {
            /* Destroying the backend would wait for a write that is stuck. */
            frontend_stop(daemon.frontend);
            control_free(daemon.control);
            _exit(EXIT_FAILURE);
        }
    } else if (daemon.mounted && !is_attached(&daemon)) {
        log_notice("%s was unmounted before it was ready", plan->mount_point);
        succeeded = true;
    } else {
        log_error("%s", complaint.text);
        detach(&daemon);
    }
    take_apart(&daemon);
    return succeeded;
}

bool daemon_run(const struct cli_plan *plan, bool foreground)
{
    bool usable = false;

    process_set_debug(plan->options.frontend.debug);
    return foreground || process_fork(&usable) ? run(plan) : usable;
}

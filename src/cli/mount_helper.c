/* mount.briskfs, which mount(8) runs. Its flags, exit codes and patience are mount.nfs's. */
#include "daemon.h"
#include "mount_line.h"
#include "process.h"
#include "remount.h"

#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXIT_USAGE 1
#define EXIT_MOUNT_FAILED 32
#define RETRY_IN_FOREGROUND (SECOND * 60 * 2) /* nfs(5) */

#define USAGE "mount.briskfs SOURCE MOUNTPOINT [-sfnv] [-N NAMESPACE] [-o OPTION,...] [-t TYPE]"

struct helper_invocation {
    const char *source, *mount_point, *namespace;
    char *options;
    bool fake, verbose;
};

static int enter_namespace(const char *path, struct log_complaint *complaint)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    int error = fd < 0 || setns(fd, CLONE_NEWNS) < 0 ? -errno : 0;

    if (fd >= 0)
        close(fd);
    if (error)
        complain(complaint, error, "cannot enter the mount namespace %.200s: %s; check -N, as root",
                 path, strerror(-error));
    return error;
}

static int mount_planned(const struct helper_invocation *invocation, struct cli_plan *plan,
                         bool in_fstab)
{
    struct log_complaint complaint;
    int error = invocation->namespace ? enter_namespace(invocation->namespace, &complaint) : 0;

    if (!error && !invocation->fake)
        error = plan_prepare(plan, invocation->mount_point, &complaint);
    /* `mount -a` asks again whenever it does not recognise its own line in the mount table. */
    if (error == -EALREADY) {
        log_notice("%s is already mounted on %s, and keeps its options", plan->shown_source,
                   plan->mount_point);
        return EXIT_SUCCESS;
    }
    if (error) {
        log_error("%s", complaint.text);
        return EXIT_MOUNT_FAILED;
    }
    if (plan->source.host && !plan->options.netdev && in_fstab)
        log_warning("the line for %s in /etc/fstab lacks _netdev; add it, or the share is mounted "
                    "before the network is up and unmounted after it has gone",
                    invocation->mount_point);
    if (invocation->verbose)
        log_at(LOG_INFO, "%s %s on %s with options '%s'",
               invocation->fake ? "would mount" : "mounting", plan->shown_source,
               invocation->mount_point, invocation->options ? invocation->options : "");
    if (plan->options.retry == RETRY_UNSET && !plan->options.background)
        plan->options.retry = RETRY_IN_FOREGROUND;
    return invocation->fake || daemon_run(plan, false) ? EXIT_SUCCESS : EXIT_MOUNT_FAILED;
}

static int remount_invoked(const struct helper_invocation *invocation, const char *options)
{
    struct log_complaint complaint;
    int error = invocation->namespace ? enter_namespace(invocation->namespace, &complaint) : 0;

    if (!error)
        error = remount_run(invocation->mount_point, options, invocation->fake, &complaint);
    if (!error)
        return EXIT_SUCCESS;
    log_error("%s", complaint.text);
    return error == -EINVAL ? EXIT_USAGE : EXIT_MOUNT_FAILED;
}

static int mount_invoked(const struct helper_invocation *invocation)
{
    AUTO_FREE char *line = mount_line_in_fstab(invocation->source, invocation->mount_point);
    AUTO_FREE char *options = geteuid() == 0 ? mount_line_dropped_options(line) : NULL;
    struct cli_plan plan = {0};
    struct log_complaint complaint;
    int status = EXIT_USAGE;

    if (invocation->options)
        plan_add_options(&options, invocation->options);
    if (mount_line_names(options, "remount"))
        return remount_invoked(invocation, options);
    if (plan_parse(&plan, invocation->source, options, &complaint) < 0)
        log_error("%s", complaint.text);
    else
        status = mount_planned(invocation, &plan, line != NULL);
    plan_free(&plan);
    return status;
}

static int run(int argc, char **argv, struct helper_invocation *invocation)
{
    static const struct option flags[] = {
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},
        {0},
    };

    /* The leading '-' keeps flags after the operands working under POSIXLY_CORRECT. */
    for (int flag; (flag = getopt_long(argc, argv, "-:o:t:N:sfnvrwhV", flags, NULL)) != -1;) {
        if (flag == 1 && !invocation->mount_point)
            *(invocation->source ? &invocation->mount_point : &invocation->source) = optarg;
        else if (flag == 'o')
            plan_add_options(&invocation->options, optarg);
        else if (flag == 's')
            plan_add_options(&invocation->options, "sloppy");
        else if (flag == 'r' || flag == 'w')
            plan_add_options(&invocation->options, flag == 'r' ? "ro" : "rw");
        else if (flag == 'N')
            invocation->namespace = optarg;
        else if (flag == 'f')
            invocation->fake = true;
        else if (flag == 'v')
            invocation->verbose = true;
        else if (flag == 'h' || flag == 'V')
            return puts(flag == 'h' ? "Usage: " USAGE "\nSee mount.briskfs(8) and briskfs(8)."
                                    : "mount.briskfs " BRISKFS_VERSION) < 0;
        else if (flag != 'n' && flag != 't')
            break;
        if (optind == argc && invocation->mount_point)
            return mount_invoked(invocation);
    }
    log_error("usage: " USAGE);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    struct helper_invocation invocation = {0};

    nfs_find_ticket_if_asked(argc, argv);
    process_begin();
    int status = run(argc, argv, &invocation);
    free(invocation.options);
    return status;
}

/* The briskfs command. */
#include "daemon.h"
#include "process.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

#define EXIT_USAGE 2

static const char help[] =
    "Usage: briskfs SOURCE MOUNTPOINT [-o OPTION,...] [-f] [-d]\n"
    "Mount an NFS export or a local directory, with shared listings and fast deletes.\n"
    "\n"
    "SOURCE is host:/export, [IPv6 address]:/export, nfs://host[:port]/export or a directory.\n"
    "\n"
    "  -o OPTION,...     mount options; may be repeated\n"
    "  -f, --foreground  stay in the foreground, and log to standard error\n"
    "  -d, --debug       the same, and log every request\n"
    "  -h, --help        show this text\n"
    "  -V, --version     show the version\n"
    "\n"
    "Options keep the names and meanings of nfs(5) and mount(8), such as vers=, port=, soft,\n"
    "timeo=, bg, retry=, nconnect=, actimeo=, nolock and ro. briskfs adds:\n"
    "  delete=MODE            which deletes are answered early: sync (none), pipelined\n"
    "                         (those in bulk; the default) or eager (all)\n"
    "  create=sync|eager      eager fills new directories from memory, and sends them later;\n"
    "                         mv from another file system can then lose files (sync)\n"
    "  prefetch=on|off        whether anything is read before it is asked for (on)\n"
    "  permissions=MODE       who judges access: auto, kernel or server (auto)\n"
    "  cache_size=SIZE        memory for names and attributes (512M)\n"
    "  max_inflight=N         the most deletes and read-ahead calls at once\n"
    "  shutdown_timeout=SECS  how long an ending daemon waits without progress (60)\n"
    "  xattr                  show and set extended attributes and ACLs; acl does the same\n"
    "  nopassthrough          on a local source, read all file data through the daemon\n"
    "\n"
    "Unmount with 'umount MOUNTPOINT' or 'fusermount3 -u MOUNTPOINT'. See briskfs(8).\n";

static int print(const char *text)
{
    return fputs(text, stdout) < 0 || fflush(stdout) != 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int mount_source(const char *source, const char *mount_point, const char *options,
                        bool foreground)
{
    struct cli_plan plan = {0};
    struct log_complaint complaint;
    int status = EXIT_USAGE;

    if (plan_parse(&plan, source, options, &complaint) < 0) {
        log_error("%s", complaint.text);
    } else if (plan_prepare(&plan, mount_point, &complaint) < 0) {
        log_error("%s", complaint.text);
        status = EXIT_FAILURE;
    } else {
        status = daemon_run(&plan, foreground) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    plan_free(&plan);
    return status;
}

int main(int argc, char **argv)
{
    static const struct option flags[] = {
        {"foreground", no_argument, NULL, 'f'},
        {"debug", no_argument, NULL, 'd'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'V'},
        {0},
    };
    AUTO_FREE char *options = NULL;
    bool foreground = false;

    nfs_find_ticket_if_asked(argc, argv);
    process_begin();
    for (int flag; (flag = getopt_long(argc, argv, ":o:fdhV", flags, NULL)) != -1;) {
        switch (flag) {
        case 'o':
            plan_add_options(&options, optarg);
            break;
        case 'd':
            plan_add_options(&options, "debug");
            foreground = true;
            break;
        case 'f':
            foreground = true;
            break;
        case 'h':
            return print(help);
        case 'V':
            return print("briskfs " BRISKFS_VERSION "\n");
        default:
            log_error("%s '%s'; see 'briskfs --help'",
                      flag == ':' ? "no options follow" : "unknown flag",
                      optopt ? (char[]){'-', (char)optopt, '\0'} : argv[optind - 1]);
            return EXIT_USAGE;
        }
    }
    if (argc - optind != 2) {
        log_error("give one source and one mount point; see 'briskfs --help'");
        return EXIT_USAGE;
    }
    return mount_source(argv[optind], argv[optind + 1], options, foreground);
}

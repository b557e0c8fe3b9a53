/*
 * Names this host and this daemon, so that a later daemon can tell whether the maker of a stand-in
 * is dead. Daemons of different versions compare these numbers, so their recipes must not change.
 */
#include "briskfs/table.h"
#include "internal.h"
#include "proc.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/utsname.h>
#include <unistd.h>

/* A daemon's id is a hash of the boot id, the low bits of its start time, and its process id. */
#define PID_BITS 22
#define START_TIME_BITS 26
#define BOOT_SHIFT (PID_BITS + START_TIME_BITS)
#define LOW_BITS(value, count) ((uint64_t)(value) & ((UINT64_C(1) << (count)) - 1))

#define PROCESS_NAME "briskfs"

static uint64_t daemon_id_of(uint64_t boot, uint64_t start_time, pid_t pid)
{
    return boot << BOOT_SHIFT | LOW_BITS(start_time, START_TIME_BITS) << PID_BITS |
           LOW_BITS(pid, PID_BITS);
}

static bool daemon_is_alive(struct core_host *host, uint64_t daemon_id)
{
    const struct frontend *frontend = container_of(host, struct frontend, host);
    uint64_t boot = host->daemon_id >> BOOT_SHIFT;
    pid_t pid = (pid_t)LOW_BITS(daemon_id, PID_BITS);
    char status[256];

    if (daemon_id == host->daemon_id || frontend->proc_fd < 0 || pid == 0)
        return true;
    if (daemon_id >> BOOT_SHIFT != boot || (kill(pid, 0) < 0 && errno == ESRCH))
        return false;
    if (!proc_read(frontend->proc_fd, status, sizeof(status), "%d/status", pid))
        return true;
    /* Its start time would tell more, but reading that can wait for an exec that waits for us. */
    return strncmp(status, "Name:\t" PROCESS_NAME "\n", strlen("Name:\t" PROCESS_NAME "\n")) == 0 &&
           !strstr(status, "\nState:\tZ");
}

static unsigned long long namespace_number(int proc_fd, const char *path)
{
    struct stat status;

    return fstatat(proc_fd, path, &status, 0) == 0 ? status.st_ino : 0;
}

void identity_init(struct frontend *frontend)
{
    int proc_fd = frontend->proc_fd;
    char boot[64], machine[64];
    struct utsname names;

    prctl(PR_SET_NAME, PROCESS_NAME);
    uname(&names);
    proc_read(proc_fd, boot, sizeof(boot), "sys/kernel/random/boot_id");
    /* A host name alone may be shared, and another host would pass for an earlier boot. */
    if (!proc_read(AT_FDCWD, machine, sizeof(machine), "/etc/machine-id") || strlen(machine) < 32)
        memcpy(machine, boot, sizeof(machine));

    /* Process ids and start times mean the same only within these namespaces. */
    AUTO_FREE char *host = xasprintf("%s %s %llu %llu", machine, names.nodename,
                                     namespace_number(proc_fd, "self/ns/pid"),
                                     namespace_number(proc_fd, "self/ns/time"));
    frontend->host.host_id = stable_hash(host, strlen(host));
    frontend->host.daemon_id =
        daemon_id_of(stable_hash(boot, strlen(boot)), proc_start_time(proc_fd, getpid()), getpid());
    frontend->host.daemon_is_alive = daemon_is_alive;
}

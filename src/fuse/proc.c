/* Finds a /proc that numbers processes as the kernel's FUSE requests do, and reads from it. */
#include "proc.h"

#include <fcntl.h>
#include <linux/mount.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define START_TIME_FIELD 22

bool proc_read(int dir_fd, char *text, size_t size, const char *format, ...)
{
    va_list arguments;
    char path[64];

    va_start(arguments, format);
    vsnprintf(path, sizeof(path), format, arguments);
    va_end(arguments);

    int fd = openat(dir_fd, path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, text, size - 1);
    if (fd >= 0)
        close(fd);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

const char *proc_field(const char *status, const char *label)
{
    const char *line = strstr(status, label);

    return line ? line + strlen(label) : "";
}

/* NSpid has a number for each namespace from that of the /proc down to ours. */
static bool is_of_this_namespace(int proc_fd)
{
    char status[8192], *end;

    if (!proc_read(proc_fd, status, sizeof(status), "self/status"))
        return false;
    const char *numbers = proc_field(status, strstr(status, "\nNSpid:") ? "\nNSpid:" : "\nPid:");
    return strtol(numbers, &end, 10) == getpid() && *end == '\n';
}

/* An instance that is attached nowhere. Only root may make one. */
static int open_private_proc(void)
{
    int context = (int)syscall(SYS_fsopen, "proc", FSOPEN_CLOEXEC), proc_fd = -1;

    if (context < 0)
        return -1;
    if (syscall(SYS_fsconfig, context, FSCONFIG_CMD_CREATE, NULL, NULL, 0) == 0)
        proc_fd = (int)syscall(SYS_fsmount, context, FSMOUNT_CLOEXEC, MOUNT_ATTR_RDONLY);
    close(context);
    return proc_fd;
}

int proc_open(void)
{
    int proc_fd = open("/proc", O_PATH | O_DIRECTORY | O_CLOEXEC);

    if (proc_fd >= 0 && is_of_this_namespace(proc_fd))
        return proc_fd;
    if (proc_fd >= 0)
        close(proc_fd);
    return open_private_proc();
}

uint64_t proc_start_time(int proc_fd, pid_t pid)
{
    char text[1024];

    proc_read(proc_fd, text, sizeof(text), "%d/stat", pid);
    /* The second field is the name, which may hold spaces and parentheses. */
    const char *place = strrchr(text, ')');
    for (int field = 2; place && field < START_TIME_FIELD; field++)
        place = strchr(place + 1, ' ');
    return place ? strtoull(place, NULL, 10) : 0;
}

/*
 * Mounts and unmounts: with mount(2) as root, and through fusermount3 otherwise. libfuse's own
 * mounting knows only some of mount(8)'s flags, and prints its errors instead of returning them.
 */
#include "briskfs/mount.h"

#include "proc.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

/* An older glibc lacks MS_NOSYMFOLLOW, and its <sys/mount.h> cannot come after this. */
#include <linux/mount.h>

#define FUSERMOUNT "fusermount3"
#define WIDE_READ_AHEAD_KB "2048"
#define KERNEL_READ_AHEAD_KB "128"

static int complain_of_device(struct log_complaint *complaint, int error)
{
    bool missing = error == ENOENT || error == ENODEV || error == ENXIO;

    return complain(complaint, -error, "cannot open /dev/fuse: %s; %s", strerror(error),
                    missing ? "run 'modprobe fuse', or give the container that device"
                            : "let this user read and write it (its usual mode is 0666)");
}

static const char *permissions_option(const struct mount_config *config)
{
    return config->server_permissions ? "" : ",default_permissions";
}

static int attach_as_root(const struct mount_config *config, struct log_complaint *complaint)
{
    int fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);

    if (fd < 0)
        return complain_of_device(complaint, errno);

    AUTO_FREE char *options =
        xasprintf("fd=%d,rootmode=%o,user_id=%u,group_id=%u%s,allow_other%s", fd, S_IFDIR, getuid(),
                  getgid(), permissions_option(config), config->labels ? config->labels : "");
    if (mount(config->source, config->mount_point, MOUNT_TYPE, config->flags, options) == 0)
        return fd;

    int error = errno;
    close(fd);
    return complain(complaint, -error, "cannot mount on %s: %s; %s", config->mount_point,
                    strerror(error),
                    error == EPERM || error == EACCES
                        ? "root needs CAP_SYS_ADMIN here, which a container must be given"
                        : "check the mount options, and see dmesg");
}

static int spawn_fusermount(pid_t *pid, char *const arguments[], int channel, int output)
{
    char *environment[] = {"_FUSE_COMMFD=0", NULL};
    posix_spawn_file_actions_t actions;

    posix_spawn_file_actions_init(&actions);
    if (channel >= 0)
        posix_spawn_file_actions_adddup2(&actions, channel, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
    /* The system's first: one that came with a private libfuse is not setuid. */
    int error = posix_spawn(pid, "/usr/bin/" FUSERMOUNT, &actions, NULL, arguments, environment);
    if (error == ENOENT)
        error = posix_spawnp(pid, FUSERMOUNT, &actions, NULL, arguments, environment);
    posix_spawn_file_actions_destroy(&actions);
    return -error;
}

/* `channel` is the socket on which it sends the device, or -1. */
static int run_fusermount(char *const arguments[], int channel, const char *remedy,
                          struct log_complaint *complaint)
{
    int output = memfd_create(FUSERMOUNT, MFD_CLOEXEC), status = 0;
    char said[256] = "";
    pid_t pid = 0;

    if (output < 0)
        return complain(complaint, -errno, "cannot run " FUSERMOUNT ": %s", strerror(errno));

    int error = spawn_fusermount(&pid, arguments, channel, output);
    if (error) {
        complain(complaint, error, "cannot run " FUSERMOUNT ": %s; install fuse3, or be root",
                 strerror(-error));
    } else if (waitpid(pid, &status, 0) < 0 || status != 0) {
        if (pread(output, said, sizeof(said) - 1, 0) <= 0)
            strcpy(said, FUSERMOUNT " failed"); // NOLINT(clang-analyzer-security.insecureAPI.*)
        error = complain(complaint, -EPERM, "%.*s; %s", (int)strcspn(said, "\n"), said, remedy);
    }
    close(output);
    return error;
}

static int receive_descriptor(int channel)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {0};
    char byte;
    struct msghdr message = {
        .msg_iov = &(struct iovec){&byte, 1},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof(control),
    };
    int fd = -1;

    if (recvmsg(channel, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) > 0 &&
        control.header.cmsg_type == SCM_RIGHTS)
        memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
    return fd;
}

static char *fusermount_options(const struct mount_config *config)
{
    AUTO_FREE char *source = xmalloc(2 * strlen(config->source) + 1);
    char *end = source;

    for (const char *from = config->source; *from; from++) {
        if (*from == ',' || *from == '\\')
            *end++ = '\\';
        *end++ = *from;
    }
    *end = '\0';
    /* The flags that it does not know only concern access times, which the source keeps. */
    return xasprintf(
        "subtype=briskfs%s,fsname=%s%s%s%s%s%s%s", permissions_option(config), source,
        config->allow_other ? ",allow_other" : "", config->flags & MS_RDONLY ? ",ro" : "",
        config->flags & MS_NOEXEC ? ",noexec" : "", config->flags & MS_NOATIME ? ",noatime" : "",
        config->flags & MS_SYNCHRONOUS ? ",sync" : "",
        config->flags & MS_DIRSYNC ? ",dirsync" : "");
}

static const char *option_needing_root(const struct mount_config *config)
{
    if (!(config->flags & MS_NOSUID))
        return "suid";
    if (!(config->flags & MS_NODEV))
        return "dev";
    if (config->flags & MS_NOSYMFOLLOW)
        return "nosymfollow";
    return config->labels ? config->labels + 1 : NULL;
}

static int attach_as_user(const struct mount_config *config, struct log_complaint *complaint)
{
    AUTO_FREE char *options = fusermount_options(config);
    char *arguments[] = {FUSERMOUNT, "-o", options, "--", (char *)config->mount_point, NULL};
    const char *privileged = option_needing_root(config);
    int channel[2];

    if (privileged)
        return complain(complaint, -EPERM, "only root may mount with '%s'; drop it, or be root",
                        privileged);
    if (access("/dev/fuse", R_OK | W_OK) < 0)
        return complain_of_device(complaint, errno);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, channel) < 0)
        return complain(complaint, -errno, "cannot make a socket: %s", strerror(errno));

    int result = run_fusermount(arguments, channel[1],
                                config->allow_other
                                    ? "drop allow_other, use a directory of your own, or be root"
                                    : "use a directory of your own, or be root",
                                complaint);
    if (result == 0 && (result = receive_descriptor(channel[0])) < 0) {
        mount_detach(config->mount_point, complaint);
        result = complain(complaint, -EPROTO,
                          FUSERMOUNT " did not hand over the mount; raise the limit on open files");
    }
    close(channel[0]);
    close(channel[1]);
    return result;
}

bool mount_serves_one_user(bool allow_other)
{
    return geteuid() != 0 && !allow_other;
}

int mount_attach(const struct mount_config *config, struct log_complaint *complaint)
{
    return geteuid() == 0 ? attach_as_root(config, complaint) : attach_as_user(config, complaint);
}

int mount_pin(const char *mount_point, unsigned *mount_id)
{
    int pin = open(mount_point, O_PATH | O_CLOEXEC);
    char info[256];

    if (pin < 0)
        return -errno;
    proc_read(AT_FDCWD, info, sizeof(info), "/proc/self/fdinfo/%d", pin);
    *mount_id = strtoul(proc_field(info, "\nmnt_id:"), NULL, 10);
    return pin;
}

int mount_change(int pin, const struct mount_config *config, struct log_complaint *complaint)
{
    AUTO_FREE char *path = xasprintf("/proc/self/fd/%d", pin);

    if (mount(NULL, path, NULL, MS_REMOUNT | config->flags,
              config->labels ? config->labels + 1 : NULL) == 0)
        return 0;
    return complain(
        complaint, -errno, "cannot remount %s: %s; %s", config->mount_point, strerror(errno),
        errno == EBUSY   ? "close the files that are open for writing, or open and deleted"
        : errno == EPERM ? "only root may"
                         : "check the mount options, and see dmesg");
}

int mount_detach(const char *mount_point, struct log_complaint *complaint)
{
    char *arguments[] = {FUSERMOUNT, "-u", "-z", "--", (char *)mount_point, NULL};

    if (geteuid() != 0)
        return run_fusermount(arguments, -1, "unmount it as root", complaint);
    if (umount2(mount_point, MNT_DETACH | UMOUNT_NOFOLLOW) < 0)
        return complain(complaint, -errno, "cannot unmount %s: %s; try 'umount -l'", mount_point,
                        strerror(errno));
    return 0;
}

void mount_set_read_ahead(dev_t device, bool is_wide)
{
    /* INIT can only lower the kernel's default. */
    const char *size = is_wide ? WIDE_READ_AHEAD_KB : KERNEL_READ_AHEAD_KB;
    AUTO_FREE char *path =
        xasprintf("/sys/class/bdi/%u:%u/read_ahead_kb", major(device), minor(device));
    int fd = open(path, O_WRONLY | O_CLOEXEC);

    if (fd < 0 || write(fd, size, strlen(size)) < 0)
        log_debug("cannot set %s: %s", path, strerror(errno));
    if (fd >= 0)
        close(fd);
}

/*
 * A window from the host onto a directory in the guest, so that a test can see an export as the
 * server does without going through the client under test.
 *
 *     window serve DIRECTORY PORT                       in the guest
 *     window mount ADDRESS PORT MOUNTPOINT FUSE_DEVICE  on the host
 *
 * The host's end only carries FUSE messages over TCP. Nothing is cached, and all runs as root.
 */
#define FUSE_USE_VERSION 35

#include <arpa/inet.h>
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fuse.h>
#include <fuse_lowlevel.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/xattr.h>
#include <unistd.h>

/* An older glibc's <sys/mount.h> cannot come after this. */
#include <linux/fs.h>

#define MESSAGE_LIMIT (2 << 20)
#define TMPFS_ROOT 1

static int result(long value)
{
    return value < 0 ? -errno : (int)value;
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
    connection->want &= ~(FUSE_CAP_SPLICE_READ | FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_READDIRPLUS);
    config->entry_timeout = config->attr_timeout = config->negative_timeout = 0;
    config->use_ino = config->hard_remove = config->direct_io = config->nullpath_ok = 1;
    return NULL;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *file)
{
    if ((file ? fstat(file->fh, status) : lstat(path, status)) < 0)
        return -errno;
    /* Here all are on one device, where nested roots with one number would look like a loop. */
    if (status->st_ino == TMPFS_ROOT)
        status->st_ino |= status->st_dev << 32;
    return 0;
}

static int on_readlink(const char *path, char *target, size_t size)
{
    ssize_t length = readlink(path, target, size - 1);
    if (length < 0)
        return -errno;
    target[length] = '\0';
    return 0;
}

static int on_mknod(const char *path, mode_t mode, dev_t device)
{
    return result(mknod(path, mode, device));
}

static int on_mkdir(const char *path, mode_t mode)
{
    return result(mkdir(path, mode));
}

static int on_unlink(const char *path)
{
    return result(unlink(path));
}

static int on_rmdir(const char *path)
{
    return result(rmdir(path));
}

static int on_symlink(const char *target, const char *path)
{
    return result(symlink(target, path));
}

static int on_rename(const char *from, const char *to, unsigned flags)
{
    return result(renameat2(AT_FDCWD, from, AT_FDCWD, to, flags));
}

static int on_link(const char *from, const char *to)
{
    return result(link(from, to));
}

static int on_chmod(const char *path, mode_t mode, struct fuse_file_info *file)
{
    return result(file ? fchmod(file->fh, mode) : chmod(path, mode));
}

static int on_chown(const char *path, uid_t uid, gid_t gid, struct fuse_file_info *file)
{
    return result(file ? fchown(file->fh, uid, gid) : lchown(path, uid, gid));
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *file)
{
    return result(file ? ftruncate(file->fh, size) : truncate(path, size));
}

static int on_utimens(const char *path, const struct timespec times[2], struct fuse_file_info *file)
{
    return result(file ? futimens(file->fh, times)
                       : utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW));
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *file)
{
    int fd = open(path, file->flags, mode);
    if (fd < 0)
        return -errno;
    file->fh = fd;
    return 0;
}

static int on_open(const char *path, struct fuse_file_info *file)
{
    return on_create(path, 0, file);
}

static int on_read(const char *path, char *data, size_t size, off_t at, struct fuse_file_info *file)
{
    (void)path;
    return result(pread(file->fh, data, size, at));
}

static int on_write(const char *path, const char *data, size_t size, off_t at,
                    struct fuse_file_info *file)
{
    (void)path;
    return result(pwrite(file->fh, data, size, at));
}

static int on_release(const char *path, struct fuse_file_info *file)
{
    (void)path;
    return result(close(file->fh));
}

static int on_readdir(const char *path, void *reply, fuse_fill_dir_t add, off_t at,
                      struct fuse_file_info *file, enum fuse_readdir_flags flags)
{
    (void)path, (void)at, (void)flags;
    DIR *directory = fdopendir(dup(file->fh));
    if (!directory)
        return -errno;
    rewinddir(directory);
    for (struct dirent *entry; (entry = readdir(directory));) {
        struct stat status = {.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)};
        add(reply, entry->d_name, &status, 0, 0);
    }
    return result(closedir(directory));
}

static int on_statfs(const char *path, struct statvfs *status)
{
    return result(statvfs(path, status));
}

static int on_setxattr(const char *path, const char *name, const char *value, size_t size, int how)
{
    return result(lsetxattr(path, name, value, size, how));
}

static int on_getxattr(const char *path, const char *name, char *value, size_t size)
{
    return result(lgetxattr(path, name, value, size));
}

static int on_listxattr(const char *path, char *names, size_t size)
{
    return result(llistxattr(path, names, size));
}

static int on_removexattr(const char *path, const char *name)
{
    return result(lremovexattr(path, name));
}

/* For chattr. */
static int on_ioctl(const char *path, unsigned command, void *argument, struct fuse_file_info *file,
                    unsigned flags, void *data)
{
    (void)path, (void)argument, (void)flags;
    if (command != FS_IOC_GETFLAGS && command != FS_IOC_SETFLAGS && command != FS_IOC_FSGETXATTR)
        return -ENOTTY;
    return result(ioctl(file->fh, command, data));
}

static const struct fuse_operations operations = {
    .init = on_init,
    .getattr = on_getattr,
    .readlink = on_readlink,
    .mknod = on_mknod,
    .mkdir = on_mkdir,
    .unlink = on_unlink,
    .rmdir = on_rmdir,
    .symlink = on_symlink,
    .rename = on_rename,
    .link = on_link,
    .chmod = on_chmod,
    .chown = on_chown,
    .truncate = on_truncate,
    .utimens = on_utimens,
    .create = on_create,
    .open = on_open,
    .read = on_read,
    .write = on_write,
    .release = on_release,
    .opendir = on_open,
    .readdir = on_readdir,
    .releasedir = on_release,
    .statfs = on_statfs,
    .setxattr = on_setxattr,
    .getxattr = on_getxattr,
    .listxattr = on_listxattr,
    .removexattr = on_removexattr,
    .ioctl = on_ioctl,
};

/* A FUSE message, in either direction, starts with its own length. */
static ssize_t receive_message(int peer, void *message, size_t room)
{
    uint32_t length;
    if (recv(peer, &length, sizeof(length), MSG_PEEK | MSG_WAITALL) != sizeof(length))
        _exit(0);
    if (length > room || recv(peer, message, length, MSG_WAITALL) != length)
        errx(1, "a message of %u bytes did not arrive whole", length);
    return length;
}

static int new_socket(void)
{
    int on = 1, fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0)
        err(1, "socket");
    return fd;
}

static void say_ready(void)
{
    puts("ready");
    fflush(stdout);
}

static int serve(char *program, const char *directory, const char *port)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    int listener = new_socket();
    if (bind(listener, (struct sockaddr *)&address, sizeof(address)) < 0 || listen(listener, 1) < 0)
        err(1, "port %s", port);

    /* libfuse gets the descriptor for its replies before the chroot, since it wants /dev/null. */
    static char message[MESSAGE_LIMIT];
    struct fuse_args arguments = FUSE_ARGS_INIT(1, &program);
    struct fuse *fuse = fuse_new(&arguments, &operations, sizeof(operations), NULL);
    int peer = dup(listener);
    snprintf(message, sizeof(message), "/dev/fd/%d", peer);
    if (!fuse || fuse_mount(fuse, message) < 0)
        errx(1, "cannot start a FUSE session");
    if (chroot(directory) < 0 || chdir("/") < 0)
        err(1, "%s", directory);
    umask(0);
    say_ready();

    if (dup2(accept(listener, 0, 0), peer) < 0)
        err(1, "accept");
    for (;;) {
        struct fuse_buf request = {.mem = message};
        request.size = receive_message(peer, message, sizeof(message));
        fuse_session_process_buf(fuse_get_session(fuse), &request);
    }
}

struct ends {
    int kernel, guest;
};

static void *carry_replies(void *context)
{
    static char message[MESSAGE_LIMIT];
    const struct ends *ends = context;
    for (;;) {
        ssize_t length = receive_message(ends->guest, message, sizeof(message));
        if (write(ends->kernel, message, length) < 0 && errno != ENOENT) /* it was interrupted */
            _exit(errno != ENODEV);
    }
}

static int carry(const char *host, const char *port, const char *mount_point, const char *device)
{
    static char message[MESSAGE_LIMIT];
    static struct ends ends;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    ends = (struct ends){.kernel = open(device, O_RDWR), .guest = new_socket()};
    if (inet_pton(AF_INET, host, &address.sin_addr) != 1 ||
        connect(ends.guest, (struct sockaddr *)&address, sizeof(address)) < 0)
        err(1, "%s port %s", host, port);

    char options[100];
    snprintf(options, sizeof(options), "fd=%d,rootmode=40000,user_id=0,group_id=0", ends.kernel);
    if (mount("window", mount_point, "fuse", MS_NOSUID | MS_NODEV, options) < 0)
        err(1, "%s", mount_point);

    pthread_t replies;
    if (pthread_create(&replies, NULL, carry_replies, &ends) != 0)
        errx(1, "cannot start a thread");
    pthread_detach(replies);
    say_ready();
    for (;;) {
        ssize_t length = read(ends.kernel, message, sizeof(message));
        if (length < 0)
            return errno != ENODEV; /* unmounted */
        if (write(ends.guest, message, length) != length)
            err(1, "sending to the guest");
    }
}

int main(int argc, char **argv)
{
    if (argc == 4 && strcmp(argv[1], "serve") == 0)
        return serve(argv[0], argv[2], argv[3]);
    if (argc == 6 && strcmp(argv[1], "mount") == 0)
        return carry(argv[2], argv[3], argv[4], argv[5]);
    errx(2, "usage: window serve DIRECTORY PORT | window mount ADDRESS PORT MOUNTPOINT DEVICE");
}

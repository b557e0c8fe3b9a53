/*
 * The kernel's floor: a FUSE file system that does nothing.
 *
 *     null-fs FILES MOUNTPOINT
 *
 * Its directory `files` holds FILES empty files, named by eight digits, which it makes up as it is
 * asked, and pretends to remove. They are not in the root, so that their paths cost the kernel what
 * those on briskfs do. It asks the kernel for what briskfs asks for, and polls as briskfs does.
 */
#define FUSE_USE_VERSION 35

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <linux/fuse.h>
#include <poll.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define DIRECTORY (FUSE_ROOT_ID + 1)
#define FIRST_FILE (DIRECTORY + 1)
#define LIFETIME_SECONDS 60.0
/* These three are as in src/fuse/session.c. */
#define POLL_NANOSECONDS 100000
#define BACK_TO_BACK_NANOSECONDS 250000
#define QUICK_LISTING_SIZE 8192

static unsigned long files, removed;
static size_t listing_size; /* of the last reply */

static struct fuse_entry_param entry_of(fuse_ino_t inode)
{
    mode_t mode = inode < FIRST_FILE ? S_IFDIR | 0755 : S_IFREG | 0644;
    return (struct fuse_entry_param){
        .ino = inode,
        .attr = {.st_ino = inode, .st_mode = mode, .st_nlink = 1},
        .attr_timeout = LIFETIME_SECONDS,
        .entry_timeout = LIFETIME_SECONDS,
    };
}

static void on_init(void *context, struct fuse_conn_info *connection)
{
    (void)context;
    connection->want &= ~(FUSE_CAP_READDIRPLUS_AUTO | FUSE_CAP_SPLICE_READ);
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    char *end;
    unsigned long number = strtoul(name, &end, 10);
    struct fuse_entry_param entry = entry_of(parent == DIRECTORY ? FIRST_FILE + number : DIRECTORY);
    if (parent == DIRECTORY ? *end || number >= files : strcmp(name, "files") != 0)
        fuse_reply_err(request, ENOENT);
    else
        fuse_reply_entry(request, &entry);
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)file;
    struct fuse_entry_param entry = entry_of(inode);
    fuse_reply_attr(request, &entry.attr, LIFETIME_SECONDS);
}

static void on_unlink(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    (void)parent, (void)name;
    removed++;
    fuse_reply_err(request, 0);
}

static void on_rmdir(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    (void)parent, (void)name;
    fuse_reply_err(request, removed == files ? 0 : ENOTEMPTY);
}

static void on_readdirplus(fuse_req_t request, fuse_ino_t inode, size_t room, off_t offset,
                           struct fuse_file_info *file)
{
    (void)file;
    static char reply[1 << 20];
    size_t used = 0;
    if (room > sizeof(reply))
        room = sizeof(reply);
    for (unsigned long number = offset; inode == DIRECTORY && number < files; number++) {
        char name[9] = "";
        for (unsigned long rest = number, digit = 8; digit > 0; rest /= 10)
            name[--digit] = (char)('0' + rest % 10);
        struct fuse_entry_param entry = entry_of(FIRST_FILE + number);
        size_t size =
            fuse_add_direntry_plus(request, reply + used, room - used, name, &entry, number + 1);
        if (size > room - used)
            break;
        used += size;
    }
    listing_size = used;
    fuse_reply_buf(request, reply, used);
}

/* Answers INIT. libfuse before 3.17 drops a flag from that reply, which briskfs puts back. */
static void negotiate(struct fuse_session *session, struct fuse_buf *buffer)
{
    struct {
        struct fuse_out_header header;
        struct fuse_init_out init;
    } reply;
    int fd = fuse_session_fd(session), device = dup(fd), catcher[2];

    if (fuse_session_receive_buf(session, buffer) <= 0 || pipe(catcher) < 0 ||
        dup2(catcher[1], fd) < 0)
        errx(1, "cannot take INIT");
    fuse_session_process_buf(session, buffer);
    ssize_t size = read(catcher[0], &reply, sizeof(reply));
    reply.init.flags |= FUSE_PARALLEL_DIROPS;
    if (dup2(device, fd) < 0 || write(fd, &reply, size) < 0)
        err(1, "cannot answer INIT");
}

static long long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Returns at the unmount. */
static void serve(struct fuse_session *session)
{
    struct pollfd kernel = {.fd = fuse_session_fd(session), .events = POLLIN};
    struct fuse_buf buffer = {0};
    negotiate(session, &buffer);
    if (fcntl(kernel.fd, F_SETFL, O_NONBLOCK) < 0)
        err(1, "O_NONBLOCK");
    for (long long last_reply = 0, poll_until = 0; !fuse_session_exited(session);) {
        int size = fuse_session_receive_buf(session, &buffer);
        if (size > 0) {
            bool is_busy = now() - last_reply < BACK_TO_BACK_NANOSECONDS;
            listing_size = 0;
            fuse_session_process_buf(session, &buffer);
            last_reply = now();
            poll_until =
                is_busy && listing_size <= QUICK_LISTING_SIZE ? last_reply + POLL_NANOSECONDS : 0;
        } else if (size != -EAGAIN && size != -EINTR) {
            break;
        } else if (now() > poll_until) {
            poll(&kernel, 1, -1);
        } else {
            sched_yield();
        }
    }
    free(buffer.mem);
}

int main(int argc, char **argv)
{
    static const struct fuse_lowlevel_ops operations = {.init = on_init,
                                                        .lookup = on_lookup,
                                                        .getattr = on_getattr,
                                                        .unlink = on_unlink,
                                                        .rmdir = on_rmdir,
                                                        .readdirplus = on_readdirplus};
    if (argc != 3)
        errx(2, "usage: null-fs FILES MOUNTPOINT");
    files = strtoul(argv[1], NULL, 10);

    char *words[] = {argv[0], "-oallow_other,default_permissions"};
    struct fuse_args arguments = FUSE_ARGS_INIT(2, words);
    struct fuse_session *session =
        fuse_session_new(&arguments, &operations, sizeof(operations), NULL);
    if (!session || fuse_session_mount(session, argv[2]) != 0)
        errx(1, "cannot mount on %s", argv[2]);
    serve(session);
    fuse_session_unmount(session);
    fuse_session_destroy(session);
    fuse_opt_free_args(&arguments);
    return 0;
}

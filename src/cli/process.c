/*
 * The child does all of the mounting, since threads and sockets do not survive a fork. Until it
 * detaches it keeps the caller's standard error and process group: Ctrl-C reaches it, and autofs
 * knows it for one of its own.
 */
#include "process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static enum log_target log_target = LOG_TO_STDERR;
static bool debugging;
static int parent_fd = -1;

static bool stderr_is_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;

    if (!stream || fstat(STDERR_FILENO, &status) < 0)
        return false;

    AUTO_FREE char *own = xasprintf("%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return strcmp(stream, own) == 0;
}

void process_begin(void)
{
    /* Otherwise a file of the source could become standard error. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            abort();
    signal(SIGCHLD, SIG_DFL);
    if (stderr_is_journal())
        log_target = LOG_TO_JOURNAL;
    log_setup(log_target, debugging);
}

void process_set_debug(bool debug)
{
    debugging = debug;
    log_setup(log_target, debugging);
}

static bool wait_for_child(pid_t child, int channel)
{
    int status = 0;
    char byte;

    if (read(channel, &byte, 1) == 1)
        return true;
    if (waitpid(child, &status, 0) == child && WIFSIGNALED(status))
        log_error("the daemon died while mounting: %s; run it with -d to see more",
                  strsignal(WTERMSIG(status)));
    return false;
}

bool process_fork(bool *succeeded)
{
    pid_t parent = getpid();
    int channel[2];

    *succeeded = false;
    /* Whoever waits for the end of a pipe that was inherited would wait as long as the mount. */
    syscall(__NR_close_range, STDERR_FILENO + 1, ~0U, 0);
    if (pipe2(channel, O_CLOEXEC) < 0) {
        log_error("cannot make a pipe: %s; raise the limit on open files", strerror(errno));
        return false;
    }

    pid_t child = fork();
    if (child < 0)
        log_error("cannot fork: %s; raise the limit on processes, or use -f", strerror(errno));
    close(channel[child == 0 ? 0 : 1]);
    if (child != 0) {
        *succeeded = child > 0 && wait_for_child(child, channel[0]);
        close(channel[0]);
        return false;
    }
    parent_fd = channel[1];
    /* A caller that has given up must not find a mount there later. */
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    return true;
}

void process_detach(void)
{
    if (parent_fd < 0)
        return;
    prctl(PR_SET_PDEATHSIG, 0);
    setsid();
    log_target = LOG_TO_SYSLOG;
    log_setup(log_target, debugging);

    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    if (null >= 0) {
        for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
            dup2(null, fd);
        close(null);
    }
    if (write(parent_fd, "", 1) < 0)
        log_warning("the command that started this mount has gone");
    close(parent_fd);
    parent_fd = -1;
}

bool process_has_protected_hardlinks(void)
{
    int fd = open("/proc/sys/fs/protected_hardlinks", O_RDONLY | O_CLOEXEC);
    char digit;

    if (fd < 0)
        return true;

    bool off = read(fd, &digit, 1) == 1 && digit == '0';
    close(fd);
    return !off;
}

static void raise_limit(int resource)
{
    struct rlimit limit;

    if (getrlimit(resource, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(resource, &limit);
    }
}

/* Killing the daemon would break every process that uses the mount, to free a bounded cache. */
static void avoid_oom_killer(void)
{
    static const char never[] = "-1000";
    int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);

    if (fd < 0 || write(fd, never, strlen(never)) < 0)
        log_debug("not protected from the OOM killer: %s", strerror(errno));
    if (fd >= 0)
        close(fd);
}

static int open_signals(void)
{
    struct sigaction hangup;
    sigset_t ending;

    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    sigemptyset(&ending);
    sigaddset(&ending, SIGTERM);
    sigaddset(&ending, SIGINT);
    /* A blocked signal arrives even if it is ignored, which would defeat nohup. */
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
        sigaddset(&ending, SIGHUP);
    sigprocmask(SIG_BLOCK, &ending, NULL);
    return signalfd(-1, &ending, SFD_CLOEXEC | SFD_NONBLOCK);
}

int process_prepare_to_serve(struct log_complaint *complaint)
{
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_FSIZE);
    avoid_oom_killer();
    /* Each request comes with its caller's own. */
    umask(0);

    int fd = chdir("/") == 0 ? open_signals() : -1;
    if (fd < 0)
        return complain(complaint, -errno, "cannot start: %s; check this process's limits",
                        strerror(errno));
    return fd;
}

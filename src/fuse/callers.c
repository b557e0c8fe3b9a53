/*
 * Groups and capabilities are read anew for each request, since a process may change them at any
 * time. What is kept is the open status file of a few recent threads. Such a descriptor stays with
 * its thread and fails once that has gone, so a reused id never inherits anything.
 *
 * The one exception is a streak: a thread's successful removals in one directory, and the lookups
 * there that come between them, share a reading for a millisecond. That needs a thread which has no
 * group to lose or no right to change its groups, so the reading can give it nothing that it gave
 * up.
 */
#include "callers.h"

#include "proc.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RECENT_THREADS 16
#define STATUS_SIZE_MAX ((size_t)1 << 20) /* holds 65,536 groups */
#define STREAK_TIME MILLISECOND
#define SIGNAL_BIT(signal) (UINT64_C(1) << ((signal)-1))

struct streak {
    uint64_t dir;
    uint64_t until;
    struct core_caller caller; /* without credentials when there is no streak */
};

struct recent_thread {
    pid_t id; /* 0 when the slot is free */
    int status_fd;
    uint64_t start_time; /* of its process; 0 until it is needed */
    uint64_t last_use;
    struct streak streak;
};

struct frontend_callers {
    int proc_fd;
    bool server_permissions;
    uint64_t uses;
    struct recent_thread recent[RECENT_THREADS];
    char *status; /* of the thread that was read last */
    size_t status_size;
};

struct frontend_callers *callers_new(int proc_fd, bool server_permissions)
{
    struct frontend_callers *callers = xzalloc(sizeof(*callers));

    callers->proc_fd = proc_fd;
    callers->server_permissions = server_permissions;
    callers->status_size = 4096;
    callers->status = xmalloc(callers->status_size);
    return callers;
}

static void end_streak(struct recent_thread *slot)
{
    credentials_unref(slot->streak.caller.credentials);
    slot->streak = (struct streak){0};
}

static void free_slot(struct recent_thread *slot)
{
    end_streak(slot);
    if (slot->id)
        close(slot->status_fd);
    *slot = (struct recent_thread){0};
}

void callers_free(struct frontend_callers *callers)
{
    if (!callers)
        return;
    for (size_t i = 0; i < RECENT_THREADS; i++)
        free_slot(&callers->recent[i]);
    free(callers->status);
    free(callers);
}

static bool read_status(struct frontend_callers *callers, int fd)
{
    for (;;) {
        ssize_t length = pread(fd, callers->status, callers->status_size, 0);

        if (length <= 0)
            return false;
        if ((size_t)length < callers->status_size) {
            callers->status[length] = '\0';
            return true;
        }
        if (callers->status_size >= STATUS_SIZE_MAX)
            return false;
        callers->status_size *= 2;
        callers->status = xreallocarray(callers->status, callers->status_size, 1);
    }
}

/* The thread's own slot, or else the one that has been idle longest. */
static struct recent_thread *slot_for(struct frontend_callers *callers, pid_t thread)
{
    struct recent_thread *oldest = &callers->recent[0];

    for (size_t i = 0; i < RECENT_THREADS; i++) {
        struct recent_thread *slot = &callers->recent[i];
        if (slot->id == thread)
            return slot;
        if (slot->last_use < oldest->last_use)
            oldest = slot;
    }
    return oldest;
}

/* Leaves the thread's present status in `callers`, or returns NULL. */
static struct recent_thread *look_at(struct frontend_callers *callers, pid_t thread)
{
    if (thread <= 0 || callers->proc_fd < 0)
        return NULL;

    struct recent_thread *slot = slot_for(callers, thread);
    end_streak(slot);
    if (slot->id != thread || !read_status(callers, slot->status_fd)) {
        char path[32];

        free_slot(slot);
        snprintf(path, sizeof(path), "%d/status", thread);
        slot->status_fd = openat(callers->proc_fd, path, O_RDONLY | O_CLOEXEC);
        if (slot->status_fd < 0)
            return NULL;
        slot->id = thread;
        if (!read_status(callers, slot->status_fd))
            return NULL;
    }
    slot->last_use = ++callers->uses;
    return slot;
}

static uint64_t status_number(const struct frontend_callers *callers, const char *label, int base)
{
    return strtoull(proc_field(callers->status, label), NULL, base);
}

/* Takes the next number on the line. */
static bool next_id(const char **cursor, uint32_t *id)
{
    char *end;

    *cursor += strspn(*cursor, " \t");
    if (**cursor < '0' || **cursor > '9')
        return false;
    *id = strtoul(*cursor, &end, 10);
    *cursor = end;
    return true;
}

static bool has_uid(const struct frontend_callers *callers, uid_t uid)
{
    const char *cursor = proc_field(callers->status, "\nUid:");

    for (uint32_t id; next_id(&cursor, &id);)
        if (id == uid)
            return true;
    return false;
}

static struct backend_credentials *with_groups(const struct frontend_callers *callers,
                                               const struct frontend_sender *sender)
{
    const char *cursor = proc_field(callers->status, "\nGroups:");
    AUTO_FREE gid_t *groups = xreallocarray(NULL, strcspn(cursor, "\n") / 2 + 1, sizeof(*groups));
    unsigned count = 0;

    for (uint32_t id; next_id(&cursor, &id);)
        groups[count++] = id;
    return credentials_new(sender->uid, sender->gid, groups, count);
}

/* Gives the thread's slot, or NULL if the caller cannot be named. */
static struct recent_thread *identify(struct frontend_callers *callers,
                                      const struct frontend_sender *sender,
                                      struct core_caller *caller)
{
    struct recent_thread *slot = look_at(callers, sender->thread);

    /* The kernel also acts with borrowed credentials, as overlayfs does with its mounter's. */
    if (!slot || !has_uid(callers, sender->uid)) {
        *caller = (struct core_caller){
            .credentials = credentials_new(sender->uid, sender->gid, &sender->gid, 0),
            .overrides_modes = true,
        };
        return NULL;
    }
    *caller = (struct core_caller){
        .pid = (pid_t)status_number(callers, "\nTgid:", 10),
        .parent = (pid_t)status_number(callers, "\nPPid:", 10),
        .credentials = with_groups(callers, sender),
        .overrides_modes = status_number(callers, "\nCapEff:", 16) &
                           (CAP_TO_MASK(CAP_DAC_OVERRIDE) | CAP_TO_MASK(CAP_DAC_READ_SEARCH)),
    };
    if (callers->server_permissions && sender->uid == 0)
        caller->credentials->dropped_capabilities = ~status_number(callers, "\nCapEff:", 16);
    caller->start_time = slot->start_time;
    return slot;
}

void callers_identify(struct frontend_callers *callers, const struct frontend_sender *sender,
                      struct core_caller *caller)
{
    identify(callers, sender, caller);
}

/* The status must be the caller's. */
static bool may_begin_streak(const struct frontend_callers *callers,
                             const struct core_caller *caller)
{
    const struct backend_credentials *credentials = caller->credentials;
    bool has_no_group_to_lose =
        credentials->group_count == 0 ||
        (credentials->group_count == 1 && credentials->groups[0] == credentials->gid);
    bool carries_capabilities = callers->server_permissions && credentials->uid == 0;

    /* One that takes up a capability must be checked as one that overrides modes. */
    return status_number(callers, "\nCapPrm:", 16) == 0 ||
           (has_no_group_to_lose && caller->overrides_modes && !carries_capabilities);
}

bool callers_recall(struct frontend_callers *callers, const struct frontend_sender *sender,
                    uint64_t dir, uint64_t now, struct core_caller *caller)
{
    const struct recent_thread *slot = slot_for(callers, sender->thread);
    const struct backend_credentials *known = slot->streak.caller.credentials;

    if (slot->id != sender->thread || !known || known->uid != sender->uid ||
        known->gid != sender->gid || slot->streak.dir != dir || now >= slot->streak.until)
        return false;
    *caller = slot->streak.caller;
    credentials_ref(caller->credentials);
    return true;
}

void callers_identify_remover(struct frontend_callers *callers,
                              const struct frontend_sender *sender, uint64_t dir, uint64_t now,
                              struct core_caller *caller)
{
    struct recent_thread *slot = identify(callers, sender, caller);

    if (!slot)
        return;
    if (!slot->start_time)
        caller->start_time = slot->start_time = proc_start_time(callers->proc_fd, caller->pid);
    if (may_begin_streak(callers, caller)) {
        slot->streak = (struct streak){dir, now + STREAK_TIME, *caller};
        credentials_ref(caller->credentials);
    }
}

void callers_removal_failed(struct frontend_callers *callers, pid_t thread)
{
    struct recent_thread *slot = slot_for(callers, thread);

    if (slot->id == thread)
        end_streak(slot);
}

enum frontend_fate callers_fate(struct frontend_callers *callers, pid_t thread)
{
    static const uint64_t harmless_by_default =
        SIGNAL_BIT(SIGCHLD) | SIGNAL_BIT(SIGCONT) | SIGNAL_BIT(SIGSTOP) | SIGNAL_BIT(SIGTSTP) |
        SIGNAL_BIT(SIGTTIN) | SIGNAL_BIT(SIGTTOU) | SIGNAL_BIT(SIGURG) | SIGNAL_BIT(SIGWINCH);

    if (!look_at(callers, thread))
        return FATE_UNKNOWN;

    uint64_t pending =
        status_number(callers, "\nSigPnd:", 16) | status_number(callers, "\nShdPnd:", 16);
    uint64_t survived = harmless_by_default | status_number(callers, "\nSigBlk:", 16) |
                        status_number(callers, "\nSigIgn:", 16) |
                        status_number(callers, "\nSigCgt:", 16);
    /* A debugger may swallow any signal but one. */
    if (status_number(callers, "\nTracerPid:", 10))
        survived = ~SIGNAL_BIT(SIGKILL);
    return pending & ~survived ? FATE_KILLED : FATE_LIVES;
}

/*
 * FUSE sends both commands alike. The file has the call's number, and then its arguments in hex. It
 * takes the right to trace the thread. Without that, an error serves better than an endless wait.
 */
bool callers_waits_as_process(struct frontend_callers *callers, pid_t thread)
{
    char text[256];

    if (thread == 0 || !proc_read(callers->proc_fd, text, sizeof(text), "%d/syscall", thread))
        return thread != 0;

    const char *descriptor = strchr(text, ' ');
    const char *command = descriptor ? strchr(descriptor + 1, ' ') : NULL;
    return command && (uint32_t)strtoull(command, NULL, 16) != F_OFD_SETLKW;
}

static bool opens_a_path(long call)
{
#ifdef SYS_open
    if (call == SYS_open || call == SYS_creat)
        return true;
#endif
    return call == SYS_openat || call == __NR_openat2 || call == SYS_execve || call == SYS_execveat;
}

/*
 * FUSE sends both alike. Opening a handle takes a capability, so only a thread that has it is
 * looked at. Of the callers that cannot be named, root is taken to have it.
 */
enum core_open_way callers_way_of_open(struct frontend_callers *callers,
                                       const struct frontend_sender *sender)
{
    char text[32], *end;

    if (!look_at(callers, sender->thread))
        return sender->uid == 0 ? OPEN_MAYBE_BY_HANDLE : OPEN_BY_PATH;
    if (!(status_number(callers, "\nCapEff:", 16) & CAP_TO_MASK(CAP_DAC_READ_SEARCH)))
        return OPEN_BY_PATH;
    if (!proc_read(callers->proc_fd, text, sizeof(text), "%d/syscall", sender->thread))
        return OPEN_MAYBE_BY_HANDLE;

    long call = strtol(text, &end, 10);
    /* The file says "running" until the thread has gone to sleep. */
    if (end == text)
        return OPEN_NOT_KNOWN_YET;
    return opens_a_path(call) ? OPEN_BY_PATH : OPEN_MAYBE_BY_HANDLE;
}

/*
 * Whose rights a worker has. A root daemon gives each thread its caller's user and groups, and no
 * capabilities unless the caller is root and has them. The C library's wrappers would change every
 * thread, so these are raw system calls.
 */
#include "internal.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/fsuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifdef SYS_setgroups32
#define SETGROUPS SYS_setgroups32
#define SETRESGID SYS_setresgid32
#else
#define SETGROUPS SYS_setgroups
#define SETRESGID SYS_setresgid
#endif

#define NOGROUP 65534

int identity_setup(struct local *local)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    int count = getgroups(0, NULL);

    if (count < 0)
        return -errno;
    AUTO_FREE gid_t *groups = xreallocarray(NULL, count, sizeof(*groups));
    if (getgroups(count, groups) < 0)
        return -errno;
    local->daemon = credentials_new(geteuid(), getegid(), groups, count);
    local->acts_as_callers = geteuid() == 0;
    return result_of(syscall(SYS_capget, &header, local->capabilities));
}

static struct backend_credentials *copy_of(const struct backend_credentials *credentials)
{
    struct backend_credentials *copy = credentials_new(
        credentials->uid, credentials->gid, credentials->groups, credentials->group_count);

    copy->dropped_capabilities = credentials->dropped_capabilities;
    return copy;
}

struct local_worker *worker_new(void *local)
{
    struct local_worker *worker = xzalloc(sizeof(*worker));

    worker->local = local;
    worker->identity = copy_of(worker->local->daemon);
    worker->has_own_umask = unshare(CLONE_FS) == 0;
    return worker;
}

void worker_free(struct local_worker *worker)
{
    credentials_unref(worker->identity);
    free(worker);
}

static bool drop_capabilities(struct local_worker *worker, uint64_t dropped)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];

    if (worker->dropped_capabilities == dropped)
        return true;
    for (size_t i = 0; i < ARRAY_SIZE(sets); i++) {
        sets[i] = worker->local->capabilities[i];
        sets[i].effective &= ~(uint32_t)(dropped >> (32 * i));
    }
    if (syscall(SYS_capset, &header, sets) < 0)
        return false;
    worker->dropped_capabilities = dropped;
    return true;
}

/*
 * A FUSE mount without allow_other admits a thread whose real, effective and saved ids are all its
 * owner's. Of those, the saved group is the one that gives a user no hold on the thread.
 */
static bool set_saved_group(const struct backend_credentials *credentials, gid_t own)
{
    gid_t other = credentials->gid != own ? credentials->gid : NOGROUP;

    return syscall(SETRESGID, -1, -1, credentials->uid == 0 ? own : other) == 0;
}

static bool set_ids(const struct backend_credentials *credentials,
                    const struct backend_credentials *daemon)
{
    if (!set_saved_group(credentials, daemon->gid))
        return false;
    /* A user namespace may forbid this. Root is no stronger for keeping the daemon's groups. */
    if (syscall(SETGROUPS, credentials->group_count, credentials->groups) < 0 &&
        credentials->uid != 0)
        return false;
    setfsgid(credentials->gid);
    setfsuid(credentials->uid);
    /* They report no errors, but an invalid id reads the current one. */
    return (gid_t)setfsgid(-1) == credentials->gid && (uid_t)setfsuid(-1) == credentials->uid;
}

int become(struct local_worker *worker, const struct backend_credentials *credentials)
{
    if (!worker->local->acts_as_callers ||
        (worker->identity && credentials_equal(worker->identity, credentials)))
        return 0;
    credentials_unref(worker->identity);
    worker->identity = NULL;
    if (!drop_capabilities(worker, 0) || !set_ids(credentials, worker->local->daemon) ||
        !drop_capabilities(worker,
                           credentials->uid == 0 ? credentials->dropped_capabilities : UINT64_MAX))
        return -EACCES;
    worker->identity = copy_of(credentials);
    return 0;
}

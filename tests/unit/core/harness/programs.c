/* Each program makes the calls that the real one does, in the same order. */
#include "programs.h"

#include "server.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define FIRST_PID 100

static void **owned;
static size_t owned_count;

static void *own(size_t size)
{
    owned = xreallocarray(owned, owned_count + 1, sizeof(*owned));
    return owned[owned_count++] = xzalloc(size);
}

void programs_stop(void)
{
    while (owned_count > 0)
        free(owned[--owned_count]);
}

struct process *process_new(uid_t uid)
{
    struct process *process = own(sizeof(*process));

    process->pid = process->thread = FIRST_PID + (pid_t)owned_count;
    process->start_time = owned_count;
    process->uid = process->gid = uid;
    list_init(&process->streams);
    return process;
}

struct process *thread_new(struct process *leader)
{
    struct process *thread = process_new(leader->uid);

    thread->pid = leader->pid;
    thread->thread = leader->pid ? thread->thread : 0;
    thread->start_time = leader->start_time;
    thread->parent = leader->parent;
    thread->leader = leader;
    return thread;
}

struct process *child_new(struct process *parent)
{
    struct process *child = process_new(parent->uid);

    child->parent = parent;
    child->umask = parent->umask;
    return child;
}

static void run_job(void *argument)
{
    struct core_job *job = argument;

    job->result = job->run(job->process, job->path);
    event_set(&job->ended);
}

struct core_job *job_start(struct process *process, program *run, const char *path)
{
    struct core_job *job = own(sizeof(*job));

    job->process = process;
    job->run = run;
    snprintf(job->path, sizeof(job->path), "%s", path);
    fiber_spawn(run_job, job);
    return job;
}

int job_wait(struct core_job *job)
{
    event_await(&job->ended);
    return job->result;
}

int read_rest(struct stream *stream, unsigned batch)
{
    int result;

    while ((result = sys_getdents(stream, batch)) > 0)
        require(stream->names.count <= 4 * store.file_count + 100, "P2: a pass does not end");
    return result;
}

int list_names(struct process *process, const char *path, struct names *names)
{
    struct stream stream;
    int error = sys_opendir(process, path, &stream);

    *names = (struct names){0};
    if (error)
        return error;
    error = read_rest(&stream, BATCH);
    *names = stream.names;
    stream.names = (struct names){0};
    sys_closedir(&stream);
    return error;
}

static char *join(const char *dir, const char *name)
{
    return xasprintf("%s%s%s", dir, *dir ? "/" : "", name);
}

/* Returns the number of names plus what `visit` returns for each, or the first error. */
static int visit_names(struct process *process, const char *path, program *visit)
{
    AUTO_FREE char *dir = xstrdup(path);
    struct names names;
    int error = list_names(process, dir, &names), total = (int)names.count;

    for (size_t i = 0; visit && i < names.count; i++) {
        AUTO_FREE char *child = join(dir, names.items[i]);
        int result = visit(process, child);
        if (result > 0)
            total += result;
        else if (!error)
            error = result;
    }
    names_clear(&names);
    return error ? error : total;
}

static void begin_walk(struct process *process)
{
    if (!process->walk_began.step)
        process->walk_began = moment_now();
}

int run_stat(struct process *process, const char *path)
{
    return sys_stat(process, path, NULL);
}

int run_ls(struct process *process, const char *path)
{
    return visit_names(process, path, NULL);
}

int run_ls_l(struct process *process, const char *path)
{
    return visit_names(process, path, run_stat);
}

int run_du(struct process *process, const char *path)
{
    AUTO_FREE char *own_path = xstrdup(path);
    struct backend_attr attr;
    int error = sys_stat(process, own_path, &attr);

    begin_walk(process);
    return error || !S_ISDIR(attr.mode) ? error : visit_names(process, own_path, run_du);
}

static const char *xattr_name(void)
{
    return server.personality.xattrs & XATTRS_POSIX_ACLS ? XATTR_ACCESS_ACL : "user.a";
}

int run_getfattr_r(struct process *process, const char *path)
{
    AUTO_FREE char *own_path = xstrdup(path);
    struct backend_attr attr;
    int result = sys_stat(process, own_path, &attr);

    begin_walk(process);
    if (result == 0)
        result = sys_getxattr(process, own_path, xattr_name());
    if (result < 0 && result != -ENODATA)
        return result;
    return S_ISDIR(attr.mode) ? visit_names(process, own_path, run_getfattr_r) : 0;
}

int run_setfattr(struct process *process, const char *path)
{
    return sys_setxattr(process, path, xattr_name());
}

int run_rm_all(struct process *process, const char *path)
{
    int result = visit_names(process, path, sys_unlink);

    return result < 0 ? result : 0;
}

static void remove_contents(struct process *process, const char *dir)
{
    struct stream stream;

    /* The first look only asks whether it is empty. */
    if (sys_opendir(process, dir, &stream) < 0)
        return;
    sys_getdents(&stream, BATCH);
    sys_closedir(&stream);
    if (sys_opendir(process, dir, &stream) < 0)
        return;
    stream.is_reopened = true;
    read_rest(&stream, BATCH);
    for (size_t i = 0; i < stream.names.count; i++) {
        AUTO_FREE char *child = join(dir, stream.names.items[i]);
        run_rm_r(process, child);
    }
    sys_closedir(&stream);
}

int run_rm_r(struct process *process, const char *path)
{
    AUTO_FREE char *own_path = xstrdup(path);

    begin_walk(process);
    /* The real one has the type from the listing, and this needs no request either. */
    int error = sys_unlink(process, own_path);
    if (error != -EISDIR)
        return error;
    remove_contents(process, own_path);
    return sys_rmdir(process, own_path);
}

int run_sync_dir(struct process *process, const char *path)
{
    struct stream stream;
    int error = sys_opendir(process, path, &stream);

    if (error)
        return error;
    error = sys_fsyncdir(&stream);
    sys_closedir(&stream);
    return error;
}

int write_file(struct process *process, const char *path, const char *contents)
{
    struct descriptor file;
    int error = sys_open(process, path, O_WRONLY | O_CREAT | O_TRUNC, &file);

    if (error)
        return error;
    error = *contents ? sys_write(&file, contents) : 0;

    int close_error = sys_close(&file);
    return error ? error : close_error;
}

int run_touch(struct process *process, const char *path)
{
    return write_file(process, path, "");
}

int read_file(struct process *process, const char *path, char *contents)
{
    struct descriptor file;
    int error = sys_open(process, path, O_RDONLY, &file);

    if (error)
        return error;
    error = sys_read(&file, contents);
    sys_close(&file);
    return error;
}

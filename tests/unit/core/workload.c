/* Random commands on a few directories and names, so that processes keep running into each other.
 */
#include "workload.h"

#include "harness/world.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define COMMANDS 12
#define FILES_MAX 40
#define HOT_FILES 4

static const char *const directories[] = {"a", "a", "a",    "a/d0",   "a/d1",  "a/d0/d0",
                                          "b", "b", "b/d0", "sticky", "alices"};
static const char *focus; /* where most of this seed's commands go */
static struct process *running[SHELLS_MAX];
static unsigned shells_running, serial;

static const char *random_dir(void)
{
    return random_percent(50) ? focus : directories[random_below(ARRAY_SIZE(directories))];
}

static char *random_file(void)
{
    bool is_linked = scenario.storm || (scenario.links && random_percent(85));
    const char *dir = !is_linked ? random_dir() : random_percent(70) ? focus : "b";
    unsigned number = random_below(is_linked || random_percent(50) ? HOT_FILES : FILES_MAX);

    return xasprintf("%s/f%u", dir, number);
}

static void think(void)
{
    if (!scenario.storm && random_percent(5))
        pass_time(random_below(random_percent(90) ? 5 * SECOND : 90 * SECOND));
    else if (random_percent(50))
        pass_time(random_below(4 * scenario.latency));
}

static int list_slowly(struct process *process, const char *path, bool deleting)
{
    struct stream stream;
    unsigned batch = 1 + random_below(BATCH), rewinds = random_percent(25);
    size_t deleted = 0;
    int result = sys_opendir(process, path, &stream);

    if (result)
        return result;
    stream.overshoot = random_below(4);
    think();
    while ((result = sys_getdents(&stream, batch)) >= 0) {
        for (; deleting && deleted < stream.names.count; deleted++)
            sys_unlink(process, text("%s/%s", path, stream.names.items[deleted]));
        if (rewinds > 0 && (result == 0 || random_percent(10))) {
            rewinds = deleted = 0;
            sys_seekdir(&stream, 0);
        } else if (result == 0 || random_percent(2)) {
            break;
        }
        if (random_percent(20))
            think();
    }
    sys_closedir(&stream);
    return result;
}

static int browse(struct process *process, const char *path)
{
    return list_slowly(process, path, false);
}

static int delete_while_listing(struct process *process, const char *path)
{
    /* A deleter that starts over continues its walk. */
    process->walk_began = moment_now();
    return list_slowly(process, path, true);
}

/* The names come back while their removals are still on their way. */
static int empty_and_refill(struct process *process, const char *path)
{
    struct process *filler = random_percent(50) ? process : process_new(BOB);

    run_rm_all(process, path);
    for (unsigned i = FILES_MAX; i > 0; i -= 1 + random_below(i < 8 ? i : 8))
        write_file(filler, text("%s/f%u", path, i - 1), "again");
    return run_ls(filler, path);
}

static int empty_and_sync(struct process *process, const char *path)
{
    run_rm_all(process, path);
    run_sync_dir(process, path);
    return 0;
}

static int rename_dir(struct process *process, const char *path)
{
    return sys_rename(process, path, random_dir());
}

static int rename_file(struct process *process, const char *path)
{
    AUTO_FREE char *target = random_file();

    return sys_rename(process, path, target);
}

static int link_file(struct process *process, const char *path)
{
    AUTO_FREE char *target = random_file();

    return sys_link(process, path, target);
}

static int overwrite(struct process *process, const char *path)
{
    AUTO_FREE char *contents = xasprintf("version %u", ++serial);

    return write_file(process, path, contents);
}

static int change_mode(struct process *process, const char *path)
{
    struct backend_attr attr = {.mode = random_percent(50) ? 0666 : 0777};

    return sys_setattr(process, path, SET_MODE, &attr);
}

static int truncate_file(struct process *process, const char *path)
{
    return sys_setattr(process, path, SET_SIZE, &(struct backend_attr){.size = random_below(4)});
}

static int create_exclusively(struct process *process, const char *path)
{
    struct descriptor file;
    int error = sys_open(process, path, O_WRONLY | O_CREAT | O_EXCL, &file);

    return error ? error : sys_close(&file);
}

/* Its link count falls and rises while others use its other names. */
static int relink(struct process *process, const char *path)
{
    AUTO_FREE char *other = random_file();

    sys_unlink(process, other);
    return sys_link(process, path, other);
}

static int edit_once(struct descriptor *file, const char *dir)
{
    char contents[CONTENTS_MAX];
    struct backend_attr attr;

    switch (random_below(8)) {
    case 0:
        return sys_fsync(file);
    case 1:
        return run_sync_dir(file->process, random_percent(70) ? dir : "");
    case 2:
        return sys_fstat(file, &attr);
    case 3:
    case 4:
        return sys_read(file, contents);
    default:
        return sys_pwrite(file, text("<%u: an edit of %u>", ++serial, (unsigned)file->process->pid),
                          random_below(CONTENTS_MAX / 2));
    }
}

static int edit(struct process *process, const char *path)
{
    AUTO_FREE char *dir = xasprintf("%.*s", (int)(strrchr(path, '/') - path), path);
    struct descriptor file;
    int error = sys_open(process, path, O_RDWR | O_CREAT, &file);

    if (error)
        return error;
    for (unsigned round = 2 + random_below(8); round > 0; round--) {
        edit_once(&file, dir);
        if (random_percent(20))
            think();
    }
    return sys_close(&file);
}

/* P8: "private" is Alice's alone, whatever she has left in the caches or linked elsewhere. */
static int enter_private(struct process *process, const char *public_path)
{
    AUTO_FREE char *path = xasprintf("private/f%u", (unsigned)random_below(2));
    char contents[CONTENTS_MAX];
    uint64_t choice = random_below(4);
    int result = choice == 0   ? run_ls_l(process, "private")
                 : choice == 1 ? sys_link(process, path, public_path)
                               : read_file(process, path, contents);

    require(result < 0 || process->uid != BOB || scenario.lie_percent,
            "P8: Bob gets into Alice's private directory");
    return result;
}

/* A walker that stops for a while in each directory, as one does that writes to a pipe. */
static int walk_slowly(struct process *process, const char *path)
{
    struct names names;

    if (!process->walk_began.step)
        process->walk_began = moment_now();
    int error = list_names(process, path, &names);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *child = xasprintf("%s%s%s", path, *path ? "/" : "", names.items[i]);

        if (names.items[i][0] == 'f' || strlen(child) > 16)
            continue;
        if (random_percent(40))
            pass_time(random_below(400 * MILLISECOND));
        walk_slowly(process, child);
    }
    names_clear(&names);
    return error;
}

static int walk_everything(struct process *process, const char *path)
{
    return walk_slowly(process, random_percent(50) ? "" : path);
}

/* P7: whatever happens to its names through the mount, an open file stays usable. */
static int hold_open(struct process *process, const char *path)
{
    struct descriptor file;
    char contents[CONTENTS_MAX];
    int error = sys_open(process, path, O_RDWR | (random_percent(50) ? O_CREAT : 0), &file);

    if (error)
        return error;
    if (random_percent(30))
        sys_unlink(process, path);
    for (unsigned round = 1 + random_below(4); round > 0 && !error; round--) {
        struct backend_attr attr;
        pass_time(random_below(60 * scenario.latency));
        error = random_percent(50) ? sys_read(&file, contents) : sys_write(&file, "held");
        if (!error)
            error = sys_fstat(&file, &attr);
        require(!error || error == -EINTR || !kernel.core || scenario.second_client ||
                    scenario.failure_percent || scenario.lie_percent,
                "P7: the open file %s, inode %ju, gives %d", path,
                (uintmax_t)file.inode->attr.inode, error);
    }
    sys_close(&file);
    return 0;
}

static int read_twice(struct process *process, const char *path)
{
    char contents[CONTENTS_MAX];

    read_file(process, path, contents);
    think();
    return read_file(process, path, contents);
}

/* The removals happen under a lock, which must not be given up before they are done. */
static int empty_under_lock(struct process *process, const char *path)
{
    struct descriptor lock;
    int error = sys_open(process, "lock", O_RDWR | O_CREAT, &lock);

    if (error)
        return error;
    if (sys_lock(&lock, F_WRLCK, false) == 0)
        run_rm_all(process, path);
    if (random_percent(50))
        sys_lock(&lock, F_UNLCK, false);
    sys_close(&lock);
    return 0;
}

static int remove_with_two_threads(struct process *process, const char *path)
{
    struct core_job *helper = job_start(thread_new(process), run_rm_r, path);

    helper->process->walk_began = process->walk_began = moment_now();
    int result = run_rm_r(process, path);
    job_wait(helper);
    return result;
}

static const struct command {
    program *run;
    unsigned weight;
    bool takes_dir;
} commands[] = {
    {run_ls, 8, true},
    {run_ls_l, 3, true},
    {browse, 10, true},
    {run_du, 3, true},
    {run_rm_r, 4, true},
    {run_rm_all, 3, true},
    {empty_and_refill, 3, true},
    {empty_and_sync, 1, true},
    {delete_while_listing, 3, true},
    {run_sync_dir, 1, true},
    {sys_mkdir, 6, true},
    {sys_rmdir, 2, true},
    {rename_dir, 2, true},
    {run_stat, 10, false},
    {overwrite, 10, false},
    {sys_unlink, 8, false},
    {rename_file, 8, false},
    {link_file, 3, false},
    {sys_symlink, 1, false},
    {sys_mkfifo, 1, false},
    {change_mode, 1, false},
    {hold_open, 6, false},
    {read_twice, 8, false},
    {empty_under_lock, 1, true},
    {remove_with_two_threads, 2, true},
    {ctl_refresh, 1, true},
    {truncate_file, 3, false},
    {create_exclusively, 3, false},
    {relink, 3, false},
    {edit, 8, false},
    {enter_private, 3, false},
    {walk_everything, 2, true},
    {run_getfattr_r, 4, true},
    {run_setfattr, 6, false},
};

static const struct command storm_commands[] = {
    {overwrite, .weight = 10}, {truncate_file, .weight = 4}, {read_twice, .weight = 4},
    {hold_open, .weight = 4},  {relink, .weight = 10},       {rename_file, .weight = 3},
    {run_stat, .weight = 6},
};

static const struct command *random_command(void)
{
    const struct command *table = scenario.storm ? storm_commands : commands;
    size_t count = scenario.storm ? ARRAY_SIZE(storm_commands) : ARRAY_SIZE(commands);

    for (;;) {
        const struct command *command = &table[random_below(count)];
        if (scenario.links && command->takes_dir && random_percent(85))
            continue;
        if (random_below(10) < command->weight)
            return command;
    }
}

bool is_ordinary(int result)
{
    static const int errors[] = {ENOENT, EEXIST, ENOTEMPTY, ENOTDIR, EISDIR, ELOOP,
                                 EINVAL, EACCES, EPERM,     ESTALE,  EINTR,  EBUSY};

    for (size_t i = 0; i < ARRAY_SIZE(errors); i++)
        if (result == -errors[i])
            return true;
    return result >= 0;
}

static int run_shell(struct process *shell, const char *unused)
{
    unsigned slot = shells_running++;

    (void)unused;
    for (unsigned i = 0; i < COMMANDS; i++) {
        const struct command *command = random_command();
        AUTO_FREE char *path = command->takes_dir ? xstrdup(random_dir()) : random_file();

        think();
        running[slot] = child_new(shell);
        if (random_percent(scenario.nameless_percent))
            running[slot]->pid = running[slot]->thread = 0;
        int result = command->run(running[slot], path);
        require(is_ordinary(result) || scenario.failure_percent || scenario.lie_percent ||
                    !kernel.core,
                "with no fault injected, pid %d gets %d on %s", running[slot]->pid, result, path);
    }
    running[slot] = NULL;
    return 0;
}

static void replace_remotely(const char *path)
{
    remote_write("draft", text("draft %u", ++serial));
    remote_rename("draft", path);
}

static void change_remotely(void)
{
    AUTO_FREE char *file = random_file();
    AUTO_FREE char *other = random_file();
    const char *dir = random_dir();
    uint64_t choice = random_below(scenario.storm ? 85 : 100);

    if (choice < (scenario.links ? 20 : 3))
        remote_link(file, other);
    else if (choice < (scenario.links ? 30 : 6))
        replace_remotely(file);
    else if (choice < 40)
        remote_write(file, text("remote %u", ++serial));
    else if (choice < 65)
        remote_remove(file);
    else if (choice < 85)
        remote_rename(file, other);
    else if (choice < 91)
        remote_mkdir(dir);
    else if (choice < 94)
        remote_remove(dir);
    else if (choice < 97)
        remote_fill(dir, random_below(FILES_MAX));
    else
        remote_rename(dir, random_dir());
}

static int disturb(struct process *unused, const char *path)
{
    (void)unused;
    (void)path;
    for (unsigned i = 0; i < 4 * COMMANDS; i++) {
        struct process *victim;

        pass_time(random_below(scenario.storm || random_percent(90) ? 20 * scenario.latency
                                                                    : 3 * SECOND));
        if (scenario.second_client)
            change_remotely();
        if (scenario.kills && random_percent(30) &&
            (victim = running[random_below(scenario.shells)]))
            kernel_kill(victim);
        if (scenario.ends_abruptly && random_percent(5)) {
            kernel_abort();
            break;
        }
        if (random_percent(3))
            kernel_drop_caches();
        if (server.personality.buffered && random_percent(10))
            server_restart();
    }
    return 0;
}

static void build_tree(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(directories); i++)
        if (!store_resolve(directories[i]))
            remote_fill(directories[i], random_below(strchr(directories[i], '/') ? 14 : FILES_MAX));
    for (unsigned i = 0; scenario.links && i < 2 * HOT_FILES; i++) {
        AUTO_FREE char *file = random_file();
        AUTO_FREE char *other = random_file();

        remote_remove(other);
        remote_link(file, other);
    }
    remote_fill("private", 2);
    remote_chmod("private", 0700, ALICE, ALICE);
    remote_chmod("sticky", 01777, 0, 0);
    remote_chmod("alices", 0755, ALICE, ALICE);
    if (random_percent(70))
        pass_time(STILL);
}

void run_workload(void)
{
    static const uid_t users[] = {ALICE, ALICE, BOB, 0};
    struct core_job *jobs[SHELLS_MAX];
    unsigned count = scenario.shells;

    shells_running = serial = 0;
    memset(running, 0, sizeof(running));
    focus = directories[random_below(ARRAY_SIZE(directories))];
    build_tree();
    for (unsigned i = 0; i < count; i++)
        jobs[i] = job_start(process_new(users[random_below(ARRAY_SIZE(users))]), run_shell, "");

    struct core_job *disturber = job_start(NULL, disturb, "");
    for (unsigned i = 0; i < count; i++)
        job_wait(jobs[i]);
    job_wait(disturber);
}

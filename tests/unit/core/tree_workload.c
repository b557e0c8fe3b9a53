/* Random commands that make new trees and work in them, and some beside them, for create=eager. */
#include "workload.h"

#include "harness/world.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#define COMMANDS 40
#define TREE_SHELLS_MAX 4
#define DISTURBANCES 400
#define NAMES 5

/* A tree that is in the way is given up, and the next one has a new name. */
static unsigned trees[2], tree_count;
static struct process *running[TREE_SHELLS_MAX];
static unsigned shells_running, shells_ended, serial;
static int floods_left;
static unsigned pause_percent, wait_percent; /* of commands; both let a tree be sent */

static char *top_of(unsigned tree)
{
    return xasprintf("%st%u", tree % 2 ? "old/" : "", tree);
}

static unsigned *random_tree(const struct process *process)
{
    return &trees[(process->uid == BOB) != random_percent(12)];
}

static char *random_dir(const struct process *process)
{
    static const char *const below[] = {"", "", "", "/d0", "/d0", "/d1", "/d0/d0"};
    AUTO_FREE char *top = top_of(*random_tree(process));

    return xasprintf("%s%s", top, below[random_below(ARRAY_SIZE(below))]);
}

static char *random_file(const struct process *process)
{
    AUTO_FREE char *dir = random_dir(process);

    return xasprintf("%s/f%u", dir, (unsigned)random_below(random_percent(50) ? 2 : NAMES));
}

static char *old_file(void)
{
    return xasprintf("old/f%u", (unsigned)random_below(NAMES));
}

/* Mostly near one of the times at which the core sends a creation or ends a tree. */
static void think(void)
{
    static const uint64_t delays[] = {200 * MILLISECOND, 200 * MILLISECOND, 200 * MILLISECOND,
                                      SECOND, 3 * SECOND};

    if (random_percent(pause_percent)) {
        uint64_t delay = delays[random_below(ARRAY_SIZE(delays))];

        pass_time(
            delay - 20 * MILLISECOND +
            random_below(random_percent(70) ? 10 * scenario.latency + 20 * MILLISECOND : delay));
    } else if (random_percent(30)) {
        pass_time(random_below(4 * scenario.latency));
    }
}

static int overwrite(struct process *process, const char *path)
{
    AUTO_FREE char *contents = xasprintf("version %u", ++serial);

    return write_file(process, path, contents);
}

static int change_mode(struct process *process, const char *path)
{
    static const uint32_t modes[] = {0777, 0777, 0755, 0755, 0700, 0700, 0711, 0555};

    return sys_setattr(process, path, SET_MODE,
                       &(struct backend_attr){.mode = modes[random_below(ARRAY_SIZE(modes))]});
}

static int change_times(struct process *process, const char *path)
{
    static const unsigned sets[] = {SET_ATIME | SET_MTIME, SET_ATIME | SET_MTIME, SET_MTIME,
                                    SET_ATIME_NOW | SET_MTIME_NOW};
    struct backend_attr attr = {.atime.seconds = ++serial};

    attr.mtime = (struct backend_file_time){++serial, 7};
    return sys_setattr(process, path, sets[random_below(ARRAY_SIZE(sets))], &attr);
}

static int change_owner(struct process *process, const char *path)
{
    return sys_setattr(process, path, SET_UID | SET_GID,
                       &(struct backend_attr){.uid = process->uid, .gid = process->gid});
}

static int set_id_bit(struct process *process, const char *path)
{
    return sys_setattr(process, path, SET_MODE, &(struct backend_attr){.mode = S_ISUID | 0755});
}

/* As tar does, with the attributes of a directory after all that is in it. */
static int unpack(struct process *process, const char *path)
{
    int error = sys_mkdir(process, path);

    for (unsigned i = 0; !error && i < NAMES; i += 1 + random_below(2)) {
        AUTO_FREE char *file = xasprintf("%s/f%u", path, i);

        if (overwrite(process, file) == 0 && random_percent(30))
            change_times(process, file);
    }
    for (unsigned i = 0; !error && i < 2 && !strstr(path, "/d1") && !strstr(path, "d0/d0"); i++) {
        AUTO_FREE char *dir = xasprintf("%s/d%u", path, i);

        if (random_percent(70))
            unpack(process, dir);
    }
    if (!error && random_percent(30))
        change_times(process, path);
    return error;
}

static int start_tree(struct process *process, const char *unused)
{
    unsigned *tree = random_tree(process);
    AUTO_FREE char *top = top_of(*tree = tree_count++);

    (void)unused;
    return unpack(process, top);
}

static int remove_tree(struct process *process, const char *unused)
{
    AUTO_FREE char *top = top_of(*random_tree(process));
    int result = run_rm_r(process, top);

    (void)unused;
    return result ? result : unpack(child_new(process), top);
}

static int publish_tree(struct process *process, const char *unused)
{
    unsigned *tree = random_tree(process), name = tree_count++;
    AUTO_FREE char *top = top_of(*tree);
    AUTO_FREE char *final = top_of(name);
    int error = sys_rename(process, top, final);

    (void)unused;
    *tree = error ? *tree : name;
    return error;
}

static int sync_all(struct process *process, const char *unused)
{
    AUTO_FREE char *top = top_of(*random_tree(process));

    (void)unused;
    return ctl_sync(process, random_percent(70) ? "" : top);
}

static int rename_dir(struct process *process, const char *path)
{
    AUTO_FREE char *target = random_dir(process);

    return sys_rename(process, path, target);
}

static int rename_file(struct process *process, const char *path)
{
    AUTO_FREE char *target = random_file(process);

    return sys_rename(process, path, target);
}

/* As an editor or git does. */
static int replace_file(struct process *process, const char *path)
{
    AUTO_FREE char *temporary = xasprintf("%s.tmp", path);
    int error = overwrite(process, temporary);

    return error ? error : sys_rename(process, temporary, path);
}

/* The original must outlast the copy, whatever becomes of the copy's name. */
static int move_by_copying(struct process *process, const char *path)
{
    AUTO_FREE char *copy = xasprintf("%s.copy", path);
    int error = overwrite(process, copy);

    if (!error)
        error = sys_unlink(process, path);
    return error ? error : rename_file(process, copy);
}

/* Another client gets at the file after it has been sent, and before it is changed again. */
static int change_twice(struct process *process, const char *path)
{
    int error = overwrite(process, path);

    if (error)
        return error;
    pass_time(200 * MILLISECOND + random_below(20 * scenario.latency));
    if (scenario.second_client && random_percent(50))
        remote_write(path, text("remote %u", ++serial));
    else if (scenario.second_client && remote_write("theirs", "replaced"))
        remote_rename("theirs", path);
    return random_percent(50) ? sys_unlink(process, path) : overwrite(process, path);
}

static int link_file(struct process *process, const char *path)
{
    AUTO_FREE char *target = random_file(process);

    if (random_percent(50))
        sys_unlink(process, target);
    return sys_link(process, path, target);
}

static int make_symlink(struct process *process, const char *path)
{
    char contents[CONTENTS_MAX];

    if (random_percent(30))
        sys_unlink(process, path);
    sys_symlink(process, path);
    think();
    return sys_readlink(process, path, contents);
}

static int truncate_file(struct process *process, const char *path)
{
    return sys_setattr(process, path, SET_SIZE, &(struct backend_attr){.size = random_below(20)});
}

static int read_back(struct process *process, const char *path)
{
    char contents[CONTENTS_MAX];

    return read_file(process, path, contents);
}

static int append(struct process *process, const char *path)
{
    struct descriptor file;
    struct backend_attr attr;
    int error = sys_open(process, path, O_WRONLY | O_CREAT | O_APPEND, &file);

    if (error)
        return error;
    if (sys_fstat(&file, &attr) == 0 && attr.size < CONTENTS_MAX / 2)
        sys_pwrite(&file, text("+%u", ++serial), attr.size);
    return sys_close(&file);
}

static void edit_once(struct descriptor *file, const char *path)
{
    char contents[CONTENTS_MAX];
    struct backend_attr attr;
    uint64_t choice = random_below(10);

    if (choice == 0 && random_percent(4 * wait_percent))
        sys_fsync(file);
    else if (choice == 1 && random_percent(wait_percent))
        sys_lock(file, F_WRLCK, false);
    else if (choice == 2 && random_percent(50))
        sys_unlink(file->process, path);
    else if (choice == 3)
        sys_fstat(file, &attr);
    else if (choice < 6)
        sys_read(file, contents);
    else
        sys_pwrite(file, text("<%u>", ++serial), random_below(CONTENTS_MAX / 2));
}

static int edit(struct process *process, const char *path)
{
    struct descriptor file;
    int flags = random_percent(wait_percent) ? O_SYNC : random_percent(20) ? O_EXCL : 0;
    int error = sys_open(process, path, O_RDWR | O_CREAT | flags, &file);

    if (error)
        return error;
    for (unsigned round = 2 + random_below(6); round > 0; round--) {
        edit_once(&file, path);
        think();
    }
    return sys_close(&file);
}

/* Past the size of a draft, and back again. */
static int outgrow(struct process *process, const char *path)
{
    struct descriptor file;
    int error = sys_open(process, path, O_RDWR | O_CREAT, &file);

    if (error)
        return error;
    edit_once(&file, path);
    sys_write_zeros(&file, 4 * MEBIBYTE, 1);
    sys_pwrite(&file, text("<%u>", ++serial), random_below(CONTENTS_MAX / 2));
    think();
    if (random_percent(70))
        truncate_file(process, path);
    return sys_close(&file);
}

/* So that the others run short of memory. It would take too many calls on most servers. */
static int flood(struct process *process, const char *path)
{
    int error = 0;

    for (unsigned i = 0; !error && i < 18 && floods_left > 0; i++, floods_left--) {
        AUTO_FREE char *name = xasprintf("%s/big%u", path, i);
        struct descriptor file;

        if ((error = sys_open(process, name, O_WRONLY | O_CREAT, &file)))
            break;
        sys_write_zeros(&file, 4 * MEBIBYTE - 1, 1);
        error = sys_close(&file);
    }
    return error;
}

static int change_outside(struct process *process, const char *path)
{
    AUTO_FREE char *old = old_file();

    switch (random_below(8)) {
    case 0:
        return sys_rename(process, path, old);
    case 1:
        return sys_rename(process, old, path);
    case 2:
        return random_percent(50) ? sys_link(process, path, old) : sys_link(process, old, path);
    case 3:
        return sys_unlink(process, old);
    case 4:
        return run_rm_all(process, "bulk");
    default:
        return overwrite(process, old);
    }
}

/* The lock is given up, or a file that was open before is written, after work in a tree. */
static int work_under_lock(struct process *process, const char *path)
{
    struct descriptor lock;
    int error = sys_open(process, "lock", O_RDWR | O_CREAT, &lock);

    if (error)
        return error;
    /* All processes without an id would be one owner. */
    if (process->pid)
        sys_lock(&lock, F_WRLCK, false);
    overwrite(process, path);
    if (random_percent(50))
        sys_lock(&lock, F_UNLCK, false);
    else
        sys_write(&lock, "done");
    sys_close(&lock);
    return 0;
}

static const struct command {
    program *run;
    unsigned weight;
    bool takes_dir;
    bool waits; /* for the server */
} commands[] = {
    {overwrite, .weight = 10},
    {edit, .weight = 8},
    {append, .weight = 5},
    {truncate_file, .weight = 4},
    {read_back, .weight = 10},
    {run_stat, .weight = 6},
    {sys_unlink, .weight = 6},
    {rename_file, .weight = 5},
    {replace_file, .weight = 4},
    {move_by_copying, .weight = 4},
    {change_twice, .weight = 2},
    {link_file, .weight = 5},
    {make_symlink, .weight = 2},
    {change_mode, .weight = 3},
    {change_times, .weight = 4},
    {change_owner, .weight = 1},
    {unpack, 5, .takes_dir = true},
    {sys_mkdir, 3, .takes_dir = true},
    {sys_rmdir, 2, .takes_dir = true},
    {run_rm_r, 2, .takes_dir = true},
    {run_ls, 5, .takes_dir = true},
    {run_ls_l, 4, .takes_dir = true},
    {run_du, 2, .takes_dir = true},
    {run_getfattr_r, 1, .takes_dir = true},
    {change_mode, 2, .takes_dir = true},
    {change_times, 2, .takes_dir = true},
    {ctl_refresh, 1, .takes_dir = true},
    {start_tree, .weight = 4},
    {remove_tree, .weight = 1},
    {flood, 5, .takes_dir = true},
    {outgrow, 2, .waits = true},
    {change_outside, 10, .waits = true},
    {work_under_lock, 6, .waits = true},
    {publish_tree, 3, .waits = true},
    {sync_all, 6, .waits = true},
    {sys_mkfifo, 1, .waits = true},
    {set_id_bit, 1, .waits = true},
    {run_setfattr, 2, .waits = true},
    {run_sync_dir, 6, true, true},
    {rename_dir, 3, true, true},
};

static const struct command *random_command(void)
{
    for (;;) {
        const struct command *command = &commands[random_below(ARRAY_SIZE(commands))];

        if (random_below(10) < command->weight &&
            (!command->waits || random_percent(4 * wait_percent)))
            return command;
    }
}

static int run_shell(struct process *shell, const char *unused)
{
    unsigned slot = shells_running++;

    (void)unused;
    if (slot == 0 || random_percent(50))
        start_tree(shell, "");
    for (unsigned i = 0; i < COMMANDS; i++) {
        const struct command *command = random_command();
        AUTO_FREE char *path = command->takes_dir ? random_dir(shell) : random_file(shell);

        think();
        running[slot] = child_new(shell);
        if (random_percent(scenario.nameless_percent))
            running[slot]->pid = running[slot]->thread = 0;
        running[slot]->extra_group = random_percent(2) ? 50 : 0;
        int result = command->run(running[slot], path);
        require(is_ordinary(result) || scenario.failure_percent || scenario.lie_percent ||
                    scenario.second_client || server.personality.has_tickets || !kernel.core,
                "with no fault injected, pid %d gets %d on %s", running[slot]->pid, result, path);
        /* Nothing more can be done until a failure has been heard. */
        if (!is_ordinary(result) && random_percent(40))
            sync_all(child_new(shell), "");
    }
    running[slot] = NULL;
    shells_ended++;
    return 0;
}

static void change_remotely(const struct process *owner)
{
    AUTO_FREE char *file = random_percent(85) ? random_file(owner) : old_file();
    AUTO_FREE char *other = random_file(owner);
    AUTO_FREE char *dir = random_dir(owner);
    uint64_t choice = random_below(100);

    if (choice < 55)
        remote_write(file, text("remote %u", ++serial));
    else if (choice < 65 && remote_write("theirs", "replaced"))
        remote_rename("theirs", file);
    else if (choice < 75)
        remote_remove(file);
    else if (choice < 82)
        remote_rename(file, other);
    else if (choice < 95)
        remote_mkdir(dir);
    else
        remote_remove(dir);
}

/* The model cannot tell which file a killed caller has made, since it is never shown. */
static void kill_somebody(void)
{
    struct process *victim = running[random_below(TREE_SHELLS_MAX)];
    const struct message *message = victim ? victim->waiting_for : NULL;

    if (victim && (!model.enabled || !message || message->request.kind < REQUEST_CREATE ||
                   message->request.kind > REQUEST_RENAME))
        kernel_kill(victim);
}

static int disturb(struct process *owner, const char *unused)
{
    unsigned remote_percent = scenario.second_client ? 5 + random_below(40) : 0;
    bool has_cuts = random_percent(20), remounts = random_percent(10);
    struct core_config config = model.config;

    (void)unused;
    for (unsigned round = 0; round < DISTURBANCES && shells_ended < scenario.shells; round++) {
        pass_time(random_below(random_percent(80) ? 40 * scenario.latency : SECOND));
        if (random_percent(remote_percent))
            change_remotely(owner);
        if (scenario.kills && random_percent(30))
            kill_somebody();
        if (scenario.ends_abruptly && random_percent(5)) {
            kernel_abort();
            break;
        }
        if (random_percent(5))
            kernel_drop_caches();
        if (random_percent(10))
            server_restart();
        if (has_cuts && scenario.cut_until < loop_now(test_loop) && random_percent(3))
            scenario.cut_until = loop_now(test_loop) + random_below(20 * SECOND);
        if (server.personality.has_tickets && random_percent(server.expired_uid ? 20 : 4)) {
            server.expired_uid = server.expired_uid ? 0 : ALICE;
            trace("Alice's ticket %s", server.expired_uid ? "ends" : "is renewed");
        }
        if (remounts && random_percent(10)) {
            config.creates = config.creates == CREATE_SYNC ? CREATE_EAGER : CREATE_SYNC;
            trace("remount with create=%s", config.creates == CREATE_SYNC ? "sync" : "eager");
            core_reconfigure(kernel.core, &config);
        }
    }
    server.expired_uid = 0;
    return 0;
}

void run_tree_workload(void)
{
    static const uid_t users[] = {ALICE, ALICE, ALICE, BOB, BOB, 0};
    static const uint32_t umasks[] = {0, 0, 022, 077};
    struct core_job *jobs[TREE_SHELLS_MAX];

    shells_running = shells_ended = serial = trees[0] = trees[1] = tree_count = 0;
    memset(running, 0, sizeof(running));
    pause_percent = 1 + random_below(15);
    wait_percent = 1 + random_below(random_percent(50) ? 5 : 25);
    floods_left = server.personality.transfer_size == MEBIBYTE ? 24 : 0;
    scenario.shells = 1 + random_below(TREE_SHELLS_MAX);
    scenario.second_client &= random_percent(60);
    if (scenario.kills && random_percent(25))
        model.enabled = false;
    trace("trees: %u shells, second client %d, model %d", scenario.shells, scenario.second_client,
          model.enabled);
    remote_fill("old", NAMES);
    remote_fill("bulk", 24);
    remote_write("lock", "");
    pass_time(STILL);

    unsigned count = scenario.shells;
    for (unsigned i = 0; i < count; i++) {
        struct process *shell =
            process_new(i == 0 ? ALICE : users[random_below(ARRAY_SIZE(users))]);

        shell->umask = umasks[random_below(ARRAY_SIZE(umasks))];
        jobs[i] = job_start(shell, run_shell, "");
    }

    struct core_job *disturber = job_start(process_new(ALICE), disturb, "");
    for (unsigned i = 0; i < count; i++)
        job_wait(jobs[i]);
    job_wait(disturber);
    /* So that the daemon may be stopped before the last creations are due. */
    if (kernel.core && random_percent(50))
        start_tree(process_new(ALICE), "");
}

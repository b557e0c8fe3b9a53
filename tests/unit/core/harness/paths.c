/* Path walks and the calls that change names, with the checks and locks of Linux's VFS. */
#include "syscalls.h"

#include "model.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_fresh(uint64_t expiry)
{
    return expiry > loop_now(test_loop);
}

int refresh_attr(struct process *process, struct inode *inode, struct backend_attr *attr)
{
    *attr = inode->attr;
    if (!kernel.caches_nothing && is_fresh(inode->attr_expiry))
        return 0;

    AUTO_MESSAGE *message = message_new(process, REQUEST_GETATTR, inode, NULL);
    int error = message_call(message);
    if (error)
        return error;
    inode_set_attr(inode, &message->request.found, message->began);
    *attr = message->request.found.attr;
    return 0;
}

bool mode_allows(const struct process *process, const struct backend_attr *attr, unsigned wanted)
{
    unsigned bits = attr->mode;

    if (process->uid == attr->uid)
        bits >>= 6;
    else if (process->gid == attr->gid || (attr->gid && process->extra_group == attr->gid))
        bits >>= 3;
    return process->uid == 0 || (bits & wanted) == wanted;
}

int check_mode(struct process *process, struct inode *inode, unsigned wanted)
{
    if (model.config.server_permissions)
        return 0;
    if (!mode_allows(process, &inode->attr, wanted))
        inode->attr_expiry = 0;

    struct backend_attr attr;
    int error = refresh_attr(process, inode, &attr);
    return error || mode_allows(process, &attr, wanted) ? error : -EACCES;
}

bool would_loop(const struct inode *dir, const struct inode *inode)
{
    while (server.personality.lies && dir != inode && dir->alias)
        dir = dir->alias->dir;
    return server.personality.lies && dir == inode;
}

static int ask_for_name(struct process *process, struct inode *dir, const char *name,
                        struct inode **inode, uint64_t *expiry)
{
    AUTO_MESSAGE *message = message_new(process, REQUEST_LOOKUP, dir, name);
    int error = message_call(message);

    if (error || !message->request.found.node)
        return error ? error : -ENOENT;
    *inode = inode_found(&message->request.found, message->began);
    if (would_loop(dir, *inode)) {
        inode_unref(inode);
        return -ELOOP;
    }
    process->way.passed = message->ended.step;
    *expiry = loop_now(test_loop) + message->request.found.name_lifetime;
    return 0;
}

/* A cached name is checked without the directory's lock. Returns a reference if it still holds. */
static struct inode *revalidate(const struct walk *walk, struct inode *dir, const char *name)
{
    struct dentry *dentry = dentry_find(dir, name);

    if (!dentry)
        return NULL;
    if (!walk->distrust && is_fresh(dentry->expiry))
        return inode_ref(dentry->inode);

    AUTO_INODE *cached = inode_ref(dentry->inode);
    AUTO_INODE *found = NULL;
    uint64_t expiry = 0;
    ask_for_name(walk->process, dir, name, &found, &expiry);
    dentry = dentry_find(dir, name);
    if (dentry && dentry->inode == cached) {
        if (found == cached)
            dentry->expiry = expiry;
        else
            dentry_drop(dentry);
    }
    return found == cached ? inode_ref(cached) : NULL;
}

int walk_step(const struct walk *walk, struct inode *dir, const char *name, bool locked,
              struct inode **inode)
{
    /* A change has not returned until its caller has let go of the directory. */
    struct moment began = dir->lock < 0 && !locked ? dir->locked_at : moment_now();
    uint64_t expiry = 0;
    int error = 0;

    model_name_followed(walk->process, dir->attr.inode, name, began);
    *inode = revalidate(walk, dir, name);
    if (!*inode) {
        if (!locked)
            inode_lock(dir, false);
        error = dir->removed ? -ENOENT : ask_for_name(walk->process, dir, name, inode, &expiry);
        if (*inode)
            dentry_set(dir, name, *inode, expiry);
        if (!locked)
            inode_unlock(dir);
    }
    if (*inode || (error == -ENOENT && !dir->removed))
        model_name_seen(dir->attr.inode, name, *inode ? (*inode)->attr.inode : 0, began,
                        walk->is_exclusive);
    return *inode ? 0 : error ? error : -EIO;
}

int walk_to_parent(const struct walk *walk, const char *path, struct inode **dir, const char **leaf)
{
    *dir = inode_ref(kernel.root);
    for (;;) {
        const char *slash = strchr(path, '/');
        char name[NAME_LENGTH_MAX + 1];
        int error = S_ISDIR((*dir)->attr.mode) ? check_mode(walk->process, *dir, X_OK) : -ENOTDIR;

        *leaf = path;
        if (error || !slash)
            return error;
        snprintf(name, sizeof(name), "%.*s", (int)(slash - path), path);
        struct inode *child;
        error = walk_step(walk, *dir, name, false, &child);
        if (error)
            return error;
        inode_unref(dir);
        *dir = child;
        path = slash + 1;
    }
}

int walk_to_inode(const struct walk *walk, struct inode **inode)
{
    AUTO_INODE *dir = NULL;
    const char *leaf;

    if (!*walk->path) {
        *inode = inode_ref(kernel.root);
        return 0;
    }
    int error = walk_to_parent(walk, walk->path, &dir, &leaf);
    return error ? error : walk_step(walk, dir, leaf, false, inode);
}

int walk_with_retry(int (*attempt)(struct walk *walk), struct walk walk)
{
    AUTO_FREE char *path = xstrdup(walk.path);
    AUTO_FREE char *new_path = xstrdup(walk.new_path ? walk.new_path : "");

    walk.path = path;
    walk.new_path = new_path;
    trace("pid %d: %s %s %s", walk.process->pid, request_kind_name(walk.kind), path, new_path);
    if (kernel.caches_nothing) {
        kernel_drop_caches();
        pass_time(0);
    }
    model_call_begins(walk.process);
    int error = attempt(&walk);
    if (error == -ESTALE) {
        walk.distrust = true;
        error = attempt(&walk);
    }
    trace("pid %d: %s %s gives %d", walk.process->pid, request_kind_name(walk.kind), path, error);
    if (error == -ESTALE)
        model_call_was_stale(walk.process, walk.kind);
    return error;
}

static int try_stat(struct walk *walk)
{
    AUTO_INODE *inode = NULL;
    struct moment began = moment_now();
    struct backend_attr ignored, *attr = walk->out ? walk->out : &ignored;
    int error = walk_to_inode(walk, &inode);

    if (!error)
        error = refresh_attr(walk->process, inode, attr);
    if (!error && S_ISREG(attr->mode) && attr->nlink > 0 && attr->inode == inode->attr.inode)
        model_contents_seen(attr->inode, attr->blocks, began, false);
    return error;
}

int sys_stat(struct process *process, const char *path, struct backend_attr *attr)
{
    return walk_with_retry(try_stat,
                           (struct walk){process, path, .kind = REQUEST_GETATTR, .out = attr});
}

static int try_setattr(struct walk *walk)
{
    AUTO_INODE *inode = NULL;
    int error = walk_to_inode(walk, &inode);

    if (!error && walk->flags & SET_SIZE && !S_ISREG(inode->attr.mode))
        error = S_ISDIR(inode->attr.mode) ? -EISDIR : -EINVAL;
    if (error)
        return error;

    AUTO_MESSAGE *message = message_new(walk->process, REQUEST_SETATTR, inode, NULL);
    message->request.set = walk->flags;
    message->request.new_attr = *walk->new_attr;
    inode_lock(inode, true);
    error = message_call_by_path(message, inode);
    if (!error)
        inode_set_attr(inode, &message->request.found, moment_now());
    if (!error && walk->flags & SET_SIZE)
        inode->cached_contents = 0;
    inode_unlock(inode);
    return error;
}

int sys_setattr(struct process *process, const char *path, unsigned set,
                const struct backend_attr *attr)
{
    return walk_with_retry(try_setattr, (struct walk){process, path, .kind = REQUEST_SETATTR,
                                                      .flags = set, .new_attr = attr});
}

static int try_readlink(struct walk *walk)
{
    AUTO_INODE *inode = NULL;
    int error = walk_to_inode(walk, &inode);

    if (error || !S_ISLNK(inode->attr.mode))
        return error ? error : -EINVAL;

    AUTO_MESSAGE *message = message_new(walk->process, REQUEST_READLINK, inode, NULL);
    error = message_call(message);
    memcpy(walk->out, message->data, CONTENTS_MAX);
    return error;
}

int sys_readlink(struct process *process, const char *path, char *contents)
{
    return walk_with_retry(try_readlink,
                           (struct walk){process, path, .kind = REQUEST_READLINK, .out = contents});
}

static int try_xattr(struct walk *walk)
{
    AUTO_INODE *inode = NULL;
    int error = walk_to_inode(walk, &inode);

    if (error)
        return error;

    /* A server that lies gives out inode numbers that the store does not have. */
    struct stored_file unknown = {0};
    struct stored_file *file = model.enabled ? store_file(inode->attr.inode) : &unknown;
    unsigned before = file->xattr_version, promised = file->xattr_promised;
    bool sets = walk->kind == REQUEST_SETXATTR;
    AUTO_MESSAGE *message = message_new(walk->process, walk->kind, inode, walk->new_path);

    message->request.size = sets ? 0 : sizeof(message->data);
    error = message_call(message);
    if (sets && !error && !S_ISLNK(file->attr.mode) && file->xattr_version > before)
        file->xattr_promised = max_u64(file->xattr_promised, before + 1);
    if (sets || (error && error != -ENODATA))
        return error;

    unsigned version = error ? 0 : strtoul(message->data, NULL, 10);
    require(version >= promised || file->attr.nlink == 0,
            "'%s' shows an extended attribute from before our own change", walk->path);
    return error ? error : (int)version;
}

int sys_getxattr(struct process *process, const char *path, const char *name)
{
    return walk_with_retry(try_xattr, (struct walk){process, path, name, .kind = REQUEST_GETXATTR});
}

int sys_setxattr(struct process *process, const char *path, const char *name)
{
    return walk_with_retry(try_xattr, (struct walk){process, path, name, .kind = REQUEST_SETXATTR});
}

int send_creation(struct message *message, struct inode *dir, struct inode **inode)
{
    int error = dir->removed ? -ENOENT : check_mode(message->process, dir, W_OK | X_OK);

    message->request.umasked_bits = message->request.mode & message->process->umask;
    message->request.mode &= ~message->process->umask;
    if (!error)
        error = message_call(message);
    if (error)
        return error;
    /* Linux takes these attributes whatever has happened to the inode meanwhile. */
    *inode = inode_found(&message->request.found, moment_now());
    if (would_loop(dir, *inode)) {
        inode_unref(inode);
        return -ELOOP;
    }
    dentry_set(dir, message->name, *inode,
               loop_now(test_loop) + message->request.found.name_lifetime);
    inode_expire_attr(dir);
    return 0;
}

static int make_locked(struct walk *walk, struct inode *dir, const char *name, struct inode *linked,
                       const struct way *source)
{
    struct walk exclusive = {walk->process, .distrust = true, .is_exclusive = true};
    AUTO_INODE *inode = NULL;
    int error = walk_step(&exclusive, dir, name, true, &inode);

    if (error != -ENOENT)
        return error ? error : -EEXIST;
    if (linked && S_ISDIR(linked->attr.mode))
        return -EPERM;

    AUTO_MESSAGE *message = message_new(walk->process, walk->kind, dir, name);
    message->request.mode = walk->kind == REQUEST_MKNOD ? S_IFIFO | 0666 : 0777;
    message->request.text = walk->kind == REQUEST_SYMLINK ? "target" : NULL;
    if (!linked)
        return send_creation(message, dir, &inode);
    message->request.other = linked->node;
    message->other = linked->attr.inode;
    inode_lock(linked, true);
    if (linked->attr.nlink == 0)
        model_link_refused(source, linked->attr.inode);
    else
        error = send_creation(message, dir, &inode);
    inode_unlock(linked);
    return error;
}

static int try_make(struct walk *walk)
{
    AUTO_INODE *linked = NULL;
    AUTO_INODE *dir = NULL;
    const char *leaf;
    int error = walk->kind == REQUEST_LINK ? walk_to_inode(walk, &linked) : 0;
    struct way source = walk->process->way;

    if (!error)
        error = walk_to_parent(walk, linked ? walk->new_path : walk->path, &dir, &leaf);
    if (error)
        return error;
    inode_lock(dir, true);
    error = make_locked(walk, dir, leaf, linked, &source);
    inode_unlock(dir);
    return error;
}

int sys_mkdir(struct process *process, const char *path)
{
    return walk_with_retry(try_make, (struct walk){process, path, .kind = REQUEST_MKDIR});
}

int sys_mkfifo(struct process *process, const char *path)
{
    return walk_with_retry(try_make, (struct walk){process, path, .kind = REQUEST_MKNOD});
}

int sys_symlink(struct process *process, const char *path)
{
    return walk_with_retry(try_make, (struct walk){process, path, .kind = REQUEST_SYMLINK});
}

int sys_link(struct process *process, const char *path, const char *new_path)
{
    return walk_with_retry(try_make, (struct walk){process, path, new_path, .kind = REQUEST_LINK});
}

static int may_delete(struct process *process, struct inode *dir, const struct inode *victim,
                      bool is_dir)
{
    int error = check_mode(process, dir, W_OK | X_OK);

    if (error)
        return error;
    if (!model.config.server_permissions && dir->attr.mode & S_ISVTX && process->uid != 0 &&
        process->uid != dir->attr.uid && process->uid != victim->attr.uid)
        return -EPERM;
    if (S_ISDIR(victim->attr.mode) != is_dir)
        return is_dir ? -ENOTDIR : -EISDIR;
    return 0;
}

static void note_removed(struct inode *victim)
{
    victim->removed = S_ISDIR(victim->attr.mode);
    victim->attr.nlink -= victim->attr.nlink > 0;
    inode_expire_attr(victim);
}

static int remove_locked(struct walk *walk, struct inode *dir, const char *name)
{
    AUTO_INODE *victim = NULL;
    int error = walk_step(walk, dir, name, true, &victim);

    if (!error)
        error = may_delete(walk->process, dir, victim, walk->kind == REQUEST_RMDIR);
    if (error)
        return error;

    AUTO_MESSAGE *message = message_new(walk->process, walk->kind, dir, name);
    message->victim = victim->attr.inode;
    inode_lock(victim, true);
    error = message_call(message);
    if (!error) {
        note_removed(victim);
        inode_expire_attr(dir);
    }
    if (!error || error == -EINTR || error == -ENOENT)
        dentry_drop(dentry_find(dir, name));
    inode_unlock(victim);
    return error;
}

static int try_remove(struct walk *walk)
{
    AUTO_INODE *dir = NULL;
    const char *leaf;
    int error = walk_to_parent(walk, walk->path, &dir, &leaf);

    if (error)
        return error;
    inode_lock(dir, true);
    error = remove_locked(walk, dir, leaf);
    inode_unlock(dir);
    return error;
}

int sys_unlink(struct process *process, const char *path)
{
    return walk_with_retry(try_remove, (struct walk){process, path, .kind = REQUEST_UNLINK});
}

int sys_rmdir(struct process *process, const char *path)
{
    return walk_with_retry(try_remove, (struct walk){process, path, .kind = REQUEST_RMDIR});
}

struct rename_side {
    struct inode *dir, *inode;
    const char *name;
};

static bool is_beneath(const char *path, const char *ancestor)
{
    size_t length = strlen(ancestor);

    return strncmp(path, ancestor, length) == 0 && path[length] == '/';
}

static int send_rename(struct process *process, struct rename_side *from, struct rename_side *to)
{
    AUTO_MESSAGE *message = message_new(process, REQUEST_RENAME, from->dir, from->name);

    snprintf(message->other_name, sizeof(message->other_name), "%s", to->name);
    message->request.other_name = message->other_name;
    message->request.other = to->dir->node;
    message->other = to->dir->attr.inode;
    message->moved = from->inode->attr.inode;
    message->victim = to->inode ? to->inode->attr.inode : 0;

    int error = message_call(message);
    if (error && error != -EINTR && error != -ENOENT)
        return error;

    struct dentry *moved = dentry_find(from->dir, from->name);
    uint64_t expiry = moved ? moved->expiry : 0;
    dentry_drop(moved);
    dentry_drop(dentry_find(to->dir, to->name));
    if (error)
        return error;
    dentry_set(to->dir, to->name, from->inode, expiry);
    if (to->inode)
        note_removed(to->inode);
    inode_expire_attr(from->inode);
    inode_expire_attr(from->dir);
    inode_expire_attr(to->dir);
    return 0;
}

static int rename_locked(struct walk *walk, struct rename_side *from, struct rename_side *to)
{
    struct walk target_walk = {walk->process, .distrust = true};
    int error = walk_step(walk, from->dir, from->name, true, &from->inode);

    if (error || to->dir->removed)
        return error ? error : -ENOENT;
    error = walk_step(&target_walk, to->dir, to->name, true, &to->inode);
    if (error && error != -ENOENT)
        return error;
    if (from->inode == to->dir || is_beneath(walk->new_path, walk->path))
        return -EINVAL;
    if (to->inode == from->dir || is_beneath(walk->path, walk->new_path))
        return -ENOTEMPTY;
    if (from->inode == to->inode)
        return 0;

    bool is_dir = S_ISDIR(from->inode->attr.mode);
    error = may_delete(walk->process, from->dir, from->inode, is_dir);
    if (!error)
        error = to->inode ? may_delete(walk->process, to->dir, to->inode, is_dir)
                          : check_mode(walk->process, to->dir, W_OK | X_OK);
    if (error)
        return error;
    if (to->inode)
        inode_lock(to->inode, true);
    error = send_rename(walk->process, from, to);
    if (to->inode)
        inode_unlock(to->inode);
    return error;
}

/* Never waits for one lock while it holds the other, so it needs no order among directories. */
static void lock_both(struct inode *first, struct inode *second)
{
    inode_lock(first, true);
    while (first != second && second->lock != 0) {
        struct inode *busy = second;
        inode_unlock(first);
        inode_lock(busy, true);
        second = first;
        first = busy;
    }
    if (first != second)
        inode_lock(second, true);
}

static int try_rename(struct walk *walk)
{
    struct rename_side from = {0}, to = {0};
    int error = walk_to_parent(walk, walk->path, &from.dir, &from.name);

    if (!error)
        error = walk_to_parent(walk, walk->new_path, &to.dir, &to.name);
    if (!error) {
        inode_lock(&kernel.rename_lock, true);
        lock_both(from.dir, to.dir);
        error = rename_locked(walk, &from, &to);
        inode_unlock(from.dir);
        if (to.dir != from.dir)
            inode_unlock(to.dir);
        inode_unlock(&kernel.rename_lock);
    }
    inode_unref(&from.inode);
    inode_unref(&from.dir);
    inode_unref(&to.inode);
    inode_unref(&to.dir);
    return error;
}

int sys_rename(struct process *process, const char *path, const char *new_path)
{
    return walk_with_retry(try_rename,
                           (struct walk){process, path, new_path, .kind = REQUEST_RENAME});
}

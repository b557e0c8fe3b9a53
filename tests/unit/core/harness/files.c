/* The system calls on open files and directories, and briskctl's requests. */
#include "syscalls.h"

#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

char last_failure[NAME_LENGTH_MAX + 1];

void names_add(struct names *names, const char *name)
{
    if ((names->count & (names->count + 1)) == 0)
        names->items = xreallocarray(names->items, 2 * names->count + 1, sizeof(*names->items));
    names->items[names->count++] = xstrdup(name);
}

size_t names_count(const struct names *names, const char *name)
{
    size_t count = 0;

    for (size_t i = 0; i < names->count; i++)
        count += strcmp(names->items[i], name) == 0;
    return count;
}

void names_clear(struct names *names)
{
    for (size_t i = 0; i < names->count; i++)
        free(names->items[i]);
    free(names->items);
    *names = (struct names){0};
}

/* Finds out which file the open has reached, which is not the inode's own if it has a successor. */
static int finish_open(struct descriptor *descriptor, const struct message *message)
{
    descriptor->way = message->way;
    descriptor->flags = message->request.flags;
    descriptor->reached = descriptor->inode->attr.inode;
    if (kernel.core && core_file_descriptor(kernel.core, descriptor->file) < 0) {
        AUTO_MESSAGE *probe =
            message_new(descriptor->process, REQUEST_GETATTR, descriptor->inode, NULL);
        int error = message_call(probe);

        if (error) {
            sys_close(descriptor);
            return error == -ESTALE ? -ENOENT : error;
        }
        descriptor->reached = probe->request.found.attr.inode;
        model.successors++;
    }
    model_file_opened(message, descriptor->reached);
    return 0;
}

static int open_existing(struct walk *walk, struct inode *inode)
{
    int access = walk->flags & O_ACCMODE;

    if (walk->flags & O_EXCL)
        return -EEXIST;
    if (!S_ISREG(inode->attr.mode))
        return S_ISDIR(inode->attr.mode) ? -EISDIR : -ELOOP;

    AUTO_MESSAGE *message = message_new(walk->process, REQUEST_OPEN, inode, NULL);
    message->request.flags = walk->flags & ~O_CREAT;
    int error = check_mode(walk->process, inode,
                           (access != O_WRONLY ? R_OK : 0) | (access != O_RDONLY ? W_OK : 0));
    if (error)
        return error;
    note_open_count(inode, 1);
    error = message_call_by_path(message, inode);
    if (error) {
        note_open_count(inode, -1);
        return error;
    }
    if (walk->flags & O_TRUNC)
        inode_expire_attr(inode);
    if (walk->flags & O_TRUNC || !message->request.keep_pages)
        inode->cached_contents = 0;
    if (inode->cached_contents)
        model_contents_seen(inode->attr.inode, inode->cached_contents, message->began, true);
    *(struct descriptor *)walk->out =
        (struct descriptor){walk->process, inode_ref(inode), message->request.file,
                            .kept_pages = message->request.keep_pages};
    return finish_open(walk->out, message);
}

static int create_file(struct walk *walk, struct inode *dir, const char *name)
{
    AUTO_MESSAGE *message = message_new(walk->process, REQUEST_CREATE, dir, name);
    struct descriptor *out = walk->out;

    message->request.flags = walk->flags;
    message->request.mode = S_IFREG | 0666;
    *out = (struct descriptor){.process = walk->process};
    message->way = walk->process->way;
    int error = send_creation(message, dir, &out->inode);
    if (error)
        return error;
    out->file = message->request.file;
    note_open_count(out->inode, 1);
    return finish_open(out, message);
}

static int try_open(struct walk *walk)
{
    AUTO_INODE *dir = NULL;
    AUTO_INODE *inode = NULL;
    bool creating = walk->flags & O_CREAT;
    const char *leaf;
    int error = walk_to_parent(walk, walk->path, &dir, &leaf);

    if (error)
        return error;
    walk->is_exclusive = walk->flags & O_EXCL;
    walk->distrust |= walk->is_exclusive;
    if (creating)
        inode_lock(dir, true);
    error = walk_step(walk, dir, leaf, creating, &inode);
    if (creating && error == -ENOENT)
        error = create_file(walk, dir, leaf);
    if (creating)
        inode_unlock(dir);
    return inode ? open_existing(walk, inode) : error;
}

int sys_open(struct process *process, const char *path, int flags, struct descriptor *out)
{
    return walk_with_retry(
        try_open, (struct walk){process, path, .kind = REQUEST_OPEN, .flags = flags, .out = out});
}

static struct message *file_message(struct descriptor *descriptor, enum core_request_kind kind)
{
    struct message *message = message_new(descriptor->process, kind, descriptor->inode, NULL);

    message->request.file = descriptor->file;
    message->is_by_writer = (descriptor->flags & O_ACCMODE) != O_RDONLY;
    message->request.lock.owner = descriptor->process->pid + 1;
    return message;
}

int sys_read(struct descriptor *descriptor, char *contents)
{
    AUTO_MESSAGE *message = file_message(descriptor, REQUEST_READ);

    message->request.size = CONTENTS_MAX - 1;
    int error = message_call(message);
    memcpy(contents, message->data, CONTENTS_MAX);
    if (!error)
        model_data_read(descriptor, message);
    if (!error && model_follows_bytes(message->dir, message->began.step) &&
        !descriptor->inode->cached_contents)
        descriptor->inode->cached_contents = store_file(message->dir)->attr.blocks;
    return error;
}

int sys_write(struct descriptor *descriptor, const char *contents)
{
    return sys_pwrite(descriptor, contents, 0);
}

int sys_pwrite(struct descriptor *descriptor, const char *contents, uint64_t offset)
{
    AUTO_MESSAGE *message = file_message(descriptor, REQUEST_WRITE);

    message->request.size = snprintf(message->data, sizeof(message->data), "%s", contents);
    message->request.source = message->data;
    message->request.offset = offset;
    /* Without flags it is a mapped page's, which is never refused. */
    if (model.config.creates == CREATE_EAGER)
        message->request.flags = descriptor->flags;
    inode_lock(descriptor->inode, true);
    model_write_begins(descriptor, message);
    int error = message_call(message);
    require(error || message->request.count == message->request.size || server.personality.lies,
            "a write is short");
    inode_expire_attr(descriptor->inode);
    descriptor->inode->cached_contents = 0;
    model_write_returned(descriptor->reached);
    inode_unlock(descriptor->inode);
    if (!error && !server.personality.buffered)
        model_contents_written(descriptor->reached, message->began);
    return error;
}

int sys_fstat(struct descriptor *descriptor, struct backend_attr *attr)
{
    struct moment began = moment_now();
    /* Linux does not say through which file it asks. */
    int error = refresh_attr(descriptor->process, descriptor->inode, attr);

    if (!error)
        model_size_seen(descriptor->reached, attr->size, began);
    return error;
}

int sys_fsync(struct descriptor *descriptor)
{
    AUTO_MESSAGE *message = file_message(descriptor, REQUEST_FSYNC);

    return message_call(message);
}

int sys_lock(struct descriptor *descriptor, int type, bool wait)
{
    AUTO_MESSAGE *message = file_message(descriptor, REQUEST_LOCK);

    message->request.lock.type = type;
    message->request.lock.last = INT64_MAX;
    message->request.wait = wait;
    return message_call(message);
}

static int change_range(struct message *message, struct inode *inode, size_t size)
{
    message->request.size = size;
    inode_lock(inode, true);
    int error = message_call(message);
    if (!error) {
        inode_expire_attr(inode);
        inode->cached_contents = 0;
    }
    inode_unlock(inode);
    return error;
}

int sys_fallocate(struct descriptor *descriptor, int mode, uint64_t offset, size_t size)
{
    AUTO_MESSAGE *message = file_message(descriptor, REQUEST_ALLOCATE);

    message->request.flags = mode;
    message->request.offset = offset;
    return change_range(message, descriptor->inode, size);
}

int sys_write_zeros(struct descriptor *descriptor, uint64_t offset, size_t size)
{
    AUTO_MESSAGE *message = file_message(descriptor, REQUEST_WRITE);
    static char zeros[MEBIBYTE]; /* the request outlives a caller that is killed */

    require(size <= sizeof(zeros), "the test's write is too big");
    message->request.source = zeros;
    message->request.offset = offset;
    message->request.flags = descriptor->flags;
    return change_range(message, descriptor->inode, size);
}

int sys_lseek(struct descriptor *descriptor, uint64_t offset, int whence)
{
    AUTO_MESSAGE *message = file_message(descriptor, REQUEST_SEEK);

    message->request.flags = whence;
    message->request.offset = offset;
    int error = message_call(message);
    return error ? error : (int)message->request.found_offset;
}

int sys_copy_file_range(struct descriptor *from, struct descriptor *to, size_t size)
{
    AUTO_MESSAGE *message = file_message(to, REQUEST_COPY);

    message->request.other = from->inode->node;
    message->request.source_file = from->file;
    int error = change_range(message, to->inode, size);
    return error ? error : (int)message->request.count;
}

int sys_close(struct descriptor *descriptor)
{
    AUTO_MESSAGE *flush = file_message(descriptor, REQUEST_FLUSH);
    struct message *release = file_message(descriptor, REQUEST_RELEASE);

    /* A killed process sends no flush. */
    release->is_by_writer &= descriptor->process->killed;
    int error = message_call(flush);
    message_post(release, descriptor->inode);
    return error;
}

static int try_opendir(struct walk *walk)
{
    AUTO_INODE *inode = NULL;
    struct stream *stream = walk->out;
    int error = walk_to_inode(walk, &inode);

    if (!error)
        error = S_ISDIR(inode->attr.mode) ? check_mode(walk->process, inode, R_OK) : -ENOTDIR;
    if (error)
        return error;

    AUTO_MESSAGE *message = message_new(walk->process, REQUEST_OPENDIR, inode, NULL);
    error = message_call(message);
    if (error)
        return error;
    *stream = (struct stream){.process = walk->process,
                              .inode = inode_ref(inode),
                              .dir = message->request.dir,
                              .opening = message->began,
                              .opened = message->ended};
    list_append(&leader_of(walk->process)->streams, &stream->link);
    return 0;
}

int sys_opendir(struct process *process, const char *path, struct stream *out)
{
    return walk_with_retry(try_opendir,
                           (struct walk){process, path, .kind = REQUEST_OPENDIR, .out = out});
}

static struct message *dir_message(struct stream *stream, enum core_request_kind kind)
{
    struct message *message = message_new(stream->process, kind, stream->inode, NULL);

    message->request.dir = stream->dir;
    return message;
}

static int take_entries(struct stream *stream, const struct message *message, unsigned limit)
{
    for (size_t i = 0; i < message->entry_count; i++) {
        const struct dirent_copy *entry = &message->entries[i];
        bool is_dot = strcmp(entry->name, ".") == 0 || strcmp(entry->name, "..") == 0;

        require(!is_dot || !entry->found.node || server.personality.lies,
                "a dot entry counts a lookup that Linux does not");
        if (entry->found.node) {
            AUTO_INODE *inode = inode_found(&entry->found, message->began);
            if (!would_loop(stream->inode, inode))
                dentry_set(stream->inode, entry->name, inode,
                           loop_now(test_loop) + entry->found.name_lifetime);
        }
        if (i >= limit)
            continue;
        require(entry->next_offset > stream->offset, "P2: offsets do not advance");
        stream->offset = entry->next_offset;
        stream->dots += is_dot;
        if (!is_dot)
            names_add(&stream->names, entry->name);
    }
    return min_u64(message->entry_count, limit);
}

int sys_getdents(struct stream *stream, unsigned limit)
{
    AUTO_MESSAGE *message = dir_message(stream, REQUEST_READDIR);

    message->request.offset = stream->offset;
    message->entry_limit = limit + stream->overshoot;
    message->entries = xreallocarray(NULL, message->entry_limit, sizeof(*message->entries));
    inode_lock(stream->inode, false);
    stream->listed = true;

    int result = stream->inode->removed ? -ENOENT : message_call(message);
    if (result == 0 && stream->offset == 0) {
        stream->began = message->began;
        stream->resumed = message->resumed;
    }
    if (result == 0 && stream->names.count == 0)
        stream->first_answer = message->ended;
    if (result == 0)
        result = take_entries(stream, message, limit);
    inode_unlock(stream->inode);
    if (result == 0 && !stream->sought)
        model_pass_ended(stream);
    return result;
}

void sys_seekdir(struct stream *stream, uint32_t offset)
{
    names_clear(&stream->names);
    stream->dots = 0;
    stream->offset = offset;
    stream->sought = offset != 0;
    stream->opened = (struct moment){0};
}

int sys_fsyncdir(struct stream *stream)
{
    AUTO_MESSAGE *message = dir_message(stream, REQUEST_FSYNCDIR);

    inode_lock(stream->inode, true);
    int error = message_call(message);
    inode_unlock(stream->inode);
    return error;
}

void sys_closedir(struct stream *stream)
{
    names_clear(&stream->names);
    list_remove(&stream->link);
    message_post(dir_message(stream, REQUEST_RELEASEDIR), stream->inode);
}

static int control(struct process *process, enum core_request_kind kind, const char *path)
{
    AUTO_MESSAGE *message = message_new(process, kind, NULL, NULL);

    snprintf(message->name, sizeof(message->name), "%s", path);
    message->request.text = message->name;
    int error = message_call(message);
    memcpy(last_failure, message->data, sizeof(last_failure));
    return error;
}

int ctl_sync(struct process *process, const char *path)
{
    return control(process, REQUEST_SYNC, path);
}

int ctl_refresh(struct process *process, const char *path)
{
    return control(process, REQUEST_REFRESH, path);
}

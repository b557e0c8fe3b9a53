/*
 * Locks on the source's files. The kernel would see the daemon as one owner, so each owner of
 * byte ranges in a file gets a holder: an open file description that carries them as OFD locks.
 * All of this runs on the lock lane's one thread.
 */
#include "internal.h"

#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

struct holder {
    struct table_link table_link;
    struct list file_link;
    struct handle handle;
    uint64_t owner;
    int fd;
};

static uint32_t hash_of(const struct op *op)
{
    return table_hash(op->file->handle.bytes, op->file->handle.length) ^
           table_hash(&op->lock.owner, sizeof(op->lock.owner));
}

static struct holder *find_holder(struct local *local, const struct op *op)
{
    for (struct table_link *link = table_find(&local->lock_holders, hash_of(op)); link;
         link = table_find_next(link)) {
        struct holder *holder = container_of(link, struct holder, table_link);
        if (holder->owner == op->lock.owner &&
            memcmp(holder->handle.bytes, op->file->handle.bytes, holder->handle.length) == 0)
            return holder;
    }
    return NULL;
}

/*
 * For reading and writing if possible, because the owner may go on to lock through another of its
 * descriptors. The kernel has checked each lock against the descriptor that it came through.
 */
static int open_description(struct worker *worker, const struct op *op)
{
    int fd = reopen(op->file->fd, O_RDWR);

    if (fd < 0)
        fd = reopen(op->file->fd, op->file->access_mode);
    if (fd == -EACCES && become(worker, worker->local->daemon) == 0)
        fd = reopen(op->file->fd, O_RDWR);
    return fd;
}

static struct holder *add_holder(struct worker *worker, const struct op *op)
{
    struct local *local = worker->local;

    if (descriptor_reserve(local) < 0)
        return NULL;
    int fd = open_description(worker, op);
    if (fd < 0) {
        descriptor_return(local);
        return NULL;
    }
    struct holder *holder = xzalloc(sizeof(*holder));
    holder->handle = op->file->handle;
    holder->owner = op->lock.owner;
    holder->fd = fd;
    table_insert(&local->lock_holders, &holder->table_link, hash_of(op));
    return holder;
}

static void drop_holder(struct local *local, struct holder *holder)
{
    table_remove(&local->lock_holders, &holder->table_link);
    table_trim(&local->lock_holders);
    list_remove(&holder->file_link);
    close(holder->fd);
    descriptor_return(local);
    free(holder);
}

void locks_drop(struct local *local, struct backend_file *file)
{
    list_for_each (holder, &file->lock_holders, struct holder, file_link)
        drop_holder(local, holder);
    /* With passthrough, the kernel may keep the description after it is closed here. */
    flock(file->fd, LOCK_UN);
}

static struct flock range_of(const struct file_lock *lock)
{
    return (struct flock){
        .l_type = (short)lock->type,
        .l_whence = SEEK_SET,
        .l_start = (off_t)lock->first,
        .l_len = lock->last >= INT64_MAX ? 0 : (off_t)(lock->last - lock->first + 1),
    };
}

static int test_range(int fd, struct file_lock *lock)
{
    struct flock range = range_of(lock);

    if (fcntl(fd, F_OFD_GETLK, &range) < 0)
        return -errno;
    lock->type = range.l_type;
    if (range.l_type != F_UNLCK) {
        lock->owner = 0;
        lock->first = range.l_start;
        lock->last = range.l_len == 0 ? INT64_MAX : range.l_start + range.l_len - 1;
    }
    return 0;
}

static int lock_range(struct worker *worker, struct op *op, struct holder *holder)
{
    struct flock range = range_of(&op->lock);
    bool is_new = !holder, unlocks = op->lock.type == F_UNLCK;

    if (is_new && unlocks)
        return 0;
    if (is_new && !(holder = add_holder(worker, op)))
        return -ENOLCK;
    int error = result_of(fcntl(holder->fd, F_OFD_SETLK, &range));
    if ((is_new && error) || (unlocks && range.l_start == 0 && range.l_len == 0)) {
        drop_holder(worker->local, holder);
    } else if (error == 0 && !unlocks) {
        /* The late release of a file that was closed earlier must not take this lock along. */
        list_remove(&holder->file_link);
        list_append(&op->file->lock_holders, &holder->file_link);
    }
    return error == -EACCES ? -EAGAIN : error == -EBADF ? -ENOLCK : error;
}

int local_lock(struct worker *worker, struct op *op, struct place *target)
{
    int type = op->lock.type, error;

    (void)target;
    if (op->lock.is_flock && op->kind == OP_LOCK) {
        int how = type == F_UNLCK ? LOCK_UN : type == F_WRLCK ? LOCK_EX : LOCK_SH;
        error = result_of(flock(op->file->fd, how | LOCK_NB));
    } else {
        struct holder *holder = find_holder(worker->local, op);
        if (op->kind == OP_TEST_LOCK)
            return test_range(holder ? holder->fd : op->file->fd, &op->lock);
        error = lock_range(worker, op, holder);
    }
    if (error == 0 && type != F_UNLCK)
        read_attr(op->file->fd, ATTR_FROM_SERVER, &op->attr);
    return error;
}

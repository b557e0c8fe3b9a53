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

struct local_holder {
    struct table_link table_link;
    struct list file_link;
    struct backend_handle handle;
    uint64_t owner;
    int fd;
};

static uint32_t hash_of(const struct backend_op *op)
{
    return table_hash(local_file_of(op)->handle.bytes, local_file_of(op)->handle.length) ^
           table_hash(&op->lock.owner, sizeof(op->lock.owner));
}

static struct local_holder *find_holder(struct local *local, const struct backend_op *op)
{
    for (struct table_link *link = table_find(&local->lock_holders, hash_of(op)); link;
         link = table_find_next(link)) {
        struct local_holder *holder = container_of(link, struct local_holder, table_link);
        if (holder->owner == op->lock.owner &&
            memcmp(holder->handle.bytes, local_file_of(op)->handle.bytes, holder->handle.length) ==
                0)
            return holder;
    }
    return NULL;
}

/*
 * For reading and writing if possible, because the owner may go on to lock through another of its
 * descriptors. The kernel has checked each lock against the descriptor that it came through.
 */
static int open_description(struct local_worker *worker, const struct backend_op *op)
{
    int fd = reopen(local_file_of(op)->fd, O_RDWR);

    if (fd < 0)
        fd = reopen(local_file_of(op)->fd, local_file_of(op)->access_mode);
    if (fd == -EACCES && become(worker, worker->local->daemon) == 0)
        fd = reopen(local_file_of(op)->fd, O_RDWR);
    return fd;
}

static struct local_holder *add_holder(struct local_worker *worker, const struct backend_op *op)
{
    struct local *local = worker->local;

    if (descriptor_reserve(local) < 0)
        return NULL;
    int fd = open_description(worker, op);
    if (fd < 0) {
        descriptor_return(local);
        return NULL;
    }
    struct local_holder *holder = xzalloc(sizeof(*holder));
    holder->handle = local_file_of(op)->handle;
    holder->owner = op->lock.owner;
    holder->fd = fd;
    table_insert(&local->lock_holders, &holder->table_link, hash_of(op));
    return holder;
}

static void drop_holder(struct local *local, struct local_holder *holder)
{
    table_remove(&local->lock_holders, &holder->table_link);
    table_trim(&local->lock_holders);
    list_remove(&holder->file_link);
    close(holder->fd);
    descriptor_return(local);
    free(holder);
}

void locks_drop(struct local *local, struct local_file *file)
{
    list_for_each (holder, &file->lock_holders, struct local_holder, file_link)
        drop_holder(local, holder);
    /* With passthrough, the kernel may keep the description after it is closed here. */
    flock(file->fd, LOCK_UN);
}

static struct flock range_of(const struct backend_file_lock *lock)
{
    return (struct flock){
        .l_type = (short)lock->type,
        .l_whence = SEEK_SET,
        .l_start = (off_t)lock->first,
        .l_len = lock->last >= INT64_MAX ? 0 : (off_t)(lock->last - lock->first + 1),
    };
}

static int test_range(int fd, struct backend_file_lock *lock)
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

static int lock_range(struct local_worker *worker, struct backend_op *op,
                      struct local_holder *holder)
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
        list_append(&local_file_of(op)->lock_holders, &holder->file_link);
    }
    return error == -EACCES ? -EAGAIN : error == -EBADF ? -ENOLCK : error;
}

int local_lock(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    int type = op->lock.type, error;

    (void)target;
    if (op->lock.is_flock && op->kind == OP_LOCK) {
        int how = type == F_UNLCK ? LOCK_UN : type == F_WRLCK ? LOCK_EX : LOCK_SH;
        error = result_of(flock(local_file_of(op)->fd, how | LOCK_NB));
    } else {
        struct local_holder *holder = find_holder(worker->local, op);
        if (op->kind == OP_TEST_LOCK)
            return test_range(holder ? holder->fd : local_file_of(op)->fd, &op->lock);
        error = lock_range(worker, op, holder);
    }
    if (error == 0 && type != F_UNLCK)
        read_attr(local_file_of(op)->fd, ATTR_FROM_SERVER, &op->attr);
    return error;
}

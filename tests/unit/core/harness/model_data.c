/*
 * What becomes of written data (P8), and what a read shows (P4). Each write through the mount is
 * followed byte by byte until the server has it on stable storage. A byte also counts as stored
 * when that of a write which may have replaced it is.
 */
#include "model.h"

#include <stdlib.h>
#include <string.h>

struct written {
    struct list link;
    const struct message *message;  /* until it is answered */
    struct core_open_file *through; /* until that is released, or has reported an error */
    uint64_t file;
    struct way way;
    uint64_t began, answered, returned, stored; /* steps */
    uint64_t bytes, received, stable;           /* one bit for each position in the file */
    bool may_be_lost;
    char contents[CONTENTS_MAX];
};

#define for_each_write_to(each, id)                                                                \
    list_for_each (each, &model.writes, struct written, link)                                      \
        if ((each)->file == (id))

static uint64_t bit(uint64_t position)
{
    return UINT64_C(1) << position;
}

void model_data_stop(void)
{
    for (struct list *link; (link = list_pop(&model.writes));)
        free(container_of(link, struct written, link));
}

void model_write_begins(const struct descriptor *descriptor, const struct message *message)
{
    const struct core_request *request = &message->request;

    if (!model_follows_bytes(descriptor->reached, moment_now().step) || message->process->killed ||
        (request->flags & O_APPEND))
        return;

    struct written *write = xzalloc(sizeof(*write));
    write->message = message;
    write->through = descriptor->file;
    write->file = descriptor->reached;
    write->way = descriptor->way;
    write->began = moment_now().step;
    write->answered = write->returned = write->stored = NOT_YET;
    write->bytes = (bit(request->size) - 1) << request->offset;
    memcpy(write->contents + request->offset, request->source, request->size);
    list_append(&model.writes, &write->link);
}

void model_write_returned(uint64_t file)
{
    for_each_write_to(write, file)
    {
        if (write->answered != NOT_YET && write->returned == NOT_YET)
            write->returned = moment_now().step;
    }
}

static bool may_stand_for(const struct written *write, uint64_t position, char value)
{
    for_each_write_to(other, write->file) if (other->answered > write->began &&
                                              (other->bytes & bit(position)) &&
                                              other->contents[position] == value) return true;
    return false;
}

static void make_stable(struct written *write, uint64_t bytes)
{
    write->stable |= bytes;
    if (write->stable == write->bytes && write->stored == NOT_YET)
        write->stored = moment_now().step;
}

static void receive(struct written *write, const struct backend_op *op)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < op->count && op->offset + i < CONTENTS_MAX; i++)
        if (may_stand_for(write, op->offset + i, ((const char *)op->source)[i]))
            bytes |= write->bytes & bit(op->offset + i);
    write->received |= bytes;
    if (op->stable)
        make_stable(write, bytes);
}

void model_data_rpc_ran(const struct rpc *rpc)
{
    const struct backend_op *op = rpc->op;

    if (rpc->runs > 1 || (op->kind != OP_WRITE && op->kind != OP_FSYNC))
        return;
    for_each_write_to(write, rpc->target)
    {
        if (write->stored != NOT_YET)
            continue;
        write->may_be_lost |= op->error != 0;
        if (op->error == 0 && op->kind == OP_WRITE)
            receive(write, op);
        else if (op->error == 0)
            make_stable(write, write->received);
    }
}

void model_data_rpc_answered(const struct rpc *rpc)
{
    if (rpc->op->kind == OP_WRITE && rpc->op->error)
        for_each_write_to(write, rpc->target) write->may_be_lost = true;
}

void model_server_restarted(void)
{
    list_for_each (write, &model.writes, struct written, link)
        write->received = write->stable;
    model_trees_restarted();
}

static void require_stored(const struct written *write, const char *call)
{
    model.writes_stored++;
    require(write->stored != NOT_YET || !model_follows_bytes(write->file, NOT_YET),
            "P8: %s returns before a write to inode %ju is stable", call, (uintmax_t)write->file);
}

/* Only the name that it was opened by is sure to be known to the mount. */
static bool is_beneath(const struct written *write, uint64_t dir)
{
    const struct history *name = write->way.name;

    return name && model_name_has_stayed(&write->way, write->file) &&
           (name->dir == dir ||
            (!model.dirs_have_moved && store_is_within(store_file(name->dir), store_file(dir))));
}

void model_data_request_answered(const struct message *message)
{
    const struct core_request *request = &message->request;
    bool flushes = request->kind == REQUEST_FLUSH || request->kind == REQUEST_FSYNC;

    list_for_each (write, &model.writes, struct written, link) {
        bool is_owed = write->answered < message->began.step && !message->error;

        if (write->message == message) {
            write->message = NULL;
            write->answered = moment_now().step;
            write->may_be_lost |= message->error != 0;
            write->through = message->error ? NULL : write->through;
        } else if (request->file && request->file == write->through) {
            if (flushes && is_owed)
                require_stored(write, request_kind_name(request->kind));
            if (request->kind == REQUEST_RELEASE || (flushes && message->error))
                write->through = NULL;
        } else if (request->kind == REQUEST_FSYNCDIR && is_owed && !write->may_be_lost &&
                   is_beneath(write, message->dir)) {
            model.writes_synced += write->stored > message->began.step;
            require_stored(write, "sync DIR");
        }
    }
}

void model_all_written(void)
{
    list_for_each (write, &model.writes, struct written, link)
        if (!write->may_be_lost)
            require_stored(write, "unmounting");
}

/* The write that was answered before `began`, if nothing else can have changed the file since. */
static const struct written *undisputed_write(uint64_t file, uint64_t began)
{
    const struct written *last = NULL;
    uint64_t others_ended = store_file(file)->replaced_at;

    for_each_write_to(write, file)
    {
        if (last)
            others_ended = max_u64(others_ended, last->answered);
        last = write;
    }
    return last && last->answered < began && others_ended < last->began && !last->may_be_lost
               ? last
               : NULL;
}

static bool is_still_since(uint64_t file, uint64_t step)
{
    for_each_write_to(write, file) if (write->stored > step) return false;
    return store_file(file)->written_at < step;
}

void model_data_read(const struct descriptor *descriptor, const struct message *message)
{
    if (!model_follows_bytes(descriptor->reached, descriptor->way.began))
        return;

    const struct stored_file *file = store_file(descriptor->reached);
    const struct written *write = undisputed_write(file->id, message->began.step);
    size_t count = message->request.count;

    for (size_t i = 0; write && i < CONTENTS_MAX; i++)
        require(!(write->bytes & bit(i)) || (i < count && message->data[i] == write->contents[i]),
                "a read of inode %ju misses byte %zu of the last write", (uintmax_t)file->id, i);
    bool is_still = is_still_since(file->id, descriptor->way.began);
    require(!is_still || !model.config.close_to_open ||
                (count == file->attr.size && memcmp(message->data, file->contents, count) == 0),
            "P4: inode %ju has not changed since its open, and reads as '%s', not '%s'",
            (uintmax_t)file->id, message->data, file->contents);
    model.reads += write || is_still;
}

void model_size_seen(uint64_t file, uint64_t size, struct moment began)
{
    const struct written *write =
        model_follows_bytes(file, began.step) ? undisputed_write(file, began.step) : NULL;

    /* The kernel goes by its own size until the writer has woken. */
    require(!write || write->returned >= began.step || write->bytes >> size == 0,
            "fstat gives inode %ju a size of %ju, short of the last write", (uintmax_t)file,
            (uintmax_t)size);
}

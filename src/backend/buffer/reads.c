/*
 * Reads, and reading ahead of each opener that goes through its file in order. This is no cache:
 * a block leaves its opener's list when it has been asked for, or may be out of date. A read keeps
 * the blocks that it has chosen, so a file that changes all the time can still be read.
 */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

#define MEMORY_MAX (64 * MIB)
/* The kernel has several reads under way, which may arrive this far out of order. */
#define DISORDER_MAX (256 * KIB)
#define RUN_MIN (64 * KIB)
#define IDLE_MAX (3 * SECOND)

struct buffer_block {
    struct list link;
    struct buffer *buffer;
    struct buffer_opener *opener; /* valid while it is in flight */
    unsigned references;
    uint64_t offset, sent_at;
    size_t size, count;
    char *data;
    bool in_flight;
    int error;
    struct backend_op op;
    struct buffer_transfer transfer;
};

static void block_unref(struct buffer_block *block)
{
    if (--block->references > 0)
        return;
    block->buffer->read_memory -= block->size;
    free(block->data);
    free(block);
}

static void unlist(struct buffer_block *block)
{
    list_remove(&block->link);
    block_unref(block);
}

static void forget_blocks(struct buffer_opener *opener)
{
    list_for_each (block, &opener->blocks, struct buffer_block, link)
        unlist(block);
    opener->ahead_end = 0;
    opener->read_run = 0;
    opener->reads_ahead = false;
}

void reads_forget(struct buffer_file *file)
{
    list_for_each (opener, &file->openers, struct buffer_opener, link)
        forget_blocks(opener);
}

void reads_stop(struct buffer_opener *opener)
{
    forget_blocks(opener);
    loop_stop_timer(opener->file->buffer->loop, &opener->read_idle);
}

static void fall_idle(struct loop_timer *timer)
{
    forget_blocks(container_of(timer, struct buffer_opener, read_idle));
}

void reads_init(struct buffer_opener *opener)
{
    list_init(&opener->blocks);
    opener->read_idle.expired = fall_idle;
}

static void read_done(struct backend_op *op);

static void fetch_rest(struct buffer_block *block, bool background)
{
    struct buffer *buffer = block->buffer;

    block->op = opener_op(block->opener, OP_READ, read_done);
    block->op.offset = block->offset + block->count;
    block->op.size = block->size - block->count;
    block->op.background = background;
    block->sent_at = tick(buffer);
    window_send(&buffer->read_window, &block->transfer, block->op.size, loop_now(buffer->loop));
    buffer->remote->submit(buffer->remote, &block->op);
}

static void keep_data(struct buffer_block *block, struct backend_op *op)
{
    if (!block->data) {
        block->data = op->data;
        op->data = NULL;
    } else if (op->count > 0) {
        block->data = xreallocarray(block->data, block->count + op->count, 1);
        memcpy(block->data + block->count, op->data, op->count);
    }
    block->count += op->count;
}

static void read_done(struct backend_op *op)
{
    struct buffer_block *block = container_of(op, struct buffer_block, op);
    struct buffer_opener *opener = block->opener;
    struct buffer *buffer = block->buffer;

    block->error = op->error;
    if (op->error == 0 && (op->count > op->size || (op->count == 0 && !op->end_of_file)))
        block->error = -EIO;
    window_receive(&buffer->read_window, &block->transfer, block->error ? 0 : op->count,
                   loop_now(buffer->loop));
    file_merge_attr(opener->file, &op->attr, block->sent_at);
    if (block->error == 0)
        keep_data(block, op);
    free(op->data);
    if (block->error == 0 && block->count < block->size && !op->end_of_file) {
        if (!buffer->closing) {
            fetch_rest(block, false);
            return;
        }
        block->error = -ESHUTDOWN;
    }
    if (block->error)
        forget_blocks(opener);
    block->in_flight = false;
    opener->calls_in_flight--;
    file_wake(opener->file);
    block_unref(block);
}

/* It comes with a reference for the caller. */
static struct buffer_block *fetch(struct buffer_opener *opener, uint64_t offset, size_t size,
                                  bool background)
{
    struct buffer_block *block = xzalloc(sizeof(*block));

    block->buffer = opener->file->buffer;
    block->opener = opener;
    block->references = 2;
    block->offset = offset;
    block->size = size;
    block->in_flight = true;
    block->buffer->read_memory += size;
    opener->calls_in_flight++;
    fetch_rest(block, background);
    return block;
}

bool reads_fetch_ahead(struct buffer_opener *opener)
{
    struct buffer_file *file = opener->file;
    struct buffer *buffer = file->buffer;
    struct buffer_window *window = &buffer->read_window;

    if (!opener->reads_ahead || !list_is_empty(&file->extents) || file->range_changes > 0)
        return false;
    /* In step with what the reader has taken, so that one who stops early wastes little. */
    uint64_t distance = min_u64(4 * opener->read_run, 2 * window_size(window));
    uint64_t goal = min_u64(opener->read_end + distance, file->size);
    opener->ahead_end = max_u64(opener->ahead_end, opener->read_end);
    while (opener->ahead_end < goal && buffer->read_memory < MEMORY_MAX) {
        if (!window_is_open(window, loop_now(buffer->loop)))
            return true;
        size_t size = window_piece(window, buffer->remote->max_read);
        list_append(&opener->blocks, &fetch(opener, opener->ahead_end, size, true)->link);
        opener->ahead_end += size;
    }
    return false;
}

static void follow_reader(struct buffer_opener *opener, uint64_t offset, size_t size)
{
    bool allowed = !opener->file->buffer->config.no_read_ahead && !(opener->flags & O_DIRECT);

    if (offset + DISORDER_MAX < opener->read_end || offset > opener->read_end + DISORDER_MAX) {
        forget_blocks(opener);
        opener->read_end = offset;
    }
    opener->reads_ahead = allowed && opener->read_run > 0 && opener->read_run + size >= RUN_MIN;
    opener->read_run += size;
    opener->read_end = max_u64(opener->read_end, offset + size);
    loop_start_timer(opener->file->buffer->loop, &opener->read_idle, IDLE_MAX);
}

/*
 * The kernel reads ahead too, in requests so large that two of them fill a young window. They are
 * cut up as our own are, so that a stream has as many calls in flight whoever is ahead.
 */
static size_t largest_call(const struct buffer_opener *opener, size_t wanted)
{
    const struct buffer *buffer = opener->file->buffer;
    size_t most = buffer->remote->max_read;

    if (!opener->reads_ahead)
        return most;
    return min_u64(max_u64(window_piece(&buffer->read_window, most), wanted / WINDOW_PIECES), most);
}

/* The block that has the byte at `offset`: one that was read ahead, or else a new one. */
static struct buffer_block *block_for(struct buffer_opener *opener, uint64_t offset, uint64_t end,
                                      size_t largest)
{
    list_for_each (block, &opener->blocks, struct buffer_block, link) {
        if (block->offset + block->size <= offset)
            continue;
        if (block->offset <= offset) {
            block->references++;
            return block;
        }
        end = min_u64(end, block->offset);
        break;
    }
    return fetch(opener, offset, min_u64(end - offset, largest), false);
}

static void choose_blocks(struct buffer_errand *errand)
{
    struct buffer_opener *opener = errand->opener;
    const uint64_t offset = errand->op->offset, end = offset + errand->op->size;

    follow_reader(opener, offset, errand->op->size);
    size_t largest = largest_call(opener, errand->op->size);
    for (uint64_t at = offset; at < end;) {
        struct buffer_block *block = block_for(opener, at, end, largest);
        errand->blocks =
            xreallocarray(errand->blocks, errand->block_count + 1, sizeof(*errand->blocks));
        errand->blocks[errand->block_count++] = block;
        at = block->offset + block->size;
    }
    /* The end of the file is believed only once, since the file may grow. */
    list_for_each (block, &opener->blocks, struct buffer_block, link) {
        uint64_t block_end = min_u64(block->offset + block->size, opener->file->size);
        if (block_end > end)
            break;
        if (block_end > offset || block_end + DISORDER_MAX < offset || end > opener->file->size)
            unlist(block);
    }
}

static int assemble(struct buffer_errand *errand)
{
    struct backend_op *op = errand->op;
    const uint64_t end = op->offset + op->size;

    for (size_t i = 0; i < errand->block_count; i++) {
        struct buffer_block *block = errand->blocks[i];
        uint64_t at = op->offset + op->count;
        uint64_t stop = min_u64(end, block->offset + block->count);

        if (block->error)
            return block->error;
        if (errand->block_count == 1 && block->references == 1 && block->offset == at &&
            block->count >= op->size) {
            op->data = block->data;
            block->data = NULL;
        } else if (stop > at) {
            op->data = op->data ? op->data : xmalloc(op->size);
            memcpy((char *)op->data + op->count, block->data + (at - block->offset), stop - at);
        }
        op->count += stop > at ? stop - at : 0;
        if (block->count < block->size)
            break;
    }
    /* Between the server's end of the file and data that is still held here lies a hole. */
    uint64_t hole_end = min_u64(end, errand->size_at_least);
    if (op->offset + op->count < hole_end) {
        op->data = op->data ? op->data : xmalloc(op->size);
        memset((char *)op->data + op->count, 0, hole_end - op->offset - op->count);
        op->count = hole_end - op->offset;
    }
    return 0;
}

bool reads_advance(struct buffer_errand *errand, int *error)
{
    struct buffer_file *file = errand->file;
    struct backend_op *op = errand->op;

    *error = 0;
    if (!errand->taken_on) {
        if (writes_answer_read(file, op))
            return true;
        if (writes_overlap(file, op->offset, op->size) && !writes_settle(file, errand->since))
            return false;
        errand->taken_on = true;
        errand->size_at_least = list_is_empty(&file->extents) ? 0 : file->size;
        choose_blocks(errand);
    }
    for (size_t i = 0; i < errand->block_count; i++)
        if (errand->blocks[i]->in_flight)
            return false;
    *error = assemble(errand);
    return true;
}

void reads_release(struct buffer_errand *errand)
{
    for (size_t i = 0; i < errand->block_count; i++)
        block_unref(errand->blocks[i]);
    free(errand->blocks);
}

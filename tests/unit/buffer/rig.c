/* The scripted remote, which also checks the rules that every call to it must keep. */
#include "rig.h"

#include <dirent.h>

static const uint8_t file_handle[] = {1, 2, 3};

struct backend_file {
    uid_t opener;
    unsigned calls;
    struct list link;
};

static struct list remote_files;
static struct backend_credentials *anybody;

void image_resize(struct image *image, size_t size)
{
    if (size >= image->capacity) {
        image->capacity = 2 * size + 1;
        image->bytes = xreallocarray(image->bytes, image->capacity, 1);
    }
    if (size > image->size)
        memset(image->bytes + image->size, 0, size - image->size);
    image->size = size;
}

void image_write(struct image *image, uint64_t offset, const void *source, size_t size)
{
    image_resize(image, max_u64(image->size, offset + size));
    memcpy(image->bytes + offset, source, size);
}

void image_change_range(struct image *image, const struct backend_op *op)
{
    image_resize(image, max_u64(image->size, op_size_reached(op)));
    if (op->kind == OP_COPY && op->count > 0)
        memmove(image->bytes + op->offset, image->bytes + op->source_offset, op->count);
    else if ((op->flags & FALLOC_FL_PUNCH_HOLE) && op->offset < image->size)
        memset(image->bytes + op->offset, 0, min_u64(op->size, image->size - op->offset));
}

static void image_copy(struct image *to, const struct image *from)
{
    image_resize(to, from->size);
    if (from->size > 0)
        memcpy(to->bytes, from->bytes, from->size);
}

void fill_pattern(char *bytes, uint64_t offset, size_t size, unsigned salt)
{
    for (size_t i = 0; i < size; i++)
        bytes[i] = (char)(((offset + i + 1) * 2654435761u >> 13) + salt);
}

static struct backend_attr current_attr(const struct rig *rig)
{
    return (struct backend_attr){.inode = 7,
                                 .mode = rig->mode,
                                 .size = rig->cached.size,
                                 .ctime = {.seconds = (int64_t)rig->change}};
}

static void run_write(struct rig *rig, struct backend_op *op)
{
    if ((op->error = rig->write_error))
        return;
    op->count = rig->transfer_max ? min_u64(op->size, rig->transfer_max) : op->size;
    op->stable = op->flags & O_SYNC;
    op->write_verifier = rig->verifier;
    rig->bytes_written += op->count;
    rig->change++;
    if (rig->keeps_no_data) {
        rig->cached.size = max_u64(rig->cached.size, op->offset + op->count);
        return;
    }
    image_write(&rig->cached, op->offset, op->source, op->count);
    if (op->stable)
        image_write(&rig->durable, op->offset, op->source, op->count);
}

static void run_read(struct rig *rig, struct backend_op *op)
{
    if ((op->error = rig->read_error))
        return;
    op->count =
        op->offset < rig->cached.size ? min_u64(op->size, rig->cached.size - op->offset) : 0;
    if (rig->transfer_max)
        op->count = min_u64(op->count, rig->transfer_max);
    op->end_of_file = op->offset + op->count >= rig->cached.size;
    op->data = xzalloc(op->count);
    rig->bytes_read += op->count;
    if (!rig->keeps_no_data && op->count > 0)
        memcpy(op->data, rig->cached.bytes + op->offset, op->count);
}

/* A copy is within the one file. */
static void run_range_change(struct rig *rig, struct backend_op *op)
{
    struct image *images[] = {&rig->cached, &rig->durable};
    size_t size = rig->cached.size;

    if (op->kind == OP_COPY)
        op->count = min_u64(op->size, size - min_u64(size, op->source_offset));
    for (size_t i = 0; i < ARRAY_SIZE(images); i++)
        image_change_range(images[i], op);
    op->error = rig->range_error;
    rig->change++;
}

static void run_list(struct rig *rig, struct backend_op *op)
{
    op->data = op->page.entries = xmalloc(sizeof(*op->page.entries));
    op->page.count = 1;
    op->page.entries[0] = (struct backend_page_entry){.name = "f",
                                                      .handle = file_handle,
                                                      .handle_length = sizeof(file_handle),
                                                      .type = DT_REG,
                                                      .attr = current_attr(rig)};
}

void run_call(struct rig *rig, struct remote_call *call)
{
    struct backend_op *op = call->op;

    if (call->has_run)
        return;
    call->has_run = true;
    if (op->kind == OP_WRITE) {
        run_write(rig, op);
    } else if (op->kind == OP_READ) {
        run_read(rig, op);
    } else if (op->kind == OP_LIST) {
        run_list(rig, op);
    } else if (op->kind == OP_FSYNC) {
        op->error = rig->commit_error;
        op->write_verifier = rig->verifier;
        if (op->error == 0 && !rig->keeps_no_data)
            image_copy(&rig->durable, &rig->cached);
    } else if (op->kind == OP_SETATTR && (op->set & SET_SIZE)) {
        image_resize(&rig->cached, op->new_attr.size);
        image_resize(&rig->durable, op->new_attr.size);
        rig->change++;
    } else if (op->kind == OP_ALLOCATE || op->kind == OP_COPY) {
        run_range_change(rig, op);
    } else if (op->kind == OP_GETATTR) {
        op->error = rig->getattr_error;
    } else if (op->kind == OP_LOOKUP) {
        op->handle.length = sizeof(file_handle);
        memcpy(op->handle.bytes, file_handle, sizeof(file_handle));
    }
    bool is_data = op->kind == OP_WRITE || op->kind == OP_READ || op->kind == OP_FSYNC ||
                   op->kind == OP_ALLOCATE || op->kind == OP_COPY;
    if ((op->error && (op->kind == OP_GETATTR || op_changes_range(op))) ||
        (op->kind == OP_LOCK && rig->locks_omit_attrs))
        return;
    if (op->kind != OP_LIST && op->kind != OP_CLOSE && !(is_data && rig->omits_attrs))
        op->attr = current_attr(rig);
}

static void complete(struct rig *rig, struct remote_call *call)
{
    struct backend_op *op = call->op;

    list_remove(&call->link);
    list_append(&rig->answered_calls, &call->link);
    if (op->file)
        op->file->calls--;
    if (op->kind == OP_OPEN && op->error == 0) {
        op->file = xzalloc(sizeof(*op->file));
        op->file->opener = op->credentials->uid;
        list_append(&remote_files, &op->file->link);
        rig->open_files++;
    } else if (op->kind == OP_CLOSE && op->file) {
        list_remove(&op->file->link);
        free(op->file);
        rig->open_files--;
    }
    op->done(op);
}

void deliver(struct rig *rig, struct remote_call *call)
{
    assert_non_null(call);
    run_call(rig, call);
    complete(rig, call);
    loop_run_once(rig->loop, 0);
}

static void remote_submit(struct backend *backend, struct backend_op *op)
{
    struct rig *rig = container_of(backend, struct rig, remote);
    struct remote_call *call = xzalloc(sizeof(*call));

    assert_int_not_equal(op->kind, OP_FLUSH);
    if (op->kind == OP_READ || op->kind == OP_WRITE)
        assert_in_range(op->size, 1, op->kind == OP_READ ? backend->max_read : backend->max_write);
    if (op->kind == OP_COPY)
        assert_int_equal(op->credentials->uid, op->source_file->opener);
    if (op->file) {
        assert_int_equal(op->credentials->uid, op->file->opener);
        if (op->kind == OP_CLOSE)
            assert_int_equal(op->file->calls, 0);
        op->file->calls++;
    }
    rig->counts[op->kind]++;
    rig->stable_writes += op->kind == OP_WRITE && (op->flags & O_SYNC);
    call->op = op;
    list_append(&rig->calls, &call->link);
}

static void remote_destroy(struct backend *backend)
{
    struct rig *rig = container_of(backend, struct rig, remote);

    list_for_each (call, &rig->calls, struct remote_call, link) {
        call->op->error = -ESHUTDOWN;
        complete(rig, call);
    }
    for (struct list *link; (link = list_pop(&rig->answered_calls));)
        free(container_of(link, struct remote_call, link));
    for (struct list *link; (link = list_pop(&remote_files));)
        free(container_of(link, struct backend_file, link));
}

struct remote_call *oldest_call(struct rig *rig, enum backend_op_kind kind)
{
    list_for_each (call, &rig->calls, struct remote_call, link)
        if (call->op->kind == kind || kind == OP_KIND_COUNT)
            return call;
    return NULL;
}

unsigned count_calls(struct rig *rig)
{
    unsigned count = 0;

    list_for_each (call, &rig->calls, struct remote_call, link)
        count++;
    return count;
}

void serve_all(struct rig *rig)
{
    for (struct remote_call *call; (call = oldest_call(rig, OP_KIND_COUNT));)
        deliver(rig, call);
}

void restart_server(struct rig *rig)
{
    image_copy(&rig->cached, &rig->durable);
    rig->verifier++;
    rig->change++;
}

void write_as_other_client(struct rig *rig, uint64_t offset, const void *source, size_t size)
{
    image_write(&rig->cached, offset, source, size);
    image_write(&rig->durable, offset, source, size);
    rig->change++;
}

static void request_done(struct backend_op *op)
{
    struct core_request *request = container_of(op, struct core_request, op);

    assert_false(request->done);
    request->done = true;
}

struct core_request *start(struct rig *rig, const struct user_file *file, struct backend_op op)
{
    struct core_request *request = xzalloc(sizeof(*request));

    request->op = op;
    request->op.done = request_done;
    request->op.target = request->op.other =
        (struct backend_object){.handle = file_handle, .handle_length = sizeof(file_handle)};
    request->op.expected =
        (struct backend_expectation){.handle = file_handle, .handle_length = sizeof(file_handle)};
    request->op.credentials = file ? file->credentials : anybody;
    request->op.file = file ? file->file : NULL;
    list_append(&rig->requests, &request->link);
    rig->buffer->submit(rig->buffer, &request->op);
    assert_false(request->done);
    loop_run_once(rig->loop, 0);
    return request;
}

struct backend_op *await(struct rig *rig, struct core_request *request)
{
    while (!request->done)
        deliver(rig, oldest_call(rig, OP_KIND_COUNT));
    return &request->op;
}

struct backend_op *perform(struct rig *rig, const struct user_file *file, struct backend_op op)
{
    return await(rig, start(rig, file, op));
}

void request_free(struct core_request *request)
{
    assert_true(request->done);
    list_remove(&request->link);
    free(request->op.data);
    free(request);
}

static struct backend_credentials *users[4];

struct user_file open_as(struct rig *rig, uid_t uid, int flags)
{
    struct user_file file = {.credentials = users[uid]};
    struct backend_op *op =
        perform(rig, &file, (struct backend_op){.kind = OP_OPEN, .flags = flags});

    assert_int_equal(op->error, 0);
    file.file = op->file;
    return file;
}

int close_file(struct rig *rig, struct user_file *file)
{
    int error = perform(rig, file, (struct backend_op){.kind = OP_CLOSE})->error;

    file->file = NULL;
    return error;
}

struct backend_op write_op(uint64_t offset, const void *source, size_t size)
{
    return (struct backend_op){.kind = OP_WRITE, .offset = offset, .source = source, .size = size};
}

struct backend_op read_op(uint64_t offset, size_t size)
{
    return (struct backend_op){.kind = OP_READ, .offset = offset, .size = size};
}

void pass_time(struct rig *rig, uint64_t duration)
{
    uint64_t end = loop_now(rig->loop) + duration;

    while (loop_now(rig->loop) < end)
        loop_run_once(rig->loop, end - loop_now(rig->loop));
}

void rig_configure(struct rig *rig, struct buffer_config config)
{
    if (rig->buffer)
        rig->buffer->destroy(rig->buffer);
    rig->buffer = buffer_backend_new(rig->loop, &rig->remote, &config);
}

int rig_setup(void **state)
{
    struct rig *rig = xzalloc(sizeof(*rig));

    rig->remote = (struct backend){
        .submit = remote_submit, .destroy = remote_destroy, .max_read = MIB, .max_write = MIB};
    rig->loop = loop_new_simulated();
    rig->mode = S_IFREG | 0644;
    list_init(&rig->calls);
    list_init(&rig->answered_calls);
    list_init(&rig->requests);
    list_init(&remote_files);
    for (uid_t uid = 0; uid < ARRAY_SIZE(users); uid++)
        users[uid] = credentials_new(uid, uid, NULL, 0);
    anybody = users[0];
    rig_configure(rig, (struct buffer_config){0});
    *state = rig;
    return 0;
}

int rig_teardown(void **state)
{
    struct rig *rig = *state;

    rig->buffer->destroy(rig->buffer);
    list_for_each (request, &rig->requests, struct core_request, link)
        request_free(request);
    for (size_t i = 0; i < ARRAY_SIZE(users); i++) {
        assert_int_equal(users[i]->references, 1);
        credentials_unref(users[i]);
    }
    loop_free(rig->loop);
    free(rig->cached.bytes);
    free(rig->durable.bytes);
    free(rig);
    return 0;
}

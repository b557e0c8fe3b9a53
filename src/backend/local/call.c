/*
 * A call's own copy of its operation. A worker can be stuck in a system call for ever, and the
 * backend must still be able to give the operation back. So a worker sees only this copy, and
 * nothing that the submitter owns. The data of a write is the one exception: it is too large to
 * copy, so a write is never abandoned.
 */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

static size_t string_size(const char *text)
{
    return text ? strlen(text) + 1 : 0;
}

static size_t object_size(const struct backend_object *object)
{
    return object->handle_length + string_size(object->path);
}

/* Copies to `*room`, and moves that on. NULL stays NULL. */
static const void *keep(char **room, const void *bytes, size_t size)
{
    char *copy = *room;

    if (!bytes)
        return NULL;
    *room += size;
    return memcpy(copy, bytes, size);
}

static const char *keep_string(char **room, const char *text)
{
    return keep(room, text, string_size(text));
}

static void keep_object(char **room, struct backend_object *object)
{
    object->handle = keep(room, object->handle, object->handle_length);
    object->path = keep_string(room, object->path);
}

struct local_call *local_call_new(struct local *local, struct backend_op *submitted)
{
    size_t value_size = submitted->kind == OP_SETXATTR ? submitted->size : 0;
    struct local_call *call =
        xmalloc(sizeof(*call) + object_size(&submitted->target) + object_size(&submitted->other) +
                string_size(submitted->name) + string_size(submitted->other_name) +
                string_size(submitted->text) + submitted->expected.handle_length + value_size);
    struct backend_op *op = &call->op;
    char *room = call->bytes;

    call->job = (struct local_job){.background = submitted->background,
                                   .may_be_abandoned = submitted->kind != OP_WRITE};
    call->local = local;
    call->submitted = submitted;
    *op = *submitted;
    op->statfs = &call->statfs;
    if (op->credentials)
        credentials_ref(op->credentials);
    keep_object(&room, &op->target);
    keep_object(&room, &op->other);
    op->name = keep_string(&room, op->name);
    op->other_name = keep_string(&room, op->other_name);
    op->text = keep_string(&room, op->text);
    op->expected.handle = keep(&room, op->expected.handle, op->expected.handle_length);
    if (op->kind == OP_SETXATTR)
        op->source = keep(&room, op->source, value_size);
    return call;
}

void local_call_complete(struct local_call *call)
{
    const struct backend_op *results = &call->op;
    struct backend_op *op = call->submitted;

    op->error = results->error;
    op->file = results->file;
    op->handle = results->handle;
    op->attr = results->attr;
    op->dir_attr = results->dir_attr;
    op->other_dir_attr = results->other_dir_attr;
    op->rights = results->rights;
    op->data = results->data;
    op->count = results->count;
    op->found_offset = results->found_offset;
    op->page = results->page;
    op->lock = results->lock;
    if (op->kind == OP_STATFS && op->error == 0)
        *op->statfs = call->statfs;
    credentials_unref(results->credentials);
    free(call);
    op->done(op);
}

void local_call_abandon(struct local_call *call)
{
    struct backend_op *op = call->submitted;

    op->error = -ESHUTDOWN;
    op->done(op);
}

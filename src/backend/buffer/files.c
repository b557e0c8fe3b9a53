/*
 * Files and their openers, and what is known of each file's size. A file outlives its last close
 * for as long as a reply may still come that is older than its last write.
 */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

struct buffer_file *file_find(struct buffer *buffer, const uint8_t *handle, size_t length)
{
    if (buffer->files.count == 0 || !handle || length == 0)
        return NULL;
    for (struct table_link *link = table_find(&buffer->files, table_hash(handle, length)); link;
         link = table_find_next(link)) {
        struct buffer_file *file = container_of(link, struct buffer_file, table_link);
        if (file->handle.length == length && memcmp(file->handle.bytes, handle, length) == 0)
            return file;
    }
    return NULL;
}

static struct buffer_file *file_new(struct buffer *buffer, const uint8_t *handle, uint8_t length)
{
    struct buffer_file *file = xzalloc(sizeof(*file));

    file->buffer = buffer;
    file->handle.length = length;
    memcpy(file->handle.bytes, handle, length);
    list_init(&file->openers);
    list_init(&file->errands);
    writes_init(file);
    table_insert(&buffer->files, &file->table_link, table_hash(handle, length));
    return file;
}

struct buffer_file *file_get(struct buffer *buffer, const uint8_t *handle, uint8_t length)
{
    struct buffer_file *file = file_find(buffer, handle, length);

    return file ? file : file_new(buffer, handle, length);
}

static void file_free(struct buffer_file *file)
{
    table_remove(&file->buffer->files, &file->table_link);
    list_remove(&file->busy_link);
    list_remove(&file->retired_link);
    loop_stop_timer(file->buffer->loop, &file->age);
    free(file);
}

void file_wake(struct buffer_file *file)
{
    if (!list_is_linked(&file->busy_link))
        list_append(&file->buffer->busy_files, &file->busy_link);
    loop_defer(file->buffer->loop, &file->buffer->pump);
}

void file_hold(struct buffer_file *file)
{
    file->users++;
    list_remove(&file->retired_link);
}

void file_release(struct buffer_file *file)
{
    if (--file->users == 0)
        list_append(&file->buffer->retired_files, &file->retired_link);
}

void files_sweep(struct buffer *buffer)
{
    struct buffer_errand *oldest =
        list_item_or_null(buffer->relays.next, &buffer->relays, struct buffer_errand, link);

    list_for_each (file, &buffer->retired_files, struct buffer_file, retired_link) {
        if (oldest && oldest->since < file->changed_at)
            break;
        file_free(file);
    }
}

void files_free(struct buffer *buffer)
{
    table_for_each (link, &buffer->files) {
        struct buffer_file *file = container_of(link, struct buffer_file, table_link);
        writes_discard(file);
        list_for_each (opener, &file->openers, struct buffer_opener, link)
            opener_free(opener);
        file_free(file);
    }
    table_trim(&buffer->files);
}

/* Within one tick of the server's clock, the smaller file is taken to be the earlier. */
static bool is_older(const struct backend_attr *a, const struct backend_attr *b)
{
    if (a->change != b->change && a->change != 0 && b->change != 0)
        return a->change < b->change;
    int order = file_time_compare(a->ctime, b->ctime);
    return order != 0 ? order < 0 : a->size < b->size;
}

void file_merge_attr(struct buffer_file *file, struct backend_attr *attr, uint64_t since)
{
    if (attr->mode == 0)
        return;
    bool raced = since < file->changed_at || !list_is_empty(&file->extents);
    bool before_resize = since < file->resized_at;
    bool ends_doubt = file->size_is_unsure && since > file->resized_at;

    if (file->attr.mode != 0 && !ends_doubt &&
        (before_resize || (since < file->attr_at && is_older(attr, &file->attr)))) {
        *attr = file->attr;
    } else {
        if (!attr_same_version(attr, &file->attr))
            file_doubt_contents(file);
        file->attr = *attr;
        file->attr_at = tick(file->buffer);
        file->attr_covers_writes |= !raced;
        file->size_is_unsure &= !ends_doubt;
        if (!before_resize && !file->size_is_unsure)
            file->size = raced ? max_u64(file->size, attr->size) : attr->size;
    }
    attr->size = file->size_is_unsure ? max_u64(file->size, attr->size) : file->size;
}

void file_doubt_contents(struct buffer_file *file)
{
    file->is_blank = false;
    reads_forget(file);
}

void file_doubt_size(struct buffer_file *file)
{
    file->size = writes_end(file);
    file->size_is_unsure = true;
    file->attr_covers_writes = false;
    file->resized_at = tick(file->buffer);
}

struct buffer_opener *opener_new(struct buffer *buffer, const struct backend_op *op,
                                 const struct backend_handle *handle)
{
    struct buffer_opener *opener = xzalloc(sizeof(*opener));

    opener->file = file_get(buffer, handle->bytes, handle->length);
    opener->remote_file = op->file;
    opener->credentials = credentials_ref(op->credentials);
    opener->flags = op->flags;
    reads_init(opener);
    list_append(&opener->file->openers, &opener->link);
    file_hold(opener->file);
    return opener;
}

void opener_free(struct buffer_opener *opener)
{
    reads_stop(opener);
    list_remove(&opener->link);
    file_release(opener->file);
    credentials_unref(opener->credentials);
    free(opener);
}

struct backend_op opener_op(const struct buffer_opener *opener, enum backend_op_kind kind,
                            void (*done)(struct backend_op *op))
{
    const struct buffer_file *file = opener->file;

    return (struct backend_op){
        .kind = kind,
        .done = done,
        .credentials = opener->credentials,
        .file = opener->remote_file,
        .target = {.handle = file->handle.bytes,
                   .handle_length = file->handle.length,
                   .mode = file->attr.mode,
                   .uid = file->attr.uid,
                   .gid = file->attr.gid},
    };
}

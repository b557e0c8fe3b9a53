/*
 * A server that cannot be believed. The call has run as usual, and then its reply is spoilt. What a
 * backend makes itself stays right: its open files, and the memory behind a page or a link's text.
 */
#include "server.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static uint64_t random_file_id(void)
{
    return 1 + random_below(random_percent(50) ? min_u64(3, store.file_count) : store.file_count);
}

static uint64_t extreme(void)
{
    static const uint64_t values[] = {0, 1, INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX};

    return values[random_below(ARRAY_SIZE(values))];
}

static void spoil_attr(struct backend_attr *attr)
{
    static const uint32_t types[] = {S_IFREG, S_IFDIR, S_IFLNK, S_IFIFO, S_IFCHR};

    switch (random_below(8)) {
    case 0:
        *attr = (struct backend_attr){.inode = attr->inode};
        break;
    case 1:
    case 2:
        attr->mode = (attr->mode & ALLPERMS) | types[random_below(ARRAY_SIZE(types))];
        break;
    case 3:
        *attr = store_file(random_file_id())->attr;
        break;
    case 4:
        attr->nlink = extreme();
        break;
    case 5:
        attr->size = extreme();
        break;
    case 6:
        attr->inode = extreme();
        attr->volume = extreme();
        break;
    default:
        attr->change = extreme();
        attr->mtime = attr->ctime = (struct backend_file_time){(int64_t)extreme(), 0};
    }
}

/* Another file's handle, with either file's attributes. */
static void swap_handle(uint8_t *handle, struct backend_attr *attr)
{
    uint64_t id = random_file_id();

    memcpy(handle, &id, sizeof(id));
    if (random_percent(50))
        *attr = store_file(id)->attr;
}

static void spoil_entry(struct backend_page *page)
{
    static const char *const names[] = {"", ".", "..", "x/y", ".snapshot", STAND_IN_PREFIX};
    struct backend_page_entry *entry = &page->entries[random_below(page->count)];

    switch (random_below(7)) {
    case 0:
        entry->name = names[random_below(ARRAY_SIZE(names))];
        break;
    case 1:
        entry->name = page->entries[0].name;
        break;
    case 2:
        entry->handle_length = 0;
        break;
    case 3:
        if (entry->handle)
            swap_handle((uint8_t *)entry->handle, &entry->attr);
        break;
    case 4:
        entry->type = random_below(16);
        break;
    case 5:
        page->entries[page->count - 1].cookie = extreme();
        break;
    default:
        spoil_attr(&entry->attr);
    }
}

static void spoil_result(struct backend_op *op)
{
    if (op->kind == OP_LIST && op->page.count > 0 && random_percent(80)) {
        spoil_entry(&op->page);
    } else if (op->kind == OP_LIST) {
        op->page.count = random_below(op->page.count + 1);
        op->page.end = random_percent(50);
    } else if (op->kind == OP_READ || op->kind == OP_WRITE) {
        op->count = random_percent(30) ? 0 : op->size + 1 + random_below(1 << 20);
        op->end_of_file = random_percent(50);
    } else if (op->kind == OP_ACCESS) {
        op->rights = random_below(16);
    } else if (random_percent(20)) {
        op->handle.length = 0;
    } else {
        op->handle.length = sizeof(uint64_t);
        swap_handle(op->handle.bytes, &op->attr);
    }
}

static void spoil_verdict(struct backend_op *op)
{
    static const int errors[] = {0, 0, ESTALE, ESTALE, ENOENT, EEXIST, ENOTDIR, ENOTEMPTY, EACCES};

    if (op->kind != OP_OPEN && op->kind != OP_CREATE)
        op->error = -errors[random_below(ARRAY_SIZE(errors))];
}

void spoil_reply(struct backend_op *op)
{
    uint64_t choice = random_below(100);

    if (choice < 45)
        spoil_result(op);
    else if (choice < 75)
        spoil_attr(&op->attr);
    else if (choice < 88)
        spoil_attr(random_percent(80) ? &op->dir_attr : &op->other_dir_attr);
    else
        spoil_verdict(op);
}

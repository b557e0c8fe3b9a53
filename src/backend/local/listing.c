/* Pages of a directory. Cookies are the file system's own offsets, so no state is kept between. */
#include "internal.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* About a thousand short names. */
#define PAGE_BYTES ((size_t)32 * 1024)

_Static_assert(offsetof(struct dirent, d_name) == 19, "the records of getdents64(2) are dirents");

/* Fills the buffer, or finds the end, which saves the core a call for an empty last page. */
static ssize_t read_records(int fd, uint64_t cookie, char *records, bool *end)
{
    size_t length = 0;

    if (cookie != 0 && lseek(fd, (off_t)cookie, SEEK_SET) == -1)
        return errno == EINVAL ? -ESPIPE : -errno;
    while (!*end && PAGE_BYTES - length >= sizeof(struct dirent)) {
        ssize_t count = syscall(SYS_getdents64, fd, records + length, PAGE_BYTES - length);
        if (count < 0)
            return errno == ENOENT ? -ESTALE : -errno;
        *end = count == 0;
        length += count;
    }
    return (ssize_t)length;
}

/* The next record that is not "." or "..". */
static const struct dirent *next_record(const char *records, size_t length, size_t *offset)
{
    while (*offset < length) {
        const struct dirent *record = (const void *)(records + *offset);
        *offset += record->d_reclen;
        if (name_is_valid(record->d_name, strlen(record->d_name)))
            return record;
    }
    return NULL;
}

static int compare_inodes(const void *a, const void *b)
{
    uint64_t left = (*(struct backend_page_entry *const *)a)->attr.inode;
    uint64_t right = (*(struct backend_page_entry *const *)b)->attr.inode;

    return (left > right) - (left < right);
}

/* In inode order, which a cold disk reads fastest. An entry that fails stays a name only. */
static void add_attrs(struct local_worker *worker, const struct local_place *dir,
                      struct backend_page *page, uint8_t *handles)
{
    AUTO_FREE struct backend_page_entry **order = xreallocarray(NULL, page->count, sizeof(*order));

    for (size_t i = 0; i < page->count; i++)
        order[i] = &page->entries[i];
    qsort(order, page->count, sizeof(*order), compare_inodes);
    for (size_t i = 0; i < page->count; i++) {
        struct backend_page_entry *entry = order[i];
        struct backend_handle handle;

        if (describe_name(worker, dir, entry->name, false, &handle, &entry->attr) < 0)
            continue;
        entry->handle = memcpy(handles + i * handle.length, handle.bytes, handle.length);
        entry->handle_length = handle.length;
        entry->type = IFTODT(entry->attr.mode);
    }
}

int local_list(struct local_worker *worker, struct backend_op *op, struct local_place *target)
{
    struct backend_page *page = &op->page;
    int fd = reopen(target->fd, O_RDONLY | O_DIRECTORY);

    if (fd < 0)
        return fd;
    /* From before the reading, so that a change during it shows in the next look. */
    op->dir_attr = target->attr;
    if (target->volume.is_remote && page->cookie == 0)
        read_attr(fd, ATTR_FROM_SERVER, &op->dir_attr);
    AUTO_FREE char *records = xmalloc(PAGE_BYTES);
    page->end = false;
    ssize_t length = read_records(fd, page->cookie, records, &page->end);
    close(fd);
    if (length < 0)
        return (int)length;

    page->count = 0;
    for (size_t offset = 0; next_record(records, length, &offset);)
        page->count++;
    size_t handle_bytes = page->want_attrs ? page->count * target->handle.length : 0;
    op->data = page->entries =
        xmalloc(page->count * sizeof(*page->entries) + handle_bytes + length);
    uint8_t *handles = (uint8_t *)(page->entries + page->count);
    char *names = (char *)handles + handle_bytes;

    size_t offset = 0;
    for (size_t i = 0; i < page->count; i++) {
        const struct dirent *record = next_record(records, length, &offset);
        page->entries[i] = (struct backend_page_entry){
            .name = names,
            .cookie = record->d_off,
            .type = record->d_type,
            .attr = {.volume = target->volume.device, .inode = record->d_ino},
        };
        names = stpcpy(names, record->d_name) + 1;
    }
    if (page->want_attrs)
        add_attrs(worker, target, page, handles);
    return 0;
}

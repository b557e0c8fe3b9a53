/* The scripted backend's listings, in each of the ways that real servers number their entries. */
#include "server.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_PAGE_SIZE 100
#define REPEATED_ENTRIES 2

struct entry_storage {
    uint64_t handle;
    char name[NAME_LENGTH_MAX + 1];
};

static bool counts_positions(void)
{
    return server.personality.cookies == COOKIES_INDEX ||
           server.personality.cookies == COOKIES_VERIFIED;
}

/* Changes whenever a position does. */
static uint64_t verifier_of(struct stored_file *dir)
{
    uint64_t verifier = 1;

    list_for_each (entry, &dir->names, struct stored_name, dir_link)
        verifier = verifier * 1000003 + entry->cookie;
    return verifier;
}

/* How many entries come before the page. */
static uint64_t find_start(struct stored_file *dir, uint64_t cookie)
{
    uint64_t position = 0, last_cookie = 0;

    if (counts_positions())
        return cookie;
    list_for_each (entry, &dir->names, struct stored_name, dir_link) {
        if (entry->cookie > cookie)
            break;
        position += !entry->hidden;
        last_cookie = entry->cookie;
    }
    switch (server.personality.cookies) {
    case COOKIES_RESTART:
        return last_cookie == cookie ? position : 0;
    case COOKIES_REPEAT:
        return position - min_u64(position, REPEATED_ENTRIES);
    case COOKIES_STUCK:
        return 0;
    default:
        return position;
    }
}

static void fill_entry(struct backend_page_entry *out, struct entry_storage *storage,
                       const struct stored_name *entry, bool with_attrs)
{
    const struct backend_attr *attr = &entry->file->attr;

    storage->handle = entry->file->id;
    out->name = memcpy(storage->name, entry->text, strlen(entry->text) + 1);
    out->cookie = entry->cookie;
    out->type = server.personality.names_only ? DT_UNKNOWN : IFTODT(attr->mode);
    out->attr.inode = attr->inode;
    if (with_attrs) {
        out->attr = *attr;
        out->handle = (const uint8_t *)&storage->handle;
        out->handle_length = sizeof(storage->handle);
    }
}

int serve_page(struct stored_file *dir, struct backend_op *op)
{
    const struct personality *style = &server.personality;
    struct backend_page *page = &op->page;
    size_t capacity = style->page_size ? style->page_size : DEFAULT_PAGE_SIZE;
    bool with_attrs = !style->names_only && (page->want_attrs || !style->costly_attrs) &&
                      store_rights(dir, op->credentials) & RIGHT_EXECUTE;
    uint64_t verifier = style->cookies == COOKIES_VERIFIED ? verifier_of(dir) : 0;

    if (page->cookie != 0 && (style->cookies == COOKIES_REJECTED ||
                              (style->cookies == COOKIES_VERIFIED && page->verifier != verifier)))
        return -ESPIPE;
    free(op->data);
    op->data =
        xzalloc(capacity * (sizeof(struct backend_page_entry) + sizeof(struct entry_storage)));
    page->entries = op->data;
    page->verifier = verifier;
    page->count = 0;
    page->end = true;

    struct entry_storage *storage = (void *)(page->entries + capacity);
    uint64_t start = find_start(dir, page->cookie), position = 0;
    list_for_each (entry, &dir->names, struct stored_name, dir_link) {
        if (entry->hidden || position++ < start)
            continue;
        if (page->count == capacity) {
            page->end = false;
            break;
        }
        struct backend_page_entry *out = &page->entries[page->count];
        fill_entry(out, &storage[page->count++], entry, with_attrs);
        if (counts_positions())
            out->cookie = position;
        trace("      %s is %ju, cookie %ju", out->name, (uintmax_t)out->attr.inode,
              (uintmax_t)out->cookie);
    }
    return 0;
}

/*
 * Answers the calls that only look at a draft. It owns nothing. Its author is a draft's owner, so
 * the owner's mode bits say what they may do. Whatever those do not allow is left to the backend.
 */
#include "draft_answers.h"

#include <dirent.h>
#include <unistd.h>

void draft_describe(const struct core_draft *draft, struct backend_op *op)
{
    op->handle.length = draft->node->handle_length;
    memcpy(op->handle.bytes, draft->node->handle, op->handle.length);
    op->attr = draft->attr;
}

static int look_up(const struct core_draft *dir, struct backend_op *op)
{
    const struct core_draft_name *name = draft_find_name(dir, op->name);

    if (!(dir->attr.mode & S_IXUSR) || (!name && draft_may_have_name(dir, op->name)))
        return NOT_FROM_MEMORY;
    op->dir_attr = dir->attr;
    if (name)
        draft_describe(name->file, op);
    return name ? 0 : -ENOENT;
}

/* One page has them all. It points into the drafts, and is taken in before they can change. */
static int list(const struct core_draft *dir, struct backend_op *op)
{
    struct backend_page *page = &op->page;
    size_t count = 0;

    if (dir->has_lost_names || page->cookie != 0 || (dir->attr.mode & S_IRUSR) == 0)
        return NOT_FROM_MEMORY;
    list_for_each (name, &dir->children, struct core_draft_name, dir_link)
        count++;
    op->data = page->entries = xreallocarray(NULL, count + 1, sizeof(*page->entries));
    list_for_each (name, &dir->children, struct core_draft_name, dir_link) {
        page->entries[page->count] = (struct backend_page_entry){
            .name = name->text,
            .cookie = page->count + 1,
            .handle = name->file->node->handle,
            .handle_length = name->file->node->handle_length,
            .type = IFTODT(name->file->attr.mode),
            .attr = name->file->attr,
        };
        page->count++;
    }
    page->end = true;
    op->dir_attr = dir->attr;
    return 0;
}

/* Root owns its files only where the backend takes it for root, and no mode binds it there. */
static unsigned owner_rights(const struct core_draft *draft)
{
    uint32_t mode = draft->attr.mode;

    if (draft->attr.uid == 0)
        mode |= S_IRUSR | S_IWUSR | (S_ISDIR(mode) || (mode & (S_IXGRP | S_IXOTH)) ? S_IXUSR : 0);
    return (mode & S_IRUSR ? RIGHT_READ : 0) | (mode & S_IXUSR ? RIGHT_EXECUTE : 0) |
           (mode & S_IWUSR ? RIGHT_WRITE | (S_ISDIR(mode) ? RIGHT_DELETE : 0) : 0);
}

static int open_draft(struct core_draft *draft, struct backend_op *op)
{
    uint32_t needed = owner_bits_for(op->flags) | (op->flags & OPEN_FOR_EXEC ? S_IXUSR : 0);

    if (draft->is_leaving || !S_ISREG(draft->attr.mode) || (draft->attr.mode & needed) != needed ||
        (op->flags & (O_DSYNC | O_DIRECT)))
        return NOT_FROM_MEMORY;
    op->rights = owner_rights(draft);
    draft->was_reopened = true;
    return 0;
}

static int give_data(const struct core_draft *draft, struct backend_op *op, uint64_t size)
{
    uint64_t start = min_u64(op->offset, draft->attr.size);

    op->count = min_u64(size, draft->attr.size - start);
    op->end_of_file = start + op->count == draft->attr.size;
    if (op->count > 0)
        op->data = memcpy(xmalloc(op->count), draft->data + start, op->count);
    return 0;
}

static int read_own(struct core_draft *draft, struct backend_op *op)
{
    switch (op->kind) {
    case OP_GETATTR:
        return 0;
    case OP_ACCESS:
        op->rights = owner_rights(draft);
        return 0;
    case OP_READLINK:
        return S_ISLNK(draft->attr.mode) ? give_data(draft, op, UINT64_MAX) : NOT_FROM_MEMORY;
    case OP_GETACL:
        return draft->tree->has_no_acls ? 0 : NOT_FROM_MEMORY;
    case OP_GETXATTR:
        return strcmp(op->name, XATTR_NFS4_ACL) == 0 || !(draft->attr.mode & S_IRUSR)
                   ? NOT_FROM_MEMORY
                   : -ENODATA;
    case OP_OPEN:
        return open_draft(draft, op);
    case OP_READ:
        return give_data(draft, op, op->size);
    case OP_FLUSH:
        return draft->is_leaving ? NOT_FROM_MEMORY : 0;
    case OP_SEEK:
        return -EOPNOTSUPP;
    default:
        return NOT_FROM_MEMORY;
    }
}

int draft_read(struct core_draft *draft, struct backend_op *op)
{
    if (op->kind == OP_LOOKUP)
        return look_up(draft, op);
    if (op->kind == OP_LIST)
        return list(draft, op);

    int result = read_own(draft, op);
    if (result != NOT_FROM_MEMORY)
        op->attr = draft->attr;
    return result;
}

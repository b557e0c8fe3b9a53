/*
 * Says which changes to a draft may be answered from memory, and makes them. It owns nothing. Such
 * a change is one that the backend allows any owner, and it touches only drafts of one tree that
 * are not leaving. A name is replaced or removed only while the backend has not heard of it.
 */
#include "draft_answers.h"

#include "calls/creation.h"
#include "calls/open_file.h"

#include <endian.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>

#define SET_ID_BITS (S_ISUID | S_ISGID)
#define ACCESS_BITS (S_IRWXU | S_IRWXG | S_IRWXO)

static bool may_change_names(const struct core_draft *dir, const struct core_tree *tree)
{
    return dir && dir->tree == tree && !dir->is_leaving &&
           (dir->attr.mode & (S_IWUSR | S_IXUSR)) == (S_IWUSR | S_IXUSR);
}

static bool is_free(const struct core_draft *dir, const char *text)
{
    return !draft_find_name(dir, text) && !draft_may_have_name(dir, text);
}

/* An open file keeps a stand-in's name, but an open may have crossed the removal. */
static bool may_cancel(const struct core_draft_name *name)
{
    if (!draft_name_is_unsent(name))
        return false;
    const struct core_draft *file = name->file;
    return list_is_empty(&file->children) && !file->has_lost_names &&
           (file->attr.nlink > 1 || !node_is_open(file->node));
}

static bool may_make(const struct core_draft *dir, const struct backend_op *op)
{
    if (op->kind == OP_SYMLINK)
        return true;
    if (op->mode & SET_ID_BITS)
        return false;
    return op->kind == OP_MKDIR ? dir->depth < TREE_DEPTH_MAX : !(op->flags & (O_DSYNC | O_DIRECT));
}

static bool may_link(const struct core_draft *dir, const struct core_draft *file)
{
    return file && file->tree == dir->tree && !file->is_leaving && !node_is_dir(file->node);
}

/* A directory's new name must show all of it at once, which only the backend's rename does. */
static bool may_rename(const struct core_draft *from, const struct core_call *call)
{
    const struct core_draft *to = draft_of(call->other);
    const struct core_draft_name *source = draft_find_name(from, call->name),
                                 *replaced = draft_find_name(to, call->other_name);

    if (call->op.flags != 0 || !may_change_names(to, from->tree) || !draft_name_is_unsent(source) ||
        node_is_dir(source->file->node))
        return false;
    return replaced ? may_cancel(replaced) && replaced->file != source->file &&
                          !node_is_dir(replaced->file->node)
                    : is_free(to, call->other_name);
}

static bool has_staying_child(const struct core_draft *dir)
{
    list_for_each (name, &dir->children, struct core_draft_name, dir_link)
        if (!name->file->is_leaving)
            return true;
    return false;
}

static enum core_draft_plan plan_if(bool is_allowed, enum core_draft_plan plan)
{
    return is_allowed ? plan : PLAN_NONE;
}

static enum core_draft_plan plan_name_change(const struct core_draft *dir,
                                             const struct core_call *call)
{
    const struct core_draft_name *name = draft_find_name(dir, call->name);

    if (!may_change_names(dir, dir->tree))
        return PLAN_NONE;
    switch (call->op.kind) {
    case OP_CREATE:
    case OP_MKDIR:
    case OP_SYMLINK:
        return plan_if(is_free(dir, call->name) && may_make(dir, &call->op), PLAN_CREATION);
    case OP_LINK:
        return plan_if(is_free(dir, call->name) && may_link(dir, draft_of(call->other)),
                       PLAN_CREATION);
    case OP_UNLINK:
        return plan_if(may_cancel(name) && !node_is_dir(name->file->node), PLAN_FREE);
    case OP_RMDIR:
        return plan_if(name && node_is_dir(name->file->node) &&
                           (may_cancel(name) || has_staying_child(name->file)),
                       PLAN_FREE);
    case OP_RENAME:
        return plan_if(may_rename(dir, call), PLAN_CREATION);
    default:
        return PLAN_NONE;
    }
}

/* `cp -a` makes a read-only directory so, and opens it up to fill it. */
static bool has_only_unsent_name(const struct core_draft *dir)
{
    return node_lacks_handle(dir->node) && !dir->being_sent &&
           dir->creations.next == dir->creations.prev;
}

/*
 * A directory's owner keeps the rights that its deliveries need until the last of them. A set-gid
 * bit that it has inherited stays only for a member of the group.
 */
static bool may_set_mode(const struct core_draft *draft, uint32_t mode)
{
    const struct backend_attr *attr = &draft->attr;

    if (S_ISLNK(attr->mode) || ((mode ^ attr->mode) & SET_ID_BITS))
        return false;
    return !S_ISDIR(attr->mode) ||
           (((attr->mode & S_IRWXU) == S_IRWXU || has_only_unsent_name(draft)) &&
            (mode & S_IXUSR) &&
            (!(mode & S_ISGID) || attr->uid == 0 ||
             credentials_in_group(draft->tree->credentials, attr->gid)));
}

/* NFSv3 has no others. */
static bool is_common_time(struct backend_file_time time)
{
    return time.seconds >= 0 && time.seconds <= UINT32_MAX;
}

static bool may_set(const struct core_draft *draft, const struct backend_op *op)
{
    const struct backend_attr *to = &op->new_attr;

    if ((op->set & SET_SIZE) && (!S_ISREG(draft->attr.mode) || to->size > DRAFT_SIZE_MAX ||
                                 !((op->set & SET_THROUGH_FILE) || (draft->attr.mode & S_IWUSR))))
        return false;
    return (!(op->set & SET_MODE) || may_set_mode(draft, to->mode)) &&
           (!(op->set & SET_UID) || to->uid == draft->attr.uid) &&
           (!(op->set & SET_GID) || to->gid == draft->attr.gid) &&
           (!(op->set & SET_ATIME) || is_common_time(to->atime)) &&
           (!(op->set & SET_MTIME) || is_common_time(to->mtime));
}

/* `cp -a` sets each mode this way: by an access ACL that says no more than mode bits do. */
static bool restates_mode(const struct core_draft *draft, const struct backend_op *op,
                          uint32_t *mode)
{
    static const uint16_t tags[] = {ACL_USER_OBJ, ACL_GROUP_OBJ, ACL_OTHER};
    struct {
        struct posix_acl_xattr_header header;
        struct posix_acl_xattr_entry entries[ARRAY_SIZE(tags)];
    } acl;
    uint32_t bits = 0;

    if (!draft->tree->has_no_acls || strcmp(op->name, XATTR_ACCESS_ACL) != 0 || op->flags != 0 ||
        op->size != sizeof(acl))
        return false;
    memcpy(&acl, op->source, sizeof(acl));
    for (size_t i = 0; i < ARRAY_SIZE(tags); i++) {
        if (le16toh(acl.entries[i].e_tag) != tags[i] || le16toh(acl.entries[i].e_perm) > S_IRWXO)
            return false;
        bits = bits << 3 | le16toh(acl.entries[i].e_perm);
    }
    *mode = (draft->attr.mode & ~ACCESS_BITS) | bits;
    return le32toh(acl.header.a_version) == POSIX_ACL_XATTR_VERSION;
}

static uint64_t write_offset(const struct core_draft *file, const struct backend_op *op)
{
    return op->flags & O_APPEND ? file->attr.size : op->offset;
}

static bool fits(uint64_t offset, uint64_t size)
{
    return offset <= DRAFT_SIZE_MAX && size <= DRAFT_SIZE_MAX - offset;
}

/* The kernel then reads and writes. That is quicker than sending a draft for the server to copy. */
static bool declines_copy(const struct core_call *call)
{
    return fits(call->op.offset, call->other->attr.size);
}

enum core_draft_plan draft_plan(const struct core_call *call)
{
    const struct core_draft *draft = draft_of(call->target);
    const struct backend_op *op = &call->op;
    uint32_t mode;

    if (op_changes_dir(op->kind))
        return plan_name_change(draft, call);
    if (draft->is_leaving)
        return PLAN_NONE;
    switch (op->kind) {
    case OP_SETATTR:
        return plan_if(may_set(draft, op), PLAN_CREATION);
    case OP_SETXATTR:
        return plan_if(restates_mode(draft, op, &mode) && may_set_mode(draft, mode), PLAN_CREATION);
    case OP_REMOVEXATTR:
        return plan_if(draft->tree->has_no_acls, PLAN_FREE);
    case OP_WRITE:
        return plan_if(fits(write_offset(draft, op), op->size) &&
                           !(op->flags & (O_DSYNC | O_DIRECT)),
                       PLAN_CREATION);
    case OP_COPY:
        return plan_if(declines_copy(call), PLAN_FREE);
    default:
        return PLAN_NONE;
    }
}

static void note_unsent(struct core_draft *file, uint64_t start, uint64_t end)
{
    bool has_some = file->unsent_end > file->unsent_start;

    file->unsent_start = has_some ? min_u64(file->unsent_start, start) : start;
    file->unsent_end = has_some ? max_u64(file->unsent_end, end) : end;
}

static void resize(struct core_draft *file, uint64_t size)
{
    uint64_t old = file->attr.size;

    if (size > file->capacity) {
        file->capacity = min_u64(max_u64(size, 2 * file->capacity), DRAFT_SIZE_MAX);
        file->data = xreallocarray(file->data, file->capacity, 1);
    }
    if (size > old) {
        memset(file->data + old, 0, size - old);
        note_unsent(file, old, size);
    }
    file->unsent_start = min_u64(file->unsent_start, size);
    file->unsent_end = min_u64(file->unsent_end, size);
    file->least_size = min_u64(file->least_size, size);
    file->attr.size = size;
    file->attr.blocks = (size + 511) / 512;
}

/* The mtime is sent too: the backend would take that of the delivery, and those have no order. */
static void note_new_contents(struct core_draft *file)
{
    draft_touch(file, true);
    file->set |= SET_MTIME;
    file->chosen &= ~SET_MTIME;
}

static void write_draft(struct core_draft *file, struct backend_op *op)
{
    uint64_t offset = write_offset(file, op), end = offset + op->size;

    op->count = op->size;
    if (op->size == 0)
        return;
    resize(file, max_u64(file->attr.size, end));
    memcpy(file->data + offset, op->source, op->size);
    note_unsent(file, offset, end);
    note_new_contents(file);
    creation_update_file(file);
}

static void set_mode(struct core_draft *draft, uint32_t mode)
{
    bool takes_rights = (draft->attr.mode | draft->real.mode) & OTHERS_BITS & ~mode;

    draft->attr.mode = (draft->attr.mode & S_IFMT) | (mode & PERMISSION_BITS);
    draft->has_chosen_mode = true;
    if (node_is_dir(draft->node))
        draft->first_mode |= S_IRWXU;
    if (node_is_dir(draft->node) && takes_rights &&
        (draft->being_sent || !node_lacks_handle(draft->node)))
        creation_narrow_dir(draft);
}

static void set_attributes(struct core_draft *draft, unsigned set, const struct backend_attr *to)
{
    unsigned chosen = set & (SET_MODE | SET_UID | SET_GID | SET_ATIME | SET_MTIME);
    unsigned implied =
        (set & SET_ATIME_NOW ? SET_ATIME : 0) | (set & SET_MTIME_NOW ? SET_MTIME : 0);

    draft_touch(draft, set & SET_MTIME_NOW);
    if ((set & SET_SIZE) && to->size != draft->attr.size) {
        resize(draft, to->size);
        note_new_contents(draft);
    }
    draft->was_reopened |= (set & (SET_SIZE | SET_THROUGH_FILE)) == SET_SIZE;
    if (set & SET_MODE)
        set_mode(draft, to->mode);
    if (set & (SET_ATIME | SET_ATIME_NOW))
        draft->attr.atime = set & SET_ATIME ? to->atime : draft->attr.ctime;
    if (set & SET_MTIME)
        draft->attr.mtime = to->mtime;
    if (node_is_dir(draft->node)) {
        creation_update_dir(draft, chosen | implied, chosen);
        return;
    }
    draft->set |= chosen | implied;
    draft->chosen |= chosen;
    creation_update_file(draft);
}

static void make(struct core_draft *dir, struct backend_op *op)
{
    uint32_t mode = op->kind == OP_SYMLINK
                        ? S_IFLNK | ACCESS_BITS
                        : (op->kind == OP_MKDIR ? S_IFDIR : S_IFREG) | (op->mode & PERMISSION_BITS);
    struct core_draft *draft = draft_new(dir, mode);

    draft->umasked_bits = op->umasked_bits;
    draft->set = S_ISDIR(mode) ? 0 : SET_ATIME | SET_MTIME;
    if (S_ISLNK(mode)) {
        draft->data = xstrdup(op->text);
        draft->attr.size = draft->capacity = strlen(op->text);
    }
    creation_add_name(dir, op->name, draft);
    draft->node->attr = draft->attr;
    draft_describe(draft, op);
}

static void rename_draft(struct core_draft *from, struct core_call *call)
{
    struct core_draft *to = draft_of(call->other);
    struct core_draft_name *source = draft_find_name(from, call->name),
                           *replaced = draft_find_name(to, call->other_name);

    if (replaced)
        creation_cancel_name(replaced);
    creation_add_name(to, call->other_name, source->file);
    creation_cancel_name(source);
    call->op.other_dir_attr = to->attr;
}

static int change_names(struct core_draft *dir, struct core_call *call)
{
    struct backend_op *op = &call->op;
    struct core_draft_name *name = draft_find_name(dir, call->name);
    int error = 0;

    if (op->kind == OP_RENAME) {
        rename_draft(dir, call);
    } else if (op->kind == OP_LINK) {
        struct core_draft *file = draft_of(call->other);

        creation_add_name(dir, call->name, file);
        draft_touch(file, false);
        op->attr = file->attr;
    } else if (!name) {
        make(dir, op);
    } else if (list_is_empty(&name->file->children)) {
        creation_cancel_name(name);
    } else {
        error = -ENOTEMPTY;
    }
    op->dir_attr = dir->attr;
    return error;
}

int draft_change(struct core_call *call)
{
    struct core_draft *draft = draft_of(call->target);
    struct backend_op *op = &call->op;
    struct backend_attr restated = {0};

    if (op_changes_dir(op->kind))
        return change_names(draft, call);
    if (op->kind == OP_COPY)
        return -EOPNOTSUPP;
    if (op->kind == OP_WRITE)
        write_draft(draft, op);
    else if (op->kind == OP_SETATTR)
        set_attributes(draft, op->set, &op->new_attr);
    else if (op->kind == OP_SETXATTR && restates_mode(draft, op, &restated.mode))
        set_attributes(draft, SET_MODE, &restated);
    op->attr = draft->attr;
    return 0;
}

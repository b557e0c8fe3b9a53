/* Through the mount, a new tree reads as if all had been done, and gives nobody a right (P10). */
#include "model_trees.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool name_is_known(const struct history *history, uint64_t since)
{
    const struct stored_file *stored = store_child(store_file(history->dir), history->name);

    /* After a failure the mount shows what the server has, or is about to. */
    return promise_is_firm(&history->promise, since) && !history->taken_at.step &&
           !is_stand_in(history->name) &&
           (!has_late_failures() ||
            (!history->removed && (stored ? stored->id : 0) == history->intended));
}

static const struct intent *known_file(uint64_t file, uint64_t since)
{
    const struct intent *intent = intent_in_tree(file);

    if (!intent || !promise_is_firm(&intent->state, since) || intent->has_failed)
        return NULL;
    return has_late_failures() && stored_difference(intent) ? NULL : intent;
}

void model_tree_name_seen(uint64_t dir, const char *name, uint64_t file, uint64_t began)
{
    if (!intent_in_tree(dir) || !name_is_known(history_of(dir, name), began))
        return;
    model.tree_views++;
    require(file == history_of(dir, name)->intended,
            "P10: a lookup of %ju/%s gives inode %ju, not %ju", (uintmax_t)dir, name,
            (uintmax_t)file, (uintmax_t)history_of(dir, name)->intended);
}

void model_tree_name_listed(const struct history *history, uint64_t began)
{
    if (!intent_in_tree(history->dir) || !name_is_known(history, began))
        return;
    model.tree_views++;
    require(history->times_listed == (history->intended != 0), "P10: a pass lists %ju/%s %u times",
            (uintmax_t)history->dir, history->name, history->times_listed);
}

void check_attr_shown(const struct backend_attr *attr, uint64_t began)
{
    const struct intent *intent = known_file(attr->inode, began);

    if (!intent)
        return;

    const char *what = text("P10: inode %ju is shown with", (uintmax_t)intent->id);
    model.tree_views++;
    require(attr_same_rights(attr, &intent->attr), "%s mode %o and owner %u", what, attr->mode,
            attr->uid);
    require(S_ISDIR(attr->mode) || attr->size == intent->attr.size, "%s size %ju, not %ju", what,
            (uintmax_t)attr->size, (uintmax_t)intent->attr.size);
    require(!(intent->times & SET_MTIME) || file_time_compare(attr->mtime, intent->attr.mtime) == 0,
            "%s the mtime %jd, which is not the one that was set", what,
            (intmax_t)attr->mtime.seconds);
    require(!(intent->times & SET_ATIME) || file_time_compare(attr->atime, intent->attr.atime) == 0,
            "%s another atime than was set", what);
    /* The server may still count a name that is being removed, or a stand-in. */
    require(S_ISDIR(attr->mode) || !promise_is_firm(&intent->links, began) || has_late_failures() ||
                (intent->is_reserved ? attr->nlink == intent->attr.nlink
                                     : attr->nlink >= intent->attr.nlink),
            "%s %u links, not %u", what, attr->nlink, intent->attr.nlink);
}

static void check_data(const struct message *message)
{
    const struct intent *intent = known_file(message->dir, message->began.step);
    const struct core_request *request = &message->request;

    if (!intent)
        return;
    model.tree_reads++;
    require(request->count == min_u64(intent->attr.size, CONTENTS_MAX - 1) &&
                (request->count == 0 || !memcmp(request->data, intent->contents, request->count)),
            "P10: inode %ju reads as %zu bytes, which are not the %ju of '%s'",
            (uintmax_t)intent->id, request->count, (uintmax_t)intent->attr.size, intent->contents);
}

static void require_right(const struct message *message, uint64_t file, unsigned wanted)
{
    const struct intent *intent = known_file(file, message->process->call_began.step);

    if (!intent)
        return;
    model.strangers += intent->attr.uid != message->request.uid;
    require(mode_allows(message->process, &intent->attr, wanted),
            "P10: %s by uid %d gets past the mode %o of inode %ju",
            request_kind_name(message->request.kind), (int)message->request.uid, intent->attr.mode,
            (uintmax_t)file);
}

static void check_rights(const struct message *message)
{
    const struct core_request *request = &message->request;
    const struct process *process = message->process;
    int access = request->flags & O_ACCMODE;

    if (request->kind == REQUEST_OPEN) {
        require_right(message, message->dir,
                      (access != O_WRONLY ? R_OK : 0) | (access != O_RDONLY ? W_OK : 0));
    } else if (request->kind >= REQUEST_CREATE && request->kind <= REQUEST_RENAME) {
        require_right(message, message->dir, W_OK | X_OK);
        if (request->kind == REQUEST_RENAME)
            require_right(message, message->other, W_OK | X_OK);
    } else if (request->kind == REQUEST_SETATTR) {
        const struct intent *intent = known_file(message->dir, message->began.step);

        if (request->set & SET_SIZE)
            require_right(message, message->dir, W_OK);
        require(!intent || !(request->set & (SET_MODE | SET_ATIME | SET_MTIME)) ||
                    request->uid == 0 || request->uid == intent->attr.uid,
                "P10: uid %d changes the attributes of another user's file", (int)request->uid);
    } else if (request->kind == REQUEST_OPENDIR) {
        require_right(message, message->dir, R_OK);
    } else {
        return;
    }
    for (unsigned i = 0; i < process->trail_length; i++)
        require_right(message, process->trail[i]->dir, X_OK);
}

static bool may_be_denied(uint64_t file, uid_t uid)
{
    for (const struct stored_file *at = file ? store_file(file) : NULL; at; at = at->parent) {
        const struct intent *intent = intent_in_tree(at->id);

        if (intent ? intent->attr.uid != uid || intent->was_guarded ||
                         !promise_is_firm(&intent->state, NOT_YET)
                   : (at->attr.mode & ACCESSPERMS) != ACCESSPERMS)
            return true;
        if (at->read_only)
            return true;
    }
    return false;
}

static bool may_be_gone(uint64_t file, uint64_t since)
{
    const struct intent *intent = intent_in_tree(file);

    return file && (!intent || intent->attr.nlink == 0 || !promise_is_firm(&intent->links, since));
}

static bool has_names(uint64_t dir, bool if_in_doubt)
{
    for_each_name_in (history, intent_of(dir))
        if (name_is_known(history, NOT_YET) ? history->intended != 0 : if_in_doubt)
            return true;
    return false;
}

static bool is_justified(const struct message *message)
{
    const struct process *process = message->process;
    bool is_justified = false;

    switch (-message->error) {
    case EACCES:
    case EPERM:
        for (unsigned i = 0; i < process->trail_length; i++)
            is_justified |= may_be_denied(process->trail[i]->dir, process->uid);
        return is_justified || may_be_denied(message->dir, process->uid) ||
               may_be_denied(message->other, process->uid);
    case ESTALE: /* asks for a second try; model_call_was_stale() judges that */
        return true;
    case ENOENT:
        return may_be_gone(message->dir, process->call_began.step) ||
               may_be_gone(message->other, process->call_began.step);
    case ENOTEMPTY:
        return !intent_in_tree(message->victim) || has_names(message->victim, true);
    case EEXIST:
        return history_of(message->dir, message->name)->promise.is_disputed;
    case EBUSY:
        return message->victim != 0;
    case EINVAL:
        return message->request.kind == REQUEST_RENAME;
    default:
        return false;
    }
}

static void check_error(const struct message *message)
{
    enum core_request_kind kind = message->request.kind;
    bool uses_file = kind >= REQUEST_READ && kind <= REQUEST_RELEASE;

    if (may_have_failed() || model.config.read_only || !intent_in_tree(message->dir) ||
        (!is_change(message) && !uses_file && kind != REQUEST_OPEN && kind != REQUEST_GETATTR &&
         kind != REQUEST_OPENDIR && kind != REQUEST_READLINK))
        return;
    require(!uses_file && is_justified(message), "P10: %s of %ju/%s gives %d for no reason",
            request_kind_name(kind), (uintmax_t)message->dir, message->name, message->error);
}

void check_answer(const struct message *message)
{
    enum core_request_kind kind = message->request.kind;

    if (message->abandoned)
        return;
    if (message->error) {
        check_error(message);
        return;
    }
    if (kind == REQUEST_READ || kind == REQUEST_READLINK)
        check_data(message);
    check_rights(message);
    require(!intent_in_tree(message->victim) || !has_names(message->victim, false),
            "P10: the directory %s is removed, and is not empty", message->name);
}

/* Which files are open, and who holds which locks on them. */
#include "nlm/internal.h"

#include <stdlib.h>

static struct nlm_target *target_of(struct nlm *nlm, const struct backend_handle *handle)
{
    uint32_t hash = table_hash(handle->bytes, handle->length);
    struct nlm_target *target;

    for (struct table_link *link = table_find(&nlm->targets, hash); link;
         link = table_find_next(link)) {
        target = container_of(link, struct nlm_target, by_handle);
        if (nfs_handle_is(&target->handle, handle->bytes, handle->length))
            return target;
    }
    target = xzalloc(sizeof(*target));
    target->handle = *handle;
    list_init(&target->files);
    list_init(&target->holders);
    table_insert(&nlm->targets, &target->by_handle, hash);
    return target;
}

static void target_free_if_unused(struct nlm *nlm, struct nlm_target *target)
{
    if (!list_is_empty(&target->files) || !list_is_empty(&target->holders))
        return;
    table_remove(&nlm->targets, &target->by_handle);
    free(target);
}

struct nlm_file *nlm_open(struct nlm *nlm, const struct backend_handle *handle, uid_t uid)
{
    struct nlm_file *file = xzalloc(sizeof(*file));

    file->target = target_of(nlm, handle);
    file->uid = uid;
    list_append(&file->target->files, &file->link);
    return file;
}

void nlm_file_free(struct nlm *nlm, struct nlm_file *file)
{
    list_remove(&file->link);
    target_free_if_unused(nlm, file->target);
    free(file);
}

struct nlm_holder *nlm_holder_find(const struct nlm_file *file,
                                   const struct backend_file_lock *lock)
{
    list_for_each (holder, &file->target->holders, struct nlm_holder, link)
        if (holder->owner == lock->owner && holder->is_flock == lock->is_flock)
            return holder;
    return NULL;
}

struct nlm_holder *nlm_holder_new(struct nlm *nlm, struct nlm_file *file,
                                  const struct backend_op *op)
{
    unsigned index = nlm_owner_take(&nlm->owners);

    if (index == OWNER_STRANGER)
        return NULL;

    struct nlm_holder *holder = xzalloc(sizeof(*holder));
    struct rpc_call call = {0};
    struct nlm_record record = {.handle = file->target->handle,
                                .svid = nlm_svid(&nlm->owners, index)};

    holder->target = file->target;
    holder->owner = op->lock.owner;
    holder->is_flock = op->lock.is_flock;
    holder->pid = op->lock.pid;
    holder->index = index;
    holder->credentials = credentials_ref(op->credentials);
    holder->gid = op->target.gid;
    holder->name = xstrdup(op->name ? op->name : "a file");
    list_init(&holder->requests);
    list_append(&file->target->holders, &holder->link);
    list_append(&nlm->holders, &holder->all_link);

    nlm_holder_prepare_call(holder, &call);
    identity_for_call(&record.identity, holder->credentials, &call);
    holder->entry = journal_hold(nlm->journal, &record);
    return holder;
}

void nlm_holder_prepare_call(const struct nlm_holder *holder, struct rpc_call *call)
{
    call->credentials = holder->credentials;
    call->relevant_gids[0] = holder->gid;
    call->relevant_gid_count = 1;
}

static bool serves_another(const struct nlm_file *file, pid_t pid)
{
    list_for_each (holder, &file->target->holders, struct nlm_holder, link)
        if (holder->file == file && holder->ranges.count > 0 && holder->pid != pid)
            return true;
    return false;
}

/* Its process may write through any of the user's files, but for those that another has locked. */
void nlm_holder_lose(struct nlm_holder *holder)
{
    if (holder->ranges.count == 0)
        return;
    ranges_clear(&holder->ranges);
    list_for_each (file, &holder->target->files, struct nlm_file, link)
        file->lost |= file == holder->file ||
                      (file->uid == holder->credentials->uid && !serves_another(file, holder->pid));
    nfs_log_lost_lock(holder->name);
}

static void holder_free(struct nlm_holder *holder)
{
    list_remove(&holder->link);
    list_remove(&holder->all_link);
    ranges_clear(&holder->ranges);
    credentials_unref(holder->credentials);
    free(holder->name);
    free(holder);
}

void nlm_holder_free_if_unused(struct nlm *nlm, struct nlm_holder *holder)
{
    struct nlm_target *target = holder->target;

    if (holder->ranges.count > 0 || holder->checks > 0 || !list_is_empty(&holder->requests))
        return;
    if (!holder->may_linger)
        journal_release(nlm->journal, holder->entry);
    nlm_owner_give_back(&nlm->owners, holder->index);
    holder_free(holder);
    target_free_if_unused(nlm, target);
}

/* What is still held stays in the journal, for the next mount to unlock. */
void nlm_targets_free(struct nlm *nlm)
{
    list_for_each (holder, &nlm->holders, struct nlm_holder, all_link)
        holder_free(holder);
    table_for_each (link, &nlm->targets) {
        struct nlm_target *target = container_of(link, struct nlm_target, by_handle);

        list_for_each (file, &target->files, struct nlm_file, link)
            free(file);
        table_remove(&nlm->targets, link);
        free(target);
    }
    table_trim(&nlm->targets);
}

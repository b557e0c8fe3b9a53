/* Keeps the open states, their turns and their owners, and deals with rejected stateids. */
#include "state.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define REJECTED_STATEIDS_MAX 16

static void take_owner(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    state->owner_in_doubt = false;
    if (nfs->spare_owner_count > 0) {
        state->owner = nfs->spare_owners[--nfs->spare_owner_count];
        /* A server forgets an owner that has had nothing open for a lease. */
        if (loop_now(nfs->loop) - state->owner.idle_since < nfs->client.lease / 2)
            return;
        nfs->spare_owner_count = 0;
    }
    state_replace_owner(nfs, state);
}

void state_replace_owner(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    state->owner_in_doubt = false;
    state->owner = (struct nfs4_open_owner){
        .name = ++nfs->last_owner_name,
        .confirmed = client_has_sessions(nfs),
    };
}

/* An owner that is used again saves the round trip of confirming a new one. */
static void return_owner(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    if (state->owner_in_doubt || !state->owner.confirmed ||
        nfs->spare_owner_count == SPARE_OWNERS_MAX)
        return;
    if (state->owner.idle_since == 0)
        state->owner.idle_since = loop_now(nfs->loop);
    nfs->spare_owners[nfs->spare_owner_count++] = state->owner;
}

struct nfs4_open_state *state_new(struct nfs4 *nfs, struct backend_credentials *credentials)
{
    struct nfs4_open_state *state = xzalloc(sizeof(*state));

    state->references = 1;
    state->credentials = credentials_ref(credentials);
    list_init(&state->waiting);
    list_init(&state->files);
    list_init(&state->holders);
    take_owner(nfs, state);
    table_insert(&nfs->states, &state->by_handle, table_hash_pointer(state));
    return state;
}

void state_set_handle(struct nfs4 *nfs, struct nfs4_open_state *state, const uint8_t *bytes,
                      size_t length)
{
    table_remove(&nfs->states, &state->by_handle);
    nfs_handle_set(&state->handle, bytes, length);
    table_insert(&nfs->states, &state->by_handle, table_hash(bytes, length));
}

void state_set_name(struct nfs4_open_state *state, const struct backend_object *directory,
                    const char *name)
{
    if (!name || !directory->handle ||
        !nfs_handle_set(&state->directory, directory->handle, directory->handle_length))
        return;
    free(state->name);
    state->name = xstrdup(name);
}

struct nfs4_open_state *state_next_of(const struct nfs4 *nfs, const uint8_t *handle, size_t length,
                                      const struct nfs4_open_state *previous)
{
    struct table_link *link = previous ? table_find_next(&previous->by_handle)
                                       : table_find(&nfs->states, table_hash(handle, length));

    for (; link; link = table_find_next(link)) {
        struct nfs4_open_state *state = container_of(link, struct nfs4_open_state, by_handle);

        if (nfs_handle_is(&state->handle, handle, length))
            return state;
    }
    return NULL;
}

struct nfs4_open_state *state_ref(struct nfs4_open_state *state)
{
    state->references++;
    return state;
}

static void state_free(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    table_remove(&nfs->states, &state->by_handle);
    list_remove(&state->reclaim_link);
    credentials_unref(state->credentials);
    free(state->name);
    free(state);
}

void state_unref(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    if (!state || --state->references > 0)
        return;
    if (!state->access) {
        return_owner(nfs, state);
        state_free(nfs, state);
        return;
    }
    state->closing = true;
    close_send(state_request_new(nfs, state));
}

struct nfs4_request *state_request_new(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    struct nfs4_request *request = request_new(nfs, NULL);

    state_enter(request, state_ref(state));
    request->call.credentials = credentials_ref(state->credentials);
    request->call.may_be_own = true;
    request->call.relevant_gids[request->call.relevant_gid_count++] = state->gid;
    return request;
}

void state_enter(struct nfs4_request *request, struct nfs4_open_state *state)
{
    request->state = state;
    request->release = state_leave;
}

void state_take_turn(struct nfs4_request *request, void (*resume)(struct nfs4_request *request))
{
    struct nfs4_open_state *state = request->state;

    if (state->turn) {
        request_wait(request, &state->waiting, resume);
        return;
    }
    state->turn = request;
    resume(request);
}

void state_leave(struct nfs4_request *request)
{
    struct nfs4_open_state *state = request->state;

    if (!state)
        return;
    if (state->turn == request) {
        /* The server could take the owner's next call for a copy of the one in doubt. */
        if (state->owner_in_doubt)
            state_abandon(request->nfs, state);
        state->turn = NULL;
        if (!list_is_empty(&state->waiting)) {
            state->turn = container_of(state->waiting.next, struct nfs4_request, queue);
            request_wake(state->turn);
        }
    }
    request->state = NULL;
    state_unref(request->nfs, state);
}

void state_drop(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    state->access = 0;
    state->stateid = (struct nfs4_stateid){0};
    state_replace_owner(nfs, state);
    list_for_each (holder, &state->holders, struct nfs4_lock_holder, link)
        holder_lose(nfs, holder);
}

void state_abandon(struct nfs4 *nfs, struct nfs4_open_state *state)
{
    if (state->access) {
        struct nfs4_open_state *remains = state_new(nfs, state->credentials);

        return_owner(nfs, remains);
        remains->closing = true;
        remains->handle = state->handle;
        remains->owner = state->owner;
        remains->owner_in_doubt = true;
        remains->access = state->access;
        remains->stateid = state->stateid;
        /* Some servers refuse to close a file that is locked. */
        list_for_each (holder, &state->holders, struct nfs4_lock_holder, link) {
            if (holder->known)
                close_send_unlock(state_request_new(nfs, remains), holder);
        }
        state_unref(nfs, remains);
    }
    state_drop(nfs, state);
}

void file_new(struct nfs4_request *request)
{
    struct nfs4_file *file = xzalloc(sizeof(*file));

    file->state = state_ref(request->state);
    file->access = request->open.access;
    file->when_opened = resend_expect(NULL, &request->op->attr);
    file->untouched = !request->op->unchecked;
    list_append(&file->state->files, &file->link);
    request->op->file = (struct backend_file *)file;
}

void file_free(struct nfs4 *nfs, struct nfs4_file *file)
{
    list_remove(&file->link);
    state_unref(nfs, file->state);
    free(file);
}

void states_free(struct nfs4 *nfs)
{
    table_for_each (link, &nfs->states) {
        struct nfs4_open_state *state = container_of(link, struct nfs4_open_state, by_handle);

        list_for_each (file, &state->files, struct nfs4_file, link)
            free(file);
        list_for_each (holder, &state->holders, struct nfs4_lock_holder, link) {
            ranges_clear(&holder->ranges);
            free(holder);
        }
        state_free(nfs, state);
    }
    table_trim(&nfs->states);
}

bool status_says_revoked(uint32_t status)
{
    return status == NFS4ERR_BAD_STATEID || status == NFS4ERR_EXPIRED ||
           status == NFS4ERR_ADMIN_REVOKED;
}

bool status_rejects_stateid(uint32_t status)
{
    return status_says_revoked(status) || status == NFS4ERR_STALE_STATEID ||
           status == NFS4ERR_OLD_STATEID || status == NFS4ERR_BAD_SEQID;
}

bool stateid_names(const struct nfs4_stateid *sent, const struct nfs4_stateid *current)
{
    return memcmp(sent->other, current->other, sizeof(sent->other)) == 0 &&
           (sent->seqid == 0 || sent->seqid == current->seqid);
}

static struct nfs4_lock_holder *holder_of_stateid(const struct nfs4_request *request)
{
    list_for_each (holder, &request->state->holders, struct nfs4_lock_holder, link)
        if (holder->known && stateid_names(&request->stateid, &holder->stateid))
            return holder;
    return NULL;
}

static bool stateid_was_given_up(const struct nfs4_request *request)
{
    return !holder_of_stateid(request) &&
           !stateid_names(&request->stateid, &request->state->stateid);
}

/* nfs-ganesha calls the file stale if a stateid comes just as it frees that state. */
static bool blames_stateid(const struct nfs4_request *request, uint32_t status)
{
    bool is_anonymous = stateid_names(&request->stateid, &(struct nfs4_stateid){0});

    return status_rejects_stateid(status) ||
           (status == NFS4ERR_STALE && !is_anonymous && stateid_was_given_up(request));
}

static void deal_with_rejection(struct nfs4_request *request, uint32_t status)
{
    struct nfs4 *nfs = request->nfs;
    struct nfs4_open_state *state = request->state;
    struct nfs4_lock_holder *holder = holder_of_stateid(request);

    /* If it has been replaced meanwhile, the next copy simply takes the new one. */
    if (stateid_was_given_up(request))
        return;
    /* It takes another call to learn how much is gone: on 4.0, perhaps the whole lease. */
    if (request->checked_generation != request->generation) {
        request->checked_generation = request->generation;
        (client_has_sessions(nfs) ? client_test_state : client_recover)(nfs);
    } else if (holder && status_says_revoked(status)) {
        holder_abandon(nfs, holder);
    } else {
        state_abandon(nfs, state);
    }
}

bool state_recover(struct nfs4_request *request, const struct nfs4_reply *reply,
                   const struct nfs4_step *step)
{
    struct nfs4_client *client = &request->nfs->client;
    struct nfs4_open_state *state = request->state;

    if (!state || !blames_stateid(request, reply->status))
        return false;
    /* A lock or an open has overtaken it. With the turn, none can do so again. */
    if (reply->status == NFS4ERR_OLD_STATEID && state->turn != request) {
        request->step = step;
        state_take_turn(request, request_submit);
        return true;
    }
    if (++request->rejected_stateids > REJECTED_STATEIDS_MAX)
        return false;
    if (request->generation == client->generation && client->ready)
        deal_with_rejection(request, reply->status);
    request_run(request, step);
    return true;
}

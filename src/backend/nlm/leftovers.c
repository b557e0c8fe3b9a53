/*
 * Unlocks what the journals of dead daemons name, one owner at a time. A journal goes once the
 * server has confirmed all of it, and otherwise stays for the next mount.
 */
#include "nlm/internal.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define JOURNAL_SIZE_MAX ((off_t)256 << 20)
#define UNLOCKS_AT_ONCE 256

/* The work on one journal. */
struct nlm_sweep {
    struct rpc_client *client;
    const char *caller;
    struct rpc_reader slots;
    unsigned in_flight;
    const char *failure;
    bool finished;
};

struct nlm_leftover {
    struct rpc_call call;
    struct nlm_sweep *sweep;
    struct nlm_record record;
};

static void send_unlock(struct rpc_call *call)
{
    const struct nlm_leftover *leftover = container_of(call, struct nlm_leftover, call);
    const struct nlm_record *record = &leftover->record;

    nlm_send(call, &(struct nlm_question){.procedure = NLM4_UNLOCK,
                                          .caller = leftover->sweep->caller,
                                          .handle = &record->handle,
                                          .svid = record->svid,
                                          .lock = {.type = F_UNLCK, .last = INT64_MAX}});
}

static void unlocked(struct rpc_call *call, int error, struct rpc_reader *results);

static void send_more(struct nlm_sweep *sweep)
{
    struct nlm_record record;

    while (sweep->in_flight < UNLOCKS_AT_ONCE && journal_get_record(&sweep->slots, &record)) {
        struct nlm_leftover *leftover = xmalloc(sizeof(*leftover));
        const struct rpc_identity *who = &record.identity;

        *leftover = (struct nlm_leftover){
            .call = {.send = send_unlock,
                     .done = unlocked,
                     .credentials =
                         credentials_new(who->uid, who->gid, who->groups, who->group_count)},
            .sweep = sweep,
            .record = record,
        };
        sweep->in_flight++;
        rpc_submit(sweep->client, &leftover->call);
    }
    sweep->finished = sweep->in_flight == 0;
}

static void unlocked(struct rpc_call *call, int error, struct rpc_reader *results)
{
    struct nlm_leftover *leftover = container_of(call, struct nlm_leftover, call);
    struct nlm_sweep *sweep = leftover->sweep;
    uint32_t status = nlm_read(NLM4_UNLOCK, error, results).status;

    if (error) {
        sweep->failure = rpc_describe(sweep->client, error);
        sweep->slots.left = 0;
    } else if (status != NLM4_GRANTED && status != NLM4_STALE_FH) {
        sweep->failure =
            status == NLM4_DENIED_GRACE_PERIOD ? "it is in its grace period" : "it refuses";
    }
    credentials_unref(call->credentials);
    free(leftover);
    sweep->in_flight--;
    send_more(sweep);
}

static bool is_text(struct rpc_bytes bytes, const char *text)
{
    return bytes.length == strlen(text) && strncasecmp(bytes.data, text, bytes.length) == 0;
}

/* True if the journal has served its purpose. */
static bool sweep_journal(const struct nfs_config *config, const struct rpc_client *nfs,
                          const char *path, struct rpc_reader contents)
{
    struct nlm_journal_header header;
    struct nlm_record first;
    char address[RPC_ADDRESS_TEXT_MAX];

    if (!journal_get_header(&contents, &header))
        return false;
    if (header.version != JOURNAL_VERSION) {
        log_warning("%s is in format %u, from a later briskfs; the locks that it names stay", path,
                    header.version);
        return false;
    }
    rpc_server_address(nfs, address);
    if (!is_text(header.host, config->host) && !is_text(header.address, address))
        return false;

    AUTO_FREE char *caller = xasprintf("%.*s", (int)header.caller.length, header.caller.data);
    struct nlm_sweep sweep = {.caller = caller, .slots = contents};
    if (!journal_get_record(&contents, &first))
        return true;
    /* A daemon that lives may have come by the same block of svids since. */
    int claim = nlm_claim_block_of(first.svid);
    if (claim < 0)
        return false;
    sweep.client = rpc_client_new_beside(nfs, NLM_PROGRAM, NLM_V4, 0);
    send_more(&sweep);
    rpc_wait(sweep.client, &sweep.finished);
    if (sweep.failure)
        log_warning("%s may keep locks of a daemon that died, which %s names: %s; the next mount "
                    "tries again",
                    config->host, path, sweep.failure);
    else
        log_notice("released the locks that a daemon left on %s when it died", config->host);
    rpc_client_free(sweep.client);
    close(claim);
    return !sweep.failure;
}

static void look_at(const struct nfs_config *config, const struct rpc_client *nfs, const char *path)
{
    int fd = open(path, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    struct stat status;

    if (fd < 0)
        return;
    if (flock(fd, LOCK_EX | LOCK_NB) == 0 && fstat(fd, &status) == 0 && status.st_nlink > 0 &&
        status.st_size <= JOURNAL_SIZE_MAX) {
        AUTO_FREE char *bytes = xmalloc(status.st_size + 1);

        if (read(fd, bytes, status.st_size) == status.st_size &&
            sweep_journal(config, nfs, path, (struct rpc_reader){bytes, status.st_size, false}))
            unlink(path);
    }
    close(fd);
}

void nlm_release_leftovers(const struct nfs_config *config, const struct rpc_client *nfs)
{
    AUTO_FREE char *directory = journal_directory();
    int fd = journal_open_directory(directory);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);

    if (!listing)
        return;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        AUTO_FREE char *path = xasprintf("%s/%s", directory, entry->d_name);

        if (strncmp(entry->d_name, JOURNAL_PREFIX, strlen(JOURNAL_PREFIX)) == 0)
            look_at(config, nfs, path);
    }
    closedir(listing);
}

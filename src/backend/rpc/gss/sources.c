/*
 * Where tickets come from: the places that rpc.gssd tries, in its order. Nothing is written to a
 * user's cache. Its tickets are copied to memory, and the service's is asked for from there.
 */
#include "rpc/gss/finder.h"
#include "rpc/rpc.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define UNFIT_RANK 14

struct rpc_cache_file {
    char *name;
    struct timespec written;
};

struct rpc_cache_files {
    struct rpc_cache_file *all;
    size_t count;
};

static bool is_over(const struct rpc_finder *finder)
{
    return finder->ticket || kdc_is_out_of_reach(finder->failure);
}

static void note_failure(struct rpc_finder *finder, krb5_error_code code)
{
    if (code == KRB5KRB_AP_ERR_TKT_EXPIRED) {
        finder->saw_expired = true;
    } else if (code != KRB5_CC_NOTFOUND && (!finder->failure || kdc_is_out_of_reach(code))) {
        finder->failure = code;
        finder->cause = xstrdup(krb5_get_error_message(finder->library, code));
    }
}

uint32_t seconds_left(krb5_context library, const krb5_creds *ticket)
{
    krb5_timestamp now = 0;

    krb5_timeofday(library, &now);

    /* The library counts its times as unsigned, so that they go on after 2038. */
    int64_t left = (int64_t)(uint32_t)ticket->times.endtime - (uint32_t)now;
    return left > TICKET_MARGIN_SECONDS ? left - TICKET_MARGIN_SECONDS : 0;
}

krb5_ccache memory_cache_new(krb5_context library, krb5_principal client)
{
    krb5_ccache cache;

    if (krb5_cc_new_unique(library, "MEMORY", NULL, &cache) ||
        krb5_cc_initialize(library, cache, client))
        return NULL;
    return cache;
}

static void ask_for_service(struct rpc_finder *finder, krb5_ccache cache, krb5_principal client)
{
    krb5_creds wanted = {.client = client, .server = finder->service}, *ticket;
    krb5_error_code code = krb5_get_credentials(finder->library, 0, cache, &wanted, &ticket);

    if (code)
        note_failure(finder, code);
    else if (seconds_left(finder->library, ticket) == 0)
        finder->saw_expired = true;
    else
        finder->ticket = ticket;
}

/* In /tmp, anybody could have made a cache under this user's name, with a ticket of their own. */
static bool is_ours(krb5_context library, krb5_ccache cache)
{
    const char *type = krb5_cc_get_type(library, cache), *path = krb5_cc_get_name(library, cache);
    struct stat status;

    if (strcmp(type, "FILE") != 0 && strcmp(type, "DIR") != 0)
        return true;
    return stat(path + (path[0] == ':'), &status) == 0 && S_ISREG(status.st_mode) &&
           status.st_uid == getuid();
}

static bool is_text(const krb5_data *data, const char *text)
{
    return data->length == strlen(text) && strncasecmp(data->data, text, data->length) == 0;
}

static bool is_as_before(const struct rpc_finder *finder, krb5_const_principal client)
{
    return !finder->former || krb5_principal_compare(finder->library, finder->former, client);
}

static bool may_use(const struct rpc_finder *finder, const krb5_creds *ticket)
{
    return seconds_left(finder->library, ticket) > 0 &&
           (is_as_before(finder, ticket->client) ||
            (uint32_t)ticket->times.authtime >= finder->former_until);
}

/* With a `realm`, only if its principal is of that one. */
static void try_cache(struct rpc_finder *finder, krb5_ccache cache, const char *realm)
{
    krb5_context library = finder->library;
    krb5_principal client;
    krb5_cc_cursor cursor;
    krb5_ccache copy;

    if (is_over(finder) || !is_ours(library, cache) ||
        krb5_cc_get_principal(library, cache, &client) ||
        (realm && !is_text(&client->realm, realm)) || !(copy = memory_cache_new(library, client)) ||
        krb5_cc_start_seq_get(library, cache, &cursor))
        return;
    for (krb5_creds each; krb5_cc_next_cred(library, cache, &cursor, &each) == 0;) {
        if (krb5_is_config_principal(library, each.server) || may_use(finder, &each))
            krb5_cc_store_cred(library, copy, &each);
        else
            finder->saw_expired = true;
    }
    krb5_cc_end_seq_get(library, cache, &cursor);
    ask_for_service(finder, copy, client);
}

/* A DIR, KEYRING or KCM cache is a collection. Its primary comes first. */
static void try_default_caches(struct rpc_finder *finder, const char *realm)
{
    krb5_cccol_cursor cursor;
    krb5_ccache cache;

    if (is_over(finder))
        return;
    if (krb5_cc_default(finder->library, &cache) == 0)
        try_cache(finder, cache, realm);
    if (is_over(finder) || krb5_cccol_cursor_new(finder->library, &cursor))
        return;
    while (krb5_cccol_cursor_next(finder->library, cursor, &cache) == 0 && cache)
        try_cache(finder, cache, realm);
}

static void collect_cache_files(struct rpc_cache_files *files, const char *path)
{
    DIR *directory = opendir(path);

    if (!directory)
        return;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        AUTO_FREE char *file = xasprintf("%s/%s", path, entry->d_name);
        struct stat status;

        if (!strstr(entry->d_name, "krb5cc") || lstat(file, &status) < 0 ||
            status.st_uid != getuid() || !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)))
            continue;
        files->all = xreallocarray(files->all, files->count + 1, sizeof(*files->all));
        files->all[files->count++] = (struct rpc_cache_file){
            xasprintf("%s:%s", S_ISDIR(status.st_mode) ? "DIR" : "FILE", file), status.st_mtim};
    }
    closedir(directory);
}

static int newest_first(const void *one, const void *other)
{
    struct timespec a = ((const struct rpc_cache_file *)one)->written;
    struct timespec b = ((const struct rpc_cache_file *)other)->written;

    return file_time_compare((struct backend_file_time){b.tv_sec, b.tv_nsec},
                             (struct backend_file_time){a.tv_sec, a.tv_nsec});
}

static void try_cache_files(struct rpc_finder *finder, const struct rpc_cache_files *files,
                            const char *realm)
{
    for (size_t i = 0; i < files->count; i++)
        if (krb5_cc_set_default_name(finder->library, files->all[i].name) == 0)
            try_default_caches(finder, realm);
}

void try_caches(struct rpc_finder *finder)
{
    AUTO_FREE char *runtime_directory = xasprintf("/run/user/%u", getuid());
    struct rpc_cache_files files = {0};

    try_default_caches(finder, NULL);
    if (is_over(finder))
        return;
    /* sshd and PAM give each login a cache with a random name. */
    collect_cache_files(&files, "/tmp");
    collect_cache_files(&files, runtime_directory);
    if (files.count > 0)
        qsort(files.all, files.count, sizeof(*files.all), newest_first);
    try_cache_files(finder, &files, finder->realm);
    try_cache_files(finder, &files, NULL);
    for (size_t i = 0; i < files.count; i++)
        free(files.all[i].name);
    free(files.all);
}

static void try_key(struct rpc_finder *finder, krb5_keytab keytab, krb5_principal client)
{
    krb5_ccache cache = memory_cache_new(finder->library, client);
    krb5_creds first;

    if (!cache)
        return;

    krb5_error_code code =
        krb5_get_init_creds_keytab(finder->library, &first, client, keytab, 0, NULL, NULL);
    if (code || (code = krb5_cc_store_cred(finder->library, cache, &first)))
        note_failure(finder, code);
    else
        ask_for_service(finder, cache, client);
}

/* Whether it is this machine's first label, and then nothing or `after`. */
static bool names_this_machine(const krb5_data *data, char after)
{
    size_t length = strcspn(rpc_machine_name(), ".");

    return data->length >= length && strncasecmp(data->data, rpc_machine_name(), length) == 0 &&
           (data->length == length ? after == '.' : data->data[length] == after);
}

/* HOST$, then root/, nfs/ and host/ of this machine, then of any. The default realm goes first. */
static unsigned machine_rank(krb5_const_principal principal, const char *realm)
{
    static const char *const services[] = {"root", "nfs", "host"};
    unsigned base = is_text(&principal->realm, realm) ? 0 : UNFIT_RANK / 2;

    if (principal->length == 1 && names_this_machine(&principal->data[0], '$'))
        return base;
    for (unsigned i = 0; principal->length == 2 && i < ARRAY_SIZE(services); i++)
        if (is_text(&principal->data[0], services[i]))
            return base + 1 + i +
                   (names_this_machine(&principal->data[1], '.') ? 0 : ARRAY_SIZE(services));
    return UNFIT_RANK;
}

/* Fills in the first principal of each rank. Without a realm, all have the best. */
static void rank_principals(krb5_context library, krb5_keytab keytab, const char *realm,
                            krb5_principal ranked[UNFIT_RANK + 1])
{
    krb5_kt_cursor cursor;

    if (krb5_kt_start_seq_get(library, keytab, &cursor))
        return;
    for (krb5_keytab_entry entry; krb5_kt_next_entry(library, keytab, &entry, &cursor) == 0;) {
        unsigned rank = realm ? machine_rank(entry.principal, realm) : 0;

        if (!ranked[rank])
            ranked[rank] = entry.principal;
    }
    krb5_kt_end_seq_get(library, keytab, &cursor);
}

void try_machine_keytab(struct rpc_finder *finder)
{
    krb5_principal ranked[UNFIT_RANK + 1] = {0};
    krb5_keytab keytab;

    if (krb5_kt_default(finder->library, &keytab))
        return;
    rank_principals(finder->library, keytab, finder->realm, ranked);
    for (unsigned rank = 0; rank < UNFIT_RANK && !is_over(finder); rank++)
        if (ranked[rank])
            try_key(finder, keytab, ranked[rank]);
}

void try_client_keytab(struct rpc_finder *finder)
{
    krb5_keytab keytab;
    krb5_principal ranked[UNFIT_RANK + 1] = {0};
    krb5_timestamp now = 0;

    if (is_over(finder) || krb5_kt_client_default(finder->library, &keytab))
        return;
    rank_principals(finder->library, keytab, NULL, ranked);
    krb5_timeofday(finder->library, &now);
    /* A key does not log in by itself, so it replaces no principal who may yet come back. */
    if (ranked[0] && (is_as_before(finder, ranked[0]) ||
                      (!finder->saw_expired && (uint32_t)now >= finder->former_until)))
        try_key(finder, keytab, ranked[0]);
}

/*
 * The network's floor: the least that an NFSv3 client must do, with no file system around it.
 *
 *     bare-nfs ADDRESS NFS_PORT MOUNT_PORT DIRECTORY list
 *     bare-nfs ADDRESS NFS_PORT MOUNT_PORT DIRECTORY remove IN_FLIGHT <NAMES
 *
 * It prints the entries listed or removed, the seconds that took, and the seconds until the
 * first reply. Connecting is not timed. Any failure ends it.
 */
#include <err.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <nfsc/libnfs.h>

#include <nfsc/libnfs-raw.h>

#include <nfsc/libnfs-raw-mount.h>
#include <nfsc/libnfs-raw-nfs.h>

#ifdef LIBNFS_API_V2
#define SEND(call, ...) (call##_task(__VA_ARGS__) != NULL)
#else
#define SEND(call, ...) (call##_async(__VA_ARGS__) == 0)
#endif

#define PAGE_BYTES (1 << 20)
#define SILENCE_LIMIT_MS 120000

struct client {
    struct rpc_context *rpc;
    char handle[NFS3_FHSIZE];
    nfs_fh3 directory;
    unsigned in_flight;
    unsigned long entries;
    double first_reply;
};

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void count_call(struct client *client, bool sent)
{
    if (!sent)
        errx(1, "cannot send: %s", rpc_get_error(client->rpc));
    client->in_flight++;
}

static void on_reply(struct rpc_context *rpc, int status, void *reply, void *context)
{
    (void)reply;
    struct client *client = context;
    if (status != RPC_STATUS_SUCCESS)
        errx(1, "no answer: %s", rpc_get_error(rpc));
    if (client->first_reply == 0)
        client->first_reply = now();
    client->in_flight--;
}

static void wait_for_replies(struct client *client)
{
    while (client->in_flight > 0) {
        struct pollfd link = {rpc_get_fd(client->rpc), rpc_which_events(client->rpc), 0};
        if (poll(&link, 1, SILENCE_LIMIT_MS) != 1 || rpc_service(client->rpc, link.revents) < 0)
            errx(1, "the connection failed or went quiet");
    }
}

/* Exported by every libnfs, and declared by only some. Version 6 times calls out by default. */
void rpc_set_timeout(struct rpc_context *rpc, int milliseconds); // NOLINT(*-redundant-declaration)

static void connect_to(struct client *client, const char *host, const char *port, int program)
{
    client->rpc = rpc_init_context();
    if (!client->rpc)
        errx(1, "out of memory");
    rpc_set_timeout(client->rpc, -1);
    count_call(client, rpc_connect_port_async(client->rpc, host, atoi(port), program, 3, on_reply,
                                              client) == 0);
    wait_for_replies(client);
    int on = 1;
    if (setsockopt(rpc_get_fd(client->rpc), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0)
        err(1, "TCP_NODELAY");
}

static void on_mounted(struct rpc_context *rpc, int status, void *reply, void *context)
{
    struct client *client = context;
    const mountres3 *result = reply;
    on_reply(rpc, status, reply, client);
    if (result->fhs_status != MNT3_OK)
        errx(1, "the server refused the mount: %d", result->fhs_status);
    fhandle3 handle = result->mountres3_u.mountinfo.fhandle;
    if (handle.fhandle3_len > sizeof(client->handle))
        errx(1, "the server's handle is too long");
    memcpy(client->handle, handle.fhandle3_val, handle.fhandle3_len);
    client->directory.data.data_len = handle.fhandle3_len;
    client->directory.data.data_val = client->handle;
}

static void on_page(struct rpc_context *rpc, int status, void *reply, void *context);

static void ask_for_page(struct client *client, cookie3 cookie, const char *verifier)
{
    READDIRPLUS3args call = {
        .dir = client->directory, .cookie = cookie, .dircount = PAGE_BYTES, .maxcount = PAGE_BYTES};
    memcpy(call.cookieverf, verifier, sizeof(call.cookieverf));
    count_call(client, SEND(rpc_nfs3_readdirplus, client->rpc, on_page, &call, client));
}

/* libnfs aligns what it decodes to four bytes only, hence the copies. */
static void on_page(struct rpc_context *rpc, int status, void *reply, void *context)
{
    struct client *client = context;
    READDIRPLUS3res result;
    on_reply(rpc, status, reply, client);
    memcpy(&result, reply, sizeof(result));
    if (result.status != NFS3_OK)
        errx(1, "READDIRPLUS: %s", nfsstat3_to_str(result.status));

    const READDIRPLUS3resok *page = &result.READDIRPLUS3res_u.resok;
    entryplus3 entry = {.nextentry = page->reply.entries};
    while (entry.nextentry) {
        const void *next = entry.nextentry;
        memcpy(&entry, next, sizeof(entry));
        client->entries += strcmp(entry.name, ".") != 0 && strcmp(entry.name, "..") != 0;
    }
    if (!page->reply.eof)
        ask_for_page(client, entry.cookie, page->cookieverf);
}

static void on_removed(struct rpc_context *rpc, int status, void *reply, void *context);

static void remove_next(struct client *client)
{
    char line[300];
    if (!fgets(line, sizeof(line), stdin))
        return;
    line[strcspn(line, "\n")] = '\0';
    REMOVE3args call = {.object = {.dir = client->directory, .name = line}};
    count_call(client, SEND(rpc_nfs3_remove, client->rpc, on_removed, &call, client));
}

static void on_removed(struct rpc_context *rpc, int status, void *reply, void *context)
{
    struct client *client = context;
    nfsstat3 result;
    on_reply(rpc, status, reply, client);
    memcpy(&result, reply, sizeof(result));
    if (result != NFS3_OK)
        errx(1, "REMOVE: %s", nfsstat3_to_str(result));
    client->entries++;
    remove_next(client);
}

int main(int argc, char **argv)
{
    bool listing = argc == 6 && strcmp(argv[5], "list") == 0;
    if (!listing && !(argc == 7 && strcmp(argv[5], "remove") == 0))
        errx(2, "usage: bare-nfs ADDRESS NFS_PORT MOUNT_PORT DIRECTORY list|remove IN_FLIGHT");

    struct client client = {0};
    connect_to(&client, argv[1], argv[3], MOUNT_PROGRAM);
    count_call(&client, SEND(rpc_mount3_mnt, client.rpc, on_mounted, argv[4], &client));
    wait_for_replies(&client);
    rpc_destroy_context(client.rpc);
    connect_to(&client, argv[1], argv[2], NFS_PROGRAM);

    client.first_reply = 0;
    double start = now();
    if (listing)
        ask_for_page(&client, 0, (cookieverf3){0});
    else
        for (int room = atoi(argv[6]); room > 0; room--)
            remove_next(&client);
    wait_for_replies(&client);
    printf("%lu %.6f %.6f\n", client.entries, now() - start, client.first_reply - start);
    rpc_destroy_context(client.rpc);
    return 0;
}

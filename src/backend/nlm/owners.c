/*
 * Svids that nobody else on this machine uses. Linux's server tells owners apart by address and
 * svid alone, so two that shared a number would both be granted the same lock.
 *
 * The kernel's client counts up from 0, and other programs use process ids. Ours have bit 30 set,
 * and each daemon has a block of them, which it holds by the name of an abstract socket. Such a
 * name belongs to the network namespace, as the address does, and is free again when its daemon
 * dies. Containers behind one address cannot see each other's names, so the block and the first
 * number in it are random, which makes two of them meet once in 2^30.
 */
#include "nlm/internal.h"

#include <errno.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SVID_LOWEST (UINT32_C(1) << 30)
#define CLAIM_ATTEMPTS 64

int nlm_claim_block_of(uint32_t svid)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    int length = snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "briskfs-svid-%08" PRIx32,
                          svid - svid % OWNERS_MAX);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

    if (fd >= 0 && bind(fd, (struct sockaddr *)&name, sizeof(name.sun_family) + 1 + length) == 0)
        return fd;

    int error = -errno;
    if (fd >= 0)
        close(fd);
    return error;
}

int nlm_owners_claim(struct nlm_owners *owners)
{
    for (int i = 0; i < CLAIM_ATTEMPTS && owners->claim < 0; i++) {
        uint32_t svid = SVID_LOWEST + randombytes_uniform(SVID_LOWEST);

        owners->first = svid % OWNERS_MAX;
        owners->block = svid - owners->first;
        owners->claim = nlm_claim_block_of(svid);
    }
    return owners->claim < 0 ? owners->claim : 0;
}

void nlm_owners_free(struct nlm_owners *owners)
{
    if (owners->claim >= 0)
        close(owners->claim);
    free(owners->spare);
}

/* The last to be given back goes first, so that the journal seldom meets a new one. */
unsigned nlm_owner_take(struct nlm_owners *owners)
{
    if (owners->spare_count > 0)
        return owners->spare[--owners->spare_count];
    return owners->highest < OWNERS_MAX - 1 ? ++owners->highest : OWNER_STRANGER;
}

void nlm_owner_give_back(struct nlm_owners *owners, unsigned index)
{
    if (!owners->spare)
        owners->spare = xreallocarray(NULL, OWNERS_MAX, sizeof(*owners->spare));
    owners->spare[owners->spare_count++] = index;
}

uint32_t nlm_svid(const struct nlm_owners *owners, unsigned index)
{
    return owners->block + (owners->first + index) % OWNERS_MAX;
}

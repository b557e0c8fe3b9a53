/* A guest has an account while it is connected, and until its refreshes are paid off. */
#include "guests.h"

#include <stdlib.h>

#define CONNECTIONS_EACH 16
#define CONNECTIONS_IN_ALL 128
/* A refresh slows everybody down. A guest has a few in hand, and gets one back in this time. */
#define REFRESHES_IN_HAND 5
#define REFRESH_PRICE (10 * SECOND)

struct account {
    struct list link;
    uid_t uid;
    unsigned connections;
    uint64_t paid_off_at;
};

static struct account *account_of(struct control_guests *guests, uid_t uid)
{
    list_for_each (account, &guests->accounts, struct account, link)
        if (account->uid == uid)
            return account;

    struct account *account = xzalloc(sizeof(*account));
    account->uid = uid;
    list_append(&guests->accounts, &account->link);
    return account;
}

static void close_idle_accounts(struct control_guests *guests, uint64_t now)
{
    list_for_each (account, &guests->accounts, struct account, link) {
        if (account->connections > 0 || account->paid_off_at > now)
            continue;
        list_remove(&account->link);
        free(account);
    }
}

bool guest_may_connect(struct control_guests *guests, uid_t uid, uint64_t now)
{
    close_idle_accounts(guests, now);

    struct account *account = account_of(guests, uid);
    if (account->connections == CONNECTIONS_EACH || guests->connections == CONNECTIONS_IN_ALL)
        return false;
    account->connections++;
    guests->connections++;
    return true;
}

bool guest_may_refresh(struct control_guests *guests, uid_t uid, uint64_t now)
{
    struct account *account = account_of(guests, uid);
    uint64_t paid_off_at = max_u64(account->paid_off_at, now) + REFRESH_PRICE;

    if (paid_off_at > now + REFRESHES_IN_HAND * REFRESH_PRICE)
        return false;
    account->paid_off_at = paid_off_at;
    return true;
}

void guest_disconnected(struct control_guests *guests, uid_t uid)
{
    account_of(guests, uid)->connections--;
    guests->connections--;
}

void guests_clear(struct control_guests *guests)
{
    close_idle_accounts(guests, UINT64_MAX);
}

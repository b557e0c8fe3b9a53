/* A guest has an account while it is connected, and until its allowances are whole again. */
#include "guests.h"

#include <stdlib.h>

#define CONNECTIONS_EACH 16
#define CONNECTIONS_IN_ALL 128

/* So many uses are in hand, and one comes back after each `price`. */
struct allowance {
    unsigned in_hand;
    uint64_t price;
};

/* Each command takes the time of the thread that serves the mount. */
static const struct allowance commands_each = {200, 20 * MILLISECOND};
/* A refresh slows everybody down. One person may have many user ids, hence the second. */
static const struct allowance refreshes_each = {5, 10 * SECOND};
static const struct allowance refreshes_in_all = {30, 2 * SECOND};

struct account {
    struct list link;
    uid_t uid;
    unsigned connections;
    uint64_t commands_paid_off_at, refreshes_paid_off_at;
};

static bool spend(const struct allowance *allowance, uint64_t *paid_off_at, uint64_t now)
{
    uint64_t later = max_u64(*paid_off_at, now) + allowance->price;

    if (later > now + allowance->in_hand * allowance->price)
        return false;
    *paid_off_at = later;
    return true;
}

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
        if (account->connections > 0 ||
            max_u64(account->commands_paid_off_at, account->refreshes_paid_off_at) > now)
            continue;
        list_remove(&account->link);
        free(account);
    }
}

bool guest_may_connect(struct control_guests *guests, uid_t uid, uint64_t now)
{
    close_idle_accounts(guests, now);

    struct account *account = account_of(guests, uid);
    if (account->connections == CONNECTIONS_EACH || guests->connections == CONNECTIONS_IN_ALL ||
        !spend(&commands_each, &account->commands_paid_off_at, now))
        return false;
    account->connections++;
    guests->connections++;
    return true;
}

bool guest_may_refresh(struct control_guests *guests, uid_t uid, uint64_t now)
{
    return spend(&refreshes_each, &account_of(guests, uid)->refreshes_paid_off_at, now) &&
           spend(&refreshes_in_all, &guests->refreshes_paid_off_at, now);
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

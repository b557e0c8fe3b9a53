/* What other users may take of root's daemon. None of it comes out of root's share. */
#pragma once

#include "briskfs/list.h"

#include <sys/types.h>

/* Starts out with only its list initialised. */
struct control_guests {
    struct list accounts;
    unsigned connections;
    uint64_t refreshes_paid_off_at;
};

/* These count one if they return true. */
bool guest_may_connect(struct control_guests *guests, uid_t uid, uint64_t now);
bool guest_may_refresh(struct control_guests *guests, uid_t uid, uint64_t now);
void guest_disconnected(struct control_guests *guests, uid_t uid);
void guests_clear(struct control_guests *guests);

/*
 * How an O_EXCL create proves, after a lost reply, that the file which it finds is its own.
 *
 * The protocol's way is a verifier, which servers keep in the file's times. A second call must then
 * set those, and often the mode. A birthmark needs none: it is an access time, right to a
 * millisecond and random below that, which a guarded create sets along with the mode.
 *
 * That takes a server that keeps every digit. So the second call of one create with a verifier
 * tries a birthmark out, and the first file that does not keep its own ends their use.
 */
#pragma once

#include "briskfs/backend.h"
#include "briskfs/loop.h"

/* What one mount knows of them. It starts out zeroed. */
struct rpc_birthmarks {
    enum {
        BIRTHMARKS_UNKNOWN, /* the server may refuse to set any time */
        BIRTHMARKS_ON_TRIAL,
        BIRTHMARKS_KEPT,
        BIRTHMARKS_LOST,
    } state;
    int64_t clock_offset; /* of the server's clock from ours, at least */
};

struct backend_file_time birthmark_new(const struct rpc_birthmarks *marks, const struct loop *loop);
/* Whether `attr` is that of a file which was given this birthmark. */
bool birthmark_is_on(const struct backend_attr *attr, struct backend_file_time mark);
/* A new file has been given its times, and now has `attr`. `mark` is NULL if it was given none. */
void birthmarks_learn(struct rpc_birthmarks *marks, const struct loop *loop,
                      const struct backend_attr *attr, const struct backend_file_time *mark);

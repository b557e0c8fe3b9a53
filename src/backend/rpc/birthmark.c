#include "rpc/birthmark.h"

#include <sodium.h>
#include <sys/stat.h>

struct backend_file_time birthmark_new(const struct rpc_birthmarks *marks, const struct loop *loop)
{
    uint64_t now = loop_wall_clock(loop) + marks->clock_offset;
    /* It is odd, so that no coarser clock can keep it by chance. */
    uint64_t mark = now - now % MILLISECOND + (randombytes_uniform(MILLISECOND) | 1);

    return (struct backend_file_time){(int64_t)(mark / SECOND), mark % SECOND};
}

bool birthmark_is_on(const struct backend_attr *attr, struct backend_file_time mark)
{
    return S_ISREG(attr->mode) && file_time_compare(attr->atime, mark) == 0;
}

void birthmarks_learn(struct rpc_birthmarks *marks, const struct loop *loop,
                      const struct backend_attr *attr, const struct backend_file_time *mark)
{
    if (attr->mode == 0 || marks->state == BIRTHMARKS_LOST)
        return;
    /* NFSv3 has no later time, and the sum below stays in range. */
    if (attr->ctime.seconds <= 0 || attr->ctime.seconds > UINT32_MAX) {
        marks->state = BIRTHMARKS_LOST;
        return;
    }
    marks->clock_offset =
        attr->ctime.seconds * (int64_t)SECOND + attr->ctime.nanoseconds - loop_wall_clock(loop);
    if (mark)
        marks->state = birthmark_is_on(attr, *mark) ? BIRTHMARKS_KEPT : BIRTHMARKS_LOST;
    else if (marks->state == BIRTHMARKS_UNKNOWN)
        marks->state = BIRTHMARKS_ON_TRIAL;
}

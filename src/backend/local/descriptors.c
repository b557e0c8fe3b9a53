/* The budget of descriptors. Open files and lock holders never take those that calls need. */
#include "briskfs/log.h"
#include "internal.h"

#include <limits.h>
#include <sys/resource.h>

/* The daemon holds a descriptor for every user's open files, so it takes all that it may. */
int descriptors_count(struct local *local, long reserved, struct log_complaint *complaint)
{
    struct rlimit limit = {0};

    getrlimit(RLIMIT_NOFILE, &limit);
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}) == 0)
        limit.rlim_cur = limit.rlim_max;
    local->spare_descriptors = (long)min_u64(limit.rlim_cur, INT_MAX) - reserved;
    if (local->spare_descriptors > 0)
        return 0;
    return complain(complaint, -EMFILE,
                    "the limit on open files is too low; raise it to 256 or more (ulimit -n)");
}

int descriptor_reserve(struct local *local)
{
    if (atomic_fetch_sub(&local->spare_descriptors, 1) > 0)
        return 0;
    local->spare_descriptors++;
    if (!atomic_exchange(&local->warned_of_descriptors, true))
        log_warning("too many files are open through the mount; raise the daemon's limit on open "
                    "files (ulimit -Hn, or LimitNOFILE=)");
    return -ENFILE;
}

void descriptor_return(struct local *local)
{
    local->spare_descriptors++;
}

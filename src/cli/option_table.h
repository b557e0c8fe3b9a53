/* Every mount option that briskfs knows, and its verdict. */
#pragma once

#include "briskfs/util.h"

enum cli_verdict {
    VERDICT_HONOURED,
    VERDICT_ACCEPTED, /* it cannot matter */
    VERDICT_REFUSED,
};

/* What options set. The last option to set one wins. */
enum cli_setting {
    SETTING_VERSION, /* enum cli_version */
    SETTING_MINOR_VERSION,
    SETTING_FAMILY,
    SETTING_PORT,
    SETTING_MOUNT_PORT,
    SETTING_SOURCE_PORT,
    SETTING_FLAVOURS,
    SETTING_XPRTSEC,
    SETTING_SOFT_ERROR, /* a positive errno, or 0 for hard */
    SETTING_TIMEO,
    SETTING_RETRANS,
    SETTING_RETRY,
    SETTING_BACKGROUND,
    SETTING_RSIZE,
    SETTING_WSIZE,
    SETTING_NCONNECT,
    SETTING_SINGLE_CONNECTION,
    SETTING_NO_RDIRPLUS,
    SETTING_WAIT_FOR_WRITES,
    SETTING_ACREGMIN,
    SETTING_ACREGMAX,
    SETTING_ACDIRMIN,
    SETTING_ACDIRMAX,
    SETTING_NOAC,
    SETTING_NOCTO,
    SETTING_LOOKUP_CACHE,
    SETTING_NOLOCK,
    SETTING_LOCAL_LOCKS, /* enum cli_local_locks */
    SETTING_DELETE,
    SETTING_CREATE,
    SETTING_PREFETCH,
    SETTING_PERMISSIONS, /* enum cli_permissions */
    SETTING_DEFAULT_PERMISSIONS,
    SETTING_CACHE_SIZE,
    SETTING_MAX_INFLIGHT,
    SETTING_SHUTDOWN_TIMEOUT,
    SETTING_XATTR,
    SETTING_ACL, /* enum cli_acl */
    SETTING_PASSTHROUGH,
    SETTING_ALLOW_OTHER,
    SETTING_DEBUG,
    SETTING_SLOPPY,
    SETTING_NETDEV,
    SETTING_REMOUNT,
    SETTING_COUNT
};

enum cli_version {
    VERSION_3,
    VERSION_4,
    VERSION_4_0,
    VERSION_4_1,
    VERSION_4_2,
};

enum cli_permissions {
    PERMISSIONS_AUTO,
    PERMISSIONS_KERNEL,
    PERMISSIONS_SERVER
};

enum cli_acl {
    ACL_UNSAID,
    ACL_ON,
    ACL_OFF
};

enum cli_local_locks {
    LOCAL_POSIX_LOCKS = 1 << 0,
    LOCAL_FLOCKS = 1 << 1
};

enum cli_effect {
    EFFECT_NONE,
    EFFECT_CONSTANT,   /* setting = value */
    EFFECT_NUMBER,     /* setting = a number from `value` to `most` */
    EFFECT_SIZE,       /* likewise, and K, M, G or T may follow */
    EFFECT_ALL_TIMES,  /* a number for each of the four ac* settings */
    EFFECT_MOUNT_FLAG, /* clears the flags in `most`, and sets those in `value` */
    EFFECT_LABEL,      /* goes to the kernel as it is */
    EFFECT_FLAVOURS,   /* setting = those of a list that this build has */
};

struct cli_option_row {
    /* Separated by spaces. One that ends in '=' or '-' stands for all that start with it. */
    const char *spellings;
    enum cli_verdict verdict;
    enum cli_effect effect;
    enum cli_setting setting;
    uint64_t value, most;
    bool is_not_built;  /* so it is refused after all */
    const char *remedy; /* for what is refused */
};

/* The first row that matches decides. */
extern const struct cli_option_row option_rows[];
extern const size_t option_row_count;

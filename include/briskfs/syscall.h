/*
 * System calls that musl wraps only in recent releases, or not at all. They are made directly, so
 * that every C library gets the same code. Each gives -1 and sets errno, as its wrapper would.
 */
#pragma once

#include <stdint.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* <linux/stat.h> has these too, but clashes with the C libraries that define their own. */
#define STATX_WANT_BASIC 0x7ffU
#define STATX_WANT_MOUNT_ID 0x1000U
#define STATX_IS_APPEND_ONLY 0x20U
#define STATX_IS_AUTOMOUNT 0x1000U

struct syscall_timestamp {
    int64_t tv_sec;
    uint32_t tv_nsec, reserved;
};

struct syscall_statx {
    uint32_t stx_mask, stx_blksize;
    uint64_t stx_attributes;
    uint32_t stx_nlink, stx_uid, stx_gid;
    uint16_t stx_mode, reserved;
    uint64_t stx_ino, stx_size, stx_blocks, stx_attributes_mask;
    struct syscall_timestamp stx_atime, stx_btime, stx_ctime, stx_mtime;
    uint32_t stx_rdev_major, stx_rdev_minor, stx_dev_major, stx_dev_minor;
    uint64_t stx_mnt_id, unused[13];
};

_Static_assert(sizeof(struct syscall_statx) == 256, "the kernel fills in this much");

static inline long syscall_statx(int dir_fd, const char *path, int flags, unsigned wanted,
                                 struct syscall_statx *found)
{
    return syscall(SYS_statx, dir_fd, path, flags, wanted, found);
}

/* `number` is SYS_preadv2 or SYS_pwritev2. Where a long holds the offset, its high half is unused.
 */
static inline ssize_t syscall_transfer(long number, int fd, struct iovec bytes, uint64_t offset,
                                       int flags)
{
    return syscall(number, (long)fd, &bytes, 1L, (long)offset, (long)(offset >> 32), flags);
}

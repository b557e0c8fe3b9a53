"""Taking locks, and seeing whether another process could."""

import contextlib
import errno
import fcntl
import math
import os
import struct

from .files import fails_with
from .processes import Background, wait_until

FLOCK = "hhqqi4x"  # struct flock


def open_file(path, mode="r+b"):
    return open(path, mode, buffering=0)


def set_lock(file, kind, start, length, command=fcntl.F_SETLK):
    """Whether it was granted. A length of 0 reaches to the end."""
    try:
        fcntl.fcntl(file, command, struct.pack(FLOCK, kind, 0, start, length, 0))
    except BlockingIOError:
        return False
    return True


def lock_byte_as_another_process(file, start):
    """The lock belongs to the open file, so it outlives that process."""
    assert Background(set_lock, file, fcntl.F_WRLCK, start, 1, fcntl.F_OFD_SETLK).result()


def is_free(path, take=fcntl.lockf, how=fcntl.LOCK_EX, *byte_range):
    """Whether another process gets this lock; `take` is fcntl.lockf or fcntl.flock."""

    def attempt():
        with open_file(path) as file:
            try:
                take(file, how | fcntl.LOCK_NB, *byte_range)
            except BlockingIOError:
                return False
            take(file, fcntl.LOCK_UN)
            return True

    return Background(attempt).result()


def assert_lock_is_lost(mount, file):
    with fails_with(errno.EIO):
        file.write(b"late")
        os.fsync(file.fileno())
    mount.wait_for_log("lock.*lost")
    with fails_with(errno.EIO):
        file.truncate(1)
    with fails_with(errno.EIO):
        fcntl.lockf(file, fcntl.LOCK_EX)
    fcntl.lockf(file, fcntl.LOCK_UN)
    with contextlib.suppress(OSError):
        file.close()


def wait_for_boot_number(link):
    """NFSv3's first lock does not wait for the server's rpc.statd, but recovery relies on it."""
    wait_until(
        lambda: any(call.answered < math.inf for call in link.calls("STAT")), "statd's reply"
    )

"""Taking locks, and seeing whether another process could."""

import fcntl
import struct

from .processes import Background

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

"""What the mount knows of its own locks: who holds one, and who waits for whom."""

import ctypes
import errno
import fcntl
import multiprocessing
import os
import struct
import threading
from fcntl import F_OFD_SETLK, F_OFD_SETLKW, F_RDLCK, F_SETLK, F_SETLKW, F_UNLCK, F_WRLCK

import pytest

from lab import ALICE, Background, wait_until
from lab.files import error_of
from lab.locks import FLOCK, open_file, set_lock

pytestmark = pytest.mark.backends("local", "nfs")
PR_SET_DUMPABLE = 4


@pytest.fixture
def path(share, mount):
    (share / "f").touch()
    return mount / "f"


def in_the_way(path, start, kind=F_WRLCK):
    """What F_GETLK tells another process: type, start, length and process id, or None."""

    def ask():
        with open_file(path) as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(FLOCK, kind, 0, start, 1, 0))
        found, _, *rest = struct.unpack(FLOCK, answer)
        return None if found == F_UNLCK else (found, *rest)

    return Background(ask).result()


class Locker:
    """A process that holds one byte, and on `go` waits for another. Its result is an errno."""

    def __init__(self, held, wanted, commands=(F_SETLK, F_SETLKW), kind=F_WRLCK):
        holds, self._may_go, self._goes = (multiprocessing.Event() for _ in range(3))

        def work():
            with open_file(held[0]) as first, open_file(wanted[0]) as second:
                second = first if held[0] == wanted[0] else second
                assert set_lock(first, kind, held[1], 1, commands[0])
                holds.set()
                self._may_go.wait()
                self._goes.set()
                return error_of(set_lock, second, F_WRLCK, wanted[1], 1, commands[1]) or 0

        self.process = Background(work)
        holds.wait()

    def go(self):
        self._may_go.set()
        self._goes.wait()

    def go_and_wait(self):
        self.go()
        wait_until(lambda: self.process.done() or self.process.is_waiting())
        assert not self.process.done(within=0.3)


def test_getlk_names_the_process_and_follows_its_ranges(path):
    with open_file(path) as file, open_file(path) as again:
        thread = threading.Thread(target=set_lock, args=(file, F_WRLCK, 0, 10))
        thread.start()
        thread.join()
        assert set_lock(again, F_WRLCK, 10, 10)
        assert in_the_way(path, 5) == (F_WRLCK, 0, 20, os.getpid())
        assert set_lock(file, F_UNLCK, 4, 2) and set_lock(file, F_RDLCK, 15, 0)
        assert in_the_way(path, 5) is None
        assert in_the_way(path, 6) == (F_WRLCK, 6, 9, os.getpid())
        assert in_the_way(path, 99) == (F_RDLCK, 15, 0, os.getpid())
        assert in_the_way(path, 99, F_RDLCK) is None


def test_getlk_tells_holders_apart_and_names_none_of_another_mount(share, path):
    elsewhere = share.second_mount() / "f"
    lockers = [Locker((each, at), (each, at)) for at, each in enumerate([path, path, elsewhere])]
    pids = [locker.process.pid for locker in lockers]
    assert [in_the_way(path, at)[3] for at in range(3)] == [*pids[:2], 0]

    lockers[0].process.kill()
    Locker((elsewhere, 0), (elsewhere, 0))
    assert in_the_way(path, 0)[3] == 0


def test_getlk_names_the_holder_of_a_flock_where_that_is_in_the_way(path, backend):
    with open_file(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert in_the_way(path, 7) == (None if backend == "local" else (F_WRLCK, 0, 0, os.getpid()))


def test_a_deadlock_is_found_among_processes_that_the_daemon_may_not_trace(share):
    both_hold = multiprocessing.Barrier(2)

    def work(byte):
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)
        with open_file(mount / "f") as file:
            assert set_lock(file, F_WRLCK, byte, 1)
            both_hold.wait()
            return error_of(set_lock, file, F_WRLCK, 1 - byte, 1, F_SETLKW) or 0

    (share / "f").touch()
    (share / "f").chmod(0o666)
    mount = share.mount(user=ALICE)
    workers = [Background(work, byte, user=ALICE) for byte in (0, 1)]
    assert sorted(worker.result() for worker in workers) == [0, errno.EDEADLK]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("files", [1, 2])
def test_the_wait_that_closes_a_circle_gets_edeadlk(share, mount, count, files):
    for number in range(files):
        (share / str(number)).touch()
    places = [(mount / str(at % files), at) for at in range(count)]
    *others, last = [Locker(places[at - 1], places[at]) for at in range(count)]
    for locker in others:
        locker.go_and_wait()
    last.go()
    assert last.process.result() == errno.EDEADLK
    assert [locker.process.result() for locker in others] == [0] * len(others)


def test_two_readers_that_both_upgrade_are_a_deadlock(path):
    first, second = (Locker((path, 0), (path, 0), kind=F_RDLCK) for _ in range(2))
    first.go_and_wait()
    second.go()
    assert (second.process.result(), first.process.result()) == (errno.EDEADLK, 0)


def test_a_chain_of_waiters_is_no_deadlock(path):
    head, *waiters = [Locker((path, at), (path, max(at - 1, 0))) for at in range(3)]
    for locker in waiters:
        locker.go_and_wait()
    head.go()
    assert [locker.process.result() for locker in (head, *waiters)] == [0, 0, 0]


@pytest.mark.parametrize("of_open_file", [{0}, {1}, {0, 1}], ids=["first", "last", "both"])
def test_a_circle_through_an_open_files_lock_is_no_deadlock(path, of_open_file):
    """Whoever shares that open file could still release its lock."""
    kinds = {True: (F_OFD_SETLK, F_OFD_SETLKW), False: (F_SETLK, F_SETLKW)}
    first, last = (Locker((path, at), (path, 1 - at), kinds[at in of_open_file]) for at in (0, 1))
    first.go_and_wait()
    last.go_and_wait()
    first.process.kill()
    assert last.process.result() == 0

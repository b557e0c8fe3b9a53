"""What becomes of locks when the server restarts, the link fails or the daemon ends."""

import contextlib
import fcntl
import os
import signal
from fcntl import F_RDLCK, F_UNLCK, F_WRLCK, LOCK_EX, LOCK_SH

import pytest

from lab import Background, wait_until
from lab.locks import assert_lock_is_lost, is_free, open_file, set_lock, wait_for_boot_number

pytestmark = pytest.mark.backends("nfs")


@pytest.mark.slow
@pytest.mark.own_server(lease=5, grace=5)
def test_open_files_and_locks_are_reclaimed_after_a_restart(share, mount, link):
    other = share.second_mount()
    with open_file(mount / "f", "w+b") as file, open_file(mount / "g", "wb") as whole:
        for lock in [(F_WRLCK, 0, 30), (F_UNLCK, 10, 10), (F_RDLCK, 25, 0)]:
            assert set_lock(file, *lock)
        fcntl.flock(whole, LOCK_EX)
        file.write(b"before ")
        os.fsync(file.fileno())  # or starting the server, which closes a copy, would wait for it
        link.reset()
        share.server.restart()
        # Nothing is asked of the mount, which has to notice by itself.
        wait_until(lambda: link.counts()["LOCK"] >= 4, "the reclaim")
        (mount / "new").write_text("made after the grace period")

        def allowed(start):
            return [is_free(other / "f", fcntl.lockf, how, 1, start) for how in (LOCK_SH, LOCK_EX)]

        assert allowed(9) == allowed(20) == [False, False]
        assert allowed(10) == allowed(19) == [True, True]
        assert allowed(25) == allowed(1 << 50) == [True, False]
        assert not is_free(other / "g", fcntl.flock)
        file.write(b"after")
    assert (share / "f").read_text() == "before after"
    assert is_free(other / "f")
    assert "lost" not in mount.log()


@pytest.mark.slow
@pytest.mark.own_server()
@pytest.mark.parametrize("how", [LOCK_EX, LOCK_SH])
def test_a_lock_that_cannot_be_reclaimed_is_not_taken_anew(request, share, mount, link, how):
    (share / "f").write_text("mine")
    if how == LOCK_SH and share.backend == "nfs3":
        request.getfixturevalue("tests_see_shared_locks")
    with open_file(mount / "f") as file:
        fcntl.lockf(file, how)
        link.refuse()
        share.server.restart()  # with no grace period
        link.accept()
        assert_lock_is_lost(mount, file)
    assert (share / "f").read_text() == "mine"


def test_a_daemon_that_is_told_to_end_gives_up_its_locks(share, mount):
    other = share.second_mount()
    with contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
        descriptor = os.open(mount / "f", os.O_CREAT | os.O_RDWR)
        stack.callback(lambda: os.closerange(descriptor, descriptor + 1))
        fcntl.lockf(descriptor, LOCK_EX)
        mount.kill(signal.SIGTERM)
    assert is_free(other / "f")


@pytest.mark.parametrize("how", [LOCK_EX, LOCK_SH])
@pytest.mark.parametrize("shared_with_another", [False, True])
def test_a_cut_link_costs_no_lock(share, mount, link, how, shared_with_another):
    (share / "f").write_text("....")
    other = share.second_mount()
    with open_file(mount / "f") as file, open_file(other / "f") as theirs:
        fcntl.lockf(file, how, 2, 0)
        if shared_with_another:
            fcntl.lockf(theirs, LOCK_SH, 2, 0 if how == LOCK_SH else 2)
        file.write(b"a")
        os.fsync(file.fileno())
        if share.backend == "nfs3":
            wait_for_boot_number(link)
        link.cut()
        file.write(b"b")
        os.fsync(file.fileno())
        fcntl.lockf(theirs, fcntl.LOCK_UN)
        assert not is_free(other / "f")
    assert (share / "f").read_text() == "ab.."
    assert "lost" not in mount.log()


@pytest.mark.slow
@pytest.mark.own_server()
def test_nothing_is_written_over_the_next_holders_data(share, mount, link):
    """The data is on its way when the server restarts and gives the lock to somebody else."""

    def write_under_a_lock():
        with open_file(mount / "f") as file:
            fcntl.lockf(file, LOCK_EX)
            assert_lock_is_lost(mount, file)

    (share / "f").write_text("mine")
    with link.hold_call("write") as write:
        writer = Background(write_under_a_lock)
        write.wait()
        link.refuse()
        link.cut()
    share.server.restart()
    with open_file(share.second_mount() / "f") as theirs:
        fcntl.lockf(theirs, LOCK_EX)
        theirs.write(b"ours")
        os.fsync(theirs.fileno())
        link.accept()
        writer.result()
    assert (share / "f").read_text() == "ours"

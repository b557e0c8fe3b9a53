"""Data whose writer's ticket has ended before it was sent: what it holds up, and what not."""

import errno
import fcntl
import mmap
import os
import signal
import struct
import time

import pytest

from lab import ALICE, BOB, Background, listing, run, run_as, snapshot, wait_until
from lab.control import briskctl
from lab.files import bare_mapping, error_of, fails_with, holds, open_as
from lab.kerberos import LIFETIME, STRANGER
from lab.locks import FLOCK, is_free, open_file, set_lock

pytestmark = [pytest.mark.kerberos, pytest.mark.slow]
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")


def mount_for_alice(share, realm, options=""):
    """Returns the mount, a descriptor of hers for `f`, and when her ticket ends."""
    for name in ("f", "g"):
        (share / name).touch()
        (share / name).chmod(0o666)
    mount = share.mount(f"sec=krb5,{options}")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    return mount, open_as(ALICE, mount / "f"), end


def write_too_late(share, realm, file, end, *others):
    with share.link.drop_call("write", count=None) as dropped:
        for each in (file, *others):
            os.write(each, b"alice")
        dropped.wait()
        realm.wait_until_expired(end, for_servers=False)
    share.link.cut()


def leave_held_file(share, realm, options=""):
    """Alice has locked, written and closed `f`, and her ticket has ended before it was sent."""
    mount, file, end = mount_for_alice(share, realm, options)
    fcntl.flock(file, fcntl.LOCK_EX)
    write_too_late(share, realm, file, end)
    assert error_of(os.close, file) == errno.EKEYEXPIRED
    return mount


@one_of_each_protocol
def test_held_data_makes_nobody_else_wait(open_share, realm):
    realm.kinit(BOB)
    mount = leave_held_file(open_share, realm)

    def use_it():
        with open_file(mount / "f", "rb") as file, fails_with(errno.EKEYEXPIRED):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        file = os.open(mount / "f", os.O_WRONLY | os.O_APPEND | os.O_SYNC)
        for _ in range(3):
            assert error_of(os.write, file, b"refused") == errno.EKEYEXPIRED
        os.close(file)

    run_as(BOB, use_it)
    run("sync", mount, user=BOB)
    for attempt in [(os.rename, mount / "f", mount / "h"), (os.link, mount / "f", mount / "h")]:
        assert error_of(*attempt) == errno.EKEYEXPIRED
    assert "Key has expired" in run("sync", mount, check=False).stderr
    realm.kinit(ALICE)
    assert is_free(mount / "f", fcntl.flock)
    assert holds(open_share / "f", b"alice")
    run("sync", mount)


@pytest.mark.backends("nfs4.1")
@pytest.mark.parametrize("command, left", [("rm f", "g"), ("mv g f", "f")])
def test_a_held_file_can_be_removed(open_share, realm, command, left):
    mount = leave_held_file(open_share, realm)
    run("sh", "-c", command, cwd=mount)
    realm.kinit(ALICE)
    run("sync", mount, check=False)
    assert listing(open_share) == [left] and holds(open_share / left, b"")


@pytest.mark.backends("nfs3")
def test_an_unmount_gives_held_data_up_in_the_end_and_says_so(open_share, realm):
    mount = leave_held_file(open_share, realm, "shutdown_timeout=3")
    assert mount.unmount() == 1
    assert "f was still open" in mount.log()


@pytest.mark.backends("nfs4.2")
def test_another_principal_counts_only_if_it_has_logged_in_since(open_share, realm):
    share = open_share
    realm.kinit(ALICE, cache=realm.tmp / "krb5cc_old", principal=STRANGER)
    mount = leave_held_file(share, realm)
    realm.kinit(ALICE, lifetime=LIFETIME)
    run("sync", mount)
    assert holds(share / "f", b"alice")

    wait_until(lambda: run_as(ALICE, error_of, os.listdir, mount) == errno.EKEYEXPIRED)
    realm.wait_until_expired(int(time.time()), for_servers=False)
    realm.kinit(ALICE, principal="bob")
    run_as(ALICE, (mount / "new").touch)
    assert (share / "new").stat().st_uid == BOB.uid
    assert "is now bob@LAB.TEST, and no longer alice@LAB.TEST" in mount.log()


@pytest.mark.backends("nfs4.1")
def test_a_mapped_page_can_be_written_again_while_it_is_held(open_share, realm):
    mount = open_share.mount("sec=krb5")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    file = open_as(ALICE, mount / "f")
    os.ftruncate(file, 1)
    with mmap.mmap(file, 1) as pages:
        pages[0] = 1
        realm.wait_until_expired(end, for_servers=False)
        for value in (2, 3):
            pages[0] = value
            assert error_of(pages.flush) == errno.EKEYEXPIRED
        realm.kinit(ALICE)
    os.close(file)
    assert holds(open_share / "f", bytes([3]))


@pytest.mark.backends("nfs3")
def test_sync_tells_of_held_data_that_the_server_then_refuses(lab, open_share, realm):
    mount = leave_held_file(open_share, realm)
    (open_share / "f").chmod(0o644)
    realm.kinit(ALICE)
    result = briskctl(lab, "sync", mount, check=False)
    assert result.returncode != 0 and "/f: Permission denied" in result.stderr
    briskctl(lab, "sync", mount)


@pytest.mark.backends("nfs4.1")
@pytest.mark.parametrize("how", ["renamed there", "unlinked here"])
def test_sync_tells_of_that_also_when_the_file_has_no_known_name(lab, open_share, realm, how):
    share = open_share
    mount = leave_held_file(share, realm)
    if how == "renamed there":
        os.rename(share / "f", share / "h")
        wait_until(lambda: error_of(os.open, mount / "f", os.O_RDONLY) == errno.ENOENT)
    else:
        os.link(share / "f", share / "h")
        os.unlink(mount / "f")
    (share / "h").chmod(0o644)
    realm.kinit(ALICE)
    result = briskctl(lab, "sync", mount, check=False)
    assert result.returncode != 0 and "?: Permission denied" in result.stderr
    assert holds(share / "h", b"")


@pytest.mark.backends("nfs4.1")
def test_sync_tells_of_that_also_when_a_mapping_outlasts_the_refusal(lab, open_share, realm):
    mount, file, end = mount_for_alice(open_share, realm)
    with bare_mapping(file):
        write_too_late(open_share, realm, file, end)
        assert error_of(os.close, file) == errno.EKEYEXPIRED
        (open_share / "f").chmod(0o644)
        realm.kinit(ALICE)
        mount.wait_for_log("a write to inode")
    mount.wait_for_log("could not write f")
    assert "/f: Permission denied" in briskctl(lab, "sync", mount, check=False).stderr


@pytest.mark.backends("nfs4.1")
@pytest.mark.export("root_squash")
@pytest.mark.own_server(lease=3, grace=3)
def test_data_goes_with_a_lock_that_cannot_be_reclaimed_and_sync_says_so(lab, open_share, realm):
    with open_file(open_share.second_mount("sec=krb5") / "first", "wb") as first:
        fcntl.flock(first, fcntl.LOCK_EX)  # the first grace period would outlast her ticket
    mount = leave_held_file(open_share, realm)
    os.chown(open_share / "f", ALICE.uid, ALICE.gid)
    (open_share / "f").chmod(0o600)
    open_share.server.restart()
    mount.wait_for_log('a lock on "f" is lost')
    realm.kinit(ALICE)
    assert "/f: Input/output error" in briskctl(lab, "sync", mount, check=False).stderr
    assert holds(open_share / "f", b"")


@pytest.mark.backends("nfs4.1")
@pytest.mark.parametrize("source_is_held", [False, True])
def test_a_rename_over_a_held_open_file_is_done_or_undone(open_share, realm, source_is_held):
    share = open_share
    mount, file, end = mount_for_alice(share, realm)
    # In a sticky directory, the target is moved aside instead of being linked.
    share.path.chmod(0o1777)
    os.chown(share / "f", ALICE.uid, ALICE.gid)
    os.chown(share / "g", BOB.uid, BOB.gid)
    briskctl(share.lab, "refresh", mount)
    source = open_as(ALICE, mount / "g")
    write_too_late(share, realm, file, end, *[source] * source_is_held)
    error = error_of(os.rename, mount / "g", mount / "f")
    realm.kinit(ALICE)
    os.close(file)
    os.close(source)

    assert error == (errno.EKEYEXPIRED if source_is_held else None)
    left = dict.fromkeys("fg", b"alice") if source_is_held else {"f": b""}
    wait_until(lambda: sorted(os.listdir(share)) == list(left), "the stand-in to go")
    assert snapshot(share) == left


@one_of_each_protocol
@pytest.mark.parametrize("rival", ["here", "elsewhere"])
def test_the_lock_of_a_dead_process_goes_when_the_data_has(open_share, realm, rival):
    other = open_share.second_mount("sec=krb5")
    mount, file, end = mount_for_alice(open_share, realm)

    def lock_and_wait():
        fcntl.lockf(file, fcntl.LOCK_EX)
        signal.pause()

    child = Background(lock_and_wait)
    wait_until(lambda: not is_free(other / "f", fcntl.lockf), "the child's lock")
    write_too_late(open_share, realm, file, end)
    child.kill()
    assert not is_free(other / "f", fcntl.lockf)
    realm.kinit(ALICE)
    if rival == "here":
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    else:
        # Not from a child, which may get the dead one's name as an owner, and free it by exiting.
        with open_file(other / "f") as theirs:
            wait_until(lambda: set_lock(theirs, fcntl.F_WRLCK, 0, 0), "the lock to be free")
    assert holds(open_share / "f", b"alice")
    os.close(file)


@one_of_each_protocol
def test_closing_one_of_two_descriptors_frees_the_locks_of_both_in_the_end(open_share, realm):
    other = open_share.second_mount("sec=krb5")
    mount, first, end = mount_for_alice(open_share, realm)
    with open_file(open_as(ALICE, mount / "f")) as second, open_file(other / "f") as theirs:
        fcntl.lockf(first, fcntl.LOCK_EX, 10, 0)
        fcntl.lockf(second, fcntl.LOCK_EX, 10, 100)
        write_too_late(open_share, realm, first, end)
        assert error_of(os.close, first) == errno.EKEYEXPIRED
        realm.kinit(ALICE)
        wait_until(lambda: set_lock(theirs, fcntl.F_WRLCK, 0, 0), "the locks to be free")
    assert holds(open_share / "f", b"alice")


@one_of_each_protocol
def test_a_close_that_was_put_off_takes_no_later_lock_along(open_share, realm):
    other = open_share.second_mount("sec=krb5")
    mount, file, end = mount_for_alice(open_share, realm)
    fcntl.lockf(file, fcntl.LOCK_EX, 10, 0)
    write_too_late(open_share, realm, file, end)
    assert error_of(os.close, os.dup(file)) == errno.EKEYEXPIRED
    assert error_of(fcntl.lockf, file, fcntl.LOCK_EX, 10, 100) == errno.EKEYEXPIRED
    realm.kinit(ALICE)
    fcntl.lockf(file, fcntl.LOCK_EX, 10, 100)
    time.sleep(2)  # a close that is put off is tried again every second
    free = [is_free(other / "f", fcntl.lockf, fcntl.LOCK_EX, 10, start) for start in (0, 100)]
    os.close(file)
    assert free == [True, False]


@one_of_each_protocol
def test_a_lock_stays_with_its_data_and_anothers_can_go(open_share, realm):
    realm.kinit(BOB)
    other = open_share.second_mount("sec=krb5")
    mount, file, end = mount_for_alice(open_share, realm)
    second, bobs = open_as(ALICE, mount / "f"), open_as(BOB, mount / "f")
    fcntl.lockf(file, fcntl.LOCK_EX, 10, 0)
    fcntl.fcntl(bobs, fcntl.F_OFD_SETLK, struct.pack(FLOCK, fcntl.F_WRLCK, 0, 100, 10, 0))
    write_too_late(open_share, realm, file, end)

    def range_is_free(start):
        return is_free(other / "f", fcntl.lockf, fcntl.LOCK_EX, 10, start)

    assert error_of(os.close, second) == errno.EKEYEXPIRED
    fcntl.fcntl(bobs, fcntl.F_OFD_SETLK, struct.pack(FLOCK, fcntl.F_UNLCK, 0, 100, 10, 0))
    assert range_is_free(100) and not range_is_free(0)
    realm.kinit(ALICE)
    fcntl.lockf(file, fcntl.LOCK_UN)
    assert range_is_free(0) and holds(open_share / "f", b"alice")
    os.close(file)
    os.close(bobs)


@pytest.mark.backends("nfs4.1")
def test_a_held_file_that_is_open_can_be_mapped_over_and_removed(open_share, realm):
    mount, file, end = mount_for_alice(open_share, realm)
    os.ftruncate(file, 8)
    os.link(open_share / "f", open_share / "witness")
    with open_file(open_as(ALICE, mount / "f")) as second, mmap.mmap(second.fileno(), 8) as pages:
        assert pages[0] == 0
        write_too_late(open_share, realm, file, end)
        assert error_of(os.fsync, file) == errno.EKEYEXPIRED
        pages[0] = ord("A")
        assert error_of(pages.flush) == errno.EKEYEXPIRED
        os.unlink(mount / "f")
        realm.kinit(ALICE)
    os.close(file)
    assert holds(open_share / "witness", b"Alice\0\0\0")

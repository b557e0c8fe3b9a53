"""Files with several names, callers that die or give up, and locks that end with a close."""

import ctypes
import errno
import fcntl
import math
import mmap
import os
import signal
import time

import pytest

from lab import ALICE, BOB, Background, listing, make_files, make_tree, run, run_as, snapshot
from lab import wait_until
from lab.files import error_of
from lab.namespaces import checked, libc

PR_SET_NAME = 15
AT_FDCWD, RENAME_EXCHANGE = -100, 2


def rotate(directory, name, content):
    (directory / name).rename(directory / f"{name}.old")
    (directory / name).write_text(content)


def can_lock(path):
    with open(path, "r+b") as file:
        return error_of(fcntl.lockf, file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None


def test_writing_a_rotated_name_spares_the_old_file(share):
    (share / "f").write_text("precious")
    mount = share.mount()
    (mount / "f").stat()
    rotate(share, "f", "new")
    (mount / "f.old").stat()
    (mount / "f").write_text("mine")
    assert snapshot(share) == {"f": b"mine", "f.old": b"precious"}


def test_writing_a_replaced_name_spares_its_former_hard_link(share):
    (share / "f").write_text("precious")
    os.link(share / "f", share / "backup")
    mount = share.mount()
    (mount / "f").stat(), (mount / "backup").stat()
    (share / "next").write_text("new")
    (share / "next").rename(share / "f")
    (mount / "f").write_text("mine")
    assert snapshot(share) == {"f": b"mine", "backup": b"precious"}


def test_an_open_checks_its_name_after_a_stat_that_was_tried_twice(share):
    (share / "f").write_text("first")
    mount = share.mount("acregmin=0,acregmax=0")
    other = share.second_mount()
    (mount / "f").stat()
    (other / "next").write_text("second")
    (other / "next").rename(other / "f")
    assert (mount / "f").stat().st_size == len("second")
    run_as(None, rotate, other, "f", "third")
    assert (mount / "f").read_text() == "third"


def test_an_open_checks_its_name_after_another_link_was_not_found(share):
    (share / "f").write_text("precious")
    os.link(share / "f", share / "backup")
    mount = share.mount()
    (mount / "f").stat(), (mount / "backup").stat()
    (share / "backup").rename(share / "backup.old")
    (share / "next").write_text("new")
    (share / "next").rename(share / "f")
    assert error_of(open, mount / "backup") == errno.ENOENT
    (mount / "f").write_text("mine")
    assert snapshot(share) == {"f": b"mine", "backup.old": b"precious"}


@pytest.mark.parametrize("order", [("f", "backup"), ("backup", "f")])
def test_an_open_checks_its_name_after_a_stat_of_another_link(share, order):
    (share / "f").write_text("precious")
    os.link(share / "f", share / "backup")
    mount = share.mount("acregmin=0,acregmax=0")
    for name in order:
        (mount / name).stat()
    (share / "next").write_text("new")
    (share / "next").rename(share / "f")
    (mount / "backup").stat()
    (mount / "f").write_text("mine")
    assert snapshot(share) == {"f": b"mine", "backup": b"precious"}


@pytest.mark.parametrize("look", ["stat", "ls -l"])
def test_an_open_checks_its_name_whoever_else_has_looked_at_another_link(share, look):
    (share / "f").write_text("precious")
    (share / "old").mkdir()
    os.link(share / "f", share / "old/f")
    mount = share.mount("acregmin=1,acregmax=1")
    (mount / "old/f").stat(), (mount / "f").stat()
    (share / "next").write_text("new")
    (share / "next").rename(share / "f")
    time.sleep(1.1)
    (mount / "old/f").stat()
    run(*look.split(), mount / ("old/f" if look == "stat" else "old"))
    (mount / "f").write_text("mine")
    assert [(share / name).read_text() for name in ("f", "old/f")] == ["mine", "precious"]


@pytest.mark.backends("local")
@pytest.mark.every_mode
def test_a_call_succeeds_when_its_permission_check_finds_another_link_replaced(share):
    changes = [
        lambda path: path.write_text("mine"),
        lambda path: os.truncate(path, 1),
        os.utime,
    ]
    share.path.chmod(0o777)
    mount = share.mount("acregmin=0,acregmax=0")
    for number, change in enumerate(changes):
        kept, replaced = f"kept{number}", f"replaced{number}"
        (share / kept).write_text("old")
        (share / kept).chmod(0o666)
        os.link(share / kept, share / replaced)
        (mount / kept).stat(), (mount / replaced).stat()
        (share / "next").write_text("new")
        (share / "next").rename(share / replaced)
        run_as(ALICE, change, mount / kept)
        assert (share / replaced).read_text() == "new"


def test_a_symlink_with_several_names_can_be_linked_into_another_directory(share):
    for name in ("first", "second", "third"):
        (share / name).mkdir()
    (share / "first/s").symlink_to("target")
    mount = share.mount()
    run("ln", "-P", mount / "first/s", mount / "second/s")
    run("ln", "-P", mount / "second/s", mount / "third/s")
    assert (share / "third/s").lstat().st_nlink == 3


@pytest.mark.backends("local")
@pytest.mark.every_mode
def test_a_second_link_in_a_closed_directory_does_not_get_round_an_acl(share):
    (share / "guarded").mkdir()
    (share / "guarded/f").write_text("secret")
    (share / "closed").mkdir(mode=0o700)
    os.link(share / "guarded/f", share / "closed/f")
    if run("setfacl", "-m", f"u:{BOB.uid}:---", share / "guarded", check=False).returncode:
        pytest.skip("the source has no ACLs")
    mount = share.mount()
    assert run_as(BOB, error_of, (mount / "guarded/f").read_text) == errno.EACCES
    (mount / "guarded/f").stat(), (mount / "closed/f").stat()
    assert run_as(BOB, error_of, (mount / "guarded/f").read_text) == errno.EACCES


@pytest.mark.backends("nfs")
def test_a_link_that_is_looked_up_while_another_is_removed_lives_on(share, link):
    make_files(share / "old", 1)
    (share / "new").mkdir()
    os.link(share / "old/f0000000", share / "new/f")
    mount = share.mount()
    (mount / "new").stat()
    with link.hold_reply("removal") as held:
        remover = Background(os.unlink, mount / "old/f0000000")
        held.wait()
        run_as(None, os.open, mount / "new/f", os.O_PATH)
    remover.result()
    assert (mount / "new/f").stat().st_nlink == 1
    os.link(mount / "new/f", mount / "new/g")


def test_removing_a_rotated_name_leaves_the_old_file_alive(share):
    (share / "f").write_text("old")
    mount = share.mount()
    (mount / "f").stat()
    rotate(share, "f", "new")
    (mount / "f.old").stat()
    (mount / "f").unlink()
    assert (mount / "f.old").stat().st_nlink == 1


@pytest.mark.backends("nfs4")
def test_a_killed_process_loses_its_lock_on_a_shared_descriptor(share, link):
    (share / "f").touch()
    mount, other = share.mount(), share.second_mount()

    def work(descriptor):
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, b"data")
        os.close(descriptor)

    with open(mount / "f", "r+b", buffering=0) as file:
        with link.hold_call("write") as held:
            worker = Background(work, file.fileno())
            held.wait()
            wait_until(worker.is_waiting, "the close to wait")
            worker.kill()
        wait_until(lambda: can_lock(other / "f"), "the dead process's lock to go", timeout=5)


@pytest.mark.backends("nfs4")
def test_a_lock_that_is_granted_as_a_signal_arrives_is_not_reported_as_interrupted(share, link):
    (share / "f").touch()
    mount, other = share.mount(), share.second_mount()

    def wait_for_lock():
        signal.signal(signal.SIGUSR1, lambda *_: None)
        with open(mount / "f", "r+b", buffering=0) as file:
            return libc.lockf(file.fileno(), os.F_LOCK, 0), can_lock(other / "f")

    with link.hold_reply("LOCK") as held:
        waiter = Background(wait_for_lock)
        held.wait()
        os.kill(waiter.pid, signal.SIGUSR1)
        assert not waiter.done(within=0.3)
    assert waiter.result() == (0, False)


@pytest.mark.backends("local", "nfs4")
def test_unlocking_writes_out_mapped_pages(share):
    (share / "f").write_bytes(b"old")
    mount = share.mount()
    with open(mount / "f", "r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as mapped:
        fcntl.lockf(file, fcntl.LOCK_EX)
        mapped[:] = b"new"
        fcntl.lockf(file, fcntl.LOCK_UN)
        assert (share / "f").read_bytes() == b"new"


@pytest.mark.backends("local", "nfs4")
def test_a_flock_is_free_once_its_file_is_closed(share):
    (share / "f").touch()
    mount = share.mount()
    with open(mount / "f", "r+b") as second:
        for _ in range(50):
            with open(mount / "f", "r+b") as first:
                fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(second, fcntl.LOCK_UN)


@pytest.mark.backends("local", "nfs4")
@pytest.mark.parametrize("is_deleting", [False, True], ids=["alone", "beside rm -r"])
def test_a_flock_is_free_once_its_holder_has_exited(share, is_deleting):
    """An unlock waits for its user's early removals, and nobody waits for the one at an exit."""
    (share / "f").touch()
    make_files(share / "d", (600 if share.is_nfs else 10_000) * is_deleting)
    mount = share.mount()

    def hold():
        fcntl.flock(os.open(mount / "f", os.O_RDWR), fcntl.LOCK_EX)

    remover = Background(run, "rm", "-r", mount / "d")
    errors = []
    with open(mount / "f", "r+b") as file:
        while len(errors) < 20 or not remover.done():
            run_as(None, hold)
            errors.append(error_of(fcntl.flock, file, fcntl.LOCK_EX | fcntl.LOCK_NB))
            fcntl.flock(file, fcntl.LOCK_UN)
    remover.result()
    assert set(errors) == {None}


@pytest.mark.backends("nfs4")
def test_a_flock_waits_for_the_close_that_gave_it_up(share, link):
    (share / "f").touch()
    mount = share.mount()

    def relock():
        with open(mount / "f", "r+b") as second:
            with open(mount / "f", "r+b") as first:
                fcntl.flock(first, fcntl.LOCK_EX)
            return error_of(fcntl.flock, second, fcntl.LOCK_EX | fcntl.LOCK_NB)

    with link.hold_call("LOCKU") as held:
        locker = Background(relock)
        held.wait()
        locker.done(within=0.3)
    assert locker.result() is None


@pytest.mark.backends("nfs3")
def test_a_stand_in_name_for_a_process_in_exec_does_not_hang_the_daemon(share, link):
    """On some kernels /proc/PID/stat waits for an exec, which waits for us to close a file."""
    mount = share.mount()
    with open(mount / "f", "wb"):
        (mount / "f").unlink()
        prefix, host, daemon, _ = listing(share)[0].split("-")

    def pose_and_exec():
        libc.prctl(PR_SET_NAME, b"briskfs")
        os.write(os.open(mount / "g", os.O_WRONLY | os.O_CREAT), b"data")
        os.execv("/bin/true", ["true"])

    with link.hold_call("write") as held:
        poser = Background(pose_and_exec)
        held.wait()
        wait_until(poser.is_waiting, "the exec to wait")
        name = f"{prefix}-{host}-{int(daemon, 16) >> 22 << 22 | poser.pid:016x}-1"
        looker = Background(os.path.exists, mount / name)
        looker.done(within=0.5)
    if not looker.done(within=10):
        mount.kill()
        pytest.fail("the daemon hangs")
    assert looker.result() is False
    poser.kill()


@pytest.mark.backends("local")
@pytest.mark.every_mode
def test_another_users_open_file_lends_no_rights(share):
    (share / "f").write_text("data")
    (share / "f").chmod(0o666)
    if run("setfacl", "-m", f"u:{BOB.uid}:---", share / "f", check=False).returncode:
        pytest.skip("the source has no ACLs")
    mount = share.mount()
    with open(mount / "f", "r+b"):
        assert run_as(BOB, error_of, os.truncate, mount / "f", 0) == errno.EACCES
        assert run_as(BOB, error_of, os.utime, mount / "f") in (errno.EACCES, errno.EPERM)
    assert (share / "f").read_text() == "data"


def test_a_working_directory_follows_another_clients_rename(share):
    make_files(share / "d/e", 1)
    mount = share.mount()
    os.chdir(mount / "d/e")
    (share / "d").rename(share / "moved")
    (mount / "moved").stat()
    with open("new", "w"):
        assert listing(".") == listing(share / "moved/e") == ["f0000000", "new"]


@pytest.mark.backends("local")
def test_exchanged_directories_keep_their_contents(share):
    make_files(share / "a", 2, prefix="a")
    make_files(share / "sub/b", 2, prefix="b")
    mount = share.mount()
    snapshot(mount)
    os.chdir(mount / "a")
    first, second = os.fsencode(mount / "a"), os.fsencode(mount / "sub/b")
    flags = ctypes.c_uint(RENAME_EXCHANGE)
    checked(libc.renameat2(AT_FDCWD, first, AT_FDCWD, second, flags))
    os.unlink("a0000000")
    assert listing(share / "sub/b") == ["a0000001"] and snapshot(mount) == snapshot(share)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "nocto",
        *(pytest.param(o, marks=pytest.mark.slow) for o in ("actimeo=0", "lookupcache=none")),
    ],
)
def test_trees_are_linked_moved_and_removed_while_the_cache_evicts(share, options):
    make_tree(share / "keep", 2, 4, 10)
    make_tree(share / "ballast", 1, 8, 700)
    share.path.chmod(0o777)
    mount = share.mount(",".join(filter(None, ["cache_size=1M", options])))

    def churn(name):
        run("cp", "-al", mount / "keep", mount / name)
        os.rename(mount / name, mount / f"{name}.moved")
        run("diff", "-r", mount / "keep", mount / f"{name}.moved")
        run("rm", "-r", mount / f"{name}.moved")

    workers = [Background(churn, name) for name in "ab"]
    while not all(worker.done() for worker in workers):
        assert len(run("find", mount / "ballast", user=ALICE).stdout.split()) == 5609
    for worker in workers:
        worker.result()
    assert listing(share) == ["ballast", "keep"]
    assert snapshot(mount / "keep") == snapshot(share / "keep")


@pytest.mark.backends("nfs")
def test_a_working_directory_that_another_client_renamed_stays_usable(share):
    make_files(share / "d", 1)
    mount = share.mount()
    os.chdir(mount / "d")
    (share / "d").rename(share / "moved")
    with open("new", "w"):
        assert listing(".") == ["f0000000", "new"]


@pytest.mark.backends("nfs")
def test_a_killed_truncation_does_not_take_a_later_write(share, link):
    (share / "f").write_text("old")
    mount = share.mount()
    with link.hold_call("setattr") as held:
        truncater = Background(os.truncate, mount / "f", 0)
        held.wait()
        truncater.kill()
        writer = Background((mount / "f").write_text, "precious")
        writer.done(within=0.5)
    writer.result()
    wait_until(lambda: all(call.answered < math.inf for call in link.calls()), "every reply")
    assert (share / "f").read_text() == "precious"


def test_an_open_file_can_be_reopened_after_its_other_name_is_removed(share):
    (share / "a").write_text("data")
    os.link(share / "a", share / "b")
    mount = share.mount()
    (mount / "a").stat(), (mount / "b").stat()
    with open(mount / "a") as file:
        (mount / "b").unlink()
        with open(f"/proc/self/fd/{file.fileno()}") as again:
            assert again.read() == "data"
        os.link(mount / "a", mount / "c")
    wait_until(lambda: listing(share) == ["a", "c"], "the stand-in to go")


def test_an_unlinked_file_can_be_reopened_through_its_descriptor(mount):
    with open(mount / "f", "wb", buffering=0) as file:
        file.write(b"data")
        (mount / "f").unlink()
        with open(f"/proc/self/fd/{file.fileno()}", "rb") as again:
            assert again.read() == b"data"


@pytest.mark.every_mode
def test_another_users_sync_does_not_swallow_a_late_failure(share):
    names = make_files(share / "d", 40)
    share.make_undeletable(f"d/{names[-1]}")
    mount = share.mount()
    listing(mount / "d")
    errors = [error_of(os.unlink, mount / "d" / name) for name in names]
    run("sync", mount, user=BOB, check=False)
    was_reported_late = run("sync", mount / "d", check=False).returncode != 0
    assert not any(errors[:-1])
    # A contained daemon gives no early answers.
    assert (bool(errors[-1]), was_reported_late) == (share.mode.contained, not share.mode.contained)


def test_the_differences_that_the_manual_lists(share, mount):
    other = share.second_mount()
    assert run("flock", mount, "flock", "-n", mount, "true", check=False).returncode == 1
    run("flock", mount, "flock", "-n", other, "true")
    os.symlink("a" * 4095, mount / "link")
    assert os.readlink(other / "link") == "a" * 4095

"""`sync DIR` and `briskctl sync` cover unwritten data, and tell gone from failed (P5).

The write buffer empties itself after a second, so data on the server proves nothing by itself.
"""

import contextlib
import errno
import fcntl
import math
import multiprocessing
import os
import stat
import time

import pytest

from lab import Background, at_once, listing, make_files, make_tree, run, wait_until
from lab.control import BULK, status
from lab.files import bare_mapping, error_of
from lab.scripted_files import PROCEDURES, STALE

nfs_only = pytest.mark.backends("nfs")
scripted_only = pytest.mark.backends("nfs3")


@pytest.fixture(params=["sync DIR", "briskctl sync"])
def sync(lab, request):
    command = ["sync"] if request.param == "sync DIR" else [lab.briskctl, "sync"]
    return lambda path: run(*command, path, check=False)


def fill_up(share):
    assert error_of((share / "ballast").write_bytes, bytes(8 << 20)) == errno.ENOSPC


@contextlib.contextmanager
def unwritten(path, error_of_close=None):
    """Another process holds the file: in this one, every child would flush it as it started."""
    written, finish = multiprocessing.Event(), multiprocessing.Event()

    def write():
        try:
            fd = os.open(path, os.O_WRONLY | os.O_CREAT)
            os.write(fd, b"data")
        finally:
            written.set()
        finish.wait()
        return error_of(os.close, fd)

    writer = Background(write)
    written.wait()
    yield
    finish.set()
    assert writer.result() == error_of_close


@nfs_only
def test_a_sync_waits_for_the_data_of_an_open_file_beneath(share, link, sync):
    (share / "d/deep").mkdir(parents=True)
    mount = share.mount()
    for name, synced in [("f", "d/deep"), ("g", "d"), ("h", ".")]:
        with link.hold_call("write", count=None) as held, unwritten(mount / "d/deep" / name):
            syncer = Background(sync, mount / synced)
            held.wait()
            assert not syncer.done(within=0.15), synced
            held.release()
            assert syncer.result().returncode == 0
            assert (share / "d/deep" / name).read_text() == "data"


@nfs_only
def test_a_sync_covers_an_open_file_that_was_moved_beneath(share, link, sync):
    (share / "d").mkdir()
    mount = share.mount()
    with unwritten(mount / "f"):
        os.rename(mount / "f", mount / "d/f")
        assert sync(mount / "d").returncode == 0
        assert (share / "d/f").read_text() == "data"


@scripted_only
def test_what_a_sync_wrote_survives_a_crash_of_the_server(lab, backend, scripted, sync):
    mount = lab.mount(scripted.source, "vers=3")
    with unwritten(mount / "f"):
        result = sync(mount)
        scripted.lose_uncommitted()
        survived = bytes(scripted.find("f").data)
    assert (result.returncode, survived) == (0, b"data")


@nfs_only
@pytest.mark.export("small")
def test_a_sync_reports_a_failed_write_and_so_does_the_close(share, sync):
    make_files(share / "d", 1)
    (share / "elsewhere").mkdir()
    fill_up(share)
    mount = share.mount()
    with unwritten(mount / "d/f0000000", error_of_close=errno.ENOSPC):
        assert sync(mount / "elsewhere").returncode == 0
        result = sync(mount / "d")
        assert result.returncode != 0 and "No space left" in result.stdout + result.stderr


@nfs_only
@pytest.mark.export("small")
def test_a_sync_reports_a_failed_write_whose_program_was_killed_in_close(share, link, sync):
    make_files(share / "d", 1)
    fill_up(share)
    mount = share.mount()
    with link.hold_call("write") as held:
        writer = Background((mount / "d/f0000000").write_text, "data")
        held.wait()
        writer.kill()
    mount.wait_for_log("could not write d/f0000000")
    result = sync(mount / "d")
    assert result.returncode != 0 and "No space left" in result.stdout + result.stderr
    assert sync(mount / "d").returncode == 0


def assert_nothing_failed(lab, mount):
    assert not status(lab, mount)["deletes"]["late_failures"]
    run("sync", mount)


def wait_until_all_is_closed(lab, mount):
    wait_until(lambda: status(lab, mount)["files"]["open"] == 0, "the daemon to close its files")


@pytest.mark.backends("nfs4.2")
@pytest.mark.export("small")
def test_a_sync_reports_a_failed_write_to_a_file_that_was_mapped(lab, share):
    """The kernel writes a mapping's pages through any open file, so they may have been in it."""
    (share / "f").touch()
    fill_up(share)
    mount = share.mount()
    file = os.open(mount / "f", os.O_RDWR)
    with bare_mapping(file):
        os.close(file)
        assert error_of((mount / "f").write_text, "data") == errno.ENOSPC
    wait_until_all_is_closed(lab, mount)
    assert "No space left" in run("sync", mount, check=False).stderr
    run("sync", mount)


@pytest.mark.backends("nfs4.2")
@pytest.mark.export("small")
def test_an_error_that_a_local_source_repeats_is_reported_once(lab, share):
    (share / "f").touch()
    fill_up(share)
    mount = lab.mount(os.fspath(share.mount()))
    assert error_of((mount / "f").write_text, "data") == errno.ENOSPC
    wait_until_all_is_closed(lab, mount)
    assert_nothing_failed(lab, mount)
    assert mount.unmount() == 0


@pytest.mark.backends("nfs3", "nfs4.1")
@pytest.mark.slow
def test_an_unlock_that_times_out_is_no_lost_write(lab, share, link):
    mount = share.mount("soft,timeo=5,retrans=1")
    file = os.open(mount / "f", os.O_RDWR | os.O_CREAT)
    fcntl.flock(file, fcntl.LOCK_EX)
    os.write(file, b"data")
    os.fsync(file)
    with link.stalled():
        os.close(file)
        wait_until_all_is_closed(lab, mount)
    wait_until(lambda: status(lab, mount)["serving"], "the server to be back")
    assert_nothing_failed(lab, mount)


@nfs_only
@pytest.mark.parametrize("removed", ["a/b/c", "a"])
def test_an_early_removal_has_succeeded_if_its_directory_is_gone(lab, share, link, removed):
    names = make_files(share / "a/b/c", BULK)
    mount = share.mount()
    with link.hold_call("removal", name=names[-1]) as held:
        run("rm", *(mount / "a/b/c" / name for name in names))
        held.wait()
        run("rm", "-rf", share / removed)
    run("sync", mount)
    assert_nothing_failed(lab, mount)


@pytest.mark.parametrize("shape", [(2, 5, 10), (6, 2, 2)], ids=["wide", "deep"])
def test_two_mounts_remove_one_tree_at_once(lab, share, shape):
    mounts = [share.second_mount() for _ in range(2)]
    for mount, delay in zip(mounts, (1, 3)):
        if mount.link:
            mount.link.set_round_trip(ms=delay)
    for name in ("first", "second"):
        make_tree(share / name, *shape)
        at_once(lambda mount: run("rm", "-rf", mount / name), mounts)
        assert listing(share) == []
    for mount in mounts:
        assert_nothing_failed(lab, mount)


@nfs_only
@pytest.mark.parametrize("call, skip", [("listing", 2), ("removal", 3), ("removal", 40)])
def test_rm_rf_succeeds_when_another_client_overtakes_it(lab, share, link, call, skip):
    make_tree(share / "top", depth=3, branching=3, files=4)
    mount = share.mount()
    with link.hold_call(call, skip=skip, count=None) as held:
        remover = Background(run, "rm", "-rf", mount / "top")
        held.wait()
        run("rm", "-rf", share / "top")
    remover.result()
    assert_nothing_failed(lab, mount)


@nfs_only
@pytest.mark.parametrize("permissions", ["kernel", "server"])
@pytest.mark.parametrize("late_call, early_call", [("lookup", "access"), ("access", "lookup")])
def test_a_deleter_gets_back_up_through_a_tree_that_goes_meanwhile(
    share, link, permissions, late_call, early_call
):
    """`rm -r` opens ".." in a deep tree. That sends two calls, and the tree goes between them."""
    (share / "top/a/b/c").mkdir(parents=True)
    mount = share.mount(f"permissions={permissions}")
    below = os.open(mount / "top/a/b/c", os.O_RDONLY)
    os.close(os.open(mount / "top/a/b", os.O_RDONLY))
    link.reset()
    try:
        with link.hold_call(late_call, count=None) as held:
            opener = Background(lambda: os.fstat(os.open("..", os.O_RDONLY, dir_fd=below)))
            held.wait()
            wait_until(
                lambda: any(call.answered < math.inf for call in link.calls(early_call)),
                "the other call's reply",
            )
            run("rm", "-rf", share / "top")
        assert stat.S_ISDIR(opener.result().st_mode)
    finally:
        os.close(below)


@nfs_only
@pytest.mark.parametrize("permissions", ["kernel", "server"])
def test_a_path_does_not_list_a_removed_directory_in_place_of_its_successor(
    share, link, permissions
):
    """The held mkdir locks the root, so the kernel cannot be told that `top` has gone."""
    (share / "top/a/b").mkdir(parents=True)
    mount = share.mount(f"permissions={permissions}")
    removed = os.open(mount / "top/a/b", os.O_RDONLY)
    try:
        with link.hold_call("creation") as held:
            maker = Background(os.mkdir, mount / "other")
            held.wait()
            run("rm", "-rf", share / "top")
            assert error_of(lambda: os.stat("x", dir_fd=removed)) == errno.ENOENT
            (share / "top/a/b/new").mkdir(parents=True)
            time.sleep(1.1)  # a missing name is believed for a second
            lister = Background(os.listdir, mount / "top/a/b")
            lister.done(within=0.5)
        assert lister.result() == ["new"]
        maker.result()
    finally:
        os.close(removed)


@scripted_only
def test_an_early_removal_has_failed_if_the_export_is_gone(lab, backend, scripted):
    names = [f"f{number:02}" for number in range(BULK)]
    for name in names:
        scripted.add(f"a/b/{name}")
    mount = lab.mount(scripted.source, "vers=3")

    def vanish(call):
        if call.arguments.name == names[-1]:
            for procedure in PROCEDURES[1:]:
                scripted.script(procedure.name, lambda call: call.fail(STALE))
            return call.fail(STALE)

    scripted.script("REMOVE", vanish)
    run("rm", *(mount / "a/b" / name for name in names))
    mount.wait_for_log(f"{names[-1]}.*Stale")
    scripted.behave()
    assert run("sync", mount, check=False).returncode != 0
    assert listing(mount / "a/b") == names[-1:]


def assert_tar_finds_nothing_changed(mount, share):
    assert (mount / "d").stat().st_ctime_ns == (share / "d").stat().st_ctime_ns
    assert run("tar", "-cf", "-", "d", cwd=mount).stderr == ""


@nfs_only
def test_a_directory_that_was_seen_before_its_removals_were_done_has_its_last_time(share, link):
    names = make_files(share / "d", BULK)
    mount = share.mount()
    with link.hold_call("removal", name=names[-1]) as held:
        run("rm", *(mount / "d" / name for name in names))
        held.wait()
        (mount / "d").stat()
        time.sleep(0.02)  # into another tick of the server's clock
    run("sync", mount)
    assert_tar_finds_nothing_changed(mount, share)


@nfs_only
def test_so_has_one_that_was_seen_while_it_held_a_stand_in(lab, share):
    (share / "d").mkdir()
    mount = share.mount()
    with open(mount / "d/f", "w"):
        os.unlink(mount / "d/f")
        (mount / "d").stat()
        time.sleep(0.02)
    while status(lab, mount)["files"]["stand_ins"]:
        time.sleep(0.01)
    assert_tar_finds_nothing_changed(mount, share)

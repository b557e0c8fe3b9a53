"""What is left on the source when the daemon ends, in each of the ways that it can."""

import contextlib
import errno
import os
import signal
import time
from pathlib import Path

import pytest
from mounted import unmount_and_wait

from lab import ALICE, Background, make_files, namespaces, run, run_as, wait_until
from lab.control import status

BULK = 16  # removals that wait for the source, before any is answered early
SIGNAL_BURST = 1  # seconds in which further signals are part of the first
MS_PRIVATE = 1 << 18


def unlink_all(directory):
    for name in os.listdir(directory):
        os.unlink(directory / name)


def mount_with_backlog(share, options=""):
    """A mount whose last few deletes were answered early, and the rule that holds them back."""
    make_files(share / "d", BULK + 8)
    mount = share.mount(options)
    held = share.link.hold_call("removal", skip=BULK + 4, count=None)
    unlink_all(mount / "d")
    held.wait(4)
    wait_until(lambda: len(os.listdir(share / "d")) == 4, "the deletes that were not held")
    return mount, held


@pytest.mark.parametrize("how", ["unmount", "signal"])
@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_bulk_delete_is_done_when_the_daemon_has_exited(share, how, count):
    make_files(share / "d", count)
    mount = share.mount()
    if share.link:
        share.link.set_round_trip(ms=10)
    unlink_all(mount / "d")
    mount.end(how)
    assert mount.wait() == 0
    assert os.listdir(share / "d") == []


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("how", ["unmount", "signal"])
def test_the_daemon_outlives_its_mount_until_the_backlog_is_done(share, how):
    mount, held = mount_with_backlog(share)
    mount.end(how)
    if how == "unmount":  # as at shutdown, where a signal follows
        mount.process.send_signal(signal.SIGTERM)
    with pytest.raises(TimeoutError):
        mount.wait(timeout=0.3)
    held.release()
    assert mount.wait() == 0
    assert os.listdir(share / "d") == []


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("cause", ["second signal", "shutdown_timeout"])
def test_giving_up_logs_what_is_left(share, cause):
    mount, _ = mount_with_backlog(share, "shutdown_timeout=1" if "timeout" in cause else "")
    mount.end("signal")
    time.sleep(SIGNAL_BURST)
    assert (mount.kill(signal.SIGTERM) if cause == "second signal" else mount.wait()) == 1
    left = os.listdir(share / "d")
    assert len(left) == 4 and cause in mount.log()
    assert all(f"d/{name}" in mount.log() for name in left)


@pytest.mark.backends("nfs3")
@pytest.mark.parametrize("echo", [signal.SIGHUP, signal.SIGINT], ids=lambda number: number.name)
def test_two_signals_at_once_give_nothing_up(share, echo):
    """systemd stops whatever was started in a login session with SIGTERM and SIGHUP."""
    mount, held = mount_with_backlog(share)
    for number in (signal.SIGSTOP, signal.SIGTERM, echo, signal.SIGCONT):
        mount.process.send_signal(number)
    mount.wait_for_log("finishing")
    with pytest.raises(TimeoutError):
        mount.wait(timeout=0.3)
    held.release()
    assert mount.wait() == 0 and os.listdir(share / "d") == []


@pytest.mark.backends("nfs3")
def test_a_hangup_never_gives_anything_up(share):
    mount, held = mount_with_backlog(share)
    mount.end("signal")
    time.sleep(SIGNAL_BURST)
    mount.process.send_signal(signal.SIGHUP)
    with pytest.raises(TimeoutError):
        mount.wait(timeout=0.3)
    held.release()
    assert mount.wait() == 0 and os.listdir(share / "d") == []


@pytest.mark.backends("nfs")
def test_a_failure_in_the_backlog_makes_the_exit_status(share):
    mount, held = mount_with_backlog(share)
    refused = os.listdir(share / "d")[0]
    share.make_undeletable(f"d/{refused}")
    mount.end("signal")
    mount.wait_for_log("finishing")
    held.release()
    assert mount.wait() == 1
    assert f"d/{refused}" in mount.log() and os.listdir(share / "d") == [refused]


def test_a_signal_saves_open_files_and_leaves_no_stand_in(share, mount):
    written = os.open(mount / "written", os.O_CREAT | os.O_WRONLY)
    unlinked = os.open(mount / "unlinked", os.O_CREAT | os.O_WRONLY)
    os.unlink(mount / "unlinked")
    os.write(written, b"never closed")
    assert mount.kill(signal.SIGTERM) == 0
    assert not mount.is_mounted()
    assert os.listdir(share) == ["written"] and (share / "written").read_text() == "never closed"
    with pytest.raises(OSError) as raised:
        os.write(written, b"too late")
    assert raised.value.errno == errno.ENOTCONN
    for descriptor in (written, unlinked):
        with contextlib.suppress(OSError):
            os.close(descriptor)


@pytest.mark.backends("nfs3")
def test_a_flush_that_outlasts_the_shutdown_timeout_is_not_given_up(share, link):
    data = os.urandom(1 << 20)
    mount = share.mount("shutdown_timeout=2,wsize=32768")
    written = os.open(mount / "written", os.O_CREAT | os.O_WRONLY)
    link.set_bandwidth(mbit=2)
    with link.stalled():
        assert os.write(written, data) == len(data)
        mount.end("signal")
    assert mount.wait() == 0 and (share / "written").read_bytes() == data
    with contextlib.suppress(OSError):
        os.close(written)


@pytest.mark.backends("local")
@pytest.mark.parametrize("user", [None, ALICE], ids=["root", "user"])
def test_a_signal_unmounts_after_a_directory_above_was_renamed(lab, share, user):
    parent = lab.directory()
    (parent / "old/m").mkdir(parents=True)
    os.chown(parent / "old/m", ALICE.uid, ALICE.gid)
    mount = share.mount(at=parent / "old/m", user=user)
    os.rename(parent / "old", parent / "new")
    assert mount.kill(signal.SIGTERM) == 0
    assert namespaces.fuse_mounts() == []


@pytest.mark.backends("local")
@pytest.mark.parametrize("how", ["unmount", "signal"])
def test_a_status_of_a_hung_source_does_not_keep_the_daemon(lab, share, how):
    source = share.mount()
    mount = lab.mount(source.path)
    source.process.send_signal(signal.SIGSTOP)
    try:
        assert status(lab, mount)["state"] == "server-down"
        mount.end(how)
        assert mount.wait() == 0
    finally:
        source.process.send_signal(signal.SIGCONT)


@pytest.mark.backends("nfs")
def test_a_request_in_flight_gets_its_true_answer(share, mount):
    with share.link.hold_reply("creation") as held:
        maker = Background(os.mkdir, mount / "d")
        held.wait()
        mount.end("signal")
    maker.result()
    assert mount.wait() == 0


@pytest.mark.backends("local")
def test_a_signal_leaves_a_newer_mount_on_the_same_point_alone(share, mount):
    (share / "file").touch()
    keeps_it_alive = os.open(mount, os.O_PATH)
    namespaces.unmount(mount.path, namespaces.MNT_DETACH)
    newer = share.mount(at=mount.path)
    assert mount.kill(signal.SIGTERM) == 0
    os.close(keeps_it_alive)
    assert os.listdir(newer) == ["file"]


def bind(source, target):
    namespaces.mount(source, target, flags=namespaces.MS_BIND)


def mounted_on(path):
    return [kind for point, kind in namespaces.mounts() if point == path]


@pytest.mark.backends("local", "nfs3")
@pytest.mark.parametrize("shared", [False, True], ids=["private", "shared"])
def test_a_signal_takes_every_bind_mount(lab, share, shared):
    parent = lab.directory()
    namespaces.mount_tmpfs(parent)
    namespaces.mount("none", parent, flags=namespaces.MS_SHARED if shared else MS_PRIVATE)
    for name in (parent / "m", parent / "whole", parent / "part", share / "a", share / "b"):
        name.mkdir()
    for name in (parent / "file", share / "file"):
        name.touch()
    mount = share.mount("actimeo=0", at=parent / "m")
    bind(mount / "a", mount / "b")
    bind(mount, parent / "whole")
    bind(mount / "a", parent / "part")
    bind(mount / "file", parent / "file")
    bind(mount, mount)
    bind(mount, mount)
    assert mount.kill(signal.SIGTERM) == 0
    assert namespaces.fuse_mounts() == [] and mounted_on(parent) == ["tmpfs"]
    assert "unmount" not in mount.log()


@pytest.mark.backends("local")
def test_a_signal_takes_the_binds_of_a_users_mount(lab, share):
    mount, elsewhere = share.mount(user=ALICE), lab.directory()
    bind(mount, elsewhere)
    bind(mount, mount)
    assert mount.kill(signal.SIGTERM) == 0
    assert namespaces.fuse_mounts() == []


@pytest.mark.backends("local")
def test_a_bind_that_a_user_cannot_unmount_does_not_keep_the_others(lab, share):
    mount, private, last = share.mount(user=ALICE), lab.directory(), lab.directory()
    (private / "m").mkdir()
    private.chmod(0o700)
    bind(mount, private / "m")
    bind(mount, last)
    assert mount.kill(signal.SIGTERM) == 0
    assert namespaces.fuse_mounts() == [private / "m"] and "as root" in mount.log()
    namespaces.unmount(private / "m")


def test_a_signal_takes_the_binds_of_a_mount_in_place(lab):
    source = lab.directory()
    namespaces.mount_tmpfs(source)
    (source / "file").touch()
    mount = lab.mount(source, at=source)
    bind(mount, mount)
    assert mount.kill(signal.SIGTERM) == 0
    assert mounted_on(source) == ["tmpfs"] and os.listdir(source) == ["file"]


@pytest.mark.backends("local")
@pytest.mark.parametrize("cover", ["on top", "above", "between"])
def test_a_signal_leaves_what_covers_a_bind_mount(lab, mount, cover):
    namespaces.mount("none", mount, flags=MS_PRIVATE)
    parent = lab.directory()
    covered = parent / "m"
    covered.mkdir()
    bind(mount, covered)
    if cover == "above":
        namespaces.mount_tmpfs(parent)
        covered.mkdir()
    namespaces.mount_tmpfs(covered)
    (covered / "theirs").touch()
    if cover == "between":
        bind(mount, covered)
    assert mount.kill(signal.SIGTERM) == 0
    assert os.listdir(covered) == ["theirs"] and namespaces.fuse_mounts() == [covered]
    assert f"a dead mount stays on {covered}" in mount.log()
    namespaces.unmount(parent if cover == "above" else covered, namespaces.MNT_DETACH)
    namespaces.unmount(covered)


@contextlib.contextmanager
def unwritten_data(share, mount):
    file = os.open(mount / "open", os.O_CREAT | os.O_WRONLY)
    os.write(file, b"never closed")
    yield
    assert (share / "open").read_bytes() == b"never closed"
    with contextlib.suppress(OSError):
        os.close(file)


@contextlib.contextmanager
def bound_through_an_overlay_of_itself(lab, share):
    (share / "image/data").mkdir(parents=True)
    mount, top, scratch = share.mount("actimeo=0"), lab.directory(), lab.directory()
    namespaces.mount_tmpfs(scratch)
    (scratch / "u").mkdir(), (scratch / "w").mkdir()
    layers = f"lowerdir={mount / 'image'},upperdir={scratch / 'u'},workdir={scratch / 'w'}"
    run("mount", "-t", "overlay", "overlay", top, "-o", layers)
    bind(mount, top / "data")
    yield mount
    namespaces.unmount(top, namespaces.MNT_DETACH)


@pytest.mark.backends("nfs3")
def test_a_signal_takes_a_bind_whose_path_leads_back_through_the_mount(lab, share):
    with bound_through_an_overlay_of_itself(lab, share) as mount:
        with unwritten_data(share, mount):
            assert mount.kill(signal.SIGTERM) == 0
        assert namespaces.fuse_mounts() == []


@pytest.mark.backends("nfs3")
def test_the_daemon_can_be_killed_while_its_unmount_waits_for_it(lab, share, link):
    with bound_through_an_overlay_of_itself(lab, share) as mount, link.hold_call("any") as held:
        mount.process.send_signal(signal.SIGTERM)
        held.wait()
        assert mount.kill(signal.SIGKILL) == -signal.SIGKILL


@pytest.mark.backends("nfs3")
def test_a_bind_inside_a_mount_that_hangs_does_not_hold_up_the_end(lab, backend, share):
    other = lab.share(backend)
    (other / "data").mkdir()
    mount, down = share.mount(), other.mount("actimeo=0")
    bind(mount, down / "data")
    with other.link.stalled(), unwritten_data(share, mount):
        assert mount.kill(signal.SIGTERM) == 0
    assert "gave up waiting for the unmount" in mount.log()
    namespaces.unmount(down / "data", namespaces.MNT_DETACH)


@pytest.mark.backends("local")
def test_a_signal_takes_a_bind_that_outlived_the_mount(lab, share, mount):
    elsewhere = lab.directory()
    bind(mount, elsewhere)
    namespaces.unmount(mount.path)
    newer = share.mount(at=mount.path)
    assert mount.kill(signal.SIGTERM) == 0
    assert namespaces.fuse_mounts() == [newer.path] and os.listdir(newer) == []


@pytest.mark.backends("local")
def test_a_signal_leaves_a_mount_that_came_after_its_numbers_were_freed(share, mount):
    mount.process.send_signal(signal.SIGSTOP)
    try:
        mount.process.send_signal(signal.SIGTERM)
        namespaces.unmount(mount.path)
        newer = share.mount(at=mount.path)
    finally:
        mount.process.send_signal(signal.SIGCONT)
    assert mount.wait() == 0 and newer.is_mounted()


@pytest.mark.parametrize("user", [None, ALICE], ids=["root", "user"])
def test_mounting_again_after_a_kill(lab, share, user):
    def write(mount):
        (mount / "closed").write_text("closed")
        synced = os.open(mount / "synced", os.O_CREAT | os.O_WRONLY)
        os.write(synced, b"synced")
        os.fsync(synced)
        os.kill(mount.pid, signal.SIGKILL)

    os.chmod(share, 0o777)
    dead = share.mount(user=user)
    run_as(user, write, dead)
    assert dead.wait() == -signal.SIGKILL
    assert [(share / name).read_text() for name in ("closed", "synced")] == ["closed", "synced"]
    with pytest.raises(OSError, match="not connected"):
        run_as(user, os.listdir, dead)

    run(lab.briskfs, share.source, f"{dead}/", "-o", share.options, user=user)
    assert namespaces.fuse_mounts() == [dead.path]
    assert sorted(run_as(user, os.listdir, dead)) == ["closed", "synced"]
    namespaces.unmount(dead.path)


@pytest.mark.backends("local", "nfs3")
def test_a_dead_mount_stays_while_it_cannot_be_replaced(lab, share, mount):
    """Programs would write to the bare directory, and the next mount would hide their files."""
    mount.kill()
    result = run(lab.briskfs, f"{share.source}-missing", mount, "-o", share.options, check=False)
    assert result.returncode == 1 and "-missing" in result.stderr
    with pytest.raises(OSError, match="not connected"):
        (mount / "lost").write_text("data")


@pytest.mark.backends("nfs3")
def test_a_dead_mount_stays_until_the_server_is_back(lab, share, mount):
    mount.kill()
    share.link.refuse()
    run(lab.briskfs, share.source, mount, "-o", f"bg,{share.options}")
    with pytest.raises(OSError, match="not connected"):
        (mount / "lost").write_text("data")
    share.link.accept()
    (share / "file").touch()
    wait_until(lambda: os.path.exists(mount / "file"), "the new mount")
    assert namespaces.fuse_mounts() == [mount.path]
    unmount_and_wait(mount.path)


def hold_unlinked(mount, name):
    """A process that keeps the file open with no name."""

    def hold():
        os.open(mount / name, os.O_RDONLY)
        os.unlink(mount / name)
        signal.pause()

    holder = Background(hold)
    wait_until(holder.is_waiting)
    return holder


@pytest.mark.backends("nfs")
def test_only_a_dead_daemons_stand_ins_are_cleared(share, mount):
    (share / "d").mkdir()
    (share / "d/file").touch()
    holder = hold_unlinked(mount, "d/file")
    wait_until(lambda: not (share / "d/file").exists(), "the stand-in")
    (stand_in,) = os.listdir(share / "d")

    other = share.second_mount()
    assert os.listdir(other / "d") == [stand_in]
    with pytest.raises(OSError, match="not empty"):
        os.rmdir(other / "d")

    mount.kill()
    holder.kill()
    os.rmdir(share.second_mount() / "d")
    assert os.listdir(share) == []


@pytest.mark.backends("nfs3")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_daemon_can_end_while_an_invalidation_waits_for_a_caller(lab, share, number):
    def an_invalidation_waits():
        threads = Path(f"/proc/{mount.pid}/task").iterdir()
        return any("\nState:\tD" in (thread / "status").read_text() for thread in threads)

    (share / "file").touch()
    mount = share.mount("shutdown_timeout=1")
    os.stat(mount / "file")
    held = share.link.hold_reply("creation")
    holds_the_directory = Background(os.mkdir, mount / "d")
    held.wait()
    refresh = Background(lambda: run(lab.briskctl, "refresh", mount, check=False))
    wait_until(an_invalidation_waits)
    assert mount.kill(number) != 0
    refresh.result()
    with pytest.raises(OSError):
        holds_the_directory.result()

"""mount -o remount, under the real mount(8)."""

import errno
import os
import signal
import subprocess

import pytest
from mounted import mount_table_entry, unmount_and_wait

from lab import ALICE, listing, make_files, run, wait_until
from lab.control import fail_late, leave_backlog, status
from lab.files import error_of

pytestmark = [pytest.mark.usefixtures("helper"), pytest.mark.backends("local", "nfs3")]


def remount(mount, options, **settings):
    return run("mount", "-o", f"remount,{options}", mount, **settings)


def flags_of(mount):
    return mount_table_entry(mount)["options"]


def options_of(lab, mount):
    return set(status(lab, mount)["options"].split(","))


@pytest.mark.backends("local", "nfs")
def test_it_goes_from_read_only_to_writable_and_back(lab, share):
    mount = share.mount("ro,max_inflight=7")
    before = options_of(lab, mount)
    remount(mount, "rw")
    (mount / "f").write_text("data")
    remount(mount, "ro")
    assert error_of(os.unlink, mount / "f") == errno.EROFS and (mount / "f").read_text() == "data"
    assert {"ro", "nosuid", "nodev"} <= flags_of(mount) and options_of(lab, mount) == before


def test_flags_change_and_the_others_stay(share):
    mount = share.mount("permissions=kernel")
    steps = [
        ("noexec,noatime", {"noexec", "noatime", "nosuid", "nodev"}),
        ("suid", {"noexec", "noatime", "nodev"}),
        ("sync,dev", {"noexec", "noatime", "sync"}),
        ("exec,async,nosuid", {"noatime", "nosuid"}),
    ]
    for options, expected in steps:
        remount(mount, options)
        assert flags_of(mount) & {"noexec", "noatime", "nosuid", "nodev", "sync"} == expected


def test_an_fstab_line_comes_along(lab, share, fstab):
    at = lab.directory()
    line = "_netdev,nofail,x-systemd.automount,bg,rsize=70000,actimeo=9,soft,permissions=auto,"
    fstab(share.source, at, line + share.options)
    run("mount", at)
    try:
        remount(at, "ro,delete=sync")
        assert "ro" in flags_of(at) and {"delete=sync", "acregmax=9"} <= options_of(lab, at)
        remount(at, "noexec")
        assert "rw" in flags_of(at) and "delete=sync" in options_of(lab, at)
    finally:
        unmount_and_wait(at)


def test_the_delete_mode_changes(lab, share, mount):
    def early_deletes():
        before = status(lab, mount)["deletes"]["early"]
        run("rm", "--", *make_files(mount / "d", 40), cwd=mount / "d")
        run("rmdir", mount / "d")
        return status(lab, mount)["deletes"]["early"] - before

    for options, are_early in [("delete=sync", False), ("delete=pipelined", True)]:
        remount(mount, options)
        assert (early_deletes() > 0) == are_early


def test_limits_change(lab, share, mount):
    make_files(share / "d", 3000)
    assert len(listing(mount / "d")) == 3000
    full = status(lab, mount)["cache"]["bytes"]
    remount(mount, "cache_size=64K,max_inflight=3,shutdown_timeout=5,prefetch=off")
    assert {"cache_size=64K", "shutdown_timeout=5", "prefetch=off"} <= options_of(lab, mount)
    assert status(lab, mount)["deletes"]["window"] == 3
    wait_until(lambda: status(lab, mount)["cache"]["bytes"] < full / 2, "the cache to shrink")


@pytest.mark.backends("nfs3")
def test_reading_ahead_stops_and_starts(share, mount, link):
    def reads_at_open(name):
        (share / name).write_text("data")
        link.reset()
        open(mount / name).close()
        os.statvfs(mount)  # a round trip, for whatever was about to be sent
        return link.counts()["read"]

    remount(mount, "prefetch=off")
    assert reads_at_open("a") == 0
    remount(mount, "prefetch=on")
    assert reads_at_open("b") == 1


@pytest.mark.backends("nfs3")
def test_a_new_shutdown_timeout_holds(share):
    mount = share.mount("shutdown_timeout=3600")
    remount(mount, "shutdown_timeout=1")
    with leave_backlog(share, mount):
        assert mount.kill(signal.SIGTERM) == 1
    assert "nothing finished within shutdown_timeout" in mount.log()


@pytest.mark.backends("nfs3")
def test_sync_holds_for_a_file_that_is_open_already(share, mount):
    with open(mount / "f", "wb", buffering=0) as file:
        remount(mount, "sync")
        file.write(b"data")
        assert (share / "f").read_text() == "data"


@pytest.mark.backends("nfs3")
def test_what_cannot_change_is_refused_by_name_and_nothing_changes(lab, share):
    mount = share.mount("permissions=server")
    before = options_of(lab, mount), flags_of(mount)
    bad = ["vers=4.1", "soft", "retrans=0", "actimeo=1", "permissions=kernel", "dirsync", "bogus"]
    for options in (bad, ["dev"], ["max_inflight=0"]):
        result = remount(mount, ",".join(["ro,delete=sync", *options]), check=False)
        assert result.returncode == 1 and result.stderr.count("\n") == 1
        assert all(f"'{option}'" in result.stderr for option in options), result.stderr
    run("mount", "--fake", "-o", "remount,ro,delete=sync", mount)
    assert (options_of(lab, mount), flags_of(mount)) == before
    remount(mount, status(lab, mount)["options"])


def test_a_file_open_for_writing_keeps_it_writable(lab, share, mount):
    with open(mount / "f", "w") as file:
        result = remount(mount, "ro,delete=sync", check=False)
        file.write("kept")
    assert result.returncode == 32 and "open for writing" in result.stderr
    assert (share / "f").read_text() == "kept" and "delete=pipelined" in options_of(lab, mount)
    (mount / "f").unlink()


@pytest.mark.backends("nfs3")
def test_going_read_only_first_finishes_what_is_pending(share, mount):
    held = leave_backlog(share, mount)
    with subprocess.Popen(["mount", "-o", "remount,ro", mount]) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        assert "rw" in flags_of(mount)
        held.release()
    assert (process.returncode, listing(share / "d")) == (0, []) and "ro" in flags_of(mount)


@pytest.mark.backends("local")
def test_a_failure_stays_for_its_user_to_find(lab, share, mount):
    fail_late(lab, share, mount, "stuck", ALICE)
    remount(mount, "ro")
    assert run("sync", mount / "d", user=ALICE, check=False).returncode == 1


@pytest.mark.backends("local")
def test_it_needs_root_and_a_daemon(lab, share, helper):
    mount = share.mount(user=ALICE)
    result = run(helper, share, mount, "-o", "remount,delete=eager", user=ALICE, check=False)
    assert result.returncode == 32 and "only root" in result.stderr
    assert "delete=pipelined" in options_of(lab, mount)
    remount(mount, "ro")
    assert {"ro", "nosuid", "nodev"} <= flags_of(mount)
    mount.kill()
    assert "dead" in remount(mount, "rw", check=False).stderr
    link = lab.directory() / "link"
    link.symlink_to(share.second_mount())
    for path in (share, link):
        assert (
            "not a briskfs mount" in run(helper, share, path, "-o", "remount", check=False).stderr
        )


@pytest.mark.backends("local")
def test_it_stays_with_its_mount_when_the_path_comes_to_lead_elsewhere(lab, share, helper):
    top, other = lab.directory(), lab.directory()
    for parent in (top / "a", other):
        (parent / "m").mkdir(parents=True)
    run("chown", "-R", ALICE.uid, top)
    run("mount", "-t", "tmpfs", "-o", "ro", "none", other / "m")
    mount = share.mount(at=top / "a/m", user=ALICE)

    def has_connected():
        return run("ss", "-xHp").stdout.count(f"pid={process.pid},")

    os.kill(mount.pid, signal.SIGSTOP)
    with subprocess.Popen([helper, share, mount, "-o", "remount,rw,noexec"]) as process:
        try:
            wait_until(has_connected, "the helper to ask the daemon")
            (top / "a").rename(top / "b")
            (top / "a").symlink_to(other)
        finally:
            os.kill(mount.pid, signal.SIGCONT)
    (top / "a").unlink()
    (top / "b").rename(top / "a")
    assert process.returncode == 0
    assert "ro" in flags_of(other / "m") and "noexec" in flags_of(mount)

"""umount.fuse.briskfs, run as umount(8) runs it. tests/systemd has it at shutdown."""

import fcntl
import os
import subprocess

import pytest

from lab import ALICE, listing, namespaces, run
from lab.control import fail_late, leave_backlog, status
from lab.locks import is_free


@pytest.fixture
def helper(lab):
    return lab.build / "mount-helpers/umount.fuse.briskfs"


@pytest.mark.backends("nfs")
def test_it_finishes_the_backlog_before_it_unmounts(helper, share, mount):
    held = leave_backlog(share, mount)
    with subprocess.Popen([helper, mount]) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        still_mounted = mount.is_mounted()
        held.release()
    assert still_mounted and process.returncode == 0
    assert not mount.is_mounted() and listing(share / "d") == []
    assert mount.wait() == 0


@pytest.mark.slow
@pytest.mark.backends("nfs3")
@pytest.mark.parametrize("flag", ["-n", "-l", "-f"])
def test_a_dead_server_does_not_keep_it_for_ever(helper, share, mount, flag):
    with leave_backlog(share, mount), share.link.stalled():
        result = run(helper, mount, flag)
        assert not mount.is_mounted() and listing(share / "d") == ["last"]
    assert ("1 deletes pending" in result.stderr) == (flag != "-f")
    assert mount.wait() == 0 and listing(share / "d") == []


@pytest.mark.backends("local")
def test_it_names_failed_deletes(lab, helper, share, mount):
    fail_late(lab, share, mount, "stuck")
    assert f"could not remove {mount}/d/stuck" in run(helper, f"{mount}/").stderr
    assert not mount.is_mounted()


@pytest.mark.backends("local")
def test_a_busy_mount_stays_unless_its_daemon_is_dead(lab, helper, mount):
    in_use = os.open(mount, os.O_RDONLY)
    try:
        result = run(helper, mount, check=False)
        assert result.returncode == 32 and "busy" in result.stderr
        assert status(lab, mount)["healthy"]
        mount.kill()
        run(helper, mount)
        assert not mount.is_mounted()
    finally:
        os.close(in_use)


@pytest.mark.backends("local")
def test_a_live_daemon_that_it_cannot_reach_is_not_taken_for_dead(helper, mount):
    result = run("unshare", "--net", helper, mount, cwd=mount, check=False)
    assert result.returncode == 32 and mount.is_mounted()


@pytest.mark.slow
@pytest.mark.backends("nfs3")
def test_its_own_probe_does_not_keep_the_mount_busy(helper, mount, link):
    """With no daemon in sight it calls statfs, which waits here until it is killed."""
    with link.stalled():
        run("unshare", "--net", helper, mount)
    assert not mount.is_mounted()


@pytest.mark.backends("local")
def test_a_bind_mount_goes_without_its_daemon(lab, helper, mount):
    bound = lab.directory()
    namespaces.mount(mount, bound, flags=namespaces.MS_BIND)
    run(helper, bound)
    assert namespaces.fuse_mounts() == [mount.path] and status(lab, mount)["healthy"]


@pytest.mark.backends("local")
def test_an_ordinary_user_unmounts_their_own(helper, share):
    own, roots = share.mount(user=ALICE), share.second_mount()
    assert run(helper, roots, user=ALICE, check=False).returncode == 32
    run(helper, own, user=ALICE)
    assert roots.is_mounted() and not own.is_mounted()


@pytest.mark.backends("local")
def test_it_enters_the_namespace_that_it_is_given(helper, mount):
    isolated = ["unshare", "--mount", "--propagation=private"]
    run(*isolated, helper, mount, "-N", f"/proc/{os.getpid()}/ns/mnt")
    assert not mount.is_mounted()


@pytest.mark.backends("local")
def test_it_unmounts_nothing_but_a_briskfs_mount_point(lab, helper, mount):
    other = lab.directory()
    namespaces.mount_tmpfs(other)
    for path in (other, mount / "inside"):
        result = run(helper, path, check=False)
        assert result.returncode == 32 and "not a briskfs mount point" in result.stderr
    assert run(helper, check=False).returncode == 1
    assert mount.is_mounted() and os.path.ismount(other)


def test_a_busy_mount_moves_to_a_new_daemon_and_old_files_finish_on_the_old(lab, helper, share):
    old = share.mount()
    with open(old / "held", "w+b", buffering=0) as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        held.write(b"before")
        run(helper, old, "-l")
        new = share.mount(at=old.path)
        (new / "fresh").write_text("new")
        assert status(lab, new)["daemon"]["pid"] == new.pid
        assert not is_free(new / "held")
        held.write(b", after")
    assert old.wait() == 0 and is_free(new / "held")
    assert (new / "held").read_text() == "before, after" and (share / "fresh").read_text() == "new"

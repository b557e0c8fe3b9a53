"""mount.briskfs under the real mount(8), from the command line and from fstab."""

import os
import signal
import subprocess

import pytest
from mounted import assert_refused, daemons, directory_of, mount_table_entry, unmount_and_wait

from lab import ALICE, namespaces, run, run_as, wait_until

pytestmark = pytest.mark.usefixtures("helper")


@pytest.mark.parametrize("kind", ["briskfs", "fuse.briskfs"])
def test_mount_by_type(lab, share, kind):
    (share / "file").touch()
    at = lab.directory()
    run("mount", "-t", kind, "-o", f"ro,{share.options}", share.source, at)
    assert os.listdir(at) == ["file"]
    entry = mount_table_entry(at)
    assert entry["source"] == share.source and {"ro", "nosuid", "nodev"} <= entry["options"]
    run("umount", at)
    wait_until(lambda: not daemons(), "the daemon to exit")


@pytest.mark.backends("local", "nfs3")
def test_mount_all_twice(lab, share, fstab):
    (share / "my share").mkdir()
    (share / "my share/file").touch()
    at = lab.directory() / "my point"
    at.mkdir()
    fstab(f"{share.source}/my share/", f"{at}/", f"defaults,_netdev,nofail,x-y.z=1,{share.options}")
    for _ in range(2):
        assert run("mount", "-a").stderr == ""
        assert namespaces.fuse_mounts() == [at]
    assert "already mounted" in run("mount", at).stderr
    assert os.listdir(at) == ["file"] and len(daemons()) == 1
    unmount_and_wait(at)


@pytest.mark.parametrize("source", ["sub", "sub/"])
def test_a_source_that_its_own_mount_hides_counts_as_mounted(lab, fstab, helper, source):
    at = lab.directory()
    (at / "sub").mkdir()
    fstab(f"{at}/{source}", at, "defaults")
    run("mount", at)
    again, other = run("mount", at, check=False), run(helper, at / "other", at, check=False)
    assert namespaces.fuse_mounts() == [at]
    unmount_and_wait(at)
    assert again.returncode == 0 and "keeps its options" in again.stderr
    assert other.returncode == 32 and "unmount it first" in other.stderr


@pytest.mark.backends("local", "nfs3")
def test_a_network_line_without_netdev_gets_a_warning(lab, share, fstab):
    at = lab.directory()
    fstab(share.source, f"{at}/", f"defaults,{share.options}")
    assert ("_netdev" in run("mount", at).stderr) == share.is_nfs
    unmount_and_wait(at)


@pytest.mark.backends("nfs3")
def test_published_options_with_an_explicit_dev(lab, share):
    options = "hard,noacl,nfsvers=3,nolock,async,rw,dev,nodiratime,noexec,norelatime,nosuid"
    at = lab.directory()
    run("mount", "-t", "briskfs", "-o", options, share.source, at)
    shown = mount_table_entry(at)["options"]
    assert "nodev" not in shown and {"rw", "nodiratime", "noexec", "nosuid"} <= shown
    run("flock", at / "lock", "true")
    unmount_and_wait(at)


@pytest.mark.parametrize(
    "line, arguments, expected",
    [
        ("defaults", [], {"nosuid", "nodev"}),
        ("suid", [], {"nodev"}),
        ("suid,dev", ["-o", "nosuid"], {"nosuid"}),
        ("dev,nodev", ["-nosuid"], {"nodev"}),
        ("defaults", ["--options=ro,dev"], {"nosuid"}),
    ],
)
def test_suid_and_dev_hold_only_where_they_are_named(lab, fstab, line, arguments, expected):
    at = lab.directory()
    fstab(lab.directory(), at, line)
    run("mount", *arguments, at)
    assert mount_table_entry(at)["options"] & {"nosuid", "nodev"} == expected
    unmount_and_wait(at)


@pytest.mark.backends("local", "nfs3")
def test_a_user_line(lab, share, fstab):
    (share / "file").touch()
    at = directory_of(lab, ALICE)
    fstab(share.source, at, f"user,noauto,_netdev,{share.options}")
    run("mount", at, user=ALICE)
    assert run_as(ALICE, os.listdir, at) == ["file"]
    assert {f"user_id={ALICE.uid}", "noexec"} <= mount_table_entry(at)["options"]
    run("umount", at, user=ALICE)
    wait_until(lambda: not daemons(), "the daemon to exit")


@pytest.mark.backends("local")
@pytest.mark.parametrize("dead", [False, True], ids=["live", "dead"])
def test_another_users_mount_does_not_count_as_done(share, helper, dead):
    theirs = share.mount(user=ALICE)
    if dead:
        theirs.kill()
    result = run(helper, share.source, theirs, check=False)
    assert result.returncode == 32 and f"user {ALICE.uid} has mounted" in result.stderr
    assert namespaces.fuse_mounts() == [theirs.path]


@pytest.mark.backends("nfs3")
def test_the_command_that_autofs_runs(lab, share):
    """automount(8) adds -s, and passes a map's options whatever they are."""
    at = lab.directory()
    options = "vers=3,intr,grpid,quota"
    refused = run("mount", "-t", "briskfs", "-o", options, share.source, at, check=False)
    assert_refused(refused, 1, "unknown option 'grpid'")
    run("mount", "-n", "-t", "briskfs", "-s", "-o", options, share.source, at)
    assert namespaces.fuse_mounts() == [at]
    unmount_and_wait(at)


def test_a_fake_mount_mounts_nothing(lab):
    result = run("mount", "-fv", "-t", "briskfs", lab.directory(), lab.directory())
    assert "would mount" in result.stderr and not namespaces.fuse_mounts()


def test_mount_in_another_namespace(lab):
    source, at = lab.directory(), lab.directory()
    (source / "file").touch()
    command = ["unshare", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        run("mount", "-N", other.pid, "-t", "briskfs", source, at)
        assert os.listdir(f"/proc/{other.pid}/root{at}") == ["file"] and os.listdir(at) == []
        run("umount", "-N", other.pid, at)


@pytest.mark.backends("nfs3")
def test_exit_codes(lab, share, helper):
    at = lab.directory()
    assert_refused(run(helper, share.source, check=False), 1, "usage")
    assert_refused(run(helper, share.source, at, "-z", check=False), 1, "usage")
    assert_refused(run(helper, share.source, at, "extra", check=False), 1, "usage")
    assert_refused(run(helper, share.source, at / "missing", check=False), 32, "mount point")
    share.link.refuse()
    result = run("mount", "-t", "briskfs", "-o", "retry=0", share.source, at, check=False)
    assert_refused(result, 32, share.link.address)


@pytest.mark.backends("nfs3")
def test_mount_waits_for_a_server_that_is_starting(lab, share):
    at = lab.directory()
    share.link.refuse()
    command = ["mount", "-t", "briskfs", "-o", "vers=3", share.source, at]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as mounting:
        assert "still trying" in mounting.stderr.readline()
        share.link.accept()
    assert mounting.returncode == 0
    unmount_and_wait(at)


@pytest.mark.backends("local")
def test_mount_brings_a_dead_mount_back(lab, share, fstab):
    (share / "file").touch()
    at = lab.directory()
    fstab(share.source, at, "defaults")
    run("mount", at)
    os.kill(*daemons(), signal.SIGKILL)
    wait_until(lambda: not namespaces.fuse_daemons(), "the daemon to die")
    assert "cleared the dead mount" in run("mount", at).stderr
    assert os.listdir(at) == ["file"] and namespaces.fuse_mounts() == [at]
    unmount_and_wait(at)

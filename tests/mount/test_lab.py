"""The lab's own instruments: the link, with libnfs's tools as the client, and the safety nets."""

import os
import signal

import pytest

from lab import ALICE, ANONYMOUS, Background, make_files, namespaces, run, run_as, wait_until
from lab.files import error_of

pytestmark = pytest.mark.backends("nfs3", "nfs4.0")
once = pytest.mark.backends("local")


def nfs_ls(share, check=True):
    url = f"nfs://{share.link.address}{share.served_as}?version={share.backend[3]}"
    output = run("nfs-ls", url, check=check).stdout
    return sorted(line.split()[-1] for line in output.splitlines())


def test_direct_changes_show_at_once_and_calls_are_counted(share, link):
    names = make_files(share.path, 3)
    assert nfs_ls(share) == names
    (share / names.pop()).unlink()
    with link.counting() as counts:
        assert nfs_ls(share) == names
    assert (counts["listing"], counts["removal"], counts["UNKNOWN"]) == (1, 0, 0)
    assert len(link.calls("listing")) == 2


def test_a_held_reply_arrives_unchanged_when_released(share, link):
    names = make_files(share.path, 3)
    link.set_round_trip(ms=2)
    link.set_bandwidth(mbit=10)
    with link.hold_reply("listing") as held:
        client = Background(nfs_ls, share)
        held.wait()
        (share / "later").touch()
        assert not client.done(within=0.1)
    assert client.result() == names


def test_a_stalled_link_loses_nothing(share, link):
    names = make_files(share.path, 3)
    with link.stalled():
        client = Background(nfs_ls, share)
        assert not client.done(within=0.2)
    assert client.result() == names


@pytest.mark.own_server
@pytest.mark.export("privileged")
def test_a_server_serves_the_same_files_after_a_restart(share):
    names = make_files(share.path, 3)
    assert nfs_ls(share) == names
    share.server.restart()
    assert nfs_ls(share) == names


@pytest.mark.export("all_squash")
def test_one_export_takes_everybody_for_the_anonymous_user(share):
    share.path.chmod(0o777)
    run_as(ALICE, os.mkdir, share.mount() / "d")
    status = (share / "d").stat()
    assert (status.st_uid, status.st_gid) == (ANONYMOUS.uid, ANONYMOUS.gid)


@once
@pytest.mark.parametrize("user", [None, ALICE], ids=["root", "alice"])
def test_a_contained_daemon_serves_us_without_seeing_us(share, user):
    share.path.chmod(0o777)
    mount = share.mount(user=user, contained=True)
    run_as(user, os.mkdir, mount / "d")
    assert (share / "d").is_dir()
    assert os.readlink(f"/proc/{mount.pid}/ns/pid") != os.readlink("/proc/self/ns/pid")
    assert os.readlink(f"/proc/{mount.pid}/root/proc/2/exe").endswith("briskfs")
    assert mount.kill(signal.SIGTERM) == 0 and not mount.is_mounted()


@once
@pytest.mark.parametrize("contained", [False, True])
def test_a_crash_is_noticed(lab, share, contained):
    share.mount(prefix=["prlimit", "--core=0"], contained=contained).kill(signal.SIGABRT)
    assert "exited -6" in "".join(lab.clean_up())


@once
def test_a_busy_mount_is_noticed_and_removed(lab, mount):
    descriptor = os.open(mount, os.O_PATH)
    assert "did not unmount" in "".join(lab.clean_up())
    os.close(descriptor)
    assert namespaces.fuse_mounts() == []


@once
def test_a_left_over_mount_is_noticed_and_removed(lab, share):
    run(lab.briskfs, share.source, lab.directory())
    assert "left mounted" in "".join(lab.clean_up())
    assert namespaces.fuse_mounts() == []


@once
def test_a_sanitizer_report_is_noticed(lab, backend):
    directory = lab.directory()
    leak = "#include <stdlib.h>\nint main(void) { for (int i = 9; i--;) malloc(7); }"
    run("gcc", "-fsanitize=address", "-xc", "-", "-o", directory / "leak", input=leak)
    run("setarch", "--addr-no-randomize", directory / "leak", check=False)
    assert "LeakSanitizer" in "".join(lab.clean_up())


@once
def test_a_hung_daemon_cannot_defeat_the_timeout(mount):
    os.kill(mount.pid, signal.SIGSTOP)
    with pytest.raises(pytest.fail.Exception, match="timed out"):
        namespaces.set_deadline(0.1)
        error_of(os.mkdir, mount / "never")
        wait_until(lambda: False, "the signal")
    assert mount.wait() == -signal.SIGKILL

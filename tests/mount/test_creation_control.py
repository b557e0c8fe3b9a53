"""The option create=, and what briskctl, the helpers and the daemon's end make of creations."""

import contextlib
import errno
import json
import os
import pty
import signal
import subprocess

import pytest

from lab import ALICE, BOB, MountError, listing, namespaces, run, run_as, wait_until
from lab.control import briskctl, parse_metrics, status
from lab.files import error_of
from lab.kerberos import LIFETIME

pytestmark = pytest.mark.backends("nfs3")
DATA = b"x" * 2048
PENDING = "1 creations (2.0 KiB) pending"
REFUSAL = "all changes by its user are refused until they sync"


@pytest.fixture
def eager(open_share):
    return open_share.mount("create=eager")


@pytest.fixture
def umount_helper(lab):
    return lab.build / "mount-helpers/umount.fuse.briskfs"


def creations(lab, mount, **settings):
    return status(lab, mount, **settings)["creations"]


def options_of(lab, mount):
    return status(lab, mount)["options"].split(",")


def make_new_file(mount, directory="new", data=DATA):
    (mount / directory).mkdir()
    (mount / directory / "f").write_bytes(data)


def leave_creation(mount, user=None):
    """Makes new/f through the mount, but the link holds its call. Returns the link's rule."""
    held = mount.link.hold_call("creation", name="f")
    run_as(user, make_new_file, mount)
    held.wait()
    return held


def fail_creation(lab, share, mount, user=None):
    """new/f is answered early, and then another client takes its name."""
    with leave_creation(mount, user):
        (share / "new/f").write_text("theirs")
        (share / "new/f").chmod(0o666)  # or nfs-ganesha says EACCES on NFSv4
    wait_until(lambda: status(lab, mount)["deletes"]["late_failures"], "the late failure")


@contextlib.contextmanager
def waiting(*command):
    """The command must wait until the end of the block, and then succeed."""
    with subprocess.Popen(command) as process:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        yield
    assert process.returncode == 0


@pytest.mark.backends("local", "nfs")
@pytest.mark.parametrize("option", ["", "create=sync", "create=eager"])
def test_creations_are_early_only_on_nfs_and_if_asked(lab, share, option):
    mount = share.mount(option)
    is_eager = share.is_nfs and option == "create=eager"
    make_new_file(mount)
    briskctl(lab, "sync", mount)
    assert (share / "new/f").read_bytes() == DATA
    assert ("create=eager" if is_eager else "create=sync") in options_of(lab, mount)
    assert any(creations(lab, mount).values()) == is_eager
    assert ("creations" in briskctl(lab, "status", mount).stdout) == is_eager
    assert "creations" not in briskctl(lab, "top", "-i0.1", "-n1", mount).stdout


def test_a_bad_mode_is_refused_by_name(share):
    with pytest.raises(MountError, match="'create=lazy'.*create=sync or create=eager") as refusal:
        share.mount("create=lazy")
    assert refusal.value.status == 2


@pytest.mark.parametrize("option", ["sync", "noac", "write=wait"])
def test_synchronous_writes_overrule_it(lab, share, option):
    mount = share.mount(f"{option},create=eager")
    assert "create=sync" in options_of(lab, mount)
    (mount / "new").mkdir()
    with open(mount / "new/f", "wb", buffering=0) as file:
        file.write(DATA)
        assert (share / "new/f").read_bytes() == DATA


@pytest.mark.usefixtures("helper")
def test_a_remount_changes_the_mode(lab, share, mount):
    for number, mode in enumerate(["eager", "sync", "eager"]):
        run("mount", "-o", f"remount,create={mode}", mount)
        before = creations(lab, mount)["early"]
        make_new_file(mount, f"new{number}")
        assert (creations(lab, mount)["early"] > before) == (mode == "eager")
        assert f"create={mode}" in options_of(lab, mount)
    for flag, mode in [("noexec", "eager"), ("sync", "sync"), ("async", "eager")]:
        run("mount", "-o", f"remount,{flag}", mount)
        assert f"create={mode}" in options_of(lab, mount)
    briskctl(lab, "sync", mount)
    assert [(share / f"new{number}/f").read_bytes() for number in range(3)] == [DATA] * 3


@pytest.mark.usefixtures("helper")
def test_going_read_only_first_finishes_them(share, eager):
    held = leave_creation(eager)
    with waiting("mount", "-o", "remount,ro", eager):
        held.release()
    assert (share / "new/f").read_bytes() == DATA


@pytest.mark.usefixtures("helper")
def test_going_read_only_leaves_a_failure_for_its_user(lab, share, eager):
    fail_creation(lab, share, eager, ALICE)
    run("mount", "-o", "remount,ro", eager)
    assert f"{eager}/new/f" in briskctl(lab, "sync", eager, user=ALICE, check=False).stderr


@pytest.mark.backends("nfs3", "nfs4.2")
def test_status_top_and_metrics_show_what_is_pending(lab, eager):
    with leave_creation(eager):
        found, text = status(lab, eager), briskctl(lab, "status", eager).stdout
        metrics = parse_metrics(briskctl(lab, "metrics", eager).stdout)
        top = briskctl(lab, "top", "-i0.1", "-n1", eager).stdout
        (sample,) = json.loads(briskctl(lab, "top", "-ji0.1", "-n1", eager).stdout)["mounts"]
    counts = {"trees": 1, "early": 1, "pending": 1, "pending_bytes": len(DATA), "finished": 0}
    assert found["creations"] == {**counts, "unreported_failures": 0}
    assert (found["state"], found["deletes"]["backlog"]) == ("ok", 0)
    assert "  creations 1 pending (2.0 KiB) in 1 new trees, 0 finished\n" in text
    assert "  creations 1 pending (2.0 KiB), 0.0 finished a second\n" in top
    assert (sample["creations_pending"], sample["creation_bytes_pending"]) == (1, len(DATA))
    names = "new_trees early_creations_total pending_creations pending_creation_bytes"
    names += " finished_creations_total"
    assert [metrics[f"briskfs_{name}", str(eager)] for name in names.split()] == [*counts.values()]

    briskctl(lab, "sync", eager)
    changes = {"trees": 0, "pending": 0, "pending_bytes": 0, "finished": 1}
    assert creations(lab, eager) == {**found["creations"], **changes}


def test_top_shows_the_rate_at_which_they_finish(lab, eager):
    held = leave_creation(eager)
    with subprocess.Popen([lab.briskctl, "top", "-ji0.1", eager], stdout=subprocess.PIPE) as top:
        try:
            samples = (json.loads(line)["mounts"][0] for line in top.stdout)
            assert next(samples)["creations_per_second"] == 0
            held.release()
            last = next(sample for sample in samples if sample["creations_pending"] == 0)
        finally:
            top.kill()
    assert round(last["creations_per_second"] * last["seconds"]) == 1


def test_sync_waits_for_them_and_shows_progress(lab, share, eager):
    held = leave_creation(eager)
    assert briskctl(lab, "sync", "--timeout=0.1", eager / "new", check=False).returncode == 3
    terminal, its_end = pty.openpty()
    with subprocess.Popen([lab.briskctl, "sync", eager / "new"], stderr=its_end) as sync:
        os.close(its_end)
        shown = os.read(terminal, 1000)
        held.release()
    os.close(terminal)
    assert shown.startswith(PENDING.encode())
    assert (sync.returncode, (share / "new/f").read_bytes()) == (0, DATA)


@pytest.mark.backends("nfs3", "nfs4.2")
@pytest.mark.parametrize("syncer", [ALICE, None], ids=["owner", "root"])
def test_status_says_that_changes_are_refused_until_a_sync(lab, share, eager, syncer):
    fail_creation(lab, share, eager, ALICE)
    assert run_as(ALICE, error_of, os.mkdir, eager / "other") == errno.EIO
    for user in (None, ALICE):
        result = briskctl(lab, "status", eager, user=user, check=False)
        assert result.returncode == 1 and REFUSAL in result.stdout
        assert f"{eager}/new/f: File exists" in result.stdout
    (failure,) = status(lab, eager)["recent_failures"]
    assert (failure["action"], failure["path"]) == ("create", "new/f")
    metrics = parse_metrics(briskctl(lab, "metrics", eager).stdout)
    assert metrics["briskfs_unreported_creation_failures", str(eager)] == 1
    assert REFUSAL not in briskctl(lab, "status", eager, user=BOB).stdout
    briskctl(lab, "status", "--serving", eager)

    result = briskctl(lab, "sync", eager, user=syncer, check=False)
    assert result.returncode == 1 and result.stderr.splitlines() == [
        f"briskctl: could not create {eager}/new/f: File exists",
        f"briskctl: {eager}: 1 of the creations, deletes and writes failed",
    ]
    assert REFUSAL not in briskctl(lab, "status", eager).stdout
    run_as(ALICE, os.mkdir, eager / "other")


@pytest.mark.export("small")
def test_a_full_disk_is_such_a_failure_too(lab, share, eager):
    with leave_creation(eager):
        run("dd", "if=/dev/zero", f"of={share}/filler", "bs=4K", check=False)
    wait_until(lambda: status(lab, eager)["deletes"]["late_failures"], "the late failure")
    assert REFUSAL in briskctl(lab, "status", eager, check=False).stdout
    said = briskctl(lab, "sync", eager, check=False).stderr
    assert f"could not write {eager}/new/f: No space left on device" in said


def test_a_failed_change_is_named(lab, share, eager):
    with eager.link.hold_call("setattr") as held:
        (eager / "new/d").mkdir(parents=True)
        wait_until((share / "new/d").exists, "the directory")
        os.utime(eager / "new/d", (1, 1))
        held.wait()
        run("chattr", "+i", share / "new/d")
    said = briskctl(lab, "sync", eager, check=False).stderr
    assert f"could not set the mode or times of {eager}/new/d: " in said


def test_a_daemon_is_listed_until_it_has_finished_them(lab, share, eager):
    with leave_creation(eager):
        namespaces.unmount(eager.path)
        eager.wait_for_log("finishing the work")
        text = briskctl(lab, "status").stdout
    assert "not mounted here" in text and PENDING in text
    assert eager.wait() == 0 and (share / "new/f").read_bytes() == DATA


def test_an_ending_daemon_gives_up_on_one_that_is_stuck(share):
    mount = share.mount("create=eager,shutdown_timeout=1")
    with leave_creation(mount):
        assert mount.kill(signal.SIGTERM) == 1
    assert "nothing finished within shutdown_timeout" in mount.log()


@pytest.mark.kerberos
@pytest.mark.slow
def test_an_ending_daemon_does_not_wait_for_a_ticket_for_ever(open_share, realm, link):
    mount = open_share.mount("sec=krb5,create=eager,shutdown_timeout=3")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    with link.drop_call("creation", name="f", count=None) as dropped:
        run_as(ALICE, make_new_file, mount)
        dropped.wait()
        realm.wait_until_expired(end, for_servers=False)
    link.cut()
    assert mount.unmount() == 1
    assert "nothing finished within shutdown_timeout" in mount.log() and "new/f" in mount.log()


def test_the_umount_helper_finishes_them_first(umount_helper, share, eager):
    held = leave_creation(eager)
    with waiting(umount_helper, eager):
        still_mounted = eager.is_mounted()
        held.release()
    assert still_mounted and (share / "new/f").read_bytes() == DATA and eager.wait() == 0


def test_the_umount_helper_names_those_that_failed(lab, umount_helper, share, eager):
    fail_creation(lab, share, eager)
    assert f"could not create {eager}/new/f: File exists" in run(umount_helper, eager).stderr


@pytest.mark.slow
def test_the_umount_helper_gives_up_on_one_that_is_stuck(umount_helper, share, eager):
    with leave_creation(eager):
        result = run(umount_helper, eager, "-l")
        assert not eager.is_mounted() and listing(share / "new") == []
    assert PENDING in result.stderr
    assert eager.wait() == 0 and (share / "new/f").read_bytes() == DATA


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["helper", "signal"])
def test_one_that_is_slow_is_not_taken_for_stuck(umount_helper, share, link, ending):
    """It takes four seconds on this link, and both give up after two without progress."""
    mount, data = share.mount("create=eager,wsize=16384,shutdown_timeout=2"), DATA * 512
    link.set_bandwidth(2)
    make_new_file(mount, data=data)
    if ending == "helper":
        assert run(umount_helper, mount, "-l").stderr == ""
    else:
        assert mount.kill(signal.SIGTERM) == 0
    assert (share / "new/f").read_bytes() == data

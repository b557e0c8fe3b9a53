"""The kernel's side: signals to waiting callers, overlap, idleness and passthrough."""

import contextlib
import errno
import fcntl
import json
import mmap
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lab import ALICE, Background, run, run_as, wait_until, within_a_second
from lab.files import error_of


def requests_of(lab, mount):
    """How many requests of each kind the daemon has answered."""
    output = run(lab.briskctl, "status", "--json", mount, check=False).stdout
    requests = json.loads(output)["mounts"][0]["requests"]
    return {kind: figures["count"] for kind, figures in requests.items()}


@pytest.mark.backends("nfs")
@pytest.mark.parametrize(
    "script, selector",
    [
        ("exec stat d/file", "lookup"),
        ("exec ls d", "listing"),
        ("exec rm d/file", "removal"),
        ("exec mkdir d/new", "creation"),
        ("exec cat d/file", "read"),
        ("exec dd if=/dev/zero of=d/file count=1 conv=notrunc,fsync", "write"),
    ],
)
def test_a_waiting_command_can_be_killed(share, script, selector):
    (share / "d").mkdir()
    (share / "d/file").write_text("data")
    mount = share.mount()
    with share.link.hold_reply(selector, count=None) as held:
        command = subprocess.Popen(["sh", "-c", f'cd "$0" && {script}', mount])
        held.wait()
        command.terminate()
        assert command.wait() == -signal.SIGTERM
    run("rm", "-r", mount / "d")
    assert mount.unmount() == 0
    assert os.listdir(share) == []


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_writer_does_not_wait_for_its_last_close(share, mount, number):
    program = (
        "import os, signal, sys; os.write(os.open(sys.argv[1], os.O_CREAT | os.O_WRONLY), b'data');"
        "print(flush=True); signal.pause()"
    )
    with share.link.hold_call("write", count=None):
        command = [sys.executable, "-c", program, mount / "file"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            writer.send_signal(number)
        assert writer.returncode == -number
    assert mount.unmount() == 0
    assert (share / "file").read_text() == "data"


def stat_with_a_handler(path):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    return os.stat(path).st_size


@pytest.mark.backends("nfs3")
@pytest.mark.parametrize("then_killed", [False, True])
def test_a_handled_signal_does_not_end_a_wait(share, mount, then_killed):
    (share / "file").write_text("data")
    with share.link.hold_reply("lookup") as held:
        caller = Background(stat_with_a_handler, mount / "file")
        held.wait()
        os.kill(caller.pid, signal.SIGUSR1)
        assert not caller.done(within=0.4)
        if then_killed:
            caller.kill()
            return
    assert caller.result() == 4


@pytest.mark.backends("local", "nfs4")
def test_any_signal_ends_a_wait_for_a_lock(share, mount):
    def wait_for_lock():
        def give_up(*_):
            raise InterruptedError

        signal.signal(signal.SIGALRM, give_up)
        with open(mount / "file", "r+") as file:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            fcntl.lockf(file, fcntl.LOCK_EX)

    with open(mount / "file", "w") as holder:
        fcntl.lockf(holder, fcntl.LOCK_EX)
        with pytest.raises(InterruptedError):
            run_as(None, wait_for_lock)


@pytest.mark.backends("nfs")
def test_lookups_in_one_directory_overlap(share, mount):
    for name in ("one", "two"):
        (share / name).touch()
    with share.link.hold_reply("lookup", name="one") as held:
        first = Background(os.stat, mount / "one")
        held.wait()
        os.stat(mount / "two")
        assert not first.done()
    first.result()


@pytest.mark.backends("nfs3")
def test_a_file_can_soon_be_created_in_another_clients_new_directory(share, mount):
    assert os.listdir(mount) == []
    (mount / "first").write_text("our own change carries the listing forward")
    (share / "new").mkdir()
    within_a_second(lambda: not error_of((mount / "new/file").write_text, "data"), "the directory")
    assert (share / "new/file").read_text() == "data"


@pytest.mark.backends("local", "nfs3")
def test_an_idle_daemon_sleeps(lab, share, mount):
    def activity():
        threads = Path(f"/proc/{mount.pid}/task")
        # ThreadSanitizer has a thread of its own, which polls.
        threads = [threads / str(mount.pid)] if lab.sanitizer == "thread" else threads.iterdir()
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            lines = r"State:.*|.*ctxt_switches:.*"
            return [re.findall(lines, (thread / "status").read_text()) for thread in threads]

    def sleeps_throughout():
        before = activity()
        time.sleep(1)
        return before and before == activity() and all("sleeping" in each[0] for each in before)

    (mount / "file").write_text("data")
    run("ls", "-l", mount)
    wait_until(sleeps_throughout, "a second in which no thread runs")


@pytest.mark.backends("nfs3")
def test_groups_are_found_when_proc_is_of_an_outer_pid_namespace(lab, share):
    (share / "team").mkdir()
    os.chown(share / "team", 0, 5000)
    os.chmod(share / "team", 0o770)
    script = f"""
        {lab.briskfs} "$0" "$1" -o vers=3
        chroot --userspec={ALICE.uid}:{ALICE.gid} --groups=5000 / touch "$1/team/file"
        umount "$1"
        """
    run("unshare", "--pid", "--fork", "sh", "-ec", script, share.source, lab.directory())
    assert (share / "team/file").stat().st_uid == ALICE.uid


@pytest.mark.backends("local")
def test_a_long_name_is_refused(mount):
    (mount / ("x" * 255)).touch()
    for action in (os.stat, os.mkdir, lambda path: os.rename(mount / ("x" * 255), path)):
        with pytest.raises(OSError) as raised:
            action(mount / ("x" * 256))
        assert raised.value.errno == errno.ENAMETOOLONG


@pytest.fixture
def passing_through(share):
    """A local share on which the kernel can pass through."""
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if release < (6, 12) or share.is_on_kernel_nfs():
        pytest.skip("needs Linux 6.12, and a source that is not on NFS")
    (share / "file").write_bytes(b"a" * 8192)
    return share


@pytest.mark.backends("local")
@pytest.mark.parametrize("option", ["passthrough", "nopassthrough"])
def test_reads_pass_through(lab, passing_through, option):
    mount = passing_through.mount(option)
    assert (mount / "file").read_bytes() == b"a" * 8192
    assert (requests_of(lab, mount).get("read", 0) == 0) == (option == "passthrough")


@pytest.mark.backends("local")
def test_readers_writers_and_mappings_agree(passing_through):
    mount = passing_through.mount()
    with open(mount / "file", "rb", 0) as reader, open(mount / "file", "r+b", 0) as writer:
        with mmap.mmap(writer.fileno(), 0) as mapping:
            writer.write(b"b")
            mapping[1:2] = b"c"
            assert mapping[:3] == reader.read(3) == os.pread(writer.fileno(), 3, 0) == b"bca"
    assert (passing_through / "file").read_bytes()[:3] == b"bca"


@pytest.mark.backends("local")
def test_a_write_still_clears_setuid(passing_through):
    os.chmod(passing_through / "file", 0o4777)
    mount = passing_through.mount("suid")
    with open(mount / "file"):
        run_as(ALICE, lambda: os.write(os.open(mount / "file", os.O_WRONLY), b"b"))
        modes = run("stat", "-c%a", mount / "file", passing_through / "file").stdout
    assert modes.split() == ["777", "777"]


@pytest.mark.backends("local")
def test_a_lock_goes_with_its_file_while_others_stay_open(passing_through):
    def is_free():
        return run("flock", "-n", passing_through / "file", "true", check=False).returncode == 0

    mount = passing_through.mount()
    with open(mount / "file") as first, open(mount / "file"):
        fcntl.flock(first, fcntl.LOCK_EX)
        assert not is_free()
        first.close()
        wait_until(is_free, "the lock to go")

"""Runs a command in private network, mount and PID namespaces, so that nothing outlives it.

Run as a program, this file is the namespaces' first process and their watchdog. It never touches
a mount, so a hung daemon cannot stop it from keeping a deadline.
"""

import contextlib
import ctypes
import fcntl
import os
import re
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT_VARIABLE = "BRISKFS_LAB"
LAST_CHANCE = 60  # seconds after a missed deadline, before the namespaces are destroyed

MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_SLAVE, MS_SHARED = 1, 32, 4096, 16384, 1 << 19, 1 << 20
MNT_FORCE, MNT_DETACH = 1, 2
CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWNET = 0x20000, 0x20000000, 0x40000000
PR_SET_PDEATHSIG = 1
FUSE_DEVICE = os.makedev(10, 229)

libc = ctypes.CDLL(None, use_errno=True)


def checked(result, subject=None):
    """Turns a C library call's failure into an OSError."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject and str(subject))
    return result


def mount(source, target, kind="", flags=0, options=""):
    arguments = (os.fsencode(source), os.fsencode(target), kind.encode())
    checked(libc.mount(*arguments, ctypes.c_ulong(flags), options.encode()), target)


def mount_tmpfs(target, options="size=75%,nr_inodes=0"):
    mount("tmpfs", target, "tmpfs", options=f"mode=755,{options}")


def unmount(target, flags=0):
    checked(libc.umount2(os.fsencode(target), flags), target)


def mounts():
    """(mount point, type) of every mount, oldest first, without touching any."""
    found = []
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind = line.split(b" ")[:3]
        point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), point)
        found.append((Path(os.fsdecode(point)), kind.decode()))
    return found


def is_fuse(kind):
    return kind.partition(".")[0] == "fuse"


def fuse_mounts():
    """The FUSE mounts in the lab's directory."""
    return [point for point, kind in mounts() if is_fuse(kind) and root() in point.parents]


def fuse_daemons():
    """The processes in these namespaces that hold the FUSE device."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for descriptor in os.listdir(process / "fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(process / "fd" / descriptor) == "/dev/fuse":
                        found.add(int(process.name))
    return found


def destroy_fuse_mounts():
    """Frees whoever waits on a mount, whatever state its daemon is in."""
    for pid in fuse_daemons():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for point in reversed(fuse_mounts()):
        with contextlib.suppress(OSError):
            unmount(point, MNT_FORCE | MNT_DETACH)


def inside():
    return ROOT_VARIABLE in os.environ


def root():
    """A tmpfs that exists only in these namespaces."""
    return Path(os.environ[ROOT_VARIABLE])


def command_prefix():
    """Put before a command, this runs it in namespaces of its own."""
    return [sys.executable, os.path.abspath(__file__)]


def enter():
    """Starts this program again in new namespaces, unless it is in them."""
    if not inside():
        sys.stdout.flush()
        arguments = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[1:-1]
        os.execv(sys.executable, command_prefix() + [sys.executable] + arguments)


def set_deadline(seconds):
    """When it passes, every FUSE daemon is killed and the command gets SIGALRM. None clears it."""
    (root() / "deadline.new").write_text(str(time.monotonic() + seconds) if seconds else "inf")
    (root() / "deadline.new").rename(root() / "deadline")


@contextlib.contextmanager
def new_pid_namespace():
    """The processes that this thread starts within the block share a new PID namespace."""
    with open("/proc/self/ns/pid") as ours:
        checked(libc.unshare(CLONE_NEWPID))
        try:
            yield
        finally:
            checked(libc.setns(ours.fileno(), CLONE_NEWPID))


def bring_up_loopback():
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def _furnish():
    mount("none", "/", flags=MS_REC | MS_SLAVE)
    # Shared again, but only with namespaces made from this one: their copies of a FUSE mount
    # must go when it is unmounted here.
    mount("none", "/", flags=MS_REC | MS_SHARED)
    mount("proc", "/proc", "proc")
    mount_tmpfs("/run")
    mount_tmpfs(root())
    bring_up_loopback()
    # The host's node may be closed to ordinary users.
    os.mknod(root() / "fuse", stat.S_IFCHR, FUSE_DEVICE)
    os.chmod(root() / "fuse", 0o666)
    mount(root() / "fuse", "/dev/fuse", flags=MS_BIND)
    set_deadline(None)


def _record_stacks():
    """Leaves each daemon's stacks in the file `stacks`, if gdb is installed."""
    with open(root() / "stacks", "w") as output:
        for pid in fuse_daemons() if shutil.which("gdb") else ():
            with contextlib.suppress(subprocess.TimeoutExpired):
                gdb = ["gdb", "-nx", "-batch", "-ex", "thread apply all bt 12", "-p", str(pid)]
                subprocess.run(
                    gdb, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=10
                )


def _exit_status(wait_status):
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def _be_first_process(command):
    libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    _furnish()
    child = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGINT])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    missed = None
    while True:
        signal.sigtimedwait([signal.SIGCHLD], 0.5)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return _exit_status(ended[1])
        deadline = float((root() / "deadline").read_text())
        if time.monotonic() > deadline and missed != deadline:
            missed = deadline
            _record_stacks()
            # Stopped meanwhile, so that it does not go on to mount again before this is done.
            os.kill(child, signal.SIGSTOP)
            libc.tgkill(child, child, signal.SIGALRM)  # only the main thread runs handlers
            destroy_fuse_mounts()
            os.kill(child, signal.SIGCONT)
        elif time.monotonic() > deadline + LAST_CHANCE:
            print("lab: still stuck after a timeout; giving up", file=sys.stderr)
            return 124


def main(command):
    if os.geteuid() != 0:
        sys.exit("lab: private namespaces need root; run this with sudo")
    with tempfile.TemporaryDirectory(prefix="lab.", dir="/tmp") as directory:
        os.environ[ROOT_VARIABLE] = directory
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command hears it, and ends
        try:
            checked(libc.unshare(CLONE_NEWPID))
        except OSError as error:
            sys.exit(f"lab: cannot make namespaces ({error.strerror}); it needs CAP_SYS_ADMIN")
        first = os.fork()
        if first == 0:
            status = 1
            try:
                checked(libc.unshare(CLONE_NEWNS | CLONE_NEWNET))
                status = _be_first_process(command)
                destroy_fuse_mounts()
            except Exception as error:
                print(f"lab: {error}", file=sys.stderr)
            finally:
                os._exit(status)
        signal.signal(signal.SIGTERM, lambda *_: os.kill(first, signal.SIGKILL))
        return _exit_status(os.waitpid(first, 0)[1])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

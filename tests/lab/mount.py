"""One briskfs daemon, run in the foreground so that its log and exit status can be seen."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from . import namespaces
from .processes import PATIENCE, wait_until


class MountError(Exception):
    """The daemon exited instead of mounting."""

    def __init__(self, status, log):
        super().__init__(f"briskfs exited {status}: {log}")
        self.status, self.log = status, log


# A prefix that gives the daemon its own /proc. Its mount still propagates to us.
IN_CONTAINER = ["unshare", "--mount-proc", "--propagation=unchanged"]

# The lab's directory is in /tmp, and moves into the new one. It stays shared with ours.
REPLACE_TMP = """
cd {root}
mkdir -p {tmp}/{root.name}
mount -n --make-slave {holder}
mount -n --bind --make-private {tmp} /tmp
mount -n --no-canonicalize --move . {root}
cd /
exec "$@"
"""


def _with_tmp(tmp):
    holder = "/tmp" if os.path.ismount("/tmp") else "/"
    script = REPLACE_TMP.format(root=namespaces.root(), tmp=tmp, holder=holder)
    return ["unshare", "--mount", "--propagation=unchanged", "sh", "-ec", script, "sh"]


def _as(user):
    groups = f"--groups={','.join(map(str, user.groups))}" if user.groups else "--clear-groups"
    return ["setpriv", f"--reuid={user.uid}", f"--regid={user.gid}", groups]


class Mount:
    """`mount / "name"` is a path inside it. A `prefix` such as prlimit must exec the daemon.

    A `contained` daemon has a PID namespace of its own, so every caller reaches it with process
    id 0. It is still our child, and `pid` is its id as we see it. With `tmp`, it sees that
    directory as /tmp.
    """

    def __init__(
        self,
        program,
        source,
        path,
        log_file,
        options="",
        user=None,
        prefix=(),
        env=None,
        contained=False,
        tmp=None,
    ):
        self.options, self.contained, self._init = options, contained, None
        self.source, self.path, self.link = str(source), Path(path), None
        self.status_was_seen = False
        self._log_file = log_file
        self._depth = self._mounts_here() + 1
        isolation = (_with_tmp(tmp) if tmp else []) + (IN_CONTAINER if contained else [])
        if isolation:
            prefix, user = [*isolation, *(_as(user) if user else []), *prefix], None
        with open(log_file, "ab") as log, contextlib.ExitStack() as stack:
            if contained:
                stack.enter_context(namespaces.new_pid_namespace())
                # The first process is deaf to signals that it does not handle, even to abort().
                self._init = subprocess.Popen(["sleep", "inf"], cwd="/", start_new_session=True)
            self.process = subprocess.Popen(
                [*prefix, program, source, path, "-f", *(["-o", options] if options else [])],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**os.environ, **(env or {})},
                start_new_session=True,
                **(user.popen_arguments() if user else {}),
            )
        self.pid = self.process.pid

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def _mounts_here(self):
        return sum(at == self.path and namespaces.is_fuse(kind) for at, kind in namespaces.mounts())

    def is_mounted(self):
        return self._mounts_here() >= self._depth

    def wait_until_mounted(self):
        """The mount appears a moment before the daemon has finished with its path."""
        wait_until(
            lambda: re.search(r"(?m)[ >]mounted .* on .*\)$", self.log())
            or self.process.poll() is not None,
            "the mount",
        )
        if not self.is_mounted():
            raise MountError(self.wait(), self.log())

    def log(self):
        return Path(self._log_file).read_text(errors="backslashreplace")

    def wait_for_log(self, pattern):
        return wait_until(lambda: re.search(pattern, self.log()), f"{pattern!r} in the log")

    def resident_bytes(self):
        pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE")

    def processor_seconds(self):
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def wait(self, timeout=PATIENCE):
        """The daemon's exit status, or minus its signal. Judging it is now up to the caller."""
        wait_until(lambda: self.process.poll() is not None, "the daemon to exit", timeout)
        self.status_was_seen = True
        return self.process.returncode

    def unmount(self):
        """Unmounts, and returns wait()."""
        namespaces.unmount(self.path)
        return self.wait()

    def end(self, how):
        """By "unmount" or "signal". It waits for the mount to go, and not for the daemon."""
        if how == "unmount":
            namespaces.unmount(self.path)
        else:
            self.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not self.is_mounted(), "the mount to go")

    def kill(self, number=signal.SIGKILL):
        """Sends a signal, and returns wait()."""
        self.process.send_signal(number)
        return self.wait()

    def close(self):
        """Ends the mount by any means, and returns what was wrong with it."""
        problems = []
        expected = self.status_was_seen
        try:
            if self.process.poll() is None:
                if self.is_mounted():
                    namespaces.unmount(self.path)
                self.wait()
        except OSError as error:
            problems.append(f"{self.path} did not unmount cleanly: {error}")
            self.process.kill()
            expected = True
        if self.is_mounted():
            namespaces.unmount(self.path, namespaces.MNT_FORCE | namespaces.MNT_DETACH)
        status = self.wait()
        if self._init:
            self._init.kill()
            self._init.wait()
        crashed = -status in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL)
        if crashed or (status != 0 and not expected):
            problems.append(f"the daemon of {self.path} exited {status}:\n{self.log()[-4000:]}")
        return problems

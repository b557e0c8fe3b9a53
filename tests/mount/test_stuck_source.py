"""A call that is stuck in a local source must not keep the daemon from ending."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from lab import namespaces, wait_until

pytestmark = pytest.mark.backends("local")


@contextlib.contextmanager
def hung(mount):
    mount.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        mount.process.send_signal(signal.SIGCONT)


def waiting_requests(daemon):
    """How many of its threads wait for a FUSE file system."""
    count = 0
    for thread in Path(f"/proc/{daemon.process.pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += (thread / "wchan").read_text().startswith(("request_wait", "fuse_", "__fuse_"))
    return count


@pytest.mark.parametrize("how", ["unmount", "signal"])
def test_a_lookup_in_a_hung_mount_below_the_source_does_not_keep_the_daemon(lab, share, how):
    os.mkdir(share / "inner")
    inner = lab.share("local").mount(at=share / "inner")
    mount = share.mount()
    os.stat(mount / "inner")
    with hung(inner):
        caller = subprocess.Popen(["stat", mount / "inner/name"])
        wait_until(lambda: waiting_requests(mount) > 0, "a worker to be stuck")
        caller.kill()
        caller.wait()
        if how == "unmount":
            namespaces.unmount(mount.path)
        else:
            mount.process.send_signal(signal.SIGTERM)
        assert mount.wait() == 0
    assert "stuck" in mount.log()

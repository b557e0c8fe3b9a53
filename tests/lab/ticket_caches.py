"""The kinds of credential cache. Each is a context that gives its name and leaves no ticket."""

import contextlib
import fcntl
import os
import shutil
import stat
import subprocess
from pathlib import Path

from . import namespaces
from .processes import run, wait_until

KCM_SOCKET = Path("/run/.heim_org.h5l.kcm-socket")  # both libraries' default; /run is the lab's


@contextlib.contextmanager
def directory_for_all(path):
    path.mkdir()
    path.chmod(0o1777)
    try:
        yield path
    finally:
        shutil.rmtree(path)


@contextlib.contextmanager
def runtime_directories(users):
    """Each user's /run/user/UID, where clients look for caches other than the default."""
    paths = [Path(f"/run/user/{user.uid}") for user in users]
    for path, user in zip(paths, users):
        path.mkdir(0o700, parents=True, exist_ok=True)
        os.chown(path, user.uid, user.gid)
    try:
        yield
    finally:
        for path in paths:
            shutil.rmtree(path)


@contextlib.contextmanager
def _files(_users):
    with directory_for_all(namespaces.root() / "ticket-files") as directory:
        yield f"FILE:{directory}/%{{uid}}"


@contextlib.contextmanager
def _directories(_users):
    with directory_for_all(namespaces.root() / "ticket-directories") as directory:
        yield f"DIR:{directory}/%{{uid}}"


@contextlib.contextmanager
def _keyrings(users):
    """A uid has one persistent keyring on the whole machine, so labs take turns."""
    name = "KEYRING:persistent:%{uid}"

    def empty():
        for user in users:
            run("kdestroy", "-A", "-c", name.replace("%{uid}", str(user.uid)), user=user)

    # Any file will do for the lock, if every lab sees the same one.
    with open(shutil.which("kdestroy")) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        try:
            empty()
            yield name
        finally:
            empty()
            fcntl.flock(turn, fcntl.LOCK_UN)  # a forked child may still have it open


@contextlib.contextmanager
def _credential_manager(_users):
    """Heimdal's, which keeps tickets only in its memory."""
    daemon = subprocess.Popen(
        ["kcm", "--config-file=/dev/null"],
        stdin=subprocess.DEVNULL,
        cwd="/",
        env={**os.environ, "KRB5_CONFIG": "/dev/null"},
        start_new_session=True,
    )

    def serving():
        assert daemon.poll() is None, "kcm did not start"
        return KCM_SOCKET.exists() and KCM_SOCKET.stat().st_mode & stat.S_IWOTH

    try:
        wait_until(serving, "kcm")
        yield "KCM:"
    finally:
        daemon.kill()
        daemon.wait()
        KCM_SOCKET.unlink(missing_ok=True)


KINDS = {"FILE": _files, "DIR": _directories, "KEYRING": _keyrings, "KCM": _credential_manager}

"""What the tests of create=eager share: new trees, holding their calls, and comparing them."""

import contextlib
import hashlib
import os
import stat
import time
from pathlib import Path

import pytest

from lab import Background, run, run_as, wait_until
from lab.control import status
from lab.files import error_of
from lab.processes import PATIENCE

EAGER = "create=eager"
DELAY = 0.2  # seconds for which a creation stays unsent
IDLE = 3  # seconds without a change, after which a tree ends
LARGE = 4 << 20  # a file that grows past this is handed over
CHANGES = ("creation", "link", "write", "setattr", "rename", "removal")


class NewTree:
    """A directory just made through the mount. `real` is the server's; `tree / name` is ours."""

    def __init__(self, share, mount, name="new", user=None, mode=0o777):
        self.share, self.mount, self.user = share, mount, user
        self.path, self.real = mount / name, share / name
        self._last_seen = time.monotonic()
        run_as(user, os.mkdir, self.path, mode)

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def skip_if_stalled(self):
        """No test can keep a tree new on a machine that stands still, so it has no verdict."""
        previous, self._last_seen = self._last_seen, time.monotonic()
        if self._last_seen - previous > IDLE - 1:
            pytest.skip("the machine stalled for so long that the tree may have ended")

    def start(self, function, *arguments):
        """Calls it in the background as the tree's user, with the tree as working directory."""

        def call():
            os.chdir(self.path)
            return function(*arguments)

        return Background(call, user=self.user)

    def early(self, function, *arguments):
        """The same, for calls that need the tree to be new still. Returns the result."""
        caller, deadline = self.start(function, *arguments), time.monotonic() + PATIENCE
        while not caller.done(within=0.05):
            self.skip_if_stalled()
            assert time.monotonic() < deadline, "it was not answered early"
        self.skip_if_stalled()
        return caller.result()

    def shell(self, script):
        return self.early(run, "sh", "-ec", script).stdout

    def wait_until_sent(self):
        wait_until_sent(self.share.lab, self.mount)

    def sync(self):
        """The user's `sync DIR`."""
        return run("sync", self.path, user=self.user, check=False)

    def assert_synced(self, expected):
        """The sync succeeds, and the server then has these contents(), and no others."""
        result = self.sync()
        assert result.returncode == 0, result.stderr
        assert contents(self.real) == expected


def new_tree(share, options="", **arguments):
    """On a mount of its own."""
    return NewTree(share, share.mount(",".join(filter(None, [EAGER, options]))), **arguments)


def creations(lab, mount):
    return status(lab, mount)["creations"]


def wait_until_sent(lab, mount):
    """Unlike a sync, this leaves trees new and failures unreported."""
    wait_until(lambda: creations(lab, mount)["pending"] == 0, "the pending creations")


@contextlib.contextmanager
def holding_changes(link):
    """The server sees no change until the end of the block, and still answers questions."""
    with contextlib.ExitStack() as stack:
        for kind in CHANGES:
            stack.enter_context(link.hold_call(kind, count=None))
        yield


def assert_waits(caller):
    assert not caller.done(within=0.1), f"it did not wait, and gave {caller.result()!r}"


def fill(top=".", files=3):
    """Makes a small tree with each kind of name, and returns what contents() then gives."""
    made = {}
    for directory in ("a", "a/b"):
        Path(top, directory).mkdir()
        made[directory] = "directory"
    for directory in ("", "a/", "a/b/"):
        for number in range(files):
            name = f"{directory}f{number}"
            made[name] = name.encode() * 50
            Path(top, name).write_bytes(made[name])
    os.symlink("b/f0", Path(top, "a/soft"))
    os.link(Path(top, "f0"), Path(top, "a/hard"))
    return {**made, "a/soft": "-> b/f0", "a/hard": made["f0"]}


def fill_up(share, leaving=0):
    """Takes all but so many bytes of the export "small"."""
    (share / "room").write_bytes(bytes(leaving))
    assert error_of((share / "ballast").write_bytes, bytes(8 << 20))
    (share / "room").unlink()


def _walk(top):
    for directory, directories, files in os.walk(top):
        for name in directories + files:
            path = Path(directory, name)
            yield str(path.relative_to(top)), path, path.lstat()


def _content(path, found):
    if stat.S_ISREG(found.st_mode):
        return path.read_bytes()
    if stat.S_ISLNK(found.st_mode):
        return f"-> {os.readlink(path)}"
    return "directory" if stat.S_ISDIR(found.st_mode) else "special"


def contents(top):
    """{relative path: a file's bytes, or what else it is}."""
    return {name: _content(path, found) for name, path, found in _walk(top)}


def describe(top, times=False):
    """All that two file systems must agree on, for each path. It changes access times."""
    described, names_of = {}, {}
    for name, path, found in _walk(top):
        names_of.setdefault(found.st_ino, set()).add(name)
        entry = described[name] = {
            "mode": stat.filemode(found.st_mode),
            "owner": (found.st_uid, found.st_gid),
            "names": names_of[found.st_ino],
            "content": _content(path, found),
        }
        if stat.S_ISREG(found.st_mode):
            entry["content"] = found.st_size, hashlib.sha1(entry["content"]).hexdigest()
            entry["links"] = found.st_nlink
        # nfs-ganesha leaves a symlink's own times unchanged.
        if times and not stat.S_ISLNK(found.st_mode):
            entry["mtime"] = found.st_mtime_ns
    return described

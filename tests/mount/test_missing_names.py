"""A listing may say that a name is missing, for a second at most (P4)."""

import errno
import itertools
import os
import time

import pytest

from lab import ALICE, listing, make_files, run, run_as, snapshot, within_a_second
from lab.files import error_of

MOUNTS = {"root's": {}, "a user's": {"user": ALICE}, "contained": {"contained": True}}


class Creator:
    """Creates small files. `stalls` counts those that come a second after the last."""

    def __init__(self, directory):
        self.directory, self.created, self.stalls = directory, 0, 0
        self._last_began = time.monotonic()

    def create(self):
        began = time.monotonic()
        fd = os.open(self.directory / f"new{self.created}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.write(fd, bytes(4096))
        os.close(fd)
        self.created += 1
        self.stalls += time.monotonic() - self._last_began > 0.9
        self._last_began = began


def extra_calls(calls):
    """Those beside the create and the write. Nobody waits for NFSv4's CLOSE."""
    usual = ("creation", "write", "close", "OPEN_CONFIRM")
    return calls.total - sum(calls[kind] for kind in usual)


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("kind", MOUNTS)
def test_a_create_takes_two_calls_for_as_long_as_creates_keep_coming(share, link, kind):
    make_files(share / "listed", 5)
    for directory in (share, share / "listed"):
        os.chown(directory, ALICE.uid, ALICE.gid)
    mount = share.mount("actimeo=600", **MOUNTS[kind])

    def work():
        made, listed = creators = [Creator(mount / "made"), Creator(mount / "listed")]
        os.mkdir(made.directory)
        listing(listed.directory)
        with link.counting() as first:  # these may ask for the caller's rights as well
            made.create(), listed.create()
        assert first["lookup"] <= made.stalls + listed.stalls, first

        with link.counting() as calls:
            for _ in range(13):
                time.sleep(0.1)
                made.create(), listed.create()
        assert calls["creation"] == 26
        assert calls["write"] in ((26,) if share.backend == "nfs3" else (26, 52))
        assert extra_calls(calls) <= made.stalls + listed.stalls, calls

        time.sleep(1.1)
        for creator in creators:
            creator.stalls = 0
            with link.counting() as calls:
                for _ in range(5):
                    creator.create()
            assert calls["creation"] == 5
            assert extra_calls(calls) <= creator.stalls, calls  # the pause is one

    run_as(ALICE, work)
    assert len(listing(share / "made")) == 19


@pytest.mark.parametrize("meanwhile", ["idle", "creating"])
def test_a_name_that_another_client_makes_shows_within_a_second(share, meanwhile):
    (share / "listed").mkdir()
    mount = share.mount("actimeo=600")
    (mount / "made").mkdir()
    listing(mount / "listed")
    creators = [Creator(mount / name) for name in ("made", "listed")]
    paths = [f"{top}/{name}" for top in ("made", "listed") for name in ("missed", "unasked")]
    for creator in creators:
        creator.create()
        assert not (creator.directory / "missed").exists()
    for path in paths:
        (share / path).touch()

    def all_show():
        for creator in creators if meanwhile == "creating" else ():
            creator.create()
        return all([(mount / path).exists() for path in paths])

    within_a_second(all_show, "their names")


def test_a_name_that_is_believed_missing_is_not_made_twice(share, mount):
    assert listing(mount) == []
    numbers = itertools.count()

    def theirs(make):
        """A name that was missing a moment ago."""
        name = str(next(numbers))
        assert not (mount / name).exists()
        make(share / name)
        return name

    def write(path):
        path.write_text("theirs")

    for make in (os.mkdir, os.mkfifo, lambda path: open(path, "x"), lambda p: os.symlink("x", p)):
        name = theirs(write)
        assert error_of(make, mount / name) == errno.EEXIST
        assert (mount / name).read_text() == "theirs"

    name = theirs(write)
    with open(mount / name, "a") as file:
        file.write(" and ours")
    assert (share / name).read_text() == "theirs and ours"

    name = theirs(write)
    (mount / name).write_text("we")
    assert (share / name).read_text() == "we"

    name = theirs(os.mkdir)
    run("mkdir", "-p", mount / name / "below")
    assert list(snapshot(share / name)) == ["below"]
    assert error_of(open, mount / theirs(os.mkdir), "w") == errno.EISDIR

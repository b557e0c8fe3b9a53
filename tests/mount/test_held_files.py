"""What a program holds stays usable until another client removes it (P4)."""

import errno
import os
import stat
import time
from pathlib import Path

import pytest

from lab import ALICE, Background, at_once, listing, make_files, run_as
from lab.control import status
from lab.files import error_of, replace
from lab.rights import make_directory, make_file


def rename_it(share):
    os.rename(share / "d/f", share / "d/moved")
    return "d/moved"


def rotate_it(share):
    rename_it(share)
    (share / "d/f").write_text("theirs")
    return "d/moved"


def rename_its_directory(share):
    os.rename(share / "d", share / "moved")
    return "moved/f"


@pytest.mark.parametrize("move", [rename_it, rotate_it, rename_its_directory])
def test_an_open_file_that_another_client_renamed_stays_usable(share, move):
    cases = ("unnoticed", "old name tried", "listed")
    for case in cases:
        (share / case / "d").mkdir(parents=True)
        make_file(share / case / "d/f", 0o644)
    mount = share.mount("acregmin=0,acregmax=0")
    for case in cases:
        real, top = share / case, mount / case
        with open(top / "d/f", "r+b", buffering=0) as file:
            fd, moved = file.fileno(), real / move(real)
            if case == "old name tried":
                error_of((top / "d/f").read_text)
            elif case == "listed":
                listing(top), listing(top / moved.parent.name)

            assert os.fstat(fd).st_size == len("secret"), case
            os.fchmod(fd, 0o600)
            with open(f"/proc/self/fd/{fd}", "r+b") as again:
                assert again.read() == b"secret", case
                again.write(b" and more")
            os.ftruncate(fd, 10)
            assert file.read() == b"secret and", case
            os.utime(fd, (5, 5))
        seen = moved.stat()
        assert (stat.S_IMODE(seen.st_mode), seen.st_mtime, seen.st_size) == (0o600, 5, 10)
        if move is rotate_it:
            assert (real / "d/f").read_text() == "theirs"
            assert stat.S_IMODE((real / "d/f").stat().st_mode) == 0o644


@pytest.mark.parametrize(
    "case", ["unnoticed", "old name tried", "old name reused", "new name seen"]
)
def test_a_working_directory_that_another_client_renamed_stays_usable(share, case):
    names = make_files(share / "d", 1, content=b"data")
    mount = share.mount()
    os.chdir(mount / "d")
    os.rename(share / "d", share / "moved")
    if case == "old name tried":
        assert error_of(listing, mount / "d") == errno.ENOENT
    elif case == "old name reused":
        (share / "d").mkdir()
        assert listing(mount / "d") == []
    elif case == "new name seen":
        (mount / "moved").stat()

    if share.backend == "local" and case != "new name seen":
        # A local source finds a directory by its path.
        assert error_of(os.chmod, ".", 0o750) == errno.ESTALE
        (mount / "moved").stat()
    os.chmod(".", 0o750)
    assert stat.S_IMODE(os.stat(".").st_mode) == 0o750
    with open(names[0]) as old, open("new", "w") as new:
        new.write(old.read())
    assert listing(".") == listing("/proc/self/cwd") == listing(share / "moved") == [*names, "new"]
    assert stat.S_IMODE((share / "moved").stat().st_mode) == 0o750


@pytest.mark.every_mode
@pytest.mark.parametrize("names", [1, 2], ids=["one name", "two names"])
def test_a_file_in_a_private_directory_can_be_changed_after_dropping_to_its_owner(share, names):
    path = make_file(make_directory(share / "private", 0o700) / "f", 0o644, ALICE.uid, ALICE.gid)
    if names == 2:
        os.link(path, share / "private/g")
    mount = share.mount()

    def serve():
        for name in os.listdir(share / "private"):
            (mount / "private" / name).stat()
        fd = os.open(mount / "private/f", os.O_RDWR)
        os.setgroups([])
        os.setresgid(ALICE.gid, ALICE.gid, ALICE.gid)
        os.setresuid(ALICE.uid, ALICE.uid, ALICE.uid)
        os.fchmod(fd, 0o600)
        os.utime(fd, (5, 5))
        return error_of(os.chmod, mount / "private/f", 0o666)

    assert run_as(None, serve) == errno.EACCES
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_mtime) == (0o600, 5)


def test_many_threads_reopen_a_log_that_another_client_rotated(share):
    (share / "log").write_text("old")
    mount = share.mount()

    def reopen(fd):
        return {error_of(Path(f"/proc/self/fd/{fd}").write_text, "new") for _ in range(30)}

    with open(mount / "log", "a") as log:
        os.rename(share / "log", share / "log.1")
        assert reopen(log.fileno()) == {None}
        assert at_once(reopen, [log.fileno()] * 3) == [{None}] * 3
    assert (share / "log.1").read_text() == "new"


@pytest.mark.backends("nfs3")
def test_an_open_that_a_newer_file_overtook_does_not_share_its_fate(lab, share, link):
    """One open is granted for the old file, while a later one has had to take the new."""
    replace(share / "f", "one")
    mount = share.mount()
    for content in ("two", "three"):
        (mount / "f").read_text()
        replace(share / "f", content)
    for name in "xyz":  # so that the directory's new stamp and rights are known
        error_of(os.stat, mount / name)

    def open_and_truncate():
        with open(mount / "f", "r+") as file:
            seen = file.read()
            file.truncate(0)
        return seen

    def hold_open():
        with open(mount / "f", "r+"):  # a reader's early READ would keep the old file alive
            while (share / "f").exists():
                time.sleep(0.01)

    with link.hold_reply("access") as granted:
        first = Background(open_and_truncate)
        granted.wait()
        with link.hold_call("access") as asked:
            second = Background(hold_open)
            asked.wait()
            replace(share / "f", "four")
        while not status(lab, mount)["files"]["open"]:
            time.sleep(0.01)
    # It may have either file, but must truncate the one that it has read.
    assert (first.result(), (share / "f").read_text()) in [("three", "four"), ("four", "")]
    (share / "f").unlink()
    second.result()

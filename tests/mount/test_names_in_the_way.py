"""EEXIST is the server's word, and never over a second old (P4)."""

import errno
import os
import shutil

import pytest

from lab import listing, run, snapshot, within_a_second
from lab.files import error_of


def create_exclusively(path):
    os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY))


def link_a_new_file(path):
    """It leaves the lock with two names, as a holder has until it removes its own."""
    own = path.parents[1] / os.urandom(4).hex()
    own.touch()
    os.link(own, path)


def link_and_unlink(path):
    own = path.parents[1] / "own"
    own.touch()
    try:
        os.link(own, path)
    finally:
        own.unlink()


LOCKS = {
    "mkdir": os.mkdir,
    "O_EXCL": create_exclusively,
    "symlink": lambda path: os.symlink("holder", path),
    "mkfifo": os.mkfifo,
    "link": link_and_unlink,
}
TWO_NAMES = {"two names": link_a_new_file}


@pytest.fixture
def homes(share):
    """A directory for each lock, so that no other change there gives its release away."""
    for name in {**LOCKS, **TWO_NAMES}:
        (share / name).mkdir()


def release(path):
    path.rmdir() if path.is_dir() else path.unlink()


@pytest.mark.parametrize("options", ["", "nocto"])
def test_a_lock_that_another_client_released_can_be_taken_at_once(share, homes, options):
    mount = share.mount(f"actimeo=600,{options}".rstrip(","))
    for name, take in LOCKS.items():
        take(share / name / "lock")
        for _ in range(2):
            assert error_of(take, mount / name / "lock") == errno.EEXIST, name
        release(share / name / "lock")
        assert error_of(take, mount / name / "lock") is None, name
        assert os.path.lexists(share / name / "lock")


def test_our_lock_that_another_client_broke_can_be_taken_again(share, homes):
    mount = share.mount("actimeo=600")
    for name, take in LOCKS.items():
        take(mount / name / "lock")
    for name in LOCKS:
        release(share / name / "lock")
    for name, take in LOCKS.items():
        if name == "link":  # it has had two names here
            within_a_second(lambda: not error_of(take, mount / name / "lock"), "the lock")
        else:
            assert error_of(take, mount / name / "lock") is None, name
    assert all(listing(share / name) == ["lock"] for name in LOCKS)


@pytest.mark.parametrize("look", ["attempt", "ls -f", "ls -l"])
def test_however_a_lock_was_seen_it_is_free_a_second_after_its_release(share, homes, look):
    locks = {**LOCKS, **TWO_NAMES}
    for name, take in locks.items():
        take(share / name / "lock")
    mount = share.mount("actimeo=600")
    if look == "attempt":
        assert {error_of(take, mount / name / "lock") for name, take in locks.items()} == {
            errno.EEXIST
        }
    else:
        run(*look.split(), *(mount / name for name in locks))
    for name in locks:
        release(share / name / "lock")
    wanted = dict(locks)

    def take_the_rest():
        for name, take in list(wanted.items()):
            error = error_of(take, mount / name / "lock")
            assert error in (None, errno.EEXIST), name
            if not error:
                del wanted[name]
        return not wanted

    within_a_second(take_the_rest, "every lock")
    assert all(listing(share / name) == ["lock"] for name in locks)


@pytest.mark.parametrize("removed", ["a", "a/b", "a/b/c"])
def test_mkdir_p_makes_again_what_another_client_removed(share, mount, removed):
    for _ in range(3):
        run("mkdir", "-p", mount / "a/b/c")
        assert (share / "a/b/c").is_dir()
        shutil.rmtree(share / removed)


def test_mkdir_p_makes_again_what_another_client_moved_aside(share, mount):
    for number in range(3):
        run("mkdir", "-p", mount / "a/b")
        (mount / "a/b/f").write_text(str(number))
        os.rename(share / "a", share / f"old{number}")
    for number in range(3):
        assert snapshot(share / f"old{number}/b") == {"f": b"%d" % number}


def test_a_file_that_another_client_removed_is_made_again_by_a_plain_open(share, mount):
    for mode in "wawa":
        with open(mount / "f", mode) as file:
            file.write("data")
        assert snapshot(share) == {"f": b"data"}
        (share / "f").unlink()

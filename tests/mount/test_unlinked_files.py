"""A file that is unlinked while open stays usable, and blocks no delete (P7)."""

import errno
import mmap
import os
from pathlib import Path

import pytest

from lab import ALICE, listing, make_files, run, run_as, wait_until
from lab.files import error_of


def wait_until_only(share, names):
    """The kernel reports a last close after close() has returned."""

    def present():  # os.walk() lets a name vanish under it
        found = [Path(top, name) for top, dirs, files in os.walk(share) for name in dirs + files]
        return sorted(str(path.relative_to(share)) for path in found)

    wait_until(lambda: present() == names, "the stand-in to go")


def test_it_is_usable_and_unlisted_until_the_last_close(share, mount):
    (mount / "f").write_bytes(b"before")
    with open(mount / "f", "r+b", buffering=0) as second:
        with open(mount / "f", "r+b", buffering=0) as first:
            (mount / "f").unlink()
            (share / "theirs").touch()  # so that the listing comes from the server
            assert listing(mount) == ["theirs"] and not (mount / "f").exists()
            os.pwrite(first.fileno(), b" and after", 6)
        os.fchmod(second.fileno(), 0o600)
        os.ftruncate(second.fileno(), 10)
        os.fsync(second.fileno())
        os.posix_fadvise(second.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert second.read() == b"before and"
        assert os.fstat(second.fileno()).st_nlink == 0
    wait_until_only(share, ["theirs"])


def test_its_name_can_be_used_again(share, mount):
    with open(mount / "f", "w+b", buffering=0) as old:
        (mount / "f").unlink()
        (mount / "f").write_bytes(b"new")
        old.write(b"old data")
    wait_until_only(share, ["f"])
    assert (share / "f").read_bytes() == b"new"


def test_a_file_that_is_renamed_over_stays_readable(share):
    (share / "f").write_bytes(b"old")
    (share / "g").write_bytes(b"new")
    mount = share.mount()
    with open(mount / "f", "rb") as old:
        os.rename(mount / "g", mount / "f")
        assert listing(mount) == ["f"]
        assert (old.read(), (mount / "f").read_bytes()) == (b"old", b"new")
    wait_until_only(share, ["f"])


def test_unlinking_one_of_two_links_keeps_the_other(share, mount):
    with open(mount / "a", "wb") as file:
        os.link(mount / "a", mount / "b")
        (mount / "a").unlink()
        file.write(b"data")
    wait_until_only(share, ["b"])
    assert (share / "b").read_bytes() == b"data"


@pytest.mark.parametrize("others", [0, 50], ids=["alone", "in bulk"])
def test_rm_r_removes_the_directories_above_a_mapped_file(share, others):
    make_files(share / "d/e", others, prefix="a")
    (share / "d/e/f").write_bytes(b"x" * 8192)
    make_files(share / "d/e", others, prefix="z")
    mount = share.mount()
    with open(mount / "d/e/f", "r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as mapped:
        run("rm", "-r", mount / "d")
        assert not (share / "d").exists() and listing(mount) == []
        assert mapped[:] == b"x" * 8192
        mapped[4096:4101] = b"still"
        mapped.flush()
        assert os.pread(file.fileno(), 5, 4096) == b"still"
    wait_until_only(share, [])


def test_moving_a_stand_in_up_shows_it_to_nobody_new(share):
    (share / "private").mkdir(mode=0o700)
    (share / "private/f").write_bytes(b"secret")
    mount = share.mount()
    with open(mount / "private/f", "rb") as file:
        run("rm", "-r", mount / "private")
        assert run("grep", "-rs", "secret", share, user=ALICE, check=False).stdout == ""
        assert file.read() == b"secret"
    wait_until_only(share, [])


@pytest.mark.backends("nfs")
def test_rmdir_gives_ebusy_when_the_stand_in_cannot_be_moved(share):
    """The directory above takes no new names, which its modes do not tell."""
    (share / "parent/d").mkdir(parents=True)
    (share / "parent/d/f").write_bytes(b"data")
    share.make_undeletable("parent")
    mount = share.mount()
    with open(mount / "parent/d/f", "rb") as file:
        (mount / "parent/d/f").unlink()
        assert error_of(os.rmdir, mount / "parent/d") == errno.EBUSY
        assert file.read() == b"data"
    wait_until_only(share, ["parent", "parent/d"])


def test_an_ordinary_user_can_remove_a_tree_with_an_open_file(share):
    os.chmod(share, 0o777)
    mount = share.mount()

    def work():
        (mount / "d").mkdir()
        with open(mount / "d/f", "w+b", buffering=0) as file:
            run("rm", "-r", mount / "d")
            file.write(b"data")
            os.fsync(file.fileno())
            return os.pread(file.fileno(), 4, 0)

    assert run_as(ALICE, work) == b"data"
    wait_until_only(share, [])


@pytest.mark.backends("nfs")
def test_another_clients_stand_in_is_listed_and_left_alone(share, mount):
    other = share.second_mount()
    (other / "d").mkdir()
    with open(other / "d/f", "w+b", buffering=0) as file:
        (other / "d/f").unlink()
        assert len(listing(share / "d")) == 1
        assert listing(mount / "d") == listing(share / "d")
        assert error_of(os.rmdir, mount / "d") == errno.ENOTEMPTY
        file.write(b"data")
        os.fsync(file.fileno())
    wait_until_only(share, ["d"])

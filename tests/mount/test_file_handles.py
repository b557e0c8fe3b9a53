"""Files that are reached without a name: by a handle, or as O_TMPFILE makes them."""

import ctypes
import errno
import os
import stat
import struct

import pytest

from lab import ALICE, BOB, listing, make_files, run, run_as, wait_until
from lab.control import briskctl, status
from lab.files import error_of, fails_with
from lab.namespaces import checked, libc

AT_FDCWD, HANDLE_ROOM = -100, 128


def handle_of(path):
    handle = ctypes.create_string_buffer(struct.pack("I", HANDLE_ROOM), 8 + HANDLE_ROOM)
    mount_id = ctypes.c_int()
    checked(libc.name_to_handle_at(AT_FDCWD, os.fsencode(path), handle, ctypes.byref(mount_id), 0))
    return handle.raw


def open_handle(mount, handle, flags=os.O_RDONLY):
    top = os.open(mount, os.O_RDONLY)
    try:
        return checked(libc.open_by_handle_at(top, handle, flags))
    finally:
        os.close(top)


def read_handle(mount, handle):
    with open(open_handle(mount, handle)) as file:
        return file.read()


def node_id(handle):
    return handle[8:16]


def link_descriptor(descriptor, path):
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)


@pytest.fixture
def unnamed_files(share):
    if share.is_on_kernel_nfs():
        pytest.skip("the source has no O_TMPFILE")


def test_a_handle_follows_its_file(share, mount):
    (mount / "d").mkdir()
    (mount / "d/f").write_text("old")
    file, directory = handle_of(mount / "d/f"), handle_of(mount / "d")
    (mount / "d/f").rename(mount / "d/g")
    (mount / "d/f").write_text("other")
    assert read_handle(mount, file) == "old" and handle_of(mount / "d/g") == file
    with open(open_handle(mount, file, os.O_WRONLY | os.O_TRUNC), "w") as opened:
        opened.write("new")
    assert (share / "d/g").read_text() == "new"
    opened = open_handle(mount, directory)
    assert sorted(os.listdir(opened)) == ["f", "g"]
    os.close(opened)


def test_a_handle_is_stale_when_its_node_id_is_another_files(mount):
    (mount / "f").write_text("old")
    old = handle_of(mount / "f")
    (mount / "f").unlink()
    names = (f"new{number}" for number in range(1000))

    def id_is_used_again():
        path = mount / next(names)
        path.write_text("new")
        return node_id(handle_of(path)) == node_id(old)

    wait_until(id_is_used_again, "a new file to get the id")
    assert error_of(read_handle, mount, old) == errno.ESTALE


@pytest.mark.backends("local", "nfs3")
def test_a_handle_is_stale_on_the_next_mount(share, mount):
    (mount / "a").write_text("a")
    old = handle_of(mount / "a")
    assert mount.unmount() == 0
    again = share.mount()
    (again / "b").write_text("b")
    assert node_id(handle_of(again / "b")) == node_id(old)
    assert error_of(read_handle, again, old) == errno.ESTALE


@pytest.mark.backends("local")
def test_a_handle_is_stale_once_its_file_has_left_the_cache(share):
    (share / "d").mkdir()
    (share / "d/f").write_text("old")
    make_files(share / "many", 3000)
    mount = share.mount("cache_size=64K")
    handle = handle_of(mount / "d/f")

    def is_stale():
        run("ls", "-l", mount / "many")
        try:
            assert read_handle(mount, handle) == "old"
        except OSError as error:
            assert error.errno == errno.ESTALE
            return True

    wait_until(is_stale, "the file to be evicted")
    assert read_handle(mount, handle_of(mount / "d/f")) == "old"


@pytest.mark.every_mode(permissions="kernel")
def test_a_handle_never_leads_to_what_another_client_put_in_its_place(share, mount):
    other = share.second_mount()

    def replace(text):
        (other / "new").write_text(text)
        (other / "new").rename(other / "f")

    replace("0")
    for version in range(1, 6):
        assert (mount / "f").read_text() == str(version - 1)
        replace("between")
        handle = handle_of(mount / "f")
        replace(str(version))
        try:
            assert read_handle(mount, handle) != str(version)
        except OSError as error:
            assert error.errno == errno.ESTALE


@pytest.mark.backends("local")
@pytest.mark.every_mode
def test_an_unnamed_file_shows_only_once_it_is_linked(unnamed_files, share, mount):
    (share / "d").mkdir()
    os.chown(share / "d", ALICE.uid, ALICE.gid)

    def write_and_link():
        with open(os.open(mount / "d", os.O_TMPFILE | os.O_RDWR, 0o666), "w+") as file:
            print("whole", file=file, flush=True)
            os.fsync(file.fileno())
            assert os.fstat(file.fileno()).st_nlink == 0 and listing(share / "d") == []
            with open(f"/proc/self/fd/{file.fileno()}") as again:
                assert again.read() == "whole\n"
            assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o644
            os.fchmod(file.fileno(), 0o640)
            assert listing(mount / "d") == []
            link_descriptor(file.fileno(), mount / "d/f")
            assert os.fstat(file.fileno()).st_nlink == 1
            assert os.fstat(file.fileno()).st_ino == os.stat(mount / "d/f").st_ino
            print("more", file=file)

    run_as(ALICE, write_and_link)
    for top in (share, mount):
        found = os.stat(top / "d/f")
        assert (found.st_uid, stat.S_IMODE(found.st_mode)) == (ALICE.uid, 0o640)
        assert listing(top / "d") == ["f"] and (top / "d/f").read_text() == "whole\nmore\n"
    assert run_as(BOB, error_of, os.open, mount / "d", os.O_TMPFILE | os.O_RDWR) == errno.EACCES


@pytest.mark.backends("local")
def test_an_unnamed_file_replaces_nothing_and_leaves_nothing(unnamed_files, lab, share, mount):
    (mount / "taken").write_text("kept")
    with open(os.open(mount, os.O_TMPFILE | os.O_WRONLY), "w") as file:
        print("lost", file=file, flush=True)
        with fails_with(errno.EEXIST):
            link_descriptor(file.fileno(), mount / "taken")
        briskctl(lab, "sync", mount)
        briskctl(lab, "refresh", mount)
    with open(os.open(mount, os.O_TMPFILE | os.O_WRONLY | os.O_EXCL), "w") as file:
        with fails_with(errno.ENOENT):
            link_descriptor(file.fileno(), mount / "never")
    wait_until(lambda: status(lab, mount)["files"]["open"] == 0, "the files to be closed")
    assert listing(share) == ["taken"] and (share / "taken").read_text() == "kept"


@pytest.mark.backends("nfs")
def test_nfs_has_no_unnamed_files(mount):
    assert error_of(os.open, mount, os.O_TMPFILE | os.O_RDWR) == errno.EOPNOTSUPP

"""fallocate(), SEEK_DATA, SEEK_HOLE and copy_file_range()."""

import ctypes
import errno
import mmap
import os
import random
import struct

import pytest

from lab import ALICE, run, run_as, wait_until
from lab.control import status
from lab.files import error_of
from lab.locks import open_file

MIB = 1 << 20
KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 1, 2, 16
PUNCH = PUNCH_HOLE | KEEP_SIZE
WITH_HOLES = ("local", "nfs4.2")

libc = ctypes.CDLL(None, use_errno=True)


def fallocate(file, mode, offset, length):
    """Unlike posix_fallocate(), it never falls back to writing."""
    if libc.fallocate(file.fileno(), mode, ctypes.c_int64(offset), ctypes.c_int64(length)):
        raise OSError(ctypes.get_errno(), "fallocate")


def seek(file, offset, whence):
    return os.lseek(file.fileno(), offset, whence)


def read_all(file):
    return os.pread(file.fileno(), 64 * MIB, 0)


def cached_mode(file):
    """Asks statx() for the mode alone, which the kernel answers from its cache if it can."""
    found, empty_path, mode_only = ctypes.create_string_buffer(256), 0x1000, 2
    assert libc.statx(file.fileno(), b"", empty_path, mode_only, found) == 0
    return struct.unpack_from("H", found, 28)[0] & 0o7777


def copy(source, target, length, source_offset=0, offset=0):
    """Returns how much there was to copy."""
    done = 0
    while count := os.copy_file_range(
        source.fileno(), target.fileno(), length - done, source_offset + done, offset + done
    ):
        done += count
    return done


@pytest.fixture
def holes(share):
    """Skips the test unless the backend can make and find holes."""
    if share.backend not in WITH_HOLES:
        pytest.skip("this protocol has no holes")
    if share.is_nfs:
        return
    with open_file(share / "probe", "wb") as probe:
        if error_of(fallocate, probe, PUNCH, 0, 1) == errno.EOPNOTSUPP:
            pytest.skip("the share's file system has no holes")
    (share / "probe").unlink()


@pytest.mark.backends(*WITH_HOLES)
def test_allocating_extends_a_file_and_keeps_its_data(holes, share, mount):
    with open_file(mount / "f", "a+b") as file:
        file.write(b"data")
        fallocate(file, 0, 0, MIB)
        assert os.fstat(file.fileno()).st_size == (share / "f").stat().st_size == MIB
        assert (share / "f").stat().st_blocks * 512 >= MIB
        fallocate(file, 0, 0, 2)
        file.write(b"end")
        assert read_all(file) == b"data".ljust(MIB, b"\0") + b"end"
    assert (share / "f").read_bytes() == b"data".ljust(MIB, b"\0") + b"end"


@pytest.mark.backends(*WITH_HOLES)
def test_a_punch_takes_earlier_writes_and_spares_later_ones(holes, share, mount):
    with open_file(mount / "f", "w+b") as file, open_file(mount / "f", "rb") as reader:
        file.write(b"x" * 3 * MIB)
        assert read_all(reader) == b"x" * 3 * MIB
        os.pwrite(file.fileno(), b"earlier", MIB + 10)
        fallocate(file, PUNCH, MIB, MIB)
        os.pwrite(file.fileno(), b"later", MIB)
        expected = b"x" * MIB + b"later".ljust(MIB, b"\0") + b"x" * MIB
        assert read_all(reader) == expected
    assert (share / "f").read_bytes() == expected
    assert (share / "f").stat().st_blocks * 512 < 3 * MIB


@pytest.mark.backends(*WITH_HOLES)
def test_seeking_finds_holes_and_data_that_is_not_written_out_yet(holes, mount):
    with open_file(mount / "f", "wb") as file:
        file.truncate(16 * MIB)
        os.pwrite(file.fileno(), b"x" * 2 * MIB, 4 * MIB)
        assert seek(file, 0, os.SEEK_DATA) == 4 * MIB
        assert seek(file, 0, os.SEEK_HOLE) == 0
        assert seek(file, 4 * MIB, os.SEEK_HOLE) == 6 * MIB
        assert error_of(seek, file, 6 * MIB, os.SEEK_DATA) == errno.ENXIO


def test_pages_of_a_mapping_are_not_taken_for_a_hole(share):
    mount = share.mount("nopassthrough" if share.backend == "local" else "")
    with open_file(mount / "f", "w+b") as file:
        file.truncate(4 * MIB)
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[2 * MIB] = 1
            assert seek(file, 2 * MIB, os.SEEK_DATA) == 2 * MIB


def test_every_file_ends_in_a_hole(mount):
    with open_file(mount / "f", "wb") as file:
        file.write(b"unwritten")
        assert (seek(file, 3, os.SEEK_DATA), seek(file, 3, os.SEEK_HOLE)) == (3, 9)
        for offset in (9, 10, -1):
            assert error_of(seek, file, offset, os.SEEK_DATA) == errno.ENXIO
            assert error_of(seek, file, offset, os.SEEK_HOLE) == errno.ENXIO


def test_a_mode_is_done_or_refused_whole(share, mount):
    with open_file(mount / "f", "w+b") as file:
        for mode, done in {KEEP_SIZE: b"data", ZERO_RANGE: b"d\0\0a", PUNCH: b"d\0\0a"}.items():
            os.pwrite(file.fileno(), b"data", 0)
            error = error_of(fallocate, file, mode, 1, 2)
            assert error in (None, errno.EOPNOTSUPP)
            assert error or share.backend in WITH_HOLES
            assert read_all(file) == (b"data" if error else done)


def test_a_copy_sees_unwritten_data_and_replaces_cached_pages(share, mount):
    data = random.Random(1).randbytes(9 * MIB + 5)
    with open_file(mount / "from", "w+b") as source, open_file(mount / "to", "w+b") as target:
        target.write(b"x" * MIB)
        assert read_all(target) == b"x" * MIB
        source.write(data)
        os.pwrite(target.fileno(), b"earlier", 100)
        assert copy(source, target, 16 * MIB, 3, 10) == len(data) - 3
        os.pwrite(target.fileno(), b"later", 10)
        expected = b"x" * 10 + b"later" + data[8:]
        assert os.fstat(target.fileno()).st_size == len(expected)
        assert read_all(target) == expected
    assert (share / "to").read_bytes() == expected


def test_a_copy_within_one_file_that_has_lost_its_name(mount):
    with open_file(mount / "f", "w+b") as file:
        file.write(b"abcdef")
        (mount / "f").unlink()
        assert copy(file, file, 3, 0, 8) == 3
        assert read_all(file) == b"abcdef\0\0abc"


def test_a_copy_between_two_users_files_runs_as_each_opener(share, mount):
    os.chmod(share, 0o777)
    (mount / "secret").write_bytes(b"root's")
    (mount / "secret").chmod(0o600)

    def copy_as_alice(source):
        with open_file(mount / "copy", "wb") as target:
            return copy(source, target, 100)

    with open_file(mount / "secret", "rb") as source:
        assert run_as(ALICE, copy_as_alice, source) == 6
    assert (share / "copy").read_bytes() == b"root's"


@pytest.mark.parametrize("how", ["copy", "punch"])
def test_changing_a_range_clears_the_setuid_bit(request, share, how):
    if how == "punch":
        request.getfixturevalue("holes")
    (share / "f").write_bytes(b"program")
    os.chown(share / "f", ALICE.uid, ALICE.gid)
    (share / "f").chmod(0o4755)
    mount = share.mount("nopassthrough" if share.backend == "local" else "")

    def change():
        with open_file(mount / "f") as file:
            copy(file, file, 2, 0, 4) if how == "copy" else fallocate(file, PUNCH, 0, 2)
            return cached_mode(file)

    assert run_as(ALICE, change) == 0o755
    assert (share / "f").stat().st_mode & 0o7777 == 0o755


def test_cp_copies_a_sparse_file(share, mount):
    with open_file(share / "from", "wb") as file:
        os.pwrite(file.fileno(), b"data", 4 * MIB)
        file.truncate(12 * MIB)
    run("cp", mount / "from", mount / "to")
    assert (share / "to").read_bytes() == (share / "from").read_bytes()


@pytest.mark.backends("local")
def test_a_local_copy_goes_in_pieces(share, mount):
    """The kernel's fallback would do it all at once."""
    (share / "from").write_bytes(b"x" * 20 * MIB)
    with open_file(mount / "from", "rb") as source, open_file(mount / "to", "wb") as target:
        assert os.copy_file_range(source.fileno(), target.fileno(), 20 * MIB) == 8 * MIB


@pytest.mark.backends("nfs3", "nfs4.0", "nfs4.1")
def test_what_the_protocol_lacks_costs_no_call(share, mount, link):
    (share / "f").write_bytes(b"data")
    with open_file(mount / "f") as file:
        os.fstat(file.fileno())
        with link.counting() as calls:
            assert error_of(fallocate, file, 0, 0, MIB) == errno.EOPNOTSUPP
            assert seek(file, 0, os.SEEK_HOLE) == 4
        assert calls.total == 0, calls


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("size", [10, 4097, 3 * 4096])
@pytest.mark.parametrize("call", ["copy_file_range", "sendfile"])
def test_a_copy_gets_all_that_another_client_has_appended(share, mount, call, size):
    """These calls go by the kernel's size of the source, and an open does not make it ask again."""
    (share / "f").write_bytes(b"x" * 5)
    assert (mount / "f").read_bytes() == b"x" * 5
    with open(share.second_mount() / "f", "ab") as theirs:
        theirs.write(b"x" * (size - 5))
    source = os.open(mount / "f", os.O_RDONLY)
    with open_file(mount / "copy", "wb") as copy:
        if call == "sendfile":
            assert os.sendfile(copy.fileno(), source, None, MIB) == size
        else:
            assert os.copy_file_range(source, copy.fileno(), MIB) == size
    assert os.pread(source, MIB, 0) == (share / "copy").read_bytes() == b"x" * size
    os.close(source)


@pytest.mark.backends("nfs")
def test_opening_a_file_that_has_grown_leaves_its_pages_in_a_pipe_alone(lab, share, mount):
    (share / "f").write_bytes(b"old")
    reader, writer = os.pipe()
    with open_file(mount / "f", "rb"):
        with open(share.second_mount() / "f", "ab") as theirs:
            theirs.write(b"new")
        with open_file(mount / "f", "rb") as file:
            assert file.read() == b"oldnew"
            assert os.sendfile(writer, file.fileno(), 0, 6) == 6
    wait_until(lambda: status(lab, mount)["files"]["open"] == 0, "the closes")
    assert (mount / "f").read_bytes() == os.read(reader, 6) == b"oldnew"
    os.close(reader)
    os.close(writer)

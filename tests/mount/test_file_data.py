"""What is written is what is read, here, on the server and by other clients."""

import errno
import fcntl
import mmap
import os
import random
import shutil

import pytest

from lab import Background, at_once, run, wait_until
from lab.control import status
from lab.files import error_of

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


@pytest.mark.parametrize("options", ["", "rsize=4096,wsize=4096,nconnect=3"])
@pytest.mark.backends("nfs")
def test_a_file_of_many_transfers_arrives_whole(share, options):
    data = noise(3 * MIB + 1)
    mount = share.mount(options)
    (mount / "out").write_bytes(data)
    assert (share / "out").read_bytes() == data
    (share / "in").write_bytes(data)
    assert (mount / "in").read_bytes() == data


def test_sizes_around_every_boundary(share, mount):
    for size in [0, 1, *(edge + step for edge in (4096, 1 << 18, MIB) for step in (-1, 0, 1))]:
        data = noise(size, size)
        (mount / f"out{size}").write_bytes(data)
        assert (share / f"out{size}").read_bytes() == data
        (share / f"in{size}").write_bytes(data)
        assert (mount / f"in{size}").read_bytes() == data


@pytest.mark.slow
def test_a_file_larger_than_the_write_buffer(share, mount):
    block = noise(MIB)
    with open(mount / "f", "wb") as file:
        for number in range(80):
            file.write(block[number:] + block[:number])
    with open(share / "f", "rb") as file:
        for number in range(80):
            assert file.read(MIB) == block[number:] + block[:number]
        assert file.read() == b""


def test_unwritten_data_shows_in_reads_sizes_and_listings(mount):
    with open(mount / "f", "wb", buffering=0) as writer:
        writer.write(b"abc")
        os.pwrite(writer.fileno(), b"xyz", 10000)
        assert os.fstat(writer.fileno()).st_size == 10003
        assert [entry.stat().st_size for entry in os.scandir(mount)] == [10003]
        assert (mount / "f").read_bytes() == b"abc" + bytes(9997) + b"xyz"


def test_appends_by_several_processes_lose_nothing(share, mount):
    def append(letter):
        with open(mount / "log", "ab", buffering=0) as log:
            for number in range(100):
                log.write(f"{letter}{number}\n".encode())

    for process in [Background(append, letter) for letter in "abc"]:
        process.result()
    lines = (share / "log").read_text().split()
    for letter in "abc":
        assert [line for line in lines if line[0] == letter] == [f"{letter}{n}" for n in range(100)]
    assert (mount / "log").read_text().split() == lines


def misreads_in_one_page(path, prepare=lambda file, offset: None):
    def misread(offset):
        wrong = 0
        for serial in range(1, 151):
            with open(path, "r+b", buffering=0) as file:
                prepare(file, offset)
                os.pwrite(file.fileno(), serial.to_bytes(4, "big"), offset)
                wrong += os.pread(file.fileno(), 4, offset) != serial.to_bytes(4, "big")
        return wrong

    return sum(at_once(misread, range(0, 24, 4)))


def test_processes_that_share_a_page_each_read_their_own_writes(share, mount):
    (share / "f").write_bytes(bytes(100))
    assert misreads_in_one_page(mount / "f") == 0


@pytest.mark.backends("nfs4")
def test_they_do_so_under_record_locks(share, mount):
    (share / "f").write_bytes(bytes(100))

    def lock(file, offset):
        fcntl.lockf(file, fcntl.LOCK_EX, 4, offset)

    assert misreads_in_one_page(mount / "f", lock) == 0


@pytest.mark.backends("nfs4")
@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_they_do_so_after_a_truncation(share, mount, mode):
    (share / "f").write_bytes(bytes(200))
    with open(mount / "f", mode, buffering=0) as held:
        if mode == "r+b":
            held.truncate(0)
        held.write(bytes(100))
        assert misreads_in_one_page(mount / "f") == 0


@pytest.mark.parametrize("truncate", [0, os.O_TRUNC])
def test_a_linked_file_is_read_to_its_new_end_after_a_write_here(lab, share, truncate):
    (share / "f").write_bytes(b"000")
    os.link(share / "f", share / "g")
    mount = share.mount("permissions=server")
    os.stat(mount / "g"), os.stat(mount / "f")
    with open(os.open(mount / "f", os.O_RDWR | truncate), "r+b", buffering=0) as file:
        file.write(b"000")
        os.pread(file.fileno(), 100, 0)
        os.pwrite(file.fileno(), b"1", 0)
    wait_until(lambda: status(lab, mount)["files"]["open"] == 0, "the file to be released")
    with open(share / "f", "ab") as file:
        file.write(b"added")
    # Python's open() would call fstat, which brings the size.
    fd = os.open(mount / "f", os.O_RDONLY)
    contents = os.read(fd, 100)
    os.close(fd)
    assert contents == b"100added"


def test_an_append_follows_what_another_client_added(share, mount):
    for top, text in [(mount, "one "), (share, "two "), (mount, "three")]:
        with open(top / "log", "a") as log:
            log.write(text)
    assert (share / "log").read_text() == (mount / "log").read_text() == "one two three"


def test_truncating_cuts_unwritten_data_and_extends_with_zeros(share, mount):
    with open(mount / "f", "w+b", buffering=0) as file:
        file.write(b"x" * 9000)
        file.truncate(3)
        os.truncate(mount / "f", 6)
        os.pwrite(file.fileno(), b"y", 7)
        assert os.pread(file.fileno(), 100, 0) == b"xxx\0\0\0\0y"
    assert (share / "f").read_bytes() == b"xxx\0\0\0\0y"
    with open(mount / "f", "wb"):
        assert (share / "f").stat().st_size == 0


def test_a_file_made_read_only_by_its_creation_can_be_written(share, mount):
    fd = os.open(mount / "f", os.O_WRONLY | os.O_CREAT, 0o444)
    os.write(fd, b"content")
    os.close(fd)
    assert (share / "f").read_bytes() == b"content"


def test_times_set_after_writing_stay(share, mount):
    with open(mount / "f", "wb", buffering=0) as file:
        file.write(noise(MIB))
        os.utime(file.fileno(), (1000, 2000))
    assert (share / "f").stat().st_mtime == (mount / "f").stat().st_mtime == 2000


def test_the_time_after_a_close_is_the_servers(share, mount):
    (share / "f").write_text("old")
    os.utime(share / "f", (1000, 2000))
    with open(mount / "f", "r+") as file:
        file.write("new")
    assert (mount / "f").stat().st_mtime_ns == (share / "f").stat().st_mtime_ns > 2000 * 10**9


def test_a_shared_mapping_is_written_back(share, mount):
    data = bytearray(noise(5 * 4096 + 100))
    (mount / "f").write_bytes(data)
    # Pages must land in their places, although the file is open for appending.
    fd = os.open(mount / "f", os.O_RDWR | os.O_APPEND)
    with mmap.mmap(fd, 0) as pages:
        pages[4090:4100] = data[4090:4100] = b"0123456789"
        pages.flush()
        assert (share / "f").read_bytes() == data
        os.close(fd)
        pages[-3:] = data[-3:] = b"end"
    assert (mount / "f").read_bytes() == data
    wait_until(lambda: (share / "f").read_bytes() == data, "the last page")


def test_a_program_runs_from_the_mount(mount):
    shutil.copy(shutil.which("echo"), mount / "echo")
    assert run(mount / "echo", "hello").stdout == "hello\n"


@pytest.mark.parametrize("sync", [os.fsync, os.fdatasync])
def test_synced_data_is_on_the_server_whichever_descriptor_synced_it(share, mount, sync):
    data = noise(MIB + 5)
    with open(mount / "f", "wb", buffering=0) as writer, open(mount / "f", "rb") as reader:
        writer.write(data)
        sync(reader.fileno())
        assert (share / "f").read_bytes() == data


@pytest.mark.parametrize("flag", ["O_SYNC", "O_DSYNC", "O_DIRECT"])
def test_some_open_flags_write_through(share, mount, flag):
    with mmap.mmap(-1, 4096) as aligned:
        aligned.write(noise(4096))
        fd = os.open(mount / "f", os.O_WRONLY | os.O_CREAT | getattr(os, flag))
        os.write(fd, aligned)
        on_server = (share / "f").read_bytes()
        os.close(fd)
    assert on_server == noise(4096)


def test_data_reaches_the_server_while_the_file_stays_open(share, mount):
    with open(mount / "f", "wb", buffering=0) as file:
        file.write(b"a line\n")
        wait_until(lambda: (share / "f").read_bytes() == b"a line\n", "the write")


def test_a_file_is_whole_when_a_rename_publishes_it(share, mount):
    with open(mount / "new", "wb", buffering=0) as file:
        file.write(b"version 2")
        os.rename(mount / "new", mount / "f")
        assert (share / "f").read_bytes() == b"version 2"


def test_holes_stay_holes_beyond_four_gigabytes(share, mount):
    far = 5 << 30
    with open(mount / "f", "wb", buffering=0) as file:
        os.pwrite(file.fileno(), b"far", far)
    on_server = (share / "f").stat()
    assert on_server.st_size == far + 3 and on_server.st_blocks * 512 < 8 * MIB
    with open(mount / "f", "rb") as file:
        assert os.pread(file.fileno(), 100, far - 2) == b"\0\0far"
        assert os.pread(file.fileno(), 4, 1 << 32) == bytes(4)


def test_an_open_sees_what_another_client_has_closed(share, mount):
    other = share.second_mount()
    for number, size in enumerate([100, 300000, 300001, 5, 0, 4096]):
        writer, reader = (other, mount) if number % 3 else (mount, other)
        (writer / "f").write_bytes(noise(size, number))
        assert (reader / "f").read_bytes() == noise(size, number)


def test_opens_at_once_all_see_what_another_client_has_added(share, mount):
    def read_once(_):
        with open(mount / "f", "rb", buffering=0) as file:
            return len(file.read(4096))

    for size in range(1, 151):
        with open(share / "f", "ab") as file:
            file.write(b"x")
        assert at_once(read_once, range(6)) == [size] * 6


def test_an_open_sees_a_rewrite_of_the_same_size(share, mount):
    (share / "f").write_bytes(b"0")
    for number in range(1, 10):
        assert (mount / "f").read_bytes() == b"%d" % (number - 1)
        with open(share / "f", "r+b") as file:
            file.write(b"%d" % number)


@pytest.mark.export("small")
@pytest.mark.parametrize("finish", ["close", "fsync"])
def test_a_full_disk_is_reported(share, mount, finish):
    fd = os.open(mount / "f", os.O_WRONLY | os.O_CREAT)
    with open(share / "filler", "wb", buffering=0) as filler:
        # ext4 may refuse a large write whole, and still have room for a small one.
        for size in (MIB, 4096):
            while not error_of(filler.write, bytes(size)):
                os.fsync(filler.fileno())
    errors = [error_of(os.write, fd, bytes(10000))]
    if finish == "fsync":
        errors.append(error_of(os.fsync, fd))
    at_close = error_of(os.close, fd)
    assert errno.ENOSPC in (errors if finish == "fsync" else errors + [at_close])
    assert (mount / "f").read_bytes() == b""

    os.unlink(mount / "filler")
    # Where `share` is itself a FUSE mount, the filler's descriptor is closed a moment late.
    wait_until(lambda: os.statvfs(mount).f_bavail > 0, "the filler's space")
    (mount / "f").write_bytes(b"room again")
    assert (share / "f").read_bytes() == b"room again"


@pytest.mark.export("small")
def test_a_copy_that_does_not_fit_fails(mount):
    result = run("dd", "if=/dev/zero", f"of={mount / 'f'}", "bs=64k", "count=100", check=False)
    os.unlink(mount / "f")  # removed behind the server's back, it would keep its space
    assert result.returncode != 0 and "No space left" in result.stderr


@pytest.mark.backends("nfs")
@pytest.mark.reads_ahead
def test_a_big_file_is_written_and_read_with_many_calls_in_flight(share, mount, link):
    data = noise(4 * MIB)
    (share / "in").write_bytes(data)
    link.set_round_trip(ms=20)
    (mount / "out").write_bytes(data)
    assert (mount / "in").read_bytes() == data
    assert link.most_in_flight("write") >= 4 and link.most_in_flight("read") >= 4
    assert 1 <= link.counts()["commit"] < link.counts()["write"] / 2


@pytest.mark.backends("nfs")
def test_metadata_does_not_wait_for_held_writes(share, mount, link):
    with link.hold_reply("write", count=None) as held:
        writer = Background((mount / "big").write_bytes, noise(4 * MIB))
        held.wait()
        (mount / "small").touch()
        (mount / "small").unlink()
        assert os.listdir(mount) == ["big"] and not writer.done()
    writer.result()
    assert (share / "big").read_bytes() == noise(4 * MIB)


@pytest.mark.parametrize("look", ["listing", "lookup"])
def test_an_appender_keeps_its_position_when_its_file_is_looked_at(share, mount, look):
    """The kernel takes the size from a reply even if it may not keep that reply's attributes."""
    with open(mount / "f", "ab", buffering=0) as file:
        for number in range(1, 4):
            file.write(b"data")
            assert file.tell() == 4 * number
            if look == "listing":
                os.listdir(mount)
            else:
                with pytest.raises(FileExistsError):
                    os.mkdir(mount / "f")
    assert (share / "f").read_bytes() == b"data" * 3

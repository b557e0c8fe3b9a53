"""Making trees of files, and reading directories one system call at a time."""

import contextlib
import ctypes
import mmap
import os
import stat
import struct
from collections import namedtuple
from pathlib import Path

from .namespaces import checked, libc

Entry = namedtuple("Entry", "name inode next_offset type")


def make_files(directory, count, prefix="f", content=b""):
    """Makes the directory if need be, and files f0000000... in it. Returns their names, sorted."""
    os.makedirs(directory, exist_ok=True)
    names = [f"{prefix}{number:07}" for number in range(count)]
    parent = os.open(directory, os.O_PATH)
    try:
        for name in names:
            file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=parent)
            if content:
                os.write(file, content)
            os.close(file)
    finally:
        os.close(parent)
    return names


def make_tree(directory, depth, branching, files):
    """Directories d0... nested `depth` deep, with `files` files in each of the deepest."""
    make_files(directory, 0 if depth else files)
    for number in range(branching if depth else 0):
        make_tree(Path(directory, f"d{number}"), depth - 1, branching, files)


def replace(path, content):
    """Renames a new file over the name."""
    Path(f"{path}.next").write_text(content)
    os.rename(f"{path}.next", path)


def listing(directory):
    """The names from one pass, sorted; a repeated name stays repeated."""
    return sorted(os.listdir(directory))


def snapshot(directory):
    """{relative path: contents, link target or file type} for everything below a directory."""
    found = {}
    for entry in list(os.scandir(directory)):
        # Not entry.stat(), during which Python 3.9 runs no thread of a scripted server.
        mode = os.lstat(entry).st_mode
        if stat.S_ISREG(mode):
            found[entry.name] = Path(entry).read_bytes()
        elif stat.S_ISLNK(mode):
            found[entry.name] = os.readlink(entry)
        else:
            found[entry.name] = stat.S_IFMT(mode)
        if stat.S_ISDIR(mode):
            found.update({f"{entry.name}/{path}": it for path, it in snapshot(entry).items()})
    return found


@contextlib.contextmanager
def fails_with(number):
    try:
        yield
    except OSError as error:
        assert error.errno == number, error
    else:
        raise AssertionError(f"it did not fail with errno {number}")


def error_of(function, *arguments):
    """The errno with which a call fails, or None."""
    try:
        function(*arguments)
    except OSError as error:
        return error.errno
    return None


class Directory:
    """An open directory, read with getdents and a buffer of a chosen size."""

    def __init__(self, path, buffer_size=32768):
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._buffer = ctypes.create_string_buffer(buffer_size)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.fd)

    def entries(self):
        """The result of one system call, with "." and ".."; empty at the end."""
        size = checked(libc.getdents64(self.fd, self._buffer, ctypes.c_size_t(len(self._buffer))))
        data, position, found = ctypes.string_at(self._buffer, size), 0, []
        while position < size:
            inode, next_offset, length, kind = struct.unpack_from("QqHB", data, position)
            start = position + 19
            name = os.fsdecode(data[start : data.index(0, start)])
            found.append(Entry(name, inode, next_offset, kind))
            position += length
        return found

    def batch(self):
        """The next few names, without "." and ".."; empty at the end."""
        while entries := self.entries():
            if names := [entry.name for entry in entries if entry.name not in (".", "..")]:
                return names
        return []

    def rest(self):
        return [name for batch in iter(self.batch, []) for name in batch]

    def seek(self, offset):
        os.lseek(self.fd, offset, os.SEEK_SET)


def open_as(user, path, flags=os.O_RDWR | os.O_CREAT):
    """A descriptor of ours, whose I/O goes with that user's identity."""
    os.seteuid(user.uid)
    try:
        return os.open(path, flags, 0o666)
    finally:
        os.seteuid(0)


def holds(path, data):
    """Not `==` in the test itself, where a failure would make pytest compare megabytes."""
    return path.read_bytes() == data


@contextlib.contextmanager
def bare_mapping(descriptor):
    """Keeps the file open with no descriptor. Python's own mapping has one, which it closes."""
    size, map_file = ctypes.c_size_t(1), libc["mmap"]
    map_file.restype = ctypes.c_void_p
    address = map_file(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    try:
        yield
    finally:
        assert libc.munmap(ctypes.c_void_p(address), size) == 0

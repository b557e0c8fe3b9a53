"""The files that the workloads run on. They are made and checked directly, never by a mount."""

import os
from dataclasses import dataclass
from pathlib import Path

from lab import run

from .row import expect

BRANCHING = 10


def file_name(number):
    return f"{number:08}"


def file_names(count):
    return [file_name(number) for number in range(count)]


@dataclass
class Tree:
    path: Path
    files: int
    directories: int = 1

    @property
    def name(self):
        return self.path.name

    @property
    def entries(self):
        return self.files + self.directories

    def expect_gone(self):
        expect(f"{self.name} still exists", self.path.exists(), False)

    def expect_names(self, names):
        expect_same_names(f"what is left in {self.name}", os.listdir(self.path), names)


def expect_same_names(what, found, wanted):
    expect(f"{what}, counted", len(found), len(wanted))
    expect(f"{what}, missing", sorted(set(wanted) - set(found)), [])


def expect_long_listing(output, files):
    """`output` is what `ls -l` wrote about a flat directory."""
    names = [line[-8:] for line in output.splitlines() if line.startswith("-rw-r--r-- ")]
    expect_same_names("the listing", names, file_names(files))


def make_flat(path, files):
    """One directory of empty files with eight-byte names."""
    os.mkdir(path)
    directory = os.open(path, os.O_DIRECTORY)
    for name in file_names(files):
        os.mknod(name, 0o644, dir_fd=directory)
    os.close(directory)
    return Tree(Path(path), files)


def make_shallow(path, directories, files):
    """Directories job1, job2 and so on, with `files` files each."""
    os.mkdir(path)
    for number in range(directories):
        make_flat(f"{path}/job{number + 1}", files)
    return Tree(Path(path), directories * files, 1 + directories)


def make_branching(path, files):
    """Ten entries in every directory, and files only in the deepest. `files` is a power of ten."""
    if files == BRANCHING:
        return make_flat(path, files)
    os.mkdir(path)
    below = [make_branching(f"{path}/d{n}", files // BRANCHING) for n in range(BRANCHING)]
    return Tree(Path(path), files, 1 + sum(tree.directories for tree in below))


def make_copied(path, files, flags="-a"):
    """A branching tree, `original`, beside its `copy`. Each has `files` files."""
    os.mkdir(path)
    half = make_branching(f"{path}/original", files)
    run("cp", flags, half.path, f"{path}/copy")
    return Tree(Path(path), 2 * files, 1 + 2 * half.directories)


def make_linked(path, files):
    return make_copied(path, files, "-al")

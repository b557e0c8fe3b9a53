"""A server that reuses handles gets right answers, and one that lies cannot crash the daemon."""

import copy
import itertools
import os
import random
import stat
import time

import pytest

from lab import listing, run, snapshot
from lab.files import error_of
from lab.scripted_files import DIRECTORY, FILE, SYMLINK

pytestmark = [pytest.mark.backends("nfs3"), pytest.mark.usefixtures("backend")]
KINDS = {"file": FILE, "directory": DIRECTORY, "symlink": SYMLINK}
FIFO, NO_SUCH_KIND = 7, 99


def make(path, kind):
    if kind == "symlink":
        path.symlink_to("new")
    elif kind == "file":
        with open(path, "x") as file:  # the kernel would not ask before it refused a "w"
            file.write("new")
    else:
        path.mkdir()


@pytest.mark.parametrize("old, new", itertools.permutations(KINDS, 2))
def test_a_handle_that_comes_back_as_another_type_gives_right_answers(lab, scripted, old, new):
    scripted.reuses_handles = True
    cases = list(itertools.product(["ours", "theirs"], ["old", "new"], ["held", "cached"]))
    for case in cases:
        scripted.add(f"{'-'.join(case)}/old", b"old", KINDS[old])
    mount = lab.mount(scripted.source, "vers=3")

    for case in cases:
        (maker, name, use), directory = case, "-".join(case)
        top = mount / directory
        snapshot(top)
        flags = os.O_PATH | os.O_NOFOLLOW if old == "symlink" else os.O_RDONLY
        held = os.open(top / "old", flags) if use == "held" else None
        try:
            handle = scripted.find(f"{directory}/old").handle
            scripted.delete(f"{directory}/old")
            if maker == "theirs":
                scripted.add(f"{directory}/{name}", b"new", KINDS[new])
            else:
                if name == "old":
                    assert listing(top) == []
                make(top / name, new)
            assert scripted.find(f"{directory}/{name}").handle == handle

            expected = {"file": b"new", "symlink": "new", "directory": stat.S_IFDIR}[new]
            assert snapshot(top) == {name: expected}, case
            if new == "directory":
                (top / name / "inside").write_text("data")
                assert listing(top / name) == ["inside"]
            if held:
                # Whatever these give, they must leave the new file alone.
                error_of(os.fstat, held), error_of(os.listdir, held), error_of(os.read, held, 9)
                assert snapshot(top)[name] == expected, case
        finally:
            if held:
                os.close(held)
        run("rm", "-r", top)
    assert not scripted.root.entries


def with_another_type(generator, node, _):
    forged = copy.copy(node)
    forged.kind = generator.choice([FILE, DIRECTORY, SYMLINK, FIFO, NO_SUCH_KIND, 0])
    return forged


def as_another_file(generator, _, others):
    """Perhaps the directory that it is in, or one above."""
    return generator.choice(others)


def with_anothers_handle(generator, node, others):
    forged = copy.copy(node)
    forged.handle = generator.choice(others).handle
    return forged


def try_everything(top):
    def use(path, flags):
        fd = os.open(path, flags | os.O_NONBLOCK)
        try:
            os.write(fd, b"data") if flags & os.O_WRONLY else os.read(fd, 10)
        finally:
            os.close(fd)

    for directory in (top, top / "d", top / "d/e"):
        error_of(listing, directory)
        for name in ("f", "s", "e", "made", "created"):
            error_of(os.lstat, directory / name)
            error_of(os.readlink, directory / name)
            error_of(listing, directory / name)
            error_of(use, directory / name, os.O_RDONLY)
            error_of(os.chmod, directory / name, 0o755)
        error_of(os.mkdir, directory / "made")
        error_of(use, directory / "made/inside", os.O_WRONLY | os.O_CREAT)
        error_of(use, directory / "created", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        error_of(os.symlink, "f", directory / "pointer")
        error_of(os.mkfifo, directory / "pipe")
        error_of(os.rename, directory / "created", directory / "made/inside")
        error_of(os.rename, directory / "made", directory / "renamed")
        for name in ("renamed/inside", "pointer", "pipe"):
            error_of(os.unlink, directory / name)
        error_of(os.rmdir, directory / "renamed")


@pytest.mark.parametrize("options", ["", ",actimeo=0"], ids=["cached", "uncached"])
@pytest.mark.parametrize("lie", [with_another_type, as_another_file, with_anothers_handle])
def test_the_daemon_outlives_a_server_that_misdescribes_files(lab, scripted, lie, options):
    generator = random.Random(1)
    mount = lab.mount(scripted.source, f"vers=3{options}")
    for number, chance in enumerate([0.05, 0.1, 0.2, 0.4, 1]):
        directories = [f"{number}", f"{number}/d", f"{number}/d/e"]
        others = [scripted.add(f"{directory}/f", b"data") for directory in directories]
        others += [scripted.add(f"{directory}/s", b"f", SYMLINK) for directory in directories]
        others += [scripted.root, *map(scripted.find, directories)]
        # A forged handle can put the root on this process's walk, which only a pause refreshes.
        time.sleep(0.15)
        assert str(number) in listing(mount)

        def portray(node):
            return lie(generator, node, others) if generator.random() < chance else node

        scripted.portray = portray
        for _ in range(2):
            try_everything(mount / str(number))
        scripted.portray = lambda node: node
        assert mount.process.poll() is None

    (mount / "honest").mkdir()
    (mount / "honest/f").write_text("data")
    assert snapshot(mount / "honest") == {"f": b"data"}

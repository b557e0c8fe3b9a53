"""A file with several names works by each of them, and a name never leads to another's file."""

import errno
import functools
import itertools
import multiprocessing
import os
import signal
from collections import Counter

import pytest

from lab import ALICE, BOB, at_once, listing, make_files, make_tree, namespaces, repeating, run
from lab import Background, run_as, snapshot, wait_until, within_a_second
from lab.files import error_of, replace
from lab.rights import denial, make_directory, make_file


@pytest.mark.every_mode(permissions="kernel")
def test_hundreds_of_threads_read_both_copies_of_a_linked_tree(share):
    names = make_files(share / "a", 300, content=b"data")
    mount = share.mount()
    run("cp", "-al", mount / "a", mount / "b")
    if share.link:
        share.link.set_round_trip(ms=5)

    def read(path):
        try:
            return path.read_text()
        except OSError as error:
            return errno.errorcode[error.errno]

    paths = [mount / top / name for name in names for top in "ab"]
    assert Counter(run_as(None, at_once, read, paths)) == {"data": 600}


@pytest.mark.every_mode(permissions="kernel")
def test_a_version_is_published_by_link_and_rename_beside_its_readers(share):
    (share / "current").write_text("version")
    mount = share.mount()

    def read():
        assert (mount / "current").read_text() == "version"

    with repeating(read, read, read):
        for _ in range(60):
            (mount / "new").write_text("version")
            os.link(mount / "new", mount / "next")
            os.rename(mount / "next", mount / "current")
            os.unlink(mount / "new")
    assert listing(mount) == ["current"]


def test_the_remaining_name_works_as_soon_as_the_other_is_removed(share, mount):
    (mount / "0").write_text("data")
    script = "for n in 1 2 3; do ln $((n - 1)) $n; rm $((n - 1)); cat $n; stat -c %h $n; done"
    assert run("sh", "-ec", script, cwd=mount).stdout == "data1\n" * 3
    assert snapshot(share) == {"3": b"data"}


@pytest.mark.every_mode(permissions="kernel")
def test_a_link_succeeds_while_the_files_other_names_come_and_go(share):
    """The kernel refuses to link a file once its own count of the names has reached zero."""
    for name in "abc":
        (share / name).mkdir()
    (share / "kept").write_text("data")
    mount = share.mount()

    def link_and_unlink(name):
        os.link(mount / "kept", mount / name / "f")
        os.unlink(mount / name / "f")

    def look():
        listing(mount)
        assert (mount / "kept").stat().st_nlink > 0

    with repeating(look, *(functools.partial(link_and_unlink, name) for name in "ab")):
        for _ in range(60):
            link_and_unlink("c")
    assert (mount / "kept").stat().st_nlink == (share / "kept").stat().st_nlink == 1


def test_a_tree_can_be_linked_while_its_last_copy_is_removed_in_bulk(share):
    make_tree(share / "kept", depth=1, branching=2, files=30)
    run("cp", "-al", share / "kept", share / "0")
    mount = share.mount()
    for number in range(3):
        commands = [["rm", "-r", str(number)], ["cp", "-al", "kept", str(number + 1)]]
        at_once(lambda command: run("env", "-C", mount, *command), commands)
    assert listing(share) == ["3", "kept"]
    assert run("find", mount, "-type", "f", "-printf", "%n").stdout == "2" * 120


def test_overlayfs_copies_up_a_file_that_has_two_names(lab, share):
    (share / "a").write_text("lower")
    os.link(share / "a", share / "b")
    mount = share.mount()
    upper, work, merged = (lab.directory() for _ in range(3))
    layers = f"lowerdir={mount},upperdir={upper},workdir={work}"
    if error := error_of(namespaces.mount, "overlay", merged, "overlay", 0, layers):
        assert error == errno.ENODEV
        pytest.skip("this kernel has no overlayfs")
    try:
        run("ls", "-l", merged)
        for name in "ab":
            with open(merged / name, "a") as file:
                file.write(f" and {name}")
            assert (upper / name).read_text().endswith(f" and {name}")
            assert (merged / name).read_text().startswith("lower and ")
    finally:
        namespaces.unmount(merged)
    assert snapshot(share) == {"a": b"lower", "b": b"lower"}


USES = {
    "link": lambda path: os.link(path, f"{path}.linked"),
    "chmod": lambda path: os.chmod(path, 0o600),
    "truncate": lambda path: os.truncate(path, 1),
    "utime": lambda path: os.utime(path, (5, 5)),
    "write": lambda path: path.write_text("mine"),
    "rename": lambda path: os.rename(path, f"{path}.renamed"),
}


@pytest.mark.every_mode
def test_one_name_works_after_another_client_replaced_the_other(share):
    """Before it links a stranger's file the kernel checks the mode, and takes any error as no."""
    uses = [(ALICE, name) for name in USES] + [(BOB, "link"), (BOB, "truncate")]
    cases = itertools.product(uses, ["kept replaced", "replaced kept"], ["unnoticed", "noticed"])
    cases = {str(case): case for case in cases}
    for case in cases:
        real = make_directory(share / case, 0o777)
        os.link(make_file(real / "kept", 0o666, ALICE.uid, ALICE.gid), real / "replaced")
    mount = share.mount()

    for case, ((user, use), order, noticed) in cases.items():
        real, top = share / case, mount / case
        for name in order.split():
            (top / name).stat()
        replace(real / "replaced", "theirs")
        if noticed == "noticed":
            assert (top / "replaced").read_text() == "theirs"
        before = (real / "replaced").stat()
        assert denial(user, USES[use], top / "kept") is None, case
        assert (real / "replaced").stat() == before, case


def replace_a_link(directory, look):
    os.link(directory / "f", directory / "other")
    look("f"), look("other")
    replace(directory / "f", "new")


def link_and_replace(directory, look):
    """The kernel has the name from when it was the only one."""
    look("f")
    os.link(directory / "f", directory / "other")
    replace(directory / "f", "new")
    look("other")


def rotate(directory, look):
    look("f")
    os.rename(directory / "f", directory / "other")
    (directory / "f").write_text("new")
    look("other")


def rotate_unseen(directory, look):
    look("f")
    os.rename(directory / "f", directory / "other")
    (directory / "f").write_text("new")


@pytest.mark.every_mode(permissions="kernel")
@pytest.mark.parametrize("is_held", [False, True], ids=["closed", "held"])
def test_many_writers_of_a_replaced_name_all_spare_its_former_file(share, is_held):
    changes = (replace_a_link, link_and_replace, rotate, rotate_unseen)
    for change in changes:
        (share / change.__name__).mkdir()
        (share / change.__name__ / "f").write_text("precious")
    mount = share.mount()

    def write_after(change):
        real, top = share / change.__name__, mount / change.__name__
        held = os.open(top / "f", os.O_RDWR) if is_held else None
        change(real, lambda name: within_a_second((top / name).exists, name))
        errors = at_once(lambda _: error_of((top / "f").write_text, "mine"), range(80))
        # A kernel NFS mount as the source keeps a name of its own for the held file.
        files = {name: data for name, data in snapshot(real).items() if not name.startswith(".nfs")}
        assert files == {"f": b"mine", "other": b"precious"}, change.__name__
        assert Counter(errors) == {None: 80}, change.__name__
        assert not is_held or os.pread(held, 100, 0) == b"precious"

    for change in changes:
        run_as(None, write_after, change)


def test_writers_of_a_replaced_name_spare_its_former_file_while_others_use_that(share):
    (share / "other").write_text("precious")
    names = [f"f{number}" for number in range(15)]
    for name in names:
        os.link(share / "other", share / name)
    mount = share.mount()

    reads = multiprocessing.RawArray("L", 2)

    def use_the_other(reader):
        assert (mount / "other").read_text() == "precious"
        reads[reader] += 1

    with repeating(lambda: use_the_other(0), lambda: use_the_other(1)):
        for name in names:
            # A call that lasts through two replacements may get ESTALE.
            before = list(reads)
            wait_until(lambda: all(now > then for now, then in zip(reads, before)), "the readers")
            (mount / name).stat()
            replace(share / name, "new")
            at_once(lambda _: (mount / name).write_text("mine"), range(4))
            assert [(share / each).read_text() for each in (name, "other")] == ["mine", "precious"]


@pytest.mark.backends("nfs")
@pytest.mark.export("root_squash")
@pytest.mark.every_mode
def test_names_in_two_private_directories_serve_their_owner_and_never_a_squashed_root(share):
    for name in "ab":
        make_directory(share / name, 0o700, ALICE.uid, ALICE.gid)
    os.link(make_file(share / "a/f", 0o644, ALICE.uid, ALICE.gid), share / "b/f")
    mount = share.mount()

    def outcomes(rounds):
        return {error_of((mount / name / "f").read_text) for name in "ab" * rounds}

    def be_refused():
        assert outcomes(1) == {errno.EACCES}

    with repeating(be_refused, be_refused):
        assert run_as(ALICE, outcomes, 50) == {None}


@pytest.mark.every_mode
def test_a_name_in_an_open_directory_works_although_another_is_in_a_closed_one(share):
    make_directory(share / "closed", 0o700)
    os.link(make_file(share / "f", 0o666), share / "closed/f")
    mount = share.mount()

    def use():
        for _ in range(30):
            assert (mount / "f").read_text() == "secret"
            os.utime(mount / "f")
            assert error_of(open, mount / "closed/f") == errno.EACCES

    with repeating((mount / "closed/f").read_text):
        run_as(ALICE, use)


@pytest.mark.parametrize("use", ["write", "truncate"])
def test_a_replaced_name_spares_a_link_that_is_first_seen_during_the_open(share, use):
    for name in "xy":
        (share / name).mkdir()
    (share / "x/a").write_text("backup")
    mount = share.mount()
    (mount / "x/a").stat(), error_of((mount / "y/none").stat)
    os.link(share / "x/a", share / "y/b")
    replace(share / "x/a", "new")

    os.kill(mount.pid, signal.SIGSTOP)
    try:
        callers = [Background(os.stat, mount / "y/b"), Background(USES[use], mount / "x/a")]
        assert not callers[1].done(within=0.1)
    finally:
        os.kill(mount.pid, signal.SIGCONT)
    for caller in callers:
        caller.result()
    assert (share / "y/b").read_text() == "backup"
    assert (share / "x/a").read_text() == {"write": "mine", "truncate": "n"}[use]


@pytest.mark.backends("nfs")
def test_a_replaced_name_spares_its_former_file_when_it_is_removed_during_the_open(share, link):
    os.link(make_file(share / "a", 0o644), share / "b")
    (share / "b").write_text("backup")
    mount = share.mount()
    (mount / "b").stat(), (mount / "a").stat()
    replace(share / "a", "new")

    with link.hold_call("removal") as held:
        remover = Background(os.unlink, mount / "a")
        held.wait()
        opener = Background(error_of, os.open, mount / "a", os.O_WRONLY | os.O_TRUNC)
        opener.done(within=0.1)
    remover.result()
    assert opener.result() in (errno.ENOENT, None)
    assert snapshot(share) == {"b": b"backup"}


@pytest.mark.every_mode
def test_a_name_works_after_another_went_with_a_private_directory(share):
    make_directory(make_directory(share / "private", 0o700) / "snapshot", 0o755)
    os.link(make_file(share / "f", 0o644), share / "private/snapshot/f")
    mount = share.mount()
    for _ in range(2):
        (mount / "private/snapshot/f").stat()
    run("rm", "-r", share / "private/snapshot")
    assert denial(BOB, (mount / "f").read_text) is None


@pytest.mark.backends("local")
def test_a_chmod_by_a_replaced_name_spares_the_other(share):
    os.link(make_file(share / "a", 0o644), share / "b")
    mount = share.mount()
    (mount / "b").stat(), (mount / "a").stat()
    replace(share / "a", "new")
    (mount / "a").chmod(0o600)
    assert [(share / name).stat().st_mode & 0o777 for name in "ab"] == [0o600, 0o644]

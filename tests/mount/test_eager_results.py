"""create=eager: once synced, a new tree is what the same program makes on a local disk (P10)."""

import mmap
import os
import random
import stat
from pathlib import Path

import pytest
from eager import EAGER, LARGE, NewTree, contents, creations, describe, fill, new_tree
from eager import wait_until_sent
from mounted import directory_of
from test_differential import Caller, Referee, describe_tree, linking_step, random_step

from lab import ALICE, ANONYMOUS, BOB, User, listing, run, run_as
from lab.files import error_of
from lab.lab import Mode
from lab.rights import make_directory, owner_of

pytestmark = [pytest.mark.backends("nfs"), pytest.mark.one_is_enough]
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")
ROOT = User(0, 0)
as_root_and_as_a_user = pytest.mark.parametrize("user", [ROOT, ALICE], ids=["root", "user"])
FIRST_SEED, LAST_SEED = map(int, os.environ.get("BRISKFS_SEEDS", "1 1").split())
DATA = random.Random(0).randbytes(300_000)


# Each of these programs works in an empty directory, and yields what it sees. Wherever it yields,
# its changes so far may or may not have been sent.


def stays_open(top):
    with open(top / "f", "w+b", buffering=0) as file:
        yield file.write(b"first")
        yield file.write(DATA), os.pread(file.fileno(), 10, 0)
        yield os.pwrite(file.fileno(), b"patch", 70_000), os.fstat(file.fileno()).st_size
        file.write(b"last")


def is_reopened(top):
    yield (top / "f").write_bytes(DATA)
    with open(top / "f", "ab") as file:
        file.write(b"appended")
    yield (top / "f").read_bytes()
    with open(top / "f", "r+b") as file:
        file.write(b"patched")
    yield (top / "f").read_bytes()
    (top / "f").write_bytes(b"replaced")


def is_truncated(top):
    yield (top / "f").write_bytes(DATA), (top / "g").write_bytes(DATA)
    os.truncate(top / "f", 10)
    os.truncate(top / "f", 100_000)
    os.truncate(top / "g", 0)
    yield contents(top)
    with open(top / "g", "r+b") as file:
        os.pwrite(file.fileno(), b"after a hole", 200_000)
    yield contents(top)
    os.truncate(top / "f", 5)


def is_mapped(top):
    with open(top / "f", "w+b") as file:
        file.truncate(len(DATA))
        pages = mmap.mmap(file.fileno(), len(DATA))
    with pages:
        pages[:5000] = DATA[:5000]
        yield (top / "f").read_bytes()
        pages[-5000:] = DATA[-5000:]
        yield pages[:]


def is_unlinked_while_open(top):
    with open(top / "f", "w+b", buffering=0) as file:
        yield file.write(b"before")
        os.unlink(top / "f")
        yield file.write(b" after"), listing(top)
        yield (top / "f").write_bytes(b"successor")
        assert os.pread(file.fileno(), 100, 0) == b"before after"


def grows_large(top):
    with open(top / "f", "w+b", buffering=0) as file:
        yield file.write(DATA)
        while file.tell() < LARGE + len(DATA):
            file.write(DATA)
        yield os.pread(file.fileno(), 100, len(DATA) - 50), os.fstat(file.fileno()).st_size
    yield (top / "sparse").write_bytes(b"start")
    os.truncate(top / "sparse", LARGE + 1)


def has_several_names(top):
    (top / "d").mkdir()
    yield (top / "f").write_bytes(b"data")
    os.link(top / "f", top / "d/second")
    os.link(top / "d/second", top / "third")
    yield (top / "f").stat().st_nlink, (top / "f").samefile(top / "third")
    with open(top / "third", "ab") as file:
        file.write(b" and more")
    os.unlink(top / "f")
    yield contents(top)
    os.rename(top / "third", top / "d/fourth")


def has_symlinks(top):
    for name, text in [("soft", "f"), ("dangling", "nowhere"), ("long", "x/" * 400), ("up", "..")]:
        os.symlink(text, top / name)
    yield (top / "soft").write_bytes(b"through"), (top / "long").lstat().st_size
    os.rename(top / "dangling", top / "moved")
    os.unlink(top / "up")
    os.symlink("elsewhere", top / "up")
    yield contents(top)


def is_renamed(top):
    (top / "d").mkdir()
    for version in (b"first", b"second", b"third"):
        yield (top / "lock").write_bytes(version)
        os.rename(top / "lock", top / "d/config")
    os.rename(top / "d", top / "e")
    (top / "e/later").write_bytes(b"later")


def changes_its_kind(top):
    yield (top / "x").write_bytes(b"file")
    os.unlink(top / "x")
    (top / "x").mkdir()
    yield (top / "x/inner").write_bytes(b"inner"), error_of(os.rmdir, top / "x")
    os.unlink(top / "x/inner")
    os.rmdir(top / "x")
    yield os.symlink("text", top / "x")


def is_read_only(top):
    (top / "d/e").mkdir(parents=True)
    file = os.open(top / "d/e/f", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)
    yield os.write(file, b"first")
    yield os.write(file, DATA)
    os.close(file)
    (top / "d/g").write_bytes(b"data")
    for name, mode in [("d/g", 0o000), ("d/e", 0o555), ("d", 0o500)]:
        (top / name).chmod(mode)
    yield error_of((top / "d/e/f").write_bytes, b"x"), error_of(os.mkdir, top / "d/e/more")
    os.mkdir(top / "closed", 0o500)
    error_of((top / "closed/f").write_bytes, b"only root's")


def has_odd_modes_and_names(top):
    for mode in (0o4755, 0o2755, 0o1644, 0o200):
        (top / f"{mode:o}").write_bytes(b"data")
        (top / f"{mode:o}").chmod(mode)
    yield os.mkdir(top / "sticky", 0o1777), os.mkfifo(top / "pipe")
    for name in ("x" * 255, "a b\n", "é", os.fsdecode(b"\xff"), "-", "empty", "EMPTY"):
        (top / name).touch(exist_ok=False)
    yield error_of((top / ("x" * 256)).touch), error_of(os.mkdir, top / "empty")


def has_chosen_times(top):
    (top / "d").mkdir()
    yield (top / "d/f").write_bytes(b"data")
    for name in ("d/f", "d"):
        os.utime(top / name, ns=(10**18 + 1, 10**18 + 2))
    yield [(top / name).stat().st_mtime_ns for name in ("d/f", "d")]
    (top / "d/f").chmod(0o600)
    yield (top / "d/f").stat().st_mtime_ns, (top / "d/f").stat().st_atime_ns


def is_deep(top):
    for _ in range(2):
        for _ in range(35):
            top /= "d"
            top.mkdir()
        yield (top / "f").write_bytes(b"deep")


PROGRAMS = [
    stays_open,
    is_reopened,
    is_truncated,
    is_mapped,
    is_unlinked_while_open,
    grows_large,
    has_several_names,
    has_symlinks,
    is_renamed,
    changes_its_kind,
    is_read_only,
    has_odd_modes_and_names,
    has_chosen_times,
    is_deep,
]


def run_programs(top, programs, pause=lambda: None):
    """They take turns. Returns what each saw, with a digest in place of what is long."""
    running, seen = {}, {}
    for program in programs:
        (top / program.__name__).mkdir()
        running[program.__name__] = program(top / program.__name__)
    while running:
        for name, steps in list(running.items()):
            try:
                seen.setdefault(name, []).append(digest(next(steps)))
            except StopIteration:
                del running[name]
        pause()
    return seen


def digest(value):
    text = repr(sorted(value.items()) if isinstance(value, dict) else value)
    return text if len(text) < 200 else hash(text)


def assert_same_tree(tree, local, times=False):
    """Through the mount at once, on the server after a sync, and through the mount again."""
    expected = describe(local, times)
    assert describe(tree.path, times) == expected
    assert (tree.sync().stderr, describe(tree.real, times)) == ("", expected)
    assert describe(tree.path, times) == expected


@as_root_and_as_a_user
def test_programs_whose_files_are_still_unsent(lab, open_share, user):
    mount = open_share.mount(EAGER)
    for program in PROGRAMS:
        local = directory_of(lab, user)
        expected = run_as(user, run_programs, local, [program])
        tree = NewTree(open_share, mount, program.__name__, user)
        assert run_as(user, run_programs, tree.path, [program]) == expected
        assert (tree.sync().stderr, describe(tree.real)) == ("", describe(local))
        assert describe(tree.path) == describe(local)
    assert creations(lab, mount)["early"] > 0


@as_root_and_as_a_user
@pytest.mark.slow
def test_programs_whose_files_are_sent_between_their_steps(lab, open_share, user):
    local = directory_of(lab, user)
    expected = run_as(user, run_programs, local, PROGRAMS)
    tree = new_tree(open_share, user=user)
    assert run_as(user, run_programs, tree.path, PROGRAMS, tree.wait_until_sent) == expected
    assert_same_tree(tree, local)


@pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
@pytest.mark.parametrize("make_step", [random_step, linking_step])
@one_of_each_protocol
def test_random_calls(lab, open_share, link, make_step, seed):
    """In many short-lived trees, because the calls that wait leave less of a tree new."""
    mount, generator = open_share.mount(EAGER), random.Random(seed)
    link.set_round_trip(ms=generator.choice((0, 1)))
    expected = {}
    for name in "012345":
        user = generator.choice((ROOT, ALICE))
        local, tree = directory_of(lab, user), NewTree(open_share, mount, name, user)
        caller, referee = Caller(user, tree.path, local), Referee(Mode("kernel"))
        for _ in range(80):
            step = make_step(generator)
            referee.judge(caller, step, *caller.take(step))
            if generator.random() < 0.003:
                wait_until_sent(lab, mount)
        caller.finish()
        expected[name] = describe_tree(local)
    assert mount.unmount() == 0
    assert {name: describe_tree(open_share / name) for name in expected} == expected


def make_original(top):
    """A source tree with what makes unpacking hard."""
    top.mkdir()
    fill(top, files=8)
    (top / "a/large").write_bytes(DATA)
    (top / "a/empty").touch()
    (top / "hollow").mkdir(0o700)
    os.symlink("/nowhere", top / "absolute")
    for name, mode in [("f1", 0o755), ("f2", 0o400), ("a/b/f1", 0o444), ("a/b", 0o555)]:
        (top / name).chmod(mode)
    for number, path in enumerate([top, *top.rglob("*")]):
        os.utime(path, ns=(10**18, 10**18 + number * 1_000_000_007), follow_symlinks=False)


@pytest.fixture
def original(lab, user):
    path = directory_of(lab, user) / "original"
    run_as(user, make_original, path)
    return path


COPIES = {
    "tar": "tar -C {0}/.. --format=posix -c original | tar -xp",
    "cp": "cp -a {0} .",
    "rsync": "rsync -aH {0} .",
}


@as_root_and_as_a_user
@pytest.mark.parametrize("copy", COPIES)
@one_of_each_protocol
def test_a_copy_equals_its_original(lab, open_share, link, original, user, copy):
    local = directory_of(lab, user)
    run("sh", "-ec", COPIES[copy].format(original), cwd=local, user=user)
    tree = new_tree(open_share, user=user)
    link.set_round_trip(ms=1)
    tree.shell(COPIES[copy].format(original))
    assert tree.sync().stderr == ""
    assert describe(tree.real, times=True) == describe(local, times=True)
    assert describe(tree.path, times=True) == describe(local, times=True)
    assert creations(lab, tree.mount)["early"] > len(describe(local)) / 2


@pytest.mark.parametrize("user", [ROOT], ids=["root"])
@pytest.mark.parametrize("copy", ["tar", "cp"])
@one_of_each_protocol
def test_root_keeps_owners_and_set_id_bits(share, original, copy):
    for name, owner in [("a", ALICE), ("a/f1", BOB), ("a/soft", BOB), ("f1", ALICE)]:
        os.chown(original / name, owner.uid, owner.gid, follow_symlinks=False)
    (original / "f1").chmod(0o6755)
    tree = new_tree(share)
    tree.shell(COPIES[copy].format(original))
    assert_same_tree(tree, original.parent, times=True)


def git(*arguments, user=None):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    environment = {**os.environ, "HOME": "/nonexistent"}
    return run("git", *settings, *arguments, user=user, env=environment).stdout


@pytest.mark.parametrize("user", [ALICE], ids=["user"])
def test_a_clone_is_clean_at_once_and_on_a_new_mount(lab, open_share, link, original, user):
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git("-C", original, *command, user=user)
    local, mount = directory_of(lab, user) / "clone", open_share.mount(EAGER)
    link.set_round_trip(ms=1)
    for clone in (local, mount / "clone"):
        git("clone", original, clone, user=user)
    assert git("-C", mount / "clone", "status", "--porcelain", user=user) == ""
    run("sync", mount / "clone", user=user)
    assert git("-C", mount / "clone", "status", "--porcelain", user=user) == ""
    assert creations(lab, mount)["early"] > 0
    assert mount.unmount() == 0

    link.set_round_trip(ms=0)
    again = open_share.mount() / "clone"
    assert git("-C", again, "status", "--porcelain", user=user) == ""
    git("-C", again, "fsck", "--strict", user=user)
    made, expected = describe(open_share / "clone"), describe(local)
    assert made.keys() == expected.keys()
    assert [name for name in made if made[name] != expected[name] and name[:4] != ".git"] == []


def test_a_file_keeps_the_time_that_was_shown(share):
    """Or make would rebuild, and git would read every file again."""

    def times(top):
        return {path.name: path.stat().st_mtime_ns for path in Path(top).glob("f*")}

    tree = new_tree(share)
    expected = tree.early(fill)
    shown = times(tree)
    tree.assert_synced(expected)
    assert times(tree.real) == times(tree) == shown and len(shown) == 3


def fill_with_each_mask(top):
    for mask in (0o022, 0o077, 0o002):
        os.umask(mask)
        (top / f"{mask:o}").mkdir()
        fill(top / f"{mask:o}", files=1)
    (top / "22/f0").chmod(0o640)
    run("cp", "-a", top / "22", top / "copy")


@pytest.mark.parametrize("is_member", [True, False], ids=["member", "stranger"])
@one_of_each_protocol
def test_a_set_gid_parent_passes_on_its_group(lab, share, is_member):
    user, local = User(ALICE.uid, ALICE.gid, (BOB.gid,) * is_member), lab.directory()
    for top in (local, share):
        make_directory(top / "project", 0o2777, gid=BOB.gid)
    run_as(user, os.mkdir, local / "project/new")
    run_as(user, fill, local / "project/new")
    tree = new_tree(share, name="project/new", user=user)
    tree.early(fill)
    assert_same_tree(tree, local / "project/new")
    assert owner_of(tree.real / "a/b/f0") == (ALICE.uid, BOB.gid)
    assert (tree.real / "a/b").stat().st_mode & stat.S_ISGID


def assert_same_as_without_the_option(share, user):
    """For what the server decides, and a local disk would decide otherwise."""
    for name, options in [("waited", "create=sync"), ("early", EAGER)]:
        tree = NewTree(share, share.mount(options), name, user)
        run_as(user, fill_with_each_mask, tree.path)
        assert tree.sync().stderr == ""
    assert describe(share / "early") == describe(share / "waited") == describe(tree.path)


def acls_below(top):
    return sorted(run("getfacl", "-Rn", ".", cwd=top).stdout.split("\n\n"))


@pytest.mark.parametrize("default", ["d:g::rwx,d:o::-", f"d:u:{BOB.uid}:rwx"], ids=["mode", "user"])
@one_of_each_protocol
def test_a_default_acl_has_its_usual_effect(open_share, default):
    if run("setfacl", "-m", default, open_share, check=False).returncode != 0:
        pytest.skip("POSIX ACLs cannot be set in this share's directory")
    assert_same_as_without_the_option(open_share, ALICE)
    assert acls_below(open_share / "early") == acls_below(open_share / "waited")


@pytest.mark.parametrize(
    "user, owner",
    [
        pytest.param(ROOT, 65534, marks=pytest.mark.export("root_squash"), id="root"),
        pytest.param(ALICE, ANONYMOUS.uid, marks=pytest.mark.export("all_squash"), id="all"),
    ],
)
@one_of_each_protocol
def test_a_squashed_user_sees_the_owner_that_the_server_will_give(open_share, user, owner):
    tree = new_tree(open_share, "permissions=server", user=user)
    expected = tree.early(fill)
    shown = tree.early(describe, ".")
    assert {entry["owner"][0] for entry in shown.values()} == {owner}
    tree.assert_synced(expected)
    assert describe(tree.real) == shown

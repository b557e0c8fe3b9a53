"""create=eager: which calls are answered early, which wait, and when a tree stops being new."""

import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

import pytest
from eager import EAGER, LARGE, NewTree, assert_waits, contents, creations, describe, fill
from eager import holding_changes, new_tree
from mounted import directory_of

from lab import ALICE, BOB, Background, Directory, User, listing, run, run_as, wait_until
from lab.control import briskctl
from lab.files import error_of
from lab.scripted import NFSACL

pytestmark = [pytest.mark.backends("nfs"), pytest.mark.one_is_enough]
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")


def do_all_that_is_early():
    made = fill()
    with open("f1", "ab") as file:
        file.write(b"more")
    os.truncate("f2", 4)
    os.chmod("a/f0", 0o600)
    os.chmod("a/b", 0o700)
    os.utime("a/f0", (1000, 2000))
    os.chown("a/f0", os.getuid(), os.getgid())
    os.rename("a/f1", "a/b/moved")
    os.rename("a/f2", "a/b/f2")
    os.unlink("a/b/f1")
    os.mkdir("a/gone")
    os.rmdir("a/gone")
    made.update({"f1": made["f1"] + b"more", "f2": made["f2"][:4]})
    made.update({"a/b/moved": made.pop("a/f1"), "a/b/f2": made.pop("a/f2")})
    del made["a/b/f1"]

    found = os.stat("a/f0")
    assert (stat.S_IMODE(found.st_mode), found.st_mtime) == (0o600, 2000)
    assert error_of(os.stat, "a/missing") == error_of(os.stat, "missing") == errno.ENOENT
    assert error_of(os.mkdir, "a/b") == error_of(os.symlink, "x", "f0") == errno.EEXIST
    assert error_of(os.rmdir, "a/b") == errno.ENOTEMPTY
    assert contents(".") == made
    return made


@pytest.mark.every_mode
def test_calls_return_while_the_server_hears_of_no_change(open_share, link):
    tree = new_tree(open_share, user=ALICE)
    with holding_changes(link):
        expected = tree.early(do_all_that_is_early)
        assert listing(tree.real) == []
        assert creations(open_share.lab, tree.mount)["pending"] > 0
    tree.assert_synced(expected)
    assert creations(open_share.lab, tree.mount)["pending"] == 0


@one_of_each_protocol
def test_they_need_no_answer_of_any_kind(share, link):
    tree = new_tree(share)
    tree.early(os.mkdir, "first")
    with link.stalled():
        expected = tree.early(do_all_that_is_early_in, "first")
    tree.assert_synced({"first": "directory", **{f"first/{k}": v for k, v in expected.items()}})


def do_all_that_is_early_in(directory):
    os.chdir(directory)
    return do_all_that_is_early()


@pytest.mark.parametrize("copy", ["cp -a {} .", "tar -C {} -c . | tar -x"], ids=["cp", "tar"])
@one_of_each_protocol
def test_copying_needs_none_either(lab, open_share, link, copy):
    original = directory_of(lab, ALICE)
    run_as(ALICE, fill, original)
    for name, mode in [("a/b/f0", 0o444), ("a/b", 0o555)]:
        (original / name).chmod(mode)
    tree = new_tree(open_share, user=ALICE)
    tree.early(os.mkdir, "first")
    with holding_changes(link):
        tree.shell("cd first; " + copy.format(f"{original}/."))
    assert tree.sync().stderr == ""
    assert describe(tree.real / "first") == describe(original)


def test_creations_are_sent_unasked_and_together(share, link):
    tree = new_tree(share)
    with link.hold_call("creation", count=None) as held:
        tree.shell("for n in 0 1 2 3 4 5 6 7; do echo $n >$n; done")
        # NFSv4.0 has few owners for its opens at first.
        held.wait(2 if share.backend == "nfs4.0" else 8)
    tree.wait_until_sent()
    assert contents(tree.real) == {str(n): b"%d\n" % n for n in range(8)}


def assert_creation_waits(link, path, user=None):
    with link.hold_call("creation", name=path.name) as held:
        caller = Background(path.write_bytes, b"data", user=user)
        held.wait()
        assert_waits(caller)
    caller.result()


@pytest.mark.parametrize("options", ["", "create=sync"], ids=["default", "sync"])
@one_of_each_protocol
def test_nothing_is_early_unless_it_is_asked_for(lab, share, link, options):
    mount = share.mount(options)
    (mount / "new").mkdir()
    assert_creation_waits(link, mount / "new/f")
    assert (share / "new/f").read_bytes() == b"data"
    assert creations(lab, mount)["early"] == 0


@pytest.mark.backends("local")
def test_a_local_source_stays_as_it_is(lab, share):
    tree = new_tree(share)
    assert fill(tree.path) == contents(tree.real)
    (tree.real / "theirs").touch()
    assert "theirs" in listing(tree)
    assert (tree / "f1").stat().st_ino == (tree.real / "f1").stat().st_ino
    assert creations(lab, tree.mount)["early"] == 0


@one_of_each_protocol
def test_the_top_mkdir_waits_and_gives_the_servers_answer(share, link):
    mount = share.mount(EAGER)
    with link.hold_call("creation") as held:
        caller = Background(error_of, os.mkdir, mount / "new")
        held.wait()
        assert_waits(caller)
        (share / "new").mkdir()
    assert caller.result() == errno.EEXIST
    assert_creation_waits(link, mount / "new/f")


@one_of_each_protocol
def test_nothing_is_early_in_a_directory_that_existed(share, link):
    (share / "old").mkdir()
    tree = new_tree(share)
    tree.early(fill)
    assert_creation_waits(link, tree.mount / "old/fresh")


@pytest.mark.parametrize(
    "other", [BOB, User(ALICE.uid, BOB.gid), User(ALICE.uid, ALICE.gid, (BOB.gid,))], ids=str
)
@pytest.mark.backends("nfs3")
def test_nor_for_other_credentials(open_share, link, other):
    tree = new_tree(open_share, user=ALICE)
    tree.shell("umask 0; mkdir d")
    assert_creation_waits(link, tree / "d/theirs", other)
    made = (tree.real / "d/theirs").stat()
    assert (made.st_uid, made.st_gid) == (other.uid, other.gid)


@pytest.mark.parametrize("permissions", ["kernel", "server"])
@pytest.mark.backends("nfs4.2")
def test_nor_in_a_top_that_may_not_be_written(open_share, permissions):
    tree = new_tree(open_share, f"permissions={permissions}", user=ALICE, mode=0o555)
    assert tree.early(error_of, os.mkdir, "d") == errno.EACCES
    tree.assert_synced({})


def with_file(function, flags=os.O_RDWR):
    def call():
        file = os.open("d/f", flags)
        function(file)
        os.close(file)

    return call


def acl_for(user):
    entries = [(1, 6, -1), (2, 4, user.uid), (4, 4, -1), (0x10, 4, -1), (0x20, 4, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


WAITING = {
    "owner": lambda: os.chown("d/f", BOB.uid, -1),
    "group": lambda: os.chown("d/f", -1, BOB.gid),
    "set-uid": lambda: os.chmod("d/f", 0o4755),
    "set-gid": lambda: os.chmod("d", 0o2755),
    "set-uid at birth": lambda: os.close(os.open("d/g", os.O_CREAT | os.O_WRONLY, 0o4755)),
    "mknod": lambda: os.mkfifo("d/pipe"),
    "directory's rename": lambda: os.rename("d", "e"),
    "fsync": with_file(os.fsync),
    "fdatasync": with_file(os.fdatasync),
    "lockf": with_file(lambda file: fcntl.lockf(file, fcntl.LOCK_EX)),
    "flock": with_file(lambda file: fcntl.flock(file, fcntl.LOCK_EX)),
    "O_SYNC": with_file(lambda file: os.write(file, b"data"), os.O_RDWR | os.O_SYNC),
    "O_DSYNC": with_file(lambda file: os.write(file, b"data"), os.O_RDWR | os.O_DSYNC),
    "growing large": with_file(lambda file: os.pwrite(file, b"end", LARGE)),
    "sync DIR": lambda: run("sync", "d"),
}
WAITING_ON_NFS42 = {
    "fallocate": with_file(lambda file: os.posix_fallocate(file, 0, 10_000)),
    "xattr": lambda: os.setxattr("d/f", "user.colour", b"red"),
}


def assert_waits_for_the_file(lab, share, link, call, options=""):
    """Returns the call's errno. Without one, it has had the effect that it has on a disk."""
    local = lab.directory()
    run("sh", "-ec", "mkdir d; echo data >d/f", cwd=local)
    tree = new_tree(share, options)
    with link.hold_call("write") as held:
        tree.shell("mkdir d; echo data >d/f")
        caller = tree.start(error_of, call)
        held.wait()
        assert_waits(caller)
    if not (error := caller.result()):
        assert next(tree.real.glob("?/f")).read_bytes().startswith(b"data\n")
        run_as(None, lambda: os.chdir(local) or error_of(call))
    assert (tree.sync().stderr, describe(tree.real)) == ("", describe(local))
    return error


@pytest.mark.parametrize("call", WAITING)
@one_of_each_protocol
def test_what_the_server_must_judge_or_confirm_waits(lab, share, link, call):
    assert assert_waits_for_the_file(lab, share, link, WAITING[call]) is None


@pytest.mark.parametrize("call", WAITING_ON_NFS42)
@pytest.mark.backends("nfs4.2")
def test_so_does_what_only_some_servers_can_do(lab, share, link, call):
    error = assert_waits_for_the_file(lab, share, link, WAITING_ON_NFS42[call], "xattr")
    assert error in (None, errno.EOPNOTSUPP)


@pytest.mark.backends("nfs3")
def test_so_does_an_acl(lab, backend, scripted):
    scripted.programs.add((NFSACL, 3))
    mount = lab.mount(scripted.source, f"vers=3,acl,{EAGER}")
    (mount / "new").mkdir()
    (mount / "new/f").write_bytes(b"data")
    os.setxattr(mount / "new/f", "system.posix_acl_access", acl_for(BOB))
    assert scripted.find("new/f").data == b"data" and scripted.find("new/f").acl


@pytest.mark.parametrize("names", [("sent", "free"), ("unsent", "sent")], ids=["of", "over"])
@one_of_each_protocol
def test_a_rename_of_or_over_a_sent_file_waits(share, link, names):
    tree = new_tree(share)
    tree.shell("echo sent >sent")
    tree.wait_until_sent()
    tree.shell("echo unsent >unsent")
    with link.hold_call("rename") as held:
        caller = tree.start(os.rename, *names)
        held.wait()
        assert_waits(caller)
    caller.result()
    assert (tree.real / names[1]).read_text() == f"{names[0]}\n"


@one_of_each_protocol
def test_a_file_that_existed_is_not_changed_early_for_being_in_the_tree(share, link):
    for name in ("moved", "linked"):
        (share / name).write_text("old")
    tree = new_tree(share)
    tree.shell("mv ../moved .; ln ../linked .")
    for name in ("moved", "linked"):
        for kind, *call in [("write", Path(name).write_text, "new"), ("removal", os.unlink, name)]:
            with link.hold_call(kind) as held:
                caller = tree.start(*call)
                held.wait()
                assert_waits(caller)
            caller.result()
    assert contents(share) == {"new": "directory", "linked": b"new"}


def numbers(top):
    """The inode numbers by path, on which stat and the listings agree."""
    found = {}
    for directory in (top / name for name in (".", "a", "a/b")):
        with Directory(directory) as opened:
            entries = [entry for batch in iter(opened.entries, []) for entry in batch]
        for entry in entries:
            if (directory, entry.name) != (top, ".."):
                assert entry.inode == (directory / entry.name).lstat().st_ino, entry
                found[os.path.normpath(directory / entry.name)] = entry.inode
    return found


def test_inode_numbers_and_change_times_stay(share, link):
    tree = new_tree(share)
    with holding_changes(link):
        expected = tree.early(fill)
        unsent, changed = tree.early(lambda: (numbers(tree.path), os.stat("f1").st_ctime_ns))
    # Two of the names are one file.
    assert len(set(unsent.values())) == len(unsent) - 1
    tree.wait_until_sent()
    assert numbers(tree.path) == unsent
    tree.assert_synced(expected)
    (tree.real / "a/theirs").touch()
    assert numbers(tree.path).items() > unsent.items()
    assert contents(tree.path) == contents(tree.real)
    assert (tree / "f1").stat().st_ctime_ns == changed


def test_the_end_of_a_tree_is_no_change_to_a_directory_that_is_open(share, link):
    def version(found):
        return found.st_mtime_ns, found.st_ctime_ns, found.st_size

    tree = new_tree(share)
    with holding_changes(link):
        expected = tree.early(fill)
        held = [os.open(path, os.O_RDONLY) for path in (tree.path, tree / "a")]
    try:
        before = [version(os.fstat(each)) for each in held]
        tree.assert_synced(expected)
        assert [version(os.fstat(each)) for each in held] == before
    finally:
        for each in held:
            os.close(each)
    real = version(os.stat(tree.real / "a"))
    wait_until(lambda: version(os.stat(tree / "a")) == real, "the server's attributes")


def assert_has_ended(tree):
    """Its files are ordinary ones: other clients' changes show, and ours wait."""
    (tree.real / "a/theirs").touch()
    (tree.real / "f1").write_text("theirs")
    assert "theirs" in listing(tree / "a") and (tree / "f1").read_text() == "theirs"
    assert_creation_waits(tree.mount.link, tree / "a/later")


@pytest.mark.parametrize("where", [".", "new", "new/a/b"])
@pytest.mark.parametrize("command", ["sync", "briskctl"])
@pytest.mark.backends("nfs4.1")
def test_a_sync_waits_for_the_tree_and_ends_it(lab, share, link, command, where):
    tree = new_tree(share)
    command = ["sync"] if command == "sync" else [lab.briskctl, "sync"]
    with link.hold_call("write", count=None) as held:
        expected = tree.early(fill)
        syncer = Background(run, *command, tree.mount / where)
        held.wait()
        assert_waits(syncer)
    syncer.result()
    assert contents(tree.real) == expected
    assert_has_ended(tree)


@pytest.mark.backends("nfs3")
def test_a_sync_elsewhere_does_neither(lab, share, link):
    (share / "elsewhere").mkdir()
    tree = new_tree(share)
    with holding_changes(link):
        expected = tree.early(fill)
        tree.early(run, "sync", "../elsewhere")
        tree.early(briskctl, lab, "sync", "../elsewhere")
        tree.shell("echo data >later")
    tree.assert_synced({**expected, "later": b"data\n"})


@pytest.mark.backends("nfs3", "nfs4.2")
def test_an_idle_tree_ends(share):
    tree = new_tree(share)
    expected = tree.early(fill)
    (tree.real / "sign").touch()
    wait_until(lambda: "sign" in listing(tree), "the tree to end")
    assert contents(tree.real) == {**expected, "sign": b""}
    wait_until(lambda: (tree.real / "a/b/sign").touch() or "sign" in listing(tree / "a/b"))
    assert_has_ended(tree)


@pytest.mark.usefixtures("helper")
@pytest.mark.parametrize("option", ["create=sync", "ro"])
@pytest.mark.backends("nfs3")
def test_a_remount_ends_it_and_loses_nothing(share, link, option):
    tree = new_tree(share)
    with holding_changes(link):
        expected = tree.early(fill)
        remounter = Background(run, "mount", "-o", f"remount,{option}", tree.mount)
        remounter.done(within=0.1)
    remounter.result()
    tree.wait_until_sent()
    assert contents(tree.real) == expected
    if option == "ro":
        assert error_of(os.mkdir, tree / "a/later") == errno.EROFS
    else:
        assert_creation_waits(link, tree / "a/later")


@one_of_each_protocol
def test_one_user_fills_two_trees_at_once(share, link):
    mount = share.mount(EAGER)
    link.set_round_trip(ms=1)
    trees = [NewTree(share, mount, name) for name in ("first", "second")]
    fillers = [tree.start(fill, ".", 10) for tree in trees]
    for tree, made in zip(trees, [filler.result() for filler in fillers]):
        tree.assert_synced(made)


@pytest.mark.backends("nfs3")
def test_two_users_trees_do_not_wait_for_each_other(open_share, link):
    mount = open_share.mount(EAGER)
    hers = NewTree(open_share, mount, "hers", ALICE)
    with link.hold_call("creation", name="held") as held:
        hers.shell("echo data >held")
        held.wait()
        his = NewTree(open_share, mount, "his", BOB)
        his.assert_synced(his.early(fill))
        run_as(BOB, (mount / "done").touch)
    hers.assert_synced({"held": b"data\n"})
